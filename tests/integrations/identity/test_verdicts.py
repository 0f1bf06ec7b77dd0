import secrets
from dataclasses import replace

import pytest

from gateline.client.approver import VerdictError
from gateline.core import tokens
from gateline.core.codes import Receipt, Status
from gateline.core.people import SIGN_IN_NAME, derive_name
from gateline.core.verdicts import read_verdict
from tests.integrations.identity.support import create_sandbox, verify_chain


@pytest.fixture
async def sandbox():
    async with create_sandbox() as sandbox:
        yield sandbox


async def park_payment(sandbox, payee="one", person="ann"):
    grant, arguments = await sandbox.grant(on_behalf_of=person), {"payee": payee, "amount": 1}
    parked = await sandbox.call("send_payment", arguments, grant=grant, idempotency_key=secrets.token_hex())
    assert parked.status is Status.APPROVAL_REQUIRED
    return parked


async def approve_as(sandbox, parked, person, roles=("finance",), signer=SIGN_IN_NAME):
    """Return the receipt."""
    try:
        await (await sandbox.approver(signer)).select_person(person, roles).approve(parked.approval_id)
    except VerdictError as error:
        return error.receipt
    return Receipt.ACCEPTED


async def test_two_signed_in_people_approve_with_one_key_and_the_chain_says_so(sandbox):
    parked = await park_payment(sandbox, "two")
    assert await approve_as(sandbox, parked, "fay") is Receipt.ACCEPTED
    assert await approve_as(sandbox, parked, "fay") is Receipt.REPEATED
    assert await approve_as(sandbox, parked, "lee", roles=()) is Receipt.ROLE_MISSING
    assert await approve_as(sandbox, parked, "fred") is Receipt.ACCEPTED
    assert (await sandbox.wait(parked)).ok
    verdicts = [record for record in await sandbox.chain() if record["type"] == "verdict"]
    assert [(record["approver"], record["signed_in"]) for record in verdicts] == [
        ("fay", True),
        ("fred", True),
    ]
    await verify_chain(sandbox)


@pytest.mark.parametrize("provider_id", ["ann", "00uAnn"])
async def test_person_cannot_approve_a_call_made_under_their_provider_id(sandbox, provider_id):
    parked = await park_payment(sandbox, person=provider_id)
    assert await approve_as(sandbox, parked, derive_name(provider_id)) is Receipt.OWN_REQUEST


async def test_only_the_sign_in_key_names_a_person_and_it_must(sandbox):
    parked = await park_payment(sandbox)
    assert await approve_as(sandbox, parked, "fay", signer="alice") is Receipt.INVALID
    with pytest.raises(VerdictError) as raised:
        await sandbox.approve(parked, by=SIGN_IN_NAME)
    assert raised.value.receipt is Receipt.INVALID
    assert await approve_as(sandbox, parked, "fay") is Receipt.ACCEPTED
    await sandbox.wait(parked)
    (token,) = [record["signature"] for record in await sandbox.chain() if record["type"] == "verdict"]
    entry = dict((await sandbox.operator.read_control()).approvers[signer := tokens.read_signer_id(token)])
    del entry["sign_in"]
    with pytest.raises(tokens.TokenError):  # As the auditor reads it, if the chain does not mark the key.
        read_verdict(token, {signer: entry})


async def test_revoked_person_cannot_approve_and_their_signature_stops_counting(sandbox):
    parked, name = await park_payment(sandbox, "two"), derive_name("auth0|123")
    await sandbox.grant(on_behalf_of=name)
    assert await approve_as(sandbox, parked, name) is Receipt.ACCEPTED
    await sandbox.operator.revoke_person("auth0|123", tenant="acme")
    assert await approve_as(sandbox, parked, name) is Receipt.INVALID
    assert await approve_as(sandbox, parked, "fred") is Receipt.ACCEPTED
    assert (await sandbox.wait(parked)).status is Status.APPROVAL_REQUIRED
    await sandbox.operator.reinstate_person("auth0|123", tenant="acme")
    assert await approve_as(sandbox, parked, name) is Receipt.ACCEPTED
    assert (await sandbox.wait(parked)).ok


async def test_role_that_no_row_gives_does_not_count(sandbox):
    tenant = replace(sandbox.config.tenants["acme"], roles={"finance": ["alice"]})
    identity = replace(sandbox.config.identity, access=[{"group": "a", "tenant": "acme", "approver": True}])
    sandbox.config = replace(sandbox.config, identity=identity, tenants={"acme": tenant})
    await sandbox.apply_config()
    assert await approve_as(sandbox, await park_payment(sandbox), "alice") is Receipt.ROLE_MISSING
