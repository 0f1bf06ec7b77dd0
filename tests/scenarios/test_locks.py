"""WRITEs that share a lock run one at a time, each on a resource loaded after the one before it ended."""

import asyncio

import pytest

from gateline import Status
from gateline.stages.idempotency import locks
from tests.scenarios.shop import POLICY, Shop, ShopSandbox

A1, A2, BIG = ({"order_id": order_id} for order_id in ("A1", "A2", "BIG"))


@pytest.fixture
async def sandbox():
    async with ShopSandbox() as sandbox:
        yield sandbox


def list_run_names(sandbox):
    return [name for name, _ in sandbox.shop.runs]


async def start_merge(sandbox, key, *order_ids, **options):
    return await sandbox.start_call("merge_orders", {"order_ids": order_ids}, idempotency_key=key, **options)


async def test_a_refund_and_an_exchange_of_one_order_do_not_both_run(sandbox):
    refund, exchange = await asyncio.gather(
        sandbox.call("refund_order", A1), sandbox.call("exchange_order", A1)
    )
    assert refund.ok
    assert exchange.detail.unwrap_untrusted() == "already changed"
    assert sandbox.shop.loads == ["A1", "A1"]


async def test_locks_and_loads_work_on_kafka_with_each_stages_own_acls(deploy):
    shop = Shop()
    async with deploy(shop.define_tools(), policy=POLICY) as deployment:
        gateway, grant = await deployment.gateway(), await deployment.grant(on_behalf_of="ann")
        calls = [("refund_order", A1), ("exchange_order", A1), ("refund_order", {"order_id": "?"})]
        results = await asyncio.gather(*(gateway.call(*call, grant=grant) for call in calls))
    assert {result.code for result in results} == {None, "policy_denied", "resource_unavailable"}
    assert len(shop.runs) == 1


async def test_waiters_run_in_order_across_a_crash_and_other_locks_are_free(sandbox):
    await sandbox.stop_replicas()
    gates, _ = await sandbox.start_replica("gates"), await sandbox.start_replica("executor")
    release = sandbox.shop.block("run A1")
    tasks = [await start_merge(sandbox, f"{index}", "A1") for index in range(4)]
    assert (await sandbox.call("refund_order", A2)).ok
    assert list_run_names(sandbox) == ["merge", "refund"]
    await gates.crash_stages()
    await sandbox.start_replica("gates")
    release.set()
    results = await asyncio.gather(*tasks)
    assert [call.id for name, call in sandbox.shop.runs if name == "merge"] == [r.id for r in results]


async def test_calls_with_several_locks_in_any_order_do_not_deadlock(sandbox):
    pairs = [("A1", "A2"), ("A2", "BIG"), ("BIG", "A1"), ("A2", "A1")] * 5
    calls = (
        sandbox.call("merge_orders", {"order_ids": pair}, idempotency_key=f"{index}")
        for index, pair in enumerate(pairs)
    )
    assert all(result.ok for result in await asyncio.gather(*calls))
    running = {}
    for event in await sandbox.read_journal():
        if event["type"] == "started":
            assert not set(event["locks"]) & set().union(*running.values())
            running[event["ref"]] = event["locks"]
        elif event["type"] == "finished":
            del running[event["ref"]]


async def test_a_waiter_holds_no_budget_and_its_retry_joins_it(sandbox):
    release = sandbox.shop.block("run A1")
    holder = await start_merge(sandbox, "holder", "A1")
    grant = await sandbox.grant(on_behalf_of="ann", budget={"calls": 1, "usd": 100})
    waiter = await sandbox.start_call("exchange_order", A1, grant=grant)
    retry = await sandbox.start_call("exchange_order", A1, grant=grant)
    assert (await sandbox.call("refund_order", A2, grant=grant)).ok
    release.set()
    assert (await holder).ok
    assert [(await task).code for task in (waiter, retry)] == ["budget_exceeded"] * 2
    assert (await sandbox.call("exchange_order", A1)).ok


async def test_a_waiter_ends_at_its_deadline_and_the_next_keeps_waiting(sandbox):
    release = sandbox.shop.block("run A1")
    holder = await start_merge(sandbox, "holder", "A1")
    expiring = await sandbox.start_call("exchange_order", A1, deadline=10)
    waiter = await sandbox.start_call("refund_order", A1)
    sandbox.log.advance_clock(11_000)
    assert (await expiring).code == "deadline_passed"
    await sandbox.wait_for_gates()
    assert not sandbox.shop.loads
    release.set()
    assert (await holder).ok
    assert (await waiter).ok


async def test_others_are_refused_while_the_holder_is_unknown(sandbox):
    release, sandbox.shop.tool_error = sandbox.shop.block("run A1"), ConnectionError()
    holder = await sandbox.start_call("refund_order", A1)
    waiter = await sandbox.start_call("exchange_order", A1)
    release.set()
    unknown, sandbox.shop.tool_error = await holder, None
    assert (await waiter).code == "resource_locked"
    await sandbox.crash_replicas()
    await sandbox.start_replica()
    await sandbox.advance("30d")
    assert (await sandbox.call("exchange_order", A1)).code == "resource_locked"
    assert (await sandbox.call("refund_order", A1)).status is Status.UNKNOWN
    await (await sandbox.approver()).resolve(unknown.approval_id, done=False)
    assert (await sandbox.call("exchange_order", A1)).ok


async def test_parking_releases_the_lock_and_an_approved_call_queues_again(sandbox):
    parked = await sandbox.call("refund_order", BIG)
    release = sandbox.shop.block("run BIG")
    holder = await start_merge(sandbox, "holder", "BIG")
    await sandbox.approve(parked)
    await sandbox.wait_for_gates()
    assert (list_run_names(sandbox), sandbox.shop.loads) == (["merge"], ["BIG"])
    release.set()
    assert (await holder).ok
    assert (await sandbox.wait(parked)).ok


async def test_a_lock_on_a_field_needs_one_load_unless_a_holder_ended_during_it(sandbox):
    release = sandbox.shop.block("load A2")
    slow = await sandbox.start_call("credit_owner", A2, idempotency_key="slow")
    assert (await sandbox.call("credit_owner", A1, idempotency_key="fast")).ok
    sandbox.shop.orders["A2"]["version"] = 2
    await sandbox.wait_for_gates()
    release.set()
    assert (await slow).ok
    assert sandbox.shop.loads == ["A2", "A1", "A2"]
    assert sandbox.shop.runs[-1][1].resource["version"] == 2


async def test_a_waiter_whose_field_has_changed_queues_for_the_new_lock():
    async with ShopSandbox('package gateline\ndecision := {"effect": "ALLOW"}\n') as sandbox:
        releases = [sandbox.shop.block(step) for step in ("run A1", "run B1")]
        tasks = [
            await sandbox.start_call("credit_owner", {"order_id": order_id}, idempotency_key=order_id)
            for order_id in ("A1", "B1", "A2")
        ]
        sandbox.shop.orders["A2"]["owner"] = "ben"
        releases[0].set()
        await tasks[0]
        await sandbox.wait_for_gates()
        assert len(sandbox.shop.runs) == 2
        assert (await sandbox.call("credit_owner", A1, idempotency_key="again")).ok
        releases[1].set()
        assert all(result.ok for result in await asyncio.gather(*tasks))


async def test_a_caller_whom_the_policy_denies_cannot_keep_the_key_from_the_owner(sandbox):
    release = sandbox.shop.block("load A1")
    stranger = await sandbox.start_call("refund_order", A1, grant=await sandbox.grant(on_behalf_of="eve"))
    owner = await sandbox.start_call("refund_order", A1)
    release.set()
    assert (await stranger).code == "policy_denied"
    assert (await owner).ok
    late_stranger = await sandbox.call("refund_order", A1, grant=await sandbox.grant(on_behalf_of="eve"))
    assert late_stranger.detail.unwrap_untrusted() == "not the owner"


async def test_tenants_do_not_share_locks(sandbox):
    release = sandbox.shop.block("run A1")
    holder = await start_merge(sandbox, "1", "A1")
    gateway, grant = await sandbox.gateway("globex"), await sandbox.grant(tenant="globex")
    assert (await gateway.call("merge_orders", {"order_ids": ["A1"]}, grant=grant, idempotency_key="1")).ok
    release.set()
    await holder


async def test_a_full_queue_refuses_further_calls(sandbox, monkeypatch):
    monkeypatch.setattr(locks, "MAX_QUEUE_LENGTH", 2)
    release = sandbox.shop.block("run A1")
    tasks = [await start_merge(sandbox, f"{index}", "A1") for index in range(3)]
    release.set()
    assert [result.code for result in await asyncio.gather(*tasks)] == [None, None, "resource_locked"]
