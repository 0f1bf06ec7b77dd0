"""A long grant token travels once, and later proposals carry its digest."""

import json

import pytest

from gateline.core.grants import compute_grant_reference
from gateline.testing import Sandbox
from tests.scenarios.trading_tools import RULES, TradingTools, generate_unique_id


@pytest.fixture
async def sandbox():
    async with Sandbox(TradingTools().registry, RULES) as sandbox:
        yield sandbox


@pytest.fixture
async def token(sandbox):
    capability = (await sandbox.operator.read_control()).tools["pay"].capability
    return await sandbox.grant([capability, *(f"other:{number}" for number in range(2000))], ttl="1h")


async def send_payment(sandbox, grant, tenant=None):
    gateway = await sandbox.gateway(tenant)
    return await gateway.call("pay", {"order": generate_unique_id(), "amount": 1}, grant=grant)


async def test_the_reference_replaces_the_token_and_survives_a_crash(sandbox, token):
    assert (await send_payment(sandbox, token)).ok
    await sandbox.crash_replicas()
    await sandbox.start_replica()
    assert (await send_payment(sandbox, token)).ok
    grants = [json.loads(record.value)["grant"] for record in await sandbox.read_records("proposals")]
    assert grants == [token, compute_grant_reference(token)]
    assert all(len(record.value) < 2000 for record in await sandbox.read_records("to.tenant"))


async def test_the_stored_claims_disclose_neither_the_names_nor_the_reference(sandbox):
    capability = (await sandbox.operator.read_control()).tools["pay"].capability
    capabilities = [capability, *(f"other:{number}" for number in range(2000))]
    token = await sandbox.grant(capabilities, on_behalf_of="Lovelace", session="Lovelace-chat")
    assert (await send_payment(sandbox, token)).ok
    stored = b"".join(
        record.key + (record.value or b"") for record in await sandbox.read_records("state.grant")
    )
    assert b"grant/acme/" in stored and b"Lovelace" not in stored
    assert compute_grant_reference(token).removeprefix("sha256:").encode() not in stored


async def test_a_reference_is_valid_only_after_the_same_tenant_has_sent_the_token(sandbox, token):
    reference = compute_grant_reference(token)
    assert (await send_payment(sandbox, reference)).code == "grant_invalid"
    assert (await send_payment(sandbox, token)).ok
    assert (await send_payment(sandbox, reference, "globex")).code == "grant_invalid"


async def test_expiry_and_revocation_apply_to_a_reference(sandbox, token):
    assert (await send_payment(sandbox, token)).ok
    await sandbox.operator.revoke_grant(token, tenant="acme")
    assert (await send_payment(sandbox, token)).code == "grant_revoked"
    await sandbox.advance("61m")
    assert (await send_payment(sandbox, token)).code == "grant_expired"
