"""Edits to a tool that change no meaning keep its stored keys and its parked calls."""

from dataclasses import replace
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import Field

from gateline import SideEffect, tool
from gateline.core.catalog import ToolSpec
from tests.client.editable_project import EditableProject

ARGUMENTS = {"account": "a-1", "invoice": "i-1"}


def define_payment(executions, key=("account", "invoice"), description="The invoice.", cost=None):
    @tool(capability="pay", side_effect=SideEffect.WRITE, idempotency_key=list(key), cost=cost or {})
    def send_payment(account: str, invoice: Annotated[str, Field(description=description)]) -> int:
        """Pay an invoice."""
        executions.append(invoice)
        return len(executions)

    return send_payment


def create_spec(schema):
    return ToolSpec("send_payment", "Pay.", schema, "pay", "WRITE", ["a", "b"])


@pytest.mark.parametrize("removed_in_between", [False, True])
async def test_a_retry_replays_after_the_key_is_reordered(removed_in_between):
    executions = []
    async with EditableProject(define_payment(executions)) as project:
        await project.call("send_payment", ARGUMENTS)
        if removed_in_between:
            await project.deploy_tools()
        await project.deploy_tools(define_payment(executions, key=["invoice", "account"]))
        assert (await project.call("send_payment", ARGUMENTS)).replayed
        assert executions == ["i-1"]
        assert await project.apply_config() == []


@pytest.mark.parametrize("parked_by_first_release", [False, True])
async def test_a_parked_call_runs_after_its_tool_is_reworded(monkeypatch, parked_by_first_release):
    executions = []
    async with EditableProject(define_payment(executions)) as project:
        with monkeypatch.context() as patch:
            if parked_by_first_release:
                patch.setattr(ToolSpec, "digest", property(lambda spec: spec.literal_digest))
            parked = await project.call("send_payment", ARGUMENTS, context={"park": True})
        for description in ("Its number.", "The invoice's number."):
            await project.deploy_tools(define_payment(executions, ["invoice", "account"], description))
        await project.approve(parked)
        assert (await project.wait(parked)).ok
        assert executions == ["i-1"]
        assert await project.apply_config() == []


async def test_a_first_release_digest_still_matches_if_the_upgrade_rewords_a_decimal():
    def define_refund(description):
        @tool(capability="refund", side_effect=SideEffect.WRITE, idempotency_key=["order"])
        def refund_order(order: str, amount: Annotated[Decimal, Field(description=description)]) -> None:
            """Refund an order."""

        return refund_order

    async with EditableProject(define_refund("Dollars.")) as project:
        released = replace(
            (await project.operator.read_control()).tools["refund_order"], annotated_schema=None
        )
        await project.operator.commit_change(
            lambda change: change.put_entry("tools", "refund_order", released)
        )
        await project.deploy_tools(define_refund("US dollars."))
        assert (
            (await project.operator.read_control())
            .tools["refund_order"]
            .matches_digest(released.literal_digest)
        )


def test_the_digest_ignores_documentation_at_any_depth_and_the_order_of_sets():
    def create_schema(text, order):
        item = {"title": text, "enum": order, "examples": [text]}
        return {
            "description": text,
            "required": order,
            "properties": {"a": {"anyOf": [{"items": item}]}, "b": {"$ref": "#/$defs/B"}},
            "$defs": {"B": {"additionalProperties": {"description": text}}},
        }

    original, reworded = (create_spec(create_schema(*edit)) for edit in [("x", [*"ab"]), ("y", [*"ba"])])
    assert replace(reworded, key=["b", "a"]).matches_digest(original.digest)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"properties": {"description": {"maxLength": 1}}}, {"properties": {"description": {}}}),
        ({"properties": {"title": {}}}, {"properties": {}}),
        ({"default": {"description": "x"}}, {"default": {"description": "y"}}),
        ({"enum": [{"title": "x"}]}, {"enum": [{"title": "y"}]}),
        ({"const": {"required": [1, 2]}}, {"const": {"required": [2, 1]}}),
        ({"prefixItems": [True, False]}, {"prefixItems": [False, True]}),
    ],
)
def test_the_digest_covers_data_that_is_named_like_a_keyword(before, after):
    original, edited = create_spec(before), create_spec(after)
    assert not edited.matches_digest(original.digest)
    assert not edited.matches_digest(original.literal_digest)


async def test_a_new_cost_invalidates_every_earlier_digest():
    async with EditableProject(define_payment([])) as project:
        original = (await project.operator.read_control()).tools["send_payment"]
        await project.deploy_tools(define_payment([], description="Reworded."))
        await project.deploy_tools(define_payment([], description="Reworded.", cost={"usd": 1}))
        edited = (await project.operator.read_control()).tools["send_payment"]
        assert not any(map(edited.matches_digest, (original.digest, original.literal_digest, None)))
