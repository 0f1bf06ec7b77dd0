"""The rows of `[[identity.access]]`, which map a provider's groups to tenants, profiles and roles."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from gateline.core.names import is_name
from gateline.core.settings import AccessRule

TENANT_PLACEHOLDER = "{tenant}"
EVERYONE = "*"
"""As `group`, it matches everyone whose token is valid."""


class Access(NamedTuple):
    """A row that matches a person, and the tenant for which it does."""

    tenant: str
    rule: AccessRule


def match_rules(rules: Iterable[AccessRule], groups: Collection[str]) -> Iterator[Access]:
    """Yield the matches in the order of `rules`, and for one row in the order of the tenants' names."""
    for rule in rules:
        prefix, placeholder, suffix = rule["group"].partition(TENANT_PLACEHOLDER)
        if not placeholder:
            if rule["group"] == EVERYONE or rule["group"] in groups:
                yield Access(rule["tenant"], rule)
            continue
        tenants = (
            group[len(prefix) : len(group) - len(suffix)]
            for group in groups
            if group.startswith(prefix) and group.endswith(suffix)
        )
        yield from (Access(tenant, rule) for tenant in sorted(tenants) if is_name("tenant", tenant))


def select_rules(rules: Iterable[AccessRule], tenant: str) -> list[AccessRule]:
    """Return the rows that can give access to `tenant`."""
    return [rule for rule in rules if rule.get("tenant", tenant) == tenant]


def list_profiles(rules: Iterable[AccessRule], tenant: str) -> list[str]:
    return sorted({rule["profile"] for rule in select_rules(rules, tenant) if "profile" in rule})


def gives_role(rules: Iterable[AccessRule], tenant: str, role: str) -> bool:
    return any(role in rule.get("roles", ()) for rule in select_rules(rules, tenant))
