"""Child processes that are restarted after a crash and killed when their parent exits."""

import asyncio
import contextlib
import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Protocol, Self

from gateline.config.disk_space import describe_full_disk
from gateline.core.errors import UnavailableError
from gateline.runtime.watchdog import wrap_with_watchdog

logger = logging.getLogger(__name__)

MAX_LOG_BYTES = 8 * 2**20
_BACKOFF_RESET_SECONDS = 10.0
_MAX_BACKOFF = 10.0
_READY_MARKER = b"\nready"


class ChildProcess:
    """Runs `command` and restarts it whenever it exits, from `start` until `stop` or `kill`.

    It runs in a new session, so a terminal's Ctrl-C reaches only the parent. Its output goes to `log_file`,
    which is rotated to `<log_file>.1` at `MAX_LOG_BYTES`. Monitoring uses threads, so a busy event loop does
    not delay it.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        log_file: Path,
        *,
        env: Mapping[str, str] | None = None,
        inherited_env: Mapping[str, str] = os.environ,
        cwd: Path | None = None,
        grace_period: float = 10.0,
    ) -> None:
        """`env` extends `inherited_env`. `grace_period` is the seconds from SIGTERM to SIGKILL."""
        self.name = name
        self.log_file = log_file
        self.crash_count = 0
        """The number of exits that `stop` or `kill` did not request."""
        self.is_ready = False
        """Whether the running process has printed a line that starts with "ready"."""
        self._command = wrap_with_watchdog(command)
        self._env = {**inherited_env, **(env or {})}
        self._cwd = cwd
        self._grace_period = grace_period
        self._process: subprocess.Popen[bytes] | None = None
        self._monitor_thread: threading.Thread | None = None
        self._stop_requested = threading.Event()
        self._spawn_lock = threading.Lock()
        self._log_lock = threading.Lock()

    @property
    def pid(self) -> int | None:
        """The process id, or None while the process is not running."""
        process = self._process
        return process.pid if process and process.returncode is None else None

    def start_process(self) -> None:
        if self._monitor_thread and self._monitor_thread.is_alive():
            return
        self.log_file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.log_file.touch(0o600)
        self._stop_requested.clear()
        self._process = self._spawn_process()
        self._monitor_thread = threading.Thread(target=self._run_restart_loop, name=self.name, daemon=True)
        self._monitor_thread.start()

    def remove_option_on_restart(self, option: str) -> None:
        """Omit `option` from the command on every restart, so that it takes effect only once."""
        self._command = [argument for argument in self._command if argument != option]

    async def wait_until(self, condition: Callable[[], Awaitable[bool]], timeout: float = 120.0) -> None:
        """Poll until `condition` is true.

        After two crashes or `timeout` seconds, kill the child and raise `UnavailableError` with the end of
        its log.
        """
        deadline, initial_crash_count = time.monotonic() + timeout, self.crash_count
        while not await condition():
            if self.crash_count > initial_crash_count + 1 or time.monotonic() > deadline:
                await self.kill_process()
                if full_disk := describe_full_disk(self.log_file.parent):
                    raise UnavailableError(f"{self.name} did not start, because {full_disk}")
                raise UnavailableError(
                    f"{self.name} did not start. The end of {self.log_file}:\n{self.read_log_tail()}"
                )
            await asyncio.sleep(0.05)

    async def wait_until_ready(self, timeout: float = 120.0) -> None:
        async def is_ready() -> bool:
            return self.is_ready

        await self.wait_until(is_ready, timeout)

    def read_log_tail(self, line_count: int = 20) -> str:
        with self._log_lock:
            return "\n".join(self.log_file.read_text(errors="replace").splitlines()[-line_count:])

    async def stop_process(self) -> None:
        await self._send_signal_and_wait(signal.SIGTERM, self._grace_period)
        await self.kill_process()

    async def kill_process(self) -> None:
        """Send SIGKILL. The process is not restarted until `start`."""
        await self._send_signal_and_wait(signal.SIGKILL, None)

    async def _send_signal_and_wait(self, signal_number: signal.Signals, timeout: float | None) -> None:
        with self._spawn_lock:
            self._stop_requested.set()
            if self._process:
                self._process.send_signal(signal_number)
        if self._monitor_thread:
            await asyncio.to_thread(self._monitor_thread.join, timeout)

    def _spawn_process(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            self._command,
            env=self._env,
            cwd=self._cwd,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def _run_restart_loop(self) -> None:
        backoff, reported_cause = 0.0, None
        while process := self._process:
            start_time = time.monotonic()
            exit_code = self._wait_for_exit(process)
            if self._stop_requested.is_set():
                return
            self.crash_count += 1
            if time.monotonic() - start_time > _BACKOFF_RESET_SECONDS:
                backoff = 0.0
            if (full_disk := describe_full_disk(self.log_file.parent)) is None:
                message = "%s ended (status %d); restarting in %g s. See %s"
                logger.warning(message, self.name, exit_code, backoff, self.log_file)
            elif full_disk != reported_cause:
                logger.warning("%s ended, and restarts until it stays up: %s", self.name, full_disk)
            reported_cause = full_disk
            self._stop_requested.wait(backoff)
            backoff = min(max(2 * backoff, 0.25), _MAX_BACKOFF)
            self._restart_process()

    def _restart_process(self) -> None:
        while True:
            with self._spawn_lock:
                try:
                    self._process = None if self._stop_requested.is_set() else self._spawn_process()
                    return
                except OSError as error:
                    logger.warning("%s cannot be restarted yet: %s", self.name, error)
            self._stop_requested.wait(_MAX_BACKOFF)

    def _wait_for_exit(self, process: subprocess.Popen[bytes]) -> int:
        assert process.stdin and process.stdout
        log_thread = threading.Thread(target=self._copy_to_log, args=[process.stdout], daemon=True)
        log_thread.start()
        exit_code = process.wait()
        process.stdin.close()  # The watchdog now kills the rest of the process group.
        log_thread.join(1)
        self.is_ready = False
        return exit_code

    def _copy_to_log(self, output: IO[bytes]) -> None:
        recent_output = b"\n"
        with output:
            while chunk := output.read(65_536):
                recent_output = recent_output[-len(_READY_MARKER) :] + chunk
                self.is_ready = self.is_ready or _READY_MARKER in recent_output
                # A full disk must not block the child on its next line of output.
                with self._log_lock, contextlib.suppress(OSError):
                    self.log_file.touch(0o600)
                    if self.log_file.stat().st_size + len(chunk) > MAX_LOG_BYTES:
                        self.log_file.replace(f"{self.log_file}.1")
                        self.log_file.touch(0o600)
                    with self.log_file.open("ab") as file:
                        file.write(chunk)


class ManagedService[Started](Protocol):
    async def start_server(self) -> Started: ...

    async def stop_server(self) -> None: ...


class Supervisor:
    """Runs services and child processes. `stop` stops all children, then the services in reverse order."""

    def __init__(self, log_directory: Path) -> None:
        self.children: dict[str, ChildProcess] = {}
        self._log_directory = log_directory
        self._exit_stack = contextlib.AsyncExitStack()

    async def start_service[Started](self, service: ManagedService[Started]) -> Started:
        """Start an `EmbeddedBroker`, an `EmbeddedCluster` or an `OpaServer`, and return its settings."""
        self._exit_stack.push_async_callback(service.stop_server)
        return await service.start_server()

    def spawn_child(
        self,
        name: str,
        command: Sequence[str | Path],
        *,
        env: Mapping[str, str] | None = None,
        inherited_env: Mapping[str, str] = os.environ,
        cwd: Path | None = None,
        grace_period: float = 10.0,
    ) -> ChildProcess:
        child = ChildProcess(
            name,
            command,
            self._log_directory / f"{name}.log",
            env=env,
            inherited_env=inherited_env,
            cwd=cwd,
            grace_period=grace_period,
        )
        self.children[name] = child
        child.start_process()
        return child

    async def stop_processes(self) -> None:
        async with self._exit_stack:
            await asyncio.gather(*(child.stop_process() for child in self.children.values()))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop_processes()
