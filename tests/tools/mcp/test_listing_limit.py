import pytest

from gateline.core.errors import UnavailableError
from gateline.tools.mcp import McpUpstream
from tests.mcp_support.raw_server import build_tool, configure_server
from tests.tools.imported.test_running_deployment import STDIO


async def test_pages_of_tools_are_not_read_past_the_limit_of_a_listing(tmp_path, monkeypatch):
    monkeypatch.setattr("gateline.tools.mcp.upstream._MAX_LISTING_BYTES", 2**20, raising=False)
    monkeypatch.setattr("gateline.tools.mcp.upstream._MAX_PAGES", 20)
    page = {"tools": [build_tool("tool", description="x" * 2**18)], "nextCursor": "first"}
    configure_server(tmp_path, pages={"first": page})
    with pytest.raises(UnavailableError, match="list of tools is over 1 MiB"):
        await McpUpstream(STDIO, tmp_path).list_definitions({})
