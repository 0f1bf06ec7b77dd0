import asyncio
from collections import Counter
from dataclasses import dataclass, field

import pytest

from gateline import CALLER, Call, SideEffect, ToolRefusal, ToolRegistry, tool
from gateline.testing import Sandbox
from tests.wire.bank import RULES

SETTINGS = {
    "tenants": {
        "acme": {"approvers": ["alice", "bob"], "caps": {"usd": {"max": "2000", "per": "30d"}}},
        "globex": {"approvers": ["gina"]},
    },
    "profiles": {"payer": {"capabilities": ["bank:pay"], "ceiling": "WRITE", "ttl": "30d"}},
}


@dataclass
class Bank:
    """The system behind the tools, which a restore does not change."""

    run_counts: Counter = field(default_factory=Counter)
    release_event: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def registry(self):
        write = {"capability": "bank:pay", "side_effect": SideEffect.WRITE}

        @tool(**write, idempotency_key=["invoice"], cost={"usd": "amount"})
        async def pay(invoice: str, amount: int, memo: str = "") -> dict:
            """Pay an invoice."""
            if memo == "refuse":
                raise ToolRefusal("the account is closed")
            self.run_counts[invoice] += 1
            if memo == "wait":
                await self.release_event.wait()
            return {"paid": invoice, "memo": memo}

        @tool(**write, idempotency_key=CALLER, lock={"account": "account"})
        async def wire(call: Call, account: str) -> str:
            """Loses its connection on the first attempt for each account."""
            self.run_counts[account] += 1
            if self.run_counts[account] == 1:
                raise ConnectionError("the connection was reset")
            return "sent"

        @tool(**write, idempotency_key=["name"], idempotency_key_ttl="2h")
        async def remind(name: str) -> None:
            """Send a reminder."""
            self.run_counts[name] += 1

        @tool(capability="bank:read", side_effect=SideEffect.READ, labels=["private"])
        async def read_statement() -> str:
            """Return private text."""
            return "balance"

        return ToolRegistry([pay, wire, remind, read_statement])


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
async def sandbox(bank):
    async with Sandbox(bank.registry, RULES, settings=SETTINGS) as sandbox:
        yield sandbox
        bank.release_event.set()
