"""Keeps the credentials with which servers act for signed-in people in line with `[[identity.access]]`."""

from collections.abc import Iterable, Sequence

from gateline.client.credentials import Credential
from gateline.client.operator import access
from gateline.client.operator.change import ControlChange
from gateline.core.access_rules import select_rules
from gateline.core.people import SIGN_IN_NAME
from gateline.core.settings import AccessRule


def find_sign_in_roles(all_rules: Sequence[AccessRule], tenant: str) -> dict[str, bool]:
    """Return, by role, whether the rows need a credential of that role in `tenant`."""
    rules = select_rules(all_rules, tenant)
    # The console needs the issuer's too, to learn that a person is revoked.
    return {"issuer": bool(rules)} | {
        role: any(rule.get(role) for rule in rules) for role in ("approver", "auditor")
    }


def reconcile_sign_in_credentials(
    change: ControlChange, operator: Credential, tenants: Iterable[str]
) -> None:
    """Issue the credentials that the rows need in each of `tenants`, and retire those that they do not."""
    all_rules = change.get_entry("settings", "deployment").get("access", ())
    ids_by_holder = access.group_credentials_by_holder(change)
    for tenant in tenants:
        for role, is_needed in find_sign_in_roles(all_rules, tenant).items():
            credential_ids = ids_by_holder.get((role, tenant, SIGN_IN_NAME), [])
            if is_needed and not credential_ids:
                access.issue_credential(change, operator, role, tenant, SIGN_IN_NAME)
            elif not is_needed:
                for credential_id in credential_ids:
                    access.retire_credential(change, credential_id)
