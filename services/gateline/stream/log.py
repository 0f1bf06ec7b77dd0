"""The log interface that the runtime and the clients use. It has a Kafka and an in-memory implementation."""

from bisect import bisect_left
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing
from typing import NamedTuple, Protocol

from gateline.core.errors import UnavailableError

Headers = Sequence[tuple[str, bytes]]
OutgoingRecord = tuple[bytes | None, bytes | None, Headers]
"""A record to write: key, value, headers."""


class Partition(NamedTuple):
    topic: str
    number: int = 0


class AppendResult(NamedTuple):
    end_offset: int
    """The offset after the last record written."""
    timestamp: int


class Record(Protocol):
    partition: int
    offset: int
    timestamp: int
    """The broker's append time, in milliseconds."""
    key: bytes | None
    value: bytes | None
    headers: Headers


class LogReader(Protocol):
    """Reads the committed records of one partition."""

    async def poll_records(self, timeout: float) -> Sequence[Record]:
        """Return the next records, or an empty sequence after at most `timeout` seconds. Safe to cancel."""

    async def get_position(self) -> int:
        """Return the next offset to read. Compare this with an end offset, since markers leave gaps."""

    async def aclose(self) -> None: ...


class LogWriter(Protocol):
    async def write_records(
        self, records: Mapping[Partition, Sequence[OutgoingRecord]]
    ) -> Mapping[Partition, AppendResult]:
        """Return once all `records` are durable. With a transactional id, the write is atomic.

        After an error the writer is unusable. The write's outcome is then unknown, unless the error is
        `WriterExpiredError`.
        """

    async def write_markers(self, partitions: Sequence[Partition]) -> None:
        """Commit an empty transaction on `partitions`. The writer must have a transactional id."""

    async def find_missing_topics(self, topics: set[str]) -> set[str]:
        """Return the subset of `topics` that do not exist."""

    async def aclose(self) -> None: ...


class GroupMembership(Protocol):
    async def commit_offset(self, partition: int, offset: int) -> None:
        """Commit `offset` for lag monitoring only; stages never read it. Raises if the assignment is lost."""


class RebalanceListener(Protocol):
    async def assign_partitions(self, partitions: set[int], membership: GroupMembership) -> None: ...

    async def revoke_partitions(self) -> None:
        """Stop processing all assigned partitions. The rebalance waits for this to return."""


class Log(Protocol):
    async def open_reader(self, partition: Partition, offset: int | None = None) -> LogReader:
        """Open a reader at `offset`, or at the log start offset if it is None."""

    async def open_shared_reader(self, partition: Partition, offset: int) -> LogReader:
        """The same, on connections that all such readers share. A topic may have only one of them."""

    async def open_range_reader(self, partition: Partition, offsets: range) -> LogReader:
        """Open a cheap reader of `offsets`, which must all be written. It may return later records too."""

    async def open_writer(self, transactional_id: str | None = None) -> LogWriter:
        """Open a writer. This fences the previous writer of `transactional_id` and ends its transaction."""

    async def join_group(
        self,
        group: str,
        topic: str,
        listener: RebalanceListener,
        *,
        instance_id: str | None,
        revoke_timeout: float,
    ) -> None:
        """Join `group` and pass its assignments of `topic` to `listener`. Call it again if it returns.

        `listener.revoke_partitions` may take up to `revoke_timeout` seconds.
        """

    async def fetch_partition_count(self, topic: str) -> int:
        """Return 0 if `topic` does not exist."""

    async def fetch_end_offsets(self, partitions: Sequence[Partition]) -> list[int]:
        """Return the end offset of each of `partitions`, including records of open transactions."""

    async def delete_records(self, partition: Partition, before_offset: int) -> None: ...

    def get_monotonic_ms(self) -> int:
        """Return the monotonic clock's value in milliseconds."""

    def get_time_ms(self) -> int:
        """Return the host's time in epoch milliseconds, for clients. Stages use the broker's append time."""

    async def aclose(self) -> None: ...


_MARKER_POLL_TIMEOUT = 0.01
_MAX_IDLE_READS = 3000


async def read_until(reader: LogReader, end_offset: int) -> AsyncIterator[Sequence[Record]]:
    """Yield batches until `reader` reaches `end_offset`. The last batch may extend beyond it."""
    empty_poll_count = 0
    while await reader.get_position() < end_offset:
        # A fetch that holds only transaction markers moves the position and returns nothing.
        if records := await reader.poll_records(_MARKER_POLL_TIMEOUT):
            empty_poll_count = 0
            yield records
        elif (empty_poll_count := empty_poll_count + 1) > _MAX_IDLE_READS:
            raise UnavailableError(f"timed out reading a partition up to its end offset {end_offset}")


async def read_to_end(
    log: Log, partition: Partition, offset: int | None = None
) -> AsyncGenerator[Sequence[Record]]:
    """Yield, in batches, everything from `offset` that was committed before this call."""
    (end_offset,) = await log.fetch_end_offsets([partition])
    if end_offset > (offset or 0):
        async with aclosing(await log.open_reader(partition, offset)) as reader:
            async for records in read_until(reader, end_offset):
                yield records


async def read_range(
    log: Log, partition: Partition, start_offset: int, end_offset: int
) -> AsyncGenerator[Sequence[Record]]:
    """Yield batches of the committed records in `[start_offset, end_offset)`, which must all be written."""
    if start_offset < end_offset:
        offsets = range(start_offset, end_offset)
        async with aclosing(await log.open_range_reader(partition, offsets)) as reader:
            async for records in read_until(reader, end_offset):
                if records[0].offset < end_offset:
                    yield records[: bisect_left(records, end_offset, key=lambda record: record.offset)]


async def read_last_record(log: Log, partition: Partition) -> Record | None:
    (end_offset,) = await log.fetch_end_offsets([partition])
    lookback = 2
    while True:
        last = None
        async for records in read_to_end(log, partition, max(end_offset - lookback, 0)):
            last = records[-1]
        if last is not None or lookback >= end_offset:
            return last
        lookback *= 8
