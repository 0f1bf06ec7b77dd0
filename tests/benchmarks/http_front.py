"""Compares calls over HTTP with `Gateway.call` and Keelgate: python -m tests.benchmarks.http_front"""

import argparse
import json
import statistics
import time

import aiohttp
import orjson
import psutil
import uvloop

from gateline import Gateway
from tests.benchmarks.bench_project import (
    CONTEXT,
    create_operator,
    issue_grant,
    make_arguments,
    run_closed_loop,
    start_project,
)
from tests.benchmarks.keelgate import run_keelgate


async def measure_http_overhead(project, server, seconds, in_flight):
    credential = project.load_credential("harness")
    address = (project.home / "console-url").read_text() + "/v1/calls"
    headers = {"Authorization": f"Bearer {credential.secret}", "Content-Type": "application/json"}
    async with (
        create_operator(project) as operator,
        Gateway.connect(credential=credential) as gateway,
        aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0)) as http,
    ):
        grant = await issue_grant(operator)

        async def call_directly(_):
            return (await gateway.call("write", make_arguments(), grant=grant, context=CONTEXT)).ok

        async def call_over_http(_):
            body = {"grant": grant, "tool": "write", "arguments": make_arguments(), "context": CONTEXT}
            async with http.post(address, data=orjson.dumps(body)) as response:
                return orjson.loads(await response.read()).get("status") == "OK"

        await run_closed_loop(call_over_http, 16, seconds)
        # Alternate the two paths, so that broker state and noise affect both equally.
        calls = {"direct": call_directly, "served": call_over_http}
        durations_by_path, deadline = {name: [] for name in calls}, time.perf_counter() + 2 * seconds
        while time.perf_counter() < deadline:
            for name, call in calls.items():
                start_time = time.perf_counter()
                assert await call(0)
                durations_by_path[name].append(time.perf_counter() - start_time)
        median_latencies = {
            name: round(statistics.median(samples) * 1e3, 2) for name, samples in durations_by_path.items()
        }
        report = {
            "lone_p50_ms": median_latencies,
            "added_percent": round(100 * (median_latencies["served"] / median_latencies["direct"] - 1), 1),
        }
        for name, call in calls.items():
            report[name] = [await measure_under_load(call, count, seconds, server) for count in in_flight]
        return report


async def measure_under_load(call, in_flight, seconds, server):
    """Also reports the callers' CPU time: they share the cores, and use about as much as the server."""
    processes = {"server": server, "callers": psutil.Process()}
    before = {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}
    load = await run_closed_loop(call, in_flight, seconds)
    cpu_seconds = {name: sum(process.cpu_times()[:2]) - before[name] for name, process in processes.items()}
    return load | {
        f"{name}_cpu_us": round(1e6 * process_seconds / load["calls"])
        for name, process_seconds in cpu_seconds.items()
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--in-flight", type=int, nargs="+", default=[256, 1024])
    parser.add_argument("--no-keelgate", action="store_true")
    options = parser.parse_args()
    with (
        start_project() as project,
        project.start_command("serve", "--port", 0).wait_until_ready() as server_command,
    ):
        server = psutil.Process(server_command.process.pid)
        report = uvloop.run(measure_http_overhead(project, server, options.seconds, options.in_flight))
    if not options.no_keelgate:
        runs = [
            run_keelgate("--pack", "small", "--concurrency", n, "--seconds", options.seconds) for n in (1, 8)
        ]
        report["keelgate_peak_per_s"] = peak = max(run["ok_per_s"] for run in runs)
        report["times_keelgate"] = round(max(load["ok_per_s"] for load in report["served"]) / peak, 1)
    print(json.dumps(report))


if __name__ == "__main__":
    main()
