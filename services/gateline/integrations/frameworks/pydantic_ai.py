"""Tools for Pydantic AI. A parked call ends the run with `DeferredToolRequests`."""

import asyncio
import base64
import secrets
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from pydantic_ai import (
    ApprovalRequired,
    BinaryContent,
    ModelMessage,
    ModelResponse,
    RunContext,
    Tool,
    ToolDefinition,
    ToolReturnPart,
    UserError,
)

from gateline.client.blocking import BlockingGateway
from gateline.client.gateway import Gateway, ToolOffer
from gateline.core.codes import Status
from gateline.core.finish_reasons import classify_reply
from gateline.core.model_schema import to_model_schema
from gateline.integrations.frameworks.tool_caller import (
    INCOMPLETE_REPLY_MESSAGE,
    ContextSource,
    GovernedToolCaller,
    GrantSource,
    ParkedCall,
    ProvenanceSource,
    build_pause_details,
    check_argument_text,
    derive_idempotency_key,
)

_METADATA_KEY = "gateline_parked"


async def governed_tools(
    gateway: Gateway | BlockingGateway,
    grant: GrantSource,
    *,
    context: ContextSource = None,
    provenance: ProvenanceSource = None,
) -> list[Tool[Any]]:
    """Returns the tools that `grant` currently allows.

    A callable `context` or `provenance` receives the `RunContext`.
    """
    caller = GovernedToolCaller(gateway, grant, context, provenance)
    return [_build_tool(caller, name, offer) for name, offer in (await caller.list_tools()).items()]


def _build_tool(caller: GovernedToolCaller, name: str, offer: ToolOffer) -> Tool[Any]:
    async def call_tool(run: RunContext[Any], /, **arguments: Any) -> str | list[str | BinaryContent]:
        # A resumed run has a new id, but the reply that made the call keeps its own in the history.
        reply, call_id = _find_last_reply(run.messages), run.tool_call_id or secrets.token_hex(16)
        if reply and not _is_reply_complete(reply):
            return INCOMPLETE_REPLY_MESSAGE
        for part in reply.tool_calls if reply else ():
            if part.tool_call_id == call_id and (refusal := check_argument_text(part.args)):
                return refusal
        scope = [reply.run_id, reply.timestamp.timestamp()] if reply else run.run_id
        key, saved = (
            derive_idempotency_key(offer, arguments, call_id, scope),
            _get_parked_calls(reply).get(call_id),
        )
        confirmed_digest = (run.tool_call_metadata or {}).get("confirm") if run.tool_call_approved else None
        result, parked = await caller.call_tool(offer, arguments, key, run, saved, confirmed_digest)
        if reply and parked != saved:
            _save_parked_call(reply, call_id, parked)
        if parked is None:
            text = await caller.deliver_result(name, result, run)
            images = [
                BinaryContent(base64.b64decode(image.base64), media_type=image.media_type)
                for image in result.images
            ]
            return [text, *images] if images else text
        if reply and len(reply.tool_calls) > 1:
            _withdraw_at_run_end(caller, run)
        raise ApprovalRequired(build_pause_details(offer, result))

    async def prepare_tool(run: RunContext[Any], definition: ToolDefinition) -> ToolDefinition:
        """Withdraws denied calls, which never reach `call_tool`, before the model reads the denial."""
        await _withdraw_answered_calls(caller, run)
        return definition

    return Tool.from_schema(
        call_tool,
        name,
        offer.description,
        to_model_schema(offer.input_schema),
        takes_ctx=True,
        strict=False,
        prepare=prepare_tool,
    )


async def _withdraw_answered_calls(caller: GovernedToolCaller, run: RunContext[Any]) -> None:
    """Withdraws each parked call of the last reply that the history answers, as with a denial."""
    reply = _find_last_reply(run.messages)
    if reply is None or not _get_parked_calls(reply):
        return
    for message in takewhile(lambda message: message is not reply, reversed(run.messages)):
        for part in message.parts:
            if not isinstance(part, ToolReturnPart) or part.tool_call_id not in _get_parked_calls(reply):
                continue
            result = await caller.reject_call(_get_parked_calls(reply)[part.tool_call_id])
            if result.status is not Status.DENIED:
                # It was approved first, so the model must not read that it did not run.
                part.content = await caller.deliver_result(part.tool_name, result, run)
                part.outcome = "success"
            _save_parked_call(reply, part.tool_call_id, None)


def _withdraw_at_run_end(caller: GovernedToolCaller, run: RunContext[Any]) -> None:
    """Another call of the reply can pause or finish the run before `prepare_tool` runs again."""

    async def wait_for_run_end() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            await _withdraw_answered_calls(caller, run)

    with suppress(UserError):  # It is started already, or the durable execution engine does not allow it.
        run.in_flight.start(
            wait_for_run_end, kind="gateline", name="withdraw", id=_METADATA_KEY, on_end="cancel"
        )


def _find_last_reply(messages: Sequence[ModelMessage]) -> ModelResponse | None:
    return next((message for message in reversed(messages) if isinstance(message, ModelResponse)), None)


def _is_reply_complete(reply: ModelResponse) -> bool:
    """Pydantic AI normalizes an unknown reason to None, and some models give no reason at all."""
    reason = reply.finish_reason or (reply.provider_details or {}).get("finish_reason")
    return reason is None or classify_reply(reason, has_calls=True) == "complete"


def _get_parked_calls(reply: ModelResponse | None) -> dict[str, ParkedCall]:
    """Returns parked calls by tool-call id. Metadata is saved with the history but not sent to the model."""
    calls: dict[str, ParkedCall] = ((reply and reply.metadata) or {}).get(_METADATA_KEY, {})
    return calls


def _save_parked_call(reply: ModelResponse, call_id: str, parked: ParkedCall | None) -> None:
    """Stores `parked` under `call_id` in the reply's metadata, or deletes the entry if it is None."""
    # New dicts: a resumed run's reply is a shallow copy of the one in the caller's history.
    calls = {key: call for key, call in (_get_parked_calls(reply) | {call_id: parked}).items() if call}
    reply.metadata = (reply.metadata or {}) | {_METADATA_KEY: calls}
