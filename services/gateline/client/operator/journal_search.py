"""Full scans of the journal, for the rare operator actions that depend on a deployment's history."""

import re
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from typing import Any

from gateline.stream import record_batch
from gateline.stream.log import Log, Partition, read_to_end
from gateline.stream.topology import load_topology


async def has_issued_grant(log: Log, partition: int, tenant: str, predicate: Callable[[Any], bool]) -> bool:
    """Return whether one of the tenant's `grant_issued` events satisfies `predicate`."""
    async with aclosing(read_events(log, ["grant_issued"], [partition])) as events:
        async for event in events:
            if event.get("tenant") == tenant and predicate(event):
                return True
    return False


async def find_tools_with_keys(log: Log, tool_names: Collection[str]) -> set[str]:
    """Return the subset of `tool_names` that have started a call with an idempotency key."""
    matches: set[str] = set()
    partition_count = (
        await log.fetch_partition_count(load_topology().stages["audit"].input) if tool_names else 0
    )
    async with aclosing(read_events(log, ["started"], range(partition_count))) as events:
        async for event in events:
            if event.get("key") and event.get("tool") in tool_names:
                matches.add(event["tool"])
                if len(matches) == len(tool_names):
                    break
    return matches


async def read_events(
    log: Log, event_types: Collection[str], partitions: Collection[int]
) -> AsyncGenerator[dict[str, Any]]:
    pattern = re.compile("|".join(event_types).encode())
    for partition in partitions:
        async with aclosing(
            read_to_end(log, Partition(load_topology().stages["audit"].input, partition))
        ) as batches:
            async for records in batches:
                for record in records:
                    for event in record_batch.iter_valid_messages(record.value, pattern):
                        if event.get("type") in event_types:
                            yield event
