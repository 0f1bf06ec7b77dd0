"""A toolset is renamed or removed while it has calls. Each stage runs under its own Kafka credential."""

import asyncio
from dataclasses import replace

import pytest

from gateline import Auditor, Code, SideEffect, Status, ToolRegistry, tool
from gateline.core.settings import ToolsetSettings
from gateline.testing import Sandbox
from gateline.tools import RegistryToolset
from tests.deployment import ALLOW_ALL, wait_until

SETTINGS = {"tools": {"desk": {"source": "tools:registry", "workers": 1}}}


def build_registry(started_orders):
    @tool(
        capability="pay",
        side_effect=SideEffect.WRITE,
        idempotency_key=["order"],
        cost={"usd": "amount"},
        timeout=50,
    )
    async def send_payment(order: str, amount: int) -> None:
        started_orders.append(order)
        if order == "running":
            await asyncio.Event().wait()

    return ToolRegistry([send_payment])


async def apply_toolsets(deployment, registry, *names):
    deployment.config = replace(deployment.config, tools={name: ToolsetSettings() for name in names})
    deployment.toolsets = {name: RegistryToolset(registry) for name in names}
    deployment.get_replica_toolsets = lambda: deployment.toolsets
    await deployment.apply_config()


async def count_records(deployment, topic, text):
    return sum(text in (record.value or b"") for record in await deployment.read_records(topic))


@pytest.mark.parametrize("restart_gates", [False, True], ids=["separate workers", "restarted as by up"])
async def test_calls_left_in_a_renamed_toolset_get_results_and_release_keys_and_budget(deploy, restart_gates):
    registry = build_registry(started_orders := [])
    async with deploy(registry, settings=SETTINGS, replicas=0) as deployment:
        gates, executor = await asyncio.gather(
            deployment.start_replica("gates"), deployment.start_replica("executor")
        )
        gateway, grant = await deployment.gateway(), await deployment.grant(budget={"usd": 30})

        async def make_payment(order, timeout=60):
            return await gateway.call(
                "send_payment", {"order": order, "amount": 10}, grant=grant, timeout=timeout
            )

        running = await make_payment("running", timeout=0)
        await wait_until(lambda: started_orders)
        queued = await make_payment("queued", timeout=0)
        await wait_until(lambda: count_records(deployment, "state.executor.desk", queued.id.encode()))
        if restart_gates:
            await executor.crash_stages()
        unread = await make_payment("unread", timeout=0)
        await wait_until(lambda: count_records(deployment, "execute.desk", unread.id.encode()))

        if restart_gates:
            await gates.stop_stages()
        await apply_toolsets(deployment, registry, "renamed")
        await deployment.start_replica("all" if restart_gates else "executor")

        results = [await gateway.wait(call.id, timeout=60) for call in (running, queued, unread)]
        assert [result.code for result in results] == [
            Code.OUTCOME_UNKNOWN,
            Code.TOOL_CHANGED,
            Code.TOOL_CHANGED,
        ]
        await executor.crash_stages()  # If it is still running, `apply` has revoked its broker access.
        assert (await make_payment("queued")).ok and (await make_payment("unread")).ok
        assert (await make_payment("running")).status == Status.UNKNOWN
        assert (await make_payment("another")).code == Code.BUDGET_EXCEEDED
        assert started_orders == ["running", "queued", "unread"]
        await deployment.chain()
        auditor = await deployment.get_client(Auditor, "auditor")
        assert (await auditor.verify(operator=deployment.operator)).findings == []


async def test_a_toolset_that_is_removed_and_applied_again_runs_its_calls():
    registry = build_registry(started_orders := [])
    async with Sandbox(registry, ALLOW_ALL) as sandbox:
        await sandbox.stop_replicas()
        await sandbox.start_replica("gates")
        gateway = await sandbox.gateway()
        queued = await sandbox.call("send_payment", {"order": "queued", "amount": 1}, timeout=0)
        await wait_until(lambda: count_records(sandbox, "execute.desk", queued.id.encode()))

        await apply_toolsets(sandbox, registry)
        assert (await gateway.wait(queued.id, timeout=60)).code == Code.TOOL_CHANGED

        await apply_toolsets(sandbox, registry, "desk")
        assert "removed_toolsets" not in (await sandbox.operator.read_control()).deployment
        await sandbox.start_replica("executor")
        assert (await sandbox.call("send_payment", {"order": "queued", "amount": 1})).ok
        assert started_orders == ["queued"]
