"""Fits topic settings, and the sizes that depend on them, to what a managed Kafka allows."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from gateline.core.errors import ConfigError
from gateline.core.limits import MAX_RECORD_BYTES
from gateline.core.settings import TopicLimits

if TYPE_CHECKING:
    from gateline.core.erasure import CleanupSchedule

MESSAGE_SIZE_SETTING = "max.message.bytes"
MIN_RECORD_BYTES = 8 * 2**20
"""A call with the largest arguments, context and grant must still fit one record."""

_SEGMENT_TIME_SETTINGS = ("segment.ms", "max.compaction.lag.ms")
_ADJUSTABLE_SETTINGS = {
    "min": ("segment.bytes", *_SEGMENT_TIME_SETTINGS),
    "max": (MESSAGE_SIZE_SETTING,),
    "fixed": (
        *("compression.type", "min.cleanable.dirty.ratio", "min.compaction.lag.ms", "min.insync.replicas"),
        *("segment.bytes", "unclean.leader.election.enable"),
    ),
}
"""Gateline loses records, or misses the erasure deadline, with another value of any other setting."""


def check_topic_limits(limits: TopicLimits, schedule: CleanupSchedule) -> None:
    """Raise `ConfigError` if Gateline cannot keep its promises within `limits`."""
    tables: Mapping[str, Any] = limits
    for kind, allowed_names in _ADJUSTABLE_SETTINGS.items():
        if names := [name for name in tables.get(kind, ()) if name not in allowed_names]:
            raise ConfigError(
                f"kafka.topic_limits.{kind}: Gateline cannot work with such a limit on {names[0]!r},"
                f" only on {', '.join(allowed_names)}"
            )
    if (max_bytes := get_max_record_bytes(limits)) < MIN_RECORD_BYTES:
        raise ConfigError(
            f"kafka.topic_limits.max: {MESSAGE_SIZE_SETTING} is {max_bytes};"
            f" it must be {MIN_RECORD_BYTES} or more"
        )
    ages = (schedule.trimmed_segment_age, schedule.compacted_segment_age)
    for name, age in zip(_SEGMENT_TIME_SETTINGS, ages, strict=True):
        if (minimum := limits.get("min", {}).get(name, 0)) > age:
            raise ConfigError(
                f"limits.erasure_deadline is {schedule.deadline / 1000:.0f} s, but with {name} of at least"
                f" {minimum} it must be {-(-minimum * round(schedule.deadline / age) // 1000)} s or more"
            )


def fit_topic_config(config: Mapping[str, str], limits: TopicLimits | None) -> dict[str, str]:
    limits = limits or {}
    fitted = {name: value for name, value in config.items() if name not in limits.get("fixed", ())}
    for bounds, select in ((limits.get("min", {}), max), (limits.get("max", {}), min)):
        fitted |= {name: str(select(int(fitted[name]), bounds[name])) for name in bounds.keys() & fitted}
    return fitted


def get_max_record_bytes(limits: TopicLimits | None) -> int:
    return min((limits or {}).get("max", {}).get(MESSAGE_SIZE_SETTING, MAX_RECORD_BYTES), MAX_RECORD_BYTES)
