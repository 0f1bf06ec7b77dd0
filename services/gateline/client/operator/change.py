"""The effects of one operator action: control entries, audit events, topics and principals."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import msgspec
import orjson

from gateline.client.credentials import Credential
from gateline.client.operator import toolset_control
from gateline.core import payloads
from gateline.core.actor import Actor
from gateline.core.control import CONTROL_TOPIC, Control, format_toolset_control_topic
from gateline.core.differences import Difference, format_difference
from gateline.core.messages import Recheck
from gateline.core.operator_events import (
    AgentRevokedEvent,
    ApproverRemovedEvent,
    GrantClosedEvent,
    GrantKeyRetiredEvent,
    GrantRevokedEvent,
    OperatorEvent,
    PersonRevokedEvent,
    TenantChangedEvent,
    ToolDisabledEvent,
    ToolsChangedEvent,
)
from gateline.core.secret_entries import SecretEntry
from gateline.stream import record_batch
from gateline.stream.admin import Principal, TopicSpec
from gateline.stream.log import Headers, Log, OutgoingRecord, Partition
from gateline.stream.topology import load_topology

_EVENTS_THAT_END_PARKED_CALLS = (
    GrantRevokedEvent,
    AgentRevokedEvent,
    PersonRevokedEvent,
    GrantKeyRetiredEvent,
    ToolDisabledEvent,
    ToolsChangedEvent,
    GrantClosedEvent,
    ApproverRemovedEvent,
    TenantChangedEvent,
)
_MAX_DIFFERENCES_PER_EVENT = 200


@dataclass
class ControlChange:
    control: Control
    """The control state before the change."""
    now: int
    actor: Actor | None = None
    """None only for a change that journals nothing."""
    report_lines: list[str] = field(default_factory=list)
    """A human-readable description of the change."""
    warnings: list[str] = field(default_factory=list)
    topics: list[TopicSpec] = field(default_factory=list)
    principals: list[Principal] = field(default_factory=list)
    removed_principals: list[str] = field(default_factory=list)
    issued_credentials: list[Credential] = field(default_factory=list)
    """The credentials to save in the operator's home directory."""
    retired_credential_ids: list[str] = field(default_factory=list)
    needs_credential_refresh: bool = False
    """Whether the addresses and public keys in saved credential files must be refreshed."""
    byte_count: int = 0
    """The size of the records and messages that have been added."""
    _entries: dict[tuple[str, str], Any] = field(default_factory=dict)
    _has_changed_entries: bool = False
    _toolset_entries: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The values to write to each toolset's control topic, by toolset and key."""
    _records: defaultdict[Partition, list[OutgoingRecord]] = field(default_factory=lambda: defaultdict(list))
    _messages: defaultdict[Partition, bytearray] = field(default_factory=lambda: defaultdict(bytearray))

    def get_entry(self, kind: str, name: str) -> Any:
        """Return the entry's value after this change, or None."""
        if (kind, name) in self._entries:
            return self._entries[kind, name]
        return getattr(self.control, kind).get(name)

    def list_names(self, kind: str) -> list[str]:
        names = [
            *getattr(self.control, kind),
            *(name for entry_kind, name in self._entries if entry_kind == kind),
        ]
        return [name for name in dict.fromkeys(names) if self.get_entry(kind, name) is not None]

    def put_entry(self, kind: str, name: str, value: Any, *, force: bool = False) -> bool:
        """Set a control entry, or delete it if `value` is None. Returns whether the value changed.

        An unchanged value is written only with `force`.
        """
        previous_value = self.get_entry(kind, name)
        is_changed: bool = previous_value != value
        if is_changed or force:
            self._entries[kind, name] = value
            self._has_changed_entries |= is_changed
            self.publish_json(CONTROL_TOPIC, f"{kind}/{name}", value)
            for toolset in self.control.toolset_topics:
                derived = toolset_control.derive_entry(toolset, kind, value)
                if derived is not None or toolset_control.derive_entry(toolset, kind, previous_value):
                    self._toolset_entries.setdefault(toolset, {})[f"{kind}/{name}"] = derived
        return is_changed

    async def reconcile_toolset_topics(self, log: Log) -> None:
        """Make this change bring every toolset's control topic up to date, whatever the topic contains."""
        toolsets = list(self.control.toolset_topics)
        stored = await asyncio.gather(*(toolset_control.read_stored_entries(log, name) for name in toolsets))
        entries = [
            (kind, name, self.get_entry(kind, name))
            for kind in toolset_control.KINDS
            for name in self.list_names(kind)
        ]
        self._toolset_entries = {
            toolset: toolset_control.diff_entries(toolset, entries, stored_entries)
            for toolset, stored_entries in zip(toolsets, stored, strict=True)
        }

    def copy_for_toolsets(self, toolsets: Iterable[str]) -> ControlChange:
        """Return a change that only writes this change's entries to the control topics of `toolsets`."""
        copy = ControlChange(self.control, self.now)
        for toolset in toolsets:
            copy._toolset_entries[toolset] = {
                f"{kind}/{name}": derived
                for (kind, name), value in self._entries.items()
                if (derived := toolset_control.derive_entry(toolset, kind, value)) is not None
            }
        return copy

    @property
    def affects_executors(self) -> bool:
        return any(kind in toolset_control.KINDS for kind, _ in self._entries)

    def is_applied_in(self, control: Control) -> bool:
        """Return whether `control` shows that this change committed. False if it changes no entry."""
        return self._has_changed_entries and all(
            getattr(control, kind).get(name) == value for (kind, name), value in self._entries.items()
        )

    def put_secret(self, stage: str, name: str, value: SecretEntry | None) -> None:
        self.publish_json(f"secrets.{stage}", f"secrets/{name}", value)

    def publish_json(self, topic: str, key: str, value: Any) -> None:
        stored = value.to_json() if hasattr(value, "to_json") else value
        self.append_record(Partition(topic), key.encode(), None if value is None else orjson.dumps(stored))

    def append_record(
        self, partition: Partition, key: bytes | None, value: bytes | None, headers: Headers = ()
    ) -> None:
        self._records[partition].append((key, value, headers))
        self.byte_count += len(key or b"") + len(value or b"")

    def send_to_stage(self, stage: str, tenant: str, message: msgspec.Struct) -> None:
        partition = Partition(
            load_topology().stages[stage].input, self.get_entry("tenants", tenant)["partition"]
        )
        self.send_message(partition, message)

    def send_message(self, partition: Partition, message: msgspec.Struct) -> None:
        previous_size = len(lines := self._messages[partition])
        record_batch.append_message(lines, message)
        self.byte_count += len(lines) - previous_size

    def report_differences(self, differences: Iterable[Difference]) -> None:
        self.report_lines += map(format_difference, differences)

    def journal_event(
        self, tenants: Iterable[str], event: OperatorEvent, differences: Sequence[Difference] = ()
    ) -> None:
        """Journal a copy of `event` for each of `tenants`, with its `tenant`, `time` and `actor` set.

        Many `differences` are spread over several copies, which bounds the size of a record.
        """
        assert self.actor is not None
        events = [
            msgspec.structs.replace(event, changes=list(batch))
            for batch in batched(differences, _MAX_DIFFERENCES_PER_EVENT, strict=False)
        ]
        for tenant in tenants:
            for part in events or [event]:
                stamped = msgspec.structs.replace(part, time=self.now, tenant=tenant, actor=self.actor)
                self.send_to_stage("audit", tenant, stamped)
            if type(event) in _EVENTS_THAT_END_PARKED_CALLS:
                self.send_to_stage("approval", tenant, Recheck(tenant))

    def store_payload(self, tenant: str, owner: str, content: bytes) -> str:
        digest = payloads.compute_digest(content)
        self.append_record(
            Partition(f"payloads.{tenant}"), payloads.format_payload_key(owner, digest), content
        )
        return digest

    def build_records(
        self, control_position: int, journal_header: record_batch.BatchHeader | None = None
    ) -> dict[Partition, list[OutgoingRecord]]:
        """`journal_header` numbers the journal's batches. Repeating any other message is harmless."""
        header = record_batch.BatchHeader(record_batch.BATCH_VERSION, control_position)
        journal_header = journal_header or header
        journal_header.control_offset, journal_topic = control_position, load_topology().stages["audit"].input
        stage_records = {
            partition: list(
                record_batch.pack_messages(
                    messages, journal_header if partition.topic == journal_topic else header
                )
            )
            for partition, messages in self._messages.items()
        }
        toolset_records: dict[Partition, list[OutgoingRecord]] = {
            Partition(format_toolset_control_topic(toolset)): [
                (key.encode(), None if value is None else orjson.dumps(value), ())
                for key, value in entries.items()
            ]
            for toolset, entries in self._toolset_entries.items()
            if entries
        }
        records = self._records | stage_records | toolset_records
        # The control topic is written last, so that a stage that reads an entry can also read its secret.
        return dict(sorted(records.items(), key=lambda item: item[0].topic == CONTROL_TOPIC))
