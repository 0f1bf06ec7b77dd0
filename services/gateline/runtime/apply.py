"""Applies a project's `gateline.toml` to its cluster."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gateline.client.credentials import Credential, get_credential_path
from gateline.client.operator import WARNING_PREFIX, Operator, PartialApplyError
from gateline.client.operator.access import load_operator_credential
from gateline.config.files import is_locked, write_private
from gateline.core.catalog import Catalog
from gateline.core.errors import CredentialError, UnavailableError
from gateline.core.settings import Config, KafkaSettings, OpaSettings
from gateline.stream.kafka.admin import check_releases
from gateline.views.receivers import check_notification_urls


@dataclass
class ApplyReport:
    changes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    withheld: dict[str, str] = field(default_factory=dict)
    """The reason for each withheld tool, by tool name."""
    partial_failure: PartialApplyError | None = None


def get_up_lock_path(config: Config) -> Path:
    """Return the path of the file that `gateline up` keeps locked while it runs."""
    return config.data_directory / "up.lock"


def ensure_gitignore(home: Path) -> None:
    if not (home / ".gitignore").exists():
        write_private(home / ".gitignore", "*\n")


def require_admin_login(kafka: KafkaSettings) -> KafkaSettings:
    has_login = kafka.username and (kafka.password or kafka.password_file)
    if kafka.uses_sasl and not kafka.has_external_logins and not has_login:
        raise CredentialError(
            "this needs Kafka's administrator login: set kafka.username and the environment variable named"
            " by kafka.password_env"
        )
    return kafka


def resolve_operator_login(config: Config, kafka: KafkaSettings) -> KafkaSettings:
    if not kafka.has_external_logins:
        return kafka
    return load_operator_credential(config.data_directory, kafka, None).connection_settings


def resolve_services(config: Config) -> tuple[KafkaSettings, OpaSettings | None]:
    """Return the Kafka and OPA settings from `gateline.toml`, else those of a running `gateline up`."""
    file = get_credential_path(config.data_directory, "operator")
    operator_credential = (
        Credential.load(file) if is_locked(get_up_lock_path(config)) and file.exists() else None
    )
    opa = config.opa or (operator_credential.opa if operator_credential else None)
    if config.kafka:
        return require_admin_login(config.kafka), opa
    if operator_credential is None:
        raise UnavailableError(
            "this project has no [kafka] table, and its own broker is not running: start it with"
            " `gateline up`, which also applies"
        )
    return operator_credential.kafka, opa


async def apply_config(
    config: Config,
    catalogs: Mapping[str, Catalog],
    kafka: KafkaSettings,
    opa: OpaSettings | None,
    *,
    dry_run: bool = False,
    accept_data_loss: bool = False,
    retry_timeout: float = 0,
) -> ApplyReport:
    check_notification_urls(config)
    report = ApplyReport()
    create_operator, deadline = (
        _create_dry_run_operator if dry_run else Operator.load_or_create,
        time.monotonic() + retry_timeout,
    )
    if not dry_run:
        ensure_gitignore(config.data_directory)
    while True:
        try:
            if config.kafka and config.check_release:
                await check_releases(resolve_operator_login(config, kafka))
            async with create_operator(config.data_directory, kafka, opa) as operator:
                login_warnings = operator.login_warnings
                lines = await operator.apply(
                    config, catalogs, dry_run=dry_run, accept_data_loss=accept_data_loss
                )
            break
        except PartialApplyError as error:
            lines, report.partial_failure = error.lines, error
            break
        except UnavailableError:
            if time.monotonic() >= deadline:
                raise
            await asyncio.sleep(1)
    for line in lines:
        name, is_withheld, cause = line.removeprefix("tool ").partition(": WITHHELD: ")
        if is_withheld and ": " not in name:  # A changed description can contain the marker too.
            report.withheld[name] = cause
        elif line.startswith(WARNING_PREFIX):
            report.warnings.append(line.removeprefix(WARNING_PREFIX))
        else:
            report.changes.append(line)
    report.warnings += login_warnings
    return report


def _create_dry_run_operator(home: Path, kafka: KafkaSettings, opa: OpaSettings | None) -> Operator:
    """Like `Operator.load_or_create`, but does not create or modify the credential file in `home`."""
    return Operator(load_operator_credential(home, kafka, opa), home)
