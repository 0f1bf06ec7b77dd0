"""Runs a gate's functions on a stream, and carries out their decisions."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from gateline.core.call_envelope import CallEnvelope, Outcome, ToolListEnvelope
from gateline.core.call_events import JoinedEvent, ReplayedEvent
from gateline.core.codes import Code, Refusal, Status
from gateline.core.messages import (
    Acknowledgment,
    AdmissionProbe,
    AnsweredCall,
    ChangedTools,
    ExecutionResult,
    GateMessage,
    LabelUpdate,
    OutputProbe,
    ParkedCallCommand,
    ReconciliationStop,
    RefusedCall,
    Settlement,
    UnknownRetry,
)
from gateline.core.results import JoinedCall, ResultDetails
from gateline.stages.common import changed_tools
from gateline.stages.common.context import StageContext, check_route
from gateline.stages.common.decisions import Answer, EarlierCall, GateContext, GateDecision, Pass, Refuse
from gateline.stages.common.labels import count_quarantined_updates
from gateline.stream.processor import Processor, ProcessorContext
from gateline.stream.topology import load_topology

type CallCheck = Callable[[CallEnvelope, GateContext], GateDecision]
type EventHandler = Callable[[Any, StageContext], None]

_decoder: msgspec.json.Decoder[GateMessage] = msgspec.json.Decoder(GateMessage)


class BaseGateProcessor(Processor[GateMessage]):
    _handle_event: EventHandler | None = None

    def decode_message(self, content: bytes, context: ProcessorContext) -> GateMessage:
        message = _decoder.decode(content)
        if isinstance(message, CallEnvelope):
            check_route(message, context)
        elif not self._handle_event and not isinstance(
            message,
            RefusedCall
            | AnsweredCall
            | ParkedCallCommand
            | Acknowledgment
            | AdmissionProbe
            | OutputProbe
            | ReconciliationStop,
        ):
            raise ValueError(f"{context.spec.name} keeps no state, so it accepts no such message")
        return message

    def refuse_failed_message(self, message: GateMessage, processor_context: ProcessorContext) -> bool:
        if processor_context.spec.deduplicates and _is_repeated(message, processor_context):
            return True
        if isinstance(message, CallEnvelope):
            apply_decision(message, Refuse(Code.INTERNAL_ERROR), self._create_context(processor_context))
        elif isinstance(message, LabelUpdate) and not processor_context.is_redelivery:
            count_quarantined_updates(message.tenant, StageContext(processor_context), 1)
        return isinstance(message, CallEnvelope)

    def _create_context(self, processor_context: ProcessorContext) -> StageContext:
        return StageContext(processor_context, self._handle_event)

    def _route_message(self, message: GateMessage, context: StageContext) -> None:
        partition, next_stage = context.processor_context.partition, context.spec.next or ""
        match message:
            case Settlement() if self._handle_event:  # First, because it is by far the most frequent.
                self._handle_event(message, context)
            case Acknowledgment() if context.spec.name != "idempotency":
                context.send_message(next_stage, partition, message, is_background=True)
            case RefusedCall() | AnsweredCall() | ParkedCallCommand() if context.spec.stateless:
                context.send_message(next_stage, partition, message)
            case RefusedCall():
                context.refuse_call(message.envelope, message.code, message.detail, gate=message.gate)
            case AnsweredCall(envelope=ToolListEnvelope()):
                tool_list = changed_tools.remove_changed_offers(message.result, context)
                context.publish_execution_result(message.envelope, tool_list)
            case ChangedTools():
                changed_tools.store_report(message, context)
            case AnsweredCall():
                context.publish_execution_result(message.envelope, message.result)
            case ParkedCallCommand():
                context.send_message("approval", partition, message)
            case AdmissionProbe() | OutputProbe() | ReconciliationStop() if next_stage != "executor":
                context.send_message(next_stage, partition, message)
            case AdmissionProbe() | ReconciliationStop():
                context.send_message("settlement", partition, message)
            case OutputProbe():
                if message.toolset in context.control.deployment["toolsets"]:
                    topic = load_topology().stages[next_stage].input.format(toolset=message.toolset)
                    context.processor_context.send_message(topic, message.partition, message)
            case _ if self._handle_event:
                self._handle_event(message, context)


class GateProcessor(BaseGateProcessor):
    def __init__(self, check_call: CallCheck, handle_event: EventHandler | None = None) -> None:
        super().__init__()
        self._check_call, self._handle_event = check_call, handle_event

    async def process_batch(
        self, messages: Iterable[GateMessage], processor_context: ProcessorContext
    ) -> None:
        context = self._create_context(processor_context)
        for message in messages:
            self._process_message(message, context)

    def _process_message(self, message: GateMessage, context: StageContext) -> None:
        if not isinstance(message, CallEnvelope):
            return self._route_message(message, context)
        try:
            decision = self._check_call(message, context)
        except Refusal as refusal:
            decision = Refuse(refusal.code, refusal.detail)
        return apply_decision(message, decision, context)


def apply_decision(envelope: CallEnvelope, decision: GateDecision, context: StageContext) -> None:
    if type(decision) is Pass:  # Nearly always, and much faster than `match`.
        return context.forward_call(envelope, decision.stage)
    match decision, context.spec.stateless:
        case Refuse(code, detail), True:
            message = RefusedCall(envelope, context.spec.name, code, detail)
            context.send_message(context.spec.next or "", envelope.partition, message)
        case Refuse(code, detail), False:
            context.refuse_call(envelope, code, detail)
        case Answer(ExecutionResult() as result, None), True:
            context.send_message(context.spec.next or "", envelope.partition, AnsweredCall(envelope, result))
        case Answer(ExecutionResult() as result, None), False:
            context.send_settlements(envelope, Settlement(envelope.ref, Outcome.NOT_DONE))
            context.publish_execution_result(envelope, result)
        case Answer(result, EarlierCall() as earlier_call), False:
            context.send_settlements(envelope, Settlement(envelope.ref, Outcome.NOT_DONE))
            _answer_retry(envelope, result, earlier_call, context)
        case _:
            raise TypeError(f"{context.spec.name} cannot return {decision}")
    return None


def _answer_retry(
    envelope: CallEnvelope, result: ExecutionResult | Status, earlier_call: EarlierCall, context: StageContext
) -> None:
    # Auditors check that the two calls have one owner if the event has `of_ref`.
    shared_ref = None if earlier_call.is_status_only else earlier_call.ref
    fields = ResultDetails(replayed=True, of=earlier_call.id)
    if earlier_call.ref:
        fields["of_ref"] = earlier_call.ref
    if earlier_call.is_status_only:
        fields["status_only"] = True
    if earlier_call.finished:
        fields["finished"] = earlier_call.finished
    if earlier_call.is_stale:
        fields["stale"] = True
    if isinstance(result, ExecutionResult):
        context.journal_event(
            envelope, ReplayedEvent, of=earlier_call.id, of_ref=shared_ref, code=result.code
        )
        if result.code is Code.OUTCOME_UNKNOWN and shared_ref:
            # Only the approval stage knows the id of the request that resolves the outcome.
            context.send_message(
                "approval", envelope.partition, UnknownRetry(envelope, earlier_call.id, shared_ref)
            )
        else:
            context.publish_execution_result(envelope, result, **fields)
    elif earlier_call.is_status_only:
        context.journal_event(envelope, ReplayedEvent, of=earlier_call.id, code=None, status=result)
        context.publish_result(envelope, result, **fields)
    else:
        context.journal_event(envelope, JoinedEvent, of=earlier_call.id, of_ref=shared_ref)
        is_parked = result is Status.APPROVAL_REQUIRED
        is_approved = bool(earlier_call.approval_id) and not is_parked
        fields = ResultDetails(
            follows=JoinedCall(
                id=earlier_call.id, ref=shared_ref or "", since=earlier_call.since, approved=is_approved
            )
        )
        if is_parked and earlier_call.approval_id:
            fields["approval_id"] = earlier_call.approval_id
        context.publish_result(envelope, result, **fields)


def drop_repeats(messages: Iterable[GateMessage], context: ProcessorContext) -> Iterable[GateMessage]:
    return (message for message in messages if not _is_repeated(message, context))


def _is_repeated(message: GateMessage, context: ProcessorContext) -> bool:
    """Advance the high-water mark of the message's `proposals` partition, or return True if it is behind.

    The stateless gates send one message for each proposal, in order, and may then repeat any of them.
    """
    match message:
        case CallEnvelope():
            # A call that has `charges` comes back from a later stage.
            ref = None if message.charges else message.ref
        case RefusedCall() | AnsweredCall() | ParkedCallCommand():
            ref = message.envelope.ref
        case _:
            ref = message.ref if isinstance(message, Acknowledgment) else None
    if ref is None or context.is_redelivery:
        return False
    source, _, offset = ref.rpartition("-")
    if int(offset) < (context.state.get(key := f"next-offset/{source}") or 0):
        return True
    context.state.put_value(key, int(offset) + 1)
    return False
