"""`gateline mcp` as a process on real Kafka, with the official clients and the reference servers."""

import asyncio
import json
import os
import re
import subprocess
import sys
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters

from gateline import ToolAnnotations, ToolDefinition
from gateline.integrations.mcp import McpServer
from gateline.testing import Sandbox
from tests.deployment import ALLOW_ALL, wait_until
from tests.mcp_support import programs
from tests.mcp_support.file_tools import RecordingFileTools
from tests.mcp_support.servers import (
    CONTEXT_APPROVAL_POLICY,
    create_pinned_toolset,
    get_output,
    get_result_fields,
    get_text,
    open_http_transport,
)

UNSAFE_TOOL_NAMES = ["a.b", "a_b", "n" * 128]
COMMAND = [sys.executable, "-m", "gateline", "mcp", "--tenant", "acme"]


@pytest.fixture(scope="module")
async def deployment(deploy):
    file_tools = RecordingFileTools()
    for name in UNSAFE_TOOL_NAMES:
        annotations = ToolAnnotations(read_only=True)
        file_tools.registry.add(
            ToolDefinition(name, "", {}, {}, annotations, lambda _, name=name: {"ran": name})
        )
    async with deploy(file_tools.registry, policy=CONTEXT_APPROVAL_POLICY) as deployment:
        deployment.file_tools = file_tools
        deployment.env = {
            "GATELINE_HOME": str(deployment.data_directory),
            "GATELINE_GRANT": await deployment.grant(),
        }
        yield deployment


@pytest.fixture
def file_tools(deployment):
    deployment.file_tools.written.clear()
    deployment.file_tools.write_started.clear()
    return deployment.file_tools


@pytest.fixture(scope="module")
async def stdio_clients(deployment):
    """One client per protocol mode, each with its own server process."""
    server = StdioServerParameters(command=COMMAND[0], args=COMMAND[1:], env=deployment.env)
    clients, close_event = {}, asyncio.Event()

    async def keep_client_open(mode):  # A client must be closed by the task that opened it.
        async with Client(server, mode=mode) as clients[mode]:
            await close_event.wait()

    client_tasks = asyncio.gather(keep_client_open("auto"), keep_client_open("legacy"))
    await wait_until(lambda: len(clients) == 2 or client_tasks.done())
    yield clients
    close_event.set()
    await client_tasks


@asynccontextmanager
async def run_http_server(env, *options):
    process = await asyncio.create_subprocess_exec(
        *COMMAND, "--http", "--port", "0", "--json", *options, env=env, stdout=subprocess.PIPE
    )
    try:
        ready = json.loads(await process.stdout.readline())
        assert (
            ready["url"].startswith("http://127.0.0.1:") and Path(ready["token"]).stat().st_mode & 0o77 == 0
        )
        yield ready["url"], Path(ready["token"]).read_text().strip()
    finally:
        process.terminate()
        await process.wait()


@pytest.fixture(scope="module")
async def http_server(deployment):
    async with run_http_server(deployment.env) as url_and_token:
        yield url_and_token


async def test_one_agents_token_does_not_open_another_agents_server(deployment, http_server, tmp_path):
    (grant_file := tmp_path / "grant").write_text(await deployment.grant(agent="other"))
    async with (
        run_http_server(deployment.env, "--grant-file", grant_file) as (url, token),
        httpx2.AsyncClient(trust_env=False, timeout=60) as http,
        Client(open_http_transport(url, token)) as client,
    ):
        response = await http.post(url, headers={"Authorization": f"Bearer {http_server[1]}"})
        assert response.status_code == 401
        grant_file.write_text(await deployment.grant(agent="other"))
        assert (await client.list_tools()).tools
        grant_file.write_text(await deployment.grant())
        with pytest.raises(MCPError, match="another agent or person"):
            await client.call_tool("write_file", {"text": "A"})


async def test_unsafe_tool_names_get_distinct_aliases_that_survive_a_restart(stdio_clients):
    """One server process lists the aliases, and another resolves them."""
    aliases = {
        tool.title or tool.name: tool.name for tool in (await stdio_clients["legacy"].list_tools()).tools
    }
    assert all(re.fullmatch(r"[\w-]{1,64}", aliases[name]) for name in UNSAFE_TOOL_NAMES)
    results = [await stdio_clients["auto"].call_tool(aliases[name]) for name in UNSAFE_TOOL_NAMES]
    assert [get_output(result)["ran"] for result in results] == UNSAFE_TOOL_NAMES


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
async def test_a_repeat_runs_and_a_resend_after_a_timeout_does_not(
    file_tools, stdio_clients, http_server, transport, mode
):
    connection = (
        nullcontext(stdio_clients[mode])
        if transport == "stdio"
        else Client(open_http_transport(*http_server), mode=mode)
    )
    async with connection as client:
        for text in "ABA":
            assert not (await client.call_tool("write_file", {"text": text})).is_error
        file_tools.write_unblocked.clear()
        file_tools.write_started.clear()
        abandoned = asyncio.create_task(client.call_tool("write_file", {"text": "C"}))
        await file_tools.write_started.wait()
        abandoned.cancel()
        await client.list_tools()
        file_tools.write_unblocked.set()
        resent = await client.call_tool("write_file", {"text": "C"})
    assert (get_output(resent), file_tools.written) == ({"writes": 4}, ["A", "B", "A", "C"])


@pytest.mark.parametrize("exit_kind", ["killed", "host gone"])
async def test_a_resend_to_another_server_is_one_write(
    deployment, file_tools, stdio_clients, exit_kind, tmp_path
):
    request_meta = {"protocolVersion": "2026-07-28", "clientCapabilities": {}}
    params = {"name": "write_file", "arguments": {"text": exit_kind}}
    params["_meta"] = {f"io.modelcontextprotocol/{name}": value for name, value in request_meta.items()}
    file_tools.write_unblocked.clear()
    server_process = await asyncio.create_subprocess_exec(
        *COMMAND, "--state", tmp_path, env=deployment.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    server_process.stdin.write(json.dumps(request).encode() + b"\n")
    await file_tools.write_started.wait()
    (server_process.kill if exit_kind == "killed" else server_process.stdin.close)()
    assert await asyncio.wait_for(server_process.wait(), 25) == (-9 if exit_kind == "killed" else 0)
    file_tools.write_unblocked.set()
    assert get_result_fields(await stdio_clients["auto"].call_tool("write_file", {"text": exit_kind}))[
        "replayed"
    ]
    assert file_tools.written == [exit_kind]


async def test_a_result_delivered_just_before_the_server_exits_is_acknowledged(
    deployment, file_tools, stdio_clients
):
    server = StdioServerParameters(command=COMMAND[0], args=COMMAND[1:], env=deployment.env)
    async with Client(server) as client:
        await client.call_tool("write_file", {"text": "last"})
    await stdio_clients["auto"].call_tool("write_file", {"text": "last"})
    assert file_tools.written == ["last", "last"]


@pytest.mark.parametrize(("package", "transport"), [("sdk", "stdio"), ("sdk", "http"), ("client", "http")])
async def test_the_typescript_client_lists_writes_and_reads_a_refusal(
    deployment, file_tools, http_server, package, transport
):
    url, token = http_server
    package_directory = await asyncio.to_thread(programs.install_node_package, package)
    command = ["node", Path(programs.__file__).with_name("client.mjs"), package, package_directory]
    command += COMMAND if transport == "stdio" else [url]
    env = os.environ | deployment.env | {"GATELINE_MCP_TOKEN": token}
    report = json.loads(await asyncio.to_thread(subprocess.check_output, command, env=env))
    assert len(report["tools"]) == 5
    assert [result["isError"] for result in report["results"]] == [False, False, True]
    assert file_tools.written == ["A", "A"]


@asynccontextmanager
async def connect_through_sandbox(toolset, policy, **options):
    async with Sandbox({"real": toolset}, policy) as sandbox:
        server = McpServer(await sandbox.gateway(), await sandbox.grant(), **options)
        async with Client(server.server) as client:
            yield sandbox, client


async def test_the_filesystem_server_writes_once_after_approval(tmp_path):
    server = {"command": ["node", programs.install_node_script("server-filesystem"), str(tmp_path)]}
    toolset = await create_pinned_toolset(server, tmp_path, read_text_file={"side_effect": "READ"})
    assert (await toolset.load_catalog()).withheld == {}
    note_file = tmp_path / "note.txt"
    write_arguments = {"path": str(note_file), "content": "A"}
    async with connect_through_sandbox(toolset, CONTEXT_APPROVAL_POLICY, context={"careful": True}) as (
        sandbox,
        client,
    ):
        parked = await client.call_tool("write_file", write_arguments)
        assert parked.is_error and not note_file.exists()
        await (await sandbox.approver()).approve(get_result_fields(parked)["approval_id"])
        await sandbox.wait_until_idle()
        assert note_file.read_text() == "A"
        note_file.write_text("edited since")
        assert not (await client.call_tool("write_file", write_arguments)).is_error
        read = await client.call_tool("read_text_file", {"path": str(note_file)})
        missing = await client.call_tool("read_text_file", {"path": str(tmp_path / "missing")})
    assert get_text(read) == '<untrusted source="tool">\nedited since\n</untrusted>'
    assert get_output(read) == {"content": "edited since"}
    assert get_result_fields(missing)["code"] == "tool_failed" and "ENOENT" in get_text(missing)


async def test_the_git_server_commits(tmp_path):
    def run_git(*arguments):
        return subprocess.check_output(["git", "-C", tmp_path, *arguments], text=True)

    run_git("init", "--quiet")
    run_git("config", "user.name", "alice")
    run_git("config", "user.email", "alice@example.com")
    (tmp_path / "note.txt").write_text("A")
    server = {"command": [programs.install_git_server(), "--repository", str(tmp_path)], "pass_env": ["PATH"]}
    async with connect_through_sandbox(await create_pinned_toolset(server, tmp_path), ALLOW_ALL) as (
        _,
        client,
    ):
        for name, arguments in [
            ("git_add", {"files": ["note.txt"]}),
            ("git_commit", {"message": "Add a note"}),
        ]:
            result = await client.call_tool(name, {"repo_path": str(tmp_path), **arguments})
            assert not result.is_error, get_text(result)
    assert run_git("log", "--format=%s") == "Add a note\n"
