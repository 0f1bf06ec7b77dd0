"""Finds a full disk under an embedded broker, which its clients see only as a refused connection."""

import shutil
from pathlib import Path

MIN_FREE_BYTES = 64 * 2**20
"""A broker that has died of a full disk may have released some files, so zero is too low a threshold."""

_broker_directories: set[Path] = set()


def register_broker_directory(directory: Path) -> None:
    _broker_directories.add(directory)


def describe_full_disk(*directories: Path) -> str | None:
    """Describe the first full disk under `directories`, by default those of this process's brokers."""
    for directory in directories or sorted(_broker_directories):
        try:
            free_bytes = shutil.disk_usage(directory).free
        except OSError:
            continue
        if free_bytes < MIN_FREE_BYTES:
            return f"the disk that holds {directory} is full, with under 64 MiB free: free some space"
    return None
