"""Writes a tenant's chain again from the journal, after its topic was deleted and created again.

Meanwhile the audit stage advances the tenant's head and writes none of its new records. The entry
`rebuild/TENANT` has the `seq` of the topic's last record. Linking is deterministic, so no hash changes.
"""

import logging
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field

from gateline.core.chain import ChainHead, link_event
from gateline.stream import record_batch
from gateline.stream.log import Headers, Log, Partition, Record, read_to_end
from gateline.stream.processor import ProcessorContext

logger = logging.getLogger("gateline.audit")

_KEY_PREFIX = "rebuild/"
_MAX_JOURNAL_BYTES_PER_STEP = 2 * 2**20
_TOPIC_POLL_INTERVAL_MS = 5_000


@dataclass
class _JournalCursor:
    """It is not stored, since a restore changes offsets. A restart links the journal from its start."""

    offset: int = 0
    head: ChainHead = field(default_factory=ChainHead)
    sender_sequences: dict[str, int] = field(default_factory=dict)


class ChainRebuilder:
    def __init__(
        self,
        log: Log,
        decode_tenant: Callable[[bytes], str],
        build_headers: Callable[[str, ChainHead, ProcessorContext], Headers],
    ) -> None:
        """`decode_tenant` takes a journal event. `build_headers` signs a head."""
        self._log, self._decode_tenant, self._build_headers = log, decode_tenant, build_headers
        self.cursors: dict[str, _JournalCursor | None] = {}
        """By tenant whose chain is incomplete. None until its topic exists."""
        self._checked_tenants: set[str] = set()

    def restore_tenants(self, context: ProcessorContext) -> None:
        self.cursors = {key.removeprefix(_KEY_PREFIX): None for key in context.state.list_keys(_KEY_PREFIX)}
        self._checked_tenants = set(self.cursors)

    def compute_wakeup_time(self, now: int) -> int | None:
        if not self.cursors:
            return None
        return 0 if any(self.cursors.values()) else now + _TOPIC_POLL_INTERVAL_MS

    async def check_topic(self, tenant: str, head: ChainHead, context: ProcessorContext) -> None:
        """Start a rebuild if the topic is missing or empty.

        One check for each writer suffices, since `apply` fences the writer before it creates the topic.
        """
        if tenant not in self._checked_tenants:
            if head.seq and not await self._fetch_end_offset(tenant):
                logger.error("audit.%s was deleted. It is rebuilt once `gateline apply` creates it", tenant)
                context.state.put_value(_KEY_PREFIX + tenant, head.seq)
                self.cursors[tenant] = None
            self._checked_tenants.add(tenant)

    async def advance_rebuilds(self, context: ProcessorContext) -> None:
        for tenant, cursor in list(self.cursors.items()):
            if tenant not in context.control.tenants:
                self._end_rebuild(tenant, context)
            elif cursor:
                await self._write_records(tenant, cursor, context)
            elif (end_offset := await self._fetch_end_offset(tenant)) is not None:
                # This commits before the first write, after which even an abort leaves the topic non-empty.
                if not end_offset:
                    context.state.put_value(_KEY_PREFIX + tenant, 0)
                self.cursors[tenant] = _JournalCursor()

    async def _fetch_end_offset(self, tenant: str) -> int | None:
        """Return None if the topic is missing."""
        if not await self._log.fetch_partition_count(topic := f"audit.{tenant}"):
            return None
        return (await self._log.fetch_end_offsets([Partition(topic)]))[0]

    async def _write_records(self, tenant: str, cursor: _JournalCursor, context: ProcessorContext) -> None:
        head = ChainHead(*context.state.get(f"head/{tenant}"))
        written_seq, byte_count = context.state.get(_KEY_PREFIX + tenant), 0
        journal = Partition(context.spec.input, context.partition)
        async with aclosing(read_to_end(self._log, journal, cursor.offset)) as batches:
            async for records in batches:
                for record in records:
                    for event in self._list_events(record, tenant, cursor):
                        content, cursor.head = link_event(event, cursor.head)
                        # Only the stored head is signed, so a journal that was edited gains no signature.
                        headers = self._build_headers(tenant, head, context) if cursor.head == head else ()
                        if cursor.head.seq > written_seq:
                            context.publish_tenant_record(f"audit.{tenant}", None, content, headers)
                        if cursor.head.seq == head.seq:
                            return self._end_rebuild(tenant, context, is_intact=cursor.head == head)
                    cursor.offset, byte_count = record.offset + 1, byte_count + len(record.value or b"")
                    if byte_count >= _MAX_JOURNAL_BYTES_PER_STEP:
                        return context.state.put_value(
                            _KEY_PREFIX + tenant, max(written_seq, cursor.head.seq)
                        )
        return self._end_rebuild(tenant, context, is_intact=False)

    def _list_events(self, record: Record, tenant: str, cursor: _JournalCursor) -> list[bytes]:
        """Return the tenant's events that the stage linked: those that are neither repeated nor malformed."""
        events = []
        with suppress(ValueError):
            header, lines = record_batch.unpack_messages(record.value)
            if not record_batch.is_repeated(header, cursor.sender_sequences):
                for line in lines:
                    with suppress(ValueError, RecursionError):
                        if self._decode_tenant(line) == tenant:
                            events.append(line)
        return events

    def _end_rebuild(self, tenant: str, context: ProcessorContext, *, is_intact: bool = True) -> None:
        if not is_intact:
            logger.error(
                "the journal does not reproduce audit.%s: `gateline audit verify` has the gap", tenant
            )
        context.state.delete_value(_KEY_PREFIX + tenant)
        del self.cursors[tenant]
