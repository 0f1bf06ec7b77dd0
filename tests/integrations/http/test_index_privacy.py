"""What approvers can learn from the call index, and what it keeps after an erasure."""

import tracemalloc
from contextlib import aclosing
from types import SimpleNamespace

import orjson
import pytest

from gateline import Auditor
from gateline.auditor.call_index.database import IndexDatabase, ParsedRecord
from gateline.core.errors import NotFoundError
from gateline.core.previews import build_preview
from gateline.integrations.console.visibility import get_call_history_for_approver
from gateline.integrations.http import indexes
from gateline.integrations.http.callers import CallerRegistry
from gateline.testing import Sandbox
from gateline.views.tenant import TenantView
from tests.deployment import wait_until
from tests.integrations.http.support import PAYMENT_POLICY, create_payment_tools
from tests.integrations.http.test_search import open_api, read_index_bytes, send_payment

CONFIRMATION_POLICY = """package gateline

decision := {"effect": "REQUIRE_APPROVAL", "confirmation": true, "approvers": input.context.approvers}
"""


@pytest.fixture(scope="module")
async def api():
    """Of five calls that need confirmation, only `confirmed` reaches approvers."""
    async with Sandbox(create_payment_tools([]), CONFIRMATION_POLICY) as sandbox:
        grant = await sandbox.grant(on_behalf_of="carol")
        approver_counts = {"unconfirmed": 1, "declined": 1, "confirmed": 1, "self": 0, "self-waiting": 0}
        calls = {
            name: await send_payment(sandbox, name, amount, grant=grant, context={"approvers": count})
            for amount, (name, count) in enumerate(approver_counts.items(), 1)
        }
        for name in ("declined", "confirmed", "self"):
            await sandbox.confirm_call(calls[name], accept=name != "declined")
        await sandbox.chain()
        async with open_api(sandbox) as opened:
            opened.sandbox, opened.ids = sandbox, {name: result.id for name, result in calls.items()}
            yield opened


async def test_an_approver_finds_a_call_only_after_its_confirmation_puts_it_to_approvers(api):
    expected = [api.ids["confirmed"]]
    assert await api.find_calls("approver") == await api.find_calls("approver", q="payee") == expected
    auditor = await api.sandbox.get_client(Auditor, "auditor")
    assert await get_call_history_for_approver(auditor, api.ids["confirmed"])
    for name in api.ids.keys() - {"confirmed"}:
        with pytest.raises(NotFoundError):
            await get_call_history_for_approver(auditor, api.ids[name])


@pytest.mark.parametrize(("role", "expected"), [("approver", 1), ("auditor", 3)])
async def test_the_number_of_waiting_calls_equals_the_calls_that_it_opens(api, role, expected):
    figure = (await api.get_json("figures", role))["totals"]["states"]["parked"]
    assert figure["value"] == len(await api.find_calls(role, **figure["filter"])) == expected


async def test_only_a_call_that_is_put_to_approvers_is_announced_or_named_by_an_alert(api):
    (view := TenantView("acme")).announces_calls = True
    events = [event for event in await api.sandbox.read_journal() if event["tenant"] == "acme"]
    view.apply_events(events, 0, events[-1]["time"], events[-1]["time"])
    assert [item["link"] for item in view.outbox.list_notifications()] == [f"#inbox/{api.ids['confirmed']}"]
    view.check_alerts(min(event["expires"] for event in events if event["type"] == "parked") - 1)
    alerts = view.alerts.list_firing_alerts("approval_expiring")
    assert [alert["calls"] for _, alert in alerts] == [[api.ids["confirmed"]]]


@pytest.mark.parametrize("path", ["figures", "figures/tools"])
async def test_an_approver_cannot_read_one_persons_activity_from_the_figures(api, path):
    response = await api.get_response(path, "approver", person="carol")
    assert response.status_code == 403 and "person" in response.json()["error"]
    assert (await api.get_response(path, person="carol")).is_success


async def test_the_index_is_deleted_when_its_auditor_credential_is_retired(tmp_path, monkeypatch):
    monkeypatch.setattr(indexes, "_FOLLOW_INTERVAL", 0.05)
    async with Sandbox(create_payment_tools([]), PAYMENT_POLICY) as sandbox:
        result = await sandbox.call("look_up", {"query": "grace"})
        await sandbox.chain()
        credential = sandbox.load_credential("auditor")
        files = {file: file.read_bytes() for file in (sandbox.data_directory / "credentials").rglob("*.json")}
        async with open_api(sandbox, tmp_path) as api:
            assert await api.find_calls(q="grace") == [result.id]
            await sandbox.operator.retire_credential(credential.id)
            for file, content in files.items():  # A server on another machine keeps its copy.
                file.write_bytes(content)
            await wait_until(lambda: not read_index_bytes(tmp_path), timeout=20)


def test_an_erasure_deletes_the_payloads_that_were_read_ahead_of_their_records(tmp_path):
    database = IndexDatabase(tmp_path / "acme.sqlite")
    payloads = [
        SimpleNamespace(offset=offset, key=f"{call}/digest".encode(), value=f"of {call}".encode())
        for offset, call in enumerate(("staged", "kept", "buffered"))
    ]
    database.add_records([], payloads[:2])
    record = {"type": "erased", "seq": 1, "time": 1, "calls": ["staged", "buffered"]}
    database.add_records([ParsedRecord(0, orjson.dumps(record), record, {})], payloads[2:])
    database.connection.close()
    content = read_index_bytes(tmp_path)
    assert [payload.value in content for payload in payloads] == [False, True, False]


def test_the_memory_of_a_preview_is_not_the_product_of_key_length_and_member_count():
    arguments = {"k" * 50_000: dict.fromkeys(map(str, range(2000)), 0)}
    tracemalloc.start()
    try:
        preview = build_preview(arguments)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10 * 2**20
    assert (preview[0], preview[-1]) == ((f"{'k' * 47}…", "0"), ("…", "1992 more"))


async def test_a_retired_auditor_credential_does_not_hide_a_valid_one(tmp_path):
    async with Sandbox(create_payment_tools([]), PAYMENT_POLICY) as sandbox:
        for name in ("first", "second"):
            credential = await sandbox.operator.issue_credential("auditor", "acme", save=False)
            credential.save(tmp_path / f"{name}.json")
        async with aclosing(CallerRegistry(tmp_path, sandbox.create_log)) as callers:
            retired, valid = callers.all_callers
            await sandbox.operator.retire_credential(retired.credential.id)
            assert await callers.find_auditor("acme") is valid
