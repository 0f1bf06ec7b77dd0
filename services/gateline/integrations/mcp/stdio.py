"""The stdio transport for `McpServer`."""

import asyncio
import os
import stat
import sys
from collections.abc import AsyncIterator
from typing import Any, Self

import anyio
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage

from gateline.core.errors import GatelineError
from gateline.integrations.mcp.server import McpServer
from gateline.integrations.mcp.strict_messages import MAX_MESSAGE_BYTES, reject_inexact_call


async def serve_stdio(mcp_server: McpServer) -> None:
    """Serves requests until the client closes standard input."""
    pipes: Any = await _StdioPipes.connect_pipes() if _is_pipe(0) and _is_pipe(1) else None

    async def read_lines() -> AsyncIterator[str]:
        async for line in pipes or anyio.wrap_file(sys.stdin.buffer):
            if rejection := reject_inexact_call(line):
                await responses.send(SessionMessage(rejection))
            else:
                yield line.decode(errors="replace")

    lines: Any = read_lines()
    async with stdio_server(lines, pipes) as (incoming, outgoing), outgoing:
        responses = _ResponseWriter(pipes) if pipes else outgoing
        await mcp_server.server.run(incoming, responses, mcp_server.server.create_initialization_options())


class _StdioPipes:
    """Non-blocking stdin and stdout for the SDK, whose own wrappers cost three thread switches per call."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def connect_pipes(cls) -> _StdioPipes:
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader(MAX_MESSAGE_BYTES)
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), sys.stdin)
        transport, protocol = await loop.connect_write_pipe(
            lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader()), sys.stdout
        )
        transport.set_write_buffer_limits(0)  # `flush` then empties the buffer, so exit loses no response.
        return cls(reader, asyncio.StreamWriter(transport, protocol, None, loop))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for line in self._reader:
                yield line
        except ValueError:
            raise GatelineError(f"the client sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB") from None

    async def write(self, text: str) -> None:
        self._writer.write(text.encode())

    async def flush(self) -> None:
        await self._writer.drain()


class _ResponseWriter:
    """Writes each response from the handler's task, avoiding the SDK's queue and writer task."""

    def __init__(self, pipes: _StdioPipes) -> None:
        self._pipes = pipes

    async def send(self, response: SessionMessage, /) -> None:
        try:
            await self._pipes.write(
                response.message.model_dump_json(by_alias=True, exclude_unset=True) + "\n"
            )
            await self._pipes.flush()
        except OSError, RuntimeError:  # uvloop raises RuntimeError on a closed pipe.
            raise anyio.BrokenResourceError from None

    async def aclose(self) -> None:
        pass

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        pass


def _is_pipe(descriptor: int) -> bool:
    mode = os.fstat(descriptor).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)
