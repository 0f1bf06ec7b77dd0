"""Readers and writers on a real broker: isolation, fencing, retries and positions."""

import asyncio
import secrets
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace

import pytest
from aiokafka import errors
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.transaction import AddPartitionsToTxnRequest, EndTxnRequest

from gateline.core.errors import UnavailableError
from gateline.stream.admin import TopicSpec
from gateline.stream.kafka.admin import KafkaAdmin
from gateline.stream.kafka.cluster import ClusterClient
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.log import Partition, read_range, read_to_end, read_until

FIRST, SECOND = Partition("events", 0), Partition("events", 1)


@pytest.fixture
async def log(kafka):
    kafka = replace(kafka, prefix=f"{secrets.token_hex(4)}.")
    async with aclosing(KafkaAdmin(kafka, 1)) as admin:
        await admin.ensure_topics([TopicSpec("events", 2, {"message.timestamp.type": "LogAppendTime"})])
    async with aclosing(KafkaLog(kafka)) as log:
        yield log


@pytest.fixture
async def open_writer(log):
    async with AsyncExitStack() as stack:

        async def open_writer(transactional_id=None):
            return await stack.enter_async_context(aclosing(await log.open_writer(transactional_id)))

        yield open_writer


def build_records(*values):
    return [(None, value, ()) for value in values]


async def read_values(log, partition, offset=None):
    return [record.value async for records in read_to_end(log, partition, offset) for record in records]


async def cancel_before_commit(writer, records, monkeypatch):
    """Leave `records` in an open transaction of `writer`."""

    async def cancel_write(**_):
        raise asyncio.CancelledError

    with monkeypatch.context() as patch, pytest.raises(asyncio.CancelledError):
        patch.setattr(writer, "_end_transaction", cancel_write)
        await writer.write_records(records)


async def test_a_reader_skips_aborted_transactions_from_any_offset(log, open_writer, monkeypatch):
    other_writer, expected = await open_writer("other"), {}
    for number in range(3):
        # Each writer has the same producer id, and aborts the transaction that the previous one left open.
        writer = await open_writer("stage")
        for current_writer in (writer, other_writer):
            value = b"committed %d" % len(expected)
            appended = await current_writer.write_records({FIRST: build_records(value)})
            expected[appended[FIRST].end_offset - 1] = value
            if current_writer is writer:
                aborted = build_records(b"aborted %d" % number, b"aborted too")
                await cancel_before_commit(writer, {FIRST: aborted}, monkeypatch)
    await open_writer("stage")
    (end_offset,) = await log.fetch_end_offsets([FIRST])
    for start_offset in range(end_offset):
        assert await read_values(log, FIRST, start_offset) == [
            value for offset, value in expected.items() if offset >= start_offset
        ]


async def test_a_fenced_writer_commits_nothing(log, open_writer):
    fenced_writer = await open_writer("stage")
    await fenced_writer.write_records({FIRST: build_records(b"before")})
    writer = await open_writer("stage")
    with pytest.raises(UnavailableError):
        await fenced_writer.write_records({FIRST: build_records(b"fenced")})
    await writer.write_records({FIRST: build_records(b"after")})
    assert await read_values(log, FIRST) == [b"before", b"after"]


async def test_a_cancelled_write_is_not_committed_by_the_next_one(log, open_writer, monkeypatch):
    writer = await open_writer("stage")
    await cancel_before_commit(writer, {FIRST: build_records(b"cancelled")}, monkeypatch)
    with pytest.raises(UnavailableError, match="must be reopened"):
        await writer.write_records({FIRST: build_records(b"next")})
    await open_writer("stage")
    assert await read_values(log, FIRST) == []


async def test_a_transaction_with_one_rejected_batch_commits_nothing(log, open_writer):
    writer = await open_writer("stage")
    with pytest.raises(UnavailableError, match="MessageSizeTooLarge"):
        await writer.write_records({FIRST: build_records(b"small"), SECOND: build_records(bytes(17 * 2**20))})
    await open_writer("stage")
    assert await read_values(log, FIRST) == []


@pytest.mark.parametrize(
    ("transactional_id", "request_type"),
    [
        (None, ProduceRequest),
        ("stage", ProduceRequest),
        ("stage", AddPartitionsToTxnRequest),
        ("stage", EndTxnRequest),
    ],
)
async def test_a_lost_response_duplicates_nothing(log, open_writer, transactional_id, request_type):
    writer, lost_requests = await open_writer(transactional_id), []
    send = writer._client.send

    async def lose_first_response(node_id, request):
        response = await send(node_id, request)
        if isinstance(request, request_type) and not lost_requests:
            lost_requests.append(request)
            raise errors.KafkaConnectionError
        return response

    writer._client.send = lose_first_response
    appended = await writer.write_records({FIRST: build_records(b"a", b"b"), SECOND: build_records(b"c")})
    await writer.write_records({FIRST: build_records(b"d")})
    assert lost_requests
    assert (appended[FIRST].end_offset, appended[SECOND].end_offset) == (2, 1)
    assert (await read_values(log, FIRST), await read_values(log, SECOND)) == ([b"a", b"b", b"d"], [b"c"])


async def test_a_write_of_several_batches_and_fetches_keeps_its_order(log, open_writer):
    values = [b"%06d" % number * 50_000 for number in range(20)]
    writer = await open_writer("stage")
    appended = await writer.write_records({FIRST: build_records(*values), SECOND: []})
    assert {partition: result.end_offset for partition, result in appended.items()} == {FIRST: len(values)}
    assert await read_values(log, FIRST) == values


async def test_concurrent_writes_are_all_appended(log, open_writer):
    writer, values = await open_writer(), [b"%d" % number for number in range(10)]
    await asyncio.gather(*(writer.write_records({FIRST: build_records(value)}) for value in values))
    assert await read_values(log, FIRST) == values


async def test_sequence_numbers_wrap_around(log, open_writer):
    writer = await open_writer()
    writer._next_sequences[FIRST] = 2**31 - 2
    for values in ([b"a"], [b"b", b"c"], [b"d"]):
        await writer.write_records({FIRST: build_records(*values)})
    assert await read_values(log, FIRST) == [b"a", b"b", b"c", b"d"]


async def test_a_reader_of_deleted_records_resumes_at_the_start_offset(log, open_writer):
    await (await open_writer()).write_records({FIRST: build_records(b"a", b"b", b"c")})
    await log.delete_records(FIRST, 2)
    assert await read_values(log, FIRST, 1) == await read_values(log, FIRST) == [b"c"]


async def test_reading_ranges_shares_a_client_and_fetches_little_else(log, open_writer, monkeypatch):
    writer, fetches, fetch_partitions = await open_writer("ranges"), [], ClusterClient.fetch_partitions
    for _ in range(20):  # Each is 100 records and a marker.
        await writer.write_records({FIRST: [(None, secrets.token_bytes(500), ()) for _ in range(100)]})

    async def record_fetch(client, leader, offsets, *options):
        fetched = await fetch_partitions(client, leader, offsets, *options)
        if client is log._range_client:
            fetches.extend(len(partition.data) for partition in fetched.values())
        return fetched

    monkeypatch.setattr(ClusterClient, "fetch_partitions", record_fetch)
    for start, end, expected in (5, 8, [5, 6, 7]), (100, 101, []), (201, 203, [202]):
        assert [r.offset async for batch in read_range(log, FIRST, start, end) for r in batch] == expected
    assert len(fetches) == 3 and max(fetches) <= 64 * 2**10
    assert sum([len(batch) async for batch in read_range(log, FIRST, 0, 2020)]) == 2000
    await log.delete_records(FIRST, 1010)
    assert [batch async for batch in read_range(log, FIRST, 0, 500)] == []


async def test_a_cancelled_poll_loses_no_record(log, open_writer):
    async with aclosing(await log.open_reader(FIRST, 0)) as reader:
        poll_task = asyncio.create_task(reader.poll_records(30))
        await asyncio.sleep(0)
        poll_task.cancel()
        appended = await (await open_writer()).write_records({FIRST: [(b"key", None, [("name", b"value")])]})
        assert await reader.get_position() == 0
        ((record,),) = [records async for records in read_until(reader, 1)]
    assert (record.key, record.value, record.headers) == (b"key", None, (("name", b"value"),))
    assert record.timestamp == appended[FIRST].timestamp
