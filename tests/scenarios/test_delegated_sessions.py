"""A session that a grant shares with its delegates lasts as long as that grant."""

import pytest

from gateline import ToolRegistry, tool
from gateline.testing import Sandbox
from tests.scenarios.test_sessions import POLICY, get_labels, show_labels


@tool(capability="web", side_effect="READ", labels=["untrusted"])
async def read_page() -> str:
    return "text"


@pytest.mark.parametrize("session", [None, "chat"])
async def test_labels_that_a_delegate_added_outlive_its_grant(session):
    settings = {
        "profiles": {"research": {"capabilities": ["web", "show"], "ceiling": "PROPOSE", "ttl": "200d"}}
    }
    async with Sandbox(ToolRegistry([read_page, show_labels]), POLICY, settings=settings) as sandbox:
        issuer = await sandbox.issuer("research")
        grant = await issuer.issue_grant("planner", session=session)
        assert (
            await sandbox.call("read_page", grant=await issuer.delegate_grant(grant, "reader", ttl="1h"))
        ).ok
        await sandbox.advance("199d")
        assert await get_labels(sandbox, grant) == ["untrusted"]
