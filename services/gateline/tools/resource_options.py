"""Validates the options that refer to a tool's resource, and converts a loader's output to JSON values."""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from gateline.core.catalog import RESOURCE_LOADER, RESOURCE_PREFIX, SideEffect, ToolSpec
from gateline.core.names import check_name
from gateline.tools.errors import ToolDefinitionError

_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})
_any_adapter: TypeAdapter[Any] = TypeAdapter(Any)


def parse_locks(locks: object) -> dict[str, str]:
    if locks is None:
        return {}
    if not isinstance(locks, Mapping) or not all(isinstance(source, str) for source in locks.values()):
        raise ToolDefinitionError(
            f"lock must map names to an argument or 'resource.FIELD', like {{'order': 'order_id'}},"
            f" not {locks!r}"
        )
    return {check_name("lock", name): source for name, source in locks.items()}


def parse_excluded_fields(fields: object) -> list[str]:
    if fields is None:
        return []
    if not isinstance(fields, list | tuple) or not all(isinstance(path, str) for path in fields):
        raise ToolDefinitionError(
            f"digest_excluded_fields must list fields of the resource, like ['fetched_at'], not {fields!r}"
        )
    return sorted({path.removeprefix(RESOURCE_PREFIX) for path in fields})


def check_resource_options(spec: ToolSpec) -> None:
    if spec.lock and spec.side_effect != SideEffect.WRITE:
        raise ToolDefinitionError(f"only a WRITE takes a lock, not a {spec.side_effect}")
    factors = (factor for cost in spec.cost.values() for factor in cost["factors"])
    used_fields = [
        source.removeprefix(RESOURCE_PREFIX)
        for source in (*factors, *spec.lock.values())
        if source.startswith(RESOURCE_PREFIX)
    ]
    for path in (*used_fields, *spec.digest_excluded_fields):
        if not all(path.split(".")):
            raise ToolDefinitionError(f"{RESOURCE_PREFIX + path!r} does not name a field of the resource")
        if not spec.has_loader:
            raise ToolDefinitionError(f"the resource's field {path!r} needs a {RESOURCE_LOADER}")
    for path in used_fields:
        if any(f"{path}.".startswith(f"{excluded}.") for excluded in spec.digest_excluded_fields):
            raise ToolDefinitionError(
                f"{path!r} sets a cost or a lock, so it cannot be in digest_excluded_fields"
            )


def convert_resource(value: Any) -> Any:
    """A `Decimal` becomes a number, since a policy cannot compare text. A set becomes a sorted list."""
    if type(value) in _SCALAR_TYPES:
        return value
    if isinstance(value, Decimal):
        return int(value) if value.is_finite() and value == value.to_integral_value() else float(value)
    if isinstance(value, Mapping):
        return {str(to_jsonable_python(name)): convert_resource(item) for name, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items: Iterable[Any] = map(convert_resource, value)
        return sorted(items, key=repr) if isinstance(value, set | frozenset) else list(items)
    dumped = _any_adapter.dump_python(value)  # A model or a dataclass becomes a dict.
    return convert_resource(dumped) if isinstance(dumped, dict | list) else to_jsonable_python(value)
