"""The console's half of the authorization code flow, with PKCE, `state` and `nonce`."""

import base64
import hashlib
import hmac
import os
from collections.abc import Mapping
from urllib.parse import quote_plus

import msgspec
from yarl import URL

from gateline.core.addresses import is_secure_url
from gateline.core.errors import ConfigError, UnavailableError
from gateline.integrations.identity.errors import InvalidTokenError
from gateline.integrations.identity.tokens import Person, TokenVerifier


class _TokenResponse(msgspec.Struct):
    """The provider's other tokens are not decoded, because the console needs none."""

    id_token: str | None = None
    error: str | None = None


class AuthorizationCodeFlow:
    """`flow_secret` is random, and kept by the browser. A flow's other secrets are derived from it."""

    def __init__(self, verifier: TokenVerifier, client_id: str, redirect_url: str) -> None:
        self._verifier, self._provider = verifier, verifier.provider
        self._client_id, self._redirect_url = client_id, redirect_url

    async def build_authorization_url(self, flow_secret: str) -> str:
        self._read_client_secret()  # Fail before the person has typed a password.
        metadata = (await self._provider.load_state()).metadata
        if not is_secure_url(metadata.authorization_endpoint):
            raise UnavailableError("the identity provider's authorization endpoint is not an https address")
        challenge = hashlib.sha256(_derive_value(flow_secret, "verifier").encode()).digest()
        # Dex and Okta add the groups only for this scope, and Entra refuses a scope that it does not know.
        scope = "openid profile email" + (" groups" if "groups" in metadata.scopes_supported else "")
        url = URL(metadata.authorization_endpoint).update_query(
            response_type="code",
            client_id=self._client_id,
            redirect_uri=self._redirect_url,
            scope=scope,
            state=derive_state(flow_secret),
            nonce=_derive_value(flow_secret, "nonce"),
            code_challenge=base64.urlsafe_b64encode(challenge).rstrip(b"=").decode(),
            code_challenge_method="S256",
        )
        return str(url)

    async def redeem_code(self, flow_secret: str, parameters: Mapping[str, str]) -> Person:
        """`parameters` is the query with which the provider redirected the browser."""
        expected_state = derive_state(flow_secret).encode()
        if not (flow_secret and hmac.compare_digest(parameters.get("state", "").encode(), expected_state)):
            raise InvalidTokenError("this sign-in was not started in this browser, or has expired")
        metadata = (await self._provider.load_state()).metadata
        if parameters.get("iss", metadata.issuer) != metadata.issuer:
            raise InvalidTokenError("the response is from another identity provider")
        if "code" not in parameters:
            raise InvalidTokenError(f"the identity provider answered {parameters.get('error')!a:.100}")
        form = {
            "grant_type": "authorization_code",
            "code": parameters["code"],
            "redirect_uri": self._redirect_url,
            "code_verifier": _derive_value(flow_secret, "verifier"),
        }
        headers, secret = {}, self._read_client_secret()
        if secret and "client_secret_basic" in metadata.token_endpoint_auth_methods_supported:
            login = f"{quote_plus(self._client_id)}:{quote_plus(secret)}"
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        else:
            form |= {"client_id": self._client_id} | ({"client_secret": secret} if secret else {})
        response = await self._provider.request_json(metadata.token_endpoint, _TokenResponse, form, headers)
        if response.id_token is None:
            raise InvalidTokenError(f"the identity provider gave no ID token: {response.error!a:.100}")
        nonce = _derive_value(flow_secret, "nonce")
        return await self._verifier.verify_id_token(response.id_token, self._client_id, nonce)

    def _read_client_secret(self) -> str | None:
        variable = self._provider.settings.console_secret_env
        if variable and not os.environ.get(variable):
            raise ConfigError(
                f"identity.console_secret_env names {variable}, which this server does not have"
            )
        return os.environ[variable] if variable else None


def derive_state(flow_secret: str) -> str:
    return _derive_value(flow_secret, "state")


def _derive_value(flow_secret: str, purpose: str) -> str:
    return hmac.digest(flow_secret.encode(), purpose.encode(), "sha256").hex()
