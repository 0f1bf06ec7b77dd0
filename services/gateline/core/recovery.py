"""The records on `intake`, which say why a deployment does not take calls."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from gateline.core.field_types import NonNegativeInt, Time

INTAKE_TOPIC = "intake"
REPORT_KEY_PREFIX = "restores/"
MISSING_TOPIC_KEY_PREFIX = "missing_topics/"
"""Followed by `TENANT/KIND/STAGE.PARTITION`, where `KIND` is `audit` or `payloads`."""
PAUSE_KEY = "pauses/intake"
PAUSE_LEASE_MS = 10_000
"""A pause ends after this long unless it is renewed, so a killed process cannot leave intake paused."""

APPEND_TIME_HEADER = "gateline-append-time"
"""On a restored record of the journal or of a run: its append time in the original log, in milliseconds."""


class RestoreReport(TypedDict):
    """The log has lost its latest records. Its key is `restores/` and the name of the reporter."""

    generation: NonNegativeInt
    """Recovery is required until the deployment's generation is greater than this."""
    time: Time
    """When the loss was reported."""
    since: Time | None
    """The log has the records up to this time. Null if the reporter cannot tell."""
    is_partial: NotRequired[Literal[True]]
    """`gateline restore` has started and not finished."""


INTAKE_RECORD_TYPES: dict[str, Any] = {
    f"^{REPORT_KEY_PREFIX}": RestoreReport,
    f"^{MISSING_TOPIC_KEY_PREFIX}": Annotated[
        Literal[True], Meta(description="A stage cannot record the tenant's calls, so they are refused.")
    ],
    f"^{PAUSE_KEY}$": Annotated[Time, Meta(description="Until then, no stage reads what clients write.")],
}
"""The type of each value on `intake`, by key pattern. It is the source of `schemas/intake.json`."""


def get_original_time(headers: Iterable[tuple[str, bytes]], append_time: int) -> int:
    """A harness can write the header on its runs, so it may only make a record older."""
    value = dict(headers).get(APPEND_TIME_HEADER) or b""
    return min(int(value), append_time) if value.isdigit() and len(value) < 20 else append_time
