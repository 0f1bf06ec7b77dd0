"""Resources are shown to approvers and auditors, verified, replayed and erased."""

import asyncio
from decimal import Decimal
from types import SimpleNamespace

import pytest

from gateline.cli.verdict_prompt import format_evidence
from gateline.integrations.console.formatting import format_request_details
from tests.auditor.bank import connect_auditor, export_lines, parse_records, relink_records, verify_lines
from tests.scenarios.shop import POLICY, ShopSandbox

A1, BIG = ({"order_id": order_id} for order_id in ("A1", "BIG"))


async def approve_changed_order(sandbox):
    """The total changes after the first approval, and only an excluded field after the second."""
    parked = await sandbox.call("refund_order", BIG)
    for change in ({"total": Decimal("1868.19")}, {"version": 2}):
        sandbox.shop.orders["BIG"] |= change
        await sandbox.approve(parked)
        parked = await sandbox.wait(parked)
    assert parked.ok
    return parked


@pytest.fixture(scope="module")
async def history():
    async with ShopSandbox() as sandbox:
        calls = {"approved": await approve_changed_order(sandbox)}
        calls["credit"], calls["second credit"] = await asyncio.gather(
            *(sandbox.call("credit_owner", A1, idempotency_key=key) for key in "12")
        )
        calls["unavailable"] = await sandbox.call("refund_order", {"order_id": "?"})
        calls["read"] = await sandbox.call("get_order", A1)
        calls["denied"] = await sandbox.call("exchange_order", BIG)
        await sandbox.chain()
        auditor = await connect_auditor(sandbox)
        yield SimpleNamespace(
            auditor=auditor,
            ids={name: result.id for name, result in calls.items()},
            lines=await export_lines(auditor),
            full_lines=await export_lines(auditor, payloads=True),
        )


async def test_the_chain_verifies(history):
    assert (await history.auditor.verify()).findings == []


async def test_a_call_that_runs_on_a_changed_resource_with_no_new_approval_needed_verifies():
    async with ShopSandbox() as sandbox:
        parked = await sandbox.call("refund_order", BIG)
        sandbox.shop.orders["BIG"]["total"] = 5
        await sandbox.approve(parked)
        assert (await sandbox.wait(parked)).ok
        await sandbox.chain()
        assert (await (await connect_auditor(sandbox)).verify()).findings == []


def find_record(records, history, name, record_type):
    return next(r for r in records if r["type"] == record_type and r["call"] == history.ids[name])


def move_end_after_next_start(records, find):
    records.remove(end := find("credit", "finished"))
    records.insert(records.index(find("second credit", "started")) + 1, end)


@pytest.mark.parametrize(
    ("forge_chain", "fault"),
    [
        (move_end_after_next_start, "lock ignored"),
        (lambda _, find: find("second credit", "started").update(loaded=0), "stale resource"),
        (lambda _, find: find("read", "started").pop("decision"), "no decision"),
    ],
)
def test_a_forged_chain_has_a_finding(history, tmp_path, forge_chain, fault):
    records = parse_records(history.lines)
    forge_chain(records, lambda *key: find_record(records, history, *key))
    assert [finding.fault for finding in verify_lines(relink_records(records), tmp_path).findings] == [fault]


async def test_a_cost_that_is_not_the_resources_is_a_finding(monkeypatch):
    monkeypatch.setattr("gateline.stages.resource.compute_costs", lambda *_: {"usd": "1"})
    async with ShopSandbox() as sandbox:
        result = await sandbox.call("refund_order", A1)
        await sandbox.chain()
        report = await (await connect_auditor(sandbox)).verify()
        assert [(finding.fault, finding.call) for finding in report.findings] == [("wrong cost", result.id)]


async def test_show_gives_each_resource_and_the_cause_of_a_failed_load(history):
    shown = await history.auditor.show(history.ids["approved"])
    requests = [event["content"]["request"] for event in shown["events"] if "request" in event["content"]]
    assert [request["resource"]["total"] for request in requests] == [622.73, 1868.19]
    assert "locked order, loaded at" in next(s["note"] for s in shown["path"] if s["gate"] == "resource")
    shown = await history.auditor.show(history.ids["denied"])
    assert {"gate": "resource", "result": "passed", "note": "loaded"} in shown["path"]
    shown = await history.auditor.show(history.ids["unavailable"])
    assert [step["gate"] for step in shown["path"] if step["result"] == "refused"] == ["resource"]
    assert "there is no order" in shown["events"][0]["content"]["detail"]["detail"]


async def test_what_if_replays_each_decision_on_the_resource_that_it_had(history, tmp_path):
    assert not (await history.auditor.replay()).differences
    (tmp_path / "policy.rego").write_text(POLICY.replace("resource.total > 500", "resource.version == 1"))
    changes = (await history.auditor.replay(tmp_path)).differences
    refunds = [(c.recorded, c.replayed, c.count) for c in changes if c.tool == "refund_order"]
    assert refunds == [("REQUIRE_APPROVAL (1)", "ALLOW", 1)]


async def test_approvers_see_the_resource():
    async with ShopSandbox() as sandbox:
        sandbox.shop.orders["BIG"]["note"] = "\nsigned: 1 of 1"
        request = await (await sandbox.approver()).show((await sandbox.call("refund_order", BIG)).id)
        assert request.resource["total"] == request.to_json()["resource"]["total"] == 622.73
        lines = list(format_evidence(request))
        assert {"resource:", '  "total": 622.73', r'  "note": "\nsigned: 1 of 1"'} <= set(lines)
        assert "622.73" in str(format_request_details(request)["resource"])


async def test_erasure_removes_every_version_of_the_resource():
    async with ShopSandbox() as sandbox:
        result = await approve_changed_order(sandbox)
        await sandbox.chain()
        auditor = await connect_auditor(sandbox)
        await auditor.erase(sandbox.operator, calls=result.id)
        await sandbox.wait_until_idle()
        for topic in ("payloads.acme", "approvals.acme", "state.resource"):
            latest_values = {record.key: record.value for record in await sandbox.read_records(topic)}
            assert not any(
                b"1868.19" in (value or b"") or b"622.73" in (value or b"")
                for value in latest_values.values()
            ), topic
        assert (await auditor.verify()).findings == []
