"""The Streamable HTTP transport for `McpServer`. Every request must carry the bearer token."""

import hmac
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import (
    RequestBodyLimitMiddleware,
    TransportSecuritySettings,
)
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gateline.core.errors import ConfigError
from gateline.integrations.http.server import Endpoint
from gateline.integrations.mcp.portable_sessions import PortableSessionMiddleware
from gateline.integrations.mcp.server import McpServer
from gateline.integrations.mcp.strict_messages import MAX_MESSAGE_BYTES, reject_inexact_call, replay_body

MCP_PATH = "/mcp"

_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "[::1]")
_MIN_TOKEN_LENGTH = 16


@asynccontextmanager
async def open_http_app(
    mcp_server: McpServer,
    token: str,
    endpoint: Endpoint,
    *,
    hosts: Sequence[str] = (),
    origins: Sequence[str] = (),
) -> AsyncIterator[ASGIApp]:
    """Yields the ASGI app. `hosts` and `origins` are allowed in addition to `endpoint.url` and loopback."""
    if len(token) < _MIN_TOKEN_LENGTH or not (token.isascii() and token.isprintable()):
        raise ConfigError(f"the token for MCP over HTTP needs at least {_MIN_TOKEN_LENGTH} ASCII characters")
    secret = token.encode()

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return
        scheme, _, client_token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        handler: ASGIApp = transport
        if scope["path"].rstrip("/") != MCP_PATH:
            handler = PlainTextResponse(f"The MCP endpoint is {MCP_PATH}.", 404)
        elif scheme.lower() != b"bearer" or not hmac.compare_digest(client_token.strip(), secret):
            handler = PlainTextResponse("Send the bearer token.", 401, {"WWW-Authenticate": "Bearer"})
        await handler(scope, receive, send)

    async with open_transport(mcp_server, build_security_settings(endpoint, hosts, origins)) as transport:
        yield handle_request


def build_security_settings(
    endpoint: Endpoint, hosts: Sequence[str], origins: Sequence[str]
) -> TransportSecuritySettings:
    url_parts, port = urlsplit(endpoint.url), endpoint.listener.getsockname()[1]
    return TransportSecuritySettings(
        allowed_hosts=[
            name + suffix for name in (*_LOOPBACK_HOSTS, url_parts.netloc, *hosts) for suffix in ("", ":*")
        ],
        allowed_origins=[
            endpoint.url,
            *(f"{url_parts.scheme}://{name}:{port}" for name in _LOOPBACK_HOSTS),
            *origins,
        ],
    )


@asynccontextmanager
async def open_transport(
    mcp_server: McpServer, security: TransportSecuritySettings, *, is_replicated: bool = False
) -> AsyncIterator[ASGIApp]:
    """Yields an ASGI app for requests that are authenticated. With `is_replicated`, it stores no session."""
    sessions = StreamableHTTPSessionManager(
        mcp_server.server,
        json_response=True,
        stateless=is_replicated,
        security_settings=security,
        max_request_body_size=MAX_MESSAGE_BYTES,
    )
    app: ASGIApp = sessions.handle_request
    if is_replicated:
        app = PortableSessionMiddleware(
            app, mcp_server.server, mcp_server.gateway, mcp_server.deliveries.revoke_delivery, security
        )
    async with sessions.run():
        yield RequestBodyLimitMiddleware(_add_body_check(app), MAX_MESSAGE_BYTES)


def _add_body_check(app: ASGIApp) -> ASGIApp:
    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            return await app(scope, receive, send)
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return None
        if rejection := reject_inexact_call(body):
            response = Response(rejection.model_dump_json(exclude_unset=True), media_type="application/json")
            return await response(scope, receive, send)
        return await app(scope, replay_body(body, receive), send)

    return handle_request
