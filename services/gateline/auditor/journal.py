"""Reads the journal, which needs an operator credential. Each chain is a pure function of the journal."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any

from gateline.auditor.report import AuditFinding
from gateline.auditor.topics import TenantTopics
from gateline.client.operator.session import OperatorSession
from gateline.core.chain import ChainHead, CorruptionKind, link_event
from gateline.core.errors import NotFoundError
from gateline.stream import record_batch
from gateline.stream.log import LogReader, Partition, read_to_end
from gateline.stream.topology import load_topology

CHAIN_TIMEOUT = 10.0
"""How many seconds to wait for an event to reach the chain."""


async def read_journal_events(operator: OperatorSession, tenant: str) -> AsyncGenerator[dict[str, Any]]:
    entry = (await operator.read_control()).tenants.get(tenant)
    if entry is None:
        raise NotFoundError(f"there is no tenant {tenant!r}")
    journal, tenant_marker = (
        Partition(load_topology().stages["audit"].input, entry["partition"]),
        f'"{tenant}"'.encode(),
    )
    sequences: dict[str, int] = {}
    async with aclosing(read_to_end(operator.log, journal)) as batches:
        async for batch in batches:
            for record in batch:
                with suppress(ValueError):
                    if record_batch.is_repeated(record_batch.unpack_messages(record.value)[0], sequences):
                        continue
                for event in record_batch.iter_valid_messages(record.value, tenant_marker):
                    if event.get("tenant") == tenant:
                        yield event


async def compare_with_journal(
    operator: OperatorSession, tenant: str, verified_head: ChainHead
) -> AuditFinding | None:
    """Rebuild the chain from the journal, and return a finding for the first record that differs."""
    head, lines = ChainHead(), deque[bytes | None]()
    async with (
        aclosing(await operator.log.open_reader(TenantTopics(operator.log, tenant).chain)) as reader,
        aclosing(read_journal_events(operator, tenant)) as events,
    ):
        async for event in events:
            expected_line, head = link_event(event, head)
            if not lines:
                lines += await _read_next_lines(reader)
            if not lines:
                cause = "the journal has it and the chain does not; or is the audit stage not running?"
                return AuditFinding(head.seq, "journal", CorruptionKind.CUT_OFF, cause)
            if lines.popleft() != expected_line:
                return AuditFinding(
                    head.seq, "journal", CorruptionKind.REWRITTEN, "it is not what the journal holds"
                )
    if head.seq < verified_head.seq:
        return AuditFinding(head.seq + 1, "journal", "not in journal", "the journal ends before it")
    return None


async def _read_next_lines(reader: LogReader) -> list[bytes | None]:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + CHAIN_TIMEOUT
    while not (records := await reader.poll_records(0.1)) and loop.time() < deadline:
        pass
    return [record.value for record in records]
