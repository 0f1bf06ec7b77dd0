"""The journal's events about an operator's actions."""

from typing import Annotated, Literal, TypedDict

from msgspec import UNSET, Meta, Struct, UnsetType, field

from gateline.core.actor import Actor
from gateline.core.caps import Caps
from gateline.core.catalog import SideEffect
from gateline.core.control import TENANT_ROLES
from gateline.core.differences import Difference
from gateline.core.field_types import (
    DecimalText,
    Id,
    IdentityName,
    KeyedDigest,
    KeyId,
    NonNegativeInt,
    PayloadKey,
    Person,
    Pseudonym,
    PublicKey,
    Ref,
    Sha256,
    Tenant,
    Time,
)


class OperatorEvent(Struct, tag_field="type", kw_only=True):
    """`time`, `tenant` and `actor` are set when the event is journaled."""

    time: Time | UnsetType = UNSET
    tenant: Tenant | UnsetType = UNSET
    actor: Actor | UnsetType = UNSET
    """Absent from the records of 0.1.0."""
    changes: list[Difference] | UnsetType = UNSET
    """For a change of configuration, each key with its old and new value."""


class SettingsChangedEvent(OperatorEvent, tag="settings_changed"):
    pass


class TenantChangedEvent(OperatorEvent, tag="tenant_changed", kw_only=True):
    caps: Caps
    roles: dict[str, list[IdentityName]] | UnsetType = UNSET


class TenantCreatedEvent(TenantChangedEvent, tag="tenant_created", kw_only=True):
    grant_keys: list[PublicKey]
    head_keys: list[PublicKey]


class TenantSuspendedEvent(OperatorEvent, tag="tenant_suspended"):
    pass


class TenantResumedEvent(OperatorEvent, tag="tenant_resumed"):
    pass


class TenantDeletedEvent(OperatorEvent, tag="tenant_deleted", kw_only=True):
    """The chain's last record. It accounts for the absence of every payload."""

    unresolved: list[Id]
    """The first 1,000 of the calls whose outcome stays unknown."""


class TopicRecreatedEvent(OperatorEvent, tag="topic_recreated", kw_only=True):
    """The tenant's audit or payloads topic had been deleted. A chain is rebuilt, and payloads are lost."""

    topic: str


class PolicyPayloads(TypedDict):
    bundle: Sha256


class PolicyChangedEvent(OperatorEvent, tag="policy_changed", kw_only=True):
    policy: Sha256 | None
    """The bundle's hash. If it is null, the tenant has no policy and the other fields are absent."""
    payloads: PolicyPayloads | UnsetType = UNSET
    check_reads: list[str] | bool | UnsetType = UNSET
    require_context: list[str] | UnsetType = UNSET
    is_rollback: Literal[True] | UnsetType = field(default=UNSET, name="rollback")


class ToolsChangedEvent(OperatorEvent, tag="tools_changed", kw_only=True):
    catalog: Sha256


class ToolEvent(OperatorEvent, kw_only=True):
    tool: str
    scope: Literal["deployment", "tenant"]
    """A tool is disabled while either scope disables it."""


class ToolDisabledEvent(ToolEvent, tag="tool_disabled"):
    pass


class ToolEnabledEvent(ToolEvent, tag="tool_enabled"):
    pass


class GrantIssuedEvent(OperatorEvent, tag="grant_issued", kw_only=True):
    grant: Id
    agent: IdentityName
    expires: Time
    on_behalf_of: Person | None
    name_payload: PayloadKey | UnsetType = UNSET
    """The key of the payload that has the name of `on_behalf_of`. It starts with the grant's id."""
    capabilities: list[str]
    ceiling: SideEffect
    budget: dict[str, DecimalText]
    session: KeyedDigest | UnsetType = UNSET
    """The id of a named session."""
    approval_ttl: int | UnsetType = UNSET
    """Milliseconds."""
    signer: KeyId | UnsetType = UNSET
    """Absent from the records of 0.1.0."""
    profile: str | UnsetType = UNSET
    """Set if an issuer made the grant."""
    parent: Id | UnsetType = UNSET
    """The grant that it was delegated from."""
    signed_in: Literal[True] | UnsetType = UNSET
    """Set if a sign-in created the grant."""
    period: tuple[Time, Time] | UnsetType = UNSET
    """With `signed_in`: the start and end of the period in which the person's grants share `budget`."""


class GrantRevokedEvent(OperatorEvent, tag="grant_revoked", kw_only=True):
    grant: Id


class GrantClosedEvent(OperatorEvent, tag="grant_closed", kw_only=True):
    grant: Id


class PersonEvent(OperatorEvent, kw_only=True):
    on_behalf_of: Pseudonym
    name_payload: PayloadKey
    """The key of the payload that has the name. It starts with an id of its own."""


class SessionResetEvent(PersonEvent, tag="session_reset", kw_only=True):
    """A signed-in person ended one of their sessions. Their next call starts one with no labels."""

    session: KeyedDigest


class UpstreamConnectedEvent(OperatorEvent, tag="upstream_connected", kw_only=True):
    """A signed-in person gave consent for a toolset to call its upstream as them."""

    on_behalf_of: Pseudonym
    toolset: str


type DisconnectionCause = Literal[
    "disconnected", "revoked", "erased", "expired", "reconfigured", "tenant_deleted"
]


class UpstreamDisconnectedEvent(OperatorEvent, tag="upstream_disconnected", kw_only=True):
    """A person's tokens for a toolset were deleted."""

    on_behalf_of: Pseudonym
    toolset: str
    cause: DisconnectionCause


class AgentRevokedEvent(OperatorEvent, tag="agent_revoked", kw_only=True):
    agent: IdentityName


class PersonRevokedEvent(PersonEvent, tag="person_revoked"):
    pass


class PersonReinstatedEvent(PersonEvent, tag="person_reinstated"):
    pass


class CredentialEvent(OperatorEvent, kw_only=True):
    credential: Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]
    role: Annotated[str, Meta(extra_json_schema={"enum": [*TENANT_ROLES, "oncall", "stage"]})]
    name: IdentityName


class CredentialIssuedEvent(CredentialEvent, tag="credential_issued", kw_only=True):
    profiles: list[str] | UnsetType = UNSET
    """An issuer's."""


class CredentialRetiredEvent(CredentialEvent, tag="credential_retired"):
    pass


class ApproverAddedEvent(OperatorEvent, tag="approver_added", kw_only=True):
    approver: IdentityName
    approver_pseudonym: Pseudonym | UnsetType = UNSET
    """Absent from the records of 0.1.0."""
    signer: KeyId
    public: PublicKey
    sign_in: Literal[True] | UnsetType = UNSET
    """Set if the key is a server's, which signs the verdicts of signed-in people."""


class ApproverRemovedEvent(OperatorEvent, tag="approver_removed", kw_only=True):
    approver: IdentityName
    signer: KeyId


class GrantKeyAddedEvent(OperatorEvent, tag="grant_key_added", kw_only=True):
    signer: KeyId
    public: PublicKey


class GrantKeyRetiredEvent(OperatorEvent, tag="grant_key_retired", kw_only=True):
    signer: KeyId


class HeadKeyAddedEvent(OperatorEvent, tag="head_key_added", kw_only=True):
    signer: KeyId
    public: PublicKey


class HeadKeyRetiredEvent(OperatorEvent, tag="head_key_retired", kw_only=True):
    signer: KeyId


class ErasedEvent(OperatorEvent, tag="erased", kw_only=True):
    erasure: Id
    by: Literal["subject", "person", "session", "call", "retention", "tenant"]
    calls: list[Id]
    names: list[Id] | UnsetType = UNSET
    """The id with which each erased `name_payload` starts."""
    runs: list[Id] | UnsetType = UNSET
    """The runs that were erased by their ids, so that a recovery can repeat it."""
    selectors: list[KeyedDigest] | UnsetType = UNSET
    """Keyed digests of its subjects, people and sessions, so that a recovery can repeat it."""


class ExportedHead(TypedDict):
    seq: NonNegativeInt
    hash: Sha256


class UnknownCall(TypedDict):
    """A WRITE that an export shows as started and not as ended. A request is open to resolve it."""

    call: Id
    ref: Ref
    digest: Sha256
    """What that request's verdict signs."""
    agent: IdentityName
    on_behalf_of: Person | None
    grant: Id


class RecoveredEvent(OperatorEvent, tag="recovered", kw_only=True):
    """The deployment was restored, so the chain lacks what happened after the backup."""

    generation: NonNegativeInt
    since: Time | None
    """With `until`, the interval that no export covered. Null if its start is unknown."""
    until: Time
    export: ExportedHead | None
    """The last exported record that was used. It is not in this chain."""
    restored: dict[str, NonNegativeInt]
    """By kind, the number of effects that were taken from exports."""
    unknown: list[UnknownCall]
    """Over 1,000 are spread over several records."""
