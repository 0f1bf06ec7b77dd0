"""Whether a parked call can still run, and who may decide it."""

from gateline.core.call_envelope import ApproverSignature, CallEnvelope
from gateline.core.codes import Code, Refusal
from gateline.core.grants import check_grant_active, list_delegators
from gateline.core.messages import Confirmation
from gateline.core.roles import describe_role_shortage, get_roles, holds_role, is_eligible, is_sign_in_role
from gateline.stages.approval.inbox import InboxRequest
from gateline.stages.common.context import StageContext
from gateline.stages.common.decisions import check_tool_enabled, get_unchanged_tool


def check_runnable(
    envelope: CallEnvelope, role: str | None, required_count: int, context: StageContext
) -> None:
    """Raise `Refusal` if the executor would refuse the call, or too few approvers hold `role`."""
    grant = envelope.claims
    check_grant_active(grant, context.control, context.now)
    check_tool_enabled(envelope, context.control)
    get_unchanged_tool(envelope, context.control)
    if role is None or is_sign_in_role(role, envelope.tenant, context.control):
        return
    holders = _list_role_holders(envelope.tenant, role, context)
    if shortage := describe_role_shortage(
        role, required_count, holders, grant["agent"], grant["on_behalf_of"], list_delegators(grant)
    ):
        raise Refusal(Code.POLICY_ERROR, shortage)


def select_valid_signatures(request: InboxRequest, context: StageContext) -> list[ApproverSignature]:
    """Return the signatures of those who are still approvers, and hold the request's role."""
    return [
        signature
        for signature in request.envelope.signatures or ()
        if signature["signer"] in context.control.approvers
        and is_eligible(signature, request.role, request.envelope.tenant, context.control)
    ]


def check_confirmation(confirmation: Confirmation, envelope: CallEnvelope, context: StageContext) -> None:
    """Raise `Refusal` unless `confirmation` is from the owner of the call in `envelope`, for its content."""
    grant, call_grant = confirmation.envelope.grant, envelope.claims
    if not grant or (grant["agent"], grant["on_behalf_of"]) != (
        call_grant["agent"],
        call_grant["on_behalf_of"],
    ):
        raise Refusal(Code.CONFIRMATION_FORBIDDEN)
    if grant["id"] != call_grant["id"]:
        # The grant gate allowed for `approval_ttl`, which covers only a grant's own calls.
        check_grant_active(grant, context.control, context.now)
    if confirmation.digest != envelope.digest:
        raise Refusal(Code.CONFIRMATION_MISMATCH)


def _list_role_holders(tenant: str, role: str, context: StageContext) -> list[str]:
    memo_key = "role holders", tenant, role
    if memo_key not in context.memo:
        roles = get_roles(tenant, context.control)
        context.memo[memo_key] = [
            approver["name"]
            for approver in context.control.approvers.values()
            if approver["tenant"] == tenant and holds_role(approver["name"], role, roles)
        ]
    holders: list[str] = context.memo[memo_key]
    return holders
