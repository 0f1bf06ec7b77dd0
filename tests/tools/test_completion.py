import asyncio
import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateline import CALLER, Status
from gateline.testing import Sandbox
from gateline.tools import (
    Call,
    HookError,
    RegistryToolset,
    ToolCrashed,
    ToolDefinitionError,
    ToolRegistry,
    tool,
)
from tests.deployment import ALLOW_ALL


def wrap_in_sync_function(function):
    return functools.wraps(function)(lambda *arguments, **keywords: function(*arguments, **keywords))


def build_registry(handler):
    registry = ToolRegistry()
    registry.register("send_payment", "", {"type": "object"}, {}, handler)
    return registry


def build_handlers(effects):
    async def yield_async(arguments=None):
        yield 1
        effects.append("paid")

    def yield_sync(arguments):
        yield 1
        effects.append("paid")

    async def run_async(arguments):
        await asyncio.sleep(0)
        return list(yield_sync(arguments))

    async def return_unawaited(arguments):
        return run_async(arguments)

    async def return_task(arguments):
        return asyncio.create_task(run_async(arguments))

    async def return_generator(arguments):
        return yield_sync(arguments)

    class Awaitable:
        def __init__(self, arguments):
            pass

        def __await__(self):
            return run_async({}).__await__()

    def return_future(arguments):
        with ThreadPoolExecutor() as pool:
            return pool.submit(list, yield_sync(arguments))

    return {
        "async generator": yield_async,
        "wrapped async generator": wrap_in_sync_function(yield_async),
        "partial async generator": functools.partial(yield_async),
        "generator": yield_sync,
        "unawaited coroutine": return_unawaited,
        "task": return_task,
        "generator from a coroutine": return_generator,
        "awaitable": Awaitable,
        "future": return_future,
    }


@pytest.mark.parametrize("kind", build_handlers([]))
async def test_handler_that_defers_its_body_is_run_to_the_end(kind):
    registry = build_registry(build_handlers(effects := [])[kind])
    assert await RegistryToolset(registry).run("send_payment", {}, Call("acme", "bot")) == [1]
    assert effects == ["paid"]


async def test_wrapped_async_generator_write_runs_once_before_it_is_ok():
    effects = []

    @tool(capability="c", side_effect="WRITE", idempotency_key=CALLER)
    @wrap_in_sync_function
    async def send_payment(amount: int):
        effects.append(amount)
        yield "paid"

    async with Sandbox(ToolRegistry([send_payment]), ALLOW_ALL) as sandbox:
        results = [await sandbox.call("send_payment", {"amount": 5}, idempotency_key="k") for _ in range(2)]
    assert [(result.status, result.replayed) for result in results] == [(Status.OK, False), (Status.OK, True)]
    assert effects == [5]


async def test_generator_write_that_raises_midway_is_unknown():
    def send_payment(arguments):
        yield "started"
        raise ConnectionError

    async with Sandbox(build_registry(send_payment), ALLOW_ALL) as sandbox:
        assert (await sandbox.call("send_payment", {}, idempotency_key="k")).status == Status.UNKNOWN


async def test_context_manager_is_refused_by_name():
    @contextlib.contextmanager
    def send_payment(arguments: dict):
        yield

    catalog = await RegistryToolset(build_registry(send_payment)).load_catalog()
    assert "context manager" in catalog.withheld["send_payment"]
    with pytest.raises(ToolDefinitionError, match=r"'send_payment'.*context manager"):
        tool(capability="c", side_effect="READ")(send_payment)
    with pytest.raises(ToolCrashed, match="ContextManager"):
        await RegistryToolset(build_registry(wrap_in_sync_function(send_payment))).run(
            "send_payment", {}, Call("acme", "bot")
        )


async def test_wrapped_generator_pre_hook_vetoes_the_call():
    def reject_call(name, arguments):
        yield
        raise HookError("no")

    registry = build_registry(dict)
    registry.hooks.register_pre_hook(wrap_in_sync_function(reject_call))
    with pytest.raises(HookError):
        await RegistryToolset(registry).run("send_payment", {}, Call("acme", "bot"))
