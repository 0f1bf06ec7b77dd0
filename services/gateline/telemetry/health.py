"""Serves `/livez`, `/readyz` and `/metrics` on a process's health port.

The handlers run on the process's own event loop, so `/livez` answers only while that loop does.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

from opentelemetry import metrics

from gateline.core.errors import ConfigError, GatelineError, UnavailableError
from gateline.telemetry.observer import BatchObserver

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

logger = logging.getLogger("gateline.health")

DEFAULT_HEALTH_HOST = "127.0.0.1"
CHECK_TIMEOUT = 3.0
"""In seconds. A probe's own timeout must be longer."""
_CHECK_INTERVAL = 1.0

type ReadinessCheck = Callable[[], Awaitable[None]]
"""Raises a `GatelineError` with the cause if the process cannot do its job."""


@dataclass(frozen=True)
class HealthAddress:
    host: str
    port: int


class Readiness:
    """Runs at most one check at a time, and one a second, since the health port has no authentication."""

    def __init__(self, stop_event: asyncio.Event | None = None) -> None:
        self._stop_event = stop_event
        self._check: ReadinessCheck
        self._task: asyncio.Task[str | None] | None = None
        self._start_time = 0.0
        self.set_failure("the process is starting")

    def set_check(self, check: ReadinessCheck) -> None:
        self.cancel_check()
        self._check = check

    def set_failure(self, cause: str) -> None:
        async def raise_failure() -> None:
            raise UnavailableError(cause)

        self.set_check(raise_failure)

    def cancel_check(self) -> None:
        if task := self._task:
            self._task = None
            task.cancel()

    async def find_failure(self) -> str | None:
        """Return why the process is not ready, or None if it is."""
        if self._stop_event and self._stop_event.is_set():
            return "the process is stopping"
        if self._task is None or (
            self._task.done() and time.monotonic() - self._start_time > _CHECK_INTERVAL
        ):
            self._task, self._start_time = asyncio.create_task(self._run_check()), time.monotonic()
        # A timeout does not cancel the check, which shares its Kafka connection with the process's work.
        await asyncio.wait([task := self._task], timeout=CHECK_TIMEOUT)
        if task.cancelled():
            return "the process is starting or stopping"
        return task.result() if task.done() else f"Kafka or OPA did not answer within {CHECK_TIMEOUT:g} s"

    async def _run_check(self) -> str | None:
        try:
            await self._check()
        except GatelineError as error:
            return str(error)
        except Exception as error:  # Its message could contain a call's content.
            logger.exception("the readiness check failed")
            return f"the readiness check raised {type(error).__name__}"
        return None


@asynccontextmanager
async def serve_health(
    address: HealthAddress | None, stop_event: asyncio.Event | None = None
) -> AsyncIterator[Readiness]:
    """Yield the process's readiness, which fails until it has a check. With no `address`, serve nothing."""
    readiness = Readiness(stop_event)
    try:
        async with _run_server(address, readiness) if address else nullcontext():
            yield readiness
    finally:
        readiness.cancel_check()


@asynccontextmanager
async def _run_server(address: HealthAddress, readiness: Readiness) -> AsyncIterator[None]:
    from aiohttp import web
    from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Gauge, generate_latest

    registry = _create_registry()
    ready_gauge = Gauge("gateline_ready", "1 if /readyz succeeds, else 0.", registry=registry)

    async def get_liveness(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def get_readiness(_: web.Request) -> web.Response:
        failure = await readiness.find_failure()
        return web.Response(text=f"{failure or 'ok'}\n", status=503 if failure else 200)

    async def get_metrics(_: web.Request) -> web.Response:
        ready_gauge.set(await readiness.find_failure() is None)
        return web.Response(
            body=generate_latest(registry), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        )

    app = web.Application()
    app.add_routes(
        [web.get("/livez", get_liveness), web.get("/readyz", get_readiness), web.get("/metrics", get_metrics)]
    )
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address.host, address.port).start()
        except OSError as error:
            raise ConfigError(
                f"cannot listen on {address.host}, --health-port {address.port}: {error.strerror}"
            ) from None
        yield
    finally:
        await runner.cleanup()


def _create_registry() -> CollectorRegistry:
    """Return a registry with the process's OpenTelemetry metrics, beside any exporter that is configured."""
    from opentelemetry.exporter.prometheus import PrometheusMetricReader
    from opentelemetry.sdk.metrics import MeterProvider
    from prometheus_client import CollectorRegistry, ProcessCollector

    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    reader = PrometheusMetricReader(disable_target_info=True, scope_info_enabled=False, registry=registry)
    if isinstance(provider := metrics.get_meter_provider(), MeterProvider):
        provider.add_metric_reader(reader)
    else:
        metrics.set_meter_provider(MeterProvider([reader]))
    BatchObserver.has_metric_reader = True
    return registry
