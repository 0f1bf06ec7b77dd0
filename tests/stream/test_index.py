"""The index returns every record of a lookup, and reads a number of records that history does not change."""

import json
import random
from types import SimpleNamespace

import pytest

from gateline.core import ids
from gateline.core.contracts import find_violation
from gateline.stream import index
from gateline.stream.index import MAX_TIME, OffsetIndex, get_id_interval
from gateline.stream.indexer import Indexer
from gateline.stream.log import Partition
from gateline.stream.memory import MemoryLog, MemoryReader, MemoryTransaction
from gateline.stream.topology import load_topology

RESULTS, CHAIN, INDEX = Partition("results.acme"), Partition("audit.acme"), Partition("index.acme")
EPOCH, DAY = 1_800_000_000_000, 86_400_000


@pytest.fixture
async def log():
    log = MemoryLog()
    await log.ensure_topics(load_topology().get_tenant_topics("acme"))
    return log


@pytest.fixture
def small_zones(monkeypatch):
    monkeypatch.setattr(index, "ZONE_SIZE", 8)
    monkeypatch.setattr(index, "FANOUT", 3)


@pytest.fixture
def read_counter(monkeypatch):
    counter, read = SimpleNamespace(record_count=0), MemoryReader.poll_records

    async def read_and_count(self, timeout):
        records = await read(self, timeout)
        counter.record_count += len(records)
        return records

    monkeypatch.setattr(MemoryReader, "poll_records", read_and_count)
    return counter


def append_results(log, id_times):
    call_ids = [ids.generate_id(time) for time in id_times]
    log.append_records(RESULTS, [(call_id.encode(), b"{}", ()) for call_id in call_ids])
    return call_ids


async def update_index(log):
    await Indexer(log).index_tenants(["acme"], await log.open_writer())


async def find_offsets(offset_index, call_id):
    batches = offset_index.read_records([get_id_interval(call_id)])
    return [record.offset async for batch in batches for record in batch if record.key == call_id.encode()]


async def assert_lookups_equal_full_scan(log, offset_index=None):
    expected = {}
    for record in log.get_partition(RESULTS).read_committed(0)[0]:
        expected.setdefault(record.key.decode(), []).append(record.offset)
    offset_index = offset_index or OffsetIndex(log, RESULTS)
    assert {call_id: await find_offsets(offset_index, call_id) for call_id in expected} == expected


@pytest.mark.parametrize("seed", range(10))
async def test_lookups_are_complete_with_clock_jumps_old_ids_and_aborted_writes(log, small_zones, seed):
    rng, now, call_ids = random.Random(seed), EPOCH, []
    reused_index = OffsetIndex(log, RESULTS)
    for _ in range(120):
        now += rng.choice([0, 1, 50, 900, 900, DAY, -DAY])
        call_ids += append_results(
            log, [now + rng.randrange(-2000, 2000) for _ in range(rng.randrange(1, 5))]
        )
        log.append_records(
            RESULTS, [(rng.choice(call_ids).encode(), b"{}", ())], transaction := MemoryTransaction()
        )
        log.end_transaction(transaction, commit=rng.random() < 0.8)
        if rng.random() < 0.2:
            await update_index(log)
        if rng.random() < 0.02:
            await assert_lookups_equal_full_scan(log, reused_index)
    await assert_lookups_equal_full_scan(log)
    snapshots = [json.loads(record.value) for record in log.get_partition(INDEX).records]
    assert snapshots[-1]["topics"][RESULTS.topic]["zones"][0]["level"] >= 3
    assert {find_violation("index", snapshot) for snapshot in snapshots} == {None}


async def test_records_read_do_not_grow_with_history(log, read_counter):
    call_ids = append_results(log, [EPOCH, EPOCH + DAY])
    for call_count in (500, 300_000):
        call_ids += append_results(log, range(EPOCH + len(call_ids), EPOCH + call_count))
        await update_index(log)
        absent_ids = [
            ids.generate_id(time) for time in (EPOCH - DAY, EPOCH + call_count // 3, EPOCH + 2 * DAY)
        ]
        for call_id in (*call_ids[:3], call_ids[call_count // 2], call_ids[-1], *absent_ids):
            read_counter.record_count = 0
            offsets = await find_offsets(OffsetIndex(log, RESULTS), call_id)
            assert len(offsets) == (call_id not in absent_ids)
            assert read_counter.record_count < 3 * index.ZONE_SIZE


@pytest.mark.parametrize("restored_count", [40, 100, 150])
async def test_index_of_a_topic_whose_offsets_changed_is_ignored_and_rebuilt(
    log, small_zones, read_counter, restored_count
):
    append_results(log, range(EPOCH, EPOCH + 100))
    await update_index(log)
    log.get_partition(RESULTS).records.clear()
    call_ids = append_results(log, range(EPOCH + 20, EPOCH + 20 + restored_count))
    await assert_lookups_equal_full_scan(log)
    await update_index(log)
    await assert_lookups_equal_full_scan(log)
    ranges = await OffsetIndex(log, RESULTS).find_ranges([get_id_interval(call_ids[0])])
    assert ranges[0] == range(8)


async def test_lookups_are_complete_when_the_index_is_damaged_or_missing(log, small_zones):
    append_results(log, range(EPOCH, EPOCH + 100))
    await update_index(log)
    for record in log.get_partition(INDEX).records[:-1]:
        record.value = b"[]"
    await assert_lookups_equal_full_scan(log)
    log.append_records(INDEX, [(None, b"not JSON", ())])
    await assert_lookups_equal_full_scan(log)
    del log.topics[INDEX.topic]
    await update_index(log)
    await assert_lookups_equal_full_scan(log)


async def test_index_stays_in_use_after_retention_removed_old_records(log, small_zones):
    call_ids = append_results(log, range(EPOCH, EPOCH + 100))
    await update_index(log)
    await log.delete_records(RESULTS, 90)
    assert await OffsetIndex(log, RESULTS).find_ranges([get_id_interval(call_ids[95])]) == [range(88, 100)]


async def test_a_malformed_record_is_returned_by_every_lookup(log, small_zones):
    events = [json.dumps({"type": "tools_changed", "time": EPOCH + n}).encode() for n in range(40)]
    events[20] = b'{"type": "started", "time": "soon"}'
    log.append_records(CHAIN, [(None, event, ()) for event in events])
    await update_index(log)
    ranges = await OffsetIndex(log, CHAIN).find_ranges([(EPOCH + DAY, MAX_TIME)])
    assert ranges == [range(16, 24), range(40, 40)]
