"""`python -m gateline.views CREDENTIAL_FILE CACHE_DIRECTORY [--rebuild]`"""

import argparse
import asyncio
import logging
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

import orjson
import uvloop

from gateline.config import locate_config
from gateline.config.files import read_text
from gateline.core import signing
from gateline.core.contracts import find_violation
from gateline.core.errors import CredentialError, GatelineError, UnavailableError
from gateline.core.settings import KafkaSettings
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.topology import VIEWS, load_topology
from gateline.telemetry.health import DEFAULT_HEALTH_HOST, HealthAddress, serve_health
from gateline.views.app import ViewsApp
from gateline.views.notification_config import NotificationConfig


def _load_kafka_settings(file: Path) -> KafkaSettings:
    try:
        stored = orjson.loads(read_text(file, CredentialError))
    except ValueError as error:
        raise CredentialError(f"cannot read the credential {file}: {error}") from None
    if find_violation("credential", stored) or (stored["role"], stored["name"]) != ("stage", VIEWS):
        raise CredentialError(f"{file} is not the credential of the stage {VIEWS!r}")
    settings = KafkaSettings(**stored["kafka"])
    if settings.has_external_logins or settings.password:  # The worker has added the login.
        return settings
    return replace(settings, password=signing.derive_broker_password(stored["secret"]))


async def _run_views(
    credential_path: Path, cache_directory: Path, rebuild: bool, health_address: HealthAddress | None
) -> None:
    notification_config = NotificationConfig(locate_config())
    log = KafkaLog(_load_kafka_settings(credential_path))
    if not (partition_count := await log.fetch_partition_count(load_topology().views.input)):
        await log.aclose()
        raise UnavailableError("this cluster has no journal: run `gateline apply`")
    views = ViewsApp(log, partition_count, cache_directory, notification_config, rebuild=rebuild)
    ready_task = asyncio.create_task(views.ready.wait())
    ready_task.add_done_callback(lambda task: task.cancelled() or print("ready", flush=True))
    try:
        async with serve_health(health_address) as readiness:
            readiness.set_check(views.check_readiness)
            await views.run_forever()
    except GatelineError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
    except Exception:
        logging.exception("the views failed")
    # Faust's threads would keep a failed process alive.
    os._exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gateline.views")
    parser.add_argument("credential", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--rebuild", action="store_true", help="delete the views and reprocess the journal")
    parser.add_argument("--health-host", default=DEFAULT_HEALTH_HOST)
    parser.add_argument("--health-port", type=int)
    arguments = parser.parse_args()
    health_address = (
        HealthAddress(arguments.health_host, arguments.health_port) if arguments.health_port else None
    )
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)  # It logs every failed connection attempt.
    # Exit without cleanup: as after a crash, unsaved records are reprocessed on the next start.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: os._exit(0))
    try:
        uvloop.run(_run_views(arguments.credential, arguments.cache, arguments.rebuild, health_address))
    except GatelineError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
