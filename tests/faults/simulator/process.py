"""Simulated client and worker processes, and the faults that are injected into them."""

import asyncio
import contextvars
import shutil
from functools import cache
from itertools import chain

from gateline.core.errors import GatelineError, UnavailableError
from gateline.pipeline import run_pipeline
from gateline.stream.topology import load_topology
from tests.faults.simulator.broker import SESSION_TIMEOUT, SimulatedConnection
from tests.faults.simulator.hostile_executor import HOSTILE_TOOLSET
from tests.faults.simulator.loop import CURRENT_PROCESS

MAX_STALL_SECONDS = 12


class SimulatedClient:
    """A process with clock skew, whose requests randomly stall or fail."""

    fault_kinds = ("error", "stall")
    is_dead = False

    def __init__(self, simulation):
        self.simulation, self.rng = simulation, simulation.rng
        self.clock_skew = simulation.choose_clock_skew()
        self.active_writers = {}

    async def inject_random_fault(self, step):
        if self.is_dead:
            await asyncio.Event().wait()
        if self.rng.random() < self.simulation.fault_rate * _FAULT_WEIGHTS[step]:
            fault_kind = self.rng.choice(self.fault_kinds)
            self.simulation.increment_count(f"{fault_kind} at {step}")
            await self.inject_fault(fault_kind)
        if step == "commit":
            await asyncio.sleep(self.rng.uniform(0.001, 0.02))

    async def inject_fault(self, fault_kind):
        if fault_kind == "error":
            raise UnavailableError("the connection was lost")
        for writer in self.active_writers:
            writer.schedule_transaction_timeout()
        await asyncio.sleep(self.rng.random() ** 3 * MAX_STALL_SECONDS)


# Multipliers of `fault_rate` by step. `append` occurs once per partition of a write; `open` and `mirror`
# are rare.
_FAULT_WEIGHTS = {"ends": 0.3, "open": 3, "mirror": 1, "append": 0.4, "commit": 1, "acknowledge": 1}


@cache
def get_stage_permissions(stage_instance):
    return load_topology().get_stage_principals(["desk", HOSTILE_TOOLSET])[stage_instance]


class SimulatedWorker(SimulatedClient):
    fault_kinds = ("error", "error", "error", "stall", "stall", "kill", "freeze")

    def __init__(self, simulation, stage_instances, cache, instance):
        super().__init__(simulation)
        self.stage_instances, self.cache_directory, self.instance = stage_instances, cache, instance
        self.is_frozen, self.deferred_handles, self.memberships = False, [], []
        self.calls_in_progress = {}
        """By processor, the ids of the calls in its current batch."""
        self._stop_requested = asyncio.Event()
        context = contextvars.Context()
        context.run(CURRENT_PROCESS.set, self)
        self.task = asyncio.create_task(self._run_pipeline(), context=context)

    async def _run_pipeline(self):
        simulation = self.simulation
        logs = {
            stage_instance: SimulatedConnection(
                simulation.broker, self, get_stage_permissions(stage_instance)
            )
            for stage_instance in self.stage_instances
        }
        options = {
            "toolsets": simulation.create_toolsets(self),
            "cache": self.cache_directory,
            "instance": self.instance,
        }
        async with run_pipeline(simulation.config, logs, **options) as pipeline:
            try:
                await pipeline.run_until(self._stop_requested.wait())
            except GatelineError as error:
                # The process exits so that its supervisor restarts it, as the simulation does.
                if "restart the executor" not in str(error):
                    raise

    async def inject_fault(self, fault_kind):
        if fault_kind == "kill":
            self.kill_process()
            await asyncio.Event().wait()
        elif fault_kind == "freeze":
            self.freeze_process()
            await asyncio.sleep(0)
        else:
            await super().inject_fault(fault_kind)

    def stop_process(self):
        self._stop_requested.set()

    def kill_process(self, *, is_external=True):
        """Simulate SIGKILL. The successor gets a copy of the cache from before any cleanup code runs."""
        if self.is_dead:
            return
        self.is_dead = True
        if is_external:
            self.simulation.interrupted_calls.update(chain(*self.calls_in_progress.values()))
        if self.cache_directory:
            self.cache_directory = shutil.copytree(self.cache_directory, self.simulation.allocate_directory())
        self._schedule_timeouts()
        self._resume_process()
        self.task.cancel()

    def freeze_process(self):
        if self.is_frozen or self.is_dead:
            return
        seconds = self.rng.uniform(0, 14)
        self.is_frozen = True
        self.simulation.record_freeze(self, seconds)
        self.simulation.broker.schedule_callback(seconds, self._resume_process)
        self._schedule_timeouts()

    def _resume_process(self):
        self.is_frozen, handles, self.deferred_handles = False, self.deferred_handles, []
        asyncio.get_running_loop().resume_handles(handles)

    def _schedule_timeouts(self):
        for writer in self.active_writers:
            writer.schedule_transaction_timeout()
        self.simulation.broker.schedule_callback(SESSION_TIMEOUT, self._expire_session)

    def _expire_session(self):
        if self.is_dead or self.is_frozen:
            for coordinator, member in self.memberships:
                coordinator.remove_member(member)
