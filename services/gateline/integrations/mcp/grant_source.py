"""Where the MCP server gets the grant for a request."""

from collections.abc import Awaitable, Callable
from typing import Protocol

GRANT_SOURCE_KEY = "gateline.grant_source"
"""The key in a request's ASGI scope that holds a signed-in person's `GrantSource`."""


class GrantSource(Protocol):
    holder: str
    """Requests with different holders share nothing that the server remembers."""

    async def get_grant(self) -> str: ...

    async def send_with_grant[T](self, send: Callable[[str], Awaitable[T]]) -> T: ...


class ConfiguredGrant:
    """The one grant that the server was started with."""

    holder = ""

    def __init__(self, grant: str | Callable[[], str]) -> None:
        self._grant = grant

    async def get_grant(self) -> str:
        return self._grant() if callable(self._grant) else self._grant

    async def send_with_grant[T](self, send: Callable[[str], Awaitable[T]]) -> T:
        return await send(await self.get_grant())
