"""Limits conversion time: pydantic tries every branch of a union, and holds the GIL while it does."""

from typing import Any, Final

from gateline.core.schema_graph import SchemaGraph, SchemaNode, iterate_members
from gateline.tools.errors import ToolRefusal

_BASE_STEP_LIMIT: Final = 100_000
_STEPS_PER_VALUE: Final = 16


def has_ambiguous_union(graph: SchemaGraph) -> bool:
    """Whether some union has several branches for one kind of container, and no discriminator."""
    return any(
        sum(branch.accepts_type(container) for branch in node.unions.get("anyOf", ())) > 1
        for node in graph.nodes.values()
        for container in (dict, list)
    )


def check_conversion_steps(graph: SchemaGraph, arguments: dict[str, Any]) -> None:
    """Raises `ToolRefusal` if nested unions would make converting `arguments` take exponential time."""
    counts: dict[tuple[SchemaNode, int], int] = {}

    def count_steps(schema: SchemaNode, value: Any) -> int:
        if type(value) not in (dict, list) or not schema.accepts_type(type(value)):
            return 1
        key = schema, id(value)
        if key not in counts:
            counts[key] = total = 1  # Set first: a union may refer to itself.
            for node in schema.conjuncts:
                for keyword, branches in node.unions.items():
                    branch_counts = [count_steps(branch, value) for branch in branches]
                    # pydantic writes a discriminated union as `oneOf`, and tries only one of its branches.
                    total += max(branch_counts) if keyword == "oneOf" else sum(branch_counts)
                for member_key, member in iterate_members(value):
                    total += sum(count_steps(child, member) for child in node.find_member_schemas(member_key))
            counts[key] = total
        return counts[key]

    if count_steps(graph.root, arguments) > _BASE_STEP_LIMIT + _STEPS_PER_VALUE * _count_values(arguments):
        raise ToolRefusal("the arguments nest a union too deeply to be converted: send fewer levels")


def _count_values(value: Any) -> int:
    return 1 + sum(_count_values(member) for _, member in iterate_members(value))
