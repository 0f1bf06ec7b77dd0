"""Checks that WRITEs which share a lock ran one at a time, each on a resource loaded after the last ended."""

import sqlite3
from collections.abc import Iterable
from typing import Any

from gateline.auditor.conduct.rules import ConductViolation
from gateline.auditor.temporary_storage import DiskBackedDict

_CLOCK_SKEW_MS = 1000
"""A load and the end before it are timed by different stages."""


class LockChecker:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._holders = DiskBackedDict[tuple[int, int | None]](database, "locks")
        """The `seq` at which each lock's latest holder started, and the time at which it ended."""

    def acquire_locks(self, start: dict[str, Any]) -> None:
        previous_holders = {lock: self._holders[lock] for lock in map(str, start["locks"])}
        for lock in previous_holders:
            self._holders.set_value(lock, (start["seq"], None))
        for lock, previous_holder in previous_holders.items():
            if previous_holder is None:
                continue
            seq, end_time = previous_holder
            holder = f"the call that started at record {seq} with the lock {lock.partition('/')[0]!r}"
            if end_time is None:
                raise ConductViolation("lock ignored", f"it started before {holder} had ended")
            # An end after this start shows that the clock was set back, so the times cannot be compared.
            if "loaded" in start and start["loaded"] + _CLOCK_SKEW_MS < end_time <= start["time"]:
                raise ConductViolation("stale resource", f"its resource was loaded before {holder} ended")

    def release_locks(self, locks: Iterable[str], start_seq: int, end_time: int) -> None:
        for lock in locks:
            if (holder := self._holders[lock]) and holder[0] == start_seq:
                self._holders.set_value(lock, (start_seq, end_time))
