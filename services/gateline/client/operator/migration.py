"""Migrates a deployment from an earlier stored format.

Formats 4 and 5 only add fields and topics. They have numbers so that no earlier worker runs beside a current
one: it would ignore a call's resource, locks and labels (4), or a disabled tool and a pending recovery (5).

Before format 3 an executor journaled and settled its own calls. The settlement stage does that now, and only
for the calls in its state. The migration hands it every call that an executor had received and not finished.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial

import msgspec

from gateline.client.operator.change import ControlChange
from gateline.client.operator.session import InterruptedChangeError
from gateline.core.call_envelope import CallEnvelope
from gateline.core.control import STORED_FORMAT, Control
from gateline.core.errors import ConfigError, UnavailableError
from gateline.core.format_checks import reject_newer_format
from gateline.core.messages import Dispatch
from gateline.stream import record_batch
from gateline.stream.admin import ClusterAdmin
from gateline.stream.log import Log, LogWriter, Partition, read_range
from gateline.stream.position import POSITION_KEY, Position
from gateline.stream.state import StateStore
from gateline.stream.topology import StageSpec, load_topology

logger = logging.getLogger("gateline.operator")

GROUP_EXIT_TIMEOUT = 20.0
"""Seconds. A worker that has exited stays in its consumer groups until its session times out after 6 s."""
MAX_TRANSACTION_BYTES = 2 * 2**20
_PROGRESS_KEY = "migration"
_SETTLEMENT_FORMAT = 3
_GROUP_POLL_INTERVAL = 0.25
_EXECUTOR_STATE_PREFIX = "state.executor."


class MigrationProgress(msgspec.Struct):
    """An entry in an executor's state, from the migration's first transaction until the format changes."""

    end_offset: int
    """The end of the executor's input before the migration appended to it."""
    call_count: int = 0
    """How many calls have been handed over."""
    is_handed_over: bool = False
    """All have been, so only the `queued/` entries remain to be deleted."""


class _StartedEntry(msgspec.Struct):
    """An executor's `started/REF` entry in formats 1 and 2. It is also valid in later formats."""

    envelope: CallEnvelope = msgspec.field(name="ticket")
    attempt: int
    is_reported_unknown: bool = msgspec.field(default=False, name="unknown")


def is_migration_required(control: Control) -> bool:
    """Raises `ConfigError` if the deployment's format is newer than `STORED_FORMAT`."""
    reject_newer_format(control)
    return bool(control.settings) and control.stored_format < STORED_FORMAT


async def list_stored_toolsets(admin: ClusterAdmin) -> list[str]:
    """Return every toolset that has a state topic. Format 1 kept no record of the removed ones."""
    return sorted(
        topic.removeprefix(_EXECUTOR_STATE_PREFIX)
        for topic in await admin.list_topics()
        if topic.startswith(_EXECUTOR_STATE_PREFIX)
    )


async def require_stopped_workers(admin: ClusterAdmin, toolsets: Iterable[str]) -> None:
    """Raise `ConfigError` if a stage's consumer group still has members after `GROUP_EXIT_TIMEOUT`.

    Any member is of an earlier version, because a current worker joins only after the migration.
    """
    groups = list(load_topology().get_stage_instances(toolsets))
    deadline = time.monotonic() + GROUP_EXIT_TIMEOUT
    while active_groups := await admin.find_active_groups(groups):
        if time.monotonic() >= deadline:
            raise ConfigError(
                f"nothing was changed: the deployment must be migrated to stored format {STORED_FORMAT}, but"
                f" workers of an earlier version are running ({', '.join(active_groups)})."
                " Stop every worker, run `gateline apply` again, and then start the new workers"
            )
        await asyncio.sleep(_GROUP_POLL_INTERVAL)


async def migrate_open_calls(
    change: ControlChange, log: Log, writer: LogWriter, toolsets: Sequence[str]
) -> None:
    """Hand the open calls of `toolsets` to the settlement stage, in transactions of bounded size.

    `writer` must exclude other operators. `change`, which publishes the new format, is committed afterwards.
    """
    stage_instances = load_topology().get_stage_instances(toolsets).values()
    partitions = range(change.control.deployment["partitions"])
    stored_format = change.control.stored_format
    for spec in stage_instances:
        # This aborts any transaction that a killed worker left open, which would block the reads below.
        await asyncio.gather(*(_fence_writer(log, spec, number, stored_format) for number in partitions))
    if stored_format >= _SETTLEMENT_FORMAT:
        change.report_lines.append(f"stored format: migrated to {STORED_FORMAT}")
        return
    call_count = 0
    for spec in stage_instances:
        for number in partitions if spec.toolset else ():
            call_count += await _migrate_partition(change, log, writer, spec, number)
    change.report_lines.append(f"stored format: migrated to {STORED_FORMAT}, with {call_count} open calls")


async def _fence_writer(log: Log, spec: StageSpec, partition: int, stored_format: int) -> None:
    """Open and close the transactional id that a worker of `stored_format` used."""
    prefix = f"stage.v{stored_format}" if stored_format else "stage"
    await (await log.open_writer(f"{prefix}.{spec.instance_name}.{partition}")).aclose()


async def _migrate_partition(
    final_change: ControlChange, log: Log, writer: LogWriter, spec: StageSpec, number: int
) -> int:
    """Migrate one partition of the executor `spec`, and return the number of its open calls.

    Until the last transaction, the executor's entries and position stay as they were, so a later run lists
    the same calls in the same order, and skips those that `MigrationProgress` counts.
    """
    changelog, input_partition = Partition(spec.state_topic, number), Partition(spec.input, number)
    change = ControlChange(final_change.control, final_change.now)

    async def commit_batch() -> None:
        nonlocal change
        change.append_record(changelog, _PROGRESS_KEY.encode(), msgspec.json.encode(progress))
        change.append_record(changelog, POSITION_KEY.encode(), msgspec.json.encode(position))
        try:
            await writer.write_records(change.build_records(0))
        except UnavailableError as error:
            raise InterruptedChangeError(f"{error}. Run `gateline apply` to resume the migration") from error
        change = ControlChange(final_change.control, final_change.now)

    with closing(StateStore(log, changelog, None)) as state:
        await state.restore_from_changelog()
        position = state.load_value(POSITION_KEY, Position) or Position(1, 0, 0, 0)
        (end_offset,) = await log.fetch_end_offsets([input_partition])
        progress = state.load_value(_PROGRESS_KEY, MigrationProgress) or MigrationProgress(end_offset)
        queued_keys = state.list_keys("queued/")
        if not progress.is_handed_over:
            index = 0
            async for hand_over in _iterate_calls(state, log, input_partition, position, progress, spec):
                if (index := index + 1) > progress.call_count:
                    hand_over(change)
                    progress.call_count = index
                    if change.byte_count >= MAX_TRANSACTION_BYTES:
                        await commit_batch()
            if not progress.call_count:
                return 0
            position.offset, position.skip, progress.is_handed_over = progress.end_offset, 0, True
    for key in queued_keys:
        if change.byte_count >= MAX_TRANSACTION_BYTES:
            await commit_batch()
        change.append_record(changelog, key.encode(), None)
    await commit_batch()
    final_change.append_record(changelog, _PROGRESS_KEY.encode(), None)
    final_change.append_record(changelog, POSITION_KEY.encode(), msgspec.json.encode(position))
    return progress.call_count


async def _iterate_calls(
    state: StateStore,
    log: Log,
    source: Partition,
    position: Position,
    progress: MigrationProgress,
    spec: StageSpec,
) -> AsyncIterator[Callable[[ControlChange], None]]:
    """Yield, for each open call, a function that adds its records to a change."""
    toolset = spec.toolset or ""

    def hand_over_waiting(change: ControlChange, envelope: CallEnvelope, attempt: int) -> None:
        if attempt == 1:
            change.send_to_stage("settlement", envelope.tenant, Dispatch(envelope, toolset))
        else:
            _put_open_call(change, "running", envelope, attempt - 1, toolset)
        change.send_message(source, msgspec.structs.replace(envelope.to_tool_call(), attempt=attempt))

    for key in state.list_keys("started/"):
        entry = msgspec.convert(state.get(key), _StartedEntry)
        phase = "unknown" if entry.is_reported_unknown else "running"
        yield partial(
            _put_open_call, phase=phase, envelope=entry.envelope, attempt=entry.attempt, toolset=toolset
        )
    for key in state.list_keys("queued/"):
        envelope, attempt = msgspec.convert(state.get(key), tuple[CallEnvelope, int])
        yield partial(hand_over_waiting, envelope=envelope, attempt=attempt)
    # The unread calls are written again too, so that they stay behind the queued ones.
    async for envelope in _read_unread_calls(log, source, position, progress.end_offset):
        yield partial(hand_over_waiting, envelope=envelope, attempt=1)


async def _read_unread_calls(
    log: Log, partition: Partition, position: Position, end_offset: int
) -> AsyncIterator[CallEnvelope]:
    skip_count = position.skip
    async for records in read_range(log, partition, position.offset, end_offset):
        lines: list[bytes] = []
        for record in records:
            with suppress(ValueError):  # `position.skip` does not count a malformed record.
                lines += record_batch.unpack_messages(record.value)[1]
        for line in lines[skip_count:]:
            try:
                envelope = msgspec.json.decode(line, type=CallEnvelope)
            except ValueError, RecursionError:
                logger.error("discarding a message of %d bytes on %s: not a call", len(line), partition.topic)
            else:
                yield envelope
        skip_count = max(skip_count - len(lines), 0)


def _put_open_call(
    change: ControlChange, phase: str, envelope: CallEnvelope, attempt: int, toolset: str
) -> None:
    """Write the settlement stage's entry for a call whose `started` event for `attempt` is journaled."""
    envelope = msgspec.structs.replace(envelope, attempt=attempt, function_ran=phase == "unknown")
    change.append_record(
        Partition(load_topology().stages["settlement"].state_topic, envelope.partition),
        f"{phase}/{envelope.ref}".encode(),
        msgspec.json.encode({"envelope": envelope, "toolset": toolset, "time": change.now}),
    )
