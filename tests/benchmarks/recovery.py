"""Measures the seconds from a SIGKILL of a worker until calls complete again, on a real broker.

python -m tests.benchmarks.recovery [--rounds 5]

"restart" restarts the same replica immediately, so it includes Python's startup time. "takeover" waits until
its partition is reassigned to another replica. The targets are 5 s and 15 s.
"""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time
from pathlib import Path

from gateline.embedded.broker import EmbeddedBroker
from gateline.embedded.opa import OpaServer
from gateline.embedded.supervisor import Supervisor
from tests.faults.payment_tools import WorkloadLimits
from tests.faults.worker_deployment import WorkerDeployment
from tests.faults.workload import APPROVERS

_LIMITS = WorkloadLimits(spending_cap=10**12, max_quotes=1, window=60, tool_timeout=0.2, failure_rate=0)
_STAGE_GROUPS = {
    "front": "grant tenant capability schema verdict approval audit",
    "budget": "budget",
    "back": "idempotency policy",
    "executor": "executor",
}
_ORDER_NUMBERS = itertools.count()


async def call_every_partition(deployment, grants):
    async def send_payment(tenant):
        arguments = {"order": str(next(_ORDER_NUMBERS)), "amount": 1}
        return await (await deployment.gateway(tenant)).call(
            "send_payment", arguments, grant=grants[tenant], context={"region": "eu"}
        )

    return await asyncio.gather(*(send_payment(tenant) for tenant in grants for _ in range(8)))


async def measure_outage(deployment, grants, name, *, restart):
    """The worker is killed under load, so that it may leave a transaction open."""
    running = True

    async def generate_load():
        while running:
            await call_every_partition(deployment, grants)

    load_task, worker = asyncio.create_task(generate_load()), deployment.workers[name]
    await asyncio.sleep(1)
    await worker.kill_process()
    kill_time = time.monotonic()
    if restart:
        worker.start_process()
    results = await call_every_partition(deployment, grants)
    seconds, running = time.monotonic() - kill_time, False
    assert all(result.ok for result in results), results
    await load_task
    worker.start_process()
    await worker.wait_until_ready()
    await call_every_partition(deployment, grants)
    return seconds


async def main(rounds, groups):
    with tempfile.TemporaryDirectory(prefix="gateline-recovery-") as temp_directory:
        directory = Path(temp_directory)
        async with Supervisor(directory) as supervisor:
            services = EmbeddedBroker(directory / "kafka"), OpaServer(directory / "opa")
            kafka, opa = await asyncio.gather(*map(supervisor.start_service, services))
            async with WorkerDeployment(directory / "project", kafka, opa, _LIMITS) as deployment:
                await deployment.start_workers(**_STAGE_GROUPS)
                grants = {tenant: await deployment.grant(tenant=tenant) for tenant in APPROVERS}
                for name in groups:
                    for kind, target in (("restart", 5), ("takeover", 15)):
                        if kind == "takeover":
                            await deployment.start_workers(**{f"{name}2": _STAGE_GROUPS[name]})
                        durations = [
                            await measure_outage(deployment, grants, name, restart=kind == "restart")
                            for _ in range(rounds)
                        ]
                        print(
                            f"{kind} of `{_STAGE_GROUPS[name]}`: median {statistics.median(durations):.1f} s,"
                            f" longest {max(durations):.1f} s of {rounds} (target {target} s)",
                            flush=True,
                        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--groups", nargs="+", choices=_STAGE_GROUPS, default=["front", "budget", "executor"])
    asyncio.run(main(**vars(parser.parse_args())))
