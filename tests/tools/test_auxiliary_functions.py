"""Auxiliary functions take some of a tool's arguments by name, in every way of declaring a tool."""

import threading
from decimal import Decimal

import pytest

from gateline import Call, SideEffect, ToolRegistry, tool
from gateline.tools import RegistryToolset, ToolCrashed, ToolDefinitionError, current_call

SCHEMA = {
    "type": "object",
    "properties": {"order_id": {"type": "string"}, "region": {"default": "eu"}, "note": {}},
}


def define_tool(loader):
    @tool(capability="orders", side_effect=SideEffect.READ, resource_loader=loader)
    def get_order(order_id: str, amount: Decimal, region: str = "eu") -> None: ...

    return ToolRegistry([get_order])


def register_tool(loader):
    registry = ToolRegistry()
    registry.register("get_order", "", SCHEMA, {}, dict, capability_manifest={"resource_loader": loader})
    return registry


async def run_loader(registry, **arguments):
    toolset = RegistryToolset(registry)
    async with toolset.serve_tools():
        return await toolset.run_function("get_order", "resource_loader", arguments, Call("acme", "bot"))


async def load_order(order_id, region, note, call):
    return {"order": order_id, "region": region, "note": note, "tenant": call.tenant}


async def test_a_sync_function_gets_the_values_that_the_tool_would_get_on_a_thread():
    def load(amount, region, caller: Call, unrelated=7):
        assert threading.current_thread() is not threading.main_thread()
        return [type(amount).__name__, region, caller is current_call(), unrelated]

    assert await run_loader(define_tool(load), order_id="A1", amount="1.50") == ["Decimal", "eu", True, 7]


@pytest.mark.parametrize("loader", [load_order, f"{__name__}:load_order"], ids=["function", "reference"])
async def test_a_manifest_names_a_function_directly_or_by_reference(loader):
    expected = {"order": "A1", "region": "eu", "note": None, "tenant": "acme"}
    assert await run_loader(register_tool(loader), order_id="A1") == expected


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (lambda order: None, "takes 'order', which is no argument"),
        (lambda **arguments: None, "'arguments' is variadic keyword"),
        (lambda: (yield), "cannot yield"),
        ("json:load_order", "cannot load the resource_loader 'json:load_order'"),
        (7, "resource_loader must be a function"),
    ],
)
async def test_an_invalid_function_is_reported_when_the_tool_is_declared(loader, message):
    with pytest.raises(ToolDefinitionError, match=message):
        define_tool(loader)
    assert message in (await RegistryToolset(register_tool(loader)).load_catalog()).withheld["get_order"]


async def test_a_function_cannot_stop_the_event_loop():
    async def load():
        raise SystemExit

    with pytest.raises(ToolCrashed):
        await run_loader(register_tool(load))
