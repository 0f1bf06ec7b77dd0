"""`Processor`, the interface that stages implement, and the context that it receives for each batch."""

import asyncio
import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from gateline.core import ids
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.control import Control
from gateline.core.stage_field_types import NonNegativeInt, Sha256
from gateline.stream import record_batch
from gateline.stream.clock import EPOCH_INTERVAL, MAX_SKEW, ClockCorrection
from gateline.stream.log import Headers, OutgoingRecord, Partition, Record
from gateline.stream.position import WorkerReport
from gateline.stream.state import StateStore
from gateline.stream.topology import DEAD_LETTERS, StageSpec
from gateline.telemetry.observer import BatchObserver

logger = logging.getLogger("gateline.stream")

_MAX_TRANSACTION_BYTES = 4 * 2**20


class DeadLetter(msgspec.Struct):
    """Input that a stage could not decode. It holds no content."""

    v: int
    topic: str
    partition: NonNegativeInt
    offset: NonNegativeInt | None
    size: NonNegativeInt
    digest: Sha256
    """The SHA-256 of the content."""
    cause: str


class InputProgress(Protocol):
    """What a processor may ask the runtime about its inputs."""

    def postpone_message(self) -> bool:
        """Call this for a message that refers to something unknown.

        If a message that should precede it may still be delivered, this returns True and the runtime delivers
        the current message again later. Otherwise the processor may discard it.
        """

    def process_queued_call(self, ref: str, *actions: Callable[[], None]) -> None:
        """Run the first of `actions` for a call that the processor took from its own queue.

        If that raises or kills the process, the batch is repeated. After two failures the next action runs
        instead, which should refuse the call or quarantine it.
        """

    def quarantine_content(self, content: bytes) -> None:
        """Keep a message from the current input in state, to be delivered again until it succeeds."""

    def is_caught_up(self, topic: str, time: int, ref: str) -> bool:
        """True if all that `topic` said of call `ref` up to `time` has been processed. Else ask later."""


@dataclass(slots=True)
class OutgoingMessages:
    lines: bytearray = field(default_factory=bytearray)
    is_background: bool = True


class ProcessorContext:
    """Collects one batch's output, which is committed with the batch's state changes."""

    def __init__(
        self,
        spec: StageSpec,
        partition: int,
        now: int,
        state: StateStore,
        control: Control,
        corrections: Sequence[ClockCorrection],
        progress: InputProgress,
    ) -> None:
        self.spec, self.partition, self.now, self.state, self.control = spec, partition, now, state, control
        self.corrections, self.progress = corrections, progress
        self.input_topic = spec.input
        """The topic of the messages that are being processed."""
        self.is_redelivery = False
        """True if the message was quarantined, and so is out of order."""
        self.output_bytes = 0
        """The approximate size of the transaction, in bytes."""
        self.is_closed = False
        """Set to commit the batch before more messages are added to it."""
        self.observer = BatchObserver.create_if_enabled(spec.name, partition, now)
        self.memo: dict[Any, Any] = {}
        """For values that stay valid only while `now` and `control` do not change."""
        self.messages: dict[tuple[str, int], OutgoingMessages] = {}
        self.records: defaultdict[Partition, list[OutgoingRecord]] = defaultdict(list)
        self.tenant_records: defaultdict[str, list[OutgoingRecord]] = defaultdict(list)

    @property
    def is_full(self) -> bool:
        """True at the transaction size limit. Small input messages can produce large output."""
        return self.output_bytes > _MAX_TRANSACTION_BYTES or self.is_closed

    def get_latest_time(self, grant_id: str, epoch: int | None = None) -> int:
        """Return the time to compare with the expiry of grant `grant_id`.

        That is `now`, unless the broker's clock has been set back. What had expired by then stays expired.
        """
        if not self.corrections:
            return self.now
        created, latest = ids.get_timestamp(grant_id), self.now
        for correction in self.corrections:
            # If it existed at the correction and has a later time, its ttl always runs on the wrong clock.
            existed = epoch is not None and epoch <= correction["epoch"]
            is_postdated = existed and created > correction["time"] + EPOCH_INTERVAL + MAX_SKEW
            if is_postdated or self.now + MAX_SKEW < created <= correction["peak"] + MAX_SKEW:
                latest = max(latest, self.now + correction["peak"] - correction["time"])
            elif created <= correction["cutoff"]:
                latest = max(latest, correction["peak"])
        return latest

    def send_message(
        self, topic: str, partition: int, message: msgspec.Struct, *, is_background: bool = False
    ) -> None:
        """Send `message` to another stage's input. `is_background` says that no caller waits for it."""
        if (outgoing := self.messages.get((topic, partition))) is None:
            if not 0 <= partition < self.control.deployment["partitions"]:
                raise ValueError("`partition` is not a partition number of this deployment")
            outgoing = self.messages[topic, partition] = OutgoingMessages()
        start = len(outgoing.lines)
        record_batch.append_message(outgoing.lines, message)
        outgoing.is_background = is_background and outgoing.is_background
        self.output_bytes += len(outgoing.lines) - start

    def publish_shared_record(self, topic: str, key: bytes | None, value: bytes | None) -> None:
        """Write a record to a shared `topic` that external clients read."""
        self.records[Partition(topic)].append((key, value, ()))

    def publish_tenant_record(
        self, topic: str, key: bytes | None, value: bytes | None, headers: Headers = ()
    ) -> None:
        """Write a record to a tenant's `topic`. If the topic is missing, a dead letter counts the record."""
        self.tenant_records[topic].append((key, value, headers))
        self.output_bytes += len(value or b"")

    def publish_dead_letter(self, content: bytes | None, cause: str, record: Record | None = None) -> None:
        """Report input that cannot be decoded. Only the size and digest of `content` are written."""
        dead_letter = DeadLetter(
            v=FORMAT_VERSION,
            topic=self.input_topic,
            partition=self.partition,
            offset=record.offset if record else None,
            size=len(content or b""),
            digest=hashlib.sha256(content or b"").hexdigest(),
            cause=cause,
        )
        if self.observer:
            self.observer.record_dead_letter()
        if self.spec.trusted:
            self.publish_shared_record(DEAD_LETTERS, None, msgspec.json.encode(dead_letter))
        else:
            logger.error("%s discards input: %s", self.spec.instance_name, dead_letter)


class Processor[M]:
    """A stage's logic for one partition, on messages of type `M`. It does not depend on Kafka."""

    max_batch_size = 1000
    """The maximum number of messages from one input in a batch."""
    is_background = False
    """True if no caller ever waits for this stage's output."""

    def __init__(self) -> None:
        self.wakeup_event = asyncio.Event()
        """Set this after changing `next_wakeup_time` between batches."""
        self.next_wakeup_time: int | None = None
        """The time at which to call `process_batch` even if no input has arrived."""
        self.is_stopping = False

    def decode_message(self, content: Any, context: ProcessorContext) -> M:
        """`content` is a line of JSON, or a `Record` if external clients write the input topic.

        Raises `ValueError` if it is not a message for this stage. It then becomes a dead letter.
        """
        raise NotImplementedError

    async def process_batch(self, messages: Iterable[M], context: ProcessorContext) -> None:
        """Process all of `messages`, which ends early if the batch reaches a limit."""
        raise NotImplementedError

    def refuse_failed_message(self, message: M, context: ProcessorContext) -> bool:
        """Called for a `message` on which `process_batch` fails repeatedly.

        Return True if it is a call and has now been refused. Any other message is quarantined: it waits in
        state, where `gateline status` reports it, and is delivered again until it succeeds.
        """
        return False

    def delegate_trim(self, before_offset: int, context: ProcessorContext) -> None:
        """An untrusted stage must ask another to delete its processed input."""
        raise NotImplementedError

    def on_state_restored(self, context: ProcessorContext) -> None:
        """Called after the state was loaded or rolled back, to rebuild in-memory data."""

    def poll_dependencies(self, control: Control) -> str | None:
        """Called every few seconds. Return, without waiting, why a required service cannot be used."""
        return None

    def on_commit(self) -> None:
        """Called after the last batch's transaction has committed."""

    def on_partition_revoked(self) -> None:
        """Called when this replica stops processing the partition."""

    @property
    def worker_report(self) -> WorkerReport | None:
        """Stored with each commit, for `gateline status`."""
        return None

    @property
    def incomplete_topics(self) -> list[str]:
        """The topics that it has yet to rebuild. They are reported as a missing topic is."""
        return []

    @property
    def overdue_job_count(self) -> int:
        """The number of its background jobs that have missed their deadline."""
        return 0

    @property
    def has_backlog(self) -> bool:
        """True if a batch without input messages may make decisions about calls."""
        return False

    @property
    def has_running_work(self) -> bool:
        """True delays a graceful stop."""
        return False

    @property
    def has_unreported_work(self) -> bool:
        """True if more output will follow without further input."""
        return False
