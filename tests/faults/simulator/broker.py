"""Extends the in-memory log with a faulty network, clock skew, and Kafka's timeouts and rebalances."""

import asyncio
import contextvars
from collections import defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache

from gateline.core.errors import UnavailableError
from gateline.stream.memory import MemoryLog, MemoryReader, MemoryTransaction, MemoryWriter
from tests.faults.history import CommittedRecord

SESSION_TIMEOUT = 6
TRANSACTION_TIMEOUT = 10
_START_TIME_MS = 1_800_000_000_000


class SimulatedBroker(MemoryLog):
    """An in-memory log in which each partition's leader has its own clock skew."""

    def __init__(self):
        super().__init__(_START_TIME_MS)
        self.clock_skews, self._current_skew = {}, 0
        self.coordinators = defaultdict(SimulatedCoordinator)
        self.observers = []
        """Each one's `observe_record` is called when a record is committed."""
        self.fetch_resume_times = {}
        """By topic, the loop time before which a fetch returns nothing."""
        self.acl_violations = []
        self._true_times, self._uncommitted_records = {}, defaultdict(list)

    def get_time_ms(self):
        return int(self.get_true_time()) + self._current_skew

    def get_true_time(self):
        return _START_TIME_MS + self._loop.time() * 1000

    def append_records(self, partition, records, transaction=None):
        self._current_skew = self.clock_skews.get(partition, 0)
        appended, self._current_skew = super().append_records(partition, records, transaction), 0
        for entry in self.get_partition(partition).records[appended.end_offset - len(records) :]:
            if transaction:
                self._uncommitted_records[transaction].append((partition.topic, entry))
            else:
                self._true_times[id(entry)] = self.get_true_time()
                self._notify_observers(partition.topic, entry)
        return appended

    def end_transaction(self, transaction, *, commit):
        self._true_times.setdefault(transaction, self.get_true_time())
        super().end_transaction(transaction, commit=commit)
        for topic, entry in self._uncommitted_records.pop(transaction, ()):
            if commit:
                self._notify_observers(topic, entry)

    def _notify_observers(self, topic, entry):
        for observer in (
            () if entry.headers else self.observers
        ):  # Only copies of a record batch have headers.
            observer.observe_record(topic, entry)

    async def open_reader(self, partition, offset=None):
        return SimulatedReader(self, partition, offset or 0)

    async def ensure_topics(self, topics, *, dry_run=False):
        expanded_topics = [
            topic.name for topic in topics if await self.fetch_partition_count(topic.name) < topic.partitions
        ]
        changes = await super().ensure_topics(topics, dry_run=dry_run)
        for topic in expanded_topics:
            self.coordinators[topic].start_rebalance()
        return changes

    def schedule_callback(self, delay, callback, *arguments):
        """Use an empty context, so that the timer fires even if the calling process is frozen or killed."""
        self._loop.call_later(delay, callback, *arguments, context=contextvars.Context())

    def read_committed(self, topic):
        return [
            CommittedRecord(
                entry.partition,
                entry.offset,
                self._true_times[entry.transaction or id(entry)],
                entry.key,
                entry.value,
                dict(entry.headers),
            )
            for partition_log in self.topics[topic]
            for entry in partition_log.read_committed(0)[0]
        ]


class SimulatedReader(MemoryReader):
    def __init__(self, broker, partition, offset):
        super().__init__(broker.get_partition(partition), offset)
        self._resume_times, self._topic = broker.fetch_resume_times, partition.topic

    async def poll_records(self, timeout):
        start_offset, loop = self._offset, asyncio.get_running_loop()
        # Catching up polls every few milliseconds, which would dominate the run time.
        records = await super().poll_records(max(timeout, 1))
        if (delay := self._resume_times.get(self._topic, 0) - loop.time()) <= 0:
            return records
        self._offset = start_offset
        await asyncio.sleep(delay + 0.001)
        return []


class SimulatedConnection:
    """One principal's `Log`, which enforces its ACLs. Each step of a request may inject a fault."""

    def __init__(self, broker, process, permissions=None):
        """`permissions` is None for the operator, who is the cluster's administrator."""
        self._broker, self._process, self._permissions = broker, process, permissions
        self.get_monotonic_ms, self.fetch_partition_count, self.aclose = (
            broker.get_monotonic_ms,
            broker.fetch_partition_count,
            broker.aclose,
        )

    def check_permission(self, resource, name, operation=None):
        """Without `operation`, any permission will do, since each implies Kafka's `describe`."""
        if self._permissions is not None and not _is_allowed(self._permissions, resource, name, operation):
            self._broker.acl_violations.append(
                f"no ACL allows {operation or 'describe'} on {resource} {name}"
            )
            raise UnavailableError(self._broker.acl_violations[-1])

    def get_time_ms(self):
        return self._broker.get_time_ms() + self._process.clock_skew

    async def open_reader(self, partition, offset=None):
        self.check_permission("topic", partition.topic, "read")
        return await self._broker.open_reader(partition, offset)

    async def open_range_reader(self, partition, offsets):
        return await self.open_reader(partition, offsets.start)

    async def delete_records(self, partition, before_offset):
        self.check_permission("topic", partition.topic, "delete")
        await self._broker.delete_records(partition, before_offset)

    async def fetch_end_offsets(self, partitions):
        for partition in partitions:
            self.check_permission("topic", partition.topic)
        ends = await self._broker.fetch_end_offsets(partitions)
        await self._process.inject_random_fault("ends")
        return ends

    async def open_writer(self, transactional_id=None):
        if transactional_id:
            self.check_permission("transactional_id", transactional_id, "write")
        await self._process.inject_random_fault("open")
        return self._broker.register_writer(
            SimulatedWriter(self._broker, self._process, self.check_permission, transactional_id),
            transactional_id,
        )

    async def join_group(self, group, topic, listener, *, instance_id, revoke_timeout):
        self.check_permission("group", group, "read")
        coordinator, member = self._broker.coordinators[topic], SimulatedMember(self._process, instance_id)
        self._process.memberships.append((coordinator, member))
        try:
            while True:
                await listener.revoke_partitions()
                membership = await coordinator.join_group(member)
                partition_count = await self._broker.fetch_partition_count(topic)
                await listener.assign_partitions(
                    set(range(membership.index, partition_count, membership.member_count)), membership
                )
                await member.rejoin_requested.wait()
        finally:
            if not self._process.is_dead:
                coordinator.remove_member(member)


class SimulatedWriter(MemoryWriter):
    def __init__(self, broker, process, check_permission, transactional_id):
        super().__init__(broker, transactional_id is not None)
        self._process, self._check_permission, self._in_doubt_transaction = process, check_permission, None

    def append_uncommitted(self, partition, records):
        """Begin a transaction that stays open until `fence_writer` aborts it."""
        self._check_permission("topic", partition.topic, "write")
        self.open_transaction = MemoryTransaction()
        self.log.append_records(partition, records, self.open_transaction)

    async def write_records(self, records):
        for topic, _ in records:
            self._check_permission("topic", topic, "write")
        self._process.active_writers[self] = None
        try:
            appended = await super().write_records(records)
        finally:
            del self._process.active_writers[self]
        await self._process.inject_random_fault("acknowledge")
        return appended

    async def on_write_phase(self, name):
        try:
            await self._process.inject_random_fault(name)
        except UnavailableError:
            if (
                name == "commit"
                and self.open_transaction
                and not self.is_fenced
                and self._process.rng.random() < 0.5
            ):
                # The client sees an error, but its commit request is still in flight and may succeed.
                self._in_doubt_transaction, self.open_transaction = self.open_transaction, None
                self.log.schedule_callback(
                    self._process.rng.random(),
                    lambda: self.log.end_transaction(self._in_doubt_transaction, commit=True),
                )
            raise
        await super().on_write_phase(name)

    def fence_writer(self):
        was_fenced = self.is_fenced
        super().fence_writer()
        if was_fenced and self._in_doubt_transaction:
            self.log.end_transaction(self._in_doubt_transaction, commit=False)

    def schedule_transaction_timeout(self):
        def fence_if_open(transaction):
            if transaction and transaction.committed is None:
                self.fence_writer()

        self.log.schedule_callback(TRANSACTION_TIMEOUT, fence_if_open, self.open_transaction)


@cache
def _is_allowed(permissions, resource, name, operation):
    return any(
        permission.resource == resource
        and operation in (None, permission.operation)
        and fnmatchcase(name, permission.name)
        for permission in permissions
    )


@dataclass(eq=False)
class SimulatedMember:
    process: object
    instance: str | None
    rejoin_requested: asyncio.Event = field(default_factory=asyncio.Event)
    pending_join: asyncio.Future | None = None


@dataclass
class SimulatedMembership:
    coordinator: SimulatedCoordinator
    member: SimulatedMember
    generation: int
    index: int
    member_count: int

    async def commit_offset(self, partition, offset):
        is_current = (
            self.member in self.coordinator.members and self.generation == self.coordinator.generation
        )
        await self.member.process.inject_random_fault("mirror")
        if not is_current:
            raise UnavailableError("the group has rebalanced since this member's assignment")


class SimulatedCoordinator:
    """Eager rebalancing: partitions are assigned only after every member has rejoined or timed out."""

    def __init__(self):
        self.members = []
        self.generation = 0

    def join_group(self, member):
        member.pending_join = asyncio.get_running_loop().create_future()
        if member not in self.members:
            others = [m for m in self.members if m.instance is None or m.instance != member.instance]
            self.members = [*others, member]
        pending_join = member.pending_join
        self.start_rebalance()
        return pending_join

    def remove_member(self, member):
        if member in self.members:
            self.members.remove(member)
            if member.pending_join and not member.pending_join.done():
                member.pending_join.set_result(SimulatedMembership(self, member, -1, 1 << 30, 1))
            member.rejoin_requested.set()
            self.start_rebalance()

    def start_rebalance(self):
        all_joined = all(member.pending_join for member in self.members)
        self.generation += all_joined
        for index, member in enumerate(self.members):
            if not all_joined:
                member.rejoin_requested.set()
                continue
            member.rejoin_requested.clear()
            if not member.pending_join.done():
                rotated_index = (index + self.generation) % len(self.members)
                member.pending_join.set_result(
                    SimulatedMembership(self, member, self.generation, rotated_index, len(self.members))
                )
            member.pending_join = None
