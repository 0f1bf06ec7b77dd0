"""The executor's interface to tools, and its implementation for a `ToolRegistry`."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
)
from copy import deepcopy
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from gateline.config.object_loader import load_object
from gateline.core.catalog import RECONCILER, Catalog, ToolSpec
from gateline.core.errors import ConfigError
from gateline.core.settings import ToolsetSettings
from gateline.tools.call import Call, mark_function_started, running_call
from gateline.tools.completion import complete_deferred, is_deferred
from gateline.tools.decorator import Tool
from gateline.tools.errors import (
    HookError,
    ToolCrashed,
    ToolExecutionError,
    ToolFailed,
    ToolRefusal,
    convert_refusals,
    replace_error_text,
    wrap_as_crash,
)
from gateline.tools.hooks import HookRegistry
from gateline.tools.outputs import convert_output
from gateline.tools.read_access import allow_reads
from gateline.tools.reconciliation import Done, DoneWithoutOutput, NotDone
from gateline.tools.registry import Lifespan, RegisteredTool, ToolRegistry
from gateline.tools.thread_pool import DaemonThreadPool


class Toolset(Protocol):
    async def load_catalog(self) -> Catalog:
        """Returns the available tools, and the withheld tools with their reasons."""

    def serve_tools(self) -> AbstractAsyncContextManager[None]:
        """Opens the resources that the tools need. Call `run` only inside this context manager."""

    def get_digest(self, name: str) -> str | None:
        """Returns the `ToolSpec.digest` of the tool loaded in this process, or None if it is unavailable."""

    async def run(self, name: str, arguments: dict[str, Any], call: Call) -> Any:
        """Run a call that has passed the gates, and return its output.

        `ToolRefusal` and `HookError` mean that there was no side effect. `ToolFailed` means that the call
        executed. After any other exception the outcome is unknown.
        """


@runtime_checkable
class FunctionRunner(Protocol):
    """What a `Toolset` also implements if any of its tools declares auxiliary functions."""

    async def run_function(self, name: str, function: str, arguments: dict[str, Any], call: Call) -> Any:
        """Run the function that the tool `name` declares with the option `function`."""


class RegistryToolset:
    """The `Toolset` for a `ToolRegistry`.

    Sync handlers and all hooks run on threads. A thread cannot be stopped, so a cancelled `run` keeps
    waiting for the thread's result until `serve` exits.
    """

    def __init__(self, registry: ToolRegistry) -> None:
        self._registry = registry
        self._entries = registry._entries
        self._thread_pool = DaemonThreadPool()
        self._lifespan_state: Any = None
        self._is_serving = False

    async def load_catalog(self) -> Catalog:
        entries = dict(self._entries)
        return Catalog(
            tools=[entry.spec for entry in entries.values() if entry.spec],
            withheld={name: entry.withheld_reason for name, entry in entries.items() if not entry.spec},
        )

    @asynccontextmanager
    async def serve_tools(self) -> AsyncIterator[None]:
        if self._is_serving:
            raise ToolExecutionError("this toolset is being served already")
        async with AsyncExitStack() as stack:
            stack.enter_context(self._registry._mark_as_serving())
            if self._registry.lifespan is not None:
                self._lifespan_state = await _enter_lifespan(self._registry.lifespan, stack)
            self._is_serving = True
            try:
                yield
            finally:
                self._is_serving, self._lifespan_state = False, None
                self._thread_pool.close()

    def get_digest(self, name: str) -> str | None:
        entry = self._entries.get(name)
        return entry.spec.digest if entry and entry.spec else None

    def _prepare_call(self, name: str, call: Call) -> tuple[RegisteredTool, ToolSpec]:
        entry = self._entries.get(name)
        if entry is None or entry.spec is None:
            raise ToolRefusal("the tool is not on offer here")
        if not self._is_serving and self._registry.lifespan is not None:
            raise ToolRefusal("the tool's lifespan is not open")
        call.state = self._lifespan_state
        return entry, entry.spec

    async def _find_spec(self, name: str) -> ToolSpec | None:
        return entry.spec if (entry := self._entries.get(name)) else None

    async def run_function(self, name: str, function: str, arguments: dict[str, Any], call: Call) -> Any:
        entry, spec = self._prepare_call(name, call)
        if function not in entry.functions:
            raise ToolRefusal(f"the tool declares no {function} here")
        allow_reads(call, self._find_spec, self.run)
        with running_call.set(call):
            with convert_refusals():
                if isinstance(entry.definition, Tool):
                    converted = entry.definition._signature.convert_arguments(arguments)
                else:
                    converted = spec.resolver.fill_defaults(arguments)
            if function != RECONCILER or not self._registry.hooks.post_hooks:
                return await entry.functions[function].run(converted, call, self._thread_pool)
            effective_arguments = deepcopy(spec.resolver.resolve_arguments(arguments).values)
            answer = entry.functions[function].run(converted, call, self._thread_pool)
            return await self._filter_answer(self._registry.hooks, name, effective_arguments, answer)

    async def _filter_answer(
        self, hooks: HookRegistry, name: str, arguments: dict[str, Any], pending_answer: Awaitable[Any]
    ) -> Any:
        """Pass a reconciler's output, detail or error through the post-hooks, as the tool's would pass."""
        try:
            answer = await pending_answer
        except Exception as error:
            filtered_error = await self._filter_error(hooks, name, arguments, error)
        else:
            if isinstance(answer, Done):
                try:
                    return Done(await self._filter_output(hooks, name, arguments, answer.output))
                except ToolFailed as failure:
                    return DoneWithoutOutput(str(failure))
            if isinstance(answer, NotDone) and answer.detail:
                return NotDone(
                    str(await self._filter_error(hooks, name, arguments, ToolRefusal(answer.detail)))
                )
            return answer
        raise filtered_error  # Outside `except`, so that the unfiltered error is not chained to it.

    async def run(self, name: str, arguments: dict[str, Any], call: Call) -> Any:
        (entry, spec), hooks = self._prepare_call(name, call), self._registry.hooks
        previous_call = running_call.get()
        running_call.set(call)
        try:
            if not (hooks.pre_hooks or hooks.post_hooks):
                return await self._run_handler(entry, arguments)
            with convert_refusals():
                effective_arguments = deepcopy(spec.resolver.resolve_arguments(arguments).values)
            if hooks.pre_hooks:
                await self._run_pre_hooks(hooks, name, effective_arguments)
            if not hooks.post_hooks:
                return await self._run_handler(entry, arguments)
            try:
                output = await self._run_handler(entry, deepcopy(arguments))
            except Exception as error:
                filtered_error = await self._filter_error(hooks, name, effective_arguments, error)
            else:
                return await self._filter_output(hooks, name, effective_arguments, output)
            raise filtered_error  # Outside `except`, so that the unfiltered error is not chained to it.
        finally:
            running_call.set(previous_call)

    async def _filter_output(
        self, hooks: HookRegistry, name: str, arguments: dict[str, Any], output: Any
    ) -> Any:
        try:
            return await self._thread_pool.run(
                _call_and_convert_output, hooks.run_post_hooks, name, arguments, output
            )
        except ToolFailed as failure:
            detail = str(failure)
        except Exception:
            detail = "the tool ran, but a post-hook did not finish, so the output is withheld"
        raise ToolFailed(detail)

    async def _filter_error(
        self, hooks: HookRegistry, name: str, arguments: dict[str, Any], error: Exception
    ) -> Exception:
        """Returns an exception with the same outcome as `error`, and its message filtered by post-hooks."""
        try:
            text = await self._thread_pool.run(hooks.filter_error_text, name, arguments, str(error))
        except Exception:
            text = "a post-hook failed on the error or removed it, so its text is withheld"
        return replace_error_text(error, text)

    async def _run_pre_hooks(self, hooks: HookRegistry, name: str, arguments: dict[str, Any]) -> None:
        cancellation_count = _count_cancellations()
        try:
            await self._thread_pool.run(hooks.run_pre_hooks, name, arguments)
        except ToolCrashed as error:
            raise HookError("a pre-hook did not finish") from error
        if _count_cancellations() > cancellation_count:
            raise HookError("the call was stopped while a pre-hook was running")

    async def _run_handler(self, entry: RegisteredTool, arguments: dict[str, Any]) -> Any:
        try:
            if entry.spec and not isinstance(entry.definition, Tool):
                with convert_refusals():
                    arguments = entry.spec.resolver.fill_defaults(arguments)
                mark_function_started()  # A `Tool` marks it after converting its arguments.
            if entry.is_async:
                output = _prepare_output(await entry.invoke(arguments))
            else:
                output = await self._thread_pool.run(_call_handler, entry.invoke, arguments)
            while is_deferred(output):
                if inspect.iscoroutine(output) and _count_cancellations():
                    output.close()  # An async function in a sync wrapper: it has not started yet.
                    raise asyncio.CancelledError
                output = _prepare_output(await complete_deferred(output, self._thread_pool))
            return output
        except HookError as error:
            raise wrap_as_crash(error) from error  # Not a veto: the handler had started.
        except Exception, GeneratorExit:
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError) and _count_cancellations():
                raise
            raise wrap_as_crash(error) from error


def load_toolset(settings: ToolsetSettings, root: Path) -> Toolset:
    if settings.protocol:
        from gateline.tools.imported.toolset import ImportedToolset  # Slow, and a tool's module needs none.

        return ImportedToolset(settings, root)
    if settings.source is None:
        raise ConfigError("a toolset needs a source of the form 'module:object', such as 'tools:registry'")
    registry = load_object(settings.source, root)
    if not isinstance(registry, ToolRegistry):
        raise ConfigError(
            f"{settings.source!r} is a {type(registry).__name__}, not a ToolRegistry:"
            " list your tools in `registry = ToolRegistry([...])` and name that"
        )
    return RegistryToolset(registry)


async def _enter_lifespan(lifespan: Lifespan, stack: AsyncExitStack) -> Any:
    manager: object = lifespan
    if callable(lifespan) and not isinstance(lifespan, AbstractContextManager | AbstractAsyncContextManager):
        manager = lifespan()
    generator: Any = manager
    if inspect.isasyncgen(manager):
        manager = asynccontextmanager(lambda: generator)()
    elif inspect.isgenerator(manager):
        manager = contextmanager(lambda: generator)()
    if isinstance(manager, AbstractAsyncContextManager):
        return await stack.enter_async_context(manager)
    if isinstance(manager, AbstractContextManager):
        return stack.enter_context(manager)
    if inspect.iscoroutine(manager):
        manager.close()
    raise ConfigError("a lifespan must be a context manager, or a function that yields once or returns one")


def _count_cancellations() -> int:
    task = asyncio.current_task()
    return task.cancelling() if task else 0


def _call_handler(handler: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> Any:
    output = handler(arguments)
    # Iterate on the handler's thread, to which a generator's database connection may be bound.
    return _prepare_output(list(output) if isinstance(output, Iterator) else output)


def _prepare_output(output: Any) -> Any:
    return output if is_deferred(output) else convert_output(output)


def _call_and_convert_output(function: Callable[..., Any], *arguments: Any) -> Any:
    return convert_output(function(*arguments))
