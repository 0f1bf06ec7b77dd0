"""Tells the user of `gateline up` why the broker is unavailable, once, and when it is back."""

import asyncio
import logging
from contextlib import aclosing
from pathlib import Path

from gateline.config.disk_space import describe_full_disk
from gateline.core.errors import GatelineError
from gateline.core.settings import KafkaSettings
from gateline.stream.kafka.log import KafkaLog

logger = logging.getLogger(__name__)

PROBE_INTERVAL = 10.0


async def monitor_broker(settings: KafkaSettings, data_directory: Path) -> None:
    reported_causes: set[str] = set()
    while True:
        await asyncio.sleep(PROBE_INTERVAL)
        try:
            async with aclosing(KafkaLog(settings)) as log:
                await log.fetch_partition_count("control")
        except GatelineError as error:
            cause = str(error).removesuffix(". Is `gateline up` running?")
            # The supervisor has reported a full disk already, when the broker ended.
            if cause not in reported_causes and not describe_full_disk(data_directory):
                reported_causes.add(cause)
                logger.warning("no call can run: %s", cause)
        else:
            if reported_causes:
                logger.warning("Kafka answers again")
            reported_causes.clear()
