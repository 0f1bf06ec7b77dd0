"""What the runtime stores with a stage's state, as the last record of every commit."""

from msgspec import Struct, json

from gateline.core.stage_field_types import NonNegativeInt, Time
from gateline.stream.clock import ClockCorrection
from gateline.stream.log import Log, Partition, read_last_record

POSITION_KEY = "position"


class StageFailure(Struct):
    """The stage's code raised an exception on a message, or its process died on one."""

    time: Time
    error_type: str


class UpstreamReport(Struct):
    """An imported toolset's upstream, as its executor last saw it."""

    is_unavailable: bool
    changed_digests: dict[str, str]
    """By tool, the pinned digest that the upstream's definition no longer has."""


class WorkerReport(Struct, omit_defaults=True):
    """The workers of an executor's process. An executor is not trusted, so it may hold any values."""

    worker_count: int
    overdue_counts: dict[str, int]
    """By tool, the number of calls that have timed out and still occupy a worker."""
    upstream: UpstreamReport | None = None


class Position(Struct, omit_defaults=True):
    """The entry `position` on `state.<stage>`, written last in every commit."""

    v: int
    offset: NonNegativeInt
    """The next offset of the stage's input."""
    skip: NonNegativeInt
    """How many messages, from `offset` on, have been processed."""
    time: Time
    corrections: list[ClockCorrection] = []
    other_inputs: dict[str, tuple[int, int]] = {}
    """By topic, the `offset` and `skip` of each further input."""
    sequence: int = 0
    """The sequence number of the last record batch that this stage sent."""
    sender_sequences: dict[str, int] = {}
    """By sender, the sequence number of the last record batch that was processed."""
    last_failure: StageFailure | None = None
    quarantined_count: int = 0
    """The number of messages that wait in state to be delivered again."""
    worker_report: WorkerReport | None = None
    dependency_error: str | None = None
    """Why a service that the stage needs, such as OPA, cannot be used."""
    restart_cause: str | None = None
    """Why the task has restarted, until it next commits input."""
    missing_topics: list[str] = []
    """The audit and payloads topics that it has reported on `intake` as missing or incomplete."""


async def read_position(log: Log, changelog: Partition) -> Position | None:
    record = await read_last_record(log, changelog)
    if record is None or record.key != POSITION_KEY.encode() or record.value is None:
        return None
    try:
        return json.decode(record.value, type=Position)
    except ValueError, RecursionError:
        return None  # An executor can write anything to its own state topic.
