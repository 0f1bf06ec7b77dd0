"""Reads one tenant's chain and payloads from the log."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import closing
from itertools import compress
from typing import Any, NamedTuple

from gateline.auditor.exports import ExportEntry, Payload, ProgressCallback, SignedHead, get_payload_keys
from gateline.auditor.payload_store import PayloadRecord, PayloadStore
from gateline.auditor.person_names import NameResolver
from gateline.auditor.report import MALFORMED_RECORD_ERRORS, CorruptRecordError
from gateline.auditor.selection import RecordMatcher
from gateline.auditor.temporary_storage import open_temporary_database
from gateline.core.chain import HEAD_HEADER, read_record
from gateline.stream.index import (
    MAX_TIME,
    Interval,
    OffsetIndex,
    get_id_interval,
    get_key_time,
    merge_intervals,
)
from gateline.stream.log import Log, Partition, Record, read_last_record, read_range, read_to_end

_MAX_TAIL_READS = 5


class ChainTail(NamedTuple):
    """The chain's end offset, its last record, and that record's signed head."""

    end_offset: int = 0
    line: bytes | None = None
    token: str | None = None


def parse_intact_record(line: bytes | None) -> dict[str, Any]:
    """Parse `line` and check its own hash. Its link to the previous record is not checked."""
    try:
        record, is_intact = read_record(line or b"", hashes_only=True)
        if is_intact and type(record["time"]) is int and type(record["type"]) is str:
            get_payload_keys(record)
            return record
    except MALFORMED_RECORD_ERRORS:
        pass
    raise CorruptRecordError("a record of the chain is damaged: run `gateline audit verify`")


class TenantTopics:
    def __init__(self, log: Log, tenant: str) -> None:
        self.log, self.tenant = log, tenant
        self.chain, self.payloads = Partition(f"audit.{tenant}"), Partition(f"payloads.{tenant}")
        self.chain_index, self.payload_index = OffsetIndex(log, self.chain), OffsetIndex(log, self.payloads)

    def create_name_resolver(self) -> NameResolver:
        return NameResolver(self.chain_index, self.payload_index)

    async def read_tail(self) -> ChainTail:
        # A read can end inside a batch that is being written, and only a batch's last record is signed.
        for _ in range(_MAX_TAIL_READS):
            if (last := await read_last_record(self.log, self.chain)) is None:
                return ChainTail()
            if token := dict(last.headers).get(HEAD_HEADER):
                break
        assert last is not None
        return ChainTail(last.offset + 1, last.value, token.decode(errors="replace") if token else None)

    def read_chain(self, start: int, end: int) -> AsyncIterator[Sequence[Record]]:
        return read_range(self.log, self.chain, start, end)

    async def read_payloads(self, start: int) -> AsyncIterator[tuple[list[PayloadRecord], int]]:
        """Yield batches of payloads from offset `start`, each with the next offset to read."""
        async for batch in read_to_end(self.log, self.payloads, start):
            yield [(record.key or b"", record.value) for record in batch], batch[-1].offset + 1

    async def find_chain_ranges(self, matcher: RecordMatcher, end: int) -> list[range]:
        """The non-empty offset ranges before `end` in which `matcher` can accept a record."""
        ranges = [range(end)]
        if matcher.since is not None or matcher.until is not None:
            interval = matcher.since or 0, MAX_TIME if matcher.until is None else matcher.until
            ranges = await self.chain_index.find_ranges([interval])
        return [clipped for offsets in ranges if (clipped := range(offsets.start, min(offsets.stop, end)))]

    async def read_erasure_seqs(self, matcher: RecordMatcher) -> dict[str, int]:
        """By call, the `seq` of its last erasure, for every call whose records `matcher` can accept."""
        (end,) = await self.log.fetch_end_offsets([self.chain])
        ranges, seqs = await self.find_chain_ranges(matcher, end), {}
        async for batch in self.read_chain(ranges[0].start if ranges else end, end):
            for stored in batch:
                if b'"type":"erased"' in (stored.value or b""):
                    record = parse_intact_record(stored.value)
                    seqs.update(dict.fromkeys(record.get("calls", ()), record["seq"]))
        return seqs

    async def read_export_entries(
        self,
        matcher: RecordMatcher,
        *,
        payloads: bool,
        progress: ProgressCallback | None = None,
        repeat_requests: bool = False,
    ) -> AsyncGenerator[ExportEntry]:
        """Yield the entries of an export. With no filter, even corrupt records are yielded unchanged.

        With `repeat_requests`, a call's request precedes each of its records, and not only the first.
        """
        with closing(open_temporary_database()) as database:
            store, names = PayloadStore(database), self.create_name_resolver()
            # Load most payloads before reading the tail, to shorten the race with a concurrent erasure.
            offset = await self._load_payloads(store, 0) if payloads and matcher.matches_all else 0
            tail = await self.read_tail()
            ranges = await self.find_chain_ranges(matcher, tail.end_offset)
            if payloads and matcher.matches_all:
                await self._load_payloads(store, offset)
                if tail.token:
                    yield SignedHead(tail.token)
            elif payloads:
                await self._load_referenced_payloads(store, matcher, names, ranges, repeat_requests)
            async for batch in self.chain_index.read_ranges(ranges):
                lines = await _filter_lines(batch, matcher, names)
                # A filter may leave out the grant's record, which would bring the name.
                if payloads and not matcher.matches_all and not repeat_requests:
                    records = [record for record in map(parse_intact_record, lines) if "ref" in record]
                    for payload in dict.fromkeys(filter(None, await names.find_payloads(records))):
                        yield payload
                for line in lines:
                    keys = _parse_payload_keys(line) if payloads else []
                    if payloads and repeat_requests:
                        keys += await self._find_earlier_request(store, parse_intact_record(line))
                    for key in keys:
                        if (content := store.get_payload(key)) is not None:
                            yield Payload(key, content)
                    yield line
                if progress:
                    progress(batch[-1].offset + 1, tail.end_offset)

    async def _find_earlier_request(self, store: PayloadStore, record: dict[str, Any]) -> list[bytes]:
        """Return the key of the call's request, if an earlier record references it."""
        if "ref" not in record or "request" in record["payloads"] or record.get("gate") == "grant":
            return []
        if len(keys := store.find_request_keys(record["call"])) < 2:
            return keys
        # The harness reused the call's id.
        async for batch in self.chain_index.read_records([get_id_interval(record["call"])]):
            for stored in batch:
                if record["call"].encode() in (stored.value or b""):
                    other = parse_intact_record(stored.value)
                    if other.get("ref") == record["ref"] and "request" in other["payloads"]:
                        return [get_payload_keys(other)["request"]]
        return []

    async def _load_referenced_payloads(
        self,
        store: PayloadStore,
        matcher: RecordMatcher,
        names: NameResolver,
        ranges: list[range],
        with_requests: bool,
    ) -> None:
        """Payloads are indexed by their call's id, which can be older than the referencing record."""
        intervals: list[Interval] = []
        async for batch in self.chain_index.read_ranges(ranges):
            lines = await _filter_lines(batch, matcher, names)
            keys = [key for line in lines for key in _parse_payload_keys(line)]
            if with_requests:
                keys += [call.encode() for line in lines if (call := parse_intact_record(line).get("call"))]
            times = list(map(get_key_time, keys))
            intervals = merge_intervals([*intervals, *zip(times, times, strict=True)])
        async for batch in self.payload_index.read_records(intervals):
            store.add_payloads([(record.key or b"", record.value) for record in batch])

    async def _load_payloads(self, store: PayloadStore, offset: int) -> int:
        async for payload_records, end in self.read_payloads(offset):
            store.add_payloads(payload_records)
            offset = end
        return offset


async def match_records(
    records: Sequence[dict[str, Any]], matcher: RecordMatcher, names: NameResolver
) -> list[bool]:
    """Return whether `matcher` accepts each of `records`."""
    return list(map(matcher, await names.resolve_records(records) if matcher.needs_names else records))


async def _filter_lines(batch: Sequence[Record], matcher: RecordMatcher, names: NameResolver) -> list[bytes]:
    lines = [record.value or b"null" for record in batch]
    if matcher.matches_all:
        return lines
    return list(compress(lines, await match_records(list(map(parse_intact_record, lines)), matcher, names)))


def _parse_payload_keys(line: bytes) -> list[bytes]:
    try:
        return list(get_payload_keys(read_record(line, hashes_only=True)[0]).values())
    except MALFORMED_RECORD_ERRORS:
        return []
