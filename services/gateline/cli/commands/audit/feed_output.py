"""Writes a feed to standard output. The next batch is requested once a file is synced or a pipe is read."""

import array
import asyncio
import fcntl
import json
import os
import select
import stat
import sys
import termios
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any

from gateline.core.errors import GatelineError

_DRAIN_POLL_SECONDS = 0.01


async def write_feed(batches: AsyncGenerator[list[dict[str, Any]]]) -> None:
    """Run until SIGINT or SIGTERM."""
    from gateline.runtime.process import create_stop_event, run_unless_stopped

    await run_unless_stopped(create_stop_event(), _write_batches(batches))


async def _write_batches(batches: AsyncGenerator[list[dict[str, Any]]]) -> None:
    descriptor = sys.stdout.fileno()
    mode = os.fstat(descriptor).st_mode
    prefix = b"\n" if stat.S_ISREG(mode) and _has_partial_line(descriptor) else b""
    async with aclosing(batches):
        async for events in batches:
            lines = "".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events)
            try:
                await _write_bytes(descriptor, prefix + lines.encode(), is_file=stat.S_ISREG(mode))
                prefix = b""
                if stat.S_ISREG(mode):
                    os.fsync(descriptor)
                elif stat.S_ISFIFO(mode):
                    await _wait_until_read(descriptor)
            except OSError as error:
                raise GatelineError(
                    f"cannot write to standard output: {error.strerror}."
                    f" The next run resumes at record {events[0]['seq']}"
                ) from None


def _has_partial_line(descriptor: int) -> bool:
    """A killed run may have left one, which would corrupt the first line that is appended to it."""
    if not (size := os.fstat(descriptor).st_size):
        return False
    with suppress(OSError), Path("/dev/stdout").open("rb") as file:
        return os.pread(file.fileno(), 1, size - 1) != b"\n"
    return True


async def _write_bytes(descriptor: int, content: bytes, *, is_file: bool) -> None:
    """Never blocks on a slow reader, so that signals are handled and the broker's connections stay open."""
    remaining = memoryview(content)
    while remaining:
        if is_file or select.select([], [descriptor], [], 0)[1]:
            remaining = remaining[
                os.write(descriptor, remaining if is_file else remaining[: select.PIPE_BUF]) :
            ]
        else:
            await asyncio.sleep(_DRAIN_POLL_SECONDS / 10)


async def _wait_until_read(descriptor: int) -> None:
    """What is still in a pipe is lost if its reader exits."""
    poller, unread_bytes = select.poll(), array.array("i", [0])
    poller.register(descriptor, select.POLLERR)
    while True:
        has_no_reader = bool(poller.poll(0))
        fcntl.ioctl(descriptor, termios.FIONREAD, unread_bytes)
        if not unread_bytes[0]:
            return
        if has_no_reader:
            raise BrokenPipeError(0, "Broken pipe")
        await asyncio.sleep(_DRAIN_POLL_SECONDS)
