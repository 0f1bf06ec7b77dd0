import json
from dataclasses import replace
from datetime import datetime

import pytest

from gateline.agent import Agent, ScriptedModel, ToolCall, replay_run
from gateline.core.settings import PolicySettings
from gateline.demo import desk
from gateline.engines import pack_path, read_bundle
from gateline.testing import Sandbox
from tests.auditor.bank import connect_auditor
from tests.engines.helpers import build_input

PACK = read_bundle(PolicySettings("opa", pack_path("finance")), pack_path("finance"))
ORDER = build_input(order_id="A1", symbol="ABC", notional=500) | {
    "usage": {"grant": {}, "tenant": {"usd": {"used": 0, "cost": 500, "max": None}}},
    "decided_at": "2026-01-14T15:00:00Z",
}


async def decide_with_data(engines, data):
    bundle = replace(PACK, files=PACK.files | {"data.json": json.dumps(data)})
    (decision,) = await engines.decide(bundle, [ORDER], 30)
    return decision


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("hours.close", "9:45"),
        ("hours.open", 1100),
        ("hours.zone", "Local"),
        ("hours.days", ["Wednesday", "Fri"]),
        ("hours.holidays", ["2026-1-14"]),
        ("symbols", {"blocked": "ABC"}),
        ("with_one_approver", "50000"),
        ("daily_exposure", None),
    ],
)
async def test_malformed_limit_denies_every_order_and_is_named(private_engines, name, value):
    data = json.loads(PACK.files["data.json"])
    parent = data["limits"]["hours"] if name.startswith("hours.") else data["limits"]
    parent[name.removeprefix("hours.")] = value
    decision = await decide_with_data(private_engines, data)
    assert decision.effect == "DENY"
    (reason,) = decision.reasons
    assert reason.startswith(f"data.json: limits.{name} is {json.dumps(value, separators=(',', ':'))}, but")


async def test_order_is_allowed_only_if_the_limits_exist(private_engines):
    assert (await decide_with_data(private_engines, json.loads(PACK.files["data.json"]))).effect == "ALLOW"
    assert (await decide_with_data(private_engines, {})).reasons == ["data.json: limits must be an object"]


def create_sandbox(now=None):
    tenant = {"approvers": ["bob"], "caps": {"usd": {"max": 250_000, "per": "day"}}}
    return Sandbox(desk.registry, pack_path("finance"), settings={"tenants": {"acme": tenant}}, now=now)


async def test_order_approved_after_the_close_is_denied_and_both_replays_agree(tmp_path, monkeypatch):
    monkeypatch.setattr(desk, "LEDGER_PATH", tmp_path / "ledger.db")
    orders = [
        ToolCall("place_order", {"order_id": order_id, "symbol": "ABC", "notional": notional})
        for order_id, notional in (("A1", 500), ("A2", 25_000))
    ]
    agent = Agent(ScriptedModel([*orders, "Done."]))
    async with create_sandbox(datetime.fromisoformat("2026-07-15T15:55:00-04:00")) as sandbox:
        gateway, grant = await sandbox.gateway(), await sandbox.grant()
        run = await agent.run(gateway, "Buy.", grant=grant, as_of="now")
        await sandbox.advance("50m")
        await (await sandbox.approver()).approve(run.waiting_for)
        result = await gateway.wait(run.waiting_for)
        assert (result.code, result.detail.unwrap_untrusted()) == (
            "policy_denied",
            "the order is outside trading hours",
        )
        assert [order["order_id"] for order in desk.read_orders(desk.LEDGER_PATH, "acme")] == ["A1"]
        run = await agent.resume(gateway, run.id, grant=grant, wait=0)
        audit_report = await (await connect_auditor(sandbox)).replay()
    assert (audit_report.ok, audit_report.decisions) == (True, 3)

    saturday = datetime.fromisoformat("2030-01-05T00:00:00Z")
    run_report = await replay_run(run, create_sandbox(saturday))
    assert (run_report.differences, run_report.checked) == ([], 2)
