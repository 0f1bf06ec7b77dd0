"""A short preview of a call's arguments, for a row of a list."""

import json
from collections.abc import Mapping
from typing import Any

_MAX_FIELD_COUNT = 8
_MAX_TEXT_LENGTH = 48


def build_preview(arguments: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return names and values as text, breadth first. Each is truncated alone, so none hides another."""
    fields = []
    pending = list(arguments.items())
    for name, value in pending:
        if isinstance(value, dict) and value:
            prefix = name[:_MAX_TEXT_LENGTH]  # Otherwise each member would hold a copy of a long key.
            pending += [(f"{prefix}.{key}", member) for key, member in value.items()]
        else:
            fields.append((name, value))
    omitted_count = len(fields) - _MAX_FIELD_COUNT
    preview = [
        (
            _truncate_text(name),
            _truncate_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)),
        )
        for name, value in fields[:_MAX_FIELD_COUNT]
    ]
    return [*preview, ("…", f"{omitted_count} more")] if omitted_count > 0 else preview


def _truncate_text(text: str) -> str:
    return text if len(text) <= _MAX_TEXT_LENGTH else f"{text[: _MAX_TEXT_LENGTH - 1]}…"
