"""Memory tools for a model. The tenant, person, subject, mode and time all come from the call."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Annotated, Any

from pydantic import AwareDatetime, Field

from gateline.agent.erasure_labels import extract_subjects
from gateline.agent.memory.memory import Memory
from gateline.core.errors import ConfigError, CredentialError, UnavailableError
from gateline.core.limits import MODES
from gateline.core.sessions import UNCLASSIFIED_LABELS
from gateline.tools import CALLER, Call, SideEffect, ToolRefusal, ToolRegistry, tool

FactKey = Annotated[str, Field(min_length=1, max_length=200)]


class _MemoryPool:
    """One `Memory` per tenant, opened on the tenant's first call."""

    def __init__(self, exit_stack: AsyncExitStack) -> None:
        self._exit_stack = exit_stack
        self._memories: dict[str, Memory] = {}
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def open_memory(self, call: Call) -> Memory:
        async with self._locks[call.tenant]:
            if call.tenant not in self._memories:
                try:
                    memory = await self._exit_stack.enter_async_context(Memory(call.log, call.tenant))
                except (CredentialError, UnavailableError) as error:
                    raise ToolRefusal(
                        "the memory topic is unavailable. Only the toolset whose source is"
                        " `gateline.agent:memory_tools` may access it"
                    ) from error
                self._memories[call.tenant] = memory
        return self._memories[call.tenant]


@asynccontextmanager
async def _open_memory_pool() -> AsyncIterator[_MemoryPool]:
    async with AsyncExitStack() as exit_stack:
        yield _MemoryPool(exit_stack)


@contextmanager
def _refuse_on_config_error() -> Iterator[None]:
    """Convert `ConfigError` to `ToolRefusal`. `Memory` validates before writing, so nothing was written."""
    try:
        yield
    except ConfigError as error:
        raise ToolRefusal(str(error)) from None


def _get_subject(call: Call) -> str | None:
    if len(subjects := extract_subjects(call.context)) > 1:
        raise ToolRefusal(f"context.subject has {len(subjects)} subjects; a fact can have only one")
    return next(iter(subjects), None)


def _get_fact_owner(call: Call) -> str | None:
    """The person to whom this call's write belongs, or None if the tenant shares it."""
    scope = call.context.get("memory_scope", "person")
    if scope not in ("person", "tenant"):
        raise ToolRefusal('context.memory_scope must be "person" or "tenant"')
    return call.on_behalf_of if scope == "person" else None


@tool(capability="memory:write", side_effect=SideEffect.WRITE, idempotency_key=CALLER, modes=MODES)
async def remember(
    call: Call,
    text: Annotated[str, Field(min_length=1, max_length=8000)],
    key: FactKey | None = None,
    valid_from: AwareDatetime | None = None,
    valid_to: AwareDatetime | None = None,
) -> dict[str, Any]:
    """Keep one fact for later. To correct a fact, give its key. By default it is true from now on."""
    memory: Memory = await call.state.open_memory(call)
    with _refuse_on_config_error():
        fact = await memory.remember(
            text,
            key=key,
            subject=_get_subject(call),
            valid_from=valid_from,
            valid_to=valid_to,
            on_behalf_of=_get_fact_owner(call),
            call=call,
        )
    return {"key": fact.key}


@tool(capability="memory:write", side_effect=SideEffect.WRITE, idempotency_key=CALLER, modes=MODES)
async def retract(call: Call, key: FactKey) -> dict[str, Any]:
    """Note that the fact with this key is no longer true."""
    memory: Memory = await call.state.open_memory(call)
    with _refuse_on_config_error():
        await memory.retract(key, subject=_get_subject(call), on_behalf_of=_get_fact_owner(call), call=call)
    return {"key": key}


# A fact may repeat any text that another session has read.
@tool(capability="memory:read", side_effect=SideEffect.READ, labels=UNCLASSIFIED_LABELS)
async def recall(
    call: Call,
    query: Annotated[str, Field(max_length=1000)],
    valid_at: AwareDatetime | None = None,
    limit: Annotated[int, Field(ge=1, le=50)] = 10,
) -> list[dict[str, Any]]:
    """Find remembered facts by their words. Give valid_at to ask what was true at another time."""
    memory: Memory = await call.state.open_memory(call)
    with _refuse_on_config_error():
        # Another subject's facts would be copied into this call's records, where erasure would miss them.
        facts = await memory.search(
            query,
            as_of=call.context["as_of"],
            valid_at=valid_at,
            subjects={*extract_subjects(call.context), None},
            on_behalf_of=call.on_behalf_of,
            mode=call.mode,
            limit=limit,
        )
    return [fact.to_json() for fact in facts]


memory_tools = ToolRegistry([remember, retract, recall], lifespan=_open_memory_pool)
