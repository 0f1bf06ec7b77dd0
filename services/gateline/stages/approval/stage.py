"""Parks calls, applies verdicts and expires requests. An approved call returns to the budget gate."""

from collections.abc import Iterable
from typing import Any

import msgspec
import orjson

from gateline.core import ids
from gateline.core.call_envelope import ApproverSignature, CallEnvelope, Outcome
from gateline.core.call_events import (
    ConfirmationEvent,
    ParkedEvent,
    ReconcilerAnswer,
    RecordedRejection,
    VerdictEvent,
)
from gateline.core.codes import Code, Receipt, Refusal, Status
from gateline.core.grants import extend_grant, get_expiry, list_delegators
from gateline.core.messages import (
    ActionRejection,
    ApprovalMessage,
    Confirmation,
    ExecutionResult,
    ParkedCallCommand,
    Recheck,
    ReconciliationStatus,
    ReconciliationUpdate,
    RecoveredOutcome,
    RejectedCaller,
    RequestEvent,
    Resolution,
    ResolutionReceipt,
    ResolvedOutcome,
    Settlement,
    SignedVerdict,
    UnknownOutcome,
    UnknownRetry,
    Withdrawal,
)
from gateline.core.policy import describe_substitutions, list_substitutions, record_substitutions
from gateline.core.results import ConfirmationRecord, ResultDetails
from gateline.core.roles import is_eligible
from gateline.core.verdicts import is_requester
from gateline.stages.approval.eligibility import check_confirmation, check_runnable, select_valid_signatures
from gateline.stages.approval.inbox import InboxRequest, OpenRequestStore, RequestKind
from gateline.stages.approval.recovery import apply_recovered_outcome
from gateline.stages.common.context import StageContext, check_route
from gateline.stages.common.decisions import get_unchanged_tool
from gateline.stages.common.resources import ProcessorFactory, StageResources
from gateline.stream.processor import Processor, ProcessorContext

_VALID_DECISIONS = {
    RequestKind.APPROVAL: ("approve", "reject"),
    RequestKind.OUTCOME: (Outcome.DONE, Outcome.NOT_DONE),
}
_CLOSE_REASONS = {
    Code.GRANT_EXPIRED: ("expired", None),
    Code.GRANT_REVOKED: ("revoked", None),
    Code.POLICY_ERROR: ("role_unavailable", None),
    Code.TOOL_DISABLED: ("tool_disabled", None),
    Code.TOOL_CHANGED: (
        "tool_changed",
        "the tool was removed, or its schema, capability, side effect, key or cost changed, while the call"
        " was parked: propose the call again",
    ),
}
"""The close reason and the result's `detail` for each refusal code that makes a parked call unrunnable."""
_RECONCILER_REASONS = {
    ReconcilerAnswer.NOT_DONE: "the reconciler found no effect so far, but the request may still arrive",
    ReconcilerAnswer.UNKNOWN: "the reconciler cannot tell",
    ReconcilerAnswer.FAILED: "the reconciler failed",
    ReconcilerAnswer.TIMEOUT: "the reconciler did not answer",
}

_decoder: msgspec.json.Decoder[ApprovalMessage] = msgspec.json.Decoder(ApprovalMessage)


async def open_stage(resources: StageResources) -> ProcessorFactory:
    return lambda _: ApprovalStage()


class ApprovalStage(Processor[ApprovalMessage]):
    def on_state_restored(self, processor_context: ProcessorContext) -> None:
        self.next_wakeup_time = 0

    def decode_message(self, content: bytes, context: ProcessorContext) -> ApprovalMessage:
        message = _decoder.decode(content)
        if isinstance(message, CallEnvelope | UnknownOutcome):
            envelope = message if isinstance(message, CallEnvelope) else message.envelope
            check_route(envelope, context)
            # Both are parsed again when the request expires, when no message could be blamed for a failure.
            if "/" in envelope.ref or not ids.is_id(envelope.id):
                raise ValueError("the envelope's `id` is not a valid id, or its `ref` contains '/'")
        return message

    async def process_batch(
        self, messages: Iterable[ApprovalMessage], processor_context: ProcessorContext
    ) -> None:
        self._inbox, context = OpenRequestStore(processor_context), StageContext(processor_context)
        for request in self._inbox.iterate_expired():
            self._inbox.close_request(request, "expired")
            context.refuse_call(request.envelope, Code.APPROVAL_EXPIRED)
        for message in messages:
            self._apply_message(message, context)
        for request in self._inbox.iterate_rechecks():
            self._recheck_request(request, context)
        self._inbox.publish_events()
        self.next_wakeup_time = 0 if self._inbox.has_rechecks() else self._inbox.get_next_expiry()

    def refuse_failed_message(self, message: ApprovalMessage, processor_context: ProcessorContext) -> bool:
        if isinstance(message, CallEnvelope):
            StageContext(processor_context).refuse_call(message, Code.INTERNAL_ERROR)
        return isinstance(message, CallEnvelope)

    def _apply_message(self, message: ApprovalMessage, context: StageContext) -> None:
        """The state machine of a request, which is open for approval, open for its outcome, or absent."""
        if isinstance(message, Recheck):
            return self._inbox.schedule_recheck(message.tenant)
        if isinstance(message, ResolutionReceipt):
            return context.publish_receipt(message.key, message.receipt)
        match self._find_request(message), message:
            case None, CallEnvelope() as envelope:
                self._park_call(envelope, context)
            case None, UnknownOutcome() as unknown:
                self._open_outcome_request(unknown, context)
            case None, SignedVerdict(verdict=verdict, receipt_key=receipt_key):
                is_closed = self._inbox.is_closed(verdict["tenant"], verdict["request"])
                context.publish_receipt(receipt_key, Receipt.CLOSED if is_closed else Receipt.NOT_FOUND)
            case InboxRequest(is_unconfirmed=True), SignedVerdict(receipt_key=receipt_key):
                context.publish_receipt(receipt_key, Receipt.NOT_FOUND)
            case InboxRequest() as request, SignedVerdict() as signed:
                if receipt := self._handle_verdict(request, signed, context):
                    context.publish_receipt(signed.receipt_key, receipt)
            case InboxRequest(kind=RequestKind.APPROVAL) as request, Withdrawal() as withdrawal:
                self._inbox.close_request(request, "withdrawn")
                context.refuse_call(request.envelope, Code.WITHDRAWN)
                context.publish_result(withdrawal.envelope, Status.OK)
            case InboxRequest(kind=RequestKind.APPROVAL) as request, Confirmation() as confirmation if (
                request.is_unconfirmed or request.envelope.confirmed_digest
            ) and not self._close_if_not_runnable(request, context):
                self._handle_confirmation(request, confirmation, context)
            case _, ParkedCallCommand() as command:
                context.publish_execution_result(
                    command.envelope, ExecutionResult(Outcome.NOT_DONE, Code.NOT_FOUND)
                )
            case InboxRequest(kind=RequestKind.OUTCOME) as request, ResolvedOutcome() as resolved:
                self._inbox.close_request(request, resolved.outcome, resolved.approver)
                if resolved.result:
                    context.publish_execution_result(request.envelope, resolved.result)
            case InboxRequest(kind=RequestKind.OUTCOME) as request, ReconciliationUpdate() as update:
                _add_reconciliation(request.evidence, update.reconciliation)
                self._inbox.save_request(request)
            case InboxRequest() as request, RecoveredOutcome() as recovered:
                apply_recovered_outcome(request, recovered, self._inbox, context)
            case None, ResolvedOutcome():
                context.processor_context.progress.postpone_message()  # Its request may be quarantined.
            case request, UnknownRetry() as retry:
                _answer_unknown_retry(retry, request, context)
            case _:
                pass  # The request is open already.
        return None

    def _find_request(self, message: CallEnvelope | UnknownOutcome | RequestEvent) -> InboxRequest | None:
        match message:
            case SignedVerdict(verdict=verdict):
                return self._inbox.find_request(verdict["tenant"], verdict["request"])
            case Withdrawal() | Confirmation():
                return self._inbox.find_request(message.envelope.tenant, message.request_id)
            case UnknownOutcome():
                return self._inbox.find_by_call_ref(message.envelope.ref)
            case _:
                return self._inbox.find_by_call_ref(message.ref)

    def _park_call(self, envelope: CallEnvelope, context: StageContext) -> None:
        """Its budget reservation is released, and it keeps its idempotency key."""
        policy_decision, envelope.grant = envelope.policy_decision, extend_grant(envelope.claims)
        assert policy_decision, "only the policy gate parks calls"
        required_count = max(policy_decision.approvers, int(envelope.earlier_error is not None))
        try:
            check_runnable(envelope, policy_decision.role, required_count, context)
        except Refusal as refusal:
            return context.refuse_call(envelope, refusal.code, refusal.detail)
        decision_payload = orjson.loads(policy_decision.payload)
        expires = min(
            context.now + context.control.deployment["approvals_expire"],
            get_expiry(envelope.claims, context.control),
        )
        is_unconfirmed = policy_decision.confirmation and envelope.confirmed_digest != envelope.digest
        context.journal_event(
            envelope,
            ParkedEvent,
            digest=envelope.digest,
            expires=expires,
            repeats=envelope.earlier_call,
            unconfirmed=is_unconfirmed or None,
        )
        facts = {name: decision_payload["facts"][name] for name in ("action", "usage")}
        facts |= describe_substitutions(decision_payload["facts"], envelope.parse_request()["arguments"])
        if envelope.session_labels:
            facts["session_labels"] = envelope.session_labels
        reasons = decision_payload["reasons"]
        if envelope.earlier_error is not None:
            reasons = [
                *reasons,
                f"an identical call failed and may have taken effect: {envelope.earlier_error}",
            ]
        evidence = facts | {"reasons": reasons, "policy": policy_decision.policy}
        request = self._inbox.open_request(
            RequestKind.APPROVAL,
            msgspec.structs.replace(envelope, reserved_at=None),
            evidence,
            expires,
            required_count,
            role=policy_decision.role,
            is_unconfirmed=is_unconfirmed,
        )
        context.send_settlements(
            envelope, Settlement(envelope.ref, Outcome.PARKED, approval_id=request.id, grant=envelope.grant)
        )
        return _publish_parked_result(request, context)

    def _handle_confirmation(
        self, request: InboxRequest, confirmation: Confirmation, context: StageContext
    ) -> None:
        """A repeated acceptance changes nothing. The person may still decline while approvers decide."""
        envelope = request.envelope
        try:
            check_confirmation(confirmation, envelope, context)
        except Refusal as refusal:
            return context.refuse_call(confirmation.envelope, refusal.code)
        needs_approvers = (
            confirmation.accept and len(select_valid_signatures(request, context)) < request.needed
        )
        if request.is_unconfirmed or not confirmation.accept:
            context.journal_event(
                envelope,
                ConfirmationEvent,
                digest=confirmation.digest,
                accepted=confirmation.accept,
                confirming_grant=confirmation.envelope.claims["id"],
                needs_approvers=needs_approvers or None,
            )
        if not confirmation.accept:
            self._inbox.close_request(request, "declined")
            context.refuse_call(envelope, Code.CONFIRMATION_DECLINED)
        elif request.is_unconfirmed:
            envelope.confirmed_digest = confirmation.digest
            if needs_approvers:
                request.is_unconfirmed = False
                self._inbox.save_request(request)
                _publish_parked_result(request, context)
            else:
                self._release_call(request, None, context)
                context.publish_result(envelope, Status.PENDING, final=False)
        return context.publish_result(confirmation.envelope, Status.OK)

    def _release_call(self, request: InboxRequest, approver: str | None, context: StageContext) -> None:
        self._inbox.close_request(request, "approved", approver)
        request.envelope.deadline, request.envelope.may_recheck = request.expires or 0, True
        context.forward_call(request.envelope, "budget")

    def _recheck_request(self, request: InboxRequest, context: StageContext) -> None:
        """Apply a change of grants, tools, approvers or roles to the request of a parked call."""
        if self._close_if_not_runnable(request, context):
            return
        envelope, signatures = request.envelope, select_valid_signatures(request, context)
        expires = get_expiry(envelope.claims, context.control)
        if is_shortened := expires < (request.expires or 0):
            self._inbox.shorten_request(request, expires)
        if is_shortened or len(signatures) < len(envelope.signatures or ()):
            envelope.signatures = signatures or None
            self._inbox.save_request(request)

    def _open_outcome_request(self, unknown: UnknownOutcome, context: StageContext) -> None:
        """This stage publishes the UNKNOWN result, so the request is listed when the caller receives it."""
        envelope, result = unknown.envelope, unknown.result
        evidence = {"reasons": [result.error or result.detail]} | _describe_defaults(envelope, context)
        if unknown.reconciliation:
            _add_reconciliation(evidence, unknown.reconciliation)
        request_id = self._inbox.open_request(RequestKind.OUTCOME, envelope, evidence, None, 1).id
        if not unknown.is_published:
            context.publish_execution_result(envelope, result, approval_id=request_id)

    def _handle_verdict(
        self, request: InboxRequest, signed: SignedVerdict, context: StageContext
    ) -> Receipt | None:
        """Return None if the idempotency gate determines the receipt."""
        envelope, verdict = request.envelope, signed.verdict
        if request.expires is not None and context.now >= request.expires:
            return Receipt.CLOSED
        if request.kind is RequestKind.APPROVAL and self._close_if_not_runnable(request, context):
            return Receipt.CLOSED
        if verdict["digest"] != envelope.digest or verdict["decision"] not in _VALID_DECISIONS[request.kind]:
            return Receipt.MISMATCH
        grant = envelope.claims
        if is_requester(verdict["approver"], grant["agent"], grant["on_behalf_of"], list_delegators(grant)):
            return Receipt.OWN_REQUEST
        if not is_eligible(verdict, request.role, envelope.tenant, context.control):
            return Receipt.ROLE_MISSING
        if request.kind is RequestKind.OUTCOME:
            resolution = Resolution(
                envelope.ref, envelope.key or "", envelope, verdict, signed.note, signed.receipt_key
            )
            context.send_message("idempotency", envelope.partition, resolution)
            return None
        return self._apply_verdict(request, signed, context)

    def _apply_verdict(self, request: InboxRequest, signed: SignedVerdict, context: StageContext) -> Receipt:
        envelope, verdict, approver = request.envelope, signed.verdict, signed.verdict["approver"]
        signatures = select_valid_signatures(request, context)
        if verdict["decision"] == "approve" and approver.lower() in [
            signature["approver"].lower() for signature in signatures
        ]:
            return Receipt.REPEATED
        recorded = _describe_rejection(request) if verdict["decision"] == "reject" else None
        context.journal_verdict(
            envelope, VerdictEvent, verdict, signed.note, verdict=verdict["decision"], rejection=recorded
        )
        if verdict["decision"] == "reject":
            self._inbox.close_request(request, "rejected", approver)
            note_text = signed.note and orjson.loads(signed.note)["note"]
            context.refuse_call(envelope, Code.APPROVAL_REJECTED, note_text, rejected_until=request.expires)
            if envelope.action_digest:
                caller = RejectedCaller(envelope.id, envelope.owner, envelope.context_digest)
                rejection = ActionRejection(envelope.action_digest, request.expires or 0, caller)
                context.send_message("idempotency", envelope.partition, rejection)
            return Receipt.ACCEPTED
        signature = ApproverSignature(approver=approver, signer=verdict["signer"], token=verdict["token"])
        if "roles" in verdict:
            signature["roles"] = verdict["roles"]
        envelope.signatures = [*signatures, signature]
        if len(envelope.signatures) < request.needed:
            self._inbox.save_request(request)
        else:
            self._release_call(request, approver, context)
        return Receipt.ACCEPTED

    def _close_if_not_runnable(self, request: InboxRequest, context: StageContext) -> bool:
        try:
            check_runnable(request.envelope, request.role, request.needed, context)
        except Refusal as refusal:
            close_reason, detail = _CLOSE_REASONS[refusal.code]
            self._inbox.close_request(request, close_reason)
            context.refuse_call(request.envelope, refusal.code, detail or refusal.detail)
            return True
        return False


def _describe_rejection(request: InboxRequest) -> RecordedRejection | None:
    if not (envelope := request.envelope).action_digest:
        return None
    return RecordedRejection(
        action=envelope.action_digest,
        key=envelope.key,
        fingerprint=envelope.fingerprint,
        owner=envelope.owner,
        context=envelope.context_digest,
        until=request.expires or 0,
    )


def _publish_parked_result(request: InboxRequest, context: StageContext) -> None:
    envelope, reasons = request.envelope, request.evidence["reasons"]
    fields = ResultDetails(approval_id=request.id, detail="; ".join(reasons) or None)
    if request.is_unconfirmed:
        fields["confirmation"] = ConfirmationRecord(
            request=envelope.request or "",
            substitutions=list_substitutions(request.evidence),
            reasons=reasons,
            on_behalf_of=envelope.claims["on_behalf_of"] or "",
            approvers=request.needed,
            expires=request.expires or 0,
        )
    context.publish_result(envelope, Status.APPROVAL_REQUIRED, final=False, **fields)


def _answer_unknown_retry(retry: UnknownRetry, request: InboxRequest | None, context: StageContext) -> None:
    """Replay UNKNOWN to a retry, with the id of the original call's open request."""
    fields = ResultDetails(replayed=True, of=retry.original_id, of_ref=retry.ref)
    if request:
        fields["approval_id"] = request.id
    context.publish_execution_result(
        retry.envelope, ExecutionResult(Outcome.UNKNOWN, Code.OUTCOME_UNKNOWN), **fields
    )


def _add_reconciliation(evidence: dict[str, Any], status: ReconciliationStatus) -> None:
    """The answer is also the second reason, so that every client shows it."""
    reason = ": ".join(filter(None, [_RECONCILER_REASONS[status["answer"]], status["detail"]]))
    evidence["reconciliation"], evidence["reasons"] = status, [evidence["reasons"][0], reason]


def _describe_defaults(envelope: CallEnvelope, context: StageContext) -> dict[str, Any]:
    """Describe the default arguments of an executed call, whose envelope no longer has a policy decision.

    Returns an empty dict if the tool has changed since the call.
    """
    sent_arguments = envelope.parse_request()["arguments"]
    try:
        effective_arguments = get_unchanged_tool(envelope, context.control).resolver.resolve_arguments(
            sent_arguments
        )
    except Refusal:
        return {}
    return describe_substitutions(record_substitutions(effective_arguments), sent_arguments)
