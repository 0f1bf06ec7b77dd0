"""Asks the MCP client's user to confirm a parked call. The model cannot write the answer."""

import asyncio
import logging
from typing import Any

from mcp import MCPError, types
from mcp.server import ServerRequestContext
from pydantic import ValidationError

from gateline.client.confirmation import ConfirmationRequest

logger = logging.getLogger("gateline.mcp")

_INPUT_NAME = "gateline_confirmation"
# A required field, because some clients accept an empty form without showing it.
_FORM_SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {"confirm": {"type": "boolean", "title": "Make this call"}},
    "required": ["confirm"],
}


def supports_elicitation(request: ServerRequestContext[Any, Any]) -> bool:
    return has_form_mode(request.session.client_capabilities)


def has_form_mode(capabilities: types.ClientCapabilities | None) -> bool:
    elicitation = capabilities.elicitation if capabilities else None
    # A capability that names no mode means form mode.
    return elicitation is not None and (elicitation.form is not None or elicitation.url is None)


def build_input_request(confirmation: ConfirmationRequest) -> types.InputRequiredResult:
    """From revision 2026-07-28, the client repeats its request with the answer and `request_state`."""
    form = types.ElicitRequestFormParams(message=confirmation.format_prompt(), requested_schema=_FORM_SCHEMA)
    return types.InputRequiredResult(
        input_requests={_INPUT_NAME: types.ElicitRequest(params=form)}, request_state=confirmation.digest
    )


def build_request(request_id: str, confirmation: ConfirmationRequest) -> types.JSONRPCRequest:
    params = {"message": confirmation.format_prompt(), "requestedSchema": _FORM_SCHEMA}
    return types.JSONRPCRequest(jsonrpc="2.0", id=request_id, method="elicitation/create", params=params)


def find_input_response(
    params: types.CallToolRequestParams, confirmation: ConfirmationRequest
) -> types.ElicitResult | None:
    """Return the response in a repeated request, unless it was given for other content."""
    response = (params.input_responses or {}).get(_INPUT_NAME)
    is_current = params.request_state == confirmation.digest
    return response if is_current and isinstance(response, types.ElicitResult) else None


async def request_response(
    request: ServerRequestContext[Any, Any], confirmation: ConfirmationRequest, timeout: float
) -> types.ElicitResult | None:
    """Before revision 2026-07-28, the server sends a request of its own. Return None if that fails."""
    # A JSON response has no stream, so over HTTP the request takes the session's GET stream. The client may
    # not have opened one, hence `timeout`.
    has_stream = request.session.can_send_request
    try:
        async with asyncio.timeout(None if has_stream else timeout):
            return await request.session.elicit_form(
                confirmation.format_prompt(), _FORM_SCHEMA, request.request_id if has_stream else None
            )
    except (MCPError, ValidationError, TimeoutError) as error:
        logger.warning("the client did not answer a confirmation request: %s", type(error).__name__)
        return None


def parse_answer(response: types.ElicitResult | None) -> bool | None:
    """Return None if the user dismissed the form, which leaves the call parked."""
    match response:
        case types.ElicitResult(action="accept", content={"confirm": bool(answer)}):
            return answer
        case types.ElicitResult(action="decline"):
            return False
    return None
