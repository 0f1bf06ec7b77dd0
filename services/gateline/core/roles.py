"""Which approvers count for a decision that names a role."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gateline.core.access_rules import gives_role
from gateline.core.control import BLOCKED_EPOCH, Control
from gateline.core.grants import is_person_revoked
from gateline.core.verdicts import is_requester


def holds_role(approver: str, role: str | None, roles: Mapping[str, list[str]]) -> bool:
    """True if `role` is None. Like every comparison of approvers' names, it ignores case."""
    return role is None or approver.lower() in map(str.lower, roles.get(role, ()))


def is_eligible(signature: Mapping[str, Any], role: str | None, tenant: str, control: Control) -> bool:
    """Whether a verdict, or the signature that is kept of it, counts now for a decision that names `role`."""
    if "roles" not in signature:
        return holds_role(signature["approver"], role, get_roles(tenant, control))
    return not is_person_blocked(tenant, signature["approver"], control) and (
        role is None or (role in signature["roles"] and is_sign_in_role(role, tenant, control))
    )


def is_person_blocked(tenant: str, person: str, control: Control) -> bool:
    return is_person_revoked(tenant, control.get_pseudonym(tenant, person), BLOCKED_EPOCH, control)


def is_sign_in_role(role: str, tenant: str, control: Control) -> bool:
    """Whether a group gives `role`. The number of its holders is then unknown."""
    return gives_role(control.deployment.get("access", ()), tenant, role)


def get_roles(tenant: str, control: Control) -> Mapping[str, list[str]]:
    return control.tenants[tenant].get("roles", {})


def reassign_roles(roles: Mapping[str, list[str]], approvers: list[str]) -> dict[str, list[str]]:
    """Return `roles` for simulated `approvers`, who hold every role that anyone holds."""
    return {role: approvers for role, holders in roles.items() if holders}


def describe_role_shortage(
    role: str,
    required_count: int,
    holders: Iterable[str],
    agent: str,
    on_behalf_of: str | None,
    delegators: Sequence[str] = (),
) -> str | None:
    """Return None if enough of `holders` may approve a call of `agent` for `on_behalf_of`."""
    names = {name.lower() for name in holders}
    if not names:
        return f"the decision needs the role {role}, which no approver of this tenant holds"
    eligible_count = sum(not is_requester(name, agent, on_behalf_of, delegators) for name in names)
    if eligible_count < required_count:
        return (
            f"the decision needs {required_count} with the role {role} to approve, but only {eligible_count}"
            " may decide this call"
        )
    return None
