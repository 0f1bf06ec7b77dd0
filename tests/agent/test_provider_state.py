"""What a provider put in a reply returns to it unchanged, and what it would reject is never sent."""

import base64
import json

from aiohttp import web

from gateline import ToolAnnotations, ToolRegistry
from gateline.agent import Agent, Stop, load_run
from gateline.auditor import erase
from gateline.testing import Sandbox
from tests.agent.test_providers import NOTE_ALIAS, THINKING_BLOCK, server  # noqa: F401

IMAGE_TEXT = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(30_000)).decode()


def create_image_registry():
    """One READ whose schema has no `type` and a top-level `oneOf`, and whose output is MCP's."""
    registry = ToolRegistry()
    blocks = [
        {"type": "image", "mimeType": "image/png", "data": IMAGE_TEXT},
        {"type": "image", "mimeType": "image/png", "data": "bm90IGFuIGltYWdl"},
        {"type": "audio", "mimeType": "audio/wav", "data": "UklGRg=="},
    ]
    registry.register(
        "desk.note",
        "Take a screenshot.",
        {"oneOf": [{"properties": {"text": {"type": "string"}}}]},
        {},
        lambda arguments: {"content": blocks},
        annotations=ToolAnnotations(read_only=True),
        capability_manifest={"capability": "screen"},
    )
    return registry


async def test_reasoning_and_call_ids_return_unchanged_and_in_order_after_a_resume(sandbox, server):  # noqa: F811
    if server.provider == "anthropic":
        calls = [
            {"type": "tool_use", "id": f"toolu_{text}", "name": NOTE_ALIAS, "input": {"text": text}}
            for text in "ab"
        ]
        redacted, text = {"type": "redacted_thinking", "data": "opaque"}, {"type": "text", "text": "Next."}
        message = {"role": "assistant", "content": [THINKING_BLOCK, calls[0], redacted, text, calls[1]]}
        body = message | {"stop_reason": "tool_use", "usage": {"input_tokens": 1, "output_tokens": 1}}
    else:
        calls = [
            {
                "id": f"call_{text}",
                "type": "function",
                "function": {"name": NOTE_ALIAS, "arguments": json.dumps({"text": text})},
            }
            for text in "ab"
        ]
        calls[0]["extra_content"] = {"google": {"thought_signature": "signed"}}
        message = {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": calls}
        body = {"choices": [{"message": message, "finish_reason": "tool_calls"}]}
    server.replies.append(web.json_response(body))
    server.queue_error(400)
    server.queue_reply("Done.")
    run = await sandbox.run(server.agent)
    assert (await sandbox.resume(server.agent, run)).stop is Stop.COMPLETED
    assert server.requests[1] == server.requests[2]
    messages = server.requests[2]["messages"]
    results = json.dumps(messages[messages.index(message) + 1 :])
    assert all(call["id"] in results for call in calls)


async def test_providers_error_is_kept_until_the_run_is_erased(sandbox, server):  # noqa: F811
    server.queue_reply(arguments='{"text": "hello"}')
    server.queue_error(400)
    run = await sandbox.run(server.agent)
    assert (run.detail, "quoting the prompt" in run.cause.unwrap_untrusted()) == (
        "BadRequestError (HTTP 400)",
        True,
    )
    await sandbox.wait_until_idle()
    await erase(sandbox.operator, "acme", calls=[run.actions[0].id])
    erased_run = await load_run(await sandbox.gateway(), run.id)
    assert (erased_run.detail, erased_run.cause) == (run.detail, None)


async def test_long_reply_limit_is_accepted(sandbox, server):  # noqa: F811
    server.queue_reply("Done.")
    assert (await sandbox.run(Agent(server.agent.model, reply_tokens=32_000))).stop is Stop.COMPLETED


async def test_thinking_is_dropped_once_trimming_changes_its_prefix(sandbox, server):  # noqa: F811
    for number in range(12):
        server.queue_reply(arguments=json.dumps({"text": f"{number} " * 200}))
    server.queue_reply("Done.")
    await sandbox.run(Agent(server.agent.model, context_tokens=2500))
    is_trimmed = ["no longer fit" in json.dumps(request) for request in server.requests]
    first_trimmed = is_trimmed.index(True)
    assert "signed" not in json.dumps(server.requests[first_trimmed])
    if server.provider == "anthropic":
        assert json.dumps(server.requests[first_trimmed - 1]).count("signed") == first_trimmed - 1 > 0


async def test_schema_and_image_are_sent_in_a_form_that_the_provider_takes(server):  # noqa: F811
    server.queue_reply(arguments='{"text": "a"}')
    server.queue_reply("Done.")
    async with Sandbox(create_image_registry()) as sandbox:
        await server.agent.run(await sandbox.gateway(), "Look.", grant=await sandbox.grant(), as_of="now")
    (tool,), result = server.requests[1]["tools"], server.requests[1]["messages"][-1]["content"]
    schema = tool["input_schema"] if server.provider == "anthropic" else tool["function"]["parameters"]
    assert (schema["type"], list(schema["properties"]), "oneOf" in schema) == ("object", ["text"], False)
    if server.provider == "anthropic":
        text, image = result[0]["content"]
        assert image["source"] == {"type": "base64", "media_type": "image/png", "data": IMAGE_TEXT}
        result = text["text"]
    assert "30,008 bytes" in result
    assert len(result) < 500


async def test_oversized_arguments_are_answered_with_the_limit(sandbox, server):  # noqa: F811
    server.queue_reply(arguments='{"text": %s}' % ("[" * 195 + "]" * 195))
    server.queue_reply("Done.")
    await sandbox.run(server.agent)
    assert "levels deep; the limit is 64" in json.dumps(server.requests[1]["messages"][-1])
