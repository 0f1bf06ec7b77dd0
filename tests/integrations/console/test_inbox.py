"""Browser tests of what approvers do in the console."""

import json
import re
from functools import partial

import pytest
from playwright.async_api import expect

from gateline import Status

MALICIOUS_HTML = '<img src=x onerror="window.hit=1"></div><script>window.hit=1</script>\u202egpj.exe'


async def test_a_parked_call_is_approved_by_keyboard_and_signed_by_the_person(console, page):
    parked = await console.send_payment(600, "Keyboard", 2**63 + 1)
    assert "sign-in" not in page.url
    await page.get_by_role("link", name="Inbox").press("Enter")
    await page.get_by_role("link", name="Keyboard").press("Enter")
    await expect(page.get_by_label("Evidence")).to_contain_text(str(2**63 + 1))
    await expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    await page.get_by_label("Note").press("Tab")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("status")).to_have_text("Approved by alice. The call ran and succeeded.")
    assert (await console.sandbox.wait(parked)).ok
    assert console.payments.count(("Keyboard", 600, 2**63 + 1)) == 1
    await console.sandbox.chain()
    await page.get_by_role("link", name="Open the call").click()
    await expect(page.get_by_label("Records").get_by_text("Approved by alice")).to_be_visible()


async def pause_clock_and_record_verdicts(page):
    await page.clock.install(time=0)
    await page.clock.pause_at(3600)
    # Recorded in the page, so that a verdict is in the list by the time the input event has been handled.
    await page.evaluate("""() => {
        const original = fetch;
        window.verdicts = [];
        window.fetch = (url, init) => (init.body && verdicts.push(init.body), original(url, init));
    }""")


async def focus_and_hover(page, button):
    await button.focus()
    bounds = await button.bounding_box()
    await page.mouse.move(bounds["x"] + bounds["width"] / 2, bounds["y"] + bounds["height"] / 2)


async def click_immediately(page):
    await page.mouse.down()
    await page.mouse.up()


async def finish_slow_double_click(page):
    await page.clock.run_for(1500)
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)


async def click_repeatedly(page):
    for _ in range(5):
        await click_immediately(page)
        await page.clock.run_for(600)


async def hold_mouse_button(page):
    await page.mouse.down()
    await page.clock.run_for(1500)
    await page.mouse.up()


async def press_enter_immediately(page):
    await page.keyboard.press("Enter")


async def hold_key(page, key):
    for _ in range(3):  # Each down() after the first is an auto-repeat.
        await page.keyboard.down(key)
        await page.clock.run_for(1500)
    await page.keyboard.up(key)


async def click_on_returning_to_the_tab(page):
    await page.clock.run_for(1500)
    await page.evaluate("() => document.dispatchEvent(new Event('visibilitychange'))")
    await click_immediately(page)


EARLY_INPUTS = [
    click_immediately,
    finish_slow_double_click,
    click_repeatedly,
    hold_mouse_button,
    press_enter_immediately,
    partial(hold_key, key="Enter"),
    partial(hold_key, key="Space"),
    click_on_returning_to_the_tab,
]


@pytest.mark.parametrize(
    ("payee", "amount", "button_name"), [("Ada", 600, "Approve"), ("flaky", 5, "It took")]
)
async def test_input_meant_for_the_previous_view_gives_no_verdict(console, page, payee, amount, button_name):
    request_id = (await console.send_payment(amount, payee)).approval_id
    await pause_clock_and_record_verdicts(page)
    for send_input in EARLY_INPUTS:
        await page.goto("/#inbox")
        await expect(page.get_by_text("Choose a request")).to_be_visible()
        await page.goto(f"/#inbox/{request_id}")
        await focus_and_hover(page, button := page.get_by_role("button", name=button_name))
        await send_input(page)
        assert await page.evaluate("() => verdicts") == [], send_input
    await page.clock.run_for(1000)
    await button.click()
    await expect(page.get_by_role("status")).to_contain_text("by alice")


async def test_malicious_html_is_escaped_and_marked_untrusted_in_inbox_and_audit(console, page):
    parked = await console.send_payment(700, MALICIOUS_HTML, rationale=MALICIOUS_HTML)
    await console.sandbox.chain()
    for fragment in ("inbox", "call"):
        await page.goto(f"/#{fragment}/{parked.id}")
        await expect(page.locator(".untrusted", has_text=r"</script>\u202egpj.exe")).not_to_have_count(0)
        assert await page.locator("main img, main script").count() == 0
        assert "\u202e" not in await page.locator("main").inner_text()
    assert await page.evaluate("() => window.hit") is None


async def test_a_verdict_on_a_request_that_has_just_closed_says_that_it_did_not_count(console, page):
    parked = await console.send_payment(800)
    await page.goto(f"/#inbox/{parked.id}")
    await expect(page.get_by_role("button", name="Approve")).to_be_enabled()

    async def reject_first(route):
        if route.request.method == "POST":
            await console.sandbox.reject(parked, "bob")
        await route.continue_()

    await page.route(f"**/inbox/{parked.id}", reject_first)
    await page.get_by_role("button", name="Approve").click()
    await expect(page.get_by_role("alert")).to_contain_text("Your verdict did not count")
    await expect(page.get_by_role("status")).to_contain_text("Rejected by bob. The call was refused")


async def test_two_approvers_on_one_request_see_each_others_verdicts_and_the_ending(console, page):
    parked = await console.send_payment(6000, "Twice")
    bob_page = await console.open_page("approver", "bob", is_phone=True)
    for approver_page in (page, bob_page):
        await approver_page.goto(f"/#inbox/{parked.id}")
        await expect(approver_page.get_by_text("Signatures: 0 of 2")).to_be_visible()
    await bob_page.get_by_label("Note").fill("Typed before the update")
    await page.get_by_label("Note").fill("The invoice matches")
    await page.get_by_role("button", name="Approve").click()
    await expect(page.get_by_role("status")).to_contain_text("You have approved this. It needs 1 more")
    await expect(page.get_by_role("button", name="Approve")).to_be_disabled()
    await expect(bob_page.get_by_text("The invoice matches")).to_be_visible()
    await expect(bob_page.get_by_label("Note")).to_have_value("Typed before the update")
    await expect(bob_page.get_by_label("Note")).to_be_focused()
    await bob_page.get_by_role("button", name="Approve").click()
    for approver_page in (page, bob_page):
        await expect(approver_page.get_by_role("status")).to_have_text(
            "Approved by bob. The call ran and succeeded."
        )
    await bob_page.get_by_role("link", name="History").click()
    await expect(bob_page.get_by_role("row").filter(has_text="Twice")).to_contain_text("Approved by bob")


async def test_an_approved_call_that_is_then_refused_is_not_shown_as_a_success(console, page):
    grant = await console.sandbox.grant(budget={"usd": 1000})
    parked = await console.send_payment(900, grant=grant)
    await page.goto(f"/#inbox/{parked.id}")
    await expect(page.get_by_text("Grant: 0 of 1,000 used")).to_be_visible()
    await console.send_payment(400, grant=grant)
    await expect(page.get_by_text("Grant: 400 of 1,000 used")).to_be_visible()
    await console.sandbox.approve(parked, "bob")
    await expect(page.locator(".closure.bad")).to_contain_text("Approved by bob. The call was refused")


async def test_an_open_request_follows_a_removed_signature_and_its_expiry(console, page):
    sandbox = console.sandbox
    await sandbox.operator.add_approver("acme", "carol")
    parked = await console.send_payment(6001, grant=await sandbox.grant(ttl="10m", approval_ttl="10m"))
    await sandbox.approve(parked, "carol")
    await page.goto(f"/#inbox/{parked.id}")
    await expect(page.get_by_text("Signatures: 1 of 2")).to_be_visible()
    await sandbox.operator.remove_approver("acme", "carol")
    await expect(page.get_by_text("Signatures: 0 of 2")).to_be_visible()
    await sandbox.advance("21m")
    await expect(page.get_by_role("status")).to_contain_text("Expired before it was approved")
    await expect(page.get_by_role("button", name="Approve")).to_have_count(0)


async def test_a_request_for_a_role_that_the_approver_lacks_says_so(console, page):
    parked = await console.send_payment(7, context={"desk": "legal"})
    await page.goto(f"/#inbox/{parked.id}")
    await expect(page.get_by_role("status")).to_contain_text("with the role legal")
    await expect(page.get_by_role("button", name="Approve")).to_have_count(0)
    await console.sign_in(page, "approver", "bob")
    await page.goto(f"/#inbox/{parked.id}")
    await expect(page.get_by_role("button", name="Approve")).to_be_visible()


async def test_changed_evidence_is_announced_and_restarts_the_delay(console, page):
    parked = await console.send_payment(803)
    await page.goto(f"/#inbox/{parked.id}")
    await expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    old_button = await page.get_by_role("button", name="Approve").element_handle()

    async def change_digest(route):
        await route.fulfill(body=json.dumps(await (await route.fetch()).json() | {"digest": "0" * 64}))

    await page.route(f"**/inbox/{parked.id}", change_digest)
    await console.send_payment(1)
    await expect(page.get_by_role("status")).to_contain_text("has changed since you opened it")
    assert not await old_button.evaluate("button => button.isConnected")


async def test_back_restores_search_page_scroll_position_and_note_on_a_phone(console):
    for index in range(40):
        await console.send_payment(700 + index, f"Müller ORD-{index}")
    page = await console.open_page("approver", "alice", is_phone=True)
    await page.goto("/#inbox")
    await page.get_by_label("Search").fill("MÜLLER ord")
    # The search is debounced, and applying it returns to the first page.
    await expect(page.get_by_role("link", name="Next")).to_have_attribute("href", re.compile("q="))
    await expect(page.get_by_text("1\u201325 of 40")).to_be_visible()
    await page.get_by_role("link", name="Next").click()
    await expect(page.get_by_role("link", name="ORD-25")).to_be_in_viewport()
    row = page.get_by_role("link", name="ORD-37")
    await expect(row).to_contain_text("737 usd")
    await row.click()
    await page.get_by_label("Note").fill("A draft")
    await page.go_back()
    await expect(row).to_be_in_viewport()
    await expect(page.get_by_label("Search")).to_have_value("MÜLLER ord")
    await page.go_forward()
    await expect(page.get_by_label("Note")).to_have_value("A draft")


async def test_a_call_made_for_the_person_offers_no_verdict(console, page):
    parked = await console.send_payment(801, grant=await console.sandbox.grant(on_behalf_of="alice"))
    await page.goto(f"/#inbox/{parked.id}")
    await expect(page.get_by_text("someone else must decide")).to_be_visible()
    await expect(page.get_by_role("button", name="Approve")).to_have_count(0)


async def test_an_unknown_outcome_is_resolved_on_a_phone(console, page):
    unknown = await console.send_payment(5, "flaky")
    assert unknown.status is Status.UNKNOWN
    await page.set_viewport_size({"width": 360, "height": 740})
    await page.goto(f"/#inbox?q={unknown.id[-8:]}")
    await page.get_by_role("link", name="Unknown outcome").click()
    await page.get_by_role("button", name="It did not").click()
    await expect(page.get_by_role("status")).to_contain_text("not done")
    assert (await console.sandbox.read_journal(unknown.id))[-1]["outcome"] == "not_done"


async def test_an_approval_does_not_count_as_a_signature_on_the_unknown_outcome(console, page):
    parked = await console.send_payment(601, "flaky")
    await console.sandbox.approve(parked, "alice")
    assert (await console.sandbox.wait(parked)).status is Status.UNKNOWN
    await page.goto(f"/#inbox?show=unsigned&q={parked.id}")
    await page.get_by_role("link", name="Unknown outcome").click()
    await expect(page.get_by_role("button", name="It did not")).to_be_enabled()
    await expect(page.get_by_text("You have approved this")).to_have_count(0)

    other = await console.send_payment(602, "flaky")
    await page.goto(f"/#inbox/{other.id}?q={parked.id}")
    await console.sandbox.reject(other, "bob")
    await page.get_by_role("link", name="Next request").click()
    await page.get_by_role("button", name="It did not").click()
    await expect(page.get_by_role("status")).to_contain_text("not done")


async def test_audit_attributes_a_verdict_to_its_approver(console, auditor_page):
    parked = await console.send_payment(603)
    await console.sandbox.reject(parked, "bob")
    await console.sandbox.chain()
    await auditor_page.goto(f"/#audit?type=verdict&q={parked.id}")
    await expect(auditor_page.locator("td.agent")).to_have_text("bob as approver")
