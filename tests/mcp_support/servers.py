"""Helpers that pin upstream MCP servers, serve `McpServer` over HTTP, and read its results."""

import sys
from contextlib import asynccontextmanager

import httpx2
from mcp.client.streamable_http import streamable_http_client

from gateline.core.settings import ToolsetSettings
from gateline.integrations.http.server import Endpoint, get_listener_url, open_endpoint
from gateline.integrations.mcp.http import MCP_PATH, open_http_app
from gateline.tools.imported.lock_file import LockedToolset, write_lock
from gateline.tools.imported.toolset import ImportedToolset
from tests.mcp_support import upstream

TOKEN = "a-token-for-tests-only"
UPSTREAM_COMMAND = [sys.executable, upstream.__file__]
CONTEXT_APPROVAL_POLICY = """package gateline

default decision := {"effect": "ALLOW"}

decision := {"effect": "REQUIRE_APPROVAL"} if input.context.careful

decision := {"effect": "DENY", "reasons": ["that is forbidden"]} if input.action.arguments.text == "forbidden"
"""


def create_toolset(settings, root):
    return ImportedToolset(ToolsetSettings(name="up", mcp=settings), root)


async def create_pinned_toolset(settings, root, **tables):
    """Returns a toolset with every tool's current definition pinned. `tables` adds settings per tool name."""
    listing = await create_toolset(settings, root).fetch_listing()
    definitions = {definition.name: definition for definition in listing.definitions}
    write_lock(root, {"up": LockedToolset(definitions, listing.instructions)})
    return create_toolset(settings | {"tools": tables}, root)


@asynccontextmanager
async def serve_asgi_app(app, listener):
    async def handle_http_only(scope, receive, send):
        if scope["type"] == "http":
            await app(scope, receive, send)

    async with Endpoint(listener, url := get_listener_url(listener)).serve_app(
        handle_http_only, shutdown_timeout=0
    ):
        yield url + MCP_PATH


@asynccontextmanager
async def serve_over_http(mcp_server, wrap=lambda app: app, **options):
    """Serves `mcp_server` on a free loopback port, and yields its URL."""
    with open_endpoint("127.0.0.1", 0) as bound_endpoint:
        async with (
            open_http_app(mcp_server, TOKEN, bound_endpoint, **options) as app,
            serve_asgi_app(wrap(app), bound_endpoint.listener) as url,
        ):
            yield url


@asynccontextmanager
async def open_http_transport(url, token=TOKEN):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=60) as http,
        streamable_http_client(url, http_client=http) as streams,
    ):
        yield streams


def get_result_fields(result):
    return result.meta["gateline/result"]


def get_output(result):
    return result.meta["gateline/output"]


def get_text(result):
    return "\n".join(block.text for block in result.content)
