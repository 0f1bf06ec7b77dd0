"""Deletes a tenant in phases. `control` has the current phase, and each can be repeated after a crash.

The audit chain is kept. Its name is therefore never reused, which also keeps old grants from working again.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, closing
from functools import partial
from itertools import batched

from gateline.client.operator import access
from gateline.client.operator.change import ControlChange
from gateline.client.operator.oauth import recheck_connections
from gateline.client.operator.session import OperatorSession
from gateline.client.operator.stage_state import StateReplica, has_processed
from gateline.client.operator.tenant_state import TenantFootprint, count_open_entries
from gateline.client.operator.tenants import require_tenant
from gateline.core import ids
from gateline.core.control import DeletionEntry, DeletionPhase
from gateline.core.durations import parse_duration
from gateline.core.erasure import ERASURES_TOPIC, ErasureRequest, create_status, format_status_key
from gateline.core.errors import ConfigError, UnavailableError
from gateline.core.grant_issuance import Duration
from gateline.core.messages import Recheck
from gateline.core.operator_events import TenantDeletedEvent, TenantSuspendedEvent
from gateline.stream.log import Partition
from gateline.stream.topology import StageSpec, load_topology

_POLL_SECONDS = 0.05
_TIMEOUT_MARGIN_SECONDS = 120
_MAX_KEYS_PER_TRANSACTION = 5000
_MAX_LISTED_CALLS = 1000
_SCOPED_KINDS = ("revoked_grants", "closed_grants", "revoked_agents", "revoked_people", "disabled_tools")
"""Their names are `TENANT/...`."""


class TenantDeleter(OperatorSession):
    async def delete_tenant(self, tenant: str, *, timeout: Duration | None = None) -> DeletionEntry:
        """Delete `tenant` for good, except for its audit chain. The stages must be running.

        Raises `UnavailableError` if its calls have not ended within `timeout`. Call it again to continue.
        """
        control = await self.read_control()
        default_timeout = control.deployment["max_tool_timeout"] + _TIMEOUT_MARGIN_SECONDS
        deadline = time.monotonic() + (default_timeout if timeout is None else parse_duration(timeout))
        entry = await self._commit_exclusive_change(partial(_close_tenant, tenant))
        run = _DeletionRun(self, tenant, entry["partition"], deadline)
        if entry["phase"] == "closing":
            await run.wait_for_calls()
            await self._commit_exclusive_change(partial(_retire_credentials, tenant))
            unresolved_calls = await run.purge_state()
            entry = await self._commit_exclusive_change(partial(_record_deletion, tenant, unresolved_calls))
        if entry["phase"] == "recorded":
            await run.wait_for_stages()
            entry = await self._commit_exclusive_change(partial(_remove_entries, tenant))
        if entry["phase"] == "removed":
            await run.purge_state(is_final=True)
            topics = [topic.name for topic in load_topology().get_tenant_topics(tenant)]
            await self._admin.delete_topics([name for name in topics if name != f"audit.{tenant}"])
            entry = await self._commit_exclusive_change(partial(_advance_phase, tenant, "deleted"))
        return entry


class _DeletionRun:
    def __init__(self, operator: OperatorSession, tenant: str, partition: int, deadline: float) -> None:
        self._operator, self._log = operator, operator.log
        self._tenant, self._partition, self._deadline = tenant, partition, deadline
        self._footprint = TenantFootprint(tenant)
        self._stages = [spec for spec in load_topology().stages.values() if spec.trusted]
        self._processed_offsets: dict[Partition, int] = {}
        """Reading a stage's position opens a connection, so it is skipped for an input that has not grown."""

    async def wait_for_calls(self) -> None:
        with ExitStack() as stack:
            replicas = {
                spec.name: stack.enter_context(closing(StateReplica(self._log, spec, self._partition)))
                for spec in self._stages
                if spec.name in ("budget", "policy", "resource", "settlement", "approval")
            }

            async def find_open_calls() -> str | None:
                # Twice, since a call that is between two stages is in the state of neither.
                for _ in range(2):
                    await self.wait_for_stages()
                    for name, replica in replicas.items():
                        await replica.read_changes()
                        if count_open_entries(replica, self._tenant):
                            return f"stage {name} still has open calls"
                return None

            await self._wait_until(find_open_calls)

    async def wait_for_stages(self) -> None:
        """Wait until each stage in turn has processed what is in its input now."""
        for spec in self._stages:
            partitions = [Partition(spec.input, number) for number in await self._list_partitions(spec)]
            for partition, end in zip(partitions, await self._log.fetch_end_offsets(partitions), strict=True):
                await self._wait_until(partial(self._find_unprocessed_input, spec, partition, end))

    async def purge_state(self, *, is_final: bool = False) -> list[str]:
        """Return the calls whose outcome stays unknown. Two stages need their state until the end."""
        await self.wait_for_stages()
        await self._footprint.read_chain(self._log)
        for spec in self._stages:
            for number in (
                await self._list_partitions(spec) if is_final or spec.name not in ("audit", "erasure") else ()
            ):
                with closing(StateReplica(self._log, spec, number)) as replica:
                    await self._wait_until(partial(self._purge_partition, spec, replica))
        return self._footprint.unresolved_calls

    async def _purge_partition(self, spec: StageSpec, replica: StateReplica) -> str | None:
        try:
            await replica.read_changes()
            changes = self._footprint.find_changes(replica)
            for batch in batched(changes.items(), _MAX_KEYS_PER_TRANSACTION, strict=False):
                await replica.write_changes(dict(batch))
        except UnavailableError as error:
            return f"the state of stage {spec.name} could not be written ({error})"
        return None

    async def _find_unprocessed_input(self, spec: StageSpec, partition: Partition, end: int) -> str | None:
        if end > self._processed_offsets.get(partition, 0):
            if not await has_processed(self._log, spec, partition, end):
                return f"stage {spec.name} has not processed its input"
            self._processed_offsets[partition] = end
        return None

    async def _list_partitions(self, spec: StageSpec) -> list[int]:
        """A client may write to any partition."""
        count = (await self._operator.read_control()).deployment["partitions"]
        return list(range(count)) if spec.outside else [self._partition]

    async def _wait_until(self, find_obstacle: Callable[[], Awaitable[str | None]]) -> None:
        while obstacle := await find_obstacle():
            if time.monotonic() >= self._deadline:
                raise UnavailableError(
                    f"tenant {self._tenant!r} is closed but not yet deleted, because {obstacle}: check"
                    f" `gateline status`, then run `gateline tenant delete {self._tenant}` again"
                )
            await asyncio.sleep(_POLL_SECONDS)


def describe_leftover_tenants(change: ControlChange) -> list[str]:
    """Return a warning for each tenant that has left `gateline.toml`, or whose deletion is unfinished."""
    deletions = change.control.deleted_tenants
    return [
        f"tenant {name} is not in gateline.toml but is still served: run `gateline tenant delete {name}`"
        for name in change.list_names("undeclared_tenants")
        if name not in deletions
    ] + [
        f"the deletion of tenant {name} was interrupted: run `gateline tenant delete {name}` again"
        for name, entry in deletions.items()
        if entry["phase"] != "deleted"
    ]


def _close_tenant(tenant: str, change: ControlChange) -> DeletionEntry:
    """From here on, the tenant's grants count as revoked, and executors start none of its calls."""
    if started := change.control.deleted_tenants.get(tenant):
        return started
    tenant_entry = require_tenant(change, tenant)
    is_declared = tenant_entry["own"] is None and tenant not in change.control.undeclared_tenants
    if is_declared or any(
        rule.get("tenant") == tenant for rule in change.control.deployment.get("access", ())
    ):
        raise ConfigError(
            f"gateline.toml still declares tenant {tenant!r}: remove it there and run `gateline apply` first"
        )
    entry = DeletionEntry(phase="closing", time=change.now, partition=tenant_entry["partition"])
    change.put_entry("deleted_tenants", tenant, entry)
    if change.put_entry("suspended", tenant, True):
        change.journal_event([tenant], TenantSuspendedEvent())
    change.send_to_stage("approval", tenant, Recheck(tenant))
    recheck_connections(change, [tenant])
    return entry


def _retire_credentials(tenant: str, change: ControlChange) -> None:
    for credential_id, entry in change.control.credentials.items():
        if entry["tenant"] == tenant:
            access.retire_credential(change, credential_id)


def _record_deletion(tenant: str, unresolved_calls: list[str], change: ControlChange) -> DeletionEntry:
    if change.control.deleted_tenants[tenant]["phase"] == "closing":
        change.journal_event([tenant], TenantDeletedEvent(unresolved=unresolved_calls[:_MAX_LISTED_CALLS]))
        assert change.actor is not None
        request = ErasureRequest(
            ids.generate_id(change.now), tenant, change.now, change.actor, {"tenant": []}, []
        )
        change.send_to_stage("erasure", tenant, request)
        change.publish_json(ERASURES_TOPIC, format_status_key(status := create_status(request)), status)
    return _advance_phase(tenant, "recorded", change, unresolved_count=len(unresolved_calls))


def _remove_entries(tenant: str, change: ControlChange) -> DeletionEntry:
    _retire_credentials(tenant, change)  # Any that were issued since.
    for kind in "tenants", "suspended", "undeclared_tenants", "pseudonym_keys":
        change.put_entry(kind, tenant, None)
    prefixes = dict.fromkeys(_SCOPED_KINDS, f"{tenant}/") | {"rollbacks": f"tenants.{tenant}/"}
    for kind, prefix in prefixes.items():
        for name in change.list_names(kind):
            if name.startswith(prefix):
                change.put_entry(kind, name, None)
    change.put_secret("schema", tenant, None)
    return _advance_phase(tenant, "removed", change)


def _advance_phase(
    tenant: str, phase: DeletionPhase, change: ControlChange, *, unresolved_count: int = 0
) -> DeletionEntry:
    """A concurrent operator may have passed `phase` already."""
    phases, entry = (
        ("closing", "recorded", "removed", "deleted"),
        change.control.deleted_tenants[tenant].copy(),
    )
    if phases.index(entry["phase"]) < phases.index(phase):
        entry["phase"] = phase
        if unresolved_count:
            entry["unresolved_count"] = unresolved_count
        change.put_entry("deleted_tenants", tenant, entry)
    return entry
