"""What one stage sends to another, besides the calls in `call_envelope.py`."""

from typing import TypedDict

from msgspec import Raw, Struct, field

from gateline.core.call_envelope import (
    CallEnvelope,
    KeyReuse,
    Message,
    Outcome,
    ToolCall,
    ToolListEnvelope,
    WithdrawalEnvelope,
)
from gateline.core.call_events import ReconcilerAnswer
from gateline.core.codes import Code, Receipt
from gateline.core.grants import GrantClaims
from gateline.core.stage_field_types import (
    DecimalText,
    Id,
    IdentityName,
    KeyedDigest,
    NonNegativeInt,
    Ref,
    Sha256,
    Tenant,
    Time,
)
from gateline.core.verdicts import VerdictClaims


class OmittedOutput(TypedDict):
    """Size and SHA-256 of an output that was not stored."""

    size: NonNegativeInt
    digest: Sha256


class ExecutionResult(Struct, omit_defaults=True, gc=False):
    """How a call ended."""

    outcome: Outcome
    code: Code | None = None
    output: str | None = None
    """JSON text."""
    detail: str | None = None
    """Shown to the caller."""
    error: str | None = None
    """Shown only to auditors and approvers, because an exception's text may contain sensitive data."""
    omitted: OmittedOutput | None = None


# From a stateless gate to the first stateful gate, through the gates between them.


class RefusedCall(Message, tag="refused"):
    """A stateless gate refused the call. The first stateful gate records that and publishes the result."""

    envelope: CallEnvelope | ToolListEnvelope
    gate: str
    code: Code
    detail: str | None = None


class AnsweredCall(Message, tag="answered"):
    """A stateless gate answered the call. The first stateful gate publishes the result."""

    envelope: CallEnvelope | ToolListEnvelope
    result: ExecutionResult


class ParkedCallCommand(Message):
    """To approval: a proposal about a parked call. `envelope` is the proposal's own."""

    request_id: Id = field(name="of")
    envelope: CallEnvelope = field(name="by")


class Withdrawal(ParkedCallCommand, tag="withdraw"):
    """To approval: the harness withdraws a parked call."""

    envelope: WithdrawalEnvelope = field(name="by")


class Confirmation(ParkedCallCommand, tag="confirm"):
    """To approval: the harness relays the answer of the person for whom a parked call was made."""

    digest: Sha256
    accept: bool


class Acknowledgment(Message, tag="acknowledge"):
    """To idempotency: a deduplicated call's result was delivered. It keeps its order among the calls."""

    tenant: Tenant
    key: KeyedDigest
    revoke: bool = False
    ref: Ref | None = None


# To the budget and idempotency gates.


class Settlement(Message, tag="settle"):
    """How a call ended, or that it was parked. Only the idempotency gate gets `key` and what follows it."""

    ref: Ref
    outcome: Outcome
    pass_number: int = 0
    function_ran: bool = False
    key: str = ""
    code: Code | None = None
    output: str | None = None
    detail: str | None = None
    approval_id: Id | None = None
    grant: GrantClaims | None = None
    rejected_until: Time | None = None
    running: bool = False
    """The outcome is unknown and the tool is still running."""


class LateResult(Message, tag="late"):
    """To idempotency: the tool ended, or its reconciler answered, after the outcome was declared unknown."""

    ref: Ref
    key: KeyedDigest
    envelope: CallEnvelope = field(name="ticket")
    result: ExecutionResult = field(name="conclusion")
    reconciler_asked: Time | None = None
    has_request: bool = True
    """A person has been asked to resolve the call."""


class Resolution(Message, tag="resolve"):
    """To idempotency: an approver's verdict on an unknown outcome."""

    ref: Ref
    key: KeyedDigest
    envelope: CallEnvelope = field(name="ticket")
    verdict: VerdictClaims
    note: str | None
    receipt_key: Sha256 = field(name="receipt")


class OutputErasure(Message, tag="forget"):
    """To idempotency: delete an erased call's output."""

    ref: Ref
    key: KeyedDigest


class RejectedCaller(Struct, omit_defaults=True, gc=False):
    id: Id
    owner: KeyedDigest | None = None
    context: KeyedDigest | None = None


class ActionRejection(Message, tag="reject"):
    """To idempotency: an approver rejected this action, under any key."""

    action: KeyedDigest
    until: Time
    caller: RejectedCaller = field(name="call")
    key: KeyedDigest | None = None
    """From `gateline recover`, with `fingerprint`. Otherwise the call's settlement rejects its key."""
    fingerprint: KeyedDigest | None = None


class LabelUpdate(Message, tag="label"):
    """To idempotency: add `labels` to a session, and keep the session at least until `until`."""

    tenant: Tenant
    session: str
    until: Time
    labels: list[str]
    key: KeyedDigest | None = None
    """With `ref`, the key that the labelled call holds. Its retries get the labels too."""
    ref: Ref | None = None


# To the resource stage.


class Wakeup(Message, tag="wakeup"):
    """The key or a lock for which this call waits has changed, so it must be decided again."""

    ref: Ref


# To the approval stage.


class SignedVerdict(Message, tag="verdict"):
    """A verdict whose signature has been verified."""

    verdict: VerdictClaims
    note: str | None
    receipt_key: Sha256 = field(name="receipt")


class ReconciliationStatus(TypedDict):
    """The reconciler's latest answer."""

    attempts: NonNegativeInt
    answer: ReconcilerAnswer
    detail: str | None


class UnknownOutcome(Message, tag="unknown"):
    """Open a request for a person to resolve this call."""

    envelope: CallEnvelope = field(name="ticket")
    result: ExecutionResult = field(name="conclusion")
    reconciliation: ReconciliationStatus | None = None
    is_published: bool = False
    """The caller already has the UNKNOWN result."""


class ReconciliationUpdate(Message, tag="reconciliation_update"):
    """The reconciler's answer has changed since the call's request was opened."""

    ref: Ref
    reconciliation: ReconciliationStatus


class UnknownRetry(Message, tag="unknown_retry"):
    """Answer this retry of a call whose outcome is unknown."""

    envelope: CallEnvelope = field(name="ticket")
    original_id: Id = field(name="of")
    ref: Ref
    """The original call's."""


class ResolvedOutcome(Message, tag="concluded"):
    """The outcome is now known."""

    ref: Ref
    outcome: Outcome
    result: ExecutionResult | None = field(default=None, name="conclusion")
    approver: IdentityName | None = field(default=None, name="by")


class ResolutionReceipt(Message, tag="receipt"):
    """The idempotency gate's answer to a `Resolution`."""

    key: Sha256
    receipt: Receipt


class Recheck(Message, tag="recheck"):
    """Grants, tools or roles changed, so the tenant's parked calls may be unable to run."""

    tenant: Tenant


# To the settlement stage.


class Dispatch(Message, tag="dispatch"):
    """The last gate sent this call to the executor of `toolset`, in the same transaction."""

    envelope: CallEnvelope
    toolset: str


class ReconciliationStop(Message, tag="reconciliation_stop"):
    """A person has resolved the call. The gates relay it, since only the last may write to that stage."""

    ref: Ref


class ToolStarted(Message, tag="started"):
    """From an executor, which commits it before the tool runs."""

    ref: Ref
    time: int
    attempt: int = 1


class ToolFinished(Message, tag="finished"):
    """From an executor. The fields are those of `ExecutionResult`."""

    ref: Ref
    outcome: Outcome
    code: Code | None = None
    output: Raw = Raw()
    """Embedded as JSON, so that decoding the message proves that it is one value."""
    detail: str | None = None
    error: str | None = None
    omitted: OmittedOutput | None = None
    function_ran: bool = False
    is_running: bool = False
    """The tool has timed out and may still send a late result."""
    is_orphan: bool = False
    """From the successor of the process that recorded the start."""


class ToolDeclined(Message, tag="declined"):
    """From an executor: it will not start this call."""

    ref: Ref
    code: Code


class ChangedTools(Message, tag="changed_tools"):
    """From an executor, through the settlement stage to the budget gate. It replaces the previous one."""

    digests: dict[str, str]
    """By tool, the pinned digest that the upstream's definition no longer has."""
    toolset: str = ""
    """Set by the settlement stage."""


class TrimRequest(Message, tag="trim"):
    """From an executor, which may not delete records because that permission also deletes the topic."""

    partition: NonNegativeInt
    before_offset: int


# Between a trusted stage and an executor, for a tool's auxiliary functions.


class FunctionCall(ToolCall, tag="function"):
    """Run `function` for this call instead of the tool. The executor treats it as it treats a READ."""

    function: str = ""
    sequence: int = 0
    """Distinguishes one call's requests for `function`."""
    reply_topic: str = ""
    max_output_bytes: int = 0


class FunctionResult(Message, tag="function_result"):
    """From an executor: the answer to a `FunctionCall`. It has either `output` or `code`."""

    ref: Ref
    function: str
    sequence: int = 0
    output: Raw = Raw()
    code: Code | None = None
    """`tool_refused` or `tool_failed`, or the reason why the function was not started."""
    detail: str | None = None
    """Not for the caller, because it may contain an exception's text."""
    is_done: bool = False
    """A reconciler returned `Done`. With a `code`, its output was withheld or is `omitted`."""
    omitted: OmittedOutput | None = None


# From `gateline recover`, for the calls in an audit export that a restored log has lost.


class RecoveredOutcome(Message, tag="recovered_outcome"):
    """To approval: the call has ended, or has started, so close its request."""

    ref: Ref
    id: Id
    outcome: Outcome
    code: Code | None = None


class RecoveredKey(Message, tag="recovered_key"):
    """To idempotency: this call has run under `key`."""

    key: KeyedDigest
    id: Id
    ref: Ref
    started: Time
    fingerprint: KeyedDigest | None = None
    """Set if the export has the call's arguments."""
    key_reuse: KeyReuse | None = None
    code: Code | None = None
    finished: Time | None = None
    unknown_call: CallEnvelope | None = None
    """Set if a person must resolve its outcome."""
    resend_key: str | None = None
    """The state key under which resends find a deduplicated call."""


class RecoveredSpending(Message, tag="recovered_spending"):
    """To budget: add a call's charges to their meters."""

    tenant: Tenant
    ref: Ref
    id: Id
    until: Time
    """When the last of them stops counting."""
    amounts: list[tuple[str, DecimalText, Time | None]]
    """Each meter's state key, the amount, and when it expires."""


# Flow control. A probe follows other messages, and its return shows that they have been processed.


class AdmissionProbe(Message, tag="admission_probe"):
    """From the first stateful gate, through the later gates and the settlement stage, and back."""

    tenant: Tenant
    position: int


class OutputProbe(Message, tag="output_probe"):
    """From an executor to the settlement stage, and back through the gates: only they may write to it."""

    tenant: Tenant
    position: int
    partition: NonNegativeInt
    """The executor's."""
    toolset: str = ""
    """Set by the settlement stage."""
    is_tenant_alone: bool = False
    """Set by the policy gate, since an executor sees only the calls of its own toolset."""


type Probe = AdmissionProbe | OutputProbe
type RelayedMessage = RefusedCall | AnsweredCall | Withdrawal | Confirmation | Acknowledgment
type KeyEvent = Settlement | LateResult | Resolution | OutputErasure
type GateMessage = (
    CallEnvelope
    | ToolListEnvelope
    | RelayedMessage
    | KeyEvent
    | ActionRejection
    | LabelUpdate
    | RecoveredKey
    | RecoveredSpending
    | Probe
    | ChangedTools
    | ReconciliationStop
)
type RequestEvent = (
    SignedVerdict
    | Withdrawal
    | Confirmation
    | UnknownRetry
    | ResolvedOutcome
    | ReconciliationUpdate
    | RecoveredOutcome
)
type ApprovalMessage = CallEnvelope | UnknownOutcome | RequestEvent | ResolutionReceipt | Recheck
type ExecutorReport = ToolStarted | ToolFinished | ToolDeclined
type ExecutorInput = ToolCall | FunctionCall | OutputProbe
type ExecutorMessage = ExecutorReport | TrimRequest | OutputProbe | ChangedTools
