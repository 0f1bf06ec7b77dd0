"""The protocols that engines implement, and validation of the decisions that they return."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Protocol

import orjson

from gateline.core.errors import ConfigError, GatelineError
from gateline.core.names import is_name
from gateline.core.policy import Decision, Effect
from gateline.core.sessions import MAX_CALL_LABELS, parse_labels

MAX_REASONS = 16
MAX_REASON_LENGTH = 500
MAX_APPROVERS = 100
LOAD_TIMEOUT = 30.0

_EFFECTS = {effect.value: effect for effect in Effect}
_DECISION_KEYS = frozenset({"effect", "reasons", "approvers", "role", "confirmation", "labels"})


class PolicyError(GatelineError):
    """A policy or its test cases are invalid."""


class PolicyEngine(Protocol):
    """A custom engine. It may also define `async decide_batch(inputs)`, returning one decision per input."""

    version: str
    """Must change whenever the rules do. Defaults to the hash of the engine's source file."""

    async def decide(self, input: dict[str, Any]) -> Mapping[str, Any] | Decision: ...


class Evaluator(Protocol):
    """Evaluates one policy bundle on one engine."""

    async def load_bundle(self) -> None:
        """Load the bundle, unless it is loaded already. Runs before each `decide`."""

    async def decide(self, inputs: list[dict[str, Any]], decisions: DecisionList, timeout: float) -> None:
        """Fill `decisions` incrementally, so that results survive a cancellation. `timeout` is per input."""

    def close(self) -> None: ...


DecisionList = list[Decision | None]


def encode_input(input: dict[str, Any]) -> bytes:
    return orjson.dumps(input, default=_encode_decimal)


def _encode_decimal(value: object) -> orjson.Fragment:
    if isinstance(value, Decimal) and value.is_finite():
        return orjson.Fragment(str(value))
    raise TypeError


def build_failure_decision(cause: str, version: str) -> Decision:
    return Decision(Effect.DENY, [_truncate_reason(cause)], version=version, failed=True)


def describe_timeout(timeout: float) -> str:
    return f"the policy gave no answer within {timeout:g} s"


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, GatelineError) else f"{type(error).__name__}: {error}"


def to_decision(raw_decision: object, version: str) -> Decision:
    """Validate an engine's `raw_decision`. A malformed one becomes a failed DENY."""
    if isinstance(raw_decision, Decision):
        if raw_decision.failed:
            return build_failure_decision(
                "; ".join(map(str, raw_decision.reasons)) or "the engine reported a failure", version
            )
        raw_decision = {
            "effect": raw_decision.effect,
            "reasons": raw_decision.reasons,
            "approvers": raw_decision.approvers,
            "role": raw_decision.role,
            "confirmation": raw_decision.confirmation,
            "labels": raw_decision.labels,
        }
    if raw_decision is None:
        return build_failure_decision("the policy gave no decision for this input", version)
    if not isinstance(raw_decision, (dict, Mapping)):
        return build_failure_decision(
            f"the decision is a {type(raw_decision).__name__}, not an object with an effect", version
        )
    if not raw_decision.keys() <= _DECISION_KEYS:  # a misspelt "approvers" must not default to one approver
        unknown_key = min(map(repr, raw_decision.keys() - _DECISION_KEYS))
        return build_failure_decision(
            f"the decision has the unknown key {unknown_key:.80}: "
            "use effect, reasons, approvers, role, confirmation or labels",
            version,
        )

    effect_name = raw_decision.get("effect")
    effect = _EFFECTS.get(effect_name) if isinstance(effect_name, str) else None
    if effect is None:
        return build_failure_decision("the decision's effect is not ALLOW, DENY or REQUIRE_APPROVAL", version)

    role, confirmation = raw_decision.get("role"), raw_decision.get("confirmation", False)
    approvers = raw_decision.get("approvers", 0 if confirmation and role is None else 1)
    if (role is not None or confirmation is not False) and (
        problem := _find_requirement_error(effect, role, confirmation, approvers)
    ):
        return build_failure_decision(problem, version)
    min_approvers = 1 if effect is Effect.REQUIRE_APPROVAL and not confirmation else 0
    if type(approvers) not in (int, float) or approvers not in range(min_approvers, MAX_APPROVERS + 1):
        return build_failure_decision(
            f"the decision's approvers is not a whole number from {min_approvers} to {MAX_APPROVERS}", version
        )

    reasons = raw_decision.get("reasons", ())
    if not isinstance(reasons, (list, tuple)) or not all(isinstance(reason, str) for reason in reasons):
        return build_failure_decision("the decision's reasons is not a list of strings", version)
    truncated_reasons = [_truncate_reason(reason) for reason in reasons[:MAX_REASONS]]
    if len(reasons) > MAX_REASONS:
        truncated_reasons[-1] = f"and {len(reasons) - MAX_REASONS + 1} more reasons"
    try:
        labels = parse_labels(raw_decision["labels"]) if "labels" in raw_decision else []
    except ConfigError:  # Its message would quote a value that the labels were meant to cover.
        return build_failure_decision(
            f"the decision's labels is not a list of up to {MAX_CALL_LABELS} names"
            " of lower-case letters, digits, '-' or '_'",
            version,
        )
    if effect is not Effect.REQUIRE_APPROVAL:
        return Decision(effect, truncated_reasons, int(approvers) or 1, version, labels=labels)
    return Decision(
        effect,
        truncated_reasons,
        int(approvers),
        version,
        role=role,
        confirmation=confirmation,
        labels=labels,
    )


def _find_requirement_error(
    effect: Effect, role: object, confirmation: object, approvers: object
) -> str | None:
    """A `role` or `confirmation` that would not be enforced is an error, so that it cannot be lost."""
    if not isinstance(confirmation, bool):
        return "the decision's confirmation is not true or false"
    if role is not None and not is_name("role", role):
        return "the decision's role is not a name of lower-case letters, digits, '-' or '_'"
    if effect is Effect.ALLOW:
        key = "confirmation" if confirmation else "role"
        return f"the decision has a {key}, so its effect must be REQUIRE_APPROVAL, not ALLOW"
    if effect is Effect.REQUIRE_APPROVAL and role is not None and approvers == 0:
        return "the decision has a role, so its approvers must be 1 or more"
    return None


def check_confirmable(decision: Decision, input: dict[str, Any]) -> Decision:
    """Return `decision`, or a failure if it needs a confirmation that nobody could give."""
    if decision.confirmation and not input.get("actor", {}).get("on_behalf_of"):
        cause = "the decision needs a confirmation, but the grant names no person in on_behalf_of"
        return build_failure_decision(cause, decision.version)
    return decision


def _truncate_reason(text: str) -> str:
    if len(text) > MAX_REASON_LENGTH:
        text = text[: MAX_REASON_LENGTH - 1] + "…"
    return text.encode(errors="replace").decode()  # a lone surrogate cannot be serialized
