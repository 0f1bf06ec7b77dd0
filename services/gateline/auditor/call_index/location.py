"""Where a server keeps its tenants' indexes."""

import hashlib
from pathlib import Path

DIRECTORY_NAME = "search"
"""The default directory, in the data directory."""


def locate_server_indexes(index_directory: Path, credentials_directory: Path) -> Path:
    """Servers with other credentials must not delete each other's files."""
    return index_directory / hashlib.sha256(bytes(credentials_directory.resolve())).hexdigest()[:12]


def find_server_index(home: Path, tenant: str) -> Path | None:
    """Return the index of a server that has the default settings, if it exists.

    Only a server may create one, because it keeps the file current and so lets erasures reach it.
    """
    path = locate_server_indexes(home / DIRECTORY_NAME, home / "credentials") / f"{tenant}.sqlite"
    return path if path.exists() else None
