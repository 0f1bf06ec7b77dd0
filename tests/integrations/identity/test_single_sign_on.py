"""The whole flows against oidc-provider-mock: the official MCP client, and the console in Chromium."""

import asyncio

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client
from playwright.async_api import async_playwright, expect
from yarl import URL

from gateline.integrations.account import sessions
from gateline.integrations.console.sessions import SESSION_HEADER
from gateline.integrations.identity import service
from tests.integrations.console.support import CHROMIUM_ARGUMENTS
from tests.integrations.identity.mock_provider import run_mock_provider
from tests.integrations.identity.servers import serve_console, serve_mcp
from tests.integrations.identity.support import create_sandbox, verify_chain
from tests.mcp_support.servers import get_result_fields
from tests.programs import find_chromium

GROUPS = {
    "ann": ["support"],
    "fay": ["finance"],
    "lee": ["leads", "audit"],
    "aud": ["audit"],
    "sam": ["sales"],
}


@pytest.fixture(scope="module")
def issuer_url():
    with pytest.MonkeyPatch.context() as patch, run_mock_provider(GROUPS) as url:
        patch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
        patch.setenv("OIDC_SECRET", "a secret")
        yield url


@pytest.fixture
async def sandbox(issuer_url):
    keys = {"audience": None, "scopes": ["openid", "email"], "console_secret_env": "OIDC_SECRET"}
    async with create_sandbox(issuer_url, **keys) as sandbox, serve_console(sandbox) as sandbox.url:
        yield sandbox


@pytest.fixture
async def http(sandbox):
    async with httpx2.AsyncClient(base_url=sandbox.url) as http:
        yield http


async def authorize(http, subject, query="", **replaced_parameters):
    """Return the callback's URL."""
    authorization_url = URL((await http.get(f"/console/oidc/start{query}")).headers["location"])
    response = await http.post(
        str(authorization_url.update_query(replaced_parameters)), data={"sub": subject}
    )
    return response.headers["location"]


async def sign_in(http, subject, query=""):
    location = (await http.get(await authorize(http, subject, query))).headers["location"]
    return {SESSION_HEADER: location.partition("#session=")[2]}


async def test_person_calls_finance_approves_person_resets_and_is_revoked(sandbox):
    expect.set_options(timeout=30_000)
    async with async_playwright() as playwright, serve_mcp(sandbox) as mcp_url, asyncio.TaskGroup() as tasks:
        browser = await playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_ARGUMENTS)
        page, errors = await browser.new_page(), []
        page.on("pageerror", errors.append)

        async def sign_in_at(url, subject, link=None):
            await page.goto(url)
            if link:
                await page.get_by_role("link", name=link).click()
            await page.get_by_label("Subject").fill(subject)
            await page.get_by_role("button", name="Authorize", exact=True).click()

        async def open_url(url):
            tasks.create_task(sign_in_at(url, "ann"))

        async def send_payment(payee):
            return get_result_fields(await client.call_tool("send_payment", {"payee": payee, "amount": 5}))

        async with (
            httpx2.AsyncClient(auth=BrowserAuth("test", open_url=open_url), timeout=60) as http,
            Client(streamable_http_client(mcp_url, http_client=http)) as client,
        ):
            parked = await send_payment("one")
            assert parked["status"] == "APPROVAL_REQUIRED"

            await sign_in_at(f"{sandbox.url}/#inbox/{parked['approval_id']}", "fay", "single sign-on")
            await expect(page.get_by_role("banner")).to_contain_text("fay@acme.example")
            await page.get_by_role("button", name="Approve").click()
            assert (await (await sandbox.gateway()).wait(parked["id"], timeout=30)).ok

            await client.call_tool("read_salary", {})
            assert (await send_payment("x"))["code"] == "policy_denied"
            await sign_in_at(f"{sandbox.url}/account", "ann", "single sign-on")
            await page.get_by_role("button", name="Reset").click()
            await expect(page.get_by_text("You have no sessions.")).to_be_visible()
            assert (await send_payment("y"))["status"] == "OK"

            await sandbox.operator.revoke_person("ann", tenant="acme")
            with pytest.raises(MCPError, match="revoked"):
                await send_payment("z")

        await sign_in_at(f"{sandbox.url}/console/oidc/start", "lee")
        await expect(page.get_by_role("link")).to_have_text(["acme, as approver", "acme, as auditor"])
        await browser.close()
    assert not errors
    (verdict,) = [record for record in await sandbox.chain() if record["type"] == "verdict"]
    assert (verdict["approver"], verdict["signed_in"]) == ("fay", True)
    await verify_chain(sandbox)


@pytest.mark.parametrize(
    ("replaced_parameters", "expected"),
    [
        ({"state": "x"}, "not started in this browser"),
        ({"nonce": "x"}, "nonce"),
        ({"code_challenge": "x"}, "invalid_grant"),
    ],
)
async def test_response_to_another_request_is_refused(http, replaced_parameters, expected):
    response = await http.get(await authorize(http, "fay", **replaced_parameters))
    assert response.status_code == 403 and expected in response.text


async def test_callback_works_once_and_only_in_its_browser(http):
    callback_url = await authorize(http, "fay")
    async with httpx2.AsyncClient() as other_browser:
        assert (await other_browser.get(callback_url)).status_code == 403
    assert (await http.get(f"{callback_url}&iss=https://other.example")).status_code == 403
    assert [(await http.get(callback_url)).status_code for _ in range(2)] == [303, 403]


async def test_groups_decide_which_pages_a_session_opens(http):
    async def get_statuses(headers):
        paths = ("/console/api/inbox", "/console/api/chain", "/account/api/sessions")
        return [(await http.get(path, headers=headers)).status_code for path in paths]

    assert await get_statuses(await sign_in(http, "fay")) == [200, 200, 401]
    assert await get_statuses(await sign_in(http, "aud")) == [403, 200, 401]
    assert await get_statuses(await sign_in(http, "ann")) == [401, 401, 200]
    for subject, query in (("sam", ""), ("ann", "?role=auditor"), ("fay", "?tenant=globex")):
        assert (await http.get(await authorize(http, subject, query))).status_code == 403


async def test_revoked_person_loses_the_console(sandbox, monkeypatch):
    monkeypatch.setattr(service, "_REVOCATION_CHECK_INTERVAL", 0)
    await sandbox.grant(on_behalf_of="aud")
    async with serve_console(sandbox) as url, httpx2.AsyncClient(base_url=url) as http:
        headers = await sign_in(http, "aud")
        assert (await http.get("/console/api/chain", headers=headers)).status_code == 200
        await sandbox.operator.revoke_person("aud", tenant="acme")
        assert (await http.get("/console/api/chain", headers=headers)).status_code == 401
        assert "revoked" in (await http.get(await authorize(http, "aud"))).text


async def test_two_tabs_sign_in_at_once(http):
    callback_urls = [await authorize(http, "fay") for _ in range(2)]
    assert [(await http.get(url)).status_code for url in callback_urls] == [303, 303]


async def test_role_that_the_provider_has_removed_ends_at_the_renewal(http, issuer_url, monkeypatch):
    async def set_groups(*groups):
        (await http.put(f"{issuer_url}/users/kim", json={"groups": groups})).raise_for_status()

    await set_groups("finance", "support")
    headers, account_headers = await sign_in(http, "kim"), await sign_in(http, "kim", "?role=person")
    await set_groups("support")
    monkeypatch.setattr(sessions, "MAX_GROUPS_AGE_SECONDS", -1)
    response = await http.get("/console/api/inbox", headers=headers)
    assert response.status_code == 401
    query = f"?{URL(response.headers[sessions.RENEWAL_HEADER]).query_string}"
    assert "none of your groups" in (await http.get(await authorize(http, "kim", query))).text
    assert (await http.get("/account/api/sessions", headers=account_headers)).status_code == 200
    await http.delete("/console/api/session", headers=headers)
    assert sessions.RENEWAL_HEADER not in (await http.get("/console/api/inbox", headers=headers)).headers
