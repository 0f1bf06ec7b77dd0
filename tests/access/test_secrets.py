"""Checks which topics and files contain secrets. test_matrix.py checks who can read each topic."""

import json

import pytest

from gateline import Gateway
from gateline.client.credentials import Credential
from gateline.core import signing, tokens
from gateline.testing import Sandbox
from tests.wire.bank import RULES, decode_token_claims, park_payment, registry

pytest_plugins = ["tests.wire.bank"]


@pytest.fixture(scope="module")
async def populated_sandbox():
    async with Sandbox(registry, RULES) as sandbox:
        sandbox.token = await sandbox.grant()
        parked = await park_payment(sandbox, grant=sandbox.token)
        await sandbox.approve(parked)
        assert (await sandbox.wait(parked)).ok
        sandbox.contents = {
            topic: b"".join((entry.key or b"") + (entry.value or b"") for entry in partition.records).decode()
            for topic, (partition,) in sandbox.log.topics.items()
        }
        yield sandbox


def find_topics_containing(sandbox, text):
    return {topic for topic, content in sandbox.contents.items() if text in content}


def test_no_topic_holds_a_credential_or_a_key_that_signs_grants_or_verdicts(populated_sandbox):
    credentials = [
        Credential.load(path) for path in populated_sandbox.data_directory.glob("credentials/**/*.json")
    ]
    assert {credential.role for credential in credentials if credential.key} == {"operator", "approver"}
    for credential in credentials:
        for secret in filter(
            None, (credential.secret, credential.key, signing.derive_broker_password(credential.secret))
        ):
            assert not find_topics_containing(populated_sandbox, secret)


async def test_each_stage_secret_is_on_that_stages_topic_alone(populated_sandbox):
    for topic in ("secrets.grant", "secrets.schema", "secrets.audit"):
        records = await populated_sandbox.read_records(topic)
        assert records
        for record in records:
            assert find_topics_containing(populated_sandbox, json.loads(record.value)["key"]) == {topic}


def test_a_grants_token_goes_no_further_than_proposals(populated_sandbox):
    assert find_topics_containing(populated_sandbox, populated_sandbox.token) == {"proposals"}


async def test_the_only_signing_key_that_a_stage_holds_cannot_mint_a_grant(populated_sandbox):
    assert find_topics_containing(populated_sandbox, "k4.secret.") == {"secrets.audit"}
    (head_key,) = [
        json.loads(record.value)["key"] for record in await populated_sandbox.read_records("secrets.audit")
    ]
    for key in (head_key, populated_sandbox.load_credential("approver", name="alice").key):
        assert (
            await populated_sandbox.call(
                "whoami", grant=tokens.sign_claims(decode_token_claims(populated_sandbox.token), key)
            )
        ).code == "grant_invalid"
    valid_token = tokens.sign_claims(
        decode_token_claims(populated_sandbox.token), populated_sandbox.operator.credential.key
    )
    assert (await populated_sandbox.call("whoami", grant=valid_token)).ok


def test_no_issued_file_holds_the_administrators_secrets_and_only_policy_holds_opas(bank):
    files = {path.stem: path.read_text() for path in bank.data_directory.glob("credentials/*/**/*.json")}
    assert not [name for name, text in files.items() if bank.kafka.password in text]
    assert not [name for name, text in files.items() if bank.operator.credential.key in text]
    assert [name for name, text in files.items() if bank.opa.token in text] == ["policy"]


async def test_a_harness_cannot_use_another_tenants_grant(bank):
    async with Gateway(bank.load_credential("harness", "globex")) as gateway:
        assert (await gateway.call("whoami", grant=await bank.grant(tenant="acme"))).code == "tenant_mismatch"
