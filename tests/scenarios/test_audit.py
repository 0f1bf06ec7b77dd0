"""Auditing and erasure on real Kafka."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.auditor.bank import RULES, Bank, build_payment, connect_auditor, export_lines, verify_lines

NODE_VERIFIER = Path(__file__).parents[2] / "examples" / "verify-chain.mjs"


@pytest.fixture(scope="module")
async def deployment(deploy):
    bank = Bank()
    async with deploy(bank.registry, policy=RULES, partitions=2) as deployment:
        deployment.runs = bank.run_counts
        yield deployment


def run_node_verifier(lines, anchor, directory):
    if not shutil.which("node"):
        pytest.skip("Node is not installed")
    (directory / "chain.jsonl").write_bytes(b"".join(lines))
    (directory / "head.json").write_text(json.dumps(anchor.to_json()))
    command = ["node", NODE_VERIFIER, "chain.jsonl", "head.json"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == (0 if process.stdout.startswith("ok") else 1)
    return process.stdout + process.stderr


async def test_edge_case_numbers_verify_against_their_digest_in_python_and_in_node(deployment, tmp_path):
    query = [1.0, 1e-7, 2**63 - 1, "\u00e9\U0001f600\u2028"]
    await (await deployment.gateway()).call("look_up", {"query": query}, grant=await deployment.grant())
    auditor = await connect_auditor(deployment)
    lines, anchor = await export_lines(auditor, payloads=True), await auditor.anchor()
    assert b"[1.0,1e-7,9223372036854775807," in b"".join(lines)
    assert (await auditor.verify(anchor, operator=deployment.operator)).ok
    assert verify_lines(lines, tmp_path, anchor).ok
    assert run_node_verifier(lines, anchor, tmp_path).startswith("ok")

    rounded = [line.replace(b"9223372036854775807", b"9223372036854775808") for line in lines]
    assert verify_lines(rounded, tmp_path).findings[0].fault == "payload edited"
    assert "does not match its digest" in run_node_verifier(rounded, anchor, tmp_path)


async def test_the_node_verifier_rejects_corrupted_exports(deployment, tmp_path):
    auditor = await connect_auditor(deployment)
    lines_without_payloads, lines_with_payloads, anchor = (
        await export_lines(auditor),
        await export_lines(auditor, payloads=True),
        await auditor.anchor(),
    )
    token = json.loads(lines_with_payloads[0])["head"]
    corrupted_token = token[:20] + ("A" if token[20] != "A" else "B") + token[21:]
    for lines, expected_message in [
        (lines_without_payloads, "ok"),
        (
            [
                lines_without_payloads[0].replace(b"tenant_created", b"tenant_changed"),
                *lines_without_payloads[1:],
            ],
            "record 1: its content",
        ),
        (lines_without_payloads[:2] + lines_without_payloads[3:], "record 3: it does not follow"),
        (lines_without_payloads[:-1], "cut off or rewritten"),
        (
            [line for line in lines_with_payloads if b'"payload":"policy/' not in line],
            "no erasure is recorded",
        ),
        ([json.dumps({"head": corrupted_token}).encode() + b"\n", *lines_with_payloads[1:]], "not signed"),
    ]:
        assert expected_message in run_node_verifier(lines, anchor, tmp_path)
    assert len(NODE_VERIFIER.read_text().splitlines()) < 100


async def test_one_persons_erased_data_is_in_no_export_and_the_chain_still_verifies(deployment, tmp_path):
    gateway, grant = await deployment.gateway(), await deployment.grant()
    arguments = build_payment("ada-1", memo="Lovelace")
    await gateway.call("pay", arguments, grant=grant, context={"subject": "ada"})
    await gateway.call("pay", arguments, grant=grant)
    await gateway.call(
        "pay", build_payment("grace-1", memo="Hopper"), grant=grant, context={"subject": "grace"}
    )
    auditor = await connect_auditor(deployment)
    anchor = await auditor.anchor()

    assert len((await auditor.erase(deployment.operator, subject="ada"))["calls"]) == 2

    for export_format in "csv", "jsonl":
        lines = await export_lines(auditor, format=export_format, payloads=True)
        assert b"Lovelace" not in b"".join(lines) and b"Hopper" in b"".join(lines)
    assert (await auditor.verify(anchor, operator=deployment.operator)).ok
    assert verify_lines(lines, tmp_path, anchor).ok
    retry = await gateway.call("pay", arguments, grant=grant)
    assert retry.replayed and "Lovelace" not in retry.for_model() and deployment.runs["ada-1"] == 1
    assert run_node_verifier(lines, anchor, tmp_path).startswith("ok")
