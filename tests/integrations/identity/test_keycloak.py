"""The whole flows against Keycloak: the official MCP client, the console in Chromium, and a key rotation."""

import asyncio
import time
from types import SimpleNamespace

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client
from playwright.async_api import async_playwright, expect

from gateline.integrations.account import sessions
from gateline.integrations.identity import provider
from tests.integrations.console.support import CHROMIUM_ARGUMENTS
from tests.integrations.identity.keycloak import CLIENT_SECRET, PASSWORD, run_keycloak
from tests.integrations.identity.servers import serve_console, serve_mcp
from tests.integrations.identity.support import create_sandbox, verify_chain
from tests.mcp_support.servers import get_result_fields
from tests.programs import find_chromium

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
async def keycloak(tmp_path_factory):
    groups = {"ann": ["support"], "fay": ["finance", "sales"], "sam": []}
    async with run_keycloak(tmp_path_factory.mktemp("keycloak"), groups) as (url, admin):
        yield SimpleNamespace(url=url, admin=admin)


@pytest.fixture
async def sandbox(keycloak, monkeypatch):
    monkeypatch.setenv("OIDC_SECRET", CLIENT_SECRET)
    async with (
        create_sandbox(keycloak.url, console_secret_env="OIDC_SECRET") as sandbox,
        serve_console(sandbox) as sandbox.url,
    ):
        yield sandbox


@pytest.fixture
async def browser():
    expect.set_options(timeout=60_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_ARGUMENTS)
        yield browser
        await browser.close()


async def submit_password(page, username):
    await page.locator("#username").fill(username)
    await page.locator("#password").fill(PASSWORD)
    await page.locator("#kc-login").click()


async def test_person_calls_finance_approves_and_both_lose_access(sandbox, keycloak, browser, monkeypatch):
    async def authorize_client(url):
        await (page := await browser.new_page()).goto(url)
        await submit_password(page, "ann")
        await page.get_by_role("button", name="Yes").click()  # A client that registered itself needs consent.

    async def open_url(url):
        tasks.create_task(authorize_client(url))

    async def send_payment(payee):
        return get_result_fields(await client.call_tool("send_payment", {"payee": payee, "amount": 5}))

    def expire_console_sessions():
        """Those that start from now on are valid."""
        expiry_time = time.time()
        clock = SimpleNamespace(time=lambda: expiry_time + sessions.MAX_GROUPS_AGE_SECONDS)
        monkeypatch.setattr(sessions, "time", clock)

    async with (
        serve_mcp(sandbox) as mcp_url,
        asyncio.TaskGroup() as tasks,
        httpx2.AsyncClient(auth=BrowserAuth("test", open_url=open_url), timeout=120) as http,
        Client(streamable_http_client(mcp_url, http_client=http)) as client,
    ):
        parked = await send_payment("one")
        page = await browser.new_page()
        await page.goto(f"{sandbox.url}/#inbox/{parked['approval_id']}")
        await page.get_by_role("link", name="single sign-on").click()
        await submit_password(page, "fay")
        await expect(page.get_by_role("banner")).to_contain_text("fay@acme.example")

        await page.get_by_role("textbox").fill("checked")
        async with page.expect_request("**/console/oidc/callback?*"):
            expire_console_sessions()
        await expect(page.get_by_role("textbox")).to_have_value("checked")
        await page.get_by_role("button", name="Approve").click()
        assert (await (await sandbox.gateway()).wait(parked["id"], timeout=60)).ok

        group = (await keycloak.admin.get("group-by-path/finance")).json()
        (await keycloak.admin.delete(f"users/fay/groups/{group['id']}")).raise_for_status()
        expire_console_sessions()
        await expect(page.get_by_text("none of the token's groups")).to_be_visible()

        await sandbox.operator.revoke_person("ann", tenant="acme")
        with pytest.raises(MCPError, match="revoked"):
            await send_payment("x")
    (verdict,) = [record for record in await sandbox.chain() if record["type"] == "verdict"]
    assert (verdict["approver"], verdict["signed_in"]) == ("fay", True)
    await verify_chain(sandbox)


async def test_only_access_tokens_with_groups_and_a_current_key_are_accepted(sandbox, keycloak, monkeypatch):
    async def request_tokens(username):
        form = {"grant_type": "password", "client_id": "editor", "scope": "openid", "password": PASSWORD}
        response = await http.post(
            f"{keycloak.url}/protocol/openid-connect/token", data=form | {"username": username}
        )
        return response.raise_for_status().json()

    def list_tools(token):
        return http.get(f"{sandbox.url}/v1/me/tools", headers={"Authorization": f"Bearer {token}"})

    monkeypatch.setattr(provider, "MIN_FETCH_INTERVAL", 0)
    async with httpx2.AsyncClient(timeout=60) as http:
        tokens = await request_tokens("ann")
        statuses = [
            (await list_tools(tokens[f"{kind}_token"])).status_code for kind in ("access", "id", "refresh")
        ]
        assert statuses == [200, 401, 401]
        assert "no claim groups" in (await list_tools((await request_tokens("sam"))["access_token"])).text

        (old_key,) = (await keycloak.admin.get("components", params={"name": "rsa-generated"})).json()
        new_key = {name: old_key[name] for name in ("providerId", "providerType", "parentId")}
        (
            await keycloak.admin.post(
                "components", json=new_key | {"name": "new", "config": {"priority": ["200"]}}
            )
        ).raise_for_status()
        (await keycloak.admin.delete(f"components/{old_key['id']}")).raise_for_status()
        assert (await list_tools((await request_tokens("ann"))["access_token"])).status_code == 200
        assert (await list_tools(tokens["access_token"])).status_code == 401
