"""Makes every `bytes` argument base64 text in JSON. By default pydantic takes the text's own UTF-8 bytes."""

import base64
from contextlib import suppress
from typing import Any

from pydantic import EncodedBytes, EncodedStr
from pydantic_core import core_schema

from gateline.tools.errors import ToolDefinitionError

_NON_SCHEMA_KEYS = ("default", "metadata", "serialization", "function", "expected", "members")


def require_base64(schema: Any, *, has_custom_init: bool = False) -> Any:
    """Return a copy of a core schema in which `bytes` is base64, or `schema` itself if it has no `bytes`.

    A type or a model that declares its own encoding is unchanged.
    """
    if isinstance(schema, list | tuple):
        items = [require_base64(item, has_custom_init=has_custom_init) for item in schema]
        return schema if all(a is b for a, b in zip(items, schema, strict=True)) else type(schema)(items)
    if not isinstance(schema, dict):
        return schema
    # Otherwise `schema` maps field names, which can be any text, to schemas.
    is_schema = isinstance(schema.get("type"), str)
    if is_schema and _declares_encoding(schema):
        return schema
    if is_schema and schema["type"] == "bytes":
        if has_custom_init:
            raise ToolDefinitionError("a model with its own __init__ has a bytes field: use Base64Bytes")
        return _build_base64_schema(schema)
    has_custom_init |= is_schema and bool(schema.get("custom_init"))
    replaced = {
        key: replacement
        for key, value in schema.items()
        if not (is_schema and key in _NON_SCHEMA_KEYS)
        and (replacement := require_base64(value, has_custom_init=has_custom_init)) is not value
    }
    return schema | replaced if replaced else schema


def encode_base64(value: bytes | bytearray) -> str:
    return base64.b64encode(value).decode()


def _declares_encoding(schema: dict[str, Any]) -> bool:
    validator = schema["function"].get("function") if isinstance(schema.get("function"), dict) else None
    is_encoded_type = isinstance(getattr(validator, "__self__", None), EncodedBytes | EncodedStr)
    return is_encoded_type or "val_json_bytes" in schema.get("config", ())


def _build_base64_schema(schema: dict[str, Any]) -> core_schema.CoreSchema:
    lengths = {name: 4 * -(-schema[name] // 3) for name in ("min_length", "max_length") if name in schema}
    text_schema = core_schema.str_schema(
        **lengths, metadata={"pydantic_js_updates": {"contentEncoding": "base64"}}
    )
    bytes_schema: Any = {key: value for key, value in schema.items() if key not in ("ref", "metadata")}
    return core_schema.no_info_before_validator_function(
        _decode_base64,
        bytes_schema,
        ref=schema.get("ref"),
        json_schema_input_schema=text_schema,
        metadata=schema.get("metadata"),
    )


def _decode_base64(value: object) -> object:
    """Accepts only the canonical text, so that the policy and the idempotency key see one spelling."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        if encode_base64(decoded := base64.b64decode(value)) == value:
            return decoded
    raise ValueError("expected standard base64 with padding")
