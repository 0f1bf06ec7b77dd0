"""Serializes a value in one of OpenAPI's styles. It refuses a value that a server would parse as another."""

from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from functools import partial
from typing import Any, Final
from urllib.parse import quote

import orjson

from gateline.tools.errors import ToolRefusal
from gateline.tools.openapi.template import ParameterBinding, Serialization

type Pair = tuple[str, str]

percent_encode: Final = partial(quote, safe="")
_QUERY_DELIMITERS: Final = {"form": ",", "spaceDelimited": " ", "pipeDelimited": "|"}


def serialize_path_value(binding: ParameterBinding, value: Any) -> str:
    """Returns percent-encoded text."""
    style, name, explode = binding["style"], binding["name"], binding["explode"]
    if style == "matrix":
        pairs = serialize_pairs(name, Serialization(style="form", explode=explode), value, ())
        return "".join(f";{key}={text}" if text else f";{key}" for key, text in pairs)
    delimiter = "." if style == "label" and explode else ","
    text = _serialize_simple(binding, value, delimiter, percent_encode)
    return f".{text}" if style == "label" and text else text


def serialize_header_value(binding: ParameterBinding, value: Any) -> str:
    text = _serialize_simple(binding, value, ",", str)
    # Servers read other bytes as Latin-1 or as UTF-8, so the value could differ from the approved one.
    if not (text.isascii() and text.isprintable()) or text != text.strip():
        raise ToolRefusal(
            f"{binding['name']!r} is sent as a header, so it must be printable ASCII,"
            " and cannot start or end with a space"
        )
    return text


def serialize_pairs(
    name: str, serialization: Serialization, value: Any, other_names: Collection[str]
) -> list[Pair]:
    """Returns the percent-encoded pairs of a query, a form or a cookie.

    An exploded object's keys become names, and may not be any of `other_names`.
    """
    style = serialization["style"]
    if style == "json":
        pairs = [(name, orjson.dumps(value).decode())]
    elif style == "deepObject":
        pairs = list(_iterate_deep_pairs(name, value))
    elif isinstance(value, dict | list) and not serialization["explode"]:
        delimiter = _QUERY_DELIMITERS[style]
        items = map(percent_encode, _list_items(name, value, delimiter))
        return [(percent_encode(name), quote(delimiter, safe=",").join(items))] if value else []
    elif isinstance(value, dict):
        pairs = []
        for key, member in value.items():
            check_field_name(key, other_names)
            pairs += ((key, format_scalar(item)) for item in (member if type(member) is list else [member]))
    else:
        pairs = [(name, format_scalar(item)) for item in (value if isinstance(value, list) else [value])]
    return [(percent_encode(key), percent_encode(text)) for key, text in pairs]


def check_field_name(name: str, other_names: Collection[str] = ()) -> None:
    """For a name that the caller chose in a query or a form. Many servers read `a[b]` as a member of `a`."""
    if _normalize_name(name) in map(_normalize_name, other_names) or "[" in name or "]" in name:
        raise ToolRefusal(f"the key {name!r} would be read as another parameter")


def _normalize_name(name: str) -> str:
    """ASP.NET and Go match names in any case. PHP strips leading spaces, and reads `.` and ` ` as `_`."""
    return name.lstrip().replace(".", "_").replace(" ", "_").casefold()


def format_scalar(value: Any) -> str:
    """Null is empty, and a nested array or object is JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):  # An integer may arrive as 5.0, and not every server reads exponents.
        return f"{Decimal(repr(value)).normalize():f}"
    return "" if value is None else orjson.dumps(value).decode()


def _serialize_simple(
    binding: ParameterBinding, value: Any, delimiter: str, encode: Callable[[str], str]
) -> str:
    if binding["style"] == "json":
        return encode(orjson.dumps(value).decode())
    if not isinstance(value, dict | list):
        return encode(format_scalar(value))
    items = list(map(encode, _list_items(binding["name"], value, delimiter)))
    if isinstance(value, dict) and binding["explode"]:
        _list_items(binding["name"], list(value), "=")
        items = [f"{key}={text}" for key, text in zip(items[::2], items[1::2], strict=True)]
    return delimiter.join(items)


def _list_items(name: str, value: dict[str, Any] | list[Any], delimiter: str) -> list[str]:
    """Servers decode before they split, so an encoded delimiter would still start another item."""
    members = [member for pair in value.items() for member in pair] if isinstance(value, dict) else value
    items = list(map(format_scalar, members))
    if any(delimiter in item for item in items):
        raise ToolRefusal(f"an item of {name!r} contains {delimiter!r}, which separates its items")
    return items


def _iterate_deep_pairs(name: str, value: Any) -> Iterator[Pair]:
    """OpenAPI defines one level. Deeper ones follow the convention of Rails, PHP and `qs`: `a[0][b]`."""
    if isinstance(value, dict | list) and value:
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            check_field_name(str(key))
            yield from _iterate_deep_pairs(f"{name}[{key}]", member)
    elif value != {}:
        yield name, "" if value == [] else format_scalar(value)
