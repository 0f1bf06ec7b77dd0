"""Observes that the stages have processed an erasure, and that the brokers have dropped its bytes.

It only reads. The stages roll and trim their topics on a schedule, whether or not anything is erased.
"""

from contextlib import aclosing

from msgspec import Struct

from gateline.core import times
from gateline.core.erasure import CleanupSchedule
from gateline.stages.erasure.content import KeyHistory
from gateline.stream import recent_entries
from gateline.stream.log import Log, Partition, read_last_record, read_range, read_to_end
from gateline.stream.position import read_position
from gateline.stream.processor import ProcessorContext
from gateline.stream.topology import StageSpec, load_topology

type Offsets = list[tuple[str, int, int]]
"""Each a topic, a partition and an offset."""


class DiskProgress(Struct, omit_defaults=True):
    """What remains to be seen, once no stage holds the erased content or has it in its input."""

    start_time: int
    sentinels: Offsets
    """Superseded records on compacted topics. When they are gone, so is the erased content before them."""
    unseen_states: list[tuple[str, int]]
    """The state partitions that have no sentinel yet."""
    trim_offsets: Offsets | None = None
    """When a topic starts after this offset, the segments that were written by `start_time` are obsolete."""
    cleaned_time: int | None = None


class DiskObserver:
    def __init__(self, log: Log, context: ProcessorContext) -> None:
        self._log, self._now, self._control = log, context.now, context.control
        deployment = context.control.deployment
        self._schedule = CleanupSchedule.from_deployment(deployment)
        self._broker_delay = deployment.get("broker_delay", self._schedule.max_broker_delay)
        self._removed_toolsets = deployment.get("removed_toolsets", [])
        topology, numbers = load_topology(), range(deployment["partitions"])
        instances = topology.get_stage_instances([*deployment["toolsets"], *self._removed_toolsets])
        self._readers: dict[str, StageSpec] = {
            topic: spec
            for spec in instances.values()
            for topic in spec.list_inputs(context.control)
            if topology.is_trimmed(topic)
        }
        self._inputs = [Partition(topic, number) for topic in self._readers for number in numbers]
        self._specs_by_state = {spec.state_topic: spec for spec in self._readers.values()}
        self._states = [(topic, number) for topic in self._specs_by_state for number in numbers]

    async def fetch_input_ends(self) -> Offsets:
        ends = await self._log.fetch_end_offsets(self._inputs)
        return [(*partition, end) for partition, end in zip(self._inputs, ends, strict=True)]

    async def check_inputs(self, input_ends: Offsets) -> str | None:
        """Remove from `input_ends` what has been processed. Return what is still awaited."""
        while input_ends:
            topic, number, end = input_ends[-1]
            spec = self._readers[topic]
            if spec.name != "erasure" and (
                cause := await find_unprocessed_input(self._log, spec, Partition(topic, number), end)
            ):
                return cause
            input_ends.pop()
        return None

    def start_progress(self, sentinels: Offsets) -> DiskProgress:
        return DiskProgress(self._now, sentinels, list(self._states))

    async def check_progress(self, progress: DiskProgress) -> str | None:
        """Update `progress`, and return what is still awaited. None means that the bytes are gone."""
        # Entries that were deleted by `start_time` stay in a stage's grouped records for this long.
        clean_time = progress.start_time + recent_entries.MAX_AGE_MS
        if self._now >= clean_time:
            progress.unseen_states = [
                state for state in progress.unseen_states if not await self._add_sentinel(state, progress)
            ]
        roll_time = clean_time + self._schedule.trimmed_segment_age
        if progress.trim_offsets is None:
            if self._now <= roll_time:
                return f"the brokers' active segments cannot be rolled before {times.to_text(roll_time)}"
            progress.trim_offsets = [entry for entry in await self.fetch_input_ends() if entry[2]]
        for topic, number in progress.unseen_states:
            return f"stage {self._specs_by_state[topic].instance_name} has not written partition {number}"
        while progress.trim_offsets:
            topic, number, offset = progress.trim_offsets[-1]
            async with aclosing(await self._log.open_reader(Partition(topic, number))) as reader:
                if await reader.get_position() <= offset:
                    return f"partition {number} of {topic} has not been rolled and trimmed"
            progress.trim_offsets.pop()
        while progress.sentinels:
            topic, number, offset = progress.sentinels[-1]
            if await self._log.fetch_partition_count(topic) and await _has_records(
                self._log, Partition(topic, number), offset, offset + 1
            ):
                return f"the brokers have not compacted partition {number} of {topic}"
            progress.sentinels.pop()
        progress.cleaned_time = progress.cleaned_time or self._now
        if self._now < (deletion_time := progress.cleaned_time + self._broker_delay):
            return f"the brokers delete the obsolete files by {times.to_text(deletion_time)}"
        return None

    async def _add_sentinel(self, state: tuple[str, int], progress: DiskProgress) -> bool:
        """The sentinel is the stage's position, which ends every commit and which the next one supersedes."""
        partition = Partition(*state)
        if self._specs_by_state[partition.topic].toolset in self._removed_toolsets:
            history = KeyHistory()  # It may never commit again.
            async for batch in read_to_end(self._log, partition):
                for record in batch:
                    history.add_record(record, has_content=record.value is not None)
            progress.sentinels += [(*partition, offset) for offset in history.list_sentinel_offsets()]
            return True
        last = await read_last_record(self._log, partition)
        if last is None or last.timestamp < progress.start_time + recent_entries.MAX_AGE_MS:
            return False
        progress.sentinels.append((*partition, last.offset))
        return True


async def find_unprocessed_input(log: Log, spec: StageSpec, partition: Partition, end: int) -> str | None:
    """Return why `spec` has not finished with the records before `end`, or None if it has."""
    position = await read_position(log, Partition(spec.state_topic, partition.number))
    offset = 0
    if position:
        if position.quarantined_count:
            return f"stage {spec.instance_name} has quarantined messages: see `gateline status`"
        is_primary = partition.topic == spec.input
        offset = position.offset if is_primary else position.other_inputs.get(partition.topic, (0, 0))[0]
    if await _has_records(log, partition, offset, end):
        return (
            f"stage {spec.instance_name} has not processed partition {partition.number} of {partition.topic}"
        )
    return None


async def _has_records(log: Log, partition: Partition, start: int, end: int) -> bool:
    async with aclosing(read_range(log, partition, start, end)) as batches:
        return await anext(batches, None) is not None
