"""A model that repeats a call, in the same run or in another."""

import pytest

from gateline import CALLER, SideEffect, ToolFailed, ToolRegistry, tool
from gateline.agent import Agent, ScriptedModel, Stop, ToolCall, replay_run
from gateline.testing import Sandbox
from tests.agent.billing_tools import POLICY, make_note_call, make_pay_call


@pytest.fixture
def billing_tools(billing_tools):
    @tool(capability="send", side_effect=SideEffect.WRITE, idempotency_key=CALLER)
    def send_message(text: str) -> None:
        """Send a message."""
        billing_tools.executed.append(("send", text))
        raise ToolFailed("the server timed out")

    billing_tools.registry = ToolRegistry([*billing_tools.tools, send_message])
    return billing_tools


async def test_an_identical_resend_after_a_failed_write_waits_for_approval(sandbox, billing_tools):
    calls = [ToolCall("send_message", {"text": text}) for text in "ABA"]
    run = await sandbox.run(Agent(ScriptedModel([*calls, "Done."])))
    assert (run.stop, billing_tools.executed) == (Stop.APPROVAL, [("send", "A"), ("send", "B")])
    replay = await replay_run(run, Sandbox(billing_tools.registry, POLICY))
    assert (replay.checked, replay.differences) == (3, [])


async def test_an_identical_write_after_a_delivered_result_is_a_new_call(sandbox, billing_tools):
    run = await sandbox.run(
        Agent(ScriptedModel([make_note_call("A"), [make_note_call("A"), make_note_call("A")], "Done."]))
    )
    assert (run.stop, billing_tools.executed) == (Stop.COMPLETED, [("note", "A")] * 3)


async def test_a_replayed_result_includes_the_finish_time_of_the_earlier_call(sandbox):
    model = ScriptedModel([make_pay_call(), "Done."])
    await sandbox.run(Agent(model))
    finish_date = f"{sandbox.now:%Y-%m-%d}"
    await sandbox.advance("3d")
    await sandbox.run(Agent(model), grant=await sandbox.grant())
    assert finish_date in model.requests[-1].messages[-1].text


async def test_a_run_blocked_by_a_parked_call_of_another_context_resumes_after_approval(
    sandbox, billing_tools
):
    agent = Agent(ScriptedModel([make_pay_call(amount=500), "Done."]))
    first_run = await sandbox.run(agent, context={"desk": "eu"})
    second_run = await sandbox.run(agent, context={"desk": "us"}, wait=None)
    assert second_run.stop is (await sandbox.resume(agent, second_run)).stop is Stop.PENDING
    await (await sandbox.approver()).approve(first_run.waiting_for)
    assert ((await sandbox.resume(agent, second_run)).stop, billing_tools.executed) == (
        Stop.COMPLETED,
        [("pay", "A1")],
    )
