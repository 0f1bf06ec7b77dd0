"""Rotation of the key that encrypts people's upstream tokens."""

import pytest

from gateline.core.errors import ConfigError
from tests.deployment import wait_until
from tests.integrations.identity.support import verify_chain
from tests.oauth.support import SignedInPerson


async def list_key_ids(sandbox):
    return [key.id for key in await sandbox.operator.list_keys() if key.kind == "oauth"]


async def test_connection_consent_and_pending_revocation_outlive_the_retired_key(sandbox, server):
    ann, bob, cat = [await SignedInPerson.sign_in(sandbox, name) for name in ("ann", "bob", "cat")]
    await ann.connect_upstream()
    await cat.connect_upstream()
    consent_response = await bob.start_consent()
    server.failure_status = 503
    await cat.issuer.disconnect_upstream("cat", "shop")
    await sandbox.wait_until_idle()
    (old_key_id,) = await list_key_ids(sandbox)
    with pytest.raises(ConfigError, match="rotate it first"):
        await sandbox.operator.retire_oauth_key(old_key_id)

    await sandbox.stop_replicas()
    new_key_id = await sandbox.operator.rotate_oauth_key()
    with pytest.raises(ConfigError, match="3 remain"):
        await sandbox.operator.retire_oauth_key(old_key_id)
    await sandbox.start_replica()
    await sandbox.wait_until_idle()
    await sandbox.operator.retire_oauth_key(old_key_id)
    await sandbox.apply_config()
    assert await list_key_ids(sandbox) == [new_key_id]
    (secrets_log,) = sandbox.log.topics["secrets.oauth"]
    assert {record.key: record.value for record in secrets_log.records}[b"secrets/tokens"] is None

    server.failure_status = None
    await bob.issuer.finish_consent("bob", "shop", *consent_response)
    await sandbox.advance("2h")
    assert [await person.fetch_account() for person in (ann, bob)] == ["ann@shop", "bob@shop"]
    await wait_until(lambda: server.list_active_accounts() == ["ann@shop", "bob@shop"])
    await verify_chain(sandbox)
