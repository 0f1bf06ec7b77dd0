"""Runs the auditing, approval, HTTP and MCP guides as written, with a Sandbox instead of `gateline up`.

The loops in docs/guides/frameworks.md run in tests/integrations/frameworks/, which has the scripted models.
"""

import ast
import asyncio
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from unittest import mock

import pytest
from mcp import Client
from typer.testing import CliRunner

from gateline.cli import build_app
from gateline.integrations.mcp import stdio
from gateline.testing import Sandbox
from tests.deployment import wait_until
from tests.integrations.http.support import serve_http_api
from tests.mcp_support import programs
from tests.mcp_support.servers import get_result_fields

DOCS = Path(__file__).parents[2] / "docs"


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def split_commands(block):
    return block.replace("\\\n", "").splitlines()


class InProcessShell:
    """Runs command lines in an empty directory. `gateline` runs in this process, to reach the Sandbox."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self.sandbox = monkeypatch, None

    @asynccontextmanager
    async def start_sandbox(self):
        async with Sandbox() as self.sandbox:
            shutil.copytree(self.sandbox.data_directory / "credentials", ".gateline/credentials")
            self._monkeypatch.setattr("gateline.stream.kafka.log.KafkaLog", self.sandbox.create_log)
            yield self.sandbox

    async def run_line(self, line, expected_exit_code=0):
        if variable := re.fullmatch(r"export (\w+)=\$\((.*)\)", line):
            return self._monkeypatch.setenv(variable[1], (await self.run_line(variable[2])).strip())
        if not line.startswith("gateline "):
            return subprocess.run(line, shell=True, check=True)
        command, _, file = line.partition(" > ")
        result = await asyncio.to_thread(
            CliRunner().invoke, build_app(), shlex.split(command, comments=True)[1:]
        )
        assert result.exit_code == expected_exit_code, (line, result.output, result.exception)
        if file:
            Path(file).write_text(result.stdout)
        if self.sandbox:
            await self.sandbox.wait_until_idle()
        return result.stdout


@pytest.fixture
async def shell(tmp_path, monkeypatch):
    loop = asyncio.get_running_loop()
    monkeypatch.setattr("uvloop.run", lambda main: asyncio.run_coroutine_threadsafe(main, loop).result())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("GATELINE_HOME", "GATELINE_CONFIG", "GATELINE_CREDENTIAL", "GATELINE_GRANT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delitem(sys.modules, "tools", raising=False)
    await (terminal := InProcessShell(monkeypatch)).run_line("gateline init")
    yield terminal
    sys.modules.pop("tools", None)


async def test_the_auditors_guide_works_from_an_empty_directory(shell):
    outputs = {}
    async with shell.start_sandbox():
        for line in (
            line for block in read_code_blocks("guides/auditing.md", "sh") for line in split_commands(block)
        ):
            command = line.replace(" --every 10m", "")  # A schedule never ends.
            outputs[line] = await shell.run_line(command, expected_exit_code=int("--file damaged" in line))
        (example,) = read_code_blocks("guides/auditing.md", "python")
        await eval(
            compile(example, "guides/auditing.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace := {}
        )

    def find_output(substring):
        return next(text for line, text in outputs.items() if substring in line)

    assert "journal" in find_output("verify --tenant acme --anchor head.json").splitlines()[0]
    assert "record 1: deleted" in find_output("--file damaged")
    assert find_output("replay --tenant").startswith("1 decision made again")
    assert find_output("audit erase").startswith("erased 1 call;")
    assert "call Ada" in Path("chain.jsonl").read_text()
    assert namespace["history"]["erased"] and "call Ada" not in json.dumps(namespace["history"])


async def test_the_approvers_guide_decides_each_request_as_documented(shell):
    tools = Path("tools.py").read_text()
    tools = tools.replace("    ORDERS[order_id] |=", "    assert amount != 13\n    ORDERS[order_id] |=")
    Path("tools.py").write_text(tools)
    Path("gateline.toml").write_text(Path("gateline.toml").read_text().replace("limit = 200", "limit = 0"))
    # The last block adds an approver, which takes a real broker.
    verdict_block, _, resolve_block, _ = (
        block.replace("$ ", "") for block in read_code_blocks("guides/approvals.md", "console")
    )
    list_command, approve_command, reject_command, _ = split_commands(verdict_block)  # Watching never ends.

    async def call_refund(order, amount=1):
        arguments = {"order_id": order, "amount": amount}
        result = await sandbox.call("refund_order", arguments, grant=os.environ["GATELINE_GRANT"])
        return await sandbox.confirm_call(result) if result.confirmation else result

    async def submit_verdict(line, request):
        await shell.run_line(line.replace(" ID ", f" {request.approval_id} "))
        return await sandbox.wait(request)

    async with shell.start_sandbox() as sandbox:
        issue_grant, propose_refund = split_commands(read_code_blocks("guides/approvals.md", "sh")[0])
        await shell.run_line(issue_grant)
        _, _, confirm_command = (await shell.run_line(propose_refund, 1)).partition("to confirm: ")
        assert "APPROVAL_REQUIRED" in await shell.run_line(confirm_command.strip())
        (request,) = await (await sandbox.approver("alice")).pending()
        await shell.run_line(reject_command.replace(" ID ", f" {request.id} "))

        parked = await call_refund("A1")
        assert parked.id in await shell.run_line(list_command)
        assert (await submit_verdict(reject_command, parked)).detail.unwrap_untrusted() == "wrong account"

        unknown = await submit_verdict(approve_command, await call_refund("A1", 13))
        assert unknown.approval_id in await shell.run_line(split_commands(resolve_block)[0])
        await submit_verdict(split_commands(resolve_block)[1], unknown)
        assert (await call_refund("A1", 13)).ok

        parked = await call_refund("A2")
        (example,) = read_code_blocks("guides/approvals.md", "python")
        await eval(compile(example, "guides/approvals.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})
        assert (await sandbox.wait(parked)).ok


async def add_file_server(page):
    installed = json.dumps(
        ["node", await asyncio.to_thread(programs.install_node_script, "server-filesystem")]
    )
    table = read_code_blocks(page, "toml")[0]
    table, replacement_count = re.subn(r'\["npx", "-y", "[^"]+/server-filesystem"', installed[:-1], table)
    assert replacement_count
    Path("data").mkdir()
    with Path("gateline.toml").open("a") as settings:
        settings.write(f"\n{table}")


async def test_the_rules_of_the_importing_guide_classify_the_file_server(shell):
    await add_file_server("guides/importing.md")
    import_command, list_command = split_commands(read_code_blocks("guides/importing.md", "sh")[0])
    await shell.run_line(import_command)
    listing = await shell.run_line(list_command)
    assert re.search(r"read_text_file +READ +files:read", listing)
    assert re.search(r"write_file +WRITE +files:write", listing) and "move_file" not in listing


async def test_the_file_server_of_the_mcp_guide_writes_once_after_approval(shell, monkeypatch, tmp_path):
    await add_file_server("guides/mcp.md")
    import_command, grant_command = (
        split_commands(block)[0] for block in read_code_blocks("guides/mcp.md", "sh")[:2]
    )
    host = json.loads(read_code_blocks("guides/mcp.md", "json")[0].replace("/path/to/project", str(tmp_path)))
    server, note = host["mcpServers"]["gateline"], tmp_path / "data" / "note.txt"
    write = {"path": str(note), "content": "A"}

    async def run_client_session(mcp_server):
        async with Client(mcp_server.server) as client:
            assert {tool.name for tool in (await client.list_tools()).tools} == {
                "write_file",
                "read_text_file",
            }
            parked = get_result_fields(await client.call_tool("write_file", write))
            assert parked["status"] == "APPROVAL_REQUIRED" and not note.exists()
            await (await shell.sandbox.approver("alice")).approve(parked["approval_id"])
            await wait_until(lambda: note.exists() and note.read_text() == "A")
            await shell.sandbox.wait_until_idle()
            note.write_text("edited since")
            assert get_result_fields(await client.call_tool("write_file", write))["status"] == "OK"

    await shell.run_line(import_command)
    async with shell.start_sandbox():
        await shell.run_line(grant_command)
        monkeypatch.setattr(stdio, "serve_stdio", run_client_session)
        with mock.patch.dict(os.environ, server["env"]), mock.patch("gateline.runtime.gc_tuning.gc"):
            await shell.run_line(shlex.join(["gateline", *server["args"]]))
        assert (await shell.run_line("gateline audit verify")).startswith("ok")
    assert note.read_text() == "edited since"


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="curl or jq is not on the PATH")
async def test_the_request_in_the_http_guide_runs_once_however_often_it_is_sent(shell):
    issue_grant, _, request = read_code_blocks("reference/http.md", "sh")[1].partition("\n")
    async with shell.start_sandbox() as sandbox, serve_http_api(sandbox) as url:
        await shell.run_line(issue_grant)
        script, replacement_count = re.subn(r"http://127\.0\.0\.1:8470", url, request)
        assert replacement_count
        environment = {name: os.environ[name] for name in ("PATH", "GATELINE_GRANT")}
        responses = [
            json.loads(
                await asyncio.to_thread(subprocess.check_output, ["sh", "-c", script], env=environment)
            )
            for _ in range(2)
        ]
    assert [(response["status"], response["replayed"]) for response in responses] == [
        ("OK", False),
        ("OK", True),
    ]
    assert [response["output"] for response in responses] == [{"notes": 1}] * 2
