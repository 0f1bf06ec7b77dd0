"""Checks a message before the SDK parses it, since the SDK rounds numbers and drops duplicate keys."""

from mcp import types
from starlette.types import Message, Receive

from gateline.client.result import Result
from gateline.core.codes import Code
from gateline.core.limits import MAX_PROPOSAL_BYTES
from gateline.core.strict_json import InexactJsonError, TooLargeJsonError, parse_json, parse_top_level
from gateline.core.untrusted import Untrusted
from gateline.integrations.mcp.conversion import build_tool_result

MAX_MESSAGE_BYTES = 16 * MAX_PROPOSAL_BYTES
"""Far above a call's limit, so that an oversized call is read and gets a result that names that limit."""


def reject_inexact_call(message: bytes) -> types.JSONRPCError | types.JSONRPCResponse | None:
    """Returns the response if `message` is a `tools/call` that parsing would change or fail on, else None."""
    try:
        parse_json(message)
    except InexactJsonError as error:
        return _build_rejection(message, error)
    except ValueError:
        pass  # The SDK reports it.
    return None


def replay_body(body: bytes, receive: Receive) -> Receive:
    """Return an ASGI `receive` that first gives `body`, which has been read from `receive`."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive_message() -> Message:
        return unread.pop() if unread else await receive()

    return receive_message


def _build_rejection(
    message: bytes, cause: InexactJsonError
) -> types.JSONRPCError | types.JSONRPCResponse | None:
    try:
        request = parse_top_level(message.decode("utf-8-sig", errors="replace"))
    except ValueError:
        return None
    if not isinstance(request, dict) or request.get("method") != "tools/call":
        return None
    request_id = request.get("id") if type(request.get("id")) in (int, str) else None
    if isinstance(cause, TooLargeJsonError) and request_id is not None:
        result = Result("", Code.TOO_LARGE.status, Code.TOO_LARGE, detail=Untrusted(cause.detail, "detail"))
        tool_result = build_tool_result(result, None, fenced=True, repeatable=False)
        return types.JSONRPCResponse(jsonrpc="2.0", id=request_id, result=tool_result)
    error = types.ErrorData(code=types.INVALID_PARAMS, message=f"The call was not made: {cause}.")
    return types.JSONRPCError(jsonrpc="2.0", id=request_id, error=error)
