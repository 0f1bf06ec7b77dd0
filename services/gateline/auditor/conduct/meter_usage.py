"""Recomputes meter usage from the chain, and checks it against the limits.

Calls may start in a different order from the one in which they reserved. But a reservation is released only
after the record that reports it, so all calls that the chain shows as counting held their reservations at the
same time: when the last of them reserved. Their sum cannot exceed the limit at that time.
"""

import sqlite3
from dataclasses import dataclass
from decimal import Decimal
from operator import itemgetter
from typing import Any

from gateline.auditor.conduct.rules import ConductViolation, RuleHistory
from gateline.auditor.temporary_storage import DiskBackedDict
from gateline.core.caps import ACCOUNT_FIELDS, format_counter_name, format_rate_account, to_cap_list
from gateline.core.grants import get_period_account
from gateline.core.meters import Meter, compute_expiry_time, format_amount, parse_amount
from gateline.stream.clock import MAX_SKEW

_BROKER_SKEW_MS = 1000

type MeterCharge = tuple[str, str, str, Decimal, str, int | str | None, str | None]
"""One call's charge on one meter: the meter's key, scope and name, then `amount`, `max`, `per` and `tz`."""

_get_charge_fields = itemgetter("meter", "account", "amount", "max", "per", "tz")
_get_cap_fields = itemgetter("by", "max", "per", "tz")
_ONE, _CALLS_METER = Decimal(1), frozenset({"calls"})


@dataclass(slots=True)
class _MeterState:
    meter: Meter
    last_reserved_at: int
    limits: dict[str, int]
    """Maps each limit that the meter has had to the last time that a call reserved under it."""


def _get_account(start: dict[str, Any], grant: dict[str, Any], by: str | None) -> str:
    """`grant` is a `grant_issued` record. It may have the name where `start` has the pseudonym."""
    account: str = grant.get("session", grant["grant"]) if by == "session" else (by and start[by]) or ""
    return account


class MeterUsageChecker:
    def __init__(self, database: sqlite3.Connection, rules: RuleHistory) -> None:
        self._states, self._rules = DiskBackedDict[_MeterState](database, "meters"), rules

    def compute_charges(self, start: dict[str, Any], grants: list[dict[str, Any]]) -> list[MeterCharge]:
        """Budgets and caps come from the operator's records. Only rate limits come from `start`.

        `grants` has the call's grant and then its ancestors.
        """
        cost, budget = start["cost"], grants[0]["budget"]
        if cost.get("calls") is None or not cost.keys() - budget.keys() <= _CALLS_METER:
            raise ConductViolation("meter exceeded", "it costs something for which its grant has no budget")
        amounts: dict[str, Decimal] = {}
        charges: list[MeterCharge] = []
        for name, amount_text in cost.items():
            if amount := parse_amount(amount_text):
                amounts[name] = amount
                for grant in grants:
                    if name in grant["budget"]:
                        account = get_period_account(grant)[0] if "period" in grant else grant["grant"]
                        key = f"grant/{name}/{account}"
                        charges.append((key, "grant", name, amount, grant["budget"][name], None, None))
        recorded_cap_charges = set()
        for recorded_charge in start["charges"]:
            if (scope := recorded_charge["scope"]) == "tenant":
                counter_name = format_counter_name(recorded_charge["meter"], recorded_charge)
                recorded_cap_charges.add((counter_name, *_get_charge_fields(recorded_charge)))
            elif scope == "rate":
                name, account, _, limit, per, tz = _get_charge_fields(recorded_charge)
                if all(
                    account != format_rate_account(start["tool"], by, _get_account(start, grant, by))
                    for by in (None, *ACCOUNT_FIELDS)
                ):
                    raise ConductViolation("meter exceeded", "it was charged to another account's rate limit")
                charges.append((f"rate/{name}/{account}", scope, name, _ONE, limit, per, tz))
        for caps in self._rules.iterate_values("caps", start):
            cap_charges = set()
            for name in amounts:
                for cap in to_cap_list(caps.get(name, [])):
                    by, limit, per, tz = _get_cap_fields(cap)
                    account = _get_account(start, grant, by)
                    cap_charges.add(
                        (format_counter_name(name, cap), name, account, cost[name], limit, per, tz)
                    )
            if cap_charges == recorded_cap_charges:
                for counter_name, name, account, _, limit, per, tz in recorded_cap_charges:
                    charges.append(
                        (f"tenant/{counter_name}/{account}", "tenant", name, amounts[name], limit, per, tz)
                    )
                return charges
        raise ConductViolation(
            "meter exceeded", "it was not charged to the tenant's caps as they are on record"
        )

    def reserve_charges(self, charges: list[MeterCharge], reserved_at: int, start_time: int) -> None:
        violation_detail = None
        for key, scope, name, amount, charge_limit, per, tz in charges:
            stored_state = self._states[key]
            state = stored_state or _MeterState(Meter(), reserved_at, {})
            meter, limits = state.meter, state.limits
            if reserved_at >= limits.get(charge_limit, reserved_at):
                limits[charge_limit] = reserved_at
                if reserved_at > state.last_reserved_at:
                    state.last_reserved_at = reserved_at
            if per is not None and (latest_expiry := compute_expiry_time(start_time + MAX_SKEW, per, tz)):
                # The chain does not record when the budget gate expired such an amount, so exclude it.
                meter.move_expiry_times(latest_expiry, reserved_at)
            meter.advance_time(state.last_reserved_at)
            meter.reserve_amount(amount)
            if stored_state is None:
                self._states.set_value(key, state)
            if meter.used <= parse_amount(charge_limit):
                continue
            limit = max(
                parse_amount(maximum)
                for maximum, last_reserved_at in limits.items()
                if last_reserved_at >= reserved_at
            )
            if meter.used > limit:
                violation_detail = f"{scope} limit on {name} is {limit}: {format_amount(meter.used)}"
        if violation_detail:
            raise ConductViolation("meter exceeded", f"the {violation_detail} was used")

    def refund_charges(self, charges: list[MeterCharge], end_time: int, *, function_ran: bool) -> None:
        """The first release refunded `calls` too, and its records have no `function_ran`."""
        for charge in charges:
            _, _, name, *_ = charge
            self.settle_charges([charge], end_time if function_ran and name == "calls" else None)

    def settle_charges(self, charges: list[MeterCharge], end_time: int | None) -> None:
        """Settle `charges` at `end_time`, or release them if `end_time` is None."""
        for key, _, _, amount, _, per, tz in charges:
            if (state := self._states[key]) is None:
                raise LookupError(f"meter {key!r} has no reservation: the `started` record was malformed")
            if end_time is None:
                state.meter.release_amount(amount)
            else:
                state.meter.settle_amount(amount, compute_expiry_time(end_time - _BROKER_SKEW_MS, per, tz))
