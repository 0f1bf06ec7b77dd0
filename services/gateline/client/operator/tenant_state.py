"""Finds one tenant's entries in the stages' state, which tenants share."""

from collections.abc import Iterator
from typing import Any

import orjson

from gateline.core.call_envelope import Outcome
from gateline.stream.log import Log, Partition, read_to_end
from gateline.stream.state import StateStore

_KINDS_BY_TENANT = frozenset(
    {"grant", "tenant", "rate", "recovered", "refusals", "session", "quarantined-labels", "resend", "sign-in"}
    | {"request", "open", "recheck", "closed", "head", "indexed", "block", "retention", "selector"}
    | {"permit", "consent", "rebuild"}
)
"""Their keys are `KIND/TENANT/...`."""
_KINDS_BY_IDENTIFIER = frozenset(
    {"key", "attempt", "output", "lock", "released", "held", "unknown", "reconciling", "reconcile-at"}
    | {"call", "due"}
)
"""Their keys have a ref, or a keyed digest of an idempotency key or a lock."""


class TenantFootprint:
    """The identifiers in a tenant's chain. It omits call ids, since another tenant may reuse one."""

    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self._identifiers: set[str] = set()
        self._unknown_calls: dict[str, str] = {}
        self._offset = 0

    @property
    def unresolved_calls(self) -> list[str]:
        return sorted(self._unknown_calls.values())

    async def read_chain(self, log: Log) -> None:
        async for batch in read_to_end(log, Partition(f"audit.{self.tenant}"), self._offset):
            for record in (orjson.loads(stored.value or b"{}") for stored in batch):
                if ref := record.get("ref"):
                    locks = (lock.partition("/")[2] for lock in record.get("locks", ()))
                    self._identifiers.update(filter(None, (ref, record.get("key"), *locks)))
                    if record["type"] == "finished" and record["outcome"] == Outcome.UNKNOWN:
                        self._unknown_calls[ref] = record["call"]
                    elif record.get("outcome") not in (None, Outcome.UNKNOWN):
                        self._unknown_calls.pop(ref, None)
            self._offset = batch[-1].offset + 1

    def find_changes(self, state: StateStore) -> dict[str, Any]:
        """Return None for each of the tenant's entries, and the new value of each total that has them."""
        changes: dict[str, Any] = dict.fromkeys(key for key in state.list_keys("") if self._owns(key, state))
        requests = [state.get(key) for key in changes if key.startswith("request/")]
        if requests and (counts := state.get("counts")):
            kinds = [request["kind"] for request in requests]
            changes["counts"] = {kind: count - kinds.count(kind) for kind, count in counts.items()}
        return changes

    def _owns(self, key: str, state: StateStore) -> bool:
        name = key.split("/", 2)[2].removeprefix("expiry/") if key.startswith("until/") else key
        kind, *parts = name.split("/")
        if kind in _KINDS_BY_TENANT:
            return parts[:1] == [self.tenant]
        if kind in _KINDS_BY_IDENTIFIER and not self._identifiers.isdisjoint(parts):
            return True
        return not self._identifiers.isdisjoint(_iterate_references(kind, name, state))


def _iterate_references(kind: str, key: str, state: StateStore) -> Iterator[str]:
    if kind in ("key", "failed", "alias", "read") and (value := state.get(key)):
        match kind:
            case "key":
                yield value.get("ref") or ""
            case "failed":
                yield (value.get("output") or "").rpartition("/")[2]
            case "alias":
                yield value[0]
            case _:
                yield value


def count_open_entries(state: StateStore, tenant: str) -> int:
    """Count the tenant's calls, or queued groups of them, that will end without a person's verdict."""
    envelope_keys = (
        key for kind in ("dispatched", "running", "pending") for key in state.list_keys(f"{kind}/")
    )
    return (
        sum(state.get(key)["envelope"]["tenant"] == tenant for key in envelope_keys)
        + sum(key.endswith(f"/{tenant}") for key in state.list_keys("queue/"))
        + len(state.list_keys(f"open/{tenant}/approval/"))
    )
