"""Each way in which a connection ends deletes its tokens and revokes them upstream."""

import asyncio
from contextlib import closing

import pytest
from aiohttp import web

from gateline import Auditor
from gateline.client.operator.stage_state import StateReplica
from gateline.core.errors import ConfigError
from gateline.core.people import derive_name
from gateline.stream.topology import load_topology
from tests.deployment import wait_until
from tests.integrations.identity.support import verify_chain
from tests.oauth.support import SignedInPerson, apply_oauth_settings


async def list_stored_kinds(sandbox):
    await sandbox.wait_until_idle()
    with closing(StateReplica(sandbox.log, load_topology().stages["oauth"], 0)) as state:
        await state.read_changes()
        return [kind for kind in ("connection", "consent", "revoking") for _ in state.list_keys(f"{kind}/")]


async def disconnect_person(sandbox, ann):
    await ann.issuer.disconnect_upstream("ann", "shop")


async def revoke_and_reinstate_person(sandbox, ann):
    await sandbox.stop_replicas()
    await sandbox.operator.revoke_person("ann", tenant="acme")
    await sandbox.operator.reinstate_person("ann", tenant="acme")
    await sandbox.start_replica()


async def revoke_person(sandbox, ann):
    await sandbox.operator.revoke_person("ann", tenant="acme")


async def erase_person(sandbox, ann):
    await (await sandbox.get_client(Auditor, "auditor")).erase(sandbox.operator, on_behalf_of="ann")


@pytest.mark.parametrize(
    ("end_connection", "cause"),
    [
        (disconnect_person, "disconnected"),
        (revoke_person, "revoked"),
        (revoke_and_reinstate_person, "revoked"),
        (erase_person, "erased"),
    ],
)
async def test_only_that_persons_tokens_are_deleted_and_revoked(sandbox, server, end_connection, cause):
    ann, bob = [
        await (await SignedInPerson.sign_in(sandbox, name)).connect_upstream() for name in ("ann", "bob")
    ]
    await ann.start_consent()
    await end_connection(sandbox, ann)
    assert await list_stored_kinds(sandbox) == ["connection"]
    assert server.list_active_accounts() == ["bob@shop"] and len(server.access_tokens) == 1
    assert not (await ann.call_tool()).ok and await bob.fetch_account() == "bob@shop"
    records = [record for record in await sandbox.chain() if record["type"].startswith("upstream_")]
    assert [record.get("cause") for record in records] == [None, None, cause]
    await verify_chain(sandbox)
    if end_connection is not revoke_person:
        ann = await (await SignedInPerson.sign_in(sandbox, "ann")).connect_upstream()
        assert await ann.fetch_account() == "ann@shop"


async def test_deleting_a_tenant_revokes_its_tokens_once_the_server_is_back(sandbox, server):
    await sandbox.operator.create_tenant("initech")
    ivan = await (await SignedInPerson.sign_in(sandbox, "ivan", "initech")).connect_upstream()
    await (await SignedInPerson.sign_in(sandbox, "ann")).connect_upstream()
    assert (await ivan.call_tool()).ok
    server.failure_status = 503
    await sandbox.operator.delete_tenant("initech")
    assert await list_stored_kinds(sandbox) == ["connection", "revoking"]
    await sandbox.crash_replicas()
    await sandbox.start_replica()
    await sandbox.wait_until_idle()
    server.failure_status = None
    await sandbox.advance("1m")
    await wait_until(lambda: server.list_active_accounts() == ["ann@shop"])
    assert await list_stored_kinds(sandbox) == ["connection"]


async def test_revocation_that_keeps_failing_is_given_up(sandbox, server, caplog):
    ann = await (await SignedInPerson.sign_in(sandbox, "ann")).connect_upstream()
    server.failure_status = 503
    await disconnect_person(sandbox, ann)
    await sandbox.advance("1h")
    await wait_until(lambda: "could not be revoked" in caplog.text)
    assert await list_stored_kinds(sandbox) == []


async def test_revocation_that_is_refused_as_invalid_client_is_retried(sandbox, server, monkeypatch):
    ann = await (await SignedInPerson.sign_in(sandbox, "ann")).connect_upstream()
    server.client_error_type = web.HTTPBadRequest
    monkeypatch.setenv("SHOP_SECRET", "outdated")
    await disconnect_person(sandbox, ann)
    assert await list_stored_kinds(sandbox) == ["revoking"]


async def test_providers_id_selects_the_person_in_list_and_revoke(sandbox, server):
    for name in (derive_name("auth0|7"), "bob"):
        await (await SignedInPerson.sign_in(sandbox, name)).connect_upstream()
    grants = await sandbox.operator.list_grants("acme", on_behalf_of="auth0|7")
    assert [grant.on_behalf_of for grant in grants] == [derive_name("auth0|7")]
    with pytest.raises(ConfigError, match="not a valid person name"):
        await sandbox.operator.revoke_person("", tenant="acme")
    await sandbox.operator.revoke_person("auth0|7", tenant="acme")
    assert await list_stored_kinds(sandbox) == ["connection"]
    assert server.list_active_accounts() == ["bob@shop"]


async def test_erasure_by_the_providers_id_deletes_the_persons_tokens(sandbox, server):
    await (await SignedInPerson.sign_in(sandbox, derive_name("auth0|7"))).connect_upstream()
    await (await sandbox.get_client(Auditor, "auditor")).erase(sandbox.operator, on_behalf_of="auth0|7")
    assert await list_stored_kinds(sandbox) == server.list_active_accounts() == []


async def test_new_scopes_end_the_connections(sandbox, server):
    await (await SignedInPerson.sign_in(sandbox, "ann")).connect_upstream()
    assert any("admin" in line for line in await apply_oauth_settings(sandbox, "shop", scopes=["admin"]))
    assert await list_stored_kinds(sandbox) == server.list_active_accounts() == []


async def test_tokens_that_arrive_after_a_disconnect_are_revoked(sandbox, server):
    ann = await SignedInPerson.sign_in(sandbox, "ann")
    server.blocked_accounts.add("ann@shop")
    consent = asyncio.create_task(ann.connect_upstream())
    await wait_until(lambda: server.waiting_accounts)
    await disconnect_person(sandbox, ann)
    server.release_event.set()
    with pytest.raises(ConfigError, match="connect again"):
        await consent
    assert await list_stored_kinds(sandbox) == server.list_active_accounts() == []
    assert server.issued_secrets
