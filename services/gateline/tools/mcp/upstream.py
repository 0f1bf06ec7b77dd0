"""Lists and calls the tools of an MCP server, and reconnects when the connection fails."""

import asyncio
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mcp import MCPError, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from pydantic import TypeAdapter, ValidationError

from gateline.core.errors import UnavailableError
from gateline.tools.errors import ToolFailed, ToolRefusal
from gateline.tools.imported.upstream import (
    Listing,
    OversizedOutput,
    ToolRequest,
    UnauthorizedCall,
    UnauthorizedListing,
)
from gateline.tools.mcp.connection import McpConnection
from gateline.tools.mcp.definitions import build_listing
from gateline.tools.mcp.errors import describe_connection_error, describe_rejection
from gateline.tools.mcp.exchange import Exchange, current_exchange

_START_TIMEOUT = 60.0
_MAX_PAGES = 1000
_MAX_LISTING_BYTES = 32 * 2**20
_CONTENT_BLOCK: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)


class McpUpstream:
    """The `Upstream` for a `[tools.NAME.mcp]` table. Only `list_definitions` connects."""

    is_live = True

    def __init__(self, settings: Mapping[str, Any], root: Path) -> None:
        self._settings, self._root = settings, root
        self._start_timeout: float = settings.get("start_timeout", _START_TIMEOUT)
        self._connection: McpConnection | None = None
        self._headers: Mapping[str, str] = {}
        self._running_call_count = 0
        self._entries: list[Any] | None = None
        self._listing = Listing([])

    async def list_definitions(self, headers: Mapping[str, str]) -> Listing:
        self._headers = headers
        if connection := self._connection:
            exchange = Exchange(headers)
            try:
                return await self._wait_for_listing(connection, exchange)
            except Exception as error:
                # Closing a connection that still works would lose the results of its running calls.
                if self._running_call_count and not self._is_connection_lost(error):
                    raise self._build_unavailable_error(error, exchange) from None
                await self.close()
        return await self._connect()

    async def call_tool(self, request: ToolRequest) -> Any:
        if (connection := self._connection) is None:
            raise ToolRefusal("the connection to the MCP server was lost, so the call was not sent")
        # By default an error may follow a side effect: SDKs report any exception in the tool as an error.
        error_type = ToolRefusal if request.table.get("errors_have_no_effect") else ToolFailed
        exchange = Exchange({**request.headers, **request.trace_context})
        try:
            await self._send_call(connection, request, exchange)
        except MCPError as error:
            if (
                oversized := error.data
                if isinstance(error.data, OversizedOutput)
                else exchange.omitted_output
            ):
                return oversized
            if cause := describe_rejection(error, exchange):
                raise (UnauthorizedCall if exchange.is_unauthorized else ToolRefusal)(cause) from None
            if error.code == types.INVALID_PARAMS:  # Some SDKs use it for an invalid output too.
                request.call.function_started = True
                raise error_type(error.message) from None
            raise
        except ValidationError:
            if not exchange.raw_results:
                raise
        (result,) = exchange.raw_results
        if result.get("resultType") == "input_required":
            # Without `requestState` a retry starts from the beginning, so no work can have been done.
            error_type = ToolRefusal if result.get("requestState") is None else error_type
            raise error_type("the MCP server asked for more input, which was declined")
        request.call.function_started = True
        output = _convert_result(result)
        if result.get("isError"):
            raise error_type(
                "\n".join(block["text"] for block in output["content"] if block["type"] == "text")
            )
        return output

    async def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            await connection.close()

    async def _send_call(self, connection: McpConnection, request: ToolRequest, exchange: Exchange) -> None:
        meta: Any = dict(request.trace_context) or None
        self._running_call_count += 1
        try:
            with current_exchange.set(exchange):
                # Not `Client.call_tool`, which may send the call again.
                await connection.client.session.call_tool(
                    request.name, request.arguments, meta=meta, allow_input_required=True
                )
        finally:
            self._running_call_count -= 1

    def _is_connection_lost(self, error: Exception) -> bool:
        """Over HTTP, a network error fails only one request."""
        lost_type = ConnectionClosedError if "command" in self._settings else SessionNotFoundError
        return isinstance(error, lost_type)

    async def _connect(self, *, is_legacy: bool = False) -> Listing:
        connection = McpConnection(self._settings, self._root, lambda: self._headers)
        try:
            async with asyncio.timeout(self._start_timeout):
                await connection.open(is_legacy=is_legacy)
                listing = await self._fetch_listing(connection, connection.handshake)
        except BaseException as error:
            await connection.close()
            if not isinstance(error, Exception):
                raise
            # Servers on older SDKs exit, or stop reading, unless `initialize` is their first request.
            if "command" in self._settings and not is_legacy:
                return await self._connect(is_legacy=True)
            raise self._build_unavailable_error(error, connection.handshake) from None
        connection.end_startup()
        self._connection = connection
        return listing

    async def _wait_for_listing(self, connection: McpConnection, exchange: Exchange) -> Listing:
        """The timeout restarts while calls run, since a server may handle its requests serially."""
        fetch_task = asyncio.create_task(self._fetch_listing(connection, exchange))
        try:
            while True:
                had_running_calls = self._running_call_count > 0
                await asyncio.wait([fetch_task], timeout=self._start_timeout)
                if fetch_task.done():
                    return fetch_task.result()
                if not (had_running_calls or self._running_call_count):
                    raise TimeoutError
        finally:
            fetch_task.cancel()

    async def _fetch_listing(self, connection: McpConnection, exchange: Exchange) -> Listing:
        with current_exchange.set(exchange):
            entries = await _fetch_entries(connection, exchange)
        client = connection.client
        if entries != self._entries or (client.instructions or "") != self._listing.instructions:
            self._listing = build_listing(entries, client.protocol_version, client.instructions or "")
            self._entries = entries
        return self._listing

    def _build_unavailable_error(self, error: Exception, exchange: Exchange) -> UnavailableError:
        cause = describe_connection_error(error, exchange)
        if command := self._settings.get("command"):
            hint = "Its own messages are in the log. It gets only the variables that pass_env names"
            return UnavailableError(f"the MCP server {command[0]!r} did not start: {cause}. {hint}")
        host = self._settings["url"].split("/")[2]
        error_type = UnauthorizedListing if exchange.is_unauthorized else UnavailableError
        return error_type(f"the MCP server at {host} cannot be used: {cause}")


async def _fetch_entries(connection: McpConnection, exchange: Exchange) -> list[Any]:
    """An empty cursor is a cursor. Servers that mean "no more" by it reject it or send a page again."""
    pages: list[list[Any]] = []
    cursor, size = None, 0
    while len(pages) < _MAX_PAGES:
        try:
            next_cursor = (await connection.client.list_tools(cursor=cursor)).next_cursor
        except MCPError as error:
            if cursor != "" or error.code != types.INVALID_PARAMS:
                raise
            break
        page = exchange.raw_results.pop()["tools"]
        if cursor == "" and any(_list_names(page) == _list_names(earlier) for earlier in pages):
            break
        pages.append(page)
        if (cursor := next_cursor) is None:
            break
        if (size := size + len(json.dumps(page))) > _MAX_LISTING_BYTES:
            raise UnavailableError(f"its list of tools is over {_MAX_LISTING_BYTES >> 20} MiB")
    else:
        raise UnavailableError(f"its list of tools has over {_MAX_PAGES} pages")
    return [entry for page in pages for entry in page]


def _list_names(page: list[Any]) -> list[str]:
    return sorted(str(entry.get("name")) for entry in page if isinstance(entry, dict))


def _convert_result(result: dict[str, Any]) -> dict[str, Any]:
    """The tool has run, so a part that is not valid MCP becomes text instead of an error."""
    content = result.get("content") or []
    output = {
        "content": [_convert_block(block) for block in (content if isinstance(content, list) else [content])]
    }
    if (structured := result.get("structuredContent")) is not None:
        output["structuredContent"] = structured
    elif "content" not in result and (fields := result.keys() - {"_meta", "resultType", "isError"}):
        output["content"] = [_convert_block({name: result[name] for name in sorted(fields)})]
    return output


def _convert_block(block: Any) -> Any:
    try:
        valid_block = _CONTENT_BLOCK.validate_python(block, by_name=False)
        return valid_block.model_dump(mode="json", by_alias=True, exclude_none=True)
    except ValueError:
        return {"type": "text", "text": block if isinstance(block, str) else json.dumps(block)}
