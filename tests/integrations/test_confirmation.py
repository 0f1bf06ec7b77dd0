"""Each harness offers a confirmation through its own means, and nothing else confirms."""

import agents
import httpx2
import pydantic_ai
import pytest
from langgraph.types import Command
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client

from gateline import Code, ConfigError, Status
from gateline.agent import Agent, ScriptedModel, Stop, ToolCall, replay_run
from gateline.integrations.frameworks import openai_agents
from gateline.integrations.mcp import McpServer
from gateline.testing import Sandbox
from tests.integrations.frameworks.conftest import disable_tracing  # noqa: F401
from tests.integrations.frameworks.conversations import (
    WRITE_CALL,
    LangChainConversation,
    OpenAiAgentsConversation,
    PydanticAiConversation,
    decide_paused_call,
)
from tests.integrations.http.support import build_auth_headers, serve_http_api
from tests.mcp_support.file_tools import RecordingFileTools
from tests.mcp_support.servers import TOKEN, serve_over_http

POLICY = """package gateline

decision := {"effect": "REQUIRE_APPROVAL", "confirmation": true, "approvers": count_needed}

count_needed := object.get(input.context, "n", 0)
"""
ACCEPT = types.ElicitResult(action="accept", content={"confirm": True})


@pytest.fixture
async def sandbox():
    async with Sandbox(RecordingFileTools().registry, POLICY) as sandbox:
        sandbox.token = await sandbox.grant(on_behalf_of="dana")
        yield sandbox


async def count_starts(sandbox):
    await sandbox.wait_until_idle()
    return sum(event["type"] == "started" for event in await sandbox.read_journal())


async def call_over_mcp(server, mode, answer):
    prompts = []

    async def answer_elicitation(context, params):
        prompts.append(params.message)
        return answer

    async with Client(server, mode=mode, elicitation_callback=answer and answer_elicitation) as client:
        return await client.call_tool("write_file", {"text": "A\nreason: none"}), prompts


@pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
@pytest.mark.parametrize(
    ("answer", "expected_status"),
    [
        (ACCEPT, Status.OK),
        (types.ElicitResult(action="accept", content={"confirm": False}), Status.DENIED),
        (types.ElicitResult(action="decline"), Status.DENIED),
        (types.ElicitResult(action="cancel"), Status.APPROVAL_REQUIRED),
        (None, Status.APPROVAL_REQUIRED),
    ],
)
async def test_mcp_asks_by_elicitation_or_leaves_the_call_parked(sandbox, mode, answer, expected_status):
    server = McpServer(await sandbox.gateway(), sandbox.token)
    response, prompts = await call_over_mcp(server.server, mode, answer)
    fields = response.meta["gateline/result"]
    assert (fields["status"], fields["replayed"]) == (expected_status, False)
    assert len(prompts) == bool(answer)
    assert all('"text": "A\\nreason: none"' in prompt for prompt in prompts)
    assert await count_starts(sandbox) == (expected_status is Status.OK)


@pytest.mark.parametrize("mode", ["legacy", "2026-07-28"])
async def test_mcp_asks_over_http(sandbox, mode):
    async with (
        serve_over_http(McpServer(await sandbox.gateway(), sandbox.token)) as url,
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60) as http,
    ):
        response, _ = await call_over_mcp(streamable_http_client(url, http_client=http), mode, ACCEPT)
    assert (response.is_error, await count_starts(sandbox)) == (False, 1)


class ConfirmingLangChain(LangChainConversation):
    async def confirm(self, digest):
        await self.run(Command(resume=digest))


class ConfirmingPydanticAi(PydanticAiConversation):
    async def confirm(self, digest):
        history = pydantic_ai.ModelMessagesTypeAdapter.validate_json(self.result.all_messages_json())
        results = pydantic_ai.DeferredToolResults(
            approvals={"call_0": True}, metadata={"call_0": {"confirm": digest}}
        )
        await self.run(message_history=history, deferred_tool_results=results)


class ConfirmingOpenAiAgents(OpenAiAgentsConversation):
    async def confirm(self, digest, *, approve_confirms=True):
        self.tools = await openai_agents.governed_tools(*self.connection, approve_confirms=approve_confirms)
        agent = self.build_agent()
        state = await agents.RunState.from_string(agent, self.result.to_state().to_string())
        state.approve(*state.get_interruptions())
        await self.run(agent, state)


FRAMEWORKS = [ConfirmingLangChain, ConfirmingPydanticAi, ConfirmingOpenAiAgents]


async def start_conversation(framework, sandbox, context=None):
    conversation = await framework(await sandbox.gateway(), sandbox.token, context).load_tools()
    await conversation.start_run(WRITE_CALL)
    return conversation


@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_a_framework_relays_a_confirmation(sandbox, framework):
    conversation = await start_conversation(framework, sandbox)
    request = conversation.pause_details["confirmation"]
    assert (request["arguments"]["text"], await count_starts(sandbox)) == ("A", 0)
    await conversation.confirm(request["digest"])
    assert (conversation.pause_details, await count_starts(sandbox)) == (None, 1)
    assert conversation.tool_outputs[-1].startswith("OK")


@pytest.mark.parametrize("framework", FRAMEWORKS)
async def test_rejecting_in_a_framework_declines(sandbox, framework):
    conversation = await start_conversation(framework, sandbox)
    call_id = conversation.pause_details["id"]
    await conversation.reject()
    assert (await (await sandbox.gateway()).wait(call_id, timeout=0)).code is Code.CONFIRMATION_DECLINED


@pytest.mark.parametrize("framework", FRAMEWORKS[:2])
async def test_only_the_digest_confirms_and_the_run_pauses_again_for_approvers(sandbox, framework):
    conversation = await start_conversation(framework, sandbox, {"n": 1})
    await conversation.resume()
    await conversation.confirm("0" * 64)
    await conversation.confirm(conversation.pause_details["confirmation"]["digest"])
    assert "confirmation" not in conversation.pause_details
    await decide_paused_call(sandbox, conversation, "approve")
    await conversation.resume()
    assert (conversation.pause_details, await count_starts(sandbox)) == (None, 1)


async def test_approving_an_interruption_does_not_confirm_by_default(sandbox):
    conversation = await start_conversation(ConfirmingOpenAiAgents, sandbox)
    await conversation.confirm(None, approve_confirms=False)
    assert await count_starts(sandbox) == 0


async def run_agent(sandbox, confirmer=None, **options):
    agent = Agent(ScriptedModel([ToolCall("write_file", {"text": "A"}), "Done."]), confirmer=confirmer)
    return agent, await agent.run(
        await sandbox.gateway(), "Write.", grant=sandbox.token, as_of="now", **options
    )


@pytest.mark.parametrize(("answer", "expected_code"), [(True, None), (False, Code.CONFIRMATION_DECLINED)])
async def test_the_loop_asks_its_confirmer_and_the_run_replays(sandbox, answer, expected_code):
    _, run = await run_agent(sandbox, lambda run, request: answer)
    assert (run.stop, run.actions[0].result.code) == (Stop.COMPLETED, expected_code)
    replay = await replay_run(run, Sandbox(RecordingFileTools().registry, POLICY))
    assert (replay.checked, replay.differences) == (1, [])


async def test_the_loop_stops_for_a_confirmation_and_then_for_approvers(sandbox):
    agent, run = await run_agent(sandbox, context={"n": 1}, wait=None)
    assert run.stop is Stop.CONFIRMATION
    gateway, parked = await sandbox.gateway(), run.unconfirmed_result
    await gateway.confirm_call(parked, grant=sandbox.token)
    assert (await agent.resume(gateway, run.id, grant=sandbox.token, wait=0)).stop is Stop.APPROVAL
    await sandbox.approve(parked)
    assert (await agent.resume(gateway, run.id, grant=sandbox.token)).stop is Stop.COMPLETED


async def test_a_confirmer_that_returns_text_confirms_nothing(sandbox):
    with pytest.raises(ConfigError, match="`confirmer` returned str"):
        await run_agent(sandbox, lambda run, request: "no")
    assert await count_starts(sandbox) == 0


async def test_http_binds_the_answer_to_the_digest(sandbox):
    headers = build_auth_headers(sandbox.load_credential("harness")) | {"Idempotency-Key": "1"}
    async with (
        serve_http_api(sandbox) as url,
        httpx2.AsyncClient(base_url=url, headers=headers, timeout=60, trust_env=False) as http,
    ):
        proposal = {"grant": sandbox.token, "tool": "write_file", "arguments": {"text": "A"}}
        parked = (await http.post("/v1/calls", json=proposal)).json()
        path = f"/v1/calls/{parked['id']}/confirm"
        answer = {"grant": sandbox.token, "digest": parked["confirmation"]["digest"], "accept": True}
        for change, expected_status in (
            ({"digest": "0" * 64}, 409),
            ({"grant": await sandbox.grant(on_behalf_of="erin")}, 409),
            ({"accept": "no"}, 422),
        ):
            assert (await http.post(path, json=answer | change)).status_code == expected_status
        assert await count_starts(sandbox) == 0
        assert (await http.post(path, json=answer)).json()["status"] == "OK"
