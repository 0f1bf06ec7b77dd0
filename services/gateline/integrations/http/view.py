"""Caches what the views stage has published: a tenant's snapshot and alerts, and the stages' health."""

import asyncio
from typing import Any

import orjson

from gateline.client.session import TenantSession
from gateline.core.stage_health import HEALTH_TOPIC, HealthRecord
from gateline.integrations.http.callers import Caller
from gateline.stream.log import Partition, read_last_record, read_to_end
from gateline.stream.topology import load_topology
from gateline.views.alert_tracker import upgrade_alert
from gateline.views.records import TenantAlert
from gateline.views.snapshot import get_alert_order

_ALERT_RETENTION_MS = 7 * 86_400_000


class _ViewCache:
    def __init__(self) -> None:
        self.snapshot: dict[str, Any] | None = None
        self.alerts: dict[str, TenantAlert] = {}
        self.snapshot_end_offset = self.alerts_end_offset = 0
        self.lock = asyncio.Lock()


async def get_latest_snapshot(caller: Caller) -> dict[str, Any] | None:
    """Returns the tenant's latest snapshot, or None if the views have not published one."""
    log, cache = (await caller.get_client(TenantSession)).log, caller.get_or_create(_ViewCache)
    (end,) = await log.fetch_end_offsets([topic := _get_view_partition(caller)])
    if (
        end != cache.snapshot_end_offset
        and (record := await read_last_record(log, topic))
        and record.key == b"snapshot"
    ):
        cache.snapshot_end_offset, cache.snapshot = end, orjson.loads(record.value or b"")
    return cache.snapshot


async def list_alerts(caller: Caller) -> list[TenantAlert]:
    """Returns the firing alerts and then those that cleared in the last week, each newest first."""
    log, cache = (await caller.get_client(TenantSession)).log, caller.get_or_create(_ViewCache)
    async with cache.lock:
        async for records in read_to_end(log, _get_view_partition(caller), cache.alerts_end_offset or None):
            for record in records:
                if record.value and (record.key or b"").startswith(b"alert/"):
                    alert = upgrade_alert(orjson.loads(record.value))
                    del alert["v"]
                    cache.alerts[alert["id"]] = alert
            cache.alerts_end_offset = records[-1].offset + 1
        now = log.get_time_ms()
        cache.alerts = {
            alert_id: alert
            for alert_id, alert in cache.alerts.items()
            if (alert["cleared"] or now) + _ALERT_RETENTION_MS > now
        }
    # An alert can fire for longer than the topic keeps its record.
    snapshot = await get_latest_snapshot(caller)
    alerts = {alert["id"]: upgrade_alert(alert) for alert in (snapshot["alerts"] if snapshot else ())}
    return sorted((alerts | cache.alerts).values(), key=get_alert_order, reverse=True)


async def read_health(caller: Caller) -> HealthRecord | None:
    record = await read_last_record((await caller.get_client(TenantSession)).log, Partition(HEALTH_TOPIC))
    health: HealthRecord | None = orjson.loads(record.value) if record and record.value else None
    return health


def _get_view_partition(caller: Caller) -> Partition:
    return Partition(load_topology().views.output.format(tenant=caller.tenant))
