"""Routes for the approver role: approval requests and verdicts."""

from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from gateline.auditor import Selection
from gateline.core.codes import Receipt
from gateline.integrations.http import json_io
from gateline.integrations.http.audit import TimeRange
from gateline.integrations.http.callers import ApproverCaller, Caller, ForbiddenError
from gateline.integrations.http.inbox import ApprovalInbox, VerdictDecision

router = APIRouter(prefix="/v1/approvals", tags=["approvals"])

ApprovalRequestKind = Literal["approval", "outcome"]


class OpenRequest(BaseModel):
    id: str
    kind: ApprovalRequestKind = Field(
        description="`approval` for a parked call, `outcome` for an unknown outcome."
    )
    tenant: str
    call: str
    agent: str
    on_behalf_of: str | None
    tool: str
    arguments: dict[str, Any] = Field(description="Written by the model. Untrusted.")
    defaults: dict[str, Any] = Field(description="Defaults of omitted arguments, by name or dotted path.")
    effective_arguments: dict[str, Any] = Field(description="The arguments that the policy and the tool get.")
    resource: dict[str, Any] | None = Field(description="What the tool's resource loader returned, or null.")
    context: dict[str, Any]
    idempotency_key: str | None
    untrusted_rationale: str | None
    action: dict[str, Any]
    reasons: list[str]
    reconciliation: dict[str, Any] | None
    policy: str | None
    usage: dict[str, Any]
    session: str | None = Field(description="The name of the grant's session, if it has one.")
    session_labels: list[str] = Field(description="The session's labels as the policy read them.")
    role: str | None = Field(description="Only approvers who hold this role may decide.")
    confirmed: bool = Field(description="The person in `on_behalf_of` has confirmed the call.")
    needed: int
    signed: list[str]
    opened: datetime
    expires: datetime | None
    digest: str = Field(description="The digest of this request's content. A verdict must include it.")


class RequestQuery(TimeRange):
    kind: ApprovalRequestKind = "approval"
    q: str = Field("", description="Text in any value of the request, ignoring case.")
    agent: str = ""
    tool: str = ""
    person: str = Field("", description="The person on whose behalf the agent acts.")
    approver: str = Field("", description="An approver who has signed the request.")
    offset: int = Field(0, ge=0)
    limit: int = Field(50, ge=1, le=200)


class OpenRequests(BaseModel):
    total: int
    requests: list[OpenRequest]


class VerdictBody(json_io.StrictBody, title="Verdict"):
    decision: VerdictDecision = Field(
        description="approve or reject a parked call; done or not_done for an outcome."
    )
    digest: str = Field(description="The digest of the request that the person was shown.")
    note: str | None = Field(None, max_length=2000)


class Accepted(BaseModel):
    receipt: Receipt


@router.get("", response_model=OpenRequests)
async def list_requests(caller: ApproverCaller, query: Annotated[RequestQuery, Query()]) -> Response:
    """List open requests, oldest first."""
    selection = Selection(text=query.q, **query.model_dump(exclude={"q", "kind", "offset", "limit"}))
    requests = (await ApprovalInbox.load_for_caller(caller)).search_requests(selection, query.kind)
    offset, limit = query.offset, query.limit
    return json_io.build_response(
        {"total": len(requests), "requests": [r.to_json() for r in requests[offset : offset + limit]]}
    )


@router.get("/{request_id}", name="show_request", response_model=OpenRequest)
async def get_request(request_id: str, caller: ApproverCaller) -> Response:
    """Get one open request with its evidence."""
    return json_io.build_response(
        (await (await ApprovalInbox.load_for_caller(caller)).get_request(request_id)).to_json()
    )


@router.post(
    "/{request_id}/verdict",
    name="give_verdict",
    response_model=Accepted,
    openapi_extra=json_io.describe_request(VerdictBody),
)
async def submit_verdict(request_id: str, request: Request, caller: ApproverCaller) -> Response:
    """Decide a request. The verdict is signed with the key of the credential that is presented."""
    return await handle_verdict_request(request_id, request, caller)


async def handle_verdict_request(request_id: str, request: Request, caller: Caller) -> Response:
    verdict = await json_io.read_body(request, VerdictBody)
    if caller.credential.key is None:
        raise ForbiddenError("this server does not hold your signing key: decide with `gateline approvals`")
    await (await ApprovalInbox.load_for_caller(caller)).submit_verdict(
        request_id, verdict.decision, verdict.digest, verdict.note, request.scope.get("signed_in_approver")
    )
    return json_io.build_response({"receipt": Receipt.ACCEPTED})
