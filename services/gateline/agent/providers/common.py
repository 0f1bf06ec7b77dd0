"""Request and response handling shared by the provider adapters."""

import importlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from gateline.agent.model import Message, ModelError, Request, ToolCall
from gateline.core.addresses import is_loopback_url
from gateline.core.aliases import build_aliases
from gateline.core.errors import ConfigError
from gateline.core.finish_reasons import classify_reply
from gateline.core.strict_json import find_inexact_value

NO_TEXT = "(no text)"
"""A placeholder, because providers reject empty messages."""
_MAX_CAUSE_LENGTH, _MIN_KEY_LENGTH = 2000, 8


def import_sdk(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ConfigError(
            f"this model needs the {name} package: run pip install '.[{name}]' in Gateline's clone"
        ) from None


def bypass_proxy_for_loopback(sdk_module: Any, client: Any) -> Any:
    """Return `client`, or for a loopback URL a copy that ignores `HTTP_PROXY`: a proxy could read the key."""
    if not is_loopback_url(str(client.base_url)):
        return client
    direct_mounts = dict.fromkeys(["http://", "https://", "all://"])
    return client.with_options(http_client=sdk_module.DefaultAsyncHttpxClient(mounts=direct_mounts))


def get_tool_alias(name: str) -> str:
    return build_aliases([name])[name]


def map_aliases_to_names(request: Request) -> dict[str, str]:
    return {alias: name for name, alias in build_aliases(tool.name for tool in request.tools).items()}


def sanitize_body(body: dict[str, Any]) -> dict[str, Any]:
    """Replace NaN and lone surrogates in `body`. In the history, they would make every later request fail."""
    text = json.dumps(body, ensure_ascii=False).encode(errors="replace")
    cleaned: dict[str, Any] = json.loads(text, parse_constant=str)
    return cleaned


def get_provider_state(message: Message, provider: str) -> Any:
    """Return the state of a reply by `provider`, or None. A run can be resumed with another provider."""
    return message.state.get(provider) if isinstance(message.state, dict) else None


def restore_call_ids(messages: Sequence[Message], provider: str) -> Iterator[Message]:
    """Replace the loop's call ids by the `ids` in the state of `provider`, if they identify the calls."""
    provider_ids: dict[str, str] = {}
    for message in messages:
        if message.role == "assistant":
            ids = (get_provider_state(message, provider) or {}).get("ids", ())
            is_usable = len({*filter(None, ids)}) == len(ids) == len(message.calls)
            provider_ids = (
                dict(zip((call.id for call in message.calls), ids, strict=True)) if is_usable else {}
            )
        calls = [replace(call, id=provider_ids.get(call.id, call.id)) for call in message.calls]
        yield replace(message, calls=calls, call_id=provider_ids.get(message.call_id, message.call_id))


def is_truncated(finish_reason: object, *, has_calls: bool) -> bool:
    """Return whether the reply was truncated. Raises `ModelError` if it is neither that nor complete."""
    state = classify_reply(finish_reason, has_calls=has_calls)
    if state == "failed":
        # The message is never erased, so it may quote an identifier but not free text.
        name = finish_reason if re.fullmatch(r"\w{1,40}", str(finish_reason)) else "unknown"
        raise ModelError(f"the model did not complete its reply (finish reason: {name})")
    return state == "truncated"


def invalidate_inexact_calls(calls: list[ToolCall], response_body: bytes) -> list[ToolCall]:
    """Mark each call that the SDK parsed as malformed, if parsing `response_body` changed any value."""
    if any(isinstance(call.arguments, dict) for call in calls) and (
        cause := find_inexact_value(response_body)
    ):
        return [
            replace(call, arguments=cause, problem=cause) if isinstance(call.arguments, dict) else call
            for call in calls
        ]
    return calls


@contextmanager
def translate_sdk_errors(sdk_error: type[Exception], api_key: str | None) -> Iterator[None]:
    """Convert SDK errors, raised after the SDK's retries, to `ModelError`.

    The server's message may quote the prompt, so it goes in `cause`, without `api_key`.
    """
    try:
        yield
    except sdk_error as error:
        status = getattr(error, "status_code", None)
        summary = type(error).__name__ + (f" (HTTP {status})" if status else "")
        raise ModelError(summary, _describe_cause(error, api_key)) from error
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        # The SDKs do not validate responses.
        raise ModelError(
            f"the request or the reply is malformed ({type(error).__name__})", _describe_cause(error, api_key)
        ) from error


def _describe_cause(error: Exception, api_key: str | None) -> str:
    text = f"{error} ({error.__cause__})" if error.__cause__ and str(error.__cause__) else str(error)
    # A shorter key is a placeholder for a server that needs none.
    if api_key and len(api_key) >= _MIN_KEY_LENGTH:
        text = text.replace(api_key, "[API key]")
    return text[:_MAX_CAUSE_LENGTH]
