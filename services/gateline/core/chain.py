"""One hash chain per tenant. Linking and verifying are pure functions."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Final, NamedTuple

import msgspec
import orjson

from gateline.core.contracts import FORMAT_VERSION

HEAD_AUDIENCE: Final = "gateline.head"
HEAD_HEADER = "gateline-head"

_CANONICAL_OPTIONS = orjson.OPT_SORT_KEYS | orjson.OPT_STRICT_INTEGER
_HASH_MEMBER_AND_NEWLINE_BYTES = len('"hash":"",') + 64 + len("\r\n")
_HASH_PLACEHOLDER = orjson.Fragment(b"\0")
"""Marks the position of the hash in a serialized record. JSON escapes every other NUL byte."""
_parse_without_floats = msgspec.json.Decoder(float_hook=int).decode


class ChainHead(NamedTuple):
    seq: int = 0
    hash: str = "0" * 64


def serialize_canonical(record: Mapping[str, Any]) -> bytes:
    """Serialize per RFC 8785, if `record` has ASCII keys, no floats and no integer over 53 bits."""
    return orjson.dumps(record, option=_CANONICAL_OPTIONS)


def link_event(event: bytes | dict[str, Any], head: ChainHead) -> tuple[bytes, ChainHead]:
    """Return the canonical bytes of the record that links journal `event` to `head`, and the new head.

    `event` is a JSON line, or a parsed line, which is modified in place. It is serialized only once.
    """
    record, seq = orjson.loads(event) if isinstance(event, bytes) else event, head.seq + 1
    record["v"], record["seq"], record["prev"] = FORMAT_VERSION, seq, head.hash
    record["hash"] = _HASH_PLACEHOLDER
    prefix, _, suffix = orjson.dumps(record, None, _CANONICAL_OPTIONS).partition(b"\0")
    # `suffix` always starts with a comma, because "prev" sorts after "hash".
    record["hash"] = record_hash = hashlib.sha256(prefix.removesuffix(b'"hash":') + suffix[1:]).hexdigest()
    return b'"'.join((prefix, record_hash.encode(), suffix)), ChainHead(seq, record_hash)


class CorruptionKind(StrEnum):
    EDITED = "edited"
    DELETED = "deleted"
    REORDERED = "reordered"
    SPLICED = "spliced"
    CUT_OFF = "cut off"
    REWRITTEN = "rewritten"


@dataclass(frozen=True)
class ChainError:
    seq: int
    """The `seq` of the first invalid record."""
    kind: CorruptionKind
    explanation: str


@dataclass(frozen=True)
class ChainReport:
    tenant: str | None
    head: ChainHead
    """The last valid record."""
    error: ChainError | None = None

    @property
    def ok(self) -> bool:
        return self.error is None


def verify_chain(
    records: Iterable[bytes | str | Mapping[str, Any]],
    tenant: str | None = None,
    anchor: ChainHead | None = None,
) -> ChainReport:
    """Check records in order, in constant memory. Only an anchor reveals truncation or rewriting."""
    verifier = ChainVerifier(tenant, anchor)
    for record in records:
        line = record if isinstance(record, bytes | str) else json.dumps(dict(record), separators=(",", ":"))
        if line.strip():
            verifier.add_line(line if isinstance(line, bytes) else line.encode(errors="surrogatepass"))
    return verifier.build_report()


def read_record(line: bytes, hashes_only: bool = False) -> tuple[dict[str, Any], bool]:
    """Return the parsed record and whether it matches its hash. Raises `ValueError` for a non-record."""
    try:
        record: dict[str, Any] = _parse_without_floats(line)
        may_have_float = False
    except ValueError, RecursionError:
        record, may_have_float = orjson.loads(line), True
    try:
        claimed_hash = record.pop("hash")
        canonical_bytes = orjson.dumps(record, None, _CANONICAL_OPTIONS)
        record["hash"] = claimed_hash
        if type(record["seq"]) is not int or type(record["tenant"]) is not str or "prev" not in record:
            raise ValueError("not a chain record")
    except TypeError, KeyError, AttributeError:
        raise ValueError("not a chain record") from None
    # Parsers disagree on duplicate keys. Only a line longer than the canonical form can contain one.
    if len(line) > len(canonical_bytes) + _HASH_MEMBER_AND_NEWLINE_BYTES:
        parse_without_duplicates(line.decode())
    if not hashes_only and (may_have_float or not canonical_bytes.isascii()):
        _check_portable_json(canonical_bytes.decode())
    return record, hashlib.sha256(canonical_bytes).hexdigest() == claimed_hash


def _reject_duplicate_keys(members: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(member_by_name := dict(members)) < len(members):
        raise ValueError("an object has a duplicate key")
    return member_by_name


parse_without_duplicates = json.JSONDecoder(object_pairs_hook=_reject_duplicate_keys).decode
"""Parses JSON, and raises `ValueError` if an object has a duplicate key."""


def _check_ascii_keys(members: list[tuple[str, Any]]) -> None:
    if not all(name.isascii() for name, _ in members):
        raise ValueError("an object has a non-ASCII key")


_check_portable_json = json.JSONDecoder(object_pairs_hook=_check_ascii_keys, parse_float=int).decode
"""Raises `ValueError` for a float or a non-ASCII key, which RFC 8785 may format or sort differently."""


class ChainVerifier:
    """The incremental form of `verify_chain`, for callers that stream or that inspect each record."""

    def __init__(
        self, tenant: str | None = None, anchor: ChainHead | None = None, *, hashes_only: bool = False
    ) -> None:
        """`hashes_only` skips the check for floats and non-ASCII keys."""
        self._tenant, self._hashes_only = tenant, hashes_only
        self._seq, self._hash = ChainHead()
        self._expected_hashes: dict[int, set[str]] = {}
        self._error: ChainError | None = None
        self._is_truncated = False
        if anchor:
            self.expect_head(anchor)

    def expect_head(self, head: ChainHead) -> None:
        """Require the chain to contain `head`. Call this before the record at `head.seq` is added."""
        self._expected_hashes.setdefault(head.seq, set()).add(head.hash)

    def add_line(self, line: bytes) -> dict[str, Any] | None:
        """Return the parsed record if the chain is valid up to and including it, else None."""
        try:
            record, is_intact = read_record(line, self._hashes_only)
        except ValueError:
            text = line.strip()
            self._is_truncated = not self._error and text.startswith(b"{") and not text.endswith(b"}")
            return self._record_error(CorruptionKind.EDITED, "it is not a chain record")
        seq = record["seq"]
        if self._error:
            self._is_truncated = False
            # A gap is reported as a deletion, unless the missing record appears later.
            is_missing_record = (
                is_intact and record["prev"] == self._hash and record["tenant"] == self._tenant
            )
            if is_missing_record and self._error.kind is CorruptionKind.DELETED:
                self._error = ChainError(
                    self._error.seq, CorruptionKind.REORDERED, "it appears later in the chain"
                )
            return None
        if not is_intact:
            return self._record_error(CorruptionKind.EDITED, "its content does not match its hash")
        if record["tenant"] != self._tenant:
            if self._tenant is not None:
                return self._record_error(CorruptionKind.SPLICED, "it belongs to another tenant's chain")
            self._tenant = record["tenant"]
        if seq != self._seq + 1:
            kind = CorruptionKind.DELETED if seq > self._seq else CorruptionKind.REORDERED
            return self._record_error(kind, f"record {seq} is at its position")
        if record["prev"] != self._hash:
            return self._record_error(
                CorruptionKind.EDITED, "it does not link to the record before: one of them was replaced"
            )
        if seq in self._expected_hashes and self._expected_hashes[seq] != {record["hash"]}:
            return self._record_error(
                CorruptionKind.REWRITTEN, "the history up to here is not the one that was anchored"
            )
        self._seq, self._hash = seq, record["hash"]
        return record

    def build_report(self) -> ChainReport:
        error, last_anchored_seq = self._error, max(self._expected_hashes, default=0)
        if self._is_truncated:
            error = ChainError(
                self._seq + 1, CorruptionKind.CUT_OFF, "the chain ends in the middle of this record"
            )
        elif not error and self._seq < last_anchored_seq:
            error = ChainError(
                self._seq + 1, CorruptionKind.CUT_OFF, f"the anchor is at record {last_anchored_seq}"
            )
        return ChainReport(self._tenant, ChainHead(self._seq, self._hash), error)

    def _record_error(self, kind: CorruptionKind, explanation: str) -> dict[str, Any] | None:
        self._error = self._error or ChainError(self._seq + 1, kind, explanation)
        return None
