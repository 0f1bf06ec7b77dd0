"""An application's client for issuing, delegating and ending grants without the operator's credential."""

from collections.abc import Iterable, Mapping
from typing import Self

from gateline.client.credentials import CredentialSource
from gateline.client.request_dispatcher import RequestDispatcher
from gateline.client.signed_requests import encode_request, send_signed_request
from gateline.client.tenant_selection import MultiTenantSession
from gateline.core import ids, signing, tokens
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.errors import ConfigError, GrantScopeError, UnavailableError
from gateline.core.grant_issuance import Amount, Duration
from gateline.core.grant_narrowing import GrantTerms
from gateline.core.issuer_protocol import (
    REQUEST_TOPIC,
    RESPONSE_TOPIC,
    CloseRequest,
    ConnectionRequest,
    DelegateRequest,
    IssuerAnswer,
    IssueRequest,
    IssuerRequest,
    RevokeRequest,
    check_request_size,
)
from gateline.stream.log import Partition

_TIMEOUT = 30.0


class GrantIssuer(MultiTenantSession):
    """Each method returns once its action is in force and on record.

    It raises `GrantScopeError` for anything beyond the credential's tenants and profiles or the parent grant.
    """

    @classmethod
    def connect(cls, tenant: str | None = None, *, credential: CredentialSource = None) -> Self:
        """Create a client for `async with`."""
        return cls._from_source("issuer", tenant, credential)

    async def _initialize_session(self) -> None:
        await super()._initialize_session()
        self._signing_key = signing.derive_signing_key(self.credential.secret)
        self._response_key = signing.derive_response_key(self._signing_key)
        self._dispatcher = RequestDispatcher(
            self.log, Partition(REQUEST_TOPIC, self.partition), Partition(RESPONSE_TOPIC)
        )
        self._exit_stack.push_async_callback(self._dispatcher.aclose)
        await self._dispatcher.start_loops()

    async def issue_grant(
        self,
        agent: str,
        *,
        profile: str | None = None,
        on_behalf_of: str | None = None,
        session: str | None = None,
        capabilities: Iterable[str] | None = None,
        ceiling: str | None = None,
        budget: Mapping[str, Amount] | None = None,
        ttl: Duration | None = None,
        approval_ttl: Duration | None = None,
    ) -> str:
        """Return the token of a grant with the terms of `profile`, which the other arguments can narrow."""
        terms = GrantTerms.from_arguments(agent, capabilities, ceiling, budget, ttl, approval_ttl)
        request = IssueRequest(FORMAT_VERSION, self.tenant, terms, profile, on_behalf_of, session)
        return (await self._send_request(request))["token"]

    async def delegate_grant(
        self,
        token: str,
        agent: str,
        *,
        capabilities: Iterable[str] | None = None,
        ceiling: str | None = None,
        budget: Mapping[str, Amount] | None = None,
        ttl: Duration | None = None,
        approval_ttl: Duration | None = None,
    ) -> str:
        """Return a token for the sub-agent `agent`. It spends the budget of `token` too, and ends with it."""
        terms = GrantTerms.from_arguments(agent, capabilities, ceiling, budget, ttl, approval_ttl)
        return (await self._send_request(DelegateRequest(FORMAT_VERSION, token, terms)))["token"]

    async def revoke_grant(self, token: str) -> str:
        """End a grant, its delegates and their parked calls. Returns its id."""
        return (await self._send_request(RevokeRequest(FORMAT_VERSION, token)))["id"]

    async def close_grant(self, token: str) -> str:
        """Make a grant and its delegates expire now. Their parked calls stay open for `approval_ttl`."""
        return (await self._send_request(CloseRequest(FORMAT_VERSION, token)))["id"]

    async def _send_request(self, request: IssuerRequest) -> IssuerAnswer:
        value = encode_request(request)
        check_request_size(value)
        request_id = ids.generate_id(self.log.get_time_ms()).encode()
        response = await send_signed_request(
            self._dispatcher,
            request_id,
            value,
            credential_id=self.credential.id,
            key=self._signing_key,
            timeout=_TIMEOUT,
        )
        if response is None:
            raise UnavailableError(
                f"the issuer stage did not answer within {_TIMEOUT:g} s, and may still carry out the request:"
                " check `gateline status`, and that this credential is not retired"
            )
        try:
            answer: IssuerAnswer = tokens.decrypt_claims(response["answer"], self._response_key)
        except tokens.TokenError:
            if not isinstance(request, ConnectionRequest):
                raise
            request_key = signing.derive_request_key(self._response_key, request_id)
            answer = tokens.decrypt_claims(response["answer"], request_key)
        if "error" in answer:
            raise (GrantScopeError if "is_out_of_scope" in answer else ConfigError)(answer["error"])
        return answer
