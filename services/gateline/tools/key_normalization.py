"""Requires each argument of an idempotency key to be sent in its normal form.

The gates compute the key from the JSON as it was sent, but the function receives converted values. Two
representations of one value would give two keys, and the action would run twice.
"""

from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import PurePath
from typing import Any

import orjson
from pydantic_core import to_jsonable_python

from gateline.tools.binary import encode_base64
from gateline.tools.errors import ToolDefinitionError, ToolRefusal


def check_key_type(name: str, schema: dict[str, Any]) -> None:
    """Rejects an argument containing a model or set: defaults and ordering give many representations."""
    pending_schemas, visited_refs = [schema["properties"][name]], set()
    while pending_schemas:
        subschema = pending_schemas.pop()
        if not isinstance(subschema, dict):
            continue
        if "properties" in subschema or subschema.get("uniqueItems"):
            raise ToolDefinitionError(
                f"idempotency_key names {name!r}, which holds a model or a set, so one action could be"
                " written in several ways: make what identifies it an argument of its own, or use CALLER"
            )
        if (target := subschema.get("$ref")) and target not in visited_refs:
            visited_refs.add(target)
            pending_schemas.append(schema.get("$defs", {}).get(target.rpartition("/")[2]))
        pending_schemas += [subschema.get("items"), subschema.get("additionalProperties")]
        pending_schemas += [
            *subschema.get("anyOf", ()),
            *subschema.get("oneOf", ()),
            *subschema.get("prefixItems", ()),
        ]


def check_key_is_normalized(name: str, raw_value: object, value: object) -> None:
    """Raises `ToolRefusal` unless `raw_value` is the normal form of `value`."""
    if (normalized := _normalize_value(value)) != raw_value:
        normalized_json = orjson.dumps(normalized).decode()
        raise ToolRefusal(f"at /{name}: it identifies the action, so write it as {normalized_json:.300}")


def _normalize_value(value: object) -> Any:
    """Returns a JSON value that is identical for equal inputs."""
    if type(value) in (str, int):
        return value
    match value:
        case list() | tuple():
            return [_normalize_value(item) for item in value]
        case Mapping():
            return {str(_normalize_value(key)): _normalize_value(item) for key, item in value.items()}
        case bytes():
            return encode_base64(value)
        case PurePath():
            return str(value)
        case Decimal():
            return int(value) if value.adjusted() < 20 and value == int(value) else float(value)
        case datetime() if value.tzinfo:
            value = value.astimezone(UTC)
        case time() if value.tzinfo:
            value = datetime.combine(date(2000, 1, 2), value).astimezone(UTC).timetz()
    normalized = to_jsonable_python(value)
    if isinstance(normalized, dict | list):  # A validator returned it, so `check_key_type` could not see it.
        raise ToolRefusal(f"a {type(value).__name__} cannot identify an action: it has no single spelling")
    return normalized
