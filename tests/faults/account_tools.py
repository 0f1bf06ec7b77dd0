"""Tools that load an account and lock it: one by an argument, and one by a field of the resource."""

import asyncio
from collections import Counter

from gateline import Call, SideEffect, ToolRefusal, tool
from tests.faults.history import ACCOUNT_TOOLS


def define_account_tools(limits, run_tool, get_true_time, rng):
    """`run_tool(name, call, **arguments)` records an execution in the ledger and returns its output."""
    versions = Counter()

    async def load_account(account: str, amount: int, call: Call):
        resource = {"id": account, "version": versions[call.tenant, account], "total": amount}
        resource["loaded_at"] = get_true_time()
        failure = rng.random() < limits.failure_rate / 3 and rng.choice(["hang", "raise", "refusal"])
        await asyncio.sleep(3600 if failure == "hang" else rng.random() ** 2 * limits.tool_timeout / 2)
        if failure:
            raise ConnectionError if failure == "raise" else ToolRefusal
        return resource

    def define_tool(name, lock_source):
        @tool(
            name=name,
            capability=name,
            side_effect=SideEffect.WRITE,
            idempotency_key=["order"],
            resource_loader=load_account,
            lock={"account": lock_source},
            cost={"usd": "resource.total"},
            digest_excluded_fields=["loaded_at"],
            timeout=limits.tool_timeout,
        )
        async def change_account(order: str, amount: int, account: str, call: Call) -> dict:
            versions[call.tenant, account] += 1
            return await run_tool(name, call, order=order, amount=amount, account=account)

        return change_account

    return list(map(define_tool, ACCOUNT_TOOLS, ["account", "resource.id"], strict=True))
