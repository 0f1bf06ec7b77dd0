"""One connection to an MCP server, over stdio or Streamable HTTP."""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from mcp import Client, types
from mcp.client import MCPMessage, SendNext

from gateline.tools.imported.credentials import Credentials
from gateline.tools.mcp.definitions import remove_invalid_tools
from gateline.tools.mcp.exchange import Exchange, current_exchange
from gateline.tools.mcp.http import open_http_transport
from gateline.tools.mcp.stderr import StderrRelay
from gateline.tools.mcp.stdio import open_stdio_transport

# The SDK's client logs the text of a message that it cannot parse, which may hold an output or a secret.
logging.getLogger("mcp.client").setLevel(logging.CRITICAL)


class McpConnection:
    """The session runs in a task of its own, since the SDK must enter and exit it in the same task."""

    client: Client

    def __init__(
        self, settings: Mapping[str, Any], root: Path, get_headers: Callable[[], Mapping[str, str]]
    ) -> None:
        self._settings, self._root, self._get_headers = settings, root, get_headers
        self._stderr = StderrRelay(Credentials(settings, root).redact_secrets)
        self._task: asyncio.Task[None] | None = None
        self._cancel_scope = anyio.CancelScope()
        self.handshake = Exchange()

    async def open(self, *, is_legacy: bool) -> None:
        """With `is_legacy`, the first request is `initialize`. Call `close` even if this raises."""
        opened: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._run_session(opened, is_legacy), context=contextvars.Context())
        await asyncio.wait([opened, self._task], return_when=asyncio.FIRST_COMPLETED)
        if self._task.done():
            self._task.result()

    async def close(self) -> None:
        self._cancel_scope.cancel()
        if self._task:
            await asyncio.wait([self._task])
            if not self._task.cancelled():
                self._task.exception()  # Already reported to each request that it failed.

    def end_startup(self) -> None:
        """Mutes stderr. Call before the first tool call: erasure cannot delete arguments from logs."""
        if not self._settings.get("log_stderr"):
            self._stderr.mute_output()

    async def _run_session(self, opened: asyncio.Future[None], is_legacy: bool) -> None:
        current_exchange.set(self.handshake)
        client = Client(
            self._open_transport(),
            mode="legacy" if is_legacy else "auto",
            cache=None,
            validate_tool_results=False,  # The call has already run, and must be recorded as executed.
            elicitation_callback=_decline_elicitation,
            middleware=[_record_result],
        )
        with self._cancel_scope:
            async with client as self.client:
                opened.set_result(None)
                await anyio.sleep_forever()

    @asynccontextmanager
    async def _open_transport(self) -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            if "command" in self._settings:
                stderr = stack.enter_context(self._stderr.open_pipe())
                transport = open_stdio_transport(self._settings, self._root, stderr)
            else:
                transport = open_http_transport(self._settings, self._get_headers)
            yield await stack.enter_async_context(transport)


async def _record_result(message: MCPMessage[Any], call_next: SendNext) -> dict[str, Any]:
    """Keep each result from the SDK's validation, which rejects a whole message for one invalid part."""
    result = await call_next(message)
    if message.method in ("tools/list", "tools/call"):
        current_exchange.get().raw_results.append(result)
    if message.method == "tools/list":
        return remove_invalid_tools(result, message.context.protocol_version)
    return result


async def _decline_elicitation(context: object, params: object) -> types.ElicitResult:
    return types.ElicitResult(action="decline")
