"""A call's resource, and the costs and locks that are computed from it and from the arguments."""

from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any

import orjson

from gateline.core import meters, signing
from gateline.core.catalog import RESOURCE_PREFIX, Cost, ToolSpec
from gateline.core.codes import Code, Refusal

MAX_RESOURCE_BYTES = 64 * 2**10
MAX_LOCKS_PER_CALL = 100


def get_field(resource: Any, path: str) -> Any:
    """Return the value at a dotted `path` such as `resource.customer.id`, or None."""
    for name in path.removeprefix(RESOURCE_PREFIX).split("."):
        resource = resource.get(name) if isinstance(resource, dict) else None
    return resource


def is_same_resource(first: Any, second: Any, excluded_fields: Collection[str]) -> bool:
    """Compare as JSON, in which `true` is not 1, ignoring key order and the dotted `excluded_fields`."""
    if not (isinstance(first, dict) and isinstance(second, dict)):
        if isinstance(first, list) and isinstance(second, list):
            return len(first) == len(second) and all(
                is_same_resource(*pair, ()) for pair in zip(first, second, strict=True)
            )
        return bool(first == second) and isinstance(first, bool) == isinstance(second, bool)
    for name in first.keys() | second.keys():
        if "." not in name and name in excluded_fields:
            continue
        nested = [path.partition(".")[2] for path in excluded_fields if path.partition(".")[0] == name]
        if not (name in first and name in second and is_same_resource(first[name], second[name], nested)):
            return False
    return True


def compute_costs(
    costs: dict[str, Cost], arguments: dict[str, Any], call_context: dict[str, Any], resource: Any = None
) -> dict[str, str]:
    """Return the amount on each meter. One that depends on the resource is 0 while `resource` is None."""
    amounts = {"calls": "1"}
    for meter, cost in costs.items():
        amount = Decimal(cost["constant"])
        for name in cost["factors"]:
            if name.startswith("context."):
                value, code = call_context.get(name.removeprefix("context.")), Code.PROPOSAL_INVALID
            elif name.startswith(RESOURCE_PREFIX):
                value, code = 0 if resource is None else get_field(resource, name), Code.RESOURCE_UNAVAILABLE
            else:
                value, code = arguments.get(name), Code.ARGUMENTS_INVALID
            if not isinstance(value, int | float) or isinstance(value, bool) or value < 0:
                raise Refusal(
                    code, f"{name} sets the cost, so it must be given as a number that is not negative"
                )
            amount = meters.EXACT.multiply(amount, Decimal(repr(abs(value))))
        amounts[meter] = meters.format_amount(amount)
    return amounts


def reduce_resource_costs(
    costs: dict[str, Cost], arguments: dict[str, Any], call_context: dict[str, Any]
) -> dict[str, Cost]:
    """Return each cost that depends on the resource, with its other factors multiplied into `constant`."""
    reduced = {}
    for meter, cost in costs.items():
        if fields := [name for name in cost["factors"] if name.startswith(RESOURCE_PREFIX)]:
            known = Cost(constant=cost["constant"], factors=[n for n in cost["factors"] if n not in fields])
            constant = compute_costs({meter: known}, arguments, call_context)[meter]
            reduced[meter] = Cost(constant=constant, factors=fields)
    return reduced


def derive_lock_secret(tenant_secret: bytes) -> str:
    """The key of a tenant's lock ids, which reveals nothing about its idempotency digests."""
    return signing.compute_signature(tenant_secret, b"lock")[:32].decode()


def compute_lock_ids(
    tool: ToolSpec, mode: str, secret: str, arguments: dict[str, Any], resource: Any = None
) -> list[str]:
    """Return `NAME/DIGEST` for each entity that the call locks. Keyed, because the ids are permanent."""
    lock_ids = set()
    for name, source in tool.lock.items():
        for entity in _iterate_entities(source, arguments, resource):
            digest = signing.compute_signature(secret.encode(), orjson.dumps([mode, name, entity]))
            lock_ids.add(f"{name}/{digest[:32].decode()}")
    return sorted(lock_ids)


def _iterate_entities(source: str, arguments: dict[str, Any], resource: Any) -> Iterator[str]:
    """Yield text, so that tools which take an id as 7, 7.0 and "7" share a lock."""
    if source.startswith(RESOURCE_PREFIX):
        value, code = get_field(resource, source), Code.RESOURCE_UNAVAILABLE
    else:
        value, code = arguments.get(source), Code.ARGUMENTS_INVALID
    entities = value if isinstance(value, list) else [value]
    if len(entities) > MAX_LOCKS_PER_CALL:
        raise Refusal(code, f"{source} names {len(entities):,} locks; the limit is {MAX_LOCKS_PER_CALL}")
    for entity in entities:
        if type(entity) not in (str, int, float):
            raise Refusal(code, f"{source} names a lock, so it must be a string, a number or a list of them")
        yield str(int(entity) if isinstance(entity, float) and entity.is_integer() else entity)
