"""Builds the control entries for tenants and their caps, policies and quotas."""

import math
import secrets
from collections import Counter
from collections.abc import Container, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self, cast

import orjson
from msgspec import UNSET

from gateline.client.operator import access, policy_history
from gateline.client.operator.cap_edits import assign_cap_slots
from gateline.client.operator.change import ControlChange
from gateline.client.operator.differences import (
    diff_policies,
    diff_settings,
    diff_tenant_defaults,
    diff_tenant_rules,
)
from gateline.client.operator.disabled_tools import journal_disabled_tools
from gateline.config import parse_tenant
from gateline.core.caps import CapEntry, Caps, to_cap_list
from gateline.core.control import (
    Control,
    DeploymentEntry,
    PolicyEntry,
    RuleOverrides,
    TenantEntry,
    TenantRules,
)
from gateline.core.erasure import CleanupSchedule
from gateline.core.errors import ConfigError, NotFoundError
from gateline.core.limits import MAX_RECORD_BYTES
from gateline.core.names import check_name
from gateline.core.operator_events import (
    PolicyChangedEvent,
    SettingsChangedEvent,
    TenantChangedEvent,
    TenantCreatedEvent,
)
from gateline.core.policy import PolicyBundle
from gateline.core.secret_entries import DigestSecret
from gateline.core.settings import Cap, OpaSettings, PolicySettings, TenantSettings
from gateline.stream.topology import load_topology

_RECORD_OVERHEAD_BYTES = 2**16


class PolicyLoader:
    """Loads and validates policies. An invalid policy raises, so the published one stays active."""

    def __init__(self, root: Path, opa: OpaSettings | None) -> None:
        self._root, self._opa = root, opa
        self._validated_bundles: dict[str, PolicyBundle] = {}

    async def load_entry(self, settings: PolicySettings | None) -> PolicyEntry | None:
        if settings is None:
            return None
        # Imported lazily, because most operator actions need no policy engine.
        from gateline.engines import read_bundle

        bundle = read_bundle(settings, self._root)
        await self.check_bundle(bundle)
        return _build_policy_entry(bundle.version, settings)

    async def load_tenant_rules(self, settings: TenantSettings) -> TenantRules:
        caps: Caps = {
            meter: [_build_cap_entry(cap) for cap in to_cap_list(entry)]
            for meter, entry in settings.caps.items()
        }
        policy = await self.load_entry(settings.policy)
        rules = TenantRules(caps=assign_cap_slots(caps, {}), policy=policy, quota=settings.quota)
        if settings.retention:
            rules["retention"] = math.ceil(settings.retention * 1000)
        return _add_optional_rules(rules, settings.roles, settings.policy_data)

    async def check_bundle(self, bundle: PolicyBundle) -> None:
        from gateline.engines import PolicyEngines

        if bundle.version not in self._validated_bundles:
            async with aclosing(PolicyEngines(opa=self._opa, root=self._root)) as engines:
                await engines.check_bundle(bundle)
            self._validated_bundles[bundle.version] = bundle

    def publish_bundles(self, change: ControlChange, deployment: DeploymentEntry) -> None:
        """Raises `ConfigError` if a bundle does not fit one record. JSON escapes can double its size."""
        max_size = deployment.get("max_record_bytes", MAX_RECORD_BYTES) - _RECORD_OVERHEAD_BYTES
        for version, bundle in self._validated_bundles.items():
            if (size := len(orjson.dumps(bundle.to_json()))) > max_size:
                raise ConfigError(
                    f"the policy with {min(bundle.files)} is {size} bytes as JSON, and with this cluster's"
                    f" max.message.bytes it must be at most {max_size}"
                )
            change.put_entry("bundles", version, bundle)


def _build_cap_entry(cap: Cap) -> CapEntry:
    per = cap.per if isinstance(cap.per, str) else round(cap.per * 1000)
    return CapEntry(max=cap.max, per=per, tz=cap.tz, by=cap.by)


def _add_optional_rules(
    rules: TenantRules, roles: dict[str, list[str]], policy_data: dict[str, Any]
) -> TenantRules:
    """Empty ones are omitted, so that an entry of an earlier release compares as unchanged."""
    if roles:
        rules["roles"] = roles
    if policy_data:
        rules["policy_data"] = policy_data
    return rules


def apply_overrides(base: TenantRules, overrides: RuleOverrides, deployment: DeploymentEntry) -> TenantRules:
    """Merge `overrides` into `base` as `gateline.toml` does: caps by meter, and other tables by key."""
    policy = base["policy"]
    if "policy" in overrides:
        merged: PolicyEntry = {
            **(policy or deployment["policy"] or _build_policy_entry("", PolicySettings())),
            **overrides["policy"],
        }
        policy = merged if merged["bundle"] else None
    rules: TenantRules = {
        "caps": base["caps"] | overrides.get("caps", {}),
        "policy": policy,
        "quota": overrides.get("quota", base["quota"]),
    }
    if retention := overrides.get("retention", base.get("retention")):
        rules["retention"] = retention
    return _add_optional_rules(
        rules,
        base.get("roles", {}) | overrides.get("roles", {}),
        base.get("policy_data", {}) | overrides.get("policy_data", {}),
    )


def validate_check_reads(check_reads: list[str] | bool, tools: Container[str]) -> None:
    if (
        unknown := []
        if isinstance(check_reads, bool)
        else [name for name in check_reads if name not in tools]
    ):
        raise ConfigError(f"policy.check_reads: there is no tool {unknown[0]!r}, so it would go unchecked")


@dataclass(frozen=True)
class TenantOverrides:
    """The settings made for one tenant at run time. All others are inherited from the deployment."""

    rules: RuleOverrides
    approvers: list[str] | None
    policy_loader: PolicyLoader

    @classmethod
    async def from_table(
        cls, table: Mapping[str, Any], control: Control, root: Path, opa: OpaSettings | None
    ) -> Self:
        if keys := sorted({"notification_urls", "notification_urls_env"} & table.keys()):
            raise ConfigError(f"{keys[0]}: set it in gateline.toml, because no topic may hold the URLs")
        base = control.deployment["tenant_defaults"]["policy"] or control.deployment["policy"]
        policy_keys = table["policy"].keys() if isinstance(table.get("policy"), Mapping) else set()
        has_rules = base is None or "engine" in policy_keys or "path" in policy_keys
        # The deployment's policy is stored in the log, so its directory may not exist on this machine.
        policy_defaults = base and PolicySettings(
            control.bundles[base["bundle"]].engine, None if has_rules else root
        )
        parsed, policy_loader = (
            parse_tenant(table, TenantSettings(), root, policy_defaults),
            PolicyLoader(root, opa),
        )
        loaded_rules = await policy_loader.load_tenant_rules(
            parsed if has_rules else replace(parsed, policy=None)
        )
        rules: dict[str, Any] = {
            name: rule
            for name, rule in {"roles": {}, "policy_data": {}, **loaded_rules}.items()
            if name in table
        }
        if parsed.policy:
            validate_check_reads(parsed.policy.check_reads, {*control.tools, *control.withheld})
            entry = loaded_rules["policy"] or _build_policy_entry("", parsed.policy)
            rules["policy"] = {
                key: value
                for key, value in entry.items()
                if key in policy_keys or (key == "bundle" and has_rules)
            }
        return cls(
            cast(RuleOverrides, rules), parsed.approvers if "approvers" in table else None, policy_loader
        )

    def apply_to_tenant(self, change: ControlChange, tenant: str) -> None:
        deployment, previous_entry = change.control.deployment, change.get_entry("tenants", tenant)
        self.policy_loader.publish_bundles(change, change.control.deployment)
        if previous_entry and previous_entry["own"] is None:
            put_tenant(change, tenant, apply_overrides(previous_entry, self.rules, deployment), None)
        else:
            previous_overrides: RuleOverrides = previous_entry["own"] if previous_entry else {}
            overrides = previous_overrides | self.rules
            if self.rules.get("policy"):
                # Merge by key, so that changing `timeout` does not drop the tenant's policy bundle.
                overrides["policy"] = previous_overrides.get("policy", {}) | self.rules["policy"]
            put_tenant(
                change,
                tenant,
                apply_overrides(deployment["tenant_defaults"], overrides, deployment),
                overrides,
            )
        record_policy(change, tenant)
        policy_history.record_revision(change, "update")


def _build_policy_entry(bundle: str, settings: PolicySettings) -> PolicyEntry:
    return PolicyEntry(
        bundle=bundle,
        require_context=settings.require_context,
        check_reads=settings.check_reads,
        timeout=settings.timeout,
    )


def describe_unknown_role_holders(change: ControlChange) -> list[str]:
    """Return a warning for each holder of a role who is not an approver. One can be added at run time."""
    entries = (change.get_entry("approvers", signer) for signer in change.list_names("approvers"))
    approvers = {(entry["tenant"], entry["name"].lower()) for entry in entries}
    return [
        f"tenant {tenant}: {name} holds the role {role} but is not an approver, and so does not count"
        for tenant in change.list_names("tenants")
        for role, holders in change.get_entry("tenants", tenant).get("roles", {}).items()
        for name in holders
        if (tenant, name.lower()) not in approvers
    ]


def require_tenant(change: ControlChange, tenant: str) -> TenantEntry:
    entry: TenantEntry | None = change.get_entry("tenants", tenant)
    if entry is None:
        raise NotFoundError(f"there is no tenant {tenant!r}")
    return entry


def get_tenant_rules(entry: TenantEntry) -> TenantRules:
    return cast(TenantRules, {key: value for key, value in entry.items() if key not in ("partition", "own")})


def put_deployment(change: ControlChange, deployment: DeploymentEntry) -> None:
    """Each tenant's chain records what the policy and the defaults change for that tenant."""
    previous = change.get_entry("settings", "deployment")
    change.put_entry("settings", "deployment", deployment)
    if differences := diff_settings(previous, deployment):
        change.journal_event(change.control.tenants, SettingsChangedEvent(), differences)
    change.report_differences(differences)
    change.report_differences(
        diff_policies(change, "policy", previous and previous["policy"], deployment["policy"])
    )
    change.report_differences(diff_tenant_defaults(change, previous, deployment))


def put_tenant(
    change: ControlChange, tenant: str, rules: TenantRules, overrides: RuleOverrides | None
) -> None:
    """Create or update a tenant. `overrides` has its run-time settings, or None if in `gateline.toml`."""
    previous_entry = change.get_entry("tenants", check_name("tenant", tenant))
    if tenant in change.control.deleted_tenants and (previous_entry is None or overrides is None):
        raise ConfigError(
            f"tenant {tenant!r} was deleted, and its name cannot be used again: its audit chain is kept"
        )
    partition = previous_entry["partition"] if previous_entry else _find_least_loaded_partition(change)
    caps = assign_cap_slots(rules["caps"], previous_entry["caps"] if previous_entry else {})
    roles = rules.get("roles") or UNSET
    policy = policy_history.keep_tenant_rollback(change, tenant, rules["policy"])
    entry: TenantEntry = {**rules, "caps": caps, "policy": policy, "partition": partition, "own": overrides}
    access.ensure_pseudonym_key(change, tenant)
    if not change.put_entry("tenants", tenant, entry):
        return None
    differences = diff_tenant_rules(f"tenant {tenant}", previous_entry, entry)
    change.report_lines += [] if previous_entry else [f"tenant {tenant}: create"]
    change.report_differences(differences)
    if previous_entry:
        event = TenantChangedEvent(caps=caps, roles=roles)
        return change.journal_event([tenant] if differences else [], event, differences)
    schedule = CleanupSchedule.from_deployment(change.get_entry("settings", "deployment"))
    change.topics += load_topology().get_tenant_topics(tenant, schedule)
    change.put_secret("schema", tenant, DigestSecret(key=secrets.token_hex(32)))
    keys = {
        kind: [
            key["public"]
            for key in map(partial(change.get_entry, kind), change.list_names(kind))
            if "issuer" not in key
        ]
        for kind in ("grant_keys", "head_keys")
    }
    change.journal_event(
        [tenant],
        TenantCreatedEvent(
            caps=caps, roles=roles, grant_keys=keys["grant_keys"], head_keys=keys["head_keys"]
        ),
        differences,
    )
    journal_disabled_tools(change, tenant)
    return access.journal_covering_credentials(change, tenant)


def record_policy(change: ControlChange, tenant: str, *, is_rollback: bool = False) -> None:
    """If the tenant's policy has changed, journal that and store the bundle for the tenant's auditor."""
    policy = require_tenant(change, tenant)["policy"] or change.get_entry("settings", "deployment")["policy"]
    previous_policy = change.control.get_policy(tenant) if tenant in change.control.tenants else None
    if policy == previous_policy:
        return
    if any(
        entry and entry["policy"]
        for entry in (require_tenant(change, tenant), change.control.tenants.get(tenant))
    ):
        change.report_differences(diff_policies(change, f"tenant {tenant}", previous_policy, policy))
    event = PolicyChangedEvent(policy=policy["bundle"] if policy else None)
    if is_rollback:
        event.is_rollback = True
    if policy:
        bundle = orjson.dumps(change.get_entry("bundles", policy["bundle"]).to_json())
        event.payloads = {"bundle": change.store_payload(tenant, "policy", bundle)}
        event.check_reads, event.require_context = policy["check_reads"], policy["require_context"]
    change.journal_event([tenant], event, diff_policies(change, "policy", previous_policy, policy))


def _find_least_loaded_partition(change: ControlChange) -> int:
    tenant_counts = Counter(
        change.get_entry("tenants", name)["partition"] for name in change.list_names("tenants")
    )
    return min(range(change.get_entry("settings", "deployment")["partitions"]), key=tenant_counts.__getitem__)
