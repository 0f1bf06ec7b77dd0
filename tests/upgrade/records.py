"""Searches a topic of a real cluster."""

from gateline.stream.log import Partition, read_to_end


async def has_record(log, topic, text):
    """Return whether any committed record of `topic` has `text` in its key or value."""
    records = [
        record
        for number in range(await log.fetch_partition_count(topic))
        async for batch in read_to_end(log, Partition(topic, number))
        for record in batch
    ]
    return any(text.encode() in (record.key or b"") + (record.value or b"") for record in records)
