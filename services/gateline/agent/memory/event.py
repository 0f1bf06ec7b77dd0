"""The record in which a fact is stored."""

from typing import Annotated, NotRequired, TypedDict

from msgspec import Meta

from gateline.core.field_types import FormatVersion

type _Timestamp = Annotated[str, Meta(min_length=1, max_length=40)]


class MemoryEvent(TypedDict):
    """A record on `memory.TENANT`: one version of one fact, under a record key of its own.

    It is known from the end of the millisecond in which the broker appended it. Its headers are
    `gateline-subject` and `gateline-call`.
    """

    v: FormatVersion
    key: Annotated[str, Meta(min_length=1, max_length=200)]
    """Names the fact among its subject's."""
    text: Annotated[str, Meta(min_length=1, max_length=65_536)] | None
    """null retracts the fact for the period."""
    subject: Annotated[str, Meta(min_length=1, max_length=1024)] | None
    valid_from: _Timestamp | None
    """RFC 3339. null: from when it is known."""
    valid_to: _Timestamp | None
    """RFC 3339, exclusive. null: until further notice."""
    author: str | None
    """The agent, if it came through the gates."""
    on_behalf_of: NotRequired[Annotated[str, Meta(min_length=1)]]
    """Only reads for this person see it. Absent: the whole tenant does."""
    known_at: NotRequired[str]
    """RFC 3339. Written by a restore, and replaces the append time. Ignored in any other record."""
    simulated: bool
    """Only reads in simulation mode see it."""
