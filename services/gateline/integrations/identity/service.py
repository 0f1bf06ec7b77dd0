"""Gives each signed-in person a grant, and the clients of their tenant."""

import asyncio
import hmac
import math
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from cachetools import LRUCache, TTLCache

from gateline.client.confirmation import ConfirmationError
from gateline.client.gateway import Gateway, GrantRefused
from gateline.client.result import Result
from gateline.client.sign_in import SignInIssuer
from gateline.core import signing
from gateline.core.codes import Code
from gateline.core.errors import ConfigError, CredentialError, UnavailableError
from gateline.core.people import SIGN_IN_NAME
from gateline.core.settings import IdentitySettings
from gateline.integrations.http.callers import Caller, CallerRegistry
from gateline.integrations.identity.errors import AccessDeniedError
from gateline.integrations.identity.provider import IdentityProvider
from gateline.integrations.identity.tokens import Person, TokenVerifier

_MAX_SESSIONS = 20_000
_MAX_CONVERSATION_LENGTH = 127
_REVOCATION_CHECK_INTERVAL = 5.0
_INDEX_INTERVAL = 1.0
_ENDED_GRANT_CODES = (Code.GRANT_EXPIRED, Code.GRANT_REVOKED, Code.GRANT_INVALID)


class SessionKey(NamedTuple):
    tenant: str
    profile: str
    person: str
    client: str
    name: str


class PersonSession:
    """One person in one client or conversation. It holds their grant, which never leaves the server."""

    def __init__(self, key: SessionKey, gateway: Gateway, issuer: SignInIssuer) -> None:
        self.key, self.gateway, self.issuer = key, gateway, issuer
        self.holder = f"{key.person} {key.client}"
        self._grant, self._renewal_time = "", 0.0
        self._lock = asyncio.Lock()

    async def get_grant(self) -> str:
        """Raises `GrantScopeError` if a new grant is needed and the person is revoked."""
        get_time = self.gateway.log.get_time_ms
        if get_time() >= self._renewal_time:
            async with self._lock:
                if (now := get_time()) >= self._renewal_time:
                    self._grant, seconds = await self.issuer.issue_sign_in_grant(
                        self.key.person, self.key.client, self.key.profile, self.key.name
                    )
                    self._renewal_time = now + seconds * 1000
        return self._grant

    async def send_with_grant[T](self, send: Callable[[str], Awaitable[T]]) -> T:
        """If the grant has ended, as it does when its session is reset, send again with a new one."""
        grant = await self.get_grant()
        try:
            response = await send(grant)
            if not (isinstance(response, Result) and response.code in _ENDED_GRANT_CODES):
                return response
        except (GrantRefused, ConfirmationError) as error:
            if error.code not in _ENDED_GRANT_CODES:
                raise
        if grant == self._grant:
            self._renewal_time = 0
        return await send(await self.get_grant())

    def compute_ownership_tag(self, call_id: str) -> str:
        """Return proof that `call_id` was proposed for this person and client. Every replica agrees on it."""
        key = hmac.digest(self.issuer.credential.secret.encode(), b"gateline call ownership", "sha256")
        return signing.compute_signature(key, f"{self.holder} {call_id}".encode())[:32].decode()


class SignInService:
    def __init__(self, settings: IdentitySettings, callers: CallerRegistry) -> None:
        self.settings, self._callers = settings, callers
        self.provider = IdentityProvider(settings)
        self.verifier = TokenVerifier(self.provider)
        self._credential_ids: dict[tuple[str | None, str, str], str] = {}
        self._indexed_at = -math.inf
        self._sessions: LRUCache[SessionKey, PersonSession] = LRUCache(_MAX_SESSIONS)
        self._starting_sessions: dict[SessionKey, PersonSession] = {}
        """Those that have no grant yet. A refused session must not evict another person's from the cache."""
        self._unrevoked: TTLCache[tuple[str, str], bool] = TTLCache(_MAX_SESSIONS, _REVOCATION_CHECK_INTERVAL)

    async def open_session(
        self, person: Person, tenant: str | None, conversation: str | None
    ) -> PersonSession:
        """Use the first row with a profile that matches `person`, and `tenant` if it is given.

        The returned session has a current grant.
        """
        if conversation is not None and not (
            0 < len(conversation) <= _MAX_CONVERSATION_LENGTH
            and conversation.isascii()
            and conversation.isprintable()
        ):
            raise ConfigError(
                f"Gateline-Session must be 1 to {_MAX_CONVERSATION_LENGTH} printable ASCII characters"
            )
        for access in person.access:
            if (
                "profile" in access.rule
                and tenant in (None, access.tenant)
                and self.serves_tenant(access.tenant)
            ):
                break
        else:
            raise AccessDeniedError(
                "none of the token's groups gives a profile"
                + (f" in the tenant {tenant!a:.80}" if tenant else " in a tenant that this server serves")
            )
        name = person.client if conversation is None else f"{person.client}/{conversation}"
        key = SessionKey(access.tenant, access.rule["profile"], person.name, person.client, name)
        gateway = await (await self.find_caller(key.tenant, "harness", "harness")).get_client(Gateway)
        issuer = await self.get_issuer(key.tenant)
        session = self._sessions.get(key)
        # The clients change when their credentials are rotated.
        if session is None or session.gateway is not gateway or session.issuer is not issuer:
            session = self._starting_sessions.setdefault(key, PersonSession(key, gateway, issuer))
            try:
                await session.get_grant()
            finally:
                self._starting_sessions.pop(key, None)
            self._sessions[key] = session
        await session.get_grant()
        return session

    def serves_tenant(self, tenant: str) -> bool:
        """A group such as `{tenant}-support` can match a name that is no tenant's."""
        return self._find_credential_id(tenant, "issuer", SIGN_IN_NAME) is not None

    async def check_not_revoked(self, tenant: str, person: str) -> None:
        """Raises `GrantScopeError`, at most a few seconds after the revocation."""
        if (tenant, person) not in self._unrevoked:
            await (await self.get_issuer(tenant)).list_sessions(person)
            self._unrevoked[tenant, person] = True

    async def get_issuer(self, tenant: str) -> SignInIssuer:
        return await (await self.find_caller(tenant, "issuer")).get_client(SignInIssuer)

    async def find_caller(self, tenant: str, role: str, name: str = SIGN_IN_NAME) -> Caller:
        try:
            return await self._callers.find_by_id(self._find_credential_id(tenant, role, name) or "")
        except CredentialError:
            # Not a `CredentialError`, for which a client would sign in again.
            raise UnavailableError(
                f"this server has no current {role}'s credential for the tenant {tenant}: run"
                " `gateline apply`, and give the server the tenant's credential files"
            ) from None

    async def aclose(self) -> None:
        await self.provider.aclose()

    def _find_credential_id(self, tenant: str, role: str, name: str) -> str | None:
        if (now := time.monotonic()) - self._indexed_at > _INDEX_INTERVAL:
            credentials = (caller.credential for caller in self._callers.all_callers)
            self._credential_ids = {(item.tenant, item.role, item.name): item.id for item in credentials}
            self._indexed_at = now
        return self._credential_ids.get((tenant, role, name))
