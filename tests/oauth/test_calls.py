"""Calls to a REST service as each person."""

import asyncio
import re
from contextlib import aclosing
from dataclasses import replace

import pytest

from gateline.core.call_envelope import ToolCall
from gateline.core.errors import ConfigError, UnavailableError
from gateline.stages.executor.token_client import TokenClient
from tests.deployment import wait_until
from tests.integrations.identity.support import verify_chain
from tests.oauth.servers import CLIENT_SECRET
from tests.oauth.support import CONSOLE_URL, SignedInPerson, apply_oauth_settings

REQUIRED = "upstream_authorization_required"


async def test_missing_consent_is_refused_with_a_link_and_costs_neither_key_nor_budget(sandbox, server):
    ann = await SignedInPerson.sign_in(sandbox, "ann")
    # Together these exceed both `usd` and `calls`. They are refused at three different stages.
    for tool, order_id in [("refund", "A1"), ("refund", "large"), *[("exchange", "A1")] * 41]:
        result = await ann.call_tool(tool, order_id)
        assert (result.status, result.code) == ("DENIED", REQUIRED)
        assert re.search(
            rf"{CONSOLE_URL}/account#connect=acme:shop:[0-9a-f]{{32}}$", result.detail.unwrap_untrusted()
        )
    await ann.connect_upstream()
    refund, parked = await ann.call_tool("refund", "A1"), await ann.call_tool("refund", "large")
    assert refund.ok and not refund.replayed
    await sandbox.approve(parked)
    assert (await sandbox.wait(parked)).ok
    assert server.refunds == [("ann@shop", "A1"), ("ann@shop", "large")]
    await verify_chain(sandbox)


async def test_a_connection_serves_only_its_person_in_its_tenant_and_only_after_a_sign_in(sandbox):
    ann, bob = [await SignedInPerson.sign_in(sandbox, name) for name in ("ann", "bob")]
    await ann.connect_upstream()
    other_tenant = await SignedInPerson.sign_in(sandbox, "ann", "globex")
    assert [await person.fetch_account() for person in (ann, bob, other_tenant)] == [
        "ann@shop",
        REQUIRED,
        REQUIRED,
    ]
    await bob.connect_upstream()
    assert await asyncio.gather(ann.fetch_account(), bob.fetch_account()) == ["ann@shop", "bob@shop"]
    issuer = await sandbox.issuer("support")
    for ann.grant in (
        await sandbox.grant(on_behalf_of="ann"),
        await issuer.issue_grant("bot", on_behalf_of="ann"),
    ):
        result = await ann.call_tool()
        assert result.code == REQUIRED and "no sign-in" in result.detail.unwrap_untrusted()


async def test_loader_and_reconciler_read_as_the_person_and_no_token_is_stored_or_logged(
    sandbox, server, caplog
):
    caplog.set_level("DEBUG", "gateline")
    ann = await (await SignedInPerson.sign_in(sandbox, "ann")).connect_upstream()
    assert (await ann.call_tool("exchange")).output.unwrap_untrusted()["body"]["echo"] == "Bearer [redacted]"
    server.access_tokens.clear()
    reconciled = await sandbox.wait(await ann.call_tool("refund", "lost"), 30)
    assert reconciled.output.unwrap_untrusted()["account"] == "ann@shop"
    await ann.issuer.disconnect_upstream("ann", "shop")
    await sandbox.wait_until_idle()
    stored = b"".join(record.value or b"" for (log,) in sandbox.log.topics.values() for record in log.records)
    assert b'"resource":{"account":"ann@shop"' in stored and len(server.issued_secrets) == 4
    for secret in (*server.issued_secrets, CLIENT_SECRET):
        assert secret.encode() not in stored and secret not in caplog.text


async def test_executor_gets_a_token_only_for_a_recent_call_that_was_sent_to_it(sandbox):
    ann = await (await SignedInPerson.sign_in(sandbox, "ann")).connect_upstream()
    result = await ann.call_tool()
    ref = (await sandbox.read_journal(result.id))[0]["ref"]
    async with aclosing(TokenClient(sandbox.log, "shop")) as client:

        async def fetch_token(ref, tenant):
            return await client.fetch_token(ToolCall(result.id, ref, tenant, 0, 0), None)

        assert await fetch_token(ref, "acme")
        for arguments in (("0-999", "acme"), (ref, "globex")):
            with pytest.raises(UnavailableError, match="not an open call"):
                await fetch_token(*arguments)
        await sandbox.advance("10m")
        with pytest.raises(UnavailableError, match="not an open call"):
            await fetch_token(ref, "acme")


async def test_nobody_else_can_complete_a_consent_and_it_works_once(sandbox, server):
    ann, bob = [await SignedInPerson.sign_in(sandbox, name) for name in ("ann", "bob")]
    link_person = (await ann.call_tool()).detail.unwrap_untrusted().rpartition(":")[2]
    with pytest.raises(ConfigError, match="for another person"):
        await bob.issuer.start_consent("bob", "shop", link_person)
    assert await ann.issuer.start_consent("ann", "shop", link_person)
    (code, state, issuer), (_, bob_state, _) = await ann.start_consent(), await bob.start_consent()
    with pytest.raises(ConfigError, match="not started by you"):
        await bob.issuer.finish_consent("bob", "shop", code, state, issuer)
    with pytest.raises(ConfigError, match="invalid_grant"):  # PKCE binds the code to its own consent.
        await bob.issuer.finish_consent("bob", "shop", code, bob_state, issuer)
    response = await ann.start_consent()
    await ann.issuer.finish_consent("ann", "shop", *response)
    with pytest.raises(ConfigError, match="already used"):
        await ann.issuer.finish_consent("ann", "shop", *response)
    response = await bob.start_consent()
    await sandbox.advance("16m")
    with pytest.raises(ConfigError, match="has expired"):
        await bob.issuer.finish_consent("bob", "shop", *response)
    assert server.list_active_accounts() == ["ann@shop"]


async def test_concurrent_calls_share_one_refresh_and_a_restart_keeps_the_rotated_token(sandbox, server):
    ann = await (await SignedInPerson.sign_in(sandbox, "ann")).connect_upstream()
    for refresh_count, expire_token in enumerate([None, server.access_tokens.clear], 1):
        expire_token() if expire_token else await sandbox.advance("59m30s")
        assert await asyncio.gather(*(ann.fetch_account() for _ in range(12))) == ["ann@shop"] * 12
        assert len(server.refreshed_accounts) == refresh_count
        await sandbox.crash_replicas()
        await sandbox.start_replica()
    assert server.reuse_count == 0


async def test_transaction_that_fails_after_a_refresh_loses_no_token(sandbox, server):
    ann = await (await SignedInPerson.sign_in(sandbox, "ann")).connect_upstream()
    await sandbox.advance("2h")
    server.blocked_accounts.add("ann@shop")
    call = asyncio.create_task(ann.fetch_account())
    await wait_until(lambda: server.waiting_accounts)
    await sandbox.log.open_writer("stage.v5.oauth.0")  # It fences the stage's writer.
    server.release_event.set()
    assert await call == "ann@shop"
    await sandbox.advance("2h")
    assert await ann.fetch_account() == "ann@shop"
    assert (len(server.refreshed_accounts), server.reuse_count) == (2, 0)


async def test_slow_token_endpoint_delays_nobody_else_and_occupies_few_workers(sandbox, server):
    ann, bob = [
        await (await SignedInPerson.sign_in(sandbox, name)).connect_upstream() for name in ("ann", "bob")
    ]
    await sandbox.advance("2h")
    server.blocked_accounts.add("ann@shop")
    calls = [asyncio.create_task(ann.fetch_account()) for _ in range(12)]
    await wait_until(lambda: server.waiting_accounts)
    assert await bob.fetch_account() == "bob@shop"
    await (await SignedInPerson.sign_in(sandbox, "cat")).connect_upstream()
    await wait_until(lambda: sum(call.done() for call in calls) == 4)
    server.release_event.set()
    assert sorted(await asyncio.gather(*calls)) == ["ann@shop"] * 8 + ["tool_refused"] * 4


async def test_token_that_has_not_expired_is_used_while_its_refresh_hangs(sandbox, server):
    ann = await (await SignedInPerson.sign_in(sandbox, "ann")).connect_upstream()
    await sandbox.advance("59m")
    server.blocked_accounts.add("ann@shop")
    assert await ann.fetch_account() == "ann@shop"
    assert (server.waiting_accounts, server.refreshed_accounts) == (["ann@shop"], [])
    server.release_event.set()


async def test_call_is_not_parked_if_its_token_has_expired_and_cannot_be_refreshed(sandbox, server):
    server.has_refresh_tokens = False
    ann = await (await SignedInPerson.sign_in(sandbox, "ann")).connect_upstream()
    await sandbox.advance("2h")
    assert (await ann.call_tool("refund", "large")).code == REQUIRED


async def test_refresh_reads_the_secret_from_the_variable_that_is_applied_now(sandbox, monkeypatch):
    ann = await (await SignedInPerson.sign_in(sandbox, "ann")).connect_upstream()
    monkeypatch.delenv("SHOP_SECRET")
    monkeypatch.setenv("RENAMED_SECRET", CLIENT_SECRET)
    await apply_oauth_settings(sandbox, "shop", client_secret_env="RENAMED_SECRET")
    await sandbox.advance("2h")
    assert await ann.fetch_account() == "ann@shop"


async def test_outage_keeps_the_connection_and_a_grant_that_ended_upstream_needs_new_consent(sandbox, server):
    ann = await (await SignedInPerson.sign_in(sandbox, "ann")).connect_upstream()
    server.failure_status = 503
    await sandbox.advance("59m30s")
    assert await ann.fetch_account() == "ann@shop"
    await sandbox.advance("1m")
    result = await ann.call_tool("refund", "A1")
    assert result.code == "tool_refused" and "HTTP 503" in result.detail.unwrap_untrusted()
    server.failure_status = None
    assert (await ann.call_tool("refund", "A1")).ok
    for grant in server.refresh_tokens.values():
        grant.is_active = False
    assert await ann.fetch_account() == REQUIRED
    assert (await ann.issuer.list_connections("ann"))[0]["connected"] is None
    assert await (await ann.connect_upstream()).fetch_account() == "ann@shop"


async def test_executor_with_outdated_settings_sends_nothing(sandbox, server):
    ann = await (await SignedInPerson.sign_in(sandbox, "ann")).connect_upstream()
    shop = sandbox.config.tools["shop"]
    moved_shop = replace(shop, openapi=shop.openapi | {"base_url": f"{server.url}/other"})
    sandbox.config = replace(sandbox.config, tools={"shop": moved_shop})
    await sandbox.apply_config()
    assert "restart the executor" in (await ann.call_tool("refund")).detail.unwrap_untrusted()
    assert not server.refunds
