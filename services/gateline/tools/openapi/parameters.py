"""Converts an operation's Parameter Objects to arguments."""

import re
from collections.abc import Collection, Iterable
from typing import Any, Final, NamedTuple

from openapi_pydantic import Parameter

from gateline.tools.openapi.document import OpenApiDocument, UnsupportedOperationError, parse_object
from gateline.tools.openapi.schemas import Schema, SchemaConverter
from gateline.tools.openapi.template import PATH_VARIABLE, Location, ParameterBinding, is_json_media_type

HTTP_TOKEN: Final = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
STYLES: Final = {
    "path": ("simple", "label", "matrix"),
    "query": ("form", "spaceDelimited", "pipeDelimited", "deepObject"),
    "header": ("simple",),
    "cookie": ("form",),
}
"""By location. The first is the default."""
_RESERVED_HEADER: Final = re.compile(
    r"accept|accept-encoding|authorization|cookie|content-(type|length|encoding)|transfer-encoding|te|trailer"
    r"|connection|keep-alive|upgrade|expect|host|forwarded|proxy-.*|traceparent|tracestate"
    r"|x-(forwarded-.*|host|http-method.*|method-override|(original|rewrite)-ur[il])"
)
"""These select a request's target, method, identity or framing, so no argument may set them."""


class ParameterArgument(NamedTuple):
    binding: ParameterBinding
    schema: Schema
    is_required: bool


def convert_parameters(
    document: OpenApiDocument,
    converter: SchemaConverter,
    path: str,
    sources: Iterable[Any],
    supplied: Collection[tuple[str, str]],
) -> list[ParameterArgument]:
    """`supplied` has the location and name of each parameter that the configuration sets."""
    variables, arguments = PATH_VARIABLE.findall(path), {}
    for source in sources:
        fields = document.resolve_object(source, "a parameter")
        parameter = parse_object(Parameter, fields, f"the parameter {fields.get('name')!r}")
        location, name = parameter.param_in.value, parameter.name
        key = location, name.lower() if location == "header" else name
        if (
            key in supplied
            or (location == "header" and _RESERVED_HEADER.fullmatch(key[1]))
            or (location == "path" and name not in variables)
        ):
            continue
        if location in ("header", "cookie") and not HTTP_TOKEN.fullmatch(name):
            raise UnsupportedOperationError(f"{name!r} is not a valid {location} name")
        # An operation's parameter follows, and replaces, the path item's.
        arguments[key] = _convert_parameter(converter, parameter, fields)
    for name in variables:
        binding = ParameterBinding(name=name, location="path", style="simple", explode=False)
        arguments.setdefault(("path", name), ParameterArgument(binding, {"type": "string"}, True))
    return list(arguments.values())


def _convert_parameter(
    converter: SchemaConverter, parameter: Parameter, fields: dict[str, Any]
) -> ParameterArgument:
    location: Location = parameter.param_in.value
    style = parameter.style or STYLES[location][0]
    if style not in STYLES[location]:
        raise UnsupportedOperationError(
            f"the {location} parameter {parameter.name!r} has the style {style!r}:"
            f" expected {' or '.join(STYLES[location])}"
        )
    source = fields.get("schema", {})
    if isinstance(content := fields.get("content"), dict) and content:
        media_type, media = next(iter(content.items()))
        source = media.get("schema", {}) if isinstance(media, dict) else {}
        style = "json" if is_json_media_type(media_type) else style
    schema = converter.convert_schema(source)
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    if parameter.description:
        schema = schema | {"description": parameter.description}
    explode = style == "form" if parameter.explode is None else parameter.explode
    binding = ParameterBinding(name=parameter.name, location=location, style=style, explode=explode)
    return ParameterArgument(binding, schema, parameter.required or location == "path")
