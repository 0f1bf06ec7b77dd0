"""Looks up issued grants in the audit log."""

from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

import orjson

from gateline.client.operator.journal_search import read_events
from gateline.core.control import Control
from gateline.core.people import derive_name, is_derived_name
from gateline.core.pseudonyms import is_pseudonym
from gateline.stream import record_batch
from gateline.stream.index import OffsetIndex, get_id_interval, merge_intervals
from gateline.stream.log import Log, Partition, read_to_end
from gateline.stream.position import read_position
from gateline.stream.topology import load_topology

_FIELD_BY_ENDING_EVENT = {
    "grant_revoked": "grant",
    "grant_closed": "grant",
    "agent_revoked": "agent",
    "person_revoked": "person",
    "grant_key_retired": "signer",
}
"""Each of these events ends the earlier grants that have its value in that field."""


@dataclass(frozen=True)
class GrantInfo:
    """An active grant, as the journal describes it. Tokens are never recorded."""

    id: str
    agent: str
    on_behalf_of: str | None
    """The name, or the pseudonym if the name has been erased."""
    capabilities: list[str]
    ceiling: str
    budget: dict[str, str]
    expires: int
    """Milliseconds since the epoch."""
    profile: str | None
    """Set if an issuer made it."""
    parent: str | None
    """The id of the grant that it was delegated from."""


def get_person(control: Control, tenant: str, person: str | None) -> str | None:
    """Return the pseudonym for `person`, which is a name or already a pseudonym."""
    return person if is_pseudonym(person) else control.get_pseudonym(tenant, person and person.casefold())


def list_person_names(person: str, control: Control) -> list[str]:
    """With `[identity]`, `person` may also be the provider's id, from which a sign-in derives the name."""
    if not person or "access" not in control.deployment or is_derived_name(person):
        return [person]
    return list(dict.fromkeys([person, derive_name(person)]))


async def list_active_grants(
    log: Log, control: Control, tenant: str, *, agent: str | None, person: str | None
) -> list[GrantInfo]:
    """Return the grants that have not expired or been ended, oldest first."""
    person_names = [] if person is None else list_person_names(person, control)
    pseudonyms = {get_person(control, tenant, name) for name in person_names}
    now, partition = log.get_time_ms(), control.tenants[tenant]["partition"]
    issued_events: list[tuple[int, dict[str, Any]]] = []
    ending_indexes: dict[tuple[str, str], int] = {}
    index = 0
    async for event in read_events(log, ["grant_issued", "recovered", *_FIELD_BY_ENDING_EVENT], [partition]):
        if event["tenant"] == tenant:
            index += 1
            event["person"] = get_person(control, tenant, event.get("on_behalf_of"))
            if field := _FIELD_BY_ENDING_EVENT.get(event["type"]):
                ending_indexes[field, event[field]] = index
            elif event["type"] == "recovered":
                issued_events.clear()
            elif event["expires"] > now:
                issued_events.append((index, event))
    active_events: dict[str, dict[str, Any]] = {}
    for index, event in issued_events:
        keys = ((field, event.get(field, "")) for field in _FIELD_BY_ENDING_EVENT.values())
        has_ended_parent = "parent" in event and event["parent"] not in active_events
        if not has_ended_parent and all(ending_indexes.get(key, 0) < index for key in keys):
            active_events[event["grant"]] = event
    events = [
        event
        for event in active_events.values()
        if agent in (None, event["agent"]) and (person is None or event["person"] in pseudonyms)
    ]
    names = await _read_names(
        log, tenant, {event["name_payload"] for event in events if "name_payload" in event}
    )
    return [
        GrantInfo(
            event["grant"],
            **{name: event[name] for name in ("agent", "capabilities", "ceiling", "budget", "expires")},
            on_behalf_of=names.get(event.get("name_payload", "")) or event["on_behalf_of"],
            profile=event.get("profile"),
            parent=event.get("parent"),
        )
        for event in events
    ]


async def _read_names(log: Log, tenant: str, keys: set[str]) -> dict[str, str | None]:
    if not keys:
        return {}
    intervals = merge_intervals(get_id_interval(key.partition("/")[0]) for key in keys)
    return {
        key: orjson.loads(record.value)["name"] if record.value else None
        async for batch in OffsetIndex(log, Partition(f"payloads.{tenant}")).read_records(intervals)
        for record in batch
        if (key := (record.key or b"").decode(errors="replace")) in keys
    }


async def is_grant_recorded(log: Log, partition: int, tenant: str, grant_id: str) -> bool:
    """Search the audit chain for `grant_id`, then the journal records that were not yet chained."""
    audit_stage, grant_bytes = load_topology().stages["audit"], grant_id.encode()
    expected = {"type": "grant_issued", "tenant": tenant, "grant": grant_id}.items()
    position = await read_position(log, Partition(audit_stage.state_topic, partition))
    journal_offset = position.offset if position else 0
    chain_index = OffsetIndex(log, Partition(f"audit.{tenant}"))
    async with aclosing(chain_index.read_records([get_id_interval(grant_id)])) as batches:
        async for batch in batches:
            for line in (record.value or b"" for record in batch):
                with suppress(ValueError, AttributeError):
                    if grant_bytes in line and expected <= orjson.loads(line).items():
                        return True
    async with aclosing(read_to_end(log, Partition(audit_stage.input, partition), journal_offset)) as batches:
        async for batch in batches:
            events = (
                event
                for record in batch
                for event in record_batch.iter_valid_messages(record.value, grant_bytes)
            )
            if any(expected <= event.items() for event in events):
                return True
    return False
