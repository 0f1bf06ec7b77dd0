"""Serves MCP over HTTP to everyone who signs in, as an OAuth resource server."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import INVALID_REQUEST
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from gateline.client.gateway import Gateway, GrantRefused
from gateline.core.errors import ConfigError, CredentialError, GatelineError, GrantScopeError
from gateline.integrations.http.server import Endpoint
from gateline.integrations.identity.errors import AccessDeniedError
from gateline.integrations.identity.resource import METADATA_PATH, ProtectedResource
from gateline.integrations.identity.service import PersonSession, SignInService
from gateline.integrations.mcp.grant_source import GRANT_SOURCE_KEY
from gateline.integrations.mcp.http import MCP_PATH, build_security_settings, open_transport
from gateline.integrations.mcp.server import McpServer

type ServerFactory = Callable[[Gateway], McpServer]

_STATUS_BY_ERROR_TYPE = {
    CredentialError: 401,
    AccessDeniedError: 403,
    GrantScopeError: 403,
    GrantRefused: 403,
    ConfigError: 400,
    GatelineError: 503,
}


@dataclass(frozen=True)
class _RunningServer:
    gateway: Gateway
    app: ASGIApp
    task: asyncio.Task[None]


class _ServerPool:
    """One MCP server for each tenant and profile, whose people all have the same tools and instructions."""

    def __init__(self, create_server: ServerFactory, security: TransportSecuritySettings) -> None:
        self._create_server, self._security = create_server, security
        self._servers: dict[tuple[str, str], _RunningServer] = {}
        self._locks: dict[tuple[str, str], asyncio.Lock] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def get_app(self, session: PersonSession) -> ASGIApp:
        key = session.key.tenant, session.key.profile
        if (running := self._servers.get(key)) and running.gateway is session.gateway:
            return running.app
        async with self._locks.setdefault(key, asyncio.Lock()):
            running = self._servers.get(key)
            if running is None or running.gateway is not session.gateway:
                server = self._create_server(session.gateway)
                await server.refresh_tools(session)
                app_future: asyncio.Future[ASGIApp] = asyncio.Future()
                self._tasks.add(task := asyncio.create_task(self._run_server(server, app_future)))
                task.add_done_callback(self._tasks.discard)
                if running:
                    running.task.cancel()
                running = self._servers[key] = _RunningServer(session.gateway, await app_future, task)
            return running.app

    async def aclose(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run_server(self, server: McpServer, app_future: asyncio.Future[ASGIApp]) -> None:
        """The transport has a task group, which the task that entered it must leave."""
        try:
            async with open_transport(server, self._security, is_replicated=True) as app:
                app_future.set_result(app)
                await asyncio.Event().wait()
        finally:
            await server.flush_acknowledgments()


@asynccontextmanager
async def open_sign_in_app(
    service: SignInService,
    create_server: ServerFactory,
    endpoint: Endpoint,
    *,
    hosts: Sequence[str] = (),
    origins: Sequence[str] = (),
) -> AsyncIterator[ASGIApp]:
    """Yields the ASGI app. `create_server` must return a server that has no grant of its own."""
    resource = ProtectedResource(service, endpoint.url, MCP_PATH)
    pool = _ServerPool(create_server, build_security_settings(endpoint, hosts, origins))

    async def select_handler(scope: Scope) -> ASGIApp:
        path = scope["path"].rstrip("/")
        if path in (METADATA_PATH, METADATA_PATH + MCP_PATH):
            return JSONResponse(resource.build_metadata(), headers={"Access-Control-Allow-Origin": "*"})
        if path != MCP_PATH:
            return PlainTextResponse(f"The MCP endpoint is {MCP_PATH}.", 404)
        try:
            headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
            session = await resource.authenticate_request(headers)
            app = await pool.get_app(session)
        except GatelineError as error:
            status = next(status for kind, status in _STATUS_BY_ERROR_TYPE.items() if isinstance(error, kind))
            # MCP clients show the text of an HTTP error only if it is a JSON-RPC error.
            body = {"jsonrpc": "2.0", "id": None, "error": {"code": INVALID_REQUEST, "message": str(error)}}
            return JSONResponse(body, status, resource.build_challenge_headers(error))
        scope[GRANT_SOURCE_KEY] = session
        scope["headers"] = [header for header in scope["headers"] if header[0] != b"authorization"]
        return app

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            await (await select_handler(scope))(scope, receive, send)

    try:
        yield handle_request
    finally:
        await pool.aclose()
