"""Delivers a batch of input to a processor, and keeps a message on which it fails from blocking the rest."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gateline.core.errors import GatelineError
from gateline.stream import quarantine
from gateline.stream.crash_marker import CrashMarker
from gateline.stream.log import Record
from gateline.stream.position import StageFailure
from gateline.stream.processor import Processor, ProcessorContext
from gateline.stream.quarantine import QUARANTINE_PREFIX, QuarantinedMessage
from gateline.stream.stage_input import InputBatch, StageInput
from gateline.stream.state import StateStore

logger = logging.getLogger("gateline.stream")

_TRANSIENT_ERRORS = (GatelineError, OSError, *StateStore.CACHE_ERRORS)
"""These are not caused by a message. The task restarts from its last commit."""
_MAX_BATCH_BYTES = 2 * 2**20
_MAX_BATCH_MS = 50
_MAX_POSTPONED_PER_CALL = 16
"""A call has only a few messages, but an untrusted writer could send any number."""
_ATTEMPTS_PER_ACTION = 2


class _QueuedCallError(Exception):
    """Raised from a processor's error on a call that it had queued, so no input message is at fault."""


@dataclass
class Delivery:
    """One attempt to process a batch."""

    context: ProcessorContext
    message_counts: dict[StageInput, int] = field(default_factory=dict)
    """How many messages of each input were consumed."""
    quarantined_count: int = 0
    recovered_refs: list[str] = field(default_factory=list)
    """The queued calls that had failed before and were processed now."""


class MessageDeliverer:
    def __init__(
        self,
        processor: Processor[Any],
        inputs: dict[str, StageInput],
        crash_marker: CrashMarker,
        create_context: Callable[[MessageDeliverer], ProcessorContext],
        get_monotonic_ms: Callable[[], int],
    ) -> None:
        """The first of `inputs` is the stage's own. A message there may have to precede one on another."""
        self.last_failure: StageFailure | None = None
        self.quarantined_count = 0
        self._processor, self._inputs, self._crash_marker = processor, inputs, crash_marker
        self._create_context, self._get_monotonic_ms = create_context, get_monotonic_ms
        self._primary_input = next(iter(inputs.values()))
        self._delivery: Delivery
        self._current: tuple[StageInput, InputBatch, int] | None = None
        """The message that the processor has, unless it is a redelivery."""
        self._is_postponed = self._has_earlier_quarantine = False
        self._redelivery_topic, self._quarantine_tick = "", 0
        """`_quarantine_tick` is the latest fetch of a quarantined message."""
        self._queued_failure_counts: Counter[str] = Counter()

    def create_context(self) -> ProcessorContext:
        return self._create_context(self)

    def is_readable(self, stage_input: StageInput) -> bool:
        return (
            bool(stage_input.batches)
            and not self._processor.is_stopping
            and self._primary_input.caught_up.tick >= stage_input.blocked_until_tick
        )

    async def process_inputs(self) -> Delivery:
        """Process buffered messages. If the processor raises, retry with half as many, down to one."""
        inputs, limit = list(filter(self.is_readable, self._inputs.values())), self._processor.max_batch_size
        if fatal_input := next(filter(self._starts_with_fatal_message, inputs), None):
            return self._handle_failure(fatal_input, "ProcessDied")
        # The smallest backlog comes first, so that a larger one cannot fill the transaction before it.
        inputs.sort(
            key=lambda stage_input: (stage_input is not self._primary_input, stage_input.buffered_bytes)
        )
        is_retry = False
        while True:
            delivery = self._delivery = Delivery(self.create_context())
            try:
                await self._deliver_batch(inputs, limit)
                delivery.context.state.encode_pending()
            except _TRANSIENT_ERRORS:
                raise
            except _QueuedCallError as error:
                logger.exception("%s failed on a queued message", delivery.context.spec.instance_name)
                self.last_failure = StageFailure(self._rollback_changes().now, type(error.__cause__).__name__)
            except Exception as error:
                if not is_retry:
                    logger.exception("%s failed on a batch", delivery.context.spec.instance_name)
                self._rollback_changes()
                failed_counts = [(key, count) for key, count in delivery.message_counts.items() if count]
                if not failed_counts:
                    raise
                failed_input, count = failed_counts[-1]
                if count == 1 and is_retry:
                    # This raises if the processor also fails on an empty batch, so no message is at fault.
                    await self._processor.process_batch((), self.create_context())
                    self._rollback_changes()
                    return self._handle_failure(failed_input, type(error).__name__)
                inputs, limit, is_retry = [failed_input], max(count // 2, 1), True
            else:
                self.quarantined_count += delivery.quarantined_count
                for ref in delivery.recovered_refs:
                    self._queued_failure_counts.pop(ref, None)
                return delivery

    def process_queued_call(self, ref: str, *actions: Callable[[], None]) -> None:
        failure_count = self._crash_marker.mark_queued_call(ref) + self._queued_failure_counts.get(ref, 0)
        try:
            actions[min(failure_count // _ATTEMPTS_PER_ACTION, len(actions) - 1)]()
        except StateStore.CACHE_ERRORS:
            raise
        except Exception as error:
            self._queued_failure_counts[ref] += 1
            raise _QueuedCallError from error
        finally:
            self._crash_marker.clear_queued_call()
        if failure_count:
            self._delivery.recovered_refs.append(ref)
            # The crash marker holds one call, so commit this one before another can kill the process.
            self._delivery.context.is_closed = True

    async def redeliver_message(self, key: str, failed_refs: set[str | None]) -> ProcessorContext | None:
        """Process the quarantined message at `key`, and return the context to commit.

        If it fails, return None and add its call to `failed_refs`, which covers the earlier keys.
        """
        number, context = int(key.removeprefix(QUARANTINE_PREFIX)), self.create_context()
        entry = context.state.load_value(key, QuarantinedMessage)
        assert entry is not None, "`key` comes from `list_keys`"
        self._current, self._has_earlier_quarantine = None, entry.ref in failed_refs
        if self._crash_marker.is_suspect(QUARANTINE_PREFIX, number):
            failed_refs.add(entry.ref)
            return None  # The last process died on this redelivery or a later one.
        context.input_topic, context.is_redelivery, self._is_postponed = entry.topic, True, False
        self._redelivery_topic, self._delivery = entry.topic, Delivery(context)
        if entry.topic != (primary_topic := self._primary_input.partition.topic):
            # It may have failed before the message that precedes it was read, which then has a later key.
            self._has_earlier_quarantine |= bool(self._count_quarantined(primary_topic, entry.ref))
        try:
            with self._crash_marker.mark_messages(QUARANTINE_PREFIX, number):
                message = self._processor.decode_message(entry.text.encode(), context)
                await self._processor.process_batch([message], context)
            context.state.delete_value(key)
            context.state.encode_pending()
        except _TRANSIENT_ERRORS:
            raise
        except Exception as error:
            self.last_failure, self._is_postponed = StageFailure(context.now, type(error).__name__), True
        if self._is_postponed:
            self._rollback_changes()
            failed_refs.add(entry.ref)
            return None
        self.quarantined_count -= 1
        return context

    def postpone_message(self) -> bool:
        if self._current is None:
            # A redelivery. What it depends on is quarantined, or processed once the primary input caught up.
            is_behind = (
                self._redelivery_topic != self._primary_input.partition.topic
                and self._primary_input.caught_up.tick < self._quarantine_tick
            )
            if is_behind:
                self._primary_input.request_catch_up()
            self._is_postponed = self._has_earlier_quarantine or is_behind
            return self._is_postponed
        stage_input, batch, index = self._current
        if stage_input is not self._primary_input and self._primary_input.caught_up.tick < batch.tick:
            stage_input.blocked_until_tick, self._is_postponed = batch.tick, True
            self._primary_input.request_catch_up()
            return True
        content, topic = batch.messages[index], stage_input.partition.topic
        if not isinstance(content, bytes) or not self.quarantined_count:
            return False
        ref = QuarantinedMessage(topic, content.decode(errors="replace")).ref
        own_count = self._count_quarantined(topic, ref)
        is_dependent = own_count or self._count_quarantined(self._primary_input.partition.topic, ref)
        if is_dependent and own_count < _MAX_POSTPONED_PER_CALL:
            self._quarantine_message(stage_input, batch, index)
            return True
        return False

    def is_caught_up(self, topic: str, time: int, ref: str) -> bool:
        stage_input = self._inputs[topic]
        if stage_input.caught_up.time < time:
            stage_input.request_catch_up()
        return stage_input.caught_up.time >= time and not self._count_quarantined(topic, ref)

    def _count_quarantined(self, topic: str, ref: str | None) -> int:
        return (
            self.quarantined_count and quarantine.count_by_topic_and_ref(self._delivery.context)[topic, ref]
        )

    async def _deliver_batch(self, inputs: Sequence[StageInput], limit: int) -> None:
        context = self._delivery.context
        for stage_input in inputs:
            deadline = self._get_monotonic_ms() + _MAX_BATCH_MS
            topic, self._is_postponed = stage_input.partition.topic, False
            context.input_topic, self._delivery.message_counts[stage_input] = topic, 0
            slices = list(_slice_batches(stage_input, limit))
            if slices and self._crash_marker.is_suspect(topic, slices[0][0].offset):
                await self._deliver_singly(stage_input, slices, deadline)
            else:
                with self._crash_marker.mark_messages(topic, slices[-1][0].end_offset - 1 if slices else -1):
                    messages = self._decode_messages(stage_input, slices, deadline)
                    await self._processor.process_batch(messages, context)
        if not inputs:
            await self._processor.process_batch((), context)

    async def _deliver_singly(
        self, stage_input: StageInput, slices: Sequence[tuple[InputBatch, range]], deadline: int
    ) -> None:
        topic = stage_input.partition.topic
        for batch, index in ((batch, index) for batch, indexes in slices for index in indexes):
            if self._is_postponed or self._crash_marker.is_fatal(topic, *batch.locate_message(index)):
                return
            with self._crash_marker.mark_messages(topic, *batch.locate_message(index)):
                messages = self._decode_messages(stage_input, [(batch, range(index, index + 1))], deadline)
                await self._processor.process_batch(messages, self._delivery.context)

    def _decode_messages(
        self, stage_input: StageInput, slices: Sequence[tuple[InputBatch, range]], deadline: int
    ) -> Iterator[Any]:
        """Every input gets at least one message into a batch, whatever the others have used."""
        context, counts, decode = (
            self._delivery.context,
            self._delivery.message_counts,
            self._processor.decode_message,
        )
        count = counts[stage_input]
        for batch, indexes in slices:
            for index in indexes:
                if count and (context.is_full or (not count % 16 and self._get_monotonic_ms() > deadline)):
                    return
                counts[stage_input] = count = count + 1
                try:
                    message = decode(batch.messages[index], context)
                except ValueError, RecursionError:
                    _publish_dead_letter(batch.messages[index], "not a message for this stage", context)
                    continue
                self._current = stage_input, batch, index
                yield message
                if self._is_postponed:
                    counts[stage_input] = count - 1
                    return

    def _starts_with_fatal_message(self, stage_input: StageInput) -> bool:
        return any(
            self._crash_marker.is_fatal(stage_input.partition.topic, *batch.locate_message(indexes[0]))
            for batch, indexes in _slice_batches(stage_input, 1)
        )

    def _handle_failure(self, stage_input: StageInput, error_type: str) -> Delivery:
        """Refuse or quarantine the first message of `stage_input`."""
        batch, (index,) = next(_slice_batches(stage_input, 1))
        content, context = batch.messages[index], self.create_context()
        context.input_topic = stage_input.partition.topic
        try:
            is_refused = self._processor.refuse_failed_message(
                self._processor.decode_message(content, context), context
            )
        except _TRANSIENT_ERRORS:
            raise
        except Exception:
            is_refused, context = False, self._rollback_changes()
        self._delivery = Delivery(context, {stage_input: 1})
        if not is_refused:
            self._quarantine_message(stage_input, batch, index)
        self.last_failure = StageFailure(context.now, error_type)
        self.quarantined_count += self._delivery.quarantined_count
        return self._delivery

    def _quarantine_message(self, stage_input: StageInput, batch: InputBatch, index: int) -> None:
        content, context = batch.messages[index], self._delivery.context
        self._quarantine_tick = max(self._quarantine_tick, batch.tick)
        if not isinstance(content, bytes):
            return _publish_dead_letter(content, "the stage failed on it", context)
        return self.quarantine_content(content)

    def quarantine_content(self, content: bytes) -> None:
        context = self._delivery.context
        quarantine.add_message(
            QuarantinedMessage(context.input_topic, content.decode(errors="replace")), context
        )
        self._delivery.quarantined_count += 1

    def _rollback_changes(self) -> ProcessorContext:
        context = self.create_context()
        context.state.rollback_changes()
        self._processor.on_state_restored(context)
        return self.create_context()


def _slice_batches(stage_input: StageInput, limit: int) -> Iterator[tuple[InputBatch, range]]:
    """Yield the indexes of up to `limit` unprocessed messages, by batch."""
    for batch, start in stage_input.iterate_batches(_MAX_BATCH_BYTES):
        if indexes := range(start, min(len(batch.messages), start + limit)):
            yield batch, indexes
            limit -= len(indexes)


def _publish_dead_letter(content: bytes | Record, cause: str, context: ProcessorContext) -> None:
    if isinstance(content, bytes):
        context.publish_dead_letter(content, cause)
    else:
        context.publish_dead_letter(content.value, cause, content)
