"""The types of the events on `runs.TENANT`."""

from typing import Any, Literal, NotRequired, TypedDict

from gateline.agent.limits import Stop
from gateline.core.field_types import FormatVersion, Id, NonNegativeInt


class StoredUsage(TypedDict):
    """The run's totals so far."""

    iterations: NonNegativeInt
    tokens: NonNegativeInt
    dollars: str
    seconds: float
    rejections: NonNegativeInt


class _EventHeader(TypedDict):
    v: FormatVersion
    run: Id
    number: NonNegativeInt
    """The record's key is RUN/NUMBER."""
    time: str
    """RFC 3339, by the driver's clock."""
    usage: StoredUsage
    content: bool
    """Whether a record RUN/NUMBER/content was written, with the headers `gateline-subject` and
    `gateline-call`. It may have been erased since."""


class StartedEvent(_EventHeader):
    """Content: task, instructions, documents, context, subjects."""

    type: Literal["started"]
    as_of: str | None
    """null for a run in the present."""


class TakenEvent(_EventHeader):
    """A process drives the run from here."""

    type: Literal["taken"]
    model: str
    limits: dict[str, Any]
    terms: dict[str, Any]
    """The grant's terms and a digest of its tools. Never its token. Erasure sets `on_behalf_of` to null."""
    session: NotRequired[str]
    """The name of the grant's session, by which erasure finds the run. Erasure removes it."""


class PlannedEvent(_EventHeader):
    """The model replied. Content: text, calls (tool, arguments), state."""

    type: Literal["planned"]
    calls: list[Id]
    truncated: bool


class ProposedEvent(_EventHeader):
    """Committed before the proposal is sent. Content: context."""

    type: Literal["proposed"]
    action: NonNegativeInt
    call: Id


class ObservedEvent(_EventHeader):
    """Content: output, detail."""

    type: Literal["observed"]
    action: NonNegativeInt
    call: Id
    settled: bool
    """The model gets this result."""
    status: str
    code: str | None
    replayed: bool
    finished: NotRequired[int]
    """When the replayed call ended, in milliseconds since the epoch."""
    approval_id: str | None


class VerifiedEvent(_EventHeader):
    """Content: feedback, source."""

    type: Literal["verified"]
    verdict: Literal["continue", "rejected", "completed"]


class StoppedEvent(_EventHeader):
    """The driver released the run. Content, after a provider's error: cause."""

    type: Literal["stopped"]
    stop: Stop
    waiting_for: str | None
    detail: str | None


RunEvent = (
    StartedEvent | TakenEvent | PlannedEvent | ProposedEvent | ObservedEvent | VerifiedEvent | StoppedEvent
)
