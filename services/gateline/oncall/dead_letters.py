"""Lists and redelivers what the stages have set aside: dead letters and quarantined messages.

No function here returns a message's content.
"""

import asyncio
import hashlib
import re
from collections.abc import AsyncIterator
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass
from typing import Any, Literal

import msgspec

from gateline.client.operator import Operator
from gateline.client.operator.change import ControlChange
from gateline.core import times
from gateline.core.control import Control, RedeliveryEntry
from gateline.core.errors import ConfigError, GatelineError, NotFoundError, UnavailableError
from gateline.stream import record_batch
from gateline.stream.dead_letters import DeadLetterSummary
from gateline.stream.log import Log, OutgoingRecord, Partition, read_to_end
from gateline.stream.position import read_position
from gateline.stream.quarantine import QUARANTINE_PREFIX, QuarantinedMessage
from gateline.stream.state import StateStore
from gateline.stream.topology import DEAD_LETTERS, StageSpec, load_topology

MAX_LISTED_DEAD_LETTERS = 1000
_REDELIVERY_TIMEOUT = 30.0
_UNTRUSTED_READ_TIMEOUT = 5.0
_POLL_INTERVAL = 0.1
_MESSAGE_TYPE = re.compile(r'\{\s*"(?:type|kind)":\s*"(\w{1,40})"')


@dataclass
class _Entry:
    id: str
    kind: Literal["quarantined", "dead letter", "redelivered"]
    source: Partition
    stage: StageSpec | None
    timestamp: int
    cause: str
    count: int = 1
    digest: str | None = None
    offset: int = -1
    """For a dead letter: the offset of its latest record on `dead-letters`."""
    source_offset: int | None = None
    """The offset of the rejected record on `source`. None if only one of its messages was rejected."""

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "kind": self.kind,
            "time": times.to_text(self.timestamp),
            "stage": self.stage and self.stage.instance_name,
            "topic": self.source.topic,
            "partition": self.source.number,
            "count": self.count,
            "cause": self.cause,
        }


async def list_dead_letters(operator: Operator) -> list[dict[str, Any]]:
    """Return every quarantined message, then the latest `MAX_LISTED_DEAD_LETTERS`, each oldest first."""
    return [entry.to_json() for entry in await _read_entries(operator)]


async def redeliver_message(operator: Operator, entry_id: str) -> str:
    """Deliver an entry of `list_dead_letters` to its stage again, and describe the result."""
    entry = next((entry for entry in await _read_entries(operator) if entry.id == entry_id), None)
    if entry is None:
        raise NotFoundError(f"there is no entry {entry_id!r}: see `gateline dead-letters`")
    if entry.stage is None or (entry.kind != "quarantined" and entry.digest is None):
        raise ConfigError(f"entry {entry_id} only counts records, so it has nothing to redeliver")
    if entry.kind == "quarantined":
        return await _redeliver_quarantined(operator, entry, entry.stage)
    record = await _find_content(operator.log, entry, entry.stage)

    def populate_change(change: ControlChange) -> None:
        if _is_redelivered(entry, change.control):
            raise ConfigError(f"dead letter {entry_id} has been redelivered already")
        assert change.actor is not None
        redelivery = RedeliveryEntry(offset=entry.offset, time=change.now, actor=change.actor)
        change.put_entry("redeliveries", entry.id, redelivery)
        change.append_record(entry.source, *record)

    await operator.commit_change(populate_change, is_exclusive=True)
    return (
        f"appended {entry_id} to {entry.source.topic}. If it fails again, it is listed as a dead letter again"
    )


async def _read_entries(operator: Operator) -> list[_Entry]:
    control = await operator.read_control()
    toolsets = (*control.deployment["toolsets"], *control.deployment.get("removed_toolsets", ()))
    stages = load_topology().get_stage_instances(toolsets).values()
    quarantined: list[_Entry] = []
    for stage in stages:
        for entries in await asyncio.gather(
            *(_read_quarantine(operator.log, stage, n) for n in range(control.deployment["partitions"]))
        ):
            quarantined += entries
    stages_by_input = {topic: stage for stage in stages for topic in stage.list_inputs(control)}
    dead_letters: dict[str, _Entry] = {}
    async for entry in _read_dead_letters(operator.log):
        if earlier_entry := dead_letters.pop(entry.id, None):
            entry.count += earlier_entry.count
        entry.stage = stages_by_input.get(entry.source.topic)
        entry.kind = "redelivered" if _is_redelivered(entry, control) else entry.kind
        dead_letters[entry.id] = entry
        if len(dead_letters) > MAX_LISTED_DEAD_LETTERS:
            del dead_letters[next(iter(dead_letters))]
    return [*quarantined, *dead_letters.values()]


async def _read_dead_letters(log: Log) -> AsyncIterator[_Entry]:
    async for records in read_to_end(log, Partition(DEAD_LETTERS)):
        for record in records:
            try:
                letter = msgspec.json.decode(record.value or b"", type=DeadLetterSummary)
            except ValueError:
                continue
            yield _Entry(
                _compute_id(letter.topic, letter.partition, letter.digest),
                "dead letter",
                Partition(letter.topic, letter.partition),
                None,
                record.timestamp,
                letter.cause,
                letter.count or 1,
                None if letter.count else letter.digest,
                record.offset,
                letter.offset,
            )


async def _read_quarantine(log: Log, stage: StageSpec, number: int) -> list[_Entry]:
    if stage.trusted:
        return await _scan_state(log, stage, number)
    with suppress(TimeoutError, GatelineError, ValueError):  # `gateline status` reports such an executor.
        return await asyncio.wait_for(_scan_state(log, stage, number), _UNTRUSTED_READ_TIMEOUT)
    return []


async def _scan_state(log: Log, stage: StageSpec, number: int) -> list[_Entry]:
    changelog = Partition(stage.state_topic, number)
    position = await read_position(log, changelog)
    if not (position and position.quarantined_count):
        return []
    with closing(StateStore(log, changelog, None)) as state:
        await state.restore_from_changelog()
        messages = {
            key: state.load_value(key, QuarantinedMessage) for key in state.list_keys(QUARANTINE_PREFIX)
        }
    failure, inputs = position.last_failure, (stage.input, *position.other_inputs)
    error_type = failure.error_type[:100] if failure else "an error"
    return [
        _Entry(
            _compute_id(stage.state_topic, number, key + message.text),
            "quarantined",
            Partition(message.topic if stage.trusted and message.topic in inputs else stage.input, number),
            stage,
            min(max(failure.time if failure else position.time, 0), log.get_time_ms()),
            f"{match[1] if (match := _MESSAGE_TYPE.match(message.text)) else 'message'}: {error_type}",
        )
        for key, message in messages.items()
        if message
    ]


async def _redeliver_quarantined(operator: Operator, entry: _Entry, stage: StageSpec) -> str:
    """The stage redelivers the partition's whole quarantine, since a message may depend on an earlier one."""
    log, number = operator.log, entry.source.number
    input_partition = Partition(stage.input, number)
    async with aclosing(await log.open_writer()) as writer:
        appended = await writer.write_records({input_partition: [record_batch.pack_redelivery_request()]})
    end_offset = appended[input_partition].end_offset
    try:
        async with asyncio.timeout(_REDELIVERY_TIMEOUT):
            while True:
                position = await read_position(log, Partition(stage.state_topic, number))
                if position and position.offset >= end_offset:
                    break
                await asyncio.sleep(_POLL_INTERVAL)
    except TimeoutError:
        raise UnavailableError(
            f"{stage.instance_name} did not reach the request within {_REDELIVERY_TIMEOUT:g} s:"
            " see `gateline status`"
        ) from None
    for remaining_entry in await _read_quarantine(log, stage, number):
        if remaining_entry.id == entry.id:
            raise GatelineError(
                f"{stage.instance_name} failed on {entry.id} again ({remaining_entry.cause}): see its log"
            )
    return f"{stage.instance_name} has processed {entry.id}"


async def _find_content(log: Log, entry: _Entry, stage: StageSpec) -> OutgoingRecord:
    """A dead letter has only a digest, so search the stage's input for the record or message."""
    async with aclosing(read_to_end(log, entry.source)) as batches:
        async for records in batches:
            # The digest omits the headers, so another record with the same value may have a valid signature.
            for record in (record for record in records if entry.source_offset in (None, record.offset)):
                if hashlib.sha256(record.value or b"").hexdigest() == entry.digest:
                    return record.key, record.value, record.headers
                with suppress(ValueError, NotImplementedError):
                    header, lines = record_batch.unpack_messages(None if stage.outside else record.value)
                    for line in lines:
                        if hashlib.sha256(line).hexdigest() == entry.digest:
                            header = record_batch.BatchHeader(header.version, header.control_offset)
                            return next(record_batch.pack_messages(line.rstrip(b"\n") + b"\n", header))
    raise NotFoundError(
        f"the content of {entry.id} is no longer on {entry.source.topic}, which keeps processed records for a"
        " sixth of limits.erasure_deadline"
    )


def _is_redelivered(entry: _Entry, control: Control) -> bool:
    return entry.id in control.redeliveries and control.redeliveries[entry.id]["offset"] >= entry.offset


def _compute_id(topic: str, partition: int, content: str) -> str:
    return hashlib.sha256(f"{topic}/{partition}/{content}".encode()).hexdigest()[:12]
