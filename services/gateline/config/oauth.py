"""Checks each toolset's `oauth` table against the rest of `gateline.toml`."""

import os
from collections.abc import Mapping
from typing import Any

from gateline.core.addresses import is_loopback_url, is_secure_url
from gateline.core.errors import ConfigError
from gateline.core.settings import Config

_ENDPOINT_KEYS = ("issuer_url", "authorization_url", "token_url", "revocation_url")


def check_oauth_tables(config: Config) -> None:
    for name, toolset in config.tools.items():
        if "oauth" in toolset.upstream:
            try:
                _check_upstream(toolset.upstream, config)
            except ConfigError as error:
                raise ConfigError(f"tools.{name}.{toolset.protocol}.oauth: {error}") from None


def list_missing_secrets(config: Config) -> list[str]:
    """Return a warning for each OAuth client secret that is not in this process's environment."""
    variables = {
        name: toolset.upstream.get("oauth", {}).get("client_secret_env")
        for name, toolset in config.tools.items()
    }
    return [
        f"people cannot connect {name}: the variable {variable}, which client_secret_env names, is not set"
        for name, variable in variables.items()
        if variable and not os.environ.get(variable, "").strip()
    ]


def compare_console_url(config: Config, served_url: str) -> list[str]:
    """Return a warning if consent links lead to a loopback address other than `served_url`."""
    url, has_oauth = config.console_url, any("oauth" in toolset.upstream for toolset in config.tools.values())
    if not (has_oauth and url and is_loopback_url(url)) or url == served_url:
        return []
    return [
        f'consent links lead to {url}: set identity.console_url = "{served_url}", and run `gateline apply`'
    ]


def _check_upstream(upstream: Mapping[str, Any], config: Config) -> None:
    settings, url = upstream["oauth"], upstream.get("url") or upstream.get("base_url")
    if url is None:
        raise ConfigError("has no effect without url; remove it")
    if not (config.identity and config.identity.console_client_id):
        raise ConfigError("people give consent in the console; add [identity] with a console_client_id")
    if not config.console_url:
        raise ConfigError(
            "a consent link needs the console's address; set identity.console_url. If you do not know it"
            ' yet, set "http://127.0.0.1", and `gateline up` prints the correct value'
        )
    urls = {key: settings[key] for key in _ENDPOINT_KEYS if key in settings}
    for key, value in (urls | {"the upstream's URL": url, "console_url": config.console_url}).items():
        if not is_secure_url(value):
            raise ConfigError(f"{key} would carry secrets unencrypted; use https")
    if ("authorization_url" in settings) != ("token_url" in settings):
        raise ConfigError("needs both authorization_url and token_url, or neither to discover them")
    if any(name.lower() == "authorization" for name in upstream.get("headers", ())):
        raise ConfigError(
            "the Authorization header would replace the person's token; use token_env for imports"
        )
