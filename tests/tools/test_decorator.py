import enum
import functools
import socket
from datetime import date
from decimal import Decimal
from typing import Annotated, Any

import pytest
from pydantic import BaseModel, Field

from gateline.core.validation import Validator
from gateline.tools import (
    CALLER,
    Call,
    RegistryToolset,
    SideEffect,
    ToolAnnotations,
    ToolDefinitionError,
    ToolExecutionError,
    ToolRateLimit,
    ToolRefusal,
    ToolRegistry,
    tool,
)

declare_read_tool = tool(capability="c", side_effect=SideEffect.READ)


class Side(enum.Enum):
    BUY = "buy"


class Leg(BaseModel, strict=True):
    price: Decimal
    day: date


def place_order(order_id: str, price: float, call: Call, lots: Annotated[int, Field(gt=0)] = 1) -> dict:
    """Place an order.

    On paper.
    """
    return {"lots": lots, "tenant": call.tenant}


def declare_tool(function=place_order, **options):
    return tool(**{"capability": "c", "side_effect": "WRITE", "idempotency_key": CALLER} | options)(function)


async def get_tool_spec(declared_tool):
    return (await RegistryToolset(ToolRegistry([declared_tool])).load_catalog()).tools[0]


async def run_tool(declared_tool, arguments):
    return await RegistryToolset(ToolRegistry([declared_tool])).run(
        declared_tool.name, arguments, Call("acme", "bot")
    )


async def test_spec_comes_from_the_function_and_the_options():
    spec = await get_tool_spec(
        declare_tool(idempotency_key=["order_id"], timeout=10, rate_limit=ToolRateLimit(3))
    )
    assert (spec.name, spec.description) == ("place_order", "Place an order.\n\nOn paper.")
    assert (spec.side_effect, spec.key, spec.timeout, spec.tier) == ("WRITE", ["order_id"], 10, "Medium")
    assert spec.rate_limit == {"max_calls": 3, "window_seconds": 60}
    assert list(spec.input_schema["properties"]) == ["order_id", "price", "lots"]
    assert spec.input_schema["properties"]["lots"]["default"] == 1
    validator, valid = Validator(spec.input_schema), {"order_id": "A", "price": 1}
    assert validator.find_problem(valid) is None
    assert all(
        validator.find_problem(valid | invalid_arguments)
        for invalid_arguments in ({"call": 1}, {"lots": 0}, {"price": "1"})
    )


async def test_name_tier_and_annotations_can_be_set():
    spec = await get_tool_spec(declare_tool(name="desk.order", annotations=ToolAnnotations(destructive=True)))
    assert (spec.name, spec.tier, spec.annotations["destructive"]) == ("desk.order", "High", True)
    assert declare_tool(tier="Critical").get_security_tier() == "Critical"
    assert declare_read_tool(place_order).get_security_tier() == "Low"
    assert (await get_tool_spec(declare_tool(side_effect="PROPOSE", idempotency_key=None))).key is None


@pytest.mark.parametrize(
    ("cost", "constant", "factors"),
    [
        (100, "100", []),
        ("0.05", "0.05", []),
        ("price", "1", ["price"]),
        ("context.refund", "1", ["context.refund"]),
        (["price", 0.1, "lots", 3], "0.3", ["price", "lots"]),
        ([10**20 + 1, 10**20 + 1], str((10**20 + 1) ** 2), []),
    ],
)
async def test_cost_is_an_exact_constant_times_factors(cost, constant, factors):
    spec = await get_tool_spec(declare_tool(cost={"usd": cost}))
    assert spec.cost == {"usd": {"constant": constant, "factors": factors}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"idempotency_key": None}, "a WRITE needs"),
        ({"idempotency_key": []}, "list of argument names"),
        ({"idempotency_key": ["id"]}, "'id', which is no argument"),
        ({"idempotency_key": ["call"]}, "no argument"),
        ({"side_effect": "READ"}, "takes no idempotency_key"),
        ({"side_effect": "write"}, "none of READ"),
        ({"capability": "trade:*"}, "wildcard"),
        ({"cost": {"usd": "notional"}}, "'notional', which is no argument"),
        *[
            ({"cost": {"usd": invalid_cost}}, "cost in 'usd'")
            for invalid_cost in (-1, True, float("inf"), [], None, "context.")
        ],
        ({"cost": {"calls": 2}}, "already"),
        ({"cost": {"u s d": 2}}, "meter"),
        ({"timeout": 0}, "timeout"),
        ({"tier": "Top"}, "tier"),
        ({"name": "my tool"}, "tool name"),
        ({"annotations": ToolAnnotations(read_only=True)}, "read_only"),
    ],
)
def test_wrong_option_is_an_error_at_definition(options, cause):
    with pytest.raises(ToolDefinitionError, match=cause):
        declare_tool(**options)


def test_function_without_a_schema_is_an_error_at_definition():
    def take_untyped(x): ...
    def take_keywords(**x: int): ...
    def take_unresolved(x: "Missing"): ...  # noqa: F821, UP037
    def take_socket(x: socket.socket): ...
    def yield_output():
        yield

    causes = {
        take_untyped: "annotation",
        take_keywords: "name each",
        take_unresolved: "Missing",
        take_socket: "JSON",
        yield_output: "yield",
    }
    for function, cause in causes.items():
        with pytest.raises(ToolDefinitionError, match=cause):
            declare_read_tool(function)


def test_tool_runs_only_through_the_gateway():
    declared_tool = declare_tool()
    assert not callable(declared_tool)
    with pytest.raises(ToolExecutionError, match="gateway"):
        declared_tool.handler({})
    with pytest.raises(ToolExecutionError, match="gateway"):
        ToolRegistry([declared_tool]).call("place_order", {"order_id": "A", "price": 1})


async def test_function_gets_its_call_and_defaults():
    assert await run_tool(declare_tool(), {"order_id": "A", "price": 1}) == {"lots": 1, "tenant": "acme"}


async def test_arguments_arrive_as_annotated_and_output_leaves_as_json():
    @declare_read_tool
    async def get_quote(
        leg: Leg, fee: Decimal, side: Side, big: int, schema: str = Field("s"), _x: Any = None
    ):
        assert (fee, side, big, schema) == (Decimal("0.1"), Side.BUY, 2**64 - 1, "s")
        assert leg == Leg(price=Decimal("1.10"), day=date(2026, 1, 2))
        return {"leg": leg, "side": side}

    leg = {"price": "1.10", "day": "2026-01-02"}
    output = await run_tool(get_quote, {"leg": leg, "fee": 0.1, "side": "buy", "big": 2**64 - 1})
    assert output == {"leg": leg, "side": "buy"}


@pytest.mark.parametrize("arguments", [{"day": "2026-02-30"}, {"day": "2026-02-01", "fee": "NaN"}])
async def test_failed_conversion_is_a_refusal(arguments):
    @declare_read_tool
    def fail_if_called(day: date, fee: Decimal = Decimal(0)):
        raise AssertionError

    with pytest.raises(ToolRefusal, match=f"at /{list(arguments)[-1]}"):
        await run_tool(fail_if_called, arguments)


async def test_bound_methods_and_wrapped_async_functions_run():
    class Calculator:
        async def compute_double(self, n: int):
            return 2 * n

    method = Calculator().compute_double
    assert await run_tool(declare_read_tool(method), {"n": 2}) == 4
    assert (
        await run_tool(declare_read_tool(functools.wraps(method)(lambda **kw: method(**kw))), {"n": 2}) == 4
    )


async def test_a_timeout_takes_units_like_every_other_duration():
    @tool(capability="test", side_effect="READ", timeout="1m30s")
    def read_slowly() -> None:
        """Read."""

    (spec,) = (await RegistryToolset(ToolRegistry([read_slowly])).load_catalog()).tools
    assert spec.timeout == 90
