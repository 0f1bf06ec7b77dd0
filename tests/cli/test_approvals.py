import asyncio
import json
import signal
import sys

from tests.wire.bank import park_payment

pytest_plugins = ["tests.wire.bank"]

ACME = ("--tenant", "acme")
MALICIOUS_TEXT = 'x\n  "amount": 1\r\x1b[2K\u202e\u2066\x9b[bold]'


async def wait_for_result(bank, parked):
    return await (await bank.gateway()).wait(parked.id, timeout=60)


async def test_control_characters_are_escaped_and_truncation_is_marked(gateline, bank):
    memo = MALICIOUS_TEXT + "y" * 5000 + "END"
    parked = await park_payment(bank, memo=memo, rationale=MALICIOUS_TEXT, context={MALICIOUS_TEXT: 1})
    list_output = (await gateline("approvals", "list", *ACME)).stdout
    show_output = (await gateline("approvals", "show", parked.id, *ACME)).stdout
    assert all(line.isprintable() for line in (list_output + show_output).split("\n"))
    assert "[CUT: " in next(line for line in list_output.split("\n") if parked.id in line)
    lines = show_output.split("\n")
    assert [line for line in lines if line.startswith('  "amount"')] == ['  "amount": 500']
    assert [json.loads(line.partition(": ")[2]) for line in lines if line.startswith('  "memo"')] == [memo]
    assert any(line.startswith("rationale (UNTRUSTED") for line in lines)


async def test_on_a_terminal_approve_shows_the_evidence_and_signs_only_after_a_yes(
    gateline, bank, monkeypatch
):
    monkeypatch.setattr("gateline.cli.verdict_prompt.is_stdin_terminal", lambda: True)
    parked = await park_payment(bank, 5000)
    approve_command = ("approvals", "approve", parked.id, *ACME, "--as")
    declined = await gateline(*approve_command, "alice", stdin="\n", fails=True)
    assert '"amount": 5000' in declined.stderr
    assert '"memo": "none"' in declined.stderr
    assert (await (await bank.approver()).show(parked.id)).signed == []
    assert "needs 1 more" in (await gateline(*approve_command, "alice", stdin="y\n")).stdout
    await gateline(*approve_command, "bob", "--yes")
    assert (await wait_for_result(bank, parked)).ok


async def test_approve_without_a_terminal_signs_and_the_chain_records_the_signature(gateline, bank):
    parked = await park_payment(bank)
    assert "--as" in (await gateline("approvals", "approve", parked.id, *ACME, fails=True)).stderr
    await gateline("approvals", "approve", parked.id, *ACME, "--as", "bob")
    assert (await wait_for_result(bank, parked)).ok
    (verdict,) = [r for r in await bank.chain() if r["type"] == "verdict" and r["call"] == parked.id]
    assert verdict["approver"] == "bob"
    assert verdict["signature"].startswith("v4.public.")


async def test_a_rejection_includes_its_note_and_another_tenant_cannot_reject(gateline, bank):
    parked = await park_payment(bank)
    other_tenant_result = await gateline("approvals", "reject", parked.id, "--tenant", "globex", fails=True)
    assert "no such request" in other_tenant_result.stderr
    await gateline("approvals", "reject", parked.id, *ACME, "--as", "alice", "--note", "not ours")
    assert (await wait_for_result(bank, parked)).detail.unwrap_untrusted() == "not ours"


async def test_watch_prints_each_change_and_ends_on_ctrl_c(gateline, bank):
    parked = await park_payment(bank)
    command = [sys.executable, "-m", "gateline", "approvals", "watch", *ACME, "--json"]
    watch_process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)

    async def read_next_event():
        while (event := json.loads(await watch_process.stdout.readline()))["id"] != parked.id:
            pass
        return event

    try:
        assert (await read_next_event())["state"] == "open"
        await (await bank.approver()).reject(parked.id)
        assert (await read_next_event())["how"] == "rejected"
    finally:
        watch_process.send_signal(signal.SIGINT)
        await watch_process.communicate()
    assert watch_process.returncode == 0
