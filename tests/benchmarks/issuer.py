"""Measures an issuer's rate, and each worker's memory before, at and after the peak of live grants.

python -m tests.benchmarks.issuer [--grants 100000] [--in-flight 64] [--seconds 5]

Each grant makes one call, so that the gates hold state for it. With `--grants 0`, only the rate is measured.
The rate is that of `gateline up`. For memory, the gates run apart from the other stages.
"""

import argparse
import asyncio
import json
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import psutil
import uvloop

from gateline import Gateway, GrantIssuer
from gateline.embedded.broker import EmbeddedBroker
from gateline.embedded.opa import OpaServer
from gateline.embedded.supervisor import Supervisor
from tests.benchmarks.bench_project import (
    CONFIG,
    CONTEXT,
    FILES,
    create_operator,
    make_arguments,
    measure_resource_usage,
    run_closed_loop,
    start_project,
)
from tests.project import Project

MIN_GRANTS_PER_SECOND = 500
MAX_RSS_RATIO = 1.1
"""Of a gate process's RSS after the grants have expired, to its RSS after the warm-up."""
WARM_UP_GRANTS = 5000
TTL_SECONDS = 20
CLEANUP_SECONDS = 95
"""The stages delete expired state once a minute, and return freed memory every 30 seconds."""
STAGE_GROUPS = [
    "grant tenant capability schema",
    "budget idempotency policy",
    "settlement resource verdict approval issuer oauth audit erasure oncall indexer",
    "executor",
]
PROFILE = f"""
[profiles.bench]
capabilities = ["trade:execute"]
ceiling = "WRITE"
budget = {{ units = 10 }}
ttl = "{TTL_SECONDS}s"
"""


def report_memory(processes, phase):
    """Print each process's RSS in MiB, and return those of the processes that run a gate."""
    rss_by_process = {name: round(process.memory_info().rss / 2**20) for name, process in processes.items()}
    print(json.dumps({"phase": phase, "rss_mib": rss_by_process}), flush=True)
    return {name: rss for name, rss in rss_by_process.items() if {"grant", "budget"} & {*name.split()}}


async def use_grants(issuer, gateway, count):
    indexes = iter(range(count))

    async def run_caller():
        for index in indexes:
            token = await issuer.issue_grant("bot", on_behalf_of=f"person-{index}")
            result = await gateway.call("write", make_arguments(), grant=token, context=CONTEXT)
            assert result.ok, result

    await asyncio.gather(*(run_caller() for _ in range(512)))


async def measure_rate(project, issuer, options):
    def run_load():
        return run_closed_loop(lambda _: issuer.issue_grant("bot"), options.in_flight, options.seconds)

    await run_load()  # Meanwhile the broker's JIT warms up, and the views process finishes its imports.
    usage_before = measure_resource_usage(project)
    load = await run_load()
    cpu_ms_per_grant = {
        name: round(1e3 * (cpu_seconds - usage_before[name][0]) / load["calls"], 3)
        for name, (cpu_seconds, _) in measure_resource_usage(project).items()
        if name in usage_before
    }
    print(json.dumps(load | {"cpu_ms_per_grant": cpu_ms_per_grant}), flush=True)
    return load["ok_per_s"]


async def measure_memory_ratio(processes, issuer, gateway, grant_count):
    """Return the highest ratio of a gate process's final RSS to its initial one."""
    await use_grants(issuer, gateway, WARM_UP_GRANTS)
    initial_rss = report_memory(processes, f"after {WARM_UP_GRANTS:,} grants")
    await use_grants(issuer, gateway, grant_count)
    report_memory(processes, f"after {grant_count:,} more")
    for _ in range((TTL_SECONDS + CLEANUP_SECONDS) // 5):
        await asyncio.sleep(5)
        await use_grants(issuer, gateway, 1)
    final_rss = report_memory(processes, "after they have expired")
    return max(final_rss[name] / rss for name, rss in initial_rss.items())


@asynccontextmanager
async def start_workers(directory):
    """Yield a project, and the process of each of `STAGE_GROUPS`."""
    async with Supervisor(directory) as supervisor, AsyncExitStack() as stack:
        servers = EmbeddedBroker(directory / "kafka"), OpaServer(directory / "opa")
        kafka, opa = await asyncio.gather(*map(supervisor.start_service, servers))
        files = FILES | {"gateline.toml": CONFIG + PROFILE}
        project = Project.create_from_template(directory / "project", kafka, opa, files)
        project.run_command("apply")
        workers = {
            name: stack.enter_context(project.start_command("worker", *name.split())) for name in STAGE_GROUPS
        }
        yield project, {name: psutil.Process(w.wait_until_ready().process.pid) for name, w in workers.items()}


async def create_issuer(project):
    async with create_operator(project) as operator:
        return GrantIssuer(await operator.issue_credential("issuer", "acme", profiles=["bench"], save=False))


async def run_benchmark(directory, options):
    """Return a description of each target that was missed."""
    misses = []
    with start_project({"gateline.toml": CONFIG + PROFILE}) as project:
        async with await create_issuer(project) as issuer:
            if (rate := await measure_rate(project, issuer, options)) < MIN_GRANTS_PER_SECOND:
                misses.append(f"{rate:.0f} grants a second; expected {MIN_GRANTS_PER_SECOND}")
    if options.grants:
        async with (
            start_workers(directory) as (project, processes),
            await create_issuer(project) as issuer,
            Gateway(project.load_credential("harness")) as gateway,
        ):
            ratio = await measure_memory_ratio(processes, issuer, gateway, options.grants)
        if ratio > MAX_RSS_RATIO:
            misses.append(f"RSS is {ratio:.0%} of its initial value; expected {MAX_RSS_RATIO:.0%} at most")
    return misses


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grants", type=int, default=100_000)
    parser.add_argument("--in-flight", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=5, help="duration of the rate measurement")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gateline-bench-") as directory:
        if misses := uvloop.run(run_benchmark(Path(directory), options)):
            raise SystemExit("\n".join(misses))


if __name__ == "__main__":
    main()
