"""Measures an incoming message as it arrives, so that one over the output limit is never held in memory."""

import hashlib
import re

from gateline.core.limits import MAX_OUTPUT_BYTES
from gateline.tools.imported.upstream import OversizedOutput

MAX_MESSAGE_BYTES = MAX_OUTPUT_BYTES + 2**16
"""The largest output, and its JSON-RPC envelope."""
MAX_ESCAPED_MESSAGE_BYTES = 3 * MAX_MESSAGE_BYTES

_EDGE_LENGTH = 1024
_ENVELOPE_MEMBER = rb'(?:"jsonrpc"\s*:\s*"2\.0"|"id"\s*:\s*"?(\d+)"?)'
_RESPONSE_HEAD = re.compile(rb"\{\s*(?:" + _ENVELOPE_MEMBER + rb'\s*,\s*)*"(result|error|method|params)"\s*:')
_RESPONSE_TAIL = re.compile(rb"(?:,\s*" + _ENVELOPE_MEMBER + rb"\s*)+\}\s*\Z")


class MessageMeter:
    """Keeps only the first and last bytes of the message, which identify the request that it answers."""

    def __init__(self) -> None:
        self._size = self._escape_count = 0
        self._head = self._tail = b""
        self._hash = hashlib.sha256()

    def add_chunk(self, chunk: bytes) -> None:
        self._size += len(chunk)
        self._escape_count += chunk.count(rb"\u")
        self._head += chunk[: _EDGE_LENGTH - len(self._head)]
        self._tail = (self._tail + chunk[-_EDGE_LENGTH:])[-_EDGE_LENGTH:]
        self._hash.update(chunk)

    @property
    def is_oversized(self) -> bool:
        # The limit applies to UTF-8, in which the six bytes of an escape are usually two or three.
        decoded_size = self._size - 4 * self._escape_count
        return decoded_size > MAX_MESSAGE_BYTES or self._size > MAX_ESCAPED_MESSAGE_BYTES

    def describe_result(self) -> OversizedOutput | None:
        """Return the size and digest of the bytes so far, or None unless the message is a result."""
        head = _RESPONSE_HEAD.search(self._head)
        is_result = head and head[2] == b"result"
        return OversizedOutput(size=self._size, digest=self._hash.hexdigest()) if is_result else None

    def find_request_id(self) -> int | None:
        """Return the id of the request that the complete message answers, if it is a response."""
        head, tail = _RESPONSE_HEAD.search(self._head), _RESPONSE_TAIL.search(self._tail)
        if not head or head[2] not in (b"result", b"error"):
            return None
        digits = head[1] or (tail and tail[1])
        return int(digits) if digits else None
