"""A tool's loader gives the policy, the approver, the budget and the tool one view of what it acts on."""

import asyncio
import subprocess
import sys
from decimal import Decimal

import orjson
import pytest

from gateline import ConfirmationError, Status, ToolDefinitionError, ToolRefusal
from tests.docs.test_guides import read_code_blocks
from tests.scenarios.shop import Shop, ShopSandbox

A1, A2, BIG = ({"order_id": order_id} for order_id in ("A1", "A2", "BIG"))


@pytest.fixture
async def sandbox():
    async with ShopSandbox() as sandbox:
        yield sandbox


async def read_payload_text(sandbox):
    return b"".join(record.value for record in await sandbox.read_records("payloads.acme")).decode()


async def test_the_policy_decides_on_the_resource_which_the_tool_then_gets(sandbox):
    denied = await sandbox.call("refund_order", {"order_id": "B1"})
    assert (denied.code, denied.detail.unwrap_untrusted()) == ("policy_denied", "not the owner")
    assert (await sandbox.call("refund_order", A1)).ok
    ((_, call),) = sandbox.shop.runs
    assert call.resource == {"owner": "ann", "status": "delivered", "total": 40.5, "version": 1}
    assert call.cost == {"calls": 1, "usd": Decimal("40.5")}
    assert sandbox.shop.loads == ["B1", "A1"]


async def test_a_read_with_a_loader_goes_through_the_policy(sandbox):
    assert (await sandbox.call("get_order", A1)).output.unwrap_untrusted()["owner"] == "ann"
    assert (await sandbox.call("get_order", {"order_id": "B1"})).code == "policy_denied"


async def test_the_resource_sets_the_cost_and_each_load_counts_on_calls(sandbox):
    grant = await sandbox.grant(on_behalf_of="ann", budget={"usd": 50, "calls": 3})
    exceeded = await sandbox.call("refund_order", A2, grant=grant)
    assert exceeded.code == "budget_exceeded"
    assert "usd" in exceeded.detail.unwrap_untrusted()
    assert (await sandbox.call("refund_order", {"order_id": "?"}, grant=grant)).code == "resource_unavailable"
    assert (await sandbox.call("refund_order", A1, grant=grant)).ok
    spent = await sandbox.call("exchange_order", A2, grant=grant)
    assert "calls: 3 of 3" in spent.detail.unwrap_untrusted()
    assert sandbox.shop.loads == ["A2", "?", "A1"]


async def test_the_rate_limit_applies_before_the_load(sandbox):
    results = await asyncio.gather(*(sandbox.call("get_order", {"order_id": "B1"}) for _ in range(8)))
    assert sorted(result.code for result in results) == ["policy_denied"] * 3 + ["rate_limited"] * 5
    assert len(sandbox.shop.loads) == 3


async def test_a_retry_replays_although_the_loader_now_fails(sandbox):
    assert (await sandbox.call("refund_order", A1)).ok
    sandbox.shop.load_error = ConnectionError()
    retry = await sandbox.call("refund_order", A1)
    assert retry.ok
    assert retry.replayed
    assert sandbox.shop.loads == ["A1"]


def nest_value(depth):
    return {"total": 1, "inner": nest_value(depth - 1)} if depth else {}


async def raise_error():
    raise ConnectionError("secret: no route")


async def refuse_load():
    raise ToolRefusal("secret: no such order")


async def hang_forever():
    await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("loader", "cause"),
    [
        (raise_error, "ConnectionError: secret: no route"),
        (refuse_load, "secret: no such order"),
        (hang_forever, "the tool's resource_loader did not finish in time"),
        (lambda: {"total": 1, "notes": "x" * 2**16}, "over 64 KiB"),
        (lambda: None, "returned None"),
        (lambda: {"total": float("nan")}, "resource.total sets the cost"),
        (lambda: {"total": -1}, "resource.total sets the cost"),
        (lambda: nest_value(70), "nested over 64"),
    ],
)
async def test_a_bad_load_refuses_only_that_call_and_only_auditors_see_why(loader, cause):
    async with ShopSandbox(resource_loader=loader, timeout=0.05 if loader is hang_forever else 30) as sandbox:
        result = await sandbox.call("refund_order", A1)
        assert (result.status, result.code, result.detail) == (Status.DENIED, "resource_unavailable", None)
        assert cause in await read_payload_text(sandbox)
        assert (await sandbox.call("exchange_order", A1)).ok


async def test_hanging_loads_leave_workers_for_other_tools(sandbox):
    releases = [sandbox.shop.block("load A1") for _ in range(300)]
    tasks = [
        asyncio.create_task(sandbox.call("credit_owner", A1, idempotency_key=f"{index}"))
        for index in range(300)
    ]
    await sandbox.wait_for_gates()
    assert (await sandbox.call("refund_order", A2)).ok
    sandbox.shop.load_error = ToolRefusal()
    for release in releases:
        release.set()
    assert {result.code for result in await asyncio.gather(*tasks)} == {"resource_unavailable"}


async def test_a_load_that_no_executor_answers_ends_at_the_deadline(sandbox):
    await sandbox.stop_replicas()
    await sandbox.start_replica("gates")
    task = await sandbox.start_call("refund_order", A1, timeout=1000)
    await sandbox.advance("6m")
    assert (await task).code == "resource_unavailable"
    await sandbox.start_replica("executor")
    assert (await sandbox.call("refund_order", A1)).ok
    assert sandbox.shop.loads == ["A1"]


async def test_a_load_survives_a_crash(sandbox):
    sandbox.shop.block("load A1")
    task = await sandbox.start_call("refund_order", A1)
    await sandbox.crash_replicas()
    await sandbox.start_replica()
    assert (await task).ok
    assert (sandbox.shop.loads, len(sandbox.shop.runs)) == (["A1", "A1"], 1)


async def test_an_approval_is_void_once_the_resource_has_changed(sandbox):
    parked, approver = await sandbox.call("refund_order", BIG), await sandbox.approver()
    (first_request,) = await approver.pending()
    sandbox.shop.orders["BIG"]["total"] = Decimal("1868.19")
    await sandbox.approve(parked)
    parked_again = await sandbox.wait(parked)
    assert parked_again.status is Status.APPROVAL_REQUIRED
    (request,) = await approver.pending()
    assert (request.id, list(request.signed)) == (parked_again.approval_id, [])
    assert request.id != first_request.id
    assert not sandbox.shop.runs
    await sandbox.approve(parked_again)
    assert (await sandbox.wait(parked)).ok
    assert sandbox.shop.runs[0][1].cost["usd"] == Decimal("1868.19")


async def test_the_policy_decides_again_on_a_resource_that_changed_while_parked(sandbox):
    parked = await sandbox.call("refund_order", BIG)
    sandbox.shop.orders["BIG"]["status"] = "lost"
    await sandbox.approve(parked)
    assert (await sandbox.wait(parked)).detail.unwrap_untrusted() == "already changed"


async def test_a_change_to_an_excluded_field_keeps_the_approval_and_reaches_the_tool(sandbox):
    parked = await sandbox.call("refund_order", BIG)
    sandbox.shop.orders["BIG"]["version"] = 2
    await sandbox.approve(parked)
    assert (await sandbox.wait(parked)).ok
    assert sandbox.shop.runs[0][1].resource["version"] == 2


async def test_a_confirmation_is_void_once_the_resource_has_changed():
    policy = 'package gateline\ndecision := {"effect": "REQUIRE_APPROVAL", "confirmation": true}\n'
    async with ShopSandbox(policy) as sandbox:
        grant, gateway = await sandbox.grant(on_behalf_of="ann"), await sandbox.gateway()
        parked = await sandbox.call("refund_order", A1, grant=grant)
        sandbox.shop.orders["A1"]["total"] = 99
        await gateway.confirm_call(parked, grant=grant, accept=True)
        parked_again = await sandbox.wait(parked)
        assert parked_again.confirmation.digest != parked.confirmation.digest
        with pytest.raises(ConfirmationError, match="confirmation_mismatch"):
            await gateway.confirm_call(parked, grant=grant, accept=True)
        assert not sandbox.shop.runs
        await gateway.confirm_call(parked_again, grant=grant, accept=True)
        assert (await sandbox.wait(parked)).ok


async def test_the_executor_gets_no_lock_secret_and_the_chain_no_resource(sandbox):
    assert (await sandbox.call("credit_owner", A1, idempotency_key="1")).ok
    assert all(b"lock" not in record.value for record in await sandbox.read_records("execute.desk"))
    assert b"delivered" not in orjson.dumps(await sandbox.chain())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resource_loader": None}, "'total' needs a resource_loader"),
        ({"lock": {"order": "order"}}, "the lock 'order' names 'order', which is no argument"),
        ({"lock": "order_id"}, "lock must map names"),
        ({"lock": {"Order!": "order_id"}}, "not a valid lock name"),
        ({"lock": {"order": "resource."}}, "does not name a field"),
        ({"side_effect": "PROPOSE"}, "only a WRITE takes a lock"),
        ({"digest_excluded_fields": ["total"]}, "sets a cost or a lock"),
        ({"digest_excluded_fields": "version"}, "must list fields"),
    ],
)
def test_invalid_options_are_reported_when_the_tool_is_declared(options, message):
    with pytest.raises(ToolDefinitionError, match=message):
        Shop().define_tools(**options)


def test_the_guides_example_runs():
    example, *_ = read_code_blocks("docs/guides/resources.md", "python")
    subprocess.run([sys.executable, "-c", example], check=True)
