"""An operator disables a tool while its calls are at every point of the pipeline."""

import asyncio

import pytest

from gateline import Auditor, Code, Done, SideEffect, Status, ToolRegistry, tool
from gateline.core.control import Control
from gateline.core.errors import ConfigError, NotFoundError
from gateline.testing import Sandbox
from gateline.views.tenant import TenantView
from tests.deployment import wait_until

POLICY = """package gateline
decision := {"effect": "REQUIRE_APPROVAL"} if {
    input.action.arguments.amount > 100
} else := {"effect": "ALLOW"}
"""


class Payments:
    def __init__(self):
        self.started, self.reconciled, self.release_event = [], [], asyncio.Event()

        async def find_payment(order: str) -> Done:
            self.reconciled.append(order)
            return Done(None)

        @tool(
            capability="pay",
            side_effect=SideEffect.WRITE,
            idempotency_key=["order"],
            cost={"usd": "amount"},
            reconciler=find_payment,
            timeout=50,
        )
        async def pay(order: str, amount: int) -> None:
            self.started.append(order)
            if order in ("running", "lost"):
                await self.release_event.wait()
            if order == "lost":
                raise ConnectionError

        @tool(capability="pay", side_effect=SideEffect.READ)
        async def get_balance() -> int:
            return 1

        self.registry = ToolRegistry([pay, get_balance])


@pytest.fixture
async def sandbox():
    payments, settings = Payments(), {"tools": {"desk": {"source": "tools:registry", "workers": 1}}}
    async with Sandbox(payments.registry, POLICY, settings=settings) as sandbox:
        sandbox.payments = payments
        yield sandbox
        payments.release_event.set()


async def make_payment(sandbox, order, amount=1, tenant="acme", grant=None, **options):
    gateway, grant = await sandbox.gateway(tenant), grant or await sandbox.grant(tenant=tenant)
    return await gateway.call("pay", {"order": order, "amount": amount}, grant=grant, **options)


async def verify_chain(sandbox):
    await sandbox.chain()
    return await (await sandbox.get_client(Auditor, "auditor")).verify()


async def test_only_the_running_call_finishes_and_the_others_release_their_keys_and_budget(sandbox):
    grant, gateway = await sandbox.grant(budget={"usd": 402}), await sandbox.gateway()
    parked, approved = [
        await make_payment(sandbox, order, 200, grant=grant) for order in ("parked", "approved")
    ]
    running = await make_payment(sandbox, "running", grant=grant, timeout=0)
    await wait_until(lambda: sandbox.payments.started)
    queued = await make_payment(sandbox, "queued", grant=grant, timeout=0)
    await sandbox.approve(approved)

    async def count_dispatched():
        records = await sandbox.read_records("execute.desk")
        return all(any(call.id.encode() in record.value for record in records) for call in (queued, approved))

    await wait_until(count_dispatched)
    await sandbox.operator.disable_tool("pay")
    sandbox.payments.release_event.set()

    assert (await sandbox.wait(running)).status is Status.OK
    for call in parked, approved, queued, await make_payment(sandbox, "new", grant=grant):
        assert (await gateway.wait(call.id, timeout=30)).code is Code.TOOL_DISABLED
    assert sandbox.payments.started == ["running"]
    assert await (await sandbox.approver()).pending() == []
    assert (await sandbox.call("get_balance")).status is Status.OK

    await sandbox.operator.enable_tool("pay")
    assert (await make_payment(sandbox, "queued", 100, grant=grant)).status is Status.OK
    assert (await make_payment(sandbox, "approved", 300, grant=grant)).status is Status.APPROVAL_REQUIRED
    assert (await verify_chain(sandbox)).ok


async def test_a_tool_stays_disabled_after_apply_and_for_a_new_tenant(sandbox):
    await sandbox.operator.disable_tool("pay")
    await sandbox.apply_config()
    await sandbox.operator.create_tenant("initech")
    for tenant in "acme", "initech":
        assert (await make_payment(sandbox, "a", tenant=tenant)).code is Code.TOOL_DISABLED
        (event,) = [record for record in await sandbox.chain(tenant) if record["type"] == "tool_disabled"]
        assert (event["tool"], event["actor"]["credential"]) == ("pay", "operator")


async def test_a_tenant_and_the_deployment_disable_a_tool_independently(sandbox):
    operator = sandbox.operator
    await operator.disable_tool("pay", tenant="acme")
    assert (await make_payment(sandbox, "a", tenant="globex")).status is Status.OK
    offers = await (await sandbox.gateway()).tools(await sandbox.grant())
    assert [offer.name for offer in offers if offer.annotations.get("disabled")] == ["pay"]
    with pytest.raises(NotFoundError, match="It is disabled for acme"):
        await operator.enable_tool("pay")
    await operator.disable_tool("pay")
    with pytest.raises(ConfigError, match="disabled for all tenants"):
        await operator.enable_tool("pay", tenant="globex")
    assert await operator.enable_tool("pay") == ["acme"]
    assert (await make_payment(sandbox, "a")).code is Code.TOOL_DISABLED
    with pytest.raises(NotFoundError, match="no tool 'pya'"):
        await operator.disable_tool("pya")


async def test_the_reconciler_of_a_disabled_tool_runs_only_once_it_is_enabled(sandbox):
    call = await make_payment(sandbox, "lost", timeout=0)
    await wait_until(lambda: sandbox.payments.started)
    await sandbox.operator.disable_tool("pay")
    sandbox.payments.release_event.set()
    assert (await sandbox.wait(call)).status is Status.UNKNOWN
    assert sandbox.payments.reconciled == []
    await sandbox.operator.enable_tool("pay")
    await sandbox.advance("10m")
    assert (await sandbox.wait(call)).status is Status.OK


async def test_verify_reports_a_call_that_started_while_its_tool_was_disabled(sandbox, monkeypatch):
    monkeypatch.setattr(Control, "is_tool_disabled", lambda *_: False)
    await sandbox.operator.disable_tool("pay", tenant="acme")
    await sandbox.call("get_balance")
    await sandbox.advance("2m")
    await make_payment(sandbox, "a")
    assert "while its tool was disabled" in str(await verify_chain(sandbox))


def test_the_alert_fires_while_the_tool_is_disabled():
    view = TenantView("acme")
    for offset, (event_type, firing_count) in enumerate([("tool_disabled", 1), ("tool_enabled", 0)]):
        view.apply_events([{"type": event_type, "tool": "pay", "scope": "tenant"}], offset, 1000, 1000)
        assert len(view.alerts.list_firing_alerts("tool_disabled")) == firing_count
