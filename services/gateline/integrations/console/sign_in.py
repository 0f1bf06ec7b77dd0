"""Routes that start, describe and end a session."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from gateline.core.people import SIGN_IN_NAME
from gateline.integrations.console import links
from gateline.integrations.console.identity import Identity, SignedInUser
from gateline.integrations.http import json_io

router = APIRouter(prefix="/console/api")


@dataclass(frozen=True)
class SignInMethod:
    """A button on the signed-out page. Register it in `app.state.sign_in_methods`."""

    label: str
    url: str
    """Relative to the console's URL."""


class SignInBody(json_io.StrictBody):
    token: str


@router.get("/sign-in-methods")
async def list_sign_in_methods(request: Request) -> Response:
    return json_io.build_response({"methods": request.app.state.sign_in_methods})


@router.post("/session")
async def redeem_sign_in_link(request: Request, response: Response) -> dict[str, str]:
    state, token = request.app.state, (await json_io.read_body(request, SignInBody)).token
    credential = (await state.callers.find_by_id(links.parse_credential_id(token))).credential
    links.redeem_token(token, credential, state.used_tokens)
    identity = Identity(credential.id, credential.name)
    return {"session": await state.sessions.start_session(request, response, identity)}


@router.get("/session")
async def get_session(user: SignedInUser) -> Response:
    return json_io.build_response(
        {
            "name": user.identity.name,
            "display_name": user.identity.display_name,
            "has_account_page": user.caller.credential.name == SIGN_IN_NAME,
            "role": user.caller.credential.role,
            "tenant": user.caller.tenant,
        }
    )


@router.delete("/session")
async def sign_out(request: Request) -> Response:
    await request.app.state.sessions.end_session(request)
    return json_io.build_response({})
