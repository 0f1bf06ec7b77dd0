"""Times are milliseconds since the epoch internally, and RFC 3339 text in external interfaces."""

from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def to_datetime(milliseconds: int) -> datetime:
    return _EPOCH + milliseconds * _MILLISECOND


def to_text(milliseconds: int) -> str:
    return to_datetime(milliseconds).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def from_text(text: str) -> int:
    """Raises `ValueError` unless `text` is an ISO 8601 time with a UTC offset."""
    parsed = datetime.fromisoformat(text)
    if parsed.tzinfo is None:
        raise ValueError("the time has no offset")
    return (parsed - _EPOCH) // _MILLISECOND
