"""Runs the examples, and the procedures in docs/reference/wire-format.md, against real Kafka."""

import asyncio
import hashlib
import json
import os
import re
import sys
from pathlib import Path

import pyseto
import rfc8785

from gateline.client.credentials import get_credential_path
from gateline.core import signing
from gateline.stream.log import Partition
from tests.deployment import wait_until
from tests.wire.bank import execution_counts, generate_unique_name, park_payment

pytest_plugins = ["tests.wire.bank"]

ROOT = Path(__file__).resolve().parents[2]
RUN_WITHOUT_GATELINE = """import runpy, sys
sys.modules["gateline"] = None
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


async def start_python(*arguments, **environment):
    return await asyncio.create_subprocess_exec(
        sys.executable, *arguments, env=os.environ | environment, stdout=asyncio.subprocess.PIPE
    )


async def test_a_proposal_from_a_plain_kafka_client_gets_its_result(bank):
    invoice, harness = generate_unique_name(), get_credential_path(bank.data_directory, "harness", "acme")
    arguments = (
        ROOT / "examples" / "raw_proposal.py",
        harness,
        "pay",
        json.dumps({"invoice": invoice, "amount": 5}),
    )
    process = await start_python("-c", RUN_WITHOUT_GATELINE, *arguments, GATELINE_GRANT=await bank.grant())
    result = json.loads((await process.communicate())[0])
    assert (process.returncode, result["output"]["paid"], execution_counts[invoice]) == (0, invoice, 1)


async def test_the_bot_approves_small_payments_old_and_new_and_leaves_the_rest(bank):
    early, large = (
        await park_payment(bank, 200, tenant="globex"),
        await park_payment(bank, 251, tenant="globex"),
    )
    arguments = ["--tenant=globex", "--as=gina", "--tool=pay", "--argument=amount", "--up-to=250"]
    bot = await start_python(
        ROOT / "examples" / "approver_bot.py", *arguments, GATELINE_HOME=str(bank.data_directory)
    )
    try:
        gateway = await bank.gateway("globex")
        assert (await gateway.wait(early.id, timeout=120)).ok
        assert (await gateway.wait((await park_payment(bank, 250, tenant="globex")).id, timeout=60)).ok
        assert (await gateway.wait(large.id, timeout=0)).status == "APPROVAL_REQUIRED"
    finally:
        bot.terminate()
        await bot.communicate()


async def test_a_verdict_and_a_check_of_the_chain_need_only_public_libraries(bank):
    parked, alice = await park_payment(bank), bank.load_credential("approver", name="alice")
    event = next(
        json.loads(r.value) for r in await bank.read_records("approvals.acme") if r.key.decode() == parked.id
    )
    claims = {"aud": "gateline.verdict", "request": event["id"], "decision": "approve"}
    claims["digest"] = hashlib.sha256(event["request"].encode()).hexdigest()
    signer = next(
        r["signer"] for r in await bank.chain() if r["type"] == "approver_added" and r["approver"] == "alice"
    )
    token = pyseto.encode(pyseto.Key.from_paserk(alice.key), json.dumps(claims), json.dumps({"kid": signer}))
    value = json.dumps({"v": 1, "token": token.decode()}).encode()
    writer = await (await bank.approver()).log.open_writer()
    await writer.write_records({Partition("verdicts"): [(None, value, ())]})
    await writer.aclose()

    async def read_receipts():
        key = hashlib.sha256(value).hexdigest().encode()
        return [json.loads(r.value)["receipt"] for r in await bank.read_records("receipts") if r.key == key]

    assert await wait_until(read_receipts) == ["accepted"]
    previous_hash, records = "0" * 64, await bank.read_records("audit.acme")
    for seq, record in enumerate((json.loads(record.value) for record in records), 1):
        assert (record["seq"], record["prev"]) == (seq, previous_hash)
        previous_hash = record.pop("hash")
        assert previous_hash == hashlib.sha256(rfc8785.dumps(record)).hexdigest()
    keys = [pyseto.Key.from_paserk(key) for key in bank.load_credential("auditor").head_keys]
    head = json.loads(pyseto.decode(keys, dict(records[-1].headers)["gateline-head"]).payload)
    assert (head["aud"], head["seq"], head["hash"]) == ("gateline.head", len(records), previous_hash)


def test_the_documented_signing_example_matches_the_code():
    page = (ROOT / "docs/reference/wire-format.md").read_text("utf-8")
    documented = dict(
        re.findall(
            r"^(secret|id|tenant|value|password|signing key|signature|fingerprint) +(\S+)$", page, re.M
        )
    )
    key = signing.derive_signing_key(documented["secret"])
    assert documented["signing key"] == key.hex()
    assert documented["password"] == signing.derive_broker_password(documented["secret"])
    assert documented["signature"] == signing.compute_signature(key, documented["value"].encode()).decode()
    assert documented["fingerprint"] == signing.compute_fingerprint(
        documented["secret"], documented["id"], documented["tenant"]
    )
