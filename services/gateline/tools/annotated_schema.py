"""Adds the type information that the gates need and that a function's published schema omits."""

import builtins
import dataclasses
import inspect
import math
from collections import defaultdict
from datetime import timedelta
from decimal import Decimal
from enum import EnumType
from typing import Any, override

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaValue
from pydantic_core import core_schema

from gateline.core.arguments import COMPUTED_DEFAULT, DECIMAL_FORMAT
from gateline.tools.errors import ToolDefinitionError
from gateline.tools.stable_schema import StableSchemaGenerator, sort_sets_in_default

_CONSTANT_FACTORIES = (list, tuple, dict, set, frozenset, str, bytes, int, float, bool, Decimal, timedelta)


class AnnotatedSchemaGenerator(StableSchemaGenerator):
    """Marks decimal strings, and records each `default_factory` as its value or as `COMPUTED_DEFAULT`."""

    @override
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """Overridden instead of `decimal_schema`, whose result a `WithJsonSchema` annotation replaces."""
        json_schema = super().generate_inner(schema)
        return _mark_decimal_text(json_schema) if schema["type"] == "decimal" else json_schema

    @override
    def generator_schema(self, schema: core_schema.GeneratorSchema) -> JsonSchemaValue:
        raise ToolDefinitionError(
            "an Iterable or Generator is converted only while the function runs: use list or Sequence"
        )

    @override
    def get_default_value(self, schema: core_schema.WithDefaultSchema) -> Any:
        factory: Any = schema.get("default_factory")
        if _is_model_class(factory):
            return {}  # The defaults of its fields then apply.
        if _is_constant_factory(factory):
            return sort_sets_in_default(factory())
        return super().get_default_value(schema)

    @override
    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        json_schema = super().default_schema(schema)
        default = json_schema.get("default")
        has_unknown_factory = "default_factory" in schema and "default" not in json_schema
        # JSON has no infinity, so the policy would see null where the function has no limit.
        if has_unknown_factory or any(map(_is_non_finite, (default, schema.get("default")))):
            return json_schema | {COMPUTED_DEFAULT: True}
        return json_schema


def _mark_decimal_text(json_schema: JsonSchemaValue) -> JsonSchemaValue:
    if "anyOf" in json_schema:
        return json_schema | {"anyOf": [_mark_decimal_text(branch) for branch in json_schema["anyOf"]]}
    return json_schema if json_schema.get("type") == "number" else json_schema | {"format": DECIMAL_FORMAT}


def _is_non_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _is_model_class(factory: object) -> bool:
    return isinstance(factory, type) and (issubclass(factory, BaseModel) or dataclasses.is_dataclass(factory))


def _is_constant_factory(factory: object) -> bool:
    """Whether `factory` is in `_CONSTANT_FACTORIES`, or is a function that reads only those and enum members.

    `lambda: [Color.RED]` and `lambda: Decimal("0")` are constant. No other factory is called.
    """
    if not inspect.isfunction(factory):
        return factory in _CONSTANT_FACTORIES
    code, constant_names = factory.__code__, set()
    if code.co_freevars or code.co_argcount or any(map(inspect.iscode, code.co_consts)):
        return False
    for name in code.co_names:
        value = factory.__globals__.get(name, vars(builtins).get(name))
        if isinstance(value, EnumType):
            constant_names |= {name, *value.__members__}
        elif isinstance(value, type) and value in _CONSTANT_FACTORIES:
            constant_names.add(name)
    return constant_names.issuperset(code.co_names)


def collect_field_names(schema: object) -> dict[str, set[str]]:
    """Maps each validation alias in a pydantic core schema to the Python field names that use it."""
    names: defaultdict[str, set[str]] = defaultdict(set)
    pending: list[tuple[object, object]] = [(None, schema)]
    visited = set()
    while pending:
        key, node = pending.pop()
        if not isinstance(node, dict | list | tuple) or id(node) in visited:
            continue
        visited.add(id(node))
        if not isinstance(node, dict):
            pending += enumerate(node)
            continue
        pending += node.items()
        name, alias = node.get("name", key), node.get("validation_alias", node.get("alias"))
        # An alias is a string, a path, or a list of alternative paths.
        for choice in alias if isinstance(alias, list) else [alias]:
            first_key = choice[0] if isinstance(choice, list) and choice else choice
            if isinstance(name, str) and isinstance(first_key, str):
                names[first_key].add(name)
    return dict(names)
