"""The rate limiter for `ToolRegistry.call`. In the gateway, the budget gate enforces rate limits instead."""

import threading
from collections import deque
from contextlib import suppress
from time import monotonic

from gateline.tools.definition import ToolRateLimit


class SlidingWindowRateLimiter:
    def __init__(self, limit: ToolRateLimit) -> None:
        self.limit = limit
        self._timestamps: deque[float] = deque()
        self._lock = threading.Lock()

    def try_acquire(self) -> float | None:
        """Records a call and returns its timestamp, or returns None if `limit.max_calls` is reached."""
        with self._lock:
            now = monotonic()
            while self._timestamps and now - self._timestamps[0] >= self.limit.window_seconds:
                self._timestamps.popleft()
            if len(self._timestamps) >= self.limit.max_calls:
                return None
            self._timestamps.append(now)
            return now

    def release_permit(self, acquired_at: float) -> None:
        with self._lock, suppress(ValueError):  # The timestamp may have expired.
            self._timestamps.remove(acquired_at)
