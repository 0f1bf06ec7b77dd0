"""Pauses intake, and waits for an instant at which no message is between two stages."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import aclosing, asynccontextmanager, suppress

from gateline.client.operator.stage_state import StateReplica, has_processed
from gateline.core.control import Control
from gateline.core.errors import ConfigError, GatelineError, UnavailableError
from gateline.core.recovery import INTAKE_TOPIC, PAUSE_KEY, PAUSE_LEASE_MS
from gateline.runtime.backup.topics import list_stage_instances
from gateline.stream.log import Log, LogWriter, Partition
from gateline.stream.topology import load_topology
from gateline.stream.truncation import INTAKE_PARTITION

POLL_INTERVAL = 0.05
_MAX_CONCURRENT_READERS = 8
_OPEN_CALL_PREFIXES = ("queue/", "pending/", "dispatched/", "running/")

type EndOffsets = Mapping[Partition, int]


@asynccontextmanager
async def pause_intake(log: Log) -> AsyncIterator[None]:
    """Leave proposals, verdicts and grant requests on their topics until the block ends."""
    if not await log.fetch_partition_count(INTAKE_TOPIC):
        raise ConfigError(f"topic {INTAKE_TOPIC} is missing: run `gateline apply`")
    async with aclosing(await log.open_writer()) as writer:
        # Stages compare the lease with the broker's clock, which each write returns.
        clock_offset = await _write_pause(writer, None) - log.get_monotonic_ms()

        async def extend_lease() -> None:
            await _write_pause(writer, log.get_monotonic_ms() + clock_offset + PAUSE_LEASE_MS)

        async def renew_lease() -> None:
            with suppress(GatelineError):  # The pause then expires, and draining may time out.
                while True:
                    await asyncio.sleep(PAUSE_LEASE_MS / 3000)
                    await extend_lease()

        renewal_task = asyncio.create_task(renew_lease())
        try:
            await extend_lease()
            yield
        finally:
            renewal_task.cancel()
            # Cancelling a write makes its writer unusable.
            with suppress(GatelineError):
                async with aclosing(await log.open_writer()) as final_writer:
                    await _write_pause(final_writer, None)


async def _write_pause(writer: LogWriter, until: int | None) -> int:
    record = PAUSE_KEY.encode(), None if until is None else b"%d" % until, ()
    return (await writer.write_records({INTAKE_PARTITION: [record]}))[INTAKE_PARTITION].timestamp


async def map_concurrently[T, R](function: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """Each reader has a connection of its own, so only a few run at once."""
    semaphore = asyncio.Semaphore(_MAX_CONCURRENT_READERS)

    async def run_function(item: T) -> R:
        async with semaphore:
            return await function(item)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(run_function(item)) for item in items]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


class DrainMonitor:
    def __init__(self, log: Log, control: Control, call_holders: Collection[str]) -> None:
        """`call_holders` names the stages whose state is searched for open calls."""
        self._log, numbers = log, range(control.deployment["partitions"])
        self._consumers = {
            Partition(topic, number): spec
            for spec in list_stage_instances(control)
            for topic in spec.list_inputs(control)
            for number in numbers
            if not spec.outside
        }
        self._processed_offsets: dict[Partition, int] = {}
        self._replicas = [
            (name, StateReplica(log, load_topology().stages[name], number))
            for name in call_holders
            for number in sorted({tenant["partition"] for tenant in control.tenants.values()})
        ]
        self._wait_cause = "the stages' positions could not be read"

    def close(self) -> None:
        for _, replica in self._replicas:
            replica.close()

    async def find_open_calls(self) -> str | None:
        """Describe a call that will end without a verdict, if there is one."""
        await map_concurrently(StateReplica.read_changes, [replica for _, replica in self._replicas])
        for name, replica in self._replicas:
            if any(replica.list_keys(prefix, 1) for prefix in _OPEN_CALL_PREFIXES):
                return f"stage {name} has calls that are queued or running"
        return None

    async def wait_until_drained(
        self,
        timeout: float,
        *,
        open_call_timeout: float = float("inf"),
        partitions: Collection[Partition] = (),
        read_partitions: Callable[[EndOffsets], Awaitable[None]] | None = None,
    ) -> None:
        """Return after a round in which every input was processed and no end offset changed.

        Each round passes the end offsets of `partitions` to `read_partitions`. A transaction that is open
        blocks that read, and its marker then changes an end offset, so the last round's are consistent.
        Open calls are awaited for `open_call_timeout` seconds. Raises `UnavailableError` after `timeout`.
        """
        watched = list(dict.fromkeys([*self._consumers, *partitions]))
        open_call_deadline = asyncio.get_running_loop().time() + open_call_timeout
        try:
            async with asyncio.timeout(timeout):
                while True:
                    end_offsets = await self._fetch_end_offsets(watched)
                    wait_cause = await self._find_unprocessed_input(end_offsets)
                    if not wait_cause and asyncio.get_running_loop().time() < open_call_deadline:
                        wait_cause = await self.find_open_calls()
                    if not wait_cause and read_partitions:
                        await read_partitions({partition: end_offsets[partition] for partition in partitions})
                    if not (wait_cause := wait_cause or await self._find_changed_partition(end_offsets)):
                        return
                    self._wait_cause = wait_cause
                    await asyncio.sleep(POLL_INTERVAL)
        except TimeoutError:
            raise UnavailableError(
                f"the stages did not drain in {timeout:g} s, because {self._wait_cause}:"
                " check `gateline status`, or raise --timeout"
            ) from None

    async def _fetch_end_offsets(self, partitions: list[Partition]) -> EndOffsets:
        return dict(zip(partitions, await self._log.fetch_end_offsets(partitions), strict=True))

    async def _find_changed_partition(self, end_offsets: EndOffsets) -> str | None:
        for partition, end_offset in (await self._fetch_end_offsets(list(end_offsets))).items():
            if end_offset != end_offsets[partition]:
                return f"partition {partition.number} of {partition.topic} keeps changing"
        return None

    async def _find_unprocessed_input(self, end_offsets: EndOffsets) -> str | None:
        async def check_input(partition: Partition) -> str | None:
            spec, end_offset = self._consumers[partition], end_offsets[partition]
            if not await has_processed(self._log, spec, partition, end_offset):
                return f"stage {spec.instance_name} has not processed {partition.topic}"
            self._processed_offsets[partition] = end_offset
            return None

        grown = [key for key in self._consumers if end_offsets[key] > self._processed_offsets.get(key, 0)]
        return next(filter(None, await map_concurrently(check_input, grown)), None)
