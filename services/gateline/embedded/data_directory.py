"""An embedded service's private directory, which persists its secret and ports across restarts."""

import asyncio
import json
import secrets
import socket
from collections.abc import Collection
from pathlib import Path

from filelock import BaseFileLock

from gateline.client.embedded_service import LOCK_FILE, SERVICE_FILE, is_copy, read_service_file
from gateline.client.embedded_service import LOOPBACK as LOOPBACK
from gateline.config.files import acquire_lock, write_private
from gateline.core.errors import UnavailableError

# Below the ephemeral port ranges, so that an outgoing connection cannot take a port during a restart.
_PORT_RANGE = range(15_000, 32_000)


async def is_listening(port: int) -> bool:
    try:
        _, writer = await asyncio.open_connection(LOOPBACK, port)
    except OSError:
        return False
    writer.close()
    return True


class DataDirectory:
    """Locked by one process at a time, from `acquire_with_ports` until `release_lock`."""

    secret: str
    ports: list[int]

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._lock: BaseFileLock | None = None

    async def acquire_with_ports(self, port_count: int) -> None:
        if self._lock is not None:
            return
        self._lock = acquire_lock(self.path / LOCK_FILE)
        if self._lock is None:
            raise UnavailableError(f"{self.path} is in use: is `gateline up` already running?")
        self.path.chmod(0o700)
        saved_metadata = read_service_file(self.path)
        self.secret = saved_metadata.get("secret") or secrets.token_hex(32)
        used_ports = [*saved_metadata.get("ports", ()), *saved_metadata.get("previous_ports", ())]
        # On the original's ports, a copy would serve the original's clients whenever the original is stopped.
        preferred_ports = [] if is_copy(self.path) else saved_metadata.get("ports", [])[:port_count]
        if not all(map(_is_port_free, preferred_ports)):
            await asyncio.sleep(1)  # The children of a recently killed parent may still be exiting.
        self.ports = []
        for port in preferred_ports + [None] * (port_count - len(preferred_ports)):
            self.ports.append(
                port if port and _is_port_free(port) else _find_free_port(used_ports + self.ports)
            )
        metadata = {
            "secret": self.secret,
            "ports": self.ports,
            "previous_ports": [port for port in used_ports if port not in self.ports],
            "directory": str(self.path),
        }
        write_private(self.path / SERVICE_FILE, json.dumps(metadata))

    def release_lock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None


def _is_port_free(port: int) -> bool:
    try:
        socket.create_server((LOOPBACK, port)).close()
    except OSError:
        return False
    return True


def _find_free_port(excluded_ports: Collection[int]) -> int:
    for _ in range(1_000):
        port = secrets.choice(_PORT_RANGE)
        if port not in excluded_ports and _is_port_free(port):
            return port
    raise UnavailableError(f"found no free port on {LOOPBACK}")
