"""An outage that begins while a WRITE is running, and outlasts the settlement stage's silence timeout."""

import asyncio

from tests.faults.history import WRITE_TOOLS

_STAGES_BY_KIND = {"executor down": "executor.desk", "settlement down": "settlement", "settlement lags": None}
OUTAGE_KINDS = list(_STAGES_BY_KIND)


class Outage:
    def __init__(self, simulation, kind):
        """`kind` is one of `OUTAGE_KINDS`, or None for no outage."""
        self.stage_instance = _STAGES_BY_KIND.get(kind)
        self._simulation, self._kind, self._end_time = simulation, kind, None

    def observe_record(self, topic, record):
        if not self._kind or self._end_time or not record.value:
            return
        if self._kind == "executor down":
            is_start = topic == "state.executor.desk" and record.key.startswith(b"started/")
        else:
            is_start = topic == "state.settlement" and b"running/" in record.key + record.value
        if is_start and any(f'"tool":"{name}"'.encode() in record.value for name in WRITE_TOOLS):
            seconds = self._simulation.rng.uniform(36, 60)
            self._end_time = asyncio.get_running_loop().time() + seconds
            self._simulation.spawn_task(self._start_outage(seconds))

    async def wait_until_ended(self, stage_instances):
        """Delay the restart of a process that runs the affected stage."""
        if self._end_time and self.stage_instance in stage_instances:
            await asyncio.sleep(self._end_time - asyncio.get_running_loop().time())

    async def _start_outage(self, seconds):
        simulation = self._simulation
        simulation.increment_count(self._kind)
        if self._kind == "settlement lags":
            simulation.delay_fetches("outcomes.desk", seconds)
        elif self._kind == "executor down":
            await asyncio.sleep(simulation.rng.random() ** 3 / 3)  # Before or after the tool's effect.
        for worker in simulation.workers.values():
            if self.stage_instance in worker.stage_instances and not worker.task.done():
                worker.kill_process()
