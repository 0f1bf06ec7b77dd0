"""An index from subjects, people and sessions to the offsets of one tenant's records.

It is written off the path of calls. One state entry covers a *block* of about 1,000 offsets, and holds the
first 4 bytes of a keyed digest of each selector in it. A lookup tests every entry, which costs microseconds
each, and reads only the blocks that match.
"""

import hashlib
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Iterator
from contextlib import aclosing, suppress
from typing import Any

import msgspec

from gateline.core.catalog import RESOURCE_PREFIX
from gateline.core.payloads import CALL_HEADER, SUBJECT_HEADER
from gateline.core.resources import get_field
from gateline.stream.log import Log, Partition, Record, read_range
from gateline.stream.processor import ProcessorContext
from gateline.stream.state import StateStore

type Selector = tuple[str, str]
"""A kind and a value, such as `("subject", "customer-7")`."""

BLOCK_SIZE = 1000
INDEXED_TOPICS = ("payloads", "audit", "runs", "memory")
_MAX_OFFSETS_PER_UPDATE = 20_000
_PREFIX_BYTES = 4
_MAX_SEARCHED_PREFIXES = 32
_MARKERS = {"payloads": b'"tool":', "audit": b'"on_behalf_of":"'}
"""By kind of topic, bytes without which a record's value has no selector, and so is not parsed."""
_HEADER_KINDS = {SUBJECT_HEADER: "subject", CALL_HEADER: "call"}


class IndexBlock(msgspec.Struct, gc=False):
    start: int
    end: int
    prefixes: bytes


class IndexCursor(msgspec.Struct, omit_defaults=True):
    block_start: int = 0
    """The start of the block that the next records join."""
    end: int = 0
    subject_sources: dict[str, list[str]] = {}
    """By tool, every `subject` that it has declared. The records before `end` are indexed under them."""


class _PayloadFields(msgspec.Struct, gc=False):
    """A payload's selectors. Only a request has a `tool`, and only a fact has `on_behalf_of`."""

    tool: Any = None
    arguments: msgspec.Raw = msgspec.Raw(b"null")
    resource: msgspec.Raw = msgspec.Raw(b"null")
    context: Any = None
    session: Any = None
    on_behalf_of: Any = None


class _ChainFields(msgspec.Struct, gc=False):
    on_behalf_of: str | None = None


class _RunTerms(msgspec.Struct, gc=False):
    on_behalf_of: str | None = None


class _RunEventFields(msgspec.Struct, gc=False):
    terms: _RunTerms
    session: str | None = None


_decode_run_event = msgspec.json.Decoder(_RunEventFields).decode
_decode_payload = msgspec.json.Decoder(_PayloadFields).decode
_decode_chain_record = msgspec.json.Decoder(_ChainFields).decode


def compute_selector_digest(secret: bytes, selector: Selector) -> bytes:
    """Keyed, so that what remains after an erasure cannot confirm a guessed name."""
    kind, value = selector
    text = f"{kind}/{value.casefold() if kind == 'person' else value}"
    return hashlib.blake2b(text.encode(errors="replace"), key=secret, digest_size=16).digest()


def get_key_owner(record: Record) -> str:
    """The id of the call, run or fact to which the record's key belongs."""
    return (record.key or b"").partition(b"/")[0].decode(errors="replace")


def load_cursor(state: StateStore, tenant: str, kind: str) -> IndexCursor:
    return state.load_value(f"indexed/{tenant}/{kind}", IndexCursor) or IndexCursor()


class SelectorIndex:
    def __init__(self, log: Log, tenant: str, kind: str, context: ProcessorContext) -> None:
        """`kind` is one of `INDEXED_TOPICS`."""
        self.partition, self._log, self._state = Partition(f"{kind}.{tenant}"), log, context.state
        self._secret = bytes.fromhex(context.control.secrets[tenant]["key"])
        self._cursor_key, self._block_prefix = f"indexed/{tenant}/{kind}", f"block/{tenant}/{kind}/"
        self._cursor = load_cursor(self._state, tenant, kind)
        extractors: dict[str, Callable[[Record], Iterable[Selector]]] = {
            "payloads": self._extract_from_payload,
            "audit": _extract_from_chain_record,
            "runs": lambda record: [*_extract_from_headers(record), *list_run_names(record)],
            "memory": _extract_from_fact,
        }
        self._extract, self._marker = extractors[kind], _MARKERS.get(kind, b"")
        if kind == "payloads":
            self._add_subject_sources(context)

    async def update_index(self, end_offset: int) -> tuple[set[bytes], bool]:
        """Index more records. Return their selectors' digests, and whether `end_offset` was reached."""
        if end_offset < self._cursor.end:  # The topic was created again.
            self.clear_index()
        cursor, all_digests = self._cursor, set[bytes]()
        stop = min(end_offset, cursor.end + _MAX_OFFSETS_PER_UPDATE)
        if stop == cursor.end:
            return all_digests, True
        selectors: set[Selector] = set()
        async with aclosing(read_range(self._log, self.partition, cursor.end, stop)) as batches:
            async for batch in batches:
                for record in batch:
                    if record.offset >= cursor.block_start + BLOCK_SIZE:
                        all_digests |= self._extend_block(selectors, record.offset)
                        cursor.block_start, selectors = record.offset, set()
                    if self._marker in (record.value or b""):
                        selectors.update(self._list_selectors(record))
        all_digests |= self._extend_block(selectors, stop)
        cursor.end = stop
        self._state.put_value(self._cursor_key, cursor)
        return all_digests, stop == end_offset

    async def find_records(self, digests: Collection[bytes]) -> AsyncIterator[Record]:
        """Yield, in offset order, the indexed records that have a selector in `digests`."""
        prefixes = {digest[:_PREFIX_BYTES] for digest in digests}
        is_selected: dict[Selector, bool] = {}
        for offsets in self._find_ranges(prefixes) if prefixes else ():
            async for batch in read_range(self._log, self.partition, offsets.start, offsets.stop):
                for record in batch:
                    for selector in (
                        self._list_selectors(record) if self._marker in (record.value or b"") else ()
                    ):
                        if selector not in is_selected:
                            is_selected[selector] = self.compute_digest(selector) in digests
                        if is_selected[selector]:
                            yield record
                            break

    @property
    def end_offset(self) -> int:
        return self._cursor.end

    @property
    def is_empty(self) -> bool:
        return not self._state.list_keys(self._block_prefix, 1)

    def compute_digest(self, selector: Selector) -> bytes:
        return compute_selector_digest(self._secret, selector)

    def _find_ranges(self, prefixes: set[bytes]) -> list[range]:
        ranges: list[range] = []
        numbers = set(memoryview(b"".join(prefixes)).cast("I"))
        for key in self._state.list_keys(self._block_prefix):
            block = self._state.load_value(key, IndexBlock)
            assert block is not None, "`key` comes from `list_keys`"
            if (
                any(prefix in block.prefixes for prefix in prefixes)
                if len(prefixes) <= _MAX_SEARCHED_PREFIXES
                else not numbers.isdisjoint(memoryview(block.prefixes).cast("I"))
            ):
                is_adjacent = ranges and ranges[-1].stop == block.start
                ranges.append(range(ranges.pop().start if is_adjacent else block.start, block.end))
        return ranges

    def _extend_block(self, selectors: set[Selector], end: int) -> set[bytes]:
        """A block without selectors has no entry."""
        digests = set(map(self.compute_digest, selectors))
        if digests:
            start = self._cursor.block_start
            key = f"{self._block_prefix}{start:015d}"
            block = self._state.load_value(key, IndexBlock) or IndexBlock(start, end, b"")
            prefixes = b"".join(sorted(digest[:_PREFIX_BYTES] for digest in digests))
            self._state.put_value(key, IndexBlock(start, end, block.prefixes + prefixes))
        return digests

    def _add_subject_sources(self, context: ProcessorContext) -> None:
        """A new declaration also applies to earlier calls, so the index is built again."""
        sources = self._cursor.subject_sources
        additions = {
            tool.name: [*sources.get(tool.name, ()), tool.subject]
            for tool in (context.control.removed_tools | context.control.tools).values()
            if tool.subject and tool.subject not in sources.get(tool.name, ())
        }
        if additions:
            self._reset_index(sources | additions)

    def clear_index(self) -> None:
        self._reset_index(self._cursor.subject_sources)

    def _reset_index(self, subject_sources: dict[str, list[str]]) -> None:
        for key in self._state.list_keys(self._block_prefix):
            self._state.delete_value(key)
        self._cursor = IndexCursor(subject_sources=subject_sources)
        self._state.put_value(self._cursor_key, self._cursor)

    def _list_selectors(self, record: Record) -> list[Selector]:
        try:
            return list(self._extract(record))
        except ValueError, RecursionError:
            return []

    def _extract_from_payload(self, record: Record) -> Iterator[Selector]:
        if record.value is None:
            return
        payload = _decode_payload(record.value)
        if isinstance(payload.session, str):
            yield "session", payload.session
        if isinstance(payload.context, dict) and "subject" in payload.context:
            yield from _list_subjects(payload.context["subject"])
        sources = self._cursor.subject_sources
        for source in sources.get(payload.tool, ()) if sources and isinstance(payload.tool, str) else ():
            if source.startswith(RESOURCE_PREFIX):
                yield from _list_subjects(get_field(msgspec.json.decode(payload.resource), source))
            elif isinstance(arguments := msgspec.json.decode(payload.arguments), dict):
                yield from _list_subjects(arguments.get(source))


def _list_subjects(value: Any) -> list[Selector]:
    """Subjects are matched as text, so 7, 7.0 and "7" are one."""
    return [
        ("subject", str(int(item) if isinstance(item, float) and item.is_integer() else item))
        for item in (value if isinstance(value, list) else [value])
        if type(item) in (str, int, float)
    ]


def _extract_from_chain_record(record: Record) -> list[Selector]:
    fields = _decode_chain_record(record.value or b"")
    return [("person", fields.on_behalf_of)] if fields.on_behalf_of else []


def _extract_from_headers(record: Record) -> Iterator[Selector]:
    yield "owner", get_key_owner(record)
    for name, value in record.headers:
        if name in _HEADER_KINDS and value:
            yield _HEADER_KINDS[name], value.decode(errors="replace")


def list_run_names(record: Record) -> list[Selector]:
    """Return the person and the session that a run's `taken` event names."""
    if (record.key or b"").endswith(b"/content") or b'"terms":' not in (record.value or b""):
        return []
    try:
        event = _decode_run_event(record.value or b"")
    except ValueError, RecursionError:
        return []
    names = {"person": event.terms.on_behalf_of, "session": event.session}
    return [(kind, name) for kind, name in names.items() if name]


def _extract_from_fact(record: Record) -> list[Selector]:
    selectors = list(_extract_from_headers(record))
    with suppress(ValueError, RecursionError):
        if isinstance(person := _decode_payload(record.value or b"").on_behalf_of, str):
            selectors.append(("person", person))
    return selectors
