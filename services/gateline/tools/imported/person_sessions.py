"""One session with the upstream for each person, for a toolset that has an `oauth` table."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from gateline.tools.call import AccessToken
from gateline.tools.imported.digests import compute_definition_digest
from gateline.tools.imported.redaction import Redactor
from gateline.tools.imported.upstream import Listing, Upstream

_MAX_IDLE_SESSIONS = 256
_IDLE_TIMEOUT = 300.0
_CLEANUP_INTERVAL = 5.0
_MAX_REMEMBERED_TOKENS = 3


class PersonSession:
    """It remembers recent tokens, since the upstream may echo one that has been refreshed."""

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.call_count, self.last_use_time = 0, 0.0
        self._redactors: deque[tuple[str, Redactor]] = deque(maxlen=_MAX_REMEMBERED_TOKENS)
        self._listing: Listing | None = None
        self._digests: dict[str, str] = {}
        self._listing_lock, self._ticks, self._listing_tick = asyncio.Lock(), itertools.count(), -1

    def add_token(self, token: str) -> Callable[[Any], Any]:
        """Return a function that removes `token` and the person's earlier ones from a JSON value."""
        if all(token != known_token for known_token, _ in self._redactors):
            self._redactors.append((token, Redactor([token])))
        redactors = [redactor for _, redactor in self._redactors]

        def redact_tokens(value: Any) -> Any:
            for redactor in redactors:
                value = redactor.redact_value(value)
            return value

        return redact_tokens

    async def fetch_digests(
        self, headers: Mapping[str, str], redact_listing: Callable[[Listing], Listing]
    ) -> dict[str, str]:
        """Return each definition's digest, from a fetch that starts after this call. Callers share it."""
        arrival_tick = next(self._ticks)
        async with self._listing_lock:
            if self._listing_tick < arrival_tick:
                start_tick = next(self._ticks)
                if (listing := await self.upstream.list_definitions(headers)) is not self._listing:
                    definitions = redact_listing(listing).definitions
                    self._digests = {item.name: compute_definition_digest(item) for item in definitions}
                self._listing, self._listing_tick = listing, start_tick
        return self._digests


class PersonSessionPool:
    def __init__(self, shared_upstream: Upstream, create_upstream: Callable[[], Upstream]) -> None:
        """Only a live upstream keeps state on a connection, so people share any other."""
        self._shared_upstream, self._create_upstream = shared_upstream, create_upstream
        self._sessions: dict[str, PersonSession] = {}

    @contextmanager
    def use_session(self, token: AccessToken) -> Iterator[PersonSession]:
        if (session := self._sessions.get(token.connection_id)) is None:
            upstream = self._create_upstream() if self._shared_upstream.is_live else self._shared_upstream
            session = self._sessions[token.connection_id] = PersonSession(upstream)
        session.call_count += 1
        try:
            yield session
        finally:
            session.call_count, session.last_use_time = session.call_count - 1, time.monotonic()

    @asynccontextmanager
    async def run_in_background(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._close_idle_sessions())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])
            await self._close_sessions(list(self._sessions))

    async def _close_idle_sessions(self) -> None:
        while True:
            await asyncio.sleep(_CLEANUP_INTERVAL)
            idle_sessions = sorted(
                (time.monotonic() - session.last_use_time, connection_id)
                for connection_id, session in self._sessions.items()
                if not session.call_count
            )
            await self._close_sessions(
                [
                    connection_id
                    for index, (idle_time, connection_id) in enumerate(idle_sessions)
                    if index >= _MAX_IDLE_SESSIONS or idle_time > _IDLE_TIMEOUT
                ]
            )

    async def _close_sessions(self, connection_ids: list[str]) -> None:
        upstreams = [self._sessions.pop(connection_id).upstream for connection_id in connection_ids]
        await asyncio.gather(*(upstream.close() for upstream in upstreams if upstream.is_live))
