from datetime import date
from enum import Enum
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from gateline.core.catalog import ToolSpec
from gateline.core.validation import Validator
from gateline.evals.examples import generate_example, generate_violations


class LegSide(Enum):
    BUY = "buy"


class OrderLeg(BaseModel):
    side: LegSide
    price: Annotated[float, Field(gt=0, lt=0.5)]
    rest: OrderLeg | None


class MultiLegOrder(BaseModel):
    iban: Annotated[str, Field(pattern=r"^[A-Z]{2}\d{2}[A-Z0-9]{11,30}$")]
    note: Annotated[str, Field(min_length=30, max_length=40)]
    lots: Annotated[int, Field(ge=150, le=1000, multiple_of=100)]
    debt: Annotated[int, Field(lt=-5)]
    day: date
    kind: Literal["spot", "forward"]
    tags: Annotated[set[str], Field(min_length=3)]
    pair: tuple[int, str]
    legs: list[OrderLeg]


def make_tool_spec(schema, **options):
    return ToolSpec("t", "", schema, "c", "WRITE", **options)


def test_an_example_satisfies_patterns_bounds_references_and_recursion():
    schema = MultiLegOrder.model_json_schema()
    example = generate_example(make_tool_spec(schema), {"kind": "forward"})
    assert Validator(schema).find_problem(example) is None
    assert MultiLegOrder.model_validate(example).kind == "forward"
    assert example == generate_example(make_tool_spec(schema), {"kind": "forward"})


def test_optional_arguments_used_by_the_key_or_the_cost_are_generated():
    schema = {"properties": {"id": {"type": ["null", "string"]}, "usd": {"type": "number"}, "other": {}}}
    tool = make_tool_spec(
        schema, key=["id"], cost={"usd": {"constant": "1", "factors": ["usd", "context.rate"]}}
    )
    assert generate_example(tool, {}) == {"id": "1-example-id", "usd": 1}


@pytest.mark.parametrize(
    "rules", [{"not": {}}, {"type": "array", "minItems": 10**9}, {"$ref": "#"}, {"pattern": r"^\p{Han}$"}]
)
def test_an_unsatisfiable_or_unsupported_schema_has_no_example(rules):
    assert (
        generate_example(
            make_tool_spec({"type": "object", "properties": {"a": rules}, "required": ["a"]}), {}
        )
        is None
    )


def test_each_violation_changes_one_argument_and_fails_validation():
    schema = {"properties": {"n": {"type": "integer", "maximum": 9}, "s": {"enum": ["ab"]}, "any": {}}}
    assert dict(generate_violations(make_tool_spec(schema), {"n": 1, "s": "ab"})) == {
        "n of the wrong type": {"n": {"$ne": None}},
        "n past its maximum": {"n": 10},
        "s of the wrong type": {"s": {"$ne": None}},
        "s with a hidden character": {"s": "a\u200bb"},
    }
