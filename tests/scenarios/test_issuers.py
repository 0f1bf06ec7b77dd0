"""An issuer is held to its tenants and profiles, and a delegated grant to its ancestors."""

import asyncio
import gc
import weakref
from contextlib import suppress

import orjson
import pytest

from gateline import (
    Auditor,
    ConfigError,
    GatelineError,
    Gateway,
    GrantScopeError,
    NotFoundError,
    SideEffect,
    ToolRegistry,
    UnavailableError,
    VerdictError,
    tool,
)
from gateline.core import tokens
from gateline.core.control import REVOCATIONS_TOPIC
from gateline.core.grants import MAX_DELEGATION_DEPTH
from gateline.stream.log import Partition
from gateline.testing import Sandbox

POLICY = """package gateline

decision := {"effect": "DENY", "reasons": input.actor.delegators} if input.action.arguments.order == "chain"

else := {"effect": "DENY", "reasons": input.session.labels} if input.action.arguments.order == "labels"

else := {"effect": "REQUIRE_APPROVAL"} if input.action.arguments.order == "parked"

else := {"effect": "ALLOW"}
"""
SUPPORT = {"capabilities": ["read", "pay"], "ceiling": "WRITE", "budget": {"usd": 50}, "approval_ttl": "2h"}
SETTINGS = {
    "profiles": {
        "support": SUPPORT,
        "viewer": {"capabilities": ["read"]},
        "admin": SUPPORT | {"budget": {"usd": 10**6}},
    }
}


@tool(capability="read", side_effect=SideEffect.READ, labels=["private"])
def read_order() -> str:
    """Read."""
    return "order"


@tool(capability="pay", side_effect=SideEffect.WRITE, idempotency_key=["order"], cost={"usd": "amount"})
def pay_order(order: str, amount: int = 1) -> str:
    """Pay."""
    return order


REGISTRY = ToolRegistry([read_order, pay_order])


@pytest.fixture
async def sandbox():
    async with Sandbox(REGISTRY, POLICY, settings=SETTINGS) as sandbox:
        yield sandbox
        await sandbox.wait_until_idle()
        report = await (await sandbox.get_client(Auditor, "auditor")).verify()
        assert report.findings == []


@pytest.fixture
async def issuer(sandbox):
    return await sandbox.issuer("support")


async def get_code(sandbox, token):
    return (await sandbox.call("read_order", grant=token)).code


async def test_an_issued_grant_is_on_record_when_it_is_returned_and_has_the_profiles_terms(sandbox, issuer):
    token = await issuer.issue_grant("bot", on_behalf_of="ann", session="chat-17", budget={"usd": 20})
    (event,) = [event for event in await sandbox.read_journal() if event["type"] == "grant_issued"]
    assert (event["profile"], event["actor"]) == ("support", {"credential": f"issuer {issuer.credential.id}"})
    assert (await sandbox.call("pay_order", {"order": "1", "amount": 20}, grant=token)).ok
    assert (await sandbox.call("pay_order", {"order": "2"}, grant=token)).code == "budget_exceeded"


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"profile": "admin"}, "profiles are support"),
        ({"capabilities": ["read", "delete"]}, "capability 'delete'"),
        ({"budget": {"usd": "50.01"}}, "its own is 50"),
        ({"budget": {"eur": 1}}, "budget for eur"),
        ({"ttl": "61m"}, "60 s too long"),
        ({"approval_ttl": "3h"}, "over 7200 s"),
    ],
)
async def test_an_issuer_cannot_exceed_its_profile(sandbox, issuer, terms, message):
    with pytest.raises(GrantScopeError, match=message):
        await issuer.issue_grant("bot", **terms)
    assert await sandbox.operator.list_grants("acme") == []


async def test_an_issuer_cannot_reach_other_tenants_or_other_profiles_grants(sandbox, issuer):
    with pytest.raises(GrantScopeError, match="covers 'acme'"):
        await issuer.select_tenant("globex").issue_grant("bot")
    with pytest.raises(GrantScopeError, match="ceiling WRITE"):
        await (await sandbox.issuer("viewer")).issue_grant("bot", ceiling="WRITE")
    for token in [
        await sandbox.grant(profile="support"),
        await (await sandbox.issuer("admin")).issue_grant("bot"),
        await (await sandbox.issuer("support", tenant="globex")).issue_grant("bot"),
    ]:
        for action in (
            issuer.revoke_grant(token),
            issuer.close_grant(token),
            issuer.delegate_grant(token, "a"),
        ):
            with pytest.raises(GrantScopeError):
                await action


@pytest.mark.parametrize(
    "terms", [{"agent": "a b"}, {"agent": 1}, {"capabilities": []}, {"budget": {"usd": -1}}, {"session": ""}]
)
async def test_invalid_terms_are_named_and_record_nothing(sandbox, issuer, terms):
    with pytest.raises(ConfigError, match=r"agent|capabilit|usd|session"):
        await issuer.issue_grant(**{"agent": "bot"} | terms)
    assert await sandbox.operator.list_grants("acme") == []


async def test_other_issuers_cannot_read_a_token_from_the_responses(sandbox, issuer):
    token, other_issuer = await issuer.issue_grant("bot"), await sandbox.issuer("viewer")
    (record,) = await sandbox.read_records("grant-responses")
    assert token.encode() not in record.value
    with pytest.raises(tokens.TokenError):
        tokens.decrypt_claims(orjson.loads(record.value)["answer"], other_issuer._response_key)


async def test_a_prefix_covers_present_and_future_tenants(sandbox):
    issuer = await sandbox.issuer("viewer", prefix="shop-")
    await sandbox.operator.create_tenant("shop-1")
    token = await issuer.select_tenant("shop-1").issue_grant("bot")
    assert (await (await sandbox.gateway("shop-1")).call("read_order", grant=token)).ok
    assert issuer.credential.id in [record.get("credential") for record in await sandbox.chain("shop-1")]
    for tenant, message in ("acme", "covers"), ("shop-2", "no tenant"):
        with pytest.raises(ConfigError, match=message):
            await issuer.select_tenant(tenant).issue_grant("bot")
    with pytest.raises(ConfigError, match="select one"):
        await issuer.issue_grant("bot")


async def test_delegates_spend_their_ancestors_budgets_and_do_not_learn_them(sandbox, issuer):
    root = await issuer.issue_grant("bot", budget={"usd": 10})
    children = [await issuer.delegate_grant(root, name, budget={"usd": 7}) for name in ("a", "b")]
    grandchild = await issuer.delegate_grant(children[0], "c")
    assert (await sandbox.call("pay_order", {"order": "1", "amount": 6}, grant=grandchild)).ok
    for token, amount in (children[0], 2), (children[1], 5), (root, 5):
        result = await sandbox.call("pay_order", {"order": "2", "amount": amount}, grant=token)
        assert result.code == "budget_exceeded"
        assert ("of 10" in result.for_model()) == (token == root)
    results = await asyncio.gather(
        *(sandbox.call("pay_order", {"order": f"x{n}"}, grant=[root, children[1]][n % 2]) for n in range(10))
    )
    assert sum(result.ok for result in results) == 4
    assert root.split(".")[2][-40:] not in str(tokens.read_unverified_claims(grandchild))


async def test_a_delegate_only_narrows_and_ends_with_its_parent(sandbox, issuer):
    root = await issuer.issue_grant("bot", ttl="10m")
    child = await issuer.delegate_grant(root, "researcher", capabilities=["read"], ttl="1h")
    with pytest.raises(GrantScopeError, match="the parent grant does not allow the capability 'pay'"):
        await issuer.delegate_grant(child, "payer", capabilities=["pay"])
    assert (await sandbox.call("pay_order", {"order": "1"}, grant=child)).code == "capability_missing"
    token = child
    for _ in range(MAX_DELEGATION_DEPTH - 1):
        token = await sandbox.operator.delegate_grant(token, "researcher")
    with pytest.raises(ConfigError, match="limit"):
        await sandbox.operator.delegate_grant(token, "researcher")
    assert await get_code(sandbox, token) is None
    await sandbox.advance("11m")
    assert await get_code(sandbox, child) == "grant_expired"
    with pytest.raises(GrantScopeError, match="grant_expired"):
        await issuer.delegate_grant(root, "researcher")


@pytest.mark.parametrize("ending", ["issuer", "operator", "agent", "person", "credential"])
async def test_revoking_an_ancestor_ends_its_delegates_and_their_parked_calls(sandbox, issuer, ending):
    root = await issuer.issue_grant("bot", on_behalf_of="ann")
    child = await issuer.delegate_grant(await issuer.delegate_grant(root, "planner"), "payer")
    other = await sandbox.grant(agent="other", on_behalf_of="bea")
    parked, operator = await sandbox.call("pay_order", {"order": "parked"}, grant=child), sandbox.operator
    await {
        "issuer": lambda: issuer.revoke_grant(root),
        "operator": lambda: operator.revoke_grant(root, tenant="acme"),
        "agent": lambda: operator.revoke_agent("bot", tenant="acme"),
        "person": lambda: operator.revoke_person("Ann", tenant="acme"),
        "credential": lambda: operator.retire_credential(issuer.credential.id),
    }[ending]()
    assert await get_code(sandbox, child) in ("grant_revoked", "grant_invalid")
    assert ((await sandbox.wait(parked)).code, await get_code(sandbox, other)) == ("grant_revoked", None)
    assert [grant.agent for grant in await operator.list_grants("acme")] == ["other"]


async def test_closing_an_ancestor_keeps_a_parked_call_which_no_agent_of_the_chain_may_approve(
    sandbox, issuer
):
    root = await issuer.issue_grant("Alice")
    child = await issuer.delegate_grant(root, "payer")
    assert "Alice" in (await sandbox.call("pay_order", {"order": "chain"}, grant=child)).for_model()
    parked = await sandbox.call("pay_order", {"order": "parked"}, grant=child)
    await issuer.close_grant(root)
    assert await get_code(sandbox, child) == "grant_expired"
    with pytest.raises(VerdictError):
        await sandbox.approve(parked, "alice")
    await sandbox.approve(parked, "bob")
    assert (await sandbox.wait(parked)).ok


@pytest.mark.parametrize("session", [None, "chat-17"])
async def test_a_delegate_shares_its_parents_session(sandbox, issuer, session):
    root = await issuer.issue_grant("bot", session=session)
    await sandbox.call("read_order", grant=await issuer.delegate_grant(root, "researcher"))
    for token in [root, *([await sandbox.grant(session=session)] if session else [])]:
        assert "private" in (await sandbox.call("pay_order", {"order": "labels"}, grant=token)).for_model()


async def test_a_revoked_person_is_blocked_until_reinstated_and_old_grants_stay_revoked(sandbox, issuer):
    token, operator = await issuer.issue_grant("bot", on_behalf_of="ann"), sandbox.operator
    await operator.revoke_person("ann", tenant="acme")
    for action in issuer.issue_grant("bot", on_behalf_of="ANN"), sandbox.grant(on_behalf_of="ann"):
        with pytest.raises(GrantScopeError, match="is revoked"):
            await action
    await operator.reinstate_person("ann", tenant="acme")
    new_token = await issuer.issue_grant("bot", on_behalf_of="ann")
    assert (await get_code(sandbox, token), await get_code(sandbox, new_token)) == ("grant_revoked", None)
    with pytest.raises(NotFoundError, match="no grant was ever issued"):
        await operator.revoke_person("nan", tenant="acme")


async def test_a_revocation_is_dropped_after_its_grant_has_expired(sandbox, issuer):
    def list_revocations():
        return [
            list(runner.tables.control.revoked_grants)
            for runner in sandbox.replicas[0].pipeline.runners
            if runner.spec.name == "grant"
        ]

    token = await issuer.issue_grant("bot")
    grant_id = await issuer.revoke_grant(token)
    await sandbox.crash_replicas()
    await sandbox.start_replica()
    await sandbox.advance("59m")
    assert (await get_code(sandbox, token), list_revocations()) == ("grant_revoked", [[f"acme/{grant_id}"]])
    await sandbox.advance("4h")
    assert (await get_code(sandbox, token), list_revocations()) == ("grant_expired", [[]])


async def test_the_revocations_topic_cannot_change_the_configuration(sandbox):
    writer = await sandbox.log.open_writer()
    await writer.write_records({Partition(REVOCATIONS_TOPIC): [(b"suspended/acme", b"true", ())]})
    assert (await sandbox.call("read_order")).ok


async def test_an_issuer_works_with_only_its_own_permissions_on_kafka(deploy):
    async with deploy(REGISTRY, policy=POLICY, settings=SETTINGS) as deployment:
        issuer = (await deployment.issuer("support", prefix="ac")).select_tenant("acme")
        gateway = await deployment.gateway()
        root = await issuer.issue_grant("bot", session="chat-17")
        child = await issuer.delegate_grant(root, "payer")
        assert (await gateway.call("pay_order", {"order": "1"}, grant=child)).ok
        await issuer.revoke_grant(root)
        assert (await gateway.call("read_order", grant=child)).code == "grant_revoked"


async def test_closing_a_selected_client_leaves_the_others_open(sandbox):
    issuer = await sandbox.issuer("support", prefix="ac")
    credential = await sandbox.operator.issue_credential("harness", prefix="ac", save=False)
    gateway = Gateway(credential, sandbox.log)
    with pytest.raises(GatelineError, match="not open"):
        gateway.select_tenant("acme")
    async with gateway:
        for _ in range(2):
            async with issuer.select_tenant("acme") as selected, gateway.select_tenant("acme") as harness:
                assert (await harness.call("read_order", grant=await selected.issue_grant("bot"))).ok


async def test_gateway_retains_nothing_for_a_tenant_that_does_not_exist(sandbox):
    credential = await sandbox.operator.issue_credential("harness", prefix="ac", save=False)
    async with Gateway(credential, sandbox.log) as gateway:
        grant, references = await sandbox.grant(), {}
        for tenant in "acme", "ace":
            references[tenant] = weakref.ref(selected := gateway.select_tenant(tenant))
            with suppress(UnavailableError):
                await selected.call("read_order", grant=grant)
        del selected
        gc.collect()
        assert references["ace"]() is None and references["acme"]() is gateway.select_tenant("acme")
