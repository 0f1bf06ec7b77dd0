"""Runs the MCP conformance suite against `McpServer`: `python -m tests.mcp_support.conformance`.

The suite's tools come from an MCP server behind the gates, so both directions are covered.
"""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from gateline.integrations.mcp import McpServer
from gateline.testing import Sandbox
from tests.deployment import ALLOW_ALL
from tests.mcp_support import programs
from tests.mcp_support.servers import TOKEN, UPSTREAM_COMMAND, create_pinned_toolset, serve_over_http

# docs/guides/mcp.md explains why these scenarios do not apply.
NOT_APPLICABLE = re.compile(
    r"resources-|prompts-|completion-|logging-|elicitation-|server-sse-"
    r"|tools-call-(with-logging|with-progress|sampling|elicitation)"
)


def add_bearer_token(app):
    """Adds the Authorization header to each request, since the suite cannot send one."""

    async def handle_request(scope, receive, send):
        headers = [*scope["headers"], (b"authorization", f"Bearer {TOKEN}".encode())]
        await app(scope | {"headers": headers}, receive, send)

    return handle_request


async def main(directory):
    suite = ["node", programs.install_node_script("conformance")]
    listing = subprocess.check_output([*suite, "list", "--server"], text=True)
    scenarios = re.findall(r"^\s+- (\S+)", listing, re.MULTILINE)
    applicable, failed = [name for name in scenarios if not NOT_APPLICABLE.match(name)], []
    async with (
        Sandbox(
            {"up": await create_pinned_toolset({"command": UPSTREAM_COMMAND}, directory)}, ALLOW_ALL
        ) as sandbox,
        serve_over_http(McpServer(await sandbox.gateway(), await sandbox.grant()), add_bearer_token) as url,
    ):
        for name in applicable:
            command = [*suite, "server", "--url", url, "--scenario", name, "--output-dir", directory / name]
            process = await asyncio.to_thread(
                subprocess.run, command, capture_output=True, text=True, cwd=directory
            )
            checks = [
                check
                for file in (directory / name).rglob("checks.json")
                for check in json.loads(file.read_text())
            ]
            statuses = {check["status"] for check in checks} - {"INFO"}
            passed = process.returncode == 0 and statuses == {"SUCCESS"}
            print("ok  " if passed else "FAIL", name, "" if passed else process.stdout[-2000:], flush=True)
            failed += [] if passed else [name]
    print(f"{len(applicable) - len(failed)} passed, {len(failed)} failed, of {len(scenarios)} scenarios")
    return bool(failed or not applicable)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(asyncio.run(main(Path(scratch))))
