"""The fixed names of Kafka principals under `logins = "external"`, without the deployment's prefix."""

from gateline.core.people import SIGN_IN_NAME
from gateline.core.tenant_scopes import is_prefix_scope

OPERATOR_PRINCIPAL = "operator"


def format_holder_principal(role: str, tenant: str | None, name: str) -> str:
    """Return the principal that all credentials of one holder share. No two holders get the same one."""
    if tenant is not None and is_prefix_scope(tenant):
        return f"{role}-prefix.{tenant.removesuffix('*')}"
    if name == SIGN_IN_NAME:
        return f"sign-in-{role}.{tenant}"
    is_named = role == "approver" or name != role
    return ".".join(filter(None, (role, tenant, name if is_named else None)))
