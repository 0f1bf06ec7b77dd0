"""Several caps on one meter, and calendar periods."""

from datetime import datetime

import pytest

from gateline import Code, ConfigError
from gateline.client.operator.data_loss import DataLossError
from gateline.config import parse_config
from gateline.core.meters import compute_expiry_time
from tests.auditor.verification import assert_chain_verifies
from tests.client.editable_project import EditableProject
from tests.client.test_data_loss import create_tenants, define_payment, pay_invoice

HOURLY, MONTHLY = {"max": 1000, "per": "1h"}, {"max": 1500, "per": "month"}
PER_AGENT = {"max": 5000, "per": "week", "by": "agent"}


async def test_every_cap_on_a_meter_limits_it_and_the_chain_verifies():
    caps = [HOURLY, {"max": 1500, "per": "24h"}]
    async with EditableProject(define_payment(), **create_tenants(usd=caps)) as project:
        assert (await pay_invoice(project, "1", 900)).ok
        assert (await pay_invoice(project, "2", 101)).code == Code.BUDGET_EXCEEDED
        await project.advance("2h")
        assert (await pay_invoice(project, "3", 601)).code == Code.BUDGET_EXCEEDED
        assert (await pay_invoice(project, "4", 600)).ok
        await assert_chain_verifies(project)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (HOURLY, [PER_AGENT, MONTHLY, HOURLY]),
        ([MONTHLY, HOURLY], [HOURLY, MONTHLY]),
        ([MONTHLY, HOURLY], HOURLY),
        ([MONTHLY, HOURLY], [HOURLY | {"per": "30m"}, PER_AGENT, MONTHLY]),
    ],
)
async def test_reordering_or_extending_caps_keeps_their_spending(before, after):
    async with EditableProject(define_payment(), **create_tenants(usd=before)) as project:
        assert (await pay_invoice(project, "1", 900)).ok
        await project.apply_settings(create_tenants(usd=after))
        assert await project.apply_config() == []
        assert (await pay_invoice(project, "2", 101)).code == Code.BUDGET_EXCEEDED
        assert (await pay_invoice(project, "3", 100)).ok
        await assert_chain_verifies(project)


async def test_changing_the_period_of_a_listed_cap_needs_confirmation():
    async with EditableProject(define_payment(), **create_tenants(usd=[HOURLY, MONTHLY])) as project:
        await pay_invoice(project)
        with pytest.raises(DataLossError, match=r"calendar month to a calendar week, so the 900 used"):
            await project.apply_settings(create_tenants(usd=[MONTHLY | {"per": "week"}, HOURLY]))


@pytest.mark.parametrize(
    ("now", "period", "expected"),
    [
        ("2027-03-28T23:59:59+01:00", "week", "2027-03-29T00:00+01:00"),
        ("2027-03-22T00:00:00+00:00", "week", "2027-03-29T00:00+01:00"),
        ("2027-03-31T23:30:00+00:00", "month", "2027-05-01T00:00+01:00"),
        ("2028-02-01T00:00:00+00:00", "month", "2028-03-01T00:00+00:00"),
        ("2027-12-31T12:00:00+00:00", "month", "2028-01-01T00:00+00:00"),
    ],
)
def test_a_calendar_period_ends_at_midnight_in_the_caps_time_zone(now, period, expected):
    now_ms, expected_ms = (int(datetime.fromisoformat(text).timestamp()) * 1000 for text in (now, expected))
    assert compute_expiry_time(now_ms, period, "Europe/London") == expected_ms


@pytest.mark.parametrize(
    ("caps", "expected"),
    [
        ([], "caps.usd: must be a table with max and per, or a list"),
        ([HOURLY, HOURLY | {"max": 5}], "caps.usd: has two caps with the same per"),
        ([HOURLY, {"max": 5}], r"caps.usd\[1\].per: missing"),
        ([[HOURLY]], r"caps.usd\[0\]: must be a table"),
    ],
)
def test_an_invalid_cap_list_is_refused_by_key(caps, expected, tmp_path):
    with pytest.raises(ConfigError, match=expected):
        parse_config(create_tenants(usd=caps), tmp_path)
