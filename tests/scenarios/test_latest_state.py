"""Each call id returns the call's latest state through `wait`, the auditor, HTTP and the console."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest

from gateline import CALLER, NotFoundError, SideEffect, tool
from gateline.core import ids
from gateline.integrations.console import formatting
from gateline.testing import Sandbox
from tests.auditor.bank import RULES, Bank, build_payment, connect_auditor
from tests.deployment import wait_until
from tests.integrations.http.support import build_auth_headers, serve_http_api

OTHER_CONTEXT = {"channel": "phone"}


@pytest.fixture
async def app():
    release_event = asyncio.Event()

    @tool(capability="slow", side_effect=SideEffect.WRITE, idempotency_key=CALLER, timeout=0.01)
    async def finish_late() -> str:
        await release_event.wait()
        return "late output"

    registry = Bank().registry
    registry.add(finish_late)
    async with (
        Sandbox(registry, RULES) as sandbox,
        serve_http_api(sandbox) as url,
        httpx.AsyncClient(base_url=url, timeout=60, trust_env=False) as client,
    ):
        yield SimpleNamespace(sandbox=sandbox, client=client, release_event=release_event)


async def assert_state(app, calls, status, code=None):
    sandbox = app.sandbox
    for call in calls:
        result = await sandbox.wait(call)
        call_summary = formatting.format_call_history(await (await connect_auditor(sandbox)).show(call.id))
        states = [result.to_json(), call_summary]
        for path, role in (("/v1/calls/", "harness"), ("/v1/audit/calls/", "auditor")):
            response = await app.client.get(
                path + call.id, headers=build_auth_headers(sandbox.load_credential(role))
            )
            states.append(response.json())
        assert [(state["status"], state["code"]) for state in states] == [(status, code)] * 4


async def approve_twice(sandbox, parked):
    for approver in ("alice", "bob"):
        await sandbox.approve(parked, approver)


@pytest.mark.parametrize(
    ("done", "status", "code"), [(True, "OK", None), (False, "ERROR", "outcome_not_done")]
)
async def test_resolved_outcome_shows_under_the_original_id_and_its_retries(app, done, status, code):
    sandbox, arguments = app.sandbox, build_payment("A", memo="fail")
    calls = [await sandbox.call("pay", arguments, context=context) for context in ({}, {}, OTHER_CONTEXT)]
    await assert_state(app, calls, "UNKNOWN", "outcome_unknown")
    gateway = await sandbox.gateway()
    assert [(await gateway.wait(call.id)).status for call in calls] == ["UNKNOWN"] * 3
    await (await sandbox.approver()).resolve(calls[0].approval_id, done=done)
    await assert_state(app, calls, status, code)
    assert [(await gateway.wait(call.id)).approval_id for call in calls] == [None] * 3


async def test_late_output_reaches_a_retry_but_not_a_call_with_another_context(app):
    sandbox = app.sandbox
    calls = [
        await sandbox.call("finish_late", idempotency_key="k", context=context)
        for context in ({}, {}, OTHER_CONTEXT)
    ]
    assert [call.status for call in calls] == ["UNKNOWN"] * 3
    app.release_event.set()

    async def has_succeeded():
        return (await sandbox.wait(calls[0])).ok

    await wait_until(has_succeeded)
    await assert_state(app, calls, "OK")
    results = [(await sandbox.wait(call)).to_json() for call in calls]
    assert [(r["output"], r["replayed"]) for r in results] == [
        ("late output", False),
        ("late output", True),
        (None, True),
    ]


@pytest.mark.parametrize("is_approved", [True, False])
async def test_retries_of_a_parked_call_end_when_it_does(app, is_approved):
    sandbox = app.sandbox
    calls = [await sandbox.call("pay", build_payment("A", 500), context=c) for c in ({}, {}, OTHER_CONTEXT)]
    await assert_state(app, calls, "APPROVAL_REQUIRED")
    wait_task = asyncio.create_task((await sandbox.gateway()).wait(calls[2].id))
    if is_approved:
        await approve_twice(sandbox, calls[0])
        await assert_state(app, calls, "OK")
    else:
        await sandbox.reject(calls[0], note="private note")
        await assert_state(app, calls, "DENIED", "approval_rejected")
    joined, status_only = await sandbox.wait(calls[1]), await wait_task
    assert joined.output or joined.detail
    assert (status_only.status, status_only.output, status_only.detail) == (joined.status, None, None)


async def test_call_with_another_context_can_neither_see_nor_withdraw_the_request(app):
    sandbox = app.sandbox
    parked = await sandbox.call("pay", build_payment("A", 500))
    other = await sandbox.call("pay", build_payment("A", 500), context=OTHER_CONTEXT)
    result = await sandbox.wait(other)
    assert (result.status, result.approval_id, result.detail) == ("APPROVAL_REQUIRED", None, None)
    with pytest.raises(NotFoundError):
        await (await sandbox.gateway()).withdraw(other.id)
    assert [request.id for request in await (await sandbox.approver()).pending()] == [parked.id]


async def test_replay_follows_its_own_original_when_a_harness_reused_that_id(app):
    sandbox = app.sandbox
    call_id = ids.generate_id(sandbox.log.get_time_ms())
    await sandbox.call("look_up", {"query": "private"}, call_id=call_id)
    await sandbox.call("pay", build_payment("A", memo="fail"), call_id=call_id)
    retry = await sandbox.call("pay", build_payment("A", memo="fail"))
    await assert_state(app, [retry], "UNKNOWN", "outcome_unknown")
