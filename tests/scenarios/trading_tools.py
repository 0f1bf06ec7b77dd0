"""The tools and policy for the scenario tests. The tools record their side effects in `effects`."""

import asyncio
import secrets
import threading
import time
from collections import defaultdict

from gateline import CALLER, Call, SideEffect, ToolRateLimit, ToolRefusal, ToolRegistry, tool

RULES = """package gateline

arguments := input.action.arguments

decision := {"effect": "DENY", "reasons": ["only EU orders"]} if {
	object.get(arguments, "region", "eu") != "eu"
} else := {"effect": "DENY", "reasons": ["too dear per unit"]} if {
	arguments.amount / arguments.units > 1000
} else := {"effect": "REQUIRE_APPROVAL", "reasons": ["large"], "approvers": approvers} if {
	arguments.amount >= 5000
} else := {"effect": "ALLOW"}

default approvers := 1

approvers := 2 if arguments.amount >= 50000
"""


def generate_unique_id(prefix="k"):
    return f"{prefix}{secrets.token_hex(6)}"


class TradingTools:
    def __init__(self):
        self.effects = defaultdict(list)
        self._release_events = defaultdict(threading.Event)
        self.registry = self.build_registry()

    def release_order(self, order):
        self._release_events[order].set()

    def build_registry(self, *, amount_type=float):
        effects, release_events = self.effects, self._release_events
        write_options = {
            "capability": "desk:write",
            "side_effect": SideEffect.WRITE,
            "idempotency_key": ["order"],
        }

        @tool(**write_options, cost={"usd": "amount"}, modes=["paper", "simulation"])
        async def pay(order: str, amount: amount_type, call: Call, note: str = "", units: int = 1000) -> dict:
            if note == "refuse":
                raise ToolRefusal("the market is closed")
            effects[order].append((amount, call.mode))
            return {"order": order, "run": len(effects[order])}

        @tool(**write_options, cost={"usd": "amount"}, rate_limit=ToolRateLimit(10, 60))
        async def send_rate_limited_payment(order: str, amount: float) -> dict:
            effects[order].append(amount)
            return {}

        @tool(**write_options, cost={"usd": "amount"}, timeout=50)
        async def send_blocking_payment(order: str, amount: float) -> dict:
            effects[order].append(amount)
            while not release_events[order].is_set():
                await asyncio.sleep(0.02)
            return {"order": order}

        @tool(**write_options, cost={"usd": "amount"}, timeout=0.3)
        def send_slow_payment(order: str, amount: float) -> dict:
            effects[order].append(amount)
            release_events[order].wait(50)
            return {"late": order}

        @tool(**write_options, cost={"usd": "amount"})
        async def send_failing_payment(order: str, amount: float) -> dict:
            effects[order].append(amount)
            raise ConnectionError("password=hunter2")

        @tool(**write_options, timeout=2)
        def sleep_briefly(order: str) -> dict:
            time.sleep(0.5)
            return {}

        @tool(**write_options)
        def produce_output(order: str, megabytes: int) -> object:
            effects[order].append(megabytes)
            return "x" * megabytes * 10**6 if megabytes else {1, 2}

        @tool(**write_options)
        async def ship_order(order: str, region: str = "us") -> dict:
            effects[order].append(region)
            return {}

        @tool(capability="desk:write", side_effect=SideEffect.WRITE, idempotency_key=CALLER)
        async def send_notification(text: str) -> dict:
            effects[text].append(text)
            return {}

        @tool(capability="desk:read", side_effect=SideEffect.READ)
        async def get_quote() -> dict:
            return {"price": 10}

        tools = [
            pay,
            send_rate_limited_payment,
            send_blocking_payment,
            send_slow_payment,
            send_failing_payment,
            sleep_briefly,
            produce_output,
            ship_order,
            send_notification,
            get_quote,
        ]
        return ToolRegistry(tools)
