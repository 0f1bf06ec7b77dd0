import pytest

from gateline import Code, SideEffect, ToolRegistry, tool
from gateline.client.gateway import GrantRefused
from gateline.testing import Sandbox


async def test_a_tool_list_too_large_for_one_record_is_refused_and_a_narrower_one_is_served(monkeypatch):
    @tool(capability="small", side_effect=SideEffect.READ)
    def small() -> None:
        """Does nothing."""

    @tool(capability="large", side_effect=SideEffect.READ, description="x" * 2000)
    def large() -> None: ...

    monkeypatch.setattr("gateline.stages.capability.MAX_TOOL_LIST_BYTES", 2000)
    async with Sandbox(ToolRegistry([small, large])) as sandbox:
        gateway = await sandbox.gateway()
        with pytest.raises(GrantRefused) as refusal:
            await gateway.tools(await sandbox.grant())
        assert refusal.value.code is Code.TOO_LARGE
        assert len(await gateway.tools(await sandbox.grant(capabilities=["small"]))) == 1
