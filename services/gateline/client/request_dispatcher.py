"""Concurrent request-response over two topics, with responses matched by their key up to any `/`."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import aclosing

import orjson

from gateline.client.request_sender import RequestSender
from gateline.client.response_waiter import ResponseWaiter, WaiterRegistry
from gateline.core.errors import GatelineError, UnavailableError
from gateline.stream.index import OffsetIndex, get_key_time, merge_intervals
from gateline.stream.log import Log, LogReader, OutgoingRecord, Partition, Record

logger = logging.getLogger("gateline.client")

_MAX_SCAN_INTERVALS = 64


class RequestDispatcher:
    def __init__(self, log: Log, requests: Partition | RequestSender, response_partition: Partition) -> None:
        """Dispatchers that are given one started `RequestSender` share their connections."""
        self._log, self._response_partition = log, response_partition
        self._is_shared = isinstance(requests, RequestSender)
        self._sender = requests if isinstance(requests, RequestSender) else RequestSender(log, requests)
        self._waiters: WaiterRegistry = {}
        self._scan_waiters: list[ResponseWaiter] = []
        self._index = OffsetIndex(log, response_partition)
        self._scan_lock = asyncio.Lock()
        self._receive_task: asyncio.Task[None] | None = None

    async def start_loops(self) -> None:
        if not await self._log.fetch_partition_count(self._response_partition.topic):
            raise UnavailableError(f"topic {self._response_partition.topic} is missing: run `gateline apply`")
        (end_offset,) = await self._log.fetch_end_offsets([self._response_partition])
        if not self._is_shared:
            await self._sender.start_loop()
        reader = await self._open_reader(end_offset)
        self._receive_task = asyncio.create_task(self._run_receive_loop(reader, end_offset))
        # Let the receive loop start: a task that is cancelled before its first step never closes `reader`.
        await asyncio.sleep(0)

    async def aclose(self) -> None:
        if not self._is_shared:
            await self._sender.aclose()
        task, self._receive_task = self._receive_task, None
        if task:
            task.cancel()
            await asyncio.wait([task])
        for waiters in self._waiters.values():
            for waiter in waiters:
                waiter.finish_waiting()

    def register_waiter(
        self, key: bytes, *, until_final: bool = False, ref: str | None = None
    ) -> ResponseWaiter:
        if not self._receive_task:
            raise GatelineError("this client is not open: use it inside `async with`")
        return ResponseWaiter(self._waiters, key, until_final, ref)

    def enqueue_request(self, record: OutgoingRecord, waiter: ResponseWaiter) -> None:
        self._sender.enqueue_request(record, waiter)

    async def publish_record(self, record: OutgoingRecord, linger: float = 0) -> None:
        """Queue a record that has no response, and return once it is durable.

        It is written with the next request, or within `linger` seconds. Records keep their order.
        """
        with self.register_waiter(record[0] or b"") as waiter:
            self._sender.enqueue_notification(record, waiter, linger)
            await waiter.wait_for_response(None)

    async def scan_history(self, waiter: ResponseWaiter) -> None:
        """Deliver the responses written before `waiter` was registered. Concurrent callers share a scan."""
        self._scan_waiters.append(waiter)
        with waiter.defer_completion():
            async with self._scan_lock:
                if waiter not in self._scan_waiters:
                    return
                id_times = [get_key_time(queued_waiter.key) for queued_waiter in self._scan_waiters]
                intervals = merge_intervals(((time, time) for time in id_times), _MAX_SCAN_INTERVALS)
                async for records in self._index.read_records(intervals):
                    self._dispatch_responses(records)
                del self._scan_waiters[: len(id_times)]

    def _dispatch_responses(self, records: Sequence[Record]) -> int:
        """Return the number of responses that had a waiter."""
        response_count = 0
        for record in records:
            for waiter in self._waiters.get((record.key or b"").partition(b"/")[0], ()):
                try:
                    waiter.add_response(record.offset, orjson.loads(record.value or b""))
                except ValueError, TypeError, LookupError, AttributeError:
                    continue
                response_count += 1
        return response_count

    async def _run_receive_loop(self, reader: LogReader | None, offset: int) -> None:
        has_failed = False
        while True:
            try:
                async with aclosing(reader or await self._open_reader(offset)) as reader:
                    while True:
                        records, has_failed = await reader.poll_records(5), False
                        if records:
                            offset = records[-1].offset + 1
                            self._sender.expect_requests(self._dispatch_responses(records))
            except GatelineError as error:
                if not has_failed:
                    logger.warning("reading %s failed; retrying: %s", self._response_partition.topic, error)
                reader, has_failed = None, True
                await asyncio.sleep(1)

    async def _open_reader(self, offset: int) -> LogReader:
        open_reader = self._log.open_shared_reader if self._is_shared else self._log.open_reader
        return await open_reader(self._response_partition, offset)
