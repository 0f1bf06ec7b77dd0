"""An edit that would discard stored keys or spending is refused until it is confirmed."""

import pytest

from gateline import CALLER, SideEffect, ToolRateLimit, tool
from gateline.client.operator import DataLossError
from tests.client.editable_project import EditableProject

HOURLY_CAP = {"max": 1000, "per": "1h"}
DAILY_CAP = {"max": 1000, "per": "day"}


def define_payment(invoice_type=str, **overrides):
    def send_payment(invoice: invoice_type, amount: int) -> str:
        """Pay an invoice."""
        return "paid"

    options = {"capability": "pay", "side_effect": SideEffect.WRITE, "idempotency_key": ["invoice"]}
    return tool(**options | {"cost": {"usd": "amount"}} | overrides)(send_payment)


@tool(capability="mail", side_effect=SideEffect.WRITE, idempotency_key=CALLER)
def send_mail(recipient: str) -> str:
    """Send a message."""
    return "sent"


async def pay_invoice(project, invoice="1", amount=900):
    return await project.call("send_payment", {"invoice": invoice, "amount": amount})


def create_tenants(**caps):
    return {"tenants": {"acme": {"caps": caps}}}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"idempotency_key": ["invoice", "amount"]}, "idempotency_key changes"),
        ({"idempotency_key": CALLER}, "to CALLER"),
        ({"invoice_type": int}, "key argument invoice changes"),
        ({"name": "pay_invoice", "capability": "invoices"}, "renamed to pay_invoice"),
        ({"side_effect": SideEffect.READ, "idempotency_key": None}, "becomes a READ"),
    ],
)
@pytest.mark.parametrize("removed_in_between", [False, True])
async def test_an_edit_that_discards_keys_needs_confirmation(overrides, expected, removed_in_between):
    async with EditableProject(define_payment()) as project:
        await pay_invoice(project)
        if removed_in_between:
            await project.deploy_tools()
        published = dict((await project.operator.read_control()).tools)
        with pytest.raises(DataLossError, match=f"(?s)tool send_payment: .*{expected}.*--accept-data-loss"):
            await project.deploy_tools(define_payment(**overrides))
        assert (await project.operator.read_control()).tools == published

        assert await project.deploy_tools(define_payment(**overrides), accept_data_loss=True)
        assert await project.apply_config() == []


async def test_editing_a_tool_that_never_ran_needs_no_confirmation():
    async with EditableProject(define_payment(), send_mail) as project:
        assert (await project.call("send_mail", {"recipient": "ann"}, idempotency_key="1")).ok
        assert await project.deploy_tools(define_payment(idempotency_key=CALLER), send_mail)


async def test_replacing_a_tool_by_an_unrelated_one_loses_nothing():
    async with EditableProject(define_payment()) as project:
        await pay_invoice(project)
        await project.deploy_tools(send_mail)
        await project.deploy_tools(send_mail, define_payment())
        assert (await pay_invoice(project)).replayed


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (HOURLY_CAP, {"usd": HOURLY_CAP | {"by": "agent"}}),
        (HOURLY_CAP | {"by": "agent"}, {"usd": HOURLY_CAP}),
        (HOURLY_CAP, {"usd": HOURLY_CAP | {"per": "24h"}}),
        (HOURLY_CAP, {"usd": DAILY_CAP}),
        (DAILY_CAP, {"usd": DAILY_CAP | {"tz": "Asia/Tokyo"}}),
        (HOURLY_CAP, {"dollars": HOURLY_CAP}),
    ],
)
async def test_an_edit_that_discards_spending_needs_confirmation(before, after):
    async with EditableProject(define_payment(), **create_tenants(usd=before)) as project:
        assert (await pay_invoice(project)).ok
        for options in ({"dry_run": True}, {}):
            with pytest.raises(DataLossError, match=r"tenant acme: the cap on usd .* the 900 used"):
                await project.apply_settings(create_tenants(**after), **options)
        assert (await pay_invoice(project, "2")).code == "budget_exceeded"
        lines = await project.apply_config(accept_data_loss=True)
        assert any(line.startswith("tenant acme: caps.usd") for line in lines)


async def test_editing_a_cap_needs_no_confirmation_if_its_spending_still_counts_or_has_expired():
    async with EditableProject(define_payment(), **create_tenants(usd=HOURLY_CAP)) as project:
        await pay_invoice(project)
        await project.apply_settings(create_tenants(usd={"max": 1500, "per": "30m"}))
        assert (await pay_invoice(project, "2")).code == "budget_exceeded"
        await project.advance("2h")
        await project.apply_settings(create_tenants(usd=DAILY_CAP | {"by": "agent"}))


async def test_updating_a_tenant_at_run_time_needs_the_same_confirmation():
    async with EditableProject(define_payment(), **create_tenants(usd=HOURLY_CAP)) as project:
        await pay_invoice(project)
        with pytest.raises(DataLossError, match="the 900 used"):
            await project.operator.update_tenant("acme", caps={"usd": DAILY_CAP})
        await project.operator.update_tenant("acme", caps={"usd": DAILY_CAP}, accept_data_loss=True)
        assert (await project.operator.list_tenants())[0]["caps"]["usd"]["per"] == "day"


async def test_a_longer_rate_limit_window_needs_confirmation():
    async with EditableProject(define_payment(rate_limit=ToolRateLimit(3, 3600))) as project:
        await pay_invoice(project)
        with pytest.raises(DataLossError, match="tenant acme: the rate limit of tool send_payment"):
            await project.deploy_tools(define_payment(rate_limit=ToolRateLimit(3, 7200)))


async def test_apply_warns_that_a_new_cap_omits_uncapped_spending():
    async with EditableProject(define_payment(), **create_tenants()) as project:
        lines = await project.apply_settings(create_tenants(usd=HOURLY_CAP))
        assert any("the new cap on usd does not count what was spent while" in line for line in lines)
        assert await project.apply_config() == []
