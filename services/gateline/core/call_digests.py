"""The keyed digests by which the idempotency gate compares calls without reading their content."""

import hashlib
from functools import lru_cache
from typing import Any

import orjson

from gateline.core import signing
from gateline.core.call_envelope import CallEnvelope
from gateline.core.catalog import CALLER, SideEffect, ToolSpec
from gateline.core.codes import Code, Refusal

_LOOP_CONTEXT_KEYS = ("run", "provenance")
"""The loop adds these to the context, and their values differ between attempts of one action."""


def assign_digests(
    envelope: CallEnvelope,
    tool: ToolSpec,
    request: dict[str, Any],
    *,
    arguments: dict[str, Any],
    secret: bytes,
) -> None:
    """Set the digests of a call that is policy-checked or joinable. The tool gets `arguments`.

    `key` and `fingerprint` cover the arguments as sent, because stored keys cannot be rehashed.
    """
    sent = _serialize_normalized(request["arguments"])
    effective = sent if arguments is request["arguments"] else _serialize_normalized(arguments)
    grant = envelope.claims
    envelope.owner = _compute_owner(secret, grant["agent"], grant["on_behalf_of"])
    envelope.context_digest = _compute_digest(
        secret, ["context", _serialize_normalized(_get_sent_context(envelope, request))]
    )
    envelope.action_digest = _compute_digest(
        secret, ["action", envelope.owner, envelope.mode, tool.name, effective]
    )
    if envelope.deduplication_scope is not None and not isinstance(tool.key, list):
        envelope.resend_digest = _compute_digest(
            secret, ["resend", envelope.action_digest, envelope.context_digest, envelope.deduplication_scope]
        )
    if (key := _select_key(envelope, tool, request)) is not None:
        envelope.key = _compute_digest(
            secret, [envelope.tenant, envelope.mode, tool.name, _serialize_normalized(key)]
        )
        envelope.fingerprint = _compute_digest(secret, [envelope.key, sent])


def compute_fingerprint(secret: bytes, key: str, sent_arguments: Any) -> str:
    """Return the `fingerprint` that `assign_digests` sets."""
    return _compute_digest(secret, [key, _serialize_normalized(sent_arguments)])


def format_resend_key(tenant: str, resend_digest: str) -> str:
    """Return the idempotency gate's state key that names the call which a resend repeats."""
    return f"resend/{tenant}/{resend_digest}"


def is_joinable_read(envelope: CallEnvelope, tool: ToolSpec) -> bool:
    """Whether the call is a deduplicated READ that may outlast a harness's wait, and so needs digests."""
    return (
        envelope.deduplication_scope is not None
        and tool.side_effect == SideEffect.READ
        and tool.timeout > ToolSpec.timeout
    )


def derive_generation_key(first_key: str, generation: int) -> str:
    """Return the key of a `generation`. It needs no secret, so an auditor can derive it too."""
    return hashlib.sha256(f"{first_key}/{generation}".encode()).hexdigest()[:32] if generation else first_key


def _select_key(envelope: CallEnvelope, tool: ToolSpec, request: dict[str, Any]) -> Any:
    if isinstance(tool.key, list):
        parts = [request["arguments"].get(name) for name in tool.key]
        if None in parts:
            raise Refusal(
                Code.IDEMPOTENCY_KEY_REQUIRED, f"argument {tool.key[parts.index(None)]} has no value"
            )
        return parts
    if tool.side_effect != SideEffect.READ and request["idempotency_key"] is not None:
        return request["idempotency_key"]
    if envelope.resend_digest:
        return {"ref": envelope.ref}  # An object, so that it cannot equal a caller's key.
    if tool.key == CALLER or tool.side_effect == SideEffect.WRITE:
        raise Refusal(Code.IDEMPOTENCY_KEY_REQUIRED)
    return None


def _get_sent_context(envelope: CallEnvelope, request: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in request["context"].items()
        if name not in _LOOP_CONTEXT_KEYS and (name != "as_of" or envelope.has_explicit_as_of)
    }


@lru_cache(maxsize=4096)
def _compute_owner(secret: bytes, agent: str, on_behalf_of: str | None) -> str:
    return _compute_digest(secret, ["owner", agent, on_behalf_of])


def _compute_digest(secret: bytes, parts: list[Any]) -> str:
    """Keyed, so that it cannot confirm a guess."""
    return signing.compute_signature(secret, orjson.dumps(parts))[:32].decode()


def _serialize_normalized(value: Any) -> orjson.Fragment:
    """The same bytes for reordered keys, and for 5.0 and 5."""
    text = orjson.dumps(value, None, orjson.OPT_SORT_KEYS)
    if b".0" in text or b"e+" in text:  # Every float that equals an integer has one, as 5.0 and 1e+16 do.
        text = orjson.dumps(_normalize_numbers(value), None, orjson.OPT_SORT_KEYS)
    return orjson.Fragment(text)


def _normalize_numbers(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {name: _normalize_numbers(item) for name, item in value.items()}
    if kind is list:
        return [_normalize_numbers(item) for item in value]
    return int(value) if kind is float and value.is_integer() and -(2**63) <= value < 2**64 else value
