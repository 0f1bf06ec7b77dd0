"""Converts a tool's return value, exception or timeout into an `ExecutionResult`."""

import json
import logging
import traceback
from contextlib import suppress
from typing import Any

import orjson

from gateline.core import payloads
from gateline.core.call_envelope import Outcome, ToolCall
from gateline.core.catalog import SideEffect
from gateline.core.codes import Code
from gateline.core.limits import MAX_DETAIL_LENGTH, MAX_OUTPUT_BYTES
from gateline.core.messages import ExecutionResult, FunctionCall, OmittedOutput
from gateline.telemetry.observer import build_log_fields
from gateline.tools import HookError, ToolCrashed, ToolFailed, ToolRefusal
from gateline.tools.errors import AuthorizationRequired, ToolChanged
from gateline.tools.imported.upstream import OversizedOutput
from gateline.tools.reconciliation import Done, DoneWithoutOutput, NotDone

logger = logging.getLogger("gateline.executor")

INTERRUPTED_DETAIL = "the executor stopped while the tool was running"

_OVERSIZED_DETAIL = f"the output is over {MAX_OUTPUT_BYTES >> 20} MiB, so it was not kept"


def build_output_result(output: Any, max_bytes: int = MAX_OUTPUT_BYTES) -> ExecutionResult:
    """The outcome is DONE even if `output` is too large or is not JSON-serializable."""
    if isinstance(output, OversizedOutput):
        omitted = OmittedOutput(size=output.size, digest=output.digest)
        return ExecutionResult(Outcome.DONE, omitted=omitted, detail=_OVERSIZED_DETAIL)
    try:
        encoded = _encode_output(output)
    except TypeError, ValueError, RecursionError:
        return _build_omitted_result(_render_safely(repr, output).encode(), "the output is not JSON")
    if len(encoded) > max_bytes:
        limit = f"{max_bytes >> 20} MiB" if max_bytes >> 20 else f"{max_bytes >> 10} KiB"
        return _build_omitted_result(encoded, f"the output is over {limit}")
    return ExecutionResult(Outcome.DONE, output=encoded.decode())


def build_reconciler_result(
    answer: Done | DoneWithoutOutput | NotDone | None, max_bytes: int
) -> ExecutionResult:
    match answer:
        case Done(output):
            return build_output_result(output, max_bytes)
        case DoneWithoutOutput(detail):
            return ExecutionResult(Outcome.DONE, Code.TOOL_FAILED, detail=detail[:MAX_DETAIL_LENGTH])
        case NotDone(detail):
            text = detail and _render_safely(str, detail)[:MAX_DETAIL_LENGTH]
            return ExecutionResult(Outcome.NOT_DONE, Code.OUTCOME_NOT_DONE, detail=text)
        case None:
            return ExecutionResult(Outcome.UNKNOWN, Code.OUTCOME_UNKNOWN)


def build_error_result(envelope: ToolCall, error: BaseException) -> ExecutionResult:
    text = _render_safely(str, error)[:MAX_DETAIL_LENGTH]
    if isinstance(error, AuthorizationRequired):
        return ExecutionResult(Outcome.NOT_DONE, Code.UPSTREAM_AUTHORIZATION_REQUIRED)
    if isinstance(error, ToolRefusal):
        code = Code.TOOL_CHANGED if isinstance(error, ToolChanged) else Code.TOOL_REFUSED
        return ExecutionResult(Outcome.NOT_DONE, code, detail=text)
    if isinstance(error, HookError):
        return ExecutionResult(Outcome.NOT_DONE, Code.HOOK_VETO, detail=text)
    # The failure of an auxiliary function says nothing about the call's outcome.
    if isinstance(error, ToolFailed) and not isinstance(envelope, FunctionCall):
        return ExecutionResult(Outcome.DONE, Code.TOOL_FAILED, detail=text)
    # The exception's text may contain secrets or personal data, so it goes only to the erasable payload.
    error_type, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    logger.error("tool %s raised %s\n%s", envelope.tool, error_type, frames, extra=build_log_fields(envelope))
    detail = error.detail if isinstance(error, ToolCrashed) else None
    result = build_no_response_result(envelope, detail or f"the tool raised {error_type}")
    result.error = f"{error_type}: {text}"
    return result


def build_no_response_result(envelope: ToolCall, detail: str) -> ExecutionResult:
    """For a tool that did not return. The outcome is UNKNOWN for a WRITE, and FAILED otherwise."""
    if isinstance(envelope, FunctionCall):
        detail = detail.replace("the tool", f"the tool's {envelope.function}", 1)
    if envelope.side_effect == SideEffect.WRITE:
        logger.warning(
            "the outcome of %s is unknown: %s", envelope.tool, detail, extra=build_log_fields(envelope)
        )
        return ExecutionResult(Outcome.UNKNOWN, Code.OUTCOME_UNKNOWN, detail=detail)
    return ExecutionResult(Outcome.FAILED, Code.TOOL_FAILED, detail=detail)


def _encode_output(output: Any) -> bytes:
    """NaN, an infinity and an integer over 64 bits become strings, and a lone surrogate becomes U+FFFD."""
    with suppress(TypeError, ValueError):
        encoded = orjson.dumps(output)
        if b"null" in encoded:
            json.dumps(output, allow_nan=False, default=str)  # orjson would write NaN as null
        return encoded
    text = (
        json.dumps(output, ensure_ascii=False).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )
    return orjson.dumps(json.loads(text, parse_constant=str, parse_int=_parse_integer))


def _parse_integer(digits: str) -> int | str:
    return number if -(2**63) <= (number := int(digits)) < 2**64 else digits


def _build_omitted_result(content: bytes, reason: str) -> ExecutionResult:
    omitted = OmittedOutput(size=len(content), digest=payloads.compute_digest(content))
    return ExecutionResult(Outcome.DONE, omitted=omitted, detail=f"{reason}, so it was not kept")


def _render_safely(render: Any, value: object) -> str:
    """Return `render(value)` as valid UTF-8 text, or the type's name if `render` raises.

    The outcome must be recorded even if a user's object fails to render or contains lone surrogates.
    """
    try:
        return str(render(value)).encode(errors="backslashreplace").decode()
    except Exception:
        return type(value).__name__
