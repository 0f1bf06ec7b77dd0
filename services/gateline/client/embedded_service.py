"""Distinguishes a project's embedded services from those of the project that it was copied from.

A copied directory has the original's addresses and secrets, so the original's broker would accept its
credentials.
"""

import json
from pathlib import Path
from typing import Any

from gateline.config.disk_space import describe_full_disk, register_broker_directory
from gateline.config.files import is_locked
from gateline.core.errors import UnavailableError

LOOPBACK = "127.0.0.1"
SERVICE_FILE = "service.json"
LOCK_FILE = "lock"


def read_service_file(directory: Path) -> dict[str, Any]:
    """Return the service's metadata, or {} if none has run in `directory` or another user owns it."""
    try:
        service_metadata: dict[str, Any] = json.loads((directory / SERVICE_FILE).read_bytes())
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return {}
    return service_metadata


def is_copy(directory: Path) -> bool:
    """Return whether the service last ran in another directory that still has the same secret.

    This is false for a directory that was moved.
    """
    service_metadata = read_service_file(directory)
    if "directory" not in service_metadata:
        return False
    origin = Path(service_metadata["directory"])
    return read_service_file(origin).get("secret") == service_metadata["secret"] and not origin.samefile(
        directory
    )


def check_broker_address(credential_file: Path, bootstrap: str) -> None:
    """Raise `UnavailableError` if `bootstrap` is stale.

    That is the case if the embedded broker of the project that contains `credential_file` has used that
    address and is not listening on it now.
    """
    home = next((parent.parent for parent in credential_file.parents if parent.name == "credentials"), None)
    if home is None or not (service_metadata := read_service_file(directory := home / "kafka")):
        return
    if bootstrap in [f"{LOOPBACK}:{port}" for port in service_metadata["ports"]]:
        register_broker_directory(directory)
        if is_locked(directory / LOCK_FILE) and not is_copy(directory):
            return
    elif bootstrap not in [f"{LOOPBACK}:{port}" for port in service_metadata.get("previous_ports", ())]:
        return
    if full_disk := describe_full_disk(directory):
        raise UnavailableError(f"the broker of the project in {home.parent} is not running, and {full_disk}")
    raise UnavailableError(
        f"the broker of the project in {home.parent} is not running, and a broker at {bootstrap} would be"
        " another project's, such as the original of a copy. Start `gateline up` in that directory"
    )
