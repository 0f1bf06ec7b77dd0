"""Validates a document against schemas/config.json, and describes errors in terms of TOML keys."""

import difflib
import functools
import json
from collections.abc import Callable, Collection, Mapping
from importlib import resources
from typing import Any

import fastjsonschema

from gateline.core.errors import ConfigError


def validate_config(document: Mapping[str, Any], definition: str | None = None) -> None:
    """Validate a whole configuration, or only the part named `definition` in the schema's `definitions`."""
    keys = frozenset(document if isinstance(document, Mapping) else ())
    try:
        _compile_validator(definition, keys)(dict(document) if isinstance(document, Mapping) else document)
    except fastjsonschema.JsonSchemaValueException as error:
        raise ConfigError(_describe_error(error)) from None


def suggest_closest(value: object, choices: Collection[str]) -> str | None:
    choice_by_lowercase = {choice.lower(): choice for choice in choices}
    close_matches = difflib.get_close_matches(str(value).lower(), choice_by_lowercase, n=1)
    return f'did you mean "{choice_by_lowercase[close_matches[0]]}"?' if close_matches else None


@functools.lru_cache(maxsize=64)
def _compile_validator(definition: str | None, keys: frozenset[str]) -> Callable[[Any], Any]:
    """Compile only the subschemas of the top-level `keys`, since compiling dominates the time to load."""
    schema = json.loads(resources.files("gateline").joinpath("schemas/config.json").read_bytes())
    if definition:
        schema = {key: schema[key] for key in ("$schema", "definitions")} | schema["definitions"][definition]
    schema["properties"] = {key: value if key in keys else {} for key, value in schema["properties"].items()}
    validate: Callable[[Any], Any] = fastjsonschema.compile(schema, use_default=False)
    return validate


def _describe_error(error: Any) -> str:
    """Never includes the value, which could be a secret under the wrong key."""
    key_path, schema = error.name.removeprefix("data").removeprefix("."), error.definition
    prefix = f"{key_path}." if key_path else ""
    if error.rule in ("additionalProperties", "required"):
        properties = schema["properties"]
        # A misspelled key also causes a missing key. Report the misspelling, which is more useful.
        for key in error.value:
            if f"{key}_env" in properties:
                return f"{prefix}{key}: secrets stay out of this file; name a variable with {key}_env instead"
            if key not in properties:
                suggestion = suggest_closest(key, properties) or f"use one of {', '.join(properties)}"
                return f"{prefix}{_format_key(key)}: unknown key; {suggestion}"
        missing_key = next(key for key in schema["required"] if key not in error.value)
        return f"{prefix}{missing_key}: missing; add {_describe_expected(properties[missing_key])}"
    if error.rule == "enum":
        suggestion = suggest_closest(error.value, schema["enum"]) or ""
        return f"{key_path}: must be one of {', '.join(schema['enum'])}{suggestion and '; '}{suggestion}"
    return f"{key_path or 'the settings'}: must be {_describe_expected(schema)}"


def _describe_expected(schema: Mapping[str, Any]) -> str:
    kind = schema.get("description") or ("a table" if schema.get("type") == "object" else "a string")
    return f"{kind}, such as {json.dumps(schema['examples'][0])}" if "examples" in schema else str(kind)


def _format_key(key: object) -> str:
    return str(key) if str(key).isprintable() else repr(key)
