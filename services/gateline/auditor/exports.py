"""The export format: JSON Lines of chain records and, optionally, their payloads and the signed head."""

import codecs
import io
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from gateline.core.chain import parse_without_duplicates
from gateline.core.errors import ConfigError
from gateline.core.payloads import format_payload_key

ProgressCallback = Callable[[int, int], None]
"""Called with the amount read so far and the total."""

_MAX_LINE_BYTES = 64 * 2**20
_CHUNK_BYTES = 2**16
"""Small enough for a chunk's lines to stay in the CPU cache."""
_NON_RECORD_PREFIXES = (b'{"payload"', b'{"text"', b'{"head"')
_encode_compact = json.JSONEncoder(separators=(",", ":")).encode


class Payload(NamedTuple):
    key: bytes
    content: bytes


class SignedHead(NamedTuple):
    token: str


ExportEntry = bytes | Payload | SignedHead
"""`bytes` is a chain record. The head comes first, and each payload precedes its record."""


def get_payload_keys(record: dict[str, Any]) -> dict[str, bytes]:
    """Map the name of each payload that `record` references to its key on the payloads topic."""
    owner = record.get("call") or "policy"
    keys = {name: format_payload_key(owner, digest) for name, digest in record.get("payloads", {}).items()}
    if "name_payload" in record:
        keys["name"] = record["name_payload"].encode()
    return keys


def to_line(entry: ExportEntry) -> bytes:
    if isinstance(entry, bytes):
        return entry + b"\n"
    if isinstance(entry, SignedHead):
        line = {"head": entry.token}
    else:
        # Kept as a string because the digest covers these exact bytes. ASCII-escaped for terminals.
        line = {"payload": entry.key.decode(), "text": entry.content.decode(errors="replace")}
    return _encode_compact(line).encode() + b"\n"


def read_export(file: Path, progress: ProgressCallback | None = None) -> Iterator[ExportEntry]:
    try:
        with file.open("rb") as stream:
            file_size, bytes_read = file.stat().st_size, 0
            while chunk := stream.read(_CHUNK_BYTES):
                rest_of_line = stream.readline(_MAX_LINE_BYTES)
                if len(rest_of_line) == _MAX_LINE_BYTES:
                    raise ConfigError(f"{file} is not an export: it has a line of over 64 MiB")
                lines = io.BytesIO(chunk + rest_of_line).readlines()
                if not bytes_read:
                    lines[0] = _check_first_line(lines[0], file)
                for line in filter(None, map(bytes.strip, lines)):
                    yield _parse_entry(line) if line.startswith(_NON_RECORD_PREFIXES) else line
                bytes_read += len(chunk) + len(rest_of_line)
                if progress:
                    progress(bytes_read, file_size)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None


def _check_first_line(line: bytes, file: Path) -> bytes:
    """Strip a UTF-8 BOM. Raises `ConfigError` for another format, so it is not reported as tampering."""
    if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ConfigError(f"{file} is UTF-16 text: save it as UTF-8")
    line = line.removeprefix(codecs.BOM_UTF8)
    if line.startswith((b'"seq"', b"seq")) or line.strip() in (b"{", b"[") or b"\r{" in line:
        raise ConfigError(f"{file} is not JSON Lines: an export has one record a line, ended by LF or CRLF")
    return line


def _parse_entry(line: bytes) -> ExportEntry:
    try:
        members = _parse_members(line)
        if len(members) == 1 and type(token := members.get("head")) is str:
            return SignedHead(token)
        if (
            len(members) == 2
            and type(key := members.get("payload")) is type(text := members.get("text")) is str
        ):
            return Payload(key.encode(), text.encode())
    except ValueError, RecursionError:
        pass
    return line  # The chain verifier reports it as an invalid record.


def _parse_members(line: bytes) -> Any:
    """Raises `ValueError` for a duplicate key, which a line that serializes back to itself cannot have."""
    try:
        if orjson.dumps(members := orjson.loads(line)) == line:
            return members
    except ValueError, TypeError:
        pass
    return parse_without_duplicates(line.decode())
