"""A closed-loop load generator, and the no-op tool that it calls."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from gateline.runtime.gc_tuning import reduce_gc_frequency
from gateline.tools import CALLER, SideEffect, ToolRegistry, tool

OK = "OK"
TOOL_NAME, CAPABILITY = "gateline_noop", "gateline:bench"


@tool(name=TOOL_NAME, capability=CAPABILITY, side_effect=SideEffect.WRITE, idempotency_key=CALLER)
async def _run_noop(padding: str = "") -> dict[str, bool]:
    """Does nothing. `gateline bench` calls it."""
    return {"ok": True}


registry = ToolRegistry([_run_noop])


async def measure_load(
    call: Callable[[int], Awaitable[str]], in_flight: int, seconds: float
) -> dict[str, Any]:
    """Run `in_flight` closed-loop callers for `seconds`, and return throughput and latency statistics.

    `call` takes the caller's index, and returns the outcome: `OK`, or another status or code.
    """
    reduce_gc_frequency()
    latencies: list[float] = []
    outcomes: Counter[str] = Counter()

    async def run_caller(caller_index: int, deadline: float) -> None:
        while (start_time := time.perf_counter()) < deadline or not latencies:
            outcomes[await call(caller_index)] += 1
            latencies.append(time.perf_counter() - start_time)

    run_start_time = time.perf_counter()
    await asyncio.gather(
        *(run_caller(caller_index, run_start_time + seconds) for caller_index in range(in_flight))
    )
    elapsed_seconds = time.perf_counter() - run_start_time
    latencies.sort()
    return {
        "in_flight": in_flight,
        "calls": len(latencies),
        "failed": len(latencies) - outcomes[OK],
        "outcomes": dict(outcomes),
        "ok_per_s": round(outcomes[OK] / elapsed_seconds, 1),
        "p50_ms": round(latencies[len(latencies) // 2] * 1e3, 2),
        "p99_ms": round(latencies[int(len(latencies) * 0.99)] * 1e3, 2),
    }
