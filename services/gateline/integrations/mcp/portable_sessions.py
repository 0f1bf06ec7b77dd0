"""Sessions of the MCP revisions before 2026-07-28, for which any replica can serve any request.

The SDK serves each request statelessly. The session's id holds the one client capability that matters, and
the id of an elicitation request names the call that it confirms, so the answer can go to another replica.
"""

import asyncio
import logging
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pydantic_core
from mcp import types
from mcp.server import Server
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from mcp.types.version import HANDSHAKE_PROTOCOL_VERSIONS, MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateline.client.gateway import Gateway
from gateline.client.result import Result
from gateline.core.codes import Status
from gateline.core.errors import GatelineError
from gateline.integrations.mcp import elicitation
from gateline.integrations.mcp.deliveries import RequestKey
from gateline.integrations.mcp.direct_dispatch import dispatch_request
from gateline.integrations.mcp.grant_source import GRANT_SOURCE_KEY, GrantSource
from gateline.integrations.mcp.strict_messages import replay_body

logger = logging.getLogger("gateline.mcp")

EXCHANGE_KEY = "gateline.exchange"
"""The key in a request's ASGI scope that holds its `SessionExchange`."""

_ELICITATION_SUFFIX = "-e"
_SESSION_ID = re.compile(f"[0-9a-f]{{32}}(?:{_ELICITATION_SUFFIX})?")
_CONFIRMATION_ID = re.compile(r"confirm/(?P<call_id>[0-9a-f-]{36})/(?P<digest>[0-9a-f]{64})")
_POLL_INTERVAL = 0.5
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache, no-transform")]


class SessionExchange:
    """One request and its response, which becomes an event stream if a confirmation precedes it."""

    def __init__(self, send: Send, can_elicit: bool) -> None:
        self._send, self._can_elicit, self._is_streaming = send, can_elicit, False
        self.is_cancelled = False
        self.confirmation_id: str | None = None
        """The id of the elicitation request for whose answer this exchange waits."""

    async def send_response(self, message: Message) -> None:
        """The ASGI `send` for the SDK, which writes a JSON response in one part."""
        if not self._is_streaming:
            await self._send(message)
        elif message["type"] == "http.response.body":
            await self._send_event(message["body"], is_last=True)

    async def request_confirmation(self, result: Result, gateway: Gateway, timeout: float) -> Result:
        """Ask the client's user, and return the call's result once it changes, or after `timeout` seconds."""
        loop, asked_digest = asyncio.get_running_loop(), None
        deadline = loop.time() + timeout
        while self._can_elicit and not self.is_cancelled and loop.time() < deadline:
            if result.confirmation and result.confirmation.digest != asked_digest:
                asked_digest = result.confirmation.digest
                self.confirmation_id = f"confirm/{result.id}/{asked_digest}"
                request = elicitation.build_request(self.confirmation_id, result.confirmation)
                await self._send_event(request.model_dump_json(by_alias=True, exclude_none=True).encode())
            elif not (self.confirmation_id if result.confirmation else result.status is Status.PENDING):
                break
            # If the request joined the parked call, this answer is still what made the tool run.
            result = replace(await gateway.wait(result.id, timeout=_POLL_INTERVAL), replayed=False)
        return result

    async def _send_event(self, data: bytes, *, is_last: bool = False) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        body = b"event: message\ndata: %b\n\n" % data
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})


class PortableSessionMiddleware:
    """Wraps a stateless transport. A POST's first ASGI message must hold its whole body."""

    def __init__(
        self,
        app: ASGIApp,
        server: Server[Any],
        gateway: Gateway,
        revoke_delivery: Callable[[RequestKey], None],
        security: TransportSecuritySettings,
    ) -> None:
        self._app, self._gateway, self._revoke_delivery = app, gateway, revoke_delivery
        self._server, self._security = server, TransportSecurityMiddleware(security)
        self._exchanges: dict[SessionExchange, RequestKey] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = (request := Request(scope)).headers
        if scope["method"] != "POST" or headers.get("mcp-protocol-version") in MODERN_PROTOCOL_VERSIONS:
            return await self._app(scope, receive, send)
        body = (await receive())["body"]
        message, receive = _parse_message(body), replay_body(body, receive)
        if message.get("method") == "initialize":
            return await self._app(scope, receive, _add_session_header(send, message.get("params")))
        if (session_id := headers.get("mcp-session-id")) is None:
            return await self._app(scope, receive, send)
        if not _SESSION_ID.fullmatch(session_id):
            return await PlainTextResponse("Session not found.", 404)(scope, receive, send)
        # With the holder in it, another person who presents this id shares nothing with the session's owner.
        session_key = f"{scope[GRANT_SOURCE_KEY].holder} {session_id}"
        if message.get("method") == "notifications/cancelled" or message.keys() & {"result", "error"}:
            if (response := await self._security.validate_request(request, is_post=True)) is None:
                await self._handle_one_way_message(message, session_key, scope[GRANT_SOURCE_KEY])
            return await (response or Response(status_code=202))(scope, receive, send)
        exchange = scope[EXCHANGE_KEY] = SessionExchange(send, session_id.endswith(_ELICITATION_SUFFIX))
        self._exchanges[exchange] = session_key, message.get("id")
        try:
            handler = await self._dispatch_tool_call(Request(scope, receive), message) or self._app
            return await handler(scope, receive, exchange.send_response)
        finally:
            del self._exchanges[exchange]

    async def _dispatch_tool_call(self, request: Request, message: dict[str, Any]) -> Response | None:
        """Return None for anything but a well-formed `tools/call`. The SDK's transport handles the rest."""
        if not (
            message.get("method") == "tools/call"
            and request.headers.get("mcp-protocol-version") in HANDSHAKE_PROTOCOL_VERSIONS
            and "application/json" in request.headers.get("accept", "")
        ):
            return None
        try:
            call = types.JSONRPCRequest.model_validate(message)
        except ValidationError:
            return None
        rejection = await self._security.validate_request(request, is_post=True)
        return rejection or await dispatch_request(self._server, request, call)

    async def _handle_one_way_message(
        self, message: dict[str, Any], session_key: str, source: GrantSource
    ) -> None:
        """`message` is a cancellation, or the answer to an elicitation request."""
        if "method" in message:
            with suppress(ValidationError):
                params = types.CancelledNotificationParams.model_validate(message.get("params"))
                self._revoke_delivery((session_key, params.request_id))
                for exchange, request_key in self._exchanges.items():
                    exchange.is_cancelled |= request_key == (session_key, params.request_id)
        elif match := _CONFIRMATION_ID.fullmatch(f"{message.get('id')}"):
            if await self._submit_answer(match["call_id"], match["digest"], message.get("result"), source):
                return
            for exchange, (exchange_session_key, _) in self._exchanges.items():
                if (exchange_session_key, exchange.confirmation_id) == (session_key, match[0]):
                    exchange.confirmation_id = None

    async def _submit_answer(self, call_id: str, digest: str, reply: object, source: GrantSource) -> bool:
        """Return whether the call has its answer. The gates accept one only under a grant of its owner."""
        try:
            if (answer := elicitation.parse_answer(types.ElicitResult.model_validate(reply))) is None:
                return False
            await source.send_with_grant(
                lambda grant: self._gateway.confirm_call(
                    call_id, grant=grant, accept=answer, digest=digest, timeout=0
                )
            )
        except (ValidationError, GatelineError) as error:
            logger.warning("the answer to a confirmation request had no effect: %s", type(error).__name__)
            return False
        return True


def _parse_message(body: bytes) -> dict[str, Any]:
    """Return an empty message for a malformed `body`, which the SDK reports."""
    with suppress(ValueError):
        if isinstance(message := pydantic_core.from_json(body), dict):
            return message
    return {}


def _add_session_header(send: Send, initialize_params: object) -> Send:
    session_id = secrets.token_hex(16)
    with suppress(ValidationError):
        capabilities = types.InitializeRequestParams.model_validate(initialize_params).capabilities
        session_id += _ELICITATION_SUFFIX if elicitation.has_form_mode(capabilities) else ""

    async def send_with_header(message: Message) -> None:
        if message["type"] == "http.response.start" and message["status"] == 200:
            message["headers"] = [*message["headers"], (b"mcp-session-id", session_id.encode())]
        await send(message)

    return send_with_header
