"""The `@tool` decorator, which builds a tool definition from an annotated function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from decimal import Decimal
from typing import Any, NoReturn

from gateline.core.catalog import SideEffect, ToolSpec
from gateline.core.errors import GatelineError
from gateline.tools.auxiliary import build_auxiliary_functions
from gateline.tools.call import mark_function_started
from gateline.tools.callables import CallableInfo
from gateline.tools.completion import check_handler
from gateline.tools.definition import TIERS, ToolAnnotations, ToolDefinition, ToolRateLimit
from gateline.tools.errors import ToolDefinitionError, ToolExecutionError
from gateline.tools.signature import ToolSignature
from gateline.tools.spec import build_spec, compile_input_schema, parse_key_argument_names

CostTerm = int | float | Decimal | str


@dataclass(frozen=True, kw_only=True)
class Tool(ToolDefinition):
    """The result of `@tool`. Only the gateway can run it: neither it nor its `handler` can be called."""

    side_effect: SideEffect
    _annotated_schema: dict[str, Any] = field(repr=False)
    _invoke: Callable[[dict[str, Any]], Any] = field(repr=False)
    _signature: ToolSignature = field(repr=False)

    def get_side_effect(self) -> SideEffect:
        return self.side_effect


def tool(
    *,
    capability: str,
    side_effect: SideEffect | str,
    idempotency_key: Sequence[str] | str | None = None,
    idempotency_key_ttl: str | float | timedelta | None = None,
    cost: Mapping[str, CostTerm | Sequence[CostTerm]] | None = None,
    timeout: float | str = ToolSpec.timeout,
    name: str | None = None,
    description: str | None = None,
    rate_limit: ToolRateLimit | None = None,
    annotations: ToolAnnotations | None = None,
    tier: str | None = None,
    modes: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    resource_loader: Callable[..., Any] | str | None = None,
    lock: Mapping[str, str] | None = None,
    digest_excluded_fields: Sequence[str] | None = None,
    reconciler: Callable[..., Any] | str | None = None,
    max_delivery_delay: str | float | timedelta | None = None,
    subject: str | None = None,
    retention: str | float | timedelta | None = None,
) -> Callable[[Callable[..., Any]], Tool]:
    """Declare a sync or async function as a tool. Raises `ToolDefinitionError` if it is invalid."""
    optional_settings: dict[str, Any] = {
        "idempotency_key": idempotency_key,
        "idempotency_key_ttl": idempotency_key_ttl,
        "cost": cost,
        "security_tier": tier,
        "modes": modes,
        "labels": labels,
        "resource_loader": resource_loader,
        "lock": lock,
        "digest_excluded_fields": digest_excluded_fields,
        "reconciler": reconciler,
        "max_delivery_delay": max_delivery_delay,
        "subject": subject,
        "retention": retention,
    }
    manifest: dict[str, Any] = {"capability": capability, "timeout": timeout}
    manifest |= {option: value for option, value in optional_settings.items() if value is not None}

    def build_tool(function: Callable[..., Any]) -> Tool:
        info = CallableInfo(function)
        tool_name = info.name if name is None else name
        try:
            effect = _parse_side_effect(side_effect, idempotency_key)
            if tier is not None and tier not in TIERS:
                raise ToolDefinitionError(f"tier {tier!r} is none of {', '.join(TIERS)}")
            if inspect.isgeneratorfunction(info.routine) or inspect.isasyncgenfunction(info.routine):
                raise ToolDefinitionError("the function must return its output and cannot yield")
            check_handler(info.routine)
            signature = ToolSignature(info.get_signature(), parse_key_argument_names(idempotency_key))
            declared_tool = Tool(
                name=tool_name,
                description=info.description if description is None else description,
                input_schema=signature.input_schema,
                output_schema=signature.output_schema,
                annotations=_reconcile_annotations(annotations or ToolAnnotations(), effect),
                handler=_reject_direct_call,
                rate_limit=rate_limit,
                capability_manifest=dict(manifest),
                side_effect=effect,
                _annotated_schema=signature.annotated_schema,
                _invoke=_build_invoker(
                    function, signature, is_async=inspect.iscoroutinefunction(info.routine)
                ),
                _signature=signature,
            )
            build_auxiliary_functions(manifest, signature.parameter_names)
            compile_input_schema(declared_tool.input_schema)
            build_spec(declared_tool, signature.annotated_schema)
        except GatelineError as error:
            raise ToolDefinitionError(f"tool {tool_name!r}: {error}") from None
        return declared_tool

    return build_tool


def _parse_side_effect(side_effect: str, idempotency_key: object) -> SideEffect:
    if side_effect not in list(SideEffect):
        raise ToolDefinitionError(f"side_effect {side_effect!r} is none of {', '.join(SideEffect)}")
    if side_effect == SideEffect.WRITE and idempotency_key is None:
        raise ToolDefinitionError(
            "a WRITE needs an idempotency_key: the arguments that identify one action,"
            " like ['order_id'], or CALLER"
        )
    if side_effect == SideEffect.READ and idempotency_key is not None:
        raise ToolDefinitionError("a READ runs every time, so it takes no idempotency_key")
    return SideEffect(side_effect)


def _reconcile_annotations(annotations: ToolAnnotations, effect: SideEffect) -> ToolAnnotations:
    is_read = effect is SideEffect.READ
    if annotations.read_only and not is_read:
        raise ToolDefinitionError(f"a {effect} cannot be annotated read_only")
    if annotations.destructive and effect is not SideEffect.WRITE:
        raise ToolDefinitionError(f"a destructive tool is a WRITE, not a {effect}")
    return replace(annotations, read_only=is_read)


def _build_invoker(
    function: Callable[..., Any], signature: ToolSignature, *, is_async: bool
) -> Callable[[dict[str, Any]], Any]:
    def invoke_sync(arguments: dict[str, Any]) -> Any:
        converted = signature.convert_arguments(arguments)
        positional_arguments = [converted.pop(name) for name in signature.positional_names]
        mark_function_started()
        return function(*positional_arguments, **converted)

    async def invoke_async(arguments: dict[str, Any]) -> Any:
        return await invoke_sync(arguments)

    return invoke_async if is_async else invoke_sync


def _reject_direct_call(arguments: dict[str, Any]) -> NoReturn:
    raise ToolExecutionError("a @tool tool runs only through the gateway")
