"""Sends a request to the one configured server, at most once."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Final

import aiohttp
from yarl import URL

from gateline.config.proxies import find_proxy
from gateline.tools.errors import ToolCrashed, ToolRefusal
from gateline.tools.openapi.request import HttpRequest

_KEEPALIVE_SECONDS: Final = 1.0
"""Below every common server's idle timeout: a WRITE on a connection that is closing would end UNKNOWN."""
_NOT_CONNECTED_ERRORS: Final = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)


class HttpResponseLost(ToolCrashed):
    """The request may have been received, and no usable response arrived."""

    detail = "the service sent no valid response"


class HttpClient:
    def __init__(self, base_url: str, ca_file: str | None) -> None:
        self._base_url, self._ca_file = URL(base_url), ca_file
        self._session: aiohttp.ClientSession | None = None

    @asynccontextmanager
    async def send_request(
        self, request: HttpRequest, *, connect_timeout: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields the response with its body unread. Raises `ToolRefusal` if nothing was sent."""
        url = URL.build(
            scheme=self._base_url.scheme,
            authority=self._base_url.raw_authority,
            path=self._base_url.raw_path.rstrip("/") + request.path,
            query_string="&".join(request.query),
            encoded=True,
        )
        cookies = "; ".join(filter(None, [request.headers.get("cookie"), *request.cookies]))
        session = self._session or self._open_session()
        async with await session.request(
            request.method,
            url,
            headers=request.headers | ({"cookie": cookies} if cookies else {}),
            data=request.body,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(connect=connect_timeout),
        ) as response:
            yield response

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    def _open_session(self) -> aiohttp.ClientSession:
        try:
            ssl_context = ssl.create_default_context(cafile=self._ca_file) if self._ca_file else True
        except OSError as error:
            raise ToolRefusal(f"ca_file is not usable, so the request was not sent: {error}") from None
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=ssl_context, limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # A stored cookie would pass from one caller to the next.
            headers={"User-Agent": "gateline"},
            skip_auto_headers=["Content-Type"],
            proxy=find_proxy(str(self._base_url)),
            middlewares=[_convert_errors],
        )
        return self._session


async def _convert_errors(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Runs inside aiohttp's retry loop, which would resend a PUT or a DELETE after one of its own errors.

    Only an error's type is reported, because its text may contain the URL, and so an API key.
    """
    try:
        return await send(request)
    except _NOT_CONNECTED_ERRORS as error:
        cause = getattr(error, "certificate_error", None) or getattr(error, "os_error", None)
        detail = getattr(cause, "verify_message", None) or type(cause or error).__name__
        raise ToolRefusal(f"cannot connect to the service ({detail}), so the request was not sent") from None
    except aiohttp.ClientError as error:
        raise HttpResponseLost(f"the service sent no valid response ({type(error).__name__})") from None
