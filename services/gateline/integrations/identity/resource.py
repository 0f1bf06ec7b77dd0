"""An OAuth protected resource: its metadata (RFC 9728), bearer tokens and challenges (RFC 6750)."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from gateline.core.errors import CredentialError
from gateline.integrations.identity.errors import InsufficientScopeError, InvalidTokenError
from gateline.integrations.identity.service import PersonSession, SignInService

METADATA_PATH = "/.well-known/oauth-protected-resource"


class ProtectedResource:
    def __init__(self, service: SignInService, server_url: str, path: str = "") -> None:
        self.service, self._settings, self.url = service, service.settings, server_url + path
        # Behind a proxy that removes a prefix, the address must start with that prefix to reach this server.
        self._metadata_url = server_url + METADATA_PATH + ("" if urlsplit(server_url).path else path)

    def build_metadata(self) -> dict[str, Any]:
        return {
            "resource": self.url,
            "resource_name": "Gateline",
            "authorization_servers": [self._settings.issuer_url],
            "bearer_methods_supported": ["header"],
        } | ({"scopes_supported": self._settings.scopes} if self._settings.scopes else {})

    async def authenticate_request(self, headers: Mapping[str, str]) -> PersonSession:
        """`headers` has lower-case names. The returned session has a current grant."""
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise CredentialError("sign in, and send the access token as `Authorization: Bearer TOKEN`")
        audience = self._settings.audience or self.url
        person = await self.service.verifier.verify_access_token(token.strip(), audience)
        return await self.service.open_session(
            person, headers.get("gateline-tenant"), headers.get("gateline-session")
        )

    def build_challenge_headers(self, error: Exception) -> dict[str, str]:
        """Return no challenge for an error that signing in again would not resolve."""
        parameters = {}
        if isinstance(error, InvalidTokenError | InsufficientScopeError):
            parameters["error"] = (
                "invalid_token" if isinstance(error, InvalidTokenError) else "insufficient_scope"
            )
            parameters["error_description"] = re.sub(r"[^ !#-\[\]-~]", "?", str(error))
        elif not isinstance(error, CredentialError):
            return {}
        parameters["resource_metadata"] = self._metadata_url
        if self._settings.scopes:
            parameters["scope"] = " ".join(self._settings.scopes)
        challenge = ", ".join(f'{name}="{value}"' for name, value in parameters.items())
        return {"WWW-Authenticate": f"Bearer {challenge}"}
