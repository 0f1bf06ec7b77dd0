"""Routes a call that has a loader or locks, once it is known not to be a retry.

The call takes its key and joins its locks' queues, waits until it holds them all, and then has its resource
loaded. It returns here through the budget gate after each wait and each load.
"""

from gateline.core.call_envelope import CallEnvelope
from gateline.core.codes import Code
from gateline.stages.common.context import StageContext
from gateline.stages.common.decisions import PASS, GateDecision, Pass, Refuse
from gateline.stages.idempotency import keys, locks, resends
from gateline.stages.idempotency.entries import KeyEntry, KeyState
from gateline.stages.idempotency.locks import LockEvent, LockStatus
from gateline.stages.idempotency.release_history import get_release_history

_TO_RESOURCE_STAGE = Pass("resource")


def route_call(
    envelope: CallEnvelope, entry: KeyEntry, earlier_entry: KeyEntry | None, context: StageContext
) -> GateDecision:
    """`earlier_entry` names another call that has the key, if there is one."""
    is_loaded, envelope.is_loaded, envelope.policy_decision = envelope.is_loaded, False, None
    if earlier_entry and earlier_entry.state is KeyState.OPEN:
        # This call could overtake the holder, which the policy may yet deny.
        envelope.is_waiting = True
        keys.enqueue_call(envelope, entry, context)
        return _TO_RESOURCE_STAGE
    needs_load = envelope.has_loader and not is_loaded
    if envelope.budget_refusal and (needs_load or not earlier_entry):
        # The refusal reveals the resource's cost, so the policy must have the chance to deny the call.
        return PASS if is_loaded else Refuse(*envelope.budget_refusal)
    if earlier_entry:
        envelope.is_key_taken = not needs_load
    elif envelope.key and not (is_loaded and _has_key_and_locks(envelope, entry)):
        status = _acquire_key_and_locks(envelope, entry, context)
        if status is LockStatus.REFUSED:
            return Refuse(Code.RESOURCE_LOCKED)
        if status is LockStatus.QUEUED:
            envelope.is_waiting = True
            return _TO_RESOURCE_STAGE
        if is_loaded and envelope.locks:
            history = get_release_history(context.state)
            needs_load = not history.is_unchanged(envelope.locks, envelope.release_position)
    if needs_load:
        envelope.load_time = context.now
        if envelope.lock_secret:
            envelope.release_position = get_release_history(context.state).position
    return _TO_RESOURCE_STAGE if needs_load else PASS


def _has_key_and_locks(envelope: CallEnvelope, entry: KeyEntry) -> bool:
    return entry.ref == envelope.ref and not entry.is_waiting and entry.locks == envelope.locks


def _acquire_key_and_locks(envelope: CallEnvelope, entry: KeyEntry, context: StageContext) -> LockStatus:
    if entry.locks and entry.locks != envelope.locks:
        locks.apply_event(entry.locks, envelope.ref, LockEvent.ABANDONED, context)
    keys.acquire_key(envelope, entry, context)
    resends.register_call(envelope, context)
    return locks.apply_event(envelope.locks or (), envelope.ref, LockEvent.REQUESTED, context)
