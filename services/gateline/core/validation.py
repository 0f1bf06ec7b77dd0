"""Checks arguments against a user's JSON Schema, offline and in bounded time."""

import threading
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Final
from urllib.parse import quote

import jsonschema_rs
import orjson

from gateline.core.errors import GatelineError
from gateline.core.schema_graph import (
    SCHEMA_URI,
    JsonPath,
    SchemaGraph,
    SchemaNode,
    format_pointer,
    iterate_members,
)

MAX_PROBLEM_LENGTH: Final = 400
"""The maximum number of characters in an error description."""
MAX_BACKTRACKED_CHARACTERS: Final = 8192
"""Characters of one instance that patterns with look-around or back-references may be tried on."""
BACKTRACKING_PROBLEM: Final = (
    "the text takes too long to check against a pattern with look-around or back-references"
    f" (at most {MAX_BACKTRACKED_CHARACTERS} characters in all)"
)
_MIN_CHARACTERS_PER_MATCH: Final = 32
_LINEAR: Final = jsonschema_rs.RegexOptions()
_BACKTRACKING: Final = jsonschema_rs.FancyRegexOptions(backtrack_limit=10_000)


class SchemaError(GatelineError):
    """A JSON Schema cannot be used."""


class _BacktrackingBudget(threading.local):
    remaining_characters = 0


_backtracking_budget = _BacktrackingBudget()


class _BoundedPattern:
    """The `pattern` keyword for schemas that the linear-time engine cannot compile alone.

    The library limits the steps of one match. It limits neither the text that a step scans nor the number of
    strings, so one character budget covers the whole instance.
    """

    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        self._pattern = value
        self._uses_backtracking = False
        try:
            self._matcher = jsonschema_rs.validator_for({"pattern": value}, pattern_options=_LINEAR)
        except ValueError:
            self._matcher = jsonschema_rs.validator_for({"pattern": value}, pattern_options=_BACKTRACKING)
            self._uses_backtracking = True

    def validate(self, instance: Any) -> None:
        if not isinstance(instance, str):
            return
        if self._uses_backtracking:
            _backtracking_budget.remaining_characters -= max(len(instance), _MIN_CHARACTERS_PER_MATCH)
        if _backtracking_budget.remaining_characters >= 0:
            try:
                self._matcher.validate(instance)
                return
            except jsonschema_rs.ValidationError as error:
                if not isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Pattern):
                    _backtracking_budget.remaining_characters = -1
        raise ValueError(f'the value does not match "{self._pattern}"')


class _UniqueItems:
    """The `uniqueItems` keyword in linear time. The library's hash collides on large integers."""

    def __init__(self, parent_schema: dict[str, Any], value: Any, schema_path: list[str | int]) -> None:
        self._is_enabled = value is True

    def validate(self, instance: Any) -> None:
        if self._is_enabled and isinstance(instance, list | tuple):
            items = {
                orjson.dumps(_normalize_integers(item), option=orjson.OPT_SORT_KEYS) for item in instance
            }
            if len(items) < len(instance):
                raise ValueError("the value has non-unique elements")


def _normalize_integers(value: Any) -> Any:
    """Makes 5 and 5.0 serialize alike, at any magnitude."""
    if isinstance(value, dict):
        return {name: _normalize_integers(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_normalize_integers(item) for item in value]
    if type(value) is int or (type(value) is float and value.is_integer()):
        return orjson.Fragment(str(int(value)))
    return value


class Validator:
    """One compiled schema: draft 2020-12, unless its `$schema` names another.

    `format` is an assertion in draft 7 and only an annotation in 2020-12, as each draft specifies. Nothing is
    fetched, and the instance is never mutated.
    """

    def __init__(self, schema: dict[str, Any] | bool) -> None:
        if not isinstance(schema, dict | bool):
            raise SchemaError(f"a JSON Schema is an object, not {type(schema).__name__}")
        keywords: dict[str, Any] = {"uniqueItems": _UniqueItems}
        self._options: dict[str, Any] = {
            "offline": True,
            "pattern_options": _LINEAR,
            "mask": "the value",
            "keywords": keywords,
        }
        self._schema = schema
        self._subschema_validators: dict[SchemaNode, jsonschema_rs.Validator] = {}
        try:
            try:
                self._compiled = jsonschema_rs.validator_for(schema, **self._options)
            except jsonschema_rs.ValidationError:
                keywords["pattern"] = _BoundedPattern
                self._compiled = jsonschema_rs.validator_for(schema, **self._options)
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            cause = _describe_error(error).partition("\n")[0]
            if isinstance(error, jsonschema_rs.ValidationError):
                cause = cause.replace("the value", _truncate_text(repr(error.instance), 80), 1)
            raise SchemaError(f"the JSON Schema is not usable: {cause}") from None

    @cached_property
    def graph(self) -> SchemaGraph:
        return SchemaGraph(self._schema)

    def find_problem(self, instance: Any) -> str | None:
        """Return None if `instance` is valid, else the failing path and rule."""
        reset_backtracking_limit()
        try:
            is_valid = self._compiled.is_valid(instance)
            # Checked first, because under `not` an aborted match would count as a pass.
            if is_backtracking_limit_exceeded():
                return BACKTRACKING_PROBLEM
            if is_valid:
                return None
            reset_backtracking_limit()
            problem = self._describe_failure(instance)
        except ValueError as error:
            return _truncate_text(f"the value is not JSON: {error}", MAX_PROBLEM_LENGTH)
        return "the value does not fit the schema" if is_backtracking_limit_exceeded() else problem

    def is_valid_at(self, node: SchemaNode, value: Any) -> bool:
        """Whether `value` fits one subschema of `graph`. Counts against the backtracking limit."""
        return self._get_subschema_validator(node).is_valid(value)

    def iterate_conditional_schemas(self, node: SchemaNode, value: Any) -> Iterator[SchemaNode]:
        """The subschemas that `if` and `dependentSchemas` of `node` apply to `value`."""
        if "if" in node.keywords and (condition := node.get_child("if")):
            keywords = ("if", "then") if self.is_valid_at(condition, value) else ("else",)
            yield from filter(None, map(node.get_child, keywords))
        if isinstance(value, dict):
            yield from (child for name, child in node.dependent_schemas.items() if name in value)

    def _get_subschema_validator(self, node: SchemaNode) -> jsonschema_rs.Validator:
        if not node.path:
            return self._compiled
        if node not in self._subschema_validators:
            reference = {"$ref": f"{SCHEMA_URI}#{quote(format_pointer(node.path))}"}
            if "$schema" in self.graph.root.keywords:
                reference["$schema"] = self.graph.root.keywords["$schema"]
            self._subschema_validators[node] = jsonschema_rs.validator_for(
                reference, registry=self._registry, **self._options
            )
        return self._subschema_validators[node]

    @cached_property
    def _registry(self) -> jsonschema_rs.Registry:
        return jsonschema_rs.Registry([(SCHEMA_URI, self._schema)])

    def _describe_failure(self, value: Any) -> str:
        """Descends to the innermost subschema that fails, and only there asks the library for an error.

        The library's error for a union holds the errors of every branch: exponential, if the union recurs.
        """
        node = self.graph.root
        path: JsonPath = ()
        visited = {(node, path)}
        while True:
            for child, steps, member in self._iterate_applied_schemas(node, value):
                if (child, path + steps) not in visited and not self.is_valid_at(child, member):
                    node, path, value = child, path + steps, member
                    visited.add((node, path))
                    break
            else:
                return self._describe_node_failure(node, path, value)

    def _iterate_applied_schemas(
        self, node: SchemaNode, value: Any
    ) -> Iterator[tuple[SchemaNode, JsonPath, Any]]:
        """Each subschema that must hold, with the relative path and the value to which it applies."""
        for child in (*node.conjuncts[1:], *self.iterate_conditional_schemas(node, value)):
            yield child, (), value
        for branches in node.unions.values():
            candidates = [branch for branch in branches if branch.accepts_type(type(value))]
            if len(candidates) == 1:
                yield candidates[0], (), value
        for step, member in iterate_members(value):
            for child in node.find_member_schemas(step):
                if child.keywords:  # For `false`, the parent's error names the property.
                    yield child, (step,), member

    def _describe_node_failure(self, node: SchemaNode, path: JsonPath, value: Any) -> str:
        for keyword, branches in node.unions.items():
            match_count = sum(self.is_valid_at(branch, value) for branch in branches)
            if match_count == 0 or (match_count > 1 and keyword == "oneOf"):
                quantity = "valid under more than one" if match_count else "not valid under any"
                message = f"the value is {quantity} of the schemas listed in the '{keyword}' keyword"
                return format_problem(path, message, (*node.path, keyword))
        try:
            self._get_subschema_validator(node).validate(value)
        except jsonschema_rs.ValidationError as error:
            return format_problem((*path, *error.instance_path), error.message, error.schema_path)
        return format_problem(path, "the value is not valid", node.path)


def reset_backtracking_limit() -> None:
    _backtracking_budget.remaining_characters = MAX_BACKTRACKED_CHARACTERS


def is_backtracking_limit_exceeded() -> bool:
    return _backtracking_budget.remaining_characters < 0


def format_problem(path: Sequence[str | int], message: str, rule: Sequence[str | int] | None = None) -> str:
    suffix = "" if rule is None else f" (rule {_format_short_pointer(rule)})"
    return (
        _truncate_text(f"at {_format_short_pointer(path)}: {message}", MAX_PROBLEM_LENGTH - len(suffix))
        + suffix
    )


def _describe_error(error: Exception) -> str:
    if isinstance(error, jsonschema_rs.ValidationError):
        return format_problem(error.instance_path, error.message)
    return _truncate_text(str(error), MAX_PROBLEM_LENGTH)


def _format_short_pointer(path: Sequence[str | int]) -> str:
    return _truncate_text(format_pointer(path) or "/", 100)


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
