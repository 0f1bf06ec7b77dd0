"""Finds and removes calls' content on one tenant's topics.

Ids, digests and idempotency keys remain, so the chain verifies and no WRITE runs twice.
"""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Collection, Mapping
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import msgspec
import orjson

from gateline.core.messages import OutputErasure
from gateline.core.operator_events import ErasedEvent
from gateline.core.pseudonyms import get_name_owner
from gateline.stages.common.context import StageContext
from gateline.stages.erasure.calls import RecordedCall, get_id_intervals
from gateline.stages.erasure.selector_index import (
    INDEXED_TOPICS,
    SelectorIndex,
    get_key_owner,
    list_run_names,
)
from gateline.stream.index import OffsetIndex
from gateline.stream.log import Log, Partition, Record
from gateline.stream.processor import ProcessorContext

_CALLS_PER_EVENT = 1000
_RESULT_CONTENT_FIELDS = ("output", "detail", "confirmation")


@dataclass
class KeyHistory:
    """Some keys' records on one compacted topic, added in offset order."""

    live_offsets: dict[bytes, int] = field(default_factory=dict)
    """The keys whose latest record has content."""
    _last_superseded: int | None = None
    _max_superseded: int | None = None

    def add_record(self, record: Record, *, has_content: bool) -> None:
        if (offset := self.live_offsets.pop(record.key or b"", None)) is not None:
            self._last_superseded, self._max_superseded = offset, max(offset, self._max_superseded or 0)
        if has_content:
            self.live_offsets[record.key or b""] = record.offset

    def list_sentinel_offsets(self) -> list[int]:
        """Offsets whose removal shows that all the superseded content has been compacted away.

        The cleaner rewrites segments in ascending order, and applies the superseding records up to an offset.
        """
        return sorted(
            {offset for offset in (self._last_superseded, self._max_superseded) if offset is not None}
        )


@dataclass
class FoundContent:
    histories: defaultdict[str, KeyHistory] = field(default_factory=lambda: defaultdict(KeyHistory))
    """By topic."""
    replacements: dict[str, dict[bytes, list[bytes | None]]] = field(default_factory=dict)
    """By topic and key, the values to write."""
    last_run_events: list[Record] = field(default_factory=list)
    """Written again after a replaced `taken` event, since readers take a run's last record as its state."""


class TenantContent:
    def __init__(self, log: Log, tenant: str, context: ProcessorContext) -> None:
        self.tenant, self._log, self._context = tenant, log, context
        self.indexes = {kind: SelectorIndex(log, tenant, kind, context) for kind in INDEXED_TOPICS}
        self.chain = OffsetIndex(log, Partition(f"audit.{tenant}"))

    async def find_selected_ids(self, digests: Collection[bytes], until: int) -> tuple[set[str], set[str]]:
        """Return the ids of the selected calls, and of the name payloads written by `until`."""
        call_ids = {get_key_owner(record) async for record in self.indexes["payloads"].find_records(digests)}
        name_ids: set[str] = set()
        async for record in self.indexes["audit"].find_records(digests):
            event = orjson.loads(record.value or b"")
            if event.get("call"):
                call_ids.add(event["call"])
            elif (name_id := get_name_owner(event)) and event["time"] <= until:
                name_ids.add(name_id)
        return call_ids, name_ids

    async def find_content(
        self,
        call_ids: Collection[str],
        digests: Collection[bytes] = (),
        end_offsets: Mapping[str, int] | None = None,
        *,
        whole_runs: bool = False,
        run_ids: Collection[str] = (),
    ) -> FoundContent:
        """Find the content of `call_ids`, and the runs and facts that have a selector in `digests`.

        A selector counts only before its topic's offset in `end_offsets`.
        `call_ids` may include the ids of name payloads.
        `whole_runs` selects all the content of a run that made one of the calls, as `run_ids` does.
        """
        found = FoundContent()
        for kind in "payloads", "approvals":
            history = found.histories[f"{kind}.{self.tenant}"]
            async for record in self._read_call_records(kind, call_ids):
                # An approval request's content is superseded by the record that closes it.
                has_content = kind == "payloads" or b'"state":"open"' in (record.value or b"")[:32]
                history.add_record(record, has_content=has_content and record.value is not None)
        topic = f"payloads.{self.tenant}"
        found.replacements[topic] = {key: [None] for key in found.histories[topic].live_offsets}
        for kind, owner_ids in ("runs", run_ids), ("memory", ()):
            end_offset = (end_offsets or {}).get(f"{kind}.{self.tenant}", 0)
            await self._find_agent_records(kind, call_ids, digests, end_offset, whole_runs, owner_ids, found)
        await self._find_results(call_ids, found)
        return found

    def erase_content(
        self,
        found: FoundContent,
        calls: dict[str, RecordedCall],
        event: ErasedEvent,
        name_ids: Collection[str] = (),
    ) -> tuple[int, Counter[str]]:
        """Write the erasure, which commits atomically. Return the counts of events, and of keys by topic."""
        context, changed_ids = StageContext(self._context), set()
        for topic, values_by_key in found.replacements.items():
            for key, values in values_by_key.items():
                changed_ids.add(key.partition(b"/")[0].decode(errors="replace"))
                for value in values:
                    self._context.publish_tenant_record(topic, key, value)
        for record in found.last_run_events:
            self._context.publish_tenant_record(f"runs.{self.tenant}", record.key, record.value)
        removed = +Counter({topic: len(keys) for topic, keys in found.replacements.items()})
        erased_ids = sorted(id_ for id_, call in calls.items() if id_ in changed_ids or not call.is_erased)
        partition = self._context.partition
        for call_id in erased_ids:
            for ref, idempotency_key in calls[call_id].idempotency_keys.items():
                context.send_message("idempotency", partition, OutputErasure(ref, idempotency_key))
        parts: list[dict[str, Any]] = [
            *({"calls": list(batch)} for batch in batched(erased_ids, _CALLS_PER_EVENT, strict=False)),
            *(
                {"names": list(batch)}
                for batch in batched(
                    sorted(changed_ids.intersection(name_ids)), _CALLS_PER_EVENT, strict=False
                )
            ),
        ] or ([{}] if removed else [])
        for part in parts:
            stamped = msgspec.structs.replace(event, time=context.now, tenant=self.tenant, **part)
            self._context.send_message("journal", partition, stamped)
        return len(parts), removed

    async def _read_call_records(self, kind: str, call_ids: Collection[str]) -> AsyncIterator[Record]:
        if not call_ids:
            return
        owners = {call_id.encode() for call_id in call_ids}
        index = OffsetIndex(self._log, Partition(f"{kind}.{self.tenant}"))
        async for batch in index.read_records(get_id_intervals(call_ids)):
            for record in batch:
                if (record.key or b"").partition(b"/")[0] in owners:
                    yield record

    async def _find_results(self, call_ids: Collection[str], found: FoundContent) -> None:
        """A result is replaced and not deleted, so that its caller can still learn how the call ended."""
        history = found.histories[topic := f"results.{self.tenant}"]
        results: defaultdict[bytes, dict[str, dict[str, Any]]] = defaultdict(dict)
        dirty_keys: set[bytes] = set()
        async for record in self._read_call_records("results", call_ids):
            key, result = record.key or b"", orjson.loads(record.value or b"{}")
            content = [result.pop(name, None) for name in _RESULT_CONTENT_FIELDS]
            has_content = any(part is not None for part in content)
            history.add_record(record, has_content=has_content)
            results[key][result.get("ref")] = result
            if has_content:
                dirty_keys.add(key)
            elif result.get("erased"):
                dirty_keys.discard(key)
        # A key without a ref can have several proposals' results. The first is written last, to survive.
        found.replacements[topic] = {
            key: [orjson.dumps(result | {"erased": True}) for result in reversed(results[key].values())]
            for key in sorted(dirty_keys)
        }

    async def _find_agent_records(
        self,
        kind: str,
        call_ids: Collection[str],
        digests: Collection[bytes],
        end_offset: int,
        whole_runs: bool,
        owner_ids: Collection[str],
        found: FoundContent,
    ) -> None:
        index = self.indexes[kind]
        if index.is_empty:
            return
        call_digests = {index.compute_digest(("call", call_id)) for call_id in call_ids}
        by_subject = {
            record.offset: get_key_owner(record)
            async for record in index.find_records(digests)
            if record.offset < end_offset
        }
        by_call = {record.offset: get_key_owner(record) async for record in index.find_records(call_digests)}
        # A run's subject may be set late, so its earlier content is selected too.
        whole_owners = {*owner_ids, *by_subject.values(), *(by_call.values() if whole_runs else ())}
        owners = whole_owners.union(by_call.values())
        history = found.histories[index.partition.topic]
        anonymous_events: dict[bytes, bytes] = {}
        last_events: dict[bytes, Record] = {}
        async for record in index.find_records({index.compute_digest(("owner", name)) for name in owners}):
            key, is_whole = record.key or b"", get_key_owner(record) in whole_owners
            is_selected = record.offset in by_subject or record.offset in by_call
            if is_whole and kind == "runs" and list_run_names(record):
                is_selected, anonymous_events[key] = True, _remove_run_names(record)
            if kind == "runs" and not key.endswith(b"/content"):
                last_events[key.partition(b"/")[0]] = record
            is_selected |= is_whole and key.endswith(b"/content")
            history.add_record(record, has_content=is_selected and record.value is not None)
        found.replacements[index.partition.topic] = {
            key: [anonymous_events.get(key)] for key in history.live_offsets
        }
        replaced_keys = anonymous_events.keys() & history.live_offsets.keys()
        run_ids = {key.partition(b"/")[0] for key in replaced_keys}
        found.last_run_events += [
            record
            for run_id, record in last_events.items()
            if run_id in run_ids and record.key not in replaced_keys
        ]


def _remove_run_names(record: Record) -> bytes:
    """A `taken` event is replaced and not deleted, since a run's events are numbered without gaps."""
    event = msgspec.json.decode(record.value or b"")
    event.pop("session", None)
    event["terms"]["on_behalf_of"] = None
    return msgspec.json.encode(event)
