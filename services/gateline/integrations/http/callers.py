"""Bearer authentication. Each request is served with the credential whose secret it presents."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, Request

from gateline.client.credentials import Credential
from gateline.client.session import DIRECTORY_PARTITION, TenantSession
from gateline.core.errors import CredentialError, GatelineError
from gateline.stream.log import Log

logger = logging.getLogger("gateline.http")

LogFactory = Callable[[Credential], Log]

_RECHECK_INTERVAL_SECONDS = 1.0
"""How often to check for new and retired credentials."""


class ForbiddenError(GatelineError):
    """The request is not permitted, even with a valid credential."""


class Caller:
    """One credential, with the clients and caches that were created for it."""

    def __init__(self, credential: Credential, log_factory: LogFactory) -> None:
        self.credential, self.tenant = credential, str(credential.tenant)
        self._log_factory = log_factory
        self._instances: dict[object, Any] = {}
        self._exit_stack = AsyncExitStack()
        self._open_lock, self._check_lock = asyncio.Lock(), asyncio.Lock()
        self._checked_at, self._directory_end = float("-inf"), -1

    def require_role(self, *roles: str) -> Caller:
        if self.credential.role not in roles:
            raise ForbiddenError(
                f"the credential's role is {self.credential.role}; this route needs {' or '.join(roles)}"
            )
        return self

    async def get_client[Client: TenantSession](self, client_type: type[Client]) -> Client:
        if client_type not in self._instances:
            async with self._open_lock:
                if client_type not in self._instances:
                    new_client = client_type(self.credential, self._log_factory(self.credential))
                    self._instances[client_type] = await self._exit_stack.enter_async_context(new_client)
        client: Client = self._instances[client_type]
        return client

    def get_or_create[T](self, factory: Callable[..., T], *arguments: Any) -> T:
        """Returns this credential's instance of `factory`, such as a cache, creating it on first use."""
        if factory not in self._instances:
            self._instances[factory] = created = factory(*arguments)
            if hasattr(created, "aclose"):
                self._exit_stack.push_async_callback(created.aclose)
        instance: T = self._instances[factory]
        return instance

    async def check_credential(self) -> None:
        """Raises `CredentialError` if the deployment has retired the credential."""
        if time.monotonic() - self._checked_at < _RECHECK_INTERVAL_SECONDS:
            return
        async with self._check_lock:
            if time.monotonic() - self._checked_at >= _RECHECK_INTERVAL_SECONDS:
                (end,) = await (await self.get_client(TenantSession)).log.fetch_end_offsets(
                    [DIRECTORY_PARTITION]
                )
                if end != self._directory_end:
                    async with TenantSession(self.credential, self._log_factory(self.credential)):
                        self._directory_end = end
                self._checked_at = time.monotonic()

    async def aclose(self) -> None:
        self._instances = {}
        await self._exit_stack.aclose()


class CallerRegistry:
    """The tenant credentials in a directory. Operator and stage credentials are never accepted."""

    def __init__(self, directory: Path, log_factory: LogFactory) -> None:
        self.directory, self.log_factory = directory, log_factory
        self._files: dict[Path, tuple[int, Credential | None]] = {}
        self._by_id: dict[str, Caller] = {}
        self._by_secret: dict[bytes, Caller] = {}
        self._auditor_ids: dict[str, str] = {}
        self._valid_id: str | None = None
        self._replaced: list[Caller] = []
        self._scanned_at = float("-inf")
        self._update_callers(self._scan_directory())

    @property
    def all_callers(self) -> list[Caller]:
        return list(self._by_id.values())

    async def find_by_secret(self, secret: str) -> Caller:
        digest = _hash_secret(secret)
        return await self._find_caller(lambda: self._by_secret.get(digest))

    async def find_by_id(self, credential_id: str) -> Caller:
        return await self._find_caller(lambda: self._by_id.get(credential_id))

    async def find_auditor(self, tenant: str) -> Caller:
        """Returns a valid auditor of `tenant`. After a rotation, the directory may also hold retired ones."""

        def list_candidates() -> list[Caller]:
            callers = [c for c in self.all_callers if (c.tenant, c.credential.role) == (tenant, "auditor")]
            # Checking a retired credential opens a connection, so the last valid one comes first.
            return sorted(callers, key=lambda c: c.credential.id != self._auditor_ids.get(tenant))

        if not list_candidates():
            self._rescan_if_due()
        for caller in list_candidates():
            with suppress(CredentialError):
                await caller.check_credential()
                self._auditor_ids[tenant] = caller.credential.id
                return caller
        raise ForbiddenError("this server holds no auditor's credential for the tenant")

    async def check_readiness(self) -> None:
        """Raises a `GatelineError` unless Kafka is reachable and accepts one of the credentials."""
        # Checking a retired credential opens a connection, so the last valid one comes first.
        for caller in sorted(self.all_callers, key=lambda c: c.credential.id != self._valid_id):
            with suppress(CredentialError):
                await caller.check_credential()
                self._valid_id = caller.credential.id
                return
        raise CredentialError(f"{self.directory} has no valid credential of a tenant")

    async def watch_directory(self) -> None:
        """Rescans the directory until cancelled, so that deleting a credential's file disables it."""
        while True:
            await asyncio.sleep(5 * _RECHECK_INTERVAL_SECONDS)
            self._update_callers(await asyncio.to_thread(self._scan_directory))
            while self._replaced:
                await self._replaced.pop().aclose()

    async def aclose(self) -> None:
        await asyncio.gather(*(caller.aclose() for caller in (*self.all_callers, *self._replaced)))

    async def _find_caller(self, lookup: Callable[[], Caller | None]) -> Caller:
        if (caller := lookup()) is None:
            self._rescan_if_due()
            caller = lookup()
        if caller is None:
            raise CredentialError("this server does not know the credential")
        await caller.check_credential()
        return caller

    def _rescan_if_due(self) -> None:
        if time.monotonic() - self._scanned_at > _RECHECK_INTERVAL_SECONDS:
            self._update_callers(self._scan_directory())

    def _scan_directory(self) -> list[Credential]:
        files = {}
        for path in self.directory.rglob("*.json"):
            try:
                modified_ns = path.stat().st_mtime_ns
            except OSError:
                continue  # The file was deleted during the scan.
            cached = self._files.get(path)
            files[path] = (
                cached if cached and cached[0] == modified_ns else (modified_ns, _load_credential(path))
            )
        self._files, self._scanned_at = files, time.monotonic()
        return [credential for _, credential in files.values() if credential and credential.tenant]

    def _update_callers(self, credentials: list[Credential]) -> None:
        previous, self._by_id = self._by_id, {}
        for credential in {credential.id: credential for credential in credentials}.values():
            is_unchanged = credential.id in previous and previous[credential.id].credential == credential
            self._by_id[credential.id] = (
                previous.pop(credential.id) if is_unchanged else Caller(credential, self.log_factory)
            )
        self._replaced += previous.values()
        self._by_secret = {_hash_secret(caller.credential.secret): caller for caller in self.all_callers}


def _load_credential(path: Path) -> Credential | None:
    try:
        return Credential.load(path)
    except CredentialError as error:
        logger.warning("%s", error)
        return None


def _hash_secret(secret: str) -> bytes:
    """Secrets are looked up by digest, so that lookup timing does not leak them."""
    return hashlib.sha256(secret.encode()).digest()


async def authenticate_request(request: Request, *roles: str) -> Caller:
    if isinstance(session_caller := request.scope.get("caller"), Caller):  # Set by the console's routes.
        return session_caller.require_role(*roles)
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise CredentialError("send the `secret` of a tenant's credential as `Authorization: Bearer SECRET`")
    caller: Caller = await request.app.state.callers.find_by_secret(secret.strip())
    request.scope["tenant"] = caller.tenant
    return caller.require_role(*roles)


def _create_role_dependency(*roles: str) -> Callable[[Request], Awaitable[Caller]]:
    async def authenticate_caller(request: Request) -> Caller:
        return await authenticate_request(request, *roles)

    return authenticate_caller


HarnessCaller = Annotated[Caller, Depends(_create_role_dependency("harness"))]
IssuerCaller = Annotated[Caller, Depends(_create_role_dependency("issuer"))]
ApproverCaller = Annotated[Caller, Depends(_create_role_dependency("approver"))]
AuditorCaller = Annotated[Caller, Depends(_create_role_dependency("auditor"))]
ApproverOrAuditorCaller = Annotated[Caller, Depends(_create_role_dependency("approver", "auditor"))]
AnyRoleCaller = Annotated[Caller, Depends(_create_role_dependency("harness", "approver", "auditor"))]
