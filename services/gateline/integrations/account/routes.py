"""Adds `[identity]` to the server of the HTTP API and the console, and serves a person's own page."""

from functools import partial
from importlib.resources import files

from fastapi import APIRouter, FastAPI, Request, Response

from gateline.client.sign_in import SignInIssuer
from gateline.core.oauth_protocol import CONSENT_CALLBACK_PATH
from gateline.core.settings import IdentitySettings
from gateline.integrations.account import connections
from gateline.integrations.account.sessions import AccountSessionManager, AccountUser, ConsoleSessionManager
from gateline.integrations.account.single_sign_on import ACCOUNT_PATH, CALLBACK_PATH, START_PATH, SingleSignOn
from gateline.integrations.console.sign_in import SignInMethod
from gateline.integrations.http import json_io
from gateline.integrations.http.people import add_person_routes
from gateline.integrations.identity.service import SignInService

router = APIRouter(prefix=ACCOUNT_PATH)
router.include_router(connections.router)


def add_identity(app: FastAPI, settings: IdentitySettings, url: str) -> SignInService:
    """Call this after `add_console`. The caller must close the result."""
    state = app.state
    service = state.sign_in = SignInService(settings, state.callers)
    add_person_routes(app, service, url)
    if settings.console_client_id:
        state.sessions = ConsoleSessionManager(url, state.callers, state.used_tokens)
        state.account_sessions = AccountSessionManager(url, state.callers, state.used_tokens)
        state.files |= {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}
        state.sign_in_methods.append(SignInMethod("Sign in with single sign-on", START_PATH.lstrip("/")))
        # Starlette's routes, because the provider may add query parameters, which the API's routes refuse.
        single_sign_on = SingleSignOn(service, settings.console_client_id, url)
        app.router.add_route(START_PATH, single_sign_on.start_sign_in, include_in_schema=False)
        app.router.add_route(CALLBACK_PATH, single_sign_on.finish_sign_in, include_in_schema=False)
        forward_callback = partial(connections.forward_callback, url + ACCOUNT_PATH)
        app.router.add_route(CONSENT_CALLBACK_PATH, forward_callback, include_in_schema=False)
        app.include_router(router, include_in_schema=False)
    return service


@router.get("")
async def get_account_page(request: Request) -> Response:
    request.app.state.sessions.check_origin(request)
    return Response(request.app.state.files["account.html"], media_type="text/html")


@router.get("/api/sessions")
async def list_sessions(user: AccountUser) -> Response:
    sessions = await (await user.caller.get_client(SignInIssuer)).list_sessions(user.identity.name)
    return json_io.build_response(
        {
            "name": user.identity.name,
            "display_name": user.identity.display_name,
            "tenant": user.caller.tenant,
            "sessions": sorted(sessions, key=lambda session: -session["renewed"]),
        }
    )


@router.post("/api/sessions/{session_id}/reset")
async def reset_session(session_id: str, user: AccountUser) -> Response:
    await (await user.caller.get_client(SignInIssuer)).reset_session(user.identity.name, session_id)
    return json_io.build_response({})


@router.post("/api/sign-out")
async def sign_out_of_account(request: Request, user: AccountUser) -> Response:
    await request.app.state.account_sessions.end_session(request)
    return json_io.build_response({})
