"""Describes an MCP request's failure, and determines whether the server can have run the tool."""

import ssl
from http import HTTPStatus

import httpx2
from mcp import MCPError, types
from mcp.shared.exceptions import SessionNotFoundError
from pydantic import ValidationError

from gateline.core.errors import GatelineError
from gateline.tools.mcp.exchange import Exchange

_NOT_PROCESSED_CODES = (
    types.URL_ELICITATION_REQUIRED,
    types.MISSING_REQUIRED_CLIENT_CAPABILITY,
    types.UNSUPPORTED_PROTOCOL_VERSION,
    types.HEADER_MISMATCH,
)
_AMBIGUOUS_STATUSES = (400, 404)
"""With a JSON-RPC error as the body, a server also uses these for an error that the tool raised."""
_REJECTION_STATUSES = (401, 402, 403, 405, 406, 407, 410, 413, 414, 415, 421, 426, 429, 431, 451)
_ENDPOINT_HINT = "check that url is a Streamable HTTP endpoint; the older HTTP+SSE transport is not supported"
_HINTS_BY_STATUS = {
    401: "the token is missing, invalid or expired",
    403: "the credential does not permit this request",
    404: _ENDPOINT_HINT,
    405: _ENDPOINT_HINT,
    429: "its rate limit was reached",
}


def describe_rejection(error: MCPError, exchange: Exchange) -> str | None:
    """Return the cause if `error` proves that the server did not process the call."""
    if error.code in _NOT_PROCESSED_CODES:
        return error.message
    if isinstance(error, SessionNotFoundError):
        return "the MCP server has ended the session, so the call was not run"
    # Later responses are to this client's replies and notifications, while the tool runs.
    responses = [response for response in exchange.responses if not response.is_redirect]
    if not responses:
        is_unsent = isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)
        return "the MCP server cannot be reached, so the call was not sent" if is_unsent else None
    status, content_type = responses[0].status_code, responses[0].headers.get("content-type", "")
    has_json_body = content_type.lower().startswith("application/json")
    if status in _REJECTION_STATUSES or (status in _AMBIGUOUS_STATUSES and not has_json_body):
        return f"the MCP server did not run the call: {_describe_response(responses[0])}"
    return None


def describe_connection_error(error: BaseException, exchange: Exchange) -> str:
    """Describes `error`. Omits other libraries' messages, which may contain a URL with a secret."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if exchange.is_oversized:
        return "its answer is over 8 MiB"
    if isinstance(error, TimeoutError):
        return "it did not answer in time"
    if isinstance(error.__cause__, httpx2.RequestError):
        return _describe_network_error(error.__cause__)
    if exchange.responses and (response := exchange.responses[-1]).status_code > 400:
        return _describe_response(response)
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return f"its answer is not valid MCP: {'.'.join(map(str, problem['loc']))}: {problem['msg']}"
    # The SDK raises `RuntimeError` for a protocol revision that it does not support.
    return (
        str(error)
        if isinstance(error, GatelineError | MCPError | RuntimeError | OSError)
        else type(error).__name__
    )


def _describe_response(response: httpx2.Response) -> str:
    status = response.status_code
    text = f"it answered HTTP {status}" + (f" {HTTPStatus(status).phrase}" if status in HTTPStatus else "")
    if hint := _HINTS_BY_STATUS.get(status):
        text += f" ({hint})"
    for header in ("WWW-Authenticate", "Retry-After"):
        if value := response.headers.get(header):
            text += f"; {header}: {value}"
    return text


def _describe_network_error(error: BaseException) -> str:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLCertVerificationError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({cause.verify_message}); set ca_file"
    return f"it cannot be reached ({type(error).__name__})"
