"""Checks across the keys of `[identity]`, and between them and the rest of `gateline.toml`."""

from gateline.config.validation import suggest_closest
from gateline.core.access_rules import TENANT_PLACEHOLDER
from gateline.core.addresses import is_secure_url
from gateline.core.errors import ConfigError
from gateline.core.settings import AccessRule, Config, IdentitySettings


def check_identity(identity: IdentitySettings, config: Config) -> None:
    if not is_secure_url(identity.issuer_url):
        raise ConfigError("identity.issuer_url: keys would be fetched unencrypted; use https")
    if identity.console_secret_env and not identity.console_client_id:
        raise ConfigError("identity.console_secret_env: has no effect without console_client_id; remove it")
    if identity.audience and identity.audience == identity.console_client_id and not identity.required_scopes:
        raise ConfigError(
            "identity.audience: equals console_client_id, so an ID token would pass as an access token;"
            " set scopes, or use two clients"
        )
    for index, rule in enumerate(identity.access):
        try:
            _check_rule(rule, identity, config)
        except ConfigError as error:
            raise ConfigError(f"identity.access[{index}]: {error}") from None


def _check_rule(rule: AccessRule, identity: IdentitySettings, config: Config) -> None:
    if rule["group"].count(TENANT_PLACEHOLDER) + ("tenant" in rule) != 1:
        raise ConfigError(f"needs either a tenant or one {TENANT_PLACEHOLDER} in group, and not both")
    is_console_rule = rule.get("approver") or rule.get("auditor")
    if not ("profile" in rule or is_console_rule):
        raise ConfigError("gives no access; add a profile, approver = true or auditor = true")
    if "roles" in rule and not rule.get("approver"):
        raise ConfigError("roles has no effect without approver = true")
    if is_console_rule and not identity.console_client_id:
        raise ConfigError("approvers and auditors sign in to the console; set identity.console_client_id")
    if "profile" in rule and rule["profile"] not in config.profiles:
        suggestion = suggest_closest(rule["profile"], config.profiles) or "add it under [profiles]"
        raise ConfigError(f"there is no profile {rule['profile']!r}; {suggestion}")
    if "profile" in rule and not config.profiles[rule["profile"]].capabilities:
        raise ConfigError(f"the profile {rule['profile']!r} has no capabilities")
