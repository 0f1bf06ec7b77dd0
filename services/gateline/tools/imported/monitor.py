"""Keeps track of the definitions that a live upstream lists, and of whether it can be reached."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from gateline.core.errors import GatelineError
from gateline.core.untrusted import escape_nonprintable
from gateline.tools.imported.digests import compute_definition_digest
from gateline.tools.imported.upstream import Listing

logger = logging.getLogger("gateline.imported")

POLL_INTERVAL = 10.0
_MAX_RETRY_DELAY = 1.0


class UpstreamMonitor:
    """Lists the definitions on request and at an interval, one fetch at a time."""

    def __init__(self, toolset: str, fetch_listing: Callable[[], Awaitable[Listing | None]]) -> None:
        self.toolset, self._fetch_listing = toolset, fetch_listing
        self.listing: Listing | None = None
        """The latest one that was fetched."""
        self.digests: dict[str, str] = {}
        """Of each definition in `listing`, by name."""
        self.unavailable_cause: str | None = None
        """Why the latest fetch failed."""
        self.on_fetch: Callable[[], None] = lambda: None
        self._refresh_requested = asyncio.Event()
        self._next_fetch_done = asyncio.Event()

    @asynccontextmanager
    async def run_in_background(self) -> AsyncIterator[None]:
        """Enters after the first fetch, even if that has failed."""
        self._refresh_requested, self._next_fetch_done = asyncio.Event(), asyncio.Event()
        task = asyncio.create_task(self._poll_upstream())
        try:
            await self.refresh_listing()
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def refresh_listing(self) -> None:
        """Wait for a fetch that starts after this call. Concurrent callers share it."""
        self._refresh_requested.set()
        await self._next_fetch_done.wait()

    async def _poll_upstream(self) -> None:
        retry_delay = 0.0
        while True:
            self._refresh_requested.clear()
            fetch_done, self._next_fetch_done = self._next_fetch_done, asyncio.Event()
            await self._update_listing()
            fetch_done.set()
            self.on_fetch()
            # Without a delay, each refused call would start another process or connection.
            retry_delay = min(2 * retry_delay + 0.05, _MAX_RETRY_DELAY) if self.unavailable_cause else 0
            await asyncio.sleep(retry_delay)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._refresh_requested.wait(), POLL_INTERVAL)

    async def _update_listing(self) -> None:
        try:
            if (listing := await self._fetch_listing()) is not None and listing is not self.listing:
                self.digests = {item.name: compute_definition_digest(item) for item in listing.definitions}
                self.listing = listing
        except Exception as error:
            cause = str(error) if isinstance(error, GatelineError) else type(error).__name__
            if cause != self.unavailable_cause:
                logger.warning("toolset %s refuses calls: %s", self.toolset, escape_nonprintable(cause))
            self.unavailable_cause = cause
        else:
            if self.unavailable_cause:
                logger.warning("toolset %s takes calls again", self.toolset)
            self.unavailable_cause = None
