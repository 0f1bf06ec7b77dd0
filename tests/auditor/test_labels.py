"""The auditor detects a chain in which labels were lost, and replays decisions on the recorded labels."""

from types import SimpleNamespace

import pytest

from gateline import CALLER, ToolRegistry, tool
from gateline.cli.commands.audit.formatting import print_call_history
from gateline.testing import Sandbox
from tests.auditor.bank import connect_auditor, export_lines
from tests.auditor.test_conduct import ForgedChain

POLICY = """package gateline

decision := {"effect": input.context.effect, "labels": ["hr"]}
"""


@tool(capability="web", side_effect="READ", labels=["untrusted"])
async def read_page() -> str:
    return "text"


@tool(capability="mail", side_effect="WRITE", idempotency_key=CALLER)
async def send_mail() -> str:
    return "sent"


@pytest.fixture(scope="module")
async def recorded():
    async with Sandbox(ToolRegistry([read_page, send_mail]), POLICY) as sandbox:

        async def call_send_mail(key, effect, session="chat"):
            grant = await sandbox.grant(session=session)
            return await sandbox.call(
                "send_mail", idempotency_key=key, context={"effect": effect}, grant=grant
            )

        await sandbox.call("read_page", grant=await sandbox.grant(session="chat"))
        await sandbox.advance("2m")
        calls = {
            "allowed": await call_send_mail("a", "ALLOW"),
            "retry": await call_send_mail("a", "ALLOW", "other"),
            "approved": await call_send_mail("b", "REQUIRE_APPROVAL"),
        }
        await sandbox.approve(calls["approved"])
        await sandbox.advance("2m")
        calls["after retry"] = await call_send_mail("c", "ALLOW", "other")
        auditor = await connect_auditor(sandbox)
        call_ids = {name: result.id for name, result in calls.items()}
        yield SimpleNamespace(auditor=auditor, lines=await export_lines(auditor), calls=call_ids)


@pytest.mark.parametrize(
    ("record_type", "name", "field"),
    [
        ("started", "allowed", "session_labels"),
        ("started", "allowed", "labels"),
        ("parked", "approved", "session_labels"),
        ("started", "approved", "session_labels"),
        ("replayed", "retry", "labels"),
        ("started", "after retry", "session_labels"),
    ],
)
def test_record_without_its_labels_is_a_finding(recorded, tmp_path, record_type, name, field):
    chain = ForgedChain(recorded.lines, recorded.calls)
    assert chain.list_faults(tmp_path) == []
    record = chain.find_first(record_type, name)
    del (record if field == "labels" else record["decision"])[field]
    assert chain.list_faults(tmp_path) == [("labels missing", recorded.calls[name])]


async def test_candidate_policy_reads_the_recorded_labels(recorded, tmp_path):
    assert (await recorded.auditor.replay()).ok
    (tmp_path / "policy.rego").write_text(
        'package gateline\ndecision := {"effect": "DENY"} if "untrusted" in input.session.labels else := {\n'
        '"effect": "ALLOW"}'
    )
    report = await recorded.auditor.replay(tmp_path)
    assert {(group.replayed, group.direction, group.examples[0]["call"]) for group in report.differences} == {
        ("DENY", "stricter", recorded.calls["allowed"]),
        ("DENY", "stricter", recorded.calls["approved"]),
        ("ALLOW", "looser", recorded.calls["after retry"]),  # It no longer adds `hr`.
    }


async def test_call_history_shows_the_session_and_its_labels(recorded, capsys):
    print_call_history(await recorded.auditor.show(recorded.calls["allowed"]))
    lines = capsys.readouterr().out.splitlines()
    assert {'  session: "chat"', '  session labels: ["untrusted"]', '  labels added: ["hr"]'} <= {*lines}
