"""Completes handlers that return an awaitable, future or generator before their body has finished."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any

from gateline.tools.errors import ToolCrashed, ToolDefinitionError
from gateline.tools.thread_pool import DaemonThreadPool

_JSON_TYPES = frozenset({dict, list, str, int, float, bool, type(None)})
_UNRUNNABLE_TYPES = (contextlib.ContextDecorator, contextlib.AsyncContextDecorator, functools.partial)


def check_handler(handler: object) -> None:
    """Raises `ToolDefinitionError` for a `contextmanager` function, whose body a call does not run."""
    while handler is not None:
        if getattr(handler, "__globals__", None) is vars(contextlib) and _is_generator_wrapper(handler):
            raise ToolDefinitionError("the handler must return its output and cannot be a context manager")
        is_partial = isinstance(handler, functools.partial)
        handler = getattr(handler, "func" if is_partial else "__func__", None)


def _is_generator_wrapper(handler: object) -> bool:
    wrapped = getattr(handler, "__wrapped__", None)
    return inspect.isgeneratorfunction(wrapped) or inspect.isasyncgenfunction(wrapped)


def is_deferred(output: object) -> bool:
    """Whether `output` represents a computation that may not have finished."""
    if type(output) in _JSON_TYPES:
        return False
    deferred_types = (Awaitable, AsyncIterator, Iterator, concurrent.futures.Future, *_UNRUNNABLE_TYPES)
    return isinstance(output, deferred_types) or inspect.isroutine(output)


async def complete_deferred(output: Any, thread_pool: DaemonThreadPool) -> Any:
    """Awaits or iterates `output` and returns its result. Yielded items are collected into a list."""
    match output:
        case Awaitable():
            return await output
        case concurrent.futures.Future():
            return await asyncio.wrap_future(output)
        case AsyncIterator():
            items = []
            async for item in output:
                items.append(item)
                await asyncio.sleep(0)  # Lets a timeout cancel a generator that never awaits.
            return items
        case Iterator():
            return await thread_pool.run(list, output)
    raise ToolCrashed(f"the tool returned a {type(output).__name__} as its output, and that was not run")
