"""The loop that every stage runs on each of its partitions: fetch, process, commit."""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing, closing, suppress
from pathlib import Path
from typing import Any

from gateline.core.contracts import FORMAT_VERSION
from gateline.core.control import STORED_FORMAT
from gateline.core.erasure import CleanupSchedule
from gateline.core.errors import GatelineError, UnavailableError
from gateline.core.format_checks import reject_newer_format
from gateline.stream import record_batch
from gateline.stream.batching import BatchingPolicy
from gateline.stream.clock import StageClock
from gateline.stream.crash_marker import CrashMarker
from gateline.stream.dead_letters import count_dropped_records, limit_dead_letters, publish_omitted_counts
from gateline.stream.delivery import MessageDeliverer
from gateline.stream.log import GroupMembership, Log, LogWriter, OutgoingRecord, Partition
from gateline.stream.missing_topics import report_missing_topics, select_audit_topics
from gateline.stream.position import POSITION_KEY, Position
from gateline.stream.processor import Processor, ProcessorContext
from gateline.stream.quarantine import QUARANTINE_PREFIX
from gateline.stream.segment_roller import roll_segments
from gateline.stream.stage_input import CatchUp, StageInput
from gateline.stream.state import StateStore, delete_cache, make_expiry_key
from gateline.stream.tables import ControlTables
from gateline.stream.topology import StageSpec, load_topology
from gateline.stream.truncation import TruncationDetector

logger = logging.getLogger("gateline.stream")

_OFFSET_COMMIT_INTERVAL_MS = 5_000
_POSITION_INTERVAL_MS = 1_000
"""How long a stateless stage may delay writing its position. A crash repeats that much of its output."""
_CLEANUP_INTERVAL_MS = 60_000
_MAX_KEYS_PER_CLEANUP = 20_000
_PAUSE_POLL_INTERVAL = 0.1
_MAX_REDELIVERIES = 1000
INPUT_CHECKPOINT = "input-offset"
"""The name of a state entry with a processed offset. When it expires, earlier input records are deleted."""


class StreamTask:
    """Processes one partition. After any error it restarts from the last commit."""

    def __init__(
        self,
        log: Log,
        spec: StageSpec,
        partition: int,
        processor: Processor[Any],
        tables: ControlTables,
        membership: GroupMembership,
        cache_path: Path | None,
        detector: TruncationDetector,
    ) -> None:
        self.ready_event = asyncio.Event()
        self.inputs: dict[str, StageInput] = {}
        """By topic. The first is `spec.input`."""
        self._log, self._spec, self._partition, self.processor = log, spec, partition, processor
        self._tables, self._membership, self._cache_path = tables, membership, cache_path
        self._changelog = Partition(spec.state_topic, partition)
        self._detector, self._control_partition = detector, Partition(spec.table_topics[0])
        self._position = Position(FORMAT_VERSION, 0, 0, 0)
        self._position_due_time: int | None = None
        """The monotonic time at which a stateless stage writes its position, if that has changed."""
        self._group_offset = self._offset_time = 0
        """`_offset_time` is a time by which the inputs before their offsets had been processed."""
        self._checkpoint_offsets: dict[str, int] = {}
        self._last_roll_time: int | None = None
        """A monotonic time."""
        self._fetch_tasks: list[asyncio.Task[None]] = []
        self._ticks = itertools.count()
        self._restart_cause: str | None = None
        self._clock = StageClock(log, tables)
        self._batching_policy = BatchingPolicy(
            is_first_stage=spec.outside, is_background=processor.is_background, is_gate=spec.stateless
        )
        self._state: StateStore
        self._writer: LogWriter
        self._deliverer: MessageDeliverer

    async def run_until_stopped(self) -> None:
        failure_count = 0
        try:
            crash_marker = CrashMarker(self._cache_path and self._cache_path.with_suffix(".batch"))
            # A replica that was cut off during a migration must not resume. Its runner reports that.
            while not self._is_finished and self._tables.control.stored_format <= STORED_FORMAT:
                try:
                    if failure_count:
                        # A new writer fences the partition's owner, so first verify the assignment.
                        await self._membership.commit_offset(self._partition, self._position.offset)
                    await self._restore_and_consume(crash_marker)
                except Exception as error:
                    failure_count = 1 if self.ready_event.is_set() else failure_count + 1
                    self.ready_event.clear()
                    if isinstance(error, StateStore.CACHE_ERRORS) and self._cache_path:
                        delete_cache(self._cache_path)
                    is_unexpected = not isinstance(error, GatelineError)
                    cause = type(error).__name__ if is_unexpected else error
                    logger.warning("%s starts again: %s", self._name, cause, exc_info=is_unexpected)
                    self._restart_cause = str(cause)
                    await asyncio.sleep(min(0.1 * 2 ** min(failure_count, 5), 2.0))
        finally:
            self.processor.on_partition_revoked()

    def request_stop(self) -> None:
        self.processor.is_stopping = True
        self.processor.wakeup_event.set()

    @property
    def position(self) -> Position:
        """What the latest commit stored. Do not modify it."""
        return self._position

    @property
    def is_clock_ahead(self) -> bool:
        return self._clock.is_ahead_of_host

    @property
    def is_recovery_required(self) -> bool:
        """Always False in a stage that does not read `intake`."""
        return bool(self._tables.control.list_pending_reports())

    @property
    def _is_finished(self) -> bool:
        return self.processor.is_stopping and not self.processor.has_running_work

    @property
    def _schedule(self) -> CleanupSchedule:
        return CleanupSchedule.from_deployment(self._tables.control.deployment)

    @property
    def _cleanup_interval(self) -> int:
        return min(_CLEANUP_INTERVAL_MS, self._schedule.max_cleanup_interval)

    @property
    def _name(self) -> str:
        return f"{self._spec.instance_name}[{self._partition}]"

    async def _restore_and_consume(self, crash_marker: CrashMarker) -> None:
        async with AsyncExitStack() as stack:
            # Open the writer first: that ends the previous owner's transaction, so the changelog is complete.
            writer = await self._log.open_writer(self._spec.get_transactional_id(self._partition))
            self._writer = await stack.enter_async_context(aclosing(writer))
            self._state = stack.enter_context(
                closing(StateStore(self._log, self._changelog, self._cache_path))
            )
            await self._state.restore_from_changelog()
            position = self._state.load_value(POSITION_KEY, Position) or Position(FORMAT_VERSION, 0, 0, 0)
            self._position, self._offset_time, self.inputs = position, position.time, {}
            self._clock.restore_from_position(position.time, position.corrections)
            # Verify the assignment. Any later assignee opens its writer after this one, and so fences it.
            await self._membership.commit_offset(self._partition, position.offset)
            self._group_offset = position.offset
            if not (await self._tables.refresh_control()).settings:
                raise UnavailableError(
                    f"{self._spec.table_topics[0]} has no deployment yet: run `gateline apply`"
                )
            await self._check_truncation()
            stack.push_async_callback(self._stop_fetching)
            self._open_inputs()
            self._deliverer = MessageDeliverer(
                self.processor, self.inputs, crash_marker, self._create_context, self._log.get_monotonic_ms
            )
            self._deliverer.last_failure = position.last_failure
            self._deliverer.quarantined_count = position.quarantined_count
            await self._write_position()
            self.processor.on_state_restored(self._deliverer.create_context())
            await self._redeliver_quarantined()
            await self._consume_inputs()

    async def _check_truncation(self) -> None:
        """Call this before the first commit, which makes the changelog longer again."""
        position, input_partition = self._position, Partition(self._spec.input, self._partition)
        self._detector.record_offsets(self._tables.control, {input_partition: position.offset})
        end_offset, *_ = await self._detector.check_offsets(
            self._tables.control,
            [input_partition, self._changelog, self._control_partition],
            f"{self._spec.instance_name}.{self._partition}",
            position.time or None,
        )
        if end_offset < position.offset:  # Its sequence numbers drop what has been processed.
            position.offset = position.skip = 0

    def _open_inputs(self) -> None:
        """Start fetching from each new input. A toolset's topic is added when `apply` publishes it."""
        for topic in self._spec.list_inputs(self._tables.control):
            if topic not in self.inputs:
                is_primary, position = topic == self._spec.input, self._position
                self.inputs[topic] = stage_input = StageInput(
                    self._log,
                    Partition(topic, self._partition),
                    (position.offset, position.skip)
                    if is_primary
                    else position.other_inputs.get(topic, (0, 0)),
                    is_external=self._spec.outside,
                    sender_sequences=position.sender_sequences if is_primary else None,
                    create_catch_up=lambda: CatchUp(next(self._ticks), self._clock.get_time()),
                    on_fetch=self.processor.wakeup_event.set,
                )
                self._fetch_tasks.append(fetch_task := asyncio.create_task(stage_input.run_fetch_loop()))
                fetch_task.add_done_callback(lambda _: self.processor.wakeup_event.set())

    async def _stop_fetching(self) -> None:
        fetch_tasks, self._fetch_tasks = self._fetch_tasks, []
        for fetch_task in fetch_tasks:
            fetch_task.cancel()
        await asyncio.gather(*fetch_tasks, return_exceptions=True)

    async def _consume_inputs(self) -> None:
        self.ready_event.set()
        offset_commit_time = self._log.get_monotonic_ms()
        cleanup_time = offset_commit_time + self._cleanup_interval
        while not self._is_finished:
            await self._wait_for_wakeup(
                min(offset_commit_time, cleanup_time, self._position_due_time or offset_commit_time)
            )
            for fetch_task in filter(asyncio.Task.done, self._fetch_tasks):
                fetch_task.result()
            if self._compute_batch_delay() <= 0:
                await self._process_batch()
            now = self._log.get_monotonic_ms()
            if now >= (self._position_due_time or now + 1):
                await self._write_position()
            if now >= offset_commit_time:
                offset_commit_time = now + _OFFSET_COMMIT_INTERVAL_MS
                self._detector.save_offsets()
                dependency_error = self.processor.poll_dependencies(self._tables.control)
                is_changed = dependency_error != self._position.dependency_error
                if is_changed or self._clock.is_ahead_of_host or self._position.missing_topics:
                    self._position.dependency_error = dependency_error
                    await self._write_position()
                await self._commit_group_offset(await self.inputs[self._spec.input].get_idle_offset())
            if now >= cleanup_time:
                await self._redeliver_quarantined()
                await self._roll_segments(now)
                cleanup_time = now + (0 if await self._delete_expired_data() else self._cleanup_interval)
        if self._position_due_time:
            await self._write_position()
        await self._commit_group_offset(await self.inputs[self._spec.input].get_idle_offset())

    def _compute_batch_delay(self) -> float:
        """Return the milliseconds until the next batch is due."""
        wakeup_time, now = self.processor.next_wakeup_time, self._log.get_monotonic_ms()
        delay = float("inf") if wakeup_time is None else wakeup_time - self._clock.get_time()
        for stage_input in filter(self._deliverer.is_readable, self.inputs.values()):
            due_time = self._batching_policy.compute_due_time(stage_input, self.processor.max_batch_size)
            delay = min(delay, due_time - now)
        return delay

    async def _wait_for_wakeup(self, latest_time: int) -> None:
        wakeup_event = self.processor.wakeup_event
        wait_ms = min(self._compute_batch_delay(), latest_time - self._log.get_monotonic_ms())
        if wait_ms > 0:
            timer = asyncio.get_running_loop().call_later(max(wait_ms, 1) / 1000, wakeup_event.set)
            await wakeup_event.wait()
            timer.cancel()
        else:
            await asyncio.sleep(0)
        wakeup_event.clear()

    async def _process_batch(self) -> None:
        primary_input = self.inputs[self._spec.input]
        batches = [batch for batch in primary_input.batches if batch.messages]
        if batches and not self._clock.observe_input(batches[-1].timestamp):
            await self._write_position()
        # Messages that arrive during the awaits here may need a later control record, so they must wait.
        tick = next(self._ticks)
        batches = [batch for batch in primary_input.batches if batch.messages]
        if self._spec.fresh and (batches or self.processor.has_backlog):
            await self._tables.refresh_control()
            pauses = self._tables.control.pauses
            if pauses and self._spec.outside and max(pauses.values()) > self._clock.get_time():
                await asyncio.sleep(_PAUSE_POLL_INTERVAL)
                return
        elif batches:
            await self._tables.refresh_control(
                max(batch.header.control_offset if batch.header else 0 for batch in batches)
            )
        for stage_input in self.inputs.values():
            stage_input.visible_tick = tick
        self._open_inputs()
        last_failure = self._deliverer.last_failure
        if primary_input.is_redelivery_requested:
            # The requester waits for the position to pass its request, so this precedes that commit.
            primary_input.is_redelivery_requested = False
            await self._redeliver_quarantined()
        delivery = await self._deliverer.process_inputs()
        context = delivery.context
        for stage_input, message_count in delivery.message_counts.items():
            context.input_topic, self._offset_time = stage_input.partition.topic, context.now
            for record in stage_input.advance_position(message_count):
                context.publish_dead_letter(record.value, "not a bundle of messages", record)
        start_time = self._log.get_monotonic_ms()
        await self._commit_batch(context, has_position=self._deliverer.last_failure is not last_failure)
        self._batching_policy.record_commit(
            sum(delivery.message_counts.values()), start_time, self._log.get_monotonic_ms()
        )
        self._restart_cause = None if batches else self._restart_cause
        self.processor.on_commit()
        if context.observer:
            context.observer.emit_after_commit(lag=context.now - batches[0].timestamp if batches else 0)

    async def _redeliver_quarantined(self) -> None:
        failed_refs: set[str | None] = set()
        for key in (
            self._state.list_keys(QUARANTINE_PREFIX, _MAX_REDELIVERIES)
            if self._deliverer.quarantined_count
            else ()
        ):
            if context := await self._deliverer.redeliver_message(key, failed_refs):
                await self._commit_batch(context, has_position=True)
                self.processor.on_commit()

    async def _write_position(self) -> None:
        """Commit an empty batch, which also reads the broker's time."""
        await self._commit_batch(self._deliverer.create_context(), has_position=True)

    async def _commit_batch(self, context: ProcessorContext, *, has_position: bool) -> None:
        """Write the output, the state changes and the input positions in one transaction.

        A stateless stage has no transactions. It writes its position after its output, and only now and then
        unless `has_position`, so a crash repeats some output and loses none.
        """
        reject_newer_format(context.control)
        limit_dead_letters(context)
        outgoing, start_time = await self._collect_output(context), self._log.get_monotonic_ms()
        appended = await self._writer.write_records(outgoing) if self._spec.stateless and outgoing else {}
        if self._spec.stateless and not has_position and not self._state.has_changes:
            self._position_due_time = self._position_due_time or start_time + _POSITION_INTERVAL_MS
        else:
            changelog = {self._changelog: self._state.prepare_commit(self._update_position(context.now))}
            appended = await self._writer.write_records(changelog if appended else outgoing | changelog)
            self._state.commit_changes(appended[self._changelog].end_offset)
            self._record_offsets(appended[self._changelog].end_offset)
            self._position_due_time = None
        if appended and await self._clock.observe_commit(
            timestamp := (appended.get(self._changelog) or next(iter(appended.values()))).timestamp,
            start_time,
        ):
            logger.warning(
                "%s follows the broker's clock back by %d s", self._name, (context.now - timestamp) // 1000
            )
            if self.processor.next_wakeup_time is not None:
                self.processor.next_wakeup_time = 0  # It may have been computed from the wrong time.
            await self._write_position()  # This commit stores the correction.

    def _record_offsets(self, changelog_end_offset: int) -> None:
        offsets = {self._changelog: changelog_end_offset, self._control_partition: self._tables.position}
        self._detector.record_offsets(self._tables.control, offsets)

    async def _collect_output(self, context: ProcessorContext) -> dict[Partition, Sequence[OutgoingRecord]]:
        if context.tenant_records or self._position.missing_topics or self.processor.incomplete_topics:
            await self._handle_missing_topics(context)
        outgoing: dict[Partition, Sequence[OutgoingRecord]] = dict(context.records)
        header = record_batch.BatchHeader(record_batch.BATCH_VERSION, self._tables.position)
        if not self._spec.stateless:
            header.sender = f"{self._spec.instance_name}.{self._partition}"
            # The time is a floor, so that consumers keep accepting a stage whose state topic was recreated.
            header.sequence = max(self._position.sequence, context.now * 1000)
        for (topic, number), messages in context.messages.items():
            header.is_background = messages.is_background
            outgoing[Partition(topic, number)] = list(record_batch.pack_messages(messages.lines, header))
            self._position.sequence = header.sequence
        return outgoing | {Partition(topic): records for topic, records in context.tenant_records.items()}

    async def _handle_missing_topics(self, context: ProcessorContext) -> None:
        """Drop their records, since waiting would stop the partition's other tenants."""
        reported_topics = select_audit_topics(self._position.missing_topics, context.control)
        missing_topics = await self._writer.find_missing_topics(reported_topics.union(context.tenant_records))
        for topic in sorted(missing_topics.intersection(context.tenant_records)):
            count_dropped_records(topic, len(context.tenant_records.pop(topic)), context)
        report_missing_topics([*missing_topics, *self.processor.incomplete_topics], self._position, context)

    def _update_position(self, now: int) -> Position:
        position, (primary_input, *other_inputs) = self._position, self.inputs.values()
        position.offset, position.skip, position.time = primary_input.offset, primary_input.skip_count, now
        position.other_inputs |= {
            stage_input.partition.topic: (stage_input.offset, stage_input.skip_count)
            for stage_input in other_inputs
        }
        position.corrections, position.last_failure = self._clock.corrections, self._deliverer.last_failure
        position.quarantined_count = self._deliverer.quarantined_count
        position.worker_report, position.restart_cause = self.processor.worker_report, self._restart_cause
        return position

    def _create_context(self, deliverer: MessageDeliverer) -> ProcessorContext:
        now, control = self._clock.get_time(), self._tables.control
        return ProcessorContext(
            self._spec, self._partition, now, self._state, control, self._clock.corrections, deliverer
        )

    async def _commit_group_offset(self, offset: int) -> None:
        if self._group_offset != offset:
            with suppress(GatelineError):
                await self._membership.commit_offset(self._partition, offset)
                self._group_offset = offset

    async def _roll_segments(self, now: int) -> None:
        with suppress(GatelineError):  # An idle stage must learn of a shorter deadline too.
            await self._tables.refresh_control()
        self._open_inputs()
        if self._last_roll_time is None or now - self._last_roll_time >= self._schedule.roll_interval:
            await self._write_position()
            if await roll_segments(self._log, self._spec, self._partition, self._tables.control):
                self._last_roll_time = now

    async def _delete_expired_data(self) -> bool:
        """Delete expired state and old input records. Return True if more expired keys may remain."""
        context = self._deliverer.create_context()
        first_keys = self._state.list_keys("until/", 1)
        candidates = (
            self._state.list_keys("until/", _MAX_KEYS_PER_CLEANUP)
            if first_keys and first_keys[0] < make_expiry_key(context.now, "")
            else []
        )
        expired = [key for key in candidates if key < make_expiry_key(context.now, "")]
        has_more, expired_names = (
            len(expired) == _MAX_KEYS_PER_CLEANUP,
            {key.split("/", 2)[2]: key for key in expired},
        )
        checkpoint_offsets, idle_offsets = {}, {}
        trim_time = self._offset_time + self._schedule.input_retention
        for topic, stage_input in self.inputs.items():
            name = INPUT_CHECKPOINT if topic == self._spec.input else f"{INPUT_CHECKPOINT}/{topic}"
            if (key := expired_names.get(name)) and not await self._trim_input(stage_input, key, context):
                expired.remove(key)  # The next cleanup retries.
            # Past the markers, since a segment is deleted only once the topic starts in the next one.
            offset = idle_offsets[topic] = await stage_input.get_idle_offset()
            if load_topology().is_trimmed(topic) and offset > self._checkpoint_offsets.get(topic, 0):
                checkpoint_offsets[make_expiry_key(trim_time, name)] = offset
        publish_omitted_counts(expired, context)
        for key in expired:
            self._state.delete_expired(key, context.now)
        for key, offset in checkpoint_offsets.items():
            self._state.put_value(key, offset)
        if self._state.has_changes:
            await self._commit_batch(context, has_position=True)
            self._checkpoint_offsets = idle_offsets
        self._state.purge_deleted_values()
        return has_more

    async def _trim_input(
        self, stage_input: StageInput, checkpoint_key: str, context: ProcessorContext
    ) -> bool:
        """Delete the input records before the checkpoint's offset. Return False if the request failed."""
        with suppress(GatelineError):
            if self._spec.trusted:
                await self._log.delete_records(stage_input.partition, self._state.get(checkpoint_key))
            elif self._partition >= context.control.deployment["partitions"]:
                return False  # `apply` creates a partition before it publishes the new count.
            else:
                self.processor.delegate_trim(self._state.get(checkpoint_key), context)
            return True
        return False
