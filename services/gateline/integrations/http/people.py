"""Routes for a signed-in person, who presents the identity provider's access token and has no grant."""

import hmac
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from pydantic import Field

from gateline.client.gateway import DEFAULT_TIMEOUT, ToolOffer
from gateline.client.result import Result
from gateline.core.errors import NotFoundError
from gateline.core.limits import MAX_PROPOSAL_BYTES
from gateline.integrations.http import calls, json_io
from gateline.integrations.http.calls import MAX_WAIT_SECONDS, CallResult
from gateline.integrations.identity.resource import METADATA_PATH, ProtectedResource
from gateline.integrations.identity.service import PersonSession, SignInService
from gateline.telemetry.spans import continue_trace

router = APIRouter(prefix="/v1/me", tags=["signed-in person"])


class PersonProposalBody(json_io.StrictBody, title="PersonProposal"):
    """It has no `context`, because the policy trusts that, and a person could write anything there."""

    tool: str
    arguments: dict[str, Any] = Field(default_factory=dict)
    rationale: str | None = Field(None, description="The model's reason, for the approver.")
    timeout: float = Field(DEFAULT_TIMEOUT, ge=0, le=MAX_WAIT_SECONDS, description="Seconds until PENDING.")


class PersonConfirmationBody(json_io.StrictBody, title="PersonConfirmation"):
    digest: str = Field(pattern="^[0-9a-f]{64}$", description="Of the `confirmation` that the person saw.")
    accept: bool = Field(description="The person's answer.")
    timeout: float = Field(DEFAULT_TIMEOUT, ge=0, le=MAX_WAIT_SECONDS, description="Seconds until PENDING.")


def add_person_routes(app: FastAPI, service: SignInService, url: str) -> None:
    app.state.resource = ProtectedResource(service, url)
    app.include_router(router)
    app.add_api_route(METADATA_PATH, _get_metadata, name="resource_metadata", include_in_schema=False)


async def _get_metadata(request: Request) -> Response:
    return json_io.build_response(request.app.state.resource.build_metadata())


async def _authenticate_person(request: Request) -> PersonSession:
    resource: ProtectedResource = request.app.state.resource
    request.scope["build_challenge_headers"] = resource.build_challenge_headers
    session = await resource.authenticate_request(request.headers)
    request.scope["tenant"] = session.key.tenant
    return session


Session = Annotated[PersonSession, Depends(_authenticate_person)]


@router.post(
    "/calls",
    name="propose_as_person",
    response_model=CallResult,
    openapi_extra=json_io.describe_request(PersonProposalBody) | {"parameters": [calls.KEY_HEADER]},
)
async def propose_call(request: Request, session: Session) -> Response:
    """Propose a call. The result's `id` has a suffix with which only this person and client can use it."""
    proposal = await json_io.read_body(request, PersonProposalBody, MAX_PROPOSAL_BYTES)
    with continue_trace(request.headers.get("traceparent")):
        result = await session.send_with_grant(
            lambda grant: session.gateway.call(
                proposal.tool,
                proposal.arguments,
                grant=grant,
                context=request.app.state.context,
                idempotency_key=calls.parse_idempotency_key(request),
                rationale=proposal.rationale,
                timeout=proposal.timeout,
            )
        )
    return _build_response(result, session)


@router.get("/calls/{call_id}", name="result_as_person", response_model=CallResult)
async def get_result(
    call_id: str, session: Session, wait: Annotated[float, Query(ge=0, le=MAX_WAIT_SECONDS)] = 0
) -> Response:
    """Get the result of one of the person's calls, or its current status after `wait` seconds."""
    own_id = await _check_ownership(call_id, session)
    return _build_response(await session.gateway.wait(own_id, timeout=wait), session)


@router.post("/calls/{call_id}/withdraw", name="withdraw_as_person", response_model=CallResult)
async def withdraw_call(call_id: str, session: Session) -> Response:
    """Withdraw one of the person's parked calls."""
    return _build_response(await session.gateway.withdraw(await _check_ownership(call_id, session)), session)


@router.post(
    "/calls/{call_id}/confirm",
    name="confirm_as_person",
    response_model=CallResult,
    openapi_extra=json_io.describe_request(PersonConfirmationBody),
)
async def confirm_call(call_id: str, request: Request, session: Session) -> Response:
    """Confirm or decline one of the person's parked calls, and get its result."""
    own_id = await _check_ownership(call_id, session)
    body = await json_io.read_body(request, PersonConfirmationBody)
    result = await session.send_with_grant(
        lambda grant: session.gateway.confirm_call(
            own_id, grant=grant, accept=body.accept, digest=body.digest, timeout=body.timeout
        )
    )
    return _build_response(result, session)


@router.get("/tools", name="tools_as_person", response_model=list[ToolOffer])
async def list_tools(session: Session) -> Response:
    """List the tools that the person's profile allows."""
    return json_io.build_response(await session.send_with_grant(session.gateway.tools))


async def _check_ownership(tagged_id: str, session: PersonSession) -> str:
    """Return the call's id. No gate sees a lookup, so the person's revocation is checked here."""
    call_id, _, tag = tagged_id.partition(".")
    if not (tagged_id.isascii() and hmac.compare_digest(tag, session.compute_ownership_tag(call_id))):
        raise NotFoundError("you have no call with this id")
    await session.issuer.list_sessions(session.key.person)
    return call_id


def _build_response(result: Result, session: PersonSession) -> Response:
    tagged_id = f"{result.id}.{session.compute_ownership_tag(result.id)}"
    return json_io.build_response(result.to_json() | {"id": tagged_id, "for_model": result.for_model()})
