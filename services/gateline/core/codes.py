"""Result statuses and codes. Every message is a constant, so none can echo untrusted text."""

from enum import StrEnum
from typing import Self


class Status(StrEnum):
    OK = "OK"
    DENIED = "DENIED"
    APPROVAL_REQUIRED = "APPROVAL_REQUIRED"
    ERROR = "ERROR"
    UNKNOWN = "UNKNOWN"
    PENDING = "PENDING"


class Code(StrEnum):
    message: str
    status: Status

    def __new__(cls, value: str, message: str = "", status: Status = Status.DENIED) -> Code:
        code = str.__new__(cls, value)
        code._value_, code.message, code.status = value, message, status
        return code

    PROPOSAL_INVALID = "proposal_invalid", "The proposal is not well formed."
    TOO_LARGE = "too_large", "The proposal is over a size limit."
    DEADLINE_PASSED = "deadline_passed", "The deadline passed before the call could start."
    GRANT_INVALID = "grant_invalid", "The grant is not valid."
    GRANT_EXPIRED = "grant_expired", "The grant has expired."
    GRANT_REVOKED = "grant_revoked", "The grant has been revoked."
    TENANT_MISMATCH = "tenant_mismatch", "The grant is not for this tenant."
    TENANT_SUSPENDED = "tenant_suspended", "The tenant is suspended."
    RECOVERY_REQUIRED = "recovery_required", "The deployment was restored, and must be recovered first."
    AUDIT_UNAVAILABLE = "audit_unavailable", "The tenant's calls cannot be recorded, so none runs."
    UNKNOWN_TOOL = "unknown_tool", "There is no such tool."
    TOOL_DISABLED = "tool_disabled", "An operator has disabled this tool."
    CAPABILITY_MISSING = "capability_missing", "The grant does not name this tool's capability."
    CEILING_EXCEEDED = "ceiling_exceeded", "The tool's side effect is above the grant's ceiling."
    MODE_FORBIDDEN = "mode_forbidden", "The tool does not run in this mode."
    ARGUMENTS_INVALID = "arguments_invalid", "The arguments do not fit the tool's schema."
    BUDGET_EXCEEDED = "budget_exceeded", "The call would exceed a budget or a cap."
    RATE_LIMITED = "rate_limited", "The tool's rate limit has been reached."
    IDEMPOTENCY_KEY_REQUIRED = "idempotency_key_required", "This tool needs an idempotency key."
    IDEMPOTENCY_CONFLICT = "idempotency_conflict", "This idempotency key was used with other arguments."
    IDEMPOTENCY_KEY_IN_USE = "idempotency_key_in_use", "This idempotency key belongs to another caller."
    RESOURCE_UNAVAILABLE = "resource_unavailable", "What this call acts on could not be loaded."
    RESOURCE_LOCKED = "resource_locked", "What this call acts on is locked by calls that have not ended."
    POLICY_DENIED = "policy_denied", "The policy denies this call."
    POLICY_ERROR = "policy_error", "The policy gave no usable decision, so the call is denied."
    APPROVAL_REJECTED = "approval_rejected", "An approver rejected this call."
    APPROVAL_EXPIRED = "approval_expired", "The request for approval expired."
    CONFIRMATION_DECLINED = "confirmation_declined", "The person for whom the call was made declined it."
    CONFIRMATION_MISMATCH = "confirmation_mismatch", "The answer was not given for this call's content."
    CONFIRMATION_FORBIDDEN = "confirmation_forbidden", "The grant is not for this call's agent and person."
    WITHDRAWN = "withdrawn", "The requester withdrew this call."
    NOT_FOUND = "not_found", "There is no such parked call."
    TOOL_CHANGED = "tool_changed", "The tool changed after the call was checked."
    UPSTREAM_AUTHORIZATION_REQUIRED = (
        "upstream_authorization_required",
        "The person must first connect their account to this tool. Give them the link, if there is one.",
    )
    HOOK_VETO = "hook_veto", "A hook vetoed this call."
    INTERNAL_ERROR = "internal_error", "A gate could not decide, so the call is denied."
    TOOL_REFUSED = "tool_refused", "The tool refused the call. Nothing happened.", Status.ERROR
    TOOL_FAILED = "tool_failed", "The tool failed.", Status.ERROR
    OUTCOME_UNKNOWN = (
        "outcome_unknown",
        "Nobody knows whether the call took effect. Do not repeat it: a person will decide.",
        Status.UNKNOWN,
    )
    OUTCOME_NOT_DONE = "outcome_not_done", "A check found that the call did not take effect.", Status.ERROR


STATUS_MESSAGES = {
    Status.OK: "The call succeeded.",
    Status.APPROVAL_REQUIRED: "The call has not run. It is waiting for a person's approval.",
    Status.PENDING: "The call has no result yet. It may still run.",
}

CONFIRMATION_MESSAGE = "The call has not run. The person for whom it was made must confirm it first."


class Refusal(Exception):
    """Raised by a gate to refuse one call. `detail` may contain untrusted text."""

    def __init__(self, code: Code, detail: str | None = None) -> None:
        self.code, self.detail = code, detail


class MessageEnum(StrEnum):
    """A string enum whose members each have a constant `message`."""

    message: str

    def __new__(cls, value: str, message: str = "") -> Self:
        member = str.__new__(cls, value)
        member._value_, member.message = value, message
        return member


class Receipt(MessageEnum):
    """The response to a submitted verdict."""

    ACCEPTED = "accepted", "The verdict was accepted."
    INVALID = "invalid", "The verdict is malformed, or not signed by a current approver."
    NOT_FOUND = (
        "not_found",
        (
            "There is no such request. Approvers get a call that needs a confirmation only after it is "
            "confirmed, and an unknown outcome only when the tool's reconciler has failed to settle it."
        ),
    )
    CLOSED = "closed", "The request has already been closed."
    MISMATCH = "mismatch", "The verdict was not given for this request's content."
    OWN_REQUEST = "own_request", "A request cannot be decided by its agent or by the person it acts for."
    ROLE_MISSING = "role_missing", "This approver does not hold the role that the request needs."
    REPEATED = "repeated", "This approver has already approved the request."
    STILL_RUNNING = "still_running", "The tool is still running, so the call cannot be declared not done."
    RECOVERY_REQUIRED = "recovery_required", "The deployment was restored, and must be recovered first."
