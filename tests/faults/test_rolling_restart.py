"""Two replicas of every stage on a real broker, each restarted in turn under load."""

import asyncio
import random

import pytest

from tests.deployment import wait_until
from tests.faults.test_processes import HIGH_LIMITS
from tests.faults.worker_deployment import WorkerDeployment
from tests.faults.workload import Workload

WORKERS = {f"{stages}{number}": stages for stages in ("gates", "executor") for number in (1, 2)}


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_restarting_every_replica_under_load_loses_and_repeats_no_call(tmp_path, kafka, opa):
    async with WorkerDeployment(tmp_path, kafka, opa, HIGH_LIMITS) as deployment:
        await deployment.start_workers(**WORKERS)
        workload = Workload(deployment, deployment, random.Random(0), budget=10**9, anomaly_rate=0)
        await workload.initialize_tenants()
        finished_event = asyncio.Event()

        async def submit_orders():
            while not finished_event.is_set():
                await workload.submit_order(120, ["send_payment"])

        async def wait_for_progress():
            target_count = len(deployment.read_paid_call_ids()) + 50
            await wait_until(lambda: len(deployment.read_paid_call_ids()) > target_count, 120)

        async with asyncio.TaskGroup() as agents:
            for _ in range(20):
                agents.create_task(submit_orders())
            for worker in deployment.workers.values():
                await wait_for_progress()
                await worker.stop_process()
                await wait_for_progress()  # The other replica has taken over its partitions.
                worker.start_process()
                await worker.wait_until_ready()
            await wait_for_progress()
            finished_event.set()
        assert {result.status for *_, result in workload.log.results} == {"OK"}
        assert [worker.crash_count for worker in deployment.workers.values()] == [0] * len(WORKERS)
        assert (await deployment.check_history(workload.log, timeout=60))[1] == []
