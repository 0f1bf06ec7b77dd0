"""Usage meters in exact decimals. Budgets, caps and rate limits all use `Meter`."""

import calendar
import decimal
import math
import re
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache, reduce
from typing import NotRequired, TypedDict
from zoneinfo import ZoneInfo

from gateline.core.stage_field_types import DecimalText, NonNegativeInt, Time
from gateline.core.times import to_datetime

EXACT = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
ZERO = Decimal(0)
_add_exact = EXACT.add

_BUCKETS_PER_WINDOW = 256
_CALL_COUNT_KEY = re.compile(r"(until/[0-9]+/)?(grant|tenant|rate)/[^/]+/calls[/#]")
_AMOUNT = re.compile(r"[0-9]+(\.[0-9]+)?")


@lru_cache(maxsize=256)
def parse_amount(amount: str) -> Decimal:
    """Parse a stored amount. Unlike `Decimal`, it rejects NaN, signs and exponents."""
    if not _AMOUNT.fullmatch(amount):
        raise ValueError("`amount` is not an unsigned decimal")
    return Decimal(amount)


def format_amount(amount: Decimal) -> str:
    return f"{EXACT.normalize(amount):f}"


def to_number(amount: str) -> int | float:
    """Convert `amount` to the JSON number that a policy receives."""
    return int(amount) if amount.isdigit() and len(amount) < 19 else min(float(amount), 1e308)


def format_meter_key(scope: str, tenant: str, meter: str, account: str) -> str:
    """A meter's key in the budget gate's state."""
    return f"{scope}/{tenant}/{meter}/{account}"


def is_call_count_key(key: str) -> bool:
    """Whether a key in the budget gate's state belongs to a limit on `calls`, or to a rate limit."""
    return _CALL_COUNT_KEY.match(key) is not None


def compute_expiry_time(now: int, per: int | str | None, tz: str | None) -> int | None:
    """The time at which an amount settled at `now` stops counting, or None if it never does.

    A sliding window is rounded up to a 256th of its length. That bounds a meter's size, and can only cause
    extra refusals.
    """
    if per is None:
        return None
    if isinstance(per, str):
        return _compute_period_end(now // 1000, per, tz or "UTC")
    bucket_ms = per // _BUCKETS_PER_WINDOW if per > _BUCKETS_PER_WINDOW else 1
    return (window_end := now + per) + -window_end % bucket_ms


@lru_cache(maxsize=256)
def _compute_period_end(epoch_seconds: int, period: str, tz: str) -> int:
    zone = ZoneInfo(tz)
    today = to_datetime(epoch_seconds * 1000).astimezone(zone).date()
    match period:
        case "week":
            day_count = 7 - today.weekday()
        case "month":
            day_count = calendar.monthrange(today.year, today.month)[1] - today.day + 1
        case _:
            day_count = 1
    return int(datetime.combine(today + timedelta(days=day_count), time(), zone).timestamp()) * 1000


class StoredMeter(TypedDict):
    used: DecimalText
    open: NonNegativeInt
    """The number of open reservations."""
    lapsing: list[tuple[Time, DecimalText]]
    """Settled amounts, each with the time at which it expires."""
    lapsed: NotRequired[list[tuple[Time, DecimalText]]]
    """The latest entries that have left `lapsing`. They return to it if the clock is set back."""


@dataclass(slots=True)
class Meter:
    used: Decimal = ZERO
    """The sum of open reservations and unexpired settled amounts."""
    reservation_count: int = 0
    """Open reservations count in every window."""
    expiring: dict[int, Decimal] = field(default_factory=dict)
    expired: list[tuple[int, str]] = field(default_factory=list)
    """Amounts that expired in the last window, oldest first. They count again if the clock is set back."""
    _min_expiry_time: float = field(default=-math.inf, compare=False, repr=False)
    _max_expiry_time: float = field(default=math.inf, compare=False, repr=False)
    """Lower and upper bounds on the keys of `expiring`, which avoid a scan of it for each call."""

    def compute_reserved(self) -> Decimal:
        return reduce(EXACT.subtract, self.expiring.values(), self.used)

    def reserve_amount(self, amount: Decimal) -> None:
        self.used = _add_exact(self.used, amount)
        self.reservation_count += 1

    def release_amount(self, amount: Decimal) -> None:
        self.used = EXACT.subtract(self.used, amount)
        self.reservation_count -= 1

    def settle_amount(self, amount: Decimal, expiry_time: int | None) -> None:
        self.reservation_count -= 1
        if expiry_time is not None:
            self.expiring[expiry_time] = _add_exact(self.expiring.get(expiry_time, ZERO), amount)
            if expiry_time < self._min_expiry_time:
                self._min_expiry_time = expiry_time
            if expiry_time > self._max_expiry_time:
                self._max_expiry_time = expiry_time

    def advance_time(self, now: int) -> None:
        while self.expired and self.expired[-1][0] > now:
            expiry_time, amount = self.expired.pop()
            self.reserve_amount(Decimal(amount))
            self.settle_amount(Decimal(amount), expiry_time)
        if not self.expiring or now < self._min_expiry_time:
            return
        for expiry_time in sorted(expiry_time for expiry_time in self.expiring if expiry_time <= now):
            self.expired.append((expiry_time, format_amount(self.expiring[expiry_time])))
            self.used = EXACT.subtract(self.used, self.expiring.pop(expiry_time))
        del self.expired[: -_BUCKETS_PER_WINDOW - 1]
        self._min_expiry_time = min(self.expiring, default=math.inf)

    def move_expiry_times(self, threshold: int, new_expiry_time: int) -> None:
        """Make amounts that expire after `threshold` expire at `new_expiry_time`, to correct clock skew."""
        if threshold >= self._max_expiry_time:
            return
        for expiry_time in [expiry_time for expiry_time in self.expiring if expiry_time > threshold]:
            amount = self.expiring.pop(expiry_time)
            self.expiring[new_expiry_time] = _add_exact(self.expiring.get(new_expiry_time, ZERO), amount)
        self._min_expiry_time = min(self.expiring, default=math.inf)
        self._max_expiry_time = max(self.expiring, default=-math.inf)

    def to_json(self) -> StoredMeter:
        expiring = [(expiry_time, format_amount(amount)) for expiry_time, amount in self.expiring.items()]
        state = StoredMeter(used=format_amount(self.used), open=self.reservation_count, lapsing=expiring)
        if self.expired:
            state["lapsed"] = self.expired
        return state

    @classmethod
    def from_json(cls, state: StoredMeter) -> Meter:
        expiring = {expiry_time: Decimal(amount) for expiry_time, amount in state["lapsing"]}
        return cls(Decimal(state["used"]), state["open"], expiring, state.get("lapsed", []))
