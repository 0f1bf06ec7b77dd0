"""Each gate's refusals, on the in-memory log."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from gateline import CALLER, Call, GrantRefused, SideEffect, ToolRefusal, ToolRegistry, VerdictError, tool
from gateline.testing import Sandbox
from tests.deployment import ALLOW_ALL, wait_until
from tests.scenarios.trading_tools import RULES, TradingTools, generate_unique_id

TENANTS = {
    "acme": {"approvers": ["alice", "bob"]},
    "daily": {"caps": {"usd": {"max": "100", "per": "day", "tz": "Asia/Tokyo", "by": "agent"}}},
}


@pytest.fixture
def trading_tools():
    return TradingTools()


@pytest.fixture
async def sandbox(trading_tools):
    noon_in_tokyo = datetime(2030, 1, 1, 3, tzinfo=UTC)
    async with Sandbox(
        trading_tools.registry, RULES, settings={"tenants": TENANTS}, now=noon_in_tokyo
    ) as sandbox:
        yield sandbox


def build_order(amount=1, **extra_arguments):
    return {"order": generate_unique_id(), "amount": amount, **extra_arguments}


async def get_refusal(sandbox, result):
    (event,) = await sandbox.read_journal(result.id)
    assert (result.status, event["type"], event["code"]) == ("DENIED", "refused", result.code)
    return event["gate"], result.code


async def test_each_refusal_code_comes_from_the_expected_gate(sandbox, trading_tools):
    expiring, revoked = await sandbox.grant(ttl="1m"), await sandbox.grant()
    await sandbox.operator.revoke_grant(revoked, tenant="acme")
    await sandbox.advance("61s")
    cases = [
        ("grant", "grant_invalid", "pay", build_order(), {"grant": "v4.public.nonsense"}),
        ("grant", "grant_expired", "pay", build_order(), {"grant": expiring}),
        ("grant", "grant_revoked", "pay", build_order(), {"grant": revoked}),
        ("grant", "deadline_passed", "pay", build_order(), {"deadline": -1}),
        ("grant", "proposal_invalid", "pay", build_order(float("nan")), {}),
        ("grant", "proposal_invalid", "pay", build_order(), {"as_of": datetime(2030, 1, 1)}),  # noqa: DTZ001
        ("grant", "too_large", "pay", build_order(2**64), {}),
        ("tenant", "tenant_mismatch", "pay", build_order(), {"grant": await sandbox.grant(tenant="daily")}),
        ("capability", "unknown_tool", "pay\n", build_order(), {}),
        (
            "capability",
            "capability_missing",
            "pay",
            build_order(),
            {"grant": await sandbox.grant(["desk:writ", "desk"])},
        ),
        (
            "capability",
            "ceiling_exceeded",
            "pay",
            build_order(),
            {"grant": await sandbox.grant(ceiling="PROPOSE")},
        ),
        ("capability", "mode_forbidden", "pay", build_order(), {"mode": "live"}),
        ("schema", "arguments_invalid", "pay", build_order(True), {}),
        ("schema", "arguments_invalid", "pay", build_order(extra=1), {}),
        ("schema", "idempotency_key_required", "send_notification", {"text": "hi"}, {}),
        ("budget", "budget_exceeded", "pay", build_order(), {"grant": await sandbox.grant(budget={})}),
        ("policy", "policy_denied", "ship_order", {"order": generate_unique_id()}, {}),
    ]
    for gate, code, name, arguments, options in cases:
        assert await get_refusal(sandbox, await sandbox.call(name, arguments, **options)) == (gate, code)
    assert not any(trading_tools.effects.values())


async def test_another_tenants_grant_leaves_no_name_in_this_chain(sandbox):
    other_tenant_grant = await sandbox.grant(tenant="daily", agent="their-agent")
    await sandbox.call("pay", build_order(), grant=other_tenant_grant)
    await sandbox.operator.revoke_grant(other_tenant_grant, tenant="daily")
    await sandbox.call("pay", build_order(), grant=other_tenant_grant)
    assert "their-agent" not in str(await sandbox.chain("acme"))


async def test_a_daily_cap_is_split_by_agent_and_starts_again_at_local_midnight(sandbox):
    gateway = await sandbox.gateway("daily")
    first, second = [await sandbox.grant(tenant="daily", agent=name) for name in ("one", "two")]

    async def get_result_code(grant):
        return (await gateway.call("pay", build_order(60), grant=grant)).code

    assert [await get_result_code(first), await get_result_code(first), await get_result_code(second)] == [
        None,
        "budget_exceeded",
        None,
    ]
    await sandbox.advance("11h59m")
    assert await get_result_code(first) == "budget_exceeded"
    await sandbox.advance("2m")
    assert await get_result_code(first) is None


async def test_a_refused_call_releases_its_budget_and_an_unknown_one_keeps_it(sandbox):
    grant = await sandbox.grant(budget={"usd": 10, "calls": 4})
    assert (await sandbox.call("pay", build_order(10, note="refuse"), grant=grant)).code == "tool_refused"
    unknown = await sandbox.call("send_failing_payment", build_order(10), grant=grant)
    assert (unknown.status, unknown.detail.unwrap_untrusted()) == (
        "UNKNOWN",
        "the tool raised ConnectionError",
    )
    assert (await sandbox.call("pay", build_order(1), grant=grant)).code == "budget_exceeded"
    await (await sandbox.approver()).resolve(unknown.approval_id, done=False)
    results = [await sandbox.call("pay", build_order(1), grant=grant) for _ in range(3)]
    assert [result.code for result in results] == [None, None, "budget_exceeded"]


async def test_an_outcome_resolved_as_done_replays_with_no_output(sandbox, trading_tools):
    arguments = build_order()
    unknown = await sandbox.call("send_failing_payment", arguments)
    await (await sandbox.approver()).resolve(unknown.approval_id, done=True)
    retry = await sandbox.call("send_failing_payment", arguments)
    assert (retry.status, retry.replayed, retry.output) == ("OK", True, None)
    assert trading_tools.effects[arguments["order"]] == [1]


async def test_after_seven_days_a_retry_replays_without_its_output(sandbox, trading_tools):
    arguments = build_order()
    await sandbox.call("pay", arguments)
    await sandbox.advance("6d")
    assert (await sandbox.call("pay", arguments)).output is not None
    await sandbox.advance("25h")
    retry = await sandbox.call("pay", arguments)
    assert (retry.status, retry.replayed, retry.output) == ("OK", True, None)
    latest_values = {record.key: record.value for record in await sandbox.read_records("state.idempotency")}
    assert [value for key, value in latest_values.items() if b"output/" in key] == [None]


async def test_processed_input_is_deleted_after_a_day_and_the_journal_never(sandbox):
    await sandbox.call("get_quote")
    await sandbox.advance("23h")
    assert len(await sandbox.read_records("proposals")) == 1
    await sandbox.advance("2h")
    assert await sandbox.read_records("proposals") == await sandbox.read_records("to.schema") == []
    assert [event["type"] for event in await sandbox.read_journal()][-2:] == ["started", "finished"]


async def test_a_rejection_is_replayed_until_the_request_would_have_expired(sandbox):
    arguments = build_order(6000)
    parked = await sandbox.call("pay", arguments)
    await sandbox.reject(parked, note="not this quarter")
    assert (await sandbox.wait(parked)).detail.unwrap_untrusted() == "not this quarter"
    assert (await sandbox.call("pay", arguments | {"units": 1})).code == "policy_denied"
    retry = await sandbox.call("pay", arguments)
    assert (retry.code, retry.replayed) == ("approval_rejected", True)
    await sandbox.advance("25h")
    assert (await sandbox.call("pay", arguments)).status == "APPROVAL_REQUIRED"


async def test_a_joined_call_is_proposed_again_if_the_first_ends_on_its_own_grant(sandbox, trading_tools):
    await sandbox.stop_replicas()
    await sandbox.start_replica("gates")
    arguments, revoked_grant = build_order(), await sandbox.grant()
    first = await sandbox.call("pay", arguments, grant=revoked_grant, timeout=0.05)
    second = asyncio.create_task(sandbox.call("pay", arguments))
    while "joined" not in [event["type"] for event in await sandbox.read_journal()]:
        await asyncio.sleep(0.01)
    await sandbox.operator.revoke_grant(revoked_grant, tenant="acme")
    await sandbox.start_replica("executor")
    assert ((await second).status, (await second).replayed) == ("OK", False)
    assert (await sandbox.wait(first)).code == "grant_revoked"


async def test_a_grant_lists_just_the_tools_within_its_ceiling(sandbox):
    gateway = await sandbox.gateway()
    assert [descriptor.name for descriptor in await gateway.tools(await sandbox.grant(ceiling="READ"))] == [
        "get_quote"
    ]
    with pytest.raises(GrantRefused, match="tenant_mismatch"):
        await gateway.tools(await sandbox.grant(tenant="daily"))


async def test_reads_skip_the_policy_unless_they_are_named(trading_tools):
    deny_all_policy = 'package gateline\ndecision := {"effect": "DENY"}\n'
    async with Sandbox(trading_tools.registry, deny_all_policy) as sandbox:
        assert (await sandbox.call("get_quote")).ok
    settings = {"policy": {"check_reads": ["get_quote"], "require_context": ["desk"]}}
    async with Sandbox(trading_tools.registry, deny_all_policy, settings=settings) as sandbox:
        assert (await sandbox.call("get_quote")).code == "policy_error"
        assert (await sandbox.call("get_quote", context={"desk": "eu"})).code == "policy_denied"


async def test_costs_multiply_exactly_and_are_passed_to_the_tool():
    @tool(
        capability="a",
        side_effect=SideEffect.WRITE,
        idempotency_key=CALLER,
        cost={"usd": [3, "n", "context.price"]},
    )
    def buy_items(n: int, call: Call) -> dict:
        return {"cost": str(call.cost["usd"]), "who": [call.tenant, call.agent, call.on_behalf_of]}

    async with Sandbox(ToolRegistry([buy_items]), ALLOW_ALL) as sandbox:
        grant = await sandbox.grant(on_behalf_of="carol")
        bought = await sandbox.call(
            "buy_items", {"n": 7}, grant=grant, idempotency_key="a", context={"price": Decimal("0.1")}
        )
        assert bought.output.unwrap_untrusted() == {"cost": "2.1", "who": ["acme", "bot", "carol"]}
        assert (await sandbox.call("buy_items", {"n": 7}, idempotency_key="b")).code == "proposal_invalid"


async def test_a_draft_is_deduplicated_only_by_the_callers_key_and_a_failure_frees_it():
    drafts = []

    @tool(capability="a", side_effect=SideEffect.PROPOSE)
    def create_draft(text: str) -> int:
        drafts.append(text)
        return len(drafts) // (len(drafts) != 3)

    async with Sandbox(ToolRegistry([create_draft]), ALLOW_ALL) as sandbox:
        results = [
            await sandbox.call("create_draft", {"text": "x"}, idempotency_key=key)
            for key in (None, None, "k", "k", "k")
        ]
    assert [(result.code, result.replayed) for result in results] == [
        (None, False),
        (None, False),
        ("tool_failed", False),
        (None, False),
        (None, True),
    ]


async def test_an_approval_for_a_closed_request_does_not_apply_to_a_call_that_reuses_its_id(
    sandbox, trading_tools
):
    first = await sandbox.call("pay", build_order(6000))
    await (await sandbox.gateway()).withdraw(first.id)
    second = await sandbox.call("pay", build_order(49_000), call_id=first.id)
    assert second.approval_id != first.approval_id
    with pytest.raises(VerdictError):
        await sandbox.approve(first)
    assert not any(trading_tools.effects.values())


async def test_a_read_that_ran_before_a_crash_is_charged_although_its_second_attempt_refuses():
    attempts = []

    @tool(capability="a", side_effect=SideEffect.READ)
    async def read_value() -> None:
        attempts.append(None)
        if len(attempts) > 1:
            raise ToolRefusal("not now")
        await asyncio.Event().wait()

    async with Sandbox(ToolRegistry([read_value])) as sandbox:
        grant = await sandbox.grant(budget={"calls": 1})
        first = asyncio.create_task(sandbox.call("read_value", grant=grant))
        await wait_until(lambda: attempts)
        await sandbox.crash_replicas()
        await sandbox.start_replica()
        assert (await first).code == "tool_refused"
        assert (await sandbox.call("read_value", grant=grant)).code == "budget_exceeded"
