"""Derives each `control.<toolset>` topic, the subset of `control` that an untrusted executor may read."""

from collections.abc import Iterable
from typing import Any

import orjson

from gateline.core.control import ToolsetDeploymentEntry, format_toolset_control_topic
from gateline.stream.log import Log, Partition, read_to_end

KINDS = (
    "tools",
    "grant_keys",
    "head_keys",
    "closed_grants",
    "revoked_grants",
    "revoked_agents",
    "revoked_people",
    "suspended",
    "disabled_tools",
    "settings",
    "versions",
)
"""The kinds of control entry that `derive_entry` accepts."""


def derive_entry(toolset: str, kind: str, value: Any) -> Any:
    """Return what the executor of `toolset` may read of a control entry as JSON, or None for nothing."""
    if value is None:
        return None
    match kind:
        case "tools":
            return value.to_json() if value.toolset == toolset else None
        case "grant_keys" | "head_keys":  # The ids of the head keys identify the deployment.
            return True
        case (
            "closed_grants"
            | "revoked_grants"
            | "revoked_agents"
            | "revoked_people"
            | "suspended"
            | "disabled_tools"
            | "versions"
        ):
            return value
        case "settings":
            entry = ToolsetDeploymentEntry(
                partitions=value["partitions"],
                max_tool_timeout=value["max_tool_timeout"],
                generation=value.get("generation", 0),
                toolsets=[toolset] if toolset in value["toolsets"] else [],
            )
            if "erasure_deadline" in value:
                entry["erasure_deadline"] = value["erasure_deadline"]
            if "max_record_bytes" in value:
                entry["max_record_bytes"] = value["max_record_bytes"]
            if toolset in value.get("oauth", ()):
                entry["oauth_resource"] = value["oauth"][toolset]["resource"]
            return entry
    return None


async def read_stored_entries(log: Log, toolset: str) -> dict[str, bytes]:
    """Return the latest value of each key on the control topic of `toolset`."""
    values = {
        (record.key or b"").decode(errors="replace"): record.value
        async for records in read_to_end(log, Partition(format_toolset_control_topic(toolset)))
        for record in records
    }
    return {key: value for key, value in values.items() if value is not None}


def diff_entries(
    toolset: str, entries: Iterable[tuple[str, str, Any]], stored: dict[str, bytes]
) -> dict[str, Any]:
    """Return the writes that make `stored` match `entries`, which are all of (kind, name, value)."""
    expected = {
        f"{kind}/{name}": derived
        for kind, name, value in entries
        if (derived := derive_entry(toolset, kind, value)) is not None
    }
    # A grant's revocation or closing is permanent, and may have been committed since `entries` were read.
    deletions = {
        key: None
        for key in stored
        if key not in expected and not key.startswith(("revoked_grants/", "closed_grants/"))
    }
    return deletions | {
        key: value for key, value in expected.items() if stored.get(key) != orjson.dumps(value)
    }
