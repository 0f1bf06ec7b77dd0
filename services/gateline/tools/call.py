"""The call metadata that is available to a running tool."""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from gateline.core.catalog import ToolSpec
from gateline.tools.errors import ToolExecutionError


@dataclass(frozen=True)
class AccessToken:
    value: str = field(repr=False)
    connection_id: str
    """It differs for each person, and changes with each consent."""


@dataclass
class TokenSource:
    """Gets the access token of one call's person, for the upstream at `resource`."""

    resource: str
    fetch_token: Callable[[str | None], Awaitable[AccessToken]]
    """Takes a token that the upstream has rejected, or None."""
    token: AccessToken | None = None
    """The latest. A loader's READs share it."""


@dataclass(slots=True)
class Call:
    """The caller's identity and the call's parameters, as verified by the gates."""

    tenant: str
    agent: str
    on_behalf_of: str | None = None
    mode: str = "paper"
    id: str = ""
    idempotency_key: str | None = None
    context: dict[str, Any] = field(default_factory=dict, repr=False)
    cost: dict[str, Decimal] = field(default_factory=dict)
    resource: Any = field(default=None, repr=False, kw_only=True)
    """What the tool's `resource_loader` returned, on which the policy and the approvers decided."""
    state: Any = field(default=None, repr=False)
    """The value that the registry's lifespan yielded."""
    log: Any = field(default=None, repr=False)
    """The executor's log connection, with the executor stage's permissions. Used by the memory tools."""
    spec: ToolSpec | None = field(default=None, repr=False, compare=False, kw_only=True)
    """The published definition, against which the gates checked the call."""
    traceparent: str | None = field(default=None, repr=False, compare=False, kw_only=True)
    token_source: TokenSource | None = field(default=None, repr=False, compare=False, kw_only=True)
    """Set by the executor if the toolset calls its upstream as each person."""
    function_started: bool = field(default=False, init=False, repr=False, compare=False)
    """Set by the toolset. Once true, even a refusal counts against the `calls` meter and the rate limit."""
    read_runner: Callable[[str, dict[str, Any]], Awaitable[Any]] | None = field(
        default=None, init=False, repr=False, compare=False
    )
    """Set by the toolset for an auxiliary function."""

    async def call_tool(self, name: str, arguments: dict[str, Any] | None = None) -> Any:
        """In a resource loader or a reconciler, run one of this toolset's READs and return its output."""
        if self.read_runner is None:
            raise ToolExecutionError("call_tool works only in a resource loader or a reconciler")
        return await self.read_runner(name, arguments or {})


running_call: ContextVar[Call | None] = ContextVar("gateline_call", default=None)


def mark_function_started() -> None:
    if call := running_call.get():
        call.function_started = True


def current_call() -> Call:
    """Returns the `Call` for which the current handler or hook is running."""
    call = running_call.get()
    if call is None:
        raise ToolExecutionError("current_call() works only in a tool or hook that the gateway is running")
    return call
