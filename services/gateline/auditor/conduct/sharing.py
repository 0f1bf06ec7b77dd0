"""Checks on what calls share: idempotency keys and outputs.

Any record may refer to any earlier key or output, so these checks run as a group-by after the last record.
"""

import sqlite3
from collections.abc import Iterator
from typing import Any

from gateline.auditor.conduct.people import PersonMatcher
from gateline.auditor.conduct.rules import ConductViolation
from gateline.auditor.report import AuditFinding, create_conduct_finding
from gateline.auditor.temporary_storage import PartitionedTable
from gateline.core.call_digests import derive_generation_key
from gateline.stream.clock import MAX_SKEW

_ACQUIRE, _RELEASE, _FINISH, _REUSE = range(4)

type _Operation = tuple[str, int, int, Any, int]
"""The key, a record's `seq`, the kind of operation, the call's id and a time."""


class IdempotencyKeyChecker:
    """A key may start a call again only after the call that held it has released it.

    Each generation is a key of its own, which may start only once the previous one is done and has expired.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._operations = PartitionedTable[_Operation](database, "key_operations")
        self.recovery_seq = 0
        """After the first `recovered` record, a key's previous generation may have run in the gap."""

    def acquire_key(self, key: str, start: dict[str, Any]) -> None:
        self._operations.append_row((key, start["seq"], _ACQUIRE, start.get("call"), 0))

    def release_key(self, key: str, start_seq: int) -> None:
        """Has no effect unless the `started` record at `start_seq` acquired `key` without a conflict."""
        self._operations.append_row((key, start_seq, _RELEASE, None, 0))

    def finish_key(self, key: str, record: dict[str, Any]) -> None:
        self._operations.append_row((key, record["seq"], _FINISH, None, int(record["time"])))

    def reuse_key(self, start: dict[str, Any]) -> None:
        reuse = start["key_reuse"]
        first_key, generation, ttl = f"{reuse['first_key']}", int(reuse["generation"]), int(reuse["ttl"])
        if generation < 1 or ttl < 1 or start["key"] != derive_generation_key(first_key, generation):
            raise ConductViolation("started again", "its key is not the generation that it records")
        previous_key = derive_generation_key(first_key, generation - 1)
        latest_finish_time = int(start["time"]) - ttl + MAX_SKEW
        self._operations.append_row(
            (previous_key, start["seq"], _REUSE, start.get("call"), latest_finish_time)
        )

    def iterate_findings(self) -> Iterator[AuditFinding]:
        for operations in self._operations.iterate_partitions():
            holder_seqs: dict[str, int] = {}
            finish_times: dict[str, int] = {}
            for key, seq, kind, call, time in operations:
                if kind == _ACQUIRE and (holder_seq := holder_seqs.setdefault(key, seq)) != seq:
                    explanation = f"its key started in record {holder_seq}, and was not freed"
                    yield create_conduct_finding(seq, call, "started again", explanation)
                elif kind == _FINISH:
                    finish_times[key] = time
                elif kind == _RELEASE and holder_seqs.get(key) == seq:
                    del holder_seqs[key]
                elif kind == _REUSE and key not in holder_seqs and 0 < self.recovery_seq < seq:
                    pass
                elif kind == _REUSE and finish_times.get(key, time + 1) > time:
                    explanation = "the previous generation of its key was not done, or had not expired"
                    yield create_conduct_finding(seq, call, "started again", explanation)


class OwnerChecker:
    """A call and the retries that get its output must have one owner. A join may precede the start."""

    def __init__(self, database: sqlite3.Connection, people: PersonMatcher) -> None:
        self._people = people
        self._owners = PartitionedTable[tuple[str, Any, Any, int, Any]](database, "owners")

    def add_record(self, record: dict[str, Any]) -> None:
        ref = f"{record.get('of_ref', record['ref'])}"
        self._owners.append_row(
            (ref, record["agent"], record["on_behalf_of"], record["seq"], record.get("call"))
        )

    def iterate_findings(self) -> Iterator[AuditFinding]:
        for rows in self._owners.iterate_partitions():
            first_owners: dict[str, tuple[Any, Any]] = {}
            for ref, agent, on_behalf_of, seq, call in rows:
                first = first_owners.setdefault(ref, owner := (agent, on_behalf_of))
                if first != owner and not (
                    first[0] == agent and self._people.is_same_person(first[1], on_behalf_of)
                ):
                    explanation = "a call's output was shared with another agent or person"
                    yield create_conduct_finding(seq, call, "other owner", explanation)
