import asyncio
import subprocess
import sys
import threading
import traceback
from contextlib import asynccontextmanager, contextmanager

import pytest

from gateline.core.errors import ConfigError
from gateline.core.settings import ToolsetSettings
from gateline.tools import (
    Call,
    HookError,
    RegistryToolset,
    ToolCrashed,
    ToolExecutionError,
    ToolFailed,
    ToolRefusal,
    ToolRegistry,
    current_call,
    load_toolset,
)


def build_toolset(handler, pre=None, post=None, lifespan=None):
    registry = ToolRegistry(lifespan=lifespan)
    registry.register("t", "", {}, {}, handler)
    if pre:
        registry.hooks.register_pre_hook(pre)
    if post:
        registry.hooks.register_post_hook(post)
    return RegistryToolset(registry)


def run_tool(toolset, arguments=None, tenant="acme"):
    return toolset.run("t", arguments or {}, Call(tenant, "bot"))


def build_raising_function(error):
    def raise_error(*arguments):
        raise error

    return raise_error


def to_async(function):
    async def handle_call(arguments):
        await asyncio.sleep(0)
        return function(arguments)

    return handle_call


class BlockingFunction:
    """A blocking function that returns when the test sets `released`."""

    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()

    def __call__(self, *arguments):
        self.entered.set()
        return {"opened": self.released.wait(10)}

    async def start_call(self, toolset):
        task = asyncio.create_task(run_tool(toolset))
        assert await asyncio.to_thread(self.entered.wait, 10)
        return task


sync_and_async = pytest.mark.parametrize(
    "adapt_handler", [lambda function: function, to_async], ids=["sync", "async"]
)


@sync_and_async
async def test_each_concurrent_handler_sees_its_own_call(adapt_handler):
    toolset = build_toolset(adapt_handler(lambda arguments: current_call().tenant))
    tenants = [f"t{n}" for n in range(20)]
    assert await asyncio.gather(*(run_tool(toolset, tenant=tenant) for tenant in tenants)) == tenants
    await run_tool(toolset)
    with pytest.raises(ToolExecutionError):
        current_call()


async def test_threads_are_as_many_as_needed_and_reused():
    barrier = threading.Barrier(60, timeout=10)
    toolset = build_toolset(lambda arguments: (barrier.wait(), threading.get_native_id())[1])
    async with toolset.serve_tools():
        first, second = [set(await asyncio.gather(*(run_tool(toolset) for _ in range(60)))) for _ in range(2)]
    assert len(first) == 60
    assert first == second


@sync_and_async
@pytest.mark.parametrize("error", [ToolRefusal("closed"), KeyError("x")])
async def test_handler_exception_propagates(adapt_handler, error):
    with pytest.raises(type(error)) as raised:
        await run_tool(build_toolset(adapt_handler(build_raising_function(error))))
    assert raised.value is error


@sync_and_async
@pytest.mark.parametrize(
    "error", [SystemExit, KeyboardInterrupt, asyncio.CancelledError, HookError, StopIteration]
)
async def test_control_flow_exception_from_a_handler_is_wrapped(adapt_handler, error):
    with pytest.raises((ToolCrashed, RuntimeError)):
        await run_tool(build_toolset(adapt_handler(build_raising_function(error()))))


@sync_and_async
async def test_hooks_cannot_change_the_arguments_but_may_replace_the_output(adapt_handler):
    toolset = build_toolset(
        adapt_handler(lambda arguments: arguments["legs"].pop()),
        pre=lambda name, arguments: arguments["legs"].append(999),
        post=lambda name, arguments, output: [name, arguments, output, current_call().tenant],
    )
    assert await run_tool(toolset, {"legs": [1]}) == ["t", {"legs": [1]}, 1, "acme"]


@pytest.mark.parametrize("error", [HookError("no"), ToolRefusal("no"), KeyError(), KeyboardInterrupt()])
async def test_any_pre_hook_error_is_a_veto(error):
    with pytest.raises(HookError):
        await run_tool(
            build_toolset(build_raising_function(AssertionError()), pre=build_raising_function(error))
        )


@pytest.mark.parametrize(
    "error", [HookError, ToolRefusal, ToolFailed, KeyError, SystemExit, KeyboardInterrupt]
)
async def test_failed_post_hook_is_done_and_shows_no_output(error):
    def redact_output(name, arguments, output):
        raise error(output)

    with pytest.raises(ToolFailed) as raised:
        await run_tool(build_toolset(lambda arguments: "sec" + "ret", post=redact_output))
    assert raised.value.__context__ is None
    assert "secret" not in "".join(traceback.format_exception(raised.value))


async def test_non_json_output_is_returned_unchanged():
    output = object()
    assert await run_tool(build_toolset(lambda arguments: output)) is output


async def test_cancelled_run_gives_its_threads_real_outcome():
    blocking_function = BlockingFunction()
    task = await blocking_function.start_call(build_toolset(blocking_function))
    for _ in range(2):
        task.cancel()
        await asyncio.sleep(0.01)
    assert not task.done()
    blocking_function.released.set()
    assert await task == {"opened": True}


async def sleep_long(arguments):
    await asyncio.sleep(60)


@pytest.mark.parametrize("handler", [sleep_long, lambda arguments: sleep_long(arguments)])
async def test_cancelled_async_handler_stops(handler):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run_tool(build_toolset(handler)), 0.05)


async def test_run_cancelled_in_a_pre_hook_never_starts_the_tool():
    blocking_function = BlockingFunction()
    task = await blocking_function.start_call(
        build_toolset(build_raising_function(AssertionError()), pre=blocking_function)
    )
    task.cancel()
    blocking_function.released.set()
    with pytest.raises(HookError):
        await task


def test_hung_tool_does_not_block_exit():
    program = """
import asyncio, threading
from gateline.tools import *
registry = ToolRegistry()
registry.register("t", "", {}, {}, lambda arguments: threading.Event().wait())
async def main():
    toolset = RegistryToolset(registry)
    async with toolset.serve_tools():
        task = asyncio.create_task(toolset.run("t", {}, Call("acme", "bot")))
        await asyncio.sleep(0.05)
    print(type((await asyncio.gather(task, return_exceptions=True))[0]).__name__)
asyncio.run(main())
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60) == b"ToolCrashed\n"


@pytest.mark.parametrize("form", range(6))
async def test_lifespan_of_any_form_gives_the_state_and_closes(form):
    events = []

    def open_pool():
        events.append("open")
        yield "pool"
        events.append("close")

    async def open_pool_async():
        with contextmanager(open_pool)() as pool:
            yield pool

    managers = [contextmanager(open_pool), asynccontextmanager(open_pool_async)]
    lifespan = [open_pool, open_pool_async, *managers, *(manager() for manager in managers)][form]
    toolset = build_toolset(lambda arguments: current_call().state, lifespan=lifespan)
    with pytest.raises(ToolRefusal):
        await run_tool(toolset)
    async with toolset.serve_tools():
        assert (await run_tool(toolset), events) == ("pool", ["open"])
    assert events == ["open", "close"]


async def test_lifespan_that_is_no_context_manager_is_refused():
    with pytest.raises(ConfigError, match="lifespan"):
        async with build_toolset(dict, lifespan=lambda: "pool").serve_tools():
            pass


async def test_local_calls_are_refused_only_while_serving():
    registry = ToolRegistry()
    registry.register("t", "", {}, {}, dict)
    async with RegistryToolset(registry).serve_tools():
        with pytest.raises(ToolExecutionError, match="serves"):
            registry.call("t", {})
    assert registry.call("t", {}) == {}


async def test_digest_is_the_catalogs_and_an_unknown_tool_has_none():
    toolset = build_toolset(dict)
    assert toolset.get_digest("t") == (await toolset.load_catalog()).tools[0].digest
    assert toolset.get_digest("other") is None
    with pytest.raises(ToolRefusal):
        await toolset.run("other", {}, Call("acme", "bot"))


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "desk_tools.py").write_text(
        "from gateline.tools import ToolRegistry\n"
        "registry = ToolRegistry()\n"
        "registry.register('t', '', {}, {}, dict)\n"
    )
    (tmp_path / "desk_broken.py").write_text("import desk_missing\n")
    yield tmp_path
    sys.modules.pop("desk_tools", None)


async def test_toolset_loads_from_the_project_directory(project):
    assert await run_tool(load_toolset(ToolsetSettings("desk_tools:registry"), project), {"a": 1}) == {"a": 1}


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "needs a source"),
        ("desk_tools", "module:object"),
        ("desk_absent:registry", "there is no module 'desk_absent'"),
        ("desk_broken:registry", "raised ModuleNotFoundError: No module named 'desk_missing'"),
        ("desk_tools:other", "has no 'other'"),
        ("desk_tools:ToolRegistry", "not a ToolRegistry"),
    ],
)
def test_wrong_source_is_reported_with_its_cause(project, source, cause):
    with pytest.raises(ConfigError, match=cause):
        load_toolset(ToolsetSettings(source), project)
