"""Measures the cost per step of short and long agent runs: python -m tests.benchmarks.runs [STEPS...]

It uses the real gates on the in-memory log. The cost per step should not grow with the number of steps.
"""

import asyncio
import sys
import time

from gateline.agent import Agent, Limits, Reply, Stop, ToolCall, load_run, replay_run
from gateline.testing import Sandbox
from tests.agent.billing_tools import POLICY, BillingTools, make_note_call


class FixedStepModel:
    name = "fixed-step"

    def __init__(self, step_count):
        self.step_count = step_count

    async def complete(self, request):
        step = request.step
        call = (
            make_note_call(f"note {step}")
            if step % 2
            else ToolCall("read", {"page": f"page {step}", "size": 1000})
        )
        return Reply("Done.", [call] if step < self.step_count else [])


async def measure_cpu_ms(awaitable):
    start_time = time.process_time()
    return await awaitable, (time.process_time() - start_time) * 1000


async def measure_run(step_count):
    tools, agent = BillingTools(), Agent(FixedStepModel(step_count))
    async with Sandbox(tools.registry, POLICY) as sandbox:
        gateway, grant = await sandbox.gateway(), await sandbox.grant()
        run, run_ms = await measure_cpu_ms(
            agent.run(gateway, "Work.", grant=grant, as_of="now", limits=Limits(step_count))
        )
        _, load_ms = await measure_cpu_ms(load_run(gateway, run.trace_id))
        run, resume_ms = await measure_cpu_ms(agent.resume(gateway, run.id, grant=grant, limits=Limits(None)))
        assert run.stop is Stop.COMPLETED
        stored_bytes = sum(len(record.value) for record in await sandbox.read_records("runs.acme"))
    report, replay_ms = await measure_cpu_ms(replay_run(run, Sandbox(tools.registry, POLICY)))
    assert (report.differences, report.checked) == ([], step_count)
    costs = {"drive": run_ms, "load": load_ms, "resume": resume_ms, "replay": replay_ms}
    summary = ", ".join(f"{name} {cost / step_count:.2f}" for name, cost in costs.items())
    print(f"{step_count} steps. For each: {stored_bytes // step_count} bytes; ms of CPU to {summary}")


if __name__ == "__main__":
    for length in sys.argv[1:] or (10, 100, 1000):
        asyncio.run(measure_run(int(length)))
