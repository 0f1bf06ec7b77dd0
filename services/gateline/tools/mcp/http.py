"""The Streamable HTTP transport, with each request's own headers, its status, and a bound on its answer."""

import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, asynccontextmanager
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client

from gateline.core.addresses import is_loopback_url
from gateline.core.errors import ConfigError
from gateline.tools.mcp.exchange import Exchange, current_exchange
from gateline.tools.mcp.limits import MAX_ESCAPED_MESSAGE_BYTES, MessageMeter

_EVENT_END = re.compile(rb"\n\r?\n|\r\r")


@asynccontextmanager
async def open_http_transport(
    settings: Mapping[str, Any], get_default_headers: Callable[[], Mapping[str, str]]
) -> AsyncIterator[Any]:
    """`get_default_headers` serves the requests that the SDK makes by itself, such as the event stream's."""

    async def add_headers(request: httpx2.Request) -> None:
        exchange = current_exchange.get()
        request.headers.update(get_default_headers() if exchange.headers is None else exchange.headers)

    try:
        ssl_context = ssl.create_default_context(cafile=settings.get("ca_file"))
    except OSError as error:
        raise ConfigError(f"cannot load ca_file: {error.strerror}") from None
    async with (
        httpx2.AsyncClient(
            trust_env=not is_loopback_url(settings["url"]),
            verify=ssl_context,
            # The executor limits both the duration and the concurrency of calls.
            timeout=httpx2.Timeout(10, read=None),
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"request": [add_headers], "response": [_observe_response]},
        ) as client,
        streamable_http_client(
            settings["url"],
            http_client=client,
            max_sse_event_size=2 * MAX_ESCAPED_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        ) as streams,
    ):
        yield streams


async def _observe_response(response: httpx2.Response) -> None:
    exchange = current_exchange.get()
    if response.request.method == "POST":
        exchange.responses.append(response)
    read_chunks = response.aiter_bytes
    # The SDK has no limit for a JSON body. This method yields every body, after decompression.
    response.aiter_bytes = lambda chunk_size=None: _limit_messages(  # type: ignore[method-assign]
        read_chunks(chunk_size), response, exchange
    )


async def _limit_messages(
    chunks: AsyncGenerator[bytes], response: httpx2.Response, exchange: Exchange
) -> AsyncGenerator[bytes]:
    is_event_stream = response.headers.get("content-type", "").lower().startswith("text/event-stream")
    meter, last_bytes = MessageMeter(), b""
    async with aclosing(chunks):
        async for chunk in chunks:
            parts = _EVENT_END.split(last_bytes + chunk) if is_event_stream else [chunk]
            parts[0] = parts[0][len(last_bytes) :]
            for index, part in enumerate(parts):
                meter = MessageMeter() if index else meter
                meter.add_chunk(part)
                if meter.is_oversized:
                    exchange.is_oversized, exchange.omitted_output = True, meter.describe_result()
                    if is_event_stream:  # After any other error, the SDK would resume the stream.
                        raise httpx2.SSEError("the event is over the output limit")
                    raise httpx2.ReadError("the body is over the output limit")
            last_bytes = chunk[-2:] if is_event_stream else b""
            yield chunk
