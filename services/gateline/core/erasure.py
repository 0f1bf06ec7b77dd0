"""An erasure's request and status, and the intervals that make it meet its deadline."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self, TypedDict

from gateline.core.actor import Actor
from gateline.core.call_envelope import Message
from gateline.core.errors import ConfigError
from gateline.core.stage_field_types import Id, KeyedDigest, NonNegativeInt, Tenant, Time

ERASURES_TOPIC = "erasures"
DEFAULT_DEADLINE_MS = 86_400_000
MIN_DEADLINE_MS = 60_000
MAX_DEADLINE_MS = 30 * 86_400_000

type SelectorKind = Literal["subject", "person", "session", "call", "tenant"]
"""`tenant` has no values. It follows a deleted tenant's content off the shared topics."""


class ErasureRequest(Message, tag="erase"):
    """From the operator to the erasure stage."""

    id: Id
    tenant: Tenant
    time: Time
    actor: Actor
    selectors: dict[SelectorKind, list[str]]
    """A call is erased if any of these matches."""
    proposal_offsets: list[NonNegativeInt]
    """The end offset of each partition of `proposals`. Calls before them are covered, journaled or not."""
    generation: NonNegativeInt = 0
    digests: tuple[KeyedDigest, ...] = ()
    """Further selectors, as an `erased` record names them."""


class ErasureStatus(TypedDict):
    """A record on `erasures`. Its key is `TENANT/ID`."""

    erasure: Id
    tenant: Tenant
    by: SelectorKind
    requested: Time
    is_recorded: bool
    """The selected calls that had ended have been erased, so no interface returns their content."""
    call_count: NonNegativeInt
    record_count: NonNegativeInt
    """The number of its `erased` records in the journal."""
    open_calls: list[Id]
    """The first 100 of the selected calls that are erased when they end."""
    removed: dict[str, NonNegativeInt]
    """By topic, the number of keys whose content was removed."""
    pending: str | None
    """What the erasure waits for. Null once it is complete."""
    due: Time | None
    """When the bytes will be gone if every stage keeps running. Null until all the calls have ended."""
    completed: Time | None


def create_status(request: ErasureRequest) -> ErasureStatus:
    return ErasureStatus(
        erasure=request.id,
        tenant=request.tenant,
        by=next(iter(request.selectors)),
        requested=request.time,
        is_recorded=False,
        call_count=0,
        record_count=0,
        open_calls=[],
        removed={},
        pending="the erasure stage has not started it",
        due=None,
        completed=None,
    )


def format_status_key(status: ErasureStatus) -> str:
    return f"{status['tenant']}/{status['erasure']}"


class CleanupSchedule(NamedTuple):
    """Intervals in milliseconds, as fractions of `deadline`.

    In sixths of it: a trimmed segment ages for 1 and is rolled within 0.75, and trimmed within a further 1.5.
    A compacted segment gets the record that proves its compaction within 1.5, ages for 2 and is rolled within
    0.75. The brokers may take 1 to delete either. The rest is for polling.
    """

    deadline: int = DEFAULT_DEADLINE_MS

    @classmethod
    def from_deployment(cls, deployment: Mapping[str, Any]) -> Self:
        return cls(deployment.get("erasure_deadline", DEFAULT_DEADLINE_MS))

    @property
    def trimmed_segment_age(self) -> int:
        return self.deadline // 6

    @property
    def compacted_segment_age(self) -> int:
        return self.deadline // 3

    @property
    def input_retention(self) -> int:
        """How long a stage retains processed input, for inspection."""
        return self.deadline // 6

    @property
    def max_broker_delay(self) -> int:
        return self.deadline // 6

    @property
    def roll_interval(self) -> int:
        return self.deadline // 12

    @property
    def max_cleanup_interval(self) -> int:
        return self.deadline // 24


def check_deadline(schedule: CleanupSchedule, cleanup_delays: Mapping[str, int]) -> int:
    """Return the sum of the brokers' `cleanup_delays`. Raises `ConfigError` if the deadline cannot be met."""
    broker_delay = sum(cleanup_delays.values())
    if not MIN_DEADLINE_MS <= schedule.deadline <= MAX_DEADLINE_MS:
        raise ConfigError(
            f"limits.erasure_deadline is {schedule.deadline / 1000:.0f} s; it must be from 1m to 30d"
        )
    if broker_delay > schedule.max_broker_delay:
        settings = ", ".join(f"{name}={value}" for name, value in cleanup_delays.items())
        raise ConfigError(
            f"limits.erasure_deadline is {schedule.deadline / 1000:.0f} s, but the brokers' settings"
            f" ({settings}) need at least {-(-6 * broker_delay // 1000)} s: raise it, or lower those"
        )
    return broker_delay
