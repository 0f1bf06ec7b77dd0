"""A write-ahead file for the steps that follow a commit: saving new credentials and disabling old logins.

A new credential's secret exists nowhere else, so it must be on disk before the commit activates it.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import orjson

from gateline.client.credentials import Credential
from gateline.client.operator import access
from gateline.client.operator.change import ControlChange
from gateline.config.files import write_private

_DIRECTORY_NAME = "pending-changes"

write_ahead_listener: ContextVar[Callable[[], None] | None] = ContextVar("write_ahead_listener", default=None)
"""Copies the home directory to durable storage, if its disk is ephemeral. An error prevents the commit."""


@dataclass(frozen=True)
class PendingChange:
    path: Path
    issued_credentials: list[Credential]
    principal_names: dict[str, str]
    """The Kafka principal name of each issued or retired credential, by credential id."""

    @classmethod
    def write_ahead(cls, change: ControlChange, home: Path) -> Self:
        principal_names = dict(zip(change.retired_credential_ids, change.removed_principals, strict=True))
        principal_names |= {
            credential.id: access.format_principal_name(
                credential.id, credential.role, credential.tenant, credential.name
            )
            for credential in change.issued_credentials
        }
        path = home / _DIRECTORY_NAME / f"{secrets.token_hex(8)}.json"
        issued = [credential.to_json() for credential in change.issued_credentials]
        write_private(path, orjson.dumps({"issued": issued, "logins": principal_names}).decode())
        if listener := write_ahead_listener.get():
            listener()
        return cls(path, change.issued_credentials, principal_names)

    @classmethod
    def load_all(cls, home: Path) -> Iterator[Self]:
        for path in (home / _DIRECTORY_NAME).glob("*.json"):
            with suppress(FileNotFoundError):  # The process that wrote it has just completed its change.
                stored = orjson.loads(path.read_bytes())
                issued = [Credential.from_json(text, str(path)) for text in stored["issued"]]
                yield cls(path, issued, stored["logins"])

    def delete_file(self) -> None:
        self.path.unlink(missing_ok=True)
