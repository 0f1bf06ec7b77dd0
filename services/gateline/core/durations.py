"""Parses and formats human-readable durations."""

import re
from datetime import timedelta

from gateline.core.errors import ConfigError

_SECONDS_PER_UNIT = {"w": 604_800, "d": 86_400, "h": 3_600, "m": 60, "s": 1, "ms": 0.001}
_DURATION = re.compile(
    "".join(rf"(?:([0-9]{{1,12}}(?:\.[0-9]{{1,9}})?){unit} ?)?" for unit in _SECONDS_PER_UNIT)
)
_MAX_SECONDS = 36_525 * 86_400


def parse_duration(value: str | float | timedelta) -> float:
    """Convert `"90s"`, `"1h30m"`, a number of seconds or a timedelta to a positive number of seconds."""
    total_seconds: float
    if isinstance(value, timedelta):
        total_seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        total_seconds = value
    elif isinstance(value, str) and (match := _DURATION.fullmatch(value.strip())) and any(match.groups()):
        total_seconds = sum(
            float(count) * unit_seconds
            for count, unit_seconds in zip(match.groups(), _SECONDS_PER_UNIT.values(), strict=True)
            if count
        )
    else:
        raise ConfigError(
            f"{value!r} is not a duration: write a number and a unit (ms, s, m, h, d or w), "
            'such as "90s", "24h" or "1h30m"'
        )
    if not 0 < total_seconds <= _MAX_SECONDS:
        raise ConfigError(f"{value!r} is not a usable duration: make it above zero and at most 100 years")
    return float(total_seconds)


def format_milliseconds(milliseconds: int) -> str:
    for unit, size in (("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000)):
        if milliseconds % size == 0:
            return f"{milliseconds // size}{unit}"
    return f"{milliseconds / 1000}s"
