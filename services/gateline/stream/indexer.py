"""Follows each tenant's topics, and writes their zones to `index.TENANT`. `index.py` has the design."""

import asyncio
import logging
from bisect import bisect_left
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from operator import attrgetter

import msgspec
import orjson

from gateline.core import times
from gateline.core.control import CONTROL_TOPIC
from gateline.core.errors import GatelineError
from gateline.stream import index
from gateline.stream.index import Interval, Snapshot, Zone, ZoneMap, get_index_partition, get_key_time
from gateline.stream.log import (
    GroupMembership,
    Log,
    LogWriter,
    Partition,
    Record,
    read_last_record,
    read_range,
)
from gateline.stream.tables import ControlTables
from gateline.stream.topology import INDEXER

logger = logging.getLogger("gateline.stream")

POLL_INTERVAL = 2.0
_RETRY_INTERVAL = 30.0
_RECHECK_INTERVAL_MS = 3_600_000
"""How often idle topics are checked, since compaction can remove all the records of a zone map's digests."""
_DIGEST_COUNT = 16
_get_offset = attrgetter("offset")


class _IndexedChainFields(msgspec.Struct, gc=False):
    """The fields under which a chain record is indexed. The decoder skips all others."""

    type: str
    time: int
    call: str | None = None
    of: str | None = None
    repeats: str | None = None
    grant: str | None = None
    calls: tuple[str, ...] = ()


_decode_chain_fields = msgspec.json.Decoder(_IndexedChainFields).decode


def _get_key_times(records: Sequence[Record]) -> Iterable[int]:
    # Records of one millisecond share a key prefix, so most need no parsing.
    return map(get_key_time, {(record.key or b"")[: index.ID_TIME_LENGTH] for record in records})


def _get_approval_times(records: Sequence[Record]) -> Iterator[int]:
    yield from _get_key_times(records)
    for record in records:
        if record.value and "opened" in (event := orjson.loads(record.value)):
            yield event["opened"]


def _get_run_times(records: Sequence[Record]) -> Iterator[int]:
    yield from _get_key_times(records)
    for record in records:
        if record.value and not (record.key or b"").endswith(b"/content"):
            yield times.from_text(orjson.loads(record.value)["time"])


def _get_chain_times(records: Sequence[Record]) -> Iterable[int]:
    events = [_decode_chain_fields(record.value or b"") for record in records]
    identifiers = {event.call for event in events} | {event.of or event.repeats for event in events}
    # Every call names its grant, so only the grant's own record is indexed under it.
    identifiers.update([event.grant for event in events if event.type == "grant_issued"])
    identifiers.update([call for event in events for call in event.calls])
    id_prefixes = {identifier[: index.ID_TIME_LENGTH] for identifier in identifiers if identifier}
    return [*{event.time for event in events}, *(get_key_time(prefix.encode()) for prefix in id_prefixes)]


type _TimeExtractor = Callable[[Sequence[Record]], Iterable[int]]

TIME_EXTRACTORS: dict[str, _TimeExtractor] = {
    "results": _get_key_times,
    "payloads": _get_key_times,
    "approvals": _get_approval_times,
    "runs": _get_run_times,
    "audit": _get_chain_times,
}
"""The indexed topics, each with the times under which a record is found."""


class _IdleListener:
    async def assign_partitions(self, partitions: set[int], membership: GroupMembership) -> None:
        pass

    async def revoke_partitions(self) -> None:
        pass


class Indexer:
    """Replicas need no coordination: each continues from the last snapshot, whoever wrote it."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._checked_end_offsets: dict[Partition, int] = {}
        self._recheck_at = 0
        self.is_following = False
        """True if its latest pass over the tenants' topics succeeded."""

    async def run_forever(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._hold_membership())
            tasks.create_task(self._follow_topics())

    async def _hold_membership(self) -> None:
        """The group assigns no work. `gateline status` counts its members."""
        while True:
            try:
                await self._log.join_group(
                    INDEXER, CONTROL_TOPIC, _IdleListener(), instance_id=None, revoke_timeout=0
                )
            except Exception as error:
                logger.warning("the indexer could not join its group, and is reported as stopped: %s", error)
                await asyncio.sleep(_RETRY_INTERVAL)

    async def _follow_topics(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            try:
                async with (
                    aclosing(ControlTables(self._log, [CONTROL_TOPIC])) as tables,
                    aclosing(await self._log.open_writer()) as writer,
                ):
                    while True:
                        await self.index_tenants(list((await tables.refresh_control()).tenants), writer)
                        self.is_following = True
                        await asyncio.sleep(POLL_INTERVAL)
            except Exception as error:
                self.is_following = False
                is_unexpected = not isinstance(error, GatelineError)
                logger.warning("indexing failed, and is retried: %s", error, exc_info=is_unexpected)
                await asyncio.sleep(_RETRY_INTERVAL)

    async def index_tenants(self, tenants: list[str], writer: LogWriter) -> None:
        """Index each topic that has grown by `ZONE_SIZE` offsets."""
        if self._log.get_monotonic_ms() >= self._recheck_at:
            self._checked_end_offsets.clear()
            self._recheck_at = self._log.get_monotonic_ms() + _RECHECK_INTERVAL_MS
        tenant_by_partition = {
            Partition(f"{topic_prefix}.{tenant}"): tenant
            for tenant in tenants
            for topic_prefix in TIME_EXTRACTORS
        }
        index_topics = {tenant: get_index_partition(tenant).topic for tenant in tenants}
        missing = await writer.find_missing_topics(
            {*index_topics.values(), *(partition.topic for partition in tenant_by_partition)}
        )
        partitions = [
            p
            for p, tenant in tenant_by_partition.items()
            if missing.isdisjoint((p.topic, index_topics[tenant]))
        ]
        if not partitions:
            return
        for partition, end in zip(partitions, await self._log.fetch_end_offsets(partitions), strict=True):
            if abs(end - self._checked_end_offsets.get(partition, 0)) >= index.ZONE_SIZE:
                # Set first, so that a topic which cannot be read does not block the others on the retry.
                self._checked_end_offsets[partition] = end
                await self._index_topic(
                    partition, end, get_index_partition(tenant_by_partition[partition]), writer
                )

    async def _index_topic(
        self, partition: Partition, end: int, index_partition: Partition, writer: LogWriter
    ) -> None:
        async def write_snapshot(snapshot: Snapshot) -> int:
            appended = await writer.write_records(
                {index_partition: [(None, index.encode_snapshot(snapshot), ())]}
            )
            return appended[index_partition].end_offset - 1

        snapshot = index.decode_snapshot(await read_last_record(self._log, index_partition))
        zone_map = snapshot.get(partition.topic)
        if zone_map and zone_map.end > end:  # Another replica may have indexed further than `end`.
            (end,) = await self._log.fetch_end_offsets([partition])
        if zone_map is None or not await zone_map.matches_topic(self._log, partition, end):
            zone_map = snapshot[partition.topic] = ZoneMap()
        previous_end, zones = zone_map.end, zone_map.zones
        async with aclosing(self._append_zones(partition, zone_map, end)) as appended_zones:
            async for _ in appended_zones:
                while len(zones) >= index.FANOUT and zones[-index.FANOUT].level == zones[-1].level:
                    children = zones[-index.FANOUT :]
                    intervals = index.merge_intervals(i for child in children for i in child.intervals)
                    offset, level = await write_snapshot(snapshot), children[0].level + 1
                    zones[-index.FANOUT :] = [Zone(children[0].start, zone_map.end, intervals, level, offset)]
        if zone_map.end > previous_end:
            await write_snapshot(snapshot)

    async def _append_zones(self, partition: Partition, zone_map: ZoneMap, end: int) -> AsyncGenerator[Zone]:
        """Extend `zone_map` by whole zones of the records before `end`, and yield each."""
        extract_times = TIME_EXTRACTORS[partition.topic.partition(".")[0]]
        intervals: list[Interval] = []
        last_records: list[Record] = []
        async with aclosing(read_range(self._log, partition, zone_map.end, end)) as batches:
            async for batch in batches:
                while batch:
                    # Up to and including the record that fills the zone.
                    last_index = bisect_left(batch, zone_map.end + index.ZONE_SIZE - 1, key=_get_offset)
                    records, batch = batch[: last_index + 1], batch[last_index + 1 :]
                    intervals += _get_intervals(records, extract_times)
                    last_records = [*last_records, *records[-_DIGEST_COUNT:]][-_DIGEST_COUNT:]
                    if last_index < len(records):
                        zone = Zone(zone_map.end, records[-1].offset + 1, index.merge_intervals(intervals))
                        zone_map.zones.append(zone)
                        zone_map.digests = [index.compute_digest(last) for last in last_records]
                        zone_map.digests_start = last_records[0].offset
                        intervals.clear()
                        yield zone
                        await asyncio.sleep(0)  # Yield to the gates that share this event loop.


def _get_intervals(records: Sequence[Record], extract_times: _TimeExtractor) -> list[Interval]:
    """A malformed record matches every lookup, so that its reader decides what to do with it."""
    try:
        record_times = list(extract_times(records))
        if all(type(time) is int and 0 <= time <= index.MAX_TIME for time in record_times):
            return [(time, time) for time in record_times]
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        pass
    return [(0, index.MAX_TIME)]
