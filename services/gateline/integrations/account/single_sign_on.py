"""Routes that send a browser to the identity provider, and start its session when it returns."""

import secrets
import time
from urllib.parse import parse_qsl, urlencode

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse, RedirectResponse

from gateline.core.errors import GatelineError, UnavailableError
from gateline.integrations.console.identity import Identity
from gateline.integrations.identity.authorization_code import AuthorizationCodeFlow, derive_state
from gateline.integrations.identity.errors import AccessDeniedError
from gateline.integrations.identity.service import SignInService
from gateline.integrations.identity.tokens import Person

START_PATH, CALLBACK_PATH, ACCOUNT_PATH = "/console/oidc/start", "/console/oidc/callback", "/account"
_FLOW_LIFETIME_SECONDS = 15 * 60
_MAX_CHOICES = 100


class SingleSignOn:
    def __init__(self, service: SignInService, client_id: str, url: str) -> None:
        self._service, self._url, self._is_https = service, url, url.startswith("https://")
        self._flow = AuthorizationCodeFlow(service.verifier, client_id, url + CALLBACK_PATH)
        self._cookie_prefix = f"{'__Host-' if self._is_https else ''}gateline-sign-in"

    async def start_sign_in(self, request: Request) -> Response:
        """The parameters `tenant` and `role` (approver, auditor or person) select among the person's rows."""
        flow = {name: request.query_params.get(name, "")[:100] for name in ("tenant", "role")}
        flow["secret"] = secrets.token_urlsafe(32)
        try:
            request.app.state.sessions.check_origin(request)
            response = RedirectResponse(await self._flow.build_authorization_url(flow["secret"]), 303)
        except GatelineError as error:
            return self._build_error_response(error)
        self._set_cookie(response, derive_state(flow["secret"]), urlencode(flow), _FLOW_LIFETIME_SECONDS)
        return response

    async def finish_sign_in(self, request: Request) -> Response:
        state = request.query_params.get("state", "")
        flow = dict(parse_qsl(request.cookies.get(self._format_cookie_name(state), "")))
        response = Response(status_code=303)
        try:
            request.app.state.sessions.check_origin(request)
            person = await self._flow.redeem_code(flow.get("secret", ""), request.query_params)
            choices = self._list_choices(person, flow.get("tenant"), flow.get("role"))
            if len(choices) == 1:
                location = await self._start_session(request, response, person, *choices[0])
            else:
                location = f"{ACCOUNT_PATH}#choose={','.join(map(':'.join, choices[:_MAX_CHOICES]))}"
        except GatelineError as error:
            return self._build_error_response(error)
        response.headers["location"] = self._url + location
        self._set_cookie(response, state, "", 0)
        return response

    def _list_choices(self, person: Person, tenant: str | None, role: str | None) -> list[tuple[str, str]]:
        """Return pairs of tenant and role. With no `role`, a person's own page is only the fallback."""
        choices = dict.fromkeys(
            (access.tenant, offered_role)
            for access in person.access
            for offered_role in ("approver", "auditor", "person")
            if (offered_role == "person" or access.rule.get(offered_role))
            and role in (None, offered_role)
            and tenant in (None, access.tenant)
            and self._service.serves_tenant(access.tenant)
        )
        if not choices:
            raise AccessDeniedError("none of your groups gives that access in a tenant of this server")
        return [choice for choice in choices if choice[1] != "person"] or list(choices)

    async def _start_session(
        self, request: Request, response: Response, person: Person, tenant: str, role: str
    ) -> str:
        """Return the path of the page, with the session's token in its fragment."""
        await self._service.check_not_revoked(tenant, person.name)
        caller = await self._service.find_caller(tenant, "issuer" if role == "person" else role)
        roles = {name for row in person.access if row.tenant == tenant for name in row.rule.get("roles", ())}
        identity = Identity(
            caller.credential.id, person.name, tuple(sorted(roles)), person.display_name, time.time()
        )
        state = request.app.state
        path, sessions = (ACCOUNT_PATH, state.account_sessions) if role == "person" else ("/", state.sessions)
        return f"{path}#session={await sessions.start_session(request, response, identity)}"

    def _format_cookie_name(self, state: str) -> str:
        """Each flow has its own cookie, since several tabs may renew their sessions at once."""
        return f"{self._cookie_prefix}-{state[:16]}"

    def _set_cookie(self, response: Response, state: str, value: str, max_age: int) -> None:
        response.set_cookie(
            self._format_cookie_name(state),
            value,
            max_age,
            secure=self._is_https,
            httponly=True,
            samesite="lax",
        )

    def _build_error_response(self, error: GatelineError) -> Response:
        return PlainTextResponse(
            f"You are not signed in: {error}.\n\nTo try again, open {self._url}/\n",
            503 if isinstance(error, UnavailableError) else 403,
        )
