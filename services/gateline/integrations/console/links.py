"""Single-use sign-in links, signed with the user's credential without a request to the server.

The token is in the URL fragment, which browsers omit from requests and from the Referer header.
"""

import hmac
import secrets
import time

from gateline.client.credentials import Credential
from gateline.core.errors import CredentialError
from gateline.integrations.console.used_tokens import UsedTokenStore

LINK_LIFETIME_MS = 15 * 60_000
_MAX_CLOCK_SKEW_MS = 60_000
_INVALID_LINK_MESSAGE = "this sign-in link has been used, has expired or has an invalid signature"


def create_sign_in_link(credential: Credential, url: str) -> str:
    claims = f"{credential.id}.{_get_time_ms()}.{secrets.token_hex(8)}"
    return f"{url.rstrip('/')}/#sign-in={claims}.{_compute_signature(credential, claims)}"


def parse_credential_id(token: str) -> str:
    return token.partition(".")[0]


def redeem_token(token: str, credential: Credential, used_tokens: UsedTokenStore) -> None:
    """Raises `CredentialError` unless `token` is valid and unused."""
    claims, _, signature = token.rpartition(".")
    if not token.isascii() or not hmac.compare_digest(signature, _compute_signature(credential, claims)):
        raise CredentialError(_INVALID_LINK_MESSAGE)
    issued_at, now = int(claims.split(".")[1]), _get_time_ms()
    earliest = max(used_tokens.start_time_ms, now - LINK_LIFETIME_MS)
    if not earliest <= issued_at <= now + _MAX_CLOCK_SKEW_MS or not used_tokens.mark_used(claims):
        raise CredentialError(_INVALID_LINK_MESSAGE)


def _compute_signature(credential: Credential, claims: str) -> str:
    """Keyed with the secret itself, because stages may hold the signing key that is derived from it."""
    return hmac.digest(credential.secret.encode(), f"console sign-in {claims}".encode(), "sha256").hex()[:32]


def _get_time_ms() -> int:
    return time.time_ns() // 1_000_000
