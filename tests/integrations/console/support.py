"""Chromium arguments, and a substitute for the Faust views process that works on an in-memory log."""

from contextlib import aclosing

import orjson

from gateline.stream.log import Partition
from gateline.stream.topology import load_topology
from gateline.views import snapshot
from gateline.views.tenant import TenantView

CHROMIUM_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
]


async def publish_view(sandbox, lag, *, check_alerts=False):
    view = TenantView(sandbox.tenant)
    for offset, event in enumerate(await sandbox.read_journal()):
        if event["tenant"] == sandbox.tenant:
            view.apply_events([event], offset, event["time"], sandbox.log.get_time_ms())
    if check_alerts:
        view.check_alerts(sandbox.log.get_time_ms())
    async with aclosing(await sandbox.log.open_writer()) as writer:
        await writer.write_records({Partition(f"views.{sandbox.tenant}"): snapshot.build_records(view, lag)})


def list_stage_names():
    return [*load_topology().get_stage_instances(["desk"]), "indexer", "views"]


async def publish_health(deployment, stopped=(), slow=(), age_ms=0):
    states = dict.fromkeys(list_stage_names(), "running") | dict.fromkeys(stopped, "stopped")
    stages = [
        {
            "name": name,
            "state": "slow" if name in slow else state,
            "members": int(state == "running"),
            "lag": int(name in slow),
            "lag_seconds": 40 if name in slow else 0,
        }
        for name, state in states.items()
    ]
    time = deployment.log.get_time_ms() - age_ms
    record = orjson.dumps({"v": 1, "time": time, "stages": stages, "counted_until": time})
    async with aclosing(await deployment.log.open_writer()) as writer:
        await writer.write_records({Partition("health"): [(b"stages", record, ())]})
