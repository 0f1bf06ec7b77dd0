"""Encodes a caller's Python values as the JSON that a tool's parameters of those types accept."""

import base64
import dataclasses
import json
from collections.abc import Mapping, Set
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from gateline.core.codes import Code, Refusal
from gateline.core.errors import GatelineError
from gateline.core.limits import MAX_DEPTH, MAX_PROPOSAL_BYTES


def encode_request(request: dict[str, Any]) -> bytes:
    """Raises `Refusal` for a request that is too large to send to the gates."""
    try:
        encoded = encode_json(request).encode()
    except RecursionError:
        detail = f"a value is circular, or nested too deep to encode; the limit is {MAX_DEPTH} levels"
        raise Refusal(Code.TOO_LARGE, detail) from None
    except TypeError as error:
        raise GatelineError(f"the call cannot be sent as JSON: {error}") from None
    except ValueError:
        if (bit_count := _find_longest_integer(request)) <= 64:
            raise
        raise Refusal(Code.TOO_LARGE, f"an integer has {bit_count:,} bits; the limit is 64") from None
    if len(encoded) > MAX_PROPOSAL_BYTES:
        raise Refusal(
            Code.TOO_LARGE, f"the proposal is {len(encoded):,} bytes; the limit is {MAX_PROPOSAL_BYTES:,}"
        )
    return encoded


def _find_longest_integer(value: Any) -> int:
    """Return its length in bits."""
    pending, visited_ids, bit_count = [value], set(), 0
    while pending:
        if isinstance(node := pending.pop(), int):
            bit_count = max(bit_count, node.bit_length())
        elif isinstance(node, Mapping | list | tuple | Set) and id(node) not in visited_ids:
            visited_ids.add(id(node))
            pending += node.values() if isinstance(node, Mapping) else node
    return bit_count


def _to_json_value(value: Any) -> object:
    match value:
        case date() | time() | timedelta():
            # The tool's side uses the same function for a key's normal form, in which UTC is `Z`.
            from pydantic_core import to_jsonable_python

            return to_jsonable_python(value)
        case UUID() | PurePath():
            return str(value)
        case Enum():
            return value.value
        case bytes() | bytearray():
            return base64.b64encode(value).decode()
        case Mapping():
            return dict(value)
        case Set():
            return sorted(value, key=encode_json)
        case Decimal() if Decimal(repr(float(value))) == value:
            return int(value) if value == value.to_integral_value() and value.is_finite() else float(value)
    if not isinstance(value, type):
        if dataclasses.is_dataclass(value):
            return {
                field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init
            }
        if hasattr(value, "model_dump"):
            return value.model_dump(by_alias=True, exclude_unset=True, exclude_computed_fields=True)
    raise GatelineError(f"a {type(value).__name__} cannot be sent as JSON without changing it")


# orjson would encode NaN as null and raise on a huge integer. Both must reach the gates, which refuse and
# record them.
encode_json = json.JSONEncoder(separators=(",", ":"), default=_to_json_value, check_circular=False).encode
