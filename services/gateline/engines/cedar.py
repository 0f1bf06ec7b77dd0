"""Cedar policies as a `PolicyEngine`. docs/guides/policy.md says how the input maps to Cedar's types."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import cedarpy
import orjson

from gateline.core.names import is_name
from gateline.core.policy import Effect, PolicyBundle
from gateline.core.sessions import merge_labels
from gateline.engines.contract import MAX_APPROVERS, PolicyError

_TOKEN = re.compile(r'//[^\n\r]*|"(?:[^"\\]|\\.)*"|\w+|\S', re.DOTALL)
_ANNOTATIONS = ("require_approval", "require_role", "require_confirmation", "labels", "reason", "id", "doc")
_ESCAPE_KEYS = frozenset({"__entity", "__extn", "__expr"})
_LONG_LIMIT = 2**63


@dataclass(frozen=True)
class _CedarPolicy:
    text: str
    location: str
    reason: str | None
    approvers: int
    role: str | None
    confirmation: bool
    labels: list[str]


class CedarEngine:
    def __init__(self, bundle: PolicyBundle) -> None:
        self.version = bundle.version
        policies = [
            _parse_policy(text, f"{name}:{line}")
            for name, source in sorted(bundle.files.items())
            for line, text in _split_statements(source)
        ]
        if not policies:
            raise PolicyError(f"{', '.join(bundle.files)}: defines no decision: there is no permit or forbid")
        source = "\n".join(policy.text for policy in policies)
        self._policies = {f"policy{index}": policy for index, policy in enumerate(policies)}
        self._policy_set = cedarpy.PolicySet.from_str(source)
        self._entities = cedarpy.Entities.from_json_str("[]")
        self._reads_micros = "micros" in source

    async def decide(self, input: dict[str, Any]) -> dict[str, Any]:
        context = _convert_to_cedar(input, _convert_number)
        if self._reads_micros:
            context["micros"] = _convert_to_cedar(input, _convert_to_micros)
        request = {
            "principal": {"type": "Agent", "id": input["actor"]["agent"]},
            "action": {"type": "Action", "id": input["action"]["tool"]},
            "resource": {"type": "Tenant", "id": input["actor"]["tenant"]},
            "context": orjson.dumps(context).decode(),
        }
        result = cedarpy.is_authorized(request, self._policy_set, self._entities)
        # Cedar skips a policy that errors, but that policy might have denied the call or required approval.
        if errors := result.diagnostics.errors:
            raise PolicyError(re.sub(r"`(policy\d+)`", self._get_policy_location, errors[0], count=1))
        matched_policies = [
            self._policies[name] for name in sorted(result.diagnostics.reasons, key=_parse_policy_index)
        ]
        approvers = max((policy.approvers for policy in matched_policies), default=0)
        labels = merge_labels(*(policy.labels for policy in matched_policies))
        if not result.allowed:
            reasons = [policy.reason or f"forbidden by {policy.location}" for policy in matched_policies]
            return {
                "effect": Effect.DENY,
                "reasons": reasons or ["no policy permits this call"],
                "labels": labels,
            }
        roles = sorted({policy.role for policy in matched_policies if policy.role})
        if len(roles) > 1:
            raise PolicyError(
                f"the matching policies require the roles {', '.join(roles)}: a decision has one"
            )
        parking_policies = [policy for policy in matched_policies if policy.approvers or policy.confirmation]
        return {
            "effect": Effect.REQUIRE_APPROVAL if parking_policies else Effect.ALLOW,
            "reasons": [policy.reason for policy in parking_policies or matched_policies if policy.reason],
            "approvers": approvers,
            "role": roles[0] if roles else None,
            "confirmation": any(policy.confirmation for policy in matched_policies),
            "labels": labels,
        }

    def _get_policy_location(self, match: re.Match[str]) -> str:
        return self._policies[match[1]].location if match[1] in self._policies else match[0]


def _parse_policy_index(name: str) -> int:
    return int(name.removeprefix("policy"))


def _split_statements(source: str) -> Iterator[tuple[int, str]]:
    """Yields each policy's first line number and text, since cedarpy's errors have no position."""
    start, counted_offset, line = None, 0, 1
    for token in _TOKEN.finditer(source):
        if start is None and not token[0].startswith("//"):
            start = token.start()
            line += source.count("\n", counted_offset, start)
            counted_offset = start
        if token[0] == ";":
            yield line, source[start : token.end()]
            start = None
    if start is not None:
        yield line, source[start:]


def _parse_policy(text: str, location: str) -> _CedarPolicy:
    try:
        parsed = orjson.loads(cedarpy.policies_to_json_str(text))
    except ValueError as error:
        raise PolicyError(f"{location}: {error}") from None
    if len(parsed["staticPolicies"]) != 1:
        raise PolicyError(f"{location}: a template is never linked, so it would not apply: fill in its slots")
    (policy,) = parsed["staticPolicies"].values()
    annotations = policy.get("annotations", {})
    for name in annotations:
        if name not in _ANNOTATIONS:  # a misspelt @require_approval would allow the call
            raise PolicyError(f"{location}: unknown annotation @{name}: use @{', @'.join(_ANNOTATIONS)}")
    approvers = 0
    if "require_approval" in annotations:
        count = annotations["require_approval"] or "1"
        if policy["effect"] != "permit" or count not in map(str, range(1, MAX_APPROVERS + 1)):
            raise PolicyError(
                f"{location}: @require_approval goes on a permit,"
                f' with 1 to {MAX_APPROVERS} approvers, as ("2")'
            )
        approvers = int(count)
    role, confirmation = annotations.get("require_role"), "require_confirmation" in annotations
    if "require_role" in annotations and (policy["effect"] != "permit" or not is_name("role", role)):
        raise PolicyError(f'{location}: @require_role goes on a permit, with a role\'s name, as ("finance")')
    if confirmation and (policy["effect"] != "permit" or annotations["require_confirmation"]):
        raise PolicyError(f"{location}: @require_confirmation goes on a permit, with no value")
    approvers = approvers or int(role is not None)
    labels = re.split(r"\s*,\s*", annotations["labels"] or "") if "labels" in annotations else []
    if not all(is_name("label", label) for label in labels):
        raise PolicyError(f'{location}: @labels takes lower-case names, as ("private, untrusted")')
    return _CedarPolicy(text, location, annotations.get("reason"), approvers, role, confirmation, labels)


def _convert_to_cedar(value: Any, convert_number: Callable[[Decimal], Any]) -> Any:
    if isinstance(value, str | bool):
        return value
    if isinstance(value, dict):
        if not _ESCAPE_KEYS.isdisjoint(value):
            raise PolicyError("the input has a key that Cedar would read as an entity or a function call")
        return {
            key: _convert_to_cedar(item, convert_number) for key, item in value.items() if item is not None
        }
    if isinstance(value, list):
        return [_convert_to_cedar(item, convert_number) for item in value]
    return {"null": True} if value is None else convert_number(Decimal(repr(value)))


def _convert_number(value: Decimal) -> Any:
    if value != value.to_integral_value() and _convert_to_long(value.scaleb(4)) is not None:
        return {"__extn": {"fn": "decimal", "arg": f"{value:f}"}}
    return _convert_to_micros(value, scale=0)


def _convert_to_micros(value: Decimal, scale: int = 6) -> Any:
    """Scales by 10**`scale`, never rounding. A non-Long result becomes a record, so comparing it fails."""
    scaled_integer = _convert_to_long(value.scaleb(scale))
    return {"number": str(value)} if scaled_integer is None else scaled_integer


def _convert_to_long(value: Decimal) -> int | None:
    return int(value) if -_LONG_LIMIT <= value < _LONG_LIMIT and value == value.to_integral_value() else None
