"""Converts an operation's Request Body Object to arguments."""

from typing import Any, Final, Literal, NamedTuple

from openapi_pydantic import Encoding

from gateline.tools.openapi.document import OpenApiDocument, UnsupportedOperationError, parse_object
from gateline.tools.openapi.parameters import STYLES
from gateline.tools.openapi.schemas import ANNOTATIONS, Schema, SchemaConverter
from gateline.tools.openapi.template import BodyBinding, Serialization, get_essence, is_json_media_type

type _Format = Literal["json", "form", "multipart", "text", "binary"]

_FORMAT_PREFERENCE: Final = ("json", "form", "multipart", "text", "binary")
_MERGEABLE_KEYWORDS: Final = (
    ANNOTATIONS | {"$ref", "allOf", "type", "format", "properties", "required", "additionalProperties"}
)  # fmt: skip
_BASE64_SCHEMA: Final = {"type": "string", "contentEncoding": "base64"}
_OCTET_STREAM: Final = "application/octet-stream"


class BodyArguments(NamedTuple):
    binding: BodyBinding
    schema: Schema
    """An object schema, whose properties become arguments."""


def convert_body(document: OpenApiDocument, converter: SchemaConverter, source: Any) -> BodyArguments | None:
    """Returns None if the body has no content."""
    fields = document.resolve_object(source, "the request body")
    content = document.resolve_object(fields.get("content") or {}, "the request body's `content`")
    if not content:
        return None
    media_type, body_format, media, schema = _select_media_type(document, converter, content)
    is_required = fields.get("required") is True
    binding = BodyBinding(media_type=media_type, format=body_format, is_required=is_required)
    if body_format in ("text", "binary"):
        is_text = body_format == "text" and _get_types(converter, schema) == {"string"}
        schema = schema if is_text else _BASE64_SCHEMA if body_format == "binary" else {"type": "string"}
        merged = None
    else:
        merged = _merge_object(converter, schema)
    if body_format in ("form", "multipart"):
        _bind_form_fields(document, converter, binding, media, merged, schema)
    if merged is None:
        binding["argument"] = "body"
        if isinstance(schema, dict) and isinstance(description := fields.get("description"), str):
            schema = {"description": description} | schema
        merged = {"properties": {"body": schema}, "required": ["body"] if is_required else []}
    elif fields.get("required") is False and (required := merged.pop("required")):
        merged["dependentRequired"] = {
            name: others
            for name in merged["properties"]
            if (others := [other for other in required if other != name])
        }
    return BodyArguments(binding, merged)


def _select_media_type(
    document: OpenApiDocument, converter: SchemaConverter, content: dict[str, Any]
) -> tuple[str, _Format, dict[str, Any], Any]:
    candidates = []
    for media_type, source in content.items():
        media = document.resolve_object(source or {}, f"the media type {media_type!r}")
        schema = converter.convert_schema(media.get("schema") or {})
        if (body_format := _find_format(converter, get_essence(media_type), schema)) is None:
            continue
        if "*" in media_type:
            media_type = {"json": "application/json", "text": "text/plain"}.get(body_format, _OCTET_STREAM)
        rank = _FORMAT_PREFERENCE.index(body_format), get_essence(media_type) != "application/json"
        candidates.append((rank, (media_type, body_format, media, schema)))
    if not candidates:
        raise UnsupportedOperationError(
            f"its body is structured data in {', '.join(content)}: only JSON and forms can be built"
        )
    selected = min(candidates, key=lambda candidate: candidate[0])[1]
    if not (selected[0].isascii() and selected[0].isprintable()):
        raise UnsupportedOperationError(f"{selected[0]!r} is not a valid media type")
    return selected


def _find_format(converter: SchemaConverter, media_type: str, schema: Any) -> _Format | None:
    if is_json_media_type(media_type):
        return "json"
    types = _get_types(converter, schema)
    if media_type in ("application/x-www-form-urlencoded", "multipart/form-data"):
        if types and "object" not in types:
            return None
        return "multipart" if media_type == "multipart/form-data" else "form"
    is_structured = bool(types - {"string"}) or any(
        isinstance(conjunct, dict) and conjunct.keys() & {"properties", "oneOf", "anyOf"}
        for conjunct in converter.list_conjuncts(schema)
    )
    if media_type in ("*/*", "application/*", "application/*+json"):
        return "binary" if _is_binary(converter, schema) else "json"
    if is_structured:
        return None
    is_text = media_type.startswith("text/") or media_type.endswith(("xml", "yaml", "ndjson", "graphql"))
    return "text" if is_text or (types and not _is_binary(converter, schema)) else "binary"


def _get_types(converter: SchemaConverter, schema: Any) -> set[str]:
    declared = [part.get("type") for part in converter.list_conjuncts(schema) if isinstance(part, dict)]
    names = {str(name) for value in declared if value for name in (value if type(value) is list else [value])}
    return names - {"null"}


def _is_binary(converter: SchemaConverter, schema: Any) -> bool:
    """Also true for an optional file and an array of files."""
    for part in converter.list_conjuncts(schema):
        if isinstance(part, dict) and "contentEncoding" not in part:
            if part.get("format") == "binary" or "contentMediaType" in part:
                return True
            members = [*part.get("anyOf", ()), *([part["items"]] if "items" in part else [])]
            if any(_is_binary(converter, item) for item in members if _is_inline(item)):
                return True
    return False


def _is_inline(schema: Any) -> bool:
    return isinstance(schema, dict) and "$ref" not in schema


def _merge_object(converter: SchemaConverter, schema: Any) -> Schema | None:
    """Returns one object schema for all of `allOf`, or None if the body is no plain object."""
    conjuncts = converter.list_conjuncts(schema)
    if not all(isinstance(part, dict) and part.keys() <= _MERGEABLE_KEYWORDS for part in conjuncts):
        return None
    additional = [part["additionalProperties"] for part in conjuncts if "additionalProperties" in part]
    declares_members = False in additional or any("properties" in part for part in conjuncts)
    if _get_types(converter, schema) - {"object"} or not declares_members:
        return None
    schemas_by_name: dict[str, list[Any]] = {}
    for part in conjuncts:
        for name, member in part.get("properties", {}).items():
            schemas_by_name.setdefault(name, []).append(member)
    required = list(dict.fromkeys(name for part in conjuncts for name in part.get("required", ())))
    merged: Schema = {
        "properties": {name: _intersect_schemas(members) for name, members in schemas_by_name.items()},
        "required": required,
    }
    if additional and False not in additional:
        merged["additionalProperties"] = _intersect_schemas(additional)
    for name in required:
        merged["properties"].setdefault(name, merged.get("additionalProperties", {}))
    return merged


def _intersect_schemas(schemas: list[Any]) -> Any:
    return schemas[0] if all(schema == schemas[0] for schema in schemas) else {"allOf": schemas}


def _bind_form_fields(
    document: OpenApiDocument,
    converter: SchemaConverter,
    binding: BodyBinding,
    media: dict[str, Any],
    merged: Schema | None,
    schema: Any,
) -> None:
    """Records how each field is encoded, and changes the schema of a file in `merged` to base64."""
    encodings = {
        name: parse_object(Encoding, document.resolve_object(fields, label), label)
        for name, fields in document.resolve_object(media.get("encoding") or {}, "`encoding`").items()
        if (label := f"the encoding of {name!r}")
    }
    parts = [part for part in converter.list_conjuncts(schema) if isinstance(part, dict)]
    branches = [branch for part in parts for branch in (*part.get("anyOf", ()), *part.get("oneOf", ()))]
    parts += [part for branch in branches for part in converter.list_conjuncts(branch) if type(part) is dict]
    properties = {name: member for part in parts for name, member in part.get("properties", {}).items()}
    binding["fields"] = sorted(properties)
    if binding["format"] == "form":
        binding["serializations"] = {
            name: _convert_encoding(name, encoding) for name, encoding in encodings.items()
        }
        return
    binding["files"] = {}
    for name, member in properties.items():
        if _is_binary(converter, member):
            if merged is None:
                raise UnsupportedOperationError(f"the file {name!r} is in a form that is no plain object")
            declared = (encodings[name].contentType or "") if name in encodings else ""
            is_exact = declared and declared.isprintable() and not {"*", ","} & set(declared)
            binding["files"][name] = declared if is_exact else _OCTET_STREAM
            is_array = "array" in _get_types(converter, member)
            annotations = {key: member[key] for key in ("title", "description") if key in member}
            file_schema = {"type": "array", "items": _BASE64_SCHEMA} if is_array else _BASE64_SCHEMA
            merged["properties"][name] = annotations | file_schema


def _convert_encoding(name: str, encoding: Encoding) -> Serialization:
    is_json = is_json_media_type(encoding.contentType or "")
    style = encoding.style or ("json" if is_json and encoding.explode is None else "form")
    if style not in (*STYLES["query"], "json"):
        raise UnsupportedOperationError(f"the form field {name!r} has the unknown style {style!r}")
    return Serialization(
        style=style, explode=style == "form" if encoding.explode is None else encoding.explode
    )
