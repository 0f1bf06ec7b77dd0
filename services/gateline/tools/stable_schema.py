"""Generates JSON Schemas that do not depend on the hash seed, so a tool's digest is equal in every process.

pydantic sorts a default only if the default itself is a set of comparable items. Any other set is written in
iteration order.
"""

import copy
import dataclasses
import operator
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, override

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from gateline.tools.binary import encode_base64

_UNSEEDED_HASH_TYPES = (int, float, bool, Decimal)


class StableSchemaGenerator(GenerateJsonSchema):
    @override
    def get_default_value(self, schema: core_schema.WithDefaultSchema) -> Any:
        return sort_sets_in_default(super().get_default_value(schema))

    @override
    def encode_default(self, dft: Any) -> Any:
        if (
            isinstance(dft, bytes)
            and self.mode == "validation"
            and "val_json_bytes" not in self._config.config_dict
        ):
            return encode_base64(dft)
        return super().encode_default(dft)


def sort_sets_in_default(default: Any) -> Any:
    """Returns an equivalent of `default` in which sets serialize in a fixed order, without modifying it."""
    result = _replace_sets(default)
    return list(result) if isinstance(result, _SortedSet | _SortedFrozenSet) else result


# Subclasses rather than lists, because a model's serializer expects each field's declared type.
class _SortedSet(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(_sort_items(super().__iter__()))


class _SortedFrozenSet(frozenset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(_sort_items(super().__iter__()))


def _sort_items(items: Iterable[Any]) -> list[Any]:
    """Uses the items' natural order where they have one, and their `repr` otherwise."""
    sorted_by_repr = sorted(items, key=repr)
    with suppress(TypeError):
        return sorted(sorted_by_repr)
    return sorted_by_repr


def _replace_sets(value: Any) -> Any:
    """Copies only the containers that hold a set to replace, and runs no validators."""
    if isinstance(value, set | frozenset):
        # Numbers already iterate in a fixed order, and sorting them would change published digests.
        if all(type(item) in _UNSEEDED_HASH_TYPES for item in value):
            return value
        return (_SortedSet if isinstance(value, set) else _SortedFrozenSet)(map(_replace_sets, value))
    if isinstance(value, list | tuple | deque):
        items = list(map(_replace_sets, value))
        if all(map(operator.is_, items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)  # A named tuple is built with `_make`.
    if isinstance(value, dict):
        if changes := _replace_sets_in_members(value.items()):
            value = copy.copy(value)
            value.update(changes)
    elif isinstance(value, BaseModel):
        if changes := _replace_sets_in_members((vars(value) | (value.model_extra or {})).items()):
            value = value.model_copy(update=changes)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
        if changes := _replace_sets_in_members(members):
            value = copy.copy(value)
            for name, member in changes.items():
                object.__setattr__(value, name, member)  # The dataclass may be frozen.
    return value


def _replace_sets_in_members(members: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Returns only the members that changed, by key."""
    return {key: replaced for key, member in members if (replaced := _replace_sets(member)) is not member}
