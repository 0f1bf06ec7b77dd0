"""Erases calls, runs and names once their retention has passed, by following their topics that far behind."""

import hashlib
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from gateline.core import ids
from gateline.core.control import Control
from gateline.core.limits import OUTPUT_RETENTION_MS
from gateline.core.operator_events import ErasedEvent
from gateline.core.recovery import get_original_time
from gateline.stages.erasure.calls import parse_events, read_calls
from gateline.stages.erasure.content import TenantContent
from gateline.stages.erasure.selector_index import get_key_owner
from gateline.stream.log import Log, Partition, Record, read_range
from gateline.stream.processor import ProcessorContext

_MAX_OFFSETS_PER_SWEEP = 20_000


def list_retentions(control: Control, tenant: str) -> dict[int, frozenset[str] | None]:
    """By retention in milliseconds, the tools that have it. None is the tenant's, which covers every call."""
    tenant_retention = control.tenants[tenant].get("retention")
    retentions: dict[int, frozenset[str] | None] = {tenant_retention: None} if tenant_retention else {}
    for tool in (control.removed_tools | control.tools).values():
        if tool.retention_ms and (not tenant_retention or tool.retention_ms < tenant_retention):
            retentions[tool.retention_ms] = (retentions.get(tool.retention_ms) or frozenset()) | {tool.name}
    return retentions


async def erase_expired_content(log: Log, content: TenantContent, context: ProcessorContext) -> bool:
    """Erase the next calls, runs and names that have expired. Return True if there may be more."""
    # Both clocks must agree, since an erasure cannot be undone.
    now, has_more = min(context.now, log.get_time_ms()), False
    for retention, tools in list_retentions(context.control, content.tenant).items():
        sweep = _Sweep(log, content.tenant, context, now - retention)
        calls = await read_calls(content.chain, await sweep.read_call_ids(tools), with_copies=False)
        # An id that is in use again expires with its last call.
        calls = {call_id: call for call_id, call in calls.items() if not call.open_refs}
        if retention > OUTPUT_RETENTION_MS:  # The idempotency gate has already deleted their outputs.
            for call in calls.values():
                call.idempotency_keys.clear()
        run_ids, name_ids = ((), ()) if tools else (await sweep.read_run_ids(), sweep.pop_name_ids())
        if calls or run_ids or name_ids:
            stored = await content.find_content({*calls, *name_ids}, whole_runs=not tools, run_ids=run_ids)
            event = ErasedEvent(erasure=ids.generate_id(context.now), by="retention", calls=[])
            content.erase_content(stored, calls, event, name_ids)
        sweep.save_progress()
        has_more |= sweep.has_more
    return has_more


class _Sweep:
    """Finds what had ended by `cutoff`. Only `save_progress` writes, so a failed read skips nothing."""

    def __init__(self, log: Log, tenant: str, context: ProcessorContext, cutoff: int) -> None:
        self._log, self._tenant, self._state, self._cutoff = log, tenant, context.state, cutoff
        self._name_prefix = f"retention/{tenant}/name/"
        """Followed by the time at which the name's grant has ended, and the id of its payload."""
        self._changes: dict[str, int | None] = {}
        self.has_more = False

    async def read_call_ids(self, tools: frozenset[str] | None) -> set[str]:
        # A tool that gets a retention starts from its first call.
        scope = hashlib.sha256(" ".join(sorted(tools)).encode()).hexdigest()[:16] if tools else "tenant"
        call_ids: set[str] = set()
        async with aclosing(self._read_from_cursor("audit", scope)) as batches:
            async for batch in batches:
                for offset, event in parse_events(batch):
                    if event.call is None:
                        if event.name_payload and not tools:
                            end_time = max(event.time, event.expires + event.approval_ttl)
                            name_id = event.name_payload.partition("/")[0]
                            self._changes[f"{self._name_prefix}{end_time:015d}/{name_id}"] = 1
                    elif event.time > self._cutoff:
                        self._set_cursor(scope, offset)
                        return call_ids
                    elif (event.is_terminal or event.type == "postscript") and (
                        tools is None or event.tool in tools
                    ):
                        call_ids.add(event.call)
        return call_ids

    async def read_run_ids(self) -> set[str]:
        run_ids: set[str] = set()
        async with aclosing(self._read_from_cursor("runs", "runs")) as batches:
            async for batch in batches:
                for record in batch:
                    if get_original_time(record.headers, record.timestamp) > self._cutoff:
                        self._set_cursor("runs", record.offset)
                        return run_ids
                    if record.value is not None:
                        run_ids.add(get_key_owner(record))
        return run_ids

    def pop_name_ids(self) -> set[str]:
        keys = {*self._state.list_keys(self._name_prefix, _MAX_OFFSETS_PER_SWEEP), *self._changes}
        due_keys = [
            key for key in keys if self._name_prefix < key < f"{self._name_prefix}{self._cutoff:015d}"
        ]
        self._changes |= dict.fromkeys(due_keys)
        self.has_more |= len(due_keys) >= _MAX_OFFSETS_PER_SWEEP
        return {key.rpartition("/")[2] for key in due_keys}

    def save_progress(self) -> None:
        for key, value in self._changes.items():
            if value != self._state.get(key):
                self._state.put_value(key, value)

    async def _read_from_cursor(self, kind: str, scope: str) -> AsyncGenerator[Sequence[Record]]:
        """If all the batches are consumed, the cursor moves past them."""
        partition = Partition(f"{kind}.{self._tenant}")
        (end,) = await self._log.fetch_end_offsets([partition])
        start = self._state.get(f"retention/{self._tenant}/{scope}") or 0
        start = 0 if start > end else start  # The topic was created again.
        stop = min(end, start + _MAX_OFFSETS_PER_SWEEP)
        async with aclosing(read_range(self._log, partition, start, stop)) as batches:
            async for batch in batches:
                yield batch
        self._set_cursor(scope, stop)
        self.has_more |= stop < end

    def _set_cursor(self, scope: str, offset: int) -> None:
        self._changes[f"retention/{self._tenant}/{scope}"] = offset or None
