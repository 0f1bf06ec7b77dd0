"""An OPA server on the network, through opa-python-client."""

import ssl
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from opa_client import AsyncOpaClient

from gateline.core.errors import ConfigError, UnavailableError
from gateline.core.settings import OpaSettings
from gateline.engines.rego.server import parse_response


class _OpaClient(AsyncOpaClient):  # type: ignore[misc]
    """The library's methods discard an error's cause, encode slowly and do not support a private CA."""

    def __init__(self, settings: OpaSettings) -> None:
        # No retries: OPA returns 500 when a rule fails, and a retry would fail again.
        super().__init__(token=settings.token, retries=0)
        self.root_url = f"{settings.url.rstrip('/')}/v1"
        try:
            ssl_context = ssl.create_default_context(cafile=settings.ca_file) if settings.ca_file else True
        except OSError as error:
            raise ConfigError(f"cannot use {settings.ca_file} as OPA's CA file: {error}") from error
        self._session = aiohttp.ClientSession(
            headers=self.headers,
            connector=aiohttp.TCPConnector(ssl=ssl_context, limit=0),
            skip_auto_headers=["Accept-Encoding"],
        )

    async def send_request(self, method: str, path: str, body: bytes) -> tuple[int, bytes]:
        url = f"{self.root_url}/{path}"
        async with self._request(method, url, data=aiohttp.BytesPayload(body)) as response:
            return response.status, await response.read()


class RemoteOpaServer:
    def __init__(self, settings: OpaSettings) -> None:
        self._address = urlsplit(settings.url).netloc.rpartition("@")[2]
        self._client = _OpaClient(settings)

    async def send_request(self, method: str, path: str, body: bytes = b"") -> tuple[int, Any]:
        try:
            try:
                status, response_body = await self._client.send_request(method, path, body)
            except aiohttp.ServerDisconnectedError, aiohttp.ClientOSError:
                # A keep-alive connection may be stale after an OPA restart. Every request is idempotent.
                status, response_body = await self._client.send_request(method, path, body)
        except aiohttp.ClientConnectorCertificateError as error:
            cause = getattr(error.certificate_error, "verify_message", "it does not verify").rstrip(".")
            raise UnavailableError(
                f"cannot trust the certificate of OPA at {self._address}: {cause}."
                " Check opa.url and opa.ca_file"
            ) from error
        except aiohttp.ClientError as error:
            raise UnavailableError(f"cannot reach OPA at {self._address}: {type(error).__name__}") from error
        if status in (401, 403):
            raise UnavailableError(f"OPA at {self._address} does not accept the token")
        return parse_response(status, response_body)

    async def aclose(self) -> None:
        await self._client.close_connection()
