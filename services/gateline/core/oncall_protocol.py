"""The records that an on-call client and the oncall stage exchange. These requests are all that it may do."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta, Struct

from gateline.core.field_types import FormatVersion

ONCALL_STAGE = "oncall"
REQUEST_TOPIC = "oncall-requests"
RESPONSE_TOPIC = "oncall-responses"
REQUEST_LIFETIME = 60
"""Seconds. An older request is refused, so that none takes effect long after its sender stopped waiting."""

type _Name = Annotated[str, Meta(max_length=1000)]


class _OnCallRequest(Struct, tag_field="kind", omit_defaults=True, forbid_unknown_fields=True):
    """A record on `oncall-requests`. Its key is a fresh UUIDv7, and it is signed like a proposal."""

    v: FormatVersion


class ReadStatus(_OnCallRequest, tag="status"):
    pass


class ListDeadLetters(_OnCallRequest, tag="list_dead_letters"):
    pass


class ListTenants(_OnCallRequest, tag="list_tenants"):
    pass


class ListGrants(_OnCallRequest, tag="list_grants"):
    tenant: _Name
    agent: _Name | None = None
    on_behalf_of: _Name | None = None


class DisableTool(_OnCallRequest, tag="disable_tool"):
    tool: _Name
    tenant: _Name | None = None
    """All tenants if absent."""


class SuspendTenant(_OnCallRequest, tag="suspend_tenant"):
    tenant: _Name


class RevokeGrant(_OnCallRequest, tag="revoke_grant"):
    tenant: _Name
    grant: str
    """Its token or its id."""


class RevokeAgent(_OnCallRequest, tag="revoke_agent"):
    tenant: _Name
    agent: _Name


class RevokePerson(_OnCallRequest, tag="revoke_person"):
    tenant: _Name
    on_behalf_of: _Name


LIST_REQUEST_TYPES = (ReadStatus, ListDeadLetters, ListTenants, ListGrants)

type OnCallRequest = (
    ReadStatus
    | ListDeadLetters
    | ListTenants
    | ListGrants
    | DisableTool
    | SuspendTenant
    | RevokeGrant
    | RevokeAgent
    | RevokePerson
)


class OnCallAnswer(TypedDict):
    """Either `result`, or `error` with its `kind`."""

    result: NotRequired[Any]
    error: NotRequired[str]
    kind: NotRequired[Literal["invalid", "not_found", "unavailable"]]


class OnCallResponse(TypedDict):
    """A record on `oncall-responses`, with its request's key."""

    v: FormatVersion
    answer: Annotated[str, Meta(pattern=r"^v4\.local\.")]
    """An `OnCallAnswer` as a PASETO token, under the credential's response key."""


class OnCallSecret(TypedDict):
    """On `secrets.oncall`, by credential id."""

    name: str
    key: Annotated[str, Meta(pattern="^[0-9a-f]{64}$")]
    """Verifies the holder's signature."""
