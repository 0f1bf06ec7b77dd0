"""Records redeemed sign-in links and ended sessions as empty files, which replicas can share."""

import hashlib
import logging
import tempfile
import time
from contextlib import suppress
from pathlib import Path

logger = logging.getLogger("gateline.http")

_RETENTION_SECONDS = 24 * 3600
"""Longer than the lifetime of any link or session."""


class UsedTokenStore:
    """If `directory` is None or not writable, the records last only as long as the process."""

    def __init__(self, directory: Path | None) -> None:
        if directory is not None:
            try:
                self._open_directory(directory)
                return
            except OSError as error:
                logger.warning(
                    "cannot write to %s (%s): a restart forgets sign-outs", directory, error.strerror
                )
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="gateline-sessions-")
        self._open_directory(Path(self._temporary_directory.name))

    def _open_directory(self, directory: Path) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
        with suppress(FileExistsError):
            (directory / "created").touch(exist_ok=False)
        self._directory = directory
        self.start_time_ms = (directory / "created").stat().st_mtime_ns // 1_000_000
        """Tokens that were used before this time are not recorded."""

    def is_used(self, token_id: str) -> bool:
        return self._get_path(token_id).exists()

    def mark_used(self, token_id: str) -> bool:
        """Returns False if `token_id` was already marked. Of concurrent calls, exactly one returns True."""
        for path in self._directory.glob("*.used"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - _RETENTION_SECONDS:
                    path.unlink()
        try:
            self._get_path(token_id).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _get_path(self, token_id: str) -> Path:
        return self._directory / f"{hashlib.sha256(token_id.encode()).hexdigest()}.used"
