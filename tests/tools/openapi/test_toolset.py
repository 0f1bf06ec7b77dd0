"""An OpenAPI toolset behind the gates, from `gateline.toml` and `gateline tools import` alone."""

import asyncio
import json
import re
from pathlib import Path

import pytest
from aiohttp import web
from opentelemetry import trace

from gateline import Code, Status
from gateline.config import load_config, parse_config
from gateline.core.errors import ConfigError
from gateline.core.limits import MAX_OUTPUT_BYTES
from gateline.tools.toolset import load_toolset
from tests.deployment import wait_until
from tests.docs.test_integration_guides import read_code_blocks, shell, split_commands  # noqa: F401
from tests.tools.openapi.support import (
    INTEGER,
    build_description,
    build_object,
    build_operation,
    build_parameter,
)

GUIDE, TOKEN = "guides/openapi.md", "s3cret/t0ken+1"
CONFIG = """
[tools.store.openapi]
spec = "store.json"
base_url = "URL"
token_file = "token"
headers = { X-Version = "2" }
tools.create_order = { cost = { usd = "amount" }, timeout = 0.2, statuses = { 503 = "not_done" } }

[[tools.store.rules]]
match = ["get_*", "list_*"]
capability = "store:read"

[[tools.store.rules]]
match = "*"
capability = "store:write"
"""


def build_store_description():
    paths, identifier, body = {}, build_parameter("id", "path"), build_object("amount", amount=INTEGER)
    for noun in ("order", "invoice", "coupon", "credit"):
        paths[f"/{noun}s"] = {
            "get": build_operation(name=f"list_{noun}s"),
            "post": build_operation(name=f"create_{noun}", body=body),
        }
        paths[f"/{noun}s/{{id}}"] = {
            "get": build_operation(identifier, name=f"get_{noun}"),
            "patch": build_operation(identifier, name=f"update_{noun}", body=body),
            "delete": build_operation(identifier, name=f"delete_{noun}"),
        }
    return build_description(paths)


@pytest.fixture
async def store(shell, server):  # noqa: F811
    Path("store.json").write_text(json.dumps(build_store_description()))
    Path("token").write_text(TOKEN)
    Path("policy/policy.rego").write_text('package gateline\n\ndecision := {"effect": "ALLOW"}\n')
    Path("gateline.toml").write_text(CONFIG.replace("URL", server.url) + "[policy]\n[tenants.acme]\n")
    await shell.run_line("gateline tools import")
    return shell


async def test_the_guide_works_as_written(shell, server, monkeypatch):  # noqa: F811
    monkeypatch.delenv("SHOP_TOKEN", raising=False)
    Path("shop.yaml").write_text(read_code_blocks(GUIDE, "yaml")[0])
    with Path("gateline.toml").open("a") as file:
        file.write(
            "\n".join(["", *read_code_blocks(GUIDE, "toml")]).replace("https://shop.example", server.url)
        )
    import_block, call_block, *_ = read_code_blocks(GUIDE, "sh")
    await shell.run_line(import_block.strip())
    async with shell.start_sandbox():
        monkeypatch.setenv("SHOP_TOKEN", TOKEN)  # Only the executor needs it.
        for line in split_commands(call_block):
            await shell.run_line(line)
    read, write = server.requests
    assert (read.method, read.target) == ("GET", "/invoices/A1")
    assert (write.method, write.target, write.body) == ("POST", "/invoices/A1/credits", b'{"amount":20}')
    assert write.headers["Authorization"] == f"Bearer {TOKEN}" and "Idempotency-Key" in write.headers


async def test_twenty_operations_are_governed_by_fifteen_lines(store, server):
    assert len(CONFIG.strip().splitlines()) <= 15
    async with store.start_sandbox() as sandbox:
        gateway, reader = await sandbox.gateway(), await sandbox.grant(capabilities=["store:read"])
        assert len(await gateway.tools(reader)) == 8
        assert len(await gateway.tools(await sandbox.grant(capabilities=["store:read", "store:write"]))) == 20
        assert (await sandbox.call("delete_order", {"id": "1"}, grant=reader)).code is Code.CAPABILITY_MISSING
        assert (await sandbox.call("get_order", {"id": ".."})).code is Code.TOOL_REFUSED
        assert (await sandbox.call("get_order", {"id": "1", "x": 1})).code is Code.ARGUMENTS_INVALID
        assert server.requests == []

        span = trace.NonRecordingSpan(trace.SpanContext(0xABC, 1, False, trace.TraceFlags(1)))
        with trace.use_span(span):
            first, retry = [
                await sandbox.call("delete_order", {"id": "1"}, idempotency_key="k") for _ in "ab"
            ]
        assert first.output.unwrap_untrusted() == {"status": 200, "body": {"ok": True}} and retry.replayed
    [request] = server.requests
    assert request.headers["X-Version"] == "2"
    assert re.fullmatch(f"00-{0xABC:032x}-[0-9a-f]{{16}}-01", request.headers["traceparent"])


async def test_the_tool_list_shows_the_tier_on_which_the_policy_decides(store):
    assert re.search(r"delete_order +WRITE +store:write +High", await store.run_line("gateline tools list"))


async def test_a_write_without_an_idempotency_key_names_the_option(store, monkeypatch):
    async with store.start_sandbox() as sandbox:
        monkeypatch.setenv("GATELINE_GRANT", await sandbox.grant())
        output = await store.run_line("""gateline call delete_order '{"id": "1"}'""", expected_exit_code=1)
    assert "idempotency_key_required" in output and "--key" in output


async def test_an_executor_reports_a_missing_token_before_any_call(store):
    Path("token").unlink()
    config = load_config()
    toolset = load_toolset(config.tools["store"], config.root)
    async with toolset.serve_tools():
        assert "token: No such file" in toolset.monitor.unavailable_cause
        Path("token").write_text(TOKEN)
        await toolset.monitor.refresh_listing()
        assert toolset.monitor.unavailable_cause is None


async def test_each_response_gives_its_result_and_no_record_has_the_token(store, server):
    release = asyncio.Event()

    async def echo_token(request):
        status = json.loads(await request.read())["amount"]
        if status == 201:
            await release.wait()
        text = "x" * (MAX_OUTPUT_BYTES + 1) if status == 202 else request.headers["Authorization"]
        return web.Response(status=status, text=json.dumps(text).replace("/", "\\/"))

    async def create_order(status):
        return await sandbox.call("create_order", {"amount": status}, idempotency_key=str(status))

    server.respond = echo_token
    async with store.start_sandbox() as sandbox:
        assert (await create_order(200)).output.unwrap_untrusted()["body"] == '"Bearer [redacted]"'
        oversized = await create_order(202)
        assert oversized.ok and not oversized.output and "8 MiB" in oversized.detail.unwrap_untrusted()
        assert (await create_order(402)).detail.unwrap_untrusted() == 'HTTP 402: "Bearer [redacted]"'
        assert [(await create_order(status)).code for status in (402, 503)] == [Code.TOOL_REFUSED] * 2
        failed, retried = [await create_order(500) for _ in range(2)]
        assert (failed.status, retried.status) == (Status.UNKNOWN, Status.UNKNOWN)
        assert failed.detail.unwrap_untrusted() == "the service responded with HTTP 500"
        timed_out = await create_order(201)
        assert timed_out.status is Status.UNKNOWN
        release.set()

        async def is_resolved():
            return (await sandbox.wait(timed_out)).ok

        await wait_until(is_resolved)
        assert len(server.requests) == 7
        await sandbox.wait_until_idle()
        partitions = [partition for topic in sandbox.log.topics.values() for partition in topic]
        stored = b"".join(record.value or b"" for partition in partitions for record in partition.records)
        assert b"[redacted]" in stored and b"t0ken" not in stored
    assert "t0ken" not in Path("gateline.lock").read_text()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"/orders/{id}"', '"/admin/{id}"'),
        ('"delete": {"operationId": "delete_order"', '"put": {"operationId": "delete_order"'),
    ],
)
async def test_a_description_that_moves_a_request_withholds_its_tool(store, old, new):
    Path("store.json").write_text(Path("store.json").read_text().replace(old, new))
    config = load_config()
    catalog = await load_toolset(config.tools["store"], config.root).load_catalog()
    assert "has changed" in catalog.withheld["delete_order"]
    assert "delete_invoice" in {tool.name for tool in catalog.tools}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"base_url": "http://shop.example", "token_env": "TOKEN"}, "base_url: would carry the token"),
        ({"base_url": "https://ann:secret@shop.example"}, "base_url"),
        ({"spec": "https://shop.example/openapi.json"}, "spec: must be a file"),
        ({"statuses": {"40": "done"}}, "statuses.40: must be an HTTP status"),
        ({"statuses": {"404": "ok"}}, "statuses.404"),
        ({"tools": {"a": {"errors_have_no_effect": True}}}, "errors_have_no_effect: applies only to an mcp"),
    ],
)
def test_a_mistaken_table_is_refused_by_key(tmp_path, keys, message):
    table = {"spec": "shop.yaml", "base_url": "https://shop.example"} | keys
    with pytest.raises(ConfigError, match=message):
        parse_config({"tools": {"shop": {"openapi": table}}}, tmp_path)
