"""Lets the operator read a running stage's state, and delete entries from it."""

from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

from gateline.stream.log import Log, Partition, read_range, read_to_end
from gateline.stream.position import POSITION_KEY, Position, read_position
from gateline.stream.state import StateStore
from gateline.stream.topology import StageSpec


class StateReplica(StateStore):
    """A copy in memory of one partition of a stage's state."""

    def __init__(self, log: Log, spec: StageSpec, partition: int) -> None:
        super().__init__(log, Partition(spec.state_topic, partition), None)
        self._transactional_id = spec.get_transactional_id(partition)
        self._open_cache()

    async def read_changes(self) -> None:
        async for records in read_to_end(self._log, self._changelog, self._end_offset or None):
            self._apply_records(records)
        self.rollback_changes()

    async def write_changes(self, values: Mapping[str, Any]) -> None:
        """Write `values`, where None deletes the entry, as a commit of the stage itself.

        That fences the stage, which then restores its state. Raises `UnavailableError` if it does so first.
        """
        await self.read_changes()  # Before fencing, which leaves little to read while the stage is stalled.
        async with aclosing(await self._log.open_writer(self._transactional_id)) as writer:
            # A range reader opens no connection. During a TLS handshake a busy stage could restart, and
            # fence this writer on every attempt.
            (end_offset,) = await self._log.fetch_end_offsets([self._changelog])
            async for records in read_range(self._log, self._changelog, self._end_offset, end_offset):
                self._apply_records(records)
            self.rollback_changes()
            position = self.load_value(POSITION_KEY, Position)
            assert position is not None, "every commit has a position"
            for key, value in values.items():
                self.put_value(key, value)
            await writer.write_records({self._changelog: self.prepare_commit(position)})
        await self.read_changes()


async def has_processed(log: Log, spec: StageSpec, partition: Partition, end_offset: int) -> bool:
    """Whether the stage `spec` has processed its input `partition` up to `end_offset`."""
    offset = 0
    if position := await read_position(log, Partition(spec.state_topic, partition.number)):
        is_primary = partition.topic == spec.input
        offset = position.offset if is_primary else position.other_inputs.get(partition.topic, (0, 0))[0]
    async with aclosing(read_range(log, partition, offset, end_offset)) as batches:
        return await anext(batches, None) is None
