"""Measures throughput, memory and audit times as history grows: python -m tests.benchmarks.soak [CALLS]

Each call writes two audit records. The default of 1,000,000 calls needs 20 GB of disk.
"""

import asyncio
import statistics
import subprocess
import sys
import time

import uvloop

from tests.benchmarks.bench_project import run_closed_loop, start_project
from tests.benchmarks.interfaces import InterfaceClients
from tests.benchmarks.throughput import make_caller, measure_load, print_row

IN_FLIGHT, ROUND_SECONDS, ROUNDS_COMPARED = 4096, 20, 3
SHORT_HISTORY_CALLS = 500


async def measure_full_chain_reads(clients):
    """Time `verify` and `export` once per interface, since each reads the whole chain."""
    headers = {"Authorization": f"Bearer {clients.auditor.credential.secret}"}

    async def verify_in_python():
        assert (await clients.auditor.verify()).ok

    async def verify_over_http():
        await clients.request_api(clients.auditor, "audit/verify", {"": ""})
        while (state := (await clients.request_api(clients.auditor, "audit/chain"))["verification"])[
            "running"
        ]:
            await asyncio.sleep(0.1)
        assert state["report"]["ok"]

    async def export_in_python():
        assert sum([len(line) async for line in clients.auditor.export()])

    async def export_over_http():
        async with clients.session.get("/v1/audit/export", headers=headers, timeout=None) as response:
            assert sum([len(chunk) async for chunk in response.content.iter_any()])

    def make_cli_runner(name):
        cli_arguments = [sys.executable, "-m", "gateline", "audit", name, "--tenant=acme"]
        options = {
            "cwd": clients.project.root,
            "env": clients.project.env,
            "stdout": subprocess.DEVNULL,
            "check": True,
        }
        return lambda: asyncio.to_thread(subprocess.run, cli_arguments, **options)

    jobs = {
        "verify": {"python": verify_in_python, "cli": make_cli_runner("verify"), "http": verify_over_http},
        "export": {"python": export_in_python, "cli": make_cli_runner("export"), "http": export_over_http},
    }
    records = (await clients.auditor.anchor()).seq
    for label, operations in jobs.items():
        seconds = {}
        for name, operation in operations.items():
            start_time = time.perf_counter()
            await operation()
            seconds[name] = round(time.perf_counter() - start_time, 2)
        print_row(label, {"records": records, "seconds": seconds})


async def run_soak(project, call_count):
    rows = []

    async def load_until(target_count):
        while sum(row["calls"] for row in rows) < target_count:
            rows.append(print_row("round", await measure_load(project, call, IN_FLIGHT, ROUND_SECONDS)))

    async with InterfaceClients(project) as clients:
        call = make_caller([(clients.gateway, clients.grant)])
        assert all(await asyncio.gather(*map(call, range(SHORT_HISTORY_CALLS))))
        await clients.measure_lookups(f"{SHORT_HISTORY_CALLS} calls")
        await measure_full_chain_reads(clients)
        await run_closed_loop(call, IN_FLIGHT, 5)
        await load_until(call_count // 2)
        await measure_full_chain_reads(clients)
        await load_until(call_count)
        await clients.measure_lookups(f"{call_count} calls")
    rates = [row["ok_per_s"] for row in rows]
    start, end = statistics.mean(rates[:ROUNDS_COMPARED]), statistics.mean(rates[-ROUNDS_COMPARED:])
    print_row("rates", {"start": round(start), "end": round(end), "end, to start": round(end / start, 3)})


if __name__ == "__main__":
    with start_project() as running_project:
        uvloop.run(run_soak(running_project, int(sys.argv[1]) if sys.argv[1:] else 1_000_000))
