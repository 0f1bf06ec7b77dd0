"""Measures each feature through each interface, on small and large inputs.

python -m tests.benchmarks.wide [sizes] [tools] [parked] [engines]

Long histories are in `soak`, and long runs in `runs`.
"""

import asyncio
import json
import sys
import time
from contextlib import aclosing

import uvloop

from gateline import Gateway
from tests.benchmarks import mcp_front
from tests.benchmarks.bench_project import (
    CONFIG,
    CONTEXT,
    TOOLS,
    issue_grant,
    make_arguments,
    run_closed_loop,
    start_project,
)
from tests.benchmarks.interfaces import InterfaceClients, measure_latencies

MANY_TOOLS = """
for number in range(2000):
    schema = {"type": "object", "properties": {f"field_{n}": {"type": "string"} for n in range(8)}}
    registry.register(f"tool_{number}", "Looks something up. " * 10, schema, {}, dict)
"""
FILES = {
    "tools.py": TOOLS + MANY_TOOLS,
    "cedar/rules.cedar": "permit (principal, action, resource)"
    " when { context.action.arguments.notional <= 1000 };",
    "own.py": "class Engine:\n    async def decide(self, input):\n"
    "        return {'effect': 'ALLOW' if input['action']['arguments']['notional'] <= 1000 else 'DENY'}\n"
    "engine = Engine()\n",
    "gateline.toml": CONFIG
    + '[tenants.rego.policy]\nengine = "rego"\n[tenants.cedar.policy]\nengine = "cedar"\npath = "cedar"\n'
    + '[tenants.own.policy]\nengine = "own:engine"\n',
}


async def is_ok(call):
    return (await call).ok


async def measure_argument_sizes(clients):
    file = clients.project.root / "arguments.json"
    options = "--grant", clients.grant, "--context", json.dumps(CONTEXT)

    def call_with_cli():
        file.write_text(json.dumps(make_arguments(memo=memo)))
        return clients.run_cli("call", "write", f"@{file}", *options)

    async def call_over_http():
        body = {
            "grant": clients.grant,
            "tool": "write",
            "arguments": make_arguments(memo=memo),
            "context": CONTEXT,
        }
        return (await clients.request_api(clients.gateway, "calls", body))["status"] == "OK"

    async with mcp_front.open_stdio_client(clients.project, clients.grant, mcp_front.HANDSHAKE_REVISION) as (
        send_request,
        _,
    ):

        async def call_over_mcp():
            request = mcp_front.build_request(
                "tools/call", {"name": "write", "arguments": make_arguments(memo=memo)}
            )
            return mcp_front.is_executed(await send_request(request))

        for case, memo in (("1 KB", "x" * 1000), ("1 MB", "x" * 10**6)):
            operations = {
                "python": lambda memo=memo: is_ok(clients.call_tool(memo=memo)),
                "cli": call_with_cli,
                "http": call_over_http,
                "mcp": call_over_mcp,
            }
            await measure_latencies(case, "call", operations)


async def measure_tool_counts(clients, count=None):
    if count is None:
        return [await measure_tool_counts(clients, count) for count in (10, 2000)]
    capabilities = ["trade:execute", *(f"tool:tool_{number}" for number in range(count - 1))]
    grant = await clients.operator.issue_grant(
        "acme", "wide", capabilities, ceiling="WRITE", budget={"units": 10**9}
    )
    async with mcp_front.open_stdio_client(clients.project, grant, mcp_front.HANDSHAKE_REVISION) as (
        send_request,
        _,
    ):
        operations = {
            "python": lambda: clients.gateway.tools(grant),
            "cli": lambda: clients.run_cli("grant", "tools", "--grant", grant),
            "http": lambda: clients.request_api(clients.gateway, "tools", {"grant": grant}),
            "mcp": lambda: send_request(mcp_front.build_request("tools/list", {})),
        }
        await measure_latencies(f"{count} tools", "list tools", operations, rounds=3)
    return await measure_throughput(f"{count} tools", clients.gateway, grant)


async def measure_throughput(case, gateway, grant):
    def call_tool(_):
        return is_ok(gateway.call("write", make_arguments(), grant=grant, context=CONTEXT))

    rows = [await run_closed_loop(call_tool, in_flight, 3) for in_flight in (1, 1024)]
    print(json.dumps({"case": case, "lone_ms": rows[0]["p50_ms"], **rows[1]}), flush=True)


async def measure_parked_calls(clients):
    for count, additional_count in ((10, 10), (10_000, 9990)):
        newest = (await asyncio.gather(*(clients.call_tool(notional=5000) for _ in range(additional_count))))[
            -8:
        ]
        await clients.measure_approval_listing(f"{count} parked")

        async def approve_in_python(newest=newest):
            return await clients.approver.approve(newest.pop().approval_id) is None

        operations = {
            "python": approve_in_python,
            "cli": lambda n=newest: clients.run_cli("approvals", "approve", n.pop().approval_id, "--yes"),
        }
        await measure_latencies(f"{count} parked", "approve", operations, rounds=3)
        await measure_throughput(f"{count} parked", clients.gateway, clients.grant)


async def measure_engines(clients):
    for tenant in ("acme", "rego", "cedar", "own"):
        async with aclosing(
            await Gateway(clients.project.load_credential("harness", tenant)).open()
        ) as gateway:
            await measure_throughput(
                f"engine {tenant.replace('acme', 'opa')}",
                gateway,
                await issue_grant(clients.operator, tenant),
            )


async def measure_parts(project, parts):
    async with InterfaceClients(project) as clients:
        await run_closed_loop(lambda _: is_ok(clients.call_tool()), 64, 8)
        for part in parts:
            await {
                "sizes": measure_argument_sizes,
                "tools": measure_tool_counts,
                "parked": measure_parked_calls,
                "engines": measure_engines,
            }[part](clients)


if __name__ == "__main__":
    with start_project(FILES) as running_project:
        start_time = time.perf_counter()
        running_project.run_command("apply")
        print(
            json.dumps({"case": "2000 tools", "apply_s": round(time.perf_counter() - start_time, 1)}),
            flush=True,
        )
        uvloop.run(measure_parts(running_project, sys.argv[1:] or ["sizes", "tools", "engines", "parked"]))
