"""The peak rate of a WRITE with a loader, a cost from its resource and 1,000 locks, against a plain WRITE.

python -m tests.benchmarks.resources [--seconds 5] [--rounds 2]

The target is 60% of the plain rate.
"""

import argparse
import itertools
from collections import defaultdict

import uvloop

from gateline import Gateway
from tests.benchmarks.bench_project import (
    CONTEXT,
    TOOLS,
    create_operator,
    issue_grant,
    make_arguments,
    run_closed_loop,
    start_project,
)
from tests.benchmarks.throughput import measure_load, print_row

LOCK_COUNT = 1000
LOADING_TOOLS = '''

async def load_position(symbol: str) -> dict:
    return {"symbol": symbol, "owner": "ann", "status": "open", "units": 1}


def define_tool(name, lock_source):
    @tool(name=name, capability="trade:execute", side_effect=SideEffect.WRITE, idempotency_key=["key"],
          resource_loader=load_position, lock={name: lock_source}, cost={"units": "resource.units"})
    async def write_position(key: str, symbol: str, notional: float) -> dict:
        """Does nothing."""
        return {"ok": True}

    return write_position


registry.add(define_tool("argument_lock", "symbol"))
registry.add(define_tool("field_lock", "resource.symbol"))
'''
RUNS = [("write", 2048), ("write", LOCK_COUNT), ("argument_lock", LOCK_COUNT), ("field_lock", LOCK_COUNT)]
"""Each tool with its number of callers. A caller has a lock of its own."""


async def measure_tools(project, options):
    async with create_operator(project) as operator, Gateway(project.load_credential("harness")) as gateway:
        grant, peak_rates = await issue_grant(operator), defaultdict(float)

        def make_caller(tool):
            async def call_tool(caller_index):
                arguments = make_arguments(symbol=f"S{caller_index}")
                return (await gateway.call(tool, arguments, grant=grant, context=CONTEXT)).ok

            return call_tool

        await run_closed_loop(make_caller("field_lock"), 256, options.seconds / 2)
        for _, (tool, caller_count) in itertools.product(range(options.rounds), RUNS):
            row = await measure_load(project, make_caller(tool), caller_count, options.seconds)
            peak_rates[tool] = max(peak_rates[tool], print_row(tool, row)["ok_per_s"])
        print_row("share", {tool: round(rate / peak_rates["write"], 2) for tool, rate in peak_rates.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    with start_project({"tools.py": TOOLS + LOADING_TOOLS}) as project:
        uvloop.run(measure_tools(project, options))
