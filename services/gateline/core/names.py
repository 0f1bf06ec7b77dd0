"""Validates names, which are used in topic names, principals, paths and audit records."""

import re

from gateline.core.errors import ConfigError

_SLUG = (
    re.compile(r"[a-z0-9][a-z0-9_-]{0,62}"),
    "1 to 63 lower-case letters, digits, '-' or '_', starting with a letter or digit",
)
_IDENTITY = (
    re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@+:-]{0,127}"),
    "1 to 128 ASCII letters, digits or any of _ . @ + : -, starting with a letter or digit",
)
_RULES = {
    "tenant": _SLUG,
    "toolset": _SLUG,
    "lock": _SLUG,
    "label": _SLUG,
    "role": _SLUG,
    "agent": _IDENTITY,
    "approver": _IDENTITY,
    "person": _IDENTITY,
    "meter": (re.compile(r"[A-Za-z][A-Za-z0-9_]{0,62}"), "a letter, then letters, digits or '_'"),
    "tool": (re.compile(r"[A-Za-z0-9_.:/-]{1,128}"), "1 to 128 ASCII letters, digits or any of _ . : / -"),
    "capability": (
        re.compile(r"[A-Za-z0-9_.:/@-]{1,200}"),
        "1 to 200 ASCII letters, digits or any of _ . : / @ -",
    ),
}


def get_name_pattern(kind: str) -> str:
    """Return the rule for names of this kind as a JSON Schema pattern."""
    return f"^{_RULES[kind][0].pattern}$"


def is_name(kind: str, name: object) -> bool:
    return isinstance(name, str) and _RULES[kind][0].fullmatch(name) is not None


def check_name(kind: str, name: str) -> str:
    """Return `name` if it is a valid name of this kind, else raise `ConfigError`."""
    if kind == "capability" and isinstance(name, str) and re.search(r"[*?]", name):
        raise ConfigError(f"capability {name!r} has a wildcard: capabilities match exactly, so name each one")
    if not is_name(kind, name):
        raise ConfigError(f"{name!r} is not a valid {kind} name: use {_RULES[kind][1]}")
    return name
