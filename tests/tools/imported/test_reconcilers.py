"""An imported tool's table declares a reconciler, which reads through the same upstream."""

import sys

from gateline.config import parse_config
from gateline.testing import Sandbox
from gateline.testing.sandbox import build_settings
from gateline.tools.imported import toolset as toolset_module
from gateline.tools.imported.lock_file import LockedToolset
from gateline.tools.imported.upstream import Definition, Listing

POLICY = 'package gateline\n\ndecision := {"effect": "ALLOW"}\n'
RECONCILERS = """
from gateline import Done, NotDone

async def find_refund(order_id, call):
    refund_count = await call.call_tool("count_refunds", {"order_id": order_id})
    return Done(refund_count) if refund_count else NotDone()
"""
SCHEMA = {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]}
DEFINITIONS = [Definition(name, input_schema=SCHEMA) for name in ("count_refunds", "refund")]
REFUND_TABLE = {
    "idempotency_key": ["order_id"],
    "idempotency_key_ttl": "24h",
    "reconciler": "shop_reconcilers:find_refund",
    "max_delivery_delay": "2m",
}


class UnreliableUpstream:
    """Loses every response to a refund, and every request for the order `lost`."""

    is_live = False

    def __init__(self):
        self.refunded_orders = []

    async def list_definitions(self, headers):
        return Listing(DEFINITIONS)

    async def call_tool(self, request):
        order_id = request.arguments["order_id"]
        if request.name == "count_refunds":
            return self.refunded_orders.count(order_id)
        if order_id != "lost":
            self.refunded_orders.append(order_id)
        raise ConnectionError

    async def close(self):
        """There is no connection."""


async def test_a_table_declares_a_reconciler_a_delivery_delay_and_a_key_ttl(tmp_path, monkeypatch):
    (tmp_path / "shop_reconcilers.py").write_text(RECONCILERS)
    monkeypatch.setattr(sys, "path", list(sys.path))
    lock = {"shop": LockedToolset({definition.name: definition for definition in DEFINITIONS})}
    monkeypatch.setattr(toolset_module, "read_lock", lambda _: lock)
    tables = {"count_refunds": {"side_effect": "READ"}, "refund": REFUND_TABLE}
    tools = {"shop": {"mcp": {"command": ["server"], "tools": tables}}}
    config = parse_config(build_settings(POLICY, tmp_path, {"tools": tools}), tmp_path)
    toolset = toolset_module.ImportedToolset(config.tools["shop"], tmp_path, UnreliableUpstream())
    async with Sandbox({"shop": toolset}, config=config) as sandbox:
        unknown = await sandbox.call("refund", {"order_id": "lost"})
        for expected_count in (1, 2):
            for _ in range(2):
                result = await sandbox.call("refund", {"order_id": "A1"})
                assert result.output.unwrap_untrusted() == expected_count
            await sandbox.advance("25h")
        assert (unknown.status, (await sandbox.wait(unknown)).code) == ("UNKNOWN", "outcome_not_done")
