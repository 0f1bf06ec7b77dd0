"""Restores an earlier policy from the bundles on the control topic."""

import re
from typing import cast

from gateline.client.operator import policy_history
from gateline.client.operator.change import ControlChange
from gateline.client.operator.differences import SHORT_HASH_LENGTH
from gateline.client.operator.policy_history import DEPLOYMENT, SHARED_SCOPES, TENANT_DEFAULTS
from gateline.client.operator.tenants import (
    get_tenant_rules,
    put_deployment,
    put_tenant,
    record_policy,
    require_tenant,
)
from gateline.core.control import Control, PolicyEntry, PolicyOverrides, RollbackEntry
from gateline.core.errors import ConfigError, NotFoundError
from gateline.core.policy import PolicyBundle

_HASH_PREFIX = re.compile("[0-9a-f]{4,64}")


def find_bundle(control: Control, hash_prefix: str) -> PolicyBundle:
    if not _HASH_PREFIX.fullmatch(prefix := hash_prefix.strip().lower()):
        raise ConfigError(f"{hash_prefix!r} is not a policy's hash: expected 4 to 64 hexadecimal digits")
    versions = sorted(version for version in control.bundles if version.startswith(prefix))
    if not versions:
        raise NotFoundError(f"no policy has a hash that starts with {prefix}: see `gateline policy history`")
    if len(versions) > 1:
        raise ConfigError(f"the hash prefix {prefix} is ambiguous: it matches {', '.join(versions)}")
    bundle = control.bundles[versions[0]]
    if ":" in bundle.engine:
        raise ConfigError(
            f"policy {prefix} is the Python engine {bundle.engine}, whose code is not stored: check out that"
            " version, run `gateline apply` and restart the policy stage"
        )
    return bundle


def roll_back_policy(change: ControlChange, version: str, tenant: str | None) -> None:
    """Restore bundle `version`, with the settings that it last had, and withdraw the current bundle."""
    if tenant is None:
        _roll_back_shared_policy(change, version)
    else:
        require_tenant(change, tenant)
        scope, current = policy_history.format_tenant_scope(tenant), change.control.get_policy(tenant)
        restored = _find_revision(change.control, version, tenant)[1]
        if current is None or current["bundle"] != version:
            _withdraw_bundle(change, scope, current, version)
            _put_tenant_policy(change, tenant, restored)
    policy_history.record_revision(change, "rollback")


def _roll_back_shared_policy(change: ControlChange, version: str) -> None:
    control = change.control
    scope, restored = _find_revision(control, version, None)
    policies = policy_history.get_scope_policies(change)
    current = policies[scope]
    if current and current["bundle"] == version:
        return
    _withdraw_bundle(change, scope, current, version)

    def follow_rollback(policy: PolicyEntry | None) -> PolicyEntry | None:
        """A scope with the same bundle follows, but keeps the settings in which it differs."""
        if not (policy and current and policy["bundle"] == current["bundle"]):
            return policy
        own_settings = {key: value for key, value in policy.items() if value != current.get(key)}
        return cast(PolicyEntry, {**restored, **own_settings})

    deployment = control.deployment.copy()
    deployment["tenant_defaults"] = deployment["tenant_defaults"].copy()
    deployment["tenant_defaults"]["policy"] = (
        restored if scope == TENANT_DEFAULTS else follow_rollback(policies[TENANT_DEFAULTS])
    )
    if scope == DEPLOYMENT:
        deployment["policy"] = restored
    put_deployment(change, deployment)
    for tenant, entry in control.tenants.items():
        is_inherited = entry["policy"] == policies[TENANT_DEFAULTS]
        policy = deployment["tenant_defaults"]["policy"] if is_inherited else follow_rollback(entry["policy"])
        _put_tenant_policy(change, tenant, policy_history.keep_tenant_rollback(change, tenant, policy))


def _find_revision(control: Control, version: str, tenant: str | None) -> tuple[str, PolicyEntry]:
    """Return the scope in which bundle `version` was last used, and its settings there."""
    policies = {
        scope: policy
        for _, scope, policy in policy_history.iterate_history(control, None)
        if policy and policy["bundle"] == version
    }
    if tenant is None:
        if scope := next(filter(policies.get, SHARED_SCOPES), None):
            return scope, policies[scope]
    else:
        history = reversed(list(policy_history.iterate_history(control, tenant)))
        for _, scope, policy in history:
            if policy and policy["bundle"] == version:
                return scope, policy
        if scope := next(filter(policies.get, SHARED_SCOPES), None):
            return scope, policies[scope]
    current = control.get_policy(tenant) if tenant else control.deployment["policy"]
    if current and not policies:  # The bundle precedes the history, so its settings are unknown.
        return DEPLOYMENT, {**current, "bundle": version}
    users = ", ".join(f"--tenant {scope.partition('.')[2]}" for scope in policies)
    raise NotFoundError(
        f"policy {version[:SHORT_HASH_LENGTH]} is not in the history of"
        f" {f'tenant {tenant}' if tenant else 'the deployment'}{users and f', only in that of {users}'}"
    )


def _withdraw_bundle(change: ControlChange, scope: str, current: PolicyEntry | None, restored: str) -> None:
    change.put_entry("rollbacks", f"{scope}/{restored}", None)
    if current:
        assert change.actor is not None
        entry = RollbackEntry(time=change.now, actor=change.actor)
        change.put_entry("rollbacks", f"{scope}/{current['bundle']}", entry)


def _put_tenant_policy(change: ControlChange, tenant: str, policy: PolicyEntry | None) -> None:
    entry = require_tenant(change, tenant)
    overrides = entry["own"]
    if policy and policy != entry["policy"] and overrides and "bundle" in overrides.get("policy", {}):
        # No file holds a run-time policy, so the stored overrides are its only source.
        overrides = {**overrides, "policy": cast(PolicyOverrides, policy)}
    put_tenant(change, tenant, {**get_tenant_rules(entry), "policy": policy}, overrides)
    record_policy(change, tenant, is_rollback=True)
