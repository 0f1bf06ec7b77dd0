"""Repeats the operators' lost actions that took something away. None that gave access is repeated."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gateline.client.operator import access
from gateline.client.operator.change import ControlChange
from gateline.client.operator.oauth import recheck_connections
from gateline.core.control import BLOCKED_EPOCH, format_disabled_name
from gateline.core.erasure import ErasureRequest
from gateline.core.messages import Recheck
from gateline.core.oauth_protocol import ConnectionErasure
from gateline.core.operator_events import (
    AgentRevokedEvent,
    GrantClosedEvent,
    GrantKeyRetiredEvent,
    GrantRevokedEvent,
    HeadKeyRetiredEvent,
    TenantSuspendedEvent,
    ToolDisabledEvent,
)
from gateline.runtime.backup.lost_records import Event

_IGNORED_TYPES = ("grant_issued", "approver_added", "approver_removed", "session_reset", "recovered")
"""Each has no effect after a recovery, or accompanies another record."""


@dataclass
class LostActions:
    """The net effect of one tenant's lost operator records."""

    tenant: str
    is_suspended: bool = False
    is_deleted: bool = False
    revoked_grants: set[str] = field(default_factory=set)
    closing_times: dict[str, int] = field(default_factory=dict)
    """By grant id."""
    revoked_agents: set[str] = field(default_factory=set)
    revoked_people: dict[str, bool] = field(default_factory=dict)
    """By pseudonym, whether the person is still blocked."""
    disabled_tools: set[tuple[str, str | None]] = field(default_factory=set)
    """Each tool with the tenant, or with None if it is disabled for all."""
    disconnected_people: set[str] = field(default_factory=set)
    """The pseudonyms of those whose upstream tokens were deleted. They must consent again."""
    retired_credentials: set[str] = field(default_factory=set)
    retired_stage_credentials: set[str] = field(default_factory=set)
    """`populate_change` omits these, because the recovery needs the stages to keep running."""
    retired_keys: set[str] = field(default_factory=set)
    erasures: dict[str, Event] = field(default_factory=dict)
    """By id, the first `erased` record, with the `calls` and `runs` of all of them."""
    omitted_counts: Counter[str] = field(default_factory=Counter)
    """By type, the number of records that are not repeated."""

    def add_events(self, events: Iterable[Event]) -> None:
        for event in events:
            match event["type"]:
                case "tenant_suspended":
                    self.is_suspended = True
                case "tenant_resumed" if self.is_suspended:
                    self.is_suspended = False
                case "tenant_deleted":
                    self.is_deleted = self.is_suspended = True
                case "grant_revoked":
                    self.revoked_grants.add(event["grant"])
                case "grant_closed":
                    self.closing_times.setdefault(event["grant"], event["time"])
                case "agent_revoked":
                    self.revoked_agents.add(event["agent"])
                case "person_revoked":
                    self.revoked_people[event["on_behalf_of"]] = True
                case "person_reinstated" if event["on_behalf_of"] in self.revoked_people:
                    self.revoked_people[event["on_behalf_of"]] = False
                case "tool_disabled":
                    self.disabled_tools.add(_get_tool_scope(event))
                case "tool_enabled" if _get_tool_scope(event) in self.disabled_tools:
                    self.disabled_tools.remove(_get_tool_scope(event))
                case "upstream_disconnected":
                    self.disconnected_people.add(event["on_behalf_of"])
                case "credential_retired" if event["role"] == "stage":
                    self.retired_stage_credentials.add(event["credential"])
                case "credential_retired":
                    self.retired_credentials.add(event["credential"])
                case "grant_key_retired" | "head_key_retired":
                    self.retired_keys.add(event["signer"])
                case "erased":
                    if event["by"] not in ("retention", "tenant"):  # The erasure stage repeats those itself.
                        erasure = self.erasures.setdefault(event["erasure"], event | {"calls": []})
                        erasure["calls"] += [*event["calls"], *event.get("runs", ())]
                case event_type if event_type not in _IGNORED_TYPES:
                    self.omitted_counts[event_type] += 1

    def count_effects(self) -> Counter[str]:
        revocations = self.revoked_grants, self.closing_times, self.revoked_agents, self.revoked_people
        retirements = self.retired_credentials, self.retired_stage_credentials, self.retired_keys
        return +Counter(
            revocations=sum(map(len, revocations)) + len(self.disconnected_people),
            retirements=sum(map(len, retirements)),
            suspensions=int(self.is_suspended),
            disabled_tools=len(self.disabled_tools),
            erasures=len(self.erasures),
        )

    def populate_change(self, change: ControlChange, epoch: int) -> None:
        """`epoch` covers every grant that has been issued."""
        tenant = self.tenant

        def put_entry(kind: str, name: str, value: Any) -> bool:
            return change.put_entry(kind, f"{tenant}/{name}", value)

        if self.is_suspended and change.put_entry("suspended", tenant, True):
            change.journal_event([tenant], TenantSuspendedEvent())
        for grant_id in sorted(self.revoked_grants):
            if put_entry("revoked_grants", grant_id, True):
                change.journal_event([tenant], GrantRevokedEvent(grant=grant_id))
        for grant_id, time in self.closing_times.items():
            if not change.get_entry("closed_grants", f"{tenant}/{grant_id}"):
                put_entry("closed_grants", grant_id, time)
                change.journal_event([tenant], GrantClosedEvent(grant=grant_id))
        for agent in sorted(self.revoked_agents):
            put_entry("revoked_agents", agent, epoch)
            change.journal_event([tenant], AgentRevokedEvent(agent=agent))
        for pseudonym, is_blocked in self.revoked_people.items():
            # No event, since it would need the person's name. The `recovered` record counts it.
            previous_epoch = change.get_entry("revoked_people", f"{tenant}/{pseudonym}") or 0
            put_entry(
                "revoked_people", pseudonym, BLOCKED_EPOCH if is_blocked else max(epoch, previous_epoch)
            )
        if self.revoked_people:
            change.send_to_stage("approval", tenant, Recheck(tenant))
            recheck_connections(change, [tenant])
        for pseudonym in sorted(self.disconnected_people):
            change.send_to_stage("oauth", tenant, ConnectionErasure(tenant, pseudonym))
        for tool, scope in self.disabled_tools:
            # A tool that was added after the backup is disabled too, since the next `apply` adds it again.
            if change.put_entry("disabled_tools", format_disabled_name(tool, scope), True):
                event = ToolDisabledEvent(tool=tool, scope="tenant" if scope else "deployment")
                change.journal_event([scope] if scope else change.list_names("tenants"), event)
        for credential_id in sorted(self.retired_credentials):
            if change.get_entry("credentials", credential_id):
                access.retire_credential(change, credential_id)
        for key_id in sorted(self.retired_keys):
            _retire_key(change, key_id)

    def build_erasure_requests(self, change: ControlChange, generation: int) -> list[ErasureRequest]:
        """Each covers every call before `generation`. The stage ignores one whose id it has seen."""
        assert change.actor is not None
        return [
            ErasureRequest(
                erasure_id,
                self.tenant,
                change.now,
                change.actor,
                {event["by"]: [], "call": sorted(set(event["calls"]))},
                [],
                generation,
                digests=tuple(event.get("selectors", ())),
            )
            for erasure_id, event in self.erasures.items()
        ]


def _get_tool_scope(event: Event) -> tuple[str, str | None]:
    return event["tool"], event["tenant"] if event["scope"] == "tenant" else None


def _retire_key(change: ControlChange, key_id: str) -> None:
    tenants = change.list_names("tenants")
    if change.put_entry("grant_keys", key_id, None):
        change.put_entry("retired_keys", key_id, True)
        change.journal_event(tenants, GrantKeyRetiredEvent(signer=key_id))
    elif change.get_entry("head_keys", key_id):
        if change.list_names("head_keys")[-1] == key_id:
            access.add_head_key(change)  # Its successor was lost.
        change.put_entry("head_keys", key_id, None)
        change.journal_event(tenants, HeadKeyRetiredEvent(signer=key_id))
        change.needs_credential_refresh = True
