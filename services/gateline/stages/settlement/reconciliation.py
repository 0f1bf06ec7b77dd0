"""Asks a tool's reconciler about a WRITE whose outcome is unknown, with backoff, until it is settled."""

from enum import StrEnum

import msgspec

from gateline.core.call_envelope import CallEnvelope, Outcome
from gateline.core.call_events import FinishedEvent, LateEvent, ReconcilerAnswer, ReconciliationEvent
from gateline.core.catalog import RECONCILER, ToolSpec
from gateline.core.codes import Code
from gateline.core.limits import MAX_DETAIL_LENGTH
from gateline.core.messages import (
    ExecutionResult,
    FunctionResult,
    LateResult,
    ReconciliationStatus,
    ReconciliationUpdate,
    Settlement,
    UnknownOutcome,
)
from gateline.stages.common.context import StageContext
from gateline.stages.common.function_calls import request_function
from gateline.stream.state import StateStore

HOLD_MS = 10_000
"""How long the caller waits for the reconciler's first answer before it gets UNKNOWN."""
ESCALATION_DELAY_MS = 300_000
"""How long the reconciler may give no usable answer before a person is asked."""
START_TIMEOUT_MS = 20_000
"""How long a request may wait for a worker."""
INITIAL_BACKOFF_MS = 1000
MAX_BACKOFF_MS = 900_000
_MAX_CALLS_PER_BATCH = 500
_DUE_PREFIX = "reconcile-at/"


class ReconciliationPhase(StrEnum):
    HELD = "held"
    """To everything but the journal, the call is still running."""
    PUBLISHED = "published"
    """The result is UNKNOWN, and no person has been asked."""
    ESCALATED = "escalated"
    RESOLVED = "resolved"
    """A person resolved the call during an attempt, whose answer may contradict them."""


class Reconciliation(msgspec.Struct, omit_defaults=True, gc=False):
    """The state entry `reconciling/REF`."""

    envelope: CallEnvelope
    toolset: str
    result: ExecutionResult
    """Why the outcome is unknown."""
    not_done_time: int | None
    """From this time the tool's request can no longer arrive. None without `max_delivery_delay`."""
    stalled_since: int
    """Since this time the reconciler has given no usable answer."""
    is_running: bool = False
    phase: ReconciliationPhase = ReconciliationPhase.HELD
    attempt: int = 0
    asked_time: int = 0
    answer_deadline: int | None = None
    """Set while an attempt awaits its answer."""
    is_conclusive: bool = False
    """The current attempt began after `not_done_time`, and after the tool's function had ended."""
    answer: ReconcilerAnswer | None = None
    detail: str | None = None
    due_time: int | None = None
    """The time in this call's `reconcile-at/TIME/REF` entry."""


def load_entry(ref: str, context: StageContext) -> Reconciliation | None:
    return context.state.load_value(f"reconciling/{ref}", Reconciliation)


def find_reconciling_tool(envelope: CallEnvelope, toolset: str, context: StageContext) -> ToolSpec | None:
    """Return the call's tool if it has a reconciler, and is still the tool that ran."""
    tool = context.control.tools.get(envelope.tool)
    is_unchanged = tool and tool.toolset == toolset and tool.matches_digest(envelope.tool_digest)
    return tool if tool and is_unchanged and RECONCILER in tool.functions else None


def begin_attempts(
    envelope: CallEnvelope,
    tool: ToolSpec,
    result: ExecutionResult,
    context: StageContext,
    *,
    latest_launch_time: int,
    is_running: bool,
) -> None:
    delay = tool.max_delivery_delay_ms
    not_done_time = delay and latest_launch_time + delay
    context.journal_execution_result(
        envelope, FinishedEvent, result, "executor", reconciling=True, max_delivery_delay=delay
    )
    entry = Reconciliation(envelope, tool.toolset, result, not_done_time, context.now, is_running)
    _start_attempt(entry, context)


def get_next_due_time(state: StateStore) -> int | None:
    return next((int(key.split("/")[1]) for key in state.list_keys(_DUE_PREFIX, 1)), None)


def run_due_attempts(next_due_time: int | None, context: StageContext) -> int | None:
    """Start the attempts and apply the timeouts that are due. Return the new `next_due_time`.

    Listing keys flushes the state's cache, so it happens only if an entry has changed or is due.
    """
    if _DUE_PREFIX not in context.memo and (next_due_time is None or next_due_time > context.now):
        return next_due_time
    for key in context.state.list_keys(_DUE_PREFIX, _MAX_CALLS_PER_BATCH):
        _, due_time, ref = key.split("/", 2)
        if int(due_time) > context.now or context.processor_context.is_full:
            break
        entry = load_entry(ref, context)
        assert entry is not None, "`_save_entry` writes both keys"
        if entry.answer_deadline is None:
            _start_attempt(entry, context)
        elif entry.answer_deadline <= context.now:
            _record_open_answer(entry, ReconcilerAnswer.TIMEOUT, None, context)
        else:
            _publish_unknown(entry, context)
            _save_entry(entry, entry.answer_deadline, context)
    return get_next_due_time(context.state)


def apply_answer(entry: Reconciliation, answer: FunctionResult, context: StageContext) -> None:
    """`Done` is valid from any attempt. Any other answer counts only for the current one."""
    detail = answer.detail and answer.detail[:MAX_DETAIL_LENGTH]
    if answer.is_done:
        code = None if answer.omitted else answer.code
        output = str(answer.output, "utf-8") or None
        result = ExecutionResult(Outcome.DONE, code, output, detail, omitted=answer.omitted)
        _settle_call(entry, result, context, entry.asked_time)
    elif answer.sequence != entry.attempt or entry.answer_deadline is None:
        pass
    elif answer.code is Code.OUTCOME_NOT_DONE and entry.is_conclusive:
        result = ExecutionResult(Outcome.NOT_DONE, Code.OUTCOME_NOT_DONE, detail=detail)
        _settle_call(entry, result, context, entry.asked_time)
    elif answer.code is Code.OUTCOME_NOT_DONE:
        _record_open_answer(entry, ReconcilerAnswer.NOT_DONE, detail, context)
    elif answer.code is Code.OUTCOME_UNKNOWN:
        _record_open_answer(entry, ReconcilerAnswer.UNKNOWN, None, context)
    elif answer.code is Code.DEADLINE_PASSED:
        _record_open_answer(entry, ReconcilerAnswer.TIMEOUT, None, context)
    else:
        _record_open_answer(entry, ReconcilerAnswer.FAILED, detail or answer.code, context)


def mark_running(entry: Reconciliation, context: StageContext) -> None:
    """An executor that was silent has reported that the tool's function is still running."""
    entry.is_running, entry.is_conclusive = True, False
    if entry.phase is not ReconciliationPhase.HELD:
        context.send_settlements(
            entry.envelope, Settlement(entry.envelope.ref, Outcome.UNKNOWN, running=True)
        )
    _save_entry(entry, entry.due_time, context)


def apply_late_result(entry: Reconciliation, result: ExecutionResult, context: StageContext) -> None:
    """The tool's function has ended after its outcome was recorded as unknown."""
    if result.outcome is not Outcome.UNKNOWN:
        return _settle_call(entry, result, context)
    if entry.phase is ReconciliationPhase.HELD:
        context.journal_execution_result(entry.envelope, LateEvent, result, "executor")
    else:
        _send_late_result(entry, result, context)
    entry.is_running = False
    return _save_entry(entry, entry.due_time if entry.answer_deadline else context.now, context)


def stop_attempts(entry: Reconciliation, context: StageContext) -> None:
    """A person has resolved the call."""
    entry.phase = ReconciliationPhase.RESOLVED
    _save_entry(entry, entry.answer_deadline, context)


def _start_attempt(entry: Reconciliation, context: StageContext) -> None:
    envelope, now = entry.envelope, context.now
    entry.attempt += 1
    if (tool := find_reconciling_tool(envelope, entry.toolset, context)) is None:
        entry.stalled_since = min(entry.stalled_since, now - ESCALATION_DELAY_MS)
        detail = "the tool was changed or removed, or no longer has a reconciler"
        return _record_open_answer(entry, ReconcilerAnswer.FAILED, detail, context)
    deadline = now + START_TIMEOUT_MS
    request_function(
        envelope, RECONCILER, context, toolset=entry.toolset, sequence=entry.attempt, deadline=deadline
    )
    entry.asked_time, entry.answer_deadline = now, deadline + round(tool.timeout * 1000)
    entry.is_conclusive = (
        entry.not_done_time is not None and now >= entry.not_done_time and not entry.is_running
    )
    is_held = entry.phase is ReconciliationPhase.HELD
    return _save_entry(entry, now + HOLD_MS if is_held else entry.answer_deadline, context)


def _record_open_answer(
    entry: Reconciliation, answer: ReconcilerAnswer, detail: str | None, context: StageContext
) -> None:
    """End the current attempt with an answer that does not settle the call, and schedule the next."""
    if entry.phase is ReconciliationPhase.RESOLVED:
        return _save_entry(entry, None, context)
    envelope, now = entry.envelope, context.now
    has_changed = answer is not entry.answer
    entry.answer, entry.detail, entry.answer_deadline = answer, detail, None
    due_time = now + min(INITIAL_BACKOFF_MS << min(entry.attempt - 1, 20), MAX_BACKOFF_MS)
    is_not_done = answer is ReconcilerAnswer.NOT_DONE and not entry.is_running
    if is_not_done and entry.not_done_time is not None:
        entry.stalled_since = due_time = min(due_time, max(entry.not_done_time, now))
    is_advice = is_not_done and entry.not_done_time is None
    escalation_time = now if is_advice else entry.stalled_since + ESCALATION_DELAY_MS
    is_escalating = entry.phase is not ReconciliationPhase.ESCALATED and escalation_time <= now
    if has_changed or is_escalating:
        context.journal_event(
            envelope, ReconciliationEvent, attempt=entry.attempt, answer=answer, escalated=is_escalating
        )
    status = ReconciliationStatus(attempts=entry.attempt, answer=answer, detail=detail)
    if is_escalating:
        is_published = entry.phase is not ReconciliationPhase.HELD
        if not is_published:
            _send_unknown_settlement(entry, context)
        entry.phase = ReconciliationPhase.ESCALATED
        context.send_message(
            "approval", envelope.partition, UnknownOutcome(envelope, entry.result, status, is_published)
        )
    elif entry.phase is not ReconciliationPhase.ESCALATED:
        _publish_unknown(entry, context)
        due_time = min(due_time, escalation_time)
    elif has_changed:
        context.send_message("approval", envelope.partition, ReconciliationUpdate(envelope.ref, status))
    return _save_entry(entry, due_time, context)


def _publish_unknown(entry: Reconciliation, context: StageContext) -> None:
    if entry.phase is ReconciliationPhase.HELD:
        entry.phase = ReconciliationPhase.PUBLISHED
        _send_unknown_settlement(entry, context)
        context.publish_execution_result(entry.envelope, entry.result)


def _send_unknown_settlement(entry: Reconciliation, context: StageContext) -> None:
    settlement = Settlement(entry.envelope.ref, Outcome.UNKNOWN, running=entry.is_running)
    context.send_settlements(entry.envelope, settlement)


def _settle_call(
    entry: Reconciliation, result: ExecutionResult, context: StageContext, asked_time: int | None = None
) -> None:
    """`asked_time` is None if `result` is from the tool's function."""
    if entry.phase is ReconciliationPhase.HELD:
        context.journal_execution_result(
            entry.envelope, LateEvent, result, "executor", reconciler_asked=asked_time
        )
        context.settle_call(entry.envelope, result)
    else:
        _send_late_result(entry, result, context, asked_time)
    _save_entry(entry, None, context)


def _send_late_result(
    entry: Reconciliation, result: ExecutionResult, context: StageContext, asked_time: int | None = None
) -> None:
    """The idempotency gate holds the unknown outcome, and decides whether a person resolved it first."""
    envelope, has_request = entry.envelope, entry.phase is not ReconciliationPhase.PUBLISHED
    message = LateResult(envelope.ref, envelope.key or "", envelope, result, asked_time, has_request)
    context.send_message("idempotency", envelope.partition, message)


def _save_entry(entry: Reconciliation, due_time: int | None, context: StageContext) -> None:
    """With no `due_time`, delete the entry."""
    ref = entry.envelope.ref
    if entry.due_time is not None:
        context.state.delete_value(f"{_DUE_PREFIX}{entry.due_time:015d}/{ref}")
    if due_time is not None:
        context.state.put_value(f"{_DUE_PREFIX}{due_time:015d}/{ref}", True)
        context.processor_context.output_bytes += len(entry.envelope.request or "")
    entry.due_time, context.memo[_DUE_PREFIX] = due_time, True
    context.state.put_value(f"reconciling/{ref}", None if due_time is None else entry)
