"""The message that carries one call through the gates. Each gate adds its own fields."""

from enum import StrEnum
from typing import Any, NotRequired, TypedDict

import orjson
from msgspec import Struct, field

from gateline.core.catalog import Cost, SideEffect
from gateline.core.codes import Code
from gateline.core.grants import GrantClaims
from gateline.core.stage_field_types import (
    DecimalText,
    EffectName,
    Id,
    IdentityName,
    KeyedDigest,
    KeyId,
    NonNegativeInt,
    Ref,
    Sha256,
    Tenant,
    Time,
    Token,
    TraceParent,
)


class Outcome(StrEnum):
    DONE = "done"
    NOT_DONE = "not_done"
    UNKNOWN = "unknown"
    FAILED = "failed"
    """A READ or PROPOSE ran and returned no output. It is charged, and its idempotency key is released."""
    PARKED = "parked"


class Charge(TypedDict):
    """The amount that one call is charged on one meter."""

    scope: str
    """`grant`, `tenant` or `rate`."""
    meter: str
    account: str
    """The meter's owner: the grant's id, the tool's name, an agent, a session's id or a pseudonym."""
    amount: DecimalText
    used: DecimalText
    max: DecimalText | None
    per: int | str | None
    tz: str | None
    slot: NotRequired[NonNegativeInt]
    """The cap's `slot`."""


class PolicyDecision(Struct, omit_defaults=True, gc=False):
    effect: EffectName
    policy: str
    approvers: int
    payload: str
    """Salted JSON of the reasons, and of the part of the engine's input that is not in the request."""
    role: str | None = None
    confirmation: bool = False
    labels: list[str] | None = None


class KeyReuse(Struct, omit_defaults=True, gc=False):
    """One generation of an idempotency key."""

    first_key: KeyedDigest
    """The key of generation 0."""
    generation: NonNegativeInt = 0
    ttl: NonNegativeInt = 0
    """The `idempotency_key_ttl`, in milliseconds, after which the previous generation expired."""


class ApproverSignature(TypedDict):
    approver: IdentityName
    signer: KeyId
    token: Token
    roles: NotRequired[list[str]]
    """Present if the approver was signed in: the roles that the verdict asserts."""


class Message(Struct, tag_field="kind", omit_defaults=True, gc=False):
    """The base of everything that one stage sends to another. No message refers to itself, hence `gc`."""


class ToolCall(Message, tag="call"):
    """The part of a call that its executor may see."""

    id: Id
    ref: Ref
    """The proposal's position on `proposals`. Unlike `id`, it is always unique."""
    tenant: Tenant
    partition: NonNegativeInt
    """The tenant's partition."""
    received: Time
    deadline: Time = 0
    trace: TraceParent | None = None

    # From the grant gate.
    grant: GrantClaims | None = None
    tool: str = ""
    mode: str = ""
    request: str | None = None
    """Salted JSON of tool, arguments, context, rationale and idempotency key. Each reader parses a copy."""

    # From the capability gate.
    side_effect: SideEffect | None = None
    tool_digest: KeyedDigest | None = None

    # From the schema gate.
    key: KeyedDigest | None = None
    """A keyed digest of tenant, mode, tool and idempotency key."""
    cost: dict[str, DecimalText] | None = None

    # From the executor.
    attempt: int = 1

    @property
    def claims(self) -> GrantClaims:
        assert self.grant is not None, "only the grant gate sees a call without claims"
        return self.grant

    def parse_request(self) -> dict[str, Any]:
        assert self.request is not None, "only the grant gate sees a call without a request"
        request: dict[str, Any] = orjson.loads(self.request)
        return request


class CallEnvelope(ToolCall, tag="call"):
    """One call on its way through the gates."""

    # From the grant gate.
    omits_id_key: bool = field(default=False, name="by_ref")
    """The caller reads results under the key `ID/REF`, so they need no copy under `ID`."""
    has_explicit_as_of: bool = False
    retry_of: list[str] | None = None
    deduplication_scope: str | None = None
    """Set if identical calls are one call until the caller acknowledges the result. Empty for no scope."""

    # From the schema gate.
    digest: Sha256 | None = None
    """The SHA-256 of `request`."""
    fingerprint: KeyedDigest | None = None
    """A keyed digest of `key` and the arguments as sent."""
    owner: KeyedDigest | None = None
    """Digest of the grant's `agent` and `on_behalf_of`."""
    context_digest: KeyedDigest | None = None
    action_digest: KeyedDigest | None = None
    """Digest of owner, mode, tool and arguments, whatever the key."""
    resend_digest: KeyedDigest | None = None
    """Digest of action, context and scope. Set only if the call is deduplicated."""

    has_loader: bool = False
    resource_costs: dict[str, Cost] | None = None
    """The costs that depend on the resource, and on nothing else. They are 0 in `cost` until it is loaded."""
    locks: list[str] | None = None
    """Each is `NAME/DIGEST`."""
    lock_secret: str | None = None
    """Set if the resource stage computes `locks`, because one names a field of the resource."""

    # From the idempotency gate and the resource stage, for a call that has a loader or locks.
    is_waiting: bool = False
    """The resource stage keeps the call until its `Wakeup`."""
    load_time: Time | None = None
    """When the latest load was requested."""
    release_position: tuple[str, int] | None = None
    """The position of the lock release history at `load_time`. Set only with `lock_secret`."""
    load_count: int = 0
    is_loaded: bool = False
    """The call is on its way back from a load."""
    refreshed_resource: str | None = None
    """JSON. Set if the resource differs from the approved one in `request`, but only in excluded fields."""

    # From the budget gate.
    pass_number: int = 0
    """How many times the call has returned to the budget gate. Each pass has its own reservation."""
    charges: list[Charge] | None = None
    reserved_at: Time | None = None
    budget_refusal: tuple[Code, str] | None = field(default=None, name="unfunded")
    """A code and a detail. They apply unless there is a stored result to replay."""
    may_recheck: bool = True

    # From the idempotency gate, the policy gate and the approval stage.
    holds_key: bool = False
    """The call holds its key or is queued for it, so the idempotency gate needs its settlement."""
    is_key_taken: bool = False
    """Another call holds the key and this is not its retry. The policy decides whether to disclose that."""
    key_reuse: KeyReuse | None = None
    """Set if `key` is a generation above 0."""
    earlier_error: str | None = None
    """The error of an identical call that may have taken effect. A person must approve the repetition."""
    earlier_call: Id | None = None
    """The call that had `earlier_error`. Erasing that call erases this one too."""
    policy_decision: PolicyDecision | None = field(default=None, name="ruling")
    signatures: list[ApproverSignature] | None = None
    session_labels: list[str] | None = None
    """What the policy reads as `input.session.labels`."""
    has_fixed_labels: bool = False
    """The call has been parked, so `session_labels` stay as they were at its first decision."""
    labels: list[str] | None = None
    """The labels that this call adds to its session, until they are journaled."""
    confirmed_digest: Sha256 | None = None
    """The `digest` that the person in `on_behalf_of` confirmed. It counts only while it equals `digest`."""

    # From the settlement stage.
    function_ran: bool = False
    """Even if the call ends as not done, it counts on `calls` and on the rate limit."""

    is_request_stored: bool = field(default=False, name="stored")
    """The request is already on the tenant's payloads topic."""

    def to_tool_call(self) -> ToolCall:
        request = self.request
        if self.refreshed_resource:
            resource = orjson.Fragment(self.refreshed_resource)
            request = orjson.dumps(self.parse_request() | {"resource": resource}).decode()
        return ToolCall(
            id=self.id,
            ref=self.ref,
            tenant=self.tenant,
            partition=self.partition,
            received=self.received,
            deadline=self.deadline,
            trace=self.trace,
            grant=self.grant,
            tool=self.tool,
            mode=self.mode,
            request=request,
            side_effect=self.side_effect,
            tool_digest=self.tool_digest,
            key=self.key,
            cost=self.cost,
        )


class ToolListEnvelope(CallEnvelope, tag="tools"):
    """A request for the tools that the grant may call. It ends at the capability gate."""


class WithdrawalEnvelope(CallEnvelope, tag="withdraw"):
    """Identifies the proposal that withdraws a parked call, so that it gets a result of its own."""
