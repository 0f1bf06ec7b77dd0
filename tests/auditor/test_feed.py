"""The live feed for a SIEM."""

import asyncio
import json
from contextlib import aclosing

import pytest

from gateline.auditor import Selection, follower
from gateline.core.errors import ConfigError, UnavailableError
from gateline.stream.memory import MemoryReader
from tests.auditor.bank import build_payment, connect_auditor


@pytest.fixture
def cursor(tmp_path):
    return tmp_path / "siem.cursor"


async def read_feed(sandbox, cursor, selection=None, tenant=None, **options):
    """Read until the feed is idle, so that its cursor has passed every event."""
    last_seq = (await sandbox.chain(tenant))[-1]["seq"]
    auditor, events = await connect_auditor(sandbox, tenant), []

    async def consume_events():
        async for batch in auditor.follow(cursor, selection, **options):
            events.extend(batch)

    task = asyncio.create_task(consume_events())
    async with asyncio.timeout(60):
        await asyncio.sleep(0.01)
        while not task.done() and not (cursor.exists() and f'"head":[{last_seq},' in cursor.read_text()):
            await asyncio.sleep(0.01)
    if task.done():
        task.result()
    task.cancel()
    await asyncio.wait([task])
    return events


async def test_an_event_has_the_tool_people_decision_and_reasons_from_before_the_cursor(sandbox, cursor):
    parked = await sandbox.call(
        "pay", build_payment("A", 500), grant=await sandbox.grant(on_behalf_of="Carol")
    )
    await sandbox.approve(parked, "alice")
    events = await read_feed(sandbox, cursor)
    assert not any("arguments" in event for event in events)
    await sandbox.approve(parked, "bob")
    await sandbox.wait(parked)
    verdict, started, finished = await read_feed(sandbox, cursor, payloads=True)
    assert [event["seq"] for event in (*events, verdict, started, finished)] == list(
        range(1, finished["seq"] + 1)
    )
    for event in verdict, started, finished:
        assert (event["tool"], event["agent"], event["on_behalf_of"]) == ("pay", "bot", "Carol")
        assert (event["decision"]["reasons"], event["approved_by"]) == (["large"], ["alice", "bob"])
        assert event["arguments"] == build_payment("A", 500)
    assert (finished["status"], finished["output"]["paid"]) == ("OK", "A")


async def test_a_batch_is_repeated_unless_its_consumer_asks_for_the_next(sandbox, cursor):
    async with aclosing((await connect_auditor(sandbox)).follow(cursor)) as batches:
        first_batch = await anext(batches)
    assert await read_feed(sandbox, cursor) == first_batch


async def test_a_relative_since_does_not_skip_a_long_pause(sandbox, cursor):
    await sandbox.advance("2h")
    await sandbox.call("pay", build_payment("A", 900))
    selection = Selection("1h", outcome="DENIED")
    (first,) = await read_feed(sandbox, cursor, selection)
    assert (first["gate"], first["decision"]["reasons"]) == ("policy", ["too large"])
    denied = await sandbox.call("pay", build_payment("B", 900))
    await sandbox.advance("2h")
    assert [event["call"] for event in await read_feed(sandbox, cursor, selection)] == [denied.id]


async def test_erased_content_is_left_out(sandbox, cursor):
    paid = await sandbox.call("pay", build_payment("secret-invoice"))
    await (await connect_auditor(sandbox)).erase(sandbox.operator, calls=paid.id)
    events = await read_feed(sandbox, cursor, payloads=True)
    assert "secret-invoice" not in json.dumps(events)
    assert [event["content_missing"] for event in events if event.get("call") == paid.id] == [True, True]


async def test_nothing_is_lost_in_an_outage(sandbox, cursor, monkeypatch):
    await sandbox.call("pay", build_payment("A"), grant=await sandbox.grant(on_behalf_of="Carol"))
    expected = await read_feed(sandbox, cursor.with_name("other"), payloads=True)
    await sandbox.stop_replicas()
    poll_records, failed_readers = MemoryReader.poll_records, []
    failures = iter([True, False, True, False, False, True])
    auditor = await connect_auditor(sandbox)

    async def poll_or_fail(reader, timeout):
        if next(failures, False):
            failed_readers.append(reader)
            raise UnavailableError("Kafka does not answer")
        return await poll_records(reader, timeout)

    monkeypatch.setattr(MemoryReader, "poll_records", poll_or_fail)
    monkeypatch.setattr(follower, "_RETRY_DELAY", 0)
    async with aclosing(auditor.follow(cursor, payloads=True)) as batches:
        assert await anext(batches) == expected
    assert len(set(failed_readers)) > 1


@pytest.mark.parametrize(
    ("edit_text", "expected_error"),
    [
        (lambda text: text.replace("acme", "globex"), "belongs to tenant 'globex', not 'acme'"),
        (lambda text: text[:20], "is corrupt"),
        (lambda text: "", "is corrupt"),
        (lambda text: json.dumps(json.loads(text) | {"head": [1, "0" * 64]}), "does not have record 1"),
    ],
)
async def test_a_cursor_that_is_not_of_this_chain_is_refused_by_name(
    sandbox, cursor, edit_text, expected_error
):
    await read_feed(sandbox, cursor)
    cursor.write_text(text := edit_text(cursor.read_text()))
    with pytest.raises(ConfigError, match=expected_error) as error:
        await anext((await connect_auditor(sandbox)).follow(cursor))
    assert str(cursor) in str(error.value)
    assert cursor.read_text() == text


async def test_a_cursor_finds_its_record_at_another_offset(sandbox, cursor):
    events = await read_feed(sandbox, cursor)
    cursor.write_text(json.dumps(json.loads(cursor.read_text()) | {"offset": 10_000}))
    await sandbox.grant()
    assert [event["seq"] for event in await read_feed(sandbox, cursor)] == [events[-1]["seq"] + 1]


async def test_two_feeds_cannot_share_a_cursor(sandbox, cursor):
    auditor = await connect_auditor(sandbox)
    async with aclosing(auditor.follow(cursor)) as batches:
        await anext(batches)
        with pytest.raises(ConfigError, match="another process"):
            await anext(auditor.follow(cursor))
