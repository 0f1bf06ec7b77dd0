"""What a caller or an approver is told about a retry, a closed request and invalid input."""

from decimal import Decimal

import pytest

from gateline import CALLER, Gateway, ToolRegistry, VerdictError, tool
from gateline.auditor.selection import Selection
from gateline.cli import verdict_prompt
from gateline.core.errors import ConfigError
from gateline.core.strict_json import InexactJsonError, parse_json
from gateline.integrations.console.formatting import format_request_details
from gateline.testing import Sandbox

POLICY = """package gateline

decision := {"effect": "REQUIRE_APPROVAL"} if {
	input.action.arguments.amount > 100
} else := {"effect": "ALLOW"}
"""


@pytest.fixture
def payments():
    return []


@pytest.fixture
async def sandbox(payments):
    @tool(capability="pay", side_effect="WRITE", idempotency_key=CALLER)
    async def pay(amount: Decimal, memo: str = "none") -> str:
        payments.append(amount)
        if memo == "fail":
            raise ConnectionError
        return "paid"

    async with Sandbox(ToolRegistry([pay]), POLICY) as sandbox:
        yield sandbox


async def send_payment(sandbox, arguments, **options):
    return await sandbox.call("pay", arguments, idempotency_key="k", **options)


async def test_retry_with_equal_effective_arguments_replays(sandbox, payments):
    assert (await send_payment(sandbox, {"amount": "5.00"})).ok
    for arguments in ({"amount": 5}, {"amount": "5.0"}, {"amount": "5", "memo": "none"}):
        retry = await send_payment(sandbox, arguments)
        assert (retry.replayed, retry.output.unwrap_untrusted()) == (True, "paid")
    for arguments in ({"amount": "5.01"}, {"amount": 5, "memo": "other"}):
        assert (await send_payment(sandbox, arguments)).code == "idempotency_conflict"
    assert payments == [5]


async def test_retry_with_equal_effective_arguments_joins_a_parked_call(sandbox):
    parked = await send_payment(sandbox, {"amount": 500})
    assert (await send_payment(sandbox, {"amount": "500.0"})).approval_id == parked.id


async def test_only_a_retry_of_an_unknown_call_gets_its_approval_id(sandbox):
    arguments = {"amount": 5, "memo": "fail"}
    first = await send_payment(sandbox, arguments)
    retry = await send_payment(sandbox, arguments)
    other = await send_payment(sandbox, arguments, context={"session": "other"})
    assert (retry.status, retry.replayed, retry.approval_id) == ("UNKNOWN", True, first.id)
    assert (other.status, other.approval_id) == ("UNKNOWN", None)
    await (await sandbox.approver()).resolve(retry.approval_id, done=True)
    resolved = await sandbox.wait(retry)
    assert (resolved.status, resolved.approval_id) == ("OK", None)


async def test_verdict_on_a_closed_request_says_how_it_closed(sandbox):
    grant, approver = await sandbox.grant(), await sandbox.approver()
    request = await approver.show((await send_payment(sandbox, {"amount": 500}, grant=grant)).approval_id)
    await sandbox.operator.revoke_grant(grant, tenant="acme")
    await sandbox.wait_until_idle()
    for target in (request, request.id):
        with pytest.raises(VerdictError, match="its grant was revoked") as raised:
            await approver.approve(target)
        assert (raised.value.receipt, raised.value.closed_request.how) == ("closed", "revoked")


async def test_approver_sees_the_effective_value_of_decimal_text(sandbox, capsys):
    parked = await send_payment(sandbox, {"amount": "1_000"})
    request = await (await sandbox.approver()).show(parked.approval_id)
    evidence = "\n".join(verdict_prompt.format_evidence(request))
    assert 'arguments:\n  "amount": 1000\nas sent, before conversion:\n  "amount": "1_000"' in evidence
    verdict_prompt.print_requests([request], ["arguments"], as_json=False)
    assert '{"amount": 1000}' in capsys.readouterr().out
    assert format_request_details(request)["arguments"] == [("amount", "1000")]


async def test_inexact_number_gets_the_same_advice_quoted_or_not(sandbox):
    digits, advice = "100.000000000000000001", "send at most 15 significant digits"
    with pytest.raises(InexactJsonError, match=advice):
        parse_json(digits)
    assert advice in (await send_payment(sandbox, {"amount": digits})).detail.unwrap_untrusted()


async def test_gateway_that_closes_immediately_closes_its_reader(sandbox, monkeypatch):
    closed_partitions, open_reader = [], sandbox.log.open_reader

    async def open_tracked_reader(partition, offset=None):
        reader = await open_reader(partition, offset)
        close_reader = reader.aclose

        async def close_tracked_reader():
            closed_partitions.append(partition.topic)
            await close_reader()

        reader.aclose = close_tracked_reader
        return reader

    monkeypatch.setattr(sandbox.log, "open_reader", open_tracked_reader)
    async with Gateway(sandbox.load_credential("harness"), sandbox.log):
        pass
    assert "results.acme" in closed_partitions


def test_since_on_the_day_after_until_is_refused():
    with pytest.raises(ConfigError, match="is after `until`"):
        Selection("2027-01-08", "2027-01-07").resolve_times(0)
    assert Selection("2027-01-07", "2027-01-07").resolve_times(0).until.day == 8
