"""Stores each session's labels. Every change to a session goes through `_update_session`.

They are in this gate because every call passes it, including the retries that never reach the policy gate.
"""

from gateline.core.call_envelope import CallEnvelope
from gateline.core.codes import Code
from gateline.core.grants import get_session_id
from gateline.core.messages import LabelUpdate
from gateline.core.sessions import merge_labels
from gateline.stages.common.decisions import Answer, GateContext, GateDecision, Refuse
from gateline.stages.common.labels import (
    TOO_MANY_LABELS,
    build_label_update,
    count_quarantined_updates,
    exceeds_label_limit,
    get_tool_labels,
)
from gateline.stages.idempotency.entries import KeyState, load_entry, save_entry
from gateline.stream.state import ExpiringEntry


class SessionEntry(ExpiringEntry):
    labels: list[str]


def attach_session_labels(envelope: CallEnvelope, context: GateContext) -> Refuse | None:
    """Copy the session's labels to the call, unless it has been decided and parked.

    Returns a refusal if the policy would read labels that may be incomplete.
    """
    if envelope.has_fixed_labels:
        return None
    if envelope.owner and count_quarantined_updates(envelope.tenant, context):
        return Refuse(Code.INTERNAL_ERROR)
    session = _load_session(envelope.tenant, get_session_id(envelope.claims), context)
    envelope.session_labels = session.labels or None
    return None


def add_retry_labels(envelope: CallEnvelope, answer: Answer, context: GateContext) -> GateDecision:
    """Add the earlier call's labels to the session of a call that replays or joins it."""
    earlier_call = answer.earlier_call
    if earlier_call is None or earlier_call.ref is None or earlier_call.is_status_only:
        return answer
    entry = load_entry(envelope.key, context)
    # The tool may have been given labels since the earlier call ran. A parked call may never run.
    tool_labels = None if entry.state is KeyState.PARKED else get_tool_labels(envelope, context)
    update = build_label_update(envelope, merge_labels(entry.labels, tool_labels, envelope.labels))
    if exceeds_label_limit(envelope, update.labels):
        return TOO_MANY_LABELS
    if update.labels:
        envelope.labels = update.labels
        apply_update(update, context)
    joined_sessions = entry.joined_sessions or {}
    if entry.state in (KeyState.OPEN, KeyState.PARKED) and (
        joined_sessions.get(update.session, 0) < update.until
    ):
        entry.joined_sessions = joined_sessions | {update.session: update.until}
        save_entry(envelope.key, entry, context)
    return answer


def apply_update(update: LabelUpdate, context: GateContext) -> None:
    """Apply `update` to its session, and to the sessions that wait for its call's result."""
    _update_session(update.tenant, update.session, update.until, update.labels, context)
    entry = load_entry(update.key, context)
    if update.ref and entry.ref == update.ref:
        entry.labels = merge_labels(entry.labels, update.labels)
        save_entry(update.key, entry, context)
        for session_id, until in (entry.joined_sessions or {}).items():
            _update_session(update.tenant, session_id, until, update.labels, context)


def _update_session(
    tenant: str, session_id: str, until: int, labels: list[str], context: GateContext
) -> None:
    stored = _load_session(tenant, session_id, context)
    session = SessionEntry(max(stored.until, until), merge_labels(stored.labels, labels))
    if session != stored:
        context.memo[tenant, session_id] = session
        context.state.put_expiring(_format_session_key(tenant, session_id), session)


def _load_session(tenant: str, session_id: str, context: GateContext) -> SessionEntry:
    """An expired entry counts until it is deleted, because extra labels can only forbid more."""
    session: SessionEntry | None = context.memo.get((tenant, session_id))
    if session is None:
        stored = context.state.load_value(_format_session_key(tenant, session_id), SessionEntry)
        session = context.memo[tenant, session_id] = stored or SessionEntry(0, [])
    return session


def _format_session_key(tenant: str, session_id: str) -> str:
    return f"session/{tenant}/{session_id}"
