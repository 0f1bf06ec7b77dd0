"""The registry that holds a project's tools by name."""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from gateline.core.catalog import ToolSpec
from gateline.core.errors import ConfigError
from gateline.core.names import check_name
from gateline.core.validation import SchemaError, Validator
from gateline.tools.auxiliary import AuxiliaryFunction, build_auxiliary_functions
from gateline.tools.completion import check_handler
from gateline.tools.decorator import Tool
from gateline.tools.definition import ToolAnnotations, ToolDefinition, ToolHandler, ToolRateLimit
from gateline.tools.errors import (
    HookError,
    ToolDefinitionError,
    ToolExecutionError,
    ToolRefusal,
    ToolValidationError,
    wrap_as_crash,
)
from gateline.tools.hooks import HookRegistry
from gateline.tools.rate_limiter import SlidingWindowRateLimiter
from gateline.tools.spec import build_spec, compile_input_schema, get_argument_names

Lifespan = Callable[[], Any] | AbstractContextManager[Any] | AbstractAsyncContextManager[Any]


@dataclass(slots=True)
class RegisteredTool:
    """A tool definition with the validator, spec and rate limiter that are built at registration."""

    definition: ToolDefinition
    invoke: Callable[[dict[str, Any]], Any]
    is_async: bool
    rate_limiter: SlidingWindowRateLimiter | None
    validator: Validator | None = None
    spec: ToolSpec | None = None
    functions: dict[str, AuxiliaryFunction] = field(default_factory=dict)
    withheld_reason: str = ""
    """The reason why `spec` is None."""

    @classmethod
    def from_definition(cls, definition: ToolDefinition) -> RegisteredTool:
        invoke = definition._invoke if isinstance(definition, Tool) else definition.handler
        rate_limiter = SlidingWindowRateLimiter(definition.rate_limit) if definition.rate_limit else None
        entry = cls(definition, invoke, inspect.iscoroutinefunction(invoke), rate_limiter)
        try:
            entry.validator = compile_input_schema(definition.input_schema)
            annotated_schema = definition._annotated_schema if isinstance(definition, Tool) else None
            check_handler(invoke)
            entry.functions = build_auxiliary_functions(
                definition.capability_manifest or {},
                definition._signature.parameter_names
                if isinstance(definition, Tool)
                else get_argument_names(definition.input_schema),
            )
            entry.spec = build_spec(definition, annotated_schema)
        except (SchemaError, ConfigError) as error:
            entry.withheld_reason = str(error)
        return entry


class ToolRegistry:
    """Holds tools. `lifespan` is entered before the gateway runs any, and its value becomes `call.state`."""

    def __init__(self, tools: Iterable[ToolDefinition] = (), lifespan: Lifespan | None = None) -> None:
        self.lifespan = lifespan
        self.hooks = HookRegistry()
        self._entries: dict[str, RegisteredTool] = {}
        self._serving_count = 0
        self._lock = threading.Lock()
        for definition in tools:
            self.add(definition)

    def add(self, definition: ToolDefinition) -> None:
        """Add a tool made by `@tool`, or any other definition."""
        if not isinstance(definition, ToolDefinition):
            raise ToolDefinitionError(f"{definition!r} is not a tool: declare it with @tool(...)")
        _check_definition(definition)
        entry = RegisteredTool.from_definition(definition)
        if self._entries.setdefault(definition.name, entry) is not entry:
            raise ToolDefinitionError(f"tool {definition.name!r} is already registered")

    def register(
        self,
        name: str,
        description: str,
        input_schema: dict[str, Any],
        output_schema: dict[str, Any],
        handler: ToolHandler,
        *,
        annotations: ToolAnnotations = ToolAnnotations(),  # noqa: B008 (it is frozen)
        rate_limit: ToolRateLimit | None = None,
        capability_manifest: dict[str, Any] | None = None,
    ) -> None:
        """Add a tool from a raw JSON Schema. If the schema is invalid, only this tool is withheld."""
        self.add(
            ToolDefinition(
                name,
                description,
                input_schema,
                output_schema,
                annotations,
                handler,
                rate_limit,
                capability_manifest,
            )
        )

    def get(self, name: str) -> ToolDefinition | None:
        entry = self._entries.get(name)
        return entry.definition if entry else None

    def list_tools(self) -> list[ToolDefinition]:
        return [entry.definition for entry in list(self._entries.values())]

    def attach_hooks(self, hook_registry: HookRegistry) -> None:
        """Replace the registry's hooks with `hook_registry`."""
        self.hooks = hook_registry

    def call(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Run a `register`ed handler locally, with its schema, rate limit and hooks but no gates."""
        entry = self._validate_local_call(name, arguments)
        hooks, rate_limiter = self.hooks, entry.rate_limiter
        acquired_at = rate_limiter.try_acquire() if rate_limiter else None
        if rate_limiter and acquired_at is None:
            limit = f"{rate_limiter.limit.max_calls} calls in {rate_limiter.limit.window_seconds:g} s"
            raise ToolExecutionError(f"rate limit exceeded for tool {name!r}: at most {limit}")
        handler_started = False
        try:
            hooks.run_pre_hooks(name, arguments)
            original_arguments = deepcopy(arguments) if hooks.post_hooks else arguments
            handler_started = True
            result = entry.invoke(arguments)
        except (HookError, ToolRefusal) as error:
            if handler_started and isinstance(error, HookError):
                raise wrap_as_crash(error) from error  # Not a veto: the handler had started.
            if rate_limiter and acquired_at is not None and not handler_started:
                rate_limiter.release_permit(acquired_at)
            raise
        filtered_result: dict[str, Any] = hooks.run_post_hooks(name, original_arguments, result)
        return filtered_result

    def _validate_local_call(self, name: str, arguments: dict[str, Any]) -> RegisteredTool:
        entry = self._entries.get(name)
        if entry is None:
            raise ToolExecutionError(f"unknown tool {name!r}")
        if self._serving_count:
            raise ToolExecutionError(f"this process serves the registry: call {name!r} through the gateway")
        if isinstance(entry.definition, Tool) or entry.is_async:
            kind = "a @tool tool" if isinstance(entry.definition, Tool) else "async"
            raise ToolExecutionError(f"{name!r} is {kind}, so it runs only through the gateway")
        if entry.validator is None:
            raise ToolExecutionError(f"tool {name!r} is withheld: {entry.withheld_reason}")
        problem = entry.validator.find_problem(arguments) if isinstance(arguments, dict) else "not an object"
        if problem is not None:
            raise ToolValidationError(f"invalid arguments for tool {name!r}: {problem}")
        return entry

    @contextmanager
    def _mark_as_serving(self) -> Iterator[None]:
        with self._lock:
            self._serving_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._serving_count -= 1


def _check_definition(definition: ToolDefinition) -> None:
    """Raises for programming errors. A tool that fails only the gateway's checks is withheld instead."""
    type_checks = {
        "name": (isinstance(definition.name, str), "a str"),
        "handler": (callable(definition.handler), "a function"),
        "annotations": (isinstance(definition.annotations, ToolAnnotations), "a ToolAnnotations"),
        "rate_limit": (isinstance(definition.rate_limit, ToolRateLimit | None), "a ToolRateLimit"),
        "capability_manifest": (isinstance(definition.capability_manifest, dict | None), "a dict"),
    }
    for option, (is_valid, expected_type) in type_checks.items():
        if not is_valid:
            raise ToolDefinitionError(f"tool {definition.name!r}: {option} must be {expected_type}")
    capability = (definition.capability_manifest or {}).get("capability")
    if isinstance(capability, str):
        try:
            check_name("capability", capability)
        except ConfigError as error:
            raise ToolDefinitionError(f"tool {definition.name!r}: {error}") from None
