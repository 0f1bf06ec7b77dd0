"""Resources and locks in combination with budgets, labels, tool changes and stage errors."""

import asyncio

import pytest

from gateline import Auditor, Status, ToolDefinitionError
from gateline.stages.idempotency import release_history, waiting
from gateline.stream.topology import load_topology
from gateline.tools.toolset import RegistryToolset
from tests.scenarios.shop import Shop, ShopSandbox

A1, A2, B1, BIG = ({"order_id": order_id} for order_id in ("A1", "A2", "B1", "BIG"))


async def verify_chain(sandbox):
    await sandbox.wait_until_idle()
    report = await (await sandbox.get_client(Auditor, "auditor")).verify()
    assert report.findings == []


@pytest.mark.parametrize("lock", [{"order": "order_id"}, {"customer": "resource.owner"}])
async def test_a_denied_caller_does_not_learn_a_resources_cost_from_its_budget(lock):
    async with ShopSandbox(lock=lock) as sandbox:
        grant = await sandbox.grant(on_behalf_of="ann", budget={"usd": 1})
        denied = await sandbox.call("refund_order", B1, grant=grant)
        assert (denied.code, denied.detail.unwrap_untrusted()) == ("policy_denied", "not the owner")
        for arguments in A1, BIG:
            assert (await sandbox.call("refund_order", arguments, grant=grant)).code == "budget_exceeded"
        assert (await sandbox.call("refund_order", A1)).ok
        assert len(sandbox.shop.runs) == 1
        await verify_chain(sandbox)


async def test_a_denied_waiter_does_not_learn_a_resources_cost_from_its_budget():
    async with ShopSandbox(lock={"customer": "resource.owner"}) as sandbox:
        grant = await sandbox.grant(on_behalf_of="ann", budget={"usd": 45})
        release = sandbox.shop.block("run B1")
        holder = await sandbox.start_call(
            "credit_owner", B1, idempotency_key="1", grant=await sandbox.grant(on_behalf_of="ben")
        )
        waiter = await sandbox.start_call("refund_order", B1, grant=grant)
        assert (await sandbox.call("refund_order", A1, grant=grant)).ok
        release.set()
        assert (await holder).ok
        assert (await waiter).code == "policy_denied"


async def test_a_budget_refusal_that_quotes_a_resources_cost_adds_the_tools_labels():
    async with ShopSandbox(labels=["private"]) as sandbox:
        grant = await sandbox.grant(on_behalf_of="ann", budget={"usd": 1})
        result = await sandbox.call("refund_order", A1, grant=grant)
        assert "40.5" in result.detail.unwrap_untrusted()
        assert (await sandbox.read_journal(result.id))[-1]["labels"] == ["private"]


async def test_a_load_counts_on_calls_although_its_call_then_waits_until_its_deadline():
    async with ShopSandbox() as sandbox:
        grant = await sandbox.grant(on_behalf_of="ann", budget={"calls": 1})
        release = sandbox.shop.block("run A1")
        holder = await sandbox.start_call("credit_owner", A1, idempotency_key="1")
        waiter = await sandbox.start_call("credit_owner", A2, idempotency_key="2", grant=grant, deadline=0.3)
        assert (await waiter).code == "deadline_passed"
        release.set()
        assert (await holder).ok
        assert (await sandbox.call("get_order", A1, grant=grant)).code == "budget_exceeded"


async def test_a_tool_that_changes_after_a_load_releases_the_lock_and_the_budget():
    async with ShopSandbox() as sandbox:
        grant = await sandbox.grant(on_behalf_of="ann", budget={"usd": 100, "calls": 2})
        await sandbox.stop_replicas()
        await sandbox.start_replica(*load_topology().stages.keys() - {"budget"})
        budget_replica, release = await sandbox.start_replica("budget"), sandbox.shop.block("load A1")
        task = await sandbox.start_call("refund_order", A1, grant=grant, timeout=3)
        sandbox.replicas.remove(budget_replica)
        await budget_replica.stop_stages()
        release.set()
        await sandbox.wait_until_idle()
        sandbox.toolsets = {"desk": RegistryToolset(sandbox.shop.define_tools(capability="refunds"))}
        await sandbox.apply_config()
        await sandbox.start_replica("budget")
        assert (await task).code == "tool_changed"
        assert (await sandbox.call("exchange_order", A1, grant=grant)).ok
        assert (await sandbox.call("exchange_order", A2, grant=grant)).code == "budget_exceeded"


async def test_an_error_in_the_idempotency_gate_after_a_load_releases_the_lock(monkeypatch):
    route_call = waiting.route_call

    def fail_on_loaded_refund(envelope, *arguments):
        if envelope.is_loaded and envelope.tool == "refund_order":
            raise RuntimeError("injected")
        return route_call(envelope, *arguments)

    monkeypatch.setattr(waiting, "route_call", fail_on_loaded_refund)
    async with ShopSandbox() as sandbox:
        assert (await sandbox.call("refund_order", A1, timeout=8)).code == "internal_error"
        assert (await sandbox.call("exchange_order", A1)).ok


@pytest.mark.parametrize("total", [1e308, 5e-324, 2**64 - 1, 2**70])
async def test_an_extreme_cost_ends_its_call_and_releases_the_lock(total):
    async with ShopSandbox() as sandbox:
        sandbox.shop.orders["A1"]["total"] = total
        assert (await sandbox.call("refund_order", A1, timeout=3)).status is not Status.PENDING
        sandbox.shop.orders["A1"] |= {"total": 1, "status": "delivered"}
        assert (await sandbox.call("exchange_order", A1, timeout=3)).ok
        await verify_chain(sandbox)


@pytest.mark.parametrize(
    "options", [{"cost": {"usd": "resource.fees.total"}}, {"lock": {"a": "resource.fees.id"}}]
)
def test_the_parent_of_a_field_that_sets_a_cost_or_a_lock_cannot_be_excluded(options):
    with pytest.raises(ToolDefinitionError, match="sets a cost or a lock"):
        Shop().define_tools(digest_excluded_fields=["fees"], **options)


async def test_an_approved_call_runs_if_its_changed_cost_now_fits_the_budget():
    async with ShopSandbox() as sandbox:
        grant = await sandbox.grant(on_behalf_of="ann", budget={"usd": 650})
        parked = await sandbox.call("refund_order", BIG, grant=grant)
        assert (await sandbox.call("refund_order", A2, grant=grant)).ok
        sandbox.shop.orders["BIG"]["total"] = 100
        await sandbox.approve(parked)
        assert (await sandbox.wait(parked)).ok
        await verify_chain(sandbox)


async def test_a_confirmed_and_approved_call_needs_both_again_after_a_change_during_its_wait():
    policy = """package gateline
    decision := {"effect": "REQUIRE_APPROVAL", "confirmation": true, "approvers": 1} if {
        input.action.tool == "refund_order"
    } else := {"effect": "ALLOW"}
    """
    async with ShopSandbox(policy) as sandbox:
        parked = await sandbox.confirm_call(await sandbox.call("refund_order", A1))
        release = sandbox.shop.block("run A1")
        holder = await sandbox.start_call("exchange_order", A1)
        await sandbox.approve(parked)
        await sandbox.wait_for_gates()
        release.set()
        assert (await holder).ok
        parked_again = await sandbox.wait(parked)
        assert parked_again.confirmation.resource["status"] == "exchanged"
        await sandbox.approve(await sandbox.confirm_call(parked_again))
        assert (await sandbox.wait(parked)).ok
        await verify_chain(sandbox)


async def test_concurrent_calls_with_an_expired_key_and_a_lock_run_once():
    policy = 'package gateline\ndecision := {"effect": "ALLOW"}\n'
    async with ShopSandbox(policy, idempotency_key_ttl="1h") as sandbox:
        assert (await sandbox.call("refund_order", A1)).ok
        await sandbox.advance("2h")
        calls = (sandbox.call("refund_order", A1, context={"index": index}) for index in range(4))
        assert all(result.ok for result in await asyncio.gather(*calls))
        assert len(sandbox.shop.runs) == 2
        await verify_chain(sandbox)


@pytest.mark.parametrize("cause", ["eviction", "restart"])
async def test_a_call_loads_again_if_a_release_during_its_load_is_no_longer_in_memory(cause, monkeypatch):
    monkeypatch.setattr(release_history, "MAX_RELEASE_COUNT", 1)
    async with ShopSandbox() as sandbox:
        await sandbox.stop_replicas()
        await sandbox.start_replica("executor")
        gates, release = await sandbox.start_replica("gates"), sandbox.shop.block("load A2")
        task = await sandbox.start_call("credit_owner", A2, idempotency_key="1")
        assert (await sandbox.call("credit_owner", A1, idempotency_key="2")).ok
        if cause == "eviction":
            assert (await sandbox.call("refund_order", A1)).ok
        await sandbox.wait_for_gates()
        if cause == "restart":
            sandbox.replicas.remove(gates)
            await gates.stop_stages()
            await sandbox.start_replica("gates")
        release.set()
        assert (await task).ok
        assert sandbox.shop.loads.count("A2") == 2
