"""The records that an issuer and the issuer stage exchange."""

from typing import Annotated, Literal, NotRequired, TypedDict

from msgspec import Meta, Struct

from gateline.core.errors import ConfigError
from gateline.core.field_types import FormatVersion, Id
from gateline.core.grant_narrowing import GrantTerms

REQUEST_TOPIC = "grant-requests"
RESPONSE_TOPIC = "grant-responses"
MAX_REQUEST_BYTES = 2 * 2**20


class _IssuerRequest(Struct, tag_field="kind", omit_defaults=True, forbid_unknown_fields=True):
    """A record on `grant-requests`. Its key is a fresh UUIDv7, and it is signed like a proposal."""

    v: FormatVersion


class IssueRequest(_IssuerRequest, tag="issue"):
    tenant: str
    terms: GrantTerms
    profile: str | None = None
    """It may be left out if the credential has one profile."""
    on_behalf_of: str | None = None
    session: str | None = None


class DelegateRequest(_IssuerRequest, tag="delegate"):
    grant: str
    """The parent's token."""
    terms: GrantTerms


class RevokeRequest(_IssuerRequest, tag="revoke"):
    grant: str


class CloseRequest(_IssuerRequest, tag="close"):
    grant: str


class PersonRequest(_IssuerRequest):
    """A request for a signed-in person. Only a sign-in credential may send one, and it may send no other."""

    person: str


class SignInRequest(PersonRequest, tag="sign_in"):
    agent: str
    profile: str
    session: str


class ListSessionsRequest(PersonRequest, tag="list_sessions"):
    pass


class ResetSessionRequest(PersonRequest, tag="reset_session"):
    session_id: str


class ListConnectionsRequest(PersonRequest, tag="list_connections"):
    pass


class StartConsentRequest(PersonRequest, tag="start_consent"):
    toolset: str
    link_person: str | None = None
    """The person that a consent link names, if one was opened."""


class FinishConsentRequest(PersonRequest, tag="finish_consent"):
    """It has the parameters of the authorization server's redirect."""

    toolset: str
    code: str
    state: str
    issuer: str | None = None


class DisconnectRequest(PersonRequest, tag="disconnect"):
    toolset: str


ConnectionRequest = ListConnectionsRequest | StartConsentRequest | FinishConsentRequest | DisconnectRequest
"""The oauth stage answers these, under a key that is derived for the one request."""

type IssuerRequest = (
    IssueRequest
    | DelegateRequest
    | RevokeRequest
    | CloseRequest
    | SignInRequest
    | ListSessionsRequest
    | ResetSessionRequest
    | ConnectionRequest
)


class SessionSummary(TypedDict):
    id: str
    name: str
    started: int
    renewed: int
    """When its latest grant was issued. Like `started`, in milliseconds since the epoch."""


class ConnectionSummary(TypedDict):
    toolset: str
    host: str
    """The upstream's."""
    connected: int | None
    """When the person gave consent, in milliseconds since the epoch."""


class IssuerAnswer(TypedDict):
    """Either `id`, with `token` for a new grant, or `error`."""

    id: NotRequired[Id]
    token: NotRequired[str]
    renew_after: NotRequired[int]
    """For a sign-in's grant: the milliseconds after which new calls need a new one."""
    sessions: NotRequired[list[SessionSummary]]
    connections: NotRequired[list[ConnectionSummary]]
    url: NotRequired[str]
    """The authorization server's page on which to give consent."""
    error: NotRequired[str]
    is_out_of_scope: NotRequired[Literal[True]]


class IssuerResponse(TypedDict):
    """A record on `grant-responses`, with its request's key. Every issuer can read that topic."""

    v: FormatVersion
    answer: Annotated[str, Meta(pattern=r"^v4\.local\.")]
    """An `IssuerAnswer` as a PASETO token, under the credential's response key."""


def check_request_size(value: bytes) -> None:
    if len(value) > MAX_REQUEST_BYTES:
        raise ConfigError(f"the request is {len(value):,} bytes; the limit is {MAX_REQUEST_BYTES:,}")
