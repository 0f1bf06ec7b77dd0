"""Sliding-window flow control between stages, which otherwise cannot see how far their consumers lag."""

from dataclasses import dataclass

PROBE_TIMEOUT_MS = 5000
"""After this long a probe counts as returned, so that a lost one cannot stall the sender."""
_MAX_PAUSE_MS = 1000


@dataclass(slots=True)
class FlowWindow:
    """Counts the bytes that were sent and may be unprocessed. A probe follows them, and returns as a receipt.

    It is kept only in memory: a restart lets the sender exceed its limit once.
    """

    sent: int = 0
    resume_time: int = 0
    _probed: int = 0
    _acknowledged: int = 0
    _probe_time: int = 0

    def has_capacity(self, limit: int, now: int) -> bool:
        if self.sent - self._acknowledged >= limit and abs(now - self._probe_time) >= PROBE_TIMEOUT_MS:
            self._acknowledged = self._probed
        return self.sent - self._acknowledged < limit and not self.is_paused(now)

    def is_paused(self, now: int) -> bool:
        return 0 < self.resume_time - now <= _MAX_PAUSE_MS  # It is more if the clock was set back.

    def pause_sending(self, now: int) -> None:
        """Pause for as long as the last probe took. A large message in flight slows all others."""
        self.resume_time = now + min(now - self._probe_time, _MAX_PAUSE_MS)

    def start_probe(self, limit: int, now: int) -> int | None:
        """Return the position for a probe to carry, or None until half of `limit` is sent since the last."""
        if (self.sent - self._probed) * 2 < limit:
            return None
        self._probed, self._probe_time = self.sent, now
        return self.sent

    def acknowledge_probe(self, position: int) -> None:
        if self._acknowledged < position <= self._probed:  # A greater one is from before a restart.
            self._acknowledged = position
