"""Console sessions. The server stores none, so they survive a restart and are valid on every replica.

A request needs two values. The session token is kept by one tab and sent in a header. It is bound to an
HttpOnly cookie that identifies the browser. Scripts cannot read the cookie, and other ports of the host,
which receive the cookie, cannot read the token.
"""

import base64
import hashlib
import hmac
import secrets
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

import msgspec
from cryptography.fernet import Fernet, InvalidToken
from fastapi import Request, Response

from gateline.client.credentials import Credential
from gateline.core.errors import CredentialError
from gateline.integrations.console.identity import Identity, User
from gateline.integrations.console.used_tokens import UsedTokenStore
from gateline.integrations.http.callers import CallerRegistry, ForbiddenError

SESSION_HEADER = "x-gateline-session"
SESSION_LIFETIME_SECONDS = 8 * 3600
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_SIGNED_OUT_MESSAGE = "you are not signed in"


@dataclass(frozen=True)
class _SessionClaims:
    id: str
    identity: Identity
    cookie_digest: str
    expires_at: float


class SessionManager:
    credential_roles: tuple[str, ...] = ("approver", "auditor")

    def __init__(self, url: str, callers: CallerRegistry, used_tokens: UsedTokenStore) -> None:
        address = urlsplit(url)
        self._callers, self._used_tokens = callers, used_tokens
        self._is_https = address.scheme == "https"
        self._allowed_hosts = _LOOPBACK_HOSTS if address.hostname in _LOOPBACK_HOSTS else (address.hostname,)
        self._cookie_name = f"{'__Host-' if self._is_https else ''}gateline-browser"

    def check_origin(self, request: Request) -> None:
        """Rejects cross-origin requests, and unexpected Host headers (DNS rebinding)."""
        host = request.headers.get("host", "").lower()
        hostname = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if hostname not in self._allowed_hosts:
            raise ForbiddenError("the Host header does not match the console's URL: set the URL with --url")
        expected_origin = f"{'https' if self._is_https else 'http'}://{host}"
        if request.headers.get("origin", expected_origin) != expected_origin:
            raise ForbiddenError("the Origin header does not match the console's origin")

    async def start_session(self, request: Request, response: Response, identity: Identity) -> str:
        """Sets the cookie on `response` and returns the session token. Every sign-in method ends here.

        The token is useless without the cookie, so a redirect may pass it to the page as `#session=TOKEN`.
        """
        credential = (await self._callers.find_by_id(identity.credential_id)).credential
        if credential.role not in self.credential_roles:
            raise CredentialError("only approvers and auditors can sign in")
        # An existing cookie is kept, because the sessions of the browser's other tabs are bound to it.
        cookie = request.cookies.get(self._cookie_name) or secrets.token_urlsafe(32)
        response.set_cookie(
            self._cookie_name,
            cookie,
            max_age=SESSION_LIFETIME_SECONDS,
            secure=self._is_https,
            httponly=True,
            samesite="lax",
        )
        claims = _SessionClaims(
            secrets.token_hex(16), identity, _hash_cookie(cookie), _get_time() + SESSION_LIFETIME_SECONDS
        )
        return f"{credential.id}.{_create_cipher(credential).encrypt(msgspec.json.encode(claims)).decode()}"

    async def authenticate_user(self, request: Request) -> User:
        identity = (await self._read_claims(request)).identity
        return User(identity, await self._callers.find_by_id(identity.credential_id))

    async def end_session(self, request: Request) -> None:
        self._used_tokens.mark_used((await self._read_claims(request)).id)

    async def _read_claims(self, request: Request) -> _SessionClaims:
        credential_id, _, ciphertext = request.headers.get(SESSION_HEADER, "").partition(".")
        if not ciphertext:
            raise CredentialError(_SIGNED_OUT_MESSAGE)
        credential = (await self._callers.find_by_id(credential_id)).credential
        try:
            plaintext = _create_cipher(credential).decrypt(ciphertext.encode())
            claims = msgspec.json.decode(plaintext, type=_SessionClaims)
        except InvalidToken, msgspec.DecodeError:
            raise CredentialError(_SIGNED_OUT_MESSAGE) from None
        if (
            # The holder of a credential can encrypt any claims with its key.
            claims.identity.credential_id != credential.id
            or credential.role not in self.credential_roles
            or claims.cookie_digest != _hash_cookie(request.cookies.get(self._cookie_name, ""))
            or claims.expires_at < _get_time()
            or self._used_tokens.is_used(claims.id)
        ):
            raise CredentialError(_SIGNED_OUT_MESSAGE)
        return claims


def _create_cipher(credential: Credential) -> Fernet:
    """Only a holder of `credential.secret` can derive this key. Stages and brokers hold other derivations."""
    key = hmac.digest(credential.secret.encode(), b"gateline console session", "sha256")
    return Fernet(base64.urlsafe_b64encode(key))


def _hash_cookie(cookie: str) -> str:
    return hashlib.sha256(cookie.encode()).hexdigest()


def _get_time() -> float:
    return time.time()
