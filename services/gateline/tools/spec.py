"""Validates a `ToolDefinition` and converts it to the `ToolSpec` that the gates use."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from decimal import MAX_PREC, Decimal, InvalidOperation, localcontext
from typing import Any, Literal

import orjson

from gateline.core.catalog import (
    CALLER,
    RECONCILER,
    RESOURCE_LOADER,
    RESOURCE_PREFIX,
    Cost,
    RateLimit,
    SideEffect,
    ToolSpec,
)
from gateline.core.durations import parse_duration
from gateline.core.errors import ConfigError
from gateline.core.limits import MODES
from gateline.core.names import check_name
from gateline.core.sessions import parse_labels
from gateline.core.validation import SchemaError, Validator
from gateline.tools.auxiliary import OUTPUT_CONVERTERS
from gateline.tools.definition import ToolDefinition, ToolRateLimit, is_duration
from gateline.tools.errors import ToolDefinitionError
from gateline.tools.resource_options import check_resource_options, parse_excluded_fields, parse_locks

_COMPOSING_KEYWORDS = ("$ref", "allOf", "anyOf", "oneOf", "if", "patternProperties")


def compile_input_schema(schema: dict[str, Any]) -> Validator:
    validator = Validator(schema)
    if not isinstance(schema, dict) or schema.get("type", "object") not in ("object", ["object"]):
        raise SchemaError('the input schema must describe an object ("type": "object")')
    return validator


def build_spec(definition: ToolDefinition, annotated_schema: dict[str, Any] | None = None) -> ToolSpec:
    """Raises `ConfigError` with the cause if the gateway could not offer this tool."""
    manifest = definition.capability_manifest or {}
    effect = definition.get_side_effect()
    schema, limit = definition.input_schema, definition.rate_limit
    timeout = manifest.get("timeout", ToolSpec.timeout)
    if isinstance(timeout, str):
        timeout = (_parse_duration_ms(manifest, "timeout") or 0) / 1000
    if not is_duration(timeout):
        raise ToolDefinitionError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    if not isinstance(definition.description, str):
        raise ToolDefinitionError(f"description must be a str, not {type(definition.description).__name__}")
    spec = ToolSpec(
        name=check_name("tool", definition.name),
        description=_copy_as_json("description", definition.description),
        input_schema=_copy_as_json("input schema", schema),
        capability=check_name("capability", manifest.get("capability", f"tool:{definition.name}")),
        side_effect=effect.value,
        key=_parse_idempotency_key(manifest.get("idempotency_key"), effect, schema),
        cost=_parse_costs(manifest.get("cost"), schema),
        tier=definition.get_security_tier(),
        annotations=asdict(definition.annotations),
        output_schema=_copy_as_json("output schema", definition.output_schema or {}),
        rate_limit=_convert_rate_limit(limit) if limit else None,
        timeout=float(timeout),
        annotated_schema=_copy_as_json("input schema", annotated_schema),
        modes=_parse_modes(manifest.get("modes")),
        labels=parse_labels(manifest["labels"]) or None if "labels" in manifest else None,
        max_delivery_delay_ms=_parse_delivery_delay(manifest, effect),
        key_ttl_ms=_parse_key_ttl(manifest, effect),
        functions=[option for option in OUTPUT_CONVERTERS if manifest.get(option) is not None],
        lock=parse_locks(manifest.get("lock")),
        digest_excluded_fields=parse_excluded_fields(manifest.get("digest_excluded_fields")),
        subject=_parse_subject(manifest, schema),
        retention_ms=_parse_duration_ms(manifest, "retention"),
    )
    for name, source in spec.lock.items():
        if not source.startswith(RESOURCE_PREFIX):
            _check_argument_exists(f"the lock {name!r}", source, schema)
    check_resource_options(spec)
    return spec


def _parse_duration_ms(manifest: Mapping[str, Any], option: str) -> int | None:
    if (value := manifest.get(option)) is None:
        return None
    try:
        return math.ceil(parse_duration(value) * 1000)
    except ConfigError as error:
        raise ToolDefinitionError(f"{option}: {error}") from None


def _parse_subject(manifest: Mapping[str, Any], schema: dict[str, Any]) -> str | None:
    if (subject := manifest.get("subject")) is None:
        return None
    if not isinstance(subject, str) or not all(subject.split(".")):
        raise ToolDefinitionError(f"subject must be an argument's name or resource.FIELD, not {subject!r}")
    if not subject.startswith(RESOURCE_PREFIX):
        _check_argument_exists("subject", subject, schema)
    elif manifest.get(RESOURCE_LOADER) is None:
        raise ToolDefinitionError(f"subject {subject!r} needs a {RESOURCE_LOADER}")
    return subject


def _parse_key_ttl(manifest: Mapping[str, Any], effect: SideEffect) -> int | None:
    ttl = _parse_duration_ms(manifest, "idempotency_key_ttl")
    if (
        ttl
        and effect is not SideEffect.WRITE
        and not (effect is SideEffect.PROPOSE and manifest.get("idempotency_key"))
    ):
        raise ToolDefinitionError(f"idempotency_key_ttl is set, but this {effect} has no idempotency key")
    return ttl


def _parse_delivery_delay(manifest: Mapping[str, Any], effect: SideEffect) -> int | None:
    delay, has_reconciler = (
        _parse_duration_ms(manifest, "max_delivery_delay"),
        manifest.get(RECONCILER) is not None,
    )
    if has_reconciler and effect is not SideEffect.WRITE:
        raise ToolDefinitionError(f"the outcome of a {effect} is never unknown, so it takes no reconciler")
    if delay and not has_reconciler:
        raise ToolDefinitionError("max_delivery_delay is set, but the tool has no reconciler")
    return delay


def _convert_rate_limit(limit: ToolRateLimit) -> RateLimit:
    rate_limit = RateLimit(max_calls=limit.max_calls, window_seconds=limit.window_seconds)
    return {**rate_limit, "by": limit.by} if limit.by else rate_limit


def _parse_modes(modes: object) -> list[str] | None:
    if modes is None:
        return None
    if not isinstance(modes, list | tuple) or not modes or not all(mode in MODES for mode in modes):
        raise ToolDefinitionError(f"modes must list 'paper', 'simulation' or both, not {modes!r}")
    return [mode for mode in MODES if mode in modes]


def _copy_as_json(label: str, value: object) -> Any:
    """Returns a copy of `value` after a JSON round trip, as a reader of the catalog would see it."""
    try:
        return orjson.loads(orjson.dumps(value))
    except TypeError as error:
        raise ToolDefinitionError(f"the {label} cannot be written as JSON: {error}") from None


def get_argument_names(schema: dict[str, Any]) -> set[str] | None:
    """Returns None if `schema` does not list all of its arguments itself."""
    if "properties" not in schema or any(keyword in schema for keyword in _COMPOSING_KEYWORDS):
        return None
    return {*schema["properties"], *schema.get("required", ())}


def _check_argument_exists(label: str, name: str, schema: dict[str, Any]) -> None:
    if (argument_names := get_argument_names(schema)) is not None and name not in argument_names:
        arguments = ", ".join(sorted(argument_names)) or "none"
        raise ToolDefinitionError(
            f"{label} names {name!r}, which is no argument (the arguments: {arguments})"
        )


def _parse_idempotency_key(
    key: object, effect: SideEffect, schema: dict[str, Any]
) -> list[str] | Literal["CALLER"] | None:
    if effect is SideEffect.READ or (key is None and effect is SideEffect.PROPOSE):
        return None
    names = parse_key_argument_names(key)
    for name in names:
        _check_argument_exists("idempotency_key", name, schema)
    return names or CALLER


def parse_key_argument_names(key: object) -> list[str]:
    """Returns the argument names in an `idempotency_key` option. Empty for None and CALLER."""
    if key is None or key == CALLER:
        return []
    names = [key] if isinstance(key, str) else key
    if not isinstance(names, list | tuple) or not names or not all(isinstance(name, str) for name in names):
        raise ToolDefinitionError(f"idempotency_key must be CALLER or a list of argument names, not {key!r}")
    return list(names)


def _parse_costs(costs: object, schema: dict[str, Any]) -> dict[str, Cost]:
    if costs is None:
        return {}
    if not isinstance(costs, Mapping):
        raise ToolDefinitionError(f"cost must map meters to amounts, like {{'usd': 'price'}}, not {costs!r}")
    if "calls" in costs:
        raise ToolDefinitionError("every call costs 1 'calls' already: give this cost another meter")
    return {check_name("meter", meter): _parse_cost(meter, terms, schema) for meter, terms in costs.items()}


def _parse_cost(meter: str, terms: object, schema: dict[str, Any]) -> Cost:
    label = f"the cost in {meter!r}"
    constants, factors = [], []
    for term in terms if isinstance(terms, list | tuple) and terms else [terms]:
        number = _parse_decimal(term)
        if number is not None and number.is_finite() and number >= 0:
            constants.append(number.copy_abs())
        elif isinstance(term, str) and term not in ("", "context.") and number is None:
            if not term.startswith(("context.", RESOURCE_PREFIX)):
                _check_argument_exists(label, term, schema)
            factors.append(term)
        else:
            raise ToolDefinitionError(
                f"{label} has {term!r}: use a number from 0, an argument's name, 'context.NAME',"
                " 'resource.FIELD' or a list"
            )
    with localcontext(prec=MAX_PREC):
        return Cost(constant=f"{math.prod(constants, start=Decimal(1)).normalize():f}", factors=factors)


def _parse_decimal(term: object) -> Decimal | None:
    # An identifier such as "inf" or "nan" is an argument name, not a number.
    if isinstance(term, int | float | Decimal) or (isinstance(term, str) and not term.isidentifier()):
        with suppress(InvalidOperation):
            return Decimal(str(term))
    return None
