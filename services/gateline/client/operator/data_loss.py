"""Refuses a change that would invalidate stored idempotency keys or recorded spending.

Comparing definitions finds the edits that could lose data, and the log is read only for those. Editing a tool
that has never run, or a limit with no usage in its window, needs no confirmation.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import orjson

from gateline.client.operator.cap_edits import describe_lossy_edit
from gateline.client.operator.change import ControlChange
from gateline.client.operator.journal_search import find_tools_with_keys
from gateline.core import meters
from gateline.core.caps import CapEntry, Caps, format_counter_name, format_rate_account, iterate_caps
from gateline.core.catalog import CALLER, SideEffect, ToolSpec
from gateline.core.errors import ConfigError
from gateline.core.schema_graph import SchemaGraph
from gateline.stream.log import Log, Partition, read_to_end
from gateline.stream.topology import load_topology


class DataLossError(ConfigError):
    """The change would discard stored keys or spending, and was not confirmed. Nothing was changed."""


class _LimitEdit(NamedTuple):
    description: str
    state_key: str
    """The meter's key in the budget gate's state. A key that ends in `/` is a prefix for every account."""


async def check_data_loss(change: ControlChange, log: Log) -> None:
    key_edits = dict(_find_key_edits(change))
    losses = [
        f"tool {name}: {key_edits[name]}, so its stored idempotency keys would no longer match, and a retry"
        " of a finished call could run again"
        for name in sorted(await find_tools_with_keys(log, key_edits))
    ]
    if limit_edits := [*_find_cap_edits(change), *_find_rate_limit_edits(change)]:
        usage = await _read_usage(log, {edit.state_key for edit in limit_edits}, change.now)
        losses += [
            f"{edit.description}, so the {usage[edit.state_key]} used in its current window would be lost"
            for edit in limit_edits
            if usage[edit.state_key] != "0"
        ]
    if losses:
        raise DataLossError(
            "nothing was changed, because this edit discards stored keys or spending:\n"
            + "".join(f"  {loss}\n" for loss in losses)
            + "Undo the edit, or confirm it with --accept-data-loss (in Python, accept_data_loss=True)"
        )


def describe_new_caps(change: ControlChange) -> list[str]:
    """Return a warning for each new cap: a tenant's usage of a meter is recorded only while it is capped."""
    return [
        f"tenant {tenant}: the new cap on {meter} does not count what was spent while it did not exist;"
        " spending under an earlier cap can still count until it leaves that cap's window"
        for tenant, previous in change.control.tenants.items()
        for counter_name, (meter, _) in _index_caps(change.get_entry("tenants", tenant)["caps"]).items()
        if counter_name not in _index_caps(previous["caps"])
    ]


def _find_key_edits(change: ControlChange) -> Iterator[tuple[str, str]]:
    for name, previous in (change.control.removed_tools | change.control.tools).items():
        if previous.side_effect == SideEffect.READ:
            continue
        if current := change.get_entry("tools", name):
            if description := _describe_key_edit(previous, current):
                yield name, description
        elif new_name := _find_new_name(previous, change):
            yield name, f"it appears to be renamed to {new_name}"


def _describe_key_edit(previous: ToolSpec, current: ToolSpec) -> str | None:
    if current.side_effect == SideEffect.READ:
        return "it becomes a READ"
    previous_key, current_key = previous.key or CALLER, current.key or CALLER
    if previous_key != current_key:
        return f"its idempotency_key changes from {previous_key} to {current_key}"
    if current.key_ttl_ms and current.key_ttl_ms < (previous.key_ttl_ms or math.inf):
        return f"its idempotency_key_ttl is {'shortened' if previous.key_ttl_ms else 'set'}"
    for argument in current_key if isinstance(current_key, list) else ():
        before, after = (_get_argument_types(tool.input_schema, argument) for tool in (previous, current))
        if before and after and before.isdisjoint(after):
            return f"its key argument {argument} changes from {sorted(before)} to {sorted(after)}"
    return None


def _get_argument_types(root: dict[str, Any], argument: str) -> set[str]:
    """Return the JSON types that the schema of `argument` declares, following unions and references."""
    types: set[str] = set()
    argument_schema = SchemaGraph(root).root.properties.get(argument)
    nodes = [argument_schema] if argument_schema else []
    for node in nodes:
        declared = node.keywords.get("type", [])
        types.update([declared] if isinstance(declared, str) else declared)
        branches = [branch for union in node.unions.values() for branch in union]
        nodes += [other for other in node.conjuncts + branches if other not in nodes]
    # 5 and 5.0 produce the same idempotency key, and null produces none.
    return {"number" if name == "integer" else name for name in types} - {"null"}


def _find_new_name(removed: ToolSpec, change: ControlChange) -> str | None:
    """Return the name of a tool that `change` adds and that resembles `removed`.

    `removed` may have been removed by an earlier apply.
    """
    control = change.control
    is_removed_now = removed.name in control.tools
    for name in change.list_names("tools"):
        added: ToolSpec = change.get_entry("tools", name)
        if name in control.tools or (name in control.removed_tools and not is_removed_now):
            continue
        if (added.side_effect == SideEffect.READ) != (removed.side_effect == SideEffect.READ):
            continue
        arguments, removed_arguments = (
            {*tool.input_schema.get("properties", ())} for tool in (added, removed)
        )
        has_same_key = isinstance(added.key, list) and {*added.key} == {*(removed.key or ())}
        if arguments == removed_arguments or (
            is_removed_now and (has_same_key or added.capability == removed.capability)
        ):
            return name
    return None


def _index_caps(caps: Caps) -> dict[str, tuple[str, CapEntry]]:
    """Map each counter name to the meter and the cap."""
    return {format_counter_name(meter, cap): (meter, cap) for meter, cap in iterate_caps(caps)}


def _find_cap_edits(change: ControlChange) -> Iterator[_LimitEdit]:
    for tenant, entry in change.control.tenants.items():
        caps = change.get_entry("tenants", tenant)["caps"]
        added_meters, current = ", ".join(sorted(caps.keys() - entry["caps"].keys())), _index_caps(caps)
        for counter_name, (meter, previous) in _index_caps(entry["caps"]).items():
            if counter_name in current:
                description = describe_lossy_edit(previous, current[counter_name][1])
            elif meter not in caps and added_meters:
                description = f"is replaced by one on {added_meters}"
            else:
                description = None
            if description:
                state_key = meters.format_meter_key("tenant", tenant, counter_name, "")
                yield _LimitEdit(f"tenant {tenant}: the cap on {meter} {description}", state_key)


def _find_rate_limit_edits(change: ControlChange) -> Iterator[_LimitEdit]:
    for name, previous in (change.control.removed_tools | change.control.tools).items():
        if previous.rate_limit is None:
            continue
        by = previous.rate_limit.get("by")
        if current := change.get_entry("tools", name):
            window_seconds = current.rate_limit["window_seconds"] if current.rate_limit else 0
            description = (
                "gets a longer window" if window_seconds > previous.rate_limit["window_seconds"] else ""
            )
            if current.rate_limit and current.rate_limit.get("by") != by:
                description = "changes its `by`"
        else:
            new_name = _find_new_name(previous, change)
            description = f"appears to move to {new_name}" if new_name else ""
        for tenant in change.control.tenants if description else ():
            state_key = meters.format_meter_key("rate", tenant, "calls", format_rate_account(name, by, ""))
            yield _LimitEdit(f"tenant {tenant}: the rate limit of tool {name} {description}", state_key)


async def _read_usage(log: Log, state_keys: set[str], now: int) -> dict[str, str]:
    """Return the amount that is reserved or spent in the current window, for each of `state_keys`."""
    topic = load_topology().stages["budget"].state_topic
    stored: dict[tuple[str, str], bytes | None] = {}
    for partition in range(await log.fetch_partition_count(topic)):
        async for records in read_to_end(log, Partition(topic, partition)):
            for record in records:
                key = (record.key or b"").decode()
                for state_key in state_keys & {key, key.rpartition("/")[0] + "/"}:
                    stored[state_key, key] = record.value
    usage = dict.fromkeys(state_keys, meters.ZERO)
    for (state_key, _), value in stored.items():
        if value:
            meter = meters.Meter.from_json(orjson.loads(value))
            meter.advance_time(now)
            usage[state_key] = meters.EXACT.add(usage[state_key], meter.used)
    return {state_key: meters.format_amount(amount) for state_key, amount in usage.items()}
