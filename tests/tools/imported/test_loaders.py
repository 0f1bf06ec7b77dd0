"""An imported tool's table declares a loader, which reads through the same upstream."""

import asyncio
import sys
from dataclasses import replace

import pytest

from gateline.config import parse_config
from gateline.testing import Sandbox
from gateline.testing.sandbox import build_settings
from gateline.tools.imported import toolset as toolset_module
from gateline.tools.imported.lock_file import LockedToolset
from gateline.tools.imported.upstream import Definition, Listing
from tests.scenarios.shop import POLICY

LOADERS = """
async def load_order(order_id, call):
    return await call.call_tool("get_order", {"order_id": order_id})

async def load_by_writing(order_id, call):
    return await call.call_tool("refund", {"order_id": order_id})
"""
SCHEMA = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
DEFINITIONS = [Definition(name, input_schema=SCHEMA) for name in ("get_order", "refund", "exchange")]


class ShopUpstream:
    is_live = False

    def __init__(self):
        self.status, self.called_names = "delivered", []

    async def list_definitions(self, headers):
        return Listing(DEFINITIONS)

    async def call_tool(self, request):
        self.called_names.append(request.name)
        if request.name != "get_order":
            self.status = request.name
        return {"owner": "ann", "status": self.status, "total": 40}

    async def close(self):
        """There is no connection."""


@pytest.fixture
def create_sandbox(tmp_path, monkeypatch):
    (tmp_path / "shop_loaders.py").write_text(LOADERS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    lock = {"shop": LockedToolset({definition.name: definition for definition in DEFINITIONS})}
    monkeypatch.setattr(toolset_module, "read_lock", lambda _: lock)

    def create_sandbox(loader):
        change = {"idempotency_key": ["order_id"], "lock": {"order": "order_id"}, "resource_loader": loader}
        tables = {"get_order": {"side_effect": "READ"}, "exchange": change}
        tables["refund"] = change | {"cost": {"usd": "resource.total"}, "digest_excluded_fields": ["etag"]}
        tools = {"shop": {"mcp": {"command": ["server"], "prefix": "shop_", "tools": tables}}}
        config = parse_config(build_settings(POLICY, tmp_path, {"tools": tools}), tmp_path)
        toolset = toolset_module.ImportedToolset(config.tools["shop"], tmp_path, upstream := ShopUpstream())
        return Sandbox({"shop": toolset}, config=config), upstream

    return create_sandbox


async def test_a_loader_reads_through_the_toolset_under_the_lock(create_sandbox):
    sandbox, upstream = create_sandbox("shop_loaders:load_order")
    async with sandbox:
        grant = await sandbox.grant(["tool:shop_refund", "tool:shop_exchange"], on_behalf_of="ann")
        refund, exchange = await asyncio.gather(
            *(
                sandbox.call(f"shop_{name}", {"order_id": "A1"}, grant=grant)
                for name in ("refund", "exchange")
            )
        )
        assert (refund.code, exchange.code) == (None, "policy_denied")
        assert (await sandbox.read_journal(refund.id))[0]["cost"]["usd"] == "40"
    assert upstream.called_names == ["get_order", "refund", "get_order"]


async def test_a_loader_cannot_run_a_write(create_sandbox):
    sandbox, upstream = create_sandbox("shop_loaders:load_by_writing")
    async with sandbox:
        assert (await sandbox.call("shop_exchange", {"order_id": "A1"})).code == "resource_unavailable"
    assert upstream.called_names == []


async def test_a_tool_whose_loader_cannot_be_imported_is_withheld(create_sandbox):
    sandbox, _ = create_sandbox("shop_loaders:missing")
    async with sandbox:
        catalog = await sandbox.toolsets["shop"].load_catalog()
    assert "has no 'missing'" in catalog.withheld["shop_refund"]
    assert [tool.name for tool in catalog.tools] == ["shop_get_order"]


async def test_a_loader_reads_by_the_published_catalog_and_not_the_executors_files(create_sandbox):
    sandbox, upstream = create_sandbox("shop_loaders:load_order")
    async with sandbox:
        catalog = await sandbox.toolsets["shop"].load_catalog()
        remaining_tools = [tool for tool in catalog.tools if tool.name != "shop_get_order"]
        await sandbox.operator.apply(sandbox.config, {"shop": replace(catalog, tools=remaining_tools)})
        assert (await sandbox.call("shop_exchange", {"order_id": "A1"})).code == "resource_unavailable"
    assert upstream.called_names == []
