"""Roles, confirmation, `approval_ttl` and `policy_data`, through the real stages."""

import copy

import pytest

from gateline import (
    Code,
    ConfirmationError,
    NotFoundError,
    SideEffect,
    Status,
    ToolRegistry,
    VerdictError,
    tool,
)
from gateline.core.codes import Receipt
from gateline.core.errors import ConfigError
from gateline.testing import Sandbox
from tests.auditor.verification import assert_chain_verifies

POLICY = """package gateline

decision := input.context.decision if input.context.decision

else := {"effect": "DENY"} if input.action.arguments.amount > input.tenant.limit

else := {"effect": "ALLOW"}
"""
TENANTS = {
    "acme": {"approvers": ["alice", "bob", "carol"], "roles": {"finance": ["alice", "Carol"]}},
    "globex": {"policy_data": {"limit": 5}},
}
SETTINGS = {
    "tenants": TENANTS,
    "tenant_defaults": {"policy_data": {"limit": 100}},
    "profiles": {"chat": {"capabilities": ["pay"], "ceiling": "WRITE", "ttl": "1m", "approval_ttl": "1h"}},
}
FINANCE = {"effect": "REQUIRE_APPROVAL", "role": "finance"}
CONFIRM = {"effect": "REQUIRE_APPROVAL", "confirmation": True, "reasons": ["it costs money"]}
APPROVE = {"effect": "REQUIRE_APPROVAL"}


@pytest.fixture
async def shop():
    payments = []

    @tool(capability="pay", side_effect=SideEffect.WRITE, idempotency_key=["order"], cost={"usd": "amount"})
    def pay(order: str, amount: int = 10) -> str:
        """Pay for an order."""
        payments.append(order)
        return "paid"

    async with Sandbox(ToolRegistry([pay]), POLICY, settings=copy.deepcopy(SETTINGS)) as sandbox:
        sandbox.payments, sandbox.token = payments, await sandbox.grant(on_behalf_of="dana")
        yield sandbox
        await assert_chain_verifies(sandbox)


async def propose(shop, decision, order="A", grant=None):
    return await shop.call("pay", {"order": order}, grant=grant or shop.token, context={"decision": decision})


async def list_pending(shop):
    await shop.wait_until_idle()
    return await (await shop.approver()).pending()


async def test_only_approvers_who_hold_the_role_decide(shop):
    parked = await propose(shop, FINANCE)
    assert [request.role for request in await list_pending(shop)] == ["finance"]
    for submit_verdict in shop.approve, shop.reject:
        with pytest.raises(VerdictError) as error:
            await submit_verdict(parked, by="bob")
        assert error.value.receipt is Receipt.ROLE_MISSING
    await shop.approve(parked, by="carol")
    assert (await shop.wait(parked)).ok


async def test_an_approval_stops_counting_when_its_approver_loses_the_role(shop):
    parked = await propose(shop, FINANCE | {"approvers": 2})
    await shop.approve(parked, by="alice")
    await shop.operator.update_tenant("acme", roles={"finance": ["bob", "carol"]})
    assert [request.signed for request in await list_pending(shop)] == [[]]
    await shop.approve(parked, by="bob")
    assert (await shop.wait(parked)).status is Status.APPROVAL_REQUIRED
    await shop.approve(parked, by="carol")
    assert (await shop.wait(parked)).ok


async def test_a_role_with_too_few_eligible_holders_is_a_policy_error(shop):
    nobody = await propose(shop, FINANCE | {"role": "legal"})
    assert nobody.code is Code.POLICY_ERROR
    assert "role legal, which no approver" in nobody.detail.unwrap_untrusted()
    own_call = await propose(shop, FINANCE | {"approvers": 2}, grant=await shop.grant(on_behalf_of="alice"))
    assert "but only 1 may decide" in own_call.detail.unwrap_untrusted()


async def test_a_parked_call_ends_when_the_last_holder_of_its_role_is_removed(shop):
    parked = await propose(shop, FINANCE)
    await shop.operator.remove_approver("acme", "carol")
    assert (await shop.wait(parked)).status is Status.APPROVAL_REQUIRED
    await shop.operator.remove_approver("acme", "alice")
    assert (await shop.wait(parked)).code is Code.POLICY_ERROR


async def test_a_confirmed_call_runs_once_and_approvers_never_see_it(shop):
    parked = await propose(shop, CONFIRM)
    request = parked.confirmation
    assert (request.arguments, request.reasons) == ({"order": "A", "amount": 10}, ["it costs money"])
    assert (request.on_behalf_of, request.approvers) == ("dana", 0)
    assert request.digest not in parked.for_model()
    retry = await propose(shop, CONFIRM)
    assert retry.confirmation == request
    await shop.crash_replicas()
    await shop.start_replica()
    assert (await shop.confirm_call(retry)).ok
    assert (await shop.confirm_call(parked)).ok
    assert shop.payments == ["A"]
    assert await shop.read_records("approvals.acme") == []


async def test_approvers_are_asked_after_the_confirmation_which_is_not_an_approval(shop):
    parked = await propose(shop, CONFIRM | FINANCE)
    assert parked.confirmation.format_prompt().endswith("If you confirm, 1 approver must still approve it.")
    assert await list_pending(shop) == []
    with pytest.raises(NotFoundError, match="only after it is confirmed"):
        await shop.approve(parked)
    for _ in range(2):
        confirmed = await shop.confirm_call(parked)
        assert (confirmed.status, confirmed.confirmation) == (Status.APPROVAL_REQUIRED, None)
    assert [(request.confirmed, request.signed) for request in await list_pending(shop)] == [(True, [])]
    await shop.approve(parked)
    assert (await shop.wait(parked)).ok


async def test_a_call_that_waits_for_approvers_cannot_be_confirmed(shop):
    parked = await propose(shop, APPROVE)
    (request,) = await list_pending(shop)
    with pytest.raises(NotFoundError):
        await (await shop.gateway()).confirm_call(parked.id, grant=shop.token, digest=request.digest)
    assert shop.payments == []


async def test_a_truncated_digest_is_reported_by_name(shop):
    parked = await propose(shop, CONFIRM)
    with pytest.raises(ConfigError, match="`digest` must be 64"):
        await (await shop.gateway()).confirm_call(
            parked.id, grant=shop.token, digest=parked.confirmation.digest[:12]
        )


async def test_a_misspelt_key_of_a_decision_is_reported_by_name(shop):
    result = await propose(shop, APPROVE | {"confirm": True})
    assert result.code == Code.POLICY_ERROR
    assert "the unknown key 'confirm'" in result.detail.unwrap_untrusted()


async def test_declining_does_not_block_a_later_call(shop):
    declined = await shop.confirm_call(await propose(shop, CONFIRM), accept=False)
    assert (declined.code, shop.payments) == (Code.CONFIRMATION_DECLINED, [])
    assert (await shop.confirm_call(await propose(shop, CONFIRM))).ok


async def test_only_the_calls_agent_and_person_confirm_and_only_its_digest(shop):
    parked, other = await propose(shop, CONFIRM), await propose(shop, CONFIRM, "B")
    for options in (
        {"on_behalf_of": "erin"},
        {},
        {"on_behalf_of": "dana", "agent": "other"},
        {"on_behalf_of": "dana", "tenant": "globex"},
    ):
        for accept in True, False:
            with pytest.raises(ConfirmationError, match="confirmation_forbidden"):
                await shop.confirm_call(parked, grant=await shop.grant(**options), accept=accept)
    with pytest.raises(ConfirmationError, match="confirmation_mismatch"):
        await (await shop.gateway()).confirm_call(
            parked.id, grant=shop.token, digest=other.confirmation.digest
        )
    expired = await shop.grant(on_behalf_of="dana", ttl=1, approval_ttl="1h")
    await shop.advance(2)
    with pytest.raises(ConfirmationError, match="grant_expired"):
        await shop.confirm_call(parked, grant=expired)
    assert shop.payments == []
    assert (await shop.confirm_call(parked, grant=await shop.grant(on_behalf_of="dana"))).ok


async def test_a_confirmation_that_cannot_be_given_is_a_policy_error(shop):
    for decision, grant, expected in (
        (CONFIRM | {"effect": "ALLOW"}, shop.token, "must be REQUIRE_APPROVAL"),
        (CONFIRM | {"confirmation": "yes"}, shop.token, "not true or false"),
        (FINANCE | CONFIRM | {"approvers": 0}, shop.token, "approvers must be 1 or more"),
        (CONFIRM, await shop.grant(), "names no person"),
    ):
        result = await propose(shop, decision, grant=grant)
        assert result.code is Code.POLICY_ERROR
        assert expected in result.detail.unwrap_untrusted()


async def test_parked_calls_outlive_their_grant_by_its_approval_ttl_and_keep_its_budget(shop):
    grant = await shop.grant(profile="chat", on_behalf_of="dana", budget={"usd": 25})
    assert (await propose(shop, {"effect": "ALLOW"}, "spent", grant)).ok
    first, over_budget, late = [
        await propose(shop, CONFIRM | APPROVE | {"approvers": 1}, order, grant) for order in "ABC"
    ]
    await shop.advance("59m")
    assert (await propose(shop, {"effect": "ALLOW"}, "D", grant)).code is Code.GRANT_EXPIRED
    for parked, expected_code in (first, None), (over_budget, Code.BUDGET_EXCEEDED):
        await shop.confirm_call(parked)
        await shop.approve(parked)
        assert (await shop.wait(parked)).code is expected_code
    await shop.advance("3m")
    assert (await shop.wait(late)).code is Code.APPROVAL_EXPIRED


async def test_closing_a_grant_starts_its_approval_ttl_and_revoking_ends_it(shop):
    grant, revoked = [await shop.grant(approval_ttl="1h") for _ in range(2)]
    first, late = await propose(shop, APPROVE, "A", grant), await propose(shop, APPROVE, "B", grant)
    ended, without_ttl = await propose(shop, APPROVE, "C", revoked), await propose(shop, APPROVE, "D")
    for token in grant, revoked, shop.token:
        await shop.operator.close_grant(token, tenant="acme")
    await shop.operator.revoke_grant(revoked, tenant="acme")
    assert (await shop.wait(ended)).code is Code.GRANT_REVOKED
    assert (await shop.wait(without_ttl)).code is Code.GRANT_EXPIRED
    assert (await propose(shop, {"effect": "ALLOW"}, "E", grant)).code is Code.GRANT_EXPIRED
    await shop.advance("59m")
    await shop.operator.close_grant(grant, tenant="acme")
    await shop.approve(first)
    assert (await shop.wait(first)).ok
    await shop.advance("2m")
    assert (await shop.wait(late)).code is Code.APPROVAL_EXPIRED


async def test_one_policy_reads_each_tenants_data(shop):
    assert (await shop.call("pay", {"order": "A"})).ok
    denied = await (await shop.gateway("globex")).call(
        "pay", {"order": "A"}, grant=await shop.grant(tenant="globex")
    )
    assert denied.code is Code.POLICY_DENIED
