"""Generates types from the served OpenAPI document, then type-checks and runs examples/typescript."""

import asyncio
import os
import shutil
from asyncio.subprocess import PIPE, STDOUT
from types import SimpleNamespace

import pytest

from gateline.testing import Sandbox
from tests.deployment import wait_until
from tests.integrations.http.support import create_payment_tools, serve_http_api
from tests.integrations.http.typescript import EXAMPLE_DIRECTORY, install_example_packages

POLICY = """package gateline

decision := {"effect": "REQUIRE_APPROVAL", "confirmation": true, "approvers": 1}
"""
MISTAKES = """import createClient from "openapi-fetch";
import type { components, paths } from "./gateline.d.ts";

const client = createClient<paths>();
declare const result: components["schemas"]["CallResult"];
declare const tool: components["schemas"]["ToolOffer"];
// @ts-expect-error
client.POST("/v1/calls", { body: { tool: "send_payment" } });
// @ts-expect-error
const answer: components["schemas"]["Confirmation"] = { grant: "", digest: "", accept: "yes" };
const verdict: components["schemas"]["Verdict"] = { decision: "approve", digest: "" };
// @ts-expect-error
result.status === "APPROVED";
// @ts-expect-error
result.code === "denied";
// @ts-expect-error
result.confirmation.digest;
// @ts-expect-error
tool.side_effect === "read";
"""


@pytest.fixture(scope="module")
async def example(tmp_path_factory):
    directory, payments = tmp_path_factory.mktemp("typescript"), []
    for name in ("call.ts", "package.json", "tsconfig.json"):
        shutil.copy(EXAMPLE_DIRECTORY / name, directory)
    (directory / "node_modules").symlink_to(await asyncio.to_thread(install_example_packages))
    async with Sandbox(create_payment_tools(payments), POLICY) as sandbox, serve_http_api(sandbox) as url:
        env = os.environ | {
            "GATELINE_URL": url,
            "GATELINE_SECRET": sandbox.load_credential("harness").secret,
            "GATELINE_GRANT": await sandbox.grant(on_behalf_of="ann"),
            "NO_PROXY": "127.0.0.1",
            "npm_config_update_notifier": "false",
        }

        async def run_command(*command, answer=b""):
            process = await asyncio.create_subprocess_exec(
                *command, cwd=directory, env=env, stdin=PIPE, stdout=PIPE, stderr=STDOUT
            )
            try:
                output, _ = await process.communicate(answer)
            finally:
                if process.returncode is None:
                    process.kill()
            return process.returncode, output.decode()

        yield SimpleNamespace(
            directory=directory, sandbox=sandbox, payments=payments, run_command=run_command
        )


async def test_the_generated_types_accept_the_example_and_reject_mistakes(example):
    (example.directory / "mistakes.ts").write_text(MISTAKES)
    for script in ("generate", "check"):
        exit_code, output = await example.run_command("npm", "run", script)
        assert exit_code == 0, output


async def test_the_example_proposes_confirms_and_waits_for_the_approver(example):
    command = ["node", "call.ts", "send_payment", '{"payee": "Ada", "amount": 5}']
    exit_code, output = await example.run_command(*command, "declined", answer=b"n\n")
    assert exit_code == 1 and "Confirm send_payment for ann?" in output and "Error" not in output

    approver = await example.sandbox.approver("alice")
    run = asyncio.create_task(example.run_command(*command, "confirmed", answer=b"y\n"))

    async def list_requests():
        assert not run.done(), run.result()
        return await approver.pending()

    [request] = await wait_until(list_requests)
    assert example.payments == []
    await approver.approve(request)
    exit_code, output = await run
    assert exit_code == 0 and "receipt" in output, output
    assert example.payments == [("Ada", 5, 0)]
