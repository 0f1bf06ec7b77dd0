"""Measures telemetry's CPU overhead with no exporter configured: python -m tests.benchmarks.telemetry

Rounds with the real hooks alternate with rounds in which they are patched out. The log is in memory, so a
call costs less than on Kafka, and the relative overhead is overstated.
"""

import statistics
import time
from contextlib import ExitStack, nullcontext
from unittest.mock import patch

import uvloop
from opentelemetry.trace import INVALID_SPAN

from gateline.runtime.gc_tuning import reduce_gc_frequency
from gateline.testing import Sandbox
from tests.benchmarks import bench_project
from tests.benchmarks.throughput import make_caller

NULL_SPAN = nullcontext(INVALID_SPAN)
NO_TELEMETRY_PATCHES = {
    "gateline.telemetry.spans.start_call_span": lambda: NULL_SPAN,
    "gateline.telemetry.spans.format_traceparent": lambda: None,
    "gateline.stages.executor.worker_pool.start_tool_span": lambda _: NULL_SPAN,
    "gateline.telemetry.observer.BatchObserver.create_if_enabled": lambda *_: None,
}


async def measure_cpu_per_call(call, patches):
    with ExitStack() as patched:
        for name, stub in patches.items():
            patched.enter_context(patch(name, stub))
        start_time = time.process_time()
        calls = (await bench_project.run_closed_loop(call, 200, 0))["calls"]
        return (time.process_time() - start_time) / calls


async def main():
    exec(bench_project.TOOLS, tools := {})
    async with Sandbox(tools["registry"], bench_project.RULES) as sandbox:
        call = make_caller([(await sandbox.gateway(), await sandbox.grant())])
        reduce_gc_frequency()
        ratios = []
        for _ in range(60):
            # ABBA order, because a round's cost depends on the preceding round.
            first, second, third, last = [
                await measure_cpu_per_call(call, p)
                for p in ({}, NO_TELEMETRY_PATCHES, NO_TELEMETRY_PATCHES, {})
            ]
            ratios.append((first + last) / (second + third))
    print(f"the hooks add {statistics.median(ratios) - 1:.1%} to a call's CPU time")


if __name__ == "__main__":
    uvloop.run(main())
