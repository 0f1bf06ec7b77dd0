"""Anthropic's Messages API."""

import hashlib
import json
from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING, Any

from gateline.agent.model import Message, Reply, Request, ToolCall
from gateline.agent.providers.common import (
    NO_TEXT,
    bypass_proxy_for_loopback,
    get_provider_state,
    get_tool_alias,
    import_sdk,
    invalidate_inexact_calls,
    is_truncated,
    map_aliases_to_names,
    restore_call_ids,
    sanitize_body,
    translate_sdk_errors,
)
from gateline.core.model_schema import to_model_schema

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

_MIN_TOKENS_PER_SECOND = 20


class AnthropicModel:
    provider = "anthropic"

    def __init__(self, name: str, *, client: AsyncAnthropic | None = None, **options: Any) -> None:
        """`options`, such as `thinking`, are added to every request. `client` sets key, URL and retries."""
        self.name, self._options, self._sdk = name, options, import_sdk("anthropic")
        self._client: Any = client or bypass_proxy_for_loopback(self._sdk, self._sdk.AsyncAnthropic())

    async def complete(self, request: Request) -> Reply:
        body: dict[str, Any] = {"model": self.name, "system": request.system}
        if request.tools:
            body["tools"] = [
                {
                    "name": get_tool_alias(tool.name),
                    "description": tool.description,
                    "input_schema": to_model_schema(tool.input_schema),
                }
                for tool in request.tools
            ]
        body["messages"], prefix_digest = _build_turns(
            restore_call_ids(request.messages, self.provider), body
        )
        body["max_tokens"] = max_tokens = self._options.get("max_tokens", request.max_tokens)
        names_by_alias = map_aliases_to_names(request)
        with translate_sdk_errors(self._sdk.AnthropicError, self._client.api_key):
            response = await self._client.messages.with_raw_response.create(
                **sanitize_body(body) | self._get_timeout_option(max_tokens) | self._options
            )
            message = await response.parse()
            blocks, usage = message.content, message.usage
            cached_tokens = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
            calls = [
                ToolCall(names_by_alias.get(block.name, str(block.name)), block.input)
                for block in blocks
                if block.type == "tool_use"
            ]
            # A call's arguments are stored with its action, so they are left out here.
            layout = [
                {
                    name: value
                    for name, value in block.to_dict(warnings=False).items()
                    if (block.type, name) != ("tool_use", "input")
                }
                for block in blocks
            ]
            ids = [block.id for block in blocks if block.type == "tool_use"]
            return Reply(
                "".join(block.text for block in blocks if block.type == "text"),
                invalidate_inexact_calls(calls, await response.read()),
                int(usage.input_tokens + cached_tokens),
                int(usage.output_tokens),
                truncated=is_truncated(message.stop_reason, has_calls=bool(calls)),
                state={self.provider: {"blocks": layout, "ids": ids, "prefix": prefix_digest}},
            )

    def _get_timeout_option(self, max_tokens: int) -> dict[str, float]:
        """With its default timeout, the SDK refuses a request that could take over ten minutes."""
        if self._client.timeout != self._sdk.DEFAULT_TIMEOUT:
            return {}
        return {"timeout": max(self._sdk.DEFAULT_TIMEOUT.read, max_tokens / _MIN_TOKENS_PER_SECOND)}


def _build_turns(messages: Iterable[Message], preamble: dict[str, Any]) -> tuple[list[dict[str, Any]], str]:
    """Return the turns, and a digest of them and `preamble`: the prefix that the reply's thinking signs."""
    turns: list[dict[str, Any]] = []
    prefix_hash = hashlib.sha256(json.dumps(preamble).encode())
    for role, group in groupby(
        messages, lambda message: "assistant" if message.role == "assistant" else "user"
    ):
        digest = prefix_hash.hexdigest()
        turn = {
            "role": role,
            "content": [block for message in group for block in _to_content_blocks(message, digest)],
        }
        prefix_hash.update(json.dumps(turn).encode())
        turns.append(turn)
    return turns, prefix_hash.hexdigest()


def _to_content_blocks(message: Message, prefix_digest: str) -> list[dict[str, Any]]:
    if message.role == "tool":
        images = [
            {
                "type": "image",
                "source": {"type": "base64", "media_type": image.media_type, "data": image.base64},
            }
            for image in message.images
        ]
        content = [{"type": "text", "text": message.text}, *images] if images else message.text
        result_fields = {"tool_use_id": message.call_id, "content": content, "is_error": message.failed}
        return [{"type": "tool_result", **result_fields}]
    calls = (
        {"id": call.id, "name": get_tool_alias(call.tool), "input": call.arguments} for call in message.calls
    )
    if state := get_provider_state(message, AnthropicModel.provider):
        # A signature is invalid once its prefix has changed, as it has after earlier steps are trimmed.
        is_signature_valid = state["prefix"] == prefix_digest
        layout = [block for block in state["blocks"] if is_signature_valid or not _is_thinking(block)]
    else:
        thinking_blocks = message.state if isinstance(message.state, list) else []  # As 0.1.0 stored them.
        layout = [
            *thinking_blocks,
            {"type": "text", "text": message.text},
            *({"type": "tool_use"} for _ in message.calls),
        ]
    blocks = [
        block | next(calls) if block["type"] == "tool_use" else block
        for block in layout
        if block["type"] != "text" or block["text"].strip()
    ]
    return [{"type": "text", "text": NO_TEXT}] if all(map(_is_thinking, blocks)) else blocks


def _is_thinking(block: dict[str, Any]) -> bool:
    return str(block["type"]).endswith("thinking")
