"""Relays a stdio server's stderr during startup only, because later output may contain call arguments."""

import asyncio
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

_READ_SIZE = 1 << 20
"""At least a pipe's capacity, so that one read empties it."""


class StderrRelay:
    """A pipe whose content is copied to this process's standard error until `mute_output`, then discarded."""

    def __init__(self, redact_secrets: Callable[[str], str]) -> None:
        self._redact_secrets = redact_secrets
        self._is_muted = False
        self._read_fd: int | None = None

    @contextmanager
    def open_pipe(self) -> Iterator[TextIO]:
        """Yields the write end, for the child process."""
        loop = asyncio.get_running_loop()
        self._read_fd, write_fd = os.pipe()
        os.set_blocking(self._read_fd, False)
        loop.add_reader(self._read_fd, self._drain_pipe)
        with os.fdopen(write_fd, "w") as write_end:
            try:
                yield write_end
            finally:
                self._drain_pipe()
                loop.remove_reader(self._read_fd)
                os.close(self._read_fd)
                self._read_fd = None

    def mute_output(self) -> None:
        if not self._is_muted:
            self._drain_pipe()
            self._is_muted = True

    def _drain_pipe(self) -> None:
        if self._read_fd is None:
            return
        with suppress(OSError):  # The pipe is empty, or this process's standard error is closed.
            data = os.read(self._read_fd, _READ_SIZE)
            if not self._is_muted:
                text = self._redact_secrets(data.decode(errors="replace"))
                print(text, end="", file=sys.__stderr__ or sys.stderr, flush=True)
