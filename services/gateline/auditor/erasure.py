"""Requests erasures and reads their status. The erasure stage carries them out."""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any

import orjson

from gateline.auditor.call_history import read_call_history
from gateline.auditor.journal import CHAIN_TIMEOUT
from gateline.auditor.topics import TenantTopics
from gateline.client.operator.change import ControlChange
from gateline.client.operator.grants import list_person_names
from gateline.client.operator.oauth import erase_connections
from gateline.client.operator.session import OperatorSession
from gateline.core import ids, times
from gateline.core.erasure import (
    ERASURES_TOPIC,
    ErasureRequest,
    ErasureStatus,
    SelectorKind,
    create_status,
    format_status_key,
)
from gateline.core.errors import ConfigError, NotFoundError
from gateline.stream.index import OffsetIndex, get_id_interval
from gateline.stream.log import Log, Partition, read_to_end

RECORD_TIMEOUT = 60.0
"""How many seconds `erase` waits for the erasure stage before it returns the erasure as pending."""
_STATUS_PARTITION = Partition(ERASURES_TOPIC)


async def erase(
    operator: OperatorSession,
    tenant: str,
    *,
    calls: Iterable[str] | str = (),
    subject: Sequence[str] | str | None = None,
    on_behalf_of: Sequence[str] | str | None = None,
    session: Sequence[str] | str | None = None,
    wait: bool = False,
    progress: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Erase the content of `calls`, and of every call that has `subject`, `on_behalf_of` or `session`.

    Returns once no interface returns the content of those that have ended, or with `wait` once the bytes are
    gone. The request is durable, so the erasure continues if this is cancelled. `progress` receives the
    status once the request is stored, and again whenever its `open_calls` or `due` changes.
    """
    selectors = _build_selectors(calls, subject, on_behalf_of, session)
    control, log, topics = await operator.read_control(), operator.log, TenantTopics(operator.log, tenant)
    if tenant not in control.tenants:
        raise NotFoundError(f"there is no tenant {tenant!r}")
    if people := selectors.get("person"):
        selectors["person"] = sorted({name for item in people for name in list_person_names(item, control)})
    if not await log.fetch_partition_count(ERASURES_TOPIC):
        raise ConfigError(f"topic {ERASURES_TOPIC} is missing: run `gateline apply`")
    for call_id in selectors.get("call", ()):
        await _require_call(topics, call_id)
    proposals = [Partition("proposals", number) for number in range(control.deployment["partitions"])]
    chain_end, status_end, *proposal_offsets = await log.fetch_end_offsets(
        [topics.chain, _STATUS_PARTITION, *proposals]
    )

    def write_request(change: ControlChange) -> ErasureStatus:
        assert change.actor is not None
        erasure_id, generation = ids.generate_id(change.now), change.control.generation
        request = ErasureRequest(
            erasure_id, tenant, change.now, change.actor, selectors, proposal_offsets, generation
        )
        status = create_status(request)
        change.send_to_stage("erasure", tenant, request)
        erase_connections(change, tenant, selectors.get("person", ()))
        change.publish_json(ERASURES_TOPIC, format_status_key(status), status)
        return status

    status = await operator.commit_change(write_request)
    with suppress(TimeoutError):
        async with asyncio.timeout(None if wait else RECORD_TIMEOUT):
            await _follow_status(log, status, status_end, wait, progress or (lambda _: None))
    if has_no_matches(status):
        criteria = " or ".join(f"{kind} {value!r}" for kind, values in selectors.items() for value in values)
        raise NotFoundError(f"tenant {tenant!r} has no content for {criteria}, so nothing was erased")
    erased_ids, is_in_chain = await _read_erased_calls(topics, chain_end, status)
    return _format_status(status) | {"calls": erased_ids, "in_chain": is_in_chain}


async def list_erasures(operator: OperatorSession, tenant: str | None = None) -> list[dict[str, Any]]:
    """Return the status of each erasure that was requested, for `tenant` or for all, oldest first."""
    statuses: dict[bytes | None, ErasureStatus] = {}
    if await operator.log.fetch_partition_count(ERASURES_TOPIC):
        async for records in read_to_end(operator.log, _STATUS_PARTITION):
            statuses.update((record.key, orjson.loads(record.value)) for record in records if record.value)
    selected = [status for status in statuses.values() if tenant in (None, status["tenant"])]
    if tenant is not None and not selected:
        control = await operator.read_control()
        if tenant not in control.tenants and tenant not in control.deleted_tenants:
            raise NotFoundError(f"there is no tenant {tenant!r}")
    return [_format_status(status) for status in sorted(selected, key=lambda status: status["erasure"])]


def has_no_matches(status: Mapping[str, Any]) -> bool:
    """Whether the erasure stage has searched, and the selectors matched no call and no other content."""
    return (
        status["by"] != "tenant" and status["is_recorded"] and not (status["call_count"] or status["removed"])
    )


def _build_selectors(
    calls: Iterable[str] | str,
    subject: Sequence[str] | str | None,
    on_behalf_of: Sequence[str] | str | None,
    session: Sequence[str] | str | None,
) -> dict[SelectorKind, list[str]]:
    options: list[tuple[SelectorKind, str, Sequence[str] | str | None]] = [
        ("subject", "subject", subject),
        ("person", "on_behalf_of", on_behalf_of),
        ("session", "session", session),
    ]
    selectors: dict[SelectorKind, list[str]] = {}
    for kind, parameter, values in options:
        if values is None:
            continue
        for value in values if isinstance(values, list | tuple) else [values]:
            if not (isinstance(value, str) and value):
                raise ConfigError(f"`{parameter}` must be a non-empty string, not {value!r:.100}")
            selectors.setdefault(kind, []).append(value)
    if call_ids := sorted({calls} if isinstance(calls, str) else set(calls)):
        selectors["call"] = call_ids
    if not selectors:
        raise ConfigError("nothing to erase: specify call ids, a subject, a person or a session")
    return selectors


async def _require_call(topics: TenantTopics, call_id: str) -> None:
    """A run's id is accepted too."""
    with suppress(NotFoundError):
        if ids.is_id(call_id) and await read_call_history(topics, call_id, content=False):
            return
    runs = OffsetIndex(topics.log, Partition(f"runs.{topics.tenant}"))
    async with aclosing(
        runs.read_records([get_id_interval(call_id)] if ids.is_id(call_id) else [])
    ) as batches:
        async for batch in batches:
            if any(record.key == f"{call_id}/0".encode() for record in batch):
                return
    raise NotFoundError(f"tenant {topics.tenant!r} has no call {call_id} on record, so nothing was erased")


async def _follow_status(
    log: Log, status: ErasureStatus, offset: int, wait: bool, progress: Callable[[dict[str, Any]], None]
) -> None:
    """Update `status` from the records after `offset`, until it is recorded, or with `wait` completed."""

    def is_done() -> bool:
        return (status["completed"] is not None or has_no_matches(status)) if wait else status["is_recorded"]

    key = format_status_key(status).encode()
    progress(_format_status(status))
    async with aclosing(await log.open_reader(_STATUS_PARTITION, offset)) as reader:
        while not is_done():
            for record in await reader.poll_records(5):
                if record.key == key and record.value:
                    previous = status["open_calls"], status["due"]
                    status.update(orjson.loads(record.value))
                    if (status["open_calls"], status["due"]) != previous and not is_done():
                        progress(_format_status(status))


async def _read_erased_calls(
    topics: TenantTopics, offset: int, status: ErasureStatus
) -> tuple[list[str], bool]:
    """Wait for the `erased` records, so that a later export accounts for the missing payloads.

    Returns their calls, and whether they arrived.
    """
    erased_ids: set[str] = set()
    record_count, erasure_id = 0, status["erasure"].encode()
    async with aclosing(await topics.log.open_reader(topics.chain, offset)) as reader:
        with suppress(TimeoutError):
            async with asyncio.timeout(CHAIN_TIMEOUT):
                while record_count < status["record_count"]:
                    for line in (record.value or b"" for record in await reader.poll_records(1)):
                        if erasure_id in line and (event := orjson.loads(line))["type"] == "erased":
                            erased_ids.update(event["calls"])
                            record_count += 1
    return sorted(erased_ids), status["is_recorded"] and record_count >= status["record_count"]


def _format_status(status: ErasureStatus) -> dict[str, Any]:
    instants = {"requested": status["requested"], "due": status["due"], "completed": status["completed"]}
    return {**status, **{name: time and times.to_text(time) for name, time in instants.items()}}
