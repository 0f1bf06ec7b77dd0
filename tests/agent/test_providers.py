"""Tests the adapters with the real SDKs against a mock server on loopback."""

import json

import anthropic
import openai
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gateline.agent import Agent, AnthropicModel, OpenAIModel, Stop
from gateline.core.aliases import build_aliases

NOTE_ALIAS = build_aliases(["desk.note"])["desk.note"]
THINKING_BLOCK = {"type": "thinking", "thinking": "hm", "signature": "signed"}


class MockProviderServer:
    def __init__(self, provider):
        self.provider, self.replies, self.requests, self.authorization_headers = provider, [], [], []

    async def handle_request(self, request):
        self.requests.append(await request.json())
        self.authorization_headers.append(request.headers.get("Authorization"))
        return self.replies.pop(0)

    def queue_error(self, status):
        error = {"error": {"type": "error", "message": "quoting the prompt"}}
        self.replies.append(web.json_response(error, status=status, headers={"retry-after-ms": "1"}))

    def queue_reply(self, text=None, arguments=None, *, truncated=False, **overrides):
        if self.provider == "openai":
            function = {"name": NOTE_ALIAS, "arguments": arguments}
            calls = None if arguments is None else [{"id": "x", "type": "function", "function": function}]
            message = {"role": "assistant", "content": text, "tool_calls": calls}
            choice = {"index": 0, "message": message, "finish_reason": "length" if truncated else "stop"}
            choice["finish_reason"] = overrides.get("finish_reason", choice["finish_reason"])
            message["refusal"] = overrides.get("refusal")
            body = {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
        else:
            blocks = [THINKING_BLOCK, {"type": "text", "text": text or ""}]
            if arguments:
                value = json.loads(arguments) if arguments.endswith("}") else arguments
                blocks.append({"type": "tool_use", "id": "x", "name": NOTE_ALIAS, "input": value})
            usage = {"input_tokens": 40, "cache_read_input_tokens": 60, "output_tokens": 10}
            body = {
                "content": blocks,
                "stop_reason": "max_tokens" if truncated else "end_turn",
                "usage": usage,
            }
            body["stop_reason"] = overrides.get("finish_reason", body["stop_reason"])
        self.replies.append(web.json_response(body))


@pytest.fixture(params=["openai", "anthropic"])
async def server(request):
    server, app = MockProviderServer(request.param), web.Application()
    app.router.add_post(
        "/v1/chat/completions" if request.param == "openai" else "/v1/messages", server.handle_request
    )
    async with TestServer(app, host="127.0.0.1") as test_server:
        server.url = str(test_server.make_url(""))
        if request.param == "openai":
            client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="test")
            server.agent = Agent(OpenAIModel("small", client=client))
        else:
            client = anthropic.AsyncAnthropic(base_url=server.url, api_key="test")
            server.agent = Agent(AnthropicModel("small", client=client))
        async with client:
            yield server


async def test_a_call_by_alias_runs_and_its_result_is_sent_to_the_model(sandbox, billing_tools, server):
    server.queue_reply(arguments='{"text": "hello"}')
    server.queue_reply("Done.")
    run = await sandbox.run(server.agent)
    assert (run.answer.unwrap_untrusted(), run.usage.tokens, billing_tools.executed) == (
        "Done.",
        220,
        [("note", "hello")],
    )
    request_body = server.requests[1]
    assert "desk.note" not in json.dumps(request_body) and request_body["max_tokens"] == 4096
    call_message, result_message = request_body["messages"][-2:]
    if server.provider == "openai":
        assert (
            result_message["tool_call_id"] == call_message["tool_calls"][0]["id"]
            and "<untrusted" in result_message["content"]
        )
    else:
        assert call_message["content"][0] == THINKING_BLOCK
        assert result_message["content"][0]["tool_use_id"] == call_message["content"][1]["id"]


async def test_a_rate_limit_is_retried_and_a_persistent_one_stops_the_run(sandbox, server):
    for _ in range(4):
        server.queue_error(429)
    server.queue_reply("Done.")
    run = await sandbox.run(server.agent)
    assert (run.stop, run.detail) == (Stop.MODEL_ERROR, "RateLimitError (HTTP 429)")
    assert ((await sandbox.resume(server.agent, run)).stop, len(server.requests)) == (Stop.COMPLETED, 5)


async def test_truncated_replies_and_malformed_calls_run_nothing_and_the_run_continues(
    sandbox, billing_tools, server
):
    server.queue_reply(arguments='{"text": "half"}', truncated=True)
    for arguments in ('{"text": "unclosed', '{"text": NaN}', '{"text": "\\ud800"}'):
        server.queue_reply(arguments=arguments)
    server.queue_reply("Sorry.")
    assert ((await sandbox.run(server.agent)).stop, billing_tools.executed) == (Stop.COMPLETED, [])
    history = json.dumps(server.requests[-1])
    assert "cut off" in history and "not a JSON object" in history


@pytest.mark.parametrize("finish_reason", ["error", "insufficient_system_resource", "pause_turn", None])
async def test_a_reply_with_an_unknown_finish_reason_is_not_acted_on(
    sandbox, billing_tools, server, finish_reason
):
    server.queue_reply(arguments='{"text": "half"}', finish_reason=finish_reason)
    server.queue_reply("The total is", finish_reason=finish_reason)
    server.queue_reply("Done.")
    run = await sandbox.run(server.agent)
    assert (run.stop, billing_tools.executed) == (Stop.MODEL_ERROR, [])
    assert (await sandbox.resume(server.agent, run)).stop is Stop.MODEL_ERROR
    assert (await sandbox.resume(server.agent, run)).answer.unwrap_untrusted() == "Done."


async def test_a_reply_that_lacks_its_announced_tool_call_is_not_an_answer(sandbox, server):
    server.queue_reply(
        "I will pay it", finish_reason="tool_calls" if server.provider == "openai" else "tool_use"
    )
    assert (await sandbox.run(server.agent)).stop is Stop.MODEL_ERROR


async def test_a_tool_call_ended_by_a_stop_sequence_does_not_run(sandbox, billing_tools, server):
    server.queue_reply(arguments='{"text": "half"}', finish_reason="stop_sequence")
    server.queue_reply("Done.", finish_reason="stop_sequence")
    assert ((await sandbox.run(server.agent)).stop, billing_tools.executed) == (Stop.COMPLETED, [])


async def test_a_refusal_by_the_model_does_not_complete_the_run(sandbox, server):
    server.queue_reply(
        refusal="I cannot help.", finish_reason="stop" if server.provider == "openai" else "refusal"
    )
    assert (await sandbox.run(server.agent)).stop is Stop.MODEL_ERROR


@pytest.mark.parametrize("body", ['{"choices": [{"mess', "{}", '{"choices": [], "content": null}'])
async def test_a_malformed_response_stops_the_run(sandbox, server, body):
    server.replies.append(web.Response(text=body, content_type="application/json"))
    assert (await sandbox.run(server.agent)).stop is Stop.MODEL_ERROR


@pytest.mark.parametrize("server", ["openai"], indirect=True)
async def test_the_key_in_the_environment_is_not_sent_to_another_server(sandbox, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")
    server.queue_reply("Done.")
    await sandbox.run(Agent(OpenAIModel("small", base_url=f"{server.url}/v1")))
    assert server.authorization_headers == ["Bearer none"]
