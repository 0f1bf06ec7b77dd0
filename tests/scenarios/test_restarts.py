"""Stage crashes and deleted topics or consumer groups, on real Kafka with real workers."""

import asyncio

import pytest
from confluent_kafka.admin import AdminClient

from gateline import VerdictError, verify_chain
from gateline.pipeline import select_stage_instances
from gateline.stream.kafka.admin import _build_client_options
from tests.deployment import wait_until
from tests.scenarios.trading_tools import RULES, TradingTools, generate_unique_id


@pytest.fixture(scope="module")
def trading_tools():
    return TradingTools()


@pytest.fixture(scope="module")
async def deployment(deploy, trading_tools):
    async with deploy(trading_tools.registry, policy=RULES, settings={"policy": {"timeout": 20}}) as deployed:
        yield deployed


@pytest.fixture(scope="module")
async def make_payment(deployment):
    gateway, grant = await deployment.gateway(), await deployment.grant()
    return lambda order, amount, tool="pay": gateway.call(
        tool, {"order": order, "amount": amount}, grant=grant
    )


@pytest.fixture(scope="module")
def admin_client(deployment):
    return AdminClient(_build_client_options(deployment.kafka))


async def test_a_write_interrupted_after_its_effect_is_unknown_and_never_runs_again(
    deployment, trading_tools, make_payment
):
    order = generate_unique_id()
    first = asyncio.create_task(make_payment(order, 1, "send_blocking_payment"))
    await wait_until(lambda: trading_tools.effects[order])
    await deployment.crash_replicas()
    retry = asyncio.create_task(make_payment(order, 1, "send_blocking_payment"))
    await deployment.start_replica()
    assert [(await first).status, (await retry).status] == ["UNKNOWN", "UNKNOWN"]
    assert trading_tools.effects[order] == [1]

    trading_tools.release_order(order)
    await (await deployment.approver()).resolve((await first).approval_id, done=False)
    assert (await make_payment(order, 1, "send_blocking_payment")).ok
    assert trading_tools.effects[order] == [1, 1]


async def test_two_parked_writes_each_run_once_across_a_restart(deployment, trading_tools, make_payment):
    gateway, alice, orders = (
        await deployment.gateway(),
        await deployment.approver(),
        [generate_unique_id(), generate_unique_id()],
    )
    first, second = [await make_payment(order, 6000) for order in orders]
    await alice.approve(first.approval_id)
    await deployment.stop_replicas()
    await deployment.start_replica()
    await alice.approve(second.approval_id)
    assert [(await gateway.wait(parked.id)).status for parked in (first, second)] == ["OK", "OK"]
    assert [len(trading_tools.effects[order]) for order in orders] == [1, 1]


async def test_two_concurrent_approvals_after_a_crash_run_the_call_once(
    deployment, trading_tools, make_payment
):
    approvers, order = [await deployment.approver(name) for name in ("alice", "bob")], generate_unique_id()
    parked = await make_payment(order, 6000)
    await deployment.crash_replicas()
    await deployment.start_replica()
    request = await approvers[0].show(parked.approval_id)
    outcomes = await asyncio.gather(
        *(approver.approve(request) for approver in approvers), return_exceptions=True
    )
    assert sorted(isinstance(outcome, VerdictError) for outcome in outcomes) == [False, True]
    assert (await (await deployment.gateway()).wait(parked.id)).ok
    assert len(trading_tools.effects[order]) == 1


async def test_deleting_the_group_offsets_processes_nothing_again(deployment, admin_client, make_payment):
    assert (await make_payment(generate_unique_id(), 1)).ok
    await deployment.chain()
    await deployment.stop_replicas()
    before = len(await deployment.read_journal()), len(await deployment.read_records("results.acme"))
    all_groups = admin_client.list_consumer_groups().result().valid
    groups = [group.group_id for group in all_groups if group.group_id.startswith(deployment.kafka.prefix)]
    assert len(groups) == len(select_stage_instances(deployment.config, ["all"]))
    for deletion in admin_client.delete_consumer_groups(groups).values():
        deletion.result()
    await deployment.start_replica()
    assert (await make_payment(generate_unique_id(), 1)).ok
    after = len(await deployment.read_journal()), len(await deployment.read_records("results.acme"))
    assert after == (before[0] + 2, before[1] + 1)
    assert verify_chain(await deployment.chain()).head.seq == len(await deployment.read_records("audit.acme"))


async def test_other_tenants_are_served_when_one_has_lost_its_results_topic(
    deployment, admin_client, trading_tools, make_payment
):
    globex, grant, order = (
        await deployment.gateway("globex"),
        await deployment.grant(tenant="globex"),
        generate_unique_id(),
    )
    assert (await globex.call("pay", {"order": generate_unique_id(), "amount": 1}, grant=grant)).ok
    for deletion in admin_client.delete_topics([f"{deployment.kafka.prefix}results.globex"]).values():
        deletion.result()
    unanswered = await globex.call("pay", {"order": order, "amount": 1}, grant=grant, timeout=0.5)
    assert (await make_payment(generate_unique_id(), 1)).ok

    async def read_finished_events():
        return [
            event for event in await deployment.read_journal(unanswered.id) if event["type"] == "finished"
        ]

    assert [event["outcome"] for event in await wait_until(read_finished_events)] == ["done"]
    assert (unanswered.status, len(trading_tools.effects[order])) == ("PENDING", 1)
