"""Auxiliary functions, which a tool declares beside its handler and which only a stage can request."""

import asyncio
import inspect
import pkgutil
from annotationlib import Format
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Final, get_type_hints

from gateline.core.catalog import RECONCILER, RESOURCE_LOADER
from gateline.tools.call import Call, running_call
from gateline.tools.completion import check_handler, complete_deferred, is_deferred
from gateline.tools.errors import ToolDefinitionError, wrap_as_crash
from gateline.tools.reconciliation import convert_answer
from gateline.tools.resource_options import convert_resource
from gateline.tools.thread_pool import DaemonThreadPool

OUTPUT_CONVERTERS: Final[dict[str, Callable[[Any], Any]]] = {
    RESOURCE_LOADER: convert_resource,
    RECONCILER: convert_answer,
}
"""By the option that declares each auxiliary function, what converts its return value to JSON values."""


@dataclass(frozen=True, slots=True)
class AuxiliaryFunction:
    """A sync or async function that takes some of a tool's arguments by name, and optionally the `Call`."""

    option: str
    function: Callable[..., Any]
    argument_defaults: dict[str, Any]
    """The tool's arguments that it takes, each with the value that it gets if the call omits it."""
    call_parameter_names: tuple[str, ...]

    async def run(self, arguments: Mapping[str, Any], call: Call, thread_pool: DaemonThreadPool) -> Any:
        """`arguments` are all that the tool's handler would receive."""
        keywords = {name: arguments.get(name, default) for name, default in self.argument_defaults.items()}
        keywords |= dict.fromkeys(self.call_parameter_names, call)
        with running_call.set(call):
            try:
                if inspect.iscoroutinefunction(self.function):
                    output = await self.function(**keywords)
                else:
                    output = await thread_pool.run(lambda: self.function(**keywords))
                while is_deferred(output):
                    output = await complete_deferred(output, thread_pool)
            except Exception, GeneratorExit, asyncio.CancelledError:
                raise
            except BaseException as error:  # Such as `SystemExit`, which would stop the event loop.
                raise wrap_as_crash(error) from error
            return OUTPUT_CONVERTERS[self.option](output)


def build_auxiliary_functions(
    manifest: Mapping[str, Any],
    argument_names: Collection[str] | None,
    resolve_reference: Callable[[str], object] = pkgutil.resolve_name,
) -> dict[str, AuxiliaryFunction]:
    """Return the functions that `manifest` declares, by option. Raises `ConfigError` if one is invalid.

    `argument_names` is None if the tool's schema does not list all of its arguments.
    """
    functions = {}
    for option in OUTPUT_CONVERTERS:
        if isinstance(function := manifest.get(option), str):
            try:
                function = resolve_reference(function)
            except (ImportError, AttributeError, ValueError) as error:
                raise ToolDefinitionError(f"cannot load the {option} {function!r}: {error}") from error
        if function is not None:
            functions[option] = _inspect_function(option, function, argument_names)
    return functions


def _inspect_function(
    option: str, function: object, argument_names: Collection[str] | None
) -> AuxiliaryFunction:
    if not callable(function):
        raise ToolDefinitionError(f"{option} must be a function or 'module:function', not {function!r}")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ToolDefinitionError(f"the {option} must return its output and cannot yield")
    check_handler(function)
    hints: dict[str, Any] = {}
    with suppress(NameError, TypeError):  # Annotations are optional here.
        hints = get_type_hints(function)
    argument_defaults, call_parameter_names = {}, []
    for name, parameter in inspect.signature(function, annotation_format=Format.STRING).parameters.items():
        has_default = parameter.default is not parameter.empty
        is_argument = argument_names is not None and name in argument_names
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ToolDefinitionError(
                f"the {option}'s parameter {name!r} is {parameter.kind.description}: name each argument"
            )
        if hints.get(name) in (Call, Call | None) or (name == "call" and not is_argument):
            call_parameter_names.append(name)
        elif is_argument or argument_names is None:
            argument_defaults[name] = parameter.default if has_default else None
        elif not has_default:
            raise ToolDefinitionError(
                f"the {option} takes {name!r}, which is no argument"
                f" (the arguments: {', '.join(sorted(argument_names)) or 'none'})"
            )
    return AuxiliaryFunction(option, function, argument_defaults, tuple(call_parameter_names))
