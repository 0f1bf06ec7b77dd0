"""Everything that `gateline up` runs: the broker, OPA, the stages and the console."""

import asyncio
import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from gateline.client.credentials import Credential, get_credential_path
from gateline.client.embedded_service import is_copy
from gateline.client.operator import Operator
from gateline.config import load_config
from gateline.config.files import acquire_lock
from gateline.core.console_links import CONSOLE_ADDRESS_FILE
from gateline.core.errors import GatelineError, UnavailableError
from gateline.core.settings import KafkaSettings, OpaSettings
from gateline.embedded.broker import EmbeddedBroker
from gateline.embedded.broker_monitor import monitor_broker
from gateline.embedded.data_directory import LOOPBACK, DataDirectory
from gateline.embedded.opa import OpaServer
from gateline.embedded.supervisor import ChildProcess, Supervisor
from gateline.runtime.apply import (
    ApplyReport,
    apply_config,
    ensure_gitignore,
    get_up_lock_path,
    require_admin_login,
)
from gateline.runtime.catalogs import read_catalogs
from gateline.runtime.open_files import check_open_file_limit
from gateline.runtime.process import (
    GATELINE_COMMAND,
    build_toolset_environment,
    remove_secrets_from_environment,
)
from gateline.runtime.replica_identity import ReplicaIdentityStore
from gateline.stream.topology import VIEWS, load_topology

_STOP_MARGIN = 20.0
_OFFSET_SAVE_INTERVAL = 5.0
_RESTORE_TIMEOUT = 3600.0


class EmbeddedDeployment:
    """Call `start` inside `async with`. Exiting the block stops every process that was started."""

    kafka: KafkaSettings
    opa: OpaSettings | None
    apply_report: ApplyReport

    def __init__(self, config_file: Path, *, insecure: bool = False) -> None:
        self.config = load_config(config_file)
        self.log_directory = self.config.data_directory / "logs"
        self._config_file = config_file
        self._worker_options = ["--insecure"] if insecure else []
        self._supervisor = Supervisor(self.log_directory)
        self._monitor_task: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        if self.config.kafka:
            require_admin_login(self.config.kafka)
        else:
            stage_count = len(load_topology().get_stage_instances(self.config.tools))
            check_open_file_limit(stage_count, self.config.partitions, is_broker=True)
        if (lock := acquire_lock(get_up_lock_path(self.config))) is None:
            raise UnavailableError(f"`gateline up` is running already in {self.config.root}")
        self._lock = lock
        ensure_gitignore(self.config.data_directory)
        if is_copy(self.config.data_directory / "kafka"):
            (self.config.data_directory / CONSOLE_ADDRESS_FILE).unlink(missing_ok=True)  # The original's URL.
        remove_secrets_from_environment(self.config)
        os.environ.pop("GATELINE_CREDENTIAL", None)
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._monitor_task:
            self._monitor_task.cancel()
            await asyncio.wait([self._monitor_task])
        try:
            await self._supervisor.stop_processes()
        finally:
            self._lock.release()

    async def start_services(self, *, accept_data_loss: bool = False) -> None:
        """Start the services and workers, and wait until they serve. Unavailable toolsets are not awaited."""
        # Workers start in parallel with the broker, but wait on this file until the configuration is applied.
        hold_file = self.config.data_directory / "starting"
        hold_file.touch()
        processes = load_topology().group_by_process(self.config.tools)
        ReplicaIdentityStore(self.config.data_directory / "cache").delete_unused(
            [*processes.values(), [VIEWS]]
        )
        try:
            async with asyncio.TaskGroup() as group:
                kafka = group.create_task(self._start_kafka())
                opa = group.create_task(self._start_opa())
                catalogs = group.create_task(read_catalogs(self.config, allow_unavailable=True))
                workers = {
                    name: self._spawn_worker(name, *stage_instances, "--hold", hold_file)
                    for name, stage_instances in processes.items()
                }
            self.kafka, self.opa = kafka.result(), opa.result()
            self.apply_report = await apply_config(
                self.config, catalogs.result(), self.kafka, self.opa, accept_data_loss=accept_data_loss
            )
            if failure := self.apply_report.partial_failure:
                for toolset in failure.causes:
                    del workers[f"executor.{toolset}"]  # The supervisor restarts it until its server is back.
            hold_file.unlink()
            async with asyncio.TaskGroup() as group:
                for worker in workers.values():
                    group.create_task(worker.wait_until_ready(_RESTORE_TIMEOUT))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        self._monitor_task = asyncio.create_task(monitor_broker(self.kafka, self.config.data_directory))

    def start_views(self, *, rebuild: bool = False) -> None:
        self._spawn_worker(VIEWS, VIEWS, *(["--rebuild"] if rebuild else [])).remove_option_on_restart(
            "--rebuild"
        )

    async def start_console(self) -> str | None:
        """Start the console and return its URL, or None if the `http` extra is not installed."""
        if not (find_spec("fastapi") and find_spec("uvicorn")):
            return None
        # Like the broker, it keeps its port across restarts, and never takes another project's.
        data_directory = DataDirectory(self.config.data_directory / "console")
        await data_directory.acquire_with_ports(1)
        data_directory.release_lock()
        await self._spawn_command("console", "serve", f"--port={data_directory.ports[0]}").wait_until_ready()
        return f"http://{LOOPBACK}:{data_directory.ports[0]}"

    async def save_offsets_forever(self) -> None:
        """The workers' files are in `.gateline/`, so only the operator can detect a copy that is put back."""
        home = self.config.data_directory
        while True:
            with suppress(GatelineError):
                async with Operator(Credential.load(get_credential_path(home, "operator")), home) as operator:
                    while True:
                        await asyncio.sleep(_OFFSET_SAVE_INTERVAL)
                        await operator.check_truncation()
            await asyncio.sleep(_OFFSET_SAVE_INTERVAL)

    async def _start_kafka(self) -> KafkaSettings:
        return self.config.kafka or await self._supervisor.start_service(
            EmbeddedBroker(self.config.data_directory / "kafka")
        )

    async def _start_opa(self) -> OpaSettings | None:
        config = self.config
        policies = [
            config.policy,
            *(tenant.policy for tenant in (config.tenant_defaults, *config.tenants.values())),
        ]
        if config.opa or not any(policy and policy.engine == "opa" for policy in policies):
            return config.opa
        return await self._supervisor.start_service(OpaServer(config.data_directory / "opa"))

    def _spawn_worker(self, name: str, *arguments: str | Path) -> ChildProcess:
        return self._spawn_command(name, "worker", *arguments, *self._worker_options)

    def _spawn_command(self, name: str, *arguments: str | Path) -> ChildProcess:
        spec = load_topology().get_stage_instances(self.config.tools).get(name)
        toolset = spec and spec.toolset
        return self._supervisor.spawn_child(
            name,
            [*GATELINE_COMMAND, *arguments],
            env={"GATELINE_CONFIG": str(self._config_file), "GATELINE_HOME": str(self.config.data_directory)},
            inherited_env=build_toolset_environment(self.config, toolset) if toolset else os.environ,
            cwd=self.config.root,
            grace_period=self.config.max_tool_timeout + _STOP_MARGIN,
        )
