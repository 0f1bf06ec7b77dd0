"""Which records share a write. The log's clock advances only during writes."""

import asyncio

import pytest

from gateline.client import request_sender
from gateline.client.request_dispatcher import RequestDispatcher
from gateline.stream.log import Partition
from gateline.stream.memory import InMemoryPartition, MemoryLog

REQUESTS, RESPONSES = Partition("requests"), Partition("responses")
BURST_GAP_MS = 500


class EchoLog(MemoryLog):
    """Responds to every record of a write at once, and records the keys of each write."""

    def __init__(self):
        self.writes, self.clock_ms, self.write_duration_ms = [], 0, BURST_GAP_MS
        super().__init__()
        self.topics[RESPONSES.topic] = [InMemoryPartition()]

    def get_monotonic_ms(self):
        return self.clock_ms

    def append_records(self, partition, records, transaction=None):
        self.clock_ms += self.write_duration_ms
        self.writes.append("".join(key.decode() for key, _, _ in records))
        return super().append_records(RESPONSES, [(key, b'{"final":true}', ()) for key, _, _ in records])


@pytest.fixture
async def log():
    return EchoLog()


@pytest.fixture
async def dispatcher(log, monkeypatch):
    monkeypatch.setattr(request_sender, "_BURST_GAP_MS", BURST_GAP_MS)
    await (dispatcher := RequestDispatcher(log, REQUESTS, RESPONSES)).start_loops()
    yield dispatcher
    await dispatcher.aclose()


async def send_request(dispatcher, key):
    with dispatcher.register_waiter(key.encode()) as waiter:
        dispatcher.enqueue_request((key.encode(), b"", ()), waiter)
        await waiter.wait_for_response(None)


async def start_lingering_record(dispatcher, linger):
    await send_request(dispatcher, "a")
    task = asyncio.create_task(dispatcher.publish_record((b"L", b"", ()), linger))
    await asyncio.sleep(0.01)
    return task


async def test_a_lingering_record_precedes_the_next_request_in_one_write(dispatcher, log):
    task = await start_lingering_record(dispatcher, 3600)
    await send_request(dispatcher, "b")
    await task
    assert log.writes == ["a", "Lb"]


async def test_a_lingering_record_is_written_when_no_request_follows(dispatcher, log):
    await (await start_lingering_record(dispatcher, 0.02))
    assert log.writes == ["a", "L"]


async def test_closing_writes_a_lingering_record(dispatcher, log):
    task = await start_lingering_record(dispatcher, 3600)
    await dispatcher.aclose()
    await task
    assert log.writes == ["a", "L"]


@pytest.mark.parametrize(
    ("write_duration_ms", "expected"), [(BURST_GAP_MS, ["ab", "de"]), (0, ["ab", "d", "e"])]
)
async def test_callers_that_return_one_by_one_share_a_write_only_if_writes_are_slow(
    dispatcher, log, write_duration_ms, expected
):
    log.write_duration_ms = write_duration_ms
    await asyncio.gather(*(send_request(dispatcher, key) for key in "ab"))

    async def send_after_first():
        for _ in range(50):
            await asyncio.sleep(0)
        await send_request(dispatcher, "e")

    await asyncio.gather(send_request(dispatcher, "d"), send_after_first())
    assert log.writes == expected


async def test_a_lone_caller_does_not_wait_for_a_burst(dispatcher, log, monkeypatch):
    monkeypatch.setattr(request_sender, "_BURST_GAP_MS", 3_600_000)
    log.write_duration_ms = 3_600_000
    async with asyncio.timeout(30):
        for key in "abc":
            await send_request(dispatcher, key)
    assert log.writes == ["a", "b", "c"]
