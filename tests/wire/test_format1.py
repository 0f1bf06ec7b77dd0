"""The current stages resume from records that were stored in format version 1."""

import json

import pytest

from gateline import verify_chain
from gateline.core import payloads, tokens
from tests.wire.format1.make import FIXTURE_DIRECTORY, RULES, SETTINGS, create_registry
from tests.wire.restored_sandbox import RestoredSandbox

METADATA = json.loads((FIXTURE_DIRECTORY / "deployment.json").read_text())
RECORDS = [json.loads(line) for line in (FIXTURE_DIRECTORY / "records.jsonl").read_text().splitlines()]
CALL_IDS = METADATA["calls"]


class PaymentSandbox(RestoredSandbox):
    async def send_payment(self, invoice, amount, **options):
        return await self.call(
            "pay", {"invoice": invoice, "amount": amount}, grant=METADATA["grant"], **options
        )


@pytest.fixture
async def sandbox():
    ledger = []
    async with PaymentSandbox(
        METADATA, RECORDS, create_registry(ledger), RULES, settings=SETTINGS
    ) as restored:
        restored.ledger = ledger
        assert (await restored.wait_for_result("moving")).ok
        yield restored


async def test_the_call_in_flight_runs_once_and_finished_calls_replay(sandbox):
    retry = await sandbox.send_payment("done", 60)
    assert (retry.status, retry.replayed, retry.output) == ("OK", True, None)  # The stored key has no owner.
    explicit_retry = await sandbox.send_payment("done", 60, retry_of=CALL_IDS["done"])
    assert explicit_retry.output.unwrap_untrusted() == "paid done"
    assert (await sandbox.send_payment("done", 61)).code == "idempotency_conflict"
    assert (await sandbox.send_payment("lost", 20)).status == "UNKNOWN"
    assert sandbox.ledger == ["moving"]


async def test_a_parked_call_can_be_approved_and_the_budget_is_enforced(sandbox):
    await (await sandbox.approver()).approve(CALL_IDS["parked"])
    assert (await sandbox.wait_for_result("parked")).ok
    assert [(await sandbox.send_payment("new", amount)).code for amount in (11, 10)] == [
        "budget_exceeded",
        None,
    ]


async def test_an_unknown_outcome_can_be_resolved_and_a_revocation_persists(sandbox):
    alice = await sandbox.approver()
    (unknown,) = await alice.outcomes()
    await alice.resolve(unknown, done=True)
    assert (await sandbox.send_payment("lost", 20)).ok
    assert (
        await sandbox.call("pay", {"invoice": "x", "amount": 1}, grant=METADATA["revoked"])
    ).code == "grant_revoked"


async def test_the_chain_continues_under_the_same_key_and_its_payloads_match(sandbox):
    old_records = [json.loads(record["value"]) for record in RECORDS if record["topic"] == "audit.acme"]
    chain = await sandbox.chain()
    assert len(chain) > len(old_records) > 0
    assert chain[: len(old_records)] == old_records
    ((_, token),) = (await sandbox.read_records("audit.acme"))[-1].headers
    (key,) = json.loads(METADATA["credentials"]["credentials/tenants/acme/auditor.json"])["head_keys"]
    head = tokens.verify_token(token.decode(), key)
    assert verify_chain(chain).head == (head["seq"], head["hash"])
    stored_digests = {
        payloads.compute_digest(record.value) for record in await sandbox.read_records("payloads.acme")
    }
    assert stored_digests == {digest for record in chain for digest in record.get("payloads", {}).values()}
