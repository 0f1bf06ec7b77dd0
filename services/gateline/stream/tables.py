"""Keeps a `Control` up to date with the topics that the operator writes."""

import asyncio
import logging
import operator
from collections.abc import Sequence

from gateline.core.control import REVOCATIONS_TOPIC, Control
from gateline.core.errors import LogTruncatedError
from gateline.core.recovery import INTAKE_TOPIC, MISSING_TOPIC_KEY_PREFIX, PAUSE_KEY, REPORT_KEY_PREFIX
from gateline.stream.log import Log, LogReader, Partition, read_until

logger = logging.getLogger("gateline.stream")

_KEY_PREFIXES_BY_TOPIC = {
    REVOCATIONS_TOPIC: (b"revoked_grants/", b"closed_grants/"),
    INTAKE_TOPIC: (REPORT_KEY_PREFIX.encode(), PAUSE_KEY.encode(), MISSING_TOPIC_KEY_PREFIX.encode()),
}
"""Stages write these topics, and may change no other entries."""


class ControlTables:
    def __init__(self, log: Log, topics: Sequence[str]) -> None:
        """`topics[0]` must be the control topic, or a toolset's control topic."""
        self.control = Control()
        self.position = -1
        """Everything committed on `topics[0]` before this offset has been applied."""
        self._log, self._partitions = log, [Partition(topic) for topic in topics]
        self._readers: dict[Partition, LogReader] = {}
        self._end_offsets: list[int] = []
        self._read_lock = asyncio.Lock()

    async def refresh_control(self, min_position: int | None = None) -> Control:
        """Apply all records committed before this call, unless `position` has reached `min_position`."""
        if min_position is not None and min_position <= self.position:
            return self.control
        previous_offsets = self._end_offsets
        end_offsets = await self._log.fetch_end_offsets(self._partitions)
        if end_offsets != self._end_offsets:
            if any(map(operator.lt, end_offsets, previous_offsets, strict=False)):
                await self._reload_tables()
                raise LogTruncatedError(f"{self._partitions[0].topic} or another table has lost records")
            async with self._read_lock:
                for partition, end_offset in zip(self._partitions, end_offsets, strict=True):
                    await self._apply_records_until(partition, end_offset)
                self._end_offsets, self.position = end_offsets, max(self.position, end_offsets[0])
                self.control.epoch = max(self.control.epoch, self._compute_epoch(end_offsets))
        return self.control

    async def _reload_tables(self) -> None:
        """Other tasks use `control` meanwhile, so it is replaced only once it is complete."""
        async with self._read_lock:
            tables = ControlTables(self._log, [partition.topic for partition in self._partitions])
            try:
                await tables.refresh_control()
                self.control, self.position = tables.control, tables.position
                self._end_offsets = tables._end_offsets
                self._readers, tables._readers = tables._readers, self._readers
            finally:
                await tables.aclose()

    async def fetch_epoch(self) -> int:
        """Return the current epoch, without applying any record."""
        return self._compute_epoch(await self._log.fetch_end_offsets(self._partitions))

    def _compute_epoch(self, end_offsets: Sequence[int]) -> int:
        offsets = dict(zip(self._partitions, end_offsets, strict=True))
        return self.control.compute_epoch(end_offsets[0] + offsets.get(Partition(REVOCATIONS_TOPIC), 0))

    async def _apply_records_until(self, partition: Partition, end_offset: int) -> None:
        if not end_offset:
            return  # A topic that is usually empty then costs no connection.
        if partition not in self._readers:
            self._readers[partition] = await self._log.open_reader(partition)
        async for records in read_until(self._readers[partition], end_offset):
            if prefixes := _KEY_PREFIXES_BY_TOPIC.get(partition.topic):
                records = [record for record in records if (record.key or b"").startswith(prefixes)]
            for record in records:
                try:
                    self.control.apply_record(record.key or b"", record.value, record.offset)
                except ValueError:
                    logger.error("%s has an unreadable entry at offset %d", partition.topic, record.offset)

    async def aclose(self) -> None:
        while self._readers:
            await self._readers.popitem()[1].aclose()
