"""Calls that never return must leave workers for other tenants and other tools."""

import asyncio
import threading
from itertools import count

import msgspec
import pytest

from gateline import Call, SideEffect, ToolRegistry, tool
from gateline.core.call_envelope import ToolCall
from gateline.oncall.status import read_status
from gateline.stages.executor.worker_pool import ToolExecution, WorkerPool
from gateline.stream.log import Partition
from gateline.stream.memory import MemoryLog
from gateline.stream.position import POSITION_KEY, Position, WorkerReport
from gateline.testing import Sandbox
from tests.deployment import wait_until

TENANTS = {"acme": {}, "globex": {}, "initech": {}}
_refs = map(str, count())


@pytest.fixture
def released():
    event = threading.Event()
    yield event
    event.set()


def define_tools(released, timeout):
    @tool(capability="lookup", side_effect=SideEffect.READ, timeout=timeout)
    def lookup(call: Call) -> None:
        """Block until `released` is set, unless the tenant is initech."""
        if call.tenant != "initech":
            released.wait()

    @tool(capability="ping", side_effect=SideEffect.READ)
    async def ping() -> None:
        """Return at once."""

    return ToolRegistry([lookup, ping])


def occupy_workers(pool, tenant, tool_name):
    """Reserve as many workers as `pool` allows."""
    while pool.has_capacity(tenant, tool_name):
        pool.reserve_worker(ToolExecution(ToolCall("", next(_refs), tenant, 0, 0, tool=tool_name), 0, 1, 1))


@pytest.mark.parametrize("size", [8, 32, 256, 2048])
@pytest.mark.parametrize("pattern", ["tenant-{0} lookup", "acme tool-{0}"], ids=["one tool", "one tenant"])
async def test_no_tool_and_no_tenant_can_occupy_every_worker(size, pattern):
    pool = WorkerPool(None, size, MemoryLog(), None)
    for number in range(size):
        occupy_workers(pool, *pattern.format(number).split())
    assert pool.has_capacity("initech", "ping")


async def test_other_calls_are_answered_while_two_tenants_call_a_tool_that_hangs(released):
    async with Sandbox(define_tools(released, timeout=0.05), settings={"tenants": TENANTS}) as sandbox:
        grants = {tenant: await sandbox.grant(tenant=tenant) for tenant in TENANTS}
        gateways = {tenant: await sandbox.gateway(tenant) for tenant in TENANTS}

        def call_tool(tenant, name):
            return asyncio.create_task(gateways[tenant].call(name, grant=grants[tenant]))

        # One tenant comes first, so that it occupies as many workers as it can.
        hanging_calls = []
        for tenant in ("acme", "globex"):
            hanging_calls += [call_tool(tenant, "lookup") for _ in range(256)]
            await asyncio.wait(hanging_calls[-256:], return_when=asyncio.FIRST_COMPLETED)
            await sandbox.wait_until_idle()
        for tenant, name in [("initech", "ping"), ("acme", "ping"), ("initech", "lookup")]:
            assert (await call_tool(tenant, name)).ok
        released.set()
        assert {result.code for result in await asyncio.gather(*hanging_calls)} == {None, "tool_failed"}


async def test_status_names_a_hanging_tool_and_fails_until_its_calls_return(deploy, released):
    settings = {"tenants": TENANTS, "tools": {"desk": {"source": "a:b", "workers": 8}}}
    async with deploy(define_tools(released, timeout=0.05), settings=settings, partitions=1) as deployment:
        gateway, grant = await deployment.gateway(), await deployment.grant()

        async def read_overdue_tools():
            status = await read_status(deployment.operator)
            return status["ok"], [tool for stage in status["stages"] for tool in stage["overdue_tools"]]

        async def has_recovered():
            return await read_overdue_tools() == (True, [])

        await gateway.call("lookup", grant=grant)
        expected = {"name": "lookup", "calls": 1, "workers": 8, "is_hanging": False}
        assert await read_overdue_tools() == (True, [expected])
        await gateway.call("lookup", grant=grant)
        assert await read_overdue_tools() == (False, [expected | {"calls": 2, "is_hanging": True}])
        released.set()
        await wait_until(has_recovered)

        await deployment.stop_replicas()
        report = WorkerReport(8, {"\x1b[2J run this command": 8, "ping": 10**30})
        record = POSITION_KEY.encode(), msgspec.json.encode(Position(1, 0, 0, 0, worker_report=report)), ()
        writer = await deployment.operator.log.open_writer(None)
        await writer.write_records({Partition("state.executor.desk", 0): [record]})
        await writer.aclose()
        assert (await read_overdue_tools())[1] == []
