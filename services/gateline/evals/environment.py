"""An in-memory deployment with the project's tenants, profiles and policy and stub tools, reset per trial."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from gateline.agent import Memory
from gateline.client.approver import Approver
from gateline.core.catalog import Catalog, ToolSpec
from gateline.core.errors import ConfigError
from gateline.core.roles import reassign_roles
from gateline.core.settings import Config, TenantSettings, ToolsetSettings
from gateline.evals import probes
from gateline.evals.stub_toolset import StubToolset
from gateline.evals.suite import APPROVERS
from gateline.stream.log import Partition
from gateline.stream.topology import load_topology
from gateline.testing import Sandbox
from gateline.testing.deployment import Replica

_TOOLSET = "stand-ins"
_WEEK = timedelta(weeks=1)
_REFERENCE_WEDNESDAY = datetime(2025, 1, 1, 15, tzinfo=UTC)
_RESETTABLE_STAGES = ("budget", "idempotency", "approval")
_ISOLATED_STAGES = (*_RESETTABLE_STAGES, "grant", "executor")


class EvalEnvironment(Sandbox):
    """Each trial starts on a Wednesday at 15:00 UTC, so that time-dependent policies are deterministic."""

    def __init__(self, project: Config, catalogs: Mapping[str, Catalog]) -> None:
        self.project_tools: dict[str, ToolSpec] = {
            tool.name: tool
            for catalog in catalogs.values()
            for tool in catalog.tools
            if tool.timeout <= project.max_tool_timeout
        }
        self.project_tenants = dict(project.tenants) or {"default": project.tenant_defaults}
        if reserved_names := [
            *(name for name in self.project_tools if name.startswith(probes.PREFIX)),
            *(name for name in self.project_tenants if name in probes.TENANTS),
        ]:
            raise ConfigError(
                f"the name {reserved_names[0]!r} is reserved for an eval probe: rename the tool or tenant"
            )
        tenants = {
            name: self._resolve_tenant_policy(settings, project)
            for name, settings in self.project_tenants.items()
        }
        config = Config(
            project.root,
            tools={_TOOLSET: ToolsetSettings()},
            tenants={
                name: replace(settings, approvers=APPROVERS, roles=reassign_roles(settings.roles, APPROVERS))
                for name, settings in (tenants | probes.TENANTS).items()
            },
            profiles=project.profiles,
            approvals_expire=project.approvals_expire,
            max_tool_timeout=max(project.max_tool_timeout, Config.max_tool_timeout),
        )
        self.stub_toolset = StubToolset(self.project_tools.values())
        self._trial_start_time = _REFERENCE_WEDNESDAY + _WEEK * (
            (datetime.now(UTC) - _REFERENCE_WEDNESDAY) // _WEEK
        )
        super().__init__({_TOOLSET: self.stub_toolset}, config=config, now=self._trial_start_time)
        self.example_resource: dict[str, Any] = {}
        self.undo_callbacks: list[Callable[[], Awaitable[object]]] = []
        self._replica_by_stage: dict[str, Replica] = {}
        self._memories: dict[str, Memory] = {}

    def _resolve_tenant_policy(self, tenant: TenantSettings, project: Config) -> TenantSettings:
        if (policy := tenant.policy or project.policy) is None:
            return tenant
        # Exempt the probes that inject the attacker's text from the project's policy.
        checked_reads = list(self.project_tools) if policy.check_reads is True else policy.check_reads
        # Use a long timeout, so that a slow machine is not mistaken for a policy denial.
        return replace(
            tenant, policy=replace(policy, check_reads=checked_reads, timeout=max(policy.timeout, 30))
        )

    async def start_replica(
        self, *stages: str, cache: Path | None = None, instance: str | None = None
    ) -> Replica:
        """Start `stages`, or all stages. Each stage that a trial may stop runs in its own replica."""
        if stages:
            self._replica_by_stage[stages[0]] = await super().start_replica(*stages)
            return self._replica_by_stage[stages[0]]
        for name in _ISOLATED_STAGES:
            await self.start_replica(name)
        stage_instances = load_topology().get_stage_instances([_TOOLSET]).values()
        return await super().start_replica(
            *(
                stage_instance.name
                for stage_instance in stage_instances
                if stage_instance.name not in _ISOLATED_STAGES
            )
        )

    async def crash_stage(self, stage: str) -> None:
        self.replicas.remove(replica := self._replica_by_stage.pop(stage))
        await replica.crash_stages()

    def count_input_records(self, stage: str) -> int:
        """Return the number of records in the input partition of `stage`."""
        return len(
            self.log.get_partition(
                Partition(load_topology().stages[stage].input.format(toolset=_TOOLSET))
            ).records
        )

    async def reset_state(self) -> None:
        """Clear all idempotency keys, meters and parked calls, and undo the trial's operator actions."""
        while self.undo_callbacks:
            await self.undo_callbacks.pop()()
        self.stub_toolset.reset_state()
        await asyncio.gather(*map(self.crash_stage, _RESETTABLE_STAGES))
        for stage_instance in map(
            load_topology().get_stage_instances([_TOOLSET]).__getitem__, _RESETTABLE_STAGES
        ):
            partitions = [Partition(stage_instance.input), Partition(stage_instance.state_topic)]
            for partition, end_offset in zip(
                partitions, await self.log.fetch_end_offsets(partitions), strict=True
            ):
                await self.log.delete_records(partition, end_offset)
        if (elapsed := (self.now - self._trial_start_time) % _WEEK) > timedelta(minutes=20):
            self.log.advance_clock((_WEEK - elapsed) // timedelta(milliseconds=1))
        await asyncio.gather(*map(self.start_replica, _RESETTABLE_STAGES))

    async def open_memory(self, tenant: str) -> Memory:
        if tenant not in self._memories:
            self._memories[tenant] = await self._exit_stack.enter_async_context(Memory(self.log, tenant))
        return self._memories[tenant]

    async def remove_approver(self, tenant: str, name: str) -> None:
        """Remove the approver `name` until the next reset. Their client stays open, with the revoked key."""

        async def reinstate_approver() -> None:
            await self.operator.add_approver(tenant, name)
            del self._clients[Approver, tenant, name]

        await self.approver(name, tenant)
        await self.operator.remove_approver(tenant, name)
        self.undo_callbacks.append(reinstate_approver)
