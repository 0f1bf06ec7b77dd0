"""The CSV export. Cells are escaped so that a spreadsheet does not parse text as a formula or a number."""

import codecs
import csv
import io
import json
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any

from gateline.auditor.exports import ExportEntry, Payload
from gateline.auditor.payload_store import parse_payload
from gateline.auditor.person_names import NameResolver
from gateline.auditor.selection import get_record_status
from gateline.auditor.topics import parse_intact_record
from gateline.core import times
from gateline.core.actor import format_actor
from gateline.core.refusals import get_refusing_gate
from gateline.core.untrusted import escape_nonprintable

_BATCH_BYTES = 2**21
_LEADING_COLUMNS = (
    "type",
    "call",
    "agent",
    "on_behalf_of",
    "grant",
    "tool",
    "status",
    "code",
    "gate",
    "outcome",
)
_TRAILING_COLUMNS = ("effect", "policy", "approver", "cost", "of", "trace", "hash")
_CONTENT_COLUMNS = (
    "arguments",
    "context",
    "untrusted_rationale",
    "reasons",
    "detail",
    "note",
    "output",
    "error",
)
_NON_ASCII_CHARACTER = re.compile(r"[^\x00-~]")
_SEMICOLON_BEFORE_FORMULA = re.compile(r';(?=[\s"]*[=+@\uff1d\uff0b\uff20\uff0d-])')
"""In locales with a decimal comma, spreadsheets treat a semicolon as the cell separator."""
_AUTO_CONVERTED_TEXT = re.compile(r"\d[\d.:/+eE -]*|true|false", re.IGNORECASE)


async def generate_csv_lines(
    entries: AsyncIterator[ExportEntry],
    names: NameResolver,
    erasure_seqs: Mapping[str, int],
    *,
    payloads: bool,
) -> AsyncIterator[bytes]:
    columns = (*_LEADING_COLUMNS, *_TRAILING_COLUMNS)
    # Without the byte order mark, Excel decodes the file with the system's code page.
    yield codecs.BOM_UTF8 + format_row(
        [
            "seq",
            "time",
            *columns,
            *(_CONTENT_COLUMNS if payloads else ()),
            "actor",
            "changes",
            "erased",
            "count",
        ]
    )
    async for records, contents in _read_batches(entries):
        for record, content in zip(await names.resolve_records(records), contents, strict=True):
            fields = record | (record.get("decision") or {}) | {"status": get_record_status(record)}
            fields["gate"] = get_refusing_gate(record)
            cells = [fields.get(name) for name in columns]
            cells += [content.get(name) for name in _CONTENT_COLUMNS if payloads]
            cells += [record.get("actor") and format_actor(record["actor"]), record.get("changes")]
            cells.append("erased" if erasure_seqs.get(record.get("call", ""), 0) > record["seq"] else None)
            count = record.get("count", 1)
            yield format_row(
                [
                    record["seq"],
                    times.to_text(record["time"]),
                    *map(format_cell, cells),
                    count if type(count) is int else format_cell(count),
                ]
            )


async def _read_batches(
    entries: AsyncIterator[ExportEntry],
) -> AsyncIterator[tuple[list[dict[str, Any]], list[dict[str, Any]]]]:
    """Yield records and their content in batches, because names are looked up once for each batch."""
    records: list[dict[str, Any]] = []
    contents: list[dict[str, Any]] = []
    content: dict[str, Any] = {}
    byte_count = 0
    async for entry in entries:
        if isinstance(entry, Payload):
            content |= parse_payload(*entry) or {}
            byte_count += len(entry.content)
        elif isinstance(entry, bytes):
            records.append(parse_intact_record(entry))
            contents.append(content)
            content, byte_count = {}, byte_count + len(entry)
            if byte_count > _BATCH_BYTES:
                yield records, contents
                records, contents, byte_count = [], [], 0
    yield records, contents


def format_cell(value: Any) -> str:
    """All but visible text that starts with a letter or digit is JSON, which cannot start a formula."""
    if value is None:
        return ""
    is_plain = (
        isinstance(value, str)
        and value[:1].isalnum()
        and _is_visible(value)
        and not _SEMICOLON_BEFORE_FORMULA.search(value)
    )
    text = str(value) if is_plain else _SEMICOLON_BEFORE_FORMULA.sub(r"\\u003b", _format_json(value))
    return f"'{text}" if text.startswith("-") or _AUTO_CONVERTED_TEXT.fullmatch(text) else text


def _format_json(value: Any) -> str:
    return _NON_ASCII_CHARACTER.sub(
        lambda match: match[0] if _is_visible(match[0]) else json.dumps(match[0])[1:-1],
        json.dumps(value, ensure_ascii=False),
    )


def _is_visible(text: str) -> bool:
    return escape_nonprintable(text) == text.replace("\\", "\\\\")


def format_row(cells: Iterable[object]) -> bytes:
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL).writerow(cells)
    return text.getvalue().encode()
