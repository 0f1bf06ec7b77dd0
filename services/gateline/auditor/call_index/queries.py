"""Translates a `Selection` to SQL, and lists the records and calls that match it."""

import sqlite3
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, Literal, TypedDict

import orjson

from gateline.auditor.call_history import list_stops
from gateline.auditor.call_index.database import TEXT_ID_BITS
from gateline.auditor.person_names import insert_name
from gateline.auditor.selection import CallState, RecordMatcher
from gateline.core import meters, times
from gateline.core.console_links import UNVERIFIED
from gateline.core.errors import ConfigError

type Table = Literal["records", "calls"]

_FIRST_MATCH_COUNT = 500
_MAX_TRIGRAM_COUNT = 100
_MAX_FILTERED_COUNT = 30_000
_MAX_ID = 2**42


class VerdictSummary(TypedDict):
    approver: str
    decision: str
    time: str


class CallSummary(TypedDict):
    call: str
    time: str
    """When its first record was made."""
    agent: str | None
    on_behalf_of: str | None
    tool: str | None
    state: CallState
    gate: str | None
    code: str | None
    count: int
    """Above 1 if identical refusals share the row."""
    spend: dict[str, str]
    erased: bool
    preview: list[tuple[str, str]]
    """The names and values of the first arguments, as truncated text. Written by the model. Untrusted."""
    verdicts: list[VerdictSummary]


def build_condition(table: Table, matcher: RecordMatcher) -> tuple[str, dict[str, Any]]:
    """Return the SQL condition on `table` for every filter but the text, and its parameters."""
    selection = matcher.selection
    parameters = {**vars(selection), "since": matcher.since, "until": matcher.until, "before": matcher.before}
    shared = {
        "since": "time >= :since",
        "until": "time < :until",
        "before": "+id < :before",
        "agent": "agent IS NULL" if selection.agent == UNVERIFIED else "agent = :agent",
        "tool": "tool IS NULL" if selection.tool == UNVERIFIED else "tool = :tool",
        "person": "(person = :person COLLATE NOCASE"
        " OR name_source IN (SELECT source FROM names WHERE name = :person))",
        "gate": "gate = :gate",
        "code": "code = :code",
        "put_to_approvers": "is_put_to_approvers",
    }
    on_record = {
        "type": "type = :type",
        "seq": "seq = :seq",
        "changes": "is_change",
        "approver": "approver = :approver COLLATE NOCASE",
        "outcome": "lower(:outcome) IN (status, code, outcome, type)",
    }
    on_call = {
        "call": "call = :call",
        "state": "state = :state",
        "meter": "EXISTS (SELECT 1 FROM json_each(spend) WHERE key = :meter)",
        "passed": "(gate IS NULL OR gate IN (SELECT value FROM json_each(:later_stops)))",
    }
    if selection.passed:
        if selection.passed not in (stops := list_stops()):
            raise ConfigError(f"`passed` is {selection.passed!r}; it must be one of {', '.join(stops)}")
        parameters["later_stops"] = orjson.dumps(stops[stops.index(selection.passed) + 1 :]).decode()

    def join_conditions(conditions: dict[str, str]) -> str:
        is_set = {name: bool(parameters[name]) or type(parameters[name]) is int for name in conditions}
        return " AND ".join(sql for name, sql in conditions.items() if is_set[name])

    if table == "records":
        own, other = join_conditions(shared | on_record), join_conditions(on_call)
        link = f"EXISTS (SELECT 1 FROM calls WHERE calls.id = records.call_id AND {other})"
    else:
        own, other = join_conditions(shared | on_call), join_conditions(on_record)
        link = f"id IN (SELECT call_id FROM records WHERE {other})"
    return " AND ".join(filter(None, [own or "1", other and link])), parameters


def find_ids(
    connection: sqlite3.Connection,
    table: Table,
    matcher: RecordMatcher,
    before: int | None,
    limit: int | None,
) -> list[int]:
    """Return the ids of the matching rows below `before`, in descending order."""
    ids: list[int] = []
    for condition, parameters in _iterate_ranges(connection, table, matcher, before):
        remaining_count = -1 if limit is None else limit - len(ids)
        ids += _select_ids(connection, table, matcher, condition, parameters, remaining_count)
        if len(ids) == limit:
            break
    return ids


def get_end_id(connection: sqlite3.Connection) -> int:
    """Return an id above those of all calls."""
    return int(connection.execute("SELECT coalesce(max(id), 0) + 1 FROM calls").fetchone()[0])


def find_seqs(connection: sqlite3.Connection, matcher: RecordMatcher) -> set[int]:
    ids = orjson.dumps(find_ids(connection, "records", matcher, None, None)).decode()
    query = "SELECT seq FROM records WHERE id IN (SELECT value FROM json_each(?))"
    return {seq for (seq,) in connection.execute(query, (ids,))}


def read_records(connection: sqlite3.Connection, ids: list[int]) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the records with `ids`, and the ids of those of their calls that are erased."""
    rows = connection.execute(
        "SELECT line, iif(is_erased, call, NULL), name FROM records JOIN lines USING (id)"
        " LEFT JOIN calls ON calls.id = call_id LEFT JOIN names ON source = records.name_source"
        " WHERE records.id IN (SELECT value FROM json_each(?)) ORDER BY records.id DESC",
        (orjson.dumps(ids).decode(),),
    ).fetchall()
    records = [insert_name(orjson.loads(line), name) for line, _, name in rows]
    return records, sorted({call for _, call, _ in rows if call})


def find_names(connection: sqlite3.Connection, pseudonyms: Iterable[str]) -> dict[str, str]:
    """Return each pseudonym's name as it was last spelt."""
    query = "SELECT name FROM names WHERE person = ? ORDER BY rowid DESC LIMIT 1"
    return {
        pseudonym: name for pseudonym in pseudonyms for (name,) in connection.execute(query, (pseudonym,))
    }


def read_calls(connection: sqlite3.Connection, ids: list[int]) -> list[CallSummary]:
    rows = connection.execute(
        "SELECT call, time, agent, coalesce(name, calls.person), tool, state, gate, code, count, spend,"
        " is_erased, id, preview FROM calls LEFT JOIN previews USING (id)"
        " LEFT JOIN names ON source = name_source"
        " WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id DESC",
        (orjson.dumps(ids).decode(),),
    )
    return [
        CallSummary(
            call=call,
            time=times.to_text(time),
            agent=agent,
            on_behalf_of=person,
            tool=tool,
            state=CallState(state),
            gate=gate,
            code=code,
            count=count,
            spend=orjson.loads(spend or "{}"),
            erased=bool(is_erased),
            preview=[(name, value) for name, value in orjson.loads(preview or "[]")],
            verdicts=_read_verdicts(connection, key),
        )
        for call, time, agent, person, tool, state, gate, code, count, spend, is_erased, key, preview in rows
    ]


def _read_verdicts(connection: sqlite3.Connection, call_id: int) -> list[VerdictSummary]:
    query = "SELECT line FROM records JOIN lines USING (id) WHERE call_id = ? AND approver > ''"
    records = [orjson.loads(line) for (line,) in connection.execute(f"{query} ORDER BY id", (call_id,))]
    return [
        VerdictSummary(
            approver=record["approver"],
            decision=record.get("verdict") or record.get("outcome"),
            time=times.to_text(record["time"]),
        )
        for record in records
    ]


def read_roles(connection: sqlite3.Connection) -> dict[str, list[str]]:
    """Return the holders of each of the tenant's approver roles, as last recorded."""
    row = connection.execute(
        "SELECT line FROM records INDEXED BY changes JOIN lines USING (id)"
        " WHERE is_change AND type IN ('tenant_created', 'tenant_changed') ORDER BY records.id DESC LIMIT 1"
    ).fetchone()
    return dict(orjson.loads(row[0]).get("roles") or {}) if row else {}


def sum_grant_spend(connection: sqlite3.Connection, call: str) -> dict[str, Decimal] | None:
    """Return, by meter, the cost of the started calls that share `call`'s grant. None if that is unknown."""
    query = "SELECT line FROM calls JOIN lines USING (id) WHERE call = ?"
    grants = {orjson.loads(line).get("grant") for (line,) in connection.execute(query, (call,))}
    if len(grants) != 1:
        return None
    totals: dict[str, Decimal] = {}
    for cost, count in connection.execute(
        "SELECT iif(state IN ('running', 'unknown'), cost, spend), count(*)"
        " FROM charged_calls JOIN calls USING (id) WHERE grant_id = ? GROUP BY 1",
        (*grants,),
    ):
        for meter, amount in orjson.loads(cost or "{}").items():
            totals[meter] = meters.EXACT.fma(Decimal(amount), count, totals.get(meter, meters.ZERO))
    return totals


def _iterate_ranges(
    connection: sqlite3.Connection, table: Table, matcher: RecordMatcher, before: int | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield conditions for descending ranges of ids, so a common text needs only its latest matches."""
    high = min(_MAX_ID if before is None else before, _MAX_ID)
    if not (text := matcher.text):
        yield "id < :high", {"high": high}
        return
    columns = ["shared"] if matcher.selection.put_to_approvers else ["shared", "restricted"]
    contains_text = f"({' OR '.join(f'instr({column}, :text)' for column in columns)})"
    if (phrases := _list_phrases(connection, text)) == []:
        return
    quoted = " OR ".join(f'"{phrase.replace('"', '""')}"' for phrase in phrases or ())
    parameters: dict[str, Any] = {"text": text, "match": f"{{{' '.join(columns)}}}: ({quoted})"}
    call_id = "calls.id" if table == "calls" else "call_id"
    has_text = (
        f"EXISTS (SELECT 1 FROM texts WHERE texts.rowid >= {call_id} << {TEXT_ID_BITS}"
        f" AND texts.rowid < {call_id} + 1 << {TEXT_ID_BITS} AND {contains_text})"
    )
    match_count = _FIRST_MATCH_COUNT
    while high:
        rows = connection.execute(
            f"SELECT rowid >> {TEXT_ID_BITS} FROM texts WHERE rowid < :end"
            f" AND {'texts MATCH :match' if phrases else contains_text} ORDER BY rowid DESC LIMIT :count",
            parameters | {"end": high << TEXT_ID_BITS, "count": match_count},
        )
        call_ids = [row_id for (row_id,) in rows]
        low = call_ids[-1] if len(call_ids) == match_count else 0
        is_match = f"{call_id} IN (SELECT value FROM json_each(:call_ids))"
        condition = f"{is_match} AND +id < :high"
        if table == "records" and low:
            # A record in the range can belong to a call that began before it.
            condition = f"id >= :low AND id < :high AND (+{is_match} OR call_id < :low AND {has_text})"
        yield condition, parameters | {"call_ids": orjson.dumps(call_ids).decode(), "low": low, "high": high}
        if low and match_count == _FIRST_MATCH_COUNT:
            # The text is common. If the other filters leave few rows, check the text of each instead.
            ids = _select_ids(connection, table, matcher, "id < :high", {"high": low}, _MAX_FILTERED_COUNT)
            if len(ids) < _MAX_FILTERED_COUNT:
                is_candidate = "id IN (SELECT value FROM json_each(:ids))"
                yield f"{is_candidate} AND {has_text}", parameters | {"ids": orjson.dumps(ids).decode()}
                return
            low = min(low, ids[0] + 1)
        high, match_count = low, 4 * match_count


def _select_ids(
    connection: sqlite3.Connection,
    table: Table,
    matcher: RecordMatcher,
    range_condition: str,
    range_parameters: dict[str, Any],
    limit: int,
) -> list[int]:
    condition, parameters = build_condition(table, matcher)
    source = "calls NOT INDEXED" if table == "calls" else table  # The time index would need a sort.
    rows = connection.execute(
        f"SELECT id FROM {source} WHERE {range_condition} AND {condition} ORDER BY id DESC LIMIT :limit",
        parameters | range_parameters | {"limit": limit},
    )
    return [row_id for (row_id,) in rows]


def _list_phrases(connection: sqlite3.Connection, text: str) -> list[str] | None:
    """A text below three characters becomes the trigrams that start with it, or None if they are many."""
    if len(text) >= 3:
        return [text]
    trigrams: list[str] = []
    query = "SELECT term FROM trigrams WHERE term >= ? ORDER BY term LIMIT 1"
    while len(trigrams) <= _MAX_TRIGRAM_COUNT:
        row = connection.execute(query, (f"{trigrams[-1]}\x01" if trigrams else text,)).fetchone()
        if not row or not row[0].startswith(text):
            return trigrams
        trigrams.append(row[0])
    return None
