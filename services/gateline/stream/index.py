"""A sparse index from ids and record times to offsets, for one tenant's topics.

A *zone* is a range of offsets together with intervals that contain every time which its records name: the
times in their ids, and the time of the event. A lookup reads the zones whose intervals overlap its own, and
all offsets after the last zone. `indexer.py` writes the zones to `index.TENANT`, off the path of calls.

A lookup misses no record, because:
- A zone is computed from the keys and values of its records, which never change. Broker timestamps and
  `offsets_for_times` are not used, and no order of times is assumed. A wrong clock only adds an interval.
- The index only says which offsets to skip. If it is absent, behind or unreadable, more is read.
- It holds digests of the last records that it covers. If they are not at their offsets, as after a restore
  or in a topic that was created again, it is ignored and rebuilt.

A running maximum of times would be smaller, but gives no upper bound: a lookup of an old id would read all
later records, and one id that is a day ahead would disable it for a day.

Each index record is a complete snapshot, so readers need only the last one, and two writers cannot corrupt
it. `FANOUT` zones of one level are replaced by a parent that holds the offset of the snapshot which lists
them, so a lookup reads a number of snapshots that is logarithmic in the topic's length.
"""

import hashlib
import logging
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import pairwise

import msgspec

from gateline.core import ids
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.field_types import FormatVersion, NonNegativeInt
from gateline.stream.log import Log, Partition, Record, read_last_record, read_range

logger = logging.getLogger("gateline.stream")

ZONE_SIZE = 1000
"""Offsets in a zone of level 0."""
FANOUT = 16
MAX_TIME = 2**53
ID_TIME_LENGTH = 13
"""Characters at the start of a UUIDv7 that hold its time."""

type Interval = tuple[NonNegativeInt, NonNegativeInt]
"""Milliseconds since the epoch. Both bounds are included."""


@dataclass(frozen=True)
class Zone:
    start: NonNegativeInt
    end: NonNegativeInt
    intervals: Sequence[Interval]
    """Inclusive bounds, in milliseconds, of the times in the records' ids and events."""
    level: NonNegativeInt = 0
    snapshot_offset: int | None = None
    """Above level 0: the offset on `index.TENANT` of the snapshot that lists this zone's children."""


@dataclass
class ZoneMap:
    """Consecutive zones of one topic, from offset 0."""

    zones: list[Zone] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)
    """Of the last records before `end`."""
    digests_start: NonNegativeInt = 0
    """The offset of the first of those records."""

    @property
    def end(self) -> int:
        return self.zones[-1].end if self.zones else 0

    async def matches_topic(self, log: Log, partition: Partition, topic_end: int) -> bool:
        """Compaction and retention remove records, so one match suffices if no record differs."""
        if topic_end < self.end:
            return False
        batches = read_range(log, partition, self.digests_start, self.end)
        digests = {compute_digest(record) async for batch in batches for record in batch}
        return bool(digests) and digests.issubset(self.digests)


type Snapshot = dict[str, ZoneMap]
"""By topic name."""


class IndexRecord(msgspec.Struct):
    """A record on `index.TENANT`: which offsets of the tenant's topics name which times."""

    v: FormatVersion
    topics: Snapshot
    """By topic name."""


class OffsetIndex:
    """Looks up records in one of a tenant's topics. Reuse an instance: it caches the loaded zones."""

    def __init__(self, log: Log, partition: Partition) -> None:
        self._log, self._partition = log, partition
        self._index_partition = get_index_partition(partition.topic.partition(".")[2])
        self._zone_map = ZoneMap()

    async def find_ranges(self, intervals: Sequence[Interval]) -> list[range]:
        """Ascending offset ranges that hold every committed record which names a time in `intervals`.

        They hold other records too. The last range may be empty, and stops at the topic's end.
        """
        (end,) = await self._log.fetch_end_offsets([self._partition])
        if not 0 <= end - self._zone_map.end < 2 * ZONE_SIZE:
            self._zone_map = await self._load_zone_map(end)
        zone_map, ranges = self._zone_map, list[range]()
        # The zones may reach past `end`, since they were loaded later.
        tail = range(zone_map.end, max(end, zone_map.end))
        for offsets in [*await self._select_zones(zone_map.zones, intervals), tail]:
            is_adjacent = ranges and ranges[-1].stop == offsets.start
            ranges.append(range(ranges.pop().start if is_adjacent else offsets.start, offsets.stop))
        return ranges

    async def read_ranges(self, ranges: Iterable[range]) -> AsyncGenerator[Sequence[Record]]:
        for offsets in ranges:
            async with aclosing(
                read_range(self._log, self._partition, offsets.start, offsets.stop)
            ) as batches:
                async for batch in batches:
                    yield batch

    async def read_records(self, intervals: Sequence[Interval]) -> AsyncGenerator[Sequence[Record]]:
        """Batches of the records in `find_ranges(intervals)`, in offset order."""
        async with aclosing(self.read_ranges(await self.find_ranges(intervals))) as batches:
            async for batch in batches:
                yield batch

    async def _load_zone_map(self, topic_end: int) -> ZoneMap:
        if await self._log.fetch_partition_count(self._index_partition.topic):
            snapshot = decode_snapshot(await read_last_record(self._log, self._index_partition))
            if zone_map := snapshot.get(self._partition.topic):
                if zone_map.end > topic_end:
                    (topic_end,) = await self._log.fetch_end_offsets([self._partition])
                if await zone_map.matches_topic(self._log, self._partition, topic_end):
                    return zone_map
        return ZoneMap()

    async def _select_zones(self, zones: Iterable[Zone], intervals: Sequence[Interval]) -> list[range]:
        ranges = []
        for zone in zones:
            if not any(low <= b and a <= high for low, high in zone.intervals for a, b in intervals):
                continue
            is_contained = any(a <= zone.intervals[0][0] and zone.intervals[-1][1] <= b for a, b in intervals)
            if not is_contained and (children := await self._load_children(zone)):
                ranges += await self._select_zones(children, intervals)
            else:
                ranges.append(range(zone.start, zone.end))
        return ranges

    async def _load_children(self, zone: Zone) -> list[Zone]:
        """Empty if `zone` has none, or if its snapshot does not list them."""
        if (offset := zone.snapshot_offset) is None:
            return []
        batches = read_range(self._log, self._index_partition, offset, offset + 1)
        records = [record async for batch in batches for record in batch]
        zone_map = decode_snapshot(records[0] if records else None).get(self._partition.topic, ZoneMap())
        children = [
            child for child in zone_map.zones if child.start >= zone.start and child.level < zone.level
        ]
        is_complete = children and (children[0].start, children[-1].end) == (zone.start, zone.end)
        return children if is_complete else []


def get_index_partition(tenant: str) -> Partition:
    return Partition(f"index.{tenant}")


def get_id_interval(identifier: str) -> Interval:
    """The interval under which records that name `identifier` are indexed."""
    time = ids.get_timestamp(identifier)
    return time, time


def get_key_time(key: bytes | None) -> int:
    """The time of the id with which `key` starts. A key without an id is indexed under 0."""
    try:
        return int((key or b"")[:ID_TIME_LENGTH].replace(b"-", b""), 16)
    except ValueError:
        return 0


def merge_intervals(intervals: Iterable[Interval], max_count: int = 8) -> list[Interval]:
    """At most `max_count` sorted intervals that cover `intervals` and leave out the widest gaps."""
    merged: list[Interval] = []
    for low, high in sorted(intervals):
        if merged and low <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(high, merged[-1][1])
        else:
            merged.append((low, high))
    if len(merged) <= max_count:
        return merged
    by_gap = sorted(range(1, len(merged)), key=lambda index: merged[index - 1][1] - merged[index][0])
    cuts = sorted(by_gap[: max_count - 1])
    return [(merged[first][0], merged[stop - 1][1]) for first, stop in pairwise([0, *cuts, len(merged)])]


def compute_digest(record: Record) -> str:
    content = b"%d %b %b" % (record.offset, record.key or b"", record.value or b"")
    return hashlib.sha256(content).hexdigest()[:16]


def encode_snapshot(snapshot: Snapshot) -> bytes:
    return msgspec.json.encode(IndexRecord(FORMAT_VERSION, snapshot))


def decode_snapshot(record: Record | None) -> Snapshot:
    if record is None:
        return {}
    try:
        return msgspec.json.decode(record.value or b"", type=IndexRecord).topics
    except ValueError:  # Includes msgspec.DecodeError.
        logger.warning("the index record at offset %d is unreadable, and is ignored", record.offset)
        return {}
