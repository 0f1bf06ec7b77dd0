"""Raises and checks RLIMIT_NOFILE. Each partition of each stage uses several file descriptors."""

import resource
from contextlib import suppress

from gateline.core.errors import ConfigError

# macOS reports no hard limit, yet refuses a soft one above its own maximum, which can be 10,240.
_SOFT_LIMITS = (65_536, 10_240)
_FILES_PER_PROCESS, _FILES_PER_STAGE, _FILES_PER_PARTITION = 20, 4, 5
_FILES_PER_BROKER = 140


def raise_open_file_limit() -> None:
    """Raise the soft limit towards the hard one. Child processes inherit it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for target in _SOFT_LIMITS:
        limit = target if hard == resource.RLIM_INFINITY else min(target, hard)
        if soft == resource.RLIM_INFINITY or soft >= limit:
            return
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return


def check_open_file_limit(stage_count: int, partition_count: int, *, is_broker: bool = False) -> None:
    """Raise `ConfigError` if the soft limit is too low for these stages, or their broker if `is_broker`."""
    required = _FILES_PER_BROKER if is_broker else _FILES_PER_PROCESS
    required += stage_count * (_FILES_PER_STAGE + _FILES_PER_PARTITION * partition_count)
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < required:
        raise ConfigError(
            f"{stage_count} stages on {partition_count} partitions need about {required} open files, and the"
            f" hard limit is {soft}: raise it (ulimit -Hn, or LimitNOFILE in a systemd unit)"
        )
