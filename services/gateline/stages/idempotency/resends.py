"""Deduplicates calls without a stable idempotency key, such as those from MCP clients and agent frameworks.

A model cannot indicate whether a repeated call is a retry. Identical calls are therefore treated as one call
until the caller acknowledges a final result: each resend is assigned the key of the first.
"""

from gateline.core.call_digests import format_resend_key
from gateline.core.call_envelope import CallEnvelope
from gateline.core.catalog import SideEffect
from gateline.core.codes import Code
from gateline.core.messages import Acknowledgment
from gateline.stages.common.decisions import GateContext
from gateline.stages.idempotency.entries import FailedAction, KeyEntry, KeyState, load_entry, load_output

_MAX_ERROR_LENGTH = 2000


def get_state_key(envelope: CallEnvelope) -> str:
    return format_resend_key(envelope.tenant, envelope.resend_digest or "")


def redirect_to_earlier_call(envelope: CallEnvelope, context: GateContext) -> bool:
    """Assign the earlier call's key to a resend. Returns True if it matched by content, not by `retry_of`."""
    if not envelope.key or envelope.holds_key:
        return False
    _resolve_aliases(envelope, context)
    if not envelope.resend_digest or load_entry(envelope.key, context).ref:
        return False
    retried_key = _find_retried_read(envelope, context)
    key = retried_key or context.state.get(get_state_key(envelope))
    entry = load_entry(key, context)
    # `slow_reads` decides whether a READ that was never parked can be joined.
    if not entry.ref or (entry.is_read and not entry.approval_id):
        return False
    fingerprint = entry.fingerprint or envelope.fingerprint  # A recovered entry may have none.
    if not entry.is_read and entry.fingerprint != envelope.fingerprint:
        # The caller may retry under its own key after another caller has acknowledged the result.
        context.state.put_value(_get_alias_key(envelope), [key, fingerprint])
    envelope.key, envelope.fingerprint, envelope.key_reuse = key, fingerprint, None
    return not retried_key


def _resolve_aliases(envelope: CallEnvelope, context: GateContext) -> None:
    """Resolve aliases transitively: a target may have been released and become an alias itself."""
    visited: set[str] = set()
    while (alias_key := _get_alias_key(envelope)) not in visited and (alias := context.state.get(alias_key)):
        if load_entry(envelope.key, context).ref:
            return
        visited.add(alias_key)
        (envelope.key, envelope.fingerprint), envelope.key_reuse = alias, None


def _get_alias_key(envelope: CallEnvelope) -> str:
    """All generations of a key have the same fingerprints."""
    suffix = f"/{envelope.key_reuse.generation}" if envelope.key_reuse else ""
    return f"alias/{envelope.fingerprint}{suffix}"


def _find_retried_read(envelope: CallEnvelope, context: GateContext) -> str | None:
    """Return the key of a parked READ that `retry_of` names. Each attempt of a READ has a new key."""
    call_ids = (envelope.side_effect is SideEffect.READ and envelope.retry_of) or ()
    keys = (context.state.get(_get_read_key(envelope.action_digest, call_id)) for call_id in call_ids)
    return next(filter(None, keys), None)


def _get_read_key(action_digest: str | None, call_id: str) -> str:
    return f"read/{action_digest}/{call_id}"


def register_parked_read(key: str, entry: KeyEntry, context: GateContext) -> None:
    context.state.put_value(_get_read_key(entry.action, entry.id), key)


def register_call(envelope: CallEnvelope, context: GateContext) -> None:
    """Register a call that acquired its key, so that resends find it.

    If it repeats a failed WRITE, set `earlier_error`, which makes the call require approval.
    """
    if not envelope.resend_digest:
        return
    context.state.put_value(get_state_key(envelope), envelope.key)
    tool = context.control.tools.get(envelope.tool)
    if envelope.side_effect is not SideEffect.WRITE or (tool and tool.annotations.get("idempotent")):
        return
    if failure := context.state.load_unexpired(f"failed/{envelope.action_digest}", FailedAction, context.now):
        detail = load_output(failure.output_key, context).detail
        envelope.earlier_error = (detail or Code.TOOL_FAILED.message)[:_MAX_ERROR_LENGTH]
        envelope.earlier_call = failure.call if detail else None


def record_result(entry: KeyEntry, context: GateContext) -> None:
    if not entry.resend_key:
        return
    failure_key = f"failed/{entry.action}"
    if entry.code is Code.TOOL_FAILED:
        # Store the output's state key, not a copy, so that erasing the failed call also erases its error.
        expires = context.now + context.control.deployment["approvals_expire"]
        context.state.put_expiring(failure_key, FailedAction(expires, entry.output_key, entry.id))
    elif context.state.get(failure_key):
        context.state.delete_value(failure_key)


def unregister_call(key: str, entry: KeyEntry, context: GateContext) -> None:
    if entry.resend_key and context.state.get(entry.resend_key) == key:
        context.state.delete_value(entry.resend_key)
    if entry.is_read and entry.approval_id:
        context.state.delete_value(_get_read_key(entry.action, entry.id))


def acknowledge_result(acknowledgment: Acknowledgment, context: GateContext) -> None:
    if (entry := load_entry(acknowledgment.key, context)).state is KeyState.DONE:
        apply_acknowledgment(acknowledgment, entry, context)


def apply_acknowledgment(acknowledgment: Acknowledgment, entry: KeyEntry, context: GateContext) -> None:
    """`entry` describes the finished call that `acknowledgment` names."""
    resend_key = entry.resend_key or ""
    if not resend_key.startswith(f"resend/{acknowledgment.tenant}/"):
        return
    if not acknowledgment.revoke:
        unregister_call(acknowledgment.key, entry, context)
    elif not context.state.get(resend_key):  # Otherwise a later identical call is registered.
        context.state.put_value(resend_key, acknowledgment.key)
