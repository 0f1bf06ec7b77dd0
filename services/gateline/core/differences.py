"""Compares two versions of a configuration value, key by key."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any, TypedDict

MAX_VALUE_LENGTH = 300
_CONTEXT_LENGTH = 40
_BARE_TEXT = re.compile(r"[\w.:/@+-]+", re.ASCII)


class Difference(TypedDict):
    """One changed key. Values are text, since a chain record can hold no float and no non-ASCII key."""

    subject: str
    """`settings`, `policy`, `tenant_defaults`, `tenant NAME` or `tool NAME`."""
    key: str | None
    """A dotted path, or null if the whole subject was added or removed."""
    old: str | None
    """Null if the key was not set."""
    new: str | None


def find_differences(subject: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[Difference]:
    """Compare the leaves of `old` and `new`. A list is one leaf, and None equals an absent key."""
    return list(_iterate_differences(subject, (), old, new))


def format_difference(difference: Difference) -> str:
    subject, key, old, new = difference["subject"], difference["key"], difference["old"], difference["new"]
    if key is None:
        return f"{subject}: remove ({old})" if new is None else f"{subject}: add ({new})"
    return f"{subject}: {key}: {old or '(unset)'} -> {new or '(unset)'}"


def _iterate_differences(subject: str, path: tuple[str, ...], old: Any, new: Any) -> Iterator[Difference]:
    if (old or new) and all(value is None or isinstance(value, Mapping) for value in (old, new)):
        old, new = old or {}, new or {}
        for key in {**old, **new}:
            yield from _iterate_differences(subject, (*path, key), old.get(key), new.get(key))
        return
    old_text, new_text = _format_value(old), _format_value(new)
    if old_text == new_text and isinstance(old, str) != isinstance(new, str):
        old_text, new_text = json.dumps(old), json.dumps(new)
    if path and old_text != new_text:
        # Long values are shown from just before their first difference.
        start = 0
        if old_text and new_text and max(len(old_text), len(new_text)) > MAX_VALUE_LENGTH:
            pairs = enumerate(zip_longest(old_text, new_text))
            start = max(next(index for index, (a, b) in pairs if a != b) - _CONTEXT_LENGTH, 0)
        yield Difference(
            subject=subject,
            key=_truncate_text(".".join(path), 0),
            old=old_text and _truncate_text(old_text, start),
            new=new_text and _truncate_text(new_text, start),
        )


def _format_value(value: Any) -> str | None:
    if value is None or (isinstance(value, str) and _BARE_TEXT.fullmatch(value)):
        return value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _truncate_text(text: str, start: int) -> str:
    end = start + MAX_VALUE_LENGTH
    return f"{'...' if start else ''}{text[start:end]}{'...' if len(text) > end else ''}"
