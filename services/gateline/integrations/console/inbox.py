"""Routes that the Inbox page reads: the list of open requests, and one request's current state."""

from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from gateline.auditor import Auditor, Selection
from gateline.auditor.call_index import queries
from gateline.client.approver import VerdictError
from gateline.client.requests import ApprovalRequest
from gateline.core import meters
from gateline.core.errors import UnavailableError
from gateline.core.roles import holds_role
from gateline.core.verdicts import is_requester
from gateline.integrations.console import formatting
from gateline.integrations.console.cap_usage import find_tightest_cap
from gateline.integrations.console.identity import SignedInUser, User
from gateline.integrations.http import json_io
from gateline.integrations.http.callers import ForbiddenError
from gateline.integrations.http.inbox import ApprovalInbox
from gateline.integrations.http.indexes import get_indexed_auditor
from gateline.integrations.http.person_names import insert_names
from gateline.integrations.http.view import get_latest_snapshot

router = APIRouter(prefix="/inbox")

_PAGE_SIZE = 25
_INDEX_TIMEOUT = 0.5
_NEVER = datetime.max.replace(tzinfo=UTC)


@router.get("")
async def list_requests(
    user: SignedInUser,
    q: str = "",
    show: Literal["", "unsigned", "approval", "outcome"] = "",
    sort: Literal["", "newest", "expiring"] = "",
    offset: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    inbox = await ApprovalInbox.load_for_caller(user.caller)
    matches = inbox.search_requests(Selection(text=q), show if show in ("approval", "outcome") else None)
    if show == "unsigned":
        matches = [request for request in matches if not _has_signed(user, request)]
    if sort == "newest":
        matches.reverse()
    elif sort == "expiring":
        matches.sort(key=lambda request: request.expires or _NEVER)
    else:
        # Unknown outcomes come first: each blocks its idempotency key until it is resolved.
        matches.sort(key=lambda request: request.kind != "outcome")
    offset = min(offset, max(len(matches) - 1, 0) // _PAGE_SIZE * _PAGE_SIZE)
    page = [formatting.format_request_summary(request) for request in matches[offset : offset + _PAGE_SIZE]]
    return json_io.build_response(
        {"total": len(matches), "offset": offset, "limit": _PAGE_SIZE, "requests": page}
    )


@router.get("/{request_id}")
async def get_request(request_id: str, http_request: Request, user: SignedInUser) -> Response:
    """Returns an open request, or `closed` with how it was closed and by whom."""
    try:
        request = await (await ApprovalInbox.load_for_caller(user.caller)).get_request(request_id)
    except VerdictError as error:
        if error.closed_request is None:
            raise
        return json_io.build_response({"closed": error.closed_request.to_json()})
    auditor = await _find_current_index(http_request, user)
    return json_io.build_response(
        formatting.format_request_details(request)
        | {
            "usage": await _read_usage(http_request, request, user, auditor),
            "has_signed": _has_signed(user, request),
            "cannot_decide": await _explain_ineligibility(request, user, auditor),
        }
    )


def _has_signed(user: User, request: ApprovalRequest) -> bool:
    # For an outcome request, `signed` lists the approvers of the call, who have not resolved the outcome.
    return request.kind == "approval" and user.identity.name.lower() in map(str.lower, request.signed)


async def _find_current_index(http_request: Request, user: User) -> Auditor | None:
    """Returns the tenant's auditor if its index is current. A request can be decided without it."""
    with suppress(ForbiddenError, UnavailableError):
        auditor = await get_indexed_auditor(http_request, user.caller)
        if (await auditor.call_index.update_index(_INDEX_TIMEOUT))["is_current"]:
            return auditor
    return None


async def _explain_ineligibility(request: ApprovalRequest, user: User, auditor: Auditor | None) -> str | None:
    """Only predicts the receipt. The approval stage enforces these rules."""
    name = user.identity.name
    if is_requester(name, request.agent, request.on_behalf_of, request.delegators):
        return "This call was made by you or for you, so someone else must decide it."
    if request.role and request.role not in user.identity.roles and auditor:
        roles = await auditor.call_index.run_query(queries.read_roles)
        if not holds_role(name, request.role, roles):
            return f"Only an approver with the role {request.role} can decide this. You do not hold it."
    if user.caller.credential.key is None:
        return "This server does not hold your signing key. Decide with the command gateline approvals."
    return None


async def _read_usage(
    http_request: Request, request: ApprovalRequest, user: User, auditor: Auditor | None
) -> list[dict[str, Any]]:
    """Returns each limit of the call. Unless `is_current`, `used` is from the time that it was parked."""
    snapshot = await get_latest_snapshot(user.caller)
    cap_rows = await insert_names(http_request, user.caller, snapshot["caps"]) if snapshot else []
    grant_spend: dict[str, Decimal] | None = None
    if auditor:
        grant_spend = await auditor.call_index.run_query(lambda db: queries.sum_grant_spend(db, request.call))

    def find_current_usage(scope: str, meter: str, usage: dict[str, Any]) -> dict[str, str] | None:
        if scope == "grant":
            if grant_spend is None or meter == "calls":
                return None
            # The sum omits reservations and delegated grants, which `usage` included.
            used = max(grant_spend.get(meter, meters.ZERO), Decimal(str(usage["used"])))
            return {"used": meters.format_amount(used)}
        return find_tightest_cap(cap_rows, meter, request)

    return [
        {
            "scope": scope,
            "meter": meter,
            "cost": str(usage["cost"]),
            "max": str(usage["max"]),
            "used": str(usage["used"]),
            **((current := find_current_usage(scope, meter, usage)) or {}),
            "is_current": current is not None,
        }
        for scope, usage_by_meter in request.usage.items()
        for meter, usage in usage_by_meter.items()
        if usage["max"] is not None
    ]
