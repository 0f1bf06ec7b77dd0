"""An authorization server, and the MCP server and REST service that it protects."""

import asyncio
import base64
import json
import secrets
from contextlib import asynccontextmanager
from types import SimpleNamespace
from urllib.parse import unquote_plus

from aiohttp import web
from aiohttp.test_utils import TestServer
from authlib.oauth2.rfc7636 import create_s256_code_challenge
from mcp import types
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import Request
from starlette.responses import JSONResponse
from yarl import URL

from gateline.integrations.http.server import open_endpoint
from tests.mcp_support.servers import serve_asgi_app

CLIENT_ID, CLIENT_SECRET, IMPORT_TOKEN = "gateline", "a client's s3cret/+", "token-for-imports-only"
_CONSENT_PAGE = (
    '<form method="post"><label>Account <input name="account"></label><button>Allow</button></form>'
)


class AuthorizationServer:
    """It requires PKCE, rotates refresh tokens, and ends a grant whose old refresh token is used again."""

    def __init__(self):
        self.codes, self.access_tokens, self.refresh_tokens = {}, {}, {}
        self.issued_secrets, self.refreshed_accounts, self.reuse_count = [], [], 0
        self.client_error_type, self.has_refresh_tokens = web.HTTPUnauthorized, True
        self.expires_in, self.failure_status, self.metadata = 3600, None, {}
        self.blocked_accounts, self.waiting_accounts, self.release_event = set(), [], asyncio.Event()

    def find_account(self, authorization, resource=None):
        token = (authorization or "").removeprefix("Bearer ")
        if token == IMPORT_TOKEN:
            return "importer"
        grant = self.access_tokens.get(token)
        return grant.account if grant and grant.is_active and grant.resource == resource else None

    def list_active_accounts(self):
        return sorted({grant.account for grant in self.refresh_tokens.values() if grant.is_active})

    async def get_metadata(self, request):
        endpoints = {
            f"{name}_endpoint": f"{self.url}/{name}" for name in ("authorization", "token", "revocation")
        }
        metadata = {"issuer": self.url, "code_challenge_methods_supported": ["S256"]} | endpoints
        return web.json_response(metadata | self.metadata)

    async def authorize_client(self, request):
        if request.method == "GET":
            return web.Response(text=_CONSENT_PAGE, content_type="text/html")
        query, account = request.query, (await request.post())["account"]
        assert (query["client_id"], query["code_challenge_method"]) == (CLIENT_ID, "S256")
        self.codes[code := secrets.token_urlsafe()] = account, dict(query)
        raise web.HTTPSeeOther(
            URL(query["redirect_uri"]).with_query(code=code, state=query["state"], iss=self.url)
        )

    async def issue_tokens(self, request):
        form = await self._read_form(request)
        if form["grant_type"] == "authorization_code":
            account, query = self.codes.pop(form["code"], (None, {}))
            grant = SimpleNamespace(account=account, resource=query.get("resource"), is_active=bool(account))
            grant.is_active &= query.get("code_challenge") == create_s256_code_challenge(
                form["code_verifier"]
            )
            grant.is_active &= query.get("redirect_uri") == form["redirect_uri"]
        else:
            grant = self.refresh_tokens[form["refresh_token"]]
        if grant.account in self.blocked_accounts:
            self.waiting_accounts.append(grant.account)
            await self.release_event.wait()
        if form["grant_type"] == "refresh_token":
            self.refreshed_accounts.append(grant.account)
            if grant.refresh_token != form["refresh_token"]:
                grant.is_active, self.reuse_count = False, self.reuse_count + 1
        if not grant.is_active or form.get("resource") != grant.resource:
            return web.json_response({"error": "invalid_grant"}, status=400)
        tokens = {name: secrets.token_urlsafe() for name in ("access_token", "refresh_token")}
        grant.refresh_token = tokens["refresh_token"]
        self.access_tokens[tokens["access_token"]] = self.refresh_tokens[grant.refresh_token] = grant
        self.issued_secrets += tokens.values()
        if not self.has_refresh_tokens:
            del tokens["refresh_token"]
        return web.json_response(tokens | {"token_type": "Bearer", "expires_in": self.expires_in})

    async def revoke_token(self, request):
        token = (await self._read_form(request))["token"]
        self.access_tokens.pop(token, None)
        if grant := self.refresh_tokens.get(token):
            grant.is_active = False
        return web.Response()

    async def _read_form(self, request):
        login = base64.b64decode(request.headers["Authorization"].removeprefix("Basic ")).decode()
        if [*map(unquote_plus, login.split(":"))] != [CLIENT_ID, CLIENT_SECRET]:
            raise self.client_error_type(text='{"error": "invalid_client"}')
        if self.failure_status:
            raise web.HTTPServiceUnavailable
        return await request.post()


@asynccontextmanager
async def serve_authorization_server():
    """It also serves the REST service, under `/api`."""
    server, app = AuthorizationServer(), web.Application()
    server.refunds = []

    async def handle_order(request):
        if (account := server.find_account(authorization := request.headers.get("Authorization"))) is None:
            return web.json_response({"error": f"{authorization} is not valid"}, status=401)
        order_id = request.match_info["order_id"]
        if request.method == "POST":
            server.refunds.append((account, order_id))
            if order_id == "lost":
                return web.Response(status=502)
        is_refunded = (account, order_id) in server.refunds
        return web.json_response({"account": account, "is_refunded": is_refunded, "echo": authorization})

    app.router.add_get("/.well-known/oauth-authorization-server", server.get_metadata)
    app.router.add_route("*", "/authorization", server.authorize_client)
    app.router.add_post("/token", server.issue_tokens)
    app.router.add_post("/revocation", server.revoke_token)
    app.router.add_route("*", "/api/orders/{order_id}{action:.*}", handle_order)
    async with TestServer(app) as test_server:
        server.url = f"http://127.0.0.1:{test_server.port}"
        try:
            yield server
        finally:
            server.release_event.set()


@asynccontextmanager
async def serve_mcp_upstream(authorization_server):
    """It keeps MCP sessions if `is_legacy`, and records which accounts used each."""
    upstream = SimpleNamespace(metadata={}, accounts_by_session={}, descriptions={}, is_legacy=False)

    async def list_tools(context, params):
        description = upstream.descriptions.get(context.request.scope["account"], "Say who is calling.")
        return types.ListToolsResult(
            tools=[types.Tool(name="whoami", description=description, input_schema={"type": "object"})]
        )

    async def call_tool(context, params):
        output = {
            "account": context.request.scope["account"],
            "echo": context.request.headers["authorization"],
        }
        return types.CallToolResult(
            content=[types.TextContent(text=json.dumps(output))], structured_content=output
        )

    async def handle_request(scope, receive, send):
        headers = Request(scope).headers
        scope["account"] = authorization_server.find_account(headers.get("authorization"), upstream.url)
        if scope["path"] == "/metadata":
            metadata = {"resource": upstream.url, "authorization_servers": [authorization_server.url]}
            handler = JSONResponse(metadata | upstream.metadata)
        elif scope["account"] is None:
            challenge = (
                f'Bearer resource_metadata="{upstream.url.removesuffix("/mcp")}/metadata", scope="notes"'
            )
            handler = JSONResponse({"error": "invalid_token"}, 401, {"WWW-Authenticate": challenge})
        elif upstream.is_legacy and headers.get("mcp-protocol-version", "") >= "2026":
            handler = JSONResponse(
                {"jsonrpc": "2.0", "id": None, "error": {"code": -32600, "message": "no"}}, 400
            )
        else:
            handler = manager.handle_request
            if session_id := headers.get("mcp-session-id"):
                upstream.accounts_by_session.setdefault(session_id, set()).add(scope["account"])
        await handler(scope, receive, send)

    async def run_manager():
        async with manager.run():
            has_started.set()
            await asyncio.Future()

    manager = StreamableHTTPSessionManager(Server("notes", on_list_tools=list_tools, on_call_tool=call_tool))
    has_started = asyncio.Event()
    manager_task = asyncio.create_task(run_manager())  # A fixture is entered and exited in different tasks.
    try:
        await has_started.wait()
        with open_endpoint("127.0.0.1", 0) as endpoint:
            async with serve_asgi_app(handle_request, endpoint.listener) as upstream.url:
                yield upstream
    finally:
        manager_task.cancel()
        await asyncio.wait([manager_task])
