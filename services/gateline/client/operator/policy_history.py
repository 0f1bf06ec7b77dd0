"""The history of a deployment's policies, and the bundles that a rollback has withdrawn.

A scope is the table of `gateline.toml` that sets a policy: `deployment`, `tenant_defaults` or `tenants.NAME`.
Both are kept on the control topic, so that a rollback need not search the journal.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any, Literal

from gateline.client.operator.change import ControlChange
from gateline.client.operator.differences import SHORT_HASH_LENGTH, diff_policies
from gateline.core import times
from gateline.core.actor import Actor, format_actor
from gateline.core.control import Control, DeploymentEntry, PolicyEntry, PolicyRevisionEntry
from gateline.core.differences import Difference

DEPLOYMENT, TENANT_DEFAULTS = "deployment", "tenant_defaults"
SHARED_SCOPES = (DEPLOYMENT, TENANT_DEFAULTS)


@dataclass(frozen=True)
class PolicyRevision:
    scope: str
    """`deployment`, `tenant_defaults` or `tenants.NAME`."""
    hash: str | None
    """The bundle's hash, or None if the scope no longer has a policy of its own."""
    time: datetime | None
    """None, like `actor`, for a policy that was applied before the history began."""
    actor: Actor | None
    action: str
    """`apply`, `update` (of a tenant, at run time) or `rollback`."""
    changes: list[Difference]
    is_current: bool = False
    is_rolled_back: bool = False

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"time": self.time and self.time.isoformat()}


def format_tenant_scope(tenant: str) -> str:
    return f"tenants.{tenant}"


def get_scope_policies(change: ControlChange) -> dict[str, PolicyEntry | None]:
    """Return each scope's own policy after `change`. It is None for a scope that inherits its policy."""
    if (deployment := change.get_entry("settings", "deployment")) is None:
        return {}
    default_policy = deployment["tenant_defaults"]["policy"]
    policies = {DEPLOYMENT: deployment["policy"], TENANT_DEFAULTS: default_policy}
    for tenant in change.list_names("tenants"):
        policy = change.get_entry("tenants", tenant)["policy"]
        policies[format_tenant_scope(tenant)] = None if policy == default_policy else policy
    return policies


def record_revision(change: ControlChange, action: Literal["apply", "update", "rollback"]) -> None:
    """Append the policies that `change` modifies, if any, to the history."""
    previous = get_scope_policies(ControlChange(change.control, change.now))
    modified = {
        scope: policy for scope, policy in get_scope_policies(change).items() if policy != previous.get(scope)
    }
    if modified:
        entries = _list_entries(change.control)
        if entries and not change.control.policy_history:
            change.put_entry("policy_history", "0", entries[0])
        entry = PolicyRevisionEntry(time=change.now, actor=change.actor, action=action, policies=modified)
        change.put_entry("policy_history", str(len(entries)), entry)


def iterate_history(
    control: Control, tenant: str | None
) -> Iterator[tuple[PolicyRevisionEntry, str, PolicyEntry | None]]:
    """Yield each revision with a scope and its policy, oldest first.

    With `tenant`, yield the changes of the policy that applied to it, whichever scope set that policy.
    """
    policies: dict[str, PolicyEntry | None] = {}
    effective_policy = None
    for entry in _list_entries(control):
        if tenant is None:
            yield from ((entry, scope, policy) for scope, policy in entry["policies"].items())
            continue
        policies |= entry["policies"]
        scope = next(filter(policies.get, (format_tenant_scope(tenant), TENANT_DEFAULTS)), DEPLOYMENT)
        if policies.get(scope) != effective_policy:
            yield entry, scope, (effective_policy := policies.get(scope))


def list_revisions(control: Control, tenant: str | None) -> list[PolicyRevision]:
    """Return the history, newest first."""
    unchanged, revisions = ControlChange(control, 0), list[PolicyRevision]()
    latest: dict[str, tuple[int, PolicyEntry | None]] = {}
    for entry, scope, policy in iterate_history(control, tenant):
        timeline = scope if tenant is None else format_tenant_scope(tenant)
        _, previous = latest.get(timeline, (0, None))
        latest[timeline] = len(revisions), policy
        version = policy["bundle"] if policy else None
        revisions.append(
            PolicyRevision(
                scope,
                version,
                None if entry["time"] is None else times.to_datetime(entry["time"]),
                entry["actor"],
                entry["action"],
                diff_policies(unchanged, "policy", previous, policy),
                is_rolled_back=any(f"{name}/{version}" in control.rollbacks for name in (scope, timeline)),
            )
        )
    for index, _ in latest.values():
        revisions[index] = replace(revisions[index], is_current=True, is_rolled_back=False)
    return revisions[::-1]


def keep_shared_rollbacks(change: ControlChange, desired: DeploymentEntry) -> DeploymentEntry:
    """Return `desired`, with the current policy in place of each one that a rollback has withdrawn."""
    defaults = desired["tenant_defaults"]
    return {
        **desired,
        "policy": _keep_shared_rollback(change, DEPLOYMENT, desired["policy"]),
        "tenant_defaults": {
            **defaults,
            "policy": _keep_shared_rollback(change, TENANT_DEFAULTS, defaults["policy"]),
        },
    }


def _keep_shared_rollback(
    change: ControlChange, scope: str, desired: PolicyEntry | None
) -> PolicyEntry | None:
    if desired and (withdrawing_scope := _find_withdrawing_scope(change, (scope, DEPLOYMENT), desired)):
        policies = get_scope_policies(ControlChange(change.control, change.now))
        if (current := policies[scope]) is None or current["bundle"] != desired["bundle"]:
            _warn_of_rollback(change, withdrawing_scope, desired)
            return current or _substitute_bundle(desired, policies[withdrawing_scope])
    return desired


def keep_tenant_rollback(
    change: ControlChange, tenant: str, desired: PolicyEntry | None
) -> PolicyEntry | None:
    """Like `keep_shared_rollbacks`. A `desired` of None means that `tenant` has the deployment's policy."""
    deployment = change.get_entry("settings", "deployment")
    effective = desired or deployment["policy"]
    scopes = (format_tenant_scope(tenant), *(SHARED_SCOPES if desired else ()))
    if not effective or not (withdrawing_scope := _find_withdrawing_scope(change, scopes, effective)):
        return desired
    previous_entry = change.control.tenants.get(tenant)
    current = previous_entry and change.control.get_policy(tenant)
    if current and current["bundle"] == effective["bundle"]:
        return desired
    _warn_of_rollback(change, withdrawing_scope, effective)
    if previous_entry and (previous_entry["policy"] or withdrawing_scope not in SHARED_SCOPES):
        return current or None
    return _substitute_bundle(effective, get_scope_policies(change)[withdrawing_scope])


def _substitute_bundle(policy: PolicyEntry, source: PolicyEntry | None) -> PolicyEntry | None:
    return source and {**policy, "bundle": source["bundle"]}


def _find_withdrawing_scope(
    change: ControlChange, scopes: tuple[str, ...], policy: PolicyEntry
) -> str | None:
    return next(
        (scope for scope in scopes if change.get_entry("rollbacks", f"{scope}/{policy['bundle']}")), None
    )


def _warn_of_rollback(change: ControlChange, scope: str, policy: PolicyEntry) -> None:
    rollback = change.get_entry("rollbacks", f"{scope}/{policy['bundle']}")
    version, tenant = policy["bundle"][:SHORT_HASH_LENGTH], scope.partition(".")[2]
    warning = (
        f"policy {version} is skipped{tenant and f' for tenant {tenant}'}, because"
        f" {format_actor(rollback['actor'])} rolled it back at {times.to_text(rollback['time'])}."
        f" Revert or edit its files, or reinstate it with"
        f" `gateline policy rollback {version}{tenant and f' --tenant {tenant}'}`"
    )
    if warning not in change.warnings:
        change.warnings.append(warning)


def _list_entries(control: Control) -> list[PolicyRevisionEntry]:
    """A deployment that an earlier version set up has no history, so its current policies begin it."""
    if control.policy_history:
        return [control.policy_history[index] for index in sorted(control.policy_history, key=int)]
    policies = {
        scope: policy for scope, policy in get_scope_policies(ControlChange(control, 0)).items() if policy
    }
    return (
        [PolicyRevisionEntry(time=None, actor=None, action="apply", policies={**policies})]
        if policies
        else []
    )
