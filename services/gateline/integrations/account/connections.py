"""Routes with which a signed-in person connects and disconnects upstreams. No token passes through them."""

from urllib.parse import urlencode

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from gateline.client.sign_in import SignInIssuer
from gateline.integrations.account.sessions import AccountUser
from gateline.integrations.http import json_io

_CALLBACK_PARAMETERS = ("code", "state", "iss", "error")
_MAX_BODY_BYTES = 2**15

router = APIRouter(prefix="/api/connections")


class _StartBody(json_io.StrictBody):
    person: str | None = None
    """As a consent link names them."""


class _FinishBody(json_io.StrictBody):
    code: str
    state: str
    iss: str | None = None


@router.get("")
async def list_connections(user: AccountUser) -> Response:
    issuer = await user.caller.get_client(SignInIssuer)
    return json_io.build_response({"connections": await issuer.list_connections(user.identity.name)})


@router.post("/{toolset}/start")
async def start_consent(toolset: str, request: Request, user: AccountUser) -> Response:
    person = (await json_io.read_body(request, _StartBody, _MAX_BODY_BYTES)).person
    issuer = await user.caller.get_client(SignInIssuer)
    return json_io.build_response({"url": await issuer.start_consent(user.identity.name, toolset, person)})


@router.post("/{toolset}/finish")
async def finish_consent(toolset: str, request: Request, user: AccountUser) -> Response:
    body = await json_io.read_body(request, _FinishBody, _MAX_BODY_BYTES)
    issuer = await user.caller.get_client(SignInIssuer)
    await issuer.finish_consent(user.identity.name, toolset, body.code, body.state, body.iss)
    return json_io.build_response({})


@router.post("/{toolset}/disconnect")
async def disconnect_upstream(toolset: str, user: AccountUser) -> Response:
    await (await user.caller.get_client(SignInIssuer)).disconnect_upstream(user.identity.name, toolset)
    return json_io.build_response({})


async def forward_callback(account_url: str, request: Request) -> Response:
    """A redirect carries no session token, so the person's page finishes the consent with its own."""
    parameters = {name: value for name, value in request.query_params.items() if name in _CALLBACK_PARAMETERS}
    fragment = urlencode({"callback": request.path_params["toolset"]} | parameters)
    return RedirectResponse(f"{account_url}#{fragment}", 303)
