"""A stage's state for one partition. The compacted changelog is authoritative; SQLite is only a cache."""

import sqlite3
import zlib
from collections.abc import Sequence
from contextlib import aclosing
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from gateline.stream.log import Log, OutgoingRecord, Partition, Record, read_to_end
from gateline.stream.position import POSITION_KEY, Position
from gateline.stream.recent_entries import RECENT_PREFIX, RecentEntries

_EXPIRY_MARKER = "expiry/"
_MIN_GROUPED_ENTRIES = 8
_MAX_UNSAVED_ENTRIES = 20_000
_MAX_UNSAVED_BYTES = 16 * 2**20
_MAX_CACHE_AGE = 7 * 86_400_000
"""Half of the topics' `delete.retention.ms`. An older cache may have missed tombstones."""

_SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
PRAGMA cache_size = -32768;
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS saved (id INTEGER PRIMARY KEY, end INTEGER, time INTEGER);
"""


def make_expiry_key(expiry_time: int, name: str) -> str:
    """Return a key that the runtime deletes some time after `expiry_time`."""
    return f"until/{expiry_time:015d}/{name}"


class ExpiringEntry(msgspec.Struct, omit_defaults=True):
    until: int


class StateStore:
    """JSON values by key. Changes are visible immediately, and persist only if their batch commits."""

    CACHE_ERRORS = (sqlite3.DatabaseError,)

    def __init__(self, log: Log, changelog: Partition, path: Path | None) -> None:
        self._log, self._changelog, self._path = log, changelog, path
        self._pending: dict[str, Any] = {}
        self._inserted_keys: set[str] = set()
        self._recent = RecentEntries()
        self._staged: dict[str, bytes | None] = {}
        self._unsaved: dict[str, bytes | None] = {}
        self._unsaved_bytes = 0
        self._end_offset = 0
        self._connection: sqlite3.Connection | None = None
        self.transient_values: dict[str, Any] = {}
        """Kept across batches but never stored. Cleared when the state is rolled back or restored."""

    def get(self, key: str) -> Any:
        return self.load_value(key, object)

    def load_value[T](self, key: str, value_type: type[T]) -> T | None:
        """Return the entry of `value_type`. It may be shared, so put or delete it after changing it."""
        value: T | None
        if key in self._pending:
            value = self._pending[key]
        elif group := self._recent.groups_by_key.get(key):
            value = group.values[key]
            if isinstance(value, msgspec.Raw):
                value = _get_decoder(value_type).decode(value)  # type: ignore[arg-type]
        else:
            stored = self._read_committed(key)
            value = _get_decoder(value_type).decode(stored) if stored else None  # type: ignore[arg-type]
        return value

    def put_value(self, key: str, value: Any) -> None:
        """`value` may be a function, which is called when the batch ends. None deletes the entry."""
        self._inserted_keys.discard(key)
        self._pending[key] = value

    def insert_value(self, key: str, value: Any) -> None:
        """A cheaper `put_value`, for a `key` that has no entry and will soon be replaced or deleted."""
        if key not in self._pending:
            self._inserted_keys.add(key)
        self._pending[key] = value

    def delete_value(self, key: str) -> None:
        if key in self._inserted_keys:
            self._inserted_keys.remove(key)
            del self._pending[key]
        else:
            self._pending[key] = None

    def put_expiring(self, key: str, value: ExpiringEntry) -> None:
        """Store an expiring entry that can be looked up by `key` alone. Read it with `load_unexpired`."""
        self.put_value(key, value)
        self.schedule_expiry(key, value.until)

    def schedule_expiry(self, key: str, until: int) -> None:
        """Delete the entry after `until`, unless its own `until` field is later by then."""
        self.put_value(make_expiry_key(until, _EXPIRY_MARKER + key), True)

    def load_unexpired[T: ExpiringEntry](self, key: str, value_type: type[T], now: int) -> T | None:
        value = self.load_value(key, value_type)
        return value if value and value.until > now else None

    def delete_expired(self, expired_key: str, now: int) -> None:
        """Delete a key from `make_expiry_key`, and the entry that it marks unless that was renewed."""
        self.delete_value(expired_key)
        name = expired_key.split("/", 2)[2]
        if (key := name.removeprefix(_EXPIRY_MARKER)) != name and not self.load_unexpired(
            key, ExpiringEntry, now
        ):
            self.delete_value(key)

    def list_keys(self, prefix: str, limit: int | None = None, *, start: str = "") -> list[str]:
        """Return, sorted, the first `limit` keys that have `prefix` and are not less than `start`."""
        self.flush_cache()
        changes = dict.fromkeys(self._recent.groups_by_key, True) | self._pending
        pending = {key: value for key, value in changes.items() if key.startswith(prefix) and key >= start}
        rows = self._cache.execute(
            "SELECT key FROM entries WHERE key >= ? AND key < ? ORDER BY key LIMIT ?",
            (max(prefix, start), prefix + "\U0010ffff", -1 if limit is None else limit + len(pending)),
        )
        stored_keys = {key for (key,) in rows if key not in pending}
        return sorted(stored_keys.union(key for key, value in pending.items() if value is not None))[:limit]

    @property
    def has_changes(self) -> bool:
        return bool(self._pending or self._staged or self._recent)

    def encode_pending(self) -> None:
        """Serialize the batch's pending changes. Raises `TypeError` for a value that cannot be stored."""
        grouped_keys = self._inserted_keys if len(self._inserted_keys) >= _MIN_GROUPED_ENTRIES else ()
        recent_keys, recent_changes = self._recent.groups_by_key, {}
        for key, pending in self._pending.items():
            if key in grouped_keys:
                recent_changes[key] = pending
                continue
            value = pending() if callable(pending) else pending
            if key in recent_keys:
                recent_changes[key] = None
            if value is not None or key not in recent_keys:
                self._staged[key] = None if value is None else _encoder.encode(value)
        self._staged.update(self._recent.apply_changes(recent_changes, self._log.get_monotonic_ms()))
        self._pending, self._inserted_keys = {}, set()

    def prepare_commit(self, position: Position) -> list[OutgoingRecord]:
        """Return the batch's changes and `position` as changelog records, one per changed key."""
        self._pending[POSITION_KEY] = position
        self.encode_pending()
        return [(key.encode(), value, ()) for key, value in self._staged.items()]

    def commit_changes(self, end_offset: int) -> None:
        self._apply_changes(self._staged, end_offset)
        self._staged = {}

    def rollback_changes(self) -> None:
        self._pending, self._staged, self._inserted_keys, self.transient_values = {}, {}, set(), {}
        # Their values may have been changed in place, so read them again.
        self._recent = RecentEntries()
        self._recent = RecentEntries(
            (key, self._read_committed(key) or b"") for key in self.list_keys(RECENT_PREFIX)
        )

    async def restore_from_changelog(self) -> None:
        """Load the state from the changelog. If the cache is valid, read only the records after it."""
        try:
            self._open_cache()
            if await self._resume_from_cache():
                return self.rollback_changes()
        except sqlite3.DatabaseError:
            pass
        self._discard_cache()
        self._open_cache()
        async for records in read_to_end(self._log, self._changelog):
            self._apply_records(records)
        return self.rollback_changes()

    def flush_cache(self) -> None:
        if not self._unsaved:
            return
        changes = sorted(self._unsaved.items())
        with self._cache as cache:
            cache.executemany(
                "INSERT INTO entries VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value",
                [change for change in changes if change[1] is not None],
            )
            cache.executemany("DELETE FROM entries WHERE key = ?", [(k,) for k, v in changes if v is None])
            cache.execute("REPLACE INTO saved VALUES (0, ?, ?)", (self._end_offset, self._log.get_time_ms()))
        self._unsaved, self._unsaved_bytes = {}, 0

    def purge_deleted_values(self) -> None:
        """Flush the cache and truncate its WAL, so that no deleted value remains on disk."""
        self.flush_cache()
        self._cache.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._cache.execute("PRAGMA shrink_memory")  # Its page cache would otherwise stay at its peak.

    def close(self) -> None:
        if self._connection:
            try:
                self.flush_cache()
            except sqlite3.DatabaseError:
                self._discard_cache()
            else:
                self._connection.close()

    @property
    def _cache(self) -> sqlite3.Connection:
        assert self._connection is not None, "call restore_from_changelog() first"
        return self._connection

    def _read_committed(self, key: str) -> bytes | None:
        if key in self._unsaved:
            return self._unsaved[key]
        row = self._cache.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def _open_cache(self) -> None:
        self._connection = sqlite3.connect(self._path or ":memory:")
        self._connection.executescript(_SCHEMA)
        # Two partitions can have equal positions at one offset, so a cache also names its changelog.
        checksum = zlib.crc32(f"{self._changelog.topic}/{self._changelog.number}".encode()) >> 1
        (stored_checksum,) = self._connection.execute("PRAGMA user_version").fetchone()
        if not stored_checksum:
            self._connection.execute(f"PRAGMA user_version = {checksum}")
        elif stored_checksum != checksum:
            raise sqlite3.DatabaseError("the cache belongs to another changelog")

    def _discard_cache(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._unsaved, self._unsaved_bytes, self._end_offset = None, {}, 0, 0
        if self._path:
            delete_cache(self._path)

    async def _resume_from_cache(self) -> bool:
        checkpoint = self._cache.execute("SELECT end, time FROM saved").fetchone()
        if not checkpoint or abs(self._log.get_time_ms() - checkpoint[1]) > _MAX_CACHE_AGE:
            return False
        # The cache is valid only if its last record equals the changelog's record at the same offset.
        expected_record, matched = (checkpoint[0] - 1, self._read_committed(POSITION_KEY)), False
        async with aclosing(read_to_end(self._log, self._changelog, expected_record[0])) as tail:
            async for records in tail:
                if not matched and (records[0].offset, records[0].value) != expected_record:
                    break
                matched = True
                self._apply_records(records)
        return matched

    def _apply_records(self, records: Sequence[Record]) -> None:
        self._apply_changes(
            {(record.key or b"").decode(): record.value for record in records}, records[-1].offset + 1
        )

    def _apply_changes(self, changes: dict[str, bytes | None], end_offset: int) -> None:
        self._unsaved.update(changes)
        self._unsaved_bytes += sum(map(len, filter(None, changes.values())))
        self._end_offset = end_offset
        if len(self._unsaved) > _MAX_UNSAVED_ENTRIES or self._unsaved_bytes > _MAX_UNSAVED_BYTES:
            self.flush_cache()


_encoder = msgspec.json.Encoder()


@cache
def _get_decoder(value_type: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(value_type)


def delete_cache(path: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        path.with_name(path.name + suffix).unlink(missing_ok=True)
