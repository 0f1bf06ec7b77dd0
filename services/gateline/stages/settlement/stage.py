"""Matches what the executors report with the calls that were sent to them, and records each outcome.

An executor runs users' code, so it is not trusted. Only the fields of an outcome are taken from it.
Everything else about the call comes from the last gate's `Dispatch`.
"""

import asyncio
import logging
import re
from collections.abc import Iterable
from contextlib import suppress
from enum import StrEnum

import msgspec

from gateline.core.call_envelope import CallEnvelope, Outcome
from gateline.core.call_events import FinishedEvent, StartedEvent
from gateline.core.catalog import RECONCILER, SideEffect
from gateline.core.codes import Code
from gateline.core.control import Control
from gateline.core.errors import GatelineError
from gateline.core.limits import MAX_ATTEMPTS, MAX_DETAIL_LENGTH, MAX_LAUNCH_DELAY_MS, MAX_OUTPUT_BYTES
from gateline.core.messages import (
    AdmissionProbe,
    ChangedTools,
    Dispatch,
    ExecutionResult,
    ExecutorMessage,
    ExecutorReport,
    FunctionResult,
    LateResult,
    OmittedOutput,
    OutputProbe,
    ReconciliationStop,
    Settlement,
    ToolDeclined,
    ToolFinished,
    ToolStarted,
    TrimRequest,
    UnknownOutcome,
)
from gateline.core.oauth_protocol import describe_consent_link
from gateline.stages.common.context import StageContext, check_route
from gateline.stages.common.function_calls import validate_function_result, validate_output
from gateline.stages.common.resources import ProcessorFactory, StageResources
from gateline.stages.settlement import reconciliation
from gateline.stream.log import Log, Partition
from gateline.stream.processor import Processor, ProcessorContext
from gateline.stream.topology import load_topology

logger = logging.getLogger("gateline.settlement")

_SILENCE_MARGIN_MS = MAX_LAUNCH_DELAY_MS + 10_000
"""Added to `max_tool_timeout`. By then the tool is cancelled, and a restarted executor usually reports."""
_CATCH_UP_POLL_MS = 1000
_MAX_INTEGER = 2**53
_SILENT_RESULT = ExecutionResult(
    Outcome.UNKNOWN, Code.OUTCOME_UNKNOWN, detail="the executor stopped reporting while the tool was running"
)
_DECLINE_CODES = (
    Code.GRANT_EXPIRED,
    Code.GRANT_REVOKED,
    Code.TENANT_SUSPENDED,
    Code.RECOVERY_REQUIRED,
    Code.AUDIT_UNAVAILABLE,
    Code.TOOL_DISABLED,
    Code.DEADLINE_PASSED,
    Code.TOOL_CHANGED,
    Code.MODE_FORBIDDEN,
    Code.INTERNAL_ERROR,
)
_CODES_BY_OUTCOME = {
    Outcome.DONE: (None, Code.TOOL_FAILED),
    Outcome.NOT_DONE: (
        Code.TOOL_REFUSED,
        Code.HOOK_VETO,
        Code.DEADLINE_PASSED,
        Code.TOOL_CHANGED,
        Code.UPSTREAM_AUTHORIZATION_REQUIRED,
    ),
    Outcome.FAILED: (Code.TOOL_FAILED,),
    Outcome.UNKNOWN: (Code.OUTCOME_UNKNOWN,),
}

type _TrustedMessage = Dispatch | AdmissionProbe | ReconciliationStop
type _UntrustedMessage = ExecutorMessage | FunctionResult
type SettlementMessage = _TrustedMessage | _UntrustedMessage

_gate_decoder: msgspec.json.Decoder[_TrustedMessage] = msgspec.json.Decoder(_TrustedMessage)
_report_decoder: msgspec.json.Decoder[_UntrustedMessage] = msgspec.json.Decoder(_UntrustedMessage)


class CallPhase(StrEnum):
    DISPATCHED = "dispatched"
    RUNNING = "running"
    UNKNOWN = "unknown"
    """The outcome is recorded as unknown, and the executor may still send a late result."""


class OpenCall(msgspec.Struct, omit_defaults=True, gc=False):
    """The state entry `PHASE/REF`."""

    envelope: CallEnvelope
    toolset: str
    time: int
    """When the call entered its phase."""


async def open_stage(resources: StageResources) -> ProcessorFactory:
    return lambda _: SettlementStage(resources.log)


class SettlementStage(Processor[SettlementMessage]):
    max_batch_size = 2000

    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log
        self._trim_offsets: dict[Partition, int] = {}
        self._trim_task: asyncio.Task[None] | None = None
        self._silence_check_time: int | None = None
        self._reconciliation_time: int | None = None

    def on_state_restored(self, context: ProcessorContext) -> None:
        self._silence_check_time = 0 if context.state.list_keys(f"{CallPhase.RUNNING}/", 1) else None
        self._reconciliation_time = reconciliation.get_next_due_time(context.state)
        self._update_wakeup_time()

    def decode_message(self, content: bytes, context: ProcessorContext) -> SettlementMessage:
        if context.input_topic == context.spec.input:
            if isinstance(message := _gate_decoder.decode(content), Dispatch):
                check_route(message.envelope, context)
            return message
        return _validate_report(_report_decoder.decode(content), context.control)

    async def process_batch(
        self, messages: Iterable[SettlementMessage], processor_context: ProcessorContext
    ) -> None:
        context, discarded_count = StageContext(processor_context), 0
        # Kafka's ACLs let only that toolset's executor write the topic.
        toolset = processor_context.input_topic.partition(".")[2]
        # Only the latest are forwarded, since the gates that carry them serve every toolset.
        probes: dict[tuple[str, int], OutputProbe] = {}
        changed_tools: ChangedTools | None = None
        for message in messages:
            if isinstance(message, Dispatch):
                open_call = OpenCall(message.envelope, message.toolset, context.now)
                context.state.insert_value(f"{CallPhase.DISPATCHED}/{message.envelope.ref}", open_call)
            elif isinstance(message, AdmissionProbe):
                context.send_message("budget", processor_context.partition, message)
            elif isinstance(message, OutputProbe):
                message.toolset = toolset
                probes[message.tenant, message.partition] = message
            elif isinstance(message, ChangedTools):
                changed_tools = message
            elif isinstance(message, TrimRequest):
                if 0 <= message.partition < context.control.deployment["partitions"]:
                    topic = load_topology().stages["executor"].input.format(toolset=toolset)
                    self._trim_offsets[Partition(topic, message.partition)] = message.before_offset
            elif isinstance(message, ReconciliationStop | FunctionResult):
                _apply_reconciliation_message(message, toolset, context)
            elif not self._apply_report(message, toolset, context):
                discarded_count += not processor_context.progress.postpone_message()
        for probe in probes.values():
            context.send_message("idempotency", processor_context.partition, probe)
        if changed_tools:
            _forward_changed_tools(changed_tools, toolset, context)
        if discarded_count:
            logger.warning(
                "%d reports from toolset %s match no open call of its own", discarded_count, toolset
            )
        if self._silence_check_time is not None and self._silence_check_time <= context.now:
            self._silence_check_time = _expire_silent_writes(context)
        self._reconciliation_time = reconciliation.run_due_attempts(self._reconciliation_time, context)
        self._update_wakeup_time()

    def _update_wakeup_time(self) -> None:
        times = self._silence_check_time, self._reconciliation_time
        self.next_wakeup_time = min((time for time in times if time is not None), default=None)

    def on_commit(self) -> None:
        # In the background, since an executor can ask as often as it likes.
        if self._trim_offsets and (self._trim_task is None or self._trim_task.done()):
            self._trim_task = asyncio.create_task(self._trim_topics())

    def on_partition_revoked(self) -> None:
        if self._trim_task:
            self._trim_task.cancel()

    async def _trim_topics(self) -> None:
        while self._trim_offsets:
            partition = next(iter(self._trim_offsets))  # The oldest, so that no executor starves another.
            with suppress(GatelineError):  # A later request covers the same records.
                await self._log.delete_records(partition, self._trim_offsets.pop(partition))

    def _apply_report(self, report: ExecutorReport, toolset: str, context: StageContext) -> bool:
        """The state machine of a dispatched call. Returns False if `report` is not one of its transitions."""
        phase, open_call = _find_open_call(report, context)
        if open_call is None or open_call.toolset != toolset:
            return False
        envelope = open_call.envelope
        is_write = envelope.side_effect is SideEffect.WRITE
        next_phase: CallPhase | None
        match phase, report:
            case CallPhase.DISPATCHED, ToolStarted(attempt=1):
                _journal_start(open_call, report.time, context)
                next_phase = CallPhase.RUNNING
                if is_write and self._silence_check_time is None:
                    self._silence_check_time = _compute_silence_deadline(open_call, context)
            case CallPhase.RUNNING, ToolFinished():
                result = _convert_result(report, envelope)
                is_running = report.is_running and result.outcome is Outcome.UNKNOWN
                _finish_call(
                    open_call, result, context, is_running=is_running, was_launched=not report.is_orphan
                )
                next_phase = CallPhase.UNKNOWN if is_running else None
            case CallPhase.RUNNING, ToolStarted() if (
                not is_write and envelope.attempt < report.attempt <= MAX_ATTEMPTS
            ):
                envelope.attempt = report.attempt
                _journal_start(open_call, report.time, context)
                next_phase = CallPhase.RUNNING
            case CallPhase.DISPATCHED, ToolDeclined():
                context.refuse_call(envelope, report.code, gate="executor")
                next_phase = None
            case CallPhase.UNKNOWN, ToolFinished() if entry := reconciliation.load_entry(report.ref, context):
                if report.is_running:
                    reconciliation.mark_running(entry, context)
                    return True
                reconciliation.apply_late_result(entry, _convert_result(report, entry.envelope), context)
                next_phase = None
            case CallPhase.UNKNOWN, ToolFinished(is_running=True):
                # It was silent until now. Nobody may resolve it as not done while the tool runs.
                context.send_settlements(envelope, Settlement(envelope.ref, Outcome.UNKNOWN, running=True))
                return True
            case CallPhase.UNKNOWN, ToolFinished():
                late_result = LateResult(
                    envelope.ref, envelope.key or "", envelope, _convert_result(report, envelope)
                )
                context.send_message("idempotency", envelope.partition, late_result)
                next_phase = None
            case _:
                return False
        _move_call(open_call, phase, next_phase, context)
        return True


def _apply_reconciliation_message(
    message: ReconciliationStop | FunctionResult, toolset: str, context: StageContext
) -> None:
    """An answer can arrive after its call was settled, so one that matches no entry is not an error."""
    if (entry := reconciliation.load_entry(message.ref, context)) is None:
        return
    if isinstance(message, ReconciliationStop):
        reconciliation.stop_attempts(entry, context)
    elif entry.toolset == toolset:
        reconciliation.apply_answer(entry, message, context)


def _forward_changed_tools(report: ChangedTools, toolset: str, context: StageContext) -> None:
    """Keep only the toolset's own tools, which also bounds the message's size."""
    digests = {
        name: digest
        for name, digest in report.digests.items()
        if (tool := context.control.tools.get(name))
        and tool.toolset == toolset
        and re.fullmatch("[0-9a-f]{64}", digest)
    }
    context.send_message("budget", context.processor_context.partition, ChangedTools(digests, toolset))


def _validate_report(report: _UntrustedMessage, control: Control) -> _UntrustedMessage:
    """Raise `ValueError` unless an unmodified executor could have sent `report`."""
    if isinstance(report, ToolDeclined) and report.code not in _DECLINE_CODES:
        raise ValueError(f"an executor cannot decline a call with {report.code}")
    if isinstance(report, OutputProbe) and not (
        report.tenant in control.tenants
        and 0 <= report.partition < control.deployment["partitions"]
        and 0 <= report.position < 2**63
    ):
        raise ValueError("the probe's `tenant`, `partition` or `position` is out of range")
    if isinstance(report, ToolFinished):
        if report.code not in _CODES_BY_OUTCOME.get(report.outcome, ()) or (report.output and report.code):
            raise ValueError("`outcome`, `code` and `output` contradict each other")
        if len(report.output) > (max_bytes := control.scale_size_limit(MAX_OUTPUT_BYTES)):
            raise ValueError(f"`output` is {len(report.output):,} bytes; the limit is {max_bytes:,}")
        _validate_omitted(report.omitted)
        validate_output(report.output)
    elif isinstance(report, FunctionResult):
        validate_function_result(report, control.scale_size_limit(MAX_OUTPUT_BYTES))
        _validate_omitted(report.omitted)
        if report.function != RECONCILER or (
            report.is_done and report.code not in _CODES_BY_OUTCOME[Outcome.DONE]
        ):
            raise ValueError("`function` is not the reconciler, or `code` contradicts `is_done`")
    elif isinstance(report, TrimRequest) and not 0 <= report.before_offset < _MAX_INTEGER:
        raise ValueError("`before_offset` is not an offset")
    return report


def _validate_omitted(omitted: OmittedOutput | None) -> None:
    if omitted and not (
        0 <= omitted["size"] < _MAX_INTEGER and re.fullmatch("[0-9a-f]{64}", omitted["digest"])
    ):
        raise ValueError("`omitted` is not a size and a SHA-256 digest")


def _find_open_call(report: ExecutorReport, context: StageContext) -> tuple[CallPhase, OpenCall | None]:
    """Look first in the phase that `report` usually follows, since each miss is a database query."""
    for phase in (CallPhase.RUNNING, CallPhase.UNKNOWN) if isinstance(report, ToolFinished) else CallPhase:
        if open_call := context.state.load_value(f"{phase}/{report.ref}", OpenCall):
            break
    return phase, open_call


def _move_call(
    open_call: OpenCall, phase: CallPhase, next_phase: CallPhase | None, context: StageContext
) -> None:
    context.state.delete_value(f"{phase}/{open_call.envelope.ref}")
    if next_phase is CallPhase.UNKNOWN:
        # A late result may never come, and erasure does not reach this entry, so it keeps no content.
        open_call.envelope = msgspec.structs.replace(
            open_call.envelope, request=None, refreshed_resource=None, earlier_error=None
        )
    if next_phase:
        context.state.insert_value(f"{next_phase}/{open_call.envelope.ref}", open_call)


def _journal_start(open_call: OpenCall, reported_time: int, context: StageContext) -> None:
    envelope = open_call.envelope
    open_call.time = min(max(reported_time, envelope.reserved_at or 0), context.now)
    # To an auditor, a key implies a policy decision. An unchecked READ has one only for its resends.
    is_unchecked_read = envelope.side_effect is SideEffect.READ and not (
        envelope.policy_decision or envelope.signatures or envelope.confirmed_digest
    )
    context.journal_event(
        envelope,
        StartedEvent,
        None,
        "executor",
        time=open_call.time,
        side_effect=envelope.side_effect,
        mode=envelope.mode,
        digest=envelope.digest,
        key=None if is_unchecked_read else envelope.key,
        key_reuse=envelope.key_reuse,
        resend=None if envelope.side_effect is SideEffect.READ else envelope.resend_digest,
        attempt=envelope.attempt,
        cost=envelope.cost,
        locks=envelope.locks or None,
        loaded=envelope.load_time,
        resource_costs=envelope.resource_costs,
        reserved=envelope.reserved_at,
        charges=[charge for charge in envelope.charges or () if charge["max"] and charge["amount"] != "0"],
        signatures=[signature["token"] for signature in envelope.signatures or ()],
    )


def _convert_result(report: ToolFinished, envelope: CallEnvelope) -> ExecutionResult:
    outcome, code, is_write = report.outcome, report.code, envelope.side_effect is SideEffect.WRITE
    if outcome in (Outcome.FAILED, Outcome.UNKNOWN):
        # A WRITE that did not return may have taken effect. Any other call cannot have.
        outcome, code = (
            (Outcome.UNKNOWN, Code.OUTCOME_UNKNOWN) if is_write else (Outcome.FAILED, Code.TOOL_FAILED)
        )
    elif outcome is Outcome.NOT_DONE and envelope.attempt > 1:
        outcome = Outcome.FAILED  # Charge for the first attempt, which ran.
    elif outcome is Outcome.NOT_DONE:
        envelope.function_ran |= report.function_ran  # It is already set if a loader ran.
    return ExecutionResult(
        outcome,
        code,
        str(report.output, "utf-8") or None,
        report.detail and report.detail[:MAX_DETAIL_LENGTH],
        report.error and report.error[: 2 * MAX_DETAIL_LENGTH],
        report.omitted,
    )


def _finish_call(
    open_call: OpenCall,
    result: ExecutionResult,
    context: StageContext,
    *,
    is_running: bool,
    was_launched: bool,
) -> None:
    envelope = open_call.envelope
    if result.code is Code.UPSTREAM_AUTHORIZATION_REQUIRED:  # The executor may not choose the link.
        result.detail = describe_consent_link(envelope, context.control)
    if result.outcome is not Outcome.UNKNOWN:
        context.journal_execution_result(envelope, FinishedEvent, result, "executor")
        return context.settle_call(envelope, result)
    envelope.function_ran = True  # Needed if the outcome is resolved as not done.
    if tool := reconciliation.find_reconciling_tool(envelope, open_call.toolset, context):
        # A process that has not reported on the call may still launch it.
        launch_time = min(open_call.time + MAX_LAUNCH_DELAY_MS, context.now if was_launched else _MAX_INTEGER)
        return reconciliation.begin_attempts(
            envelope, tool, result, context, latest_launch_time=launch_time, is_running=is_running
        )
    context.journal_execution_result(envelope, FinishedEvent, result, "executor")
    context.send_settlements(envelope, Settlement(envelope.ref, Outcome.UNKNOWN, running=is_running))
    return context.send_message("approval", envelope.partition, UnknownOutcome(envelope, result))


def _compute_silence_deadline(open_call: OpenCall, context: StageContext) -> int:
    return open_call.time + round(context.control.deployment["max_tool_timeout"] * 1000) + _SILENCE_MARGIN_MS


def _expire_silent_writes(context: StageContext) -> int | None:
    """Declare unknown each started WRITE whose executor is silent. Return the time to check again."""
    next_times = []
    for key in context.state.list_keys(f"{CallPhase.RUNNING}/"):
        open_call = context.state.load_value(key, OpenCall)
        if open_call is None or open_call.envelope.side_effect is not SideEffect.WRITE:
            continue
        deadline = _compute_silence_deadline(open_call, context)
        topic = (context.spec.toolset_input or "").format(toolset=open_call.toolset)
        # The outcome may be on the topic and unread, for example if this stage was stopped.
        if deadline > context.now or not context.processor_context.progress.is_caught_up(
            topic, deadline, open_call.envelope.ref
        ):
            next_times.append(max(deadline, context.now + _CATCH_UP_POLL_MS))
            continue
        _finish_call(open_call, _SILENT_RESULT, context, is_running=False, was_launched=False)
        _move_call(open_call, CallPhase.RUNNING, CallPhase.UNKNOWN, context)
    return min(next_times, default=None)
