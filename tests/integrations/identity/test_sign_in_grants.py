import asyncio
import secrets
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from gateline.client.sign_in import SignInIssuer
from gateline.core.codes import Code, Status
from gateline.core.errors import GrantScopeError
from gateline.core.tokens import read_unverified_claims
from gateline.stages.issuer import sign_in_sessions
from tests.integrations.identity.support import create_sandbox, open_sign_in_issuer, verify_chain


@pytest.fixture
async def sandbox():
    async with create_sandbox(now=datetime(2027, 3, 1, 1, tzinfo=UTC)) as sandbox:
        yield sandbox


async def sign_in(sandbox, person="ann", session="editor", profile="support"):
    return (await (await open_sign_in_issuer(sandbox)).issue_sign_in_grant(person, "bot", profile, session))[
        0
    ]


def send_payment(sandbox, grant, amount=1):
    arguments = {"payee": "x", "amount": amount}
    return sandbox.call("send_payment", arguments, grant=grant, idempotency_key=secrets.token_hex())


async def test_only_a_sign_in_credential_gets_a_marked_grant(sandbox):
    grant = await sign_in(sandbox)
    assert read_unverified_claims(grant)["signed_in"] is True
    ordinary = await sandbox.issuer("support")
    assert "signed_in" not in read_unverified_claims(await ordinary.issue_grant("bot", on_behalf_of="ann"))
    async with SignInIssuer(ordinary.credential, sandbox.log) as misused:
        with pytest.raises(GrantScopeError):
            await misused.issue_sign_in_grant("ann", "bot", "support", "editor")
    for issuer in (ordinary, sandbox.operator):
        with pytest.raises(GrantScopeError, match="cannot be delegated"):
            await issuer.delegate_grant(grant, "child")


async def test_sign_in_credential_is_held_to_the_rows_of_its_tenant(sandbox):
    await sandbox.operator.create_tenant("initech")
    issuer = await open_sign_in_issuer(sandbox, "initech")
    await issuer.issue_sign_in_grant("ann", "bot", "reader", "editor")
    with pytest.raises(GrantScopeError, match="no applied row"):
        await issuer.issue_sign_in_grant("ann", "bot", "support", "editor")


async def test_budget_holds_for_each_person_in_each_period(sandbox):
    assert (await send_payment(sandbox, await sign_in(sandbox), 60)).ok
    await sandbox.advance("20h")
    assert (await send_payment(sandbox, await sign_in(sandbox, session="b"), 60)).code is Code.BUDGET_EXCEEDED
    assert (await send_payment(sandbox, await sign_in(sandbox, "bob"), 60)).ok
    await sandbox.advance("4h")
    assert (await send_payment(sandbox, await sign_in(sandbox), 60)).ok
    await verify_chain(sandbox)


async def test_labels_last_until_eight_idle_hours(sandbox):
    await sandbox.call("read_salary", grant=await sign_in(sandbox))
    assert (await send_payment(sandbox, await sign_in(sandbox, session="other"))).ok
    for _ in range(2):
        await sandbox.advance("8h")
        assert (await send_payment(sandbox, await sign_in(sandbox))).code is Code.POLICY_DENIED
    await sandbox.advance("9h")
    assert (await send_payment(sandbox, await sign_in(sandbox))).ok
    await verify_chain(sandbox)


async def test_reset_ends_only_the_persons_own_session_and_is_recorded(sandbox):
    issuer = await open_sign_in_issuer(sandbox)
    await sandbox.call("read_salary", grant=(grant := await sign_in(sandbox)))
    (session,) = await issuer.list_sessions("ann")
    assert await issuer.list_sessions("an") == []
    await issuer.reset_session("bob", session["id"])
    assert (await send_payment(sandbox, grant)).code is Code.POLICY_DENIED
    await issuer.reset_session("ann", session["id"])
    assert (await send_payment(sandbox, grant)).code is Code.GRANT_EXPIRED
    assert (await send_payment(sandbox, await sign_in(sandbox))).status is Status.OK
    (record,) = [record for record in await sandbox.chain() if record["type"] == "session_reset"]
    pseudonym = (await sandbox.operator.read_control()).get_pseudonym("acme", "ann")
    assert (record["on_behalf_of"], record["session"]) == (pseudonym, session["id"])
    await verify_chain(sandbox)


async def test_second_apply_changes_nothing_and_removing_identity_revokes_grants(sandbox):
    grant = await sign_in(sandbox)
    assert not [line for line in await sandbox.apply_config() if "credential" in line]
    sandbox.config = replace(sandbox.config, identity=None)
    await sandbox.apply_config()
    assert not [*sandbox.data_directory.rglob("sign-in-*.json")]
    assert (await send_payment(sandbox, grant)).status is Status.DENIED


async def test_budget_refusal_gives_the_persons_usage(sandbox):
    assert (await send_payment(sandbox, await sign_in(sandbox), 60)).ok
    refused = await send_payment(sandbox, await sign_in(sandbox), 60)
    assert "60 of 100 is used" in refused.for_model()


async def test_sessions_beyond_the_limit_are_refused_until_one_is_reset_or_idle(sandbox, monkeypatch):
    monkeypatch.setattr(sign_in_sessions, "MAX_SESSIONS", 2)
    results = await asyncio.gather(
        *(sign_in(sandbox, session=name) for name in "abc"), return_exceptions=True
    )
    assert [isinstance(result, GrantScopeError) for result in results] == [False, False, True]
    assert "2 sessions, which is the limit" in str(results[2])
    await sign_in(sandbox, session="a")
    await sign_in(sandbox, "bob", "c")
    issuer = await open_sign_in_issuer(sandbox)
    await issuer.reset_session("ann", (await issuer.list_sessions("ann"))[0]["id"])
    await sign_in(sandbox, session="c")
    with pytest.raises(GrantScopeError):
        await sign_in(sandbox, session="d")
    await sandbox.advance("9h")
    await sign_in(sandbox, session="d")
