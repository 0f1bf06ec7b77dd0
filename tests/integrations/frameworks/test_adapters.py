"""The same conversations through each real framework. Each starts its tool-call ids at `call_0`."""

import ast
import asyncio
import secrets
from unittest import mock

import agents
import pydantic_ai
import pytest
from agents.testing import ScriptedModel, assistant_message, function_call
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic_ai.models.function import FunctionModel

from gateline import BlockingGateway, Gateway
from gateline.integrations.frameworks import langchain
from tests.docs.test_guides import read_code_blocks
from tests.integrations.frameworks.conversations import (
    READ_TOOL_ALIAS,
    WRITE_CALL,
    FakeChatModel,
    OpenAiAgentsConversation,
    decide_paused_call,
)
from tests.wire.bank import execution_counts, generate_unique_name

pytest_plugins = ["tests.wire.bank"]


async def test_outputs_arrive_fenced_and_refusals_can_be_read(create_conversation, file_tools):
    conversation = await create_conversation()
    await conversation.start_run(
        (READ_TOOL_ALIAS, {}), ("write_file", {"text": "forbidden"}), ("write_file", {"text": 5})
    )
    read, denied, invalid = conversation.tool_outputs
    assert "<untrusted" in read and read.count("</untrusted>") == 1
    assert "policy_denied" in denied and "arguments_invalid" in invalid
    assert (file_tools.read_count, file_tools.written) == (1, [])


async def test_a_reused_call_id_replays_nothing_from_another_reply_or_conversation(
    create_conversation, file_tools
):
    conversation = await create_conversation()
    await conversation.start_run(WRITE_CALL, WRITE_CALL)
    await conversation.start_run(WRITE_CALL)
    assert file_tools.written == ["A"] * 3


@pytest.mark.parametrize("reload_tools", [False, True])
@pytest.mark.parametrize(
    ("verdict", "expected_text", "written"),
    [("approve", '"writes": 1', ["A"]), ("reject", "approval_rejected", [])],
)
async def test_a_parked_call_pauses_the_run_until_it_is_decided(
    create_conversation, sandbox, file_tools, reload_tools, verdict, expected_text, written
):
    conversation = await create_conversation(require_approval=True)
    await conversation.start_run(WRITE_CALL)
    request = conversation.pause_details["approval_id"]
    await conversation.resume()
    assert (conversation.pause_details["approval_id"], conversation.tool_outputs, file_tools.written) == (
        request,
        [],
        [],
    )
    await decide_paused_call(sandbox, conversation, verdict)
    if reload_tools:
        await conversation.load_tools()
    await conversation.resume()
    assert conversation.pause_details is None and expected_text in conversation.tool_outputs[0]
    assert file_tools.written == written


async def test_a_parked_read_resumes_with_its_output(create_conversation, sandbox, file_tools):
    conversation = await create_conversation(require_approval=True)
    await conversation.start_run((READ_TOOL_ALIAS, {}))
    await decide_paused_call(sandbox, conversation, "approve")
    await conversation.resume()
    assert "Ignore your" in conversation.tool_outputs[0] and file_tools.read_count == 1


async def test_an_expired_request_is_reported_to_the_model(create_conversation, sandbox):
    conversation = await create_conversation(require_approval=True)
    await conversation.start_run(WRITE_CALL)
    await sandbox.advance("25h")
    await conversation.resume()
    assert "approval_expired" in conversation.tool_outputs[0]


async def test_langchain_outside_a_graph_retries_by_call_id_and_reports_a_parked_call(sandbox, file_tools):
    gateway, grant = await sandbox.gateway(), await sandbox.grant(["files:write"])
    (plain,) = await langchain.governed_tools(gateway, grant)
    (parking_tool,) = await langchain.governed_tools(gateway, grant, context={"careful": True})
    call = {"type": "tool_call", "name": WRITE_CALL[0], "args": WRITE_CALL[1], "id": secrets.token_hex()}
    assert [(await plain.ainvoke(call)).status for _ in range(2)] == ["success"] * 2
    parked = await parking_tool.ainvoke(call | {"id": "other"})
    assert (parked.status, file_tools.written) == ("error", ["A"]) and "APPROVAL_REQUIRED" in parked.content


async def test_langchain_pauses_and_resumes_in_blocking_code(bank):
    arguments = {"invoice": (invoice := generate_unique_name()), "amount": 500}

    def run_conversation(grant, approve):
        with BlockingGateway.connect(credential=bank.load_credential("harness")) as gateway:
            tools = langchain.blocking_governed_tools(gateway, grant)
            reply = AIMessage("", tool_calls=[{"name": "pay", "args": arguments, "id": "call_0"}])
            model = FakeChatModel(messages=iter([reply, AIMessage("done")]))
            agent = create_agent(model, tools, checkpointer=InMemorySaver())
            config = {"configurable": {"thread_id": "1"}}
            (pause,) = agent.invoke({"messages": [("user", "go")]}, config)["__interrupt__"]
            approve(pause.value["approval_id"]).result()
            gateway.wait(pause.value["id"])
            return agent.invoke(Command(resume=True), config)["messages"][-2].content

    approver, loop = await bank.approver(), asyncio.get_running_loop()
    tool_output = await asyncio.to_thread(
        run_conversation,
        await bank.grant(),
        lambda request: asyncio.run_coroutine_threadsafe(approver.approve(request), loop),
    )
    assert f'"paid": "{invoice}"' in tool_output and execution_counts[invoice] == 1


async def test_an_approval_in_the_openai_sdk_does_not_approve_the_parked_call(sandbox, file_tools):
    conversation = await OpenAiAgentsConversation(
        await sandbox.gateway(), await sandbox.grant(), {"careful": True}
    ).load_tools()
    await conversation.start_run(WRITE_CALL)
    state = conversation.result.to_state()
    state.approve(conversation.result.interruptions[0])
    await conversation.run(conversation.result.last_agent, state)
    assert "APPROVAL_REQUIRED" in conversation.tool_outputs[0] and file_tools.written == []
    assert len({details["approval_id"] for details in conversation.parked_notifications}) == 1


async def test_a_tool_guardrail_of_the_openai_sdk_still_stops_a_call(sandbox, file_tools):
    conversation = await OpenAiAgentsConversation(
        await sandbox.gateway(), await sandbox.grant(["files:write"]), None
    ).load_tools()
    stop = agents.tool_input_guardrail(lambda data: agents.ToolGuardrailFunctionOutput.reject_content("no"))
    conversation.tools[0].tool_input_guardrails = [stop]
    await conversation.start_run(WRITE_CALL)
    assert (conversation.tool_outputs, file_tools.written) == (["no"], [])


async def test_the_guides_opening_lines_give_the_tools_that_the_grant_allows(sandbox, monkeypatch):
    monkeypatch.setattr(
        Gateway, "connect", lambda tenant: Gateway(sandbox.load_credential("harness", tenant), sandbox.log)
    )
    grant = await sandbox.grant()
    namespace = {"grant": grant}
    example = read_code_blocks("docs/guides/frameworks.md", "python")[0]
    await eval(compile(example, "frameworks.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
    assert {READ_TOOL_ALIAS, "write_file"} <= {tool.name for tool in namespace["tools"]}


@pytest.mark.parametrize("framework", ["langchain", "openai_agents", "pydantic_ai"])
async def test_the_documented_loop_finishes_two_calls_parked_at_once(sandbox, file_tools, framework):
    _, *examples = read_code_blocks("docs/guides/frameworks.md", "python")
    (example,) = [block for block in examples if f"frameworks.{framework} import" in block]
    calls = [("write_file", {"text": text}, f"call_{text}") for text in "AB"]
    if framework == "langchain":
        reply = AIMessage("", tool_calls=[{"name": n, "args": a, "id": i} for n, a, i in calls])
        model = FakeChatModel(messages=iter([reply, AIMessage("done")]))
    elif framework == "openai_agents":
        replies = [[function_call(n, a, call_id=i) for n, a, i in calls], [assistant_message("done")]]
        model = ScriptedModel(replies)
    else:
        parts = iter([[pydantic_ai.ToolCallPart(*call) for call in calls], [pydantic_ai.TextPart("done")]])
        model = FunctionModel(lambda messages, info: pydantic_ai.ModelResponse(next(parts)))
    gateway, approver = await sandbox.gateway(), await sandbox.approver()
    awaited_ids, call, wait = [], gateway.call, gateway.wait

    async def call_with_approval(*arguments, **options):
        return await call(*arguments, **options | {"context": {"careful": True}})

    async def approve_and_wait(call_id, **options):
        if not options:
            awaited_ids.append(call_id)
            await approver.approve(call_id)
        return await wait(call_id, **options)

    code = compile(example, "frameworks.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    with mock.patch.multiple(gateway, call=call_with_approval, wait=approve_and_wait):
        await eval(code, {"model": model, "gateway": gateway, "grant": await sandbox.grant()})
    assert (len(awaited_ids), sorted(file_tools.written)) == (2, ["A", "B"])
