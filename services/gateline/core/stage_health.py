"""The types of the record on the `health` topic."""

from typing import Literal, TypedDict

from gateline.core.field_types import FormatVersion, NonNegativeInt, Time

HEALTH_TOPIC = "health"
SLOW_LAG_SECONDS = 15
"""Stages commit their offsets every 5 s, so a stage that keeps up can show that much lag."""
HEALTH_INTERVAL_SECONDS = 10


class StageHealth(TypedDict):
    name: str
    state: Literal["running", "slow", "stopped"]
    members: NonNegativeInt
    """The number of replicas in the stage's consumer group."""
    lag: NonNegativeInt
    """The number of offsets from the oldest unprocessed record to the end of the input."""
    lag_seconds: float
    """The age of the oldest unprocessed record."""


class HealthRecord(TypedDict):
    """The record on `health` with the key `stages`."""

    v: FormatVersion
    time: Time
    stages: list[StageHealth]
    counted_until: Time
    """The publishing replica of the views has counted every event of its partitions before this time."""
