"""The official MCP client and Chromium, against oidc-provider-mock and Kafka with each stage's own ACLs."""

import asyncio
import re
from contextlib import asynccontextmanager
from dataclasses import replace

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client
from playwright.async_api import async_playwright, expect

from tests.deployment import KafkaDeployment, wait_until
from tests.integrations.console.support import CHROMIUM_ARGUMENTS
from tests.integrations.identity.mock_provider import run_mock_provider
from tests.integrations.identity.servers import serve_console, serve_mcp
from tests.integrations.identity.support import verify_chain
from tests.mcp_support.servers import get_output, get_result_fields, get_text
from tests.oauth.support import build_notes_table, build_shop_table, build_tables, import_toolsets
from tests.programs import find_chromium


class ImportingDeployment(KafkaDeployment):
    def get_replica_toolsets(self):
        return self.registry


@asynccontextmanager
async def run_deployment(root, kafka, opa, tools, issuer_url):
    access = [{"group": "support", "tenant": "acme", "profile": "support"}]
    access += [{"group": "audit", "tenant": "acme", "auditor": True}]
    identity = {"scopes": ["openid", "email"], "console_secret_env": "OIDC_SECRET", "access": access}
    tables = build_tables(tools, issuer_url=issuer_url, **identity)
    toolsets, _ = await import_toolsets(root, tables)
    async with (
        ImportingDeployment(root, kafka, opa, toolsets, settings=tables, partitions=2) as deployment,
        serve_console(deployment) as deployment.console_url,
    ):
        identity = replace(deployment.config.identity, console_url=deployment.console_url)
        deployment.config = replace(deployment.config, identity=identity)
        await deployment.apply_config()
        await deployment.start_replica()
        yield deployment


async def sign_in_at(page, url, subject, link=None):
    await page.goto(url)
    if link:
        await page.get_by_role("link", name=link).click()
    await page.get_by_label("Subject").fill(subject)
    await page.get_by_role("button", name="Authorize", exact=True).click()


async def connect_upstream(page, toolset):
    await page.get_by_role("button", name=f"Connect {toolset}").click()
    await page.get_by_label("Account").fill("ann@shop")
    await page.get_by_role("button", name="Allow").click()
    await expect(page.get_by_role("status")).to_contain_text("Connected")


@pytest.mark.long
async def test_person_signs_in_connects_calls_as_themselves_and_is_revoked(
    tmp_path, kafka, opa, server, mcp_upstream, monkeypatch
):
    monkeypatch.setenv("AUTHLIB_INSECURE_TRANSPORT", "1")
    monkeypatch.setenv("OIDC_SECRET", "a secret")
    expect.set_options(timeout=30_000)
    tools = {
        "shop": {"openapi": build_shop_table(tmp_path, server)},
        "notes": {"mcp": build_notes_table(mcp_upstream)},
    }
    with run_mock_provider({"ann": ["support"], "bob": ["support", "audit"]}) as issuer_url:
        async with (
            run_deployment(tmp_path, kafka, opa, tools, issuer_url) as deployment,
            async_playwright() as playwright,
            serve_mcp(deployment) as mcp_url,
            asyncio.TaskGroup() as tasks,
        ):
            browser = await playwright.chromium.launch(
                executable_path=find_chromium(), args=CHROMIUM_ARGUMENTS
            )
            page, bob_page, errors = await browser.new_page(), await browser.new_page(), []
            page.on("pageerror", errors.append)

            async def open_url(url):
                tasks.create_task(sign_in_at(page, url, "ann"))

            async def fetch_link(tool, **arguments):
                refusal = await client.call_tool(tool, arguments)
                assert get_result_fields(refusal)["code"] == "upstream_authorization_required"
                return re.search(r"http://[\w.:/#=]+", get_text(refusal))[0]

            async with (
                httpx2.AsyncClient(auth=BrowserAuth("test", open_url=open_url), timeout=60) as http,
                Client(streamable_http_client(mcp_url, http_client=http)) as client,
            ):
                link = await fetch_link("whoami")
                await sign_in_at(bob_page, link, "bob", "single sign-on")
                await bob_page.get_by_role("button", name="Connect notes").click()
                await expect(bob_page.get_by_role("alert")).to_contain_text("for another person")

                await sign_in_at(page, link, "ann", "single sign-on")
                await connect_upstream(page, "notes")
                assert get_output(await client.call_tool("whoami", {}))["account"] == "ann@shop"

                await page.goto(await fetch_link("exchange", order_id="A1"))
                await connect_upstream(page, "shop")
                server.access_tokens.clear()
                assert not (await client.call_tool("exchange", {"order_id": "A1"})).is_error
                assert server.refunds == [("ann@shop", "A1")]

                await page.get_by_role("button", name="Disconnect shop").click()
                await expect(page.get_by_text("Not connected")).to_be_visible()
                await fetch_link("get_order", order_id="A1")

                await deployment.operator.revoke_person("ann", tenant="acme")
                with pytest.raises(MCPError, match="revoked"):
                    await client.call_tool("whoami", {})
                await wait_until(lambda: not server.list_active_accounts())

            await sign_in_at(bob_page, f"{deployment.console_url}/", "bob", "single sign-on")
            await bob_page.get_by_role("banner").get_by_role("link", name="Account").click()
            await expect(bob_page.get_by_role("heading", name="Your sessions")).to_be_visible()
            await browser.close()
            assert not errors
            await verify_chain(deployment)
