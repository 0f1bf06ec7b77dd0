import json
from datetime import datetime
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

from hypothesis import given
from hypothesis import strategies as st

from gateline.core import meters
from gateline.core.meters import Meter

amounts = st.one_of(
    st.decimals(0, 10**40, places=18),
    st.floats(0, allow_infinity=False).map(lambda number: Decimal(repr(abs(number)))),
)
timestamps = st.integers(1_500_000_000_000, 2_500_000_000_000)
windows = st.integers(1, 400 * 86_400_000)
ZONES = [
    "UTC",
    "Europe/London",
    "America/Santiago",
    "America/Havana",
    "Australia/Lord_Howe",
    "Asia/Kathmandu",
]


@given(amounts)
def test_an_amounts_text_is_plain_and_loses_no_digit(amount):
    text = meters.format_amount(amount)
    assert Decimal(text) == amount
    assert text.replace(".", "", 1).isdigit()


@given(amounts)
def test_a_policy_sees_the_nearest_finite_number(amount):
    number = meters.to_number(meters.format_amount(amount))
    assert number == amount or number == min(float(amount), 1e308)


@given(timestamps, windows)
def test_sliding_window_is_rounded_up_by_at_most_a_256th(now, per):
    assert now + per <= meters.compute_expiry_time(now, per, None) <= now + per + per // 256


@given(timestamps, st.sampled_from(ZONES))
def test_a_calendar_day_ends_when_the_date_changes(now, zone):
    def get_local_date(timestamp):
        return datetime.fromtimestamp(timestamp // 1000, ZoneInfo(zone)).date()

    expiry_time = meters.compute_expiry_time(now, "day", zone)
    assert now < expiry_time
    assert get_local_date(now) == get_local_date(expiry_time - 1) < get_local_date(expiry_time)


steps = st.tuples(st.sampled_from(["reserve", "release", "settle", "keep"]), amounts, st.integers(0, 700))


@given(st.lists(steps, max_size=40))
def test_a_meter_agrees_with_a_list_of_exact_fractions_through_storage(operations):
    meter, now, reserved, settled = Meter(), 0, [], []
    for action, amount, elapsed in operations:
        now += elapsed
        if action == "reserve":
            meter.reserve_amount(amount)
            reserved.append(amount)
        elif reserved and action == "release":
            meter.release_amount(reserved.pop(0))
        elif reserved:
            settled.append(
                (reserved.pop(), meters.compute_expiry_time(now, 1000 if action == "settle" else None, None))
            )
            meter.settle_amount(*settled[-1])
        meter = Meter.from_json(json.loads(json.dumps(meter.to_json())))
        meter.advance_time(now)
        active_amounts = reserved + [
            amount for amount, expiry_time in settled if expiry_time is None or expiry_time > now
        ]
        assert (Fraction(meter.used), meter.reservation_count) == (
            sum(map(Fraction, active_amounts)),
            len(reserved),
        )


@given(st.integers(1, 10_000))
def test_a_meters_size_is_bounded_however_many_calls_it_counts(per):
    meter = Meter()
    for now in range(0, 2 * per, max(per // 500, 1)):
        meter.advance_time(now)
        meter.reserve_amount(Decimal(1))
        meter.settle_amount(Decimal(1), meters.compute_expiry_time(now, per, None))
    assert len(meter.expiring) <= 2 * 256 + 1
