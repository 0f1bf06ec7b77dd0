"""Closes the requests that were open in a backup, and that an audit export shows to have ended since."""

from gateline.core.call_envelope import Outcome
from gateline.core.call_events import ReplayedEvent
from gateline.core.codes import Code
from gateline.core.messages import ExecutionResult, LateResult, RecoveredOutcome, Settlement
from gateline.stages.approval.inbox import InboxRequest, OpenRequestStore, RequestKind
from gateline.stages.common.context import StageContext

_DETAIL = "recovered from an audit export, after the deployment was restored from a backup"
_CLOSE_REASONS: dict[Code | None, str] = {
    Code.APPROVAL_REJECTED: "rejected",
    Code.APPROVAL_EXPIRED: "expired",
    Code.GRANT_EXPIRED: "expired",
    Code.GRANT_REVOKED: "revoked",
    Code.WITHDRAWN: "withdrawn",
    Code.CONFIRMATION_DECLINED: "declined",
    Code.TOOL_CHANGED: "tool_changed",
}


def apply_recovered_outcome(
    request: InboxRequest, recovered: RecoveredOutcome, inbox: OpenRequestStore, context: StageContext
) -> None:
    envelope, outcome, code = request.envelope, recovered.outcome, recovered.code
    if envelope.id != recovered.id:
        return  # Before a restored snapshot is detected, its refs are assigned again.
    if request.kind is RequestKind.OUTCOME:
        if outcome is not Outcome.UNKNOWN:
            # In a `late` record, `outcome_not_done` is reserved for the answer of a reconciler.
            result = ExecutionResult(
                outcome, Code.TOOL_REFUSED if code is Code.OUTCOME_NOT_DONE else code, detail=_DETAIL
            )
            late_result = LateResult(envelope.ref, envelope.key or "", envelope, result)
            context.send_message("idempotency", envelope.partition, late_result)
    elif outcome is Outcome.NOT_DONE and code:
        inbox.close_request(request, _CLOSE_REASONS.get(code, "approved"))
        context.refuse_call(envelope, code, _DETAIL)
    else:
        # It ran. The chain lacks that start, so the call ends as a replay of itself.
        inbox.close_request(request, "approved")
        context.journal_event(envelope, ReplayedEvent, of=envelope.id, code=code)
        context.send_settlements(envelope, Settlement(envelope.ref, Outcome.NOT_DONE))
        if outcome is not Outcome.UNKNOWN:  # Otherwise the request for its outcome publishes the result.
            context.publish_execution_result(
                envelope, ExecutionResult(outcome, code), replayed=True, of=envelope.id, status_only=True
            )
