"""Lets an auxiliary function run its own toolset's READs, through `Call.call_tool`."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from gateline.core.catalog import SideEffect, ToolSpec
from gateline.tools.call import Call
from gateline.tools.errors import ToolExecutionError, ToolValidationError


def allow_reads(
    call: Call,
    find_spec: Callable[[str], Awaitable[ToolSpec | None]],
    run_tool: Callable[[str, dict[str, Any], Call], Awaitable[Any]],
) -> None:
    """These READs pass no gate. They run for the same caller, without the call's key, cost or resource."""

    async def run_read(name: str, arguments: dict[str, Any]) -> Any:
        if (spec := await find_spec(name)) is None:
            raise ToolExecutionError(f"this toolset offers no tool {name!r}")
        if spec.side_effect != SideEffect.READ:
            raise ToolExecutionError(f"call_tool runs only READs, and {name!r} is a {spec.side_effect}")
        if not spec.supports_mode(call.mode):
            raise ToolExecutionError(f"{name!r} does not run in mode {call.mode!r}")
        if problem := spec.resolver.validator.find_problem(arguments):
            raise ToolValidationError(f"invalid arguments for tool {name!r}: {problem}")
        read_call = replace(call, idempotency_key=None, cost={}, resource=None, spec=spec)
        return await run_tool(spec.name, arguments, read_call)

    call.read_runner = run_read
