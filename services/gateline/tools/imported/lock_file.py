"""Reads and writes `gateline.lock`, which holds the accepted definition of every imported tool."""

import json
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from gateline.config.files import read_text, write_atomically
from gateline.core.errors import ConfigError
from gateline.tools.imported.upstream import Definition

FILE_NAME = "gateline.lock"

_VERSION = 1
_CONFLICT_MARKER = re.compile(r"^(<{7}|={7}|>{7}|\|{7})( |$)", re.MULTILINE)
_NON_ASCII = re.compile(r"[^\x00-\x7e]")
_RECOVERY_HINT = "restore it from version control, or delete it and run `gateline tools import`"


@dataclass
class LockedToolset:
    definitions: dict[str, Definition] = field(default_factory=dict)
    instructions: str = ""


class _StoredToolset(msgspec.Struct, forbid_unknown_fields=True):
    tools: dict[str, dict[str, Any]]
    instructions: str | list[str] = ""


def read_lock(root: Path) -> dict[str, LockedToolset]:
    """Return each toolset's entry by name. A missing file has none."""
    if not (file := root / FILE_NAME).exists():
        return {}
    text = read_text(file)
    if marker := _CONFLICT_MARKER.search(text):
        raise ConfigError(
            f"{file} has a merge conflict at line {text.count('\n', 0, marker.start()) + 1}: keep one side,"
            " then run `gateline tools diff`"
        )
    try:
        document = msgspec.convert(json.loads(text, object_pairs_hook=_build_object), dict[str, Any])
        if (version := document.get("version")) != _VERSION:
            raise ConfigError(f"{file} has version {version!r}, and this Gateline reads version {_VERSION}")
        toolsets = msgspec.convert(document.get("toolsets"), dict[str, _StoredToolset])
        return {name: _parse_toolset(toolset) for name, toolset in toolsets.items()}
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file} is not a valid lock file ({error}): {_RECOVERY_HINT}") from None


def write_lock(root: Path, toolsets: dict[str, LockedToolset]) -> None:
    """Keeps the line endings and the mode of an existing file, and follows a symlink."""
    document = {
        "version": _VERSION,
        "toolsets": {name: _serialize_toolset(toolset) for name, toolset in sorted(toolsets.items())},
    }
    text, file = format_json(document) + "\n", root / FILE_NAME
    has_crlf = file.exists() and b"\r\n" in file.read_bytes()
    overwrite_file(file, text.replace("\n", "\r\n") if has_crlf else text)


def overwrite_file(file: Path, text: str) -> None:
    try:
        mode = stat.S_IMODE(file.stat().st_mode) if file.exists() else None
        write_atomically(file.resolve(), text.encode(), mode=mode or 0o666)
        if mode:
            file.chmod(mode)
    except OSError as error:
        raise ConfigError(f"cannot write {file}: {error.strerror}") from None


def format_json(value: Any) -> str:
    """Escapes invisible characters, with which a description could hide text from its reviewer."""
    text = json.dumps(value, indent=2, ensure_ascii=False)
    return _NON_ASCII.sub(lambda match: _escape_if_invisible(match[0]), text)


def serialize_definition(definition: Definition) -> dict[str, Any]:
    """Return the entry of `definition` in the lock file."""
    fields = definition.to_dict() | {"description": _split_lines(definition.description), "name": None}
    if definition.side_effect == "WRITE":  # The default, which would seem to contradict a rule.
        del fields["side_effect"]
    return {name: _sort_keys(value) for name, value in sorted(fields.items()) if value}


def _escape_if_invisible(character: str) -> str:
    is_variation_selector = "\ufe00" <= character <= "\ufe0f" or character >= "\U000e0100"
    return character if character.isprintable() and not is_variation_selector else json.dumps(character)[1:-1]


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A merge can leave a tool twice, and the reviewer may have read the entry that would be ignored."""
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key!r} occurs twice")
        members[key] = value
    return members


def _parse_toolset(stored: _StoredToolset) -> LockedToolset:
    definitions = {}
    for name, fields in stored.tools.items():
        try:
            description = _join_lines(msgspec.convert(fields.get("description", ""), str | list[str]))
            definitions[name] = msgspec.convert(
                {"input_schema": {}, **fields, "name": name, "description": description}, Definition
            )
        except msgspec.ValidationError as error:
            raise ValueError(f"tool {name!r}: {error}") from None
    return LockedToolset(definitions, _join_lines(stored.instructions))


def _serialize_toolset(toolset: LockedToolset) -> dict[str, Any]:
    tools = {
        name: serialize_definition(definition) for name, definition in sorted(toolset.definitions.items())
    }
    instructions = {"instructions": _split_lines(toolset.instructions)} if toolset.instructions else {}
    return instructions | {"tools": tools}


def _split_lines(text: str) -> str | list[str]:
    """One line of text on each line of the file, so that a diff shows which one changed."""
    return text.split("\n") if "\n" in text else text


def _join_lines(lines: str | list[str]) -> str:
    return lines if isinstance(lines, str) else "\n".join(lines)


def _sort_keys(value: Any, *, keep_order: bool = False) -> Any:
    """Keeps the order of `properties`, in which a model writes its arguments."""
    if isinstance(value, list):
        return [_sort_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    keys = value if keep_order else sorted(value)
    return {key: _sort_keys(value[key], keep_order=key == "properties" and not keep_order) for key in keys}
