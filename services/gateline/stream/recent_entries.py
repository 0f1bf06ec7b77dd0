"""State entries that are expected to be deleted within seconds, such as one for each call in flight.

Kafka's cost is per record, so one changelog record, `recent/NUMBER`, holds all of a batch's new entries, and
a null for each earlier entry that the batch removed. These records are deleted oldest first. An entry that
outlives its record is then stored under its own key.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

RECENT_PREFIX = "recent/"

MAX_AGE_MS = 5_000
_MAX_BYTES = 16 * 2**20

_encoder, _decoder = msgspec.json.Encoder(), msgspec.json.Decoder(dict[str, msgspec.Raw])


@dataclass(slots=True, eq=False)
class _EntryGroup:
    record_key: str
    time: float
    size: int
    values: dict[str, Any]
    """Its entries that have not been removed."""


class RecentEntries:
    def __init__(self, records: Iterable[tuple[str, bytes]] = ()) -> None:
        """`records` are the stored groups, in order. Their values are kept as `msgspec.Raw`."""
        self.groups_by_key: dict[str, _EntryGroup] = {}
        self._groups: deque[_EntryGroup] = deque()
        self._size = self._next_number = 0
        for record_key, record in records:
            changes = {
                key: None if bytes(value) == b"null" else value
                for key, value in _decoder.decode(record).items()
            }
            self._next_number = int(record_key.removeprefix(RECENT_PREFIX))
            self._add_group(changes, len(record), float("-inf"))

    def __bool__(self) -> bool:
        return bool(self._groups)

    def apply_changes(self, changes: dict[str, Any], now: float) -> Iterator[tuple[str, bytes | None]]:
        """Add the entries in `changes`, or remove those that are None. Yield the records to write."""
        if changes:
            record = _encoder.encode(changes)
            new_group = self._add_group(changes, len(record), now)
        while self._groups and (
            not (group := self._groups[0]).values or now - group.time >= MAX_AGE_MS or self._size > _MAX_BYTES
        ):
            self._size -= self._groups.popleft().size
            for key, value in group.values.items():
                del self.groups_by_key[key]
                yield key, _encoder.encode(value)
            if not changes or group is not new_group:
                yield group.record_key, None
        if changes and self._groups:
            yield new_group.record_key, record

    def _add_group(self, changes: dict[str, Any], size: int, time: float) -> _EntryGroup:
        group = _EntryGroup(f"{RECENT_PREFIX}{self._next_number:015d}", time, size, {})
        for key, value in changes.items():
            if earlier_group := self.groups_by_key.pop(key, None):
                del earlier_group.values[key]
            if value is not None:
                group.values[key], self.groups_by_key[key] = value, group
        self._groups.append(group)
        self._size, self._next_number = self._size + size, self._next_number + 1
        return group
