"""Restores the keys and rejections that `gateline recover` found in an audit export."""

from gateline.core.call_envelope import Outcome
from gateline.core.codes import Code
from gateline.core.messages import ActionRejection, ExecutionResult, RecoveredKey, UnknownOutcome
from gateline.stages.common.context import StageContext
from gateline.stages.idempotency import locks
from gateline.stages.idempotency.entries import KeyEntry, KeyState, Rejection, load_entry, save_entry


def restore_key(recovered: RecoveredKey, context: StageContext) -> None:
    """The entry has no owner, so a retry gets the call's status and no output."""
    if reuse := recovered.key_reuse:
        first_entry = load_entry(reuse.first_key, context)
        if not first_entry.latest_reuse or first_entry.latest_reuse.generation < reuse.generation:
            first_entry.latest_reuse = reuse
            save_entry(reuse.first_key, first_entry, context)
    # A parked holder has not run. Any other has, or may have, and so already keeps the key from running.
    if load_entry(recovered.key, context).state not in (KeyState.FREE, KeyState.PARKED):
        return
    entry = KeyEntry(
        KeyState.DONE,
        recovered.id,
        recovered.ref,
        recovered.started,
        recovered.fingerprint,
        code=recovered.code,
        finished=recovered.finished,
        resend_key=recovered.resend_key,
    )
    # The chain has no acknowledgments, so the call counts as unacknowledged unless a later one is registered.
    if entry.resend_key and load_entry(context.state.get(entry.resend_key), context).since <= entry.since:
        context.state.put_value(entry.resend_key, recovered.key)
    if envelope := recovered.unknown_call:
        entry.state, entry.code, entry.locks = KeyState.UNKNOWN, Code.OUTCOME_UNKNOWN, envelope.locks
        for event in locks.LockEvent.REQUESTED, locks.LockEvent.UNKNOWN:
            locks.apply_event(entry.locks or (), entry.ref or "", event, context)
        detail = (
            f"call {recovered.id} started after the backup from which this deployment was restored."
            " Its arguments are not shown here: look for it in the audit export"
        )
        result = ExecutionResult(Outcome.UNKNOWN, Code.OUTCOME_UNKNOWN, detail=detail)
        context.send_message("approval", envelope.partition, UnknownOutcome(envelope, result))
    save_entry(recovered.key, entry, context)


def restore_key_rejection(event: ActionRejection, rejection: Rejection, context: StageContext) -> None:
    entry = load_entry(event.key, context)
    entry.rejections = (entry.rejections or {}) | {event.fingerprint or "": rejection}
    save_entry(event.key, entry, context)
