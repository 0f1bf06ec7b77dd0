"""Copies a tenant's memory to another log, where its records get other offsets and append times.

A fact is known from its append time, which a harness cannot set. A copy stores that time in the record's
value, as `known_at`. A harness can write that field too, so readers accept it only below an offset that the
operator publishes on `directory`, which no harness can write.
"""

from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import aclosing, closing
from pathlib import Path

import msgspec
import orjson

from gateline.agent.memory.view import FactView
from gateline.client.session import DIRECTORY_PARTITION
from gateline.core import times
from gateline.core.directory import MemoryImport
from gateline.stream.log import Log, OutgoingRecord, Partition, Record, read_range, read_to_end


async def export_memory(log: Log, tenant: str, database_file: Path) -> AsyncIterator[list[OutgoingRecord]]:
    """Yield batches of the records of `tenant` that are valid and not erased, each with its `known_at`."""
    topic = Partition(f"memory.{tenant}")
    (end_offset,) = await log.fetch_end_offsets([topic])
    imported_end_offset = await read_imported_end_offset(log, topic)
    with closing(FactView(database_file, tenant)) as view:
        # A later record can erase an earlier one, or correct its time after a clock jump.
        async for records in read_range(log, topic, 0, end_offset):
            view.apply_records(records, imported_end_offset)
        async for records in read_range(log, topic, 0, end_offset):
            yield [
                _add_known_at(record, known_ms)
                for record in records
                if (known_ms := view.find_known_ms(record.offset)) is not None
            ]


async def import_memory(log: Log, tenant: str, batches: AsyncIterable[Sequence[OutgoingRecord]]) -> None:
    """Write the `batches` of `export_memory` to an empty topic, as the operator.

    Call it after restoring `directory`, and before any harness or executor can write.
    """
    topic, end_offset = Partition(f"memory.{tenant}"), 0
    async with aclosing(await log.open_writer()) as writer:
        async for records in batches:
            if records:
                end_offset = (await writer.write_records({topic: records}))[topic].end_offset
        value = orjson.dumps(MemoryImport(imported_end_offset=end_offset))
        await writer.write_records({DIRECTORY_PARTITION: [(topic.topic.encode(), value, ())]})


async def read_imported_end_offset(log: Log, topic: Partition) -> int:
    """Return the offset after the last record that `import_memory` wrote to `topic`, or 0."""
    key, value = topic.topic.encode(), None
    async for records in read_to_end(log, DIRECTORY_PARTITION):
        value = next((record.value for record in reversed(records) if record.key == key), value)
    return msgspec.json.decode(value, type=MemoryImport)["imported_end_offset"] if value else 0


def _add_known_at(record: Record, known_ms: int) -> OutgoingRecord:
    event = orjson.loads(record.value or b"") | {"known_at": times.to_text(known_ms)}
    return record.key, orjson.dumps(event), record.headers
