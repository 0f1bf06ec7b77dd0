"""The Kafka implementation of `LogWriter`: an idempotent and optionally transactional producer.

It sends Kafka's requests in the caller's task. aiokafka's producer passes each through several other tasks.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from aiokafka import TopicPartition, errors
from aiokafka.client import CoordinationType
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.transaction import AddPartitionsToTxnRequest, EndTxnRequest, InitProducerIdRequest
from aiokafka.record.default_records import DefaultRecordBatch, DefaultRecordBatchBuilder

from gateline.core.errors import CredentialError, UnavailableError, WriterExpiredError
from gateline.stream.kafka.batch_compression import compress_batch
from gateline.stream.kafka.clients import REQUEST_TIMEOUT, refresh_metadata, translate_errors
from gateline.stream.kafka.cluster import ClusterClient, check_error_codes
from gateline.stream.log import AppendResult, OutgoingRecord, Partition

_TRANSACTION_TIMEOUT = 10.0
_TOPIC_PROPAGATION_TIMEOUT = 2.0
"""In seconds. For this long, a broker that does not know a topic may only be behind the others."""
_MAX_BATCH_BYTES = 2**20
_SEQUENCE_MODULUS = 2**31
_BATCH_FORMAT_VERSION = 2
_ACKS_ALL = -1


class _EncodedBatch(NamedTuple):
    data: bytearray
    record_count: int


class KafkaWriter:
    def __init__(self, client: ClusterClient, prefix: str, transactional_id: str | None) -> None:
        self._client, self._prefix = client, prefix
        self._transactional_id = transactional_id and prefix + transactional_id
        self._producer_id = self._producer_epoch = -1
        self._coordinator: int | None = None
        self._next_sequences: Counter[Partition] = Counter()
        self._write_lock = asyncio.Lock()
        self._has_unfinished_write = False
        self._missing_topic_check_times: dict[str, float] = {}

    @classmethod
    async def from_options(cls, options: dict[str, Any], prefix: str, transactional_id: str | None) -> Self:
        writer = cls(await ClusterClient.from_options(options), prefix, transactional_id)
        try:
            with translate_errors():
                async with asyncio.timeout(2 * REQUEST_TIMEOUT):
                    await writer._initialize_producer_id()
        except BaseException:
            await writer.aclose()
            raise
        return writer

    async def write_records(
        self, records: Mapping[Partition, Sequence[OutgoingRecord]]
    ) -> Mapping[Partition, AppendResult]:
        if not any(records.values()):
            return {}
        async with self._write_lock:
            # Another write would commit the records that a failed or cancelled one left in its transaction.
            if self._has_unfinished_write:
                raise UnavailableError("the writer must be reopened: an earlier write did not finish")
            self._has_unfinished_write = True
            with translate_errors():
                async with asyncio.timeout(_TRANSACTION_TIMEOUT):
                    appended = await self._send_records(records)
                    if self._transactional_id:
                        await self._end_transaction(commit=True)
            self._has_unfinished_write = False
        return appended

    async def write_markers(self, partitions: Sequence[Partition]) -> None:
        topic_partitions = [TopicPartition(self._prefix + topic, number) for topic, number in partitions]
        if not topic_partitions:
            return
        async with self._write_lock:
            with translate_errors():
                async with asyncio.timeout(_TRANSACTION_TIMEOUT):
                    await self._add_partitions(topic_partitions)
                    await self._end_transaction(commit=True)

    async def find_missing_topics(self, topics: set[str]) -> set[str]:
        client, prefix = self._client, self._prefix

        def list_unknown_topics() -> set[str]:
            return {topic for topic in topics if not client.cluster.partitions_for_topic(prefix + topic)}

        if not list_unknown_topics():
            return set()
        # Refresh the metadata of a missing topic at most once per second.
        if any(
            time.monotonic() - self._missing_topic_check_times.get(topic, -1.0) > 1
            for topic in list_unknown_topics()
        ):
            await refresh_metadata(client, [prefix + topic for topic in topics])
            self._missing_topic_check_times.update(dict.fromkeys(list_unknown_topics(), time.monotonic()))
        if unauthorized_topics := [
            topic for topic in list_unknown_topics() if prefix + topic in client.cluster.unauthorized_topics
        ]:
            raise CredentialError(
                f"Kafka does not let this stage write {unauthorized_topics[0]}: run `gateline apply`"
            )
        return list_unknown_topics()

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _initialize_producer_id(self) -> None:
        """With a transactional id, this fences the previous producer and ends its transaction."""
        request = InitProducerIdRequest(self._transactional_id, int(_TRANSACTION_TIMEOUT * 1000))
        response = await self._send_to_coordinator(request)
        self._producer_id, self._producer_epoch = response.producer_id, response.producer_epoch

    async def _send_records(
        self, records: Mapping[Partition, Sequence[OutgoingRecord]]
    ) -> dict[Partition, AppendResult]:
        partitions = {
            TopicPartition(self._prefix + partition.topic, partition.number): partition
            for partition, outgoing in records.items()
            if outgoing
        }
        await self._load_metadata(partitions)
        if self._transactional_id:
            await self._add_partitions(partitions)
        queues = {
            key: self._encode_batches(partition, records[partition]) for key, partition in partitions.items()
        }
        appended = {}
        # A request can hold only one batch per partition.
        while batches := {key: batch for key, queue in queues.items() if (batch := next(queue, None))}:
            responses = await self._client.retry_request(partial(self._produce_batches, batches))
            for key, (_, base_offset, timestamp, *_) in responses.items():
                appended[partitions[key]] = AppendResult(base_offset + batches[key].record_count, timestamp)
        return appended

    async def _load_metadata(self, partitions: Collection[TopicPartition]) -> None:
        cluster = self._client.cluster
        if any(cluster.leader_for_partition(partition) is None for partition in partitions):
            topics = {partition.topic for partition in partitions}
            await refresh_metadata(self._client, list(topics))
            if unauthorized_topics := topics & cluster.unauthorized_topics:
                raise errors.TopicAuthorizationFailedError(*unauthorized_topics)

    def _encode_batches(
        self, partition: Partition, outgoing: Sequence[OutgoingRecord]
    ) -> Iterator[_EncodedBatch]:
        start_index, now = 0, time.time_ns() // 1_000_000
        while start_index < len(outgoing):
            sequence = self._next_sequences[partition]
            builder = DefaultRecordBatchBuilder(
                _BATCH_FORMAT_VERSION,
                DefaultRecordBatch.CODEC_NONE,
                bool(self._transactional_id),
                self._producer_id,
                self._producer_epoch,
                sequence,
                _MAX_BATCH_BYTES,
            )
            record_count = 0
            for key, value, headers in outgoing[start_index:]:
                # The builder accepts its first record at any size, and returns None once it is full.
                if builder.append(record_count, now, key, value, list(headers)) is None:
                    break
                record_count += 1
            start_index += record_count
            self._next_sequences[partition] = (sequence + record_count) % _SEQUENCE_MODULUS
            yield _EncodedBatch(compress_batch(builder.build(), record_count, partition.topic), record_count)

    async def _produce_batches(
        self, batches: Mapping[TopicPartition, _EncodedBatch]
    ) -> dict[TopicPartition, Sequence[int]]:
        """Safe to retry: the broker answers a batch that it already has with that batch's offset."""
        responses = await self._client.send_to_leaders(
            {partition: batch.data for partition, batch in batches.items()},
            partial(ProduceRequest, self._transactional_id, _ACKS_ALL, int(REQUEST_TIMEOUT * 1000)),
        )
        check_error_codes((partition.topic, fields[0]) for partition, fields in responses.items())
        return responses

    async def _add_partitions(self, partitions: Collection[TopicPartition]) -> None:
        numbers_by_topic: dict[str, list[int]] = {}
        for topic, number in partitions:
            numbers_by_topic.setdefault(topic, []).append(number)
        request = AddPartitionsToTxnRequest(
            self._transactional_id, self._producer_id, self._producer_epoch, [*numbers_by_topic.items()]
        )
        cluster, start_time = self._client.cluster, time.monotonic()

        def list_error_codes(response: Any) -> list[tuple[str, int]]:
            codes = [(topic, code) for topic, topic_codes in response.errors for _, code in topic_codes]
            # Retrying until the timeout would delay the refusal of calls that cannot be recorded.
            if time.monotonic() - start_time > _TOPIC_PROPAGATION_TIMEOUT:
                for topic, code in codes:
                    is_unknown = code == errors.UnknownTopicOrPartitionError.errno
                    if is_unknown and not cluster.partitions_for_topic(topic):
                        raise UnavailableError(f"topic {topic} does not exist: run `gateline apply`")
            return codes

        try:
            await self._send_to_coordinator(request, list_error_codes)
        except errors.InvalidProducerIdMapping as error:
            raise WriterExpiredError("Kafka has expired the transactional id of an idle writer") from error

    async def _end_transaction(self, *, commit: bool) -> None:
        await self._send_to_coordinator(
            EndTxnRequest(self._transactional_id, self._producer_id, self._producer_epoch, commit)
        )

    async def _send_to_coordinator(
        self, request: Any, list_error_codes: Callable[[Any], list[tuple[str, int]]] | None = None
    ) -> Any:
        """Send `request` to the transaction coordinator, or to any broker without a transactional id."""

        async def send_request() -> Any:
            # Cache the coordinator only while it answers, so that a retry looks it up again.
            coordinator, self._coordinator = self._coordinator, None
            if coordinator is None:
                coordinator = await self._find_coordinator()
            response = await self._client.send(coordinator, request)
            codes = (
                list_error_codes(response)
                if list_error_codes
                else [(self._transactional_id, response.error_code)]
            )
            if all(code in (0, errors.ConcurrentTransactions.errno) for _, code in codes):
                self._coordinator = coordinator
            check_error_codes(codes)
            return response

        return await self._client.retry_request(send_request)

    async def _find_coordinator(self) -> int:
        if not self._transactional_id:
            return int(self._client.get_random_node())
        return int(
            await self._client.coordinator_lookup(CoordinationType.TRANSACTION, self._transactional_id)
        )
