"""An OPA server on a loopback port that requires a bearer token."""

import asyncio
import hashlib
from pathlib import Path

from gateline import programs
from gateline.config.files import write_private
from gateline.core.settings import OpaSettings
from gateline.embedded.data_directory import LOOPBACK, DataDirectory, is_listening
from gateline.embedded.supervisor import ChildProcess

_GC_ENVIRONMENT = {"GOGC": "400"}
"""Less frequent garbage collection: 25% less CPU per decision for 30 MB more memory."""

# Any policy on the server can read this package's values, so it contains only the token's digest.
_ACCESS_RULE = """package system.authz

default allow := false

allow if input.path == ["health"]

allow if crypto.sha256(input.identity) == "{digest}"
"""


class OpaServer:
    """Restarts after a crash with the same address and token, but loses the uploaded policies."""

    def __init__(self, directory: Path) -> None:
        self._data_directory = DataDirectory(directory)
        self._child: ChildProcess | None = None

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    async def start_server(self) -> OpaSettings:
        data_directory = self._data_directory
        await data_directory.acquire_with_ports(1)
        address = f"{LOOPBACK}:{data_directory.ports[0]}"
        if not self._child:
            digest = hashlib.sha256(data_directory.secret.encode()).hexdigest()
            write_private(data_directory.path / "access.rego", _ACCESS_RULE.format(digest=digest))
            command = [
                str(await asyncio.to_thread(programs.ensure_opa)),
                *("run", "--server", f"--addr={address}", "--authentication=token", "--authorization=basic"),
                *("--skip-version-check", "--log-level=error", "--shutdown-grace-period=2", "access.rego"),
            ]
            log_file = data_directory.path / "opa.log"
            self._child = ChildProcess(
                "OPA", command, log_file, env=_GC_ENVIRONMENT, cwd=data_directory.path, grace_period=5
            )
        self._child.start_process()
        await self._child.wait_until(lambda: is_listening(data_directory.ports[0]))
        return OpaSettings(f"http://{address}", data_directory.secret)

    async def stop_server(self) -> None:
        if self._child:
            await self._child.stop_process()
            self._child = None
        self._data_directory.release_lock()
