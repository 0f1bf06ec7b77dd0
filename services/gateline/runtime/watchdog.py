"""Ties a child process's lifetime to its parent's."""

from collections.abc import Sequence
from pathlib import Path

# The shell forks a watchdog in the child's process group, then execs the child. The watchdog reads a pipe
# whose write end only the parent has. When the parent exits for any reason, it gets EOF and kills the group.
_WATCHDOG_SCRIPT = """
exec 3<&0 </dev/null
(trap '' HUP INT TERM; read -r _ <&3; kill -s KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-
"""


def wrap_with_watchdog(command: Sequence[str | Path]) -> list[str]:
    """Wrap `command` so that it is killed when stdin closes. Run it in a new session, with stdin a pipe."""
    return ["/bin/sh", "-c", _WATCHDOG_SCRIPT, "gateline", *map(str, command)]
