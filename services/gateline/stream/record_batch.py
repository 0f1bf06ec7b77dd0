"""The record format of internal topics: many messages per record, since Kafka's cost is per record.

A record batch is JSON lines: a header, then one message per line. A consumer parses one message at a time,
and finishes with it while it is still in the CPU cache.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from typing import Any

import msgspec
import orjson

from gateline.stream.log import OutgoingRecord

BATCH_VERSION = 3
MAX_BATCH_BYTES = 512 * 2**10
OPERATOR_SENDER_PREFIX = "operator."
"""Each of the operator's sessions is a sender of its own on the journal."""


class BatchHeader(msgspec.Struct, omit_defaults=True, gc=False):
    """The first line of a record on an internal topic. Each further line is one message."""

    version: int = msgspec.field(name="v")
    """3, or 1 in a record of an earlier stored format."""
    control_offset: int = msgspec.field(name="control")
    """How much of the control topic the sender had read."""
    sender: str | None = None
    """The stage instance and partition, if it writes in transactions."""
    sequence: int = 0
    """Increases with each of the sender's records, so that a consumer can drop a repeated one."""
    is_background: bool = False
    """No caller waits for these messages, so they may share a later transaction."""
    is_redelivery_request: bool = False
    """The record asks the stage to redeliver its quarantined messages now. Its one line is no message."""


_encoder, _header_decoder = msgspec.json.Encoder(), msgspec.json.Decoder(BatchHeader)


def append_message(lines: bytearray, message: object) -> None:
    _encoder.encode_into(message, lines, -1)
    lines.append(10)


def pack_messages(lines: bytes | bytearray, header: BatchHeader) -> Iterator[OutgoingRecord]:
    """Split `lines` into records. If `header` has a `sender`, its `sequence` is incremented for each."""
    start = 0
    while start < len(lines):
        end = max(lines.rfind(b"\n", start, start + MAX_BATCH_BYTES), lines.index(b"\n", start)) + 1
        header.sequence += header.sender is not None
        yield None, b"".join((_encoder.encode(header), b"\n", memoryview(lines)[start:end])), ()
        start = end


def pack_redelivery_request() -> OutgoingRecord:
    return next(pack_messages(b"{}\n", BatchHeader(BATCH_VERSION, 0, is_redelivery_request=True)))


def is_repeated(header: BatchHeader, sequences: dict[str, int]) -> bool:
    """`sequences` has the last number of each sender. It is updated unless the record is a repeat."""
    if header.sender is None:
        return False
    if header.sequence <= sequences.get(header.sender, 0):
        return True
    sequences[header.sender] = header.sequence
    return False


def check_batch_size(value: bytes) -> None:
    """Raise `ValueError` if `pack_messages` would have split `value`, which may have millions of lines."""
    if len(value) > 2 * MAX_BATCH_BYTES and value.count(b"\n") > 2:
        raise ValueError(f"`value` has several messages in {len(value):,} bytes")


def unpack_messages(value: bytes | None) -> tuple[BatchHeader, list[bytes]]:
    """Return the header and the unparsed messages. Raises `ValueError` if `value` is malformed."""
    header_line, *lines = BytesIO(value or b"\n").readlines()  # Many times faster than `split`.
    try:
        header = _header_decoder.decode(header_line)
    except RecursionError:
        raise ValueError("the header of `value` is nested too deep") from None
    if header.version > BATCH_VERSION:
        raise NotImplementedError(f"a record has format version {header.version}: upgrade this stage")
    if not lines:
        raise ValueError("`value` has no messages")
    return header, lines


def iter_valid_messages(
    value: bytes | None, pattern: bytes | re.Pattern[bytes] = b""
) -> Iterator[dict[str, Any]]:
    """Yield the JSON objects in `value` whose text contains `pattern`.

    Malformed messages are skipped, since the stage that consumes the topic writes their dead letters.
    """
    lines: list[bytes] = []
    is_match = (lambda text: pattern in text) if isinstance(pattern, bytes) else pattern.search
    with suppress(ValueError):
        lines = unpack_messages(value)[1] if is_match(value or b"") else []
    for line in lines:
        try:
            message = orjson.loads(line) if is_match(line) else None
        except ValueError:
            continue
        if isinstance(message, dict):
            yield message
