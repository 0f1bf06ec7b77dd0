"""Lets a resend join a READ that outlasts its harness's wait. Otherwise each resend would restart it.

A READ must see the caller's earlier WRITEs, so it cannot join one that began before such a WRITE ended.
"""

from gateline.core.call_envelope import CallEnvelope, Outcome
from gateline.core.catalog import SideEffect
from gateline.core.codes import Status
from gateline.core.messages import Acknowledgment
from gateline.core.sessions import merge_labels
from gateline.stages.common.decisions import Answer, EarlierCall, GateContext
from gateline.stages.idempotency import resends
from gateline.stages.idempotency.entries import KeyEntry, KeyState, load_entry
from gateline.stream.state import ExpiringEntry

_MIN_DURATION_MS = 5000
"""No harness stops waiting sooner, so an earlier identical READ is a call of its own."""
_RESEND_WINDOW_MS = 120_000
"""After this, an identical READ is a request for fresh data, even if the result was never delivered."""
_READER_RETENTION_MS = 3_600_000


class Reader(ExpiringEntry):
    """An owner that makes deduplicated READs. Other owners' WRITEs store nothing here."""

    last_write_time: int


class FinishedRead(ExpiringEntry):
    """A slow READ. Its output is not stored, since a resend reads it from the results topic."""

    entry: KeyEntry


def join_earlier_read(envelope: CallEnvelope, context: GateContext) -> Answer | None:
    if not envelope.resend_digest or envelope.side_effect is not SideEffect.READ or envelope.holds_key:
        return None
    reader = _register_reader(envelope, context)
    if not (key := context.state.get(resends.get_state_key(envelope))):
        return None
    finished_read = _load_finished_read(key, context)
    entry = finished_read.entry if finished_read else load_entry(key, context)
    if not _is_slow_read(entry, context.now) or entry.since <= reader.last_write_time:
        return None
    envelope.key, envelope.labels = key, merge_labels(envelope.labels, entry.labels) or None
    return Answer(Status.PENDING, EarlierCall(id=entry.id, ref=entry.ref, since=entry.since))


def retain_read(key: str, entry: KeyEntry, outcome: Outcome, context: GateContext) -> bool:
    """Keep a slow READ that has just run, for resends. Returns False for any other call."""
    if outcome not in (Outcome.DONE, Outcome.FAILED) or not _is_slow_read(entry, context.now):
        return False
    retained_entry = KeyEntry(
        KeyState.OPEN,
        entry.id,
        entry.ref,
        entry.since,
        resend_key=entry.resend_key,
        is_read=True,
        labels=entry.labels,
    )
    context.state.put_expiring(
        f"finished-read/{key}", FinishedRead(context.now + _RESEND_WINDOW_MS, retained_entry)
    )
    return True


def record_write(entry: KeyEntry, context: GateContext) -> None:
    """Call this when a call that is no READ may have taken effect."""
    if reader := context.state.load_value(state_key := f"reader/{entry.owner}", Reader):
        context.state.put_value(state_key, Reader(reader.until, max(reader.last_write_time, context.now)))


def acknowledge_result(acknowledgment: Acknowledgment, context: GateContext) -> None:
    if finished_read := _load_finished_read(acknowledgment.key, context):
        resends.apply_acknowledgment(acknowledgment, finished_read.entry, context)


def _register_reader(envelope: CallEnvelope, context: GateContext) -> Reader:
    """Renews the entry only when half of its retention has passed, so most READs write nothing."""
    reader = context.state.load_value(state_key := f"reader/{envelope.owner}", Reader)
    if reader is None or reader.until < context.now + _READER_RETENTION_MS:
        # Without an entry, a WRITE may have ended at any time before this call.
        last_write_time = reader.last_write_time if reader else envelope.received - 1
        reader = Reader(context.now + 2 * _READER_RETENTION_MS, last_write_time)
        context.state.put_expiring(state_key, reader)
    return reader


def _load_finished_read(key: str, context: GateContext) -> FinishedRead | None:
    return context.state.load_unexpired(f"finished-read/{key}", FinishedRead, context.now)


def _is_slow_read(entry: KeyEntry, now: int) -> bool:
    """False for a READ that was parked, which is deduplicated as a WRITE is."""
    is_running_read = entry.is_read and entry.state is KeyState.OPEN and not entry.approval_id
    return is_running_read and now - entry.since >= _MIN_DURATION_MS
