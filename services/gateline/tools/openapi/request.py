"""Builds an HTTP request from a pinned template and a call's arguments. It does no I/O."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final
from urllib.parse import quote, unquote

import aiohttp
import orjson

from gateline.tools.errors import ToolRefusal
from gateline.tools.openapi import styles
from gateline.tools.openapi.template import (
    PATH_VARIABLE,
    BodyBinding,
    RequestTemplate,
    Serialization,
    compile_path_pattern,
)

_DEFAULT_SERIALIZATION: Final = Serialization(style="form", explode=True)
_MAX_DECODING_ROUNDS: Final = 3


@dataclass
class HttpRequest:
    method: str
    path: str
    query: list[str] = field(default_factory=list, repr=False)
    cookies: list[str] = field(default_factory=list, repr=False)
    """`path`, `query` and `cookies` are percent-encoded."""
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    """By lower-case name."""
    body: bytes | aiohttp.MultipartWriter | None = None


def build_request(
    template: RequestTemplate, arguments: Mapping[str, Any], *, allows_encoded_slashes: bool = False
) -> HttpRequest:
    """Raises `ToolRefusal` if an argument cannot be sent as data."""
    path, _, fixed_query = template["path"].partition("?")
    request = HttpRequest(template["method"], "", [quote(fixed_query, safe="%&=")] if fixed_query else [])
    bindings, path_values = template["parameters"], {}
    reserved_names = {
        *(binding["name"] for binding in bindings.values() if binding["location"] in ("query", "cookie")),
        *(pair.partition("=")[0] for pair in fixed_query.split("&")),
        template["token"].get("name", ""),
        "_method",
    }
    for argument, binding in bindings.items():
        name, value = binding["name"], arguments.get(argument)
        if binding["location"] == "path":
            path_values[name] = styles.serialize_path_value(binding, value)
        elif value is not None and binding["location"] == "header":
            request.headers[name.lower()] = styles.serialize_header_value(binding, value)
        elif value is not None:
            pairs = styles.serialize_pairs(name, binding, value, reserved_names - {name})
            destination = request.query if binding["location"] == "query" else request.cookies
            destination += map("=".join, pairs)
    request.path = "/".join(
        _expand_segment(segment, path_values, allows_encoded_slashes=allows_encoded_slashes)
        for segment in path.split("/")
    )
    for excluded_path in template.get("excluded_paths", ()):
        if compile_path_pattern(excluded_path).fullmatch(unquote(request.path).rstrip("/")):
            raise ToolRefusal(f"the path arguments select another operation, {excluded_path}")
    if "accept" in template:
        request.headers["accept"] = template["accept"]
    if "body" in template:
        fields = {name: value for name, value in arguments.items() if name not in bindings}
        _set_body(request, template["body"], fields)
    return request


def _expand_segment(segment: str, values: Mapping[str, str], *, allows_encoded_slashes: bool) -> str:
    parts = PATH_VARIABLE.split(segment)
    names = parts[1::2]
    expanded = "".join(
        values[part] if index % 2 else quote(part, safe="%!$&'()*+,;=:@") for index, part in enumerate(parts)
    )
    if not names:
        return expanded
    # Encoding is not enough: proxies and routers decode a path, some more than once, before they match it.
    decoded = expanded
    for _ in range(_MAX_DECODING_ROUNDS):
        decoded = unquote(decoded)
    pieces = re.split(r"[/\\]", decoded)
    label = " and ".join(map(repr, names))
    if len(pieces) > 1 and not allows_encoded_slashes:
        raise ToolRefusal(f"{label} must be one path segment, so it cannot contain '/' or '\\'")
    if (
        not all(values[name] for name in names)
        or any(piece.strip() == "" or piece.partition(";")[0].strip() in (".", "..") for piece in pieces)
        or re.search(r"[\x00-\x1f\x7f]", decoded)
    ):
        raise ToolRefusal(
            f"{label} is part of the path, so it cannot be empty, '.' or '..', or contain a control character"
        )
    return expanded


def _set_body(request: HttpRequest, binding: BodyBinding, fields: dict[str, Any]) -> None:
    if not fields and (request.method in ("GET", "HEAD") or "argument" in binding):
        return
    value: Any = fields[binding["argument"]] if "argument" in binding else fields
    if not (fields or binding["is_required"]):
        return
    if binding["format"] == "multipart":
        request.body = _build_multipart(binding, _check_form(binding, value))
        request.headers["content-type"] = request.body.content_type
        return
    request.headers["content-type"] = binding["media_type"]
    match binding["format"]:
        case "json":
            request.body = orjson.dumps(value)
        case "form":
            request.body = _encode_form(binding, _check_form(binding, value))
        case "text":
            request.body = styles.format_scalar(value).encode()
        case "binary":
            request.body = _decode_base64(binding["argument"], value)


def _check_form(binding: BodyBinding, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ToolRefusal("the body is a form, so it must be an object")
    for name in value.keys() - binding["fields"]:
        styles.check_field_name(name, (*binding["fields"], "_method"))
    return value


def _encode_form(binding: BodyBinding, fields: dict[str, Any]) -> bytes:
    names, pairs = {*binding["fields"], *fields, "_method"}, []
    for name, value in fields.items():
        # Without an Encoding Object, an object has the media type `application/json`.
        default = (
            Serialization(style="json", explode=False) if type(value) is dict else _DEFAULT_SERIALIZATION
        )
        serialization = binding["serializations"].get(name, default)
        pairs += styles.serialize_pairs(name, serialization, value, names)
    return "&".join(map("=".join, pairs)).encode()


def _build_multipart(binding: BodyBinding, fields: dict[str, Any]) -> aiohttp.MultipartWriter:
    writer = aiohttp.MultipartWriter("form-data")
    for name, value in fields.items():
        if not name.isprintable() or re.search(r'["\\]', name):
            raise ToolRefusal(f"{name!r} cannot be the name of a multipart field")
        for item in value if isinstance(value, list) else [value]:
            disposition = f'form-data; name="{name}"'
            if name in binding["files"]:
                content, media_type = _decode_base64(name, item), binding["files"][name]
                disposition += f'; filename="{name}"'
            else:
                content = styles.format_scalar(item).encode()
                media_type = "application/json" if type(item) is dict else "text/plain; charset=utf-8"
            writer.append(content, {"Content-Type": media_type, "Content-Disposition": disposition})
    return writer


def _decode_base64(name: str, text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise ToolRefusal(f"{name!r} must be base64") from None
