"""A stage's clock: the broker's time, sampled at each commit and extrapolated between commits."""

from collections.abc import Iterable
from typing import TypedDict

from gateline.core.stage_field_types import Time
from gateline.stream.log import Log
from gateline.stream.tables import ControlTables

MAX_SKEW = 60_000
"""Milliseconds by which two clocks may differ before one of them counts as wrong."""

EPOCH_INTERVAL = 60_000
"""A grant's epoch includes a control record that was written at most this many milliseconds before it."""

_MAX_CORRECTION_COUNT = 16
_MAX_SAMPLE_LATENCY_MS = 500
_MIN_RETENTION_MS = 86_400_000


class ClockCorrection(TypedDict):
    """Records that the broker's clock was set back by more than `MAX_SKEW`."""

    peak: Time
    """The stage's time just before it went back."""
    time: Time
    """The broker's time that it went back to."""
    cutoff: Time
    """When the stage last read the wrong time, on the corrected clock."""
    epoch: int
    """The control topic's epoch at the correction. Only a grant issued later has a higher epoch."""


def is_epoch_recent(advanced_at: tuple[int, int] | None, now: tuple[int, int]) -> bool:
    """Each pair has a wall-clock and a monotonic time, since the wall clock may have jumped in between."""
    return advanced_at is not None and all(
        abs(current - earlier) < EPOCH_INTERVAL for current, earlier in zip(now, advanced_at, strict=True)
    )


def select_active_corrections(corrections: Iterable[ClockCorrection], now: int) -> list[ClockCorrection]:
    """Return the corrections whose `peak` is after `now`, or that are recent enough to report."""
    return [entry for entry in corrections if now <= max(entry["peak"], entry["time"] + _MIN_RETENTION_MS)]


class StageClock:
    """Follows the broker's time forward immediately, and backward only by recording a `ClockCorrection`."""

    def __init__(self, log: Log, tables: ControlTables) -> None:
        self._tables = tables
        self.corrections: list[ClockCorrection] = []
        self._log = log
        self._latest_time = 0
        self._broker_clock_offset: int | None = None
        """The broker's time minus the monotonic time."""
        self._last_commit_time: int | None = None
        """The monotonic time of the last commit."""

    def restore_from_position(self, time: int, corrections: list[ClockCorrection]) -> None:
        self._latest_time = max(self._latest_time, time)
        self.corrections, self._last_commit_time = corrections, None

    def get_time(self) -> int:
        if self._broker_clock_offset is not None:
            self._latest_time = max(
                self._latest_time, self._log.get_monotonic_ms() + self._broker_clock_offset
            )
        return self._latest_time

    def observe_input(self, timestamp: int) -> bool:
        """Advance to `timestamp`, or return False if it differs from this clock by more than `MAX_SKEW`.

        In that case only a commit can show which of the two is stale.
        """
        if abs(timestamp - self.get_time()) > MAX_SKEW:
            return False
        self._latest_time = max(self._latest_time, timestamp)
        return True

    async def observe_commit(self, timestamp: int, start_time: int) -> bool:
        """Sample the `timestamp` of a write begun at the monotonic `start_time`. True if time went back."""
        end_time, now = self._log.get_monotonic_ms(), self.get_time()
        duration = end_time - start_time
        is_correction = timestamp < now - duration - MAX_SKEW
        if is_correction:
            elapsed = 0 if self._last_commit_time is None else start_time - self._last_commit_time
            epoch = await self._tables.fetch_epoch()
            correction = ClockCorrection(peak=now, time=timestamp, cutoff=timestamp - elapsed, epoch=epoch)
            # Kept after `peak` has passed, since a grant that was issued then can have any ttl.
            self.corrections = [*self.corrections, correction][-_MAX_CORRECTION_COUNT:]
            self._latest_time = timestamp
        # A slow write, or a pause in this process, gives an inaccurate sample of the broker's clock.
        if (
            self._broker_clock_offset is None
            or duration < _MAX_SAMPLE_LATENCY_MS
            or is_correction
            or timestamp > now
        ):
            self._broker_clock_offset = timestamp - end_time
        self._last_commit_time = end_time
        return is_correction

    @property
    def is_ahead_of_host(self) -> bool:
        return self.get_time() > self._log.get_time_ms() + MAX_SKEW
