"""The text that a search matches. It takes every value of a document, so a new field needs no code here."""

import unicodedata
from collections.abc import Container, Iterable, Mapping
from typing import Any

from gateline.core.errors import ConfigError

MAX_QUERY_LENGTH = 200


def normalize_text(text: str) -> str:
    """Remove differences of case and of Unicode form. NUL would end a string in SQLite."""
    return unicodedata.normalize("NFKC", text).casefold().replace("\0", " ")


def parse_query(text: str | None) -> str:
    """Return the substring to find in the result of `build_search_text`. An empty one matches everything."""
    if text and len(text) > MAX_QUERY_LENGTH:
        raise ConfigError(f"the search text has {len(text)} characters; the limit is {MAX_QUERY_LENGTH}")
    return normalize_text((text or "").encode(errors="replace").decode()).replace("\n", " ").strip()


def list_values(document: Mapping[str, Any], excluded_fields: Container[str] = ()) -> list[str]:
    """Return each value at any depth. Below the top level, keys are data too, and give `key: value`."""
    texts: list[str] = []
    pending = [("", value) for name, value in document.items() if name not in excluded_fields]
    while pending:
        label, value = pending.pop()
        if isinstance(value, dict):
            texts.append(label)
            pending += [(f"{name}: ", member) for name, member in value.items()]
        elif isinstance(value, list):
            texts.append(label)
            pending += [("", item) for item in value]
        else:
            texts.append(label if value is None else f"{label}{value}")
    return texts


def build_search_text(values: Iterable[str]) -> str:
    """Put each distinct value on one line, so that no match spans two values."""
    return normalize_text("\n".join([value.replace("\n", " ") for value in dict.fromkeys(values) if value]))
