"""Gives each tenant's auditor a call index on disk, and keeps it current so that erasures reach it."""

import asyncio
import logging
from pathlib import Path

from fastapi import Request

from gateline.auditor import Auditor
from gateline.auditor.call_index.location import locate_server_indexes
from gateline.core.errors import GatelineError
from gateline.integrations.http.callers import Caller, CallerRegistry, ForbiddenError

logger = logging.getLogger("gateline.http")

UPDATE_TIMEOUT = 3.0
"""How many seconds a request waits for the index to catch up, before it is answered as not current."""
_FOLLOW_INTERVAL = 5.0


class IndexRegistry:
    def __init__(self, callers: CallerRegistry, directory: Path | None) -> None:
        """Without `directory`, indexes are temporary files. Each is built when it is first used."""
        self._callers, self._used_tenants = callers, set[str]()
        self._directory = directory and locate_server_indexes(directory, callers.directory)

    async def get_auditor(self, caller: Caller) -> Auditor:
        """Return the tenant's auditor. It can read every call, so filter its results for an approver."""
        auditor = await self._open_auditor(caller.tenant)
        self._used_tenants.add(caller.tenant)
        return auditor

    async def follow_chains(self) -> None:
        while True:
            files = self._directory.glob("*.sqlite") if self._directory else ()
            for tenant in self._used_tenants.union(file.stem for file in files):
                try:
                    await self._update_index(tenant)
                except (GatelineError, OSError) as error:
                    logger.warning("the search index of %s could not be updated: %s", tenant, error)
            await asyncio.sleep(_FOLLOW_INTERVAL)

    async def _update_index(self, tenant: str) -> None:
        try:
            auditor = await self._open_auditor(tenant)
        except ForbiddenError:
            await self._delete_index(tenant)
        else:
            await auditor.call_index.update_index(timeout=1)

    async def _delete_index(self, tenant: str) -> None:
        """The auditor's credential is missing or retired, so no erasure could reach the index any more."""
        self._used_tenants.discard(tenant)
        for caller in self._callers.all_callers:
            if (caller.tenant, caller.credential.role) == (tenant, "auditor"):
                await caller.aclose()
        for file in self._directory.glob(f"{tenant}.sqlite*") if self._directory else ():
            file.unlink(missing_ok=True)

    async def _open_auditor(self, tenant: str) -> Auditor:
        auditor = await (await self._callers.find_auditor(tenant)).get_client(Auditor)
        auditor.index_path = self._directory and self._directory / f"{tenant}.sqlite"
        return auditor


async def get_indexed_auditor(request: Request, caller: Caller) -> Auditor:
    indexes: IndexRegistry = request.app.state.indexes
    return await indexes.get_auditor(caller)
