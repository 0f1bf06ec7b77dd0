"""Records on local disk which messages a stage is processing, so that its successor knows what it died on."""

import asyncio
import mmap
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_LAYOUT = struct.Struct("?Iqq")
"""Whether it is set, the CRC of the topic's name, a record's offset, and a message's index in the record."""
_QUEUED_LAYOUT = struct.Struct("IB")
"""Follows `_LAYOUT`: the CRC of a queued call's ref, and its count of deaths if this process dies now."""
_SIZE = _LAYOUT.size + _QUEUED_LAYOUT.size
_WHOLE_BATCH = -1

_active_markers: dict[CrashMarker, None] = {}
"""The markers of the stages in this process that are in a batch. All but one are at an `await`."""


class CrashMarker:
    """A memory-mapped file survives the death of its process, and writing it costs no system call."""

    def __init__(self, path: Path | None) -> None:
        self._directory = path and path.parent
        if path is None:
            self._buffer: mmap.mmap | bytearray = bytearray(_SIZE)
        else:
            with path.open("a+b") as file:
                file.truncate(_SIZE)
                self._buffer = mmap.mmap(file.fileno(), _SIZE, trackfd=False)
        is_set, self._topic_checksum, offset, self._index = _LAYOUT.unpack_from(self._buffer)
        self._ref_checksum, self._death_count = _QUEUED_LAYOUT.unpack_from(self._buffer, _LAYOUT.size)
        self._offset: int = offset if is_set and not self._death_count else -1
        self.clear_queued_call()

    def is_suspect(self, topic: str, offset: int) -> bool:
        """True if the last process died on a batch that may have included the record at `offset`."""
        return offset <= self._offset and zlib.crc32(topic.encode()) == self._topic_checksum

    def is_fatal(self, topic: str, offset: int, index: int) -> bool:
        """True if the last process died on this message while it was trying suspects singly."""
        return (offset, index) == (self._offset, self._index) and self.is_suspect(topic, offset)

    def mark_queued_call(self, ref: str) -> int:
        """Blame `ref`, and not the batch's input, for a death. Return how many processes it has killed."""
        checksum = zlib.crc32(ref.encode())
        death_count = self._death_count if checksum == self._ref_checksum else 0
        _QUEUED_LAYOUT.pack_into(self._buffer, _LAYOUT.size, checksum, min(death_count + 1, 255))
        return death_count

    def clear_queued_call(self) -> None:
        self._buffer[-1] = 0

    @contextmanager
    def mark_messages(self, topic: str, offset: int, index: int | None = None) -> Iterator[None]:
        """Mark the message at `offset` and `index`, or with no `index`, a batch that ends at `offset`."""
        stored_index = _WHOLE_BATCH if index is None else index
        _LAYOUT.pack_into(self._buffer, 0, True, zlib.crc32(topic.encode()), offset, stored_index)
        # While this stage's code runs, it alone can kill the process.
        if suspended_markers := [
            marker for marker in _active_markers if marker._directory == self._directory
        ]:
            for marker in suspended_markers:
                marker._buffer[0] = False
            asyncio.get_running_loop().call_soon(_restore_markers, suspended_markers)
        _active_markers[self] = None
        try:
            yield
        finally:
            self._buffer[0] = False
            del _active_markers[self]


def _restore_markers(markers: list[CrashMarker]) -> None:
    for marker in markers:
        marker._buffer[0] = marker in _active_markers
