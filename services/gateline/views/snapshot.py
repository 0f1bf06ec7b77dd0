"""Builds the records of `views.<tenant>`: one per changed alert, then one snapshot of the whole view."""

import heapq
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import orjson

from gateline.core import meters
from gateline.core.caps import get_meter_name
from gateline.core.contracts import FORMAT_VERSION
from gateline.stream.log import OutgoingRecord
from gateline.views.counters import Counters
from gateline.views.records import (
    MAX_ACCOUNTS_PER_CAP,
    AlertRecord,
    CallSummary,
    CapUsage,
    NamedSummary,
    PeriodSummary,
    SnapshotRecord,
    TenantAlert,
    ViewSnapshot,
)
from gateline.views.tenant import TenantView

_MAX_LIST_LENGTH = 50


type Reservations = Mapping[tuple[str, str], Decimal]
"""What the budget gate has reserved on one tenant's caps, by meter and account."""


def build_records(
    view: TenantView, lag: Mapping[str, int], reservations: Reservations | None = None
) -> list[OutgoingRecord]:
    records: list[OutgoingRecord] = []
    for kind, name in view.changed_rows:
        if kind != "alert" or not (row := view.rows["alert"].get(name)):
            continue
        alert: TenantAlert = row["alert"]
        alert_record: AlertRecord = {"v": FORMAT_VERSION, **alert}
        records.append((f"alert/{alert['id']}".encode(), orjson.dumps(alert_record), ()))
    snapshot: SnapshotRecord = {"v": FORMAT_VERSION, **build_snapshot(view, lag, reservations)}
    return [*records, (b"snapshot", orjson.dumps(snapshot), ())]


def build_snapshot(
    view: TenantView, lag: Mapping[str, int], reservations: Reservations | None = None
) -> ViewSnapshot:
    alerts = (row["alert"] for row in view.rows["alert"].values())
    return {
        "tenant": view.tenant,
        "time": view.time,
        "hour": _summarize_period(view.rows["minute"]),
        "day": _summarize_period(view.rows["hour"]),
        "caps": [
            usage
            for meter, cap in view.caps.items()
            for usage in _summarize_cap(view, meter, cap, reservations or {})
        ],
        "parked": len(view.rows["parked"]),
        "unresolved": len(view.rows["unresolved"]),
        "reconciling": heapq.nsmallest(
            _MAX_LIST_LENGTH, view.rows["reconciling"].values(), key=lambda call: call["since"]
        ),
        "lag": dict(lag),
        "alerts": heapq.nlargest(_MAX_LIST_LENGTH, alerts, key=get_alert_order),
    }


def get_alert_order(alert: TenantAlert) -> tuple[bool, int, str]:
    """In descending order, firing alerts come first, and then the newest."""
    return alert["cleared"] is None, alert["time"], alert["id"]


def _summarize_period(windows: Mapping[int, Counters]) -> PeriodSummary:
    total = Counters()
    for window in windows.values():
        total.merge_counters(window)
    return {
        "totals": total.get_totals(),
        "windows": [{"start": start, **windows[start].get_totals()} for start in sorted(windows)],
        "agents": _select_most_called(total.group_by(0)),
        "tools": _select_most_called(total.group_by(1)),
        "refusals": [
            {"gate": gate, "code": code, "count": count}
            for (gate, code), count in sorted(total.refusals.items(), key=lambda item: (-item[1], item[0]))
        ],
    }


def _select_most_called(summaries: Mapping[str, CallSummary]) -> list[NamedSummary]:
    top_names = heapq.nlargest(_MAX_LIST_LENGTH, summaries, key=lambda name: summaries[name]["calls"])
    return [{"name": name or None, **summaries[name]} for name in top_names]


def _summarize_cap(
    view: TenantView, meter: str, cap: dict[str, Any], reservations: Reservations
) -> list[CapUsage]:
    """Return the usage of `cap`. If it is split by account, list the accounts with the highest usage."""
    used: dict[str, Decimal] = {}
    reserved: dict[str, Decimal] = {}
    for name, account in dict.fromkeys([*view.meters, *reservations]):
        if name == meter and (cap["by"] or not account):
            state = view.meters.get((name, account)) or meters.Meter()
            started = state.compute_reserved()
            # The gate's report is up to a second old, and includes the calls that have started.
            reserved[account] = max(started, reservations.get((name, account), meters.ZERO))
            used[account] = meters.EXACT.add(meters.EXACT.subtract(state.used, started), reserved[account])
    used = used or {"": meters.ZERO}
    return [
        CapUsage(
            meter=get_meter_name(meter),
            account=account or None,
            used=meters.format_amount(used[account]),
            reserved=meters.format_amount(reserved.get(account, meters.ZERO)),
            max=cap["max"],
            per=cap["per"],
            tz=cap["tz"],
            by=cap["by"],
        )
        for account in heapq.nlargest(MAX_ACCOUNTS_PER_CAP, used, key=used.__getitem__)
    ]
