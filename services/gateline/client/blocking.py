"""`Gateway` for scripts and threads that have no event loop."""

from collections.abc import Mapping
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any, Self

from anyio.from_thread import start_blocking_portal

from gateline.client.credentials import CredentialSource
from gateline.client.gateway import DEFAULT_TIMEOUT, Gateway, ToolOffer
from gateline.client.result import Result


class BlockingGateway:
    """A synchronous, thread-safe wrapper. Each method calls the `Gateway` method of the same name."""

    def __init__(self, gateway: Gateway) -> None:
        with ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal())
            self._gateway = stack.enter_context(self._portal.wrap_async_context_manager(gateway))
            self._exit_stack = stack.pop_all()

    @classmethod
    def connect(cls, tenant: str | None = None, *, credential: CredentialSource = None) -> Self:
        return cls(Gateway.connect(tenant, credential=credential))

    def select_tenant(self, name: str) -> Self:
        """Return a gateway for one tenant. It is open for as long as this one is."""
        selected = copy(self)
        selected._exit_stack = ExitStack()
        selected._gateway = self._portal.call(self._gateway.select_tenant, name)
        return selected

    def call(
        self, tool: str, arguments: Mapping[str, Any] | None = None, *, grant: str, **options: Any
    ) -> Result:
        return self._portal.call(partial(self._gateway.call, tool, arguments, grant=grant, **options))

    def acknowledge(self, result: Result, *, revoke: bool = False) -> None:
        self._portal.call(partial(self._gateway.acknowledge, result, revoke=revoke))

    def tools(self, grant: str, *, timeout: float = DEFAULT_TIMEOUT) -> list[ToolOffer]:
        return self._portal.call(partial(self._gateway.tools, grant, timeout=timeout))

    def wait(self, call_id: str, **options: Any) -> Result:
        return self._portal.call(partial(self._gateway.wait, call_id, **options))

    def confirm_call(self, result: Result | str, *, grant: str, **options: Any) -> Result:
        return self._portal.call(partial(self._gateway.confirm_call, result, grant=grant, **options))

    def withdraw(self, call_id: str, *, timeout: float = DEFAULT_TIMEOUT) -> Result:
        return self._portal.call(partial(self._gateway.withdraw, call_id, timeout=timeout))

    def close(self) -> None:
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
