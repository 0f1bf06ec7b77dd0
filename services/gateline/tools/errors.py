"""Errors from defining or running a tool. The error's type tells whether the tool had a side effect."""

from collections.abc import Iterator
from contextlib import contextmanager

from gateline.core.codes import Refusal
from gateline.core.errors import ConfigError, GatelineError


class ToolDefinitionError(ConfigError, ValueError):
    """A tool or a hook has an invalid definition."""


class ToolRefusal(GatelineError):
    """Raise this from a tool that had no side effect. The call's idempotency key and budget are released."""


class ToolChanged(ToolRefusal):
    """The tool no longer has the definition against which the call was checked, so it did not run."""


class AuthorizationRequired(ToolRefusal):
    """The call's person has not connected the upstream, or the upstream no longer accepts their tokens."""


class HookError(GatelineError):
    """A pre-hook vetoed the call. The tool did not run."""


class ToolValidationError(GatelineError):
    """The arguments do not match the tool's input schema. The tool did not run."""


class ToolExecutionError(GatelineError):
    """The tool is unknown, over its rate limit, or may not be called this way."""


class ToolFailed(ToolExecutionError):
    """The call finished with an error and no output. It is recorded as executed."""


class ToolCrashed(ToolExecutionError):
    """The tool crashed or is still running, so it is unknown whether its side effect occurred."""

    detail: str | None = None
    """The cause for the caller, who never gets the message. It must contain no text from the tool."""


def wrap_as_crash(error: BaseException) -> ToolCrashed:
    """Wraps an exception that would otherwise stop the event loop or be mistaken for another outcome."""
    crash_error = ToolCrashed(f"the tool raised {type(error).__name__}")
    crash_error.__cause__ = error
    return crash_error


def replace_error_text(error: Exception, text: str) -> Exception:
    """Returns an exception with message `text` and the outcome, class name and traceback of `error`."""
    base_class = next(
        (error_type for error_type in (ToolRefusal, ToolFailed) if isinstance(error, error_type)), ToolCrashed
    )
    replacement: Exception = type(type(error).__name__, (base_class,), {})(text)
    if isinstance(error, ToolCrashed) and isinstance(replacement, ToolCrashed):
        replacement.detail = error.detail
    return replacement.with_traceback(error.__traceback__)


@contextmanager
def convert_refusals() -> Iterator[None]:
    """Converts a `Refusal`, raised by a check that the executor shares with the gates, to `ToolRefusal`."""
    try:
        yield
    except Refusal as refusal:
        raise ToolRefusal(refusal.detail) from None
