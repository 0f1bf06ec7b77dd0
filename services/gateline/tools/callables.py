"""Inspects any callable that `@tool` accepts: a function, a method, a partial or a callable instance."""

import functools
import inspect
from annotationlib import Format, get_annotations
from collections.abc import Callable
from types import SimpleNamespace
from typing import Annotated, Any, TypeAliasType, get_args, get_origin, get_type_hints

from gateline.tools.call import Call
from gateline.tools.errors import ToolDefinitionError


class CallableInfo:
    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function) or inspect.isclass(function):
            raise ToolDefinitionError(
                "@tool takes a function, a bound method, a functools.partial or an instance that has"
                f" __call__, not {function!r}"
            )
        self._function, self._bound_keywords = function, set[str]()
        target: Any = function
        while isinstance(target, functools.partial):
            self._bound_keywords |= target.keywords.keys()
            target = target.func
        is_instance = not inspect.isroutine(target) and not hasattr(target, "__wrapped__")
        self.routine = target.__call__ if is_instance else target
        """The function or method whose body runs."""
        self.name: str = getattr(function, "__name__", getattr(target, "__name__", type(target).__name__))
        documented = function if "__doc__" in getattr(function, "__dict__", ()) else target
        self.description: str = (
            (is_instance and self.routine.__doc__ and inspect.getdoc(self.routine))
            or inspect.getdoc(documented)
            or ""
        )

    def get_signature(self) -> inspect.Signature:
        """Return the signature with resolved annotations. An unresolvable return type becomes `Any`.

        It omits the keywords that a partial binds, which a caller could otherwise override.
        """
        try:
            signature = inspect.signature(self._function, annotation_format=Format.FORWARDREF)
        except (TypeError, ValueError) as error:
            raise ToolDefinitionError(f"its signature cannot be read: {error}") from None
        parameters = [
            self._resolve_parameter(parameter)
            for name, parameter in signature.parameters.items()
            if name not in self._bound_keywords
        ]
        try:
            has_annotation = signature.return_annotation is not signature.empty
            return_type = self._resolve_annotation(signature.return_annotation) if has_annotation else Any
        except Exception:  # The output schema is informational.
            return_type = Any
        return signature.replace(parameters=parameters, return_annotation=return_type)

    def _resolve_parameter(self, parameter: inspect.Parameter) -> inspect.Parameter:
        name = parameter.name
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise ToolDefinitionError(f"{name!r} is {parameter.kind.description}: name each argument")
        if parameter.annotation is parameter.empty:  # A `__signature__` may leave them to `__annotations__`.
            annotations = get_annotations(self.routine, format=Format.FORWARDREF)
            parameter = parameter.replace(annotation=annotations.get(name, parameter.empty))
        if parameter.annotation is parameter.empty:
            raise ToolDefinitionError(
                f"{name!r} is not bound: apply @tool to an instance's method, as in tool(...)(client.refund)"
                if name in ("self", "cls")
                else f"argument {name!r} needs a type annotation, to make its schema"
            )
        try:
            annotation = self._resolve_annotation(parameter.annotation)
            return parameter.replace(annotation=Call if _is_call_type(annotation) else annotation)
        except (NameError, AttributeError, SyntaxError, TypeError) as error:
            raise ToolDefinitionError(
                f"the annotation of argument {name!r} cannot be resolved from the module: {error}"
            ) from None

    def _resolve_annotation(self, annotation: object) -> Any:
        routine = inspect.unwrap(self.routine)
        # `Call` is often imported only under TYPE_CHECKING.
        global_names = {"Call": Call} | getattr(routine, "__globals__", {})
        type_parameters = {
            parameter.__name__: parameter for parameter in getattr(routine, "__type_params__", ())
        }
        holder: Any = SimpleNamespace(__annotations__={"value": annotation})
        return get_type_hints(holder, global_names, type_parameters, include_extras=True)["value"]


def _is_call_type(annotation: Any) -> bool:
    if isinstance(annotation, TypeAliasType):
        return _is_call_type(annotation.__value__)
    if get_origin(annotation) is Annotated:
        return _is_call_type(get_args(annotation)[0])
    return annotation in (Call, Call | None)
