"""Sends requests to partition leaders, with retries. Readers, writers and offset lookups share this."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from aiokafka import AIOKafkaClient, TopicPartition, errors
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.offset import OffsetRequest

from gateline.stream.kafka.clients import start_client, stop_client

END_OFFSET, START_OFFSET = -1, -2
"""The timestamps that select a partition's end offset and log start offset in a ListOffsets request."""
READ_UNCOMMITTED, READ_COMMITTED = 0, 1
MAX_FETCH_BYTES = 4 * 2**20
_CONSUMER_REPLICA_ID = -1
_MIN_BACKOFF = 0.001
_MAX_BACKOFF = 0.1
_BACKOFF_FRACTION = 0.25

type ByTopic[Value] = list[tuple[str, list[tuple[int, Value]]]]
"""One value per partition, grouped by topic as in Kafka's requests."""


class FetchedPartition(NamedTuple):
    error_code: int
    aborted_transactions: Sequence[tuple[int, int]]
    data: bytes


class ClusterClient(AIOKafkaClient):  # type: ignore[misc]
    """aiokafka's connections and metadata, without the background tasks of its producer and consumer."""

    _is_stopped = False

    @classmethod
    async def from_options(cls, options: dict[str, Any]) -> Self:
        await start_client(client := cls(**options), options)
        return client

    async def start(self) -> None:
        await self.bootstrap()

    async def stop(self) -> None:
        await self.close()

    async def aclose(self) -> None:
        self._is_stopped = True
        await stop_client(self)

    async def retry_request[Result](self, send_request: Callable[[], Awaitable[Result]]) -> Result:
        """Call `send_request` until it returns or raises a non-retriable error. There is no timeout."""
        total_backoff, last_error = 0.0, None
        while not self._is_stopped:
            # The first retries are frequent, since a transaction must wait about 1 ms for the markers of
            # the previous one.
            backoff = min(max(total_backoff * _BACKOFF_FRACTION, _MIN_BACKOFF), _MAX_BACKOFF)
            try:
                return await send_request()
            except asyncio.CancelledError as cancellation:
                raise cancellation from last_error  # A timeout then names it as the cause.
            except errors.ConcurrentTransactions:
                pass
            except errors.KafkaError as error:
                if not error.retriable:
                    raise
                # It is not awaited, because it could block on the broker that failed.
                self.force_metadata_update()
                last_error = error
            try:
                await asyncio.sleep(backoff)
            except asyncio.CancelledError as cancellation:
                raise cancellation from last_error
            total_backoff += backoff
        raise errors.KafkaConnectionError("the client is closed")

    def get_leader(self, partition: TopicPartition) -> int:
        """Return the node id of the leader of `partition`, or raise a retriable error."""
        leader: int | None = self.cluster.leader_for_partition(partition)
        if leader is None or leader < 0:
            self.add_topic(partition.topic)
            raise errors.LeaderNotAvailableError(partition)
        return leader

    async def send_to_leaders[Value](
        self, values: Mapping[TopicPartition, Value], build_request: Callable[[ByTopic[Value]], Any]
    ) -> dict[TopicPartition, Sequence[int]]:
        """Send one request to each leader. Return each partition's response fields, error code first."""
        by_leader: dict[int, dict[str, list[tuple[int, Value]]]] = {}
        for partition, value in values.items():
            by_topic = by_leader.setdefault(self.get_leader(partition), {})
            by_topic.setdefault(partition.topic, []).append((partition.partition, value))
        sends = [self.send(leader, build_request([*topics.items()])) for leader, topics in by_leader.items()]
        # With one leader, avoid the task that `gather` creates.
        responses = (
            [await sends[0]] if len(sends) == 1 else await asyncio.gather(*sends, return_exceptions=True)
        )
        fields_by_partition = {}
        for response in responses:
            if isinstance(response, BaseException):
                raise response
            for topic, partitions in response.topics:
                for number, *fields in partitions:
                    fields_by_partition[TopicPartition(topic, number)] = fields
        return fields_by_partition

    async def fetch_partitions(
        self,
        leader: int,
        offsets: Mapping[TopicPartition, int],
        isolation_level: int,
        max_wait_ms: int,
        max_bytes: int = MAX_FETCH_BYTES,
    ) -> dict[TopicPartition, FetchedPartition]:
        """Wait until a partition has records from its offset on. Each must be of another topic."""
        topics = [(topic, [(number, offset, max_bytes)]) for (topic, number), offset in offsets.items()]
        response = await self.send(leader, FetchRequest(max_wait_ms, 1, max_bytes, isolation_level, topics))
        check_error_codes([(topics[0][0], response.error_code)])
        return {
            TopicPartition(topic, number): FetchedPartition(
                error_code, aborted_transactions or (), data or b""
            )
            for topic, ((number, error_code, *_, aborted_transactions, _, data),) in response.topics
        }

    async def fetch_offsets(self, partitions: Sequence[TopicPartition], timestamp: int) -> list[int]:
        """Return the offset at `timestamp` of each of `partitions`, including open transactions."""

        async def send_request() -> list[int]:
            responses = await self.send_to_leaders(
                dict.fromkeys(partitions, timestamp),
                lambda topics: OffsetRequest(_CONSUMER_REPLICA_ID, READ_UNCOMMITTED, topics),
            )
            check_error_codes((partition.topic, fields[0]) for partition, fields in responses.items())
            return [responses[partition][2] for partition in partitions]

        return await self.retry_request(send_request)


def check_error_codes(codes: Iterable[tuple[str | None, int]]) -> None:
    """Raise the error of the first nonzero code. Each code is paired with its topic or transactional id."""
    if failures := [errors.for_code(code)(name) for name, code in codes if code]:
        # OPERATION_NOT_ATTEMPTED only says that another partition of the request failed.
        raise min(failures, key=lambda error: isinstance(error, errors.OperationNotAttempted))
