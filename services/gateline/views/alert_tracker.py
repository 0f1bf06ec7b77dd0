"""The life cycle of one tenant's alerts: each fires once, may be updated, and clears once."""

from typing import Any, TypedDict

from gateline.core import console_links
from gateline.views.alerts import AlertCondition
from gateline.views.outbox import Outbox
from gateline.views.records import AlertKind, TenantAlert
from gateline.views.rows import RowStore

_RETENTION_MS = 86_400_000
"""How long a cleared alert stays in the snapshot."""


class _AlertRow(TypedDict):
    alert: TenantAlert
    subject: str
    clear_time: int | None


class AlertTracker:
    def __init__(self, tenant: str, rows: RowStore, outbox: Outbox) -> None:
        self._tenant, self._rows, self._outbox = tenant, rows, outbox
        self._firing_rows: dict[tuple[AlertKind, str], _AlertRow] = {}
        self.is_frozen = False
        """While a rebuild repeats events, their alerts are neither fired nor cleared again."""

    def fire_alert(self, condition: AlertCondition, time: int) -> None:
        """Fire an alert at `time`. If one is firing for this kind and subject, update it silently."""
        if self.is_frozen:
            return
        key = condition.kind, condition.subject
        if (row := self._firing_rows.get(key)) and row["clear_time"] and row["clear_time"] <= time:
            self.clear_alert(*key, row["clear_time"])
            row = None
        # A repeated event gives the same id, so its alert is not fired twice.
        alert_id = row["alert"]["id"] if row else f"{condition.kind}/{time}/{condition.subject}"
        if not row and alert_id in self._rows["alert"]:
            return
        alert: TenantAlert = {
            "id": alert_id,
            "kind": condition.kind,
            "tenant": self._tenant,
            "time": row["alert"]["time"] if row else time,
            "cleared": None,
            "message": condition.message,
            "link": row["alert"]["link"] if row else condition.link,
            **condition.details,
        }
        new_row = _AlertRow(alert=alert, subject=condition.subject, clear_time=condition.clear_time)
        if new_row != row:
            self._firing_rows[key] = new_row
            self._rows.put_row("alert", alert_id, new_row)
        if not row:
            self._outbox.add_notification("alert", alert_id, time, alert["message"], alert["link"], alert)

    def clear_alert(self, kind: AlertKind, subject: str, time: int) -> None:
        if not self.is_frozen and (row := self._firing_rows.pop((kind, subject), None)):
            alert = row["alert"] = row["alert"].copy()
            alert["cleared"] = time = max(time, alert["time"])
            self._rows.put_row("alert", alert["id"], row)
            text = f"Cleared: {alert['message']}"
            self._outbox.add_notification("all_clear", alert["id"], time, text, alert["link"], alert)

    def get_firing_alert(self, kind: AlertKind, subject: str) -> TenantAlert | None:
        row = self._firing_rows.get((kind, subject))
        return row["alert"] if row else None

    def list_firing_alerts(self, kind: AlertKind) -> list[tuple[str, TenantAlert]]:
        """Return each firing alert of `kind` with its subject."""
        return [(key[1], row["alert"]) for key, row in self._firing_rows.items() if key[0] == kind]

    def clear_expired(self, now: int) -> None:
        for key, firing_row in list(self._firing_rows.items()):
            if firing_row["clear_time"] and firing_row["clear_time"] <= now:
                self.clear_alert(*key, firing_row["clear_time"])
        for alert_id, row in list(self._rows["alert"].items()):
            if (row["alert"]["cleared"] or now) + _RETENTION_MS <= now:
                self._rows.delete_row("alert", alert_id)

    def restore_row(self, alert_id: str, stored: Any) -> None:
        alert = stored["alert"] = upgrade_alert(stored["alert"])
        self._rows["alert"][alert_id] = stored
        if alert["cleared"] is None:
            self._firing_rows[alert["kind"], stored["subject"]] = stored
        elif stored.pop("delivered", True) is False:  # 0.1.0 kept the webhook's progress in this row.
            pending_alert = alert | {"cleared": None}
            self._outbox.add_notification(
                "alert", alert_id, alert["time"], alert["message"], alert["link"], pending_alert
            )
            self._rows.changed_keys.add(("alert", alert_id))


def upgrade_alert(alert: Any) -> Any:
    """An alert that 0.1.0 stored has no link, and nothing would clear it, so it counts as cleared."""
    return {"cleared": alert["time"], "link": console_links.PIPELINE} | alert
