"""Lets a key be used again after its tool's `idempotency_key_ttl`.

Each generation is a key of its own, derived from the first, so it has its own entry and runs once. The first
generation's entry names the latest. No entry is deleted, so `retry_of` can still replay an earlier one.
"""

from gateline.core.call_digests import derive_generation_key
from gateline.core.call_envelope import CallEnvelope, KeyReuse
from gateline.stages.common.decisions import GateContext
from gateline.stages.idempotency.entries import KeyEntry, KeyState, load_entry, save_entry


def select_generation(envelope: CallEnvelope, context: GateContext) -> bool:
    """Assign the right generation of a finished key to the call. Returns True if its `key` changed."""
    first_key = _get_first_key(envelope)
    first_entry, ttl = load_entry(first_key, context), _get_ttl(envelope, context)
    reuse = first_entry.latest_reuse
    if not (ttl or reuse):
        return False
    latest_entry = load_entry(_get_key(first_key, reuse), context) if reuse else first_entry
    call_ids = [envelope.id, *(envelope.retry_of or ())]
    if latest_entry.id in call_ids:
        pass
    elif attempts := _load_attempts(first_key, call_ids, context):
        reuse = max(attempts, key=lambda attempt: attempt.generation)
    # The time of arrival, so that a backlog in the gates cannot turn a retry into a new call.
    elif ttl and _is_expired(latest_entry, min(envelope.received, context.now) - ttl):
        _save_attempt(latest_entry.id, reuse or KeyReuse(first_key), context)
        reuse = first_entry.latest_reuse = KeyReuse(first_key, reuse.generation + 1 if reuse else 1, ttl)
        save_entry(first_key, first_entry, context)
    previous_key, envelope.key = envelope.key, _get_key(first_key, reuse)
    envelope.key_reuse = reuse if reuse and reuse.generation else None
    return envelope.key != previous_key


def record_retry(envelope: CallEnvelope, context: GateContext) -> None:
    """Store the generation that a call replays or joins, since a later `retry_of` may name only this call."""
    if envelope.key and _get_ttl(envelope, context):
        _save_attempt(envelope.id, envelope.key_reuse or KeyReuse(envelope.key), context)


def _get_first_key(envelope: CallEnvelope) -> str:
    return envelope.key_reuse.first_key if envelope.key_reuse else envelope.key or ""


def _get_key(first_key: str, reuse: KeyReuse | None) -> str:
    return derive_generation_key(first_key, reuse.generation if reuse else 0)


def _get_ttl(envelope: CallEnvelope, context: GateContext) -> int | None:
    tool = context.control.tools.get(envelope.tool)
    return tool.key_ttl_ms if tool else None


def _is_expired(entry: KeyEntry, cutoff_time: int) -> bool:
    """An entry of format 1 has no `finished`, and never expires."""
    return entry.state is KeyState.DONE and entry.finished is not None and entry.finished <= cutoff_time


def _load_attempts(first_key: str, call_ids: list[str], context: GateContext) -> list[KeyReuse]:
    attempts = (context.state.load_value(f"attempt/{first_key}/{call_id}", KeyReuse) for call_id in call_ids)
    return [attempt for attempt in attempts if attempt]


def _save_attempt(call_id: str, reuse: KeyReuse, context: GateContext) -> None:
    context.state.put_value(f"attempt/{reuse.first_key}/{call_id}", reuse)
