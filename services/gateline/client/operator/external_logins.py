"""What the cluster's administrator must do under `logins = "external"`, where Gateline cannot."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final

from gateline.client.operator import access
from gateline.client.operator.change import ControlChange
from gateline.client.operator.plan import find_memory_toolset
from gateline.client.operator.sign_in import find_sign_in_roles
from gateline.config.validation import suggest_closest
from gateline.core.control import Control, CredentialEntry
from gateline.core.errors import ConfigError
from gateline.core.people import SIGN_IN_NAME
from gateline.core.principals import OPERATOR_PRINCIPAL, format_holder_principal
from gateline.core.settings import Config, KafkaSettings, TenantSettings
from gateline.core.tenant_scopes import is_prefix_scope
from gateline.stream.admin import Permission
from gateline.stream.topology import load_topology

_OPERATOR_OPERATIONS: Final = (
    "read",
    "write",
    "create",
    "delete",
    "alter",
    "describe_configs",
    "alter_configs",
)

type _Holder = tuple[str, str | None, str]
"""A credential's role, tenant and name."""


@dataclass(frozen=True)
class ExternalPrincipal:
    name: str
    """The fixed name, without the prefix."""
    provider_name: str
    """The name by which the brokers know it."""
    permissions: frozenset[Permission]
    quota: int | None = None


def list_principals(config: Config, kafka: KafkaSettings, control: Control) -> list[ExternalPrincipal]:
    """Return the principals that the deployment has once `config` is applied. `control` may be empty."""
    topology = load_topology()
    previous: Mapping[str, Any] = control.settings.get("deployment") or {}
    removed_toolsets = {*previous.get("toolsets", ()), *previous.get("removed_toolsets", ())} - {
        *config.tools
    }
    stages = topology.get_stage_principals(config.tools, removed_toolsets, find_memory_toolset(config))
    grants: dict[str, tuple[frozenset[Permission], int | None]] = {
        OPERATOR_PRINCIPAL: (_build_operator_permissions(kafka.prefix), None)
    }
    grants |= {format_holder_principal("stage", None, name): (stages[name], None) for name in stages}
    for role, tenant, name in _list_client_holders(config, control):
        grants[format_holder_principal(role, tenant, name)] = (
            topology.get_role_permissions(role, tenant or "*"),
            _get_quota(config, control, tenant) if tenant else None,
        )
    principals = [
        ExternalPrincipal(name, config.kafka_principals.get(name, kafka.prefix + name), *values)
        for name, values in grants.items()
    ]
    _check_distinct_names(principals)
    return principals


def _build_operator_permissions(prefix: str) -> frozenset[Permission]:
    """The operator administers the deployment's topics, and needs no permission on the cluster itself."""
    topology = load_topology()
    topics, groups, transactional_ids = ["*"], ["*"], ["*"]
    if not prefix:  # A wildcard would then cover the resources of other applications.
        topics = [re.sub(r"\{.*", "*", name) for name in topology.topics]
        groups = list(topology.get_stage_principals(["*"]))
        transactional_ids = ["operator*", "stage.*"]
    return frozenset(
        [Permission("topic", name, operation) for name in topics for operation in _OPERATOR_OPERATIONS]
        + [Permission("group", name, "describe") for name in groups]
        + [Permission("transactional_id", name, "write") for name in transactional_ids]
    )


def describe_unused_mappings(config: Config, principals: list[ExternalPrincipal]) -> list[str]:
    names = [principal.name for principal in principals]
    return [
        f"kafka.principals has {name!r}, which is no principal of this deployment yet"
        + (f"; {suggestion}" if (suggestion := suggest_closest(name, names)) else "")
        for name in config.kafka_principals
        if name not in names
    ]


def _list_client_holders(config: Config, control: Control) -> Iterator[_Holder]:
    for tenant, settings in config.tenants.items():
        yield from (("harness", tenant, "harness"), ("auditor", tenant, "auditor"))
        yield from (("approver", tenant, name) for name in settings.approvers)
    for tenant in {**config.tenants, **control.tenants}:
        roles = find_sign_in_roles(config.identity.access if config.identity else (), tenant)
        yield from ((role, tenant, SIGN_IN_NAME) for role, is_needed in roles.items() if is_needed)
    for entry in control.credentials.values():
        is_declared = entry["declared"] and entry["tenant"] in config.tenants
        if entry["role"] != "stage" and entry["name"] != SIGN_IN_NAME and not is_declared:
            yield _get_holder(entry)


def _get_holder(entry: CredentialEntry) -> _Holder:
    return entry["role"], entry["tenant"], entry["name"]


def _get_quota(config: Config, control: Control, scope: str) -> int:
    if scope in config.tenants or is_prefix_scope(scope):
        return config.tenants.get(scope, config.tenant_defaults).quota
    return control.tenants[scope]["quota"]


def _check_distinct_names(principals: list[ExternalPrincipal]) -> None:
    names: dict[str, str] = {}
    for principal in principals:
        if (other_name := names.setdefault(principal.provider_name, principal.name)) != principal.name:
            raise ConfigError(
                f"kafka.principals: {other_name!r} and {principal.name!r} are both"
                f" {principal.provider_name!r}, so each would have the other's permissions"
            )


def describe_required_steps(change: ControlChange, prefix: str) -> list[str]:
    """Return a warning for each part of `change` that takes effect only through the cluster's administrator.

    Call it before `change` is committed.
    """

    def format_names(holders: set[_Holder]) -> str:
        return ", ".join(sorted(prefix + format_holder_principal(*holder) for holder in holders))

    entries, holders = change.control.credentials, {*access.group_credentials_by_holder(change)}
    previous_holders = {*map(_get_holder, entries.values())}
    retired_holders = {_get_holder(entries[credential_id]) for credential_id in change.retired_credential_ids}
    warnings = []
    if entries and (new_holders := holders - previous_holders):
        warnings.append(
            "Gateline creates no login or ACL on this cluster. If they do not exist yet, create a login and"
            f" the ACLs from `gateline apply --print-acls` for: {format_names(new_holders)}"
        )
    if removed_holders := retired_holders - holders:
        warnings.append(
            "a retired credential's Kafka login can still read and write its topics."
            f" Delete the login and the ACLs of: {format_names(removed_holders)}"
        )
    if remaining_holders := retired_holders & holders:
        warnings.append(
            "a retired credential shares its Kafka login with its successor, and that login can still read"
            f" and write its topics. If it has leaked, change its secret: {format_names(remaining_holders)}"
        )
    for tenant in change.list_names("tenants"):
        previous_quota = change.control.tenants[tenant]["quota"] if tenant in change.control.tenants else None
        if (quota := change.get_entry("tenants", tenant)["quota"]) != (
            previous_quota or TenantSettings.quota
        ):
            warnings.append(
                f"Gateline sets no quota on this cluster: limit each principal of tenant {tenant} to"
                f" {quota} bytes a second"
            )
    return warnings
