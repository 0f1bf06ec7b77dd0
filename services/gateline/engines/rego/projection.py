"""Reduces an input to the fields that the rules reference. Most of OPA's time is spent decoding input."""

from collections.abc import Iterable
from typing import Any

Projection = dict[str, "Projection"] | None
"""The keys to keep, each with its nested projection. None keeps the whole value."""


def build_projection(paths: Iterable[list[str]]) -> Projection:
    """`paths` are the constant prefixes of all references, such as `["input", "action", "tier"]`."""
    root: dict[str, Projection] = {}
    for *parents, last_key in paths:
        node: Projection = root
        for key in parents:
            node = None if node is None else node.setdefault(key, {})
        if node is not None:
            node[last_key] = None
    return root.get("input", {})


def apply_projection(value: Any, projection: Projection) -> Any:
    if projection is None or not isinstance(value, dict):
        return value
    return {
        key: value[key] if child_projection is None else apply_projection(value[key], child_projection)
        for key, child_projection in projection.items()
        if key in value
    }
