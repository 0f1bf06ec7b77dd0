"""Routes for the health check, and for per-tenant metrics and view snapshots."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal, TypedDict, override

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gateline.client.session import TenantSession
from gateline.core import times
from gateline.core.errors import CredentialError, NotFoundError, UnavailableError
from gateline.core.stage_health import HEALTH_INTERVAL_SECONDS
from gateline.integrations.http import json_io
from gateline.integrations.http.callers import AnyRoleCaller, ApproverOrAuditorCaller
from gateline.integrations.http.person_names import insert_names
from gateline.integrations.http.stage_probe import get_stage_probe
from gateline.integrations.http.view import get_latest_snapshot, list_alerts, read_health
from gateline.stream.topology import VIEWS
from gateline.views.records import TenantAlert

router = APIRouter(tags=["monitoring"])

_STALE_AFTER_MS = 3 * HEALTH_INTERVAL_SECONDS * 1000


class StageStatus(TypedDict):
    name: str
    state: Literal["running", "slow", "stopped", "unknown"]
    members: int | None
    lag: int | None
    lag_seconds: float | None


class PipelineStatus(TypedDict):
    measured: str | None
    is_stale: bool
    """Neither the views nor this server can measure, so the other stages' states are unknown."""
    is_view_stale: bool
    """The snapshot and the alerts may lack calls that are over 30 seconds old."""
    stages: list[StageStatus]


class AlertPage(TypedDict):
    total: int
    firing: int
    alerts: list[TenantAlert]


class RequestMetrics:
    """One tenant's request metrics. Each tenant has a separate registry, which isolates its metrics."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.duration_histogram = Histogram(
            "gateline_http_request_seconds",
            "Duration of HTTP requests to this server.",
            ["route", "status"],
            registry=self.registry,
        )


class _ViewGaugeCollector(Collector):
    def __init__(self, snapshot: dict[str, Any]) -> None:
        self._snapshot = snapshot

    @override
    def collect(self) -> Iterator[GaugeMetricFamily]:
        view, hour = self._snapshot, self._snapshot["hour"]
        calls = {(name,): n for name, n in hour["totals"].items() if name not in ("calls", "spend")}
        refusals = {(refusal["gate"], refusal["code"]): refusal["count"] for refusal in hour["refusals"]}
        lag = {(stage,): seconds for stage, seconds in view["lag"].items()}
        # Of several caps with the same labels, the one with the least remaining is last, and is reported.
        caps = sorted(view["caps"], key=lambda cap: float(cap["used"]) - float(cap["max"]))
        used, limits = (
            {(c["meter"], c["account"] or ""): c[field_name] for c in caps} for field_name in ("used", "max")
        )
        gauges: list[tuple[str, str, list[str], dict[Any, Any]]] = [
            ("calls_last_hour", "Calls, by outcome.", ["outcome"], calls),
            ("refusals_last_hour", "Refusals, by gate and code.", ["gate", "code"], refusals),
            ("cap_used", "Current usage of each cap.", ["meter", "account"], used),
            ("cap_max", "The limit of each cap.", ["meter", "account"], limits),
            ("parked_calls", "Calls that wait for an approver.", [], {(): view["parked"]}),
            (
                "unresolved_outcomes",
                "Calls whose outcome is still unknown.",
                [],
                {(): view.get("unresolved", 0)},
            ),
            ("stage_lag_seconds", "How long a stage's oldest input has waited.", ["stage"], lag),
            ("view_time_seconds", "When the last counted event was recorded.", [], {(): view["time"] / 1000}),
        ]
        for name, description, labels, values in gauges:
            gauge = GaugeMetricFamily(f"gateline_{name}", description, labels=labels)
            for key, value in values.items():
                gauge.add_metric(key, float(value))
            yield gauge


@router.get("/health", name="health", response_model=dict[str, str], openapi_extra={"security": []})
async def check_health(request: Request) -> Response:
    """Return 200 if Kafka is reachable, otherwise 503. No credential is required."""
    try:
        async with asyncio.timeout(5):
            for caller in request.app.state.callers.all_callers[:1]:
                with suppress(CredentialError):  # A rejected credential shows that Kafka responded.
                    await caller.check_credential()
    except TimeoutError, UnavailableError:
        raise UnavailableError("Kafka does not answer") from None
    return json_io.build_response({"status": "ok"})


@router.get(
    "/metrics", name="metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}}
)
async def get_metrics(request: Request, caller: AnyRoleCaller) -> Response:
    """Get the tenant's Prometheus request metrics. Approvers and auditors also get the view's gauges."""
    text = generate_latest(request.app.state.traffic[caller.tenant].registry)
    if caller.credential.role != "harness" and (snapshot := await get_latest_snapshot(caller)):
        text += generate_latest(_ViewGaugeCollector(snapshot))
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


@router.get("/v1/stages", name="stages", response_model=PipelineStatus)
async def get_pipeline_status(request: Request, caller: ApproverOrAuditorCaller) -> Response:
    """Get whether each stage is running, slow or stopped, as `gateline status` reports it."""
    health, now = await read_health(caller), (await caller.get_client(TenantSession)).log.get_time_ms()
    is_stale = health is None or now - health["time"] > _STALE_AFTER_MS
    if is_stale and (measured_stages := await get_stage_probe(request).get_stages()):
        stages = [StageStatus(**stage) for stage in measured_stages]
        for stage in stages:
            if stage["name"] == VIEWS and stage["members"]:
                stage["state"] = "slow"  # It is a member of its group, but does not report.
        return json_io.build_response(
            PipelineStatus(measured=times.to_text(now), is_stale=False, is_view_stale=True, stages=stages)
        )
    view_age_ms = now - health["counted_until"] if health else 0
    stages = [
        StageStatus(**stage) for stage in (health["stages"] if health else ()) if stage["name"] != VIEWS
    ]
    views = StageStatus(name=VIEWS, state="stopped", members=0, lag=None, lag_seconds=None)
    if is_stale:
        for stage in stages:
            stage.update({"state": "unknown", "members": None, "lag": None, "lag_seconds": None})
    elif health:
        views["members"] = next(stage["members"] for stage in health["stages"] if stage["name"] == VIEWS)
        views["state"] = "slow" if view_age_ms > _STALE_AFTER_MS else "running"
    status = PipelineStatus(
        measured=times.to_text(health["time"]) if health else None,
        is_stale=is_stale,
        is_view_stale=views["state"] != "running",
        stages=[*stages, views],
    )
    return json_io.build_response(status)


@router.get("/v1/alerts", name="alerts", response_model=AlertPage)
async def get_alerts(
    request: Request,
    caller: ApproverOrAuditorCaller,
    state: Literal["all", "firing", "cleared"] = "all",
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1, le=200)] = 25,
) -> Response:
    """List the firing alerts and then those that cleared in the last week, each newest first."""
    alerts = await insert_names(request, caller, await list_alerts(caller))
    matches = [a for a in alerts if state in ("all", "firing" if a["cleared"] is None else "cleared")]
    firing_count = sum(alert["cleared"] is None for alert in alerts)
    return json_io.build_response(
        AlertPage(total=len(matches), firing=firing_count, alerts=matches[offset : offset + limit])
    )


@router.get("/v1/view", name="view", response_model=dict[str, Any])
async def get_view(request: Request, caller: ApproverOrAuditorCaller) -> Response:
    """Get calls, refusals, spend, lag and alerts, as `schemas/view.json` describes them."""
    if (snapshot := await get_latest_snapshot(caller)) is None:
        raise NotFoundError("the views have published nothing for this tenant: are they running?")
    return json_io.build_response(await insert_names(request, caller, snapshot))
