"""The in-memory implementation of `Log`, for tests, simulation and evals. It is never used in production.

It has the Kafka semantics that the runtime relies on: transaction markers, reads that stop at the first
open transaction, producer fencing, and eager rebalances.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from gateline.core.errors import UnavailableError
from gateline.stream.admin import Principal, TopicSpec
from gateline.stream.log import AppendResult, Headers, OutgoingRecord, Partition, RebalanceListener, Record

_FETCH_RECORDS = 500


@dataclass(eq=False)
class MemoryTransaction:
    partitions: list[Partition] = field(default_factory=list)
    committed: bool | None = None


@dataclass(slots=True)
class MemoryRecord:
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers
    transaction: MemoryTransaction | None = None
    is_marker: bool = False


@dataclass
class InMemoryPartition:
    """The records of one partition, and the readers that wait for more."""

    records: list[MemoryRecord] = field(default_factory=list)
    start_offset: int = 0
    waiters: list[asyncio.Future[None]] = field(default_factory=list)
    """A list, so that readers wake in the same order in every run."""

    def read_committed(self, offset: int, limit: int | None = None) -> tuple[list[Record], int]:
        """Return up to `limit` committed records from `offset`, and the next offset to read."""
        records: list[Record] = []
        offset = max(offset, self.start_offset)
        while offset < len(self.records) and len(records) != limit:
            record = self.records[offset]
            if record.transaction and record.transaction.committed is None:
                break
            if not record.is_marker and (not record.transaction or record.transaction.committed):
                records.append(record)
            offset += 1
        return records, offset

    def notify_readers(self) -> None:
        for waiter in self.waiters:
            _wake_waiter(waiter)


def _wake_waiter(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


class MemoryLog:
    """Implements `Log` and `ClusterAdmin`. Its clock follows the event loop's, and can be advanced."""

    def __init__(self, now: int | None = None) -> None:
        self.topics: dict[str, list[InMemoryPartition]] = {}
        self._loop = asyncio.get_running_loop()
        self._skipped_ms = 0
        self._epoch_offset_ms = (
            time.time_ns() // 1_000_000 if now is None else now
        ) - self.get_monotonic_ms()
        self._writers_by_transactional_id: dict[str, MemoryWriter] = {}
        self._groups: defaultdict[str, MemoryConsumerGroup] = defaultdict(MemoryConsumerGroup)

    def advance_clock(self, milliseconds: int) -> None:
        """Advance the clock by `milliseconds`, and wake all readers so that stages see the new time."""
        self._skipped_ms += milliseconds
        for partition_logs in self.topics.values():
            for partition_log in partition_logs:
                partition_log.notify_readers()

    def get_monotonic_ms(self) -> int:
        return int(self._loop.time() * 1000) + self._skipped_ms

    def get_time_ms(self) -> int:
        return self._epoch_offset_ms + self.get_monotonic_ms()

    def get_partition(self, partition: Partition) -> InMemoryPartition:
        try:
            return self.topics[partition.topic][partition.number]
        except LookupError:
            raise UnavailableError(f"there is no partition {partition.number} of {partition.topic}") from None

    def append_records(
        self,
        partition: Partition,
        records: Sequence[OutgoingRecord],
        transaction: MemoryTransaction | None = None,
    ) -> AppendResult:
        partition_log, now = self.get_partition(partition), self.get_time_ms()
        for key, value, headers in records:
            partition_log.records.append(
                MemoryRecord(
                    partition.number, len(partition_log.records), now, key, value, headers, transaction
                )
            )
        if transaction:
            transaction.partitions.append(partition)
        else:
            partition_log.notify_readers()
        return AppendResult(len(partition_log.records), now)

    def end_transaction(self, transaction: MemoryTransaction, *, commit: bool) -> None:
        if transaction.committed is None:
            transaction.committed, now = commit, self.get_time_ms()
            for partition in transaction.partitions:
                if partition.topic in self.topics:
                    partition_log = self.get_partition(partition)
                    marker = MemoryRecord(
                        partition.number, len(partition_log.records), now, None, None, (), is_marker=True
                    )
                    partition_log.records.append(marker)
                    partition_log.notify_readers()

    async def open_reader(self, partition: Partition, offset: int | None = None) -> MemoryReader:
        partition_log = self.get_partition(partition)
        return MemoryReader(partition_log, partition_log.start_offset if offset is None else offset)

    async def open_shared_reader(self, partition: Partition, offset: int) -> MemoryReader:
        return await self.open_reader(partition, offset)

    async def open_range_reader(self, partition: Partition, offsets: range) -> MemoryReader:
        return await self.open_reader(partition, offsets.start)

    async def open_writer(self, transactional_id: str | None = None) -> MemoryWriter:
        return self.register_writer(MemoryWriter(self, transactional_id is not None), transactional_id)

    def register_writer(self, writer: MemoryWriter, transactional_id: str | None) -> MemoryWriter:
        """Make `writer` the owner of `transactional_id`, and fence the previous owner."""
        if transactional_id is not None:
            if previous_writer := self._writers_by_transactional_id.get(transactional_id):
                previous_writer.fence_writer()
            self._writers_by_transactional_id[transactional_id] = writer
        return writer

    async def join_group(
        self,
        group: str,
        topic: str,
        listener: RebalanceListener,
        *,
        instance_id: str | None,
        revoke_timeout: float,
    ) -> None:
        consumer_group = self._groups[group]
        consumer_group.topic = topic
        consumer_group.members[listener] = None
        try:
            consumer_group.start_rebalance(self)
            await self._loop.create_future()
        finally:
            consumer_group.members.pop(listener, None)
            consumer_group.start_rebalance(self)

    async def fetch_partition_count(self, topic: str) -> int:
        return len(self.topics.get(topic, ()))

    async def fetch_end_offsets(self, partitions: Sequence[Partition]) -> list[int]:
        return [len(self.get_partition(partition).records) for partition in partitions]

    async def delete_records(self, partition: Partition, before_offset: int) -> None:
        partition_log = self.get_partition(partition)
        partition_log.start_offset = max(partition_log.start_offset, before_offset)

    async def ensure_topics(self, topics: Sequence[TopicSpec], *, dry_run: bool = False) -> list[str]:
        undersized_topics = [
            topic for topic in topics if len(self.topics.get(topic.name, ())) < topic.partitions
        ]
        for topic in [] if dry_run else undersized_topics:
            partition_logs = self.topics.setdefault(topic.name, [])
            partition_logs += [InMemoryPartition() for _ in range(topic.partitions - len(partition_logs))]
            for group in self._groups.values():
                if group.topic == topic.name:
                    group.start_rebalance(self)
        return [f"topic {topic.name}: {topic.partitions} partitions" for topic in undersized_topics]

    async def ensure_principals(self, principals: Sequence[Principal], *, dry_run: bool = False) -> list[str]:
        """Do nothing: the in-memory log has no authentication."""
        return []

    async def remove_principals(self, names: Sequence[str]) -> list[str]:
        return []

    async def fetch_cleanup_delays(self) -> dict[str, int]:
        return {}

    async def delete_topics(self, names: Sequence[str]) -> None:
        for name in names:
            self.topics.pop(name, None)

    async def list_topics(self) -> list[str]:
        return list(self.topics)

    async def find_active_groups(self, groups: Sequence[str]) -> list[str]:
        return [name for name in groups if name in self._groups and self._groups[name].members]

    async def aclose(self) -> None:
        """Do nothing: many clients share one instance."""


class MemoryReader:
    def __init__(self, partition_log: InMemoryPartition, offset: int) -> None:
        self._partition_log, self._offset = partition_log, offset

    async def poll_records(self, timeout: float) -> Sequence[Record]:
        start_offset = self._offset
        records, self._offset = self._partition_log.read_committed(start_offset, _FETCH_RECORDS)
        if self._offset == start_offset:
            loop = asyncio.get_running_loop()
            self._partition_log.waiters.append(waiter := loop.create_future())
            timer = loop.call_later(timeout, _wake_waiter, waiter)
            try:
                await waiter
            finally:
                timer.cancel()
                self._partition_log.waiters.remove(waiter)
            records, self._offset = self._partition_log.read_committed(start_offset, _FETCH_RECORDS)
        return records

    async def get_position(self) -> int:
        return self._offset

    async def aclose(self) -> None:
        """Do nothing: the reader holds no resources."""


class MemoryWriter:
    def __init__(self, log: MemoryLog, transactional: bool) -> None:
        self.log, self.transactional = log, transactional
        self.open_transaction: MemoryTransaction | None = None
        self.is_fenced = False

    def fence_writer(self) -> None:
        self.is_fenced = True
        if self.open_transaction:
            self.log.end_transaction(self.open_transaction, commit=False)

    async def write_records(
        self, records: Mapping[Partition, Sequence[OutgoingRecord]]
    ) -> Mapping[Partition, AppendResult]:
        self.open_transaction = MemoryTransaction() if self.transactional else None
        appended = {}
        try:
            for partition, outgoing in records.items():
                await self.on_write_phase("append")
                appended[partition] = self.log.append_records(partition, outgoing, self.open_transaction)
            await self.on_write_phase("commit")
        except UnavailableError:
            self.fence_writer()
            raise
        if self.open_transaction:
            self.log.end_transaction(self.open_transaction, commit=True)
        return appended

    async def write_markers(self, partitions: Sequence[Partition]) -> None:
        self.log.end_transaction(MemoryTransaction(list(partitions)), commit=True)

    async def on_write_phase(self, name: str) -> None:
        """Runs before each phase of a write. The simulator overrides it to inject delays and failures."""
        if self.is_fenced:
            raise UnavailableError("this writer has been fenced")

    async def find_missing_topics(self, topics: set[str]) -> set[str]:
        return topics - self.log.topics.keys()

    async def aclose(self) -> None:
        """Leave any open transaction open, as a dropped connection does."""


class MemoryConsumerGroup:
    def __init__(self) -> None:
        self.topic = ""
        self.members: dict[RebalanceListener, GroupMember | None] = {}
        self._rebalance_lock = asyncio.Lock()
        self._rebalance_tasks: set[asyncio.Task[None]] = set()

    def start_rebalance(self, log: MemoryLog) -> None:
        if self.members:
            self._rebalance_tasks.add(task := asyncio.create_task(self._reassign_partitions(log)))
            task.add_done_callback(self._rebalance_tasks.discard)

    async def _reassign_partitions(self, log: MemoryLog) -> None:
        async with self._rebalance_lock:
            members = list(self.members)
            await asyncio.gather(*(member.revoke_partitions() for member in members))
            members = [member for member in members if member in self.members]
            for index, member in enumerate(members):
                self.members[member] = membership = GroupMember(self, member)
                with suppress(UnavailableError):
                    await member.assign_partitions(
                        set(range(index, await log.fetch_partition_count(self.topic), len(members))),
                        membership,
                    )


@dataclass(eq=False)
class GroupMember:
    group: MemoryConsumerGroup
    listener: RebalanceListener

    async def commit_offset(self, partition: int, offset: int) -> None:
        if self.group.members.get(self.listener) is not self:
            raise UnavailableError("the group has rebalanced since this member's assignment")
