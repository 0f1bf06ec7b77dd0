"""Measures each stage's CPU time per call, with one process per stage: python -m tests.benchmarks.stages"""

import asyncio
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil
import uvloop

from gateline import Gateway
from gateline.embedded.broker import EmbeddedBroker
from gateline.embedded.opa import OpaServer
from gateline.embedded.supervisor import Supervisor
from gateline.stream.topology import VIEWS, load_topology
from tests.benchmarks import bench_project
from tests.benchmarks.throughput import make_caller
from tests.project import Project

IN_FLIGHT, SECONDS, TARGET_CALLS_PER_SECOND = 8192, 20, 100_000


async def main(directory):
    async with Supervisor(directory) as supervisor:
        servers = {"Kafka": EmbeddedBroker(directory / "kafka"), "OPA": OpaServer(directory / "opa")}
        kafka, opa = await asyncio.gather(*map(supervisor.start_service, servers.values()))
        project = Project.create_from_template(directory / "project", kafka, opa, bench_project.FILES)
        project.run_command("apply")
        with ExitStack() as exit_stack:
            workers = {
                n: exit_stack.enter_context(project.start_command("worker", n))
                for n in [*load_topology().get_stage_instances(["bench"]), VIEWS]
            }
            pids = {name: worker.wait_until_ready().process.pid for name, worker in workers.items()}
            pids |= {name: server.pid for name, server in servers.items()} | {"callers": None}

            def read_cpu_seconds():
                return {name: sum(psutil.Process(pid).cpu_times()[:2]) for name, pid in pids.items()}

            async with (
                bench_project.create_operator(project) as operator,
                Gateway(project.load_credential("harness")) as gateway,
            ):
                call = make_caller([(gateway, await bench_project.issue_grant(operator))])
                await bench_project.run_closed_loop(call, 1024, 6)
                before, row = (
                    read_cpu_seconds(),
                    await bench_project.run_closed_loop(call, IN_FLIGHT, SECONDS),
                )
                after = read_cpu_seconds()
    print(row)
    for name in pids:
        seconds_per_call = (after[name] - before[name]) / row["calls"]
        micros, cores = seconds_per_call * 1e6, seconds_per_call * TARGET_CALLS_PER_SECOND
        print(f"{name:16} {micros:5.0f} µs a call {cores:5.1f} cores for {TARGET_CALLS_PER_SECOND} a second")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        uvloop.run(main(Path(temp_directory)))
