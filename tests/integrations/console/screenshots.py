"""Saves a screenshot of every console page after an hour of generated calls.

Usage: python -m tests.integrations.console.screenshots OUTPUT_DIRECTORY [desktop] [dark] [phone]
"""

import asyncio
import math
import os
import random
import sys
from datetime import UTC, datetime, timedelta

from playwright.async_api import async_playwright

from gateline import CALLER, SideEffect, ToolRegistry, tool
from gateline.integrations.console.links import create_sign_in_link
from gateline.testing import Sandbox
from tests.integrations.console.support import CHROMIUM_ARGUMENTS, publish_health, publish_view
from tests.integrations.http.support import serve_http_api
from tests.programs import find_chromium

POLICY = """package gateline

default decision := {"effect": "ALLOW"}

decision := {"effect": "DENY", "reasons": ["the desk is closed"]} if input.context.desk == "closed"

decision := {"effect": "REQUIRE_APPROVAL", "approvers": 2, "reasons": [reason]} if {
    reason := "refunds over 500 usd need two approvers"
    input.action.arguments.amount > 500
}
"""
CUSTOMERS = ["Northwind Freight", "Contoso Paper", "Fabrikam Ltd", "Tailspin Travel", "Müller GmbH"]
VIEWPORTS = {"desktop": (1280, 900, "light"), "dark": (1280, 900, "dark"), "phone": (390, 844, "light")}


@tool(capability="refund", side_effect=SideEffect.WRITE, idempotency_key=CALLER, cost={"usd": "amount"})
def refund_order(order_id: str, customer: str, amount: float, notify: bool = True) -> dict:
    """Refund an order."""
    if order_id == "A-10442":
        raise ConnectionError("the bank closed the connection")
    return {"refund_id": f"re_{order_id[2:]}"}


@tool(capability="read", side_effect=SideEffect.READ)
def get_order(order_id: str) -> dict:
    """Return an order."""
    return {"order_id": order_id, "status": "delivered"}


async def generate_hour_of_calls(sandbox):
    """Returns the calls that are parked at the end."""
    rng = random.Random(1)
    grants = [
        await sandbox.grant(agent=agent, budget={"usd": 40_000}, on_behalf_of=person)
        for agent, person in (("support", "carol"), ("returns", "dave"), ("billing", None))
    ]
    read_grant = await sandbox.grant(["read"], agent="research")

    def generate_order_id():
        return f"A-{rng.randrange(20000, 30000)}"

    def refund(amount, grant=None, order_id=None, **options):
        order_id = order_id or generate_order_id()
        arguments = {"order_id": order_id, "customer": rng.choice(CUSTOMERS), "amount": amount}
        grant = grant or rng.choice(grants)
        return sandbox.call("refund_order", arguments, grant=grant, idempotency_key=order_id, **options)

    for minute in range(58):
        calls = [
            sandbox.call("get_order", {"order_id": generate_order_id()}, grant=read_grant)
            for _ in range(round(12 + 6 * math.sin(minute / 7) + rng.random() * 6))
        ]
        calls += [refund(rng.randrange(2000, 18000) / 100) for _ in range(rng.randrange(2, 8))]
        calls += [refund(90, context={"desk": "closed"}) for _ in range(rng.random() < 0.3)]
        calls += [refund("all") for _ in range(rng.random() < 0.15)]
        calls += [refund(400, read_grant) for _ in range(22 if minute == 41 else 0)]
        await asyncio.gather(*calls)
        await sandbox.advance(59)
    await refund(120, order_id="A-10442")
    rationale = "The parcel arrived damaged, and the customer's photos match the carrier's report."
    return [
        await refund(amount, rationale=rationale, context={"desk": "eu"})
        for amount in (2400, 980.5, 1750, 640, 3100)
    ]


async def main(output_directory, *viewport_names):
    os.environ["GATELINE_ACTOR"] = "erin"
    settings = {
        "tenants": {"acme": {"approvers": ["alice", "bob"], "caps": {"usd": {"max": "50000", "per": "24h"}}}}
    }
    start = datetime.now(UTC) - timedelta(minutes=57)
    async with (
        Sandbox(ToolRegistry([refund_order, get_order]), POLICY, settings=settings, now=start) as sandbox,
        serve_http_api(sandbox) as url,
        async_playwright() as playwright,
    ):
        approved, signed, *_ = await generate_hour_of_calls(sandbox)
        await sandbox.operator.update_tenant("acme", caps={"usd": {"max": "60000", "per": "24h"}})
        for parked in (approved, signed):
            await (await sandbox.approver("bob")).approve(parked.id, "Checked with the carrier.")
        await sandbox.approve(approved, "alice")
        await sandbox.wait_until_idle()
        await sandbox.chain()
        await publish_view(sandbox, {})
        browser = await playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_ARGUMENTS)
        addresses_by_credential = {
            ("approver", "alice"): {
                "inbox": "inbox",
                "request": f"inbox/{signed.id}",
                "closed": f"inbox/{approved.id}",
                "history": "history",
            },
            ("auditor", None): {name: name for name in ("pipeline", "calls", "audit", "changes")}
            | {"call": f"call/{approved.id}"},
        }
        for viewport_name in viewport_names or VIEWPORTS:
            width, height, color_scheme = VIEWPORTS[viewport_name]
            await publish_health(sandbox, stopped=["executor.desk"] if color_scheme == "dark" else [])
            page = await browser.new_page(
                viewport={"width": width, "height": height}, color_scheme=color_scheme
            )
            page.on("pageerror", lambda error: print(error.stack))
            for (role, user_name), addresses in addresses_by_credential.items():
                await page.goto(create_sign_in_link(sandbox.load_credential(role, name=user_name), url))
                await page.wait_for_selector("nav")
                for name, address in addresses.items():
                    await page.goto(f"{url}/#{address}")
                    await page.wait_for_timeout(1200 if name == "request" else 300)
                    await page.wait_for_selector(".loading", state="detached")
                    path = f"{output_directory}/{viewport_name}-{name}.png"
                    await page.screenshot(path=path, full_page=name not in ("calls", "audit"))
            await page.close()
        await browser.close()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
