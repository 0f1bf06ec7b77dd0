"""A tenant's undelivered notifications. They are rows of its view, so they survive a restart."""

from typing import Literal, NotRequired, TypedDict

from gateline.views.records import TenantAlert
from gateline.views.rows import RowStore

RETENTION_MS = 86_400_000

type NotificationKind = Literal["parked", "outcome_unknown", "alert", "all_clear"]


class Notification(TypedDict):
    id: str
    kind: NotificationKind
    time: int
    text: str
    link: str
    alert: NotRequired[TenantAlert]
    delivered_to: list[str]
    """The ids of the receivers that have accepted it."""


class Outbox:
    def __init__(self, rows: RowStore) -> None:
        self._rows = rows

    def add_notification(
        self,
        kind: NotificationKind,
        subject: str,
        time: int,
        text: str,
        link: str,
        alert: TenantAlert | None = None,
    ) -> None:
        """Adding the same `kind` and `subject` again, as happens after a crash, changes nothing."""
        if (name := f"{kind}/{subject}") not in self._rows["notification"]:
            notification = Notification(id=name, kind=kind, time=time, text=text, link=link, delivered_to=[])
            if alert:
                notification["alert"] = alert
            self._rows.put_row("notification", name, notification)

    def list_notifications(self) -> list[Notification]:
        return list(self._rows["notification"].values())

    def mark_delivered(self, notification: Notification, receiver_id: str) -> None:
        notification["delivered_to"].append(receiver_id)
        self._rows.changed_keys.add(("notification", notification["id"]))

    def delete_notification(self, notification: Notification) -> None:
        self._rows.delete_row("notification", notification["id"])
