"""An OPA child process that only this process uses. It needs no TCP port and no configuration.

It listens on a Unix socket in a directory that only this user can access. Requests are plain HTTP/1.0, since
importing an HTTP client would take longer than all the rest of a user's first test.
"""

import asyncio
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from gateline import programs
from gateline.core.errors import UnavailableError
from gateline.engines.rego.server import parse_response

# The watcher reads a pipe that only this process holds open, so OPA exits with it, even after `kill -9`.
_SUPERVISOR_SCRIPT = """
exec 3<&0
"$0" run --server --skip-version-check --log-level error --addr "unix://$1/opa" &
opa=$!
(read -r _ <&3; kill -9 $opa) &
watcher=$!
wait $opa
kill $watcher
rm -f "$1/opa"
rmdir "$1"
"""


class PrivateOpaServer:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._socket_path = ""
        self._start_lock = asyncio.Lock()

    async def send_request(self, method: str, path: str, body: bytes = b"") -> tuple[int, Any]:
        message = f"{method} /v1/{path} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
        try:
            try:
                return await self._send_message(message)
            except ConnectionError, asyncio.IncompleteReadError:
                return await self._send_message(message)  # OPA was exiting, and every request is idempotent
        except (OSError, asyncio.IncompleteReadError) as error:
            raise UnavailableError(f"the private OPA process failed: {error}") from error

    async def aclose(self) -> None:
        process, self._process = self._process, None
        if process:
            # Send a line rather than rely on EOF, because a forked child may also hold the pipe open.
            await asyncio.to_thread(process.communicate, b"\n")

    async def _send_message(self, message: bytes) -> tuple[int, Any]:
        reader, writer = await self._open_connection()
        try:
            writer.write(message)
            response_header = await reader.readuntil(b"\r\n\r\n")
            return parse_response(int(response_header.split()[1]), await reader.read())
        finally:
            writer.transport.abort()  # this also cancels an abandoned evaluation

    async def _open_connection(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        async with self._start_lock:
            started = False
            while True:
                if self._process is None or self._process.poll() is not None:
                    if started:
                        raise UnavailableError("the private OPA process exited at startup: try `opa version`")
                    self._start_process(await asyncio.to_thread(programs.ensure_opa))
                    started = True
                try:
                    return await asyncio.open_unix_connection(self._socket_path)
                except FileNotFoundError, ConnectionRefusedError:
                    await asyncio.sleep(0.002)

    def _start_process(self, program: Path) -> None:
        directory = tempfile.mkdtemp(prefix="gateline-")
        self._socket_path = f"{directory}/opa"
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SUPERVISOR_SCRIPT, program, directory],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # OPA must survive Ctrl-C: in-flight calls still need their decisions
        )
