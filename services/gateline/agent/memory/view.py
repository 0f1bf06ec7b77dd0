"""A tenant's memory in SQLite. It is a cache of the topic, and may be deleted at any time."""

import hashlib
import logging
import re
import sqlite3
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from gateline.agent.memory.fact import Fact
from gateline.core import times
from gateline.core.contracts import find_violation
from gateline.core.untrusted import Untrusted
from gateline.stream.clock import MAX_SKEW
from gateline.stream.log import Record

logger = logging.getLogger("gateline.memory")

_SCHEMA_VERSION = 2
# No write-ahead log: it would retain erased text, whereas a rollback journal is deleted on commit.
_SCHEMA = """
PRAGMA secure_delete = ON;
PRAGMA temp_store = MEMORY;
PRAGMA cache_size = -32768;
CREATE TABLE IF NOT EXISTS progress (
    id INTEGER PRIMARY KEY, owner TEXT, position INTEGER, known INTEGER, synced INTEGER, unscrubbed INTEGER);
CREATE TABLE IF NOT EXISTS facts (
    position INTEGER PRIMARY KEY, record BLOB UNIQUE, scope TEXT, key TEXT, text TEXT, subject TEXT,
    author TEXT, simulated INTEGER, known INTEGER, valid_from INTEGER, valid_to INTEGER, person TEXT);
CREATE INDEX IF NOT EXISTS by_key ON facts (scope, key, position);
CREATE INDEX IF NOT EXISTS by_known ON facts (known);
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5 (
    text, scope, person, content = facts, content_rowid = position,
    tokenize = 'porter unicode61 remove_diacritics 2');
"""
_COLUMNS = "f.position, f.key, f.text, f.known, f.valid_from, f.valid_to, f.subject, f.author"
_VISIBLE_CONDITION = """{0}.position <= :last AND {0}.simulated <= :simulated
    AND {0}.person IN (:shared, :person)
    AND {0}.valid_from <= :valid AND ({0}.valid_to IS NULL OR :valid < {0}.valid_to)"""
_CURRENT_CONDITION = f"""f.text IS NOT NULL AND {_VISIBLE_CONDITION.format("f")} AND NOT EXISTS (
    SELECT 1 FROM facts AS later WHERE later.scope = f.scope AND later.key = f.key
    AND later.position > f.position AND {_VISIBLE_CONDITION.format("later")})"""
_GET_SQL = f"""SELECT {_COLUMNS} FROM facts AS f WHERE f.scope = :scope AND f.key = :key
    AND {_VISIBLE_CONDITION.format("f")} ORDER BY f.position DESC LIMIT 1"""
_MATCH_SQL = f"""SELECT f.position FROM words CROSS JOIN facts AS f ON f.position = words.rowid
    WHERE words MATCH :query AND words.rowid <= :last AND {_CURRENT_CONDITION}
    ORDER BY words.rowid DESC LIMIT :limit"""
_MAX_QUERY_WORDS = 24
_MIN_CANDIDATES_PER_WORD = 40


@dataclass(frozen=True)
class TemporalQuery:
    known_ms: int
    valid_ms: int
    includes_simulated: bool
    on_behalf_of: str | None
    """The query sees this person's facts and the shared facts."""


class FactView:
    next_offset: int
    last_known_ms: int
    last_sync_ms: int
    _needs_reindex: int

    def __init__(self, file: Path | None, owner: str) -> None:
        # A file with another schema version is discarded, like one with another owner.
        self._file, self._owner = file, f"{_SCHEMA_VERSION}:{owner}"
        self._open_database()

    def _open_database(self) -> None:
        if self._file:
            self._file.touch(0o600)
        self._db = sqlite3.connect(self._file or ":memory:")
        try:
            self._db.executescript(_SCHEMA)
            progress_row = self._db.execute("SELECT * FROM progress").fetchone() or (
                1,
                self._owner,
                0,
                0,
                0,
                0,
            )
        except sqlite3.DatabaseError:
            if not self._file or not self._file.stat().st_size:
                raise
            return self.reset_database()
        _, owner, self.next_offset, self.last_known_ms, self.last_sync_ms, self._needs_reindex = progress_row
        return None if owner == self._owner else self.reset_database()

    def reset_database(self) -> None:
        self.close()
        if self._file:
            self._file.unlink()
        self._open_database()

    def close(self) -> None:
        self._db.close()

    def apply_records(self, records: Sequence[Record], imported_end_offset: int) -> None:
        """Records below `imported_end_offset` are known from their `known_at`, not their append time."""
        with self._db:
            for record in records:
                if self._db.execute("DELETE FROM facts WHERE record = ?", [record.key]).rowcount:
                    self._needs_reindex = 1
                if record.value and record.offset < imported_end_offset:
                    known_ms = times.from_text(orjson.loads(record.value)["known_at"])
                else:
                    # Use the end of the record's millisecond, so that a read as of now is repeatable.
                    known_ms = record.timestamp + 1
                if known_ms <= self.last_known_ms - MAX_SKEW:
                    self._clamp_timestamps(known_ms)
                self.last_known_ms = max(self.last_known_ms, known_ms)
                if record.value:
                    self._insert_fact(record)
            self.next_offset = records[-1].offset + 1
            self._save_progress()

    def finish_sync(self, now_ms: int) -> None:
        """Record the sync time, and rebuild the index after an erasure: a delete would retain the words."""
        if self._needs_reindex or now_ms - self.last_sync_ms > 3_600_000:
            with self._db:
                if self._needs_reindex:
                    self._db.execute("INSERT INTO words (words) VALUES ('rebuild')")
                self._needs_reindex, self.last_sync_ms = 0, now_ms
                self._save_progress()

    def find_by_record_key(self, record_key: bytes) -> Fact | None:
        return _to_fact(
            self._db.execute(f"SELECT {_COLUMNS} FROM facts AS f WHERE record = ?", [record_key]).fetchone()
        )

    def find_known_ms(self, offset: int) -> int | None:
        """Return the time from which the record at `offset` is known, or None if it is erased or invalid."""
        row = self._db.execute("SELECT known FROM facts WHERE position = ?", [offset]).fetchone()
        return row[0] if row else None

    def get_fact(self, key: str, subject: str | None, temporal_query: TemporalQuery) -> Fact | None:
        return _to_fact(
            self._db.execute(
                _GET_SQL,
                self._build_sql_parameters(temporal_query) | {"scope": _to_index_token(subject), "key": key},
            ).fetchone()
        )

    def search_facts(
        self, query: str, subjects: Iterable[str | None] | None, temporal_query: TemporalQuery, limit: int
    ) -> list[Fact]:
        """Rank facts that match every word first, then those that match rare words, then the newest.

        BM25 is not used: its statistics cover the whole table, so later facts would reorder earlier results.
        """
        words = [f'text : "{word}"' for word in dict.fromkeys(re.findall(r"[^\W_]+", query))][
            :_MAX_QUERY_WORDS
        ]
        scope_filter = (
            "" if subjects is None else f" AND scope : ({' OR '.join(map(_to_index_token, subjects))})"
        )
        parameters = self._build_sql_parameters(temporal_query)
        # `_VISIBLE_CONDITION` checks this too, but the index skips other people's rows without reading them.
        scope_filter += f" AND person : ({parameters['shared']} OR {parameters['person']})"

        def find_offsets(expression: str, max_count: int) -> list[int]:
            values = parameters | {"query": expression + scope_filter, "limit": max_count}
            return [offset for (offset,) in self._db.execute(_MATCH_SQL, values)]

        ranked_offsets = find_offsets(" AND ".join(words), limit) if words else []
        if len(ranked_offsets) < limit and len(words) > 1:
            scores: Counter[int] = Counter()
            for word in words:
                word_offsets = find_offsets(word, max(limit, _MIN_CANDIDATES_PER_WORD))
                scores.update(dict.fromkeys(word_offsets, 10**6 // max(len(word_offsets), 1)))
            partial_matches = sorted(
                scores.keys() - ranked_offsets, key=lambda offset: (scores[offset], offset), reverse=True
            )
            ranked_offsets += partial_matches[: limit - len(ranked_offsets)]
        select_sql = f"SELECT {_COLUMNS} FROM facts AS f WHERE position = ?"
        return [
            fact
            for offset in ranked_offsets
            if (fact := _to_fact(self._db.execute(select_sql, [offset]).fetchone()))
        ]

    def _build_sql_parameters(self, temporal_query: TemporalQuery) -> dict[str, Any]:
        last_row = self._db.execute(
            "SELECT position FROM facts WHERE known <= ? ORDER BY known DESC, position DESC LIMIT 1",
            [temporal_query.known_ms],
        ).fetchone()
        return {
            "last": last_row[0] if last_row else -1,
            "valid": temporal_query.valid_ms,
            "simulated": temporal_query.includes_simulated,
            "shared": _to_index_token(None),
            "person": _to_index_token(temporal_query.on_behalf_of),
        }

    def _clamp_timestamps(self, known_ms: int) -> None:
        """Clamp later timestamps to `known_ms`, after the broker's clock was set back."""
        self._db.execute(
            "UPDATE facts SET valid_from = iif(valid_from = known, :known, valid_from), known = :known"
            " WHERE known > :known",
            {"known": known_ms},
        )
        self.last_known_ms = known_ms

    def _insert_fact(self, record: Record) -> None:
        try:
            event = orjson.loads(record.value or b"")
            if find_violation("memory-event", event):
                raise ValueError
            valid_from_ms, valid_to_ms = (
                event[name] and times.from_text(event[name]) for name in ("valid_from", "valid_to")
            )
        except ValueError:
            logger.warning("skipping the record at offset %d: it is not a valid memory event", record.offset)
            return
        scope, person, text = (
            _to_index_token(event["subject"]),
            _to_index_token(event.get("on_behalf_of")),
            event["text"],
        )
        self._db.execute(
            "INSERT INTO facts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                *(record.offset, record.key, scope, event["key"], text, event["subject"], event["author"]),
                *(
                    event["simulated"],
                    self.last_known_ms,
                    self.last_known_ms if valid_from_ms is None else valid_from_ms,
                    valid_to_ms,
                    person,
                ),
            ],
        )
        self._db.execute(
            "INSERT INTO words (rowid, text, scope, person) VALUES (?, ?, ?, ?)",
            [record.offset, text, scope, person],
        )

    def _save_progress(self) -> None:
        self._db.execute(
            "REPLACE INTO progress VALUES (1, ?, ?, ?, ?, ?)",
            [self._owner, self.next_offset, self.last_known_ms, self.last_sync_ms, self._needs_reindex],
        )


def _to_index_token(subject: str | None) -> str:
    """Hash a subject or person to one index token. It has only digits, so the stemmer leaves it unchanged."""
    return "0" if subject is None else str(int.from_bytes(hashlib.sha256(subject.encode()).digest()[:16]))


def _to_fact(row: Any) -> Fact | None:
    if row is None or row[2] is None:
        return None
    _, key, text, known_ms, valid_from_ms, valid_to_ms, subject, author = row
    valid_to = None if valid_to_ms is None else times.to_datetime(valid_to_ms)
    return Fact(
        key,
        Untrusted(text, "memory"),
        times.to_datetime(known_ms),
        times.to_datetime(valid_from_ms),
        valid_to,
        subject,
        author,
    )
