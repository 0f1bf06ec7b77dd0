"""After an erasure and a tenant's deletion, no file that `gateline up` wrote has the content."""

import asyncio
from contextlib import AsyncExitStack
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest

from gateline import Approver, Gateway
from gateline.agent import Memory
from gateline.auditor import erase, list_erasures
from tests.auditor.bank import RULES
from tests.benchmarks.bench_project import create_operator
from tests.deployment import wait_until
from tests.erased_bytes import SOURCES, find_planted_strings, plant_strings
from tests.project import Project

TOOLS = """from gateline import ToolRegistry
from tests.erased_bytes import pay

registry = ToolRegistry([pay])
"""
CONFIG = """[tools.desk]
source = "tools:registry"
[policy]
path = "rules"
[limits]
erasure_deadline = "1m"
[tenants.acme]
approvers = ["alice", "bob"]
"""
DELETED_TENANT = '[tenants.globex]\napprovers = ["alice", "bob"]\n'


class TenantClients:
    """The methods of a deployment that `plant_strings` calls."""

    def __init__(self, project, operator, tenant, stack):
        self.project, self.operator, self.tenant, self.stack = project, operator, tenant, stack

    async def gateway(self):
        return await self.stack.enter_async_context(
            Gateway(self.project.load_credential("harness", self.tenant))
        )

    async def approver(self, name):
        credential = self.project.load_credential("approver", self.tenant, name)
        return await self.stack.enter_async_context(Approver(credential))

    async def grant(self, **options):
        return await self.operator.issue_grant(self.tenant, "bot", ["pay"], ceiling="WRITE", **options)


async def build_search_index(project, console_url, tenant):
    headers = {"Authorization": f"Bearer {project.load_credential('auditor', tenant).secret}"}
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        response = await http.get(httpx.URL(console_url).join("/v1/audit/calls"), headers=headers)
    response.raise_for_status()


async def plant_and_erase(project, console_url):
    root, cache = project.root, project.root / "memory-cache"
    async with create_operator(project) as operator, AsyncExitStack() as stack:
        acme = TenantClients(project, operator, "acme", stack)
        memory = await stack.enter_async_context(Memory.of(await acme.gateway(), cache=cache))
        for customer in "Hopper", "Lovelace":
            await plant_strings(acme, memory, customer)
        async with AsyncExitStack() as globex_stack:
            globex = TenantClients(project, operator, "globex", globex_stack)
            async with Memory.of(await globex.gateway()) as globex_memory:
                await plant_strings(globex, globex_memory, "Babbage")
        for tenant, customer in ("acme", "Lovelace"), ("globex", "Babbage"):
            await build_search_index(project, console_url, tenant)
            (index_file,) = root.rglob(f"{tenant}.sqlite")
            expected = "output", index_file.parent.name
            await wait_until(lambda: expected in find_planted_strings(customer, index_file.parent))  # noqa: B023
            assert {source for source, _ in find_planted_strings(customer, root)} == {*SOURCES}

        project.write_file("gateline.toml", CONFIG)
        await asyncio.to_thread(project.run_command, "apply")
        await erase(operator, "acme", subject="Lovelace-subject", on_behalf_of="Lovelace-person")
        await operator.delete_tenant("globex")

        async def has_completed_both():
            await asyncio.sleep(1)
            return [bool(erasure["completed"]) for erasure in await list_erasures(operator)] == [True, True]

        await wait_until(has_completed_both, 180)
        await memory.search("Lovelace", as_of=datetime.now(UTC))
        assert {name: find_planted_strings(name, root) for name in ("Lovelace", "Babbage")} == {
            "Lovelace": set(),
            "Babbage": set(),
        }
        assert {source for source, _ in find_planted_strings("Hopper", root)} == {*SOURCES}
    for pattern in "**/state.views-*/*.log", "logs/views*", "**/payloads.acme-0/*.log":
        assert any(project.home.glob(pattern)), f"the search covered no file like {pattern}"


@pytest.mark.long
@pytest.mark.timeout(600)
def test_no_file_of_an_idle_deployment_keeps_an_erased_person_or_a_deleted_tenant(tmp_path):
    files = {"tools.py": TOOLS, "rules/rules.rego": RULES, "gateline.toml": CONFIG + DELETED_TENANT}
    project = Project.create_from_template(tmp_path, files=files)
    project.env["PYTHONPATH"] = str(Path(__file__).parents[2])
    with project.start_deployment(console=True) as up:
        asyncio.run(plant_and_erase(project, up.wait_for_line("console: ").split()[1]))
