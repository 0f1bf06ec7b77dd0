"""The parser for all JSON from callers and models. It rejects any value that parsing would change."""

import json
import re
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import accumulate
from typing import Any, NoReturn

from gateline.core.codes import Code
from gateline.core.limits import MAX_DEPTH

_MAX_PARSED_DEPTH = 190
"""Below the limit of the MCP SDK's parser. Up to it, the gates refuse and record a deep call."""
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_DEPTH_STEPS = {"[": 1, "{": 1, "]": -1, "}": -1}


class InexactJsonError(ValueError):
    """A lenient parser would accept the text but change its value."""


class TooLargeJsonError(InexactJsonError):
    """A value is too large to parse."""

    def __init__(self, detail: str) -> None:
        super().__init__(f"{Code.TOO_LARGE}: {detail}")
        self.detail = detail


def parse_json(text: str | bytes) -> Any:
    """Raises `InexactJsonError` for a duplicate key or a number that would change, else `ValueError`."""
    try:
        decoded = text if isinstance(text, str) else text.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InexactJsonError("the text is not UTF-8") from None
    if decoded.count("[") + decoded.count("{") > _MAX_PARSED_DEPTH and (
        (depth := _measure_depth(decoded)) > _MAX_PARSED_DEPTH
    ):
        raise TooLargeJsonError(f"a value is nested {depth:,} levels deep; the limit is {MAX_DEPTH}")
    try:
        return _DECODER.decode(decoded)
    except json.JSONDecodeError, InexactJsonError:
        raise
    except ValueError:  # `int` refuses a text of over 4,300 digits.
        digit_count = max(map(len, re.findall("[0-9]+", _STRING.sub("", decoded))))
        raise TooLargeJsonError(f"an integer has {digit_count:,} digits; the limit is 64 bits") from None


def parse_top_level(text: str) -> Any:
    """Parse only the outermost object, with null for each container in it. `text` may be too large."""
    parts, depth, start = [], 0, 0
    for token in re.finditer(rf"{_STRING.pattern}|[][{{}}]", text):
        step = _DEPTH_STEPS.get(token[0], 0)
        if (step, depth) == (1, 1):
            parts.append(f"{text[start : token.start()]}null")
        elif (step, depth) == (-1, 2):
            start = token.end()
        depth += step
    return json.loads("".join([*parts, text[start:] if depth == 0 else ""]))


def _measure_depth(text: str) -> int:
    brackets = re.sub(r"[^][{}]+", "", _STRING.sub("", text))
    return max(accumulate(map(_DEPTH_STEPS.__getitem__, brackets)), default=0)


def find_inexact_value(text: str | bytes) -> str | None:
    """Describe the value in `text` that a lenient parser would change, or return None."""
    try:
        parse_json(text)
    except InexactJsonError as error:
        return str(error)
    except ValueError:
        pass
    return None


def _parse_float(digits: str) -> float:
    """Encoders write a double either in its shortest form or with 17 significant digits."""
    number = float(digits)
    if repr(number) == digits:
        return number
    with suppress(InvalidOperation):
        if Decimal(digits) in (Decimal(repr(number)), Decimal(f"{number:.17g}")):
            return number
    raise InexactJsonError(
        f"the number {digits[:40]} would lose digits as a float: send at most 15 significant digits"
    )


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        raise InexactJsonError("an object has the same key twice")
    return members


def _refuse_constant(name: str) -> NoReturn:
    raise InexactJsonError(f"{name} is not a number")


# Not orjson, which would round a long number and keep the last of two equal keys, both without an error.
_DECODER = json.JSONDecoder(
    parse_float=_parse_float, object_pairs_hook=_build_object, parse_constant=_refuse_constant
)
