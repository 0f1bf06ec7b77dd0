"""The client of the OpenID Connect provider: its metadata, its signing keys and its token endpoint."""

import asyncio
import logging
import math
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
from joserfc.errors import JoseError
from joserfc.jwk import Key, import_key

from gateline.config.proxies import find_proxy
from gateline.core.addresses import is_secure_url
from gateline.core.errors import UnavailableError
from gateline.core.settings import IdentitySettings

logger = logging.getLogger("gateline.identity")

REFRESH_INTERVAL = 300.0
"""Seconds after which the keys are fetched again, in the background."""
MAX_KEY_AGE = 900.0
"""Seconds for which keys stay in use while the provider is unavailable. It may have withdrawn one since."""
MIN_FETCH_INTERVAL = 5.0
"""Seconds between two fetches, however many unknown key ids arrive."""
_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=10)
_MAX_RESPONSE_BYTES = 2**20


class ProviderMetadata(msgspec.Struct, frozen=True):
    issuer: str
    jwks_uri: str
    authorization_endpoint: str
    token_endpoint: str
    token_endpoint_auth_methods_supported: tuple[str, ...] = ("client_secret_basic",)
    scopes_supported: tuple[str, ...] = ()


class _KeyList(msgspec.Struct):
    keys: list[dict[str, Any]]


@dataclass(frozen=True)
class ProviderState:
    metadata: ProviderMetadata
    keys: list[Key]
    fetched_at: float

    def select_keys(self, key_id: str | None) -> list[Key]:
        return [key for key in self.keys if key_id in (None, key.kid)]


class IdentityProvider:
    def __init__(self, settings: IdentitySettings, get_time: Callable[[], float] = time.monotonic) -> None:
        self.settings, self._get_time = settings, get_time
        self._ssl_context = ssl.create_default_context(cafile=settings.ca_file)
        self._state: ProviderState | None = None
        self._fetch_task: asyncio.Task[None] | None = None
        self._attempted_at = -math.inf
        self._error: str | None = None

    async def load_state(self, key_id: str | None = None) -> ProviderState:
        """Return the metadata and keys, after a fetch if they are too old or lack `key_id`.

        Raises `UnavailableError` if that fetch is needed and fails.
        """
        state = self._state
        if state and (age := self._get_time() - state.fetched_at) < MAX_KEY_AGE and state.select_keys(key_id):
            if age >= REFRESH_INTERVAL:
                self._start_fetch()
            return state
        if task := self._start_fetch():
            await asyncio.shield(task)
        if self._error or self._state is None:
            raise UnavailableError(f"the identity provider is unavailable: {self._error}")
        return self._state

    async def request_json[T](
        self,
        url: str,
        response_type: type[T],
        form: Mapping[str, str] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> T:
        """GET `url`, or POST `form` to it. A POST's error response is decoded too, as OAuth defines it."""
        if not is_secure_url(url):
            raise UnavailableError(f"{url!r:.200} is not an https address")
        try:
            async with (
                aiohttp.ClientSession(timeout=_REQUEST_TIMEOUT) as session,
                session.request(
                    "GET" if form is None else "POST",
                    url,
                    data=form,
                    headers={"Accept": "application/json", **(headers or {})},
                    allow_redirects=False,
                    proxy=find_proxy(url),
                    ssl=self._ssl_context,
                ) as response,
            ):
                if response.status not in ((200,) if form is None else (200, 400, 401)):
                    raise UnavailableError(f"{url} answered with status {response.status}")
                body = bytearray()
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > _MAX_RESPONSE_BYTES:
                        raise UnavailableError(f"{url} answered with over {_MAX_RESPONSE_BYTES:,} bytes")
                return msgspec.json.decode(body, type=response_type)
        except (aiohttp.ClientError, TimeoutError, ValueError, RecursionError, msgspec.DecodeError) as error:
            raise UnavailableError(f"{url}: {str(error) or type(error).__name__}") from None

    async def aclose(self) -> None:
        if self._fetch_task:
            self._fetch_task.cancel()
            await asyncio.wait([self._fetch_task])

    def _start_fetch(self) -> asyncio.Task[None] | None:
        """Return the fetch in progress, or None if the last one is too recent for another."""
        if self._fetch_task is None or self._fetch_task.done():
            if self._get_time() - self._attempted_at < MIN_FETCH_INTERVAL:
                return None
            self._fetch_task = asyncio.create_task(self._refresh_state())
        return self._fetch_task

    async def _refresh_state(self) -> None:
        self._error = "the last fetch of its keys failed"  # It stays if the error is an unexpected one.
        try:
            self._state, self._error = await self._fetch_state(), None
        except UnavailableError as error:
            self._error = str(error)
            logger.warning("cannot fetch the identity provider's keys: %s", error)
        finally:
            self._attempted_at = self._get_time()

    async def _fetch_state(self) -> ProviderState:
        issuer_url = self.settings.issuer_url.rstrip("/")
        metadata = await self.request_json(f"{issuer_url}/.well-known/openid-configuration", ProviderMetadata)
        if metadata.issuer.rstrip("/") != issuer_url:
            raise UnavailableError(
                f"it calls itself {metadata.issuer!r:.200}, but identity.issuer_url is {issuer_url!r}"
            )
        keys: list[Key] = []
        for entry in (await self.request_json(metadata.jwks_uri, _KeyList)).keys:
            # A symmetric key in a public document would let anybody sign.
            if entry.get("kty") in ("RSA", "EC", "OKP") and entry.get("use", "sig") == "sig":
                with suppress(JoseError, ValueError, TypeError, KeyError):
                    keys.append(import_key(entry))
        return ProviderState(metadata, keys, self._get_time())
