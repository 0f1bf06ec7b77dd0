"""Loads the Kafka login of one principal under `logins = "external"`, from a file or the environment."""

import logging
import os
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from gateline.config.files import parse_toml, read_text
from gateline.config.validation import suggest_closest, validate_config
from gateline.core.addresses import is_secure_url
from gateline.core.errors import ConfigError, CredentialError
from gateline.core.settings import KAFKA_IDENTITY_KEYS, KafkaSettings

logger = logging.getLogger(__name__)

LOGIN_KEYS = (
    *("bootstrap", "security_protocol", "sasl_mechanism", "ca_file"),
    *("token_url", "oauth_scope", "oauth_extensions"),
    *KAFKA_IDENTITY_KEYS,
)
VARIABLE_PREFIX = "GATELINE_KAFKA_"
PASSWORD_VARIABLE = f"{VARIABLE_PREFIX}PASSWORD"
_SECRET_KEYS = ("password", "password_file", "token_file")
"""Alternatives: a login that sets one replaces the others."""

_hidden_variables: dict[str, str] = {}


def hide_password_variable() -> None:
    """Remove the password from the environment that tools and subprocesses see. Logins still use it."""
    if password := os.environ.pop(PASSWORD_VARIABLE, None):
        _hidden_variables[PASSWORD_VARIABLE] = password


def get_login_path(credential_file: Path) -> Path:
    return credential_file.with_suffix(".login.toml")


@cache  # Each connection reads the credential's settings, so log once for each file.
def warn_of_unused_login(file: Path) -> None:
    if file.exists():
        logger.warning(
            '%s is ignored, because its credential was not written with logins = "external": get the'
            " updated credential file from the operator, or delete the login file",
            file,
        )


def load_login(settings: KafkaSettings, principal: str, file: Path | None) -> KafkaSettings:
    """Return `settings` with the login of `principal`: from `file` if it exists, else from variables."""
    principal = settings.prefix + principal
    if file and file.exists():
        values, directory, origin = _read_login_file(file), file.parent, str(file)
    else:
        values, directory, origin = _read_variables(), Path.cwd(), f"{VARIABLE_PREFIX}*"
    try:
        _validate_values(values)
    except ConfigError as error:
        raise CredentialError(f"{origin}: {error}") from None
    for key in values.keys() - {"password"}:
        values[key] = values[key].replace("{principal}", principal)
        if key.endswith("_file"):
            values[key] = str(directory / values[key])
    if values.keys() & _SECRET_KEYS:
        values = dict.fromkeys(_SECRET_KEYS) | values
    if "cert_file" in values:
        values.setdefault("key_file", None)
    login = replace(settings, **values)
    if missing_keys := _find_missing_keys(login):
        location = f"in {file}, or" if file else "in the environment,"
        hint = ""
        if principal == f"{settings.prefix}operator" and "password" in missing_keys:
            hint = ". `apply` also reads the variable named by kafka.password_env"
        raise CredentialError(
            f"the Kafka principal {principal} has no login: set {' or '.join(missing_keys)} {location} as"
            f" {' or '.join(VARIABLE_PREFIX + key.upper() for key in missing_keys)}{hint}"
        )
    return replace(login, username=login.username or principal)


def _read_login_file(file: Path) -> dict[str, Any]:
    try:
        return dict(parse_toml(read_text(file, CredentialError)))
    except (ValueError, RecursionError) as error:
        raise CredentialError(f"{file} is not valid TOML: {error}") from None


def _read_variables() -> dict[str, Any]:
    # Other names are ignored: Kubernetes defines GATELINE_KAFKA_PORT for a service named gateline-kafka.
    variables = _hidden_variables | os.environ
    return {key: value for key in LOGIN_KEYS if (value := variables.get(VARIABLE_PREFIX + key.upper()))}


def _validate_values(values: dict[str, Any]) -> None:
    for key, value in values.items():
        if key not in LOGIN_KEYS:
            suggestion = suggest_closest(key, LOGIN_KEYS) or f"use one of {', '.join(LOGIN_KEYS)}"
            raise ConfigError(f"{key!r}: unknown key; {suggestion}")
        if not isinstance(value, str) or not value:
            raise ConfigError(f"{key}: must be a string that is not empty")
    if len(secret_keys := [key for key in _SECRET_KEYS if key in values]) > 1:
        raise ConfigError(f"set only one of {' and '.join(secret_keys)}")
    table = {key: value for key, value in values.items() if key != "password"}
    validate_config({"kafka": {"bootstrap": "unused:1"} | table})
    if "token_url" in values and not is_secure_url(values["token_url"]):
        raise ConfigError("token_url: must use https, unless it is on loopback")


def _find_missing_keys(login: KafkaSettings) -> tuple[str, ...]:
    """Return the keys of which one must still be set, if any."""
    alternatives: tuple[str, ...]
    if not login.uses_sasl:
        alternatives = ("cert_file",) if login.security_protocol == "SSL" else ()
    elif login.sasl_mechanism == "AWS_MSK_IAM":
        alternatives = ()
    elif login.sasl_mechanism != "OAUTHBEARER":
        alternatives = ("password", "password_file")
    elif login.token_url:
        alternatives = _SECRET_KEYS
    else:
        alternatives = ("token_url", "token_file")
    return () if any(getattr(login, key) for key in alternatives) else alternatives
