"""Stores runs on `runs.<tenant>`.

An event's metadata (ids, codes and counts) is one record with the key `RUN/NUMBER`. Its content is a second
record, `RUN/NUMBER/content`, so erasure can remove the content and keep the metadata.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

import orjson

from gateline.agent import erasure_labels, tracing
from gateline.agent.limits import Stop, to_json_amounts
from gateline.agent.run import Json, Run
from gateline.agent.run_events import RunEvent
from gateline.agent.timestamps import Timestamp, to_epoch_ms
from gateline.client.encoding import encode_json
from gateline.client.gateway import Gateway
from gateline.core import times
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.errors import ConfigError, NotFoundError, UnavailableError, WriterExpiredError
from gateline.core.limits import scale_size_limit
from gateline.core.topic_limits import get_max_record_bytes
from gateline.stream.index import MAX_TIME, OffsetIndex, get_id_interval
from gateline.stream.log import LogWriter, OutgoingRecord, Partition, read_to_end

_CONTENT_SUFFIX = b"/content"
_MAX_CONTENT_BYTES = 20 * 2**20


class RunInterrupted(UnavailableError):
    """This process can no longer write the run, so it has stopped driving it."""

    def __init__(self, run_id: str) -> None:
        super().__init__(f"run {run_id} has been resumed elsewhere, or the log cannot be written")
        self.run_id = run_id


@dataclass(frozen=True)
class RunSummary:
    id: str
    trace_id: str
    updated: datetime
    stop: Stop | None
    waiting_for: str | None
    usage: Json


async def load_run(gateway: Gateway, reference: str) -> Run:
    """Load the run whose id or trace id is `reference`, without fencing its driver."""
    store = RunStore(gateway, reference)
    await store.load_events()
    return store.run


async def list_runs(gateway: Gateway, since: Timestamp | None = None) -> list[RunSummary]:
    """List the tenant's runs, oldest first. With `since`, list only those with an event since then."""
    log, topic = gateway.log, _get_runs_partition(gateway)
    min_time = to_epoch_ms(since, "since") if since else 0
    start_offset = (
        (await OffsetIndex(log, topic).find_ranges([(min_time, MAX_TIME)]))[0].start if since else None
    )
    latest_events: dict[bytes, bytes] = {}
    async for records in read_to_end(log, topic, start_offset):
        for record in records:
            if record.key and record.value and not record.key.endswith(_CONTENT_SUFFIX):
                latest_events[record.key.partition(b"/")[0]] = record.value
    return [
        RunSummary(
            event["run"],
            tracing.to_trace_id(event["run"]),
            datetime.fromisoformat(event["time"]),
            event.get("stop") and Stop(event["stop"]),
            event.get("waiting_for"),
            event["usage"],
        )
        for event in (orjson.loads(latest_events[run_id]) for run_id in sorted(latest_events))
        if times.from_text(event["time"]) >= min_time
    ]


class RunStore:
    """Reads and writes one run's events. Only the store that claimed the run last can append."""

    def __init__(self, gateway: Gateway, reference: str) -> None:
        self.run = Run(tracing.to_run_id(reference))
        self._id_interval = get_id_interval(self.run.id)
        self._gateway, self._log, self._topic = gateway, gateway.log, _get_runs_partition(gateway)
        max_record_bytes = get_max_record_bytes(gateway.credential.kafka.topic_limits)
        self._max_content_bytes = scale_size_limit(_MAX_CONTENT_BYTES, max_record_bytes)
        self._key_prefix = f"{self.run.id}/".encode()
        self._writer: LogWriter | None = None
        self._staged_records: list[OutgoingRecord] = []
        self._plan_record: tuple[bytes, bytes] | None = None
        self._next_offset: int | None = None

    async def claim_run(self) -> Self:
        """Fence the run's previous driver. Call it before `load_events`, so no event is added in between."""
        self._writer = await self._log.open_writer(f"{self._topic.topic}.{self.run.id}")
        return self

    async def aclose(self) -> None:
        if self._writer:
            await self._writer.aclose()

    async def load_events(self) -> None:
        records = await self._read_new_records()
        number = 0
        while value := records.get(key := self._build_key(number)):
            event, content = orjson.loads(value), records.get(key + _CONTENT_SUFFIX)
            if event["v"] != FORMAT_VERSION:
                raise ConfigError(f"run {self.run.id} was written by a newer Gateline")
            self._apply_event(event, content)
            number += 1
        if not number:
            raise NotFoundError(f"there is no run {self.run.id}")

    async def has_new_tombstone(self) -> bool:
        return None in (await self._read_new_records()).values()

    def buffer_event(
        self, event_type: str, fields: Json, content: Json | None = None, call_ids: Iterable[str] = ()
    ) -> None:
        """Apply an event to the run and buffer its records. `commit_events` makes them durable."""
        run, encoded_content = (
            self.run,
            None if content is None else _encode_content(content, self._max_content_bytes),
        )
        event = {
            "v": FORMAT_VERSION,
            "run": run.id,
            "number": run.event_count,
            "type": event_type,
            "time": times.to_text(self._log.get_time_ms()),
            "usage": to_json_amounts(run.usage),
            "content": encoded_content is not None,
            **fields,
        }
        key, value = self._build_key(run.event_count), orjson.dumps(event)
        # Apply the serialized form, so that this process has exactly the state that a resume would load.
        self._apply_event(orjson.loads(value), encoded_content)
        self._staged_records.append((key, value, ()))
        if encoded_content is not None:
            self._staged_records.append(
                (key + _CONTENT_SUFFIX, encoded_content, erasure_labels.build_headers(run.subjects, call_ids))
            )

    def rewrite_plan_headers(self) -> None:
        """Buffer the step's plan record again, with headers for all of its current subjects and call ids."""
        assert self._plan_record, "an action comes from a plan"
        actions = self.run.steps[-1].actions
        call_ids = {
            *(action.id for action in actions),
            *(attempt.id for action in actions for attempt in action.attempts),
        }
        self._staged_records.append(
            (*self._plan_record, erasure_labels.build_headers(self.run.subjects, sorted(call_ids)))
        )

    async def commit_events(self) -> None:
        records, self._staged_records = self._staged_records, []
        try:
            if records:
                await self._write_records(records)
        except UnavailableError as error:
            raise RunInterrupted(self.run.id) from error

    async def _write_records(self, records: list[OutgoingRecord]) -> None:
        assert self._writer, "claim the run first"
        try:
            await self._writer.write_records({self._topic: records})
        except WriterExpiredError:
            event_count = self.run.event_count - sum(
                not (key or b"").endswith(_CONTENT_SUFFIX) for key, _, _ in records
            )
            # Check before the claim to avoid fencing a newer driver, and after it in case one just wrote.
            await self._check_event_count(event_count)
            await self.aclose()
            await self.claim_run()
            await self._check_event_count(event_count)
            await self._writer.write_records({self._topic: records})

    async def _check_event_count(self, expected: int) -> None:
        if expected and (await load_run(self._gateway, self.run.id)).event_count != expected:
            raise UnavailableError("another driver has added events to the run")

    async def commit_stop(
        self, stop: Stop, waiting_for: str | None = None, detail: str | None = None, cause: str | None = None
    ) -> None:
        """Commit a `stopped` event. `detail` is never erased, so it must not quote the run's content."""
        fields = {"stop": stop, "waiting_for": waiting_for, "detail": detail}
        # `cause` can quote any call of the run, so erasing any of them erases it.
        call_ids = (attempt.id for action in self.run.actions for attempt in action.attempts)
        self.buffer_event("stopped", fields, {"cause": cause} if cause else None, call_ids)
        await self.commit_events()

    def _apply_event(self, event: RunEvent, content: bytes | None) -> None:
        self.run.apply_event(event, json.loads(content) if content else None)
        if event["type"] == "planned" and content:
            self._plan_record = self._build_key(event["number"]) + _CONTENT_SUFFIX, content

    def _build_key(self, number: int) -> bytes:
        return b"%b%d" % (self._key_prefix, number)

    async def _read_new_records(self) -> dict[bytes, bytes | None]:
        """Return the latest value of each of this run's keys, among the records not yet read."""
        index = OffsetIndex(self._log, self._topic)
        if self._next_offset is None:
            ranges = await index.find_ranges([self._id_interval])
        else:
            ranges = [range(self._next_offset, *await self._log.fetch_end_offsets([self._topic]))]
        values_by_key: dict[bytes, bytes | None] = {}
        async for records in index.read_ranges(ranges):
            values_by_key.update(
                (record.key, record.value)
                for record in records
                if record.key and record.key.startswith(self._key_prefix)
            )
        self._next_offset = ranges[-1].stop
        return values_by_key


def _get_runs_partition(gateway: Gateway) -> Partition:
    return Partition(f"runs.{gateway.tenant}")


def _encode_content(content: Any, max_bytes: int) -> bytes:
    # Not orjson: a model's NaN or oversized integer must reach the gates unchanged, to be refused there.
    try:
        encoded = encode_json(content).encode(errors="surrogatepass")
    except (TypeError, ValueError, RecursionError) as error:
        raise ConfigError(f"a run's content must be JSON-serializable: {error}") from None
    if len(encoded) > max_bytes:
        raise ConfigError(f"a run event's content is {len(encoded):,} bytes; the limit is {max_bytes:,}")
    return encoded
