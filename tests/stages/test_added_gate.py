"""A new gate takes one file and one entry in the topology."""

import sys
from importlib.resources import files

import pytest

import gateline.stages
from gateline import Auditor
from gateline.stream import topology
from tests.scenarios.trading_tools import RULES, TradingTools, generate_unique_id

GATE_SOURCE = """
from gateline.core.codes import Code
from gateline.stages.common.decisions import PASS, Refuse


def check_call(envelope, context):
    if envelope.request and envelope.parse_request()["context"].get("desk") == "closed":
        return Refuse(Code.POLICY_DENIED, "the desk is closed")
    return PASS
"""
GATE_ENTRY = '[[gates]]\nname = "hours"\ndecides = "the desk is open"\n\n'


@pytest.fixture(params=["capability", "policy"])
def next_gate(request, tmp_path, monkeypatch):
    """Insert the gate among the stateless gates, or after those that hold a reservation and a key."""
    next_entry = f'[[gates]]\nname = "{request.param}"'
    declaration = (files("gateline") / "topology" / "pipeline.toml").read_text()
    (tmp_path / "topology").mkdir()
    (tmp_path / "topology" / "pipeline.toml").write_text(
        declaration.replace(next_entry, GATE_ENTRY + next_entry)
    )
    (tmp_path / "hours.py").write_text(GATE_SOURCE)
    monkeypatch.setattr(topology, "files", lambda _: tmp_path)
    monkeypatch.setattr(gateline.stages, "__path__", [*gateline.stages.__path__, str(tmp_path)])
    topology.load_topology.cache_clear()
    yield request.param
    topology.load_topology.cache_clear()
    sys.modules.pop("gateline.stages.hours", None)


async def test_the_gate_gets_its_topics_login_and_process_and_decides_calls(next_gate, deploy):
    assert topology.load_topology().stages["hours"].next == next_gate
    assert "hours" in topology.load_topology().group_by_process([])["gates-1"]
    async with deploy(TradingTools().registry, policy=RULES) as deployment:
        gateway, grant = await deployment.gateway(), await deployment.grant(budget={"usd": 10})
        order = {"order": generate_unique_id(), "amount": 10}
        refused = await gateway.call("pay", order, grant=grant, context={"desk": "closed"})
        assert (refused.code, refused.detail.unwrap_untrusted()) == ("policy_denied", "the desk is closed")
        assert [event["gate"] for event in await deployment.read_journal(refused.id)] == ["hours"]
        # The refusal released the key and the whole budget.
        paid = await gateway.call("pay", order, grant=grant)
        assert paid.ok
        await deployment.chain()
        auditor = await deployment.get_client(Auditor, "auditor")
        assert (await auditor.verify()).ok
        results = {step["gate"]: step["result"] for step in (await auditor.show(paid.id))["path"]}
        assert (results["tenant"], results["hours"]) == ("passed", "not recorded")
