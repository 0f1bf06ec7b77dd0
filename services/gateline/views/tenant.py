"""Aggregates one tenant's journal events into rows. It does not depend on Faust or Kafka.

Rows are saved individually, and a crash can occur between any two writes. So each window stores the offset
of the last journal record that it includes, and `SUMMARY_ROW`, which holds the resume offset, is saved last.
"""

import logging
from collections import defaultdict
from functools import lru_cache
from operator import itemgetter
from typing import Any

from gateline.core import console_links, meters
from gateline.core.approver_requests import is_approval_request, is_outcome_request
from gateline.core.call_envelope import Outcome
from gateline.core.caps import format_counter_name, get_meter_name, iterate_caps
from gateline.core.meters import Meter
from gateline.core.names import is_name
from gateline.core.refusals import get_refusing_gate
from gateline.stream import record_batch
from gateline.views import alerts
from gateline.views.alert_monitor import AlertMonitor
from gateline.views.alert_tracker import AlertTracker
from gateline.views.counters import Counters
from gateline.views.outbox import Outbox
from gateline.views.records import ReconcilingCall
from gateline.views.rows import RowKey, RowStore

logger = logging.getLogger("gateline.views")

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000
WINDOWS = {"minute": (MINUTE, HOUR), "hour": (HOUR, DAY)}
"""By window kind: its length, and its retention measured from its start, in milliseconds."""

SUMMARY_ROW: RowKey = ("standing", "")
ANNOUNCED_ROW: RowKey = ("announced", "")
"""Written by a rebuild: the time of the last event that had been applied before it."""

_MEASURE_OF_EVENT = {"replayed": "replayed", "joined": "replayed", "parked": "parked"}
_OUTCOME_EVENT_TYPES = ("finished", "late", "resolved")
_get_reservation_fields = itemgetter("account", "amount", "per", "tz")
_compute_expiry_time = lru_cache(maxsize=64)(meters.compute_expiry_time)
"""All events of a journal record have one time, so they share a few results."""


def group_events_by_tenant(record: bytes | None) -> dict[str, list[dict[str, Any]]]:
    """Group a journal record's events. Those without a valid tenant are the audit stage's dead letters."""
    events = defaultdict(list)
    for event in record_batch.iter_valid_messages(record):
        events[str(event.get("tenant") or "")].append(event)
    return {tenant: tenant_events for tenant, tenant_events in events.items() if is_name("tenant", tenant)}


class TenantView:
    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.through, self.time = -1, 0
        self.caps: dict[str, Any] = {}
        self.meters: dict[tuple[str, str], Meter] = {}
        self.running: dict[str, Any] = {}
        """The cost and the cap charges of calls that have started and have no known outcome."""
        self.grant_charges: dict[str, list[tuple[str, str, str]]] = {}
        """The meter, grant and amount of those calls' charges on budgets that are nearly spent."""
        self.rows = RowStore()
        self.outbox = Outbox(self.rows)
        self.alerts = AlertTracker(tenant, self.rows, self.outbox)
        self._monitor = AlertMonitor(self.alerts, self.rows)
        self.announces_calls = False
        """Whether parked calls and unknown outcomes are added to `outbox`."""

    @property
    def changed_rows(self) -> set[RowKey]:
        return self.rows.changed_keys

    def apply_events(self, events: list[dict[str, Any]], offset: int, time: int, now: int) -> None:
        """Apply this tenant's `events` from the journal record at `offset`, which was appended at `time`."""
        if offset <= self.through:
            return
        counters = Counters()
        is_announced = self.alerts.is_frozen = time <= self.rows["announced"].get("", -1)
        for event in events:
            try:
                if "ref" in event and "call" in event:
                    self._count_event(event, counters, time)
                    if not is_announced:
                        self._announce_event(event, time)
                elif "caps" in event:
                    for _, cap in iterate_caps(event["caps"]):
                        meters.parse_amount(cap["max"])
                    self.caps = {
                        format_counter_name(meter, cap): {
                            name: cap[name] for name in ("max", "per", "tz", "by")
                        }
                        for meter, cap in iterate_caps(event["caps"])
                    }
                else:
                    self._monitor.check_operator_event(event, time)
            except Exception:
                logger.warning("a malformed event at offset %d of the journal is not counted", offset)
        self.through, self.time = offset, time
        self.changed_rows.add(SUMMARY_ROW)
        for kind, (length, retention) in WINDOWS.items():
            if counters and (start := time - time % length) + retention > now:
                window = self.rows[kind].setdefault(start, Counters())
                if window.last_offset < offset:
                    window.merge_counters(counters)
                    window.last_offset = offset
                self.changed_rows.add((kind, start))
        self.alerts.is_frozen = False

    def evict_expired(self, now: int) -> None:
        """Delete the windows and cap charges that have expired at `now`."""
        for kind, (_, retention) in WINDOWS.items():
            for start in [start for start in self.rows[kind] if start + retention <= now]:
                self.rows.delete_row(kind, start)
        for key, meter in list(self.meters.items()):
            previous_usage = meter.used
            meter.advance_time(now)
            if not meter.used and not meter.reservation_count:
                del self.meters[key]
            if meter.used != previous_usage:
                self.changed_rows.add(SUMMARY_ROW)

    def check_alerts(self, now: int) -> None:
        """Fire and clear the alerts that depend on the time. The view must have caught up."""
        self._monitor.check_expiring_approvals(now)
        self._monitor.check_caps(self.caps, self.meters, now)
        self._monitor.evict_expired(now)
        self.alerts.clear_expired(now)

    def serialize_row(self, row: RowKey) -> Any:
        """Return `row` as JSON values, or None if it has been deleted."""
        if row == SUMMARY_ROW:
            names = ("through", "time", "caps", "running", "grant_charges")
            return {name: vars(self)[name] for name in names} | {
                "meters": [(key, meter.to_json()) for key, meter in self.meters.items()],
                "recent_refusals": self._monitor.recent_refusals,
            }
        value = self.rows[row[0]].get(row[1])
        return value.to_json() if isinstance(value, Counters) else value

    def restore_row(self, row: RowKey, stored: Any) -> None:
        if row == SUMMARY_ROW:
            self._monitor.recent_refusals = stored.pop("recent_refusals", {})
            meter_states = {tuple(key): Meter.from_json(meter) for key, meter in stored["meters"]}
            vars(self).update(stored, meters=meter_states)
        elif row[0] == "alert":
            self.alerts.restore_row(row[1], stored)
        else:
            self.rows[row[0]][row[1]] = Counters.from_json(stored) if row[0] in WINDOWS else stored

    def _count_event(self, event: dict[str, Any], counters: Counters, time: int) -> None:
        """Validates or stringifies each value before storing it, since a bad stored value is permanent."""
        kind, ref = event["type"], str(event["ref"])
        agent, tool = str(event["agent"] or ""), str(event["tool"] or "")
        if kind == "finished" and "reconciling" in event:
            call = ReconcilingCall(id=str(event["call"]), agent=agent, tool=tool, since=time)
            self.rows.put_row("reconciling", ref, call)
        elif "escalated" in event or event.get("outcome", Outcome.UNKNOWN) != Outcome.UNKNOWN:
            self.rows.delete_row("reconciling", ref)
        if gate := get_refusing_gate(event):
            count = max(int(event.get("count", 1)), 1)
            counters.counts[agent, tool, "refused"] += count
            counters.refusals[gate, str(event["code"])] += count
            self.rows.delete_row("parked", ref)
            self._settle_charges(ref, False, time, function_ran="function_ran" in event)
            self._monitor.check_refusal_burst(agent, count, time)
        elif kind == "started":
            self.rows.delete_row("parked", ref)
            if event["attempt"] == 1:
                self._reserve_charges(ref, event, time)
        elif kind in _OUTCOME_EVENT_TYPES:
            is_unknown = event["outcome"] == Outcome.UNKNOWN
            if kind == "finished":
                counters.counts[agent, tool, "ran"] += 1
                if event["code"]:
                    counters.counts[agent, tool, "unknown" if is_unknown else "failed"] += 1
            if is_unknown:
                self.rows.put_row("unresolved", ref, True)
            else:
                self.rows.delete_row("unresolved", ref)
                is_charged = event["outcome"] != Outcome.NOT_DONE
                spent = self._settle_charges(ref, is_charged, time, function_ran="function_ran" in event)
                for meter, amount in spent.items():
                    counters.add_spend((agent, tool, meter), meters.parse_amount(amount))
        elif kind == "confirmation" and is_approval_request(event) and ref in self.rows["parked"]:
            call, _, expires = self.rows["parked"][ref]
            self.rows.put_row("parked", ref, [call, alerts.compute_warning_time(time, expires), expires])
        elif measure := _MEASURE_OF_EVENT.get(kind):
            counters.counts[agent, tool, measure] += 1
            if kind == "parked":
                expires = event["expires"]
                warning_time = alerts.compute_warning_time(time, expires)
                if not is_approval_request(event):
                    warning_time = expires  # No alert names a call that approvers cannot see.
                self.rows.put_row("parked", ref, [str(event["call"]), warning_time, expires])
            else:
                self.rows.delete_row("parked", ref)

    def _announce_event(self, event: dict[str, Any], time: int) -> None:
        kind = event["type"]
        if (rule := alerts.EVENT_RULES.get(kind)) and (condition := rule(event, time)):
            self.alerts.fire_alert(condition, time)
        if self.announces_calls and (is_approval_request(event) or is_outcome_request(event)):
            call, subject = f"A call of agent {event['agent']} to {event['tool']}", f"{event['ref']}/{time}"
            link = console_links.format_request_link(event["call"])
            if is_approval_request(event):
                self.outbox.add_notification("parked", subject, time, f"{call} needs approval.", link)
            else:
                text = f"{call} has an unknown outcome."
                self.outbox.add_notification("outcome_unknown", subject, time, text, link)

    def _reserve_charges(self, ref: str, event: dict[str, Any], time: int) -> None:
        reservations = []
        for charge in event["charges"]:
            if self._monitor.check_charge(charge, str(event["agent"]), time) and charge["scope"] == "grant":
                grant_charge = charge["meter"], charge["account"], charge["amount"]
                self.grant_charges.setdefault(ref, []).append(grant_charge)
            if charge["scope"] == "tenant":
                amount = meters.parse_amount(charge["amount"])
                reservation = format_counter_name(charge["meter"], charge), *_get_reservation_fields(charge)
                reservations.append(reservation)
                if (meter_state := self.meters.get(key := (reservation[0], reservation[1]))) is None:
                    meter_state = self.meters[key] = Meter()
                meter_state.reserve_amount(amount)
        cost = {meter: amount for meter, amount in (event["cost"] or {}).items() if meter != "calls"}
        if cost or reservations:
            self.running[ref] = cost, reservations

    def _settle_charges(
        self, ref: str, is_charged: bool, time: int, *, function_ran: bool = False
    ) -> dict[str, str]:
        """Settle or release the reservations of `ref` as the budget gate does. Return the charged cost."""
        cost, reservations = self.running.pop(ref, ({}, ()))
        for meter, account, amount, per, tz in reservations:
            if is_charged or (function_ran and get_meter_name(meter) == "calls"):
                self.meters[meter, account].settle_amount(
                    meters.parse_amount(amount), _compute_expiry_time(time, per, tz)
                )
            else:
                self.meters[meter, account].release_amount(meters.parse_amount(amount))
        for meter, grant, amount in self.grant_charges.pop(ref, ()):
            if not (is_charged or (function_ran and meter == "calls")):
                self._monitor.release_grant_charge(meter, grant, amount, time)
        return cost if is_charged else {}
