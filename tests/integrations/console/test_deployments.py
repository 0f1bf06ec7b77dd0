"""Browser tests of signing in, and of the console on Kafka behind a TLS proxy with two replicas."""

import asyncio
import itertools
import subprocess
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
from fastapi import FastAPI, Request, Response
from playwright.async_api import expect

from gateline.integrations.console import sessions
from gateline.integrations.console.links import create_sign_in_link
from gateline.integrations.console.routes import add_console
from gateline.integrations.http import server
from gateline.integrations.http.app import create_app
from gateline.integrations.http.callers import CallerRegistry
from tests.integrations.http.support import PAYMENT_POLICY, create_payment_tools


async def test_signing_in_from_another_tab_returns_both_tabs_to_the_opened_link(console):
    parked = await console.send_payment(610, "Linked")
    page = await console.open_page()
    await page.goto(f"/#inbox/{parked.id}")
    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    await console.sign_in(second_page := await page.context.new_page(), "approver", "alice")
    for tab in (page, second_page):
        await expect(tab.get_by_label("Evidence")).to_contain_text("Linked")
    await console.sign_in(second_page, "auditor")
    await page.reload()
    await expect(page.get_by_label("Evidence")).to_contain_text("Linked")
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    await second_page.reload()
    await expect(second_page.locator(".who")).to_contain_text("auditor")


async def test_an_expired_session_hides_the_page_and_keeps_its_address(console, page, monkeypatch):
    await page.goto("/#calls?state=parked")
    expiry_time = sessions._get_time() + sessions.SESSION_LIFETIME_SECONDS
    monkeypatch.setattr(sessions, "_get_time", lambda: expiry_time)
    await expect(page.get_by_role("alert")).to_have_text("Your session has ended.")
    await console.sign_in(page, "approver", "alice")
    await expect(page.get_by_label("State")).to_have_value("parked")


@asynccontextmanager
async def serve_behind_proxy(deployment, directory):
    """Yields the URL of a TLS proxy that removes a path prefix and alternates between two servers."""
    certificate, key = directory / "certificate.pem", directory / "key.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    await asyncio.to_thread(
        subprocess.run, [*command, "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    async with AsyncExitStack() as stack:
        proxy_endpoint = stack.enter_context(server.open_endpoint("127.0.0.1", 0, None, certificate, key))
        url, upstream_urls = f"{proxy_endpoint.url}/tools/gateline", []
        for _ in range(2):
            endpoint = stack.enter_context(server.open_endpoint("127.0.0.1", 0, url, allow_path=True))
            app = create_app(CallerRegistry(deployment.data_directory / "credentials", deployment.create_log))
            add_console(app, endpoint.url)
            await stack.enter_async_context(endpoint.serve_app(app))
            upstream_urls.append(server.get_listener_url(endpoint.listener))
        client = await stack.enter_async_context(httpx.AsyncClient(trust_env=False, timeout=60))
        proxy, upstreams = FastAPI(), itertools.cycle(upstream_urls)

        @proxy.api_route("/tools/gateline/{path:path}", methods=["GET", "POST"])
        async def forward_request(path: str, request: Request):
            target = f"{next(upstreams)}/{path}?{request.url.query}"
            response = await client.request(
                request.method, target, headers=request.headers.raw, content=await request.body()
            )
            return Response(response.content, response.status_code, response.headers)

        await stack.enter_async_context(proxy_endpoint.serve_app(proxy, shutdown_timeout=1))
        yield url


async def test_replicas_behind_a_proxy_decide_a_call_and_name_stopped_stages_without_the_views(
    console, deploy, tmp_path
):
    async with (
        deploy(create_payment_tools([]), policy=PAYMENT_POLICY, partitions=3) as deployment,
        serve_behind_proxy(deployment, tmp_path) as url,
    ):
        gateway, grant = await deployment.gateway(), await deployment.grant()
        arguments = {"payee": "Proxied", "amount": 600}
        await gateway.call("send_payment", arguments, grant=grant, idempotency_key="proxied")
        page = await console.open_page(url=url, ignore_https_errors=True)
        await page.goto(create_sign_in_link(deployment.load_credential("approver", name="alice"), url))
        await expect(page.get_by_role("alert")).to_have_text("Stopped: views.")
        assert [(c["name"], c["secure"]) for c in await page.context.cookies()] == [
            ("__Host-gateline-browser", True)
        ]
        await page.get_by_role("link", name="Inbox").click()
        await page.get_by_role("link", name="Proxied").click()
        await page.get_by_role("button", name="Approve").click()
        await expect(page.locator(".closure")).to_have_text("Approved by alice. The call ran and succeeded.")
        await deployment.stop_replicas()
        await page.get_by_role("link", name="Pipeline").click()
        await expect(page.get_by_role("alert")).to_contain_text("Stopped: grant, tenant")
        await page.close()
