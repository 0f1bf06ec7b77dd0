"""A stage's in-memory view of the control and secrets topics, which the operator writes.

Each record's key is `KIND/NAME` and its value is JSON. `CONTROL_RECORD_TYPES` lists the kinds.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import orjson
from msgspec import Meta

from gateline.core import limits
from gateline.core.actor import Actor
from gateline.core.caps import Caps
from gateline.core.catalog import SideEffect, ToolSpec
from gateline.core.field_types import (
    DecimalText,
    IdentityName,
    KeyId,
    NonNegativeInt,
    PublicKey,
    Sha256,
    Tenant,
    TenantScope,
    Time,
)
from gateline.core.oauth_settings import OAuthSettings
from gateline.core.policy import PolicyBundle
from gateline.core.pseudonyms import compute_pseudonym
from gateline.core.recovery import RestoreReport
from gateline.core.settings import AccessRule

CONTROL_TOPIC = "control"
REVOCATIONS_TOPIC = "revocations"
"""The issuer stage's `revoked_grants` and `closed_grants` entries. That stage may not write `control`."""
STORED_FORMAT = 5
"""The format of the stages' messages and state. `apply` migrates a deployment that has an earlier one."""
BLOCKED_EPOCH = 2**53 - 1
"""A revocation with this epoch covers future grants too."""
ALL_TENANTS = "*"
TENANT_ROLES = ("harness", "approver", "auditor", "issuer")

# Entries of these kinds apply regardless of their value, so an unparsable value fails closed.
_DENYLIST_KINDS = ("revoked_grants", "suspended", "retired_keys", "disabled_tools")
_EPOCHS_PER_GENERATION = 2**20
_ENTRY_TYPES: dict[str, Callable[..., object]] = {
    "tools": ToolSpec,
    "removed_tools": ToolSpec,
    "bundles": PolicyBundle,
}


def format_toolset_control_topic(toolset: str) -> str:
    return f"{CONTROL_TOPIC}.{toolset}"


def format_disabled_name(tool: str, tenant: str | None) -> str:
    """Return the name of a `disabled_tools` entry. A `tenant` of None means all tenants."""
    return f"{tenant or ALL_TENANTS}/{tool}"


class PolicyEntry(TypedDict):
    bundle: Sha256
    require_context: list[str]
    check_reads: list[str] | bool
    timeout: float


class PolicyRevisionEntry(TypedDict):
    time: Time | None
    """Null, like `actor`, for the policies that were in force when the history began."""
    actor: Actor | None
    action: Literal["apply", "update", "rollback"]
    policies: dict[str, PolicyEntry | None]
    """The new policy of each scope that changed: `deployment`, `tenant_defaults` or `tenants.NAME`."""


class RollbackEntry(TypedDict):
    """Its name is `SCOPE/HASH`. `apply` does not restore that bundle in that scope."""

    time: Time
    actor: Actor


class RedeliveryEntry(TypedDict):
    """Its name is a dead letter's id. It keeps the content from being appended twice."""

    offset: NonNegativeInt
    """Of the latest record on `dead-letters` that it covers."""
    time: Time
    actor: Actor


def is_policy_checked(policy: PolicyEntry | None, tool: ToolSpec) -> bool:
    """A READ skips the policy unless it has a loader or `check_reads` covers it."""
    if tool.side_effect != SideEffect.READ or tool.has_loader:
        return True
    check_reads = policy is not None and policy["check_reads"]
    return check_reads if isinstance(check_reads, bool) else tool.name in check_reads


class TenantRules(TypedDict):
    caps: Caps
    policy: PolicyEntry | None
    quota: NonNegativeInt
    roles: NotRequired[dict[str, list[IdentityName]]]
    """The approvers who hold each role."""
    policy_data: NotRequired[dict[str, Any]]
    retention: NotRequired[NonNegativeInt]
    """Milliseconds after a call's end at which its content is erased."""


class PolicyOverrides(TypedDict, total=False):
    bundle: Sha256
    require_context: list[str]
    check_reads: list[str] | bool
    timeout: float


class RuleOverrides(TypedDict, total=False):
    caps: Caps
    policy: PolicyOverrides
    quota: NonNegativeInt
    roles: dict[str, list[IdentityName]]
    policy_data: dict[str, Any]
    retention: NonNegativeInt


class TenantEntry(TenantRules):
    partition: NonNegativeInt
    own: RuleOverrides | None
    """Run-time overrides of the deployment's defaults. Null for a tenant from `gateline.toml`."""


type DeletionPhase = Literal["closing", "recorded", "removed", "deleted"]


class DeletionEntry(TypedDict):
    """A tenant that is being deleted, or has been. The entry is permanent, so the name is never reused."""

    phase: DeletionPhase
    time: Time
    partition: NonNegativeInt
    unresolved_count: NotRequired[NonNegativeInt]
    """The number of calls whose outcome stays unknown."""


class KeyEntry(TypedDict):
    public: PublicKey
    issuer: NotRequired[str]
    """The id of the issuer's credential, if the issuer stage signs that issuer's grants with this key."""


class ProfileEntry(TypedDict):
    capabilities: list[str]
    ceiling: SideEffect | None
    budget: dict[str, DecimalText]
    ttl: float | None
    """Seconds."""
    approval_ttl: NotRequired[float]
    """Seconds."""


class CredentialEntry(TypedDict):
    role: Annotated[str, Meta(extra_json_schema={"enum": [*TENANT_ROLES, "stage", "oncall"]})]
    tenant: TenantScope | None
    name: str
    declared: bool
    """True if it is declared in `gateline.toml`, so `apply` may remove it."""
    fingerprint: Sha256
    signer: KeyId | None
    """An approver's key id."""
    profiles: NotRequired[list[str]]
    """An issuer's."""


class ApproverEntry(TypedDict):
    tenant: Tenant
    name: IdentityName
    public: PublicKey
    sign_in: NotRequired[Literal[True]]
    """The key is a server's. Each of its verdicts names the signed-in person who gave it."""


class OAuthEntry(TypedDict):
    """How the oauth stage gets a person's tokens for one toolset."""

    settings: OAuthSettings
    resource: str
    """The upstream's URL."""
    protocol: str
    console_url: str
    ca_certificates: NotRequired[str]
    """The content of the upstream's `ca_file`."""


class DeploymentEntry(TypedDict):
    partitions: NonNegativeInt
    replication: NonNegativeInt
    toolsets: list[str]
    removed_toolsets: NotRequired[list[str]]
    """Toolsets that an earlier `apply` published. Their topics may still hold calls that need a result."""
    policy: PolicyEntry | None
    approvals_expire: NonNegativeInt
    """Milliseconds."""
    max_tool_timeout: float
    """Seconds."""
    tenant_defaults: TenantRules
    default_approvers: list[IdentityName]
    profiles: dict[str, ProfileEntry]
    generation: NotRequired[NonNegativeInt]
    """Increases with each restore and recovery, to its time in seconds. 0 if absent."""
    erasure_deadline: NotRequired[NonNegativeInt]
    """Milliseconds. 24 hours if absent."""
    max_record_bytes: NotRequired[NonNegativeInt]
    """The provider's limit on a record's size, if it is lower than Gateline's."""
    broker_delay: NotRequired[NonNegativeInt]
    """Milliseconds that the brokers may take to delete an obsolete segment's files."""
    memory_toolset: NotRequired[str]
    """The name of the built-in memory toolset, whose executor alone may access the memory topics."""
    access: NotRequired[list[AccessRule]]
    """The rows of `[[identity.access]]`. They bound the profiles and roles that a sign-in can give."""
    oauth: NotRequired[dict[str, OAuthEntry]]
    """By name, the toolsets that call their upstream as each person."""


class ToolsetDeploymentEntry(TypedDict):
    """The deployment's settings that an executor needs."""

    partitions: NonNegativeInt
    max_tool_timeout: float
    generation: NonNegativeInt
    toolsets: list[str]
    """This toolset while it is applied, and empty once it is removed."""
    oauth_resource: NotRequired[str]
    """The upstream's URL, if the toolset calls it as each person."""
    erasure_deadline: NotRequired[NonNegativeInt]
    max_record_bytes: NotRequired[NonNegativeInt]


_Revocation = Annotated[
    NonNegativeInt, Meta(description="Covers the agent's or person's grants with at most this epoch.")
]

_ClosingTime = Annotated[NonNegativeInt, Meta(description="When the grant was closed, in milliseconds.")]

_StoredFormat = Annotated[
    NonNegativeInt, Meta(description="The format of the stages' messages and state. Absent before format 3.")
]

CONTROL_RECORD_TYPES: dict[str, Any] = {
    "^versions/format$": _StoredFormat,
    "^epoch$": Annotated[None, Meta(description="Written before a grant, only to advance the offset.")],
    "^settings/deployment$": DeploymentEntry,
    "^tenants/": TenantEntry,
    "^deleted_tenants/": DeletionEntry,
    "^undeclared_tenants/": Literal[True],
    "^pseudonym_keys/": Annotated[str, Meta(pattern="^[0-9a-f]{64}$", description="It never changes.")],
    "^(tools|removed_tools)/": ToolSpec,
    "^withheld/": Annotated[str, Meta(description="Why the tool is not offered.")],
    "^bundles/": PolicyBundle,
    "^policy_history/": PolicyRevisionEntry,
    "^rollbacks/": RollbackEntry,
    "^redeliveries/": RedeliveryEntry,
    "^(grant_keys|head_keys)/": KeyEntry,
    "^credentials/": CredentialEntry,
    "^approvers/": ApproverEntry,
    "^(suspended|disabled_tools|retired_keys|revoked_grants|toolset_topics)/": Literal[True],
    "^recreations/": Annotated[Time, Meta(description="When the tenant's audit trail lost a topic.")],
    "^stage_keys/": Annotated[Literal[True], Meta(description="That stage's secrets have its key.")],
    "^closed_grants/": _ClosingTime,
    "^revoked_people/": _Revocation,
    "^revoked_agents/": _Revocation
    | Annotated[Literal[True], Meta(description="Written by 0.1.0. The epoch is this record's offset.")],
}
"""The type of each value on `control`, by key pattern. It is the source of `schemas/control.json`."""

TOOLSET_CONTROL_RECORD_TYPES: dict[str, Any] = {
    "^versions/format$": _StoredFormat,
    "^settings/deployment$": ToolsetDeploymentEntry,
    "^tools/": ToolSpec,
    "^(grant_keys|head_keys|revoked_grants|suspended|disabled_tools)/": Literal[True],
    "^closed_grants/": _ClosingTime,
    "^revoked_(agents|people)/": _Revocation,
}
"""The same for `control.<toolset>` and `schemas/toolset-control.json`."""

REVOCATION_RECORD_TYPES: dict[str, Any] = {
    "^epoch$": CONTROL_RECORD_TYPES["^epoch$"],
    "^(revoked|closed)_grants/": Annotated[Time, Meta(description="When an issuer ended the grant.")],
}
"""The same for `revocations` and `schemas/revocation.json`."""


class Control:
    def __init__(self) -> None:
        self.settings: dict[str, DeploymentEntry] = {}
        self.versions: dict[str, int] = {}
        """Not in `settings`, which the `apply` of an earlier version would overwrite."""
        self.tenants: dict[str, TenantEntry] = {}
        self.pseudonym_keys: dict[str, str] = {}
        """By tenant. Executors have none."""
        self.deleted_tenants: dict[str, DeletionEntry] = {}
        self.undeclared_tenants: dict[str, Literal[True]] = {}
        """The tenants that were in `gateline.toml`, and were not at the last `apply`."""
        self.suspended: dict[str, Literal[True]] = {}
        self.disabled_tools: dict[str, Literal[True]] = {}
        """By `format_disabled_name`."""
        self.tools: dict[str, ToolSpec] = {}
        self.removed_tools: dict[str, ToolSpec] = {}
        """The last definition of each tool that is no longer published. Its stored keys depend on it."""
        self.withheld: dict[str, str] = {}
        self.bundles: dict[str, PolicyBundle] = {}
        self.policy_history: dict[str, PolicyRevisionEntry] = {}
        """By index, from 0."""
        self.rollbacks: dict[str, RollbackEntry] = {}
        self.redeliveries: dict[str, RedeliveryEntry] = {}
        self.grant_keys: dict[str, KeyEntry] = {}
        """A toolset's control topic has only the ids, so an executor must not read the values."""
        self.retired_keys: dict[str, Literal[True]] = {}
        self.head_keys: dict[str, KeyEntry] = {}
        self.credentials: dict[str, CredentialEntry] = {}
        self.approvers: dict[str, ApproverEntry] = {}
        self.revoked_grants: dict[str, Literal[True]] = {}
        self.closed_grants: dict[str, int] = {}
        self.revoked_agents: dict[str, int] = {}
        """The epoch of each revocation. It covers the agent's grants with at most that epoch."""
        self.revoked_people: dict[str, int] = {}
        """The same, by tenant and pseudonym."""
        self.toolset_topics: dict[str, Literal[True]] = {}
        """The toolsets that have a control topic, which every change must keep up to date."""
        self.stage_keys: dict[str, Literal[True]] = {}
        """The stages for which `apply` has generated an encryption key."""
        self.restores: dict[str, RestoreReport] = {}
        self.pauses: dict[str, int] = {}
        self.missing_topics: dict[str, Literal[True]] = {}
        self.recreations: dict[str, int] = {}
        """By tenant, when `apply` last created its audit or payloads topic again."""
        self.secrets: dict[str, Any] = {}
        """The entries of this stage's secrets topic."""
        self.unmigrated_revocations: set[str] = set()
        """The names in `revoked_agents` whose record has no epoch. `apply` writes it."""
        self.epoch = 0
        """The epoch of the records that have been applied."""

    @property
    def deployment(self) -> DeploymentEntry:
        return self.settings["deployment"]

    def scale_size_limit(self, limit: int) -> int:
        """Return the value of a size limit on this cluster, whose records may be smaller."""
        return limits.scale_size_limit(
            limit, self.deployment.get("max_record_bytes", limits.MAX_RECORD_BYTES)
        )

    @property
    def stored_format(self) -> int:
        """0 if the deployment does not exist or precedes format 3."""
        return self.versions.get("format", 0)

    @property
    def generation(self) -> int:
        return self.deployment.get("generation", 0) if "deployment" in self.settings else 0

    def compute_epoch(self, offset: int) -> int:
        """Convert the sum of offsets on `control` and `revocations` to an epoch, which survives restores."""
        return self.generation * _EPOCHS_PER_GENERATION + offset

    def compute_next_generation(self, now: int) -> int:
        """It is the time in seconds, so that two restores of one backup share no generation."""
        return max(now // 1000, self.generation + 1, self.epoch // _EPOCHS_PER_GENERATION + 1)

    def list_pending_reports(self) -> list[RestoreReport]:
        """If there is one, the log has lost records and calls are refused."""
        return [report for report in self.restores.values() if report["generation"] >= self.generation]

    def format_ref(self, partition: int, offset: int) -> str:
        """Return the ref of the proposal at `partition` and `offset`. It is unique across restores."""
        generation = self.generation
        if self.restores and (reports := self.list_pending_reports()):
            # A snapshot has the generation of the log whose refs it has lost.
            generation = max(generation, *(report["time"] // 1000 for report in reports))
        return f"{generation}.{partition}-{offset}" if generation else f"{partition}-{offset}"

    def is_audit_unavailable(self, tenant: str) -> bool:
        return any(name.startswith(f"{tenant}/") for name in self.missing_topics)

    def is_tool_disabled(self, tool: str, tenant: str) -> bool:
        return bool(self.disabled_tools) and any(
            format_disabled_name(tool, scope) in self.disabled_tools for scope in (None, tenant)
        )

    def group_disabled_tools(self) -> dict[str, list[str]]:
        """Return the tenants for which each tool is disabled. `ALL_TENANTS` stands for all of them."""
        scopes_by_tool: dict[str, list[str]] = {}
        for name in sorted(self.disabled_tools):
            scope, _, tool = name.partition("/")
            scopes_by_tool.setdefault(tool, []).append(scope)
        return scopes_by_tool

    def list_operator_keys(self) -> list[str]:
        """Return the ids of the operator's grant keys, oldest first."""
        return [key_id for key_id, entry in self.grant_keys.items() if "issuer" not in entry]

    def get_policy(self, tenant: str) -> PolicyEntry | None:
        return self.tenants[tenant]["policy"] or self.deployment["policy"]

    def get_pseudonym(self, tenant: str, name: str | None) -> str | None:
        """A tenant that an earlier release created has no key until `apply`, and records `name` itself."""
        return compute_pseudonym(key, name) if name and (key := self.pseudonym_keys.get(tenant)) else name

    def apply_record(self, key: bytes, value: bytes | None, offset: int) -> None:
        """Apply one record. Raises `ValueError` if `value` cannot be parsed; the entry is then removed."""
        kind, _, name = key.decode(errors="replace").partition("/")
        entries = vars(self).get(kind)
        if not isinstance(entries, dict):
            return
        previous_value = entries.pop(name, None)
        if kind == "revoked_agents":
            self.unmigrated_revocations.discard(name)
        if value is None:
            return
        if kind in _DENYLIST_KINDS:
            entries[name] = True
        elif kind == "closed_grants":
            # An unparsable time fails closed. If operator and issuer both close it, the first time holds.
            closed_at = int(value) if value.isdigit() else 0
            entries[name] = closed_at if previous_value is None else min(closed_at, previous_value)
        elif kind == "revoked_people":
            entries[name] = int(value) if value.isdigit() else BLOCKED_EPOCH
        elif kind == "revoked_agents":
            # Version 0.1.0 wrote `true`, meaning the record's offset. An unparsable value means the same.
            if value.isdigit():
                entries[name] = int(value)
            else:
                entries[name] = self.compute_epoch(offset)
                self.unmigrated_revocations.add(name)
        elif kind in _ENTRY_TYPES:
            try:
                entries[name] = _ENTRY_TYPES[kind](**orjson.loads(value))
            except TypeError as error:
                raise ValueError(str(error)) from None
        else:
            entries[name] = orjson.loads(value)
