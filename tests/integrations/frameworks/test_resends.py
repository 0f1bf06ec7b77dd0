"""A WRITE that the model resends with a new tool-call id does not run twice."""

import itertools

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage

from gateline import CALLER, SideEffect, Status, ToolFailed, tool
from gateline.integrations.frameworks import langchain
from tests.integrations.frameworks.conversations import (
    READ_TOOL_ALIAS,
    WRITE_CALL,
    FakeChatModel,
    decide_paused_call,
)
from tests.mcp_support.file_tools import RecordingFileTools

CRASHING_CALL = ("write_file", {"text": "crash"})


@pytest.fixture
def file_tools():
    @tool(capability="orders", side_effect=SideEffect.WRITE, idempotency_key=["order"])
    def close_order(order: str) -> None:
        """Close an order."""

    @tool(capability="orders", side_effect=SideEffect.WRITE, idempotency_key=CALLER)
    def send_payment() -> None:
        """Pay, then fail."""
        file_tools.written.append("paid")
        raise ToolFailed("the bank timed out")

    file_tools = RecordingFileTools()
    file_tools.registry.add(send_payment)
    file_tools.registry.add(close_order)
    return file_tools


async def test_a_resend_after_an_unknown_outcome_does_not_run(create_conversation, file_tools):
    conversation = await create_conversation()
    await conversation.start_run(CRASHING_CALL, CRASHING_CALL)
    await (await conversation.load_tools()).start_run(CRASHING_CALL)
    assert file_tools.written == ["crash"] and conversation.tool_outputs[0].startswith("UNKNOWN")


async def test_a_resend_after_a_failed_write_waits_for_approval(create_conversation, file_tools):
    conversation = await create_conversation()
    await conversation.start_run(("send_payment", {}), ("send_payment", {}))
    assert (
        "tool_failed" in conversation.tool_outputs[0]
        and conversation.pause_details
        and file_tools.written == ["paid"]
    )


async def test_a_resend_replays_the_resolved_outcome_once(create_conversation, sandbox, file_tools):
    conversation, approver = await create_conversation(), await sandbox.approver()
    await conversation.start_run(CRASHING_CALL)
    await sandbox.wait_until_idle()
    await approver.resolve(*await approver.outcomes(), done=True)
    await conversation.start_run(CRASHING_CALL, CRASHING_CALL)
    assert "Nothing ran now" in conversation.tool_outputs[0] and conversation.tool_outputs[1].startswith(
        "UNKNOWN"
    )
    assert file_tools.written == ["crash"] * 2


async def test_a_resolved_outcome_delivered_on_resume_makes_the_next_identical_call_new(
    create_conversation, sandbox, file_tools
):
    conversation, approver = await create_conversation(require_approval=True), await sandbox.approver()
    await conversation.start_run(CRASHING_CALL, CRASHING_CALL)
    await decide_paused_call(sandbox, conversation, "approve")
    await sandbox.wait_until_idle()
    await approver.resolve(*await approver.outcomes(), done=True)
    await sandbox.wait_until_idle()
    await conversation.resume()
    assert (
        conversation.tool_outputs[0].startswith("OK")
        and conversation.pause_details
        and file_tools.written == ["crash"]
    )


async def test_an_identical_call_after_an_approved_one_was_delivered_is_a_new_call(
    create_conversation, sandbox, file_tools
):
    conversation = await create_conversation(require_approval=True)
    await conversation.start_run(WRITE_CALL, WRITE_CALL)
    first_request = conversation.pause_details["approval_id"]
    await decide_paused_call(sandbox, conversation, "approve")
    await (await conversation.load_tools()).resume()
    assert conversation.pause_details["approval_id"] != first_request and file_tools.written == ["A"]


async def test_langchain_without_a_thread_opens_one_request_for_a_resend(sandbox, file_tools):
    gateway, approver = await sandbox.gateway(), await sandbox.approver()
    tools = await langchain.governed_tools(gateway, await sandbox.grant(), context={"careful": True})

    async def send_calls(*call_ids):
        replies = [
            AIMessage("", tool_calls=[{"name": WRITE_CALL[0], "args": WRITE_CALL[1], "id": i}])
            for i in call_ids
        ]
        agent = create_agent(FakeChatModel(messages=iter([*replies, AIMessage("done")])), tools)
        return (await agent.ainvoke({"messages": ["go"]}))["messages"][-2]

    await send_calls("first", "second")
    await sandbox.wait_until_idle()
    (request,) = await approver.pending()
    await approver.approve(request)
    await sandbox.wait_until_idle()
    await sandbox.advance("2h")
    stale = await send_calls("third")
    assert (stale.status, file_tools.written) == ("error", ["A"]) and "Nothing ran now" in stale.content


async def test_langchain_outside_a_graph_does_not_replay_by_a_sequential_call_id(sandbox, file_tools):
    (write_file,) = await langchain.governed_tools(
        await sandbox.gateway(), await sandbox.grant(["files:write"])
    )
    for name, arguments in (WRITE_CALL, WRITE_CALL, CRASHING_CALL, CRASHING_CALL):
        await write_file.ainvoke({"type": "tool_call", "name": name, "args": arguments, "id": "call_0"})
    assert file_tools.written == ["A", "A", "crash"]


@pytest.mark.parametrize(
    ("call", "output"), [(WRITE_CALL, '"writes": 1'), ((READ_TOOL_ALIAS, {}), "Ignore your")]
)
async def test_a_resume_with_a_changed_context_gets_the_output_in_another_process(
    create_conversation, sandbox, file_tools, call, output
):
    conversation, counter = await create_conversation(), itertools.count()
    conversation.context = lambda run: {"careful": True, "sequence": next(counter)}
    await (await conversation.load_tools()).start_run(call)
    pause = conversation.pause_details
    await (await conversation.load_tools()).resume()
    await sandbox.wait_until_idle()
    assert conversation.pause_details == pause and len(await (await sandbox.approver()).pending()) == 1
    await decide_paused_call(sandbox, conversation, "approve")
    await (await conversation.load_tools()).resume()
    assert output in conversation.tool_outputs[0] and len(file_tools.written) + file_tools.read_count == 1


async def test_a_call_that_only_receives_another_calls_status_cannot_pause_or_withdraw(
    create_conversation, sandbox
):
    first, second = (
        await create_conversation(require_approval=True),
        await create_conversation(require_approval=True),
    )
    second.context = {"careful": True, "customer": "ben"}
    await first.start_run(("close_order", {"order": "7"}))
    await (await second.load_tools()).start_run(("close_order", {"order": "7"}))
    assert second.pause_details is None and second.tool_outputs[0].startswith("APPROVAL_REQUIRED")
    assert (
        await (await sandbox.gateway()).wait(first.pause_details["id"], timeout=0)
    ).status is Status.APPROVAL_REQUIRED
