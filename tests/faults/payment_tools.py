"""The tools under test. They record every execution in a ledger, which is the checker's ground truth."""

import asyncio
import secrets
from contextlib import contextmanager
from dataclasses import dataclass

from gateline import CALLER, Call, SideEffect, ToolRefusal, ToolRegistry, tool
from gateline.core.limits import MODES
from gateline.tools import ToolRateLimit
from tests.faults.account_tools import define_account_tools
from tests.faults.history import DEFAULT_AMOUNT
from tests.faults.label_checks import TOOL_LABELS


@dataclass(frozen=True)
class WorkloadLimits:
    """Limits and failure rate of the tools. `window` and `tool_timeout` are in seconds."""

    spending_cap: int
    """Dollars that a tenant may spend in a window."""
    max_quotes: int
    """Calls of `get_quote` that a tenant may make in a window."""
    window: float
    tool_timeout: float
    failure_rate: float
    """The fraction of executions in which the tool is slow, hangs, raises or refuses."""
    transfer_key_ttl: float | None = None
    """The `idempotency_key_ttl` of `send_transfer`, in seconds."""


def create_output(call, order, amount):
    return {"tenant": call.tenant, "owner": [call.agent, call.on_behalf_of], "order": order, "amount": amount}


def create_registry(limits, append_to_ledger, rng, get_true_time=None):
    """Return the tools. They pass each ledger entry to `append_to_ledger`, and draw failures from `rng`."""

    @contextmanager
    def record_execution(name, call, **arguments):
        execution = {"run": secrets.token_hex(8), "call": call.id, "tenant": call.tenant, "agent": call.agent}
        execution |= {"tool": name, "mode": call.mode, "arguments": arguments, "resource": call.resource}
        append_to_ledger(execution | {"event": "begin"})
        try:
            yield lambda: append_to_ledger(execution | {"event": "effect"})
        finally:
            append_to_ledger(execution | {"event": "end"})

    async def simulate_work(record_effect):
        failure = rng.random() < limits.failure_rate and rng.choice(
            ["late", "late_refusal", "refusal", "hang", "hang_after", "raise", "raise_after"]
        )
        await asyncio.sleep(rng.random() ** 3 * limits.tool_timeout / 4)
        if failure in ("late", "late_refusal"):
            await asyncio.sleep(limits.tool_timeout * (1 + rng.random()))
        if failure in ("refusal", "late_refusal"):
            raise ToolRefusal("simulated refusal")
        if failure not in ("hang", "raise"):
            record_effect()
        if failure in ("hang", "hang_after"):
            await asyncio.Event().wait()
        if failure in ("raise", "raise_after"):
            raise ConnectionError("simulated connection loss")

    common_options = {"cost": {"usd": "amount"}, "timeout": limits.tool_timeout}

    @tool(
        capability="send_payment",
        side_effect=SideEffect.WRITE,
        idempotency_key=["order"],
        modes=MODES,
        labels=[TOOL_LABELS["send_payment"]],
        **common_options,
    )
    async def send_payment(order: str, call: Call, amount: int = DEFAULT_AMOUNT) -> dict:
        """Pay an order."""
        with record_execution("send_payment", call, order=order, amount=amount) as record_effect:
            await simulate_work(record_effect)
        return create_output(call, order, amount)

    @tool(
        capability="create_draft",
        labels=[TOOL_LABELS["create_draft"]],
        side_effect=SideEffect.PROPOSE,
        idempotency_key=CALLER,
        **common_options,
    )
    async def create_draft(order: str, amount: int, call: Call) -> dict:
        """Draft a payment."""
        with record_execution("create_draft", call, order=order, amount=amount) as record_effect:
            await simulate_work(record_effect)
        return create_output(call, order, amount)

    rate_limit = ToolRateLimit(max_calls=limits.max_quotes, window_seconds=limits.window)

    @tool(
        capability="get_quote",
        labels=[TOOL_LABELS["get_quote"]],
        side_effect=SideEffect.READ,
        rate_limit=rate_limit,
        **common_options,
    )
    async def get_quote(order: str, amount: int, call: Call) -> dict:
        """Return a price quote, which has a cost."""
        with record_execution("get_quote", call, order=order, amount=amount) as record_effect:
            await simulate_work(record_effect)
        return create_output(call, order, amount)

    async def run_tool(name, call, **arguments):
        with record_execution(name, call, **arguments) as record_effect:
            await simulate_work(record_effect)
        return create_output(call, arguments["order"], arguments["amount"])

    account_tools = define_account_tools(limits, run_tool, get_true_time, rng) if get_true_time else ()
    return ToolRegistry([*account_tools, send_payment, create_draft, get_quote])
