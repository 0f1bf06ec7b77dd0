"""A synchronous wrapper of `Sandbox`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from anyio.from_thread import BlockingPortal

from gateline.client.session import ClientSession
from gateline.testing.sandbox import Sandbox


class BlockingSandbox:
    """Proxies every attribute of the sandbox, and of the clients that it returns, as a blocking call."""

    def __init__(self, portal: BlockingPortal, target: Sandbox | ClientSession) -> None:
        self._portal, self._target = portal, target

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._target, name)
        return (
            partial(self._call_blocking, attribute)
            if inspect.iscoroutinefunction(attribute)
            else self._wrap_session(attribute)
        )

    def _call_blocking(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        return self._wrap_session(self._portal.call(partial(method, *arguments, **options)))

    def _wrap_session(self, value: Any) -> Any:
        return BlockingSandbox(self._portal, value) if isinstance(value, ClientSession) else value
