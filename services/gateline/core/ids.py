"""Ids are UUIDv7, so an id's timestamp gives the offset from which to search a topic."""

import re

import uuid_utils

from gateline.core.errors import NotFoundError

MAX_CLOCK_LEAD_MS = 60_000
"""How far an id's timestamp may be ahead of the broker's clock."""
ID_PATTERN = "[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}"

_UUID7 = re.compile(ID_PATTERN)


def generate_id(milliseconds: int) -> str:
    return str(uuid_utils.uuid7(nanoseconds=milliseconds * 1_000_000))


def is_id(text: object) -> bool:
    return isinstance(text, str) and _UUID7.fullmatch(text) is not None


def get_timestamp(identifier: str) -> int:
    """The id's timestamp, in milliseconds since the epoch."""
    if not is_id(identifier):
        raise NotFoundError(f"{identifier!r} is not an id: ids are lower-case UUIDv7")
    return int(identifier[:8] + identifier[9:13], 16)
