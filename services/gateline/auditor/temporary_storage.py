"""A temporary database for state that grows with the chain, so that the state need not fit in memory."""

import pickle
import sqlite3
import struct
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import msgspec

_MAX_CACHED_ENTRIES = 10_000
_BLOOM_FILTER_SIZE = 2**20
_PARTITION_COUNT = 256
_ROWS_PER_PAGE = 64
_MSGPACK_ARRAY_HEADER = struct.Struct(">BI")
_MSGPACK_ARRAY_32 = 0xDD
_encode_row = msgspec.msgpack.Encoder().encode


def open_temporary_database() -> sqlite3.Connection:
    """SQLite unlinks the file on creation, so even a killed process leaves no content on disk."""
    database = sqlite3.connect("")
    database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -8192;")
    return database


class DiskBackedDict[Value](dict[str, Value | None]):
    """A write-back cache of an SQL table. Read with `[key]`, which is None if absent; write with `set_value`.

    A value may be mutated in place until another key is accessed, which can evict it.
    """

    __slots__ = ("_bloom_filter", "_database", "_table")

    def __init__(self, database: sqlite3.Connection, table: str) -> None:
        database.execute(f"CREATE TABLE {table} (key TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID")
        self._database, self._table = database, table
        self._bloom_filter = bytearray()
        """Over the keys in the table. It is allocated at the first eviction."""

    def __missing__(self, key: str) -> Value | None:
        if not (self._bloom_filter and self._bloom_filter[hash(key) % _BLOOM_FILTER_SIZE]):
            return None
        row = self._database.execute(f"SELECT value FROM {self._table} WHERE key = ?", (key,)).fetchone()
        value: Value | None = row and pickle.loads(row[0])
        self.set_value(key, value)
        return value

    def set_value(self, key: str, value: Value | None) -> None:
        """A `value` of None deletes `key`."""
        if value is None and not (self._bloom_filter and self._bloom_filter[hash(key) % _BLOOM_FILTER_SIZE]):
            self.pop(key, None)
            return
        if len(self) >= _MAX_CACHED_ENTRIES:
            self._evict_oldest_entries()
        self[key] = value

    def _evict_oldest_entries(self) -> None:
        entries = [(key, self.pop(key)) for key in sorted(islice(self, len(self) // 2))]
        rows = [(key, pickle.dumps(value)) for key, value in entries if value is not None]
        self._database.executemany(f"REPLACE INTO {self._table} VALUES (?, ?)", rows)
        self._database.executemany(
            f"DELETE FROM {self._table} WHERE key = ?", [(key,) for key, value in entries if value is None]
        )
        self._bloom_filter = self._bloom_filter or bytearray(_BLOOM_FILTER_SIZE)
        for key, _ in rows:
            self._bloom_filter[hash(key) % _BLOOM_FILTER_SIZE] = True


class PartitionedTable[Row: tuple[Any, ...]]:
    """Append-only rows, hash-partitioned by their first column, for a group-by or a join after the last row.

    That needs memory for only one partition's keys, and avoids an index lookup on disk for each row.
    """

    def __init__(self, database: sqlite3.Connection, table: str) -> None:
        database.execute(f"CREATE TABLE {table} (partition INTEGER, page BLOB)")
        database.execute(f"CREATE INDEX {table}_partition ON {table} (partition)")
        self._database, self._table = database, table
        # Rows are encoded at once: as objects they would have left the CPU cache when their page is full.
        self._buffers = [bytearray() for _ in range(_PARTITION_COUNT)]
        self._row_counts = [0] * _PARTITION_COUNT

    def append_row(self, row: Row) -> None:
        partition = hash(row[0]) % _PARTITION_COUNT
        self._buffers[partition] += _encode_row(row)
        self._row_counts[partition] = row_count = self._row_counts[partition] + 1
        if row_count == _ROWS_PER_PAGE:
            self._database.execute(
                f"INSERT INTO {self._table} VALUES (?, ?)", (partition, self._build_page(partition))
            )
            self._buffers[partition], self._row_counts[partition] = bytearray(), 0

    def iterate_partitions(self) -> Iterator[Iterator[Row]]:
        """Yield each partition's rows in insertion order. Equal keys have one partition in every table."""
        query = f"SELECT page FROM {self._table} WHERE partition = ? ORDER BY rowid"
        for partition in range(_PARTITION_COUNT):
            stored_pages = (page for (page,) in self._database.execute(query, (partition,)))
            pages = chain(stored_pages, [self._build_page(partition)])
            yield chain.from_iterable(map(msgspec.msgpack.decode, pages))

    def _build_page(self, partition: int) -> bytes:
        """Return the buffered rows of `partition` as one MessagePack array."""
        header = _MSGPACK_ARRAY_HEADER.pack(_MSGPACK_ARRAY_32, self._row_counts[partition])
        return header + self._buffers[partition]
