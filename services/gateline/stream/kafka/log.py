"""The Kafka implementation of `Log`, using aiokafka."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any, override

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete

from gateline.core.settings import KafkaSettings
from gateline.stream.kafka.clients import (
    REQUEST_TIMEOUT,
    build_connection_options,
    refresh_metadata,
    start_client,
    stop_client,
    translate_errors,
)
from gateline.stream.kafka.cluster import (
    END_OFFSET,
    READ_COMMITTED,
    READ_UNCOMMITTED,
    START_OFFSET,
    ClusterClient,
)
from gateline.stream.kafka.reader import KafkaReader, RangeKafkaReader, SharedKafkaReader
from gateline.stream.kafka.shared_fetcher import SharedFetcher
from gateline.stream.kafka.writer import KafkaWriter
from gateline.stream.log import Partition, RebalanceListener
from gateline.stream.topology import load_topology

_SESSION_TIMEOUT = 6.0


class KafkaLog:
    def __init__(self, settings: KafkaSettings) -> None:
        self.settings = settings
        self._options = build_connection_options(settings)
        self._lookup_client: ClusterClient | None = None
        self._range_client: ClusterClient | None = None
        self._shared_fetcher: SharedFetcher | None = None
        self._connect_lock = asyncio.Lock()

    async def open_reader(self, partition: Partition, offset: int | None = None) -> KafkaReader:
        client = await ClusterClient.from_options(self._options)
        reader = KafkaReader(
            client, self._to_topic_partition(partition), offset, _get_isolation_level(partition)
        )
        return self._restrict_reader(reader, partition.topic)

    async def open_range_reader(self, partition: Partition, offsets: range) -> KafkaReader:
        async with self._connect_lock:
            self._range_client = self._range_client or await ClusterClient.from_options(self._options)
        reader = RangeKafkaReader(
            self._range_client, self._to_topic_partition(partition), offsets, _get_isolation_level(partition)
        )
        return self._restrict_reader(reader, partition.topic)

    async def open_shared_reader(self, partition: Partition, offset: int) -> KafkaReader:
        async with self._connect_lock:
            if self._shared_fetcher is None:
                self._shared_fetcher = SharedFetcher(await ClusterClient.from_options(self._options))
        reader = SharedKafkaReader(self._shared_fetcher, self._to_topic_partition(partition), offset)
        return self._restrict_reader(reader, partition.topic)

    async def open_writer(self, transactional_id: str | None = None) -> KafkaWriter:
        return await KafkaWriter.from_options(self._options, self.settings.prefix, transactional_id)

    async def join_group(
        self,
        group: str,
        topic: str,
        listener: RebalanceListener,
        *,
        instance_id: str | None,
        revoke_timeout: float,
    ) -> None:
        partition_count = await self.fetch_partition_count(topic)
        consumer = await self._start_consumer(
            group_id=self.settings.prefix + group,
            # Rejoining with the same static id causes no rebalance, which would miss new partitions.
            group_instance_id=instance_id and f"{instance_id}.{partition_count}",
            session_timeout_ms=int(_SESSION_TIMEOUT * 1000),
            heartbeat_interval_ms=2000,
            rebalance_timeout_ms=int((revoke_timeout + _SESSION_TIMEOUT) * 1000),
            request_timeout_ms=int((revoke_timeout + REQUEST_TIMEOUT) * 1000),
            metadata_max_age_ms=10_000,
        )
        try:
            topic_name = self.settings.prefix + topic
            consumer.subscribe([topic_name], listener=_KafkaMembership(consumer, topic_name, listener))
            with translate_errors():
                while len(consumer.partitions_for_topic(topic_name) or ()) <= partition_count:
                    # Every partition is paused. Polling keeps the membership alive and surfaces its errors.
                    await consumer.getmany(timeout_ms=5000)
            await listener.revoke_partitions()
        finally:
            await stop_client(consumer)

    async def fetch_partition_count(self, topic: str) -> int:
        client, topic_name = await self._get_lookup_client(), self.settings.prefix + topic
        await refresh_metadata(client, [topic_name])
        return len(client.cluster.partitions_for_topic(topic_name) or ())

    async def fetch_end_offsets(self, partitions: Sequence[Partition]) -> list[int]:
        return await self._fetch_offsets(partitions, END_OFFSET)

    async def fetch_offset_at_time(self, partition: Partition, timestamp: int) -> int | None:
        """Return the offset of the first record from `timestamp` on, or None if there is none."""
        (offset,) = await self._fetch_offsets([partition], max(timestamp, 0))
        return offset if offset >= 0 else None

    async def delete_records(self, partition: Partition, before_offset: int) -> None:
        topic_partition = self._to_topic_partition(partition)
        (start_offset,) = await self._fetch_offsets([partition], START_OFFSET)
        with translate_errors():
            if start_offset < before_offset:
                admin = AIOKafkaAdminClient(**self._options)
                try:
                    await admin.start()
                    await admin.delete_records({topic_partition: RecordsToDelete(before_offset)})
                finally:
                    await admin.close()

    def get_monotonic_ms(self) -> int:
        return time.monotonic_ns() // 1_000_000

    def get_time_ms(self) -> int:
        return time.time_ns() // 1_000_000

    async def aclose(self) -> None:
        clients = self._lookup_client, self._range_client, self._shared_fetcher
        self._lookup_client = self._range_client = self._shared_fetcher = None
        for client in (client for client in clients if client):
            await client.aclose()

    def _restrict_reader(self, reader: KafkaReader, topic: str) -> KafkaReader:
        """If `compression.type` cannot be set, the broker stores an untrusted client's batch as it is."""
        if "compression.type" in (self.settings.topic_limits or {}).get("fixed", ()):
            reader.skips_compressed_batches = load_topology().get_codec(topic) is None
        return reader

    def _to_topic_partition(self, partition: Partition) -> Any:
        return TopicPartition(self.settings.prefix + partition.topic, partition.number)

    async def _fetch_offsets(self, partitions: Sequence[Partition], timestamp: int) -> list[int]:
        client = await self._get_lookup_client()
        with translate_errors():
            async with asyncio.timeout(REQUEST_TIMEOUT):
                return await client.fetch_offsets([*map(self._to_topic_partition, partitions)], timestamp)

    async def _get_lookup_client(self) -> ClusterClient:
        async with self._connect_lock:
            self._lookup_client = self._lookup_client or await ClusterClient.from_options(self._options)
        return self._lookup_client

    async def _start_consumer(self, **options: Any) -> Any:
        defaults = {"enable_auto_commit": False, "auto_offset_reset": "earliest", "retry_backoff_ms": 50}
        defaults["consumer_timeout_ms"] = 5000  # By default an idle consumer wakes five times a second.
        consumer = AIOKafkaConsumer(**(self._options | defaults | options))
        await start_client(consumer, self._options)
        return consumer


def _get_isolation_level(partition: Partition) -> int:
    """With read_committed, one client's open transaction on a shared inbox would block all later records."""
    stages = load_topology().stages.values()
    is_inbox = any(stage.outside and stage.input == partition.topic for stage in stages)
    return READ_UNCOMMITTED if is_inbox else READ_COMMITTED


class _KafkaMembership(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(self, consumer: Any, topic: str, listener: RebalanceListener) -> None:
        self._consumer, self._topic, self._listener = consumer, topic, listener

    @override
    async def on_partitions_revoked(self, revoked: set[Any]) -> None:
        await self._listener.revoke_partitions()

    @override
    async def on_partitions_assigned(self, assigned: set[Any]) -> None:
        self._consumer.pause(*assigned)
        await self._listener.assign_partitions(
            {topic_partition.partition for topic_partition in assigned}, self
        )

    async def commit_offset(self, partition: int, offset: int) -> None:
        with translate_errors():
            async with asyncio.timeout(REQUEST_TIMEOUT):
                await self._consumer.commit({TopicPartition(self._topic, partition): offset})
