"""A server's client for the grants and sessions of signed-in people."""

from gateline.client.issuer import GrantIssuer
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.issuer_protocol import (
    ConnectionSummary,
    DisconnectRequest,
    FinishConsentRequest,
    ListConnectionsRequest,
    ListSessionsRequest,
    ResetSessionRequest,
    SessionSummary,
    SignInRequest,
    StartConsentRequest,
)


class SignInIssuer(GrantIssuer):
    """It needs a tenant's sign-in credential. Each method raises `GrantScopeError` if `person` is revoked."""

    async def issue_sign_in_grant(
        self, person: str, agent: str, profile: str, session: str
    ) -> tuple[str, float]:
        """Return the grant's token, and the seconds for which new calls may use it."""
        answer = await self._send_request(SignInRequest(FORMAT_VERSION, person, agent, profile, session))
        return answer["token"], answer["renew_after"] / 1000

    async def list_connections(self, person: str) -> list[ConnectionSummary]:
        """Return each toolset that has an `oauth` table, whether or not `person` has connected it."""
        return (await self._send_request(ListConnectionsRequest(FORMAT_VERSION, person)))["connections"]

    async def start_consent(self, person: str, toolset: str, link_person: str | None = None) -> str:
        """Return the authorization URL. Only `person` can finish the consent that it starts."""
        return (await self._send_request(StartConsentRequest(FORMAT_VERSION, person, toolset, link_person)))[
            "url"
        ]

    async def finish_consent(
        self, person: str, toolset: str, code: str, state: str, issuer: str | None = None
    ) -> None:
        await self._send_request(FinishConsentRequest(FORMAT_VERSION, person, toolset, code, state, issuer))

    async def disconnect_upstream(self, person: str, toolset: str) -> None:
        """Returns once the tokens are deleted. Their revocation upstream follows."""
        await self._send_request(DisconnectRequest(FORMAT_VERSION, person, toolset))

    async def list_sessions(self, person: str) -> list[SessionSummary]:
        return (await self._send_request(ListSessionsRequest(FORMAT_VERSION, person)))["sessions"]

    async def reset_session(self, person: str, session_id: str) -> None:
        """End a session and its labels. It has no effect unless `session_id` is one of the person's."""
        await self._send_request(ResetSessionRequest(FORMAT_VERSION, person, session_id))
