"""The state store against a dict, across commits, rollbacks, restarts and the passing of time."""

import random

import pytest

from gateline.stream.admin import TopicSpec
from gateline.stream.log import Partition
from gateline.stream.memory import MemoryLog
from gateline.stream.position import POSITION_KEY, Position
from gateline.stream.state import StateStore

CHANGELOG = Partition("state.test")


@pytest.fixture
async def log():
    log = MemoryLog()
    await log.ensure_topics([TopicSpec(CHANGELOG.topic, 1, {})])
    return log


async def restore_store(log, path=None):
    store = StateStore(log, CHANGELOG, path)
    await store.restore_from_changelog()
    return store


def commit_store(log, store):
    records = store.prepare_commit(Position(1, 0, 0, log.get_time_ms()))
    store.commit_changes(log.append_records(CHANGELOG, records).end_offset)
    return records


@pytest.mark.parametrize("seed", range(20))
async def test_every_read_matches_a_dict(log, tmp_path, seed):
    rng, committed = random.Random(seed), {}
    store = await restore_store(log, path := rng.choice([None, tmp_path / "cache.db"]))
    keys = [f"entry/{number}" for number in range(40)]
    for _ in range(60):
        expected = {key: list(value) for key, value in committed.items()}
        for key in rng.choices(keys, k=rng.choice([2, 40])):
            if key not in expected:
                expected[key] = [number := rng.random()]
                store.insert_value(key, [number])
            elif rng.random() < 0.3:
                expected[key].append(0)
                (value := store.get(key)).append(0)
                store.put_value(key, value)
            else:
                del expected[key]
                store.delete_value(key)
        assert {key: store.get(key) for key in store.list_keys("entry/")} == expected
        if rng.random() < 0.2:
            if rng.random() < 0.5:
                store.encode_pending()
            store.rollback_changes()
        else:
            commit_store(log, store)
            committed = expected
        log.advance_clock(rng.choice([0, 0, 3000]))
        if rng.random() < 0.2:
            store.close()
            store = await restore_store(log, path)
        assert {key: store.get(key) for key in keys} == dict.fromkeys(keys) | committed
    store.close()


async def test_a_batch_of_short_lived_entries_is_one_record_until_they_age(log):
    store = await restore_store(log)
    for number in range(100):
        store.insert_value(f"held/{number}", [number])
    assert [key.decode() for key, _, _ in commit_store(log, store) if key != POSITION_KEY.encode()] == [
        "recent/000000000000000"
    ]
    for number in range(1, 100):
        store.delete_value(f"held/{number}")
    assert len(commit_store(log, store)) == 2
    log.advance_clock(5000)
    commit_store(log, store)
    latest = {record.key: record.value for record in log.get_partition(CHANGELOG).records}
    assert {key for key, value in latest.items() if value} == {b"held/0", POSITION_KEY.encode()}
