"""Stores state with the released code, and prints as JSON what the tests need to find it again.

To cover more state, add a function to STEPS, and a test that reads its return value from `stored`.
The released package runs this file, so it can use only the released API.
"""

import asyncio
import json
from types import SimpleNamespace

from gateline import Approver, Auditor, Gateway, Operator
from gateline.agent import Agent, Memory, ScriptedModel, ToolCall

FINISHED_CALLS = {
    "one-argument": {"tool": "send_payment", "arguments": {"invoice": "one-argument", "amount": 40}},
    "float": {"tool": "send_payment", "arguments": {"invoice": "float", "amount": 40.0, "currency": "USD"}},
    "two-arguments": {"tool": "send_shipment", "arguments": {"line": 2, "order": "two-arguments"}},
    "decimal": {"tool": "update_account", "arguments": {"account": "decimal", "credit": 4.5, "fee": 1}},
    "caller-key": {
        "tool": "send_message",
        "arguments": {"text": "caller-key"},
        "idempotency_key": "message-1",
    },
    "context": {
        "tool": "send_shipment",
        "arguments": {"order": "context", "line": 1},
        "context": {"subject": "ada"},
    },
}


def create_agent():
    calls = [
        ToolCall("send_payment", {"invoice": "run-finished", "amount": 10}),
        ToolCall("send_payment", {"invoice": "run-parked", "amount": 500}),
    ]
    return Agent(ScriptedModel([*calls, "Both are paid."]))


async def call_tool(clients, tool, arguments, expected="OK", **options):
    result = await clients.gateway.call(tool, arguments, **{"grant": clients.grant, **options})
    assert expected in (result.status, result.code), result.for_model()
    return result


async def finish_calls(clients):
    return {name: (await call_tool(clients, **call)).id for name, call in FINISHED_CALLS.items()}


async def consume_budget(clients):
    grant = await clients.operator.issue_grant("acme", "bot", profile="clerk", budget={"usd": 100})
    await call_tool(clients, "send_payment", {"invoice": "budget", "amount": 60.5}, grant=grant)
    return grant


async def consume_caps(clients):
    await call_tool(clients, "create_booking", {"booking": "caps", "seats": 7, "rooms": 7})
    await call_tool(clients, "get_report", {})


async def consume_person_cap(clients):
    grant = await clients.operator.issue_grant("acme", "bot", profile="clerk", on_behalf_of="Dana")
    await call_tool(clients, "book_beds", {"booking": "person-cap", "beds": 7}, grant=grant)
    return grant


async def revoke_grant(clients):
    grant = await clients.operator.issue_grant("acme", "bot", profile="clerk")
    await clients.operator.revoke_grant(grant, tenant="acme")
    return grant


async def revoke_agent(clients):
    earlier_grant = await clients.operator.issue_grant("acme", "rogue", profile="clerk")
    await clients.operator.revoke_agent("rogue", tenant="acme")
    return [earlier_grant, await clients.operator.issue_grant("acme", "rogue", profile="clerk")]


async def park_call(clients):
    return (
        await call_tool(clients, "send_payment", {"invoice": "parked", "amount": 200}, "APPROVAL_REQUIRED")
    ).id


async def park_refund(clients):
    arguments = {"invoice": "refund", "amount": "200.50", "options": {}}
    parked = await call_tool(clients, "refund_invoice", arguments, "APPROVAL_REQUIRED")
    return {"id": parked.id, "approval_id": parked.approval_id}


async def reject_call(clients):
    parked = await call_tool(
        clients, "send_payment", {"invoice": "rejected", "amount": 300}, "APPROVAL_REQUIRED"
    )
    await clients.approver.reject(parked.approval_id)
    assert (await clients.gateway.wait(parked.id)).code == "approval_rejected"


async def create_unknown_outcome(clients):
    return (
        await call_tool(clients, "send_payment", {"invoice": "unknown", "amount": 20}, "UNKNOWN")
    ).approval_id


async def store_facts(clients):
    await call_tool(clients, "remember", {"text": "Ada prefers email"}, idempotency_key="fact-1")
    async with Memory.of(clients.gateway, cache="memory-cache") as memory:
        first = await memory.remember("Profit was 10", key="profit", valid_from="2024-04-01T00:00:00Z")
        await memory.remember("Profit was -3", key="profit", valid_from="2024-04-01T00:00:00Z")
        await memory.remember("Ada lives in Leeds", key="city", subject="ada")
        await memory.remember("The office is shut", key="office", valid_from="2024-04-01T00:00:00Z")
        await memory.retract("office", valid_from="2024-04-01T00:00:00Z")
    return first.known_at.isoformat()


async def park_run(clients):
    run = await create_agent().run(clients.gateway, "Pay both invoices.", grant=clients.grant, as_of="now")
    assert run.stop == "approval", run.stop
    return {"id": run.id, "approval_id": run.waiting_for}


STEPS = [
    finish_calls,
    consume_budget,
    consume_caps,
    consume_person_cap,
    revoke_grant,
    revoke_agent,
    park_call,
    park_refund,
    reject_call,
    create_unknown_outcome,
    store_facts,
    park_run,
]


async def main():
    async with (
        Operator.connect() as operator,
        Gateway.connect("acme") as gateway,
        Approver.connect("acme", "alice") as approver,
        Auditor.connect("acme") as auditor,
    ):
        grant = await operator.issue_grant("acme", "bot", profile="clerk")
        clients = SimpleNamespace(operator=operator, gateway=gateway, approver=approver, grant=grant)
        stored = {step.__name__: await step(clients) for step in STEPS}
        await auditor.anchor(to="anchor.json")
    print(json.dumps(stored | {"grant": grant}))


if __name__ == "__main__":
    asyncio.run(main())
