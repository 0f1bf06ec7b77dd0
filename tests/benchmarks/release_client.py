"""The load generator for release.py. It reads one JSON request per line, and prints one result for each.

The released package runs this file too, so it can use only the released API.
"""

import asyncio
import gc
import json
import secrets
import statistics
import sys
import time

import uvloop

from gateline import Gateway, Operator

BUDGET = {"units": 10**12}


async def measure_load(gateway, grant, context, in_flight, seconds):
    latencies, failure_count, key_prefix = [], 0, secrets.token_hex(4)

    async def run_caller(caller_index):
        nonlocal failure_count
        while (start_time := time.perf_counter()) < run_start_time + seconds:
            key = f"{key_prefix}-{caller_index}-{len(latencies) + failure_count}"
            arguments = {"key": key, "symbol": "ABC", "notional": 50}
            result = await gateway.call("write", arguments, grant=grant, context=context)
            if result.ok and not result.replayed:
                latencies.append(time.perf_counter() - start_time)
            else:
                failure_count += 1

    run_start_time = time.perf_counter()
    await asyncio.gather(*map(run_caller, range(in_flight)))
    return {
        "calls": len(latencies),
        "failed": failure_count,
        "ok_per_s": round(len(latencies) / (time.perf_counter() - run_start_time), 1),
        "p50_ms": round(statistics.median(latencies) * 1e3, 2),
    }


async def serve_requests():
    gc.set_threshold(50_000, 20, 100)
    grants = {}
    async with Operator.connect() as operator, Gateway.connect("acme") as gateway:
        while line := await asyncio.to_thread(sys.stdin.readline):
            request = json.loads(line)
            if (capability_count := request.pop("capability_count")) not in grants:
                capabilities = ["trade:execute", *(f"tool:unused_{n}" for n in range(capability_count - 1))]
                grants[capability_count] = await operator.issue_grant(
                    "acme", "bench", capabilities, ceiling="WRITE", budget=BUDGET, ttl="1d"
                )
            print(json.dumps(await measure_load(gateway, grants[capability_count], **request)), flush=True)


if __name__ == "__main__":
    uvloop.run(serve_requests())
