"""The per-replica directories under `.gateline/cache/`, each with a replica's name and state cache."""

import asyncio
import atexit
import hashlib
import itertools
import logging
import re
import secrets
import shutil
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from filelock import BaseFileLock

from gateline.config.files import acquire_lock, is_locked, write_private
from gateline.core.errors import ConfigError, UnavailableError

logger = logging.getLogger("gateline.worker")

_DIGEST_LENGTH = 8
_CLEANUP_INTERVAL = 300


@dataclass(frozen=True)
class ReplicaIdentity:
    """A replica's name in its consumer groups, and the directory of its state cache."""

    name: str
    directory: Path
    lock: BaseFileLock


class ReplicaIdentityStore:
    """Allocates replica directories and deletes unused ones.

    Only a running stage applies erasures to its cache, so an unused directory may retain erased content.
    """

    def __init__(self, cache_directory: Path) -> None:
        self._cache_directory = cache_directory

    def acquire_identity(
        self, stage_instances: Collection[str], name: str | None = None, *, inheritable: bool = False
    ) -> ReplicaIdentity:
        """Lock and return the identity called `name`, else the first unlocked one for `stage_instances`.

        A restarted worker therefore reuses its identity. The lock is held until the process exits, and across
        `exec` if `inheritable` is true.
        """
        if name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", name):
            raise ConfigError(
                f"--name is {name!r}; expected up to 100 letters, digits, dots, dashes and underscores"
            )
        with self._lock_cache():
            for label in map(str, itertools.count()) if name is None else [f"named-{name}"]:
                directory = self._get_group_directory(stage_instances) / label
                if (lock := acquire_lock(directory / "lock", inheritable=inheritable)) is not None:
                    break
            else:
                raise UnavailableError(f"a worker named {name!r} is running already: choose another --name")
        atexit.register(lock.release)  # This reference keeps the garbage collector from releasing the lock.
        if name is not None:
            return ReplicaIdentity(name, directory, lock)
        # The name is random, because replicas on other machines also have a directory `0`.
        if not (directory / "name").exists():
            write_private(directory / "name", secrets.token_hex(8))
        # A copy of the directory must get another name, or the two replicas would fence each other.
        identity = (
            f"{(directory / 'name').read_text('ascii')} {socket.gethostname()} {directory.stat().st_ino}"
        )
        return ReplicaIdentity(hashlib.sha256(identity.encode()).hexdigest()[:16], directory, lock)

    def delete_unused(self, layout: Collection[Collection[str]]) -> None:
        """Delete every unlocked directory except the first for each group of stage instances in `layout`."""
        with self._lock_cache():
            _delete_directories(
                self._list_unlocked_directories()
                - {self._get_group_directory(stage_instances) / "0" for stage_instances in layout}
            )

    async def run_cleanup_loop(self, interval: float = _CLEANUP_INTERVAL) -> NoReturn:
        """Delete the directories that are unlocked in two consecutive checks, `interval` seconds apart.

        A worker uses this instead of `delete_unused`, because it does not know the process layout.
        """
        unlocked_directories: set[Path] = set()
        while True:
            await asyncio.sleep(interval)
            try:
                unlocked_directories = await asyncio.to_thread(
                    self._delete_if_still_unlocked, unlocked_directories
                )
            except ConfigError as error:
                logger.warning("%s", error)

    def _delete_if_still_unlocked(self, previously_unlocked: set[Path]) -> set[Path]:
        with self._lock_cache():
            unlocked_directories = self._list_unlocked_directories()
            _delete_directories(unlocked_directories & previously_unlocked)
        return unlocked_directories - previously_unlocked

    def _get_group_directory(self, stage_instances: Collection[str]) -> Path:
        digest = hashlib.sha256(" ".join(sorted(stage_instances)).encode()).hexdigest()[:_DIGEST_LENGTH]
        return self._cache_directory / f"{min(stage_instances)}-{digest}"

    def _list_unlocked_directories(self) -> set[Path]:
        directories = self._cache_directory.glob(f"*-{'[0-9a-f]' * _DIGEST_LENGTH}/*/")
        return {directory for directory in directories if not is_locked(directory / "lock")}

    @contextmanager
    def _lock_cache(self) -> Iterator[None]:
        """Lock the whole cache, so that no directory is acquired while it is being checked or deleted."""
        lock = acquire_lock(self._cache_directory / "lock", blocking=True)
        assert lock is not None
        try:
            yield
        finally:
            lock.release()


def _delete_directories(directories: Collection[Path]) -> None:
    for directory in directories:
        try:
            shutil.rmtree(directory)
        except OSError as error:
            logger.warning("cannot delete %s, which may hold erased content: %s", directory, error)
        with suppress(OSError):  # The group directory is not empty.
            directory.parent.rmdir()
