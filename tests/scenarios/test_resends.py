"""Identical calls without a stable key are deduplicated until the result is acknowledged."""

import asyncio
from types import SimpleNamespace

import pytest

from gateline import CALLER, SideEffect, ToolRegistry, tool
from gateline.testing import Sandbox
from gateline.tools import ToolAnnotations, ToolFailed

POLICY = """package gateline

default decision := {"effect": "ALLOW"}

decision := {"effect": "REQUIRE_APPROVAL"} if input.action.arguments.amount > 100
"""


@pytest.fixture
async def bank():
    bank = SimpleNamespace(runs=[], error=None)

    def run_payment(amount):
        bank.runs.append(amount)
        if bank.error:
            raise bank.error
        return len(bank.runs)

    options = {"capability": "bank", "side_effect": SideEffect.WRITE, "idempotency_key": CALLER}

    @tool(**options)
    async def send_payment(amount: int) -> int:
        return run_payment(amount)

    @tool(**options, annotations=ToolAnnotations(idempotent=True))
    async def set_limit(amount: int) -> int:
        return run_payment(amount)

    @tool(capability="bank", side_effect=SideEffect.READ)
    async def get_quote(amount: int) -> int:
        return run_payment(amount)

    async def send_call(amount, name="send_payment", **options):
        return await bank.sandbox.call(name, {"amount": amount}, **{"deduplicate": True} | options)

    registry = ToolRegistry([send_payment, set_limit, get_quote])
    async with Sandbox(registry, POLICY, settings={"policy": {"check_reads": True}}) as bank.sandbox:
        bank.send, bank.acknowledge = send_call, (await bank.sandbox.gateway()).acknowledge
        bank.approver = await bank.sandbox.approver()
        yield bank


async def test_an_identical_call_replays_until_the_result_is_acknowledged(bank):
    first, resend = await bank.send(5), await bank.send(5.0)
    await bank.acknowledge(resend)
    repeat = await bank.send(5)
    assert (resend.replayed, resend.output, repeat.replayed) == (True, first.output, False)
    assert bank.runs == [5, 5]


async def test_a_revoked_acknowledgment_restores_the_replay_unless_a_later_call_is_unacknowledged(bank):
    first = await bank.send(5)
    await bank.acknowledge(first)
    await bank.acknowledge(first, revoke=True)
    assert (await bank.send(5)).output == first.output
    await bank.acknowledge(first)
    second = await bank.send(5)
    await bank.acknowledge(first, revoke=True)
    assert (await bank.send(5)).output == second.output
    assert bank.runs == [5, 5]


async def test_a_late_acknowledgment_does_not_release_a_newer_call(bank):
    first = await bank.send(5)
    await bank.acknowledge(first)
    await bank.send(5)
    await bank.acknowledge(first)
    assert (await bank.send(5)).replayed


async def test_another_person_context_or_scope_makes_another_call(bank):
    other_person = await bank.sandbox.grant(on_behalf_of="ann")
    for options in ({}, {"grant": other_person}, {"context": {"desk": "eu"}}, {"deduplicate": "run-2"}):
        assert not (await bank.send(5, **options)).replayed
    assert len(bank.runs) == 4


async def test_a_resend_under_a_new_key_does_not_repeat_an_unknown_write(bank):
    bank.error = ConnectionError()
    first = await bank.send(5, idempotency_key="call-1")
    await bank.acknowledge(first)
    assert first.status == (await bank.send(5, idempotency_key="call-2")).status == "UNKNOWN"
    bank.error = None
    await bank.approver.resolve(first.approval_id, done=False)
    assert (await bank.send(5, idempotency_key="call-3")).ok
    assert bank.runs == [5, 5]


async def test_callers_that_shared_a_request_each_replay_under_their_own_key(bank):
    first, second = [await bank.send(500, idempotency_key=key) for key in "ab"]
    assert first.approval_id == second.approval_id
    await bank.sandbox.approve(first)
    await bank.acknowledge(await bank.sandbox.wait(first))
    resumed = [await bank.send(500, idempotency_key=key) for key in "ab"]
    assert [(result.status, result.replayed) for result in resumed] == [("OK", True)] * 2
    assert bank.runs == [500]


async def test_a_resend_days_after_the_run_is_stale_and_the_next_one_is_new(bank):
    await bank.sandbox.approve(await bank.send(500))
    await bank.sandbox.advance("3d")
    stale = await bank.send(500)
    assert stale.is_stale
    assert (bank.sandbox.now - stale.finished_at).days == 3
    await bank.acknowledge(stale)
    assert (await bank.send(500)).status == "APPROVAL_REQUIRED"


async def test_repeating_a_failed_write_needs_approval_and_shows_the_error(bank):
    bank.error = ToolFailed("upstream timed out")
    await bank.acknowledge(await bank.send(5))
    assert await bank.approver.pending() == []
    bank.error = None
    assert (await bank.send(6)).ok
    withdrawn = await bank.send(5)
    await (await bank.sandbox.gateway()).withdraw(withdrawn.id)
    parked = await bank.send(5)
    (request,) = await bank.approver.pending()
    assert "upstream timed out" in request.reasons[-1]
    assert bank.runs == [5, 6]
    await bank.sandbox.approve(parked)
    await bank.acknowledge(await bank.sandbox.wait(parked))
    assert (await bank.send(5)).ok
    assert bank.runs == [5, 6, 5, 5]


@pytest.mark.parametrize(("name", "delay"), [("set_limit", "1s"), ("send_payment", "25h")])
async def test_a_failed_write_repeats_without_approval_if_it_is_idempotent_or_old(bank, name, delay):
    bank.error = ToolFailed("upstream timed out")
    await bank.acknowledge(await bank.send(5, name))
    bank.error = None
    await bank.sandbox.advance(delay)
    assert (await bank.send(5, name)).ok


async def test_a_parked_read_is_found_again_and_other_reads_always_run(bank):
    parked, resend = await bank.send(500, "get_quote"), await bank.send(500, "get_quote")
    assert parked.approval_id == resend.approval_id
    await bank.sandbox.approve(parked)
    await bank.sandbox.wait_until_idle()
    assert (await bank.send(500, "get_quote")).replayed
    results = [
        *await asyncio.gather(bank.send(5, "get_quote"), bank.send(5, "get_quote")),
        await bank.send(5, "get_quote"),
    ]
    assert [result.replayed for result in results] == [False] * 3
    assert bank.runs == [500, 5, 5, 5]


async def test_a_retry_of_a_parked_read_with_another_context_joins_its_request(bank):
    parked = await bank.send(500, "get_quote", context={"step": 1})
    retry = await bank.send(500, "get_quote", context={"step": 2}, retry_of=parked.id)
    assert retry.approval_id == parked.approval_id
    other_person = await bank.sandbox.grant(on_behalf_of="ann")
    for amount, options in ((600, {}), (500, {"grant": other_person})):
        other = await bank.send(amount, "get_quote", context={"step": 2}, retry_of=parked.id, **options)
        assert other.approval_id == other.id
    await bank.sandbox.approve(parked)
    output = (await bank.sandbox.wait(parked)).output
    replay = await bank.send(500, "get_quote", context={"step": 3}, retry_of=parked.id)
    assert (replay.replayed, replay.output, bank.runs) == (True, output, [500])
    await bank.acknowledge(replay)
    assert not (await bank.send(500, "get_quote", context={"step": 4}, retry_of=parked.id)).replayed


async def test_a_caller_whose_shared_request_closed_does_not_repeat_a_later_unknown_write(bank):
    first, _ = [await bank.send(500, idempotency_key=key) for key in "ab"]
    await (await bank.sandbox.gateway()).withdraw(first.id)
    bank.error = ConnectionError()
    await bank.sandbox.approve(await bank.send(500, idempotency_key="c"))
    await bank.sandbox.wait_until_idle()
    for key in "bab":
        assert (await bank.send(500, idempotency_key=key)).status == "UNKNOWN"
    assert bank.runs == [500]


async def test_a_key_that_replayed_as_a_resend_replays_without_deduplication_too(bank):
    for key in "ab":
        await bank.send(5, idempotency_key=key)
    assert (await bank.send(5, idempotency_key="b", deduplicate=False)).replayed
    assert bank.runs == [5]
