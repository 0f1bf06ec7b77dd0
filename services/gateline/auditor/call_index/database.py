"""The index's tables, and how chain records and payloads change them.

A call's row id is the offset of its first record, and so is that of an operator's action, which has no row in
`calls`. The text of either is in rows of `texts` whose ids start with that id, so matches come in id order.
"""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from gateline.auditor.exports import get_payload_keys
from gateline.auditor.payload_store import parse_payload
from gateline.auditor.person_names import get_name_source
from gateline.auditor.report import MALFORMED_RECORD_ERRORS, CorruptRecordError
from gateline.auditor.selection import CallState, get_record_status, is_approver_record, is_change_record
from gateline.auditor.topics import parse_intact_record
from gateline.core import meters
from gateline.core.call_envelope import Outcome
from gateline.core.previews import build_preview
from gateline.core.refusals import get_refusing_gate
from gateline.core.search_text import build_search_text, list_values
from gateline.stream.log import Record

TEXT_ID_BITS = 20
_SCHEMA_VERSION = 3
"""Increase it when a table or the indexed text changes. An index with another version is rebuilt."""
_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS progress (id INTEGER PRIMARY KEY, chain_offset, payload_offset, damaged_count);
INSERT OR IGNORE INTO progress VALUES (0, 0, 0, 0);
CREATE TABLE IF NOT EXISTS staged_payloads (key BLOB PRIMARY KEY, content BLOB);
CREATE TABLE IF NOT EXISTS calls (
    id INTEGER PRIMARY KEY, call, ref, time, agent, person, tool, count, name_source, state, gate, code, cost,
    spend, is_put_to_approvers, is_erased
);
CREATE INDEX IF NOT EXISTS calls_by_id ON calls (call);
CREATE INDEX IF NOT EXISTS calls_by_time ON calls (time);
CREATE TABLE IF NOT EXISTS records (
    id INTEGER PRIMARY KEY, call_id, seq, time, type, agent, person, tool, approver, gate, status, code,
    outcome, is_put_to_approvers, is_change, name_source
);
CREATE INDEX IF NOT EXISTS changes ON records (id) WHERE is_change;
CREATE TABLE IF NOT EXISTS previews (id INTEGER PRIMARY KEY, preview BLOB);
CREATE TABLE IF NOT EXISTS charged_calls (grant_id, id, PRIMARY KEY (grant_id, id)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS records_by_call ON records (call_id);
CREATE TABLE IF NOT EXISTS names (source TEXT PRIMARY KEY, record_id, person, name COLLATE NOCASE);
CREATE INDEX IF NOT EXISTS names_by_name ON names (name);
CREATE INDEX IF NOT EXISTS names_by_person ON names (person);
CREATE TABLE IF NOT EXISTS lines (id INTEGER PRIMARY KEY, line BLOB);
CREATE VIRTUAL TABLE IF NOT EXISTS texts USING fts5(
    shared, restricted, tokenize = 'trigram case_sensitive 1', columnsize = 0
);
CREATE VIRTUAL TABLE IF NOT EXISTS trigrams USING fts5vocab(texts, instance);
INSERT INTO texts (texts, rank) VALUES ('secure-delete', 1), ('hashsize', 16777216);
PRAGMA user_version = {_SCHEMA_VERSION};
COMMIT;
"""
_UNSEARCHED_RECORD_FIELDS = frozenset(
    {"v", "seq", "prev", "hash", "tenant", "ref", "of_ref", "last_ref", "span", "time", "expires", "reserved"}
    | {
        "payloads",
        "digest",
        "key",
        "signature",
        "signatures",
        "charges",
        "name_payload",
        "approver_pseudonym",
    }
)
_UNSEARCHED_PAYLOAD_FIELDS = frozenset({"facts"})
_RESTRICTED_PAYLOADS = ("outcome",)
"""Approvers cannot read these, so their searches must not match them."""


class IndexProgress(NamedTuple):
    chain_offset: int
    payload_offset: int
    damaged_count: int


class ParsedRecord(NamedTuple):
    offset: int
    line: bytes
    content: dict[str, Any] | None
    """None if the record is damaged."""
    payload_keys: dict[str, bytes]


@dataclass(slots=True)
class _CallRow:
    id: int
    call: str
    ref: str
    time: int
    agent: str | None
    person: str | None
    tool: str | None
    count: int
    name_source: str | None
    """The key in `names`, if `person` is a pseudonym."""
    state: str = CallState.RUNNING
    gate: str | None = None
    """The gate at which the call was refused, was replayed or is waiting."""
    code: str | None = None
    cost: str | None = None
    spend: str | None = None
    """`cost`, once it is charged."""
    is_put_to_approvers: bool = False
    is_erased: bool = False

    def apply_record(self, record: dict[str, Any]) -> None:
        kind, code = record["type"], _get_text(record, "code")
        self.is_put_to_approvers |= is_approver_record(record)
        if gate := get_refusing_gate(record):
            self.state, self.gate, self.code = CallState.REFUSED, gate, code
        elif kind in ("joined", "replayed"):
            self.state, self.gate = CallState.REPLAYED, "idempotency"
        elif kind == "parked":
            self.state, self.gate = CallState.PARKED, "approval"
        elif kind == "started":
            cost = {meter: amount for meter, amount in record["cost"].items() if meter != "calls"}
            for amount in cost.values():
                meters.parse_amount(amount)
            self.state, self.gate = CallState.RUNNING, None
            self.cost = orjson.dumps(cost).decode() if cost else None
        elif kind in ("finished", "late", "resolved"):
            outcome, self.gate, self.code = record["outcome"], None, code
            if outcome == Outcome.UNKNOWN:
                self.state = CallState.UNKNOWN
            else:
                self.state = CallState.SUCCEEDED if outcome == Outcome.DONE and not code else CallState.FAILED
                self.spend = None if outcome == Outcome.NOT_DONE else self.cost


_get_call_columns = attrgetter(*(field.name for field in fields(_CallRow)))


def parse_records(batch: Iterable[Record]) -> list[ParsedRecord]:
    parsed = []
    for record in batch:
        try:
            content = parse_intact_record(record.value)
            parsed.append(
                ParsedRecord(record.offset, record.value or b"", content, get_payload_keys(content))
            )
        except CorruptRecordError:
            parsed.append(ParsedRecord(record.offset, record.value or b"", None, {}))
    return parsed


class IndexDatabase:
    """Several processes can share one file: each transaction skips what another has applied."""

    def __init__(self, path: Path | None) -> None:
        """Without `path`, the index is in an anonymous temporary file."""
        if path:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch(0o600)
        self.connection = sqlite3.connect(path or "", timeout=60, autocommit=True)
        try:
            (version,) = self.connection.execute("PRAGMA user_version").fetchone()
        except sqlite3.DatabaseError as error:
            if path is None or isinstance(error, sqlite3.OperationalError):
                raise
            path.write_bytes(b"")
            version = 0
        # Deleted content is overwritten. Unlike a write-ahead log, the rollback journal ends with its commit.
        self.connection.executescript("PRAGMA secure_delete = ON; PRAGMA cache_size = -32768")
        if version != _SCHEMA_VERSION:
            self.reset_tables()

    def reset_tables(self) -> None:
        self.connection.setconfig(sqlite3.SQLITE_DBCONFIG_RESET_DATABASE, True)
        self.connection.execute("VACUUM")
        self.connection.setconfig(sqlite3.SQLITE_DBCONFIG_RESET_DATABASE, False)
        self.connection.executescript(_SCHEMA)

    def get_progress(self) -> IndexProgress:
        return IndexProgress(*self.connection.execute("SELECT * FROM progress").fetchone()[1:])

    def get_last_line(self) -> tuple[int, bytes] | None:
        row: tuple[int, bytes] | None = self.connection.execute(
            "SELECT id, line FROM lines ORDER BY id DESC LIMIT 1"
        ).fetchone()
        return row

    def find_unstaged_keys(self, keys: Iterable[bytes]) -> set[bytes]:
        query = "SELECT 1 FROM staged_payloads WHERE key = ?"
        with self._open_transaction():
            return {key for key in keys if not self.connection.execute(query, (key,)).fetchone()}

    def add_records(self, records: Sequence[ParsedRecord], payloads: Sequence[Record]) -> None:
        """Apply `records`. Those of `payloads` that they do not reference are staged for later ones."""
        with self._open_transaction():
            progress = self.get_progress()
            writer = _BatchWriter(
                self.connection,
                {p.key or b"": p.value for p in payloads if p.offset >= progress.payload_offset},
            )
            for record in records:
                if record.offset >= progress.chain_offset:
                    writer.add_record(record)
            writer.flush_rows()
            writer.stage_payloads()
            self.connection.execute(
                "UPDATE progress SET chain_offset = max(chain_offset, ?),"
                " payload_offset = max(payload_offset, ?), damaged_count = damaged_count + ?",
                (
                    records[-1].offset + 1 if records else 0,
                    payloads[-1].offset + 1 if payloads else 0,
                    writer.damaged_count,
                ),
            )

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        self.connection.execute("BEGIN IMMEDIATE")
        try:
            yield
            self.connection.execute("COMMIT")
        finally:
            if self.connection.in_transaction:
                self.connection.execute("ROLLBACK")


class _BatchWriter:
    def __init__(self, connection: sqlite3.Connection, payloads: dict[bytes, bytes | None]) -> None:
        self._connection, self._payloads = connection, payloads
        self._calls: dict[tuple[str, str], _CallRow] = {}
        self._record_rows: list[tuple[Any, ...]] = []
        self._lines: list[tuple[int, bytes]] = []
        self._previews: list[tuple[int, bytes]] = []
        self._charged_calls: list[tuple[str | None, int]] = []
        self._texts: defaultdict[int, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        """The values for the `shared` and `restricted` columns, by the row id of their call."""
        self.damaged_count = 0

    def add_record(self, parsed: ParsedRecord) -> None:
        self._lines.append((parsed.offset, parsed.line))
        try:
            if parsed.content is None:
                raise ValueError("the record does not match its hash")
            self._index_record(parsed.offset, parsed.content, parsed.payload_keys)
        except MALFORMED_RECORD_ERRORS:
            self.damaged_count += 1

    def flush_rows(self) -> None:
        execute_many = self._connection.executemany
        execute_many(
            f"REPLACE INTO calls VALUES ({', '.join('?' * len(fields(_CallRow)))})",
            map(_get_call_columns, self._calls.values()),
        )
        execute_many(f"INSERT INTO records VALUES ({', '.join('?' * 16)})", self._record_rows)
        execute_many("INSERT INTO lines VALUES (?, ?)", self._lines)
        execute_many("REPLACE INTO previews VALUES (?, ?)", self._previews)
        execute_many("INSERT OR IGNORE INTO charged_calls VALUES (?, ?)", self._charged_calls)
        # FTS5 writes a new segment whenever a row id is lower than the previous one, so sort them.
        text_rows = [
            (self._allocate_text_id(call_id), *map(_build_column_text, columns))
            for call_id, columns in sorted(self._texts.items())
        ]
        execute_many("INSERT INTO texts (rowid, shared, restricted) VALUES (?, ?, ?)", text_rows)
        for pending in (
            self._calls,
            self._record_rows,
            self._lines,
            self._previews,
            self._charged_calls,
            self._texts,
        ):
            pending.clear()

    def stage_payloads(self) -> None:
        for key, content in self._payloads.items():
            if content is None:
                self._connection.execute("DELETE FROM staged_payloads WHERE key = ?", (key,))
            else:
                self._connection.execute("REPLACE INTO staged_payloads VALUES (?, ?)", (key, content))

    def _index_record(self, offset: int, record: dict[str, Any], payload_keys: dict[str, bytes]) -> None:
        call_id = offset
        if "ref" in record:
            call = self._load_call(offset, record)
            call.apply_record(record)
            call_id = call.id
            if record["type"] == "started" and call.cost:
                self._charged_calls.append((_get_text(record, "grant"), call_id))
        elif record["type"] == "erased":
            self._erase_calls([str(call) for call in record["calls"]])
            self._erase_names([str(source) for source in record.get("names", ())])
        status, name_source = get_record_status(record), get_name_source(record)
        self._record_rows.append(
            (
                *(offset, call_id, record["seq"], record["time"], record["type"]),
                *[_get_text(record, name) for name in ("agent", "on_behalf_of", "tool", "approver")],
                get_refusing_gate(record),
                status and status.lower(),
                _get_text(record, "code"),
                _get_text(record, "outcome"),
                is_approver_record(record),
                is_change_record(record),
                name_source,
            )
        )
        shared, restricted = self._texts[call_id]
        shared += list_values(record, _UNSEARCHED_RECORD_FIELDS)
        for name, key in payload_keys.items():
            if content := parse_payload(key, self._take_payload(key)):
                values = restricted if name in _RESTRICTED_PAYLOADS else shared
                values += list_values(content, _UNSEARCHED_PAYLOAD_FIELDS)
                if name == "request" and isinstance(arguments := content.get("arguments"), dict):
                    self._previews.append((call_id, orjson.dumps(build_preview(arguments))))
                if name == "name":
                    self._add_name(f"{name_source}", offset, record, f"{content['name']}")
        if record["type"] == "grant_issued" and record["on_behalf_of"] and not name_source:
            self._add_name(record["grant"], offset, record, f"{record['on_behalf_of']}")
        elif name_source and call_id == offset and "ref" in record:
            query = "SELECT name FROM names WHERE source = ?"
            shared += [name for (name,) in self._connection.execute(query, (name_source,))]

    def _add_name(self, source: str, offset: int, record: dict[str, Any], name: str) -> None:
        row = f"{source}", offset, _get_text(record, "on_behalf_of"), name
        self._connection.execute("REPLACE INTO names VALUES (?, ?, ?, ?)", row)

    def _load_call(self, offset: int, record: dict[str, Any]) -> _CallRow:
        """A harness can reuse an id, so the ref is part of the key."""
        if (call := self._calls.get(key := (str(record["call"]), str(record["ref"])))) is None:
            stored = self._connection.execute(
                "SELECT * FROM calls WHERE call = ? AND ref = ?", key
            ).fetchone()
            names = [_get_text(record, name) for name in ("agent", "on_behalf_of", "tool")]
            call = self._calls[key] = _CallRow(
                *stored
                or (
                    offset,
                    *key,
                    record["time"],
                    *names,
                    int(record.get("count", 1)),
                    get_name_source(record),
                )
            )
        return call

    def _take_payload(self, key: bytes) -> bytes | None:
        if content := self._payloads.pop(key, None):
            return content
        query = "DELETE FROM staged_payloads WHERE key = ? RETURNING content"
        return next((row[0] for row in self._connection.execute(query, (key,)).fetchall()), None)

    def _erase_calls(self, calls: list[str]) -> None:
        """Replace each call's text with that of its chain records, which hold no content."""
        self.flush_rows()
        execute = self._connection.execute
        # The index reads the payloads' tombstones only when a later record needs a payload.
        prefixes = {f"{call}/".encode() for call in calls}
        self._payloads = {
            key: content
            for key, content in self._payloads.items()
            if key[: key.find(b"/") + 1] not in prefixes
        }
        for prefix in prefixes:
            execute("DELETE FROM staged_payloads WHERE key >= ? AND key < ?", (prefix, prefix + b"\xff"))
        for call in calls:
            for (call_id,) in execute(
                "UPDATE calls SET is_erased = 1 WHERE call = ? RETURNING id", (call,)
            ).fetchall():
                execute("DELETE FROM previews WHERE id = ?", (call_id,))
                self._reset_text(call_id)

    def _erase_names(self, sources: list[str]) -> None:
        """A call's text has the name too, until that call is erased."""
        for source in sources:
            query = "DELETE FROM names WHERE source = ? RETURNING record_id"
            for (record_id,) in self._connection.execute(query, (source,)).fetchall():
                self._reset_text(record_id)

    def _reset_text(self, call_id: int) -> None:
        execute = self._connection.execute
        execute("DELETE FROM texts WHERE rowid BETWEEN ? AND ?", _get_text_id_range(call_id))
        query = "SELECT line FROM records JOIN lines USING (id) WHERE call_id = ?"
        for (line,) in execute(query, (call_id,)).fetchall():
            self._texts[call_id][0].extend(list_values(orjson.loads(line), _UNSEARCHED_RECORD_FIELDS))

    def _allocate_text_id(self, call_id: int) -> int:
        first_id, last_id = _get_text_id_range(call_id)
        query = "SELECT max(id) FROM texts_content WHERE id BETWEEN ? AND ?"
        (used_id,) = self._connection.execute(query, (first_id, last_id)).fetchone()
        return first_id if used_id is None else int(used_id) + 1


def _get_text_id_range(call_id: int) -> tuple[int, int]:
    return call_id << TEXT_ID_BITS, (call_id + 1 << TEXT_ID_BITS) - 1


def _build_column_text(values: list[str]) -> str:
    """With the padding every character starts a trigram, which a search for one or two characters needs."""
    return f"{build_search_text(values)}\n\n" if values else ""


def _get_text(record: dict[str, Any], name: str) -> str | None:
    return None if (value := record.get(name)) is None else str(value)
