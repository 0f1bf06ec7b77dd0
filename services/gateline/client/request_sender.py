"""Writes a client's requests to one partition, in order and in as few writes as their latency allows."""

import asyncio
import logging
from contextlib import suppress

from gateline.client.response_waiter import ResponseWaiter
from gateline.core.errors import GatelineError
from gateline.stream.log import Log, LogWriter, OutgoingRecord, Partition

logger = logging.getLogger("gateline.client")

_MAX_WRITE_BYTES = 8 * 2**20
_FLUSH_TIMEOUT = 15.0
_BURST_GAP_MS = 2
"""A burst of requests has ended when none has arrived for this long."""
_MAX_BURST_MS = 15
"""How long after a response a request counts as its caller's next one."""


class RequestSender:
    def __init__(self, log: Log, request_partition: Partition) -> None:
        self._log, self._request_partition = log, request_partition
        self._send_queue: list[tuple[OutgoingRecord, ResponseWaiter]] = []
        self._write_requested = asyncio.Event()
        self._linger_timer: asyncio.TimerHandle | None = None
        self._expected_request_count = self._burst_deadline_ms = 0
        self._has_slow_writes = False
        """Whether the last write took longer than `_BURST_GAP_MS`. If not, no wait can save time."""
        self._all_sent = asyncio.Event()
        self._all_sent.set()
        self._writer: LogWriter | None = None
        self._task: asyncio.Task[None] | None = None

    async def start_loop(self) -> None:
        self._writer = await self._log.open_writer()
        self._task = asyncio.create_task(self._run_send_loop())

    async def aclose(self) -> None:
        # Flush the queue first: a caller that received PENDING relies on its record being published.
        if self._send_queue:
            self._write_requested.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._all_sent.wait(), _FLUSH_TIMEOUT)
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        writer, self._writer = self._writer, None
        if writer:
            await writer.aclose()

    def enqueue_request(self, record: OutgoingRecord, waiter: ResponseWaiter) -> None:
        self._send_queue.append((record, waiter))
        self._expected_request_count -= 1
        self._write_requested.set()
        self._all_sent.clear()

    def enqueue_notification(self, record: OutgoingRecord, waiter: ResponseWaiter, linger: float) -> None:
        """Queue a record that has no response. `waiter` completes once it is durable."""
        waiter.expects_response = False
        self._send_queue.append((record, waiter))
        self._all_sent.clear()
        if not (linger and self._has_slow_writes):
            self._write_requested.set()
        elif self._linger_timer is None:
            self._linger_timer = asyncio.get_running_loop().call_later(linger, self._write_requested.set)

    async def _run_send_loop(self) -> None:
        """Write one batch at a time. Records that are queued during a write form the next batch."""
        has_failed = False
        while await self._write_requested.wait():
            await self._wait_for_burst()
            batch, start_time = self._dequeue_batch(), self._log.get_monotonic_ms()
            try:
                self._writer = self._writer or await self._log.open_writer()
                await self._writer.write_records({self._request_partition: [record for record, _ in batch]})
                self._has_slow_writes = self._log.get_monotonic_ms() - start_time >= _BURST_GAP_MS
                has_failed = False
            except GatelineError as error:
                if not has_failed:  # Once for each outage, since every caller gets the error.
                    logger.warning("%d records may not have been published: %s", len(batch), error)
                has_failed = True
                for _, waiter in batch:
                    waiter.finish_waiting(
                        type(error)(f"{error}. The record may have been published nevertheless")
                    )
                failed_writer, self._writer = self._writer, None
                if failed_writer:
                    await failed_writer.aclose()
            for _, waiter in batch:
                if not waiter.expects_response:
                    waiter.finish_waiting()
            if not self._send_queue:
                self._all_sent.set()

    def expect_requests(self, response_count: int) -> None:
        now = self._log.get_monotonic_ms()
        if now >= self._burst_deadline_ms or self._expected_request_count < 0:
            self._expected_request_count, self._burst_deadline_ms = 0, now + _MAX_BURST_MS
        self._expected_request_count += response_count

    async def _wait_for_burst(self) -> None:
        """Wait for the next requests of callers that have just received their responses together.

        Behind a server these arrive over a few milliseconds, and each separate write would cost a transaction
        at every stage. A lone caller never waits.
        """
        if not self._has_slow_writes:
            return
        while (expected_count := self._expected_request_count) > 0 and (
            self._log.get_monotonic_ms() < self._burst_deadline_ms
        ):
            await asyncio.sleep(_BURST_GAP_MS / 1000)
            if self._expected_request_count == expected_count:
                self._expected_request_count = 0

    def _dequeue_batch(self) -> list[tuple[OutgoingRecord, ResponseWaiter]]:
        record_count = byte_count = 0
        while record_count < len(self._send_queue) and byte_count < _MAX_WRITE_BYTES:
            byte_count += len(self._send_queue[record_count][0][1] or b"")
            record_count += 1
        batch, self._send_queue = self._send_queue[:record_count], self._send_queue[record_count:]
        if not self._send_queue:
            self._write_requested.clear()
            if self._linger_timer:
                self._linger_timer.cancel()
                self._linger_timer = None
        return batch
