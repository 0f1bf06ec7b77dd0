"""Converts a tool's output to JSON values. A part that has no JSON form is marked, and the rest is kept."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from gateline.tools.binary import encode_base64


def convert_output(output: Any) -> Any:
    """Return `output` itself if no part of it has a JSON form. The executor then records that."""

    def convert_unknown(value: Any) -> Any:
        if hasattr(value, "tolist"):  # An array or a scalar of NumPy, pandas or the `array` module.
            return value.tolist()
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, PurePath):
            return str(value)
        if value is output:
            raise TypeError
        return _format_marker(value)

    with suppress(Exception):
        return to_jsonable_python(output, fallback=convert_unknown)
    with suppress(Exception):
        return to_jsonable_python(_replace_binary(output), fallback=convert_unknown)
    return output


def _replace_binary(value: Any) -> Any:
    """Replace each `bytes` that is not UTF-8 text by `{"base64": TEXT}`."""
    match value:
        case bytes() | bytearray():
            with suppress(UnicodeDecodeError):
                return value.decode()
            return {"base64": encode_base64(value)}
        case BaseModel():
            return _replace_binary(value.model_dump(by_alias=True))
        case Mapping():
            return {key: _replace_binary(member) for key, member in value.items()}
        case list() | tuple() | set() | frozenset():
            return [_replace_binary(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {
            field.name: _replace_binary(getattr(value, field.name)) for field in dataclasses.fields(value)
        }
    # The first attempt may have consumed an iterator, which would now look empty.
    return _format_marker(value) if hasattr(value, "__next__") else value


def _format_marker(value: object) -> str:
    return f"[not JSON: {type(value).__name__}]"
