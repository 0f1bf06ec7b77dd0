import json
import sys

import pytest

from gateline import GatelineError
from gateline.auditor import replay, replay_export
from gateline.auditor.report import CorruptRecordError
from gateline.testing import Sandbox
from tests.auditor.bank import RULES, build_payment, connect_auditor, parse_records, relink_records

ENGINE = """
class Engine:
    version = "1"

    async def decide(self, input):
        return {"effect": "ALLOW"}
"""


def summarize_differences(report):
    return [
        (
            difference.tool,
            difference.recorded,
            difference.replayed,
            difference.direction,
            difference.reasons,
            difference.count,
        )
        for difference in report.differences
    ]


async def test_unchanged_policy_yields_no_differences_and_runs_no_tool(recorded_calls):
    runs = dict(recorded_calls.bank.run_counts)
    report = await recorded_calls.auditor.replay()
    assert (report.ok, report.skipped) == (True, {})
    assert (
        report.decisions == sum("decision" in record for record in parse_records(recorded_calls.plain)) == 8
    )
    assert recorded_calls.bank.run_counts == runs


async def test_each_call_is_replayed_under_its_recorded_policy_version(sandbox):
    await sandbox.call("pay", build_payment("A", 50))
    (sandbox.data_directory / "policy" / "policy.rego").write_text(RULES.replace("> 800", "> 20"))
    await sandbox.apply_config()
    assert (await sandbox.call("pay", build_payment("B", 50))).status == "DENIED"
    report = await (await connect_auditor(sandbox)).replay()
    assert (report.ok, report.decisions) == (True, 2)


async def test_a_candidate_shows_what_it_would_change_by_tool_and_reason(recorded_calls, tmp_path):
    (tmp_path / "p.rego").write_text(RULES.replace("amount > 800", "amount in {500, 600}"))
    report = await recorded_calls.auditor.replay(tmp_path)
    assert summarize_differences(report) == [
        ("pay", "REQUIRE_APPROVAL (2)", "DENY", "stricter", ["too large"], 2),
        ("pay", "DENY", "REQUIRE_APPROVAL (2)", "looser", ["large"], 1),
    ]
    (example,) = json.loads(json.dumps(report.to_json()))["differences"][1]["examples"]
    assert (example["call"], example["arguments"]["amount"]) == (recorded_calls.calls["denied"], 900)


async def test_cedar_candidate_is_detected_from_its_file_suffix(recorded_calls, tmp_path):
    (tmp_path / "p.cedar").write_text("permit (principal, action, resource);")
    report = await recorded_calls.auditor.replay(tmp_path)
    assert {(difference.replayed, difference.count) for difference in report.differences} == {
        ("ALLOW", 1),
        ("ALLOW", 2),
    }


async def test_a_broken_or_absent_candidate_is_an_error(recorded_calls, tmp_path):
    (tmp_path / "p.rego").write_text("package gateline\n\ndecision := {")
    for candidate in tmp_path, tmp_path / "absent":
        with pytest.raises(GatelineError):
            await recorded_calls.auditor.replay(candidate)


async def test_an_allow_that_the_policy_would_not_have_given_is_a_difference(recorded_calls, tmp_path):
    records = parse_records(recorded_calls.plain)
    next(r for r in records if r.get("call") == recorded_calls.calls["denied"])["decision"]["effect"] = (
        "ALLOW"
    )
    content = [line for line in recorded_calls.full if line.startswith(b'{"payload"')]
    (file := tmp_path / "chain.jsonl").write_bytes(b"".join(content + relink_records(records)))
    assert summarize_differences(await replay_export(file)) == [
        ("pay", "ALLOW", "DENY", "stricter", ["too large"], 1)
    ]


async def test_an_export_that_is_broken_or_lacks_payloads_does_not_pass(recorded_calls, tmp_path):
    (file := tmp_path / "chain.jsonl").write_bytes(b"".join(recorded_calls.plain))
    report = await replay_export(file)
    assert (report.ok, report.skipped) == (False, {replay.NO_CONTENT: 8})
    file.write_bytes(b"".join(recorded_calls.plain[1:]))
    with pytest.raises(CorruptRecordError, match="record 1"):
        await replay_export(file)


async def test_erased_calls_are_counted_and_do_not_fail_a_replay(sandbox):
    erased = await sandbox.call("pay", build_payment("A"))
    await sandbox.call("pay", build_payment("B"))
    auditor = await connect_auditor(sandbox)
    await auditor.erase(sandbox.operator, calls=erased.id)
    report = await auditor.replay()
    assert (report.ok, report.decisions, report.skipped) == (True, 1, {replay.ERASED: 1})


async def test_a_recorded_python_engine_is_imported_only_if_the_auditor_names_it(bank, tmp_path, monkeypatch):
    (tmp_path / "house_rules.py").write_text(ENGINE)
    monkeypatch.chdir(tmp_path)
    async with Sandbox(bank.registry, settings={"policy": {"engine": "house_rules:Engine"}}) as sandbox:
        assert (await sandbox.call("pay", build_payment("A"))).status == "OK"
        auditor = await connect_auditor(sandbox)
        del sys.modules["house_rules"]
        for engine in None, "other:Engine":
            report = await auditor.replay(engine=engine)
            assert not report.ok and "--engine house_rules:Engine" in next(iter(report.skipped))
        assert (await auditor.verify()).ok and "house_rules" not in sys.modules
        report = await auditor.replay(engine="house_rules:Engine")
        assert (report.ok, report.decisions) == (True, 1)
