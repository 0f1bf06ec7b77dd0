import sys

import pytest

from tests.oauth.servers import serve_authorization_server, serve_mcp_upstream
from tests.oauth.support import ENVIRONMENT, build_notes_table, build_shop_table, build_tables, create_sandbox


@pytest.fixture(autouse=True)
def set_environment(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
async def server():
    async with serve_authorization_server() as server:
        yield server


@pytest.fixture
async def mcp_upstream(server):
    async with serve_mcp_upstream(server) as upstream:
        yield upstream


@pytest.fixture
async def sandbox(tmp_path, server):
    tables = build_tables({"shop": {"openapi": build_shop_table(tmp_path, server)}}, {"usd": 20, "calls": 40})
    async with await create_sandbox(tmp_path, tables) as sandbox:
        yield sandbox


@pytest.fixture
async def mcp_sandbox(tmp_path, mcp_upstream):
    tables = build_tables({"notes": {"mcp": build_notes_table(mcp_upstream)}})
    async with await create_sandbox(tmp_path, tables) as sandbox:
        yield sandbox
