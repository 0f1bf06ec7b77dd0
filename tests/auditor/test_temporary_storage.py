"""The disk-backed containers behave like in-memory ones, whatever is evicted."""

import random
from contextlib import closing

import pytest

from gateline.auditor import temporary_storage
from gateline.auditor.temporary_storage import DiskBackedDict, PartitionedTable, open_temporary_database


@pytest.fixture
def database():
    with closing(open_temporary_database()) as connection:
        yield connection


@pytest.mark.parametrize("bloom_filter_size", [1, 2**20])
def test_evicted_values_keep_their_mutations_and_deletions(database, monkeypatch, bloom_filter_size):
    monkeypatch.setattr(temporary_storage, "_MAX_CACHED_ENTRIES", 4)
    monkeypatch.setattr(temporary_storage, "_BLOOM_FILTER_SIZE", bloom_filter_size)
    rng, actual, expected = random.Random(0), DiskBackedDict(database, "entries"), {}
    for step in range(3000):
        key, operation = str(rng.randrange(20)), rng.choice(["set", "delete", "mutate"])
        if operation == "mutate":
            assert actual[key] == expected.get(key)
            if value := actual[key]:
                value.append(step)
                expected[key].append(step)
        else:
            actual.set_value(key, [step] if operation == "set" else None)
            expected[key] = [step] if operation == "set" else None
        assert len(actual) <= 4


def test_rows_with_one_key_are_in_one_partition_in_insertion_order(database):
    table = PartitionedTable(database, "numbers")
    for number in range(1000):
        table.append_row((str(number % 5), number))
    partitions = [list(rows) for rows in table.iterate_partitions()]
    for remainder in range(5):
        numbers = [[number for key, number in rows if key == str(remainder)] for rows in partitions]
        assert list(filter(None, numbers)) == [list(range(remainder, 1000, 5))]
