"""Base classes of the clients, which own a credential, a log and the resources to close."""

from contextlib import AsyncExitStack
from typing import Self

import msgspec

from gateline.client.credentials import Credential, CredentialSource, find_credential
from gateline.core.directory import CredentialLocation
from gateline.core.errors import ConfigError, CredentialError, UnavailableError
from gateline.core.tenant_scopes import is_prefix_scope
from gateline.stream.log import Log, Partition, read_to_end

DIRECTORY_PARTITION = Partition("directory")


class ClientSession:
    def __init__(self, credential: Credential, log: Log | None = None) -> None:
        self.credential = credential
        if log is None:
            # Imported lazily, so that in-memory tests do not load aiokafka.
            from gateline.stream.kafka.log import KafkaLog

            log = KafkaLog(credential.connection_settings)
        self.log: Log = log
        self._exit_stack = AsyncExitStack()

    async def open(self) -> Self:
        """Open the client without `async with`. The caller must call `aclose`."""
        self._exit_stack.push_async_callback(self.log.aclose)
        try:
            await self._initialize_session()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def aclose(self) -> None:
        await self._exit_stack.aclose()

    async def __aenter__(self) -> Self:
        return await self.open()

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    async def _initialize_session(self) -> None:
        raise NotImplementedError


class TenantSession(ClientSession):
    """A client for one tenant. Opening it raises `CredentialError` if the credential is not registered."""

    partition: int
    _selected_tenant: str | None = None

    @classmethod
    def _from_source(cls, role: str, tenant: str | None, source: CredentialSource) -> Self:
        session = cls(find_credential(role, tenant, source=source))
        session._selected_tenant = tenant
        return session

    @property
    def tenant(self) -> str:
        assert self.credential.tenant is not None, "only operators and stages have no tenant"
        if is_prefix_scope(tenant := self._selected_tenant or self.credential.tenant):
            raise ConfigError(f"this credential covers the tenants {tenant!r}: select one")
        return tenant

    async def _initialize_session(self) -> None:
        if not await self.log.fetch_partition_count(DIRECTORY_PARTITION.topic):
            raise UnavailableError("this cluster has no Gateline topics: run `gateline apply`")
        fingerprint, entry = self.credential.fingerprint.encode(), None
        async for records in read_to_end(self.log, DIRECTORY_PARTITION):
            entry = next((record.value for record in reversed(records) if record.key == fingerprint), entry)
        if entry is None:
            raise CredentialError(
                "the credential is not registered in this deployment: it is wrong or retired"
            )
        self.partition = msgspec.json.decode(entry, type=CredentialLocation)["partition"]
