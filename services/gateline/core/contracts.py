"""Validates messages against the JSON Schemas in `schemas/`."""

from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any, Final

import fastjsonschema
import orjson

FORMAT_VERSION: Final = 1


def _load_schema(file_name: str) -> Any:
    return orjson.loads((files("gateline") / "schemas" / file_name).read_bytes())


@cache
def _compile_validator(schema_name: str) -> Callable[[Any], Any]:
    validate: Callable[[Any], Any] = fastjsonschema.compile(
        _load_schema(f"{schema_name}.json"), use_default=False
    )
    return validate


def find_violation(schema_name: str, message: object) -> str | None:
    """Describe how `message` violates the schema `schema_name`, or return None if it is valid."""
    try:
        _compile_validator(schema_name)(message)
    except fastjsonschema.JsonSchemaValueException as error:
        return str(error.message).replace("data", schema_name, 1)[:500]
    return None
