"""Runs three brokers, OPA and two replicas of every stage under load while injecting faults."""

import asyncio
import random
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from gateline.embedded.broker import EmbeddedCluster
from gateline.embedded.opa import OpaServer
from gateline.embedded.supervisor import Supervisor
from tests.faults.chaos.fault_injector import FaultInjector
from tests.faults.history import WRITE_TOOLS
from tests.faults.payment_tools import WorkloadLimits
from tests.faults.worker_deployment import WorkerDeployment
from tests.faults.workload import APPROVERS, Workload

_STAGE_GROUPS = {
    "front": "grant tenant capability schema verdict issuer oauth audit erasure oncall",
    "back": "budget idempotency policy settlement resource approval",
    "executor": "executor",
}
_WEIGHTED_TOOLS = WRITE_TOOLS * 9 + ("create_draft", "get_quote")
_MAX_IN_FLIGHT = 4000
_MEAN_DOLLARS_PER_ORDER = 40


@dataclass
class ChaosReport:
    violations: list
    fault_counts: Counter
    event_counts: Counter
    write_count: int
    """The number of WRITEs that took effect, according to the tools' ledger."""
    proposal_count: int
    unplanned_exit_count: int


async def run_chaos(directory, *, writes, faults, pause, seed=0, print_line=lambda text: None):
    """Run until `writes` WRITEs have taken effect and `faults` faults, `pause` seconds apart, have ended."""
    rng, start_time = random.Random(seed), time.monotonic()
    rate = 1.5 * writes / (faults * pause)
    # The limits are sized so that the burst after a long outage exceeds the tenant's cap, and a grant's
    # budget is exhausted before the grant is replaced.
    dollars_per_second = rate / len(APPROVERS) * _MEAN_DOLLARS_PER_ORDER
    limits = WorkloadLimits(
        round(30 * dollars_per_second), round(rate / 5) + 1, window=8, tool_timeout=1.5, failure_rate=0.03
    )
    cluster, opa_server = EmbeddedCluster(directory / "kafka"), OpaServer(directory / "opa")

    def report_status(text):
        print_line(f"{time.monotonic() - start_time:5.0f} s  {text}")

    async with Supervisor(directory) as supervisor:
        kafka, opa = await asyncio.gather(
            supervisor.start_service(cluster), supervisor.start_service(opa_server)
        )
        async with WorkerDeployment(directory / "project", kafka, opa, limits) as deployment:
            workload = Workload(
                deployment,
                deployment,
                rng,
                budget=round(18 * dollars_per_second),
                anomaly_rate=0.06,
                active_grant_count=8,
            )
            launch = deployment.start_workers(
                **{f"{name}{n}": stages for name, stages in _STAGE_GROUPS.items() for n in (1, 2)}
            )
            await asyncio.gather(launch, workload.initialize_tenants())
            report_status("serving")
            injector, finished = FaultInjector(deployment, cluster, opa_server, rng), asyncio.Event()

            async def report_progress():
                fault_count, active_targets = (
                    injector.completed_counts.total(),
                    ", ".join(injector.active_targets) or "none",
                )
                write_count = len(deployment.read_paid_call_ids())
                report_status(f"{write_count} WRITEs, {fault_count} faults; active: {active_targets}")

            async with asyncio.TaskGroup() as tasks:
                injection_task = tasks.create_task(injector.inject_faults(faults, pause))
                for tenant in APPROVERS:
                    tasks.create_task(_run_periodically(1, finished, workload.process_open_requests, tenant))
                tasks.create_task(_run_periodically(10, finished, workload.replace_grant, 120))
                tasks.create_task(_run_periodically(10, finished, report_progress))
                await _generate_orders(
                    workload,
                    rate,
                    lambda: injection_task.done() and len(deployment.read_paid_call_ids()) >= writes,
                )
                finished.set()
            report_status("checking")
            history, violations = await deployment.check_history(workload.log, timeout=90)
            exit_count = sum(worker.crash_count for worker in deployment.workers.values())
            report_status("done")
            return ChaosReport(
                violations,
                injector.completed_counts,
                history.count_events(),
                len(deployment.read_paid_call_ids()),
                len(history.proposals),
                exit_count,
            )


async def _generate_orders(workload, rate, should_stop):
    """Submit `rate` orders per second in an open loop, independent of the gates' throughput."""
    in_flight, orders_due, previous_time = set(), 0.0, time.monotonic()
    async with asyncio.TaskGroup() as task_group:
        while not should_stop():
            await asyncio.sleep(0.05)
            now = time.monotonic()
            orders_due, previous_time = (
                min(orders_due + rate * (now - previous_time), _MAX_IN_FLIGHT - len(in_flight)),
                now,
            )
            while orders_due >= 1:
                orders_due -= 1
                in_flight.add(order := task_group.create_task(workload.submit_order(30, _WEIGHTED_TOOLS)))
                order.add_done_callback(in_flight.discard)


async def _run_periodically(interval, finished, action, *arguments):
    while True:
        with suppress(TimeoutError):
            return await asyncio.wait_for(finished.wait(), interval)
        await action(*arguments)
