"""A function runs only with the values on which the gates decided."""

import dataclasses
import math
import uuid
from collections.abc import Iterable
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    RootModel,
    SecretStr,
    WithJsonSchema,
    model_validator,
)
from pydantic.alias_generators import to_camel

from gateline import Code
from gateline.testing import Sandbox
from gateline.tools import Call, RegistryToolset, ToolDefinitionError, ToolRefusal, ToolRegistry, tool
from tests.deployment import ALLOW_ALL

ID = "0190c0de-0000-7000-8000-00000000abcd"


class Options(BaseModel):
    force: bool = True
    note: str | None = None


class DefaultFactories(BaseModel):
    tags: list[str] = Field(default_factory=list)
    regions: list[str] = Field(default_factory=lambda: ["eu"])
    options: Options = Field(default_factory=Options)


class Channel(Enum):
    EMAIL = "email"


class ConstantFactories(BaseModel):
    fee: Decimal = Field(default_factory=lambda: Decimal("1.50"))
    discount: Decimal = Field(default_factory=Decimal)
    channels: list[Channel] = Field(default_factory=lambda: [Channel.EMAIL])


class GeneratedList(BaseModel):
    ids: tuple[str, ...] = Field(default_factory=lambda: tuple(str(uuid.uuid4()) for _ in "ab"))


class GeneratedId(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


class InfiniteDefault(BaseModel):
    limit: float = math.inf


class CamelCaseModel(BaseModel, alias_generator=to_camel, extra="allow"):
    dry_run: bool = False
    repo_name: str = Field("r", validation_alias=AliasChoices("repo", "repository"))


class SelfModifyingModel(BaseModel):
    force: bool = Field(False, exclude=True)

    @model_validator(mode="after")
    def set_force(self):
        self.force = True
        return self


class Row(TypedDict):
    __pydantic_config__ = ConfigDict(alias_generator=to_camel)
    unit_price: Decimal
    note: NotRequired[str]


@dataclasses.dataclass
class OrderLine:
    quantity: int = 1
    tags: list[str] = dataclasses.field(default_factory=list)


class And(BaseModel):
    op: Literal["and"]
    args: list[And | Or]


class Or(BaseModel):
    op: Literal["or"]
    args: list[And | Or]


class Not(BaseModel):
    op: Literal["not"]
    args: list[Annotated[Not | Exists, Field(discriminator="op")]]


class Exists(BaseModel):
    op: Literal["exists"]
    args: list[Annotated[Not | Exists, Field(discriminator="op")]]


def build_registry(annotation, received):
    @tool(capability="c", side_effect="READ")
    def record_value(value: annotation) -> None:
        received.append(value)

    return ToolRegistry([record_value])


async def run_tool(registry, raw_value):
    await RegistryToolset(registry).run("record_value", {"value": raw_value}, Call("acme", "bot"))


def build_nested_filter(operator, depth):
    return {"op": operator, "args": [build_nested_filter(operator, depth - 1)] if depth else []}


@pytest.mark.parametrize(
    ("annotation", "raw_value", "expected"),
    [
        (Decimal, "4.50", 4.5),
        (Decimal | None, "1e3", 1000),
        (Annotated[Decimal, WithJsonSchema({"type": "string"})], "4.50", 4.5),
        (ConstantFactories, {}, {"fee": 1.5, "discount": 0, "channels": ["email"]}),
        (Decimal | str, "all", "all"),
        (float | str, "5", "5"),
        (set[Decimal], ["10", 9], [10, 9]),
        (frozenset[str], ["b", "a"], ["b", "a"]),
        (dict[int, Options], {"1": {}}, {"1": {"force": True, "note": None}}),
        (DefaultFactories, {}, {"tags": [], "regions": ["eu"], "options": {"force": True, "note": None}}),
        (CamelCaseModel, {"extra": 1}, {"dryRun": False, "repo": "r", "extra": 1}),
        (Row, {"unitPrice": "2.5"}, {"unitPrice": 2.5}),
        (OrderLine, {}, {"quantity": 1, "tags": []}),
        (OrderLine | Options, {"force": False}, {"force": False, "note": None}),
        (RootModel[list[Decimal]], ["1"], [1]),
        (datetime, "2026-01-14T09:00:00.000+00:00", "2026-01-14T09:00:00.000+00:00"),
        (SecretStr, "token", "token"),
        (Base64Bytes, "iVBORw==", "iVBORw=="),
        (Json[list[int]], "[1]", "[1]"),
        (Any, {"a": ["5", 1.0]}, {"a": ["5", 1.0]}),
        (Annotated[str, AfterValidator(str.upper)], "A1", "A1"),
    ],
)
async def test_hook_sees_the_effective_value_and_the_function_runs(annotation, raw_value, expected):
    registry, hook_values = build_registry(annotation, received := []), []
    registry.hooks.register_pre_hook(lambda name, arguments: hook_values.append(arguments["value"]))
    await run_tool(registry, raw_value)
    assert (hook_values, len(received)) == ([expected], 1)


@pytest.mark.parametrize(
    ("annotation", "raw_value", "expected_message"),
    [
        (Annotated[str, AfterValidator(str.lower)], "ROOT", 'write it as "root"'),
        (Annotated[int, AfterValidator(abs)], -7, "write it as 7"),
        (list[uuid.UUID], [ID.upper()], f'/value/0: .* write it as "{ID}"'),
        (date, "1768348800", 'write it as "2026-01-14"'),
        (Path, "public//./x", 'write it as "public/x"'),
        (float, 2**53 + 1, "write it as 9007199254740992"),
        (dict[int, int], {"01": 1}, 'write it as {"1":1}'),
        (SelfModifyingModel, {}, "/value/force: .* write it as true"),
        (GeneratedId, {}, "/value/id: .* send a value"),
        (GeneratedList, {}, "/value/ids: .* send a value"),
        (InfiniteDefault, {}, "/value/limit: .* send a value"),
        (OrderLine | Options, {"quantity": 2, "force": False}, "/value/"),
        (Annotated[int, AfterValidator(lambda cents: cents * 100)], 5, "convert it inside the function$"),
        (Annotated[str, AfterValidator(lambda name: {"password": name})], "db", "inside the function$"),
    ],
)
async def test_value_that_conversion_changes_is_refused_with_the_form_to_use(
    annotation, raw_value, expected_message
):
    with pytest.raises(ToolRefusal, match=expected_message):
        await run_tool(build_registry(annotation, received := []), raw_value)
    assert received == []


async def test_model_still_knows_which_fields_the_caller_set():
    await run_tool(build_registry(Options, received := []), {"note": "x"})
    assert received[0].model_dump(exclude_unset=True) == {"note": "x"}


async def test_unknown_default_and_unlisted_field_are_refused_by_the_schema_gate():
    async with Sandbox(build_registry(GeneratedId, received := []), ALLOW_ALL) as sandbox:
        values = [{}, {"id": ID, "dry_run": True}, {"id": ID}]
        codes = [(await sandbox.call("record_value", {"value": value})).code for value in values]
    assert (codes, len(received)) == ([Code.ARGUMENTS_INVALID, Code.ARGUMENTS_INVALID, None], 1)


def test_lazily_converted_argument_is_an_error_at_definition():
    with pytest.raises(ToolDefinitionError, match="use list"):
        build_registry(Iterable[int], [])


async def test_union_that_pydantic_would_convert_in_exponential_time_is_refused():
    registry = build_registry(And | Or, received := [])
    await run_tool(registry, build_nested_filter("or", 8))
    with pytest.raises(ToolRefusal, match="too deeply"):
        await run_tool(registry, build_nested_filter("or", 30))
    await run_tool(build_registry(Not, received), build_nested_filter("not", 30))
    assert len(received) == 2


async def test_key_object_must_be_sent_with_its_defaults():
    registry, received = ToolRegistry(), []
    invoice = {"properties": {"number": {}, "currency": {"default": "USD"}}}
    manifest = {"idempotency_key": ["invoice"]}
    schema = {"properties": {"invoice": invoice}}
    registry.register("pay", "", schema, {}, received.append, capability_manifest=manifest)
    async with Sandbox(registry, ALLOW_ALL) as sandbox:
        refused = await sandbox.call("pay", {"invoice": {"number": 1}})
        assert (await sandbox.call("pay", {"invoice": {"number": 1, "currency": "USD"}})).ok
    assert refused.detail.unwrap_untrusted().endswith('write it as {"number":1,"currency":"USD"}')
    assert len(received) == 1


async def test_call_parked_by_the_first_release_still_matches_its_tool():
    class Options(BaseModel):
        force: bool = True
        tags: list[str] = Field(default_factory=list)

    @tool(capability="c", side_effect="WRITE", idempotency_key=["order"], cost={"usd": "amount"})
    def pay_order(order: str, amount: Decimal, options: Options): ...

    (spec,) = (await RegistryToolset(ToolRegistry([pay_order])).load_catalog()).tools
    assert spec.matches_digest("5b24fbe50600ec6fa67d81f8559de5b2")
