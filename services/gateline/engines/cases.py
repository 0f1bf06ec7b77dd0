"""Runs a policy against the test cases in `cases.toml`."""

import copy
import datetime
import difflib
import math
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from gateline.config.files import parse_toml, read_text
from gateline.core import times
from gateline.core.catalog import SideEffect
from gateline.core.names import is_name
from gateline.core.policy import Decision, Effect, PolicyBundle
from gateline.core.sessions import merge_labels
from gateline.core.settings import Config, PolicySettings
from gateline.engines.bundles import detect_engine
from gateline.engines.case_inputs import CaseEnvironment, find_policy, get_policy_path
from gateline.engines.contract import PolicyError
from gateline.engines.engines import PolicyEngines

CASES_FILE = "cases.toml"
_EVALUATION_TIMEOUT = 30.0
_ERROR = "ERROR"

_DEFAULT_TIME = "2026-01-14T15:00:00+00:00"
_MANDATORY_CONTEXT_PATHS = (("context", "mode"), ("context", "as_of"))

_FIELD_DEFAULTS: dict[str, Any] = {
    "tool": "tool",
    "capability": "tool:tool",
    "side_effect": "WRITE",
    "tier": "Medium",
    "annotations": {},
    "arguments": {},
    "agent": "agent",
    "tenant": "tenant",
    "on_behalf_of": None,
    "context": {"mode": "paper", "as_of": _DEFAULT_TIME},
    "usage": {"grant": {"calls": {"used": 0, "cost": 1}}, "tenant": {}},
}
_ACTOR_FIELDS = ("agent", "tenant", "on_behalf_of", "delegators")
_FIELD_TYPES: dict[str, type] = {
    **{name: dict if isinstance(value, dict) else str for name, value in _FIELD_DEFAULTS.items()},
    "decided_at": str,
    "expect": str,
    "approvers": int,
    "role": str,
    "confirmation": bool,
    "policy_data": dict,
    "resource": dict,
    "reason": str,
    "without": list,
    "session_labels": list,
    "labels": list,
}
_TYPE_NAMES = {dict: "a table", str: "a string", int: "an integer", bool: "true or false", list: "a list"}
_FIELD_CHOICES = {
    "expect": [*Effect, _ERROR],
    "side_effect": list(SideEffect),
    "tier": ["Low", "Medium", "High", "Critical"],
}


@dataclass(frozen=True)
class PolicyCase:
    name: str
    input: dict[str, Any]
    """As the case states it, before the project's tools and settings are applied."""
    expect: str
    """An effect, or ERROR for a DENY caused by an evaluation failure."""
    approvers: int | None = None
    reason: str | None = None
    """A substring that one of the decision's reasons must contain."""
    explicit_keys: frozenset[str] = frozenset()
    """The keys that the case or `[defaults]` sets."""
    role: str | None = None
    """Empty if the decision must have no role."""
    confirmation: bool | None = None
    labels: list[str] | None = None
    """The labels that the decision must add."""


@dataclass(frozen=True)
class PolicyCaseResult:
    case: PolicyCase
    decision: Decision
    problems: list[str]
    """Empty if the case passed."""

    def to_json(self) -> dict[str, Any]:
        return {
            "case": self.case.name,
            "passed": not self.problems,
            "problems": self.problems,
            "decision": asdict(self.decision),
        }


def read_cases(file: Path) -> list[PolicyCase]:
    try:
        table = _convert_toml_to_json(parse_toml(read_text(file, PolicyError)))
        _check_keys(table, ("defaults", "cases"))
        if not table.get("cases") or not all(isinstance(part, dict) for part in table.values()):
            raise PolicyError('there are no cases: add one as [cases."its name"]')
        return [
            _parse_case(name, table.get("defaults", {}), fields) for name, fields in table["cases"].items()
        ]
    except (tomllib.TOMLDecodeError, PolicyError) as error:
        raise PolicyError(f"{file}: {error}") from None


async def run_cases(
    engines: PolicyEngines,
    bundle: PolicyBundle,
    cases: list[PolicyCase],
    environment: CaseEnvironment | None = None,
) -> list[PolicyCaseResult]:
    """Evaluates `cases`. A case that is not allowed also fails if omitting one context value allows it."""
    await engines.check_bundle(bundle)
    environment = environment or CaseEnvironment()
    results = []
    for case in cases:
        paths = [
            path
            for path in _iterate_key_paths(case.input["context"], ("context",))
            if path not in _MANDATORY_CONTEXT_PATHS
        ]
        variants = [case.input, *(_remove_path(case.input, path) for path in paths)]
        prepared = [environment.prepare_input(variant) for variant in variants]
        inputs = [item for item in prepared if not isinstance(item, Decision)]
        decisions = iter(await engines.decide(bundle, inputs, _EVALUATION_TIMEOUT))
        decision, *variant_decisions = [
            item if isinstance(item, Decision) else next(decisions) for item in prepared
        ]
        problems = [
            *environment.find_conflicts(case.input, case.explicit_keys),
            *_describe_mismatches(case, decision),
        ]
        if shortage := environment.find_role_shortage(case.input, decision):
            problems.append(shortage)
        if decision.effect is not Effect.ALLOW:
            problems += [
                f"it becomes ALLOW when {'.'.join(path)} is left out"
                for path, variant_decision in zip(paths, variant_decisions, strict=True)
                if variant_decision.effect is Effect.ALLOW
            ]
        results.append(PolicyCaseResult(case, decision, problems))
    return results


def _describe_mismatches(case: PolicyCase, decision: Decision) -> Iterator[str]:
    outcome = _ERROR if decision.failed else decision.effect
    if outcome != case.expect:
        reasons = f" ({'; '.join(decision.reasons)})" if decision.reasons else ""
        yield f"expected {case.expect}, got {outcome}{reasons}"
        return
    if case.approvers not in (None, decision.approvers):
        yield f"expected {case.approvers} approvers, got {decision.approvers}"
    if case.labels not in (None, decision.labels):
        yield f"expected the labels {case.labels}, got {decision.labels}"
    if case.role not in (None, decision.role or ""):
        yield f"expected role {case.role!r}, got {decision.role or 'none'}"
    if case.confirmation not in (None, decision.confirmation):
        yield f"expected {'a' if case.confirmation else 'no'} confirmation"
    if case.reason is not None and not any(case.reason in reason for reason in decision.reasons):
        yield f"expected a reason with {case.reason!r}, got {decision.reasons}"


def _parse_case(name: str, defaults: dict[str, Any], case_table: Any) -> PolicyCase:
    try:
        if not isinstance(case_table, dict):
            raise PolicyError("it must be a table")
        explicit_fields = _merge_tables(defaults, case_table)
        _check_fields(explicit_fields)
        fields = _merge_tables(
            {**_FIELD_DEFAULTS, "capability": f"tool:{explicit_fields.get('tool', 'tool')}"}, explicit_fields
        )
        _fill_usage_defaults(fields["usage"])
        for path in explicit_fields.get("without", []):
            fields = _remove_path(fields, tuple(str(path).split(".")))
        as_of = _normalize_time("context.as_of", fields.get("context", {}).get("as_of", _DEFAULT_TIME))
        decided_at = _normalize_time("decided_at", fields.get("decided_at", as_of))
    except PolicyError as error:
        raise PolicyError(f"case {name!r}: {error}") from None
    input_fields = {key: fields[key] for key in _FIELD_DEFAULTS if key in fields}
    input = {"context": input_fields.pop("context", {}), "usage": input_fields.pop("usage", {})}
    input["actor"] = {key: input_fields.pop(key) for key in _ACTOR_FIELDS if key in input_fields}
    input |= {"action": input_fields, "decided_at": decided_at}
    input["session"] = {"labels": explicit_fields.get("session_labels", [])}
    if "resource" in fields:
        input["resource"] = fields["resource"]
    if "policy_data" in fields:
        input["tenant"] = fields["policy_data"]
    return PolicyCase(
        name,
        input,
        explicit_fields["expect"],
        explicit_fields.get("approvers"),
        explicit_fields.get("reason"),
        frozenset(explicit_fields),
        role=explicit_fields.get("role"),
        confirmation=explicit_fields.get("confirmation"),
        labels=explicit_fields.get("labels"),
    )


def _normalize_time(key: str, value: Any) -> str:
    try:
        return times.to_text(times.from_text(value))
    except TypeError, ValueError:
        raise PolicyError(f"{key} is {value!r}, but must be an RFC 3339 time with an offset") from None


def _check_fields(fields: dict[str, Any]) -> None:
    _check_keys(fields, _FIELD_TYPES)
    for key, value in fields.items():
        if type(value) is not _FIELD_TYPES[key]:
            raise PolicyError(f"{key} must be {_TYPE_NAMES[_FIELD_TYPES[key]]}, not {value!r}")
        if key in _FIELD_CHOICES and value not in _FIELD_CHOICES[key]:
            raise PolicyError(f"{key} must be one of {', '.join(_FIELD_CHOICES[key])}, not {value!r}")
    for key in fields.keys() & {"session_labels", "labels"}:
        if not all(is_name("label", label) for label in fields[key]):
            raise PolicyError(
                f"{key} must list names of lower-case letters, digits, '-' or '_', not {fields[key]!r}"
            )
        fields[key] = merge_labels(fields[key])
    if "expect" not in fields:
        raise PolicyError(f"it needs `expect`: one of {', '.join(_FIELD_CHOICES['expect'])}")
    for key in ("approvers", "role", "confirmation"):
        if key in fields and fields["expect"] != Effect.REQUIRE_APPROVAL:
            raise PolicyError(f"{key} requires expect = REQUIRE_APPROVAL, but expect is {fields['expect']}")


def _check_keys(table: Any, allowed_keys: Collection[str]) -> None:
    if not isinstance(table, dict):
        raise PolicyError(f"{table!r} must be a table with {', '.join(allowed_keys)}")
    for key in table:
        if key not in allowed_keys:
            close_matches = difflib.get_close_matches(key, allowed_keys, n=1)
            raise PolicyError(f"unknown key {key!r}: use {', '.join(close_matches or allowed_keys)}")


def _fill_usage_defaults(usage: dict[str, Any]) -> None:
    _check_keys(usage, ("grant", "tenant"))
    for scope, meters in usage.items():
        if not isinstance(meters, dict):
            raise PolicyError(f"usage.{scope} must be a table of meters")
        for name, meter in meters.items():
            _check_keys(meter, ("used", "cost", "max"))
            meters[name] = {"used": 0, "cost": 0, "max": None, **meter}


def _merge_tables(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = copy.deepcopy(base)
    for key, value in overrides.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge_tables(base[key], value) if both_tables else copy.deepcopy(value)
    return merged


def _iterate_key_paths(table: dict[str, Any], parent: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for key, value in table.items():
        yield (*parent, key)
        if isinstance(value, dict):
            yield from _iterate_key_paths(value, (*parent, key))


def _remove_path(table: Any, path: tuple[str, ...]) -> dict[str, Any]:
    key, *remaining_path = path
    if not isinstance(table, dict) or key not in table:
        raise PolicyError(f"`without` names {key!r}, which the case does not have")
    if remaining_path:
        return {**table, key: _remove_path(table[key], tuple(remaining_path))}
    return {other_key: value for other_key, value in table.items() if other_key != key}


def _convert_toml_to_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _convert_toml_to_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_convert_toml_to_json(item) for item in value]
    if isinstance(value, datetime.datetime) and value.tzinfo is None:
        raise PolicyError(f"the time {value.isoformat()} needs an offset, such as Z or -05:00")
    if isinstance(value, float) and not math.isfinite(value):
        raise PolicyError(f"the number {value} is not finite, so it cannot appear in a call")
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else value


def locate_policy_and_cases(
    directory: Path | None, config: Config | None, root: Path
) -> tuple[PolicySettings, Path]:
    """Returns the settings and cases file of the policy in `directory`, by default the project's policy."""
    path = directory.resolve() if directory else get_policy_path(config.policy if config else None, root)
    configured_policy = find_policy(config, path) if config else None
    engine = configured_policy.engine if configured_policy else detect_engine(path)
    return PolicySettings(engine, path), (path.parent if path.is_file() else path) / CASES_FILE
