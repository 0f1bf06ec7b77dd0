"""Gate 1. Verifies the harness's signature, and that the grant is authentic, unexpired and not revoked."""

import hmac
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from cachetools import FIFOCache
from msgspec.structs import astuple

from gateline.core import ids, times, tokens
from gateline.core.call_envelope import CallEnvelope, ToolListEnvelope, WithdrawalEnvelope
from gateline.core.catalog import ToolSpec
from gateline.core.codes import Code, Refusal
from gateline.core.grants import (
    MIN_REFERENCED_LENGTH,
    REFERENCE_PREFIX,
    GrantClaims,
    check_grant_active,
    check_grant_generation,
    compute_grant_reference,
    extend_grant,
    get_final_expiry,
    read_grant,
)
from gateline.core.limits import DEFAULT_DEADLINE_MS
from gateline.core.messages import Acknowledgment, Confirmation, ParkedCallCommand, Withdrawal
from gateline.core.proposals import CallContext, Proposal, parse_proposal, parse_timestamp, serialize_request
from gateline.core.signing import TENANT_HEADER
from gateline.core.tenant_scopes import covers_tenant
from gateline.stages.common.authentication import authenticate_record
from gateline.stages.common.context import StageContext
from gateline.stages.common.decisions import Refuse
from gateline.stages.common.gate import apply_decision
from gateline.stages.common.resources import ProcessorFactory, StageResources
from gateline.stream.log import Record
from gateline.stream.processor import Processor, ProcessorContext
from gateline.stream.state import ExpiringEntry

_MAX_CACHE_BYTES = 32 * 2**20
_CACHE_ENTRY_BYTES = 4096
"""The memory of an entry's objects, apart from its token and capabilities."""
_CACHE_LIFETIME_MS = 60_000
"""The cache is emptied this often, so that it holds only grants that are in use."""
_REFERENCE_MARGIN_MS = 86_400_000
"""How long after a grant's expiry its reference is still answered with `grant_expired`."""


class ReferencedGrant(ExpiringEntry):
    """The claims of a long token, stored so that its reference works after a restart."""

    claims: str
    """PASETO v4.local under a key that derives from the reference, since they name a person and a session."""


class _VerifiedGrant(NamedTuple):
    claims: GrantClaims
    capabilities: frozenset[str]
    size: int
    session_name: str | None

    def narrow_claims(self, tool: ToolSpec | None) -> GrantClaims:
        """Return the claims with only the capability that `tool` needs, to keep the envelope small."""
        capabilities = [tool.capability] if tool and tool.capability in self.capabilities else []
        return {**self.claims, "capabilities": capabilities}


async def open_stage(resources: StageResources) -> ProcessorFactory:
    return lambda _: GrantGate()


class GrantGate(Processor[Record]):
    def __init__(self) -> None:
        super().__init__()
        self._verified_grants: FIFOCache[tuple[str, str], _VerifiedGrant] = FIFOCache(
            _MAX_CACHE_BYTES, getsizeof=lambda grant: grant.size
        )
        """By tenant, and token or reference."""
        self._cache_period = 0

    def on_state_restored(self, context: ProcessorContext) -> None:
        self._verified_grants.clear()  # A cached token's `ReferencedGrant` may have been rolled back.

    def decode_message(self, content: Record, context: ProcessorContext) -> Record:
        return content

    async def process_batch(self, messages: Iterable[Record], processor_context: ProcessorContext) -> None:
        context, as_of = StageContext(processor_context), times.to_text(processor_context.now)
        if (period := context.now // _CACHE_LIFETIME_MS) != self._cache_period:
            self._cache_period = period
            self._verified_grants.clear()
        for record in messages:
            if envelope := _create_envelope(record, processor_context):
                try:
                    message = self._check_proposal(
                        parse_proposal(record.value or b""), envelope, context, as_of
                    )
                except Refusal as refusal:
                    apply_decision(envelope, Refuse(refusal.code, refusal.detail), context)
                    continue
                if isinstance(message, CallEnvelope):
                    context.forward_call(message)
                else:
                    # It passes every gate, so that it is applied before the caller's next call.
                    is_background = isinstance(message, Acknowledgment)
                    context.send_message(
                        context.spec.next or "", envelope.partition, message, is_background=is_background
                    )

    def _check_proposal(
        self, proposal: Proposal, envelope: CallEnvelope, context: StageContext, as_of: str
    ) -> CallEnvelope | Acknowledgment | ParkedCallCommand:
        """Return the message for the next gate, or raise `Refusal`."""
        envelope.id, envelope.trace = proposal["id"], proposal.get("traceparent")
        created_at, deadline = ids.get_timestamp(envelope.id), proposal.get("deadline")
        if created_at > envelope.received + ids.MAX_CLOCK_LEAD_MS:
            raise Refusal(Code.PROPOSAL_INVALID, "the id's time is ahead of the broker's: check the clock")
        kind = proposal.get("kind", "call")
        if kind == "acknowledge":
            revoke = bool(proposal.get("revoke"))
            return Acknowledgment(envelope.tenant, proposal["acknowledgment"], revoke, envelope.ref)
        if context.control.restores and context.control.list_pending_reports():
            raise Refusal(Code.RECOVERY_REQUIRED)
        if context.control.missing_topics and context.control.is_audit_unavailable(envelope.tenant):
            raise Refusal(Code.AUDIT_UNAVAILABLE)
        envelope.deadline = (
            parse_timestamp(deadline, "deadline") if deadline else created_at + DEFAULT_DEADLINE_MS
        )
        # Before the deadline's check, so that a proposal which is read again after a crash stores its token.
        grant = (
            None if kind == "withdraw" else self._verify_grant(proposal["grant"], envelope.tenant, context)
        )
        if context.now >= envelope.deadline:
            raise Refusal(Code.DEADLINE_PASSED)
        if grant is None:
            return Withdrawal(proposal["call"], WithdrawalEnvelope(*astuple(envelope)))
        claims = grant.narrow_claims(context.control.tools.get(proposal.get("tool", "")))
        # Another tenant's agent and grant names must not appear in this tenant's audit chain.
        envelope.grant = claims if claims["tenant"] == envelope.tenant else None
        if context.control.restores:
            check_grant_generation(claims, context.control)
        latest_time = context.get_latest_time(claims["id"], claims["epoch"])
        if kind == "confirm":
            check_grant_active(extend_grant(claims), context.control, latest_time)
            return Confirmation(proposal["call"], envelope, proposal["digest"], proposal["accept"])
        check_grant_active(claims, context.control, latest_time)
        if kind == "tools":
            envelope.grant = grant.claims
            return ToolListEnvelope(*astuple(envelope))
        call_context: CallContext = {"mode": "paper", "as_of": as_of, **proposal.get("context", {})}
        if call_context["as_of"] is not as_of:
            parse_timestamp(call_context["as_of"], "context.as_of")
            envelope.has_explicit_as_of = True
        if retry_of := proposal.get("retry_of"):
            envelope.retry_of = retry_of
        if scope := proposal.get("deduplicate"):
            envelope.deduplication_scope = "" if scope is True else scope
        envelope.tool, envelope.mode = proposal["tool"], call_context["mode"]
        envelope.request = serialize_request(proposal, call_context, grant.session_name)
        envelope.grant = claims
        return envelope

    def _verify_grant(self, token: str, tenant: str, context: StageContext) -> _VerifiedGrant:
        """Verify the token's signature once. The caller checks expiry and revocation on each call."""
        if (grant := self._verified_grants.get((tenant, token))) is None:
            claims = _load_claims(token, tenant, context).copy()
            session_name = claims.pop("session_name", None)
            size = _CACHE_ENTRY_BYTES + len(token) + 2 * sum(map(len, claims["capabilities"]))
            grant = self._verified_grants[tenant, token] = _VerifiedGrant(
                claims, frozenset(claims["capabilities"]), size, session_name
            )
        return grant

    def refuse_failed_message(self, message: Record, processor_context: ProcessorContext) -> bool:
        if envelope := _create_envelope(message, processor_context):
            apply_decision(envelope, Refuse(Code.INTERNAL_ERROR), StageContext(processor_context))
        return True


def _load_claims(token: str, tenant: str, context: StageContext) -> GrantClaims:
    if token.startswith(REFERENCE_PREFIX):
        state_key, secret = _derive_reference_keys(token, tenant)
        if stored := context.state.load_value(state_key, ReferencedGrant):
            return msgspec.convert(tokens.decrypt_claims(stored.claims, secret), GrantClaims)
        raise Refusal(
            Code.GRANT_INVALID, "no token with this digest has been accepted: send the token itself"
        )
    claims = read_grant(token, context.control.grant_keys)
    if len(token) >= MIN_REFERENCED_LENGTH:
        state_key, secret = _derive_reference_keys(compute_grant_reference(token), tenant)
        if not context.state.get(state_key):
            until = get_final_expiry(claims) + _REFERENCE_MARGIN_MS
            context.state.put_expiring(
                state_key, ReferencedGrant(until, tokens.encrypt_claims(claims, secret))
            )
    return claims


def _derive_reference_keys(reference: str, tenant: str) -> tuple[str, bytes]:
    """Return the state key and the encryption key. Only the token's holders retain `reference`."""
    secret = reference.encode(errors="replace")
    entry_name = hmac.digest(secret, b"state key", "sha256").hex()
    return f"grant/{tenant}/{entry_name}", hmac.digest(secret, b"encryption key", "sha256")


def _create_envelope(record: Record, processor_context: ProcessorContext) -> CallEnvelope | None:
    """Return an envelope for a record with a valid harness signature."""
    if not (signer := authenticate_record(record, processor_context)):
        return None
    if (tenant := signer[1]["tenant"]) not in processor_context.control.tenants:  # So it is a prefix.
        scope, tenant = tenant, (dict(record.headers).get(TENANT_HEADER) or b"").decode(errors="replace")
        if not covers_tenant(scope, tenant) or tenant not in processor_context.control.tenants:
            processor_context.publish_dead_letter(record.value, "no tenant of the credential", record)
            return None
    # Take the id from the record's key, so that an unparsable proposal still gets a result under its id.
    key, separator, _ = (record.key or b"").decode(errors="replace").partition("/")
    return CallEnvelope(
        id=key if ids.is_id(key) else ids.generate_id(record.timestamp),
        ref=processor_context.control.format_ref(record.partition, record.offset),
        tenant=tenant,
        partition=processor_context.control.tenants[tenant]["partition"],
        received=record.timestamp,
        omits_id_key=bool(separator),
    )
