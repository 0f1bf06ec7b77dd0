"""Measures one tenant's latency while another floods the deployment with calls, arguments or outputs.

python -m tests.benchmarks.isolation [calls] [arguments] [outputs] [--seconds 8] [--partitions 4]

With `--partitions 1` the tenants share a partition. The flood runs in a process of its own.
"""

import argparse
import asyncio
import json
import multiprocessing
import secrets
import statistics
import time
from typing import NamedTuple

import psutil
import uvloop

from gateline import Gateway
from gateline.client.credentials import Credential, get_credential_path
from tests.benchmarks.bench_project import (
    CONTEXT,
    TOOLS,
    create_operator,
    issue_grant,
    make_arguments,
    start_project,
)

# Payloads are random, since record batches are compressed.
_READ_TOOL = '''
import secrets

TEXT = secrets.token_urlsafe(6_100_000)


@tool(capability="trade:execute", side_effect=SideEffect.READ)
def read(size: int) -> str:
    """Returns `size` characters."""
    return TEXT[:size]


registry = ToolRegistry([write, read])
'''
_CONFIG = """
tools.bench = "tools:registry"
policy.path = "rules"
embedded.partitions = {partitions}
[tenants.acme]
[tenants.flood]
"""


class Flood(NamedTuple):
    in_flight: int
    argument_bytes: int = 0
    output_bytes: int = 0


FLOODS = {
    "calls": Flood(4000),
    "arguments": Flood(24, argument_bytes=10**6),
    "outputs": Flood(60, output_bytes=8 * 10**6),
}


async def generate_flood(credential_path, grant, flood, counts):
    """`counts` holds the number of OK results, the number of others, and a flag that stops the flood."""
    memo = secrets.token_urlsafe(flood.argument_bytes)[: flood.argument_bytes]
    async with Gateway.connect(credential=Credential.load(credential_path)) as gateway:

        async def repeat_calls():
            while not counts[2]:
                tool, arguments = "write", make_arguments(memo=memo)
                if flood.output_bytes:
                    tool, arguments = "read", {"size": flood.output_bytes}
                result = await gateway.call(tool, arguments, grant=grant, context=CONTEXT, timeout=120)
                counts[0 if result.ok else 1] += 1
                del result

        await asyncio.gather(*(repeat_calls() for _ in range(flood.in_flight)))


def run_flood(*arguments):
    uvloop.run(generate_flood(*arguments))


async def measure_latencies(gateway, grant, seconds):
    latencies, end_time = [], time.perf_counter() + seconds
    while (start_time := time.perf_counter()) < end_time:
        result = await gateway.call("write", make_arguments(), grant=grant, context=CONTEXT, timeout=120)
        assert result.ok, result
        latencies.append((time.perf_counter() - start_time) * 1000)
        await asyncio.sleep(0.05)
    return latencies


async def track_peak_memory(process, peak_rss):
    while True:
        peak_rss[0] = max(peak_rss[0], process.memory_info().rss)
        await asyncio.sleep(0.02)


def measure_written_bytes(processes):
    return sum(process.io_counters().write_bytes for process in processes)


async def measure_floods(project, options):
    processes = psutil.Process(project.running.process.pid).children(recursive=True)
    executor = next(process for process in processes if "executor.bench" in process.cmdline())
    async with create_operator(project) as operator:
        grant, flood_grant = await issue_grant(operator), await issue_grant(operator, "flood")
    credential = Credential.load(get_credential_path(project.home, "harness", "acme"))
    flood_credential_path = get_credential_path(project.home, "harness", "flood")
    async with Gateway.connect(credential=credential) as gateway:
        await measure_latencies(gateway, grant, 3)
        idle_ms = statistics.median(await measure_latencies(gateway, grant, 2))
        print(json.dumps({"idle_p50_ms": round(idle_ms), "executor_mib": executor.memory_info().rss >> 20}))
        for name in options.floods or FLOODS:
            flood, counts, peak_rss = FLOODS[name], multiprocessing.RawArray("q", 3), [0]
            written_bytes = measure_written_bytes(processes)
            memory_task = asyncio.create_task(track_peak_memory(executor, peak_rss))
            process = multiprocessing.get_context("spawn").Process(
                target=run_flood, args=(flood_credential_path, flood_grant, flood, counts), daemon=True
            )
            process.start()
            startup_latencies = []
            while process.is_alive() and not counts[0] + counts[1]:
                startup_latencies += await measure_latencies(gateway, grant, 0.01)
            start_time, start_count = time.perf_counter(), counts[0]
            latencies = await measure_latencies(gateway, grant, options.seconds)
            flood_rate = (counts[0] - start_count) / (time.perf_counter() - start_time)
            counts[2] = 1
            await asyncio.to_thread(process.join)
            memory_task.cancel()
            row = {
                "flood": name,
                "p50_ratio": round(statistics.median(latencies) / idle_ms, 1),
                "p90_ratio": round(sorted(latencies)[len(latencies) * 9 // 10] / idle_ms, 1),
                "max_ratio": round(max(latencies + startup_latencies) / idle_ms, 1),
                "flood_ok_per_s": round(flood_rate, 1),
                "flood_failed": counts[1],
                "executor_peak_mib": peak_rss[0] >> 20,
            }
            if payload_bytes := counts[0] * (flood.argument_bytes + flood.output_bytes):
                written_bytes = measure_written_bytes(processes) - written_bytes
                row["write_amplification"] = round(written_bytes / payload_bytes, 1)
            print(json.dumps(row), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("floods", nargs="*", choices=FLOODS)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--partitions", type=int, default=4)
    options = parser.parse_args()
    files = {"tools.py": TOOLS + _READ_TOOL, "gateline.toml": _CONFIG.format(partitions=options.partitions)}
    with start_project(files) as project:
        uvloop.run(measure_floods(project, options))


if __name__ == "__main__":
    main()
