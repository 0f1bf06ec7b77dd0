"""Keeps a broker and OPA running between test runs.

python -m tests.services /tmp/services.json &
GATELINE_TEST_SERVICES=/tmp/services.json pytest
"""

import asyncio
import json
import signal
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from gateline.config.files import write_private
from gateline.core.settings import KafkaSettings, OpaSettings
from gateline.embedded.broker import EmbeddedBroker
from gateline.embedded.opa import OpaServer
from gateline.embedded.supervisor import Supervisor


def read_services(file):
    settings = json.loads(file.read_bytes())
    return {"kafka": KafkaSettings(**settings["kafka"]), "opa": OpaSettings(**settings["opa"])}


async def run_services(file, directory):
    interrupted = asyncio.Event()
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, interrupted.set)
    async with Supervisor(directory) as supervisor:
        kafka, opa = await asyncio.gather(
            supervisor.start_service(EmbeddedBroker(directory / "kafka")),
            supervisor.start_service(OpaServer(directory / "opa")),
        )
        write_private(file, json.dumps({"kafka": asdict(kafka), "opa": asdict(opa)}))
        print(f"ready: export GATELINE_TEST_SERVICES={file}", flush=True)
        await interrupted.wait()
        file.unlink(missing_ok=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory(prefix="gateline-services-") as scratch:
        asyncio.run(run_services(Path(sys.argv[1]).absolute(), Path(scratch)))
