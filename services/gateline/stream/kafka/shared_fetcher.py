"""Lets many readers fetch through one connection to each broker."""

import asyncio
from collections import defaultdict

from aiokafka import TopicPartition

from gateline.stream.kafka.cluster import READ_COMMITTED, ClusterClient, FetchedPartition

_MAX_WAIT_MS = 200
"""A broker answers a connection's requests in order, so a new reader can wait this long for its first."""
_REJOIN_TIMEOUT = 0.005
"""Seconds to wait for the readers that have just got records, so that the next request includes them."""

type _PendingFetches = dict[TopicPartition, tuple[int, asyncio.Future[FetchedPartition]]]


class SharedFetcher:
    """Each topic may have one reader."""

    def __init__(self, client: ClusterClient) -> None:
        self.client = client
        self._pending: defaultdict[int, _PendingFetches] = defaultdict(dict)
        """By leader. The longest waiting comes first, since a response's size is limited."""
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._awaited_partitions: set[TopicPartition] = set()
        self._has_rejoined = asyncio.Event()

    async def fetch_partition(self, partition: TopicPartition, offset: int) -> FetchedPartition:
        leader, future = self.client.get_leader(partition), asyncio.get_running_loop().create_future()
        self._pending[leader][partition] = offset, future
        self._awaited_partitions.discard(partition)
        if not self._awaited_partitions:
            self._has_rejoined.set()
        if leader not in self._tasks or self._tasks[leader].done():
            self._tasks[leader] = asyncio.create_task(self._run_fetch_loop(leader))
        try:
            result: FetchedPartition = await future
        finally:
            self._pending[leader].pop(partition, None)
        return result

    async def aclose(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        await self.client.aclose()

    async def _run_fetch_loop(self, leader: int) -> None:
        while fetches := dict(self._pending[leader]):
            offsets = {partition: offset for partition, (offset, _) in fetches.items()}
            try:
                results = await self.client.fetch_partitions(leader, offsets, READ_COMMITTED, _MAX_WAIT_MS)
            except Exception as error:  # Each reader retries or reports it.
                for _, future in fetches.values():
                    if not future.done():
                        future.set_exception(error)
                results = {}
            for partition, result in results.items():
                if (result.error_code or result.data) and not (future := fetches[partition][1]).done():
                    future.set_result(result)
                    self._awaited_partitions.add(partition)
            await self._wait_for_readers()

    async def _wait_for_readers(self) -> None:
        await asyncio.sleep(0)
        if self._awaited_partitions:
            self._has_rejoined.clear()
            timer = asyncio.get_running_loop().call_later(_REJOIN_TIMEOUT, self._has_rejoined.set)
            await self._has_rejoined.wait()
            timer.cancel()
            self._awaited_partitions.clear()
