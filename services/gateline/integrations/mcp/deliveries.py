"""Acknowledges to the idempotency gate the results that were delivered to the client."""

import asyncio
import logging
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any

from cachetools import FIFOCache

from gateline.client.gateway import Gateway
from gateline.client.result import Result
from gateline.integrations.mcp.legacy_keys import LegacyKey

logger = logging.getLogger("gateline.mcp")

_MAX_DELIVERIES = 10_000
_ACKNOWLEDGMENT_LINGER = 0.005
"""Seconds. A call that follows immediately shares the acknowledgment's write instead of waiting for it."""

type RequestKey = tuple[str, object]
"""A session's id, and a request's id in that session."""


class DeliveryTracker:
    """Acknowledges in the background: a crash between acknowledgment and response would allow a second run.

    Each task queues its record in its first step, so the record precedes this client's next call.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._delivered: FIFOCache[RequestKey, tuple[Result, LegacyKey | None]] = FIFOCache(_MAX_DELIVERIES)
        self._tasks: set[asyncio.Task[None]] = set()

    def record_delivery(
        self, request_key: RequestKey | None, result: Result, legacy_key: LegacyKey | None
    ) -> None:
        if legacy_key:
            legacy_key.delete_row()
        if request_key:
            self._delivered[request_key] = replace(result, output=None, detail=None), legacy_key
        self._start_task(self._gateway.acknowledge(result, linger=_ACKNOWLEDGMENT_LINGER))

    def revoke_delivery(self, request_key: RequestKey) -> None:
        """Revokes the acknowledgment of a response that the client discarded by cancelling the request."""
        if delivery := self._delivered.pop(request_key, None):
            result, legacy_key = delivery
            if legacy_key:
                legacy_key.restore_row()
            self._start_task(self._gateway.acknowledge(result, revoke=True))

    async def flush_acknowledgments(self, timeout: float) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)

    def _start_task(self, acknowledgment: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(acknowledgment))
        task.add_done_callback(self._finish_task)

    def _finish_task(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.warning("failed to write an acknowledgment: %s", error)
