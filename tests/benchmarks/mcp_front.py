"""Compares `gateline mcp` with direct calls: python -m tests.benchmarks.mcp_front [--keelgate]

The MCP clients write raw JSON-RPC, so that the figures measure the server and not an SDK client.
The tool takes the caller's key, so each MCP call includes the cost of deduplication and its acknowledgement.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import subprocess
import time
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import orjson
import psutil
import uvloop

from gateline import Gateway
from tests.benchmarks import bench_project
from tests.benchmarks.keelgate import run_keelgate
from tests.project import GATELINE_COMMAND

TOOLS = bench_project.TOOLS.replace('idempotency_key=["key"]', 'idempotency_key="CALLER"')
TOKEN = "a-token-for-this-benchmark"
STATELESS_REVISION, HANDSHAKE_REVISION = "2026-07-28", "2025-11-25"
REQUEST_META = {
    "io.modelcontextprotocol/protocolVersion": STATELESS_REVISION,
    "io.modelcontextprotocol/clientCapabilities": {},
}
INITIALIZE_PARAMS = {
    "protocolVersion": HANDSHAKE_REVISION,
    "capabilities": {},
    "clientInfo": {"name": "bench", "version": "1"},
}
INITIALIZED = {"jsonrpc": "2.0", "method": "notifications/initialized"}

_ids = itertools.count()


def build_request(method, params):
    return {"jsonrpc": "2.0", "id": next(_ids), "method": method, "params": params}


def build_tool_call(revision):
    extra = {"_meta": REQUEST_META} if revision == STATELESS_REVISION else {}
    return build_request(
        "tools/call", {"name": "write", "arguments": bench_project.make_arguments(), **extra}
    )


def is_executed(reply):
    result_meta = reply["result"]["_meta"]["gateline/result"]
    return result_meta["status"] == "OK" and not result_meta["replayed"]


@asynccontextmanager
async def run_mcp_server(project, grant, *options):
    process = await asyncio.create_subprocess_exec(
        *(
            *GATELINE_COMMAND,
            "mcp",
            *(["--tenant=acme"] if grant else []),
            "--context",
            json.dumps(bench_project.CONTEXT),
            *options,
        ),
        cwd=project.root,
        env=project.env | {"GATELINE_GRANT": grant or "", "GATELINE_MCP_TOKEN": TOKEN},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        limit=2**26,
    )
    try:
        yield process
    finally:
        process.terminate()
        await process.wait()


@asynccontextmanager
async def open_stdio_client(project, grant, revision):
    pending_replies = {}

    async def send_request(message):
        pending_replies[message["id"]] = reply = asyncio.get_running_loop().create_future()
        process.stdin.write(orjson.dumps(message) + b"\n")
        return await reply

    async def read_replies():
        async for line in process.stdout:
            pending_replies.pop((reply := orjson.loads(line))["id"]).set_result(reply)
        raise RuntimeError("the MCP server closed its standard output")

    async with run_mcp_server(project, grant) as process, asyncio.TaskGroup() as tasks:
        reader_task = tasks.create_task(read_replies())
        if revision == HANDSHAKE_REVISION:
            await send_request(build_request("initialize", INITIALIZE_PARAMS))
            process.stdin.write(orjson.dumps(INITIALIZED) + b"\n")
        yield send_request, process.pid
        reader_task.cancel()


@asynccontextmanager
async def connect_over_stdio(project, grant, revision):
    async def call_tool(_):
        return is_executed(await send_request(build_tool_call(revision)))

    async with open_stdio_client(project, grant, revision) as (send_request, pid):
        yield call_tool, pid


@asynccontextmanager
async def connect_over_http(project, grant, revision):
    headers = {"Authorization": f"Bearer {TOKEN}", "Accept": "application/json, text/event-stream"}
    headers["MCP-Protocol-Version"] = revision

    async def call_tool(_):
        async with http.post(url, json=build_tool_call(revision), headers=headers) as response:
            return is_executed(orjson.loads(await response.read()))

    async with (
        run_mcp_server(project, grant, "--http", "--port", "0", "--json") as process,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
    ):
        url = json.loads(await process.stdout.readline())["url"]
        if revision == STATELESS_REVISION:
            headers |= {"Mcp-Method": "tools/call", "Mcp-Name": "write"}
        else:
            async with http.post(
                url, json=build_request("initialize", INITIALIZE_PARAMS), headers=headers
            ) as response:
                headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]
            (await http.post(url, json=INITIALIZED, headers=headers)).release()
        yield call_tool, process.pid


async def measure_sequential_latencies(transports, rounds):
    """Return the median ms by transport. Transports alternate per call, so that noise affects all equally."""
    durations = {name: [] for name in transports}
    for _ in range(rounds):
        for name, (call, _) in transports.items():
            start_time = time.perf_counter()
            assert await call(0), f"a call over {name} failed"
            durations[name].append(time.perf_counter() - start_time)
    return {name: statistics.median(times) * 1e3 for name, times in durations.items()}


async def measure_transports(project, options):
    async def call_directly(_):
        arguments = bench_project.make_arguments()
        key = arguments["key"]
        return (
            await gateway.call(
                "write", arguments, grant=grant, context=bench_project.CONTEXT, idempotency_key=key
            )
        ).ok

    async with AsyncExitStack() as exit_stack:
        grant = await bench_project.issue_grant(
            await exit_stack.enter_async_context(bench_project.create_operator(project))
        )
        gateway = await exit_stack.enter_async_context(Gateway(project.load_credential("harness")))
        transports = {"direct": (call_directly, psutil.Process().pid)}
        for name, connect in (("stdio", connect_over_stdio), ("http", connect_over_http)):
            for revision in (STATELESS_REVISION, HANDSHAKE_REVISION):
                transports[f"{name} {revision}"] = await exit_stack.enter_async_context(
                    connect(project, grant, revision)
                )
        await bench_project.run_closed_loop(call_directly, 16, 2 * options.seconds)
        await measure_sequential_latencies(transports, 5)
        latencies = await measure_sequential_latencies(transports, options.rounds)
        for name, (call, pid) in transports.items():
            before = sum(psutil.Process(pid).cpu_times()[:2])
            loads = [
                await bench_project.run_closed_loop(call, count, options.seconds)
                for count in options.in_flight
            ]
            cpu_seconds = sum(psutil.Process(pid).cpu_times()[:2]) - before
            figures = {
                "way": name,
                "lone_ms": round(latencies[name], 2),
                "added_percent": round(100 * (latencies[name] / latencies["direct"] - 1), 1),
                "cpu_ms_per_call": round(1e3 * cpu_seconds / sum(load["calls"] for load in loads), 3),
                "peak": max(loads, key=lambda load: load["ok_per_s"]),
            }
            print(json.dumps(figures), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200, help="sequential calls per transport")
    parser.add_argument("--seconds", type=float, default=5, help="duration per transport and concurrency")
    parser.add_argument("--in-flight", type=int, nargs="+", default=[128, 512])
    parser.add_argument("--keelgate", action="store_true", help="also run Keelgate's benchmark")
    options = parser.parse_args()
    with bench_project.start_project({"tools.py": TOOLS}) as project:
        uvloop.run(measure_transports(project, options))
    for count in (1, 8, 64) if options.keelgate else ():
        peer = run_keelgate("--pack", "small", "--concurrency", count, "--seconds", options.seconds)
        print(json.dumps({"way": "Keelgate", **peer}), flush=True)


if __name__ == "__main__":
    main()
