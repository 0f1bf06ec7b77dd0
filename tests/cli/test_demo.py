from datetime import datetime
from types import SimpleNamespace

import pytest

from gateline.demo import desk, scenario
from gateline.demo.audit_reader import AuditEventReader, DemoError
from gateline.demo.renderers import TerminalRenderer
from gateline.engines.bundles import pack_path
from gateline.testing import Sandbox


@pytest.fixture
async def demo(tmp_path, monkeypatch):
    monkeypatch.setattr(desk, "LEDGER_PATH", tmp_path / "ledger.db")
    settings = {"tenants": {"acme": {"caps": {"usd": {"max": 250_000, "per": "day"}}}}}
    now = datetime.fromisoformat("2026-01-14T11:00:00-05:00")
    async with Sandbox(desk.registry, pack_path("finance"), settings=settings, now=now) as sandbox:
        audit_reader = await sandbox.get_client(AuditEventReader, "auditor")
        demo_scenario = scenario.DemoScenario(
            TerminalRenderer(), sandbox.operator, await sandbox.gateway(), audit_reader, await sandbox.grant()
        )
        yield SimpleNamespace(sandbox=sandbox, scenario=demo_scenario)


async def test_a_call_is_drawn_up_to_the_gate_where_it_stopped(demo, capsys):
    await demo.scenario.run_orders()
    output = capsys.readouterr().out
    assert "●──●──●──●──●──●──●──●  ran" in output
    assert "●──●──●──●──●──↺  ·  ·  replayed" in output


async def test_an_unexpected_result_fails_the_demo(demo):
    demo.scenario.grant = await demo.sandbox.grant(["trade:read"])
    with pytest.raises(DemoError, match=r"Buy \$500 of ABC: its result"):
        await demo.scenario.run_orders()


async def test_an_unexpected_ledger_fails_the_demo(demo):
    await demo.scenario.run_orders()
    with pytest.raises(DemoError, match="the ledger"):
        demo.scenario.check_ledger(desk.LEDGER_PATH)
