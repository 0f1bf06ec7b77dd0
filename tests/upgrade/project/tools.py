"""Tools as a user of the release wrote them. Each run appends its first argument to ledger.txt."""

import asyncio
from decimal import Decimal
from pathlib import Path

from pydantic import BaseModel, Field

from gateline import CALLER, SideEffect, ToolRateLimit, ToolRegistry, tool

LEDGER = Path(__file__).with_name("ledger.txt")
WRITE = {"capability": "billing", "side_effect": SideEffect.WRITE}


def record_run(name):
    with LEDGER.open("a") as ledger:
        print(name, file=ledger)
    return f"done {name}"


@tool(**WRITE, idempotency_key=["invoice"], cost={"usd": "amount"})
def send_payment(invoice: str, amount: float, currency: str = "USD") -> str:
    output = record_run(invoice)
    if invoice.startswith("unknown") and LEDGER.read_text().split().count(invoice) == 1:
        raise ConnectionError
    return output


class RefundOptions(BaseModel):
    tags: list[str] = Field(default_factory=list)
    fee: Decimal = Field(default_factory=lambda: Decimal("1.50"))


@tool(**WRITE, idempotency_key=["invoice"])
def refund_invoice(invoice: str, amount: Decimal, options: RefundOptions) -> str:
    return f"{record_run(invoice)}: {amount - options.fee}"


@tool(**WRITE, idempotency_key=["order", "line"])
def send_shipment(order: str, line: int) -> str:
    """The key's arguments are not in alphabetical order."""
    return record_run(order)


@tool(**WRITE, idempotency_key=["account", "credit", "fee"])
def update_account(account: str, credit: Decimal, fee: float) -> str:
    """The key has arguments that have several equivalent representations."""
    return record_run(account)


@tool(**WRITE, idempotency_key=CALLER)
def send_message(text: str) -> str:
    return record_run(text)


@tool(**WRITE, idempotency_key=["booking"], cost={"seats": "seats", "rooms": "rooms"})
def create_booking(booking: str, seats: int, rooms: int) -> str:
    return record_run(booking)


@tool(**WRITE, idempotency_key=["booking"], cost={"beds": "beds"})
def book_beds(booking: str, beds: int) -> str:
    return record_run(booking)


@tool(capability="billing", side_effect=SideEffect.READ, rate_limit=ToolRateLimit(2, window_seconds=86400))
def get_report() -> str:
    return "report"


registry = ToolRegistry(
    [
        send_payment,
        refund_invoice,
        send_shipment,
        update_account,
        send_message,
        book_beds,
        create_booking,
        get_report,
    ]
)


async def wait_for_unblocking(name):
    """Record the run. A call named `blocked-...` then waits until the file `unblock` exists."""
    output = record_run(name)
    while name.startswith("blocked") and not LEDGER.with_name("unblock").exists():
        await asyncio.sleep(0.05)
    return output


@tool(**WRITE, idempotency_key=["name"], timeout=60)
async def send_transfer(name: str) -> str:
    return await wait_for_unblocking(name)


@tool(**WRITE, idempotency_key=["name"], timeout=0.2)
async def send_instant_transfer(name: str) -> str:
    return await wait_for_unblocking(name)


transfer_registry = ToolRegistry([send_transfer, send_instant_transfer])
