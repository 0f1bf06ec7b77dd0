import asyncio

import pytest

from gateline.agent import (
    Agent,
    Document,
    Reply,
    ScriptedModel,
    Stop,
    ToolCall,
    list_runs,
    load_run,
    replay_run,
)
from gateline.auditor import erase
from gateline.testing import Sandbox
from tests.agent.billing_tools import POLICY, make_note_call, make_pay_call
from tests.backup.deployments import back_up_sandbox, recover_sandbox, restore_sandbox, write_export
from tests.deployment import wait_until


async def read_compacted_runs(sandbox):
    """Return the values on the runs topic that would remain after compaction."""
    latest = {record.key: record.value for record in await sandbox.read_records("runs.acme")}
    return b"".join(filter(None, latest.values()))


async def test_erasing_a_subject_removes_run_content_and_keeps_its_metadata(sandbox):
    script = [Reply("Ann's turn", [make_note_call("Ann's note")]), "Ann is done."]
    ann_run = await sandbox.run(Agent(ScriptedModel(script)), "Help Ann.", context={"subject": "Ann"})
    ben_run = await sandbox.run(
        Agent(ScriptedModel([make_note_call("Ben's note"), "Ok."])), context={"subject": "Ben"}
    )
    await erase(sandbox.operator, "acme", subject="Ann")
    assert b"Ann" not in await read_compacted_runs(sandbox)
    run = await load_run(await sandbox.gateway(), ann_run.id)
    assert (run.erased, run.stop, run.answer, run.usage) == (True, Stop.COMPLETED, None, ann_run.usage)
    assert await load_run(await sandbox.gateway(), ben_run.id) == ben_run


@pytest.mark.parametrize("by", ["on_behalf_of", "session", "calls"])
async def test_a_run_with_no_subject_and_no_call_is_erased_with_its_names(sandbox, by):
    gateway, runs = await sandbox.gateway(), {}
    for name in "Ann", "Ben":
        grant = await sandbox.grant(on_behalf_of=name, session=f"{name}-chat")
        runs[name] = await Agent(ScriptedModel([f"Hi {name}."])).run(
            gateway, f"Greet {name}.", grant=grant, as_of="now"
        )
    target = {"on_behalf_of": "ann", "session": "Ann-chat", "calls": runs["Ann"].id}[by]
    await erase(sandbox.operator, "acme", **{by: target})
    assert b"Ann" not in await read_compacted_runs(sandbox)
    assert (await load_run(gateway, runs["Ann"].id)).erased
    assert await load_run(gateway, runs["Ben"].id) == runs["Ben"]
    assert [summary.stop for summary in await list_runs(gateway)] == [Stop.COMPLETED] * 2


@pytest.mark.parametrize("by", ["on_behalf_of", "session", "calls"])
async def test_a_run_that_was_erased_after_a_backup_is_erased_again_by_the_recovery(sandbox, tmp_path, by):
    gateway, grant = await sandbox.gateway(), await sandbox.grant(on_behalf_of="ann", session="chat")
    run = await Agent(ScriptedModel(["Hi Ann."])).run(gateway, "Greet.", grant=grant, as_of="now")
    await back_up_sandbox(sandbox, tmp_path / "backup")
    target = {"on_behalf_of": "ann", "session": "chat", "calls": run.id}[by]
    await erase(sandbox.operator, "acme", **{by: target})
    export = await write_export(sandbox, tmp_path / "export")
    await restore_sandbox(sandbox, tmp_path / "backup")
    assert b"Hi Ann" in await read_compacted_runs(sandbox)
    await recover_sandbox(sandbox, export)
    assert b"Hi Ann" not in await read_compacted_runs(sandbox)


async def test_retention_erases_a_run_that_made_no_call(billing_tools):
    settings = {"tenants": {"acme": {"retention": "30d"}}}
    async with Sandbox(billing_tools.registry, POLICY, settings=settings) as sandbox:
        gateway, grant = await sandbox.gateway(), await sandbox.grant()
        await Agent(ScriptedModel(["Hi Ann."])).run(gateway, "Greet.", grant=grant, as_of="now")
        await sandbox.advance("29d")
        await Agent(ScriptedModel(["Hi Ben."])).run(gateway, "Greet.", grant=grant, as_of="now")
        await sandbox.advance("2m")
        assert b"Ann" in await read_compacted_runs(sandbox)
        await sandbox.advance("1d")
        remaining = await read_compacted_runs(sandbox)
        assert b"Ann" not in remaining and b"Ben" in remaining


async def test_erasure_covers_a_subject_from_a_document_or_a_call_context(sandbox):
    document = Document("Ann wrote", "mail", "2024-01-01T00:00:00Z", subject="Ann")
    await sandbox.run(Agent(ScriptedModel(["Ann says hello."])), documents=[document])
    labelling_agent = Agent(
        ScriptedModel([make_note_call("for Ann"), "Told Ann."]), context=lambda *_: {"subject": "Ann"}
    )
    await sandbox.run(labelling_agent, task="Help Ann.")
    await erase(sandbox.operator, "acme", subject="Ann")
    assert b"Ann" not in await read_compacted_runs(sandbox)


async def test_a_run_with_an_erased_step_stops_as_erased(sandbox, billing_tools):
    agent = Agent(model := ScriptedModel([make_note_call("kept"), make_note_call("private")]))
    run = await sandbox.run(agent)
    await erase(sandbox.operator, "acme", calls=[run.actions[1].id])
    assert b"private" not in await read_compacted_runs(sandbox)
    run = await sandbox.resume(agent, run)
    assert (run.stop, [step.erased for step in run.steps]) == (Stop.ERASED, [False, True])
    assert (len(model.requests), len(billing_tools.executed)) == (3, 2)
    first = (await replay_run(run, Sandbox(billing_tools.registry, POLICY))).first
    assert (first.step, first.what) == (2, "erased")


async def test_a_waiting_run_detects_an_erasure(sandbox):
    model = ScriptedModel(
        [ToolCall("draft", {"text": "private"}), make_pay_call(amount=500), "It said private."]
    )
    started_run, approver = asyncio.Future(), await sandbox.approver()
    run_task = asyncio.create_task(sandbox.run(Agent(model), wait=None, on_start=started_run.set_result))
    (request,) = await wait_until(approver.pending)
    await erase(sandbox.operator, "acme", calls=[started_run.result().actions[0].id])
    await approver.approve(request)
    assert (await run_task).stop is Stop.ERASED
    assert b"private" not in await read_compacted_runs(sandbox)
