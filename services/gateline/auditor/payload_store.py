"""Temporary storage for payloads, and verification of every payload that the chain references."""

import sqlite3
from collections.abc import Iterable
from typing import Any, NamedTuple

import orjson

from gateline.auditor.exports import get_payload_keys
from gateline.auditor.report import AuditFinding, Report
from gateline.auditor.resource_costs import ResourceCostChecker, check_resource_costs
from gateline.auditor.temporary_storage import DiskBackedDict, PartitionedTable
from gateline.core import payloads
from gateline.core.pseudonyms import get_name_owner

PayloadRecord = tuple[bytes, bytes | None]
"""A payload's key and content. None is a tombstone."""


def is_intact(key: bytes, content: bytes) -> bool:
    return key.endswith(f"/{payloads.compute_digest(content)}".encode())


def parse_payload(key: bytes, content: bytes | None) -> dict[str, Any] | None:
    """Parse `content` and drop its salt. Returns None if it is missing or does not match `key`."""
    try:
        parsed = orjson.loads(content) if content and is_intact(key, content) else None
    except orjson.JSONDecodeError:
        return None
    return {name: value for name, value in parsed.items() if name != "salt"} if type(parsed) is dict else None


class PayloadStore:
    """The latest value of each key. It omits erased payloads, which stay on the topic until compaction."""

    def __init__(self, database: sqlite3.Connection) -> None:
        database.execute("CREATE TABLE content (key BLOB PRIMARY KEY, value BLOB)")
        self._database = database

    def add_payloads(self, records: Iterable[PayloadRecord]) -> None:
        self._database.executemany("REPLACE INTO content VALUES (?, ?)", records)

    def get_payload(self, key: bytes) -> bytes | None:
        row = self._database.execute("SELECT value FROM content WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def find_request_keys(self, call: str) -> list[bytes]:
        """Return the keys of the payloads of `call` that have a member which every request has."""
        query = "SELECT key FROM content WHERE key > ? AND key < ? AND instr(value, ?)"
        bounds = f"{call}/".encode(), f"{call}0".encode()
        return [key for (key,) in self._database.execute(query, (*bounds, b'"untrusted_rationale":'))]

    def has_key(self, key: bytes) -> bool:
        """True for a tombstone too."""
        return self._database.execute("SELECT 1 FROM content WHERE key = ?", (key,)).fetchone() is not None

    def get_position(self) -> int:
        return self._database.execute("SELECT max(rowid) FROM content").fetchone()[0] or 0

    def delete_payloads(self, position: int) -> None:
        """Delete the payloads that had been added when `get_position` returned `position`."""
        self._database.execute("DELETE FROM content WHERE rowid <= ?", (position,))


class PayloadCheckResult(NamedTuple):
    report: Report
    """Only its findings and `erased_payloads` are set."""
    unreferenced_count: int


class PayloadChecker:
    """Checks that each referenced payload matches its digest, or is absent and has an `erased` record."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._references = PartitionedTable[tuple[bytes, int, str | None, str]](
            database, "payload_references"
        )
        self._payloads = PartitionedTable[tuple[bytes, bool | None]](database, "payloads")
        """Each key, and whether its content is intact. None is a tombstone. A key's last row applies."""
        self._edited_payloads = PartitionedTable[tuple[bytes, bool]](database, "edited_payloads")
        """Rows that override those of `_payloads`."""
        self._erasure_seqs = DiskBackedDict[int](database, "erasure_seqs")
        self._resource_costs = ResourceCostChecker(database)
        self._deletion_seq = 0

    def add_record(self, record: dict[str, Any]) -> None:
        seq, call = record["seq"], f"{call_id}" if (call_id := record.get("call")) else get_name_owner(record)
        for name, key in get_payload_keys(record).items():
            self._references.append_row((key, seq, call, name))
        if "resource_costs" in record:
            self._resource_costs.add_start(record)
        elif record["type"] == "tenant_deleted":
            self._deletion_seq = seq
        elif record["type"] == "erased":
            for erased_call in (*record["calls"], *record.get("names", ())):
                self._erasure_seqs.set_value(str(erased_call), seq)

    def add_payload(self, key: bytes, content: bytes | None) -> None:
        has_intact_content = None if content is None else is_intact(key, content)
        self._payloads.append_row((key, has_intact_content))
        if content and has_intact_content:
            self._resource_costs.add_intact_payload(key, content)

    def add_exported_payload(self, key: bytes, content: bytes) -> None:
        """A reader of an export sees every line, so an intact copy does not excuse an edited one."""
        if is_intact(key, content):
            self._payloads.append_row((key, True))
            self._resource_costs.add_intact_payload(key, content)
        else:
            self._edited_payloads.append_row((key, False))

    def check_payloads(self) -> PayloadCheckResult:
        """Join the references with the payloads. It may be called again after more of either are added."""
        report, unreferenced_count, erasure_seqs = Report(), 0, self._erasure_seqs
        for references, payload_rows, edited_rows, (charged_calls, requests) in zip(
            self._references.iterate_partitions(),
            self._payloads.iterate_partitions(),
            self._edited_payloads.iterate_partitions(),
            self._resource_costs.iterate_partitions(),
            strict=True,
        ):
            intact_by_key = dict(payload_rows)
            intact_by_key.update(edited_rows)
            for finding in check_resource_costs(charged_calls, requests, intact_by_key):
                report.add_finding(finding)
            unreferenced_keys = set(intact_by_key)
            for key, seq, call, name in references:
                unreferenced_keys.discard(key)
                has_intact_content = intact_by_key.get(key)
                if has_intact_content is None and self._deletion_seq > seq:
                    report.erased_payloads += 1
                    continue
                if erasure_seqs and call and (erasure_seqs[call] or 0) > seq:
                    report.erased_payloads += 1
                    if has_intact_content is None:
                        continue
                    fault, problem = "not erased", "is recorded as erased, but is still there"
                elif has_intact_content:
                    continue
                elif has_intact_content is None:
                    fault, problem = "payload missing", "is gone, and no erasure is recorded"
                else:
                    fault, problem = "payload edited", "does not match its digest"
                report.add_finding(
                    AuditFinding(
                        seq,
                        "payloads",
                        fault,
                        f"its {name} payload {problem}",
                        None if name == "name" else call,
                    )
                )
            unreferenced_count += len(unreferenced_keys)
        return PayloadCheckResult(report, unreferenced_count)
