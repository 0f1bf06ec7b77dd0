"""The tenants that a credential covers: one by name, or with `PREFIX*` all that have a prefix."""

from collections.abc import Iterable

from gateline.core.names import check_name


def format_prefix_scope(prefix: str) -> str:
    return f"{check_name('tenant', prefix)}*"


def is_prefix_scope(scope: str) -> bool:
    return scope.endswith("*")


def covers_tenant(scope: str, tenant: str) -> bool:
    return tenant.startswith(scope[:-1]) if is_prefix_scope(scope) else tenant == scope


def select_tenants(scope: str, tenants: Iterable[str]) -> list[str]:
    return [tenant for tenant in tenants if covers_tenant(scope, tenant)]
