"""Compares one MCP server for signed-in people with one for a grant: python -m tests.benchmarks.sign_in

Both servers run at once and are loaded in alternating rounds, so that noise affects them equally.
"""

import argparse
import asyncio
import itertools
import json
from contextlib import AsyncExitStack

import aiohttp
import orjson
import psutil
import uvloop

from tests.benchmarks import bench_project, mcp_front
from tests.integrations.identity.support import AUDIENCE, serve_fake_provider

IDENTITY = """
[profiles.trader]
capabilities = ["trade:execute"]
ceiling = "WRITE"
budget = {{ units = 1000000000 }}
ttl = "1d"

[identity]
issuer_url = "{issuer_url}"
audience = "{audience}"
access = [{{ group = "support", tenant = "acme", profile = "trader" }}]
"""
MIN_RATE_RATIO, MAX_RSS_MB = 0.9, 300


async def connect_people(http, url, tokens, revision):
    """Return a function that makes one call, as each person in turn."""

    async def open_session(token):
        headers = {"Authorization": f"Bearer {token}", "MCP-Protocol-Version": revision}
        if revision == mcp_front.STATELESS_REVISION:
            return headers | {"Mcp-Method": "tools/call", "Mcp-Name": "write"}
        initialize = mcp_front.build_request("initialize", mcp_front.INITIALIZE_PARAMS)
        async with http.post(url, json=initialize, headers=headers) as response:
            headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]
        (await http.post(url, json=mcp_front.INITIALIZED, headers=headers)).release()
        return headers

    async def call_tool(_):
        async with http.post(url, json=mcp_front.build_tool_call(revision), headers=next(people)) as response:
            return mcp_front.is_executed(orjson.loads(await response.read()))

    people = itertools.cycle(await asyncio.gather(*map(open_session, tokens)))
    assert all(await asyncio.gather(*map(call_tool, range(len(tokens)))))
    return call_tool


async def measure_servers(project, provider, options):
    async with AsyncExitStack() as stack:
        grant = await bench_project.issue_grant(
            await stack.enter_async_context(bench_project.create_operator(project))
        )
        http = await stack.enter_async_context(
            aiohttp.ClientSession(
                headers={"Accept": "application/json, text/event-stream"},
                connector=aiohttp.TCPConnector(limit=options.in_flight),
            )
        )
        servers = {}
        for name, server_grant, tokens in (
            ("one grant", grant, [mcp_front.TOKEN] * options.people),
            ("signed in", None, [provider.sign_token(f"person-{index}") for index in range(options.people)]),
        ):
            process = await stack.enter_async_context(
                mcp_front.run_mcp_server(project, server_grant, "--http", "--port=0", "--json")
            )
            url = json.loads(await process.stdout.readline())["url"]
            servers[name] = (
                await connect_people(http, url, tokens, options.revision),
                psutil.Process(process.pid),
            )
        rates = {name: [] for name in servers}
        call_counts = dict.fromkeys(servers, 0)
        cpu_seconds = {name: -sum(process.cpu_times()[:2]) for name, (_, process) in servers.items()}
        for round_index in range(options.rounds):
            for name in list(servers)[:: -1 if round_index % 2 else 1]:
                load = await bench_project.run_closed_loop(
                    servers[name][0], options.in_flight, options.seconds
                )
                rates[name].append(load["ok_per_s"])
                call_counts[name] += load["calls"]
        return {
            name: {
                "calls_per_s": round(sum(rates[name]) / options.rounds),
                "cpu_ms_per_call": round(
                    1e3 * (cpu_seconds[name] + sum(process.cpu_times()[:2])) / call_counts[name], 3
                ),
                "rss_mb": round(process.memory_info().rss / 1e6),
            }
            for name, (_, process) in servers.items()
        }


async def run_benchmark(options):
    async with serve_fake_provider() as provider:
        config = bench_project.CONFIG + IDENTITY.format(issuer_url=provider.url, audience=AUDIENCE)
        with bench_project.start_project({"tools.py": mcp_front.TOOLS, "gateline.toml": config}) as project:
            figures = await measure_servers(project, provider, options)
    ratio = figures["signed in"]["calls_per_s"] / figures["one grant"]["calls_per_s"]
    print(json.dumps(figures | {"rate_ratio": round(ratio, 2)}))
    return ratio >= MIN_RATE_RATIO and figures["signed in"]["rss_mb"] < MAX_RSS_MB


def main():
    revisions = (mcp_front.STATELESS_REVISION, mcp_front.HANDSHAKE_REVISION)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--people", type=int, default=500)
    parser.add_argument("--in-flight", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=2, help="duration of one round for one server")
    parser.add_argument("--revision", choices=revisions, default=revisions[0])
    if not uvloop.run(run_benchmark(parser.parse_args())):
        raise SystemExit(f"expected {MIN_RATE_RATIO:.0%} of one grant's rate, in under {MAX_RSS_MB} MB")


if __name__ == "__main__":
    main()
