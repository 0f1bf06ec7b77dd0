"""The journal's events about calls. They hold ids, codes and digests, never content."""

from enum import StrEnum
from typing import Annotated, NotRequired, TypedDict

from msgspec import Meta, Struct

from gateline.core.call_envelope import Charge, KeyReuse, Outcome
from gateline.core.catalog import Cost, SideEffect
from gateline.core.codes import Code, Status
from gateline.core.stage_field_types import (
    DecimalText,
    EffectName,
    Id,
    IdentityName,
    KeyedDigest,
    NonNegativeInt,
    Person,
    Pseudonym,
    Ref,
    Sha256,
    SpanId,
    Tenant,
    Time,
    Token,
    TraceId,
)


class RecordedDecision(TypedDict):
    effect: EffectName
    policy: str
    approvers: NonNegativeInt
    role: NotRequired[str]
    confirmation: NotRequired[bool]
    labels: NotRequired[list[str]]
    session_labels: NotRequired[list[str]]
    """The session's labels as the policy read them."""


class CallEvent(Struct, tag_field="type", omit_defaults=True, kw_only=True, gc=False):
    time: Time
    tenant: Tenant
    call: Id
    ref: Ref
    agent: IdentityName | None
    on_behalf_of: Person | None
    grant: Id | None
    tool: str | None
    """Null until the capability gate has found the name in the catalog."""
    trace: TraceId | None
    payloads: dict[str, Sha256]
    """Digests of content on `payloads.TENANT`, by name."""
    span: SpanId | None = None
    decision: RecordedDecision | None = None
    function_ran: bool = False
    """A call that is not done still counts on `calls` and on the rate limit."""
    labels: list[str] | None = None
    """The labels that the call added to its session."""


class RefusedEvent(CallEvent, tag="refused", kw_only=True):
    gate: str
    code: Code
    count: int = 1
    """The number of identical refusals that share this event. `call` and `ref` name the first."""
    last_ref: Ref | None = None


class ParkedEvent(CallEvent, tag="parked", kw_only=True):
    digest: Sha256
    expires: Time
    repeats: Id | None = None
    """The identical call that failed, whose error the approval request quotes."""
    unconfirmed: bool | None = None
    """True if the person in `on_behalf_of` has yet to confirm. Until then, approvers do not see the call."""


class JoinedEvent(CallEvent, tag="joined", kw_only=True):
    of: Id
    of_ref: Ref | None = None
    """The ref of the call in `of`. Present only if this call may get that call's output."""


class ReplayedEvent(JoinedEvent, tag="replayed", kw_only=True):
    code: Code | None
    status: Status | None = None
    """Present if the original call is still open."""


class RecordedRejection(TypedDict):
    """The keyed digests that a rejection applies to, so that a recovery can restore it."""

    action: KeyedDigest
    key: KeyedDigest | None
    fingerprint: KeyedDigest | None
    owner: KeyedDigest | None
    context: KeyedDigest | None
    until: Time


class VerdictEvent(CallEvent, tag="verdict", kw_only=True):
    approver: IdentityName
    approver_pseudonym: Pseudonym | None = None
    signature: Token
    verdict: Annotated[str, Meta(extra_json_schema={"enum": ["approve", "reject"]})]
    signed_in: bool | None = None
    """True if `approver` used single sign-on, so that `signature` is the server's."""
    rejection: RecordedRejection | None = None


class ConfirmationEvent(CallEvent, tag="confirmation", kw_only=True):
    """The answer of the person in `on_behalf_of`, as the harness relayed it."""

    digest: Sha256
    accepted: bool
    confirming_grant: Id
    needs_approvers: bool | None = None
    """True if this answer puts the call to approvers."""


class StartedEvent(CallEvent, tag="started", kw_only=True):
    side_effect: SideEffect
    mode: Annotated[str, Meta(extra_json_schema={"enum": ["paper", "simulation"]})]
    digest: Sha256
    key: KeyedDigest | None
    attempt: NonNegativeInt
    cost: dict[str, DecimalText]
    reserved: Time | None
    charges: list[Charge]
    signatures: list[Token]
    locks: list[str] | None = None
    """Each is a lock's name, `/`, and a keyed digest of the entity."""
    loaded: Time | None = None
    """Present if the call has a resource: when its load was requested."""
    resource_costs: dict[str, Cost] | None = None
    """How each amount in `cost` that depends on the resource follows from it."""
    key_reuse: KeyReuse | None = None
    """Present if `key` is a generation above 0."""
    resend: KeyedDigest | None = None
    """For a deduplicated WRITE or PROPOSE: what its resends have in common. A recovery restores it."""


class FinishedEvent(CallEvent, tag="finished", kw_only=True):
    outcome: Outcome
    code: Code | None
    reconciling: bool = False
    """The outcome is unknown, and the tool's reconciler is asked before a person is."""
    max_delivery_delay: NonNegativeInt | None = None
    """In milliseconds. Present if the tool's reconciler may settle this call as not done."""
    reconciler_asked: Time | None = None
    """Present if the tool's reconciler reported this outcome: when it was asked."""
    contradicts: bool = False
    """In a `postscript`: this outcome is the opposite of the one that stands."""


class LateEvent(FinishedEvent, tag="late"):
    """The tool's result replaced an unknown outcome."""


class ResultAfterResolutionEvent(FinishedEvent, tag="postscript"):
    """The tool's result arrived after an approver or the reconciler had resolved the call."""


class ReconcilerAnswer(StrEnum):
    """An answer that leaves the outcome unknown."""

    NOT_DONE = "not_done"
    UNKNOWN = "unknown"
    FAILED = "failed"
    TIMEOUT = "timeout"


class ReconciliationEvent(CallEvent, tag="reconciliation", kw_only=True):
    """The reconciler's answer changed without settling the outcome, or the call was passed to a person."""

    attempt: NonNegativeInt
    answer: ReconcilerAnswer
    escalated: bool = False
    """A request for a person was opened."""


class ResolvedEvent(CallEvent, tag="resolved", kw_only=True):
    approver: IdentityName
    approver_pseudonym: Pseudonym | None = None
    signature: Token
    outcome: Outcome
    signed_in: bool | None = None
    """True if `approver` used single sign-on, so that `signature` is the server's."""
