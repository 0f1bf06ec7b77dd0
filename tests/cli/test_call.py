import asyncio
import json

import pytest

from tests.deployment import wait_until
from tests.wire.bank import execution_counts, generate_unique_name, park_payment

pytest_plugins = ["tests.wire.bank"]


@pytest.fixture(autouse=True)
async def environment(bank, monkeypatch):
    monkeypatch.setenv("GATELINE_TENANT", "acme")
    monkeypatch.setenv("GATELINE_GRANT", await bank.grant())


async def test_arguments_are_read_inline_from_a_file_or_from_stdin(gateline, tmp_path):
    invoice = generate_unique_name()
    text = json.dumps({"invoice": invoice, "amount": 5})
    (file := tmp_path / "call.json").write_bytes(
        content_with_bom := b"\xef\xbb\xbf" + text.encode() + b"\r\n"
    )
    results = [
        (await gateline("call", "pay", argument, "--json", stdin=content_with_bom)).json
        for argument in (text, f"@{file}", "-")
    ]
    assert [(result["status"], result["replayed"]) for result in results] == [
        ("OK", False),
        *[("OK", True)] * 2,
    ]
    assert execution_counts[invoice] == 1


async def test_mode_time_and_context_reach_the_tool(gateline):
    options = ["--mode", "simulation", "--as-of", "2030-01-01T00:00:00Z", "--context", '{"desk": "eu"}']
    output = (await gateline("call", "whoami", *options, "--json")).json["output"]
    assert output["context"] == {"desk": "eu", "mode": "simulation", "as_of": "2030-01-01T00:00:00Z"}


async def test_a_refusal_fails_and_prints_the_reason(gateline):
    result = await gateline("call", "pay", '{"invoice": "A", "amount": 1e6}', fails=True)
    assert result.stdout.startswith("DENIED (policy_denied)")
    assert 'detail: "too large"' in result.stdout


async def test_output_escapes_control_characters_and_still_parses(gateline):
    arguments = {"invoice": generate_unique_name(), "amount": 1, "memo": "é\x1b[2J\u202e\x9b\\\n\U000e0041"}
    output_line = (await gateline("call", "pay", json.dumps(arguments))).stdout.splitlines()[-1]
    assert output_line.isprintable()
    assert json.loads(output_line.removeprefix("output: "))["memo"] == arguments["memo"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["[1]"], "JSON object"),
        (["-"], "empty"),
        (["@nowhere"], "cannot read"),
        (["--timeout", "soon"], "duration"),
    ],
)
async def test_invalid_input_is_reported(gateline, arguments, message):
    assert message in (await gateline("call", "pay", *arguments, stdin="", fails=True)).stderr


async def test_with_wait_a_call_returns_once_it_is_approved(gateline, bank):
    invoice, alice = generate_unique_name(), await bank.approver()
    text = json.dumps({"invoice": invoice, "amount": 500})
    call_task = asyncio.create_task(
        gateline("call", "pay", text, "--rationale", "overdue", "--wait", "--json")
    )

    async def list_matching_requests():
        return [request for request in await alice.pending() if request.arguments["invoice"] == invoice]

    (request,) = await wait_until(list_matching_requests)
    assert request.rationale.unwrap_untrusted() == "overdue"
    await alice.approve(request)
    assert (await call_task).json["output"]["paid"] == invoice


async def test_a_parked_call_can_be_polled_and_withdrawn_once(gateline, bank):
    parked = await park_payment(bank)
    wait_result = await gateline("wait", parked.id, "--timeout", "0", "--json", fails=True)
    assert wait_result.json["status"] == "APPROVAL_REQUIRED"
    assert (await gateline("withdraw", parked.id, "--json")).json["code"] == "withdrawn"
    assert "no such parked call" in (await gateline("withdraw", parked.id, fails=True)).stderr
