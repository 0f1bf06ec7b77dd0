"""A call's effective arguments: the one interpretation that cost, policy, approver and tool share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cached_property, lru_cache
from itertools import islice, pairwise
from typing import Any, Final, NamedTuple

import orjson

from gateline.core import limits
from gateline.core.codes import Code, Refusal
from gateline.core.schema_graph import JsonPath, SchemaNode, iterate_members
from gateline.core.validation import (
    BACKTRACKING_PROBLEM,
    Validator,
    format_problem,
    is_backtracking_limit_exceeded,
    reset_backtracking_limit,
)

DECIMAL_FORMAT: Final = "decimal"
"""The `format` of a string that the tool reads as a number."""
COMPUTED_DEFAULT: Final = "x-computed-default"
"""The keyword of a property whose default is not known until the tool runs."""

_MAX_ALTERNATIVES: Final = 64
_MAX_BRANCH_CHECKS: Final = 50_000
_CACHE_SIZE: Final = 4096
_MAX_CACHED_SHAPES: Final = 256

type _Members = tuple[tuple[SchemaNode, bool], ...]
"""Subschemas that apply to one value, each with whether it does so only under a condition."""


class Substitution(NamedTuple):
    """One difference between the arguments as sent and the effective arguments."""

    path: JsonPath
    value: Any
    default_schema: SchemaNode | None = None
    """The subschema that gives the default. None for decimal text."""


@dataclass(frozen=True, slots=True)
class EffectiveArguments:
    values: dict[str, Any]
    """The arguments as sent, if there are no `substitutions`. Never mutate either."""
    substitutions: list[Substitution]


def apply_substitutions(arguments: dict[str, Any], substitutions: Iterable[Sequence[Any]]) -> dict[str, Any]:
    """Sets each `(path, value)`. Copies only the containers on those paths, and mutates no argument."""
    root, copies = [arguments], set()
    for path, value, *_ in substitutions:
        parent: Any = root
        for step in (0, *path[:-1]):
            if id(parent[step]) not in copies:
                parent[step] = parent[step].copy()
                copies.add(id(parent[step]))
            parent = parent[step]
        parent[path[-1]] = value
    return root[0]


class ArgumentResolver:
    """Applies one tool's schema to arguments that are valid under it.

    `is_annotated` says that the schema marks every decimal, so that none is inferred from its shape.
    """

    def __init__(self, schema: dict[str, Any], *, is_annotated: bool = False) -> None:
        self.validator = Validator(schema)
        self.is_annotated = is_annotated
        self.get_schema_set: Callable[[_Members], _SchemaSet] = lru_cache(_CACHE_SIZE)(
            lambda members: _SchemaSet(self, members)
        )
        self._root = self.get_schema_set(((self.validator.graph.root, False),))
        self._defaults_by_shape: dict[tuple[Any, ...], tuple[dict[str, Any], list[Substitution]]] = {}
        """For flat arguments whose resolution depends only on their names and types, as most calls' does."""

    def resolve_arguments(self, arguments: dict[str, Any]) -> EffectiveArguments:
        """Fills in defaults and reads decimal text, at any depth.

        Raises `Refusal` for a property that the schema does not list, or a value that cannot be known.
        """
        shape = (*arguments, *map(type, arguments.values()))
        if cached := self._defaults_by_shape.get(shape):
            defaults, substitutions = cached
            return EffectiveArguments(arguments | defaults if defaults else arguments, substitutions)
        reset_backtracking_limit()
        traversal = _Traversal(self)
        substitutions = traversal.resolve_value(self._root, arguments, ())
        if is_backtracking_limit_exceeded():
            raise Refusal(Code.ARGUMENTS_INVALID, BACKTRACKING_PROBLEM)
        values = apply_substitutions(arguments, substitutions) if substitutions else arguments
        if (
            not traversal.has_read_values
            and len(self._defaults_by_shape) < _MAX_CACHED_SHAPES
            and arguments.keys() <= self._root.names.keys()
            and not any(isinstance(value, dict | list) for value in values.values())
        ):
            defaults = {name: value for name, value in values.items() if name not in arguments}
            self._defaults_by_shape[shape] = defaults, substitutions
        return EffectiveArguments(values, substitutions)

    def fill_defaults(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments for a tool that takes JSON: as sent, with the defaults that it can be sent.

        A null default stands for an absent value, and an update would take it for "clear this". A default
        that the schema rejects would get the call rejected. The tool applies both of those itself.
        """
        defaults: list[Substitution] = []
        skipped_paths: set[JsonPath] = set()
        for path, value, node in self.resolve_arguments(arguments).substitutions:
            if node is None or any(path[:length] in skipped_paths for length in range(1, len(path))):
                continue
            reset_backtracking_limit()
            if value is not None and self.validator.is_valid_at(node, value):
                defaults.append(Substitution(path, value, node))
            else:
                skipped_paths.add(path)
        filled = apply_substitutions(arguments, defaults)
        return arguments if defaults and self.validator.find_problem(filled) else filled


class _Default(NamedTuple):
    schema: SchemaNode
    serialized: bytes | None
    """None if the default is computed."""


class _SchemaSet:
    """All the subschemas that apply to one value, with what follows from them alone."""

    def __init__(self, resolver: ArgumentResolver, members: _Members) -> None:
        self._resolver, self.members = resolver, members
        self.alternatives_by_type: dict[type, list[_SchemaSet]] = {}
        self._children: dict[str | int, _SchemaSet] = {}
        self._prefix_length = max((len(node.prefix_items) for node, _ in members), default=0)

    def get_child(self, step: str | int) -> _SchemaSet:
        if isinstance(step, int):
            step = min(step, self._prefix_length)
        if (child := self._children.get(step)) is None:
            members = (
                (schema, is_conditional)
                for node, is_conditional in self.members
                for schema in node.find_member_schemas(step)
            )
            child = self._resolver.get_schema_set(tuple(members))
            if isinstance(step, int) or step in self.names:
                self._children[step] = child
        return child

    @cached_property
    def names(self) -> dict[str, None]:
        return dict.fromkeys(
            name
            for node, _ in self.members
            for name in (*node.properties, *node.keywords.get("required", ()))
        )

    @cached_property
    def names_by_folded_case(self) -> dict[str, str]:
        return {name.casefold(): name for name in self.names}

    @cached_property
    def is_closed(self) -> bool:
        """A conditional subschema refines an object, so it can add names but never closes it."""
        lists_properties = any(
            "properties" in node.keywords for node, is_conditional in self.members if not is_conditional
        )
        return lists_properties and all(
            node.keywords.get(keyword, False) is False
            for node, _ in self.members
            for keyword in ("additionalProperties", "unevaluatedProperties")
        )

    @cached_property
    def defaults(self) -> dict[str, _Default]:
        defaults: dict[str, _Default] = {}
        for node, _ in self.members:
            for name, child in node.properties.items():
                if name not in defaults and (default := _find_default(child)):
                    defaults[name] = default
        return defaults

    @cached_property
    def is_plain_text(self) -> bool:
        """A string here is never a decimal, whatever its value. Most strings take this fast path."""
        return not any(
            node.unions or "if" in node.keywords or node.keywords.get("format") == DECIMAL_FORMAT
            for member, _ in self.members
            for node in member.conjuncts
        )

    @cached_property
    def is_decimal(self) -> bool:
        return any(node.keywords.get("format") == DECIMAL_FORMAT for node, _ in self.members)

    @cached_property
    def is_number_or_text(self) -> bool:
        """pydantic's schema for a `Decimal`, as an imported tool shows it: a number, then a string."""
        return not self._resolver.is_annotated and any(
            (first.keywords.get("type"), second.keywords.get("type")) == ("number", "string")
            and second.keywords.keys() <= {"type", "pattern"}
            for node, _ in self.members
            for first, second in pairwise(node.unions.get("anyOf", ()))
        )


def _find_default(schema: SchemaNode) -> _Default | None:
    branches = [branch for node in schema.conjuncts for union in node.unions.values() for branch in union]
    for node in (*schema.conjuncts, *branches):
        if node.keywords.get(COMPUTED_DEFAULT):
            return _Default(schema, None)
        if "default" in node.keywords:
            return _Default(schema, orjson.dumps(node.keywords["default"]))
    return None


class _InvalidArgumentError(Refusal):
    """Another branch of a union may still accept the value."""

    def __init__(self, path: JsonPath, message: str) -> None:
        super().__init__(Code.ARGUMENTS_INVALID, format_problem(path, message))


def _check_names(schemas: _SchemaSet, value: dict[str, Any], path: JsonPath) -> None:
    for name in value if schemas.is_closed or schemas.names else ():
        if name in schemas.names:
            continue
        if schemas.is_closed and not schemas.get_child(name).members:
            expected = ", ".join(schemas.names) or "none"
            raise _InvalidArgumentError(
                (*path, name), f"the schema does not list this property (it lists: {expected})"
            )
        # Go and ASP.NET match JSON keys in any case, so the tool would read what the policy did not.
        if listed_name := schemas.names_by_folded_case.get(name.casefold()):
            raise _InvalidArgumentError((*path, name), f"write this property as {listed_name!r}")


class _Traversal:
    """The state of resolving one call."""

    def __init__(self, resolver: ArgumentResolver) -> None:
        self._resolver = resolver
        self._union_results: dict[tuple[_SchemaSet, JsonPath], list[Substitution] | Refusal] = {}
        self._active_defaults: list[SchemaNode] = []
        self._branch_check_count = 0
        self._added_bytes = 0
        self._has_read_text = False

    @property
    def has_read_values(self) -> bool:
        """False if only names and types have determined the result."""
        return self._has_read_text or self._branch_check_count > 0

    def resolve_value(self, schemas: _SchemaSet, value: Any, path: JsonPath) -> list[Substitution]:
        alternatives = schemas.alternatives_by_type.get(type(value)) or self._list_alternatives(
            schemas, value
        )
        if len(alternatives) == 1:
            return self._resolve_with(alternatives[0], value, path)
        # Memoized, or backtracking through a recursive union would take exponential time.
        if (schemas, path) not in self._union_results:
            self._union_results[schemas, path] = self._resolve_first(alternatives, value, path)
        if isinstance(result := self._union_results[schemas, path], Refusal):
            raise result.with_traceback(None)
        return result

    def _resolve_first(
        self, alternatives: list[_SchemaSet], value: Any, path: JsonPath
    ) -> list[Substitution] | Refusal:
        errors = []
        for alternative in alternatives:
            try:
                return self._resolve_with(alternative, value, path)
            except _InvalidArgumentError as error:
                errors.append(error)
        return errors[0]

    def _resolve_with(self, schemas: _SchemaSet, value: Any, path: JsonPath) -> list[Substitution]:
        if type(value) is str:
            is_numeric = schemas.is_decimal or schemas.is_number_or_text
            return self._resolve_decimal(schemas, value, path) if is_numeric else []
        is_object = type(value) is dict
        if is_object and not self._active_defaults:
            _check_names(schemas, value, path)
        substitutions = []
        for step, member in iterate_members(value):
            if (member_type := type(member)) in (str, dict, list):
                child = schemas.get_child(step)
                if child.members and not (member_type is str and child.is_plain_text):
                    substitutions += self.resolve_value(child, member, (*path, step))
        if is_object:
            for name, default in schemas.defaults.items():
                if name not in value and default.schema not in self._active_defaults:
                    substitutions += self._resolve_default(schemas.get_child(name), default, (*path, name))
        return substitutions

    def _resolve_default(self, schemas: _SchemaSet, default: _Default, path: JsonPath) -> list[Substitution]:
        if default.serialized is None:
            raise _InvalidArgumentError(path, "its default is not known in advance, so send a value for it")
        self._count_bytes(path, len(default.serialized))
        value = orjson.loads(default.serialized)
        substitutions = [Substitution(path, value, default.schema)]
        if type(value) in (str, dict, list):
            self._active_defaults.append(default.schema)
            try:
                substitutions += self.resolve_value(schemas, value, path)
            finally:
                self._active_defaults.pop()
        return substitutions

    def _resolve_decimal(self, schemas: _SchemaSet, text: str, path: JsonPath) -> list[Substitution]:
        self._has_read_text = True
        try:
            decimal = Decimal(text)
        except InvalidOperation:
            decimal = Decimal("NaN")
        if not decimal.is_finite():
            if schemas.is_decimal:
                raise _InvalidArgumentError(path, "send a finite decimal number, such as 4.50")
            return []
        if (number := convert_decimal(decimal)) is None:
            raise _InvalidArgumentError(
                path, "the policy cannot compare this number exactly: send at most 15 significant digits"
            )
        self._count_bytes(path, len(text))
        return [Substitution(path, number)]

    def _count_bytes(self, path: JsonPath, value_size: int) -> None:
        """Substitutions are recorded with the decision, so their size is limited as the arguments' is."""
        self._added_bytes += len(orjson.dumps(path)) + value_size
        if self._added_bytes > limits.MAX_ARGUMENTS_BYTES:
            raise Refusal(Code.TOO_LARGE, "the defaults and decimals of these arguments are over 1 MiB")

    def _list_alternatives(self, schemas: _SchemaSet, value: Any) -> list[_SchemaSet]:
        """Each way to read `value`, in order of preference: one for each choice of its unions' branches."""
        previous_count = self._branch_check_count
        selections = self._iterate_selections({}, [[schemas.members]], value)
        alternatives = list(map(self._resolver.get_schema_set, islice(selections, _MAX_ALTERNATIVES)))
        if self._branch_check_count == previous_count:
            schemas.alternatives_by_type[type(value)] = alternatives
        elif self._branch_check_count > _MAX_BRANCH_CHECKS:
            raise Refusal(Code.TOO_LARGE, "too many values must be matched against a union or a condition")
        return alternatives

    def _iterate_selections(
        self, selected: dict[SchemaNode, bool], choices: list[list[_Members]], value: Any
    ) -> Iterator[_Members]:
        if not choices:
            yield tuple(selected.items())
            return
        for members in choices[0]:
            extended, remaining = dict(selected), choices[1:]
            for member, is_conditional in members:
                for node in member.conjuncts:
                    if node not in extended:
                        remaining += self._list_choices(node, value, is_conditional=is_conditional)
                    extended[node] = is_conditional and extended.get(node, True)
            yield from self._iterate_selections(extended, remaining, value)

    def _list_choices(self, node: SchemaNode, value: Any, *, is_conditional: bool) -> list[list[_Members]]:
        validator = self._resolver.validator
        choices: list[list[_Members]] = []
        for union in node.unions.values():
            branches = [branch for branch in union if branch.accepts_type(type(value))]
            if len(branches) > 1:
                self._branch_check_count += len(branches)
                branches = [branch for branch in branches if validator.is_valid_at(branch, value)]
            members = tuple((branch, is_conditional) for branch in branches)
            # Last, all matching branches together: each may list a part of the object.
            choices.append([(member,) for member in members if len(members) > 1] + [members])
        if "if" in node.keywords or node.dependent_schemas:
            self._branch_check_count += 1
            conditional_schemas = validator.iterate_conditional_schemas(node, value)
            choices.append([tuple((child, True) for child in conditional_schemas)])
        return choices


def convert_decimal(decimal: Decimal) -> int | float | None:
    """The JSON number that equals `decimal`, or None if a 64-bit integer or a double cannot hold it."""
    if not decimal.is_finite():
        return None
    if -(2**63) <= decimal < 2**64 and decimal == decimal.to_integral_value():
        return int(decimal)
    number = float(decimal)
    return number if Decimal(repr(number)) == decimal else None
