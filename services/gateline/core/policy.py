"""Policy bundles, decisions, and the input that a policy engine receives."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

import orjson

from gateline.core.arguments import EffectiveArguments, apply_substitutions
from gateline.core.catalog import ToolSpec
from gateline.core.codes import Code, Refusal
from gateline.core.schema_graph import JsonPath, iterate_members


class Effect(StrEnum):
    ALLOW = "ALLOW"
    DENY = "DENY"
    REQUIRE_APPROVAL = "REQUIRE_APPROVAL"


@dataclass(frozen=True)
class PolicyBundle:
    engine: str
    """`opa`, `rego`, `cedar`, or `module:object` for a custom engine."""
    files: dict[str, str] = field(default_factory=dict)
    """The rules' text, by relative path."""

    @cached_property
    def version(self) -> str:
        return hashlib.sha256(
            orjson.dumps([self.engine, self.files], option=orjson.OPT_SORT_KEYS)
        ).hexdigest()

    def to_json(self) -> dict[str, Any]:
        return {"engine": self.engine, "files": self.files}


@dataclass(frozen=True)
class Decision:
    effect: Effect
    reasons: list[str] = field(default_factory=list)
    approvers: int = 1
    version: str = ""
    """The hash of the rules that were evaluated."""
    failed: bool = False
    """True if the engine returned no valid decision. `effect` is then DENY."""
    role: str | None = None
    """Only approvers who hold this role count."""
    confirmation: bool = False
    """The person in the grant's `on_behalf_of` must confirm the call before approvers are asked."""
    labels: list[str] = field(default_factory=list)
    """Added to the call's session, whatever the effect."""


def describe_requirements(approvers: int, role: str | None, confirmation: bool) -> str:
    """Say what a REQUIRE_APPROVAL decision needs, such as `confirmation, then 2 of role finance`."""
    approval = [f"{approvers} of role {role}" if role else str(approvers)] if approvers else []
    return ", then ".join(["confirmation", *approval] if confirmation else approval)


def record_substitutions(effective: EffectiveArguments) -> dict[str, Any]:
    """The facts from which `restore_arguments` gives the effective arguments, without the tool's schema."""
    defaults, substitutions = {}, []
    for path, value, default_schema in effective.substitutions:
        if default_schema and len(path) == 1:
            defaults[path[0]] = value
        else:
            substitutions.append((path, value))
    return {"defaults": defaults, "substitutions": substitutions} if substitutions else {"defaults": defaults}


def restore_arguments(facts: dict[str, Any], sent_arguments: dict[str, Any]) -> dict[str, Any]:
    return apply_substitutions({**facts["defaults"], **sent_arguments}, facts.get("substitutions", ()))


def describe_substitutions(facts: dict[str, Any], sent_arguments: dict[str, Any]) -> dict[str, Any]:
    """The fields of an approval request: `defaults` to display, and `substitutions` to apply."""
    if "substitutions" not in facts:
        return {"defaults": facts["defaults"]}
    top_level = [([name], value) for name, value in facts["defaults"].items()]
    return {
        "defaults": dict(_iterate_added_values(sent_arguments, restore_arguments(facts, sent_arguments), ())),
        "substitutions": [*top_level, *facts["substitutions"]],
    }


def list_substitutions(description: dict[str, Any]) -> list[Any]:
    """The argument of `apply_substitutions`, from the fields that `describe_substitutions` returned."""
    top_level = [([name], value) for name, value in description.get("defaults", {}).items()]
    substitutions: list[Any] = description.get("substitutions", top_level)
    return substitutions


def _iterate_added_values(sent: Any, effective: Any, path: JsonPath) -> Iterator[tuple[str, Any]]:
    """Each property that only `effective` has, under a dotted path such as `options.force`."""
    for step, member in iterate_members(effective):
        if isinstance(step, str) and step not in sent:
            yield ".".join(map(str, (*path, step))), member
        elif member is not sent[step]:
            yield from _iterate_added_values(sent[step], member, (*path, step))


def check_required_context(required_names: Iterable[str], context: dict[str, Any]) -> None:
    if missing_names := [name for name in required_names if context.get(name) is None]:
        raise Refusal(Code.POLICY_ERROR, f"the context lacks {', '.join(missing_names)}")


def build_facts(
    tool: ToolSpec, arguments: dict[str, Any], actor: dict[str, Any], usage: dict[str, Any], decided_at: str
) -> dict[str, Any]:
    """The part of an engine's input that is not in the request. It is recorded with the decision."""
    return {
        "action": {
            "tool": tool.name,
            "capability": tool.capability,
            "side_effect": tool.side_effect,
            "tier": tool.tier,
            "annotations": tool.annotations,
        },
        **record_substitutions(tool.resolver.resolve_arguments(arguments)),
        "actor": actor,
        "usage": usage,
        "decided_at": decided_at,
    }


def build_policy_input(facts: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    """An engine's input, from the two payloads that are recorded with every decision."""
    engine_input = {
        "action": {**facts["action"], "arguments": restore_arguments(facts, request["arguments"])},
        "actor": facts["actor"],
        "context": request["context"],
        "session": {"labels": facts.get("session_labels", [])},
        "tenant": facts.get("tenant", {}),
        "usage": facts["usage"],
        "decided_at": facts["decided_at"],
    }
    if "resource" in request:
        engine_input["resource"] = facts.get("resource", request["resource"])
    return engine_input
