"""Parses user-supplied timestamps. A timestamp without a time zone is ambiguous, and is refused."""

from datetime import datetime

from gateline.core import times
from gateline.core.errors import ConfigError

Timestamp = datetime | str
"""A timezone-aware datetime, or an RFC 3339 string."""


def parse_timestamp(value: Timestamp, label: str) -> datetime:
    try:
        timestamp = datetime.fromisoformat(value.strip()) if isinstance(value, str) else value
    except ValueError:
        timestamp = None
    if not isinstance(timestamp, datetime) or timestamp.utcoffset() is None:
        raise ConfigError(f"{label} needs a date, a time and a time zone, such as 2024-03-01T09:30:00Z")
    return timestamp


def to_epoch_ms(value: Timestamp, label: str) -> int:
    return times.from_text(parse_timestamp(value, label).isoformat())
