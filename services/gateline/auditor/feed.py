"""A live feed of self-contained events for a SIEM. It delivers each chain record at least once."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, compress
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from gateline.auditor.cursor_file import load_cursor, save_cursor
from gateline.auditor.exports import get_payload_keys
from gateline.auditor.follower import ChainCursor, ChainFollower, retry_outages
from gateline.auditor.payload_store import parse_payload
from gateline.auditor.report import MALFORMED_RECORD_ERRORS, CorruptRecordError
from gateline.auditor.selection import RecordMatcher, Selection, get_record_status
from gateline.auditor.topics import TenantTopics, match_records, parse_intact_record
from gateline.config.files import acquire_lock
from gateline.core import times
from gateline.core.codes import Code
from gateline.core.errors import ConfigError
from gateline.core.refusals import get_refusing_gate
from gateline.stream.index import get_id_interval, merge_intervals

type Event = dict[str, Any]

_MAX_BATCH_SIZE = 500
_MAX_CACHED_CALLS = 50_000
_OMITTED_FIELDS = frozenset({"prev", "payloads", "name_payload", "signature", "signatures"})
_CONTENT_FIELDS = {
    "request": ("arguments", "context", "untrusted_rationale"),
    "outcome": ("output", "detail", "error"),
    "detail": ("detail",),
    "note": ("note",),
}
_MESSAGE_OF_CODE = {code.value: code.message for code in Code}


@dataclass(frozen=True, slots=True)
class _CallSummary:
    """What a call's records so far say. It holds no content, so an erasure need not reach it."""

    request_key: bytes | None = None
    decision: dict[str, Any] | None = None
    decision_key: bytes | None = None
    approvers: tuple[str, ...] = ()

    def add_record(self, record: Event) -> _CallSummary:
        keys = get_payload_keys(record)
        # A new request, after its resource has changed, needs new approvals.
        approvers = () if "request" in keys else self.approvers
        return _CallSummary(
            keys.get("request", self.request_key),
            record.get("decision") or self.decision,
            keys.get("decision", self.decision_key),
            (*approvers, record["approver"]) if record.get("verdict") == "approve" else approvers,
        )


async def follow_events(
    topics: TenantTopics, cursor_file: Path, selection: Selection, *, payloads: bool
) -> AsyncGenerator[list[Event]]:
    """Yield batches of events. The cursor moves past a batch when the next one is requested."""
    if selection.until or selection.needs_index:
        raise ConfigError("a feed cannot be filtered by `until`, `text`, `state`, `passed` or `meter`")
    now = topics.log.get_time_ms()
    matcher = RecordMatcher(replace(selection, since=None), now)
    start_matcher = RecordMatcher(Selection(selection.since, tz=selection.tz), now)
    if not (lock := acquire_lock(cursor_file.with_name(f"{cursor_file.name}.lock"))):
        raise ConfigError(f"another process is using the cursor {cursor_file}")
    try:
        if cursor := await load_cursor(cursor_file, topics):
            start_matcher = RecordMatcher(None, now)  # A relative `since` would skip part of a long outage.
        elif start_matcher.since is None:
            cursor = ChainCursor(0)
        async with ChainFollower(topics, start_matcher, cursor) as follower:
            save_cursor(cursor_file, topics.tenant, follower.cursor)
            builder = _EventBuilder(topics, follower, matcher, payloads=payloads)
            while True:
                for batch in batched(await follower.read_batch(), _MAX_BATCH_SIZE, strict=False):
                    if events := await builder.build_events([entry.record for entry in batch]):
                        yield events
                    save_cursor(cursor_file, topics.tenant, batch[-1].cursor)
    finally:
        lock.release()


class _EventBuilder:
    def __init__(
        self, topics: TenantTopics, follower: ChainFollower, matcher: RecordMatcher, *, payloads: bool
    ) -> None:
        self._topics, self._follower, self._matcher, self._has_payloads = topics, follower, matcher, payloads
        self._calls: LRUCache[str, _CallSummary] = LRUCache(_MAX_CACHED_CALLS)
        """By ref."""

    async def build_events(self, records: Sequence[Event]) -> list[Event]:
        try:
            calls = await self._summarize_calls(records)
            names = self._topics.create_name_resolver()
            is_selected = await retry_outages(partial(match_records, records, self._matcher, names))
            records, calls = list(compress(records, is_selected)), list(compress(calls, is_selected))
            keys = list(map(self._select_payload_keys, records, calls, strict=True))
            if any(keys):
                await self._follower.load_payloads(key for by_name in keys for key in by_name.values())
            records = await retry_outages(partial(names.resolve_records, records))
            return list(map(self._build_event, records, calls, keys, strict=True))
        except MALFORMED_RECORD_ERRORS:
            raise CorruptRecordError(
                "a record of the chain is malformed: run `gateline audit verify`"
            ) from None

    async def _summarize_calls(self, records: Sequence[Event]) -> list[_CallSummary | None]:
        """Return the state of each record's call after that record, or None for an operator's action."""
        first_records = {record["ref"]: record for record in reversed(records) if "ref" in record}
        summaries = {ref: self._calls[ref] for ref in first_records if ref in self._calls}
        if continued := [
            record
            for ref, record in first_records.items()
            if ref not in summaries and "request" not in record["payloads"] and record.get("gate") != "grant"
        ]:
            summaries |= await retry_outages(partial(self._read_earlier_records, continued))
        calls: list[_CallSummary | None] = []
        for record in records:
            if ref := record.get("ref"):
                summaries[ref] = summaries.get(ref, _CallSummary()).add_record(record)
            calls.append(summaries[ref] if ref else None)
        self._calls.update(summaries)
        return calls

    async def _read_earlier_records(self, records: Sequence[Event]) -> dict[str, _CallSummary]:
        """Summarize what precedes each of `records` in its call, which may have begun before the cursor."""
        seqs, summaries = {record["ref"]: record["seq"] for record in records}, dict[str, _CallSummary]()
        intervals = merge_intervals(get_id_interval(record["call"]) for record in records)
        async for batch in self._topics.chain_index.read_records(intervals):
            for earlier in (parse_intact_record(stored.value) for stored in batch):
                if earlier["seq"] < seqs.get(ref := earlier.get("ref", ""), 0):
                    summaries[ref] = summaries.get(ref, _CallSummary()).add_record(earlier)
        return summaries

    def _select_payload_keys(self, record: Event, call: _CallSummary | None) -> dict[str, bytes]:
        if call is None:
            return {}
        keys: dict[str, bytes | None] = {"decision": call.decision_key}
        if self._has_payloads:
            keys |= get_payload_keys(record) | {"request": call.request_key}
        return {name: key for name, key in keys.items() if key}

    def _build_event(self, record: Event, call: _CallSummary | None, keys: dict[str, bytes]) -> Event:
        event = {name: value for name, value in record.items() if name not in _OMITTED_FIELDS}
        event["time"] = times.to_text(record["time"])
        if call is None:
            return event
        store, status = self._follower.payload_store, get_record_status(record)
        contents = {name: parse_payload(key, store.get_payload(key)) for name, key in keys.items()}
        event |= {
            "status": status and status.value,
            "gate": get_refusing_gate(record),
            "message": _MESSAGE_OF_CODE.get(record.get("code") or ""),
            "decision": call.decision
            and call.decision | {"reasons": (contents.get("decision") or {}).get("reasons")},
            "approved_by": list(call.approvers),
        }
        for name, content in contents.items():
            if content is None:
                event["content_missing"] = True
            else:
                event |= {
                    field: content[field] for field in _CONTENT_FIELDS.get(name, ()) if field in content
                }
        return event
