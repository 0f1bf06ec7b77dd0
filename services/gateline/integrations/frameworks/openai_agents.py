"""Tools for the OpenAI Agents SDK. A parked call is one of the run's `interruptions`."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, override

from agents import (
    FunctionTool,
    RunContextWrapper,
    Tool,
    ToolApprovalItem,
    ToolOutputImage,
    ToolOutputText,
    get_current_span,
)
from agents.tool_context import ToolContext
from cachetools import FIFOCache

from gateline.client.blocking import BlockingGateway
from gateline.client.gateway import Gateway, ToolOffer
from gateline.client.result import Result
from gateline.core.codes import Code, Status
from gateline.core.model_schema import to_model_schema
from gateline.integrations.frameworks.tool_caller import (
    ContextSource,
    GovernedToolCaller,
    GrantSource,
    ParkedCall,
    ProvenanceSource,
    build_pause_details,
    check_argument_text,
    derive_idempotency_key,
)

_MAX_EARLY_RESULTS = 10_000

ParkedCallback = Callable[[dict[str, Any]], object] | None

_RUN_ID_KEY, _PARKED_KEY = "gateline_run", "gateline_parked"


async def governed_tools(
    gateway: Gateway | BlockingGateway,
    grant: GrantSource,
    *,
    context: ContextSource = None,
    provenance: ProvenanceSource = None,
    on_parked: ParkedCallback = None,
    approve_confirms: bool = False,
) -> list[Tool]:
    """Returns the tools that `grant` currently allows.

    A callable `context` or `provenance` receives the `RunContextWrapper`.
    The SDK's interruptions carry no data, so `on_parked` is called with the ids of each parked call.
    With `approve_confirms`, approving an interruption confirms the request that `on_parked` received.
    """
    caller = GovernedToolCaller(gateway, grant, context, provenance)
    return [
        _OpenAiAgentsTool(
            name,
            offer.description,
            to_model_schema(offer.input_schema),
            _OpenAiAgentsTool.invoke_call,  # type: ignore[arg-type]
            strict_json_schema=False,
            is_enabled=_OpenAiAgentsTool.withdraw_rejected_calls,  # type: ignore[arg-type]
            needs_approval=_OpenAiAgentsTool.check_approval,  # type: ignore[arg-type]
            caller=caller,
            offer=offer,
            on_parked=on_parked,
            approve_confirms=approve_confirms,
        )
        for name, offer in (await caller.list_tools()).items()
    ]


@dataclass(kw_only=True)
class _OpenAiAgentsTool(FunctionTool):
    caller: GovernedToolCaller = field(repr=False)
    offer: ToolOffer = field(repr=False)
    on_parked: ParkedCallback = field(repr=False)
    approve_confirms: bool = False
    early_results: FIFOCache[str, Result] = field(
        default_factory=lambda: FIFOCache(_MAX_EARLY_RESULTS), repr=False
    )
    """By key: results from `check_approval` that `invoke_call` has yet to deliver."""

    @override
    def __post_init__(self) -> None:
        """Binds the callbacks to this instance, so that a copy's callbacks see the copy's guardrails."""
        for name, method in (
            ("on_invoke_tool", _OpenAiAgentsTool.invoke_call),
            ("is_enabled", _OpenAiAgentsTool.withdraw_rejected_calls),
            ("needs_approval", _OpenAiAgentsTool.check_approval),
        ):
            callback = getattr(self, name)
            if getattr(callback, "__func__", callback) is method:
                setattr(self, name, method.__get__(self))
        super().__post_init__()  # type: ignore[no-untyped-call]

    @override
    def __copy__(self) -> Self:
        return replace(self)

    async def withdraw_rejected_calls(self, run: RunContextWrapper[Any], agent: Any) -> bool:
        """Runs before each model request and on a resume. No other callback runs for a rejected call."""
        _get_scope(run)  # Before the SDK copies the context for each call.
        parked_calls = self._get_parked_calls(run)
        for call_id, saved in list(parked_calls.items()):
            item = ToolApprovalItem(agent, saved["tool_call"], self.name)
            if run.get_approval_status(self.name, call_id, existing_pending=item) is not False:
                continue
            result = await self.caller.reject_call(saved["parked"])
            if result.status is not Status.DENIED:
                # It was approved first, so the model must not read that it did not run.
                run.reject_tool(
                    item, rejection_message=await self.caller.deliver_result(self.name, result, run)
                )
            parked_calls.pop(call_id, None)
        return True

    async def check_approval(
        self, run: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str
    ) -> bool:
        """Proposes the call and returns whether it is parked. The SDK can pause only in this callback."""
        # Guardrails and a wrapped invoker run later, and must be able to stop the call. Without
        # `withdraw_rejected_calls` and a dict in `tool_input`, a rejection could not withdraw it.
        if (
            self.tool_input_guardrails
            or (self.on_invoke_tool, self.is_enabled) != (self.invoke_call, self.withdraw_rejected_calls)
            or not isinstance(run.tool_input, dict)
        ):
            return False
        # The SDK has parsed `arguments` leniently. Only its span holds the text, which `invoke_call` refuses.
        span = get_current_span()
        if span and check_argument_text(getattr(span.span_data, "input", None)):
            return False
        key = derive_idempotency_key(self.offer, arguments, call_id, _get_scope(run))
        result, parked = await self._propose_call(run, arguments, call_id, key)
        if parked is None:
            self.early_results[key] = result
            return False
        namespace = self.qualified_name.removesuffix(self.name).removesuffix(".") or None
        tool_call = {"type": "function_call", "namespace": namespace, "name": self.name, "call_id": call_id}
        run.tool_input.setdefault(_PARKED_KEY, {}).setdefault(self.qualified_name, {})[call_id] = {
            "parked": parked,
            "tool_call": tool_call | {"arguments": json.dumps(arguments)},
        }
        return True

    async def invoke_call(
        self, run: ToolContext[Any], text: str
    ) -> str | list[ToolOutputText | ToolOutputImage]:
        try:
            arguments = json.loads(text.strip() or "{}")
        except ValueError, RecursionError:
            return (
                check_argument_text(text)
                or Result("", Code.ARGUMENTS_INVALID.status, Code.ARGUMENTS_INVALID).for_model()
            )
        call_id = run.tool_call_id
        key = derive_idempotency_key(self.offer, arguments, call_id, _get_scope(run))
        if (result := self.early_results.pop(key, None)) is None:
            if refusal := check_argument_text(text):
                return refusal
            result, _ = await self._propose_call(run, arguments, call_id, key, is_approved=True)
        output_text = await self.caller.deliver_result(self.name, result, run)
        images = [
            ToolOutputImage(image_url=f"data:{image.media_type};base64,{image.base64}")
            for image in result.images
        ]
        return [ToolOutputText(text=output_text), *images] if images else output_text

    async def _propose_call(
        self,
        run: RunContextWrapper[Any],
        arguments: dict[str, Any],
        call_id: str,
        key: str,
        *,
        is_approved: bool = False,
    ) -> tuple[Result, ParkedCall | None]:
        saved = self._get_parked_calls(run).get(call_id, {}).get("parked")
        confirmed_digest = (
            saved.get("confirmation") if saved and is_approved and self.approve_confirms else None
        )
        result, parked = await self.caller.call_tool(self.offer, arguments, key, run, saved, confirmed_digest)
        if self.on_parked and parked:
            self.on_parked(build_pause_details(self.offer, result))
        return result, parked

    def _get_parked_calls(self, run: RunContextWrapper[Any]) -> dict[str, Any]:
        """Returns this tool's parked calls, keyed by tool-call id."""
        state = run.tool_input if isinstance(run.tool_input, dict) else {}
        calls: dict[str, Any] = state.get(_PARKED_KEY, {}).get(self.qualified_name, {})
        return calls


def _get_scope(run: RunContextWrapper[Any]) -> object:
    """Returns a run id, which the SDK lacks. It is stored in `tool_input`, which `RunState` serializes."""
    if run.tool_input is None:
        run.tool_input = {}
    if isinstance(run.tool_input, dict):
        return run.tool_input.setdefault(_RUN_ID_KEY, secrets.token_hex(16))
    return run.tool_input
