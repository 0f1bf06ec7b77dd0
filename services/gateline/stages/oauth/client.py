"""The OAuth client: the authorization request with PKCE, and the token and revocation endpoints."""

import base64
import hashlib
import os
import re
from typing import Annotated
from urllib.parse import quote_plus

import msgspec
from yarl import URL

from gateline.stages.oauth.discovery import Discovery
from gateline.stages.oauth.http import OAuthError, get_host, read_body, send_request

_MAX_LIFETIME_SECONDS = 10 * 365 * 86_400
_INVALID_GRANT_ERRORS = ("invalid_grant", "bad_refresh_token")
"""GitHub uses the second."""
_INVALID_CLIENT_ERRORS = ("invalid_client", "unauthorized_client")
_ERROR_CODE = re.compile(r"[a-z]+(_[a-z]+){0,5}")

type _Token = Annotated[str, msgspec.Meta(pattern=r"^[ -~]*\Z", max_length=16_384)]


class InvalidGrantError(OAuthError):
    """The authorization server will never accept this code or refresh token."""


class Tokens(msgspec.Struct):
    access_token: _Token = ""
    refresh_token: _Token | None = None
    expires_in: float | None = None
    token_type: str = "bearer"
    error: str | None = None

    def __repr__(self) -> str:
        return "Tokens(...)"


class OAuthClient(msgspec.Struct):
    """It is stored with a person's tokens, so that they go only to the server that issued them."""

    discovery: Discovery
    client_id: str
    client_secret_env: str | None
    redirect_uri: str
    ca_certificates: str | None

    def build_authorization_url(self, state: str, code_verifier: str) -> str:
        self._read_secret()  # Fail before the person has given consent.
        challenge = base64.urlsafe_b64encode(hashlib.sha256(code_verifier.encode()).digest()).rstrip(b"=")
        parameters = {
            "response_type": "code",
            "client_id": self.client_id,
            "redirect_uri": self.redirect_uri,
            "scope": " ".join(self.discovery.scopes),
            "resource": self.discovery.resource,
            "state": state,
            "code_challenge": challenge.decode(),
            "code_challenge_method": "S256",
        }
        url = URL(self.discovery.server.authorization_endpoint)
        return str(url.update_query({name: value for name, value in parameters.items() if value}))

    async def redeem_code(self, code: str, code_verifier: str) -> Tokens:
        form = {"code": code, "code_verifier": code_verifier, "redirect_uri": self.redirect_uri}
        return await self._request_tokens({"grant_type": "authorization_code"} | form)

    async def refresh_tokens(self, refresh_token: str) -> Tokens:
        tokens = await self._request_tokens({"grant_type": "refresh_token", "refresh_token": refresh_token})
        tokens.refresh_token = tokens.refresh_token or refresh_token
        return tokens

    async def revoke_tokens(self, tokens: Tokens) -> None:
        """Both, since RFC 7009 lets a server keep the access tokens of a revoked refresh token."""
        if (url := self.discovery.server.revocation_endpoint) is None:
            return
        for hint, token in (("refresh_token", tokens.refresh_token), ("access_token", tokens.access_token)):
            if token:
                status, body = await self._post_form(url, {"token": token, "token_type_hint": hint})
                if status == 400 and (error := _decode_tokens(body).error) in _INVALID_CLIENT_ERRORS:
                    raise OAuthError(f"{get_host(url)} answered {error}")
                if status not in (200, 204, 400):  # Any other 400: the token or its type is not revocable.
                    raise OAuthError(f"{get_host(url)} answered HTTP {status}")

    async def _request_tokens(self, form: dict[str, str]) -> Tokens:
        url, resource = self.discovery.server.token_endpoint, self.discovery.resource
        status, body = await self._post_form(url, form | ({"resource": resource} if resource else {}))
        tokens = _decode_tokens(body)
        if tokens.error in _INVALID_GRANT_ERRORS and status < 500:
            raise InvalidGrantError(f"{get_host(url)} answered {tokens.error}")
        if status != 200 or not tokens.access_token or tokens.token_type.lower() == "dpop":
            code = f" ({tokens.error})" if _ERROR_CODE.fullmatch(tokens.error or "") else ""
            raise OAuthError(f"{get_host(url)} answered HTTP {status} with no bearer token{code}")
        if not 0 < (tokens.expires_in or 0) < _MAX_LIFETIME_SECONDS:
            tokens.expires_in = None
        return tokens

    async def _post_form(self, url: str, form: dict[str, str]) -> tuple[int, bytes]:
        headers, secret = {}, self._read_secret()
        if secret and "client_secret_basic" in self.discovery.server.token_endpoint_auth_methods_supported:
            login = f"{quote_plus(self.client_id)}:{quote_plus(secret)}"
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        else:
            form = form | {"client_id": self.client_id} | ({"client_secret": secret} if secret else {})
        async with send_request("POST", url, self.ca_certificates, headers, data=form) as response:
            return response.status, await read_body(response)

    def _read_secret(self) -> str | None:
        if (variable := self.client_secret_env) is None:
            return None
        if not (secret := os.environ.get(variable, "").strip()):
            raise OAuthError(f"client_secret_env names {variable}, which the oauth stage does not have")
        return secret


def _decode_tokens(body: bytes) -> Tokens:
    try:
        return msgspec.json.decode(body, type=Tokens, strict=False)
    except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
        return Tokens()
