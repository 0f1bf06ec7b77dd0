"""The Kafka implementation of `LogReader`. It prefetches one batch of records."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import override

import msgspec
from aiokafka import TopicPartition, errors
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.memory_records import MemoryRecords

from gateline.stream.kafka.clients import REQUEST_TIMEOUT, translate_errors
from gateline.stream.kafka.cluster import (
    MAX_FETCH_BYTES,
    READ_COMMITTED,
    START_OFFSET,
    ClusterClient,
    FetchedPartition,
)
from gateline.stream.kafka.shared_fetcher import SharedFetcher
from gateline.stream.log import Headers, Record

logger = logging.getLogger("gateline.kafka")

_MAX_RECORDS_PER_POLL = 20_000
"""One batch can hold millions of empty records, and decoding them at once would block the event loop."""
_MAX_WAIT_MS = 10_000
_ERROR_BACKOFF = 0.05
_OPEN_TRANSACTION_BACKOFF = 0.005
_FETCH_BYTES_PER_OFFSET = 256
_MIN_FETCH_BYTES = 64 * 2**10


class _KafkaRecord(msgspec.Struct, gc=False):
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


type _Batch = tuple[list[_KafkaRecord], int]
"""Records, and the offset to read after them."""


class KafkaReader:
    _end_offset = float("inf")
    """Nothing is fetched or decoded once the position has reached it."""
    skips_compressed_batches = False
    """For a topic that untrusted clients write, if the broker does not bound a batch's decompressed size."""

    def __init__(
        self, client: ClusterClient, partition: TopicPartition, offset: int | None, isolation_level: int
    ) -> None:
        self._client, self._partition, self._isolation_level = client, partition, isolation_level
        self._position = offset
        self._fetched_batches: Iterator[_Batch] = iter(())
        self._read_task = asyncio.create_task(self._read_records())

    async def poll_records(self, timeout: float) -> Sequence[Record]:
        task = self._read_task
        if not task.done():
            await asyncio.wait([task], timeout=timeout)
        if not task.done() or task is not self._read_task:
            return ()
        with translate_errors():
            if task.cancelled():
                raise errors.KafkaConnectionError("the reader is closed")
            try:
                records, self._position = task.result()
            finally:
                self._read_task = asyncio.create_task(self._read_records())
        return records

    async def get_position(self) -> int:
        if self._position is not None:
            return self._position
        with translate_errors():
            async with asyncio.timeout(REQUEST_TIMEOUT):
                return await self._resolve_position()

    async def aclose(self) -> None:
        if not self._read_task.cancel() and not self._read_task.cancelled():
            self._read_task.exception()  # Otherwise asyncio would log it as never retrieved.
        await self._release_client()

    async def _resolve_position(self) -> int:
        if self._position is None:
            (start_offset,) = await self._client.fetch_offsets([self._partition], START_OFFSET)
            # Another task may have resolved the position and advanced it meanwhile.
            self._position = self._position or start_offset
        return self._position

    async def _read_records(self) -> _Batch:
        """Wait for at least one record. The position advances past markers and aborted records meanwhile."""
        records: list[_KafkaRecord] = []
        byte_count = 0
        while (self._position or 0) < self._end_offset:
            for batch_records, next_offset in self._fetched_batches:
                records += batch_records
                if not records:
                    self._position = next_offset
                # A compressed response can hold far more than `MAX_FETCH_BYTES`, so decode it in parts.
                byte_count += sum([len(record.value or b"") for record in batch_records])
                if (
                    byte_count >= MAX_FETCH_BYTES
                    or len(records) >= _MAX_RECORDS_PER_POLL
                    or next_offset >= self._end_offset
                ):
                    break
            if records:
                return records, next_offset
            if (self._position or 0) < self._end_offset:
                await self._client.retry_request(self._fetch_batches)
        return [], self._position or 0

    async def _fetch_batches(self) -> None:
        position, (topic, number) = await self._resolve_position(), self._partition
        error_code, aborted_transactions, data = await self._fetch_partition(position)
        if error_code == errors.OffsetOutOfRangeError.errno:
            self._position = None
        elif error_code == errors.TopicAuthorizationFailedError.errno:
            raise errors.TopicAuthorizationFailedError(topic)
        elif error_code:
            # The other errors are transient, and aiokafka does not know that of the newer codes.
            await asyncio.sleep(_ERROR_BACKOFF)
            raise errors.StaleMetadata(self._partition)
        else:
            self._fetched_batches = _decode_batches(
                data, number, position, aborted_transactions, self.skips_compressed_batches
            )

    async def _fetch_partition(self, offset: int) -> FetchedPartition:
        client, partition = self._client, self._partition
        leader = client.get_leader(partition)
        return (
            await client.fetch_partitions(leader, {partition: offset}, self._isolation_level, _MAX_WAIT_MS)
        )[partition]

    async def _release_client(self) -> None:
        await self._client.aclose()


class RangeKafkaReader(KafkaReader):
    """Fetches little more than `offsets`, on a `client` that it shares."""

    def __init__(
        self, client: ClusterClient, partition: TopicPartition, offsets: range, isolation_level: int
    ) -> None:
        self._end_offset = offsets.stop
        self._max_bytes = max(len(offsets) * _FETCH_BYTES_PER_OFFSET, _MIN_FETCH_BYTES)
        super().__init__(client, partition, offsets.start, isolation_level)

    @override
    async def _fetch_partition(self, offset: int) -> FetchedPartition:
        client, partition = self._client, self._partition
        leader, max_bytes = client.get_leader(partition), min(self._max_bytes, MAX_FETCH_BYTES)
        # A fetch that waited in the broker would delay the other readers' requests on its connection.
        fetched = await client.fetch_partitions(
            leader, {partition: offset}, self._isolation_level, 0, max_bytes
        )
        self._max_bytes = 2 * max_bytes
        if not fetched[partition].data:  # An open transaction starts at or before `offset`.
            await asyncio.sleep(_OPEN_TRANSACTION_BACKOFF)
        return fetched[partition]

    @override
    async def _release_client(self) -> None:
        """The log closes it."""


class SharedKafkaReader(KafkaReader):
    def __init__(self, fetcher: SharedFetcher, partition: TopicPartition, offset: int) -> None:
        self._fetcher = fetcher
        super().__init__(fetcher.client, partition, offset, READ_COMMITTED)

    @override
    async def _fetch_partition(self, offset: int) -> FetchedPartition:
        return await self._fetcher.fetch_partition(self._partition, offset)

    @override
    async def _release_client(self) -> None:
        """The log closes it."""


def _decode_batches(
    data: bytes,
    partition: int,
    start_offset: int,
    aborted_transactions: Sequence[tuple[int, int]],
    skip_compressed: bool,
) -> Iterator[_Batch]:
    """Yield each batch in `data`, without markers, aborted records and records before `start_offset`.

    `aborted_transactions` holds the producer id and first offset of each aborted transaction in `data`.
    """
    upcoming_aborts = sorted(aborted_transactions, key=lambda transaction: transaction[1], reverse=True)
    aborted_producers = set()
    batches = MemoryRecords(data)
    while batches.has_next():
        batch, records = batches.next_batch(), []
        if not batch.validate_crc():
            raise errors.CorruptRecordException(f"the batch at offset {batch.base_offset} has an invalid CRC")
        while upcoming_aborts and upcoming_aborts[-1][1] < batch.next_offset:
            aborted_producers.add(upcoming_aborts.pop()[0])
        is_aborted = batch.is_transactional and batch.producer_id in aborted_producers
        if batch.is_control_batch:
            if is_aborted and any(ControlRecord.parse(marker.key) == ABORT_MARKER for marker in batch):
                aborted_producers.remove(batch.producer_id)
        elif skip_compressed and batch.compression_type:
            logger.warning(
                "skipped the batch at offset %d: clients may not compress on this cluster", batch.base_offset
            )
        elif not is_aborted:
            # aiokafka cannot decode a header name that is not UTF-8, nor the rest of that batch.
            with suppress(UnicodeDecodeError):
                for record in batch:
                    if (offset := record.offset) >= start_offset:
                        headers = tuple(record.headers)
                        records.append(
                            _KafkaRecord(
                                partition, offset, record.timestamp, record.key, record.value, headers
                            )
                        )
                        if len(records) == _MAX_RECORDS_PER_POLL:
                            yield records, offset + 1
                            records = []
        yield records, batch.next_offset
