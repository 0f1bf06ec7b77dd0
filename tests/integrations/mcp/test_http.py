import asyncio

import httpx2
import pytest
from mcp import Client

from gateline.core.errors import ConfigError
from gateline.integrations.mcp import McpServer
from gateline.integrations.mcp.http import open_http_app
from tests.deployment import wait_until
from tests.mcp_support.servers import TOKEN, get_output, serve_over_http

HEADERS = {"Authorization": f"Bearer {TOKEN}", "Accept": "application/json, text/event-stream"}
INITIALIZE_PARAMS = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "t", "version": "1"},
}
WRITE_PARAMS = {"name": "write_file", "arguments": {"text": "A"}}
STATELESS_REQUEST_META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


class RawMcpClient:
    """A minimal MCP client that lets the test choose the JSON-RPC request ids."""

    def __init__(self, http, url):
        self.http, self.url = http, url

    async def send_message(self, method, params, id=None):
        message = {"jsonrpc": "2.0", "method": method, "params": params} | ({} if id is None else {"id": id})
        return await self.http.post(self.url, json=message)

    async def start_session(self, protocol_mode):
        self.extra_params = {"_meta": STATELESS_REQUEST_META} if protocol_mode == "modern" else {}
        if protocol_mode == "modern":
            routing = {"Mcp-Method": "tools/call", "Mcp-Name": "write_file"}
            return self.http.headers.update(routing | {"MCP-Protocol-Version": "2026-07-28"})
        self.http.headers.pop("mcp-session-id", None)
        self.http.headers["mcp-session-id"] = (
            await self.send_message("initialize", INITIALIZE_PARAMS, 0)
        ).headers["mcp-session-id"]
        return await self.send_message("notifications/initialized", {})

    async def call_write_file(self, id):
        response = await self.send_message("tools/call", WRITE_PARAMS | self.extra_params, id)
        return response.json()["result"]["_meta"]["gateline/output"]


@pytest.fixture
async def mcp_server(sandbox):
    return McpServer(await sandbox.gateway(), await sandbox.grant())


@pytest.fixture
def run_with_client(mcp_server):
    async def run_with_client(send_requests, **options):
        async with (
            serve_over_http(mcp_server, **options) as url,
            httpx2.AsyncClient(headers=HEADERS, timeout=60) as http,
        ):
            await send_requests(RawMcpClient(http, url))

    return run_with_client


async def test_a_request_needs_the_token_and_a_known_host_and_origin(run_with_client, file_tools):
    async def send_requests(client):
        await client.start_session("modern")
        default_headers = client.http.headers.copy()
        for header, value, status in [
            ("Authorization", "", 401),
            ("Authorization", f"Bearer {TOKEN}x", 401),
            ("Host", "other.example", 421),
            ("Origin", "https://other.example", 403),
            ("Origin", "http://localhost:1", 403),
            ("Host", "tools.example", 200),
            ("Origin", "https://app.example", 200),
        ]:
            client.http.headers = {**default_headers, header.lower(): value}
            assert (
                await client.send_message("tools/call", WRITE_PARAMS | client.extra_params, 1)
            ).status_code == status, value

    await run_with_client(send_requests, hosts=["tools.example"], origins=["https://app.example"])
    assert len(file_tools.written) == 2


async def test_a_short_token_is_refused(mcp_server):
    with pytest.raises(ConfigError, match="at least 16"):
        await open_http_app(mcp_server, "", None).__aenter__()


@pytest.mark.parametrize("protocol_mode", ["modern", "handshake"])
async def test_a_call_whose_connection_broke_is_joined_by_its_resend(
    run_with_client, sandbox, file_tools, protocol_mode
):
    disconnected = asyncio.Event()

    def add_disconnect_watcher(app):
        async def handle_watched_request(scope, receive, send):
            async def wait_for_disconnect():
                await file_tools.write_started.wait()
                while (await receive())["type"] != "http.disconnect":
                    pass
                disconnected.set()

            watcher = asyncio.create_task(wait_for_disconnect())
            await app(scope, receive, send)
            watcher.cancel()

        async def route_request(scope, receive, send):
            await (app if file_tools.write_unblocked.is_set() else handle_watched_request)(
                scope, receive, send
            )

        return route_request

    async def send_requests(client):
        await client.start_session(protocol_mode)
        file_tools.write_unblocked.clear()
        cancelled_call = asyncio.create_task(client.call_write_file(1))
        await file_tools.write_started.wait()
        cancelled_call.cancel()
        await disconnected.wait()
        file_tools.write_unblocked.set()
        await sandbox.wait_until_idle()
        assert await client.call_write_file(2) == {"writes": 1}
        assert await client.call_write_file(3) == {"writes": 2}

    await run_with_client(send_requests, wrap=add_disconnect_watcher)


async def test_an_id_sent_again_is_a_resend_in_its_session_and_a_new_call_in_another(
    run_with_client, file_tools
):
    async def send_requests(client):
        await client.start_session("handshake")
        assert [await client.call_write_file(1), await client.call_write_file(1)] == [{"writes": 1}] * 2
        await client.start_session("handshake")
        assert await client.call_write_file(1) == {"writes": 2}
        await client.send_message("tools/call", WRITE_PARAMS | {"arguments": {"text": "B"}}, 1)
        assert file_tools.written == ["A", "A", "B"]

    await run_with_client(send_requests)


async def test_a_response_that_raced_with_a_cancellation_is_replayed_by_any_replica(
    run_with_client, mcp_server, sandbox
):
    async def send_requests(client):
        await client.start_session("handshake")
        await client.call_write_file(1)
        await client.send_message("notifications/cancelled", {"requestId": 1})
        await wait_until(lambda: not mcp_server.deliveries._delivered, timeout=20)
        await mcp_server.flush_acknowledgments()

    await run_with_client(send_requests)
    async with Client(McpServer(await sandbox.gateway(), await sandbox.grant()).server) as replica:
        outputs = [get_output(await replica.call_tool(**WRITE_PARAMS)) for _ in range(2)]
    assert outputs == [{"writes": 1}, {"writes": 2}]
