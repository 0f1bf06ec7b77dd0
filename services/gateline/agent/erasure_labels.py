"""The record headers that let erasure find the content of a subject or a call."""

from collections.abc import Iterable, Mapping
from typing import Any

from gateline.core.errors import ConfigError
from gateline.core.payloads import CALL_HEADER, SUBJECT_HEADER
from gateline.stream.log import Headers


def build_headers(subjects: Iterable[str], call_ids: Iterable[str] = ()) -> Headers:
    return [
        *((SUBJECT_HEADER, subject.encode()) for subject in sorted(subjects)),
        *((CALL_HEADER, call_id.encode()) for call_id in call_ids),
    ]


def validate_subject(subject: object) -> str | None:
    if subject is None or (isinstance(subject, str) and subject):
        return subject
    raise ConfigError("`subject` must be a non-empty string, because erasure matches subjects as text")


def extract_subjects(context: Mapping[str, Any]) -> set[str]:
    """Return `context["subject"]`, one label or a list, as a set. An integer is converted to a string."""
    value = context.get("subject")
    items = value if isinstance(value, list | tuple) else [value]
    return {label for item in items if (label := validate_subject(str(item) if type(item) is int else item))}
