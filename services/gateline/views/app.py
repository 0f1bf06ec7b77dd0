"""The Faust app: one agent aggregates the journal into views, and timers publish and save them."""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

import orjson

from gateline.core.contracts import FORMAT_VERSION
from gateline.core.errors import GatelineError, UnavailableError
from gateline.core.recovery import get_original_time
from gateline.core.reservations import RESERVATIONS_TOPIC
from gateline.core.stage_health import HEALTH_INTERVAL_SECONDS, HEALTH_TOPIC, HealthRecord, StageHealth
from gateline.stream.kafka.groups import GroupInspector
from gateline.stream.kafka.health import list_toolsets, measure_stage_health
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.log import LogWriter, Partition
from gateline.stream.topology import INDEXER, VIEWS, load_topology
from gateline.views import snapshot
from gateline.views.driver import make_app
from gateline.views.metrics import register_view_metrics
from gateline.views.notification_config import NotificationConfig
from gateline.views.store import POSITION_ROW, RowEntry, ViewStore
from gateline.views.tenant import SUMMARY_ROW, TenantView, group_events_by_tenant

logger = logging.getLogger("gateline.views")

_CLEANUP_INTERVAL = 5
_MAX_PUBLISH_CPU_FRACTION = 0.03
"""The fraction of one core to spend on snapshots. With many active tenants, they are published less often."""


@dataclass
class _PartitionState:
    """The in-memory state for one journal partition."""

    views: dict[str, TenantView]
    position: int
    saved_position: int
    deleted_tenants: set[str] = field(default_factory=set)
    """Those whose rows are still stored."""


class ViewsApp:
    def __init__(
        self,
        log: KafkaLog,
        partition_count: int,
        cache_directory: Path,
        notification_config: NotificationConfig,
        *,
        rebuild: bool = False,
    ) -> None:
        self.ready = asyncio.Event()
        self._log, self._notification_config, self._rebuild = log, notification_config, rebuild
        self._notifier = notification_config.notifier
        self._partition_count, settings = partition_count, log.settings
        self._partition_states: dict[int, _PartitionState] = {}
        self._lag: Mapping[str, int] = {}
        self._stage_health: list[StageHealth] = []
        self._reservations: dict[int, dict[str, dict[tuple[str, str], Decimal]]] = {}
        """By partition and tenant."""
        self._stale_tenants: set[str] = set()
        self._is_catching_up, self._counted_until = False, 0
        self._lock, self._changed = asyncio.Lock(), asyncio.Event()
        source_topic = settings.prefix + load_topology().views.input
        self._app = app = make_app(
            settings, cache_directory, partition_count, source_topic, self._load_partitions
        )
        self._store = ViewStore(app, settings.prefix)
        app.agent(app.topic(source_topic, value_serializer="raw", acks=False), name="fold")(
            self._consume_journal
        )
        app.on_partitions_revoked.connect(self._on_partitions_revoked)
        app.on_rebalance_complete.connect(self._on_rebalance_complete)

    async def run_forever(self) -> None:
        """Run until cancelled. After any failure the process must exit and restart from the saved state."""
        register_view_metrics(lambda: self._stage_health, lambda: [*self._iter_views()])
        async with aclosing(self._log), aclosing(await self._log.open_writer()) as writer:
            coroutines = [
                self._run_faust(),
                self._publish_snapshots(writer),
                self._run_periodic_cleanup(),
                self._watch_health(),
                self._follow_reservations(),
                self._deliver_notifications(),
            ]
            tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()

    async def check_readiness(self) -> None:
        await self._log.fetch_end_offsets([Partition(load_topology().views.input)])
        if self._app.rebalancing or not self.ready.is_set():
            raise UnavailableError("the views are joining their consumer group or restoring their tables")

    async def _run_faust(self) -> None:
        await self._app.start()
        while not self._app.should_stop:
            await asyncio.sleep(_CLEANUP_INTERVAL)
        raise UnavailableError(f"Faust has stopped: {self._app.crash_reason!r}")

    async def _load_partitions(self, partitions: set[int]) -> Mapping[int, int]:
        async with self._lock:
            for partition in partitions - self._partition_states.keys():
                if self._rebuild:
                    await self._store.erase_partition(partition)
                views, position = self._store.load_partition(partition)
                self._partition_states[partition] = _PartitionState(views, position, position)
                self._stale_tenants.update(views)
            self._rebuild, self._is_catching_up = False, True
            self._changed.set()
            self.ready.set()
            return {partition: self._partition_states[partition].position for partition in partitions}

    async def _on_partitions_revoked(self, *sender: Any, **signal: Any) -> None:
        async with self._lock:
            self._partition_states = {}

    async def _on_rebalance_complete(self, *sender: Any, **signal: Any) -> None:
        if not self._app.consumer.assignment():  # Faust loads no positions for a standby.
            self.ready.set()

    async def _consume_journal(self, stream: Any) -> None:
        async for event in stream.events():
            async with self._lock:
                try:
                    self._apply_record(event.message)
                except Exception as error:
                    # Faust would restart the agent and skip the record.
                    self._partition_states = {}
                    await self._app.crash(error)

    def _apply_record(self, record: Any) -> None:
        partition_state = self._partition_states.get(record.partition)
        if partition_state is None or record.offset < partition_state.position:
            return
        append_time, now = round(record.timestamp * 1000), self._log.get_time_ms()
        append_time = get_original_time(record.headers or (), append_time)
        for tenant, events in group_events_by_tenant(record.value).items():
            if tenant not in partition_state.views:
                partition_state.views[tenant] = TenantView(tenant)
            view = partition_state.views[tenant]
            view.announces_calls = self._notifier.has_call_receivers(tenant)
            view.apply_events(events, record.offset, append_time, now)
            if any(event.get("type") == "tenant_deleted" for event in events):
                del partition_state.views[tenant]
                partition_state.deleted_tenants.add(tenant)
        partition_state.position = record.offset + 1
        self._counted_until = append_time
        self._is_catching_up |= now - append_time > _CLEANUP_INTERVAL * 1000
        self._changed.set()

    async def _publish_snapshots(self, writer: LogWriter) -> None:
        while await self._changed.wait():
            async with self._lock:
                self._changed.clear()
                start_time = time.thread_time()
                records, entries = self._collect_changes()
                cpu_seconds = time.thread_time() - start_time
                # Publish before saving: a crash in between repeats an alert under its key, and loses none.
                missing_topics = await writer.find_missing_topics(set(records))
                await writer.write_records(
                    {
                        Partition(t): topic_records
                        for t, topic_records in records.items()
                        if t not in missing_topics
                    }
                )
                await self._store.save_entries(entries)
            await asyncio.sleep(max(1, cpu_seconds / _MAX_PUBLISH_CPU_FRACTION))

    def _collect_changes(self) -> tuple[dict[str, Any], list[RowEntry]]:
        records, entries = {}, []
        for partition, partition_state in self._partition_states.items():
            for tenant, view in partition_state.views.items():
                if SUMMARY_ROW in view.changed_rows:
                    view.evict_expired(self._log.get_time_ms())
                if view.changed_rows or tenant in self._stale_tenants:
                    records[load_topology().views.output.format(tenant=tenant)] = snapshot.build_records(
                        view, self._lag, self._reservations.get(partition, {}).get(tenant)
                    )
                    entries += [
                        (partition, tenant, row, view.serialize_row(row)) for row in view.changed_rows
                    ]
                    view.changed_rows.clear()
            if partition_state.deleted_tenants:
                entries += self._store.list_deletions(partition, partition_state.deleted_tenants)
                partition_state.deleted_tenants = set()
            if partition_state.saved_position != partition_state.position:
                entries.append((partition, "", POSITION_ROW, {"offset": partition_state.position}))
                partition_state.saved_position = partition_state.position
        self._stale_tenants = set()
        return records, entries

    async def _run_periodic_cleanup(self) -> None:
        while True:
            await asyncio.sleep(_CLEANUP_INTERVAL)
            async with self._lock:
                for view in self._iter_views():
                    view.evict_expired(self._log.get_time_ms())
                    # While catching up, a call that appears parked may already have a verdict.
                    if not self._is_catching_up:
                        view.check_alerts(self._log.get_time_ms())
                    if view.changed_rows:
                        self._changed.set()
                if self._partition_states and not self._is_catching_up:
                    self._counted_until = self._log.get_time_ms() - _CLEANUP_INTERVAL * 1000
                self._is_catching_up = False

    async def _follow_reservations(self) -> None:
        while True:
            try:
                async with aclosing(await self._log.open_reader(Partition(RESERVATIONS_TOPIC))) as reader:
                    while True:
                        for key, value in {r.key: r.value for r in await reader.poll_records(10)}.items():
                            self._set_reservations(int(key or b""), orjson.loads(value or b"")["reserved"])
            except GatelineError as error:
                logger.warning("the caps' reservations could not be read: %s", error)
                await asyncio.sleep(HEALTH_INTERVAL_SECONDS)

    def _set_reservations(self, partition: int, reserved: Mapping[str, str]) -> None:
        by_tenant: dict[str, dict[tuple[str, str], Decimal]] = {}
        for key, amount in reserved.items():
            tenant, meter, account = key.split("/", 2)
            by_tenant.setdefault(tenant, {})[meter, account] = Decimal(amount)
        self._stale_tenants.update(by_tenant, self._reservations.get(partition, ()))
        self._reservations[partition] = by_tenant
        self._changed.set()

    async def _watch_health(self) -> None:
        await self.ready.wait()
        while True:
            partition_counts: dict[str, int] = {}
            try:
                async with aclosing(GroupInspector(self._log.settings)) as inspector:
                    partition_counts = await inspector.fetch_partition_counts()
                stages = await measure_stage_health(self._log, list_toolsets(partition_counts))
                await self._publish_health(stages)
            except GatelineError as error:
                logger.warning("the stages' health could not be measured: %s", error)
                stages = []
            self._stage_health = stages
            lag = {s["name"]: round(s["lag_seconds"]) for s in stages if s["name"] not in (INDEXER, VIEWS)}
            if lag != self._lag:
                self._lag = lag
                self._stale_tenants.update(view.tenant for view in self._iter_views())
                self._changed.set()
            if (count := partition_counts.get(load_topology().views.input, 0)) > self._partition_count:
                raise UnavailableError(
                    f"the journal grew from {self._partition_count} to {count} partitions: restart the views"
                )
            await asyncio.sleep(HEALTH_INTERVAL_SECONDS)

    async def _publish_health(self, stages: list[StageHealth]) -> None:
        if self._partition_states:
            record = HealthRecord(
                v=FORMAT_VERSION,
                time=self._log.get_time_ms(),
                stages=stages,
                counted_until=self._counted_until,
            )
            async with aclosing(await self._log.open_writer()) as writer:
                await writer.write_records({Partition(HEALTH_TOPIC): [(b"stages", orjson.dumps(record), ())]})

    async def _deliver_notifications(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._notification_config.reload_config()
            outboxes = [(view.tenant, view.outbox) for view in self._iter_views()]
            for task in self._notifier.start_deliveries(
                outboxes, self._log.get_time_ms(), self._log.get_monotonic_ms()
            ):
                task.add_done_callback(lambda _: self._changed.set())

    def _iter_views(self) -> Iterator[TenantView]:
        return (
            view
            for partition_state in self._partition_states.values()
            for view in partition_state.views.values()
        )
