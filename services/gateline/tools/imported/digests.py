"""Digests of what a definition means, so that a change of spelling alone withholds nothing."""

import hashlib
import json
import unicodedata
from collections.abc import Iterable
from typing import Any

from gateline.core.canonical_schema import SUBSCHEMA_KEYWORDS
from gateline.core.schema_graph import SCHEMA_MAP_KEYWORDS
from gateline.tools.imported.upstream import Definition

_DEFINITIONS = "#/$defs/"
_SCHEMA_FIELDS = ("input_schema", "output_schema")
_IGNORED_KEYWORDS = ("$schema", "$comment")
_SET_KEYWORDS = ("required", "enum", "type", "allOf", "anyOf", "oneOf", "examples")
_DEFAULT_VALUES: dict[str, Any] = {
    **dict.fromkeys(("title", "description"), ""),
    **{keyword: {} for keyword in ("properties", "patternProperties", "$defs", "definitions")},
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly", "writeOnly"), False),
    **dict.fromkeys(("minLength", "minItems", "minProperties"), 0),
    "required": [],
}
_OPEN_KEYWORDS = ("additionalProperties", "items")
"""`true` is their default, except that it also marks members as evaluated for the `unevaluated` keywords."""


def compute_definition_digest(definition: Definition) -> str:
    """Covers descriptions too, since a model reads them as instructions."""
    fields = normalize_definition(definition)
    schemas = {name: _number_definitions(fields[name]) for name in _SCHEMA_FIELDS if name in fields}
    return _compute_digest(fields | schemas)


def compute_text_digest(text: str) -> str:
    return _compute_digest(_normalize_text(text))


def normalize_definition(definition: Definition) -> dict[str, Any]:
    """Return its fields without the differences that alter no meaning, except the names in `$defs`."""
    fields = definition.to_dict() | {
        "description": _normalize_text(definition.description),
        "title": _normalize_text(definition.title or ""),
    }
    for name in _SCHEMA_FIELDS:
        fields[name] = _normalize_schema(fields[name], '"unevaluated' in json.dumps(fields[name]))
    return {name: _normalize_numbers(value) for name, value in fields.items() if value}


def _compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _normalize_text(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def _normalize_numbers(value: Any) -> Any:
    match value:
        case dict():
            return {key: _normalize_numbers(item) for key, item in value.items()}
        case list():
            return [_normalize_numbers(item) for item in value]
        case float() if value.is_integer():
            return int(value)
    return value


def _normalize_schema(schema: Any, has_unevaluated: bool) -> Any:
    """Descends only into subschemas, so a property or a `default` that has a keyword's name is preserved."""
    if isinstance(schema, list):
        return [_normalize_schema(subschema, has_unevaluated) for subschema in schema]
    if not isinstance(schema, dict):
        return {} if schema is True else schema
    normalized = {}
    for keyword, value in schema.items():
        if keyword in SUBSCHEMA_KEYWORDS:
            value = _normalize_schema(value, has_unevaluated)
        elif keyword in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
            value = {name: _normalize_schema(member, has_unevaluated) for name, member in value.items()}
        elif keyword in ("title", "description") and isinstance(value, str):
            value = _normalize_text(value)
        elif keyword == "dependentRequired" and isinstance(value, dict):
            value = {
                name: _sort_members(names) if type(names) is list else names for name, names in value.items()
            }
        if keyword in _SET_KEYWORDS and isinstance(value, list):
            value = _sort_members(value)
        if keyword == "type" and isinstance(value, list) and len(value) == 1:
            (value,) = value
        is_default = keyword in _DEFAULT_VALUES and value == _DEFAULT_VALUES[keyword]
        is_open = keyword in _OPEN_KEYWORDS and value == {} and not has_unevaluated
        if not (is_default or is_open or keyword in _IGNORED_KEYWORDS):
            normalized[keyword] = value
    return normalized


def _number_definitions(schema: Any) -> Any:
    """Rename the `$defs` entries in the order of their first use, so that their own names do not count."""
    definitions = schema.get("$defs") if isinstance(schema, dict) else None
    if not isinstance(definitions, dict):
        return schema
    names: list[str] = []

    def rename_references(node: Any) -> Any:
        if isinstance(node, list):
            return [rename_references(item) for item in node]
        if not isinstance(node, dict):
            return node
        renamed = {}
        for keyword, value in sorted(node.items()):
            if keyword in SUBSCHEMA_KEYWORDS:
                value = rename_references(value)
            elif keyword in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                value = {name: rename_references(value[name]) for name in sorted(value)}
            elif keyword == "$ref" and (name := str(value).removeprefix(_DEFINITIONS)) in definitions:
                if name not in names:
                    names.append(name)
                value = f"{_DEFINITIONS}{names.index(name)}"
            renamed[keyword] = value
        return renamed

    numbered = rename_references({keyword: value for keyword, value in schema.items() if keyword != "$defs"})
    # `names` grows while its entries are renamed.
    numbered["$defs"] = {str(index): rename_references(definitions[name]) for index, name in enumerate(names)}
    # An entry that no plain reference uses keeps its name, since a model reads it too.
    numbered["$defs"] |= {f"${name}": definitions[name] for name in definitions.keys() - set(names)}
    return numbered


def _sort_members(members: Iterable[Any]) -> list[Any]:
    return sorted(members, key=lambda member: json.dumps(_normalize_numbers(member), sort_keys=True))
