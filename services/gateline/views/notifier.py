"""Delivers the tenants' outboxes, at least once. Each tenant's receiver has its own task and backoff."""

import asyncio
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gateline.core.errors import UnavailableError
from gateline.views.outbox import RETENTION_MS, Notification, Outbox
from gateline.views.receivers import Receiver

logger = logging.getLogger("gateline.views")

QUIET_PERIOD_MS, MAX_DIGEST_DELAY_MS = 3000, 30_000
"""A message is sent once no notification has been added for the first, or after the second at the latest."""
MIN_MESSAGE_INTERVAL_MS = 10_000
_MAX_RETRY_DELAY_MS = 60_000


@dataclass
class _DeliveryState:
    """The progress of one tenant's notifications to one receiver. Times are from the monotonic clock."""

    pending_count: int = 0
    first_added_time: int = 0
    last_added_time: int = 0
    next_attempt_time: int = 0
    failure_count: int = 0
    task: asyncio.Task[None] | None = None


class Notifier:
    def __init__(self) -> None:
        self.receivers: Mapping[str | None, Sequence[Receiver]] = {}
        """By tenant. Those under None are for every other tenant."""
        self.console_url = ""
        self._states: dict[tuple[str, str], _DeliveryState] = {}
        self._monotonic_ms = 0

    def get_receivers(self, tenant: str) -> Sequence[Receiver]:
        return self.receivers.get(tenant, self.receivers.get(None, ()))

    def has_call_receivers(self, tenant: str) -> bool:
        return any("parked" in receiver.kinds for receiver in self.get_receivers(tenant))

    def start_deliveries(
        self, outboxes: Iterable[tuple[str, Outbox]], now: int, monotonic_ms: int
    ) -> list[asyncio.Task[None]]:
        """Start and return a task for each delivery that is due. Call it about once a second."""
        self._monotonic_ms, tasks = monotonic_ms, []
        for tenant, outbox in outboxes:
            for receiver, pending in self._collect_pending(tenant, outbox, now).items():
                state = self._states.setdefault((tenant, receiver.id), _DeliveryState())
                if not state.task and self._is_due(state, receiver, len(pending)):
                    pending.sort(key=lambda item: (item["time"], item["kind"] == "all_clear"))
                    state.task = asyncio.create_task(
                        self._deliver_pending(tenant, outbox, receiver, pending, state)
                    )
                    tasks.append(state.task)
        return tasks

    def _collect_pending(self, tenant: str, outbox: Outbox, now: int) -> dict[Receiver, list[Notification]]:
        """Also deletes the notifications that have expired, or that every receiver has accepted."""
        pending: dict[Receiver, list[Notification]] = {}
        for notification in outbox.list_notifications():
            receivers = [
                receiver
                for receiver in self.get_receivers(tenant)
                if notification["kind"] in receiver.kinds and receiver.id not in notification["delivered_to"]
            ]
            if not receivers or notification["time"] + RETENTION_MS <= now:
                outbox.delete_notification(notification)
                continue
            for receiver in receivers:
                pending.setdefault(receiver, []).append(notification)
        return pending

    def _is_due(self, state: _DeliveryState, receiver: Receiver, pending_count: int) -> bool:
        now = self._monotonic_ms
        if not state.pending_count:
            state.first_added_time = now
        if pending_count > state.pending_count:
            state.last_added_time = now
        state.pending_count = pending_count
        digest_time = min(
            state.last_added_time + QUIET_PERIOD_MS, state.first_added_time + MAX_DIGEST_DELAY_MS
        )
        return now >= state.next_attempt_time and (not receiver.accepts_digests or now >= digest_time)

    async def _deliver_pending(
        self,
        tenant: str,
        outbox: Outbox,
        receiver: Receiver,
        pending: list[Notification],
        state: _DeliveryState,
    ) -> None:
        try:
            for batch in [pending] if receiver.accepts_digests else [[item] for item in pending]:
                await receiver.send_notifications(tenant, batch, self.console_url)
                for notification in batch:
                    outbox.mark_delivered(notification, receiver.id)
        except Exception as error:
            # Any other exception's message may contain the URL.
            cause = error if isinstance(error, UnavailableError) else type(error).__name__
            logger.warning("notifying %s of %s failed, and is retried: %s", receiver.setting, tenant, cause)
            delay_ms = min(1000 * 2 ** min(state.failure_count, 10), _MAX_RETRY_DELAY_MS)
            state.failure_count += 1
        else:
            delay_ms = MIN_MESSAGE_INTERVAL_MS if receiver.accepts_digests else 0
            state.pending_count = state.failure_count = 0
        state.task, state.next_attempt_time = None, self._monotonic_ms + delay_ms
