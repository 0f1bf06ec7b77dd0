"""A backtest without look-ahead bias. It needs no broker and no model: python examples/backtest.py

Each run receives the whole news archive and a memory that already contains a later correction.
The model sees only the data that was known at the run's `as_of` time.
"""

import asyncio
import re
from datetime import UTC, datetime, timedelta

from gateline import Call, SideEffect, ToolRegistry, tool
from gateline.agent import Agent, Document, Memory, Request, ScriptedModel, ToolCall
from gateline.testing import Sandbox


def make_march_datetime(day: int, hour: int = 16) -> datetime:
    return datetime(2024, 3, day, hour, tzinfo=UTC)


CLOSING_PRICES = {make_march_datetime(4): 100, make_march_datetime(5): 104, make_march_datetime(6): 61}
NEWS = [
    Document("headline: ABC wins a contract", "wire", make_march_datetime(4, 9)),
    Document("headline: ABC restates its accounts", "wire", make_march_datetime(6, 9)),
]


@tool(capability="market:read", side_effect=SideEffect.READ)
def last_close(call: Call) -> str:
    """The latest closing price of ABC."""
    # The gateway cannot filter a tool's data, so a tool that reads history must enforce as_of itself.
    as_of = datetime.fromisoformat(call.context["as_of"])
    return f"close: {CLOSING_PRICES[max(day for day in CLOSING_PRICES if day <= as_of)]}"


def repeat_facts(request: Request) -> str:
    """A stub model response that repeats every fact in the prompt."""
    prompt = "\n".join(message.text for message in request.messages)
    return "; ".join(re.findall(r"^(?:headline|profit|close): .*", prompt, re.MULTILINE))


async def run_backtest() -> dict[int, str]:
    agent, answers_by_day = Agent(ScriptedModel([ToolCall("last_close"), repeat_facts])), {}
    async with Sandbox(ToolRegistry([last_close]), now=make_march_datetime(1)) as sandbox:
        gateway, grant = await sandbox.gateway(), await sandbox.grant()
        async with Memory.of(gateway) as memory:
            await memory.remember("profit: 10", key="profit", valid_from=make_march_datetime(1))
            await sandbox.advance(timedelta(days=4, hours=20))
            await memory.remember("profit: -3", key="profit", valid_from=make_march_datetime(1))
            await sandbox.advance(timedelta(days=30))
            for as_of in CLOSING_PRICES:
                facts = [fact.document() for fact in await memory.search("profit", as_of=as_of)]
                run = await agent.run(
                    gateway,
                    "Assess ABC.",
                    grant=grant,
                    as_of=as_of,
                    documents=NEWS + facts,
                    mode="simulation",
                )
                answers_by_day[as_of.day] = run.answer.unwrap_untrusted()
    return answers_by_day


if __name__ == "__main__":
    for day, answer in asyncio.run(run_backtest()).items():
        print(f"{day} March: {answer}")
