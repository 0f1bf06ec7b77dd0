"""A request closes as soon as its call can no longer run."""

import pytest

from gateline import SideEffect, ToolRegistry, tool
from gateline.auditor.erasure import erase
from gateline.stages.approval import inbox
from gateline.testing import Sandbox
from tests.deployment import wait_until

POLICY = 'package gateline\n\ndecision := {"effect": "REQUIRE_APPROVAL"}\n'


def create_registry(**options):
    @tool(capability="refund", side_effect=SideEffect.WRITE, idempotency_key=["order_id"], **options)
    async def refund(order_id: str) -> str:
        return order_id

    return ToolRegistry([refund])


@pytest.mark.parametrize("target", ["grant", "agent"])
async def test_revoking_closes_the_request_and_the_call_runs_under_a_new_grant(deploy, target):
    async with deploy(create_registry(), policy=POLICY) as deployment:
        gateway, approver = await deployment.gateway(), await deployment.approver()
        operator, revoked_grant = deployment.operator, await deployment.grant()
        new_grant = await deployment.grant(agent="successor")
        revoked_call = await gateway.call("refund", {"order_id": "A1"}, grant=revoked_grant)
        if target == "grant":
            await operator.revoke_grant(revoked_grant, tenant="acme")
        else:
            await operator.revoke_agent("bot", tenant="acme")
        parked = await gateway.call("refund", {"order_id": "A1"}, grant=new_grant)
        assert (await gateway.wait(revoked_call.id, timeout=60)).code == "grant_revoked"
        assert [request.id for request in await approver.pending()] == [parked.id]
        assert (await erase(operator, "acme", calls=revoked_call.id))["calls"] == [revoked_call.id]
        await approver.approve(parked.id)
        assert (await gateway.wait(parked.id, timeout=60)).ok


async def test_a_new_call_acquires_the_key_before_the_revoked_request_has_closed():
    async with Sandbox(create_registry(), POLICY) as sandbox:
        revoked_grant = await sandbox.grant()
        await sandbox.call("refund", {"order_id": "A1"}, grant=revoked_grant)
        await sandbox.stop_replicas()
        await sandbox.start_replica(
            "grant", "tenant", "capability", "schema", "budget", "idempotency", "policy"
        )
        await sandbox.operator.revoke_grant(revoked_grant, tenant="acme")
        renewed = await sandbox.call("refund", {"order_id": "A1"}, timeout=0)
        await wait_until(lambda: is_on_approval_input(sandbox, renewed.id))
        await sandbox.start_replica("approval", "verdict", "executor", "settlement", "audit")
        await sandbox.wait_until_idle()
        await sandbox.approve(renewed)
        assert (await sandbox.wait(renewed)).ok


async def is_on_approval_input(sandbox, call_id):
    return any(call_id.encode() in record.value for record in await sandbox.read_records("to.approval"))


async def test_a_new_cost_closes_the_request_immediately_with_a_reason(deploy):
    async with deploy(create_registry(), policy=POLICY) as deployment:
        gateway = await deployment.gateway()
        parked = await gateway.call("refund", {"order_id": "A1"}, grant=await deployment.grant())
        await deployment.apply_changes(registry=create_registry(cost={"usd": 5}))
        result = await gateway.wait(parked.id, timeout=60)
        assert await (await deployment.approver()).pending() == []
    assert result.code == "tool_changed"
    assert "cost" in result.detail.unwrap_untrusted()


async def test_revoking_closes_only_that_grants_requests_however_many_are_open(monkeypatch):
    monkeypatch.setattr(inbox, "_MAX_REQUESTS_PER_BATCH", 2)
    async with Sandbox(create_registry(), POLICY) as sandbox:
        grants = [await sandbox.grant(), await sandbox.grant()]
        parked = [await sandbox.call("refund", {"order_id": f"A{n}"}, grant=grants[n % 2]) for n in range(9)]
        await sandbox.operator.revoke_grant(grants[0], tenant="acme")
        assert (await sandbox.wait(parked[-1], timeout=60)).code == "grant_revoked"
        open_ids = {request.id for request in await (await sandbox.approver()).pending()}
    assert open_ids == {result.id for result in parked[1::2]}
