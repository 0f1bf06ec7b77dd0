"""One replica of a stage instance: joins its consumer group and runs a task per assigned partition."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import aclosing
from pathlib import Path
from typing import Any

from gateline.core.control import STORED_FORMAT
from gateline.core.errors import UnavailableError
from gateline.core.format_checks import reject_newer_format
from gateline.stream.log import GroupMembership, Log
from gateline.stream.processor import Processor
from gateline.stream.state import delete_cache
from gateline.stream.tables import ControlTables
from gateline.stream.task import StreamTask
from gateline.stream.topology import StageSpec
from gateline.stream.truncation import TruncationDetector

logger = logging.getLogger("gateline.stream")

_FORMAT_POLL_INTERVAL = 0.25


class StageRunner:
    def __init__(
        self,
        log: Log,
        spec: StageSpec,
        processor_factory: Callable[[int], Processor[Any]],
        *,
        cache_directory: Path | None = None,
        instance_id: str | None = None,
        shutdown_timeout: float = 15.0,
    ) -> None:
        """`processor_factory` takes a partition number. `shutdown_timeout` limits a graceful stop (s)."""
        self.spec = spec
        self._log, self._processor_factory, self._cache_directory = log, processor_factory, cache_directory
        self._instance_id, self._shutdown_timeout = instance_id, shutdown_timeout
        self.tables = ControlTables(log, spec.table_topics)
        offsets_path = cache_directory and cache_directory / f"{spec.instance_name}.offsets.json"
        self._detector = TruncationDetector(log, offsets_path, is_trusted=spec.trusted)
        self.tasks: dict[StreamTask, asyncio.Task[None]] = {}
        self._assigned = asyncio.Event()
        self._stop_requested = asyncio.Event()

    async def run_until_stopped(self) -> None:
        """Run until `request_stop`. Cancellation abandons running work, as a crash would."""
        membership_task = asyncio.create_task(self._maintain_membership())
        membership_task.add_done_callback(lambda _: self.request_stop())
        async with aclosing(self.tables):
            try:
                await self._stop_requested.wait()
                await self.revoke_partitions()
            finally:
                await self._cancel_tasks()
                membership_task.cancel()
                await asyncio.wait([membership_task])
        if not membership_task.cancelled():
            membership_task.result()
        reject_newer_format(self.tables.control)

    def request_stop(self) -> None:
        self._stop_requested.set()

    @property
    def is_ready(self) -> bool:
        """True if it is a member of its group, and every assigned partition is restored and being read."""
        return self._assigned.is_set() and all(task.ready_event.is_set() for task in self.tasks)

    async def wait_until_ready(self) -> None:
        while not self.is_ready:
            await asyncio.sleep(0.01)

    async def assign_partitions(self, partitions: set[int], membership: GroupMembership) -> None:
        if self._stop_requested.is_set():
            return
        cache_paths = {
            number: self._cache_directory and self._cache_directory / f"{self.spec.instance_name}.{number}.db"
            for number in partitions
        }
        if self._cache_directory:
            # Delete the caches of partitions that were assigned elsewhere, since erasure would miss them.
            for stale_path in set(
                self._cache_directory.glob(f"{self.spec.instance_name}.[0-9]*.db")
            ).difference(cache_paths.values()):
                delete_cache(stale_path)
        for number, cache_path in sorted(cache_paths.items()):
            task = StreamTask(
                self._log,
                self.spec,
                number,
                self._processor_factory(number),
                self.tables,
                membership,
                cache_path,
                self._detector,
            )
            self.tasks[task] = asyncio.create_task(task.run_until_stopped())
            self.tasks[task].add_done_callback(self._stop_on_newer_format)
        self._assigned.set()

    async def revoke_partitions(self) -> None:
        self._assigned.clear()
        for task in self.tasks:
            task.request_stop()
        if self.tasks:
            await asyncio.wait(self.tasks.values(), timeout=self._shutdown_timeout)
        await self._cancel_tasks()

    def _stop_on_newer_format(self, _: asyncio.Task[None]) -> None:
        if self.tables.control.stored_format > STORED_FORMAT:
            self.request_stop()

    async def _cancel_tasks(self) -> None:
        running_tasks, self.tasks = list(self.tasks.values()), {}
        for task in running_tasks:
            task.cancel()
        await asyncio.gather(*running_tasks, return_exceptions=True)
        self._detector.save_offsets()

    async def _wait_for_stored_format(self) -> None:
        """Wait outside the consumer group, since `apply` migrates only while the groups are empty."""
        control, topic = self.tables.control, self.spec.table_topics[0]
        for poll_count in itertools.count():
            if control.stored_format < STORED_FORMAT and await self._log.fetch_partition_count(topic):
                await self.tables.refresh_control()
            if control.stored_format == STORED_FORMAT:
                return
            reject_newer_format(control)
            if not poll_count:
                logger.warning(
                    "%s is waiting for stored format %d: stop the workers of earlier versions, and run"
                    " `gateline apply`",
                    self.spec.instance_name,
                    STORED_FORMAT,
                )
            await asyncio.sleep(_FORMAT_POLL_INTERVAL)

    async def _maintain_membership(self) -> None:
        while True:
            try:
                await self._wait_for_stored_format()
                await self._log.join_group(
                    self.spec.instance_name,
                    self.spec.input,
                    self,
                    instance_id=self._instance_id,
                    revoke_timeout=self._shutdown_timeout,
                )
            except UnavailableError as error:
                logger.warning("%s rejoins its consumer group: %s", self.spec.instance_name, error)
                await self.revoke_partitions()
                await asyncio.sleep(1)
