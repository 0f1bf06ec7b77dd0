"""Worker processes on a real broker: planned restarts, and tools that hang or kill their process."""

import asyncio
import itertools
import random

import pytest

from tests.deployment import wait_until
from tests.faults.payment_tools import WorkloadLimits
from tests.faults.worker_deployment import WorkerDeployment
from tests.faults.workload import Workload

HIGH_LIMITS = WorkloadLimits(spending_cap=10**9, max_quotes=10**6, window=8, tool_timeout=2, failure_rate=0)

pytestmark = pytest.mark.timeout(400)


@pytest.fixture(scope="module")
async def deployment(tmp_path_factory, kafka, opa):
    async with WorkerDeployment(
        tmp_path_factory.mktemp("site"), kafka, opa, HIGH_LIMITS, with_faulty_toolset=True
    ) as deployment:
        await deployment.start_workers(
            gates="gates", desk1="executor.desk", desk2="executor.desk", faulty="executor.faulty"
        )
        yield deployment


@pytest.mark.long
async def test_a_rolling_restart_under_load_leaves_no_outcome_unknown(deployment):
    workload = Workload(deployment, deployment, random.Random(0), budget=10**9, anomaly_rate=0)
    await workload.initialize_tenants()
    restarting = True

    async def submit_orders():
        while restarting:
            await workload.submit_order(120, ["send_payment"])

    async with asyncio.TaskGroup() as agents:
        for _ in range(20):
            agents.create_task(submit_orders())
        for name in ("desk1", "gates", "desk2", None):
            target_count = len(deployment.read_paid_call_ids()) + 20
            await wait_until(
                lambda target_count=target_count: len(deployment.read_paid_call_ids()) > target_count, 120
            )
            if name:
                await deployment.workers[name].stop_process()
                deployment.workers[name].start_process()
                await deployment.workers[name].wait_until_ready()
        restarting = False
    assert {result.status for *_, result in workload.log.results} == {"OK"}
    _, violations = await deployment.check_history(workload.log, timeout=30)
    assert violations == []


async def test_a_tool_that_kills_its_process_runs_at_most_twice_and_stalls_no_other_toolset(deployment):
    gateway, grant = await deployment.gateway(), await deployment.grant()
    write = await gateway.call("crash_during_write", {"order": "1"}, grant=grant)
    retry = await gateway.call("crash_during_write", {"order": "1"}, grant=grant)
    assert (write.status, retry.status, retry.replayed) == ("UNKNOWN", "UNKNOWN", True)
    read = asyncio.create_task(gateway.call("crash_during_read", grant=grant))
    await wait_until(lambda: deployment.workers["faulty"].crash_count >= 2)
    assert (await call_payment_tool(gateway, grant)).ok
    assert (await read).code == "tool_failed"
    assert (await gateway.call("check_health", grant=grant)).ok
    assert (deployment.root / "deaths").read_text() == "xxx"


async def test_tools_that_never_return_stall_no_other_toolset_and_their_own_recovers(deployment):
    gateway, grant = await deployment.gateway(), await deployment.grant()
    exit_count = deployment.workers["faulty"].crash_count
    hung = await asyncio.gather(
        *(gateway.call("block_forever", {"order": str(n)}, grant=grant) for n in range(3))
    )
    assert {result.status for result in hung} == {"UNKNOWN"}
    assert (await call_payment_tool(gateway, grant)).ok
    # Only a restart releases the workers that the hung calls occupy.
    await wait_until(lambda: deployment.workers["faulty"].crash_count > exit_count, 120)
    assert (await gateway.call("check_health", grant=grant, timeout=120)).ok
    assert deployment.workers["faulty"].crash_count == exit_count + 1


_ORDER_NUMBERS = itertools.count()


def call_payment_tool(gateway, grant):
    arguments = {"order": f"beside-{next(_ORDER_NUMBERS)}", "amount": 1}
    return gateway.call("send_payment", arguments, grant=grant, context={"region": "eu"})
