"""One browser and one deployment for the browser tests of each module."""

import os

import pytest
from playwright.async_api import async_playwright, expect

from gateline.integrations.console.links import create_sign_in_link
from gateline.testing import Sandbox
from tests.integrations.console.support import CHROMIUM_ARGUMENTS
from tests.integrations.http.support import create_payment_tools, serve_http_api
from tests.programs import find_chromium

POLICY = """package gateline

decision := {"effect": "DENY", "reasons": ["the desk is closed"]} if {
    input.context.desk == "closed"
} else := {"effect": "REQUIRE_APPROVAL", "role": "legal"} if {
    input.context.desk == "legal"
} else := {"effect": "REQUIRE_APPROVAL", "approvers": 2} if {
    input.action.arguments.amount > 5000
} else := {"effect": "REQUIRE_APPROVAL", "reasons": ["payments over 500 usd need an approver"]} if {
    input.action.arguments.amount > 500
} else := {"effect": "ALLOW"}
"""
TENANT = {
    "approvers": ["alice", "bob"],
    "roles": {"legal": ["bob"]},
    "caps": {"usd": {"max": "100000", "per": "24h"}},
}
# Pages poll five times as often, so that tests wait less for each update.
FAST_POLLING_SCRIPT = "{ const original = setInterval; setInterval = (f, ms) => original(f, ms / 5); }"


class ConsoleDriver:
    def __init__(self, browser, sandbox, url, payments):
        self.browser, self.sandbox, self.url, self.payments = browser, sandbox, url, payments
        self.contexts, self.errors = [], []

    async def send_payment(self, amount, payee="Ada", account=0, **options):
        arguments = {"payee": payee, "amount": amount, "account": account}
        options.setdefault("idempotency_key", os.urandom(4).hex())
        return await self.sandbox.call("send_payment", arguments, **options)

    async def open_page(self, role=None, name=None, *, is_phone=False, url=None, **options):
        """A script error, a CSP violation or a request outside the console's URL fails the test."""
        url = url or self.url
        viewport = {"width": 360, "height": 740} if is_phone else {"width": 1280, "height": 900}
        context = await self.browser.new_context(base_url=url, viewport=viewport, **options)
        self.contexts.append(context)
        await context.add_init_script(FAST_POLLING_SCRIPT)
        context.on("weberror", lambda event: self.errors.append(event.error))
        context.on("console", lambda line: "Content Security" in line.text and self.errors.append(line.text))
        context.on("request", lambda request: url in request.url or self.errors.append(request.url))
        page = await context.new_page()
        if role:
            await self.sign_in(page, role, name, url)
        return page

    async def sign_in(self, page, role, name=None, url=None):
        await page.goto(create_sign_in_link(self.sandbox.load_credential(role, name=name), url or self.url))
        await expect(page.locator(".who")).to_contain_text(name or role)


@pytest.fixture(scope="module")
async def shared_console():
    expect.set_options(timeout=30_000)
    settings = {"tenants": {"acme": TENANT}}
    async with (
        Sandbox(create_payment_tools(payments := []), POLICY, settings=settings) as sandbox,
        serve_http_api(sandbox) as url,
        async_playwright() as playwright,
    ):
        browser = await playwright.chromium.launch(executable_path=find_chromium(), args=CHROMIUM_ARGUMENTS)
        yield ConsoleDriver(browser, sandbox, url, payments)
        await browser.close()


@pytest.fixture
async def console(shared_console):
    yield shared_console
    while shared_console.contexts:
        await shared_console.contexts.pop().close()
    errors, shared_console.errors = shared_console.errors, []
    assert not errors


@pytest.fixture
async def page(console):
    return await console.open_page("approver", "alice")


@pytest.fixture
async def auditor_page(console):
    return await console.open_page("auditor", timezone_id="Asia/Tokyo")
