"""Tests `TenantView` on a journal that the real gates wrote."""

from unittest.mock import patch

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateline import SideEffect, ToolRefusal, ToolRegistry, tool
from gateline.core.contracts import find_violation
from gateline.testing import Sandbox
from gateline.views import alerts, snapshot
from gateline.views.tenant import DAY, HOUR, SUMMARY_ROW, TenantView, group_events_by_tenant
from tests.record_batches import pack_records

POLICY = """package gateline

default decision := {"effect": "ALLOW"}

decision := {"effect": "REQUIRE_APPROVAL"} if startswith(input.action.arguments.order, "ask")
"""
TENANTS = {"acme": {"approvers": ["alice"], "caps": {"usd": {"max": "100", "per": "1h"}}}}


@tool(capability="pay", side_effect=SideEffect.WRITE, idempotency_key=["order"], cost={"usd": "amount"})
def pay_order(order: str, amount: float) -> str:
    """Pay."""
    if order == "refuses":
        raise ToolRefusal("no")
    if order.startswith("raises"):
        raise ConnectionError
    return order


@pytest.fixture(scope="module")
async def journal():
    async with Sandbox(ToolRegistry([pay_order]), POLICY, settings={"tenants": TENANTS}) as sandbox:
        orders = {"a": 0.1, "b": 0.2, "refuses": 5, "raises": 7, "raises too": 11, "ask": 1, "ask too": 70}
        results = {
            order: await sandbox.call("pay_order", {"order": order, "amount": n})
            for order, n in orders.items()
        }
        await sandbox.call("pay_order", {"order": "a", "amount": 0.1})
        await (await sandbox.approver()).resolve(results["raises"].id, done=False)
        await sandbox.approve(results["ask too"])
        await sandbox.wait_until_idle()
        for _ in range(alerts.REFUSAL_BURST_THRESHOLD + 1):
            await sandbox.call("nothing")
        # All events get one timestamp, so that they fall in the same minute window.
        events = await sandbox.read_journal()
        return events, events[0]["time"]


def apply_journal(view, journal, start=0, stop=None):
    events, now = journal
    for offset, event in list(enumerate(events))[start:stop]:
        view.apply_events([event], offset, now, now)
    return view


def test_only_completed_calls_are_charged_and_an_unknown_outcome_keeps_its_cap_reservation(journal):
    view_snapshot = snapshot.build_snapshot(apply_journal(TenantView("acme"), journal), {})
    counts = {"calls": 28, "ran": 6, "refused": 21, "replayed": 1, "parked": 2, "failed": 1, "unknown": 2}
    assert view_snapshot["hour"]["totals"] == counts | {"spend": {"usd": "70.3"}}
    assert [(cap["used"], cap["reserved"]) for cap in view_snapshot["caps"]] == [("81.3", "11")]
    assert (view_snapshot["parked"], view_snapshot["unresolved"]) == (1, 1)
    assert [(summary["name"], summary["calls"]) for summary in view_snapshot["day"]["tools"]] == [
        (None, 21),
        ("pay_order", 7),
    ]


def test_windows_and_cap_charges_expire(journal):
    view = apply_journal(TenantView("acme"), journal)
    view.evict_expired(journal[1] + HOUR + 60_000)
    view_snapshot = snapshot.build_snapshot(view, {})
    assert (view_snapshot["hour"]["totals"]["calls"], view_snapshot["day"]["totals"]["calls"]) == (0, 28)
    assert view_snapshot["caps"][0]["used"] == "11"
    view.evict_expired(journal[1] + DAY)
    assert not view.rows["hour"]


def list_alerts(view):
    return sorted((row["alert"]["kind"], not row["alert"]["cleared"]) for row in view.rows["alert"].values())


def test_each_cause_fires_one_alert_which_clears_when_the_cause_ends(journal):
    view, now = apply_journal(TenantView("acme"), journal), journal[1]
    view.check_alerts(now)
    assert list_alerts(view) == [("budget_nearly_spent", True), ("refusal_burst", True)]
    view.evict_expired(now + 2 * HOUR)
    view.check_alerts(now + 2 * HOUR)
    assert list_alerts(view) == [("budget_nearly_spent", False), ("refusal_burst", False)]
    for _ in range(2):
        view.check_alerts(now + DAY - 60_000)
    ((_, alert),) = view.alerts.list_firing_alerts("approval_expiring")
    parked_event = next(event for event in journal[0] if event["type"] == "parked")
    assert alert["link"] == f"#inbox/{parked_event['call']}"
    rejection = parked_event | {"type": "refused", "gate": "approval", "code": "approval_rejected"}
    view.apply_events([rejection], len(journal[0]), now + DAY - 50_000, now + DAY - 50_000)
    view.check_alerts(now + DAY - 50_000)
    assert list_alerts(view)[0] == ("approval_expiring", False)
    assert (
        sorted(item["kind"] for item in view.outbox.list_notifications()) == ["alert"] * 3 + ["all_clear"] * 3
    )
    for key, value, _ in snapshot.build_records(view, {}):
        assert find_violation("view" if key == b"snapshot" else "alert", orjson.loads(value)) is None
    view.check_alerts(now + 2 * DAY)
    assert not view.rows["alert"]


@pytest.mark.parametrize(("interval_ms", "alert_count"), [(1000, 1), (4000, 0)])
def test_a_burst_is_counted_across_a_clock_minute(journal, interval_ms, alert_count):
    refusal, view = journal[0][-1], TenantView("acme")
    for offset in range(alerts.REFUSAL_BURST_THRESHOLD + 5):
        time = DAY - 12_000 + offset * interval_ms
        view.apply_events([refusal], offset, time, time)
    assert list_alerts(view) == [("refusal_burst", True)] * alert_count


@pytest.mark.parametrize("ending", ["release", "revocation", "expiry"])
async def test_the_alert_of_a_grant_clears(ending):
    async with Sandbox(ToolRegistry([pay_order]), POLICY) as sandbox:
        grant = await sandbox.grant(budget={"usd": 10}, ttl="1h")
        order = "refuses" if ending == "release" else "a"
        await sandbox.call("pay_order", {"order": order, "amount": 9}, grant=grant)
        if ending == "revocation":
            await sandbox.operator.revoke_grant(grant, tenant="acme")
        await sandbox.wait_until_idle()
        view = apply_journal(
            TenantView("acme"), (await sandbox.read_journal(), now := sandbox.log.get_time_ms())
        )
    view.check_alerts(now)
    assert list_alerts(view) == [("budget_nearly_spent", ending == "expiry")]
    view.check_alerts(now + HOUR)
    assert list_alerts(view) == [("budget_nearly_spent", False)]


def test_a_refusal_by_the_executor_counts_once(journal):
    started, finished = (next(e for e in journal[0] if e["type"] == kind) for kind in ("started", "finished"))
    vetoed = finished | {"outcome": "not_done", "code": "hook_veto"}
    hour = snapshot.build_snapshot(apply_journal(TenantView("acme"), ([started, vetoed], journal[1])), {})[
        "hour"
    ]
    assert [hour["totals"][name] for name in ("calls", "ran", "failed", "refused")] == [1, 0, 0, 1]
    assert hour["refusals"] == [{"gate": "executor", "code": "hook_veto", "count": 1}]


def test_an_alert_that_the_release_stored_counts_as_cleared():
    alert = {
        "id": "refusal_burst/0/bot",
        "kind": "refusal_burst",
        "time": 5,
        "message": "m",
        "tenant": "acme",
    }
    (view := TenantView("acme")).restore_row(("alert", alert["id"]), {"alert": alert, "delivered": False})
    assert list_alerts(view) == [("refusal_burst", False)]
    assert [notification["kind"] for notification in view.outbox.list_notifications()] == ["alert"]


@given(data=st.data())
def test_a_crash_between_any_two_row_writes_changes_no_count(journal, data):
    first, second = sorted(data.draw(st.integers(0, len(journal[0]))) for _ in range(2))
    view = apply_journal(TenantView("acme"), journal, 0, first)
    saved = {row: orjson.dumps(view.serialize_row(row)) for row in view.changed_rows}
    view.changed_rows.clear()
    apply_journal(view, journal, first, second)
    data_rows = sorted(view.changed_rows - {SUMMARY_ROW}, key=str)
    written = [row for row in data_rows if data.draw(st.booleans())]
    if written == data_rows and data.draw(st.booleans()):
        written.append(SUMMARY_ROW)
    saved |= {row: orjson.dumps(view.serialize_row(row)) for row in written}
    restored = TenantView("acme")
    for row, value in saved.items():
        if value != b"null":
            restored.restore_row(row, orjson.loads(value))
    expected = snapshot.build_snapshot(apply_journal(TenantView("acme"), journal), {})
    assert snapshot.build_snapshot(apply_journal(restored, journal), {}) == expected


def generate_mutations(value):
    """Yield copies of `value` in which one member, at any depth, is missing or invalid."""
    if isinstance(value, dict):
        for name, member in value.items():
            yield {other: other_member for other, other_member in value.items() if other != name}
            for mutation in (None, 99, "NaN", "nobody/else", {"a": 1}, [[]], *generate_mutations(member)):
                yield value | {name: mutation}
    elif isinstance(value, list):
        yield from ([mutation] for item in value for mutation in generate_mutations(item))


def test_a_malformed_event_neither_stops_aggregation_nor_corrupts_saved_rows(journal):
    events, now = journal
    first_indexes = {event["type"]: index for index, event in reversed(list(enumerate(events)))}
    for index in (
        first_indexes[kind] for kind in ("tenant_created", "started", "finished", "parked", "refused")
    ):
        for mutation in generate_mutations(events[index]):
            view = TenantView("acme")
            ((_, record, _),) = pack_records([mutation, *events[index + 1 :]])
            events_by_tenant = group_events_by_tenant(record)
            assert events_by_tenant.keys() <= {"acme", "globex", "99"}
            view.apply_events(events_by_tenant["acme"], 0, now, now)
            view.check_alerts(now + DAY - 60_000)
            restored = TenantView("acme")
            for row in view.changed_rows:
                if (stored := view.serialize_row(row)) is not None:
                    restored.restore_row(row, orjson.loads(orjson.dumps(stored)))
            restored.evict_expired(now)
            view_snapshot = orjson.loads(snapshot.build_records(restored, {})[-1][1])
            assert view_snapshot["day"]["totals"]["refused"] >= alerts.REFUSAL_BURST_THRESHOLD, mutation


@pytest.mark.parametrize("fields", [{}, {"contradicts": True}])
def test_only_a_postscript_that_contradicts_its_resolution_fires_an_alert(journal, fields):
    events, now = journal
    late_result = next(e for e in events if e["type"] == "resolved") | {
        "type": "postscript",
        "outcome": "done",
    }
    view = apply_journal(TenantView("acme"), ([late_result | fields], now))
    fired_calls = [alert["calls"] for _, alert in view.alerts.list_firing_alerts("outcome_contradicted")]
    assert fired_calls == [[late_result["call"]]] * len(fields)


def test_an_outcome_that_is_being_reconciled_is_announced_only_when_a_person_is_asked(journal):
    events, now = journal
    unknown = next(event for event in events if event.get("outcome") == "unknown")
    view = TenantView("acme")
    view.announces_calls = True
    with patch.object(view.outbox, "add_notification") as add_notification:
        view.apply_events([unknown | {"reconciling": True}], 0, now, now)
        assert add_notification.call_count == 0
        view.apply_events([unknown | {"type": "reconciliation", "escalated": True}], 1, now, now)
        assert add_notification.call_count == 1
