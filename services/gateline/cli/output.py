"""CLI output. Control and invisible characters in untrusted text are escaped before printing."""

import json
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gateline.core.untrusted import escape_nonprintable


def print_text(text: str, *, error: bool = False) -> None:
    """Print multi-line `text`, escaping control characters and bidirectional marks."""
    print(
        "\n".join(map(escape_nonprintable, text.split("\n"))),
        file=sys.stderr if error else sys.stdout,
        flush=True,
    )


def print_line(text: str) -> None:
    """Print `text` as one line. Newlines are escaped too, so that untrusted text cannot forge a line."""
    print(escape_nonprintable(text), flush=True)


def print_json(value: Any) -> None:
    """Print `value` as one line of ASCII JSON, which is safe in a terminal."""
    print(json.dumps(value, default=str), flush=True)


def to_json_text(value: Any) -> str:
    """Return `value` as one line of JSON, with invisible characters escaped and other Unicode intact."""
    return escape_invisible(json.dumps(value, ensure_ascii=False))


def print_changes(lines: Iterable[str]) -> None:
    """Print lines whose values are JSON text, so their backslashes are escaped already."""
    for line in lines:
        print(escape_invisible(line), flush=True)


def escape_invisible(text: str) -> str:
    """Write each control or invisible character as a JSON escape, and keep backslashes."""
    invisible_characters = {
        character for character in set(text) - {"\\"} if escape_nonprintable(character) != character
    }
    return text.translate({ord(character): json.dumps(character)[1:-1] for character in invisible_characters})


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from gateline.cli.table import format_table

    max_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    print("\n".join(format_table([columns, *rows], max_width)), flush=True)


def print_rows(rows: Iterable[Mapping[str, Any]], columns: Sequence[str], *, as_json: bool) -> None:
    """Print each row as a JSON object with all of its fields, or print a table of `columns`."""
    if as_json:
        for row in rows:
            print_json(row)
    else:
        headings = [name.replace("_", " ") for name in columns]
        print_table(headings, ([_format_cell(row.get(name)) for name in columns] for row in rows))


def print_result(text: str, fields: Mapping[str, Any], *, as_json: bool) -> None:
    """Print a command's result: `fields` if `as_json` is set, otherwise `text`."""
    if as_json:
        print_json(fields)
    else:
        print_text(text)


def print_withheld_tools(withheld: Mapping[str, str]) -> None:
    for name, cause in withheld.items():
        print_text(f"tool {name} is withheld: {cause}")


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_text(f"warning: {warning}", error=True)


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def print_error(error: Exception, *, as_json: bool) -> None:
    if as_json:
        print_json({"error": str(error), "kind": type(error).__name__})
    print_text(f"error: {error}", error=True)


def _format_cell(value: Any) -> Any:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(value) if isinstance(value, list) else value
