"""A shop whose tools load an order before they change it."""

import asyncio
from collections import defaultdict
from copy import deepcopy
from decimal import Decimal

from gateline import CALLER, Call, SideEffect, ToolRefusal, ToolRegistry, tool
from gateline.testing import Sandbox
from gateline.tools import ToolRateLimit

POLICY = """package gateline
decision := {"effect": "DENY", "reasons": ["not the owner"]} if {
    input.resource.owner != input.actor.on_behalf_of
} else := {"effect": "DENY", "reasons": ["already changed"]} if {
    input.resource.status != "delivered"
} else := {"effect": "REQUIRE_APPROVAL", "reasons": ["above the limit"]} if {
    input.resource.total > 500
} else := {"effect": "ALLOW"}
"""


class Shop:
    def __init__(self):
        self.orders = {
            order_id: {"owner": owner, "status": "delivered", "total": Decimal(total), "version": 1}
            for order_id, owner, total in [
                ("A1", "ann", "40.50"),
                ("A2", "ann", "60"),
                ("BIG", "ann", "622.73"),
                ("B1", "ben", "10"),
            ]
        }
        self.loads, self.runs = [], []
        """Order ids, and pairs of a tool's name and its `Call`."""
        self.blockers = defaultdict(list)
        self.load_error = self.tool_error = None

    def block(self, step):
        """Make the next `step`, such as "load A1" or "run A1", wait. Return the event that releases it."""
        self.blockers[step].append(event := asyncio.Event())
        return event

    async def wait_at(self, step):
        if self.blockers[step]:
            await self.blockers[step].pop(0).wait()

    async def load_order(self, order_id):
        self.loads.append(order_id)
        order = deepcopy(self.orders.get(order_id))
        await self.wait_at(f"load {order_id}")
        if self.load_error:
            raise self.load_error
        if order is None:
            raise ToolRefusal(f"secret: there is no order {order_id}")
        return order

    async def run_tool(self, name, order_id, call, status=None):
        self.runs.append((name, call))
        await self.wait_at(f"run {order_id}")
        if self.tool_error:
            raise self.tool_error
        self.orders[order_id]["status"] = status or self.orders[order_id]["status"]
        return {"done": name}

    def define_tools(self, **refund_options):
        write = {"capability": "orders", "side_effect": SideEffect.WRITE, "resource_loader": self.load_order}
        by_order = write | {"idempotency_key": ["order_id"], "lock": {"order": "order_id"}}
        refund = by_order | {"cost": {"usd": "resource.total"}, "digest_excluded_fields": ["version"]}

        @tool(**refund | refund_options)
        async def refund_order(order_id: str, call: Call) -> dict:
            return await self.run_tool("refund", order_id, call, "refunded")

        @tool(**by_order)
        async def exchange_order(order_id: str, call: Call) -> dict:
            return await self.run_tool("exchange", order_id, call, "exchanged")

        @tool(**write, idempotency_key=CALLER, lock={"customer": "resource.owner"})
        async def credit_owner(order_id: str, call: Call) -> dict:
            return await self.run_tool("credit", order_id, call)

        @tool(**write | {"resource_loader": None}, idempotency_key=CALLER, lock={"order": "order_ids"})
        async def merge_orders(order_ids: list[str], call: Call) -> dict:
            return await self.run_tool("merge", order_ids[0], call)

        @tool(**write | {"side_effect": SideEffect.READ}, rate_limit=ToolRateLimit(3))
        async def get_order(order_id: str, call: Call) -> dict:
            return call.resource

        return ToolRegistry([refund_order, exchange_order, credit_owner, merge_orders, get_order])


class ShopSandbox(Sandbox):
    def __init__(self, policy=POLICY, **refund_options):
        self.shop = Shop()
        super().__init__(self.shop.define_tools(**refund_options), policy)

    async def __aenter__(self):
        await super().__aenter__()
        self._default_grant = await self.grant(on_behalf_of="ann")
        return self

    async def start_call(self, tool_name, arguments, **options):
        """Return the call's task, once the stages have processed all that they can."""
        proposal_count = len(await self.read_records("proposals"))
        task = asyncio.create_task(self.call(tool_name, arguments, **options))
        while len(await self.read_records("proposals")) == proposal_count and not task.done():
            await asyncio.sleep(0.002)
        await self.wait_for_gates()
        return task

    async def wait_for_gates(self):
        """Like `wait_until_idle`, but tools and loaders may be blocked."""
        ends, stable_count = None, 0
        while stable_count < 5:
            await asyncio.sleep(0.004)
            previous, ends = ends, [len(p.records) for topic in self.log.topics.values() for p in topic]
            stable_count = stable_count + 1 if previous == ends and not self._has_unread_input() else 0

    def _has_unread_input(self):
        return any(
            (task.processor.has_unreported_work and not runner.spec.toolset)
            or self.log.get_partition(stage_input.partition).read_committed(stage_input.offset, 1)[0]
            for replica in self.replicas
            for runner in replica.pipeline.runners
            for task in runner.tasks
            for stage_input in task.inputs.values()
        )
