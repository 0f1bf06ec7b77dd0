"""Socket and uvicorn setup, shared by the HTTP API and the MCP server."""

import asyncio
import ipaddress
import re
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import override

import uvicorn
from starlette.types import ASGIApp

from gateline.client.gateway import DEFAULT_TIMEOUT
from gateline.core.errors import ConfigError

_URL_PATTERN = re.compile(r"https?://(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(:[0-9]{1,5})?(?P<path>(/[\w.~-]+)*)/*")


class _SignalFreeServer(uvicorn.Server):
    @override
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The CLI command installs its own signal handlers.


def create_listener(host: str, port: int, *, encrypted: bool) -> socket.socket:
    """Binds a listening socket. Requests carry secrets, so it must be on loopback unless `encrypted`."""
    try:
        address_family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not encrypted and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(
                f"on {host} secrets would cross the network in the clear: give --tls-cert and --tls-key,"
                " or the https --url of the proxy in front"
            )
        listener = socket.create_server(address, family=address_family, backlog=2048)
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # Accepted connections inherit TCP_NODELAY. Without it, the body can be sent 40 ms after the headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_listener_url(listener: socket.socket, *, tls: bool = False) -> str:
    host, port = listener.getsockname()[:2]
    host = "localhost" if ipaddress.ip_address(host).is_unspecified else f"[{host}]" if ":" in host else host
    return f"{'https' if tls else 'http'}://{host}:{port}"


@dataclass(frozen=True)
class Endpoint:
    """A listening socket with its public URL and TLS files. Create it with `open_endpoint`."""

    listener: socket.socket
    url: str
    """The URL that clients connect to, which may be that of a proxy."""
    certificate: Path | None = None
    key: Path | None = None

    @asynccontextmanager
    async def serve_app(self, app: ASGIApp, shutdown_timeout: float = DEFAULT_TIMEOUT) -> AsyncIterator[None]:
        """Serves `app`. On exit, requests in progress have `shutdown_timeout` seconds to finish."""
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            ws="none",
            ssl_certfile=self.certificate,
            ssl_keyfile=self.key,
            timeout_keep_alive=75,  # Above clients' idle timeouts, so none reuses a closing connection.
            timeout_graceful_shutdown=round(shutdown_timeout),
        )
        try:
            config.load()
        except OSError as error:
            raise ConfigError(f"cannot load --tls-cert and --tls-key: {error}") from None
        server = _SignalFreeServer(config)
        server_task = asyncio.create_task(server.serve([self.listener]))
        try:
            while not server.started and not server_task.done():
                await asyncio.sleep(0.01)
            yield
        finally:
            server.should_exit = True
            await server_task


@contextmanager
def open_endpoint(
    host: str,
    port: int,
    url: str | None = None,
    certificate: Path | None = None,
    key: Path | None = None,
    *,
    allow_path: bool = False,
) -> Iterator[Endpoint]:
    """Binds `host` and `port`. A non-loopback host needs `certificate`, or the https `url` of a proxy.

    With `allow_path`, `url` may end in a path prefix, which the proxy removes from each request.
    """
    if key and not certificate:
        raise ConfigError("--tls-key needs --tls-cert")
    if url is not None and not ((match := _URL_PATTERN.fullmatch(url)) and (allow_path or not match["path"])):
        path_rule = "an optional path" if allow_path else "no path"
        raise ConfigError(
            f"--url must be a scheme and a host with {path_rule}, such as https://gateline.example"
        )
    tls = certificate is not None
    with create_listener(host, port, encrypted=tls or (url or "").startswith("https://")) as listener:
        yield Endpoint(
            listener, url.rstrip("/") if url else get_listener_url(listener, tls=tls), certificate, key
        )
