"""The operator's API. Each action is recorded in the audit chain of every tenant that it affects."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from gateline.client.credentials import (
    Credential,
    CredentialSource,
    find_credential,
    find_credential_file,
    find_home,
    get_credential_path,
)
from gateline.client.operator import access, deleted_topics, migration, policy_history, policy_rollback
from gateline.client.operator.change import ControlChange
from gateline.client.operator.data_loss import check_data_loss, describe_new_caps
from gateline.client.operator.grant_manager import GrantManager
from gateline.client.operator.meter_names import check_meter_names, get_charged_meters
from gateline.client.operator.plan import ApplyPlan
from gateline.client.operator.sign_in import reconcile_sign_in_credentials
from gateline.client.operator.tenant_deletion import TenantDeleter, describe_leftover_tenants
from gateline.client.operator.tenants import (
    PolicyLoader,
    TenantOverrides,
    describe_unknown_role_holders,
    require_tenant,
)
from gateline.client.operator.tool_manager import ToolManager
from gateline.core.catalog import Catalog
from gateline.core.control import STORED_FORMAT
from gateline.core.erasure import CleanupSchedule, check_deadline
from gateline.core.errors import ConfigError, UnavailableError
from gateline.core.operator_events import (
    TenantResumedEvent,
    TenantSuspendedEvent,
)
from gateline.core.settings import Config, KafkaSettings, OpaSettings, ToolsetSettings
from gateline.stream.admin import ClusterAdmin
from gateline.stream.log import Log
from gateline.stream.topology import load_topology
from gateline.stream.truncation import read_pending_reports

WARNING_PREFIX = "warning: "


class PartialApplyError(UnavailableError):
    """Everything was applied except the toolsets in `causes`, which keep their published tools."""

    def __init__(self, lines: list[str], causes: Mapping[str, str]) -> None:
        super().__init__(
            "\n".join(
                f"toolset {name} is unavailable and keeps its published tools: {cause}"
                for name, cause in causes.items()
            )
        )
        self.lines, self.causes = lines, causes


class Operator(GrantManager, ToolManager, TenantDeleter):
    @classmethod
    def connect(cls, *, credential: CredentialSource = None) -> Self:
        """Create a client for `async with`."""
        home = find_home()
        loaded_credential = find_credential("operator", source=credential)
        saved_path = get_credential_path(home, "operator")
        operator = cls(
            loaded_credential,
            home if saved_path.exists() and Credential.load(saved_path).id == loaded_credential.id else None,
        )
        operator.credential_file = (
            find_credential_file(loaded_credential, credential) or operator.credential_file
        )
        return operator

    @classmethod
    def load_or_create(
        cls,
        home: Path,
        kafka: KafkaSettings,
        opa: OpaSettings | None = None,
        *,
        log: Log | None = None,
        admin: ClusterAdmin | None = None,
    ) -> Self:
        """Return the operator whose credential is in `home`, creating the credential if it is missing.

        The credential file is updated with `kafka` and `opa`.
        """
        credential = access.load_operator_credential(home, kafka, opa)
        credential.save(get_credential_path(home, "operator"))
        return cls(credential, home, log, admin)

    async def apply(
        self,
        config: Config,
        catalogs: Mapping[str, Catalog] | None = None,
        *,
        dry_run: bool = False,
        accept_data_loss: bool = False,
    ) -> list[str]:
        """Reconcile the cluster with the topology and `config`. Returns the changes and warnings.

        Raises `DataLossError` for an edit that discards stored keys or spending, unless `accept_data_loss`.
        Raises `ConfigError` if the stored format must be migrated and workers are running.
        Raises `PartialApplyError`, having applied the rest, if a toolset's server is unavailable.
        """
        if catalogs is None:
            catalogs = {
                name: await _read_catalog(settings, config.root) for name, settings in config.tools.items()
            }
        plan = await ApplyPlan.from_config(config, catalogs, self.credential.opa)
        self._replication = config.replication
        schedule = CleanupSchedule.from_deployment(plan.deployment)
        plan.deployment["broker_delay"] = check_deadline(schedule, await self._admin.fetch_cleanup_delays())
        await self._refresh_control()
        if migration.is_migration_required(self._tables.control):
            plan = replace(plan, stored_toolsets=await migration.list_stored_toolsets(self._admin))
            if not dry_run:
                await migration.require_stopped_workers(self._admin, plan.stored_toolsets)

        missing_topics = deleted_topics.list_deleted_topics(
            self._tables.control, await self._admin.list_topics()
        )

        def build_change(change: ControlChange) -> ControlChange:
            self._resolve_grant_key(change.control)
            plan.populate_change(change, self.credential, self.home)
            deleted_topics.record_recreated_topics(change, missing_topics)
            warnings = (
                change.warnings
                + plan.warnings
                + plan.check_meters(change)
                + describe_new_caps(change)
                + describe_unknown_role_holders(change)
                + describe_leftover_tenants(change)
            )
            change.report_lines += [WARNING_PREFIX + warning for warning in warnings]
            change.needs_credential_refresh = True
            return change

        async def complete_change(change: ControlChange) -> None:
            if not accept_data_loss:
                await check_data_loss(change, self.log)
            if migration.is_migration_required(change.control):
                # Remove the earlier version's permissions first, so that its workers cannot write any more.
                existing_principals = [principal for principal in change.principals if not principal.password]
                change.report_lines += await self._admin.ensure_principals(existing_principals, dry_run=False)
                await migration.migrate_open_calls(
                    change, self.log, self._exclusive_writer, plan.stored_toolsets
                )
            await change.reconcile_toolset_topics(self.log)
            await deleted_topics.fence_audit_stage(self.log, missing_topics, change.control)

        # Topics are created outside the transaction, so validate the change before creating them.
        await self._refresh_control()
        change = build_change(self._begin_change())
        if not accept_data_loss:
            await check_data_loss(change, self.log)
        partitions = max(config.partitions, await self.log.fetch_partition_count("proposals"))
        toolsets = [*catalogs, *change.get_entry("settings", "deployment").get("removed_toolsets", ())]
        # The settlement stage reads every partition of a removed toolset's outcomes too.
        topics = load_topology().get_shared_topics(toolsets, partitions, schedule)
        lines = await self._admin.ensure_topics(topics, dry_run=dry_run)
        lines += [WARNING_PREFIX + deleted_topics.describe_deleted_topic(topic) for topic in missing_topics]
        if dry_run:
            if migration.is_migration_required(change.control):
                lines.append(f"stored format: migrate to {STORED_FORMAT}, once every worker is stopped")
            await self._provision_resources(change, dry_run=True)
        else:
            await self._register_toolset_topics(toolsets)
            change = await self._commit_exclusive_change(build_change, complete_change)
        if await read_pending_reports(self.log, change.control.generation):
            warning = "the log has lost records, so calls are refused: run `gateline recover`"
            change.report_lines.append(WARNING_PREFIX + warning)
        if plan.unavailable_toolsets:
            raise PartialApplyError(lines + change.report_lines, plan.unavailable_toolsets)
        return lines + change.report_lines

    async def list_policy_history(self, tenant: str | None = None) -> list[policy_history.PolicyRevision]:
        """Return every change of policy, or those that affected `tenant`, newest first."""
        control = await self.read_control()
        if tenant is not None:
            require_tenant(self._begin_change(), tenant)
        return policy_history.list_revisions(control, tenant)

    async def roll_back_policy(self, hash_prefix: str, *, tenant: str | None = None) -> list[str]:
        """Restore an earlier policy of the deployment, or of `tenant`. Returns the changes and warnings.

        From then on `apply` skips the policy that this replaces, with a warning.
        """
        bundle = policy_rollback.find_bundle(await self.read_control(), hash_prefix)
        await PolicyLoader(Path.cwd(), self.credential.opa).check_bundle(bundle)

        def populate_change(change: ControlChange) -> list[str]:
            policy_rollback.roll_back_policy(change, bundle.version, tenant)
            return change.report_lines + [WARNING_PREFIX + warning for warning in change.warnings]

        return await self._commit_exclusive_change(populate_change)

    async def list_tenants(self) -> list[dict[str, Any]]:
        """Return the settings and status of each tenant, sorted by name."""
        control = await self.read_control()
        approvers: defaultdict[str, set[str]] = defaultdict(set)
        for approver in control.approvers.values():
            approvers[approver["tenant"]].add(approver["name"])
        return [
            {
                "name": name,
                "suspended": name in control.suspended,
                "approvers": sorted(approvers[name]),
                "roles": entry.get("roles", {}),
                "policy_data": entry.get("policy_data", {}),
                "caps": entry["caps"],
                "quota": entry["quota"],
                "partition": entry["partition"],
                "policy": policy["bundle"] if (policy := control.get_policy(name)) else None,
            }
            for name, entry in sorted(control.tenants.items())
        ]

    async def create_tenant(self, tenant: str, **settings: Any) -> Credential:
        """Create a tenant and return its harness credential. `settings` is a `[tenants.NAME]` table."""
        overrides = await self._parse_overrides(settings)

        def populate_change(change: ControlChange) -> Credential:
            if change.get_entry("tenants", tenant):
                raise ConfigError(f"tenant {tenant!r} exists already")
            check_meter_names("caps", overrides.rules.get("caps", ()), get_charged_meters(change))
            overrides.apply_to_tenant(change, tenant)
            for name in (
                change.control.deployment["default_approvers"]
                if overrides.approvers is None
                else overrides.approvers
            ):
                access.issue_credential(change, self.credential, "approver", tenant, name)
            access.issue_credential(change, self.credential, "auditor", tenant, "auditor")
            reconcile_sign_in_credentials(change, self.credential, [tenant])
            return access.issue_credential(change, self.credential, "harness", tenant, "harness")

        return await self._commit_exclusive_change(populate_change)

    async def update_tenant(
        self, tenant: str, *, accept_data_loss: bool = False, **settings: Any
    ) -> list[str]:
        """Set keys of the tenant's table. For a tenant in `gateline.toml`, the next `apply` reverts this.

        Returns warnings. Raises `DataLossError` if the edit discards spending, unless `accept_data_loss`.
        """
        if "approvers" in settings:
            raise ConfigError("change approvers with add_approver and remove_approver")
        overrides = await self._parse_overrides(settings)

        def populate_change(change: ControlChange) -> list[str]:
            require_tenant(change, tenant)
            warnings = check_meter_names("caps", overrides.rules.get("caps", ()), get_charged_meters(change))
            overrides.apply_to_tenant(change, tenant)
            credential_ids = [
                credential_id
                for (_, owner, _), holder_ids in access.group_credentials_by_holder(change).items()
                if owner == tenant
                for credential_id in holder_ids
            ]
            change.principals += [
                access.build_principal(change, credential_id) for credential_id in credential_ids
            ]
            return change.warnings + warnings + describe_new_caps(change)

        return await self._commit_exclusive_change(
            populate_change, None if accept_data_loss else partial(check_data_loss, log=self.log)
        )

    async def suspend_tenant(self, tenant: str) -> None:
        """Prevent the tenant's calls from starting until `resume_tenant`."""
        await self._set_suspended(tenant, True)

    async def resume_tenant(self, tenant: str) -> None:
        await self._set_suspended(tenant, None)

    async def _set_suspended(self, tenant: str, suspended: bool | None) -> None:
        def populate_change(change: ControlChange) -> None:
            require_tenant(change, tenant)
            if not suspended and tenant in change.control.deleted_tenants:
                raise ConfigError(f"tenant {tenant!r} is being deleted, which cannot be undone")
            if change.put_entry("suspended", tenant, suspended):
                change.journal_event([tenant], TenantSuspendedEvent() if suspended else TenantResumedEvent())

        await self._commit_exclusive_change(populate_change)

    async def _parse_overrides(self, settings: Mapping[str, Any]) -> TenantOverrides:
        root = self.home.parent if self.home else Path.cwd()
        return await TenantOverrides.from_table(
            settings, await self.read_control(), root, self.credential.opa
        )


async def _read_catalog(settings: ToolsetSettings, root: Path) -> Catalog:
    # Imported lazily, because only `apply` loads tool code.
    from gateline.tools import load_toolset

    try:
        return await load_toolset(settings, root).load_catalog()
    except UnavailableError as error:
        return Catalog([], unavailable_cause=str(error))
