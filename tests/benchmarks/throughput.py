"""Compares Gateline with Keelgate 0.2.0 on a no-op WRITE, with the same OPA rule and durable settings.

python -m tests.benchmarks.throughput [peer] [levels] [hops] [tenants] [workers] [--seconds 10]
"""

import argparse
import asyncio
import itertools
import json
import statistics
import time
from contextlib import AsyncExitStack

import uvloop

from gateline import Auditor, Gateway
from tests.benchmarks.bench_project import (
    CONFIG,
    CONTEXT,
    create_operator,
    issue_grant,
    make_arguments,
    measure_resource_usage,
    run_closed_loop,
    start_project,
)
from tests.benchmarks.hops import run_empty_hops
from tests.benchmarks.keelgate import run_keelgate

CONCURRENCY_LEVELS = [1, 4, 16, 256, 2048, 4096, 8192]
TENANT_COUNT, GRANT_COUNT = 200, 1000
KEELGATE_MAX_CONCURRENCY = 2048
"""Keelgate's throughput peaks far below this concurrency, and a higher one would take a minute to drain."""


def print_row(label, row):
    print(json.dumps({"what": label, **row}), flush=True)
    return row


async def measure_load(project, call, in_flight, seconds):
    before = measure_resource_usage(project)
    row = await run_closed_loop(call, in_flight, seconds)
    after = measure_resource_usage(project)
    cpu_seconds = {name: after[name][0] - before[name][0] for name in after if name in before}
    return row | {
        "cpu_us_per_call": {name: round(cpu / row["calls"] * 1e6) for name, cpu in cpu_seconds.items()},
        "rss_mb": {name: round(memory) for name, (_, memory) in after.items()},
    }


def make_caller(pairs):
    async def call_tool(caller_index):
        gateway, grant = pairs[caller_index % len(pairs)]
        return (await gateway.call("write", make_arguments(), grant=grant, context=CONTEXT)).ok

    return call_tool


async def measure_one_tenant(project, options, rows):
    async with create_operator(project) as operator, Gateway(project.load_credential("harness")) as gateway:
        call = make_caller([(gateway, await issue_grant(operator))])
        for warm_up in (256, 1):
            await run_closed_loop(call, warm_up, options.seconds / 2)
        for level in options.levels if "levels" in options.parts else ():
            rows["gateline", level] = print_row(
                "gateline", await measure_load(project, call, level, options.seconds)
            )
        if "hops" in options.parts:
            async with run_empty_hops(project.load_credential("operator").connection_settings) as hop:
                operations = {"lone": call, "hops": hop}
                medians = {name: [] for name in operations}
                # Alternate every second, so that noise affects both equally. Three rounds are a warm-up.
                for _, (name, operation) in itertools.product(
                    range(3 + int(options.seconds)), operations.items()
                ):
                    medians[name].append((await run_closed_loop(operation, 1, 1))["p50_ms"])
                for name, samples in medians.items():
                    rows[name, 1] = print_row(name, {"p50_ms": statistics.median(samples[3:])})
    await asyncio.sleep(1)
    async with Auditor(project.load_credential("auditor")) as auditor:
        assert (await auditor.verify()).ok


async def measure_many_tenants(project, options, rows):
    async with create_operator(project) as operator, AsyncExitStack() as stack:
        names = [f"tenant-{number}" for number in range(TENANT_COUNT)]
        gateways = [
            await stack.enter_async_context(Gateway(project.load_credential("harness", n))) for n in names
        ]
        pairs = [
            (gateways[n % TENANT_COUNT], await issue_grant(operator, names[n % TENANT_COUNT]))
            for n in range(GRANT_COUNT)
        ]
        await run_closed_loop(make_caller(pairs), GRANT_COUNT, options.seconds / 2)
        row = await measure_load(project, make_caller(pairs), max(options.levels), options.seconds)
        rows["tenants", 0] = print_row(f"{TENANT_COUNT} tenants, {GRANT_COUNT} grants", row)


async def measure_default_workers(project, options, rows):
    async with create_operator(project) as operator, Gateway(project.load_credential("harness")) as gateway:
        call = make_caller([(gateway, await issue_grant(operator))])
        await run_closed_loop(call, 256, options.seconds)
        row = await measure_load(project, call, max(options.levels), options.seconds)
        rows["workers", 0] = print_row("the default number of workers", row)


def compute_ratios(rows):
    def get_peak_rate(series):
        return max((row["ok_per_s"] for (name, _), row in rows.items() if name == series), default=None)

    def get_field(series, level, field):
        return rows.get((series, level), {}).get(field)

    pairs = {
        "peak, to Keelgate's": (get_peak_rate("gateline"), get_peak_rate("keelgate")),
        "default workers, to Keelgate's": (get_peak_rate("workers"), get_peak_rate("keelgate")),
        "200 tenants, to one": (get_peak_rate("tenants"), get_peak_rate("gateline")),
        "p99 at 256, to Keelgate's": (
            get_field("gateline", 256, "p99_ms"),
            get_field("keelgate", 256, "p99_ms"),
        ),
        "p50 at 1, to Keelgate's": (get_field("gateline", 1, "p50_ms"), get_field("keelgate", 1, "p50_ms")),
        "p50 at 1, to empty hops": (get_field("lone", 1, "p50_ms"), get_field("hops", 1, "p50_ms")),
    }
    return {
        name: round(numerator / denominator, 3)
        for name, (numerator, denominator) in pairs.items()
        if numerator and denominator
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["peer", "levels", "hops", "tenants", "workers"])
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--levels", type=int, nargs="+", default=CONCURRENCY_LEVELS)
    options, rows = parser.parse_args(), {}
    for level in options.levels if "peer" in options.parts else ():
        if level > KEELGATE_MAX_CONCURRENCY:
            continue
        row = run_keelgate("--pack", "small", "--concurrency", level, "--seconds", options.seconds)
        rows["keelgate", level] = print_row("keelgate", row)
    if {"levels", "hops"} & set(options.parts):
        start_time = time.perf_counter()
        with start_project() as project:
            print_row("first start", {"seconds": round(time.perf_counter() - start_time, 1)})
            uvloop.run(measure_one_tenant(project, options, rows))
    if "peer" in options.parts:
        # Repeat Keelgate's best concurrency, in case the machine's speed has drifted. The faster run is used.
        best = max(
            (level for name, level in rows if name == "keelgate"),
            key=lambda n: rows["keelgate", n]["ok_per_s"],
        )
        repeated_row = run_keelgate("--pack", "small", "--concurrency", best, "--seconds", options.seconds)
        rows["keelgate", 0] = print_row("keelgate again", repeated_row)
    if "tenants" in options.parts:
        tables = "".join(f"[tenants.tenant-{number}]\n" for number in range(TENANT_COUNT))
        with start_project({"gateline.toml": CONFIG + tables}) as project:
            uvloop.run(measure_many_tenants(project, options, rows))
    if "workers" in options.parts:
        with start_project({"gateline.toml": CONFIG.replace("workers = 2048", "")}) as project:
            uvloop.run(measure_default_workers(project, options, rows))
    print_row("ratios", compute_ratios(rows))


if __name__ == "__main__":
    main()
