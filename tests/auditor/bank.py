"""Sample banking tools, and helpers that export, forge and verify their audit chain."""

import asyncio
import json
from collections import Counter

from gateline import SideEffect, ToolRateLimit, ToolRefusal, ToolRegistry, tool
from gateline.auditor import Auditor, verify_export
from gateline.core.chain import ChainHead, serialize_canonical
from tests.chain_records import link_record

RULES = """package gateline

amount := object.get(input.action.arguments, "amount", 0)

decision := {"effect": "DENY", "reasons": ["too large"]} if {
    amount > 800
} else := {"effect": "REQUIRE_APPROVAL", "reasons": ["large"], "approvers": 2} if {
    amount > 100
} else := {"effect": "ALLOW"}
"""


class Bank:
    def __init__(self):
        self.run_counts, self.unblock_event = Counter(), asyncio.Event()

        @tool(
            capability="bank:pay",
            side_effect=SideEffect.WRITE,
            idempotency_key=["invoice"],
            cost={"usd": "amount"},
        )
        async def pay(invoice: str, amount: float, memo: str = "") -> dict:
            """Pay an invoice. Some memos make it go wrong."""
            self.run_counts[invoice] += 1
            if memo == "refuse":
                raise ToolRefusal("the account is closed")
            if memo == "fail" and self.run_counts[invoice] == 1:
                raise OSError("the line dropped")
            if memo == "hang":
                await self.unblock_event.wait()
            return {"paid": invoice, "memo": memo}

        @tool(capability="bank:read", side_effect=SideEffect.READ)
        async def look_up(query: object = None) -> dict:
            """Echo a query."""
            if query == "hang":
                await self.unblock_event.wait()
            return {"found": query}

        @tool(capability="bank:read", side_effect=SideEffect.READ, rate_limit=ToolRateLimit(2, 60))
        async def get_quote() -> int:
            """Twice a minute."""
            return 7

        self.registry = ToolRegistry([pay, look_up, get_quote])


def build_payment(invoice, amount=10, memo=None):
    return {"invoice": invoice, "amount": amount} | ({"memo": memo} if memo else {})


async def make_sample_calls(sandbox):
    """Make one call for each kind of outcome, and return the results by name."""
    calls = {
        "read": await sandbox.call("look_up", {"query": "rates"}),
        "paid": await sandbox.call("pay", build_payment("A"), rationale="it is due"),
        "retry": await sandbox.call("pay", build_payment("A")),
        "denied": await sandbox.call("pay", build_payment("B", 900)),
        "approved": await sandbox.call("pay", build_payment("C", 500)),
        "rejected": await sandbox.call("pay", build_payment("D", 600)),
        "refused": await sandbox.call("pay", build_payment("E", memo="refuse")),
        "unknown": await sandbox.call("pay", build_payment("F", memo="fail")),
        "unfunded": await sandbox.call(
            "pay", build_payment("G"), grant=await sandbox.grant(budget={"usd": 1})
        ),
        "no tool": await sandbox.call("rob"),
        "no grant": await sandbox.call("pay", build_payment("H"), grant="v4.public.x"),
    }
    await sandbox.approve(calls["approved"], "alice")
    await sandbox.approve(calls["approved"], "bob")
    await sandbox.reject(calls["rejected"], note="not ours")
    await (await sandbox.approver()).resolve(calls["unknown"].id, done=False)
    calls["again"] = await sandbox.call("pay", build_payment("F", memo="fail"))
    await sandbox.wait_until_idle()
    return calls


async def connect_auditor(deployment, tenant=None):
    """Return an auditor, after waiting for the chain to catch up with the journal."""
    await deployment.chain(tenant)
    return await deployment.get_client(Auditor, "auditor", tenant)


async def export_lines(auditor, *selection, **options):
    return [line async for line in auditor.export(*selection, **options)]


def parse_records(lines):
    return [record for record in map(json.loads, lines) if "seq" in record]


def relink_records(records):
    """Recompute every hash and link, as a malicious operator could for any history."""
    head, lines = ChainHead(), []
    for record in records:
        linked = link_record({name: value for name, value in record.items() if name != "hash"}, head)
        head = ChainHead(linked["seq"], linked["hash"])
        lines.append(serialize_canonical(linked) + b"\n")
    return lines


def verify_lines(lines, directory, *anchors, **options):
    (file := directory / "chain.jsonl").write_bytes(b"".join(lines))
    return verify_export(file, anchors, **options)
