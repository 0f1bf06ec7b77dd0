"""Clients for each interface of a running deployment (Python, CLI, HTTP, console), and latency timing."""

import asyncio
import inspect
import json
import statistics
import time
from contextlib import AsyncExitStack

import aiohttp

from gateline import Approver, Auditor, Gateway
from gateline.integrations.console.links import create_sign_in_link
from gateline.integrations.console.sessions import SESSION_HEADER
from tests.benchmarks.bench_project import CONTEXT, create_operator, issue_grant, make_arguments


async def measure_latencies(case, label, operations, rounds=5):
    """Print each operation's first and median latency in ms. A falsy return value means that it failed."""
    row = {}
    for name, operation in operations.items():
        durations = []
        for _ in range(rounds + 1):
            start_time = time.perf_counter()
            result = operation()
            assert await result if inspect.isawaitable(result) else result, (case, label, name)
            durations.append((time.perf_counter() - start_time) * 1e3)
        row[name] = {"first": round(durations[0]), "median": round(statistics.median(durations[1:]), 1)}
    print(json.dumps({"case": case, "what": label, **row}), flush=True)


class InterfaceClients(AsyncExitStack):
    def __init__(self, project):
        super().__init__()
        self.project, self.console_sessions = project, {}

    async def __aenter__(self):
        enter, credential = self.enter_async_context, self.project.load_credential
        self.operator = await enter(create_operator(self.project))
        self.gateway = await enter(Gateway(credential("harness")))
        self.approver = await enter(Approver(credential("approver", name="alice")))
        self.auditor = await enter(Auditor(credential("auditor")))
        self.grant = await issue_grant(self.operator)
        self.enter_context(self.project.start_command("serve", "--port", 0).wait_until_ready())
        self.url = (self.project.home / "console-url").read_text()
        self.session = await enter(aiohttp.ClientSession(self.url))
        # The console shows the inbox only to an approver, and every call only to an auditor.
        for client in (self.approver, self.auditor):
            session = await enter(aiohttp.ClientSession(self.url, cookie_jar=aiohttp.CookieJar(unsafe=True)))
            token = create_sign_in_link(client.credential, self.url).partition("=")[2]
            async with session.post("/console/api/session", json={"token": token}) as response:
                response.raise_for_status()
                session.headers[SESSION_HEADER] = (await response.json())["session"]
            self.console_sessions[client.credential.role] = session
        return self

    def call_tool(self, **overrides):
        return self.gateway.call(
            "write", make_arguments(**overrides), grant=self.grant, context=CONTEXT, timeout=300
        )

    async def run_cli(self, *cli_arguments, check=True):
        return await asyncio.to_thread(self.project.run_command, *cli_arguments, "--tenant=acme", check=check)

    async def request_api(self, client, path, body=None):
        headers = {"Authorization": f"Bearer {client.credential.secret}"}
        async with self.session.request(
            "POST" if body else "GET", f"/v1/{path}", json=body, headers=headers
        ) as response:
            return response.ok and await response.json()

    async def request_console(self, role, path):
        async with self.console_sessions[role].get(f"/console/api/{path}") as response:
            return response.ok and await response.json()

    async def measure_lookups(self, case):
        """Measure the lookups whose latency must not grow with the number of earlier calls."""
        await asyncio.sleep(2)
        done, parked = await self.call_tool(), await self.call_tool(notional=5000)
        await asyncio.sleep(1)
        waits = {
            "python": lambda: self.gateway.wait(done.id),
            "cli": lambda: self.run_cli("wait", done.id),
            "http": lambda: self.request_api(self.gateway, f"calls/{done.id}"),
        }
        await measure_latencies(case, "wait", waits)
        await self.measure_approval_listing(case)
        shows = {
            "python": lambda: self.auditor.show(done.id),
            "cli": lambda: self.run_cli("audit", "show", done.id),
            "http": lambda: self.request_api(self.auditor, f"audit/calls/{done.id}"),
            "console": lambda: self.request_console("auditor", f"calls/{done.id}"),
        }
        await measure_latencies(case, "audit show", shows)
        searches = {
            "http": lambda: self.request_api(self.auditor, "audit/records"),
            "console": lambda: self.request_console("auditor", "audit"),
        }
        await measure_latencies(case, "latest records", searches)
        await self.gateway.withdraw(parked.id)

    async def measure_approval_listing(self, case):
        lists = {
            "python": self.approver.pending,
            "cli": lambda: self.run_cli("approvals", "list"),
            "http": lambda: self.request_api(self.approver, "approvals"),
            "console": lambda: self.request_console("approver", "inbox"),
        }
        await measure_latencies(case, "approvals list", lists, rounds=3)
