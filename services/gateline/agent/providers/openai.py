"""OpenAI, or any server with its Chat Completions API."""

from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from gateline.agent.model import Message, ModelError, Reply, Request, ToolCall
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
from gateline.core.errors import ConfigError
from gateline.core.model_schema import to_model_schema

if TYPE_CHECKING:
    from openai import AsyncOpenAI


class OpenAIModel:
    provider = "openai"

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: AsyncOpenAI | None = None,
        **options: Any,
    ) -> None:
        """`options`, such as `temperature`, are sent in every request. `client` sets retries and timeouts."""
        self.name, self._options, self._sdk = name, options, import_sdk("openai")
        try:
            # OPENAI_API_KEY is for OpenAI, and must not be sent to a custom `base_url`.
            key = api_key or ("none" if base_url else None)
            self._client: Any = client or bypass_proxy_for_loopback(
                self._sdk, self._sdk.AsyncOpenAI(base_url=base_url, api_key=key)
            )
        except self._sdk.OpenAIError:
            raise ConfigError("pass `api_key` or `base_url`, or set OPENAI_API_KEY") from None
        # OpenAI's newer models reject `max_tokens`, and many other servers ignore `max_completion_tokens`.
        is_official_api = self._client.base_url.host.endswith((".openai.com", ".azure.com"))
        self._max_tokens_parameter = "max_completion_tokens" if is_official_api else "max_tokens"

    async def complete(self, request: Request) -> Reply:
        body: dict[str, Any] = {
            "model": self.name,
            "messages": [
                {"role": "system", "content": request.system},
                *map(_to_chat_message, restore_call_ids(request.messages, self.provider)),
            ],
        }
        if not self._options.keys() & {"max_tokens", "max_completion_tokens"}:
            body[self._max_tokens_parameter] = request.max_tokens
        if request.tools:
            body["tools"] = [
                _to_function_object(
                    tool.name, description=tool.description, parameters=to_model_schema(tool.input_schema)
                )
                for tool in request.tools
            ]
        names_by_alias = map_aliases_to_names(request)
        with translate_sdk_errors(self._sdk.OpenAIError, self._client.api_key):
            create = self._client.chat.completions.with_raw_response.create
            response = await create(**sanitize_body(body) | self._options)
            completion = response.parse()
            choice, usage = completion.choices[0], completion.usage
            if choice.message.refusal:
                raise ModelError("the model refused to reply")
            functions = [call.function for call in choice.message.tool_calls or ()]
            calls = [
                ToolCall(names_by_alias.get(function.name, str(function.name)), function.arguments or {})
                for function in functions
            ]
            return Reply(
                str(choice.message.content or ""),
                invalidate_inexact_calls(calls, response.content),
                int((usage and usage.prompt_tokens) or 0),
                int((usage and usage.completion_tokens) or 0),
                truncated=is_truncated(choice.finish_reason, has_calls=bool(functions)),
                state={self.provider: _extract_state(choice.message)},
            )


def _extract_state(message: Any) -> dict[str, Any]:
    """The call ids, and the fields that a server adds, such as `reasoning_content` or a thought signature."""

    def get_extra_fields(part: Any) -> dict[str, Any]:
        return {name: value for name, value in (part.model_extra or {}).items() if value is not None}

    calls = message.tool_calls or ()
    return {
        "message": get_extra_fields(message),
        "ids": [call.id for call in calls],
        "calls": [get_extra_fields(call) for call in calls],
        "functions": [get_extra_fields(call.function) for call in calls],
    }


def _to_function_object(name: str, **fields: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": get_tool_alias(name), **fields}}


def _to_chat_message(message: Message) -> dict[str, Any]:
    if message.role == "tool":
        return {"role": "tool", "tool_call_id": message.call_id, "content": message.text}
    state = get_provider_state(message, OpenAIModel.provider) or {}
    extra_fields: dict[str, Any] = state.get("message", {})
    if not message.calls:
        return extra_fields | {"role": message.role, "content": message.text or NO_TEXT}
    calls = [
        (call_fields or {})
        | {"id": call.id}
        | _to_function_object(call.tool, **(function_fields or {}), arguments=call.arguments_json)
        for call, call_fields, function_fields in zip_longest(
            message.calls, state.get("calls", ()), state.get("functions", ())
        )
    ]
    return extra_fields | {"role": "assistant", "content": message.text or None, "tool_calls": calls}
