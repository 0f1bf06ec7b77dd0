"""The stdio transport. Unlike the SDK's, it bounds each message and passes only the named variables."""

import json
import os
import re
import shutil
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import anyio
from anyio.abc import Process
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream
from mcp import types
from mcp.os.posix.utilities import terminate_posix_process_tree
from mcp.shared.message import SessionMessage

from gateline.core.errors import ConfigError
from gateline.tools.mcp.limits import MessageMeter

_EXIT_TIMEOUT = 2.0
_MESSAGE_START = re.compile(r'(?:\[\s*)?\{\s*"(?:jsonrpc|id|result|error|method|params)"\s*:')
_MAX_START_CANDIDATES = 16
_CLOSED_ERRORS = (anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


@asynccontextmanager
async def open_stdio_transport(settings: Mapping[str, Any], root: Path, stderr: TextIO) -> AsyncIterator[Any]:
    environment = {name: os.environ[name] for name in settings.get("pass_env", ()) if name in os.environ}
    process = await anyio.open_process(
        _resolve_command(settings["command"], root),
        env=environment,
        stderr=stderr,
        cwd=root,
        start_new_session=True,
    )
    incoming_writer, incoming = anyio.create_memory_object_stream[SessionMessage]()
    outgoing, outgoing_reader = anyio.create_memory_object_stream[SessionMessage]()
    with incoming_writer, incoming, outgoing, outgoing_reader:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_read_messages, process, incoming_writer)
            tasks.start_soon(_write_messages, process, outgoing_reader, incoming_writer)
            try:
                yield incoming, outgoing
            finally:
                with anyio.CancelScope(shield=True):
                    await _stop_process(process)
                tasks.cancel_scope.cancel()


def _resolve_command(command: list[str], root: Path) -> list[str]:
    home = str(Path.home())
    name, *arguments = (home + word[1:] if (word + "/").startswith("~/") else word for word in command)
    program = shutil.which(str(root / name) if "/" in name else name)
    if program is None:
        raise ConfigError(f"the program {command[0]!r} was not found, or is not executable")
    return [program, *arguments]


async def _read_messages(process: Process, incoming: MemoryObjectSendStream[SessionMessage]) -> None:
    assert process.stdout
    line, meter = bytearray(), MessageMeter()
    with incoming, suppress(*_CLOSED_ERRORS):
        async for chunk in process.stdout:
            for index, part in enumerate(chunk.split(b"\n")):
                if index:
                    for message in _replace_oversized(meter) if meter.is_oversized else _parse_line(line):
                        await incoming.send(SessionMessage(message))
                    line, meter = bytearray(), MessageMeter()
                meter.add_chunk(part)
                if meter.is_oversized:
                    line.clear()
                else:
                    line += part


def _replace_oversized(meter: MessageMeter) -> Iterator[types.JSONRPCMessage]:
    """Yield an error for the waiting request. Its data is an `OversizedOutput` if the answer was a result."""
    if (request_id := meter.find_request_id()) is not None:
        error = types.ErrorData(
            code=types.INTERNAL_ERROR, message="its answer is over 8 MiB", data=meter.describe_result()
        )
        yield types.JSONRPCError(jsonrpc="2.0", id=request_id, error=error)


def _parse_line(line: bytearray) -> list[types.JSONRPCMessage]:
    """Return the message or batch with which `line` ends. A server's own prints may precede it."""
    text = line.decode(errors="replace")
    starts = (match.start() for match in _MESSAGE_START.finditer(text, 1))
    for start in (0, *islice(starts, _MAX_START_CANDIDATES)):
        with suppress(ValueError, RecursionError):
            value = json.loads(text[start:])
            members = value if isinstance(value, list) else [value]
            return [types.jsonrpc_message_adapter.validate_python(item, by_name=False) for item in members]
    return []


async def _write_messages(
    process: Process,
    outgoing: MemoryObjectReceiveStream[SessionMessage],
    incoming: MemoryObjectSendStream[SessionMessage],
) -> None:
    assert process.stdin
    with outgoing:
        try:
            async for item in outgoing:
                text = item.message.model_dump_json(by_alias=True, exclude_unset=True)
                await process.stdin.send(text.encode() + b"\n")
        except _CLOSED_ERRORS:
            incoming.close()  # Otherwise the request would wait for a server that cannot read it.


async def _stop_process(process: Process) -> None:
    """Close the server's input, and end its process group if it does not exit."""
    assert process.stdin and process.stdout
    with suppress(*_CLOSED_ERRORS), anyio.move_on_after(_EXIT_TIMEOUT):
        await process.stdin.aclose()
        await process.wait()
    if process.returncode is None:
        await terminate_posix_process_tree(process, _EXIT_TIMEOUT)
    with suppress(*_CLOSED_ERRORS), anyio.move_on_after(_EXIT_TIMEOUT):
        await process.aclose()
