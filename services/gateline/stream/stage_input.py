"""One input partition of a stage: fetches ahead, unpacks record batches and tracks the processed position."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import NamedTuple

from gateline.core.errors import GatelineError, LogTruncatedError
from gateline.stream import record_batch
from gateline.stream.log import Log, LogReader, Partition, Record

logger = logging.getLogger("gateline.stream")

_MAX_BUFFERED_BYTES = 4 * 2**20
_RECORD_OVERHEAD_BYTES = 256
"""The memory that a buffered record takes even if it is empty."""
_MAX_OPERATOR_SENDERS = 32
_POLL_TIMEOUT = 5.0
_CATCH_UP_POLL_TIMEOUT = 0.02
"""A fetch that holds only transaction markers moves the position and returns nothing."""


class CatchUp(NamedTuple):
    """When an input's end offset was fetched."""

    tick: int
    """Orders it against the fetches of all inputs."""
    time: int


@dataclass(slots=True)
class InputBatch:
    """The messages of one record batch, or the records of one fetch if external clients write the topic."""

    messages: Sequence[bytes | Record]
    offset: int
    end_offset: int
    timestamp: int
    size: int
    tick: int
    header: record_batch.BatchHeader | None = None
    malformed_record: Record | None = None
    is_redelivery_request: bool = False
    catch_up: CatchUp | None = None
    """Set on an empty batch that follows everything up to a fetched end offset."""

    def locate_message(self, index: int) -> tuple[int, int]:
        """Return the offset of the message's record, and its index there. Both are stable across fetches."""
        message = self.messages[index]
        return (self.offset, index) if isinstance(message, bytes) else (message.offset, 0)


class StageInput:
    def __init__(
        self,
        log: Log,
        partition: Partition,
        position: tuple[int, int],
        *,
        is_external: bool = False,
        sender_sequences: dict[str, int] | None,
        create_catch_up: Callable[[], CatchUp],
        on_fetch: Callable[[], None],
    ) -> None:
        """`sender_sequences` is None if the topic's writer is not trusted. Its headers are then ignored."""
        self.partition = partition
        self.offset, self.skip_count = position
        self.sender_sequences = sender_sequences
        self.batches: deque[InputBatch] = deque()
        self.buffered_bytes = self.buffered_count = 0
        self.is_urgent = False
        """True if a caller may be waiting for a buffered message."""
        self.is_redelivery_requested = False
        self.first_fetch_time = 0
        """The monotonic time at which the buffer stopped being empty."""
        self.caught_up = CatchUp(-1, -1)
        """Everything that was committed before this has been processed."""
        self.blocked_until_tick = -1
        """Its first message waits until the stage's own input has caught up to this tick."""
        self.visible_tick = -1
        """Batches that were fetched later are not offered yet."""
        self._log, self._is_external = log, is_external
        self._create_catch_up, self._on_fetch = create_catch_up, on_fetch
        self._fetch_offset = self.offset
        self._fetched_sequences = dict(sender_sequences or {})
        self._has_capacity = asyncio.Event()
        self._is_catch_up_requested = False
        self._long_poll: asyncio.Timeout | None = None
        self._reader: LogReader | None = None

    @property
    def is_full(self) -> bool:
        return self.buffered_bytes >= _MAX_BUFFERED_BYTES

    def iterate_batches(self, max_bytes: int) -> Iterator[tuple[InputBatch, int]]:
        """Yield buffered batches up to `max_bytes`, each with the index of its first unprocessed message."""
        skip_count, total_bytes = self.skip_count, 0
        for batch in self.batches:
            if batch.tick > self.visible_tick:
                return
            yield batch, min(skip_count, len(batch.messages))
            skip_count = max(skip_count - len(batch.messages), 0)
            if (total_bytes := total_bytes + batch.size) >= max_bytes:
                return

    def advance_position(self, message_count: int) -> list[Record]:
        """Mark `message_count` more messages as processed. Return the malformed records that this passes."""
        self.skip_count += message_count
        malformed_records = []
        while self.batches and self.skip_count >= len(self.batches[0].messages):
            if self.batches[0].is_redelivery_request and self.is_redelivery_requested:
                break  # It arrived during this batch. Passing it would tell the requester that it is done.
            batch = self.batches.popleft()
            self.offset, self.caught_up = batch.end_offset, batch.catch_up or self.caught_up
            self.skip_count -= len(batch.messages)
            self.buffered_count -= len(batch.messages)
            self.buffered_bytes -= batch.size
            if batch.header and batch.header.sender and self.sender_sequences is not None:
                _record_sequence(batch.header.sender, batch.header.sequence, self.sender_sequences)
            if batch.malformed_record:
                malformed_records.append(batch.malformed_record)
        self.is_urgent = self.is_urgent and bool(self.batches)
        self._has_capacity.set()
        return malformed_records

    def request_catch_up(self) -> None:
        """Fetch the end offset, and update `caught_up` once everything before it has been processed."""
        self._is_catch_up_requested = True
        if self._long_poll and not self._long_poll.expired():
            self._long_poll.reschedule(0)

    async def get_idle_offset(self) -> int:
        """Return `offset`, or the position past the last transaction marker, which would count as lag."""
        position = await self._reader.get_position() if self._reader else self.offset
        return self.offset if self.batches else position

    async def run_fetch_loop(self) -> None:
        while True:
            try:
                async with aclosing(
                    await self._log.open_reader(self.partition, self._fetch_offset)
                ) as reader:
                    self._reader = reader
                    await self._fetch_records(reader)
            except GatelineError as error:
                if self.sender_sequences is not None:
                    raise
                # An untrusted writer must not be able to stop the stage's other inputs.
                logger.warning("reading %s failed; retrying: %s", self.partition.topic, error)
                self._is_catch_up_requested = True
                await asyncio.sleep(1)
            finally:
                self._reader = None

    async def _fetch_records(self, reader: LogReader) -> None:
        while True:
            if self._is_catch_up_requested:
                self._is_catch_up_requested, catch_up = False, self._create_catch_up()
                (end_offset,) = await self._log.fetch_end_offsets([self.partition])
                while await reader.get_position() < end_offset:
                    await self._wait_for_capacity()
                    self._buffer_records(await reader.poll_records(_CATCH_UP_POLL_TIMEOUT))
                offset = self._fetch_offset
                self._buffer_batch(InputBatch((), offset, offset, 0, 0, catch_up.tick, catch_up=catch_up))
                self._on_fetch()
                continue
            with suppress(TimeoutError):
                try:
                    async with asyncio.timeout(None) as self._long_poll:
                        await self._wait_for_capacity()
                        self._buffer_records(await reader.poll_records(_POLL_TIMEOUT))
                finally:
                    self._long_poll = None

    async def _wait_for_capacity(self) -> None:
        while self.is_full:
            self._has_capacity.clear()
            await self._has_capacity.wait()

    def _buffer_records(self, records: Sequence[Record]) -> None:
        if records:
            # A reader whose offset is out of range starts again at the first record.
            if records[0].offset < self._fetch_offset and self.sender_sequences is not None:
                raise LogTruncatedError(f"{self.partition.topic} ends before offset {self._fetch_offset}")
            self._fetch_offset = records[-1].offset + 1
        tick = self._create_catch_up().tick
        for batch in (self._group_records if self._is_external else self._unpack_records)(records, tick):
            self._buffer_batch(batch)
        self._on_fetch()

    def _buffer_batch(self, batch: InputBatch) -> None:
        if not self.batches:
            self.first_fetch_time = self._log.get_monotonic_ms()
        self.batches.append(batch)
        self.buffered_bytes += batch.size
        self.buffered_count += len(batch.messages)
        self.is_urgent = self.is_urgent or not (batch.header and batch.header.is_background)

    def _group_records(self, records: Sequence[Record], tick: int) -> Iterator[InputBatch]:
        start = size = 0
        for end, record in enumerate(records, 1):
            size += len(record.value or b"") or _RECORD_OVERHEAD_BYTES
            if size >= record_batch.MAX_BATCH_BYTES or end == len(records):
                first_offset = records[start].offset
                yield InputBatch(
                    records[start:end], first_offset, record.offset + 1, record.timestamp, size, tick
                )
                start, size = end, 0

    def _unpack_records(self, records: Sequence[Record], tick: int) -> Iterator[InputBatch]:
        for record in records:
            size = len(record.value or b"") + len(record.key or b"") + _RECORD_OVERHEAD_BYTES
            batch = InputBatch((), record.offset, record.offset + 1, record.timestamp, size, tick)
            try:
                if self.sender_sequences is None:
                    record_batch.check_batch_size(record.value or b"")
                header, lines = record_batch.unpack_messages(record.value)
            except (ValueError, NotImplementedError) as error:
                if isinstance(error, NotImplementedError) and self.sender_sequences is not None:
                    raise
                batch.malformed_record = record
            else:
                if self.sender_sequences is None:
                    batch.header, batch.messages = header, lines
                elif header.is_redelivery_request:
                    self.is_redelivery_requested = batch.is_redelivery_request = True
                elif not record_batch.is_repeated(header, self._fetched_sequences):
                    batch.header, batch.messages = header, lines
            yield batch


def _record_sequence(sender: str, sequence: int, sequences: dict[str, int]) -> None:
    """Every commit stores `sequences`, so it keeps only the operator's most recent sessions."""
    if sender.startswith(record_batch.OPERATOR_SENDER_PREFIX):
        sequences.pop(sender, None)
        sessions = [name for name in sequences if name.startswith(record_batch.OPERATOR_SENDER_PREFIX)]
        if len(sessions) >= _MAX_OPERATOR_SENDERS:
            del sequences[sessions[0]]
    sequences[sender] = sequence
