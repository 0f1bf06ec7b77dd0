"""Computes the changes that reconcile a cluster with the topology and `gateline.toml`."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from gateline.client.credentials import Credential, get_credential_path
from gateline.client.operator import access, policy_history
from gateline.client.operator.change import ControlChange
from gateline.client.operator.differences import diff_tools
from gateline.client.operator.meter_names import check_meter_names, get_charged_meters
from gateline.client.operator.oauth import build_oauth_entries, reconcile_oauth_stage
from gateline.client.operator.sign_in import reconcile_sign_in_credentials
from gateline.client.operator.tenants import (
    PolicyLoader,
    apply_overrides,
    put_deployment,
    put_tenant,
    record_policy,
    validate_check_reads,
)
from gateline.core import tokens
from gateline.core.catalog import Catalog, SideEffect, ToolSpec
from gateline.core.control import STORED_FORMAT, DeploymentEntry, ProfileEntry, TenantRules
from gateline.core.erasure import DEFAULT_DEADLINE_MS, CleanupSchedule
from gateline.core.errors import ConfigError, CredentialError
from gateline.core.limits import MAX_RECORD_BYTES
from gateline.core.operator_events import ToolsChangedEvent
from gateline.core.settings import Config, OpaSettings, Profile
from gateline.core.topic_limits import get_max_record_bytes
from gateline.stream.topology import load_topology

# Identified by the configuration, because a catalog is produced by the toolset's own code.
_MEMORY_TOOLSET_SOURCES = {
    f"gateline.{module}:memory_tools" for module in ("agent", "agent.memory", "agent.memory.tools")
}


@dataclass(frozen=True)
class ApplyPlan:
    """The desired state, loaded and validated before anything is changed."""

    config: Config
    deployment: DeploymentEntry
    tenants: dict[str, TenantRules]
    tools: dict[str, ToolSpec]
    withheld: dict[str, str]
    policy_loader: PolicyLoader
    unavailable_toolsets: dict[str, str]
    """The error of each toolset that could not list its tools. Its published tools are retained."""
    warnings: list[str]
    stored_toolsets: Sequence[str] = ()
    """The toolsets that have topics, including removed ones that `control` does not list."""

    @classmethod
    async def from_config(
        cls, config: Config, catalogs: Mapping[str, Catalog], opa: OpaSettings | None
    ) -> Self:
        policy_loader = PolicyLoader(config.root, opa)
        deployment = DeploymentEntry(
            partitions=config.partitions,
            replication=config.replication,
            toolsets=list(catalogs),
            policy=await policy_loader.load_entry(config.policy),
            approvals_expire=round(config.approvals_expire * 1000),
            max_tool_timeout=config.max_tool_timeout,
            tenant_defaults=await policy_loader.load_tenant_rules(config.tenant_defaults),
            default_approvers=config.tenant_defaults.approvers,
            profiles={name: _build_profile_entry(profile) for name, profile in config.profiles.items()},
        )
        if config.identity:
            deployment["access"] = config.identity.access
        if oauth_entries := build_oauth_entries(config):
            deployment["oauth"] = oauth_entries
        if (deadline := round(config.erasure_deadline * 1000)) != DEFAULT_DEADLINE_MS:
            deployment["erasure_deadline"] = deadline
        if config.kafka and (size := get_max_record_bytes(config.kafka.topic_limits)) < MAX_RECORD_BYTES:
            deployment["max_record_bytes"] = size
        if (memory_toolset := find_memory_toolset(config)) and memory_toolset in catalogs:
            deployment["memory_toolset"] = memory_toolset
        tenants = {
            name: await policy_loader.load_tenant_rules(settings) for name, settings in config.tenants.items()
        }
        tools, withheld = _merge_catalogs(catalogs, config.max_tool_timeout)
        unavailable = {
            name: catalog.unavailable_cause for name, catalog in catalogs.items() if catalog.unavailable_cause
        }
        for settings in (
            config.policy,
            *(tenant.policy for tenant in (config.tenant_defaults, *config.tenants.values())),
        ):
            # An unknown name may belong to an unavailable toolset, which fails the command anyway.
            if settings and not unavailable:
                validate_check_reads(settings.check_reads, {*tools, *withheld})
        warnings = [warning for catalog in catalogs.values() for warning in catalog.warnings]
        return cls(config, deployment, tenants, tools, withheld, policy_loader, unavailable, warnings)

    def populate_change(self, change: ControlChange, operator: Credential, home: Path | None) -> None:
        """Add the differences from the desired state to `change`. New credentials will be saved in `home`."""
        previous_deployment = change.get_entry("settings", "deployment")
        self.policy_loader.publish_bundles(change, self.deployment)
        # The partition count never decreases, because a tenant must stay on the partition with its state.
        partitions = max(
            self.deployment["partitions"], previous_deployment["partitions"] if previous_deployment else 0
        )
        deployment = self.deployment | {"partitions": partitions}
        if generation := change.control.generation:
            deployment["generation"] = generation
        previous_toolsets = (
            {*previous_deployment["toolsets"], *previous_deployment.get("removed_toolsets", ())}
            if previous_deployment
            else set()
        )
        if removed := previous_toolsets.union(self.stored_toolsets).difference(deployment["toolsets"]):
            deployment["removed_toolsets"] = sorted(removed)
        put_deployment(change, policy_history.keep_shared_rollbacks(change, deployment))
        change.put_entry("versions", "format", STORED_FORMAT)
        is_fresh_checkout = self._is_fresh_checkout(change, operator)
        if not is_fresh_checkout:
            access.add_grant_key(change, operator.key or "")
        if not change.list_names("head_keys"):
            access.add_head_key(change)
        self._put_tenants(change)
        reconcile_oauth_stage(change)
        policy_history.record_revision(change, "apply")
        self._put_tools(change)
        for name in sorted(change.control.unmigrated_revocations):
            change.put_entry("revoked_agents", name, change.control.revoked_agents[name], force=True)
        self._put_credentials(change, operator, home or self.config.data_directory)
        reconcile_sign_in_credentials(change, operator, change.list_names("tenants"))
        if change.issued_credentials and previous_deployment and (is_fresh_checkout or home is None):
            holders = ", ".join(
                f"{credential.role} of {credential.tenant or credential.name}"
                for credential in change.issued_credentials
            )
            operator_path = get_credential_path(home or self.config.data_directory, "operator")
            raise CredentialError(
                f"nothing was changed: new credentials ({holders}) must be saved beside the deployment's"
                f" own, and {operator_path} is missing or is not this deployment's."
                " Restore that file and keep its directory, or run `gateline keys rotate grant`"
                " to operate from this directory from now on"
            )

    def check_meters(self, change: ControlChange) -> list[str]:
        """Raises `ConfigError` for a misspelt meter. Returns a warning for each other unused one."""
        default_caps = self.config.tenant_defaults.caps
        limits: dict[str, Iterable[str]] = {"tenant_defaults.caps": default_caps}
        for name, tenant in self.config.tenants.items():
            limits[f"tenants.{name}.caps"] = [meter for meter in tenant.caps if meter not in default_caps]
        limits |= {
            f"profiles.{name}.budget": profile.budget for name, profile in self.config.profiles.items()
        }
        charged = get_charged_meters(change)
        # Caps set at run time cannot be edited while `up` refuses to start, so only new meters are compared.
        if new_meters := charged - get_charged_meters(ControlChange(change.control, change.now)):
            for name in change.control.tenants.keys() - self.tenants.keys():
                caps = change.get_entry("tenants", name)["caps"]
                check_meter_names(f"tenant {name}'s caps", caps.keys() - charged, new_meters)
        return [
            line for setting, meters in limits.items() for line in check_meter_names(setting, meters, charged)
        ]

    def _is_fresh_checkout(self, change: ControlChange, operator: Credential) -> bool:
        """Return whether `operator` is newly generated although the deployment has one, as happens in CI.

        Never true with the embedded broker, whose data is in the same directory as the credential.
        """
        key_id, control = tokens.compute_key_id(tokens.derive_public_key(operator.key or "")), change.control
        is_known = key_id in control.grant_keys or key_id in control.retired_keys
        return bool(self.config.kafka and control.grant_keys) and not is_known

    def _put_tenants(self, change: ControlChange) -> None:
        deployment = change.get_entry("settings", "deployment")
        for name in change.control.tenants:
            change.topics += load_topology().get_tenant_topics(
                name, CleanupSchedule.from_deployment(deployment)
            )
            access.ensure_pseudonym_key(change, name)
            is_undeclared = name not in self.tenants and change.get_entry("tenants", name)["own"] is None
            change.put_entry("undeclared_tenants", name, is_undeclared or None)
            if (
                name not in self.tenants
                and (overrides := change.get_entry("tenants", name)["own"]) is not None
            ):
                put_tenant(
                    change,
                    name,
                    apply_overrides(deployment["tenant_defaults"], overrides, deployment),
                    overrides,
                )
        for name, rules in self.tenants.items():
            put_tenant(change, name, rules, None)
        for name in change.list_names("tenants"):
            record_policy(change, name)

    def _put_tools(self, change: ControlChange) -> None:
        published, removed = change.control.tools, change.control.removed_tools
        tools = {
            name: _inherit_stored_fields(tool, published.get(name) or removed.get(name))
            for name, tool in self.tools.items()
        }
        tools |= self._get_retained_tools(change)
        changed = [name for name in published | tools if change.put_entry("tools", name, tools.get(name))]
        for name in changed:
            change.put_entry("removed_tools", name, None if name in tools else published[name])
        differences = [
            difference
            for name in changed
            for difference in diff_tools(name, published.get(name), tools.get(name))
        ]
        change.report_differences(differences)
        withheld = self.withheld
        if self.unavailable_toolsets:
            # `withheld` entries have no toolset field, so any of them may belong to an unavailable one.
            withheld = {
                name: cause for name, cause in change.control.withheld.items() if name not in tools
            } | withheld
        for name in change.control.withheld | withheld:
            change.put_entry("withheld", name, withheld.get(name))
        change.report_lines += [f"tool {name}: WITHHELD: {cause}" for name, cause in self.withheld.items()]
        if changed:
            listing = "\n".join(f"{name} {tool.digest}" for name, tool in sorted(tools.items()))
            change.journal_event(
                change.list_names("tenants"),
                ToolsChangedEvent(catalog=hashlib.sha256(listing.encode()).hexdigest()),
                differences,
            )

    def _get_retained_tools(self, change: ControlChange) -> dict[str, ToolSpec]:
        retained = {
            name: tool
            for name, tool in change.control.tools.items()
            if tool.toolset in self.unavailable_toolsets
        }
        for name in retained.keys() & self.tools.keys():
            toolsets = f"{retained[name].toolset} and {self.tools[name].toolset}"
            raise ConfigError(f"toolsets {toolsets} both have a tool {name!r}")
        return retained

    def _put_credentials(self, change: ControlChange, operator: Credential, home: Path) -> None:
        required_holders: list[tuple[str, str | None, str]] = [
            ("stage", None, stage_instance)
            for stage_instance in load_topology().get_stage_principals(self.deployment["toolsets"])
        ]
        for owner, settings in self.config.tenants.items():
            required_holders += [("harness", owner, "harness"), ("auditor", owner, "auditor")]
            required_holders += [("approver", owner, name) for name in settings.approvers]
        ids_by_holder, required_holder_set = access.group_credentials_by_holder(change), set(required_holders)
        for holder, credential_ids in ids_by_holder.items():
            role, tenant, _ = holder
            declared = any(
                change.get_entry("credentials", credential_id)["declared"] for credential_id in credential_ids
            )
            is_config_managed = role == "stage" or (
                role == "approver" and declared and tenant in self.config.tenants
            )
            for credential_id in credential_ids:
                if is_config_managed and holder not in required_holder_set:
                    access.retire_credential(change, credential_id)
                else:
                    change.principals.append(access.build_principal(change, credential_id))
        for holder in required_holders:
            # Other credential files may have been moved to their holders, but embedded stages load theirs
            # from `home`.
            is_file_missing = (
                holder[0] == "stage"
                and not self.config.kafka
                and not get_credential_path(home, *holder).exists()
            )
            if holder not in ids_by_holder or is_file_missing:
                access.issue_credential(change, operator, *holder, declared=True)


def find_memory_toolset(config: Config) -> str | None:
    names = [name for name, toolset in config.tools.items() if toolset.source in _MEMORY_TOOLSET_SOURCES]
    return names[-1] if names else None


def _inherit_stored_fields(tool: ToolSpec, previous: ToolSpec | None) -> ToolSpec:
    """Copy from `previous` what stored records depend on: the key's argument order and the legacy digest."""
    if previous is None:
        return tool
    if isinstance(tool.key, list) and isinstance(previous.key, list) and {*tool.key} == {*previous.key}:
        tool = replace(tool, key=previous.key)
    legacy_digest = previous.legacy_digest or previous.literal_digest
    # The first release published no annotated schema.
    comparable = tool if previous.annotated_schema else replace(tool, annotated_schema=None)
    if comparable.digest == previous.digest and legacy_digest != tool.literal_digest:
        return replace(tool, legacy_digest=legacy_digest)
    return tool


def _merge_catalogs(
    catalogs: Mapping[str, Catalog], max_timeout: float
) -> tuple[dict[str, ToolSpec], dict[str, str]]:
    tools: dict[str, ToolSpec] = {}
    withheld: dict[str, str] = {}
    for toolset, catalog in catalogs.items():
        withheld |= catalog.withheld
        for tool in catalog.tools:
            if tool.name in tools:
                raise ConfigError(
                    f"toolsets {tools[tool.name].toolset} and {toolset} both have a tool {tool.name!r}"
                )
            if tool.timeout > max_timeout:
                withheld[tool.name] = (
                    f"its timeout of {tool.timeout:g} s is over limits.max_tool_timeout ({max_timeout:g} s)"
                )
            else:
                tools[tool.name] = replace(tool, toolset=toolset)
    return tools, withheld


def _build_profile_entry(profile: Profile) -> ProfileEntry:
    ceiling = SideEffect(profile.ceiling) if profile.ceiling else None
    entry = ProfileEntry(
        capabilities=profile.capabilities, ceiling=ceiling, budget=profile.budget, ttl=profile.ttl
    )
    if profile.approval_ttl:
        entry["approval_ttl"] = profile.approval_ttl
    return entry
