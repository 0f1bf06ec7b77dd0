"""Clients that serve every tenant of a prefix credential on one set of connections."""

import asyncio
from contextlib import AsyncExitStack
from copy import copy
from typing import Any, Self, override
from weakref import WeakValueDictionary

from gateline.client.request_dispatcher import RequestDispatcher
from gateline.client.request_sender import RequestSender
from gateline.client.session import TenantSession
from gateline.core import signing
from gateline.core.errors import CredentialError, GatelineError
from gateline.core.names import check_name
from gateline.core.tenant_scopes import covers_tenant, is_prefix_scope
from gateline.stream.log import OutgoingRecord, Partition


class MultiTenantSession(TenantSession):
    _selections: WeakValueDictionary[str, Self] | None = None
    """By tenant, the clients that are in use. Weak references, since a request can name any tenant."""
    _owns_connections = True

    def select_tenant(self, name: str) -> Self:
        """Return a client for one tenant, on this one's connections. It stays open until this one closes."""
        if self._selections is None:
            raise GatelineError("this client is not open: call `select_tenant` inside `async with`")
        self._check_tenant(check_name("tenant", name))
        if (selected := self._selections.get(name)) is None:
            selected = self._selections[name] = copy(self)
            selected._selected_tenant, selected._owns_connections = name, False
            selected._reset_tenant_state()
        return selected

    @override
    async def open(self) -> Self:
        return await super().open() if self._owns_connections else self

    @override
    async def aclose(self) -> None:
        if self._owns_connections:
            await super().aclose()

    @override
    async def _initialize_session(self) -> None:
        await super()._initialize_session()
        selections: dict[str, Any] = {self._selected_tenant or f"{self.credential.tenant}": self}
        self._selections = WeakValueDictionary(selections)
        self._reset_tenant_state()

    def _check_tenant(self, name: str) -> None:
        """Raise if the client itself must refuse the tenant `name`."""

    def _reset_tenant_state(self) -> None:
        """Replace the attributes that the clients of two tenants must not share."""


class HarnessSession(MultiTenantSession):
    """Signs proposals for the selected tenant, and reads that tenant's results from its first request on."""

    @override
    async def _initialize_session(self) -> None:
        await super()._initialize_session()
        self._requests: Partition | RequestSender = Partition("proposals", self.partition)
        # A shared sender must flush before the dispatchers close, so they have a stack of their own.
        self._dispatcher_stack = await self._exit_stack.enter_async_context(AsyncExitStack())
        if is_prefix_scope(self.credential.tenant or ""):
            self._requests = sender = RequestSender(self.log, self._requests)
            self._exit_stack.push_async_callback(sender.aclose)
            await sender.start_loop()
        else:
            await self._open_dispatcher()

    @override
    def _check_tenant(self, name: str) -> None:
        """The grant gate would dead-letter the proposal, so the caller would get no result."""
        if not covers_tenant(scope := self.credential.tenant or "", name):
            raise CredentialError(f"the credential covers {scope!r}, not {name!r}")

    @override
    def _reset_tenant_state(self) -> None:
        self._open_lock = asyncio.Lock()
        self._dispatcher: RequestDispatcher | None = None

    async def _open_dispatcher(self) -> RequestDispatcher:
        async with self._open_lock, AsyncExitStack() as stack:
            if self._dispatcher is None:
                self._signing_key = signing.derive_signing_key(self.credential.secret)
                self._headers = [(signing.CREDENTIAL_HEADER, self.credential.id.encode())]
                if self.tenant != self.credential.tenant:
                    self._signing_key = signing.derive_tenant_key(self._signing_key, self.tenant.encode())
                    self._headers.append((signing.TENANT_HEADER, self.tenant.encode()))
                dispatcher = RequestDispatcher(self.log, self._requests, Partition(f"results.{self.tenant}"))
                stack.push_async_callback(dispatcher.aclose)
                await dispatcher.start_loops()
                stack.pop_all()
                self._dispatcher = dispatcher
                # The bound method is also the strong reference that keeps this client in `_selections`.
                self._dispatcher_stack.push_async_callback(self._close_dispatcher)
            return self._dispatcher

    async def _close_dispatcher(self) -> None:
        if self._dispatcher:
            await self._dispatcher.aclose()

    def _sign_record(self, call_id: str, value: bytes) -> OutgoingRecord:
        signature = (signing.SIGNATURE_HEADER, signing.compute_signature(self._signing_key, value))
        # The `/` says that this client needs no copy of the result under the bare id.
        return f"{call_id}/".encode(), value, [*self._headers, signature]
