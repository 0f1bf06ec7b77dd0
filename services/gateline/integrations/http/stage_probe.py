"""Measures the stages' health while the views, which normally publish it, are stopped.

No tenant's credential may describe the stages' groups. The probe uses that of the views stage, if the
server's credentials directory has it, and only to describe groups and topics.
"""

import asyncio
import logging
import time
from contextlib import aclosing

from fastapi import Request

from gateline.client.credentials import Credential
from gateline.core.errors import GatelineError
from gateline.core.stage_health import StageHealth
from gateline.integrations.http.callers import CallerRegistry
from gateline.stream.kafka.groups import GroupInspector
from gateline.stream.kafka.health import list_toolsets, measure_stage_health
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.topology import VIEWS

logger = logging.getLogger("gateline.http")

CACHE_SECONDS = 3.0
_TIMEOUT_SECONDS = 10.0


class StageProbe:
    def __init__(self, callers: CallerRegistry) -> None:
        self._credential_path, self._log_factory = (
            callers.directory / "stages" / f"{VIEWS}.json",
            callers.log_factory,
        )
        self._lock = asyncio.Lock()
        self._stages: list[StageHealth] | None = None
        self._measured_at = float("-inf")

    async def get_stages(self) -> list[StageHealth] | None:
        """Returns None if this server cannot measure them."""
        async with self._lock:
            if time.monotonic() - self._measured_at > CACHE_SECONDS:
                try:
                    self._stages = await asyncio.wait_for(self._measure_stages(), _TIMEOUT_SECONDS)
                except (GatelineError, TimeoutError) as error:
                    logger.warning("the stages' health could not be measured: %r", error)
                    self._stages = None
                self._measured_at = time.monotonic()
            return self._stages

    async def _measure_stages(self) -> list[StageHealth] | None:
        if not self._credential_path.is_file():
            return None
        log = self._log_factory(Credential.load(self._credential_path))
        if not isinstance(log, KafkaLog):
            return None
        async with aclosing(log), aclosing(GroupInspector(log.settings)) as inspector:
            return await measure_stage_health(log, list_toolsets(await inspector.fetch_partition_counts()))


def get_stage_probe(request: Request) -> StageProbe:
    """Returns the server's one probe, so that all callers share its measurements."""
    if not hasattr(state := request.app.state, "stage_probe"):
        state.stage_probe = StageProbe(state.callers)
    probe: StageProbe = state.stage_probe
    return probe
