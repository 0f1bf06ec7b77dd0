"""Hooks that run before and after every tool call in a registry."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

from gateline.tools.errors import HookError, ToolDefinitionError, ToolFailed, ToolRefusal

PreHook = Callable[[str, dict[str, Any]], object]
PostHook = Callable[[str, dict[str, Any], Any], Any]


class ErrorResult(dict[str, Any]):
    """Passed to a post-hook instead of the result when the tool raised: `{"error": text}`."""


class HookRegistry:
    """Holds synchronous hooks. They run in registration order, each on a separate copy of the arguments."""

    def __init__(self) -> None:
        self.pre_hooks: tuple[PreHook, ...] = ()
        self.post_hooks: tuple[PostHook, ...] = ()

    def register_pre_hook[Hook: PreHook](self, fn: Hook) -> Hook:
        """`fn(name, arguments)` vetoes a call by raising or by returning False. It cannot modify the call."""
        _check_hook(fn)
        self.pre_hooks += (fn,)
        return fn

    def register_post_hook[Hook: PostHook](self, fn: Hook) -> Hook:
        """`fn(name, arguments, result)` returns a new result, or None to keep it."""
        _check_hook(fn)
        self.post_hooks += (fn,)
        return fn

    def run_pre_hooks(self, name: str, arguments: dict[str, Any]) -> None:
        """Raises `HookError` if any pre-hook raises or returns False."""
        for hook in self.pre_hooks:
            try:
                hook_result = _require_sync_result(hook(name, deepcopy(arguments)))
                if inspect.isgenerator(hook_result):
                    raise TypeError("a hook cannot yield")
            except HookError:
                raise
            except ToolRefusal as refusal:
                raise HookError(str(refusal)) from refusal
            except (Exception, SystemExit) as error:
                raise HookError(
                    f"pre-hook {_format_hook_name(hook)} raised {type(error).__name__}"
                ) from error
            if hook_result is False:
                raise HookError(f"pre-hook {_format_hook_name(hook)} vetoed the call")

    def run_post_hooks(self, name: str, arguments: dict[str, Any], result: Any) -> Any:
        """Returns `result` as transformed by the post-hooks. Raises `ToolFailed` if a hook raises."""
        for hook in self.post_hooks:
            try:
                replacement = _require_sync_result(hook(name, deepcopy(arguments), result))
            except (Exception, SystemExit) as error:
                failure = (
                    f"the tool ran, but post-hook {_format_hook_name(hook)} raised {type(error).__name__}"
                )
                break
            if replacement is not None:
                result = replacement
        else:
            return result
        # Raised outside `except` to avoid chaining: the hook's exception may quote the unfiltered output.
        raise ToolFailed(f"{failure}, so the output is withheld")

    def filter_error_text(self, name: str, arguments: dict[str, Any], text: str) -> str:
        """Returns `text` as transformed by the post-hooks. Raises if one fails or omits the `error` key."""
        for hook in self.post_hooks:
            result = ErrorResult(error=text)
            replacement = _require_sync_result(hook(name, deepcopy(arguments), result))
            text = (result if replacement is None else replacement)["error"]
            if not isinstance(text, str):
                raise TypeError(f"a post-hook must return `error` as a str, not {type(text).__name__}")
        return text


def _check_hook(hook: object) -> None:
    deferred_predicates = (
        inspect.iscoroutinefunction,
        inspect.isgeneratorfunction,
        inspect.isasyncgenfunction,
    )
    if not callable(hook) or any(is_deferred(hook) for is_deferred in deferred_predicates):
        raise ToolDefinitionError(
            f"hook {_format_hook_name(hook)} must be a plain function: not async, no yield"
        )


def _require_sync_result(result: Any) -> Any:
    """Raises `TypeError` for the result of a wrapped async hook, which has not run and so cannot allow."""
    if inspect.isawaitable(result) or inspect.isasyncgen(result):
        if inspect.iscoroutine(result):
            result.close()
        raise TypeError("a hook cannot be async")
    return result


def _format_hook_name(hook: object) -> str:
    return repr(getattr(hook, "__name__", type(hook).__name__))
