"""Routes for the issuer role. A token is always in the body, to keep it out of URLs."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from gateline.client.issuer import GrantIssuer
from gateline.core import tokens
from gateline.core.issuer_protocol import MAX_REQUEST_BYTES
from gateline.integrations.http import json_io
from gateline.integrations.http.callers import IssuerCaller
from gateline.integrations.http.calls import GrantBody

router = APIRouter(prefix="/v1/grants", tags=["grants"])


class _TermsBody(json_io.StrictBody):
    agent: str
    capabilities: list[str] | None = Field(None, description="Default: all that the profile or parent has.")
    ceiling: str | None = Field(None, description="READ, PROPOSE or WRITE.")
    budget: dict[str, str | int | float] | None = Field(None, description="The limit of each meter.")
    ttl: str | float | None = Field(None, description="Seconds, or text such as `15m`.")
    approval_ttl: str | float | None = Field(None, description="How long parked calls outlive the grant.")


class IssueBody(_TermsBody, title="GrantRequest"):
    tenant: str | None = Field(None, description="Required if the credential covers a prefix of tenants.")
    profile: str | None = Field(None, description="Required if the credential has several.")
    on_behalf_of: str | None = None
    session: str | None = None


class DelegationBody(_TermsBody, title="DelegationRequest"):
    grant: str = Field(description="The parent's token.")


class GrantId(BaseModel):
    id: str


class IssuedGrant(GrantId):
    token: str
    expires: str = Field(description="RFC 3339.")


@router.post(
    "", name="issue_grant", response_model=IssuedGrant, openapi_extra=json_io.describe_request(IssueBody)
)
async def issue_grant(request: Request, caller: IssuerCaller) -> Response:
    """Issue a grant with the terms of a profile, or narrower ones."""
    arguments: dict[str, Any] = dict(await json_io.read_body(request, IssueBody, MAX_REQUEST_BYTES))
    issuer = await caller.get_client(GrantIssuer)
    if (tenant := arguments.pop("tenant")) is not None:
        issuer = issuer.select_tenant(tenant)
    return _build_grant_response(await issuer.issue_grant(**arguments))


@router.post(
    "/delegate",
    name="delegate_grant",
    response_model=IssuedGrant,
    openapi_extra=json_io.describe_request(DelegationBody),
)
async def delegate_grant(request: Request, caller: IssuerCaller) -> Response:
    """Issue a narrower grant to a sub-agent. It spends the parent's budget too, and ends with it."""
    arguments: dict[str, Any] = dict(await json_io.read_body(request, DelegationBody, MAX_REQUEST_BYTES))
    issuer = await caller.get_client(GrantIssuer)
    return _build_grant_response(await issuer.delegate_grant(arguments.pop("grant"), **arguments))


@router.post(
    "/revoke", name="revoke_grant", response_model=GrantId, openapi_extra=json_io.describe_request(GrantBody)
)
async def revoke_grant(request: Request, caller: IssuerCaller) -> Response:
    """End a grant, its delegates and their parked calls."""
    body = await json_io.read_body(request, GrantBody, MAX_REQUEST_BYTES)
    return json_io.build_response(
        {"id": await (await caller.get_client(GrantIssuer)).revoke_grant(body.grant)}
    )


@router.post(
    "/close", name="close_grant", response_model=GrantId, openapi_extra=json_io.describe_request(GrantBody)
)
async def close_grant(request: Request, caller: IssuerCaller) -> Response:
    """Make a grant and its delegates expire now. Their parked calls stay open for `approval_ttl`."""
    body = await json_io.read_body(request, GrantBody, MAX_REQUEST_BYTES)
    return json_io.build_response(
        {"id": await (await caller.get_client(GrantIssuer)).close_grant(body.grant)}
    )


def _build_grant_response(token: str) -> Response:
    claims = tokens.read_unverified_claims(token)
    return json_io.build_response({"id": claims["jti"], "token": token, "expires": claims["exp"]})
