import asyncio
import sys
from dataclasses import replace
from itertools import count

import httpx

from gateline.core.settings import ToolsetSettings
from gateline.oncall.status import read_status
from gateline.testing import Sandbox
from gateline.tools.imported.lock_file import LockedToolset, write_lock
from gateline.tools.imported.toolset import ImportedToolset
from tests.deployment import ALLOW_ALL, KafkaDeployment, wait_until
from tests.integrations.http.support import build_auth_headers, serve_http_api
from tests.mcp_support import raw_server
from tests.mcp_support.raw_server import build_tool, configure_server
from tests.mcp_support.servers import create_pinned_toolset

STDIO = {"command": [sys.executable, "-S", raw_server.__file__]}
SETTINGS = ToolsetSettings(name="desk", mcp=STDIO)


class ImportingDeployment(KafkaDeployment):
    """Its executor has a directory of its own, with no lock file and no rules, as on another host."""

    def get_replica_toolsets(self):
        return {"desk": ImportedToolset(SETTINGS, self.root / "executor")}

    async def import_and_apply(self, *rules):
        self.toolsets = {"desk": ImportedToolset(replace(SETTINGS, rules=list(rules)), self.root)}
        definitions = (await self.toolsets["desk"].fetch_listing()).definitions
        write_lock(self.root, {"desk": LockedToolset({item.name: item for item in definitions})})
        await self.apply_config()


async def test_an_executor_follows_its_upstream_and_apply_without_a_restart(
    kafka, opa, tmp_path, monkeypatch
):
    monkeypatch.setattr("gateline.tools.imported.monitor.POLL_INTERVAL", 0.1)
    (executor_directory := tmp_path / "executor").mkdir()
    configure_server(tmp_path, "steady", "changing")
    configure_server(executor_directory, "steady", "changing")
    async with ImportingDeployment(tmp_path, kafka, opa, None, policy=ALLOW_ALL) as deployment:
        await deployment.import_and_apply()
        gateway, keys, results = await deployment.gateway(), count(), []
        capabilities = ["tool:steady", "tool:changing", "tool:new"]
        grant = await deployment.grant(capabilities=capabilities)

        async def call_tool(name):
            return await gateway.call(name, grant=grant, idempotency_key=str(next(keys)))

        async def call_continuously():
            while True:
                results.append(await call_tool("steady"))

        async def wait_for_status(**expected):
            async def has_expected_status():
                status = await read_status(deployment.operator)
                (stage,) = (stage for stage in status["stages"] if stage["name"] == "executor.desk")
                return expected.items() <= (stage | {"ok": status["ok"]}).items()

            await wait_until(has_expected_status, 30)

        (executor_directory / "server.json").unlink()
        await deployment.start_replica()
        await wait_for_status(ok=False, is_upstream_unavailable=True)
        assert (await call_tool("steady")).code == "tool_refused"
        (executor_directory / "server.json").symlink_to(tmp_path / "server.json")
        await wait_for_status(is_upstream_unavailable=False)

        traffic = asyncio.create_task(call_continuously())
        configure_server(tmp_path, "steady", build_tool("changing", description="Does more."), "new")
        await wait_for_status(ok=False, changed_tools=["changing"])
        assert (await call_tool("changing")).code == "tool_changed"
        await deployment.import_and_apply({"match": "new", "errors_have_no_effect": True})
        await wait_for_status(ok=True, changed_tools=[])
        assert (await call_tool("changing")).ok
        failure = {"result": {"isError": True, "content": []}}
        assert (await gateway.call("new", failure, grant=grant, idempotency_key="new")).code == "tool_refused"
        traffic.cancel()
    assert results and all(result.ok for result in results)


async def test_the_trace_of_an_http_request_continues_upstream(tmp_path):
    configure_server(tmp_path, "tool")
    async with (
        Sandbox({"up": await create_pinned_toolset(STDIO, tmp_path)}, ALLOW_ALL) as sandbox,
        serve_http_api(sandbox) as url,
        httpx.AsyncClient(
            headers=build_auth_headers(sandbox.load_credential("harness", name="harness"))
        ) as http,
    ):
        response = await http.post(
            f"{url}/v1/calls",
            json={"tool": "tool", "grant": await sandbox.grant()},
            headers={"Idempotency-Key": "1", "traceparent": f"00-{'a1' * 16}-{'b2' * 8}-01"},
        )
    assert "a1" * 16 in response.json()["output"]["structuredContent"]["params"]["_meta"]["traceparent"]
