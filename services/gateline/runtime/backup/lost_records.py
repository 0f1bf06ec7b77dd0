"""Finds the records of audit exports that the restored chains do not have. They are kept on disk."""

from collections.abc import Iterator
from contextlib import aclosing
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from gateline.auditor.exports import Payload, read_export
from gateline.auditor.payload_store import parse_payload
from gateline.auditor.temporary_storage import open_temporary_database
from gateline.core.chain import ChainHead, read_record
from gateline.core.errors import ConfigError
from gateline.core.payloads import format_payload_key
from gateline.stream.log import Log, Partition, read_to_end

type Event = dict[str, Any]

_SCHEMA = """
CREATE TABLE kept_hashes (hash TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE kept_calls (ref TEXT, call TEXT, has_started INTEGER, PRIMARY KEY (ref, call)) WITHOUT ROWID;
CREATE TABLE grants (id TEXT PRIMARY KEY, line BLOB) WITHOUT ROWID;
CREATE TABLE lost (
    hash TEXT UNIQUE, prev TEXT, tenant TEXT, seq INTEGER, time INTEGER, ref TEXT, call TEXT, line BLOB);
CREATE INDEX lost_by_tenant ON lost (tenant, seq);
CREATE TABLE payloads (key BLOB PRIMARY KEY, content BLOB);
"""
_HASH_PREFIX_LENGTH = 24


class ExportHead(NamedTuple):
    seq: int
    hash: str
    time: int


class LostCall(NamedTuple):
    events: list[Event]
    """Its lost records, in order."""
    is_in_chain: bool
    """The restored chain shows it as parked or started, so it may have an open request."""
    has_kept_start: bool
    """The restored state already accounts for its key and its spending."""


class LostRecords:
    def __init__(self, log: Log) -> None:
        self._log, self._database = log, open_temporary_database()
        self._database.executescript(_SCHEMA)
        self.max_generation = 0
        """The highest generation that a lost record names."""
        self._loaded_tenants: set[str] = set()

    def close(self) -> None:
        self._database.close()

    async def load_export(self, file: Path) -> None:
        """Raises `ConfigError` if a record is damaged. Call `check_links` after the last file."""
        payloads: list[Payload] = []
        record_count = 0
        for entry in read_export(file):
            if isinstance(entry, Payload):
                payloads.append(entry)
            elif isinstance(entry, bytes):
                record_count += 1
                record = _parse_record(entry, f"record {record_count} of {file}")
                if record["tenant"] not in self._loaded_tenants:
                    await self._load_chain(record["tenant"], file)
                if not self._is_kept(record["hash"]):
                    self._add_lost_record(record, entry, payloads)
                payloads = []
        if not record_count:
            raise ConfigError(f"{file} has no audit records")

    def check_links(self) -> None:
        """Raise `ConfigError` unless every lost record continues a restored chain without a gap."""
        query = "SELECT tenant, seq, prev FROM lost WHERE prev NOT IN (SELECT hash FROM lost) ORDER BY seq"
        for tenant, seq, previous_hash in self._database.execute(query):
            if previous_hash == ChainHead().hash:
                raise ConfigError(_describe_unknown_chain(tenant, "its export"))
            if not self._is_kept(previous_hash):
                raise ConfigError(
                    f"the exports of tenant {tenant!r} lack the record before record {seq}: they must have"
                    " every record since the backup, so use no filter other than --since"
                )

    def get_head(self, tenant: str) -> ExportHead | None:
        """Return the tenant's latest lost record."""
        query = "SELECT seq, hash, time FROM lost WHERE tenant = ? ORDER BY time DESC, seq DESC LIMIT 1"
        row = self._database.execute(query, (tenant,)).fetchone()
        return row and ExportHead(*row)

    def iterate_operator_events(self, tenant: str) -> Iterator[Event]:
        query = "SELECT line FROM lost WHERE tenant = ? AND ref IS NULL ORDER BY seq"
        return (orjson.loads(line) for (line,) in self._database.execute(query, (tenant,)))

    def iterate_calls(self, tenant: str) -> Iterator[LostCall]:
        """Yield the calls in the order of their first lost records."""
        query = """
            SELECT ref, call, has_started, line FROM lost LEFT JOIN kept_calls USING (ref, call)
            WHERE tenant = ? AND ref IS NOT NULL
            ORDER BY min(seq) OVER (PARTITION BY ref, call), ref, call, seq
        """
        for (*_, has_started), rows in groupby(self._database.execute(query, (tenant,)), lambda row: row[:3]):
            yield LostCall([orjson.loads(row[3]) for row in rows], has_started is not None, bool(has_started))

    def find_grant(self, grant_id: str) -> Event | None:
        """Return the grant's `grant_issued` record, whether it is kept or lost."""
        row = self._database.execute("SELECT line FROM grants WHERE id = ?", (grant_id,)).fetchone()
        return orjson.loads(row[0]) if row else None

    def find_request(self, start: Event) -> dict[str, Any] | None:
        """Return the request of a `started` record, if an export has it as a lost record's payload."""
        key = format_payload_key(start["call"], start["digest"])
        row = self._database.execute("SELECT content FROM payloads WHERE key = ?", (key,)).fetchone()
        return parse_payload(key, row[0]) if row else None

    def _is_kept(self, record_hash: str) -> bool:
        query = "SELECT 1 FROM kept_hashes WHERE hash = ?"
        return bool(self._database.execute(query, (record_hash[:_HASH_PREFIX_LENGTH],)).fetchone())

    async def _load_chain(self, tenant: str, file: Path) -> None:
        if not await self._log.fetch_partition_count(topic := f"audit.{tenant}"):
            raise ConfigError(_describe_unknown_chain(tenant, str(file)))
        self._loaded_tenants.add(tenant)
        async with aclosing(read_to_end(self._log, Partition(topic))) as batches:
            async for batch in batches:
                records = [orjson.loads(stored.value or b"") for stored in batch]
                self._database.executemany(
                    "INSERT OR IGNORE INTO kept_hashes VALUES (?)",
                    [(record["hash"][:_HASH_PREFIX_LENGTH],) for record in records],
                )
                for record in records:
                    self._index_kept_record(record)

    def _index_kept_record(self, record: Event) -> None:
        if (record_type := record["type"]) == "grant_issued":
            self._add_grant(record)
        elif record_type in ("parked", "started", "recovered"):
            calls = record.get("unknown", ()) if record_type == "recovered" else [record]
            self._database.executemany(
                "REPLACE INTO kept_calls VALUES (?, ?, ?)",
                [(call["ref"], call["call"], record_type != "parked") for call in calls],
            )

    def _add_lost_record(self, record: Event, line: bytes, payloads: list[Payload]) -> None:
        columns = map(record.get, ("hash", "prev", "tenant", "seq", "time", "ref", "call"))
        self._database.execute("REPLACE INTO lost VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (*columns, line))
        if request_digest := record.get("payloads", {}).get("request"):
            self._database.executemany(
                "REPLACE INTO payloads VALUES (?, ?)",
                [payload for payload in payloads if payload.key.endswith(request_digest.encode())],
            )
        if record["type"] == "grant_issued":
            self._add_grant(record)
        generation = record.get("generation") or record.get("ref", "").rpartition(".")[0]
        self.max_generation = max(self.max_generation, int(generation or 0))

    def _add_grant(self, record: Event) -> None:
        self._database.execute("REPLACE INTO grants VALUES (?, ?)", (record["grant"], orjson.dumps(record)))


def _parse_record(line: bytes, location: str) -> Event:
    try:
        record, is_intact = read_record(line)
    except ValueError:
        raise ConfigError(
            f"{location} is not a chain record: pass the output of `gateline audit export`, as JSON Lines"
            " and without --follow. If the file was truncated, delete its incomplete last line"
        ) from None
    if not is_intact:
        raise ConfigError(f"{location} does not match its hash")
    return record


def _describe_unknown_chain(tenant: str, source: str) -> str:
    return (
        f"the backup has no record of tenant {tenant!r} that is in {source}: the export is from another"
        " deployment, or the tenant was created after the backup, and its secrets are lost. Omit that export"
    )
