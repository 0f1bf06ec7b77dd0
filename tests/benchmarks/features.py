"""Times loaders, confirmation, issuers, search, erasure and the on-call commands through each interface.

python -m tests.benchmarks.features [--calls 20000] [--grants 5000]

Each is measured on a new deployment, and again after `--calls` calls and `--grants` live grants.
Imports are timed in `openapi`, backups in `backup`, and signed-in people in `sign_in`.
"""

import argparse
import asyncio
import itertools
import json
from functools import partial

import uvloop

from gateline import GrantIssuer, OnCall
from gateline.auditor import Selection
from gateline.client.credentials import Credential
from tests.benchmarks import mcp_front
from tests.benchmarks.bench_project import CONFIG, CONTEXT, RULES, TOOLS, make_arguments, start_project
from tests.benchmarks.interfaces import InterfaceClients, measure_latencies
from tests.benchmarks.wide import is_ok

ROUNDS = 3
LOADING_TOOL = '''

async def load_positions(symbols: list[str]) -> dict:
    return {symbol: {"owner": "ann", "notes": "x" * 500} for symbol in symbols}


@tool(capability="trade:execute", side_effect=SideEffect.WRITE, idempotency_key=["key"],
      resource_loader=load_positions, lock={"position": "symbols"}, labels=["private"])
async def close_positions(key: str, symbols: list[str], notional: float) -> dict:
    """Does nothing."""
    return {"ok": True}


registry.add(close_positions)
'''
PROFILE = '[profiles.bench]\ncapabilities = ["trade:execute"]\nceiling = "WRITE"\nbudget = { units = 1000 }\n'
FILES = {
    "tools.py": TOOLS + LOADING_TOOL,
    "gateline.toml": CONFIG + PROFILE,
    "rules/rules.rego": RULES.replace('"reasons": ["large"]', '"reasons": ["large"], "confirmation": true'),
}
_numbers = itertools.count()


async def measure_loaders(clients):
    """The large resource is 53 KB, and its call takes 100 locks."""
    async with mcp_front.open_stdio_client(clients.project, clients.grant, mcp_front.HANDSHAKE_REVISION) as (
        send_request,
        _,
    ):
        for lock_count in 1, 100:
            operations = build_loader_operations(clients, send_request, lock_count)
            await measure_latencies(f"{lock_count} locks", "call with a loader", operations, ROUNDS)


def build_loader_operations(clients, send_request, lock_count):
    tool, terms = "close_positions", {"grant": clients.grant, "context": CONTEXT}

    def build_arguments():
        return {"key": str(next(_numbers)), "symbols": list(map(str, range(lock_count))), "notional": 1}

    async def call_over_http():
        body = {"tool": tool, "arguments": build_arguments(), **terms}
        return (await clients.request_api(clients.gateway, "calls", body))["status"] == "OK"

    async def call_over_mcp():
        request = mcp_front.build_request("tools/call", {"name": tool, "arguments": build_arguments()})
        return mcp_front.is_executed(await send_request(request))

    options = "--grant", clients.grant, "--context", json.dumps(CONTEXT)
    return {
        "python": lambda: is_ok(clients.gateway.call(tool, build_arguments(), **terms)),
        "http": call_over_http,
        "mcp": call_over_mcp,
        "cli": lambda: clients.run_cli("call", tool, json.dumps(build_arguments()), *options),
    }


async def measure_confirmation(case, clients, grant):
    gateway = clients.gateway
    parked = [
        await gateway.call("write", make_arguments(notional=5000), grant=grant, context=CONTEXT)
        for _ in range(3 * (ROUNDS + 1))
    ]

    async def confirm_over_http():
        body = {"grant": grant, "accept": True, "digest": (result := parked.pop()).confirmation.digest}
        return (await clients.request_api(gateway, f"calls/{result.id}/confirm", body))["status"] == "OK"

    def confirm_with_cli():
        result = parked.pop()
        return clients.run_cli("confirm", result.id, "--grant", grant, "--digest", result.confirmation.digest)

    operations = {
        "python": lambda: is_ok(gateway.confirm_call(parked.pop(), grant=grant)),
        "http": confirm_over_http,
        "cli": confirm_with_cli,
    }
    await measure_latencies(case, "confirm", operations, ROUNDS)


async def measure_erasure(case, clients):
    subjects = [f"customer-{next(_numbers)}" for _ in range(2 * (ROUNDS + 1))]
    for subject in subjects:
        context = CONTEXT | {"subject": subject}
        assert await is_ok(
            clients.gateway.call("write", make_arguments(), grant=clients.grant, context=context)
        )

    async def erase_in_python():
        return (await clients.auditor.erase(clients.operator, subject=subjects.pop()))["calls"]

    operations = {
        "python": erase_in_python,
        "cli": lambda: clients.run_cli("audit", "erase", "--subject", subjects.pop()),
    }
    await measure_latencies(case, "erase a subject", operations, ROUNDS)


async def measure_features(case, clients, issuer, on_call):
    grant = await issuer.issue_grant("bot", on_behalf_of="ann")
    await measure_confirmation(case, clients, grant)
    text = f"memo{next(_numbers)}"
    assert await is_ok(clients.call_tool(memo=text))
    await asyncio.sleep(1)

    def run_command(*arguments):
        return asyncio.to_thread(clients.project.run_command, *arguments)

    async def toggle_tool():
        await clients.operator.disable_tool("close_positions")
        return not await clients.operator.enable_tool("close_positions")

    issue_over_http = partial(clients.request_api, issuer)
    operations_by_label = {
        "issue a grant": {
            "python": lambda: issuer.issue_grant("bot", on_behalf_of="ann"),
            "http": lambda: issue_over_http("grants", {"agent": "bot", "on_behalf_of": "ann"}),
            "cli": lambda: clients.run_cli("grant", "issue", "--agent=bot", "--profile=bench"),
        },
        "delegate a grant": {
            "python": lambda: issuer.delegate_grant(grant, "researcher"),
            "http": lambda: issue_over_http("grants/delegate", {"grant": grant, "agent": "researcher"}),
        },
        "list a person's grants": {
            "python": lambda: clients.operator.list_grants("acme", on_behalf_of="ann"),
            "on-call": lambda: on_call.list_grants("acme", on_behalf_of="ann"),
            "cli": lambda: clients.run_cli("grant", "list", "--on-behalf-of=ann"),
        },
        "search by text": {
            "python": lambda: clients.auditor.search(Selection(text=text)),
            "http": lambda: clients.request_api(clients.auditor, f"audit/records?q={text}"),
            "console": lambda: clients.request_console("auditor", f"audit?q={text}"),
            "cli": lambda: clients.run_cli("audit", "export", "--text", text),
        },
        "disable and enable a tool": {"python": toggle_tool},
        "status": {"cli": lambda: run_command("status")},
        "dead-letters": {"cli": lambda: run_command("dead-letters")},
        "policy history": {"cli": lambda: run_command("policy", "history")},
        "audit changes": {"cli": lambda: clients.run_cli("audit", "changes")},
    }
    for label, operations in operations_by_label.items():
        await measure_latencies(case, label, operations, ROUNDS)
    await measure_erasure(case, clients)


async def run_benchmark(project, options):
    project.run_command("keys", "add-oncall", "dana", "--out", "dana.json")
    async with InterfaceClients(project) as clients:
        credential = await clients.operator.issue_credential("issuer", "acme", profiles=["bench"])
        issuer = await clients.enter_async_context(GrantIssuer(credential))
        on_call = await clients.enter_async_context(OnCall(Credential.load(project.root / "dana.json")))
        await measure_loaders(clients)
        await measure_features("new", clients, issuer, on_call)
        for batch in itertools.batched(range(options.grants), 500, strict=False):
            await asyncio.gather(*(issuer.issue_grant("bot", on_behalf_of=f"person-{n}") for n in batch))
        for batch in itertools.batched(range(options.calls), 4000, strict=False):
            assert all(await asyncio.gather(*(is_ok(clients.call_tool()) for _ in batch)))
        await measure_features(f"{options.calls} calls", clients, issuer, on_call)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=20_000)
    parser.add_argument("--grants", type=int, default=5000)
    with start_project(FILES) as project:
        uvloop.run(run_benchmark(project, parser.parse_args()))
