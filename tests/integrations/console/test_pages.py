"""Browser tests of the pages for auditors and operators."""

import asyncio
import csv
import re
from datetime import timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import orjson
from playwright.async_api import expect

from gateline.auditor import Auditor
from tests.integrations.console.support import list_stage_names, publish_health, publish_view


async def wait_until_loaded(page):
    await page.wait_for_function("() => !document.querySelector('.loading')")


async def open_address(page, address):
    """Returns after the page has handled the change, so that no locator matches the previous page."""
    await page.evaluate(
        """address => new Promise(resolve => {
            if (location.hash === address) return resolve();
            addEventListener("hashchange", resolve, {once: true});
            location.hash = address;
        })""",
        address,
    )
    await wait_until_loaded(page)


async def test_each_figure_opens_the_calls_that_it_counts_until_they_leave_the_period(console, auditor_page):
    page, sandbox = auditor_page, console.sandbox
    await sandbox.advance("2h")
    grant = await sandbox.grant(agent="counted")
    for amount, options in (
        *[(5, {"idempotency_key": "repeated"})] * 2,
        *[(6, {"context": {"desk": "closed"}})] * 3,
        (200_000, {}),
        (600, {}),
    ):
        await console.send_payment(amount, grant=grant, **options)
    await expect(page.get_by_text("7 calls in the last minute")).to_be_visible()
    await expect(page.locator(".tile dd")).to_have_text(["7", "1", "4", "0", "1", "0", "1", "0"])
    await expect(page.locator(".gate", has_text="Policy")).to_contain_text("3 refused")
    await expect(page.get_by_label("Agents").get_by_role("link", name="7")).to_be_visible()
    counts = await page.locator("a.figure:not([href*=meter])").evaluate_all(
        "links => links.map(link => [link.hash, parseInt(link.text)])"
    )
    assert len(counts) > 15
    for address, count in counts:
        await open_address(page, address)
        assert await page.locator("tbody tr").count() == count, address
    await open_address(page, "#pipeline")
    await sandbox.advance("61m")
    await console.send_payment(1)
    await expect(page.locator(".tile dd").first).to_have_text("1")


async def test_the_top_spender_is_found_by_sorting_and_by_paging(console, auditor_page):
    page, sandbox = auditor_page, console.sandbox
    await sandbox.advance("2h")
    for index in range(11):
        grant = await sandbox.grant(agent=f"cheap-{index}")
        await asyncio.gather(*(console.send_payment(1, grant=grant) for _ in range(2)))
    await console.send_payment(499, grant=await sandbox.grant(agent="spender"))
    agents = page.get_by_label("Agents")
    await expect(agents).to_contain_text("1\u201310 of 12")
    await agents.get_by_role("link", name="Next").click()
    await expect(agents.get_by_role("row").last).to_contain_text("spender")
    await agents.get_by_role("link", name="Spend, usd").click()
    await page.reload()
    await expect(agents.get_by_role("row").nth(1)).to_contain_text("spender")


async def test_every_option_of_every_filter_loads_and_is_in_the_address(console, page, auditor_page):
    await console.sandbox.reject(await console.send_payment(650), "bob")
    await console.sandbox.chain()

    async def select_every_option(browser_page, addresses):
        for address in addresses:
            await open_address(browser_page, address)
            for select in await browser_page.locator("select").all():
                values = await select.evaluate("select => [...select.options].map(option => option.value)")
                for value in [*values[1:], values[0]]:
                    previous_url = browser_page.url
                    await select.select_option(value)
                    await browser_page.wait_for_function(
                        "url => location.href !== url && !document.querySelector('.loading')",
                        arg=previous_url,
                    )
                    assert await select.input_value() == value
                    assert await browser_page.locator("section [role=alert]").count() == 0, browser_page.url

    await asyncio.gather(
        select_every_option(page, ["#inbox", "#history", "#audit"]),
        select_every_option(auditor_page, ["#pipeline", "#calls", "#audit", "#changes"]),
    )
    await page.get_by_label("Record type").select_option(label="Verdicts")
    await expect(page.locator("tbody tr").first).to_contain_text("Rejected by bob")


async def test_an_auditor_searches_in_the_local_zone_and_exports_the_rows(console, auditor_page):
    page, sandbox = auditor_page, console.sandbox
    grant = await sandbox.grant(on_behalf_of="Zoe", ttl="1d")
    await console.send_payment(3, "Müller EXP-1", grant=grant)
    await sandbox.advance("1h")
    later = await console.send_payment(4, "Müller EXP-2", grant=grant)
    await sandbox.chain()
    await open_address(page, "#calls?person=zoe&q=exp-")
    await expect(page.locator("tbody tr")).to_have_count(2)
    await expect(page.locator("tbody time").first).to_contain_text("GMT+9")
    await page.get_by_label("Period").select_option("custom")
    local_time = (sandbox.now - timedelta(minutes=30)).astimezone(ZoneInfo("Asia/Tokyo"))
    await page.get_by_label("From", exact=True).fill(f"{local_time:%Y-%m-%dT%H:%M}")
    await expect(page.locator("tbody tr")).to_have_text([re.compile("EXP-2")])
    for address in (page.url.partition("#")[2], f"audit?q={later.id[-8:]}"):
        await open_address(page, f"#{address}")
        async with page.expect_download() as download:
            await page.get_by_role("button", name="Export CSV").click()
        text = await asyncio.to_thread(Path(await (await download.value).path()).read_text, "utf-8-sig")
        assert "Müller EXP-2" in text
        calls = [row["call"] for row in csv.DictReader(text.splitlines())]
        assert calls == [later.id] * await page.locator("tbody tr").count()


async def test_changes_show_author_and_values_and_an_erasure_reaches_the_rows(
    console, auditor_page, monkeypatch
):
    page, sandbox = auditor_page, console.sandbox
    monkeypatch.setenv("GATELINE_ACTOR", "erin")
    call = await console.send_payment(2, "Forgotten")
    await sandbox.chain()
    await open_address(page, f"#calls?q={call.id}")
    await expect(page.locator("tbody")).to_contain_text("payee: Forgotten")
    await (await sandbox.get_client(Auditor, "auditor")).erase(sandbox.operator, calls=call.id)
    await expect(page.locator("tbody")).to_contain_text("Erased")
    rows = await (await sandbox.get_client(Auditor, "auditor")).list_calls()
    assert "Forgotten" not in str(rows)
    await sandbox.operator.update_tenant("acme", caps={"usd": {"max": "120000", "per": "24h"}})
    await open_address(page, "#changes")
    await expect(page.locator("tbody tr").first).to_contain_text(re.compile(r"usd.max.*100000.*120000.*erin"))
    await expect(page.locator("tbody tr").nth(1)).to_contain_text("The content of 1 call")


async def test_a_record_of_an_unknown_type_shows_its_fields(auditor_page):
    record = {"seq": 1, "time": 0, "type": "added_later", "tenant": "acme", "reason": "a test"}
    await auditor_page.route(
        "**/api/audit?*", lambda route: route.fulfill(json={"records": [record], "erased": []})
    )
    await open_address(auditor_page, "#audit")
    await expect(auditor_page.locator("tbody")).to_contain_text("Added laterReason: a test")


async def test_a_slow_or_failing_server_never_leaves_old_rows_or_verdicts_as_current(console, auditor_page):
    page, held_routes = auditor_page, []
    await open_address(page, "#audit")
    await page.get_by_role("button", name="Verify the chain").click()
    await expect(page.get_by_text("Verified", exact=True)).to_be_visible()
    await page.route("**/api/chain", lambda route: held_routes.append(route))
    await page.get_by_role("button", name="Verify the chain").click()
    await expect(page.get_by_text("Verified", exact=True)).to_have_count(0)

    await page.route("**/api/audit?*", lambda route: held_routes.append(route))
    await page.get_by_label("Record type").select_option("refused")
    await expect(page.locator("tbody tr")).to_have_count(0)
    await page.route("**/api/**", lambda route: route.fulfill(status=502, body="<h1>Traceback</h1>"))
    await page.get_by_label("Record type").select_option("started")
    error = page.get_by_role("alert").filter(has_text="Try again")
    await expect(error).to_have_text("The server failed with status 502.Try again")
    await expect(error).to_be_in_viewport()
    await expect(page.locator(".banners")).to_contain_text("Not updated since")
    await page.unroute_all(behavior="ignoreErrors")
    await expect(page.get_by_role("alert")).to_have_count(0)
    await expect(page.locator(".connection")).to_have_text("Live")


async def test_every_finding_is_listed_with_a_link(auditor_page):
    findings = [{"seq": seq, "fault": "edited", "explanation": "x", "call": None} for seq in range(1, 14)]
    report = {"ok": False, "faults": 13, "records": 20, "findings": findings}
    chain = {"head": None, "verification": {"report": report, "finished": 0}}
    await auditor_page.route("**/api/chain", lambda route: route.fulfill(body=orjson.dumps(chain)))
    await open_address(auditor_page, "#audit")
    await expect(auditor_page.locator(".findings a")).to_have_count(13)
    await auditor_page.get_by_role("link", name="Record 2", exact=True).click()
    await expect(auditor_page.locator("td.sequence")).to_have_text(["2"])


async def test_each_stopped_stage_is_named_and_told_from_a_slow_one(console, page):
    for name in list_stage_names()[:-1]:
        await publish_health(console.sandbox, stopped=[name])
        await expect(page.get_by_role("alert")).to_have_text(f"Stopped: {name}.")
    await publish_health(console.sandbox, slow=["policy"])
    await expect(page.get_by_text("Slow: policy.")).to_be_visible()
    await expect(page.get_by_role("alert")).to_have_count(0)
    await publish_health(console.sandbox, age_ms=60_000)
    await expect(page.get_by_text("other stages may be stopped too")).to_be_visible()
    await expect(page.locator(".stage.ok")).to_have_count(0)
    await publish_health(console.sandbox)


async def test_an_alert_opens_its_calls_and_clears(console, auditor_page):
    page, sandbox = auditor_page, console.sandbox
    grant = await sandbox.grant(["read"], agent="noisy")
    await asyncio.gather(*(console.send_payment(1, grant=grant) for _ in range(21)))
    await publish_view(sandbox, {})
    alert = page.locator(".alerts li", has_text="noisy")
    await expect(alert).to_contain_text("Firing")
    await alert.get_by_role("link").click()
    await expect(page.locator(".calls tbody tr")).to_have_count(21)
    await page.go_back()
    await sandbox.advance("10m")
    await publish_view(sandbox, {}, check_alerts=True)
    await expect(alert).to_contain_text("Cleared")


async def test_no_page_is_wider_than_a_phone_and_a_large_output_scrolls_in_a_box(console):
    parked = await console.send_payment(900, "long" * 200)
    large = await console.sandbox.call("look_up", {"query": list(range(5000))})
    await console.sandbox.chain()
    page = await console.open_page("approver", "alice", is_phone=True)
    for role, addresses in (
        ("approver", ["#inbox", f"#inbox/{parked.id}", "#history"]),
        (
            "auditor",
            ["#pipeline?since=2020-01-01T00:00Z", "#calls", "#audit", "#changes", f"#call/{large.id}"],
        ),
    ):
        if role == "auditor":
            await console.sign_in(page, role)
        for address in addresses:
            await open_address(page, address)
            assert await page.evaluate("() => document.documentElement.scrollWidth") <= 360, address
    await expect(page.get_by_text("5,002 lines")).to_be_visible()
    assert await page.evaluate("() => document.documentElement.scrollHeight") < 5000
