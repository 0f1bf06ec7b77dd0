from contextlib import aclosing
from dataclasses import replace

import pytest

from gateline import Approver
from gateline.client.approver import VerdictError
from gateline.core import tokens
from gateline.core.errors import GatelineError, NotFoundError
from gateline.stream.log import Partition
from gateline.testing import Sandbox
from tests.wire.bank import RULES, generate_unique_name, park_payment, registry


@pytest.fixture
async def sandbox():
    async with Sandbox(registry, RULES) as sandbox:
        yield sandbox


async def get_error_receipt(operation):
    with pytest.raises(VerdictError) as raised:
        await operation
    return raised.value.receipt


async def test_a_request_contains_the_call_its_reasons_and_its_usage(sandbox):
    grant = await sandbox.grant(on_behalf_of="carol", budget={"usd": 900}, ttl="1h")
    parked = await park_payment(sandbox, grant=grant, context={"desk": "eu"}, rationale="overdue")
    (request,) = await (await sandbox.approver()).pending()
    assert (request.id, request.agent, request.on_behalf_of) == (parked.id, "bot", "carol")
    assert (request.arguments["amount"], request.defaults, request.context["desk"]) == (
        500,
        {"memo": "none"},
        "eu",
    )
    assert (request.reasons, request.usage["grant"]["usd"]) == (
        ["large"],
        {"used": 0, "cost": 500, "max": 900},
    )
    assert request.rationale.unwrap_untrusted() == "overdue"
    assert (request.expires - request.opened).total_seconds() <= 3600


async def test_open_requests_are_listed_oldest_first_and_outcomes_separately(sandbox):
    alice, parked = await sandbox.approver(), []
    assert await alice.pending() == []
    unknown = await sandbox.call("wire", idempotency_key=generate_unique_name())
    for _ in range(3):
        parked.append((await park_payment(sandbox)).id)
        await sandbox.advance("1h")
    await alice.reject(parked.pop(0))
    assert [request.id for request in await alice.pending()] == parked
    assert [request.id for request in await alice.outcomes()] == [unknown.id]


async def test_an_erased_last_event_hides_no_open_request(sandbox):
    alice, open_call, erased_call = (
        await sandbox.approver(),
        await park_payment(sandbox),
        await park_payment(sandbox),
    )
    await alice.reject(erased_call.id)
    sandbox.log.append_records(Partition("approvals.acme"), [(erased_call.id.encode(), None, ())])
    assert [request.id for request in await alice.pending()] == [open_call.id]


async def test_a_refused_verdict_changes_nothing_and_its_receipt_gives_the_reason(sandbox):
    alice, bob, gina = (
        await sandbox.approver("alice"),
        await sandbox.approver("bob"),
        await sandbox.approver(tenant="globex"),
    )
    parked = await park_payment(sandbox, 5000, grant=await sandbox.grant(on_behalf_of="Bob"))
    request = await alice.show(parked.id)
    await alice.approve(request)
    async with Approver(replace(alice.credential, key=tokens.generate_secret_key()), sandbox.log) as forger:
        assert await get_error_receipt(forger.reject(request)) == "invalid"
    assert await get_error_receipt(alice.approve(request)) == "repeated"
    assert await get_error_receipt(bob.approve(request)) == "own_request"
    assert await get_error_receipt(gina.reject(request)) == "not_found"
    assert await get_error_receipt(alice.reject(replace(request, digest="0" * 64))) == "mismatch"
    assert await get_error_receipt(alice.resolve(request, done=True)) == "mismatch"
    assert (await alice.show(parked.id)).signed == ["alice"]
    await sandbox.advance("25h")
    assert (
        await get_error_receipt(alice.reject(request))
        == await get_error_receipt(alice.show(parked.id))
        == "closed"
    )


async def test_an_invalid_id_or_an_oversized_note_is_refused_before_signing(sandbox):
    alice, parked = await sandbox.approver(), await park_payment(sandbox)
    with pytest.raises(NotFoundError):
        await alice.approve("17")
    with pytest.raises(GatelineError, match="2000"):
        await alice.reject(parked.id, "x" * 2001)
    assert await sandbox.read_records("verdicts") == []
    await alice.reject(parked.id, "\U0001f600" * 2000)


async def test_watch_yields_open_requests_and_then_each_change(sandbox):
    alice, bob, parked = (
        await sandbox.approver("alice"),
        await sandbox.approver("bob"),
        await park_payment(sandbox, 5000),
    )
    async with aclosing(alice.watch()) as events:
        assert (await anext(events)).signed == []
        await alice.approve(parked.id)
        await bob.approve(parked.id)
        assert (await anext(events)).signed == ["alice"]
        closed = await anext(events)
    assert (closed.id, closed.how, closed.by) == (parked.id, "approved", "bob")
