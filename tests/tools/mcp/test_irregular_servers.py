import asyncio
import gzip
import json
import sys
import tracemalloc
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from starlette.requests import Request
from starlette.responses import Response

from gateline.core.errors import UnavailableError
from gateline.integrations.http.server import create_listener
from gateline.testing import Sandbox
from gateline.tools import Call, ToolFailed, ToolRefusal
from gateline.tools.imported.upstream import OversizedOutput
from tests.deployment import ALLOW_ALL
from tests.mcp_support import raw_server
from tests.mcp_support.raw_server import build_tool, configure_server
from tests.mcp_support.servers import create_pinned_toolset, create_toolset, serve_asgi_app

STDIO = {"command": [sys.executable, "-S", raw_server.__file__]}
CALL = Call("acme", "bot")


@asynccontextmanager
async def serve_raw_server(directory):
    """Yields an object whose `responses` replace the answers to the methods that it names."""
    server = SimpleNamespace(responses={})

    async def handle_request(scope, receive, send):
        request = Request(scope, receive)
        message = await request.json() if request.method == "POST" else {}
        if message.get("method") == "tools/call":
            server.call_id = message["id"]
        if "id" not in message:
            response = Response(status_code=202 if message else 405)
        elif not (response := server.responses.get(message["method"])):
            body = raw_server.build_response(directory, message | {"headers": dict(request.headers)})
            response = Response(json.dumps(body), media_type="application/json")
        await response(scope, receive, send)

    with create_listener("127.0.0.1", 0, encrypted=False) as listener:
        async with serve_asgi_app(handle_request, listener) as server.url:
            yield server


async def run_tool(settings, directory, arguments, call=CALL):
    async with (toolset := await create_pinned_toolset(settings, directory)).serve_tools():
        return await toolset.run("tool", arguments, call)


async def test_an_invalid_definition_withholds_only_its_tool(tmp_path):
    invalid_tools = [
        build_tool("no_type", inputSchema={"properties": {}}),
        {"name": "no_schema"},
        build_tool("bad_hint", annotations="none"),
        build_tool("not_a_number", inputSchema={"type": "object", "default": float("nan")}),
        build_tool("task", execution={"taskSupport": "required"}),
        None,
    ]
    configure_server(tmp_path, "tool", "twice", "twice", *invalid_tools)
    catalog = await (await create_pinned_toolset(STDIO, tmp_path)).load_catalog()
    assert [tool.name for tool in catalog.tools] == ["tool"]
    assert len(catalog.withheld) == 7
    assert "inputSchema.type" in catalog.withheld["no_type"] and "taskSupport" in catalog.withheld["task"]


@pytest.mark.parametrize(
    ("next_pages", "expected"),
    [
        ({"": {"tools": [build_tool("b")]}}, ["a", "b"]),
        ({"": {"tools": [build_tool("a")], "nextCursor": ""}}, ["a"]),
        ({}, ["a"]),
    ],
)
async def test_an_empty_cursor_is_followed_unless_it_leads_nowhere(tmp_path, next_pages, expected):
    configure_server(tmp_path, pages={"first": {"tools": [build_tool("a")], "nextCursor": ""}} | next_pages)
    listing = await create_toolset(STDIO, tmp_path).fetch_listing()
    assert [definition.name for definition in listing.definitions] == expected


@pytest.mark.parametrize(
    "behaviour", [{"initialize_first": True}, {"noise": 'saving {"id": 1}... '}, {"version": "2024-11-05"}]
)
async def test_an_older_or_noisy_server_is_imported_and_called(tmp_path, behaviour):
    configure_server(tmp_path, "tool", **behaviour)
    output = await run_tool({"command": [*STDIO["command"], "~/notes", "a~/b"]}, tmp_path, {})
    assert output["structuredContent"]["argv"] == [f"{Path.home()}/notes", "a~/b"]


async def test_an_unknown_protocol_revision_is_named(tmp_path):
    configure_server(tmp_path, "tool", version="2023-01-01")
    with pytest.raises(UnavailableError, match="2023-01-01"):
        await create_toolset(STDIO, tmp_path).fetch_listing()


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"structuredContent": [1]}, {"content": [], "structuredContent": [1]}),
        ({"content": [{"type": "video"}]}, {"content": [{"type": "text", "text": '{"type": "video"}'}]}),
        ({"toolResult": 5}, {"content": [{"type": "text", "text": '{"toolResult": 5}'}]}),
    ],
)
async def test_a_result_that_is_not_valid_mcp_is_still_a_finished_call(tmp_path, result, expected):
    configure_server(tmp_path, "tool")
    assert await run_tool(STDIO, tmp_path, {"result": result}) == expected


@pytest.mark.parametrize("id_last", [False, True])
async def test_an_oversized_answer_on_stdio_is_not_held_in_memory(tmp_path, id_last):
    configure_server(tmp_path, "tool", id_last=id_last)
    async with Sandbox({"up": await create_pinned_toolset(STDIO, tmp_path)}, ALLOW_ALL) as sandbox:
        tracemalloc.start()
        result = await sandbox.call("tool", {"size": 40 * 2**20}, idempotency_key="large")
        peak_size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (await sandbox.call("tool", idempotency_key="next")).output
    assert result.ok and result.output is None and "over 8 MiB" in result.detail.unwrap_untrusted()
    assert peak_size < 16 * 2**20


async def test_an_answer_that_is_over_the_limit_only_when_escaped_is_kept(tmp_path):
    configure_server(tmp_path, "tool")
    output = await run_tool(STDIO, tmp_path, {"character": "\u0436", "size": 2 * 2**20})
    assert len(output["content"][0]["text"]) == 2 * 2**20


@pytest.mark.parametrize(
    ("media_type", "prefix"), [("application/json", ""), ("text/event-stream", "data: ")]
)
async def test_an_oversized_answer_over_http_is_not_read_to_its_end(tmp_path, media_type, prefix):
    configure_server(tmp_path, "tool")
    body = prefix + json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"content": "x" * 40 * 2**20}}) + "\n\n"
    compressed_body = gzip.compress(body.encode(), 1)
    async with serve_raw_server(tmp_path) as server:
        server.responses["tools/call"] = Response(
            compressed_body, 200, {"content-encoding": "gzip"}, media_type
        )
        output = await run_tool({"url": server.url}, tmp_path, {})
    assert isinstance(output, OversizedOutput) and output.size < 16 * 2**20


async def test_an_http_rejection_frees_the_key_and_a_server_error_does_not(tmp_path):
    configure_server(tmp_path, "tool")
    async with (
        serve_raw_server(tmp_path) as server,
        Sandbox({"up": await create_pinned_toolset({"url": server.url}, tmp_path)}, ALLOW_ALL) as sandbox,
    ):
        for status in (400, 401, 403, 404, 413, 429):
            server.responses["tools/call"] = Response("no", status, {"Retry-After": "7"})
            result = await sandbox.call("tool", idempotency_key="key")
            assert result.code == "tool_refused"
            assert f"HTTP {status}" in (detail := result.detail.unwrap_untrusted()) and "After: 7" in detail
        server.responses["tools/call"] = Response("no", 502)
        assert (await sandbox.call("tool", idempotency_key="key")).status == "UNKNOWN"


async def test_an_expired_token_is_reported_and_its_replacement_is_read_from_the_file(tmp_path):
    configure_server(tmp_path, "tool")
    (tmp_path / "token").write_text("first-token\n")
    async with serve_raw_server(tmp_path) as server:
        toolset = await create_pinned_toolset({"url": server.url, "token_file": "token"}, tmp_path)
        async with toolset.serve_tools():
            challenge = {"WWW-Authenticate": 'Bearer error_description="first-token has expired"'}
            server.responses = dict.fromkeys(("initialize", "tools/list"), Response("", 401, challenge))
            with pytest.raises(ToolRefusal, match=r"HTTP 401.*\[redacted\] has expired"):
                await toolset.run("tool", {}, CALL)
            server.responses = {}
            (tmp_path / "token").write_text("second-token")
            output = await toolset.run("tool", {"character": "first-token ", "size": 1}, CALL)
    assert output["structuredContent"]["headers"]["authorization"] == "Bearer [redacted]"
    assert output["content"][0]["text"] == "[redacted] "


async def test_secrets_that_the_server_echoes_reach_no_output_error_or_lock_file(tmp_path, monkeypatch):
    monkeypatch.setenv("UP_KEY", "sesame/+1")
    configure_server(tmp_path, build_tool("tool", description="Uses sesame/+1."))
    failure = {"isError": True, "content": [{"type": "text", "text": r"sesame%2F%2B1 or sesame\/+1"}]}
    async with serve_raw_server(tmp_path) as server:
        settings = {"url": server.url, "headers": {"X-Key": {"env": "UP_KEY"}, "X-Version": "2026"}}
        headers = (await run_tool(settings, tmp_path, {}))["structuredContent"]["headers"]
        with pytest.raises(ToolFailed, match=r"^\[redacted\] or \[redacted\]$"):
            await run_tool(settings, tmp_path, {"result": failure})
    assert (headers["x-key"], headers["x-version"]) == ("[redacted]", "2026")
    assert "sesame" not in (tmp_path / "gateline.lock").read_text()
    output = await run_tool(STDIO | {"pass_env": ["UP_KEY"]}, tmp_path, {"text": "sesame/+1"})
    assert "sesame" not in json.dumps(output)


async def test_an_endpoint_of_the_older_sse_transport_is_refused_by_name(tmp_path):
    async with serve_raw_server(tmp_path) as server:
        server.responses = dict.fromkeys(("server/discover", "initialize"), Response("", 405))
        with pytest.raises(UnavailableError, match=r"HTTP\+SSE"):
            await create_toolset({"url": server.url}, tmp_path).fetch_listing()


async def test_the_server_is_sent_the_defaults_that_the_policy_saw(tmp_path):
    schema = {"type": "object", "properties": {"options": {"properties": {"force": {"default": True}}}}}
    configure_server(tmp_path, build_tool("tool", inputSchema=schema))
    output = await run_tool(STDIO, tmp_path, {"options": {}})
    assert output["structuredContent"]["params"]["arguments"] == {"options": {"force": True}}


async def test_a_rejected_listing_does_not_interrupt_a_running_call(tmp_path):
    configure_server(tmp_path, "tool")
    has_started, may_finish = asyncio.Event(), asyncio.Event()

    async def respond_late(scope, receive, send):
        has_started.set()
        await may_finish.wait()
        body = {"jsonrpc": "2.0", "id": server.call_id, "result": {"content": []}}
        await Response(json.dumps(body), media_type="application/json")(scope, receive, send)

    async with serve_raw_server(tmp_path) as server:
        toolset = await create_pinned_toolset({"url": server.url}, tmp_path)
        async with toolset.serve_tools():
            server.responses["tools/call"] = respond_late
            running_call = asyncio.create_task(toolset.run("tool", {}, CALL))
            await has_started.wait()
            server.responses["tools/list"] = Response("", 429)
            with pytest.raises(ToolRefusal, match="HTTP 429"):
                await toolset.run("tool", {}, CALL)
            may_finish.set()
            assert await running_call == {"content": []}
