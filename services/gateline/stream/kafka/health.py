"""Measures whether each stage is running and keeping up, for `gateline status` and for the HTTP API.

It needs only the permission to describe the stages' groups and inputs, and reads no record.
"""

import asyncio
from collections.abc import Container, Iterable, Mapping
from contextlib import aclosing

from gateline.core.stage_health import SLOW_LAG_SECONDS, StageHealth
from gateline.stream.kafka.groups import GroupInspector
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.log import Partition
from gateline.stream.topology import INDEXER, VIEWS, load_topology

_AGE_RESOLUTION_MS = 100


def list_toolsets(topics: Iterable[str]) -> list[str]:
    """Infers the toolsets from topic names, which needs no access to the control topic."""
    prefix = load_topology().stages["executor"].input.format(toolset="")
    return [name.removeprefix(prefix) for name in sorted(topics) if name.startswith(prefix)]


async def measure_stage_health(
    log: KafkaLog,
    toolsets: Iterable[str],
    processed_offsets: Mapping[Partition, int] | None = None,
    unavailable_topics: Container[str | None] = (),
) -> list[StageHealth]:
    """Return the stage instances in the pipeline's order, then the indexer and the views.

    `processed_offsets` are positions in the inputs that may be more recent than the committed offsets.
    """
    inputs: dict[str, str | None] = {
        name: spec.input for name, spec in load_topology().get_stage_instances(toolsets).items()
    }
    async with aclosing(GroupInspector(log.settings)) as inspector:
        partition_counts = await inspector.fetch_partition_counts()
        stages = []
        # These two commit no offsets.
        for name, topic in (inputs | {INDEXER: None, VIEWS: None}).items():
            partitions = [Partition(topic or "", n) for n in range(partition_counts.get(topic or "", 0))]
            partitions = [] if topic in unavailable_topics else partitions
            member_count = await inspector.count_members(name)
            offsets = await inspector.fetch_offsets(name, partitions) if partitions else []
            positions = {
                partition: max(offset, (processed_offsets or {}).get(partition, 0))
                for partition, offset in zip(partitions, offsets, strict=True)
            }
            stages.append((name, member_count, positions))
    return await asyncio.gather(*(_measure_stage(log, *stage) for stage in stages))


async def _measure_stage(
    log: KafkaLog, name: str, member_count: int, committed_offsets: dict[Partition, int]
) -> StageHealth:
    lag_count, lag_ms, now = 0, 0, log.get_time_ms()
    end_offsets = await log.fetch_end_offsets([*committed_offsets]) if committed_offsets else []
    for (partition, offset), end_offset in zip(committed_offsets.items(), end_offsets, strict=True):
        if offset < end_offset:
            lag_count += end_offset - offset
            lag_ms = max(lag_ms, await _find_record_age(log, partition, offset, now))
    lag_seconds = lag_ms / 1000
    return StageHealth(
        name=name,
        state="stopped" if not member_count else "slow" if lag_seconds >= SLOW_LAG_SECONDS else "running",
        members=member_count,
        lag=lag_count,
        lag_seconds=lag_seconds,
    )


async def _find_record_age(log: KafkaLog, partition: Partition, offset: int, now: int) -> int:
    """Kafka maps only times to offsets, so search for the age in ms: first by doubling, then by bisection."""

    async def is_older_than(age_ms: int) -> bool:
        first_offset = await log.fetch_offset_at_time(partition, now - age_ms)
        return first_offset is None or first_offset > offset

    low, high = 0, 8 * _AGE_RESOLUTION_MS
    while await is_older_than(high):
        if 2 * high > now:
            return 0  # The record has been deleted, so `offset` is not a real position.
        low, high = high, 2 * high
    while high - low > max(_AGE_RESOLUTION_MS, low // 1000):
        middle = (low + high) // 2
        low, high = (middle, high) if await is_older_than(middle) else (low, middle)
    return low
