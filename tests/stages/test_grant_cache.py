"""The grant gate remembers verified tokens only while they are in use."""

from datetime import UTC, datetime
from unittest.mock import Mock

from gateline.stages import grant
from gateline.testing import Sandbox
from tests.scenarios.trading_tools import RULES, TradingTools


async def test_a_token_is_verified_once_a_minute(monkeypatch):
    monkeypatch.setattr(grant, "read_grant", read_grant := Mock(wraps=grant.read_grant))
    async with Sandbox(TradingTools().registry, RULES, now=datetime(2027, 3, 1, tzinfo=UTC)) as sandbox:
        gateway, token = await sandbox.gateway(), await sandbox.grant()
        for expected_count in 1, 2:
            assert await gateway.tools(token) == await gateway.tools(token)
            assert read_grant.call_count == expected_count
            await sandbox.advance("1m")
