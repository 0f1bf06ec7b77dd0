"""Decides when the alerts that depend on more than one event fire and clear."""

from collections import defaultdict
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from gateline.core import meters
from gateline.core.call_envelope import Charge
from gateline.core.caps import format_counter_name
from gateline.core.meters import EXACT, Meter
from gateline.views import alerts
from gateline.views.alert_tracker import AlertTracker
from gateline.views.rows import RowStore

_MINUTE = 60_000


class AlertMonitor:
    def __init__(self, tracker: AlertTracker, rows: RowStore) -> None:
        self._tracker, self._rows = tracker, rows
        self.recent_refusals: dict[str, list[tuple[int, int]]] = {}
        """By agent, the time and count of its latest refusals."""

    def check_refusal_burst(self, agent: str, count: int, time: int) -> None:
        window_start = time - alerts.REFUSAL_BURST_WINDOW_MS
        previous = [entry for entry in self.recent_refusals.get(agent, ()) if entry[0] > window_start]
        refusals = self.recent_refusals[agent] = [*previous, (time, count)][-alerts.REFUSAL_BURST_THRESHOLD :]
        if sum(entry[1] for entry in refusals) >= alerts.REFUSAL_BURST_THRESHOLD:
            self._tracker.fire_alert(alerts.build_refusal_burst_condition(agent, refusals[0][0], time), time)

    def check_charge(self, charge: Charge, agent: str, time: int) -> bool:
        """Return whether `charge` leaves its budget or cap nearly spent."""
        if charge["scope"] == "rate" or not (limit := charge["max"]):
            return False
        used = EXACT.add(meters.parse_amount(charge["used"]), meters.parse_amount(charge["amount"]))
        if not alerts.is_nearly_spent(used, limit):
            return False
        counter, account = format_counter_name(charge["meter"], charge), str(charge["account"])
        if charge["scope"] == "grant":
            self._update_grant_alert(counter, account, used, limit, agent, time)
        else:
            self._tracker.fire_alert(
                alerts.build_budget_condition("tenant", counter, account, used, limit), time
            )
        return True

    def release_grant_charge(self, meter: str, grant: str, amount: str, time: int) -> None:
        subject = alerts.format_budget_subject("grant", meter, grant)
        if alert := self._tracker.get_firing_alert("budget_nearly_spent", subject):
            used = EXACT.subtract(Decimal(alert["used"]), meters.parse_amount(amount))
            if alerts.is_nearly_spent(used, alert["max"]):
                self._update_grant_alert(meter, grant, used, alert["max"], alert["agent"], time)
            else:
                self._tracker.clear_alert("budget_nearly_spent", subject, time)

    def check_operator_event(self, event: dict[str, Any], time: int) -> None:
        """A grant's alert clears when the grant expires or is revoked, and a tool's when it is enabled."""
        if event["type"] == "grant_issued" and event["budget"]:
            self._rows.put_row("grant", str(event["grant"]), int(event["expires"]))
        elif event["type"] in ("tool_disabled", "tool_enabled"):
            condition = alerts.build_disabled_tool_condition(str(event["tool"]), str(event["scope"]))
            if event["type"] == "tool_disabled":
                self._tracker.fire_alert(condition, time)
            else:
                self._tracker.clear_alert(condition.kind, condition.subject, time)
        elif event["type"] in ("grant_revoked", "agent_revoked"):
            field, name = ("account", "grant") if event["type"] == "grant_revoked" else ("agent", "agent")
            for subject, alert in self._tracker.list_firing_alerts("budget_nearly_spent"):
                if alert["scope"] == "grant" and alert.get(field) == event[name]:
                    self._tracker.clear_alert("budget_nearly_spent", subject, time)

    def check_caps(self, caps: Mapping[str, Any], usage: Mapping[tuple[str, str], Meter], now: int) -> None:
        """A cap's alert clears when its usage leaves the window, or the cap is raised or removed."""
        for subject, alert in self._tracker.list_firing_alerts("budget_nearly_spent"):
            if alert["scope"] == "tenant":
                _, counter, account = subject.split("/", 2)
                cap, meter = caps.get(counter), usage.get((counter, account))
                if cap and meter and alerts.is_nearly_spent(meter.used, cap["max"]):
                    self._tracker.fire_alert(
                        alerts.build_budget_condition("tenant", counter, account, meter.used, cap["max"]), now
                    )
                else:
                    self._tracker.clear_alert("budget_nearly_spent", subject, now)

    def check_expiring_approvals(self, now: int) -> None:
        calls_by_minute = defaultdict(list)
        for call, warning_time, expires in self._rows["parked"].values():
            if warning_time <= now < expires:
                calls_by_minute[expires - expires % _MINUTE].append((warning_time, call))
        for minute, calls in calls_by_minute.items():
            condition = alerts.build_approval_expiry_condition(minute, [call for _, call in calls])
            self._tracker.fire_alert(condition, min(calls)[0])
        for subject, _ in self._tracker.list_firing_alerts("approval_expiring"):
            if int(subject) not in calls_by_minute:
                self._tracker.clear_alert("approval_expiring", subject, now)

    def evict_expired(self, now: int) -> None:
        for grant in [grant for grant, expires in self._rows["grant"].items() if expires <= now]:
            self._rows.delete_row("grant", grant)
        self.recent_refusals = {
            agent: refusals
            for agent, refusals in self.recent_refusals.items()
            if refusals[-1][0] + alerts.REFUSAL_BURST_WINDOW_MS > now
        }

    def _update_grant_alert(
        self, meter: str, grant: str, used: Decimal, limit: str, agent: str | None, time: int
    ) -> None:
        # The views of 0.1.0 did not store when a grant expires.
        expires = self._rows["grant"].get(grant, time + 24 * 60 * _MINUTE)
        self._tracker.fire_alert(
            alerts.build_budget_condition("grant", meter, grant, used, limit, agent, expires), time
        )
