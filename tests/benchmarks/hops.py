"""The writes of a lone WRITE with no gate logic, to measure the latency of Kafka and its client alone."""

import asyncio
import itertools
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

from gateline.stream.admin import TopicSpec
from gateline.stream.kafka.admin import KafkaAdmin
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.log import Partition


class Hop(NamedTuple):
    partition_counts: tuple[int, ...]
    """The number of partitions in each consecutive write. The last write includes the next hop's input."""
    is_transactional: bool = True
    fetches_end_offsets: bool = False


HOPS = [
    Hop((1,), is_transactional=False, fetches_end_offsets=True),  # grant
    *[Hop((1,), is_transactional=False)] * 3,  # tenant, capability and schema
    Hop((2,)),  # budget
    Hop((2,)),  # idempotency
    Hop((3,)),  # policy
    Hop((2, 2), fetches_end_offsets=True),  # the executor's start and outcome
    Hop((6,)),  # the result and the settlements
]
SIDE_PARTITION_COUNT = max(max(hop.partition_counts) for hop in HOPS)
RECORD = b"x" * 630


async def _forward_records(log, reader, writer, hop_index):
    hop = HOPS[hop_index]
    *first_counts, last_count = hop.partition_counts

    def build_side_records(count):
        return {Partition(f"side.{hop_index}", number): [(b"key", RECORD, ())] for number in range(count)}

    while True:
        if records := await reader.poll_records(5):
            if hop.fetches_end_offsets:
                await log.fetch_end_offsets([Partition("hop.0")])
            for count in first_counts:
                await writer.write_records(build_side_records(count))
            forwarded = {
                Partition(f"hop.{hop_index + 1}"): [(record.key, record.value, ()) for record in records]
            }
            await writer.write_records(forwarded | build_side_records(last_count - 1))


async def _resolve_futures(reader, futures):
    while True:
        for record in await reader.poll_records(5):
            futures.pop(record.key).set_result(True)


@asynccontextmanager
async def run_empty_hops(kafka):
    """Yield a function that sends one record through all the hops."""
    kafka = replace(kafka, prefix="hops.")
    inputs = [f"hop.{index}" for index in range(len(HOPS) + 1)]
    topics = [TopicSpec(name, 1, {}) for name in inputs]
    topics += [TopicSpec(f"side.{index}", SIDE_PARTITION_COUNT, {}) for index in range(len(HOPS))]
    async with AsyncExitStack() as stack:

        async def enter_resource(awaitable):
            return await stack.enter_async_context(aclosing(await awaitable))

        admin = await stack.enter_async_context(aclosing(KafkaAdmin(kafka, 1)))
        await admin.ensure_topics(topics)
        log = await stack.enter_async_context(aclosing(KafkaLog(kafka)))
        readers = [await enter_resource(log.open_reader(Partition(name))) for name in inputs]
        for index, hop in enumerate(HOPS):
            writer = await enter_resource(log.open_writer(inputs[index] if hop.is_transactional else None))
            stack.callback(asyncio.create_task(_forward_records(log, readers[index], writer, index)).cancel)
        sender, futures, keys = await enter_resource(log.open_writer()), {}, itertools.count()
        stack.callback(asyncio.create_task(_resolve_futures(readers[-1], futures)).cancel)

        async def send_record(_):
            future = futures[key := b"%d" % next(keys)] = asyncio.get_running_loop().create_future()
            await sender.write_records({Partition("hop.0"): [(key, RECORD, ())]})
            return await future

        yield send_record
