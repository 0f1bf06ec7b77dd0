"""File reads with clear errors, atomic writes, and locks between processes."""

import fcntl
import os
import secrets
import tomllib
import unicodedata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gateline.core.errors import ConfigError, GatelineError

if TYPE_CHECKING:
    from filelock import BaseFileLock


def read_text(
    file: Path, error_type: type[GatelineError] = ConfigError, *, max_size_mib: int | None = None
) -> str:
    try:
        if max_size_mib and file.stat().st_size > max_size_mib * 2**20:
            raise error_type(f"{file} is over {max_size_mib} MiB: split it into several files")
        return file.read_text("utf-8-sig")
    except OSError as error:
        raise error_type(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise error_type(f"{file} is not UTF-8 text: save it as UTF-8") from None


def parse_toml(text: str) -> dict[str, Any]:
    """Like `tomllib.loads`, but the error names a non-ASCII character, which may look like a valid one."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if not (character := error.doc[error.pos : error.pos + 1]).isascii():
            name = unicodedata.name(character, "unnamed").lower()
            error.args = (f"{error}: the character there is U+{ord(character):04X} ({name})",)
        raise


def acquire_lock(file: Path, *, blocking: bool = False, inheritable: bool = False) -> BaseFileLock | None:
    """Take an exclusive `flock` on `file`, or return None if it is held and `blocking` is false.

    The lock lasts until it is released or garbage-collected, or the process ends. An `inheritable` lock
    also survives `exec`.
    """
    import filelock  # Slow to import, and clients take no lock.

    lock = filelock.FileLock(
        file,
        mode=0o600,
        thread_local=False,
        fallback_to_soft=False,  # `is_locked` cannot see a soft lock.
        on_acquired=lambda descriptor: os.set_inheritable(descriptor, inheritable),
    )
    try:
        make_private_parents(file)
        lock.acquire(blocking=blocking)
    except filelock.Timeout:
        return None
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or file}: {error.strerror}") from None
    return lock


def is_locked(file: Path) -> bool:
    """Whether a process holds an exclusive `flock` on `file`.

    It probes with a shared lock, which filelock lacks, so that concurrent checks do not see each other.
    """
    try:
        with file.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def make_private_parents(path: Path) -> None:
    """Create missing parents with mode 0700. `mkdir(parents=True)` would apply it only to the last one."""
    for directory in reversed(path.parents):
        if not directory.is_dir():
            directory.mkdir(mode=0o700, exist_ok=True)


def write_private(path: Path, text: str) -> None:
    """Atomically replace `path` with a file that only its owner can read."""
    make_private_parents(path)
    write_atomically(path, text.encode(), mode=0o600)


def write_atomically(path: Path, content: bytes, *, mode: int = 0o666) -> None:
    """Replace `path` with a synced file that holds `content`. The umask applies to `mode`."""
    temporary_path = path.with_name(f".{secrets.token_hex(8)}.tmp")
    with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
