"""A function that ran counts on `calls` and on the rate limit, whatever its result."""

from contextlib import closing
from datetime import date

import pytest

from gateline import Auditor, SideEffect, ToolAnnotations, ToolRateLimit, ToolRefusal, ToolRegistry, tool
from gateline.auditor.conduct import ConductChecker
from gateline.auditor.report import Report
from gateline.auditor.temporary_storage import open_temporary_database
from gateline.views.tenant import TenantView
from tests.client.editable_project import EditableProject

CALLS_CAP = {"tenants": {"acme": {"caps": {"calls": {"max": 3, "per": "1h"}}}}}


def define_lookup(is_registered=False, rate_limit=None):
    def find_user(postcode: str):
        """Find a user."""
        raise ToolRefusal("no such user")

    if not is_registered:
        return tool(capability="users", side_effect=SideEffect.READ, rate_limit=rate_limit)(find_user)
    registry = ToolRegistry()
    registry.register(
        "find_user",
        "Find.",
        {"type": "object"},
        {},
        find_user,
        rate_limit=rate_limit,
        annotations=ToolAnnotations(read_only=True),
    )
    return registry.get("find_user")


@tool(
    capability="pay",
    side_effect=SideEffect.WRITE,
    idempotency_key=["day"],
    cost={"usd": "amount"},
)
async def send_payment(day: date, amount: int, error: str = "") -> str:
    """Pay a day's wages."""
    if error:
        raise (ToolRefusal if error == "refusal" else ConnectionError)("the bank is closed")
    return "paid"


async def query_postcodes(project, **options):
    return [(await project.call("find_user", {"postcode": str(n)}, **options)).code for n in range(5)]


@pytest.mark.parametrize("is_registered", [False, True])
async def test_refusals_by_the_function_count_on_the_rate_limit(is_registered):
    async with EditableProject(define_lookup(is_registered, ToolRateLimit(3, 3600))) as project:
        assert await query_postcodes(project) == ["tool_refused"] * 3 + ["rate_limited"] * 2
        await project.advance("2h")
        assert (await query_postcodes(project))[0] == "tool_refused"


async def test_refusals_by_the_function_count_on_a_cap_in_the_gate_and_in_the_views():
    async with EditableProject(define_lookup(), **CALLS_CAP) as project:
        assert await query_postcodes(project) == ["tool_refused"] * 3 + ["budget_exceeded"] * 2
        view, now = TenantView("acme"), project.log.get_time_ms()
        view.apply_events(await project.read_journal(), 0, now, now)
        assert view.meters["calls", ""].used == 3


@pytest.mark.parametrize("error", ["refusal", "crash"])
async def test_a_write_that_is_not_done_keeps_its_call_and_frees_its_key_and_other_meters(error):
    async with EditableProject(send_payment) as project:
        grant = await project.grant(budget={"calls": 2, "usd": 100})
        first = await project.call(
            "send_payment", {"day": "2027-01-04", "amount": 100, "error": error}, grant=grant
        )
        if error == "crash":
            await (await project.approver()).resolve(first.id, done=False)
        await project.wait_until_idle()
        assert (await project.call("send_payment", {"day": "2027-01-04", "amount": 100}, grant=grant)).ok
        third = await project.call("send_payment", {"day": "2027-01-05", "amount": 0}, grant=grant)
        assert third.detail.unwrap_untrusted().startswith("grant limit on calls: 2 of 2 is used")
        await project.chain()
        assert (await (await project.get_client(Auditor, "auditor")).verify()).ok


async def test_a_refusal_before_the_function_costs_nothing():
    async with EditableProject(send_payment) as project:
        grant = await project.grant(budget={"calls": 1, "usd": 100})
        refused = await project.call("send_payment", {"day": "2027-01-04T00:00:00", "amount": 1}, grant=grant)
        assert refused.code == "tool_refused"
        assert (await project.call("send_payment", {"day": "2027-01-04", "amount": 1}, grant=grant)).ok


@pytest.mark.parametrize(("is_first_release", "expected"), [(False, ["meter exceeded"]), (True, [])])
async def test_the_auditor_counts_refusals_except_in_records_of_the_first_release(is_first_release, expected):
    async with EditableProject(define_lookup()) as project:
        await query_postcodes(project, grant=await project.grant(budget={"calls": 2}))
        records = await project.chain()
    for record in records:
        if record["type"] == "grant_issued":
            record["budget"]["calls"] = "1"
        if is_first_release:
            record.pop("function_ran", None)
    with closing(open_temporary_database()) as database:
        checker = ConductChecker(database, report := Report())
        for record in records:
            checker.check_record(record)
        checker.run_final_checks()
    assert [finding.fault for finding in report.findings] == expected


async def test_a_refusal_does_not_show_the_limit_or_usage_of_the_tenant():
    tenants = {"acme": {"caps": {"usd": {"max": 987654, "per": "1h"}}}}
    async with EditableProject(
        send_payment, define_lookup(rate_limit=ToolRateLimit(1)), tenants=tenants
    ) as project:
        await project.call("send_payment", {"day": "2027-01-04", "amount": 520913})
        await query_postcodes(project)
        capped = await project.call("send_payment", {"day": "2027-01-05", "amount": 700000})
        limited = await project.call("find_user", {"postcode": "1"})
    assert (capped.code, limited.code) == ("budget_exceeded", "rate_limited")
    assert "987654" not in capped.for_model() and "520913" not in capped.for_model()
    assert not any(map(str.isdigit, limited.detail.unwrap_untrusted()))
