"""Describes how control entries differ, in the keys and units of `gateline.toml`."""

import hashlib
from collections.abc import Mapping
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any

from gateline.client.operator.change import ControlChange
from gateline.core.caps import CapEntry, to_cap_list
from gateline.core.catalog import ToolSpec
from gateline.core.control import DeploymentEntry, PolicyEntry
from gateline.core.differences import Difference, find_differences
from gateline.core.durations import format_milliseconds

SHORT_HASH_LENGTH = 12
_MAX_CHANGED_LINES = 50
_MAX_COMPARED_LINES = 5000
"""`SequenceMatcher` is quadratic. A longer file is reported by its hash alone."""


def diff_policies(
    change: ControlChange, subject: str, old: PolicyEntry | None, new: PolicyEntry | None
) -> list[Difference]:
    if old == new:
        return []
    views = [_describe_policy(change, policy) for policy in (old, new)]
    if old and new:
        old_files, new_files = (change.get_entry("bundles", policy["bundle"]).files for policy in (old, new))
        # Not data files, which may list people: the chain cannot be erased.
        for name in sorted(old_files.keys() & new_files.keys()):
            if name.endswith((".rego", ".cedar")) and old_files[name] != new_files[name]:
                for location, *texts in _list_changed_lines(old_files[name], new_files[name]):
                    for view, text in zip(views, texts, strict=True):
                        view[f"{name} {location}"] = text or None
    return find_differences(
        subject, *(views if subject == "policy" else ({"policy": view} for view in views))
    )


def _list_changed_lines(old_text: str, new_text: str) -> list[tuple[str, str, str]]:
    """Return the position in `new_text`, and the old and new line, of the first `_MAX_CHANGED_LINES`."""
    old_lines, new_lines = old_text.splitlines(), new_text.splitlines()
    if max(len(old_lines), len(new_lines)) > _MAX_COMPARED_LINES:
        return []
    changes = [
        (f"line {new_start + index + 1}" if new else f"old line {old_start + index + 1}", old, new)
        for tag, old_start, old_end, new_start, new_end in SequenceMatcher(
            a=old_lines, b=new_lines
        ).get_opcodes()
        if tag != "equal"
        for index, (old, new) in enumerate(
            zip_longest(
                map(str.strip, old_lines[old_start:old_end]),
                map(str.strip, new_lines[new_start:new_end]),
                fillvalue="",
            )
        )
        if old != new
    ]
    if (omitted_count := len(changes) - _MAX_CHANGED_LINES) > 0:
        changes[_MAX_CHANGED_LINES:] = [("further changed lines", "", str(omitted_count))]
    return changes


def diff_tenant_rules(
    subject: str, old: Mapping[str, Any] | None, new: Mapping[str, Any]
) -> list[Difference]:
    """Compare everything but the policy, which `diff_policies` compares."""
    return find_differences(subject, _describe_tenant_rules(old or {}), _describe_tenant_rules(new))


def diff_approvers(tenant: str, old: list[str], new: list[str]) -> list[Difference]:
    return find_differences(f"tenant {tenant}", {"approvers": old}, {"approvers": new})


def diff_settings(old: DeploymentEntry | None, new: DeploymentEntry) -> list[Difference]:
    """Compare the deployment's settings, except its policy and its defaults for tenants."""
    return find_differences("settings", _describe_settings(old) if old else {}, _describe_settings(new))


def diff_tenant_defaults(
    change: ControlChange, old: DeploymentEntry | None, new: DeploymentEntry
) -> list[Difference]:
    old_rules: dict[str, Any] = (
        {**old["tenant_defaults"], "approvers": old["default_approvers"]} if old else {}
    )
    new_rules = {**new["tenant_defaults"], "approvers": new["default_approvers"]}
    return diff_tenant_rules("tenant_defaults", old_rules, new_rules) + diff_policies(
        change, "tenant_defaults", old_rules.get("policy"), new["tenant_defaults"]["policy"]
    )


def diff_tools(name: str, old: ToolSpec | None, new: ToolSpec | None) -> list[Difference]:
    subject = f"tool {name}"
    if old and new:
        views = [_describe_tool(tool) for tool in (old, new)]
        # The annotated schema repeats the input schema, so it is reported only if nothing else changed.
        return find_differences(subject, *views) or find_differences(
            subject, *({"input_schema": tool.annotated_schema} for tool in (old, new))
        )
    old_text, new_text = (
        f"{tool.side_effect}, capability {tool.capability}" if tool else None for tool in (old, new)
    )
    return [Difference(subject=subject, key=None, old=old_text, new=new_text)]


def _describe_policy(change: ControlChange, policy: PolicyEntry | None) -> dict[str, Any]:
    if policy is None:
        return {}
    bundle = change.get_entry("bundles", policy["bundle"])
    return {
        "hash": policy["bundle"][:SHORT_HASH_LENGTH],
        "engine": bundle.engine,
        "files": {
            name: hashlib.sha256(text.encode()).hexdigest()[:SHORT_HASH_LENGTH]
            for name, text in bundle.files.items()
        },
        **{key: value for key, value in policy.items() if key != "bundle" and value not in ([], {})},
    }


def _describe_tenant_rules(rules: Mapping[str, Any]) -> dict[str, Any]:
    caps = {}
    for meter, entry in rules.get("caps", {}).items():
        cap_list = [_describe_cap(cap) for cap in to_cap_list(entry)]
        caps[meter] = (
            cap_list[0] if len(cap_list) == 1 else {str(index): cap for index, cap in enumerate(cap_list)}
        )
    omitted_keys = ("policy", "partition", "own")
    if "retention" in rules:
        rules = {**rules, "retention": format_milliseconds(rules["retention"])}
    return _omit_keys({**rules, "caps": caps}, omitted_keys)


def _describe_cap(cap: CapEntry) -> dict[str, Any]:
    if isinstance(per := cap["per"], str):
        return {"max": cap["max"], "per": per, "tz": cap["tz"], "by": cap["by"]}
    return {"max": cap["max"], "per": format_milliseconds(per), "by": cap["by"]}


def _describe_settings(deployment: DeploymentEntry) -> dict[str, Any]:
    renamed: dict[str, dict[str, Any]] = {
        "kafka": {"partitions": deployment["partitions"], "replication": deployment["replication"]},
        "approvals": {"expires": format_milliseconds(deployment["approvals_expire"])},
        "limits": {"max_tool_timeout": deployment["max_tool_timeout"]},
    }
    if "erasure_deadline" in deployment:
        renamed["limits"]["erasure_deadline"] = format_milliseconds(deployment["erasure_deadline"])
    for name, entry in deployment.get("oauth", {}).items():
        renamed.setdefault("oauth", {})[name] = _omit_keys(
            {**entry, **entry["settings"]}, ("settings", "ca_certificates")
        )
    omitted_keys = (
        *("oauth", "erasure_deadline", "broker_delay"),
        *("partitions", "replication", "approvals_expire", "max_tool_timeout"),
        *("policy", "tenant_defaults", "default_approvers", "removed_toolsets", "generation"),
    )
    return renamed | _omit_keys(deployment, omitted_keys)


def _describe_tool(tool: ToolSpec) -> dict[str, Any]:
    fields = {**tool.to_json(), "idempotency_key": tool.key}
    return _omit_keys(fields, ("key", "annotated_schema", "legacy_digest"))


def _omit_keys(values: Mapping[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    """Also omits empty lists and tables, which mean the same as an absent key."""
    return {key: value for key, value in values.items() if key not in keys and value not in ([], {})}
