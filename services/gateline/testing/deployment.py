"""A complete deployment in one process. A subclass provides the log."""

import asyncio
from collections.abc import Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path
from typing import Any, Self

import orjson

from gateline.client.approver import Approver
from gateline.client.credentials import Credential, get_credential_path
from gateline.client.gateway import Gateway
from gateline.client.issuer import GrantIssuer
from gateline.client.operator import Operator
from gateline.client.session import TenantSession
from gateline.core.settings import Config
from gateline.pipeline import Pipeline, run_pipeline, select_stage_instances
from gateline.stream import record_batch
from gateline.stream.log import Log, Partition, Record, read_to_end
from gateline.tools import Toolset


class Replica:
    """A set of stage instances that start and stop together, like one worker process."""

    def __init__(self, pipeline_manager: AbstractAsyncContextManager[Pipeline]) -> None:
        self._stopping, self._serving = asyncio.Event(), asyncio.Event()
        self._task = asyncio.create_task(self._run_pipeline(pipeline_manager))
        self._task.add_done_callback(lambda _: self._serving.set())

    async def wait_until_started(self) -> None:
        await self._serving.wait()
        if self._task.done():
            self._task.result()

    async def stop_stages(self) -> None:
        if not self._task.cancelled():
            self._stopping.set()
            await self._task

    async def crash_stages(self) -> None:
        """Cancel the stages immediately. No outcome is recorded for a running tool."""
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run_pipeline(self, pipeline_manager: AbstractAsyncContextManager[Pipeline]) -> None:
        async with pipeline_manager as self.pipeline:
            await self.pipeline.wait_until_serving()
            self._serving.set()
            await self.pipeline.run_until(self._stopping.wait())


class InProcessDeployment:
    operator: Operator

    def __init__(self, config: Config, toolsets: Mapping[str, Toolset], data_directory: Path) -> None:
        self.config, self.toolsets, self.data_directory = config, dict(toolsets), data_directory
        self.replicas: list[Replica] = []
        self._exit_stack = AsyncExitStack()
        self._clients: dict[tuple[type, str, str | None], Any] = {}

    def create_operator(self) -> Operator:
        raise NotImplementedError

    def create_log(self, credential: Credential) -> Log:
        raise NotImplementedError

    async def __aenter__(self) -> Self:
        try:
            self.operator = await self._exit_stack.enter_async_context(self.create_operator())
            await self.apply_config()
        except BaseException:
            await self._exit_stack.aclose()
            raise
        return self

    async def __aexit__(self, *error: object) -> None:
        async with self._exit_stack:
            await self.stop_replicas()

    async def apply_config(self) -> list[str]:
        """Publish the current configuration, tool catalogs and policy."""
        catalogs = {name: await toolset.load_catalog() for name, toolset in self.toolsets.items()}
        return await self.operator.apply(self.config, catalogs)

    async def start_replica(
        self, *stages: str, cache: Path | None = None, instance: str | None = None
    ) -> Replica:
        """Start another replica of `stages`, which defaults to all stages."""
        stage_instances = select_stage_instances(self.config, stages or ["all"])
        logs = {
            stage_instance: self.create_log(self.load_credential("stage", name=stage_instance))
            for stage_instance in stage_instances
        }
        opa, toolsets = self.operator.credential.opa, self.get_replica_toolsets()
        replica = Replica(
            run_pipeline(self.config, logs, opa=opa, toolsets=toolsets, cache=cache, instance=instance)
        )
        self.replicas.append(replica)
        await replica.wait_until_started()
        return replica

    def get_replica_toolsets(self) -> Mapping[str, Toolset]:
        return self.toolsets

    async def stop_replicas(self) -> None:
        replicas, self.replicas = self.replicas, []
        await asyncio.gather(*(replica.stop_stages() for replica in replicas))

    async def crash_replicas(self) -> None:
        replicas, self.replicas = self.replicas, []
        await asyncio.gather(*(replica.crash_stages() for replica in replicas))

    @property
    def tenant(self) -> str:
        """The default tenant, which is the first in the configuration."""
        return next(iter(self.config.tenants))

    def load_credential(self, role: str, tenant: str | None = None, name: str | None = None) -> Credential:
        return Credential.load(get_credential_path(self.data_directory, role, tenant or self.tenant, name))

    async def get_client[Client: TenantSession](
        self, client_class: type[Client], role: str, tenant: str | None = None, name: str | None = None
    ) -> Client:
        """Return a cached open client, which is closed with the deployment."""
        key = client_class, tenant or self.tenant, name
        if key not in self._clients:
            credential = self.load_credential(role, tenant, name)
            self._clients[key] = await self._exit_stack.enter_async_context(
                client_class(credential, self.create_log(credential))
            )
        client: Client = self._clients[key]
        return client

    async def gateway(self, tenant: str | None = None) -> Gateway:
        return await self.get_client(Gateway, "harness", tenant)

    async def approver(self, name: str | None = None, tenant: str | None = None) -> Approver:
        name = name or self.config.tenants[tenant or self.tenant].approvers[0]
        return await self.get_client(Approver, "approver", tenant, name)

    async def issuer(
        self, *profiles: str, tenant: str | None = None, prefix: str | None = None
    ) -> GrantIssuer:
        """Return an open client with a new issuer's credential for `profiles`."""
        credential = await self.operator.issue_credential(
            "issuer", None if prefix else tenant or self.tenant, profiles=profiles, prefix=prefix, save=False
        )
        return await self._exit_stack.enter_async_context(
            GrantIssuer(credential, self.create_log(credential))
        )

    async def grant(
        self,
        capabilities: Iterable[str] | None = None,
        *,
        tenant: str | None = None,
        agent: str = "bot",
        **options: Any,
    ) -> str:
        """Issue a grant. By default it allows every tool for a year, with a practically unlimited budget."""
        tools = (await self.operator.read_control()).tools.values()
        if "profile" not in options:
            unlimited_budget = {meter: 10**15 for tool in tools for meter in tool.cost}
            options = {"ceiling": "WRITE", "ttl": "365d", "budget": unlimited_budget} | options
            capabilities = {tool.capability for tool in tools} if capabilities is None else capabilities
        return await self.operator.issue_grant(tenant or self.tenant, agent, capabilities or (), **options)

    async def read_records(self, topic: str) -> list[Record]:
        log = self.operator.log
        return [
            record
            for partition_index in range(await log.fetch_partition_count(topic))
            async for batch in read_to_end(log, Partition(topic, partition_index))
            for record in batch
        ]

    async def read_journal(self, call_id: str | None = None) -> list[dict[str, Any]]:
        """Return the journal events of all tenants, or only those of `call_id`."""
        events = (
            event
            for record in await self.read_records("journal")
            for event in record_batch.iter_valid_messages(record.value)
        )
        return [event for event in events if call_id in (None, event.get("call"))]

    async def chain(self, tenant: str | None = None) -> list[dict[str, Any]]:
        """Return the tenant's audit chain, after waiting for it to catch up with the journal."""
        tenant = tenant or self.tenant
        expected_count = sum(event["tenant"] == tenant for event in await self.read_journal())
        async with asyncio.timeout(60):
            while len(records := await self.read_records(f"audit.{tenant}")) < expected_count:
                await asyncio.sleep(0.02)
        return [orjson.loads(record.value or b"") for record in records]
