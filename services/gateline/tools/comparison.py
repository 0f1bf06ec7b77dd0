"""Verifies that a function's converted arguments equal the JSON values that the gates evaluated."""

import base64
import dataclasses
from collections.abc import Collection, Mapping, Set
from contextlib import suppress
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple

import orjson
from pydantic import BaseModel, RootModel, Secret, SecretBytes, SecretStr
from pydantic_core import to_jsonable_python

from gateline.core.arguments import convert_decimal
from gateline.core.schema_graph import JsonPath

_COMPARABLE_TYPES = {(scalar, scalar) for scalar in (str, int, float, bool, type(None))} | {(int, float)}
"""Pairs of a JSON value's type and a converted value's type for which `==` is the whole comparison."""


class ValueDifference(NamedTuple):
    path: JsonPath
    converted: Any = None
    """The JSON form of what the function would receive, if `is_printable`."""
    is_printable: bool = False


class ValueComparator:
    def __init__(self, field_names: Mapping[str, Collection[str]]) -> None:
        """`field_names` maps each alias to the Python field names that use it."""
        self._field_names = field_names

    def compare_arguments(
        self, effective: dict[str, Any], converted: dict[str, Any]
    ) -> ValueDifference | None:
        return self._compare_fields(effective, converted, converted, ())

    def find_difference(self, expected: Any, value: Any, path: JsonPath = ()) -> ValueDifference | None:
        """Returns the first difference between the converted `value` and the JSON value `expected`."""
        if (type(expected), type(value)) in _COMPARABLE_TYPES:
            return None if value == expected else _describe_difference(path, value)
        # These exact types skip the `isinstance` checks below, which dominate the time for large arguments.
        if type(value) is type(expected) is list:
            return self._compare_items(expected, value, path)
        if type(value) is type(expected) is dict:
            return self._compare_mapping(expected, value, path)
        match value:
            case Enum():
                return self.find_difference(expected, value.value, path)
            case RootModel():
                return self.find_difference(expected, value.root, path)
            case Secret() | SecretStr() | SecretBytes():
                # A default is masked in the schema, and a refusal must not unmask anything.
                if expected == str(value) or not self.find_difference(expected, value.get_secret_value()):
                    return None
                return ValueDifference(path)
        if (fields := _get_fields(value)) is not None:
            return self._compare_fields(_parse_embedded_json(expected), value, fields, path)
        if isinstance(value, Mapping):
            return self._compare_mapping(_parse_embedded_json(expected), value, path)
        if isinstance(value, Collection) and not isinstance(value, str | bytes | bytearray):
            return self._compare_items(_parse_embedded_json(expected), value, path)
        return None if _is_same_scalar(expected, value) else _describe_difference(path, value)

    def _compare_fields(
        self, expected: Any, value: Any, fields: Mapping[str, Any], path: JsonPath
    ) -> ValueDifference | None:
        """Ignores fields missing from `expected`: they have no JSON form or are not in the schema."""
        if not isinstance(expected, dict):
            return _describe_difference(path, value)
        for name, member in expected.items():
            field_value = fields.get(name, dataclasses.MISSING)
            if (type(member), type(field_value)) in _COMPARABLE_TYPES and field_value == member:
                continue
            candidates = [field for field in (*self._field_names.get(name, ()), name) if field in fields]
            if not candidates:
                return ValueDifference((*path, name))
            differences = [self.find_difference(member, fields[field], (*path, name)) for field in candidates]
            if all(differences):
                return differences[0]
        return None

    def _compare_mapping(
        self, expected: Any, value: Mapping[Any, Any], path: JsonPath
    ) -> ValueDifference | None:
        if not isinstance(expected, dict) or len(expected) < len(value):
            return _describe_difference(path, value)
        fields = {key if type(key) is str else _format_key(key): member for key, member in value.items()}
        difference = self._compare_fields(expected, value, fields, path)
        is_renamed = difference and len(expected) == len(value) and difference.path[len(path)] not in fields
        return _describe_difference(path, value) if is_renamed and not self._field_names else difference

    def _compare_items(self, expected: Any, value: Any, path: JsonPath) -> ValueDifference | None:
        items = list(value)
        if not isinstance(expected, list) or len(expected) != len(items):
            return _describe_difference(path, items)
        if isinstance(value, Set):
            expected, items = sorted(expected, key=_get_sort_key), sorted(items, key=_get_sort_key)
            return _describe_difference(path, items) if self.find_difference(expected, items) else None
        for index, (member, item) in enumerate(zip(expected, items, strict=True)):
            if (type(member), type(item)) in _COMPARABLE_TYPES and item == member:
                continue
            if difference := self.find_difference(member, item, (*path, index)):
                return difference
        return None


def _get_fields(value: Any) -> dict[str, Any] | None:
    """Reads attributes directly, because a serializer may hide or change a field."""
    if isinstance(value, BaseModel):
        return vars(value) | (value.model_extra or {})
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return getattr(value, "__dict__", {}) | {name: getattr(value, name) for name in names}
    return None


def _parse_embedded_json(expected: Any) -> Any:
    """pydantic's `Json` type accepts a container as a JSON string."""
    if isinstance(expected, str):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(expected)
    return expected


def _is_same_scalar(expected: Any, value: Any) -> bool:
    match value, expected:
        case (bool(), _) | (_, bool()):
            return value is expected
        case Decimal(), int() | float():
            return bool(value == Decimal(repr(expected)))
        case Decimal(), _:
            return False
        case datetime() | time(), str():
            with suppress(ValueError):
                parsed = type(value).fromisoformat(expected)
                return (parsed, parsed.utcoffset()) == (value, value.utcoffset())
            return False
        case bytes() | bytearray(), str():
            return expected.encode() in (value, base64.b64encode(value), base64.urlsafe_b64encode(value))
    return bool(_convert_to_json(value) == expected)


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, Decimal) and (number := convert_decimal(value)) is not None:
        return number
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return to_jsonable_python(value, fallback=str)


def _format_key(key: Any) -> str:
    (text,) = to_jsonable_python({key: None}, fallback=str)
    return str(text)


def _get_sort_key(item: Any) -> tuple[float, bytes]:
    """Returns a key that sorts a set's members and their JSON forms in the same order."""
    json_value = _convert_to_json(item)
    if type(json_value) in (int, float):
        return json_value, b""
    return 0, orjson.dumps(json_value, option=orjson.OPT_SORT_KEYS)


def _describe_difference(path: JsonPath, value: Any) -> ValueDifference:
    return ValueDifference(path, _convert_to_json(value), is_printable=True)
