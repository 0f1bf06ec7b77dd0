"""Checks each cost that depends on a resource against the resource in the call's request payload."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import orjson

from gateline.auditor.report import MALFORMED_RECORD_ERRORS, AuditFinding, create_conduct_finding
from gateline.auditor.temporary_storage import PartitionedTable
from gateline.core.codes import Refusal
from gateline.core.payloads import format_payload_key
from gateline.core.resources import compute_costs

type _ChargedCall = tuple[bytes, int, str, bytes]
"""The key of a call's request, its start's `seq`, its id, and that record's `cost` and `resource_costs`."""


class ResourceCostChecker:
    """Its tables are partitioned by payload key, as those of `PayloadChecker` are."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._calls = PartitionedTable[_ChargedCall](database, "resource_costs")
        self._requests = PartitionedTable[tuple[bytes, bytes]](database, "resource_requests")

    def add_start(self, start: dict[str, Any]) -> None:
        key, costs = (
            format_payload_key(start["call"], start["digest"]),
            [start["cost"], start["resource_costs"]],
        )
        self._calls.append_row((key, start["seq"], f"{start['call']}", orjson.dumps(costs)))

    def add_intact_payload(self, key: bytes, content: bytes) -> None:
        if b'"resource":' in content:
            self._requests.append_row((key, content))

    def iterate_partitions(self) -> Iterator[tuple[list[_ChargedCall], dict[bytes, bytes]]]:
        for calls, requests in zip(
            self._calls.iterate_partitions(), self._requests.iterate_partitions(), strict=True
        ):
            yield list(calls), dict(requests)


def check_resource_costs(
    calls: list[_ChargedCall], requests: dict[bytes, bytes], intact_by_key: Mapping[bytes, bool | None]
) -> Iterator[AuditFinding]:
    """A call whose request is erased, missing or edited is skipped."""
    for key, seq, call_id, costs in calls:
        if intact_by_key.get(key) and not _is_resource_cost(requests.get(key, b"{}"), *orjson.loads(costs)):
            explanation = "its cost is not the one that its resource sets"
            yield create_conduct_finding(seq, call_id, "wrong cost", explanation)


def _is_resource_cost(request: bytes, cost: Any, resource_costs: Any) -> bool:
    with suppress(Refusal, *MALFORMED_RECORD_ERRORS):
        expected = compute_costs(resource_costs, {}, {}, orjson.loads(request)["resource"] or {})
        return all(cost[meter] == expected[meter] for meter in resource_costs)
    return False
