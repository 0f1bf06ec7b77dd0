"""A tenant's facts: events on `memory.<tenant>`, read through a local view."""

import asyncio
import logging
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack
from pathlib import Path
from typing import Self

import filelock
import orjson

from gateline.agent import erasure_labels
from gateline.agent.memory.backup import read_imported_end_offset
from gateline.agent.memory.event import MemoryEvent
from gateline.agent.memory.fact import Fact
from gateline.agent.memory.view import FactView, TemporalQuery
from gateline.agent.timestamps import Timestamp, to_epoch_ms
from gateline.client.session import TenantSession
from gateline.core import ids, times
from gateline.core.contracts import FORMAT_VERSION, find_violation
from gateline.core.errors import ConfigError, GatelineError, NotFoundError
from gateline.core.limits import MODES
from gateline.core.untrusted import Untrusted
from gateline.stream.log import Log, LogReader, LogWriter, Partition, Record, read_range, read_until
from gateline.tools import Call

logger = logging.getLogger("gateline.memory")

MAX_RESULTS = 1000
_SYNC_INTERVAL_SECONDS = 30.0
_MAX_CACHE_AGE_MS = 7 * 86_400_000
"""Half of the topic's tombstone retention."""


class Memory:
    """An async context manager. Each read reflects all writes and erasures that completed before it."""

    def __init__(self, log: Log, tenant: str, *, cache: Path | str | None = None) -> None:
        """`cache` is a directory for the view. Without it, the view is in memory and rebuilt on open."""
        self._log, self._topic = log, Partition(f"memory.{tenant}")
        self._cache_file = Path(cache) / f"memory.{tenant}.sqlite" if cache else None
        self._owner = tenant
        self._reader: LogReader | None = None
        self._writer: LogWriter | None = None
        self._open_view: FactView | None = None
        self._imported_end_offset: int | None = None
        self._sync_lock, self._write_lock = asyncio.Lock(), asyncio.Lock()
        self._exit_stack = AsyncExitStack()

    @classmethod
    def of(cls, gateway: TenantSession, *, cache: Path | str | None = None) -> Self:
        """Create the memory for the tenant of the open `gateway`."""
        memory = cls(gateway.log, gateway.tenant, cache=cache)
        memory._owner = gateway.credential.fingerprint
        return memory

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            if self._cache_file:
                stack.enter_context(_lock_cache_file(self._cache_file))
            self._open_view = view = FactView(self._cache_file, self._owner)
            stack.push_async_callback(self._release_resources)
            if view.next_offset and not await self._matches_topic(view):
                view.reset_database()
            await self._sync_view()
            stack.callback(asyncio.create_task(self._sync_periodically()).cancel)
            self._exit_stack = stack.pop_all()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._exit_stack.aclose()

    async def remember(
        self,
        text: str | Untrusted[str],
        *,
        key: str | None = None,
        subject: str | None = None,
        valid_from: Timestamp | None = None,
        valid_to: Timestamp | None = None,
        on_behalf_of: str | None = None,
        call: Call | None = None,
    ) -> Fact:
        """Record that `text` is true from `valid_from` (default: now) until `valid_to` (exclusive).

        With the `key` and `subject` of an earlier fact, it corrects that fact for this period, as of now. A
        tool passes its `call`, which sets the fact's author and mode and lets erasure find it. With
        `on_behalf_of`, the fact is visible only to reads for that person.
        """
        text = text.unwrap_untrusted() if isinstance(text, Untrusted) else text
        if not isinstance(text, str):
            raise ConfigError(f"`text` must be a string, not {type(text).__name__}")
        record_key = await self._write_event(text, key, subject, valid_from, valid_to, on_behalf_of, call)
        if fact := self._view.find_by_record_key(record_key):
            return fact
        raise NotFoundError("the fact was erased immediately after it was written")

    async def retract(
        self,
        key: str,
        *,
        subject: str | None = None,
        valid_from: Timestamp | None = None,
        valid_to: Timestamp | None = None,
        on_behalf_of: str | None = None,
        call: Call | None = None,
    ) -> None:
        """Record that the fact `key` is not true in this period. Reads with an earlier `as_of` see it."""
        await self._write_event(None, key, subject, valid_from, valid_to, on_behalf_of, call)

    async def get(
        self,
        key: str,
        *,
        as_of: Timestamp,
        valid_at: Timestamp | None = None,
        subject: str | None = None,
        on_behalf_of: str | None = None,
        mode: str = "paper",
    ) -> Fact | None:
        """Return the version of `key` known at `as_of` and valid at `valid_at` (default: `as_of`)."""
        temporal_query = _build_temporal_query(as_of, valid_at, mode, on_behalf_of)
        await self._sync_view()
        return self._view.get_fact(key, subject, temporal_query)

    async def search(
        self,
        query: str,
        *,
        as_of: Timestamp,
        valid_at: Timestamp | None = None,
        subjects: Iterable[str | None] | None = None,
        on_behalf_of: str | None = None,
        mode: str = "paper",
        limit: int = 10,
    ) -> list[Fact]:
        """Like `get`, but by full-text search. In the `subjects` filter, None matches facts without one."""
        temporal_query = _build_temporal_query(as_of, valid_at, mode, on_behalf_of)
        if not 1 <= limit <= MAX_RESULTS:
            raise ConfigError(f"`limit` is {limit}; it must be from 1 to {MAX_RESULTS}")
        subject_list = (
            None if subjects is None else [subjects] if isinstance(subjects, str) else list(subjects)
        )
        await self._sync_view()
        return (
            [] if subject_list == [] else self._view.search_facts(query, subject_list, temporal_query, limit)
        )

    @property
    def _view(self) -> FactView:
        if self._open_view is None:
            raise GatelineError("this memory is not open: use it inside `async with`")
        return self._open_view

    async def _write_event(
        self,
        text: str | None,
        key: str | None,
        subject: str | None,
        valid_from: Timestamp | None,
        valid_to: Timestamp | None,
        on_behalf_of: str | None,
        call: Call | None,
    ) -> bytes:
        view, record_id = self._view, ids.generate_id(self._log.get_time_ms())
        valid_from_ms = None if valid_from is None else to_epoch_ms(valid_from, "valid_from")
        valid_to_ms = None if valid_to is None else to_epoch_ms(valid_to, "valid_to")
        if valid_to_ms is not None and valid_to_ms <= (
            self._log.get_time_ms() if valid_from_ms is None else valid_from_ms
        ):
            raise ConfigError("valid_to must be later than valid_from, which by default is now")
        event: MemoryEvent = {
            "v": FORMAT_VERSION,
            "key": record_id if key is None else key,
            "text": text,
            "subject": erasure_labels.validate_subject(subject),
            "valid_from": None if valid_from_ms is None else times.to_text(valid_from_ms),
            "valid_to": None if valid_to_ms is None else times.to_text(valid_to_ms),
            "author": call.agent if call else None,
            "simulated": call is not None and call.mode == "simulation",
        }
        if on_behalf_of is not None:
            event["on_behalf_of"] = on_behalf_of
        if schema_error := find_violation("memory-event", event):
            raise ConfigError(schema_error)
        try:
            value = orjson.dumps(event)
        except orjson.JSONEncodeError:
            raise ConfigError("`text`, `key`, `subject` and `on_behalf_of` must be valid Unicode") from None
        headers = erasure_labels.build_headers([subject] if subject else [], [call.id] if call else [])
        async with self._write_lock:
            writer, self._writer = self._writer or await self._log.open_writer(), None
            try:
                await writer.write_records({self._topic: [(record_id.encode(), value, headers)]})
            except BaseException:
                await writer.aclose()
                raise
            self._writer = writer
        await self._sync_view()
        if view.last_known_ms > self._log.get_time_ms():
            # A read as of now sees the fact only after the fact's millisecond has ended.
            await asyncio.sleep(0.002)
        return record_id.encode()

    async def _matches_topic(self, view: FactView) -> bool:
        """False if the last record that `view` applied is gone or differs, as in a recreated topic."""
        (end_offset,) = await self._log.fetch_end_offsets([self._topic])
        if end_offset < view.next_offset:
            return False
        batches = read_range(self._log, self._topic, view.next_offset - 1, view.next_offset)
        timestamps = [record.timestamp async for batch in batches for record in batch]
        return timestamps == [view.last_known_ms - 1]

    async def _sync_view(self) -> None:
        async with self._sync_lock:
            view = self._view
            (end_offset,) = await self._log.fetch_end_offsets([self._topic])
            if view.last_sync_ms and self._log.get_time_ms() - view.last_sync_ms > _MAX_CACHE_AGE_MS:
                view.reset_database()
                await self._close_reader()
            try:
                if end_offset > view.next_offset:
                    self._reader = self._reader or await self._log.open_reader(self._topic, view.next_offset)
                    async for records in read_until(self._reader, end_offset):
                        view.apply_records(records, await self._find_imported_end_offset(records))
            except BaseException:
                await self._close_reader()
                raise
            view.finish_sync(self._log.get_time_ms())

    async def _find_imported_end_offset(self, records: Sequence[Record]) -> int:
        """Read `directory` at most once, and only if one of `records` may have been imported."""
        if self._imported_end_offset is None and any(b'"known_at"' in (r.value or b"") for r in records):
            self._imported_end_offset = await read_imported_end_offset(self._log, self._topic)
        return self._imported_end_offset or 0

    async def _sync_periodically(self) -> None:
        """Sync in the background, so that erased text is removed from the view even without reads."""
        while True:
            await asyncio.sleep(_SYNC_INTERVAL_SECONDS)
            try:
                await self._sync_view()
            except GatelineError as error:
                logger.warning("reading %s failed and will be retried: %s", self._topic.topic, error)

    async def _close_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader:
            await reader.aclose()

    async def _release_resources(self) -> None:
        self._view.close()
        writer, self._writer, self._open_view = self._writer, None, None
        await self._close_reader()
        if writer:
            await writer.aclose()


def _lock_cache_file(cache_file: Path) -> AbstractContextManager[object]:
    try:
        return filelock.FileLock(f"{cache_file}.lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ConfigError(
            f"the cache {cache_file} is in use: give each open memory its own directory"
        ) from None
    except OSError as error:
        raise ConfigError(f"cannot use {cache_file} as a cache: {error.strerror}") from None


def _build_temporal_query(
    as_of: Timestamp, valid_at: Timestamp | None, mode: str, on_behalf_of: str | None
) -> TemporalQuery:
    if mode not in MODES:
        raise ConfigError(f"`mode` must be paper or simulation, not {mode!r}")
    known_ms = to_epoch_ms(as_of, "as_of")
    valid_ms = known_ms if valid_at is None else to_epoch_ms(valid_at, "valid_at")
    return TemporalQuery(known_ms, valid_ms, mode == "simulation", on_behalf_of)
