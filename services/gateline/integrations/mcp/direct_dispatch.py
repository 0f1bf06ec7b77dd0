"""Serves one request of a revision before 2026-07-28 without the SDK's stateless transport.

That transport starts streams and tasks for each request, which makes a call cost about 45% more CPU time.
"""

from dataclasses import dataclass, field
from typing import Any

import anyio
from mcp import types
from mcp.server import Server
from mcp.server.connection import Connection
from mcp.server.runner import modern_error_data, serve_one
from mcp.shared.exceptions import NoBackChannelError
from mcp.shared.message import MessageMetadata, ServerMessageMetadata
from mcp.shared.transport_context import TransportContext
from starlette.requests import Request
from starlette.responses import Response


@dataclass
class _DispatchContext:
    """The SDK's `DispatchContext`, for a request that has only a JSON response."""

    transport: TransportContext
    request_id: types.RequestId | None
    message_metadata: MessageMetadata
    cancel_requested: anyio.Event = field(default_factory=anyio.Event)
    can_send_request: bool = False

    async def send_raw_request(self, method: str, params: object, opts: object = None) -> dict[str, Any]:
        raise NoBackChannelError(method)

    async def notify(self, method: str, params: object, opts: object = None) -> None:
        pass

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        pass


async def dispatch_request(server: Server[Any], request: Request, message: types.JSONRPCRequest) -> Response:
    """The caller has validated the headers of `request`, which must include `MCP-Protocol-Version`."""
    transport = TransportContext(kind="streamable-http", can_send_request=False, headers=request.headers)
    context = _DispatchContext(transport, message.id, ServerMessageMetadata(request_context=request))
    connection = Connection.from_envelope(request.headers["mcp-protocol-version"], None, None)
    reply: types.JSONRPCResponse | types.JSONRPCError
    try:
        result = await serve_one(
            server, context, message.method, message.params, connection=connection, lifespan_state=None
        )
        reply = types.JSONRPCResponse(jsonrpc="2.0", id=message.id, result=result)
    except Exception as error:
        reply = types.JSONRPCError(jsonrpc="2.0", id=message.id, error=modern_error_data(error))
    return Response(reply.model_dump_json(by_alias=True, exclude_unset=True), media_type="application/json")
