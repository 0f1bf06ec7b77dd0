"""Reads a response within the output limit, and maps its status to the call's outcome."""

import base64
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Final

import aiohttp
import orjson

from gateline.core.strict_json import parse_json
from gateline.tools.openapi.template import is_json_media_type

_DONE_STATUSES: Final = frozenset({*range(200, 300), 303, 304})
# Not 302, 424, 499 or an unregistered 4xx, which a server or a proxy may send after the work has started.
# Frameworks also send 406 when they cannot render a handler's result, and 408 when a handler times out.
_NOT_DONE_STATUSES: Final = frozenset(
    {301, 307, 308, *range(400, 406), 407, *range(409, 418), 421, 422, 423, 425, 426, 428, 429, 431, 451}
)
_CHUNK_BYTES: Final = 2**16


def find_outcome(status: int, *tables: Mapping[str, str]) -> str:
    """Earlier `tables` take precedence. In each, a status takes precedence over its class, such as `4xx`."""
    for table in tables:
        if outcome := table.get(str(status)) or table.get(f"{status // 100}xx"):
            return outcome
    return "done" if status in _DONE_STATUSES else "not_done" if status in _NOT_DONE_STATUSES else "unknown"


async def read_content(response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
    """Stops once it has more than `max_bytes`. aiohttp decompresses only as much as is read."""
    content = bytearray()
    while len(content) <= max_bytes and (chunk := await response.content.read(_CHUNK_BYTES)):
        content += chunk
    return bytes(content)


def decode_body(response: aiohttp.ClientResponse, content: bytes) -> dict[str, Any]:
    """Returns the output's `body` or `body_base64`. JSON that parsing would change stays text."""
    if not content:
        return {}
    if is_json_media_type(response.content_type):
        with suppress(ValueError, TypeError):
            body = parse_json(content)
            orjson.dumps(body)  # Raises for an integer over 64 bits, or a lone surrogate.
            return {"body": body}
    with suppress(UnicodeError, LookupError):
        if "\0" not in (text := content.decode(response.charset or "utf-8")):
            text.encode()
            return {"body": text}
    return {"body_base64": base64.b64encode(content).decode()}
