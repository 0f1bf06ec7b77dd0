"""A deployment in memory."""

import asyncio
import shutil
import tempfile
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Self

from gateline.client.credentials import Credential
from gateline.client.operator import Operator
from gateline.client.result import Result
from gateline.config import load_config, parse_config
from gateline.core import times
from gateline.core.codes import Status
from gateline.core.durations import parse_duration
from gateline.core.errors import GatelineError
from gateline.core.settings import Config, KafkaSettings
from gateline.stream.log import Log
from gateline.stream.memory import MemoryLog
from gateline.testing.deployment import InProcessDeployment
from gateline.tools import RegistryToolset, ToolRegistry, Toolset, load_toolset

_NO_BROKER = KafkaSettings("memory", "PLAINTEXT")
_TENANTS = {"acme": {"approvers": ["alice", "bob"]}, "globex": {"approvers": ["gina"]}}


def build_settings(
    policy: Path | str | None, temp_directory: Path, tables: Mapping[str, Any]
) -> dict[str, Any]:
    """Build the tables of a `gateline.toml`. `policy` is a directory of rules, or Rego source."""
    if isinstance(policy, str) and "\n" in policy:
        (policy_directory := temp_directory / "policy").mkdir(exist_ok=True)
        (policy_directory / "policy.rego").write_text(policy, "utf-8")
        policy = policy_directory
    settings = {"tools": {"desk": "tools:registry"}, "tenants": _TENANTS, **tables}
    if policy is not None:
        settings["policy"] = {"path": str(Path(policy).absolute()), **tables.get("policy", {})}
    return settings


class Sandbox(InProcessDeployment):
    """A deployment on the in-memory log. Use it with `async with`. All its data is deleted on exit."""

    log: MemoryLog

    def __init__(
        self,
        tools: ToolRegistry | Mapping[str, Toolset] | None = None,
        policy: Path | str | None = None,
        *,
        settings: Mapping[str, Any] | None = None,
        config: Config | None = None,
        now: datetime | None = None,
    ) -> None:
        """With no arguments, run the project that `gateline.toml` describes.

        Otherwise `policy` is a directory or Rego source, and `settings` are further tables of
        `gateline.toml`. The default tenants are acme (approvers alice and bob) and globex (approver gina).
        """
        temp_directory = Path(tempfile.mkdtemp(prefix="gateline-"))
        try:
            if config is None and tools is None:
                config = load_config()
            elif config is None:
                toolset_settings = (
                    {} if isinstance(tools, ToolRegistry) else {"tools": dict.fromkeys(tools or (), "a:b")}
                )
                config = parse_config(
                    build_settings(policy, temp_directory, {**toolset_settings, **(settings or {})}),
                    Path.cwd(),
                )
            if tools is None:
                tools = {
                    name: load_toolset(toolset_config, config.root)
                    for name, toolset_config in config.tools.items()
                }
            elif isinstance(tools, ToolRegistry):
                tools = {next(iter(config.tools)): RegistryToolset(tools)}
        except BaseException:
            shutil.rmtree(temp_directory)
            raise
        super().__init__(config, tools, temp_directory)
        self._exit_stack.callback(shutil.rmtree, temp_directory)
        self.start_time = None if now is None else times.from_text(now.isoformat())
        self._default_grant: str | None = None
        self._parked_call_grants: dict[str, str] = {}

    async def __aenter__(self) -> Self:
        self.log = self.create_memory_log()
        await super().__aenter__()
        try:
            await self.start_replica()
        except BaseException:
            self.replicas = []
            await self.__aexit__()
            raise
        return self

    def create_memory_log(self) -> MemoryLog:
        return MemoryLog(self.start_time)

    def create_operator(self) -> Operator:
        return Operator.load_or_create(self.data_directory, _NO_BROKER, log=self.log, admin=self.log)

    def create_log(self, credential: Credential) -> Log:
        return self.log

    async def call(
        self,
        tool: str,
        arguments: Mapping[str, Any] | None = None,
        *,
        grant: str | None = None,
        **options: Any,
    ) -> Result:
        """`Gateway.call` for the first tenant. `grant` defaults to one that allows every tool."""
        if grant is None:
            grant = self._default_grant = self._default_grant or await self.grant()
        result = await (await self.gateway()).call(tool, arguments, grant=grant, **options)
        if result.status is Status.APPROVAL_REQUIRED:
            self._parked_call_grants[result.id] = grant
        return result

    async def confirm_call(self, parked: Result, *, grant: str | None = None, accept: bool = True) -> Result:
        """`Gateway.confirm_call` for the first tenant. `grant` defaults to the one that `call` used."""
        if not (grant := grant or self._parked_call_grants.get(parked.id)):
            raise GatelineError(f"pass `grant`: `Sandbox.call` did not park call {parked.id}")
        return await (await self.gateway()).confirm_call(parked, grant=grant, accept=accept)

    async def approve(self, parked: Result, by: str | None = None) -> None:
        await (await self.approver(by)).approve(parked.approval_id or parked.id)

    async def reject(self, parked: Result, by: str | None = None, note: str | None = None) -> None:
        await (await self.approver(by)).reject(parked.approval_id or parked.id, note)

    async def wait(self, earlier: Result, timeout: float = 0) -> Result:
        """Return the call's latest result once the stages are idle, waiting up to `timeout` more seconds."""
        await self.wait_until_idle()
        return await (await self.gateway()).wait(earlier.id, timeout=timeout)

    @property
    def now(self) -> datetime:
        return times.to_datetime(self.log.get_time_ms())

    async def advance(self, duration: timedelta | float | str) -> None:
        """Advance the clock by `duration`, and wait for the stages to process the resulting expiries."""
        await self.wait_until_idle()
        self.log.advance_clock(round(parse_duration(duration) * 1000))
        await self.wait_until_idle()

    async def wait_until_idle(self) -> None:
        """Wait until every stage has processed its input, and every tool has returned or timed out."""
        idle_poll_count = 0
        while idle_poll_count < 2:
            await asyncio.sleep(0.002)
            idle_poll_count = 0 if self._is_busy() else idle_poll_count + 1

    def _is_busy(self) -> bool:
        return any(
            task.processor.has_unreported_work
            or not task.ready_event.is_set()
            or any(
                self.log.get_partition(stage_input.partition).read_committed(stage_input.offset, 1)[0]
                for stage_input in task.inputs.values()
            )
            for replica in self.replicas
            for runner in replica.pipeline.runners
            for task in runner.tasks
        )
