"""Keeps the index current with the chain, and runs its queries off the event loop."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import TypedDict

from gateline.auditor.call_index.database import IndexDatabase, ParsedRecord, parse_records
from gateline.auditor.topics import TenantTopics
from gateline.core.errors import UnavailableError
from gateline.stream.log import Record, read_range

logger = logging.getLogger("gateline.auditor")

_BATCH_SIZE = 2000
"""Queries run between batches, so it bounds their delay."""
_MAX_BUFFERED_PAYLOAD_BYTES = 2**25


class IndexStatus(TypedDict):
    is_current: bool
    """False while the index lacks records that the chain had when the request arrived."""
    progress: float
    damaged_records: int
    """The number of chain records that are left out, because they are malformed or fail their hash."""


class CallIndex:
    def __init__(self, topics: TenantTopics, path: Path | None = None) -> None:
        self._topics, self._path = topics, path
        self._thread = ThreadPoolExecutor(1, "call-index")
        self._update_task: asyncio.Task[None] | None = None
        self._indexed_offset = self._damaged_count = 0
        self._is_chain_checked = False

    async def update_index(self, timeout: float | None = None) -> IndexStatus:
        """Index the chain up to its present end. After `timeout` seconds, continue in the background."""
        (end_offset,) = await self._topics.log.fetch_end_offsets([self._topics.chain])
        self._is_chain_checked &= end_offset >= self._indexed_offset
        deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
        while self._indexed_offset < end_offset or not self._is_chain_checked:
            if self._update_task is None or self._update_task.done():
                self._update_task = asyncio.create_task(self._index_new_records())
            task, remaining = self._update_task, deadline and deadline - asyncio.get_running_loop().time()
            if not (await asyncio.wait([task], timeout=remaining))[0]:
                break
            task.result()
        return IndexStatus(
            is_current=self._is_chain_checked and self._indexed_offset >= end_offset,
            progress=min(self._indexed_offset / max(end_offset, 1), 1),
            damaged_records=self._damaged_count,
        )

    async def run_query[T](self, query: Callable[[sqlite3.Connection], T]) -> T:
        return await self._run_in_thread(lambda database: query(database.connection))

    async def aclose(self) -> None:
        if self._update_task:
            self._update_task.cancel()
            await asyncio.gather(self._update_task, return_exceptions=True)
        await asyncio.wrap_future(self._thread.submit(self._close_database))
        self._thread.shutdown()

    @cached_property
    def _database(self) -> IndexDatabase:
        try:
            return IndexDatabase(self._path)
        except OSError as error:
            logger.warning("%s is not writable (%s), so the index is temporary", self._path, error.strerror)
            return IndexDatabase(None)

    def _close_database(self) -> None:
        if database := vars(self).pop("_database", None):
            database.connection.close()

    async def _run_in_thread[T](self, function: Callable[[IndexDatabase], T]) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(lambda: function(self._database)))
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_CORRUPT:
                await asyncio.wrap_future(self._thread.submit(lambda: self._database.reset_tables()))
                self._is_chain_checked = False
            raise UnavailableError(f"the search index of {self._topics.tenant} failed: {error}") from error

    async def _index_new_records(self) -> None:
        log, chain = self._topics.log, self._topics.chain
        (end_offset,) = await log.fetch_end_offsets([chain])
        if not self._is_chain_checked:
            await self._reset_if_chain_differs(end_offset)
        # A payload is committed before its record, so this later offset covers every record.
        (payload_end_offset,) = await log.fetch_end_offsets([self._topics.payloads])
        progress = await self._run_in_thread(IndexDatabase.get_progress)
        self._indexed_offset, self._is_chain_checked = progress.chain_offset, True
        async with (
            aclosing(read_range(log, chain, progress.chain_offset, end_offset)) as batches,
            aclosing(
                read_range(log, self._topics.payloads, progress.payload_offset, payload_end_offset)
            ) as payload_batches,
        ):
            async for fetched in batches:
                for batch in batched(fetched, _BATCH_SIZE, strict=False):
                    records, missing_keys = await self._parse_batch(batch)
                    payloads: list[Record] = []
                    buffered_bytes = 0
                    while missing_keys and (payload_batch := await anext(payload_batches, None)):
                        payloads += payload_batch
                        missing_keys.difference_update(payload.key for payload in payload_batch)
                        buffered_bytes += sum(len(payload.value or b"") for payload in payload_batch)
                        if buffered_bytes > _MAX_BUFFERED_PAYLOAD_BYTES:
                            await self._add_records([], payloads)
                            payloads, buffered_bytes = [], 0
                    await self._add_records(records, payloads)
                    self._indexed_offset = batch[-1].offset + 1
        self._damaged_count = (await self._run_in_thread(IndexDatabase.get_progress)).damaged_count
        self._indexed_offset = end_offset

    async def _parse_batch(self, batch: Sequence[Record]) -> tuple[list[ParsedRecord], set[bytes]]:
        """Return the records, and the keys of their payloads that have not been read yet."""
        records = await self._run_in_thread(lambda _: parse_records(batch))
        keys = [key for record in records for key in record.payload_keys.values()]
        return records, await self._run_in_thread(lambda database: database.find_unstaged_keys(keys))

    async def _add_records(self, records: Sequence[ParsedRecord], payloads: Sequence[Record]) -> None:
        await self._run_in_thread(lambda database: database.add_records(records, payloads))

    async def _reset_if_chain_differs(self, end_offset: int) -> None:
        """The file may be from another deployment, or from before a restore of the broker."""
        if last := await self._run_in_thread(IndexDatabase.get_last_line):
            offset, line = last
            batches = self._topics.read_chain(offset, min(offset + 1, end_offset))
            if [record.value or b"" async for batch in batches for record in batch] != [line]:
                await self._run_in_thread(IndexDatabase.reset_tables)
