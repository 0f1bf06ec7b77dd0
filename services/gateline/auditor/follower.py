"""Follows one tenant's chain as it grows, with the payloads that its records reference."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, closing
from typing import Any, NamedTuple, Self

from gateline.auditor.payload_store import PayloadStore
from gateline.auditor.report import CorruptRecordError
from gateline.auditor.selection import RecordMatcher
from gateline.auditor.temporary_storage import open_temporary_database
from gateline.auditor.topics import TenantTopics, parse_intact_record
from gateline.core.chain import ChainHead
from gateline.core.errors import UnavailableError
from gateline.stream.index import MAX_TIME, get_key_time, merge_intervals
from gateline.stream.log import LogReader, Record, read_until

logger = logging.getLogger("gateline.auditor")

_POLL_TIMEOUT = 1.0
_RETRY_DELAY = 1.0
_PAYLOAD_RETENTION_MS = 60_000
"""How long before the current record a payload can be written and still be found without the index."""
_CHECKPOINT_INTERVAL_MS = 10_000


class ChainCursor(NamedTuple):
    """A position in a chain: the next offset to read, and the record before it, if that is known."""

    offset: int
    head: ChainHead | None = None


class FollowedRecord(NamedTuple):
    line: bytes
    record: dict[str, Any]
    cursor: ChainCursor
    """Resumes after this record."""


class ChainFollower:
    """Use it with `async with`. It checks each record's hash and link, and retries while Kafka is down.

    It starts at `cursor`, else at `matcher.since`, else at the chain's end. Its memory use is constant.
    """

    def __init__(
        self, topics: TenantTopics, matcher: RecordMatcher, cursor: ChainCursor | None = None
    ) -> None:
        self._topics, self._matcher, self._start_cursor = topics, matcher, cursor
        self._exit_stack = AsyncExitStack()
        self._payload_reader: LogReader | None = None
        self._checkpoints: deque[tuple[int, int]] = deque()
        """The broker's time of a payload, and the store's position after it."""
        self._batch_time = self._batch_append_time = 0

    async def __aenter__(self) -> Self:
        topics = self._topics
        self.cursor = self._start_cursor or ChainCursor(await self._find_start_offset())
        async with AsyncExitStack() as stack:
            self._chain_reader = await topics.log.open_reader(topics.chain, self.cursor.offset)
            stack.push_async_callback(self._chain_reader.aclose)
            self.payload_store = PayloadStore(stack.enter_context(closing(open_temporary_database())))
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._exit_stack.aclose()

    async def read_batch(self) -> list[FollowedRecord]:
        """Wait for the next matching records. Raises `CorruptRecordError` if the chain breaks."""
        while True:
            batch = await retry_outages(lambda: self._chain_reader.poll_records(_POLL_TIMEOUT))
            if matches := [entry for entry in map(self._link_record, batch) if self._matcher(entry.record)]:
                self._batch_time, self._batch_append_time = matches[0].record["time"], batch[0].timestamp
                return matches

    async def load_payloads(self, keys: Iterable[bytes]) -> None:
        """Put the last batch's payloads `keys` in `payload_store`, except those that have been erased."""
        required_keys = set(keys)
        await retry_outages(lambda: self._load_payloads(required_keys))

    async def _find_start_offset(self) -> int:
        topics = self._topics
        (end_offset,) = await topics.log.fetch_end_offsets([topics.chain])
        ranges = (
            [] if self._matcher.since is None else await topics.find_chain_ranges(self._matcher, end_offset)
        )
        return ranges[0].start if ranges else end_offset

    def _link_record(self, stored: Record) -> FollowedRecord:
        record, head = parse_intact_record(stored.value), self.cursor.head
        if record["tenant"] != self._topics.tenant or (
            head and (record["seq"], record["prev"]) != (head.seq + 1, head.hash)
        ):
            seq = head.seq + 1 if head else record["seq"]
            raise CorruptRecordError(f"the chain breaks at record {seq}: run `gateline audit verify`")
        self.cursor = ChainCursor(stored.offset + 1, ChainHead(record["seq"], record["hash"]))
        return FollowedRecord(stored.value or b"", record, self.cursor)

    async def _load_payloads(self, keys: set[bytes]) -> None:
        topics, store = self._topics, self.payload_store
        while self._checkpoints and self._checkpoints[0][0] < self._batch_append_time - _PAYLOAD_RETENTION_MS:
            store.delete_payloads(self._checkpoints.popleft()[1])
        (end_offset,) = await topics.log.fetch_end_offsets([topics.payloads])
        if self._payload_reader is None:
            ranges = await topics.payload_index.find_ranges(
                [(self._batch_time - _PAYLOAD_RETENTION_MS, MAX_TIME)]
            )
            start_offset = min(ranges[0].start, end_offset) if ranges else end_offset
            self._payload_reader = await topics.log.open_reader(topics.payloads, start_offset)
            self._exit_stack.push_async_callback(self._payload_reader.aclose)
        # Reading to the end applies every erasure, even while the chain is read from the past.
        async for batch in read_until(self._payload_reader, end_offset):
            self._store_payloads(batch)
            if (
                not self._checkpoints
                or batch[-1].timestamp >= self._checkpoints[-1][0] + _CHECKPOINT_INTERVAL_MS
            ):
                self._checkpoints.append((batch[-1].timestamp, store.get_position()))
        if missing_keys := {key for key in keys if not store.has_key(key)}:
            intervals = merge_intervals((time, time) for time in map(get_key_time, missing_keys))
            async for batch in topics.payload_index.read_records(intervals):
                self._store_payloads([record for record in batch if record.key in missing_keys])

    def _store_payloads(self, records: Sequence[Record]) -> None:
        self.payload_store.add_payloads((record.key or b"", record.value) for record in records)


async def retry_outages[T](operation: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await operation()
        except UnavailableError as error:
            logger.warning("reading the chain failed and will be retried: %s", error)
            await asyncio.sleep(_RETRY_DELAY)
