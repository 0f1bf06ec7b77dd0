"""Caps and rate limits that are split by session."""

import pytest

from gateline import ToolDefinitionError, ToolRateLimit, ToolRegistry, tool
from gateline.testing import Sandbox
from tests.auditor.bank import connect_auditor
from tests.scenarios.test_sessions import restart_stages

SETTINGS = {"tenant_defaults": {"caps": {"usd": {"max": 10, "per": "1h", "by": "session"}}}}


@tool(capability="quote", side_effect="READ", cost={"usd": 6})
async def buy_quote() -> None:
    pass


@tool(capability="search", side_effect="READ", rate_limit=ToolRateLimit(1, 3600, by="session"))
async def search_web() -> None:
    pass


@pytest.mark.parametrize(("name", "code"), [("buy_quote", "budget_exceeded"), ("search_web", "rate_limited")])
async def test_limit_holds_across_a_sessions_grants_and_its_meter_is_deleted_afterwards(name, code):
    async with Sandbox(ToolRegistry([buy_quote, search_web]), settings=SETTINGS) as sandbox:
        unnamed_grant = await sandbox.grant(ttl="1h")
        grants = [await sandbox.grant(session=session, ttl="1h") for session in ("a", "a", "b")]
        grants += [unnamed_grant, unnamed_grant, await sandbox.grant(ttl="1h")]
        codes = [(await sandbox.call(name, grant=grant)).code for grant in grants]
        assert codes == [None, code, None, None, code, None]
        assert (await (await connect_auditor(sandbox)).verify()).findings == []

        await sandbox.advance("3d")
        await restart_stages(sandbox)
        entries = {record.key: record.value for record in await sandbox.read_records("state.budget")}
        assert [key for key, value in entries.items() if value and b"/acme/" in key] == []


async def test_a_refusal_names_which_of_a_meters_caps_was_exceeded():
    caps = [{"max": 20, "per": "month"}, {"max": 10, "per": "1h", "by": "session"}]
    settings = {"tenant_defaults": {"caps": {"usd": caps}}}
    async with Sandbox(ToolRegistry([buy_quote]), settings=settings) as sandbox:
        results = [
            await sandbox.call("buy_quote", grant=await sandbox.grant(session=name)) for name in "aabcd"
        ]
        assert [result.detail.unwrap_untrusted() for result in results if not result.ok] == [
            f"tenant limit on usd ({cap}): this call needs 6, which is more than is left"
            for cap in ("per 1h, by session", "per month")
        ]


def test_rate_limit_with_an_unknown_field_is_refused():
    with pytest.raises(ToolDefinitionError, match="by must be one of agent, on_behalf_of, session"):
        ToolRateLimit(1, by="person")
