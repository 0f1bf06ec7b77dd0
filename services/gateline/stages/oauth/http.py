"""Requests to an upstream and its authorization server. No error has a response's text."""

import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any

import aiohttp

from gateline.config.proxies import find_proxy
from gateline.core.errors import GatelineError

_TIMEOUT = aiohttp.ClientTimeout(total=60, connect=10)
"""Far longer than a call waits, since a refresh that is abandoned can lose the rotated refresh token."""
_MAX_BODY_BYTES = 2**18


class OAuthError(GatelineError):
    """Its message is safe to show to the caller and to log."""


@asynccontextmanager
async def send_request(
    method: str, url: str, ca_certificates: str | None, headers: Mapping[str, str], **body: Any
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Follows no redirect. Each request has its own connection, so a slow one delays no other."""
    try:
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT) as session,
            session.request(
                method,
                url,
                headers={"Accept": "application/json", "User-Agent": "gateline", **headers},
                allow_redirects=False,
                proxy=find_proxy(url),
                ssl=_create_ssl_context(ca_certificates) if ca_certificates else True,
                **body,
            ) as response,
        ):
            yield response
    except (aiohttp.ClientError, TimeoutError, ssl.SSLError) as error:
        raise OAuthError(f"{get_host(url)} gave no response ({type(error).__name__})") from None


async def read_body(response: aiohttp.ClientResponse) -> bytes:
    body = bytearray()
    async for chunk in response.content.iter_any():
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise OAuthError(f"{response.url.host} answered with over {_MAX_BODY_BYTES:,} bytes")
    return bytes(body)


def get_host(url: str) -> str:
    return url.split("/")[2][:100]


@lru_cache(maxsize=64)
def _create_ssl_context(ca_certificates: str) -> ssl.SSLContext:
    """The system's authorities stay trusted, since the authorization server may have a public certificate."""
    context = ssl.create_default_context()
    context.load_verify_locations(cadata=ca_certificates)
    return context
