"""Which callers get a replay, a join or a rejection when the idempotency key is in use."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateline import CALLER, Call, SideEffect, ToolRegistry, tool
from gateline.core.errors import NotFoundError
from gateline.testing import Sandbox

POLICY = """package gateline

person := object.get(input.context, "customer", input.actor.on_behalf_of)

default decision := {"effect": "DENY", "reasons": ["not the owner"]}

decision := {"effect": "ALLOW"} if {
	person in {"ann", "staff"}
	not needs_approval
}

decision := {"effect": "REQUIRE_APPROVAL"} if {
	person in {"ann", "staff"}
	needs_approval
}

needs_approval if input.action.arguments.amount > 100

needs_approval if input.context.review
"""
REFUND = {"order_id": "A1", "amount": 10}
LARGE_REFUND = {"order_id": "A1", "amount": 500}


def create_shop():
    shop = SimpleNamespace(runs=[], is_released=asyncio.Event())
    shop.is_released.set()

    async def run_refund(order_id, call):
        shop.runs.append(order_id)
        await shop.is_released.wait()
        return {"agent": call.agent, "person": call.on_behalf_of, "context": call.context}

    options = {"capability": "refund", "side_effect": SideEffect.WRITE, "cost": {"usd": "amount"}}

    @tool(idempotency_key=["order_id"], **options)
    async def refund(order_id: str, amount: float, call: Call) -> dict:
        return await run_refund(order_id, call)

    @tool(idempotency_key=CALLER, **options)
    async def send_payment(order_id: str, amount: float, call: Call) -> dict:
        return await run_refund(order_id, call)

    shop.registry = ToolRegistry([refund, send_payment])
    return shop


def describe_result(result):
    return result.to_json() | {"id": None}


@pytest.fixture
async def shop():
    shop = create_shop()
    async with Sandbox(shop.registry, POLICY) as shop.sandbox:
        shop.call = shop.sandbox.call
        for person in ("ann", "mallory", "staff"):
            setattr(shop, person, await shop.sandbox.grant(on_behalf_of=person))
        yield shop
        shop.is_released.set()


async def test_a_denied_non_owner_is_denied_again_after_the_owner_has_run(deploy):
    shop = create_shop()
    async with deploy(shop.registry, policy=POLICY) as deployment:
        gateway = await deployment.gateway()
        owner, non_owner = [await deployment.grant(on_behalf_of=name) for name in ("ann", "mallory")]
        before = await gateway.call("refund", REFUND, grant=non_owner)
        assert (await gateway.call("refund", REFUND, grant=owner)).ok
        after = await gateway.call("refund", REFUND, grant=non_owner)
    assert (after.code, after.output) == ("policy_denied", None)
    assert describe_result(after) == describe_result(before)
    assert shop.runs == ["A1"]


async def test_a_person_named_only_in_the_context_gets_no_replay(shop):
    grant = await shop.sandbox.grant()
    assert (await shop.call("refund", REFUND, grant=grant, context={"customer": "ann"})).ok
    non_owner = await shop.call("refund", REFUND, grant=grant, context={"customer": "mallory"})
    assert (non_owner.code, non_owner.output) == ("policy_denied", None)


@pytest.mark.parametrize("amount", [10, 11, 500, 10**6], ids=["same", "conflict", "large", "unfunded"])
@pytest.mark.parametrize("state", ["done", "parked", "rejected"])
async def test_a_denied_non_owner_cannot_distinguish_a_used_key_from_an_unused_one(shop, state, amount):
    non_owner = await shop.sandbox.grant(on_behalf_of="mallory", budget={"usd": 1000})
    arguments = {"order_id": "A1", "amount": amount}
    before = await shop.call("refund", arguments, grant=non_owner)
    original = await shop.call("refund", REFUND if state == "done" else LARGE_REFUND, grant=shop.ann)
    if state == "rejected":
        await shop.sandbox.reject(original)
    after = await shop.call("refund", arguments, grant=non_owner)
    assert after.status == "DENIED"
    assert describe_result(after) == describe_result(before)


async def test_another_allowed_caller_gets_only_key_in_use(shop):
    parked = await shop.call("refund", LARGE_REFUND, grant=shop.ann)
    other_agent = await shop.sandbox.grant(agent="other", on_behalf_of="ann")
    for grant in (shop.staff, other_agent):
        result = await shop.call("refund", LARGE_REFUND, grant=grant, retry_of=parked.id)
        assert (result.code, result.approval_id, result.detail) == ("idempotency_key_in_use", None, None)
        with pytest.raises(NotFoundError):
            await (await shop.sandbox.gateway()).withdraw(result.id)
    await shop.sandbox.approve(parked)
    assert (await shop.sandbox.wait(parked)).ok
    assert (await shop.call("refund", LARGE_REFUND, grant=shop.staff)).code == "idempotency_key_in_use"
    assert shop.runs == ["A1"]


async def test_a_retry_replays_although_the_policy_would_now_deny_it(shop):
    first = await shop.call("refund", REFUND, grant=shop.ann, context={"step": 1})
    renewed = await shop.sandbox.grant(on_behalf_of="ann")
    await shop.sandbox.advance("1m")
    same_context = await shop.call("refund", REFUND, grant=renewed, context={"step": 1})
    explicit_retry = await shop.call(
        "refund", REFUND, grant=renewed, context={"customer": "x"}, retry_of=first.id
    )
    assert same_context.output == explicit_retry.output == first.output
    assert same_context.replayed and explicit_retry.replayed
    assert "Nothing ran now" in explicit_retry.for_model()
    assert shop.runs == ["A1"]


async def test_the_owner_with_another_context_gets_the_output_only_on_allow(shop):
    first = await shop.call("refund", REFUND, grant=shop.ann)
    allowed = await shop.call("refund", REFUND, grant=shop.ann, context={"step": 2})
    reviewed = await shop.call("refund", REFUND, grant=shop.ann, context={"review": True})
    conflict = await shop.call("refund", REFUND | {"amount": 11}, grant=shop.ann, context={"step": 2})
    assert (allowed.status, allowed.replayed, allowed.output) == ("OK", True, first.output)
    assert (reviewed.status, reviewed.replayed, reviewed.output) == ("OK", True, None)
    assert conflict.code == "idempotency_conflict"
    assert await (await shop.sandbox.approver()).pending() == []


async def test_the_owner_with_another_context_does_not_join_a_parked_call(shop):
    await shop.call("refund", LARGE_REFUND, grant=shop.ann)
    other = await shop.call("refund", LARGE_REFUND, grant=shop.ann, context={"step": 2})
    assert (other.status, other.approval_id) == ("APPROVAL_REQUIRED", None)
    with pytest.raises(NotFoundError):
        await (await shop.sandbox.gateway()).withdraw(other.id)
    assert len(await (await shop.sandbox.approver()).pending()) == 1


async def test_concurrent_non_owners_do_not_make_the_owners_call_fail(shop):
    grants = [shop.mallory, *[await shop.sandbox.grant(on_behalf_of=f"stranger{n}") for n in range(5)]]
    grants.insert(4, shop.ann)
    results = await asyncio.gather(*(shop.call("refund", REFUND, grant=grant) for grant in grants))
    assert [result.code for result in results] == ["policy_denied"] * 4 + [None] + ["policy_denied"] * 2
    assert shop.runs == ["A1"]


async def test_a_retry_of_a_rejected_call_gets_the_approvers_note(shop):
    await shop.sandbox.reject(await shop.call("refund", LARGE_REFUND, grant=shop.ann), note="no receipt")
    retry = await shop.call("refund", LARGE_REFUND, grant=shop.ann)
    for result in retry, await shop.sandbox.wait(retry):
        assert (result.id, result.detail.unwrap_untrusted()) == (retry.id, "no receipt")
    for grant in shop.staff, shop.mallory:
        assert "no receipt" not in (await shop.call("refund", LARGE_REFUND, grant=grant)).for_model()


async def test_a_rejection_applies_to_a_new_key_until_the_request_would_have_expired(shop):
    parked = await shop.call("send_payment", LARGE_REFUND, grant=shop.ann, idempotency_key="first")
    await shop.sandbox.reject(parked)
    for context in ({}, {"step": 2}):
        retry = await shop.call(
            "send_payment", LARGE_REFUND, grant=shop.ann, idempotency_key="new", context=context
        )
        assert retry.code == "approval_rejected"
    changed = await shop.call(
        "send_payment", LARGE_REFUND | {"amount": 400}, grant=shop.ann, idempotency_key="3"
    )
    other_person = await shop.call("send_payment", LARGE_REFUND, grant=shop.staff, idempotency_key="4")
    await shop.sandbox.advance("25h")
    later = await shop.call("send_payment", LARGE_REFUND, grant=shop.ann, idempotency_key="5")
    assert changed.status == other_person.status == later.status == "APPROVAL_REQUIRED"


async def test_rejecting_a_duplicate_request_does_not_block_the_original(shop):
    original, duplicate = [
        await shop.call("send_payment", LARGE_REFUND, grant=shop.ann, idempotency_key=key) for key in "ab"
    ]
    await shop.sandbox.reject(duplicate)
    await shop.sandbox.approve(original)
    assert (await shop.sandbox.wait(original)).ok


CALLERS = [("bot", "ann"), ("bot", "staff"), ("other", "ann"), ("bot", "mallory")]
CALLS = st.tuples(
    st.integers(0, len(CALLERS) - 1),
    st.sampled_from(["A1", "A2"]),
    st.sampled_from([10, 11, 500]),
    st.sampled_from([{}, {"step": 2}, {"review": True}, {"customer": "mallory"}]),
)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.lists(CALLS, min_size=1, max_size=6), st.booleans()), min_size=1, max_size=4))
def test_no_output_reaches_another_caller_and_no_key_runs_twice(rounds):
    asyncio.run(check_generated_calls(rounds))


async def check_generated_calls(rounds):
    shop, results = create_shop(), []
    async with Sandbox(shop.registry, settings={"policy": {"engine": f"{__name__}:ENGINE"}}) as sandbox:
        grants = [await sandbox.grant(agent=agent, on_behalf_of=person) for agent, person in CALLERS]
        approver = await sandbox.approver()
        for calls, is_approved in rounds:
            pending = [
                sandbox.call("refund", {"order_id": order, "amount": amount}, grant=grants[index], context=c)
                for index, order, amount, c in calls
            ]
            results += zip(calls, await asyncio.gather(*pending), strict=True)
            for request in await approver.pending():
                await (approver.approve if is_approved else approver.reject)(request)
            await sandbox.wait_until_idle()
        for (index, order, _, context), first_result in results:
            agent, person = CALLERS[index]
            for result in (first_result, await sandbox.wait(first_result)):
                if context.get("customer", person) == "mallory":
                    assert (result.code, result.output) == ("policy_denied", None)
                elif result.output:
                    output = result.output.unwrap_untrusted()
                    assert (output["agent"], output["person"]) == (agent, person)
                    assert order in shop.runs
    assert len(shop.runs) == len(set(shop.runs))


class OwnerPolicy:
    """`POLICY` without OPA, whose start would dominate each generated example."""

    version = "1"

    async def decide(self, policy_input):
        context = policy_input["context"]
        if context.get("customer", policy_input["actor"]["on_behalf_of"]) not in ("ann", "staff"):
            return {"effect": "DENY"}
        needs_approval = policy_input["action"]["arguments"]["amount"] > 100 or "review" in context
        return {"effect": "REQUIRE_APPROVAL" if needs_approval else "ALLOW"}


ENGINE = OwnerPolicy()


USAGE_POLICY = """package gateline

default decision := {"effect": "DENY"}

decision := {"effect": "ALLOW"} if input.usage.grant.usd.used == 0
"""


async def test_an_over_budget_call_with_a_used_key_is_decided_on_the_real_usage():
    async with Sandbox(create_shop().registry, USAGE_POLICY) as sandbox:
        grant = await sandbox.grant(budget={"calls": 1, "usd": 100})
        assert (await sandbox.call("refund", REFUND, grant=grant)).ok
        other = await sandbox.call("refund", REFUND, grant=grant, context={"step": 2})
    assert (other.code, other.output) == ("budget_exceeded", None)
