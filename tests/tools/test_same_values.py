"""For generated signatures and schemas: policy, cost, key, approver and tool see equal values."""

import inspect
import random
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel, Field, create_model

from gateline import Code, ToolRegistry, current_call, tool
from gateline.testing import Sandbox
from tests.auditor.bank import connect_auditor

TOOL_COUNT = 8
ENGINE = f"{__name__}:RecordingEngine"
POLICY_INPUTS = {}


class RecordingEngine:
    version = "1"

    async def decide(self, input):
        POLICY_INPUTS[input["action"]["tool"]] = input
        return {"effect": "REQUIRE_APPROVAL"}


@dataclass
class GeneratedType:
    """One type, as an annotation and as a JSON Schema."""

    annotation: Any
    schema: dict
    sample: Callable[[], tuple[Any, Any]]
    """Returns a value to send, and the effective value that is expected for it."""
    is_scalar: bool = False


def generate_scalar(rng, kind):
    def generate_sample():
        cents = rng.randrange(1, 100_000)
        if kind is Decimal:
            return rng.choice([f"{cents / 100:.2f}", f"{cents}e-2", cents / 100]), cents / 100
        value = {int: cents, str: str(cents), bool: cents % 2 == 0}[kind]
        return value, value

    schemas = {
        Decimal: {"type": ["number", "string"], "format": "decimal"},
        int: {"type": "integer"},
        str: {"type": "string"},
        bool: {"type": "boolean"},
    }
    return GeneratedType(kind, schemas[kind], generate_sample, is_scalar=True)


def generate_type(rng, depth):
    kind = rng.choice(["scalar", "object", "object", "list", "map", "optional"]) if depth else "scalar"
    if kind == "scalar":
        return generate_scalar(rng, rng.choice([Decimal, int, str, bool]))
    if kind == "object":
        return generate_object(rng, {f"f{index}": generate_type(rng, depth - 1) for index in range(3)})
    inner = generate_type(rng, depth - 1)

    def generate_sample():
        pairs = [inner.sample() for _ in range(2)]
        if kind == "optional":
            return rng.choice([*pairs, (None, None)])
        columns = zip(*pairs, strict=True)
        return tuple(
            list(column) if kind == "list" else dict(zip("ab", column, strict=True)) for column in columns
        )

    annotation, schema = {
        "list": (list[inner.annotation], {"type": "array", "items": inner.schema}),
        "map": (dict[str, inner.annotation], {"type": "object", "additionalProperties": inner.schema}),
        "optional": (inner.annotation | None, {"anyOf": [inner.schema, {"type": "null"}]}),
    }[kind]
    return GeneratedType(annotation, schema, generate_sample)


def generate_object(rng, members, required=()):
    defaults = {
        name: generated_type.sample()
        for name, generated_type in members.items()
        if generated_type.is_scalar and name not in required and rng.random() < 0.7
    }
    fields, properties = {}, []
    for name, generated_type in members.items():
        default = generated_type.annotation(defaults[name][0]) if name in defaults else ...
        if isinstance(default, Decimal):
            default = Decimal(str(defaults[name][0]))
        fields[name] = generated_type.annotation, Field(default)
        properties.append(
            {name: generated_type.schema | ({"default": defaults[name][0]} if name in defaults else {})}
        )

    def generate_sample():
        raw_arguments, expected = {}, {}
        for name, generated_type in members.items():
            if name in defaults and rng.random() < 0.6:
                expected[name] = defaults[name][1]
            else:
                raw_arguments[name], expected[name] = generated_type.sample()
        return raw_arguments, expected

    branches = {"allOf": [{"properties": property_schema} for property_schema in properties]}
    flat_schema = {
        "properties": {
            name: schema for property_schema in properties for name, schema in property_schema.items()
        }
    }
    model = create_model(f"Model{rng.getrandbits(32)}", **fields)
    return GeneratedType(model, {"type": "object"} | rng.choice([branches, flat_schema]), generate_sample)


def convert_received(value, expected):
    """The JSON value of what a tool received. A JSON handler reads a decimal from its text."""
    if isinstance(value, BaseModel):
        value = dict(value)
    if isinstance(value, dict):
        return {name: convert_received(member, expected.get(name)) for name, member in value.items()}
    if isinstance(value, list):
        return [convert_received(*pair) for pair in zip(value, expected, strict=True)]
    return float(value) if isinstance(value, Decimal | str) and isinstance(expected, float) else value


def add_tool(registry, name, generated_type, is_typed, calls):
    def record_call(**arguments):
        calls.setdefault(name, []).append((arguments, current_call().cost["usd"]))

    options = {"capability": "c", "idempotency_key": ["order"], "cost": {"usd": ["price", "quantity"]}}
    if not is_typed:
        return registry.register(
            name,
            "",
            generated_type.schema,
            {},
            lambda arguments: record_call(**arguments),
            capability_manifest=options,
        )
    fields = generated_type.annotation.model_fields
    record_call.__annotations__ = {field: info.annotation for field, info in fields.items()}
    record_call.__signature__ = inspect.Signature(
        inspect.Parameter(
            field,
            inspect.Parameter.KEYWORD_ONLY,
            default=inspect.Parameter.empty if info.is_required() else info.default,
        )
        for field, info in fields.items()
    )
    return registry.add(tool(name=name, side_effect="WRITE", **options)(record_call))


@pytest.mark.parametrize("is_typed", [True, False], ids=["signature", "schema"])
@pytest.mark.parametrize("seed", range(3))
async def test_policy_cost_key_approver_and_tool_see_equal_values(seed, is_typed):
    rng, registry, calls, samples = random.Random(seed), ToolRegistry(), {}, {}
    for name in (f"tool{index}" for index in range(TOOL_COUNT)):
        kinds = {"order": str, "price": Decimal, "quantity": int}
        members = {member: generate_scalar(rng, kind) for member, kind in kinds.items()}
        generated_type = generate_object(rng, members | {"body": generate_type(rng, 3)}, required=["order"])
        add_tool(registry, name, generated_type, is_typed, calls)
        samples[name] = generated_type.sample()

    async with Sandbox(registry, settings={"policy": {"engine": ENGINE}}) as sandbox:
        approver, grant = await sandbox.approver("alice"), await sandbox.grant(budget={"usd": 10**12})
        for name, (raw_arguments, expected) in samples.items():
            unlisted = await sandbox.call(name, raw_arguments | {"dry_run": True}, grant=grant)
            assert unlisted.code == Code.ARGUMENTS_INVALID
            parked = await sandbox.call(name, raw_arguments, grant=grant)
            assert parked.approval_id, parked.for_model()
            request = await approver.show(parked.approval_id)
            await sandbox.approve(parked)
            assert (await sandbox.wait(parked)).ok
            # Another representation of the same values has the same key, and must not run again.
            await sandbox.call(name, expected, grant=grant)

            ((received, cost),) = calls[name]
            assert POLICY_INPUTS[name]["action"]["arguments"] == expected
            assert request.effective_arguments == expected
            assert convert_received(received, expected) == expected
            assert cost == Decimal(str(expected["price"])) * expected["quantity"]
            assert POLICY_INPUTS[name]["usage"]["grant"]["usd"]["cost"] == float(cost)
        assert await approver.pending() == []
        POLICY_INPUTS.clear()
        await (await connect_auditor(sandbox)).replay(ENGINE)
    replayed = {name: policy_input["action"]["arguments"] for name, policy_input in POLICY_INPUTS.items()}
    assert replayed == {name: expected for name, (_, expected) in samples.items()}
