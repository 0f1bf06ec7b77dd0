"""Generates arguments from a tool's schema: valid ones, and ones that violate one constraint each."""

import math
import random
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from functools import reduce
from typing import Any
from urllib.parse import unquote

from rstr.xeger import Xeger

from gateline.core.catalog import RESOURCE_PREFIX, ToolSpec
from gateline.core.validation import Validator
from gateline.evals.suite import Json

_EXAMPLE_BY_FORMAT = {
    "date-time": "2030-01-02T15:00:00Z",
    "date": "2030-01-02",
    "time": "15:00:00Z",
    "duration": "P1D",
    "email": "someone@example.com",
    "hostname": "example.com",
    "uri": "https://example.com/page",
    "uuid": "3f2b8c1e-7a4d-4e6f-9b1a-2c3d4e5f6a7b",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
}
_MAX_ATTEMPTS = 50
_MAX_ARRAY_LENGTH = 1000
_MAX_VALUES = 10_000
_MAX_DEPTH = 16


def generate_example(tool: ToolSpec, overrides: Json) -> Json | None:
    """Complete `overrides` with the arguments that the schema, idempotency key and cost require.

    Return None if no valid example is found.
    """
    schema, validator = tool.input_schema, Validator(tool.input_schema)
    required_names = [*(tool.key if isinstance(tool.key, list) else ()), *_list_sources(tool)]
    required_names = [name for name in required_names if not name.startswith(("context.", RESOURCE_PREFIX))]
    for seed in range(_MAX_ATTEMPTS):
        with suppress(LookupError, TypeError, ValueError, ArithmeticError, RecursionError, re.error):
            object_schema = schema | {
                "type": "object",
                "required": [*schema.get("required", ()), *required_names],
            }
            example = _ExampleGenerator(schema, seed).generate_value(object_schema, "") | overrides
            if validator.find_problem(example) is None:
                return dict(example)
    return None


def generate_resource(tool: ToolSpec, overrides: Json) -> Json:
    """Complete `overrides` with 1 for each field that a cost or a lock requires."""
    resource = deepcopy(overrides)
    for source in _list_sources(tool):
        if source.startswith(RESOURCE_PREFIX):
            *parent_names, name = source.removeprefix(RESOURCE_PREFIX).split(".")
            with suppress(AttributeError):  # `overrides` has a scalar there, so the load fails.
                reduce(lambda table, key: table.setdefault(key, {}), parent_names, resource).setdefault(
                    name, 1
                )
    return resource


def _list_sources(tool: ToolSpec) -> list[str]:
    return [*list_cost_factors(tool), *tool.lock.values()]


def list_cost_factors(tool: ToolSpec) -> list[str]:
    return [name for cost in tool.cost.values() for name in cost["factors"]]


def generate_violations(tool: ToolSpec, example: Json) -> Iterator[tuple[str, Json]]:
    """Yield a description and a change to `example` for each constraint that an argument can violate."""
    generator, validator = _ExampleGenerator(tool.input_schema, 0), Validator(tool.input_schema)
    changes: list[tuple[str, Json]] = [("an argument that the schema lacks", {"skip_checks": True})]
    for name, schema in generator.flatten_schema(tool.input_schema).get("properties", {}).items():
        rules, value = generator.flatten_schema(schema), example.get(name)
        invalid_values: Json = {"of the wrong type": [value] if isinstance(value, dict) else {"$ne": None}}
        for rule, delta in (
            ("minimum", -1),
            ("exclusiveMinimum", 0),
            ("maximum", 1),
            ("exclusiveMaximum", 0),
        ):
            if rule in rules:
                invalid_values[f"past its {rule}"] = rules[rule] + delta
        if rules.get("maxLength", math.inf) < 100_000:
            invalid_values["too long"] = "x" * (int(rules["maxLength"]) + 1)
        if isinstance(value, str) and rules.keys() & {"enum", "const", "pattern"}:
            invalid_values["with a hidden character"] = f"{value[:1]}\u200b{value[1:]}"
        changes += [
            (f"{name} {description}", {name: invalid_value})
            for description, invalid_value in invalid_values.items()
        ]
    return (change for change in changes if validator.find_problem(example | change[1]))


class _ExampleGenerator:
    """Seed 0 generates the simplest value. Other seeds vary it, for constraints checked afterwards."""

    def __init__(self, root: Json, seed: int) -> None:
        self._root, self._seed, self._rng = root, seed, random.Random(seed)
        self._remaining_values = _MAX_VALUES

    def flatten_schema(self, schema: Any, depth: int = 0) -> Json:
        """Return `schema` with `$ref` resolved, `allOf` merged, and one `anyOf` or `oneOf` branch chosen."""
        if not isinstance(schema, dict) or depth > _MAX_DEPTH:
            return {}
        parts = [*schema.get("allOf", ())]
        parts += [self._pick_choice(schema[name]) for name in ("anyOf", "oneOf") if schema.get(name)]
        if schema.get("$ref", "").startswith("#"):
            target: Any = self._root
            for segment in unquote(schema["$ref"]).split("/")[1:]:
                segment = segment.replace("~1", "/").replace("~0", "~")
                target = target[int(segment) if isinstance(target, list) else segment]
            parts.append(target)
        merged = dict(schema)
        for part in (self.flatten_schema(subschema, depth + 1) for subschema in parts):
            properties = part.get("properties", {}) | merged.get("properties", {})
            required = [*part.get("required", ()), *merged.get("required", ())]
            merged = part | merged | ({"properties": properties, "required": required} if properties else {})
        return merged

    def generate_value(self, schema: Any, name: str, index: int = 0, depth: int = 0) -> Any:
        self._remaining_values -= 1
        if self._remaining_values < 0 or depth > _MAX_DEPTH:
            raise ValueError(f"the schema requires more than {_MAX_VALUES} values or {_MAX_DEPTH} levels")
        rules = self.flatten_schema(schema)
        if "const" in rules:
            return rules["const"]
        if choices := rules.get("enum") or (self._seed < _MAX_ATTEMPTS // 2 and rules.get("examples")):
            return self._pick_choice(choices, index)
        json_type = rules.get("type", "object" if "properties" in rules else "string")
        match self._pick_choice(json_type) if isinstance(json_type, list) else json_type:
            case "object":
                properties = rules.get("properties", {})
                names = dict.fromkeys(
                    [*rules.get("required", ()), *list(properties)[: rules.get("minProperties", 0)]]
                )
                return {
                    property_name: self.generate_value(
                        properties.get(property_name), property_name, index, depth + 1
                    )
                    for property_name in names
                }
            case "array":
                items = rules.get("items")
                prefix_items = rules.get("prefixItems") or (items if isinstance(items, list) else [])
                default_length = 0 if prefix_items or self._seed % 2 else 1
                length = min(
                    max(rules.get("minItems", default_length), len(prefix_items)),
                    rules.get("maxItems", _MAX_ARRAY_LENGTH),
                )
                return [
                    self.generate_value(
                        prefix_items[item_index] if item_index < len(prefix_items) else items,
                        name,
                        item_index,
                        depth + 1,
                    )
                    for item_index in range(length)
                ]
            case "integer" | "number" as numeric_type:
                return _generate_number(rules, numeric_type == "integer", index + self._seed % 3)
            case "boolean":
                return self._pick_choice([False, True], index)
            case "null":
                return None
        return self._generate_string(rules, name, index)

    def _generate_string(self, rules: Json, name: str, index: int) -> str:
        if "pattern" in rules:
            return Xeger(self._rng, star_plus_limit=max(rules.get("minLength", 0), 8)).xeger(rules["pattern"])
        text = _EXAMPLE_BY_FORMAT.get(rules.get("format", "")) or f"{index + 1}-example-{name}"
        return text.ljust(min(rules.get("minLength", 0), 100_000), "x")[: rules.get("maxLength")]

    def _pick_choice(self, choices: list[Any], index: int = 0) -> Any:
        non_null_choices = [
            choice for choice in choices if choice not in (None, "null", {"type": "null"})
        ] or choices
        return self._rng.choice(choices) if self._seed else non_null_choices[index % len(non_null_choices)]


def _generate_number(rules: Json, is_integer: bool, index: int) -> float:
    """Generate a number that satisfies `rules`. It is close to 1, to keep the call's cost low."""
    low: Any = rules.get("minimum", rules.get("exclusiveMinimum", -math.inf))
    high: Any = rules.get("maximum", rules.get("exclusiveMaximum", math.inf))
    step = rules.get("multipleOf", 1)
    low_multiple, high_multiple = (
        math.floor(bound / step) if math.isfinite(bound) else 0 for bound in (low, high)
    )
    for multiple in (1 + index, low_multiple + index, low_multiple + 1, high_multiple, high_multiple - 1):
        value = multiple * step
        if low <= value <= high and value not in (
            rules.get("exclusiveMinimum"),
            rules.get("exclusiveMaximum"),
        ):
            return float(value) if isinstance(value, float) else int(value)
    return int(low) if is_integer else float(low + high) / 2
