"""Builds and runs the pipeline's stages from the topology and the configuration."""

import asyncio
import difflib
import importlib
from collections.abc import AsyncIterator, Coroutine, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gateline.core.errors import ConfigError, GatelineError
from gateline.core.settings import Config, OpaSettings
from gateline.stages.common.admission import create_gate_factory
from gateline.stages.common.resources import ProcessorFactory, StageResources
from gateline.stages.common.stateless_gate import StatelessGate
from gateline.stages.executor.drain import ToolsetDrainer
from gateline.stream.indexer import Indexer
from gateline.stream.log import Log
from gateline.stream.runner import StageRunner
from gateline.stream.topology import INDEXER, load_topology
from gateline.tools import Toolset

STOP_MARGIN_SECONDS = 15.0
"""Time allowed for a graceful shutdown, in addition to the longest tool timeout."""


def select_stage_instances(config: Config, names: Iterable[str]) -> list[str]:
    """Expand `names` to the names of stage instances.

    `executor` selects every toolset's executor, `gates` the other stages and the indexer, and `all` both.
    """
    stage_instances = load_topology().get_stage_instances(config.tools)
    executor_names = [name for name, stage_instance in stage_instances.items() if stage_instance.toolset]
    all_names = [*stage_instances, INDEXER]
    choices = {name: [name] for name in all_names}
    choices |= {
        "executor": executor_names,
        "gates": [n for n in all_names if n not in executor_names],
        "all": all_names,
    }
    for name in (names := list(names)):
        if name not in choices:
            close_matches = difflib.get_close_matches(name, choices, 1)
            hint = (
                f"did you mean {close_matches[0]!r}?"
                if close_matches
                else f"choose from {', '.join(choices)}"
            )
            raise ConfigError(f"there is no stage {name!r}: {hint}")
    return list(dict.fromkeys(stage_instance for name in names for stage_instance in choices[name]))


@dataclass
class Pipeline:
    runners: dict[StageRunner, asyncio.Task[None]] = field(default_factory=dict)
    indexer: Indexer | None = None
    _restart_request: asyncio.Future[str] = field(default_factory=asyncio.Future)

    def request_restart(self, cause: str) -> None:
        if not self._restart_request.done():
            self._restart_request.set_result(cause)

    async def wait_until_serving(self) -> None:
        """Wait until every stage is consuming its partitions."""
        for runner in self.runners:
            await self.run_until(runner.wait_until_ready())

    async def run_until(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        """Wait for `coroutine`. Raises if a stage fails first, in which case the process should exit."""
        main_task = asyncio.ensure_future(coroutine)
        try:
            done_tasks, _ = await asyncio.wait(
                [main_task, self._restart_request, *self.runners.values()], return_when="FIRST_COMPLETED"
            )
        finally:
            main_task.cancel()
        for finished_task in done_tasks:
            finished_task.result()
        if self._restart_request.done():
            raise GatelineError(self._restart_request.result())


async def _open_stage(resources: StageResources) -> ProcessorFactory:
    module = importlib.import_module(resources.spec.module or f"gateline.stages.{resources.spec.name}")
    if hasattr(module, "check_call"):
        if resources.spec.stateless:
            return lambda _: StatelessGate(module.check_call)
        return create_gate_factory(resources.spec, module.check_call, getattr(module, "handle_event", None))
    processor_factory: ProcessorFactory = await module.open_stage(resources)
    return processor_factory


async def _cancel_task(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


@asynccontextmanager
async def run_pipeline(
    config: Config,
    logs: Mapping[str, Log],
    *,
    opa: OpaSettings | None = None,
    toolsets: Mapping[str, Toolset] | None = None,
    cache: Path | None = None,
    instance: str | None = None,
) -> AsyncIterator[Pipeline]:
    """Run the stage instances that the keys of `logs` name, each on its own log.

    A normal exit waits for running calls to finish. Cancellation does not.
    """
    pipeline, stage_instances = Pipeline(), load_topology().get_stage_instances(config.tools)

    async with AsyncExitStack() as exit_stack:
        runners = []
        for name, log in logs.items():
            exit_stack.push_async_callback(log.aclose)
            if name == INDEXER:
                pipeline.indexer = indexer = Indexer(log)
                exit_stack.push_async_callback(_cancel_task, asyncio.create_task(indexer.run_forever()))
                continue
            stop_timeout = STOP_MARGIN_SECONDS + (
                config.max_tool_timeout if stage_instances[name].toolset else 0
            )
            toolset = (toolsets or {}).get(stage_instances[name].toolset or "")
            processor_factory = await _open_stage(
                StageResources(
                    stage_instances[name], config, log, exit_stack, pipeline.request_restart, opa, toolset
                )
            )
            runners.append(
                StageRunner(
                    log,
                    stage_instances[name],
                    processor_factory,
                    cache_directory=cache,
                    instance_id=instance,
                    shutdown_timeout=stop_timeout,
                )
            )
            if stage_instances[name].manages_toolsets:
                drainer = ToolsetDrainer(log, runners[-1].tables)
                exit_stack.push_async_callback(_cancel_task, asyncio.create_task(drainer.run()))
        pipeline.runners = {runner: asyncio.create_task(runner.run_until_stopped()) for runner in runners}
        try:
            yield pipeline
        except asyncio.CancelledError:
            for task in pipeline.runners.values():
                task.cancel()
            raise
        finally:
            for runner in runners:
                runner.request_stop()
            await asyncio.gather(*pipeline.runners.values(), return_exceptions=True)
