"""Runs the async clients from synchronous CLI commands."""

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any

from gateline.core.errors import GatelineError


def run_coroutine[T](coroutine: Coroutine[Any, Any, T]) -> T:
    import logging

    import uvloop

    # aiokafka logs each failed connection, and the command already reports the cause once.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    try:
        return uvloop.run(coroutine)
    except ExceptionGroup as group:  # Raised by a library's task group, such as the MCP SDK's.
        if error := _unwrap_gateline_error(group):
            raise error from None
        raise


def run_with_client[Client, T](
    client: AbstractAsyncContextManager[Client], operation: Callable[[Client], Awaitable[T]]
) -> T:
    """Open `client`, await `operation(client)`, close the client, and return the result."""

    async def run_operation() -> T:
        async with client as connected_client:
            return await operation(connected_client)

    return run_coroutine(run_operation())


def _unwrap_gateline_error(error: Exception) -> GatelineError | None:
    while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error if isinstance(error, GatelineError) else None
