"""The state machine of an idempotency key."""

from gateline.core.call_envelope import CallEnvelope, Outcome
from gateline.core.call_events import LateEvent, ResolvedEvent, ResultAfterResolutionEvent
from gateline.core.catalog import SideEffect
from gateline.core.codes import Code, Receipt
from gateline.core.limits import OUTPUT_RETENTION_MS
from gateline.core.messages import (
    ExecutionResult,
    KeyEvent,
    LateResult,
    OutputErasure,
    ReconciliationStop,
    Resolution,
    ResolutionReceipt,
    ResolvedOutcome,
    Settlement,
)
from gateline.stages.common.context import StageContext
from gateline.stages.idempotency import locks, resends, slow_reads
from gateline.stages.idempotency.entries import (
    KeyEntry,
    KeyState,
    Rejection,
    StoredOutput,
    load_entry,
    save_entry,
)
from gateline.stream.state import make_expiry_key

_STATE_BY_OUTCOME = {
    Outcome.DONE: KeyState.DONE,
    Outcome.UNKNOWN: KeyState.UNKNOWN,
    Outcome.PARKED: KeyState.PARKED,
}
"""Any other outcome releases the key."""


def apply_event(event: KeyEvent, context: StageContext) -> None:
    """The transitions of a held key. To a call that is not its holder, the key counts as free.

    Only this gate changes the result that a retry gets, so it also decides whether the tool's late result or
    an approver's resolution came first.
    """
    entry = load_entry(event.key, context)
    match entry.state if entry.ref == event.ref else KeyState.FREE, event:
        case KeyState.OPEN, Settlement(outcome=Outcome.PARKED) if (
            entry.approval_id and context.processor_context.is_redelivery
        ):
            pass  # The call has been approved and may be running. A parked call could lose its key.
        case KeyState.OPEN | KeyState.PARKED, Settlement() as settlement:
            _store_outcome(entry, settlement, context)
        case KeyState.FREE, Settlement():
            _dequeue_call(event.key, event.ref, entry, context)
        case KeyState.UNKNOWN, Settlement(outcome=Outcome.UNKNOWN, running=True) as settlement:
            _store_outcome(entry, settlement, context)
        case KeyState.UNKNOWN, LateResult() as late:
            context.journal_execution_result(
                late.envelope, LateEvent, late.result, reconciler_asked=late.reconciler_asked
            )
            _replace_outcome(late.envelope, late.result, entry, context, has_request=late.has_request)
        case KeyState.DONE, LateResult() as late:
            # It is already resolved as done. Keep that, and journal the late result for auditors.
            result = (
                ExecutionResult(late.result.outcome, late.result.code) if entry.is_erased else late.result
            )
            _journal_result_after_resolution(late, result, Outcome.NOT_DONE, context)
        case KeyState.FREE, LateResult(result=ExecutionResult(outcome=Outcome.DONE)) as late:
            # It was resolved as not done while its executor was silent. The call may have been erased since.
            result = ExecutionResult(Outcome.DONE, late.result.code)
            _journal_result_after_resolution(late, result, Outcome.DONE, context)
        case KeyState.OPEN, LateResult() | Resolution() if (
            context.processor_context.progress.postpone_message()
        ):
            pass  # Its call's settlement may be quarantined.
        case KeyState.UNKNOWN, Resolution() as resolution:
            _send_receipt(resolution, _apply_resolution(resolution, entry, context), context)
        case _, Resolution() as resolution:
            _send_receipt(resolution, Receipt.CLOSED, context)
        case state, OutputErasure() if state is not KeyState.FREE:
            _erase_output(event.key, entry, context)
        case _:
            pass  # The event is repeated, or its call no longer holds the key.


def acquire_key(envelope: CallEnvelope, entry: KeyEntry, context: StageContext) -> None:
    """Take a free key, or reopen the key that the call held while it was parked."""
    holder = _describe_holder(envelope)
    # An approved call's entry has no `approval_id` if the settlement that parked it is quarantined.
    holder.approval_id = entry.approval_id or (
        envelope.id if envelope.signatures or envelope.confirmed_digest else None
    )
    holder.is_erased, holder.locks = entry.is_erased, envelope.locks
    if entry.ref == envelope.ref:
        holder.labels, holder.joined_sessions = entry.labels, entry.joined_sessions
    holder.queue, holder.rejections = entry.queue, entry.rejections
    if entry.ref or entry.rejections:
        save_entry(envelope.key, holder, context)
    else:
        context.state.insert_value(f"key/{envelope.key}", holder)
    envelope.holds_key = True


def enqueue_call(envelope: CallEnvelope, entry: KeyEntry, context: StageContext) -> None:
    """Queue the call for the key, in case the policy denies the earlier calls.

    Those reach the policy gate first, so their settlements arrive here before this call returns.
    """
    entry.queue = (entry.queue or {}) | {envelope.ref: _describe_holder(envelope)}
    save_entry(envelope.key, entry, context)
    envelope.holds_key = True


def _dequeue_call(key: str, ref: str, entry: KeyEntry, context: StageContext) -> None:
    if entry.queue and entry.queue.pop(ref, None):
        save_entry(key, entry, context)


def _store_outcome(entry: KeyEntry, settlement: Settlement, context: StageContext) -> None:
    key, state = settlement.key, _STATE_BY_OUTCOME.get(settlement.outcome)
    if entry.locks or entry.queue:
        _notify_waiters(entry, state, context)
    if state in (KeyState.DONE, KeyState.UNKNOWN) and not entry.is_read:
        slow_reads.record_write(entry, context)
    # A READ has a key only so that a resend finds it if it is parked or slow.
    if state is None or (state is KeyState.DONE and entry.is_read and not entry.approval_id):
        if not slow_reads.retain_read(key, entry, settlement.outcome, context):
            resends.unregister_call(key, entry, context)
        return save_entry(key, _transfer_key(entry, settlement.rejected_until, context.now), context)
    entry.state, entry.code, entry.is_running = state, settlement.code, settlement.running
    entry.approval_id, entry.grant = settlement.approval_id or entry.approval_id, settlement.grant
    if settlement.output is not None or settlement.detail is not None:
        entry.output_key = make_expiry_key(context.now + OUTPUT_RETENTION_MS, f"output/{entry.ref}")
        context.state.put_value(entry.output_key, StoredOutput(settlement.output, settlement.detail))
    if state is KeyState.DONE:
        entry.finished, entry.joined_sessions = context.now, None
        resends.record_result(entry, context)
    elif state is KeyState.PARKED and entry.is_read:
        resends.register_parked_read(key, entry, context)
    return save_entry(key, entry, context)


def _journal_result_after_resolution(
    late: LateResult, result: ExecutionResult, contradicting_outcome: Outcome, context: StageContext
) -> None:
    context.journal_execution_result(
        late.envelope,
        ResultAfterResolutionEvent,
        result,
        reconciler_asked=late.reconciler_asked,
        contradicts=result.outcome is contradicting_outcome,
    )


def _notify_waiters(entry: KeyEntry, next_state: KeyState | None, context: StageContext) -> None:
    """Pass the end of the key's holder on to its locks, and to the calls that wait for the key."""
    event = locks.LockEvent.UNKNOWN if next_state is KeyState.UNKNOWN else locks.LockEvent.ENDED
    locks.apply_event(entry.locks or (), entry.ref or "", event, context)
    if event is locks.LockEvent.ENDED:
        entry.locks = None
    # A released key passes to the first queued call, and the others continue to wait.
    queued = list((entry.queue or {}).items())[: None if next_state or entry.is_read else 1]
    locks.wake_calls((ref for ref, call in queued if call.is_waiting), context)


def _apply_resolution(resolution: Resolution, entry: KeyEntry, context: StageContext) -> Receipt:
    verdict, outcome = resolution.verdict, Outcome(resolution.verdict["decision"])
    if outcome is Outcome.NOT_DONE and entry.is_running:
        return Receipt.STILL_RUNNING
    context.journal_verdict(resolution.envelope, ResolvedEvent, verdict, resolution.note, outcome=outcome)
    result = ExecutionResult(outcome, Code.OUTCOME_NOT_DONE if outcome is Outcome.NOT_DONE else None)
    _replace_outcome(resolution.envelope, result, entry, context, verdict["approver"])
    context.send_message(
        context.spec.next or "", resolution.envelope.partition, ReconciliationStop(resolution.ref)
    )
    return Receipt.ACCEPTED


def _send_receipt(resolution: Resolution, receipt: Receipt, context: StageContext) -> None:
    context.send_message(
        "approval", resolution.envelope.partition, ResolutionReceipt(resolution.receipt_key, receipt)
    )


def _replace_outcome(
    envelope: CallEnvelope,
    result: ExecutionResult,
    entry: KeyEntry,
    context: StageContext,
    approver: str | None = None,
    *,
    has_request: bool = True,
) -> None:
    settlement = Settlement(envelope.ref, result.outcome, key=envelope.key or "")
    if result.outcome is not Outcome.UNKNOWN:
        settlement.code, settlement.output, settlement.detail = result.code, result.output, result.detail
    _store_outcome(entry, settlement, context)
    envelope.holds_key = False
    context.send_settlements(envelope, settlement)
    if result.outcome is not Outcome.UNKNOWN and not has_request:
        context.publish_execution_result(envelope, result)
    elif result.outcome is not Outcome.UNKNOWN:
        # The approval stage published the UNKNOWN result, so only it can order the final result after that.
        context.send_message(
            "approval", envelope.partition, ResolvedOutcome(envelope.ref, result.outcome, result, approver)
        )


def _erase_output(key: str, entry: KeyEntry, context: StageContext) -> None:
    if entry.output_key:
        context.state.delete_value(entry.output_key)
    # The tool may still be running. Mark the entry so that its late result is not stored.
    entry.is_erased = True
    save_entry(key, entry, context)


def _describe_holder(envelope: CallEnvelope) -> KeyEntry:
    return KeyEntry(
        state=KeyState.OPEN,
        id=envelope.id,
        ref=envelope.ref,
        since=envelope.received,
        fingerprint=envelope.fingerprint,
        owner=envelope.owner,
        context=envelope.context_digest,
        action=envelope.action_digest,
        resend_key=envelope.resend_digest and resends.get_state_key(envelope),
        is_read=envelope.side_effect is SideEffect.READ,
        is_waiting=envelope.is_waiting,
    )


def _transfer_key(entry: KeyEntry, rejected_until: int | None, now: int) -> KeyEntry:
    """Return the entry after its holder releases the key: the first queued call and unexpired rejections."""
    rejections = {
        fingerprint: rejection
        for fingerprint, rejection in (entry.rejections or {}).items()
        if rejection.until > now
    }
    if rejected_until is not None:
        rejections[entry.fingerprint or ""] = Rejection(rejected_until, entry.id, entry.owner, entry.context)
    queue = entry.queue or {}
    successor = queue.pop(next(iter(queue))) if queue else KeyEntry()
    successor.queue, successor.rejections = queue or None, rejections or None
    return successor
