"""Keeps each call that waits for its resource or for a lock, and returns it to the budget gate.

A loader is users' code. Only the resource is taken from its executor, and only for a load that is awaited.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import msgspec
import orjson

from gateline.core import payloads
from gateline.core.call_envelope import CallEnvelope, Outcome
from gateline.core.catalog import RESOURCE_LOADER, ToolSpec
from gateline.core.codes import Code, Refusal
from gateline.core.grants import check_grant_active
from gateline.core.limits import DEFAULT_DEADLINE_MS, MAX_DEPTH
from gateline.core.messages import FunctionResult, Settlement, Wakeup
from gateline.core.oauth_protocol import describe_consent_link
from gateline.core.resources import MAX_RESOURCE_BYTES, compute_costs, compute_lock_ids, is_same_resource
from gateline.core.schema_graph import iterate_members
from gateline.stages.common.context import StageContext, check_route
from gateline.stages.common.decisions import check_tool_enabled, get_unchanged_tool
from gateline.stages.common.function_calls import request_function, validate_function_result
from gateline.stages.common.resources import ProcessorFactory, StageResources
from gateline.stream.processor import Processor, ProcessorContext

_PENDING_PREFIX = "pending/"
_MIN_EXPIRY_INTERVAL_MS = 100

type ResourceMessage = CallEnvelope | Wakeup | FunctionResult

_gate_decoder: msgspec.json.Decoder[CallEnvelope | Wakeup] = msgspec.json.Decoder(CallEnvelope | Wakeup)
_result_decoder = msgspec.json.Decoder(FunctionResult)


class PendingCall(msgspec.Struct, omit_defaults=True, gc=False):
    """The state entry `pending/REF`."""

    envelope: CallEnvelope
    expires: int
    toolset: str | None = None
    """The toolset that is loading its resource. None if it waits for a lock."""


async def open_stage(resources: StageResources) -> ProcessorFactory:
    return lambda _: ResourceStage()


class ResourceStage(Processor[ResourceMessage]):
    def __init__(self) -> None:
        super().__init__()
        self._expiry_times: dict[str, int] = {}
        """Of every pending call, by ref."""

    def on_state_restored(self, context: ProcessorContext) -> None:
        calls = (
            context.state.load_value(key, PendingCall) for key in context.state.list_keys(_PENDING_PREFIX)
        )
        self._expiry_times = {call.envelope.ref: call.expires for call in calls if call}
        self.next_wakeup_time = 0 if self._expiry_times else None

    def decode_message(self, content: bytes, context: ProcessorContext) -> ResourceMessage:
        if context.input_topic != context.spec.input:
            validate_function_result(result := _result_decoder.decode(content), MAX_RESOURCE_BYTES)
            return result
        if isinstance(message := _gate_decoder.decode(content), CallEnvelope):
            check_route(message, context)
        return message

    async def process_batch(
        self, messages: Iterable[ResourceMessage], processor_context: ProcessorContext
    ) -> None:
        context = StageContext(processor_context)
        for message in messages:
            self._apply_message(message, context)
        if self.next_wakeup_time is not None and self.next_wakeup_time <= context.now:
            self._expire_calls(context)

    def refuse_failed_message(self, message: ResourceMessage, processor_context: ProcessorContext) -> bool:
        if isinstance(message, CallEnvelope) and message.ref not in self._expiry_times:
            StageContext(processor_context).refuse_call(message, Code.INTERNAL_ERROR)
        return isinstance(message, CallEnvelope)

    def _apply_message(self, message: ResourceMessage, context: StageContext) -> None:
        """The state machine of a call, which is absent, waiting for a lock, or loading."""
        match self._find_call(message.ref, context), message:
            case None, CallEnvelope(is_waiting=False) as envelope:
                self._start_load(envelope, context)
            case PendingCall() as call, FunctionResult() as result if _is_awaited(call, result, context):
                _finish_load(self._remove_call(call, context), result, context)
            case None, CallEnvelope() as envelope:
                _release_reservation(envelope, context)
                self._add_call(PendingCall(envelope, envelope.deadline), context)
            case PendingCall(toolset=None) as call, Wakeup():
                context.forward_call(self._remove_call(call, context), "budget")
            case _:
                pass  # A repeated or late answer, or a wakeup for a call that is already on its way.

    def _find_call(self, ref: str, context: StageContext) -> PendingCall | None:
        if ref not in self._expiry_times:
            return None
        return context.state.load_value(_PENDING_PREFIX + ref, PendingCall)

    def _add_call(self, call: PendingCall, context: StageContext) -> None:
        context.state.insert_value(_PENDING_PREFIX + call.envelope.ref, call)
        context.processor_context.output_bytes += len(call.envelope.request or "")
        self._expiry_times[call.envelope.ref] = call.expires
        if self.next_wakeup_time is None or call.expires < self.next_wakeup_time:
            self.next_wakeup_time = call.expires

    def _remove_call(self, call: PendingCall, context: StageContext) -> CallEnvelope:
        context.state.delete_value(_PENDING_PREFIX + call.envelope.ref)
        del self._expiry_times[call.envelope.ref]
        return call.envelope

    def _start_load(self, envelope: CallEnvelope, context: StageContext) -> None:
        try:
            tool = _check_loadable(envelope, context)
        except Refusal as refusal:
            return context.refuse_call(envelope, refusal.code, refusal.detail)
        envelope.load_count, envelope.function_ran = envelope.load_count + 1, True
        # An approved call's deadline can be a day away, and it holds its locks meanwhile.
        expires = min(envelope.deadline, context.now + DEFAULT_DEADLINE_MS + round(tool.timeout * 1000))
        request_function(
            envelope,
            RESOURCE_LOADER,
            context,
            toolset=tool.toolset,
            sequence=envelope.load_count,
            deadline=expires,
            max_output_bytes=MAX_RESOURCE_BYTES,
        )
        return self._add_call(PendingCall(envelope, expires, tool.toolset), context)

    def _expire_calls(self, context: StageContext) -> None:
        for ref in [ref for ref, expires in self._expiry_times.items() if expires <= context.now]:
            if context.processor_context.is_full:
                return
            expire_call = partial(self._expire_call, ref, context)
            context.processor_context.progress.process_queued_call(ref, expire_call)
        next_expiry = min(self._expiry_times.values(), default=None)
        self.next_wakeup_time = next_expiry and max(next_expiry, context.now + _MIN_EXPIRY_INTERVAL_MS)

    def _expire_call(self, ref: str, context: StageContext) -> None:
        call = self._find_call(ref, context)
        assert call is not None, "`_expiry_times` mirrors the state"
        envelope = self._remove_call(call, context)
        if call.toolset is None:
            context.refuse_call(
                envelope, Code.DEADLINE_PASSED, "it was still waiting for an earlier call to end"
            )
        else:
            context.refuse_call(envelope, Code.RESOURCE_UNAVAILABLE, cause="the executor did not answer")


def _check_loadable(envelope: CallEnvelope, context: StageContext) -> ToolSpec:
    check_grant_active(envelope.claims, context.control, context.now)
    if envelope.tenant in context.control.suspended:
        raise Refusal(Code.TENANT_SUSPENDED)
    if context.now >= envelope.deadline:
        raise Refusal(Code.DEADLINE_PASSED)
    check_tool_enabled(envelope, context.control)
    return get_unchanged_tool(envelope, context.control)


def _is_awaited(call: PendingCall, result: FunctionResult, context: StageContext) -> bool:
    # Kafka's ACLs let only that toolset's executor write the topic.
    toolset = context.processor_context.input_topic.partition(".")[2]
    expected = call.toolset, RESOURCE_LOADER, call.envelope.load_count
    return (toolset, result.function, result.sequence) == expected


def _release_reservation(envelope: CallEnvelope, context: StageContext) -> None:
    """A waiting call holds no budget. It reserves again when it is woken. A load that it had still counts."""
    if envelope.reserved_at is not None:
        settlement = Settlement(envelope.ref, Outcome.NOT_DONE, envelope.pass_number, envelope.function_ran)
        context.send_message("budget", envelope.partition, settlement, is_background=True)
    envelope.reserved_at, envelope.may_recheck, envelope.is_waiting = None, True, False


def _finish_load(envelope: CallEnvelope, result: FunctionResult, context: StageContext) -> None:
    try:
        tool = get_unchanged_tool(envelope, context.control)
        if result.code is Code.UPSTREAM_AUTHORIZATION_REQUIRED and (
            detail := describe_consent_link(envelope, context.control)
        ):
            envelope.function_ran = envelope.load_count > 1
            return context.refuse_call(envelope, result.code, detail)
        if result.code:
            code = Code.TOOL_CHANGED if result.code is Code.TOOL_CHANGED else Code.RESOURCE_UNAVAILABLE
            check_tool_enabled(envelope, context.control)
            raise Refusal(code, result.detail or result.code.message)
        _attach_resource(envelope, tool, _parse_resource(result.output))
    except Refusal as refusal:
        # The policy has not seen the call, so the caller may learn nothing about the resource.
        return context.refuse_call(envelope, refusal.code, cause=refusal.detail)
    return context.forward_call(envelope, "budget")


def _parse_resource(output: msgspec.Raw) -> dict[str, Any]:
    resource = orjson.loads(memoryview(output))
    if not isinstance(resource, dict):
        returned = "None" if resource is None else f"a {type(resource).__name__}"
        raise Refusal(Code.RESOURCE_UNAVAILABLE, f"the loader returned {returned}, not an object")
    if len(output) > 2 * MAX_DEPTH and _is_deeper_than(resource, MAX_DEPTH):
        raise Refusal(Code.RESOURCE_UNAVAILABLE, f"the resource is nested over {MAX_DEPTH} levels deep")
    return resource


def _is_deeper_than(value: Any, depth: int) -> bool:
    return isinstance(value, dict | list) and (
        depth == 0 or any(_is_deeper_than(member, depth - 1) for _, member in iterate_members(value))
    )


def _attach_resource(envelope: CallEnvelope, tool: ToolSpec, resource: dict[str, Any]) -> None:
    """Put `resource` into the request, which is what approvers sign, and compute what depends on it."""
    request = envelope.parse_request()
    if envelope.resource_costs:
        envelope.cost = (envelope.cost or {}) | compute_costs(envelope.resource_costs, {}, {}, resource)
    if envelope.lock_secret:
        arguments = tool.resolver.resolve_arguments(request["arguments"]).values
        envelope.locks = compute_lock_ids(tool, envelope.mode, envelope.lock_secret, arguments, resource)
    envelope.is_loaded, envelope.refreshed_resource = True, None
    if "resource" in request and is_same_resource(request["resource"], resource, tool.digest_excluded_fields):
        if not is_same_resource(request["resource"], resource, ()):
            envelope.refreshed_resource = orjson.dumps(resource).decode()
        return
    # With a new salt, a signature stays void even if the resource changes back.
    content = orjson.dumps(request | {"salt": payloads.generate_salt(), "resource": resource})
    envelope.request, envelope.digest = content.decode(), payloads.compute_digest(content)
    envelope.is_request_stored, envelope.signatures = False, None
