"""Tells whether a lock was released while a resource was loading.

A lock on a field of the resource is known only after the load. The history is in memory, since losing it only
makes a call load again, and storing it would cost several records for each call.
"""

import secrets
from collections import OrderedDict
from collections.abc import Iterable

from gateline.stream.state import StateStore

MAX_RELEASE_COUNT = 20_000

type HistoryPosition = tuple[str, int]
"""A history's id, and the number of releases that it had recorded."""


class ReleaseHistory:
    def __init__(self) -> None:
        self._id, self._release_count = secrets.token_hex(8), 0
        self._sequences: OrderedDict[str, int] = OrderedDict()
        """By lock id, the sequence number of its latest release, oldest first."""
        self._evicted_sequence = 0

    @property
    def position(self) -> HistoryPosition:
        return self._id, self._release_count

    def record_release(self, lock_id: str) -> None:
        self._sequences[lock_id] = self._release_count = self._release_count + 1
        self._sequences.move_to_end(lock_id)
        if len(self._sequences) > MAX_RELEASE_COUNT:
            _, self._evicted_sequence = self._sequences.popitem(last=False)

    def is_unchanged(self, lock_ids: Iterable[str], since: HistoryPosition | None) -> bool:
        """True only if it is certain that none of `lock_ids` was released after the position `since`."""
        if since is None or since[0] != self._id:
            return False
        return all(self._sequences.get(lock_id, self._evicted_sequence) <= since[1] for lock_id in lock_ids)


def get_release_history(state: StateStore) -> ReleaseHistory:
    history: ReleaseHistory | None = state.transient_values.get("release history")
    if history is None:
        history = state.transient_values["release history"] = ReleaseHistory()
    return history
