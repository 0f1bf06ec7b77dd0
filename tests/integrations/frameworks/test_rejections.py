"""A call that the framework rejects, edits or blocks never runs without the model being informed."""

import copy
import dataclasses

import agents
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.types import Command
from pydantic_ai.models.function import FunctionModel

from gateline import Code, Status
from tests.integrations.frameworks.conversations import (
    READ_TOOL_ALIAS,
    WRITE_CALL,
    FakeChatModel,
    LangChainConversation,
    OpenAiAgentsConversation,
    PydanticAiConversation,
    decide_paused_call,
)

THREAD_CONFIG = {"configurable": {"thread_id": "1"}}


async def load_conversation(framework, sandbox, *, is_parking=True):
    grant = await sandbox.grant(["files:write"])
    return await framework(await sandbox.gateway(), grant, {"careful": is_parking}).load_tools()


async def get_result(sandbox, pause):
    return await (await sandbox.gateway()).wait(pause["id"], timeout=0)


def build_message(*texts, **fields):
    calls = [
        {"name": "write_file", "args": {"text": text}, "id": f"call_{n}"} for n, text in enumerate(texts)
    ]
    return AIMessage("", tool_calls=calls, **fields)


def build_pydantic_model(*parts, **fields):
    replies = iter(
        [
            pydantic_ai.ModelResponse(parts, **fields),
            pydantic_ai.ModelResponse([pydantic_ai.TextPart("done")]),
        ]
    )
    return FunctionModel(lambda messages, info: next(replies))


@pytest.mark.parametrize("call", [WRITE_CALL, (READ_TOOL_ALIAS, {})])
async def test_a_call_rejected_in_the_framework_is_withdrawn_from_any_process(
    create_conversation, sandbox, call
):
    conversation = await create_conversation(require_approval=True)
    await conversation.start_run(call)
    pause = conversation.pause_details
    await (await conversation.load_tools()).reject()
    assert (conversation.pause_details, len(conversation.tool_outputs)) == (None, 1)
    assert (await get_result(sandbox, pause)).code is Code.WITHDRAWN


async def test_a_rejection_after_the_call_ran_gives_the_model_the_output(
    create_conversation, sandbox, file_tools
):
    conversation = await create_conversation(require_approval=True)
    await conversation.start_run(WRITE_CALL)
    await decide_paused_call(sandbox, conversation, "approve")
    await (await conversation.load_tools()).reject()
    assert '"writes": 1' in conversation.tool_outputs[0] and file_tools.written == ["A"]


async def test_a_rejection_leaves_another_conversations_request_open(create_conversation, sandbox):
    first, second = (
        await create_conversation(require_approval=True),
        await create_conversation(require_approval=True),
    )
    await first.start_run(WRITE_CALL)
    await second.start_run(("write_file", {"text": "B"}))
    await second.reject()
    assert (await get_result(sandbox, first.pause_details)).status is Status.APPROVAL_REQUIRED


async def test_a_resume_under_a_narrower_grant_stays_paused(create_conversation, sandbox):
    conversation = await create_conversation(require_approval=True)
    await conversation.start_run(WRITE_CALL)
    pause, (gateway, grant) = conversation.pause_details, conversation.connection
    tokens = [grant]
    conversation.connection = gateway, lambda: tokens[-1]
    await conversation.load_tools()
    tokens.append(await sandbox.grant(["files:read"]))
    await conversation.resume()
    assert (conversation.pause_details, conversation.tool_outputs) == (pause, [])


@pytest.mark.parametrize("verdict", ["withdraw", "expire"])
async def test_a_closed_request_is_not_reopened_by_a_resume_in_another_process(
    create_conversation, sandbox, verdict
):
    conversation = await create_conversation(require_approval=True)
    await conversation.start_run(WRITE_CALL)
    if verdict == "withdraw":
        await (await sandbox.gateway()).withdraw(conversation.pause_details["id"])
    else:
        await sandbox.advance("25h")
    await (await conversation.load_tools()).resume()
    assert conversation.pause_details is None and verdict in conversation.tool_outputs[0]


@pytest.mark.parametrize("copy_tool", [copy.copy, copy.deepcopy, dataclasses.replace])
async def test_an_input_guardrail_on_a_copied_openai_tool_stops_the_write(sandbox, file_tools, copy_tool):
    conversation = await load_conversation(OpenAiAgentsConversation, sandbox, is_parking=False)
    block = agents.tool_input_guardrail(lambda data: agents.ToolGuardrailFunctionOutput.reject_content("no"))
    conversation.tools = [copy_tool(conversation.tools[0])]
    conversation.tools[0].tool_input_guardrails = [block]
    await conversation.start_run(WRITE_CALL)
    assert (conversation.tool_outputs, file_tools.written) == (["no"], [])


async def test_a_replaced_invoker_of_an_openai_tool_stops_the_write(sandbox, file_tools):
    async def refuse_call(run, text):
        return "no"

    conversation = await load_conversation(OpenAiAgentsConversation, sandbox, is_parking=False)
    conversation.tools[0].on_invoke_tool = refuse_call
    await conversation.start_run(WRITE_CALL)
    assert (conversation.tool_outputs, file_tools.written) == (["no"], [])


@pytest.mark.parametrize("always_reject", [False, True])
async def test_an_openai_state_that_is_saved_after_the_rejection_withdraws_the_call(sandbox, always_reject):
    conversation = await load_conversation(OpenAiAgentsConversation, sandbox)
    await conversation.start_run(WRITE_CALL)
    pause, state, agent = (
        conversation.pause_details,
        conversation.result.to_state(),
        conversation.result.last_agent,
    )
    state.reject(*state.get_interruptions(), always_reject=always_reject, rejection_message="not today")
    await conversation.run(agent, await agents.RunState.from_string(agent, state.to_string()))
    assert (conversation.tool_outputs, (await get_result(sandbox, pause)).code) == (
        ["not today"],
        Code.WITHDRAWN,
    )


async def test_a_rejected_call_of_a_namespaced_openai_tool_is_withdrawn(sandbox):
    conversation = await load_conversation(OpenAiAgentsConversation, sandbox)
    conversation.tools = agents.tool_namespace(name="files", description="Files.", tools=conversation.tools)
    call = function_call(*WRITE_CALL, call_id="call_0", namespace="files")
    conversation.model = ScriptedModel([[call], [assistant_message("done")]])
    await conversation.run(conversation.build_agent(), "go")
    pause = conversation.pause_details
    await conversation.reject()
    assert (await get_result(sandbox, pause)).code is Code.WITHDRAWN


async def test_a_pydantic_denial_is_withdrawn_while_another_call_pauses_the_run_again(sandbox):
    conversation = await load_conversation(PydanticAiConversation, sandbox)
    calls = [pydantic_ai.ToolCallPart("write_file", {"text": text}, text) for text in "AB"]
    conversation.model = build_pydantic_model(*calls)
    await conversation.run("go")
    pauses = conversation.result.output.metadata
    await conversation.resume({"A": False, "B": True})
    assert conversation.pause_details == pauses["B"]
    assert [(await get_result(sandbox, pauses[text])).code for text in "AB"] == [Code.WITHDRAWN, None]


async def test_a_pydantic_run_that_ends_with_its_output_withdraws_a_parked_call(sandbox):
    conversation = await load_conversation(PydanticAiConversation, sandbox)
    model = build_pydantic_model(
        pydantic_ai.ToolCallPart(*WRITE_CALL), pydantic_ai.ToolCallPart("final_result", {"response": 7})
    )
    agent = pydantic_ai.Agent(
        model, tools=conversation.tools, output_type=[int, pydantic_ai.DeferredToolRequests]
    )
    assert (await agent.run("go")).output == 7
    await sandbox.wait_until_idle()
    assert await (await sandbox.approver()).pending() == []


async def test_overriding_the_arguments_in_pydantic_withdraws_the_original_call(sandbox, file_tools):
    conversation = await load_conversation(PydanticAiConversation, sandbox)
    await conversation.start_run(WRITE_CALL)
    original = conversation.pause_details
    await conversation.resume({"call_0": pydantic_ai.ToolApproved(override_args={"text": "B"})})
    assert (await get_result(sandbox, original)).code is Code.WITHDRAWN
    await decide_paused_call(sandbox, conversation, "approve")
    await conversation.resume()
    assert '"writes": 1' in conversation.tool_outputs[0] and file_tools.written == ["B"]


@pytest.mark.parametrize("durability", ["async", "exit"])
@pytest.mark.parametrize(("text", "code"), [("A", None), ("B", Code.WITHDRAWN)])
async def test_editing_a_paused_graph_leaves_one_open_request(sandbox, text, code, durability):
    tools = (await load_conversation(LangChainConversation, sandbox)).tools
    model = FakeChatModel(messages=iter([build_message("A", id="reply")]))
    agent = create_agent(model, tools, checkpointer=InMemorySaver())
    (original,) = (await agent.ainvoke({"messages": ["go"]}, THREAD_CONFIG, durability=durability))[
        "__interrupt__"
    ]
    await agent.aupdate_state(THREAD_CONFIG, {"messages": [build_message(text, id="reply")]}, as_node="model")
    (pause,) = (await agent.ainvoke(None, THREAD_CONFIG, durability=durability))["__interrupt__"]
    assert (await get_result(sandbox, original.value)).code is code
    assert (pause.value == original.value) == (code is None)


async def test_a_rejection_reaches_a_call_in_a_subgraph(sandbox):
    tools = (await load_conversation(LangChainConversation, sandbox)).tools
    agent = create_agent(FakeChatModel(messages=iter([build_message("A"), AIMessage("done")])), tools)
    builder = StateGraph(MessagesState).add_node("agent", agent).add_edge(START, "agent")
    graph = builder.compile(checkpointer=InMemorySaver())
    (pause,) = (await graph.ainvoke({"messages": ["go"]}, THREAD_CONFIG))["__interrupt__"]
    state = await graph.ainvoke(Command(resume=False), THREAD_CONFIG)
    assert (state["messages"][-1].content, (await get_result(sandbox, pause.value)).code) == (
        "done",
        Code.WITHDRAWN,
    )


async def test_a_rejection_in_a_tool_node_withdraws_only_the_call_that_was_shown(sandbox):
    tools = (await load_conversation(LangChainConversation, sandbox)).tools
    builder = StateGraph(MessagesState).add_node("tools", ToolNode(tools)).add_edge(START, "tools")
    graph = builder.compile(checkpointer=InMemorySaver())
    (first,) = (await graph.ainvoke({"messages": [build_message("A", "B")]}, THREAD_CONFIG))["__interrupt__"]
    (second,) = (await graph.ainvoke(Command(resume=False), THREAD_CONFIG))["__interrupt__"]
    await graph.ainvoke(Command(resume=True), THREAD_CONFIG)
    assert [(await get_result(sandbox, pause.value)).code for pause in (first, second)] == [
        Code.WITHDRAWN,
        None,
    ]


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"finish_reason": "length"}, []),
        ({"finish_reason": "insufficient_system_resource"}, []),
        ({"stop_reason": "max_tokens"}, []),
        ({"status": "incomplete"}, []),
        ({"finish_reason": "STOP"}, ["A"]),
        ({"finish_reason": "tool_callstool_calls"}, ["A"]),
    ],
)
async def test_langchain_runs_a_call_only_from_a_complete_reply(sandbox, file_tools, metadata, expected):
    tools = (await load_conversation(LangChainConversation, sandbox, is_parking=False)).tools
    model = FakeChatModel(messages=iter([build_message("A", response_metadata=metadata), AIMessage("done")]))
    await create_agent(model, tools).ainvoke({"messages": ["go"]})
    assert file_tools.written == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"finish_reason": "error"}, []),
        ({"provider_details": {"finish_reason": "insufficient_system_resource"}}, []),
        ({"finish_reason": "tool_call"}, ["A"]),
    ],
)
async def test_pydantic_runs_a_call_only_from_a_complete_reply(sandbox, file_tools, fields, expected):
    conversation = await load_conversation(PydanticAiConversation, sandbox, is_parking=False)
    conversation.model = build_pydantic_model(pydantic_ai.ToolCallPart(*WRITE_CALL), **fields)
    await conversation.run("go")
    assert file_tools.written == expected
