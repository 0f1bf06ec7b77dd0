"""Reports an outcome for each call that was queued or running when `apply` removed or renamed its toolset."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from contextlib import aclosing

from gateline.core.control import CONTROL_TOPIC
from gateline.core.errors import GatelineError, UnavailableError
from gateline.core.messages import ExecutorInput
from gateline.stages.executor.stage import Executor
from gateline.stages.executor.worker_pool import WorkerPool
from gateline.stream.log import Log, Partition, read_to_end
from gateline.stream.processor import ProcessorContext
from gateline.stream.runner import StageRunner
from gateline.stream.tables import ControlTables
from gateline.stream.topology import StageSpec, load_topology
from gateline.tools import RegistryToolset, ToolRegistry

logger = logging.getLogger("gateline.executor")

_POLL_SECONDS = 5


class _DrainingExecutor(Executor):
    """An executor with no tools. It refuses queued calls as `tool_changed` and recovers started calls."""

    async def process_batch(
        self, messages: Iterable[ExecutorInput], processor_context: ProcessorContext
    ) -> None:
        if processor_context.spec.toolset in processor_context.control.deployment["toolsets"]:
            raise UnavailableError(
                f"toolset {processor_context.spec.toolset} was added again, so draining stops"
            )
        await super().process_batch(messages, processor_context)


class ToolsetDrainer:
    """Runs an executor with no tools for each removed toolset whose input topic is not empty.

    That executor also trims the topic, so it is no longer started from one day after the last call.
    """

    def __init__(self, log: Log, tables: ControlTables) -> None:
        self._log, self._tables = log, tables
        self._runner_tasks: dict[str, asyncio.Task[None]] = {}
        self._empty_end_offsets: dict[str, list[int]] = {}
        """By stage instance, the end offsets at which its input topic was last found empty."""

    async def run(self) -> None:
        """Watch for removed toolsets until cancelled."""
        try:
            while True:
                try:
                    await self._watch_control_topic()
                except GatelineError as error:
                    logger.warning("cannot check the queues of removed toolsets: %s", error)
                    await asyncio.sleep(_POLL_SECONDS)
        finally:
            await self._stop_runners(list(self._runner_tasks))

    async def _watch_control_topic(self) -> None:
        await self._tables.refresh_control()
        async with aclosing(
            await self._log.open_reader(Partition(CONTROL_TOPIC), self._tables.position)
        ) as reader:
            while True:
                await self._update_runners()
                if await reader.poll_records(_POLL_SECONDS):
                    await self._tables.refresh_control()

    async def _update_runners(self) -> None:
        deployment = self._tables.control.settings.get("deployment")
        removed_toolsets = deployment.get("removed_toolsets", []) if deployment else []
        await self._stop_runners(
            [name for name, task in self._runner_tasks.items() if task.done() or name not in removed_toolsets]
        )
        for spec in load_topology().get_stage_instances(removed_toolsets).values():
            if spec.toolset and spec.toolset not in self._runner_tasks and await self._has_records(spec):
                self._runner_tasks[spec.toolset] = asyncio.create_task(self._run_executor(spec))

    async def _has_records(self, spec: StageSpec) -> bool:
        partitions = [
            Partition(spec.input, index) for index in range(await self._log.fetch_partition_count(spec.input))
        ]
        end_offsets = await self._log.fetch_end_offsets(partitions) if partitions else []
        if end_offsets != self._empty_end_offsets.get(spec.instance_name):
            for partition in partitions:
                async with aclosing(read_to_end(self._log, partition)) as batches:
                    if await anext(batches, None):
                        return True
            self._empty_end_offsets[spec.instance_name] = end_offsets
        return False

    async def _run_executor(self, spec: StageSpec) -> None:
        worker_pool = WorkerPool(RegistryToolset(ToolRegistry()), 1, self._log, logger.error)
        try:
            await StageRunner(
                self._log, spec, lambda partition: _DrainingExecutor(worker_pool, partition)
            ).run_until_stopped()
        except GatelineError as error:
            logger.warning("cannot drain the removed toolset %s: %s", spec.toolset, error)

    async def _stop_runners(self, toolsets: Sequence[str]) -> None:
        tasks = [self._runner_tasks.pop(name) for name in toolsets]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
