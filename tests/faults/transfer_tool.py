"""A WRITE with a reconciler, and the back end that it queries, which is the ledger."""

import asyncio
import secrets
from collections import Counter

from gateline import Call, Done, NotDone, SideEffect, ToolRefusal, tool
from gateline.core.limits import MODES
from tests.faults.history import TRANSFER_TOOL
from tests.faults.payment_tools import create_output

_FAILURES = ["late", "refusal", "hang", "hang_after", "raise", "raise_after", "in_flight", "in_flight"]
_MAX_RECONCILER_FAILURES = 2
"""For each key, in each process, so that no outcome stays unknown for long enough to reach a person."""
_CLOCK_SKEW_SECONDS = 3.5


def create_transfer_tool(limits, append_to_ledger, read_ledger, get_time, rng):
    """`get_time` returns the ledger's time in milliseconds. An entry's `delay` postpones its `time`."""
    max_request_age_ms, failure_counts = 3000 * limits.tool_timeout, Counter()

    async def find_transfer(order: str, amount: int, call: Call):
        key = call.idempotency_key
        if failure_counts[key] < _MAX_RECONCILER_FAILURES and rng.random() < 0.3:
            failure_counts[key] += 1
            match rng.choice(["hang", "raise", "cannot tell"]):
                case "hang":
                    await asyncio.Event().wait()
                case "raise":
                    raise ConnectionError("simulated connection loss")
            return None
        now = get_time()
        has_effect = any(
            entry.get("key") == key and entry["event"] == "effect" and entry["time"] <= now
            for entry in reversed(read_ledger())
        )
        await asyncio.sleep(rng.random() * limits.tool_timeout / 2)  # The answer is stale when it arrives.
        return Done(create_output(call, order, amount)) if has_effect else NotDone()

    @tool(
        name=TRANSFER_TOOL,
        capability=TRANSFER_TOOL,
        side_effect=SideEffect.WRITE,
        idempotency_key=["order"],
        idempotency_key_ttl=limits.transfer_key_ttl,
        modes=MODES,
        cost={"usd": "amount"},
        timeout=limits.tool_timeout,
        reconciler=find_transfer,
        max_delivery_delay=max_request_age_ms / 1000 + _CLOCK_SKEW_SECONDS,
    )
    async def send_transfer(order: str, amount: int, call: Call) -> dict:
        """Transfer money. The back end does not deduplicate, and drops a request that is too old."""
        execution = {"run": secrets.token_hex(8), "call": call.id, "tenant": call.tenant, "agent": call.agent}
        execution |= {"tool": TRANSFER_TOOL, "mode": call.mode, "key": call.idempotency_key}
        execution["arguments"], start_time = {"order": order, "amount": amount}, get_time()
        append_to_ledger(execution | {"event": "begin"})
        try:
            failure = rng.random() < 2 * limits.failure_rate and rng.choice(_FAILURES)
            await asyncio.sleep(limits.tool_timeout * (1.5 if failure == "late" else rng.random() ** 3 / 4))
            if failure == "refusal":
                raise ToolRefusal("simulated refusal")
            delay = rng.uniform(0, 0.9 * max_request_age_ms) if failure == "in_flight" else 0
            if get_time() + delay - start_time > max_request_age_ms:
                raise TimeoutError("the back end dropped the request")
            if failure not in ("hang", "raise"):
                append_to_ledger(execution | {"event": "effect", "delay": delay})
            if failure in ("hang", "hang_after"):
                await asyncio.Event().wait()
            if failure in ("raise", "raise_after", "in_flight"):
                raise ConnectionError("simulated connection loss")
        finally:
            append_to_ledger(execution | {"event": "end"})
        return create_output(call, order, amount)

    return send_transfer
