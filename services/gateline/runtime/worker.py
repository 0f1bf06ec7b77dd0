"""A worker process, which runs a set of stage instances, each with its own Kafka principal."""

import asyncio
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from gateline.client.credentials import Credential, find_credential, get_credential_path
from gateline.core.control import CONTROL_TOPIC
from gateline.core.errors import ConfigError, CredentialError, UnavailableError
from gateline.core.settings import Config, KafkaSettings
from gateline.pipeline import STOP_MARGIN_SECONDS, run_pipeline
from gateline.runtime.gc_tuning import reduce_gc_frequency, schedule_memory_release
from gateline.runtime.open_files import check_open_file_limit
from gateline.runtime.process import (
    PYTHON_COMMAND,
    create_stop_event,
    run_unless_stopped,
    schedule_forced_exit,
)
from gateline.runtime.replica_identity import ReplicaIdentity, ReplicaIdentityStore
from gateline.runtime.worker_health import check_pipeline, register_stage_metrics
from gateline.stream.kafka.admin import has_authorizer
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.topology import INDEXER, VIEWS, load_topology
from gateline.telemetry.health import HealthAddress, Readiness, serve_health

logger = logging.getLogger("gateline.worker")

_EXIT_TIMEOUT = 5.0


@dataclass
class Worker:
    config: Config
    stage_instances: Sequence[str]
    credentials_directory: Path | None = None
    name: str | None = None
    insecure: bool = False
    hold_file: Path | None = None
    """The worker waits until this file no longer exists."""
    rebuild: bool = False
    """Whether the views drop their tables before they start."""
    health_address: HealthAddress | None = None

    async def serve_stages(self, on_ready: Callable[[ReplicaIdentity], None]) -> None:
        """Run until SIGINT or SIGTERM, then wait for running calls. The process must exit afterwards."""
        stop_event, exit_code = create_stop_event(), 1
        identity_store = ReplicaIdentityStore(self.config.data_directory / "cache")
        cleanup_task = asyncio.create_task(identity_store.run_cleanup_loop())
        try:
            identity = identity_store.acquire_identity(
                self.stage_instances, self.name, inheritable=VIEWS in self.stage_instances
            )
            async with serve_health(self.health_address, stop_event) as readiness:
                if await run_unless_stopped(stop_event, self.wait_for_cluster(readiness.set_failure)):
                    await self._run_pipeline(identity, stop_event, readiness, on_ready)
            exit_code = 0
        finally:
            cleanup_task.cancel()
            schedule_forced_exit(_EXIT_TIMEOUT, exit_code)

    async def _run_pipeline(
        self,
        identity: ReplicaIdentity,
        stop_event: asyncio.Event,
        readiness: Readiness,
        on_ready: Callable[[ReplicaIdentity], None],
    ) -> None:
        credentials = self._load_credentials()
        if VIEWS in credentials:
            _exec_views_process(credentials[VIEWS], identity, self.rebuild, self.health_address)
        if INDEXER in self.stage_instances and INDEXER not in credentials:
            logger.warning(
                "the indexer is not started, so lookups read whole topics: there is no credential at %s",
                self._get_credential_path(INDEXER),
            )
        logs = {
            stage_instance: KafkaLog(credential.connection_settings)
            for stage_instance, credential in credentials.items()
        }
        opa = credentials["policy"].opa if "policy" in credentials else None
        async with run_pipeline(
            self.config, logs, opa=opa, cache=identity.directory, instance=identity.name
        ) as pipeline:
            register_stage_metrics(pipeline.runners)
            readiness.set_check(partial(check_pipeline, pipeline, logs, opa))
            try:
                if await run_unless_stopped(stop_event, pipeline.wait_until_serving()):
                    reduce_gc_frequency()
                    schedule_memory_release()
                    on_ready(identity)
                    await pipeline.run_until(stop_event.wait())
            finally:
                schedule_forced_exit(self.config.max_tool_timeout + 2 * STOP_MARGIN_SECONDS, 1)

    def _load_credentials(self) -> Mapping[str, Credential]:
        stage_instances = list(self.stage_instances)
        # `gates` and `all` include the indexer, but credentials that were copied from 0.1.0 do not.
        if (
            INDEXER in stage_instances
            and len(stage_instances) > 1
            and not self._get_credential_path(INDEXER).exists()
        ):
            stage_instances.remove(INDEXER)
        return {stage_instance: self._load_credential(stage_instance) for stage_instance in stage_instances}

    def _get_credential_path(self, stage_instance: str) -> Path:
        file = get_credential_path(self.config.data_directory, "stage", name=stage_instance)
        return self.credentials_directory / file.name if self.credentials_directory else file

    def _load_credential(self, stage_instance: str) -> Credential:
        file = self._get_credential_path(stage_instance)
        if not file.exists():
            raise CredentialError(
                f"stage {stage_instance} has no credential at {file}: run `gateline apply`,"
                " and copy the file here or pass its directory with --credentials"
            )
        credential = find_credential("stage", name=stage_instance, source=file)
        if kafka := self.config.kafka:
            # With external logins a certificate is an identity, and the one in [kafka] is the operator's.
            certificate_keys = () if credential.kafka.has_external_logins else ("cert_file", "key_file")
            connection_overrides = {
                key: getattr(kafka, key) or getattr(credential.kafka, key)
                for key in ("bootstrap", "ca_file", *certificate_keys)
            }
            credential = replace(credential, kafka=replace(credential.kafka, **connection_overrides))
        if (opa := self.config.opa) and (credential_opa := credential.opa):
            credential = replace(
                credential,
                opa=replace(credential_opa, url=opa.url, ca_file=opa.ca_file or credential_opa.ca_file),
            )
        return credential

    async def wait_for_cluster(self, on_error: Callable[[str], None] = lambda _: None) -> None:
        while self.hold_file and self.hold_file.exists():
            await asyncio.sleep(0.02)
        last_error = None
        while True:
            # Reload the credentials on each attempt, because `apply` may update their addresses.
            stage_instance, credential = next(iter(self._load_credentials().items()))
            try:
                return await self._check_cluster(stage_instance, credential.connection_settings)
            except UnavailableError as error:
                if str(error) != last_error:
                    logger.warning("waiting: %s", last_error := str(error))
                    on_error(last_error)
            await asyncio.sleep(0.5)

    async def _check_cluster(self, stage_instance: str, settings: KafkaSettings) -> None:
        if not await has_authorizer(settings) and not self.insecure:
            raise ConfigError(
                f"Kafka at {settings.bootstrap} does not enforce access rules, so anyone who can reach it"
                " could skip the gates. Turn its authorizer on, or pass --insecure"
            )
        inputs = {
            name: spec.input for name, spec in load_topology().get_stage_instances(self.config.tools).items()
        }
        topic = (inputs | {VIEWS: load_topology().views.input, INDEXER: CONTROL_TOPIC})[stage_instance]
        async with aclosing(KafkaLog(settings)) as log:
            if not (partition_count := await log.fetch_partition_count(topic)):
                raise UnavailableError(
                    f"there is no topic {settings.prefix}{topic} yet: run `gateline apply`"
                )
        if stage_instance != VIEWS:
            check_open_file_limit(len(self.stage_instances), partition_count)


def _exec_views_process(
    credential: Credential, identity: ReplicaIdentity, rebuild: bool, health_address: HealthAddress | None
) -> NoReturn:
    """Exec the views process, because Faust needs its own event loop and signal handlers.

    The lock of `identity` is inherited.
    """
    credential = replace(credential, kafka=credential.connection_settings)
    credential.save(file := identity.directory / "credential.json")
    (identity.directory / "views-instance").write_text(identity.name)  # The consumer group instance id.
    options = ["--rebuild"] if rebuild else []
    if health_address:
        options += [f"--health-host={health_address.host}", f"--health-port={health_address.port}"]
    os.execv(
        PYTHON_COMMAND[0],
        [*PYTHON_COMMAND, "-m", "gateline.views", str(file), str(identity.directory), *options],
    )
