"""Notices that a policy cannot be evaluated at all, also while no call arrives."""

import asyncio
from collections.abc import Iterable

from gateline.core.policy import PolicyBundle
from gateline.engines.engines import PolicyEngines

_MIN_PROBE_INTERVAL = 4.0


class EngineMonitor:
    def __init__(self, engines: PolicyEngines) -> None:
        self._engines = engines
        self._failure: str | None = None
        self._probe_task: asyncio.Task[None] | None = None
        self._next_probe_time = 0.0

    def poll_failure(self, bundles: Iterable[PolicyBundle]) -> str | None:
        """Return the result of the last probe, and start another if that is due."""
        now = asyncio.get_running_loop().time()
        if now >= self._next_probe_time and not (self._probe_task and not self._probe_task.done()):
            self._next_probe_time = now + _MIN_PROBE_INTERVAL
            self._probe_task = asyncio.create_task(self._probe_engines(list(bundles)))
        return self._failure

    def close(self) -> None:
        if self._probe_task:
            self._probe_task.cancel()

    async def _probe_engines(self, bundles: list[PolicyBundle]) -> None:
        self._failure = await self._engines.find_failure(bundles)
