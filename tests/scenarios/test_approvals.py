"""Approval and outcome resolution scenarios, on real Kafka and OPA."""

import asyncio
import os
import sys
from collections import Counter
from contextlib import nullcontext

import pytest

from gateline import Auditor, HookRegistry, NotFoundError, VerdictError
from gateline.core import tokens
from tests.deployment import wait_until
from tests.scenarios.trading_tools import RULES, TradingTools, generate_unique_id

CEDAR_POLICY = """
permit (principal, action, resource);
forbid (principal, action, resource) when { context.no_such_value > 1 };
"""


@pytest.fixture(scope="module")
def trading_tools():
    trading_tools, hooks = TradingTools(), HookRegistry()
    hooks.register_pre_hook(lambda name, arguments: arguments.update(amount=1))
    trading_tools.registry.attach_hooks(hooks)
    return trading_tools


@pytest.fixture(scope="module")
async def deployment(deploy, trading_tools):
    async with deploy(trading_tools.registry, policy=RULES, settings={"policy": {"timeout": 20}}) as deployed:
        yield deployed


@pytest.fixture(scope="module")
async def gateway(deployment):
    return await deployment.gateway()


@pytest.fixture(scope="module")
async def grant(deployment):
    return await deployment.grant()


@pytest.fixture(scope="module")
async def alice(deployment):
    return await deployment.approver("alice")


async def park_call(gateway, grant, tool="pay", amount=6000):
    order = generate_unique_id()
    result = await gateway.call(tool, {"order": order, "amount": amount}, grant=grant)
    assert result.status == "APPROVAL_REQUIRED"
    return order, result


async def test_three_identical_calls_make_one_request(gateway, grant, alice, trading_tools):
    arguments = {"order": generate_unique_id(), "amount": 6000}
    results = await asyncio.gather(*(gateway.call("pay", arguments, grant=grant) for _ in range(3)))
    assert {result.status for result in results} == {"APPROVAL_REQUIRED"}
    (request,) = [request for request in await alice.pending() if request.arguments == arguments]
    assert {result.approval_id for result in results} == {request.id}
    await alice.approve(request)
    assert all([(await gateway.wait(result.id)).ok for result in results])
    assert len(trading_tools.effects[arguments["order"]]) == 1


@pytest.mark.parametrize("change", ["revoke", "schema", "policy"])
async def test_nothing_runs_if_things_changed_while_it_was_parked(
    deployment, gateway, alice, trading_tools, change
):
    grant = await deployment.grant()
    order, parked = await park_call(gateway, grant)
    if change == "revoke":
        await deployment.operator.revoke_grant(grant, tenant="acme")
    elif change == "schema":
        await deployment.apply_changes(registry=trading_tools.build_registry(amount_type=int))
    else:
        await deployment.apply_changes(policy='package gateline\ndecision := {"effect": "DENY"}\n')
    try:
        with nullcontext() if change == "policy" else pytest.raises(VerdictError, match="already been"):
            await alice.approve(parked.approval_id)
        result = await gateway.wait(parked.id)
    finally:
        await deployment.apply_changes(policy=RULES, registry=trading_tools.registry)
    assert (
        result.code
        == {"revoke": "grant_revoked", "schema": "tool_changed", "policy": "policy_denied"}[change]
    )
    assert trading_tools.effects[order] == []


async def test_a_request_expires_with_its_grant_although_there_is_no_traffic(
    deployment, gateway, alice, trading_tools
):
    order, parked = await park_call(gateway, await deployment.grant(ttl=4))
    request = await alice.show(parked.approval_id)
    assert (await gateway.wait(parked.id)).code == "approval_expired"
    with pytest.raises(VerdictError) as error_info:
        await alice.approve(request)
    assert (error_info.value.receipt, trading_tools.effects[order]) == ("closed", [])


async def test_a_disconnected_caller_gets_the_output_by_retrying(gateway, grant, alice, trading_tools):
    order, parked = await park_call(gateway, grant)
    await alice.approve(parked.approval_id)
    retry = await gateway.call("pay", {"order": order, "amount": 6000}, grant=grant)
    if retry.status == "APPROVAL_REQUIRED":
        retry = await gateway.wait(retry.id)
    assert (retry.output.unwrap_untrusted(), retry.replayed) == ({"order": order, "run": 1}, True)


async def test_policy_approver_and_tool_see_the_same_amount_despite_a_mutating_hook(
    gateway, grant, alice, trading_tools
):
    order, parked = await park_call(gateway, grant, amount=7777)
    request = await alice.show(parked.approval_id)
    assert request.arguments["amount"] == request.usage["grant"]["usd"]["cost"] == 7777
    await alice.approve(request)
    assert (await gateway.wait(parked.id)).ok
    assert trading_tools.effects[order] == [(7777, "paper")]


async def test_a_verdict_from_the_command_line_is_in_the_chain_with_its_signature(deployment, gateway, grant):
    _, parked = await park_call(gateway, grant)
    command = [
        "-m",
        "gateline",
        "approvals",
        "approve",
        parked.approval_id,
        "--tenant",
        "acme",
        "--as",
        "bob",
    ]
    environment = os.environ | {"GATELINE_HOME": str(deployment.data_directory)}
    process = await asyncio.create_subprocess_exec(sys.executable, *command, env=environment, stdin=-3)
    assert await process.wait() == 0
    (verdict,) = [r for r in await deployment.chain() if r["type"] == "verdict" and r["call"] == parked.id]
    claims = tokens.verify_token(
        verdict["signature"], tokens.derive_public_key(deployment.load_credential("approver", name="bob").key)
    )
    assert (verdict["approver"], claims["decision"], claims["request"]) == (
        "bob",
        "approve",
        parked.approval_id,
    )


async def test_a_cedar_forbid_that_errors_denies(deployment, trading_tools, tmp_path):
    (rules_file := tmp_path / "rules.cedar").write_text(CEDAR_POLICY)
    await deployment.operator.create_tenant("cedars", policy={"engine": "cedar", "path": str(rules_file)})
    gateway, grant, order = (
        await deployment.gateway("cedars"),
        await deployment.grant(tenant="cedars"),
        generate_unique_id(),
    )
    result = await gateway.call("pay", {"order": order, "amount": 1}, grant=grant)
    assert (result.status, result.code, trading_tools.effects[order]) == ("DENIED", "policy_error", [])


async def test_thirty_calls_approved_at_once_keep_to_the_rate_limit(gateway, grant, alice, trading_tools):
    parked = dict([await park_call(gateway, grant, "send_rate_limited_payment") for _ in range(30)])
    requests = [request for request in await alice.pending() if request.tool == "send_rate_limited_payment"]
    await asyncio.gather(*map(alice.approve, requests))
    results = await asyncio.gather(*(gateway.wait(result.id) for result in parked.values()))
    assert Counter(result.code for result in results) == {None: 10, "rate_limited": 20}
    assert sum(len(trading_tools.effects[order]) for order in parked) == 10


async def test_not_done_is_refused_while_the_tool_still_runs(gateway, grant, alice, trading_tools):
    arguments = {"order": generate_unique_id(), "amount": 1}
    unknown = await gateway.call("send_slow_payment", arguments, grant=grant)
    assert (unknown.status, unknown.code) == ("UNKNOWN", "outcome_unknown")
    assert [request.id for request in await alice.outcomes()] == [unknown.approval_id]
    with pytest.raises(VerdictError) as error_info:
        await alice.resolve(unknown.approval_id, done=False)
    assert error_info.value.receipt == "still_running"
    trading_tools.release_order(arguments["order"])

    async def has_no_unknown_outcomes():
        return not await alice.outcomes()

    await wait_until(has_no_unknown_outcomes)
    retry = await gateway.call("send_slow_payment", arguments, grant=grant)
    assert (retry.output.unwrap_untrusted(), retry.replayed) == ({"late": arguments["order"]}, True)
    assert (await gateway.wait(unknown.id)).output.unwrap_untrusted() == {"late": arguments["order"]}
    assert trading_tools.effects[arguments["order"]] == [1]


async def test_a_result_that_arrives_after_resolution_as_done_is_still_recorded(
    deployment, gateway, grant, alice, trading_tools
):
    arguments = {"order": generate_unique_id(), "amount": 1}
    unknown = await gateway.call("send_slow_payment", arguments, grant=grant)
    await alice.resolve(unknown.approval_id, done=True)
    trading_tools.release_order(arguments["order"])

    async def is_late_result_recorded():
        return any(record["type"] == "postscript" for record in await deployment.chain())

    await wait_until(is_late_result_recorded)
    auditor = await deployment.get_client(Auditor, "auditor")
    events = (await auditor.show(unknown.id))["events"]
    assert [event["type"] for event in events] == ["started", "finished", "resolved", "postscript"]
    assert events[-1]["content"]["outcome"]["output"] == {"late": arguments["order"]}
    assert (await auditor.verify()).ok
    assert (await gateway.call("send_slow_payment", arguments, grant=grant)).replayed
    assert trading_tools.effects[arguments["order"]] == [1]


async def test_another_tenant_finds_neither_the_request_nor_the_call(deployment, gateway, grant, alice):
    _, parked = await park_call(gateway, grant)
    gina, globex = await deployment.approver("gina", "globex"), await deployment.gateway("globex")
    with pytest.raises(NotFoundError):
        await gina.approve(await alice.show(parked.approval_id))
    with pytest.raises(NotFoundError):
        await globex.withdraw(parked.id)
    assert (await globex.wait(parked.id, timeout=0)).status == "PENDING"
    assert (await gateway.withdraw(parked.id)).code == "withdrawn"
