"""One form for JSON Schemas that differ only in their documentation or in the order of a set."""

from typing import Any

import orjson

from gateline.core.schema_graph import SCHEMA_MAP_KEYWORDS

_ANNOTATION_KEYWORDS = frozenset({"title", "description", "examples", "$comment"})
_SET_KEYWORDS = frozenset({"required", "enum", "type"})
SUBSCHEMA_KEYWORDS = frozenset(
    {"allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contentSchema"}
    | {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
    | {"additionalProperties", "unevaluatedProperties", "propertyNames"}
)


def canonicalize_schema(schema: Any) -> Any:
    """Descends only into subschemas, so a property or a `default` that has a keyword's name is preserved."""
    if isinstance(schema, list):
        return [canonicalize_schema(subschema) for subschema in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        keyword: _canonicalize_value(keyword, value)
        for keyword, value in schema.items()
        if keyword not in _ANNOTATION_KEYWORDS
    }


def _canonicalize_value(keyword: str, value: Any) -> Any:
    if keyword in SUBSCHEMA_KEYWORDS:
        return canonicalize_schema(value)
    if keyword in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
        return {name: canonicalize_schema(subschema) for name, subschema in value.items()}
    if keyword in _SET_KEYWORDS and isinstance(value, list):
        return sorted(value, key=lambda member: orjson.dumps(member, option=orjson.OPT_SORT_KEYS))
    return value
