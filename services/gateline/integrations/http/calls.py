"""Routes for the harness role: calls, results and the tool list."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from gateline.client.gateway import DEFAULT_TIMEOUT, Gateway, ToolOffer
from gateline.client.result import Result
from gateline.core.codes import Code, Status
from gateline.core.errors import GatelineError
from gateline.core.limits import MAX_PROPOSAL_BYTES
from gateline.integrations.http import json_io
from gateline.integrations.http.callers import Caller, HarnessCaller, authenticate_request
from gateline.telemetry.spans import continue_trace

router = APIRouter(prefix="/v1", tags=["calls"])

MAX_WAIT_SECONDS = 300
KEY_HEADER = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "The idempotency key, for tools that take one. A retry with it replays the first result.",
    "schema": {"type": "string", "minLength": 1, "maxLength": 1024},
}


class GrantBody(json_io.StrictBody, title="Grant"):
    grant: str = Field(description="The grant's token.")


class ProposalBody(GrantBody, title="Proposal"):
    tool: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    context: dict[str, Any] = Field(
        default_factory=dict,
        description="Facts for the policy, and `mode` and `as_of`. From your code, never from the model.",
    )
    rationale: str | None = Field(None, description="The model's reason, for the approver.")
    timeout: float = Field(DEFAULT_TIMEOUT, ge=0, le=MAX_WAIT_SECONDS, description="Seconds until PENDING.")
    deadline: float | None = Field(None, gt=0, le=86_400, description="Seconds within which it must start.")
    retry_of: list[str] | str | None = Field(
        None, description="The id of an earlier attempt, or several. Needed if the context has changed since."
    )


class ConfirmationBody(GrantBody, title="Confirmation"):
    digest: str = Field(pattern="^[0-9a-f]{64}$", description="Of the `confirmation` that the person saw.")
    accept: bool = Field(description="The person's answer.")
    timeout: float = Field(DEFAULT_TIMEOUT, ge=0, le=MAX_WAIT_SECONDS, description="Seconds until PENDING.")


class ConfirmationRequest(BaseModel):
    digest: str = Field(description="The digest of this content. The answer must include it.")
    on_behalf_of: str
    tool: str
    arguments: dict[str, Any] = Field(description="As the tool will receive them. Untrusted.")
    resource: Any = Field(description="What the tool's resource loader returned, or null.")
    reasons: list[str]
    approvers: int = Field(description="How many approvers must approve the call after it is confirmed.")
    expires: str = Field(description="RFC 3339.")
    prompt: str = Field(description="The above as plain text for the person.")


class CallResult(BaseModel):
    id: str
    status: Status
    code: Code | None
    message: str = Field(description="Fixed for each code.")
    output: Any = Field(description="The tool's output. Untrusted.")
    detail: str | None = Field(description="Reasons, or the schema rule that failed. Untrusted.")
    replayed: bool
    finished_at: str | None = Field(description="When the replayed call ended, in RFC 3339.")
    approval_id: str | None
    confirmation: ConfirmationRequest | None = Field(
        None, description="Present while the person for whom the call was made must confirm it."
    )
    for_model: str = Field(description="The text to show a model, with output and detail fenced.")


@router.post(
    "/calls",
    name="propose",
    response_model=CallResult,
    openapi_extra=json_io.describe_request(ProposalBody) | {"parameters": [KEY_HEADER]},
)
async def propose_call(request: Request) -> Response:
    """Propose a call. A refusal is a result, with status 200."""
    caller = await authenticate_request(request, "harness")
    proposal = await json_io.read_body(request, ProposalBody, MAX_PROPOSAL_BYTES)
    with continue_trace(request.headers.get("traceparent")):
        result = await (await _get_gateway(caller, request)).call(
            proposal.tool,
            proposal.arguments,
            grant=proposal.grant,
            context=proposal.context | request.app.state.context,
            idempotency_key=parse_idempotency_key(request),
            rationale=proposal.rationale,
            timeout=proposal.timeout,
            deadline=proposal.deadline,
            retry_of=proposal.retry_of,
        )
    return _build_result_response(result)


@router.get("/calls/{call_id}", name="result", response_model=CallResult)
async def get_result(
    call_id: str,
    request: Request,
    caller: HarnessCaller,
    wait: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS)] = 0,
) -> Response:
    """Get a call's final result, or its current status after `wait` seconds. An unknown id is PENDING."""
    return _build_result_response(await (await _get_gateway(caller, request)).wait(call_id, timeout=wait))


@router.post("/calls/{call_id}/withdraw", name="withdraw", response_model=CallResult)
async def withdraw_call(call_id: str, request: Request, caller: HarnessCaller) -> Response:
    """Withdraw a parked call."""
    return _build_result_response(await (await _get_gateway(caller, request)).withdraw(call_id))


@router.post(
    "/calls/{call_id}/confirm",
    name="confirm",
    response_model=CallResult,
    openapi_extra=json_io.describe_request(ConfirmationBody),
)
async def confirm_call(call_id: str, request: Request, caller: HarnessCaller) -> Response:
    """Relay the answer of the person for whom a parked call was made, and get the call's result."""
    body = await json_io.read_body(request, ConfirmationBody, MAX_PROPOSAL_BYTES)
    result = await (await _get_gateway(caller, request)).confirm_call(
        call_id, grant=body.grant, accept=body.accept, digest=body.digest, timeout=body.timeout
    )
    return _build_result_response(result)


@router.post(
    "/tools", name="tools", response_model=list[ToolOffer], openapi_extra=json_io.describe_request(GrantBody)
)
async def list_tools(request: Request, caller: HarnessCaller) -> Response:
    """List the tools that a grant allows. It is a POST, to keep the grant out of URLs."""
    body = await json_io.read_body(request, GrantBody, MAX_PROPOSAL_BYTES)
    return json_io.build_response(await (await _get_gateway(caller, request)).tools(body.grant))


async def _get_gateway(caller: Caller, request: Request) -> Gateway:
    gateway, tenant = await caller.get_client(Gateway), request.headers.get("gateline-tenant")
    return gateway if tenant is None else gateway.select_tenant(tenant)


def _build_result_response(result: Result) -> Response:
    return json_io.build_response(result.to_json() | {"for_model": result.for_model()})


def parse_idempotency_key(request: Request) -> str | None:
    keys = request.headers.getlist("idempotency-key")
    if not keys:
        return None
    try:
        # The header's specification quotes the key, but most clients do not, so accept both forms.
        key = keys[0].strip().encode("latin-1").decode()
    except UnicodeDecodeError:
        raise GatelineError("Idempotency-Key must be UTF-8 text") from None
    key = key[1:-1] if len(key) > 1 and key[0] == key[-1] == '"' else key
    if len(keys) > 1 or not 0 < len(key) <= 1024:
        raise GatelineError("send one Idempotency-Key, of 1 to 1024 characters")
    return key
