"""Bounds the rate of dead letters. Their topic is permanent, and untrusted clients can cause them."""

import hashlib
import logging
from collections.abc import Iterable

import msgspec

from gateline.core.contracts import FORMAT_VERSION
from gateline.stream.log import Partition
from gateline.stream.processor import DeadLetter, ProcessorContext
from gateline.stream.state import make_expiry_key
from gateline.stream.topology import DEAD_LETTERS

logger = logging.getLogger("gateline.stream")

MAX_DEAD_LETTERS_PER_MINUTE = 100
"""For each input partition. Further ones are only counted."""

_MINUTE_MS = 60_000
_COUNTER_PREFIX = "dead-letters/"
_DROPPED_PREFIX = "dropped/"
_DROPPED_CAUSE = "the topic is missing, so records for it were dropped"
_PARTITION = Partition(DEAD_LETTERS)


class DeadLetterSummary(DeadLetter):
    count: int = 0
    """The number of dead letters that were omitted in one minute, or of records that were dropped."""


_decoder = msgspec.json.Decoder(DeadLetterSummary)


def limit_dead_letters(context: ProcessorContext) -> None:
    """Count the batch's dead letters in state, and remove those over the limit from its output."""
    for record in context.records.pop(_PARTITION, ()):
        dead_letter, count = _decoder.decode(record[1] or b""), 0
        if not dead_letter.count:
            minute_end = context.now - context.now % _MINUTE_MS + _MINUTE_MS
            key = make_expiry_key(minute_end, _COUNTER_PREFIX + dead_letter.topic)
            context.state.put_value(key, count := (context.state.get(key) or 0) + 1)
        if count <= MAX_DEAD_LETTERS_PER_MINUTE:
            context.records[_PARTITION].append(record)


def count_dropped_records(topic: str, count: int, context: ProcessorContext) -> None:
    """Report the records for a missing `topic`: the first at once, and the rest each minute."""
    if topic.partition(".")[2] in context.control.deleted_tenants:
        return
    key = make_expiry_key(context.now - context.now % _MINUTE_MS + _MINUTE_MS, _DROPPED_PREFIX + topic)
    if (pending_count := context.state.get(key)) is None:
        logger.error("topic %s is missing, so its records are dropped: run `gateline apply`", topic)
        _publish_summary(topic, _DROPPED_CAUSE, count, context)
    context.state.put_value(key, 0 if pending_count is None else pending_count + count)


def publish_omitted_counts(expired_keys: Iterable[str], context: ProcessorContext) -> None:
    """Publish a summary for each counter in `expired_keys` that exceeded the limit."""
    for key in expired_keys if context.spec.trusted else ():
        name = key.split("/", 2)[2]
        if (
            name.startswith(_COUNTER_PREFIX)
            and (count := context.state.get(key)) > MAX_DEAD_LETTERS_PER_MINUTE
        ):
            topic = name.removeprefix(_COUNTER_PREFIX)
            cause = f"over {MAX_DEAD_LETTERS_PER_MINUTE} dead letters in one minute"
            _publish_summary(topic, cause, count - MAX_DEAD_LETTERS_PER_MINUTE, context)
        elif name.startswith(_DROPPED_PREFIX) and (count := context.state.get(key)):
            _publish_summary(name.removeprefix(_DROPPED_PREFIX), _DROPPED_CAUSE, count, context)


def _publish_summary(topic: str, cause: str, count: int, context: ProcessorContext) -> None:
    summary = DeadLetterSummary(
        v=FORMAT_VERSION,
        topic=topic,
        partition=context.partition,
        offset=None,
        size=0,
        digest=hashlib.sha256().hexdigest(),
        cause=cause,
        count=count,
    )
    if context.spec.trusted:
        context.publish_shared_record(DEAD_LETTERS, None, msgspec.json.encode(summary))
