"""Measures the peak rate of 8 tenants with 1 and 8 partitions, and with 1 and 2 replicas of each stage.

python -m tests.benchmarks.scaling [--seconds 4] [--rounds 2]

A replica is one `worker gates` and one `worker executor`. The deployments share a broker, and alternate.
"""

import argparse
import asyncio
import statistics
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import psutil
import uvloop

from gateline import Gateway
from gateline.embedded.broker import EmbeddedBroker
from gateline.embedded.opa import OpaServer
from gateline.embedded.supervisor import Supervisor
from gateline.runtime.gc_tuning import reduce_gc_frequency
from tests.benchmarks.bench_project import CONFIG, FILES, create_operator, issue_grant, run_closed_loop
from tests.benchmarks.throughput import make_caller, print_row
from tests.project import Project

TENANTS = [f"tenant-{number}" for number in range(8)]
LAYOUTS = [(1, 1), (8, 1), (8, 2)]
"""Each is a partition count and a replica count."""
IN_FLIGHT = 4096


async def start_layout(stack, project, partition_count, replica_count):
    """Return a function that makes one call, and the workers' processes."""
    config = (project.root / "gateline.toml").read_text()
    project.write_file("gateline.toml", config.replace("partitions = 1", f"partitions = {partition_count}"))
    project.run_command("apply")
    workers = [
        stack.enter_context(project.start_command("worker", stages))
        for stages in ["gates", "executor"] * replica_count
    ]
    processes = [psutil.Process(worker.wait_until_ready().process.pid) for worker in workers]
    operator = await stack.enter_async_context(create_operator(project))
    pairs = [
        (
            await stack.enter_async_context(Gateway(project.load_credential("harness", tenant))),
            await issue_grant(operator, tenant),
        )
        for tenant in TENANTS
    ]
    return make_caller(pairs), processes


async def measure_layout(call, processes, seconds):
    def read_cpu_seconds():
        return [sum(process.cpu_times()[:2]) for process in processes]

    before, row = read_cpu_seconds(), await run_closed_loop(call, IN_FLIGHT, seconds)
    await asyncio.sleep(1)  # The audit stage lags behind the results.
    cpu_seconds = [end - start for start, end in zip(before, read_cpu_seconds(), strict=True)]
    return row | {"cpu_us_by_worker": [round(cpu / row["calls"] * 1e6) for cpu in cpu_seconds]}


async def run_benchmark(directory, options):
    files = FILES | {
        "gateline.toml": CONFIG.partition("[tenants.")[0] + "".join(f"[tenants.{name}]\n" for name in TENANTS)
    }
    async with Supervisor(directory) as supervisor, AsyncExitStack() as stack:
        servers = EmbeddedBroker(directory / "kafka"), OpaServer(directory / "opa")
        kafka, opa = await asyncio.gather(*map(supervisor.start_service, servers))
        deployments, rates = {}, {layout: [] for layout in LAYOUTS}
        for index, layout in enumerate(LAYOUTS):
            project = Project.create_from_template(directory / f"project-{index}", kafka, opa, files)
            deployments[layout] = await start_layout(stack, project, *layout)
        reduce_gc_frequency()
        for call, _ in deployments.values():
            await run_closed_loop(call, 256, options.seconds / 2)
        for round_index in range(options.rounds):
            for layout in LAYOUTS[:: -1 if round_index % 2 else 1]:
                row = await measure_layout(*deployments[layout], options.seconds)
                rates[layout].append(print_row("{} partitions, {} replicas".format(*layout), row)["ok_per_s"])
    single, partitioned, replicated = map(statistics.mean, rates.values())
    ratios = {"8 partitions, to 1": partitioned / single, "2 replicas, to 1": replicated / partitioned}
    print_row("ratios", {name: round(ratio, 2) for name, ratio in ratios.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=2)
    with tempfile.TemporaryDirectory(prefix="gateline-bench-") as temp_directory:
        uvloop.run(run_benchmark(Path(temp_directory), parser.parse_args()))
