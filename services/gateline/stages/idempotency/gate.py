"""Decides a call's result when its idempotency key is unused, in use or rejected.

A retry replays or joins the earlier call. Any other call whose key is in use goes to the policy gate first,
and returns here only if the policy does not deny it. A denied caller thus learns nothing about the key.
"""

from gateline.core.call_envelope import CallEnvelope, Outcome
from gateline.core.codes import Code, Refusal, Status
from gateline.core.grants import check_grant_active
from gateline.core.messages import (
    Acknowledgment,
    ActionRejection,
    ExecutionResult,
    KeyEvent,
    LabelUpdate,
    RecoveredKey,
    Settlement,
)
from gateline.core.policy import Effect
from gateline.stages.common.context import StageContext
from gateline.stages.common.decisions import (
    PASS,
    Answer,
    EarlierCall,
    GateDecision,
    Pass,
    Refuse,
)
from gateline.stages.common.labels import count_quarantined_updates
from gateline.stages.idempotency import generations, keys, recovery, resends, sessions, slow_reads, waiting
from gateline.stages.idempotency.entries import KeyEntry, KeyState, Rejection, load_entry, load_output
from gateline.stream.state import make_expiry_key

_STALE_AFTER_MS = 3_600_000
_STATUS_BY_STATE = {KeyState.OPEN: Status.PENDING, KeyState.PARKED: Status.APPROVAL_REQUIRED}


def check_call(envelope: CallEnvelope, context: StageContext) -> GateDecision:
    decision = (
        sessions.attach_session_labels(envelope, context)
        or slow_reads.join_earlier_read(envelope, context)
        or _decide_call(envelope, context)
    )
    if type(decision) is Answer:
        decision = sessions.add_retry_labels(envelope, decision, context)
    return decision


def handle_event(
    event: KeyEvent | ActionRejection | Acknowledgment | LabelUpdate | RecoveredKey, context: StageContext
) -> None:
    match event:
        case ActionRejection(caller=caller):
            rejection = Rejection(event.until, caller.id, caller.owner, caller.context)
            context.state.put_expiring(f"rejected/{event.action}", rejection)
            if event.key:
                recovery.restore_key_rejection(event, rejection, context)
        case RecoveredKey():
            recovery.restore_key(event, context)
        case LabelUpdate():
            sessions.apply_update(event, context)
            if context.processor_context.is_redelivery:
                count_quarantined_updates(event.tenant, context, -1)
        case Acknowledgment():
            resends.acknowledge_result(event, context)
            slow_reads.acknowledge_result(event, context)
        case _:
            keys.apply_event(event, context)


def _decide_call(envelope: CallEnvelope, context: StageContext) -> GateDecision:
    is_resend = resends.redirect_to_earlier_call(envelope, context)
    # Only the policy gate sends a call here with `is_key_taken` set.
    has_passed_policy, envelope.is_key_taken = envelope.is_key_taken, False
    entry = _load_live_entry(envelope, context)
    if entry.state is KeyState.DONE and not (is_resend or has_passed_policy or envelope.holds_key):
        entry, is_resend = _resolve_generation(envelope, entry, context)
    earlier_entry = (
        entry if entry.ref not in (None, envelope.ref) else _find_rejection(envelope, entry, context)
    )
    if earlier_entry and _is_retry(envelope, earlier_entry):
        return _repeat_result(envelope, earlier_entry, context, is_resend=is_resend)
    if earlier_entry and earlier_entry.owner is None:
        # Entries from the first release have no owner, so no caller can be authorized for the output.
        return _repeat_result(envelope, earlier_entry, context, is_status_only=True, is_resend=is_resend)
    if (
        earlier_entry
        and has_passed_policy
        and (earlier_entry.state is not KeyState.OPEN or envelope.holds_key)
    ):
        return _answer_other_call(envelope, earlier_entry, context)
    if envelope.budget_refusal and envelope.may_recheck:
        # Earlier retries held reservations until this gate replayed them. Those are now released.
        envelope.may_recheck = False
        return Pass("budget")
    if envelope.has_loader or envelope.locks:
        return waiting.route_call(envelope, entry, earlier_entry, context)
    if earlier_entry:
        if earlier_entry.state is KeyState.OPEN:
            keys.enqueue_call(envelope, entry, context)
        envelope.is_key_taken = True
        return PASS
    if envelope.budget_refusal:
        return Refuse(*envelope.budget_refusal)
    if envelope.key:
        keys.acquire_key(envelope, entry, context)
        resends.register_call(envelope, context)
    return PASS


def _resolve_generation(
    envelope: CallEnvelope, entry: KeyEntry, context: StageContext
) -> tuple[KeyEntry, bool]:
    """Return the entry that replaces a finished one, and whether the call is a resend.

    A generation can be an alias of another key, which can have generations of its own.
    """
    visited_keys: set[str | None] = set()
    is_resend = False
    while entry.state is KeyState.DONE and not is_resend and envelope.key not in visited_keys:
        visited_keys.add(envelope.key)
        if generations.select_generation(envelope, context):
            is_resend = resends.redirect_to_earlier_call(envelope, context)
            entry = _load_live_entry(envelope, context)
    return entry, is_resend


def _load_live_entry(envelope: CallEnvelope, context: StageContext) -> KeyEntry:
    """Return the key's entry, first releasing the key if its holder is parked with an invalid grant.

    That call can never run, so the key need not wait for the approval stage to close its request.
    """
    entry = load_entry(envelope.key, context)
    if entry.state is KeyState.PARKED and entry.grant and entry.ref != envelope.ref:
        try:
            check_grant_active(entry.grant, context.control, context.now)
        except Refusal:
            keys.apply_event(Settlement(entry.ref or "", Outcome.NOT_DONE, key=envelope.key or ""), context)
            return load_entry(envelope.key, context)
    return entry


def _find_rejection(envelope: CallEnvelope, entry: KeyEntry, context: StageContext) -> KeyEntry | None:
    """Find an unexpired rejection of the same owner and arguments, or of the same key and arguments.

    It is returned as a free key's entry that names the rejected call.
    """
    if envelope.signatures:
        return None  # An approver may reject a duplicate request and approve the original.
    rejection = (
        envelope.action_digest
        and context.state.load_unexpired(f"rejected/{envelope.action_digest}", Rejection, context.now)
    ) or (entry.rejections and entry.rejections.get(envelope.fingerprint or ""))
    if not rejection or rejection.until <= context.now:
        return None
    return KeyEntry(
        id=rejection.id, fingerprint=envelope.fingerprint, owner=rejection.owner, context=rejection.context
    )


def _has_same_arguments(envelope: CallEnvelope, earlier_entry: KeyEntry) -> bool:
    """Compare the arguments as sent, then the effective arguments, which the first release did not store."""
    if earlier_entry.fingerprint is None and earlier_entry.owner is None:
        return True  # It was recovered from an export that has no arguments.
    return earlier_entry.fingerprint == envelope.fingerprint or (
        earlier_entry.action is not None and earlier_entry.action == envelope.action_digest
    )


def _is_retry(envelope: CallEnvelope, earlier_entry: KeyEntry) -> bool:
    if earlier_entry.state is KeyState.OPEN and not _has_same_arguments(envelope, earlier_entry):
        return False  # The policy may still deny the holder, and then there is no conflict.
    if earlier_entry.owner not in (None, envelope.owner):
        return False
    has_same_context = earlier_entry.context is not None and earlier_entry.context == envelope.context_digest
    return has_same_context or earlier_entry.id in (envelope.retry_of or ())


def _answer_other_call(
    envelope: CallEnvelope, earlier_entry: KeyEntry, context: StageContext
) -> GateDecision:
    """Decide a call that is not a retry, and that the policy has not denied."""
    if earlier_entry.owner != envelope.owner:
        return Refuse(Code.IDEMPOTENCY_KEY_IN_USE)
    is_allowed = envelope.policy_decision is not None and envelope.policy_decision.effect == Effect.ALLOW
    has_output = is_allowed and earlier_entry.state is KeyState.DONE
    return _repeat_result(envelope, earlier_entry, context, is_status_only=not has_output)


def _repeat_result(
    envelope: CallEnvelope,
    entry: KeyEntry,
    context: StageContext,
    *,
    is_status_only: bool = False,
    is_resend: bool = False,
) -> GateDecision:
    """Replay or join the call that `entry` names."""
    if not _has_same_arguments(envelope, entry):
        return Refuse(Code.IDEMPOTENCY_CONFLICT)
    generations.record_retry(envelope, context)
    earlier_call = EarlierCall(
        id=entry.id,
        ref=entry.ref,
        is_status_only=is_status_only,
        since=entry.since,
        approval_id=entry.approval_id,
        finished=entry.finished,
        is_stale=is_resend and context.now - (entry.finished or context.now) > _STALE_AFTER_MS,
    )
    match entry.state:
        case KeyState.OPEN | KeyState.PARKED:
            return Answer(_STATUS_BY_STATE[entry.state], earlier_call)
        case KeyState.FREE:
            return Answer(ExecutionResult(Outcome.NOT_DONE, Code.APPROVAL_REJECTED), earlier_call)
        case KeyState.UNKNOWN:
            return Answer(ExecutionResult(Outcome.UNKNOWN, Code.OUTCOME_UNKNOWN), earlier_call)
        case KeyState.DONE:
            is_retained = not is_status_only and (entry.output_key or "") > make_expiry_key(context.now, "")
            stored = load_output(entry.output_key if is_retained else None, context)
            return Answer(
                ExecutionResult(Outcome.DONE, entry.code, stored.output, stored.detail), earlier_call
            )
