"""Gate 5. Atomically reserves the cost on the grant's budget, the tenant's caps and the tool's rate limit.

A call that exceeds a limit gets a `budget_refusal` and is forwarded, because an exact retry costs nothing.
"""

from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from typing import Any, NotRequired

from gateline.core import meters
from gateline.core.call_envelope import CallEnvelope, Charge, Outcome
from gateline.core.caps import format_counter_name, format_rate_account, iterate_caps
from gateline.core.codes import Code
from gateline.core.control import Control
from gateline.core.durations import format_milliseconds
from gateline.core.grants import (
    get_account,
    get_final_expiry,
    get_period_account,
    get_pseudonym,
    get_session_id,
)
from gateline.core.messages import RecoveredSpending, Settlement
from gateline.core.meters import EXACT, Meter
from gateline.core.sessions import compute_session_expiry
from gateline.core.stage_field_types import Time
from gateline.stages.common.decisions import PASS, GateContext, GateDecision, get_unchanged_tool
from gateline.stages.common.person_accounts import RESERVATION_PREFIX
from gateline.stream.state import make_expiry_key

type Reservation = list[tuple[str, str, int | str | None, str | None]]
"""The state key, amount, period and time zone of each meter that one pass of a call has reserved."""

# These details are shown to the model. Caps and rate limits are tenant-wide, so their details omit the limit
# and the usage.
_REFUSAL_DETAILS = {
    "grant": "grant limit on {meter}: {used} of {max} is used, and this call needs {amount}",
    "ancestor": "limit on {meter} of a grant that this one was delegated from: less than {amount} is left",
    "tenant": "tenant limit on {meter} ({cap}): this call needs {amount}, which is more than is left",
    "rate": "rate limit on {meter}: this tool has been called too often, so try again later",
}


class MeterEntry(meters.StoredMeter):
    until: NotRequired[Time]
    """When a session's meter is deleted."""


def check_call(envelope: CallEnvelope, context: GateContext) -> GateDecision:
    if envelope.is_loaded and envelope.reserved_at is not None:
        return _replace_reservation(envelope, context)
    if envelope.load_count and not envelope.is_loaded:
        # It will be loaded again. The earlier load has been counted, and the cost that it set is stale.
        envelope.function_ran = False
        envelope.cost = (envelope.cost or {}) | dict.fromkeys(envelope.resource_costs or (), "0")
    return _reserve_charges(envelope, context)


def _replace_reservation(envelope: CallEnvelope, context: GateContext) -> GateDecision:
    """Reserve the cost that the loaded resource sets. If it does not fit, the load still counts."""
    cost = envelope.cost or {}
    if not envelope.budget_refusal and all(
        charge["amount"] == cost.get(charge["meter"], "0") for charge in envelope.charges or ()
    ):
        return PASS
    get_unchanged_tool(envelope, context.control)  # Refuse it while its reservation is still open.
    pass_number, reserved_at = envelope.pass_number, envelope.reserved_at
    reservation = context.state.get(_format_reservation_key(envelope.ref, pass_number))
    _apply_settlement(Settlement(envelope.ref, Outcome.NOT_DONE, pass_number), context)
    decision = _reserve_charges(envelope, context)
    if envelope.budget_refusal:
        envelope.pass_number, envelope.reserved_at = pass_number, reserved_at
        _open_reservation(envelope, reservation or [], context)
    return decision


def _reserve_charges(envelope: CallEnvelope, context: GateContext) -> GateDecision:
    charges = {key: charge.copy() for key, charge in _get_charges(envelope, context)}
    envelope.pass_number += envelope.charges is not None
    envelope.charges, envelope.reserved_at = list(charges.values()), None
    # Fill in `used` for every meter: the policy also evaluates an unfunded call whose key is in use.
    for key, charge in charges.items():
        meter = _load_meter(key, context)
        if context.was_clock_set_back and (
            latest_expiry := meters.compute_expiry_time(context.now, charge["per"], charge["tz"])
        ):
            meter.move_expiry_times(latest_expiry, latest_expiry)
        charge["used"] = meters.format_amount(meter.used)
    envelope.budget_refusal, has_open_reservations = _find_budget_refusal(envelope, charges, context)
    if envelope.budget_refusal:
        envelope.may_recheck &= has_open_reservations
        return PASS
    reservation: Reservation = [
        (key, charge["amount"], charge["per"], charge["tz"])
        for key, charge in charges.items()
        if charge["amount"] != "0"
    ]
    _open_reservation(envelope, reservation, context)
    envelope.reserved_at = context.now
    return PASS


def _open_reservation(envelope: CallEnvelope, reservation: Reservation, context: GateContext) -> None:
    for key, amount, _, _ in reservation:
        _load_meter(key, context).reserve_amount(Decimal(amount))
    context.state.insert_value(_format_reservation_key(envelope.ref, envelope.pass_number), reservation)


def handle_event(event: Settlement | RecoveredSpending, context: GateContext) -> None:
    if isinstance(event, Settlement):
        return _apply_settlement(event, context)
    return _restore_spending(event, context)


def _restore_spending(spending: RecoveredSpending, context: GateContext) -> None:
    """The marker keeps a repeated recovery from charging the call again."""
    marker_key = make_expiry_key(spending.until, f"recovered/{spending.tenant}/{spending.ref}/{spending.id}")
    if context.state.get(marker_key):
        return
    context.state.put_value(marker_key, True)
    for key, amount, expiry_time in spending.amounts:
        meter = _load_meter(key, context)
        meter.reserve_amount(Decimal(amount))
        meter.settle_amount(Decimal(amount), expiry_time)


def _apply_settlement(settlement: Settlement, context: GateContext) -> None:
    """The state machine of a reservation, which `check_call` opens. Each transition closes it."""
    reservation_key = _format_reservation_key(settlement.ref, settlement.pass_number)
    reservation: Reservation | None = context.state.get(reservation_key)
    match reservation, settlement.outcome:
        case (None, _) | (_, Outcome.UNKNOWN):
            return  # It is settled already, or stays open until the outcome is known.
        case _, Outcome.DONE | Outcome.FAILED:
            is_charged = True
        case _, Outcome.NOT_DONE | Outcome.PARKED:
            is_charged = False
    for key, amount, period, tz in reservation or ():
        meter = _load_meter(key, context)
        if not meter.reservation_count:
            continue  # The meter was deleted when its grant expired.
        # A refusal by the tool function also reveals information, so it is charged to the call counters.
        if is_charged or (settlement.function_ran and meters.is_call_count_key(key)):
            meter.settle_amount(Decimal(amount), meters.compute_expiry_time(context.now, period, tz))
        else:
            meter.release_amount(Decimal(amount))
    context.state.delete_value(reservation_key)


def _format_reservation_key(ref: str, pass_number: int) -> str:
    return f"{RESERVATION_PREFIX}{ref}/{pass_number}" if pass_number else f"{RESERVATION_PREFIX}{ref}"


def _get_charges(envelope: CallEnvelope, context: GateContext) -> list[tuple[str, Charge]]:
    memo_key = (
        envelope.tenant,
        envelope.claims["id"],
        envelope.tool,
        envelope.tool_digest,
        *(envelope.cost or {}).items(),
    )
    charges: list[tuple[str, Charge]] | None = context.memo.get(memo_key)
    if charges is None:
        charges = context.memo[memo_key] = list(_iterate_charges(envelope, context.control))
        _extend_session_meters(envelope, charges, context)
    return charges


def _extend_session_meters(
    envelope: CallEnvelope, charges: list[tuple[str, Charge]], context: GateContext
) -> None:
    """There is no limit to the number of sessions, so each one's meters are deleted after it has ended."""
    grant = envelope.claims
    session_id = get_session_id(grant)
    for key, charge in charges:
        if charge["scope"] != "grant" and charge["account"].endswith(session_id):
            session_expiry = compute_session_expiry(get_final_expiry(grant), is_named=False)
            until = meters.compute_expiry_time(session_expiry, charge["per"], charge["tz"]) or session_expiry
            meter = _load_meter(key, context)
            if context.memo.get(("until", key), 0) < until:
                _save_meter(key, meter, until, context)
                context.state.schedule_expiry(key, until)


def _find_budget_refusal(
    envelope: CallEnvelope, charges: dict[str, Charge], context: GateContext
) -> tuple[tuple[Code, str] | None, bool]:
    """Return the refusal's code and detail or None, and whether open reservations may be its cause."""
    if context.get_latest_time(envelope.claims["id"]) >= envelope.claims["expires"]:
        # The meters of an expired grant may already be deleted.
        return (Code.GRANT_EXPIRED, "the grant expired on the way"), False
    for meter_name in envelope.cost or ():
        if meter_name != "calls" and meter_name not in envelope.claims["budget"]:
            return (Code.BUDGET_EXCEEDED, f"the grant has no budget for {meter_name}"), False
    for key, charge in charges.items():
        if charge["max"] and (amount := Decimal(charge["amount"])):
            meter = _load_meter(key, context)
            if EXACT.add(meter.used, amount) > Decimal(charge["max"]):
                code = Code.RATE_LIMITED if charge["scope"] == "rate" else Code.BUDGET_EXCEEDED
                is_ancestor = charge["scope"] == "grant" and any(
                    charge["account"] == link["id"] for link in envelope.claims.get("ancestors", ())
                )
                template = _REFUSAL_DETAILS["ancestor" if is_ancestor else charge["scope"]]
                cap = _describe_cap(charge, envelope, context.control) if charge["scope"] == "tenant" else ""
                return (code, template.format(**charge, cap=cap)), meter.reservation_count > 0
    return None, False


def _describe_cap(charge: Charge, envelope: CallEnvelope, control: Control) -> str:
    """Return the `per` and `by` that distinguish the cap of `charge` from the others on its meter."""
    counter_name = format_counter_name(charge["meter"], charge)
    for meter, cap in iterate_caps(control.tenants[envelope.tenant]["caps"]):
        if format_counter_name(meter, cap) == counter_name:
            period = cap["per"] if isinstance(cap["per"], str) else format_milliseconds(cap["per"])
            return f"per {period}, by {cap['by']}" if cap["by"] else f"per {period}"
    return "since removed"


def _load_meter(key: str, context: GateContext) -> Meter:
    """Return the meter. Changes to it are saved with the batch."""
    meter: Meter | None = context.memo.get(key)
    if meter is None:
        stored = context.state.get(key)
        meter = context.memo[key] = Meter.from_json(stored) if stored else Meter()
        meter.advance_time(context.now)
        _save_meter(key, meter, stored and stored.get("until"), context)
    return meter


def _save_meter(key: str, meter: Meter, until: int | None, context: GateContext) -> None:
    if until:
        context.memo["until", key] = until
    context.state.put_value(key, partial(_serialize_meter, meter, until))


def _serialize_meter(meter: Meter, until: int | None) -> meters.StoredMeter | MeterEntry | None:
    if not (meter.used or meter.reservation_count or meter.expired):
        return None
    return MeterEntry(**meter.to_json(), until=until) if until else meter.to_json()


def _iterate_charges(envelope: CallEnvelope, control: Control) -> Iterator[tuple[str, Charge]]:
    """Yield the state key and the charge of each meter that the call charges or that a policy may read."""
    grant, cost, tool = envelope.claims, envelope.cost or {}, get_unchanged_tool(envelope, control)

    def build_charge(
        scope: str,
        meter: str,
        account: str,
        limit: str | None,
        period: Any = None,
        tz: Any = None,
        slot: int = 0,
    ) -> Any:
        amount = "1" if scope == "rate" else cost.get(meter, "0")
        charge = Charge(
            scope=scope, meter=meter, account=account, amount=amount, used="0", max=limit, per=period, tz=tz
        )
        if slot:
            charge["slot"] = slot
        key = meters.format_meter_key(scope, envelope.tenant, format_counter_name(meter, charge), account)
        return key, charge

    account, expiry = (
        get_period_account(grant | {"on_behalf_of": get_pseudonym(grant, control)})
        if "period" in grant
        else (grant["id"], get_final_expiry(grant))
    )
    budgets = [(account, grant["budget"], expiry)]
    budgets += [(link["id"], link["budget"], link["final_expiry"]) for link in grant.get("ancestors", ())]
    for grant_id, budget, expiry in budgets:
        for meter, limit in ({"calls": None} | budget).items():
            key, charge = build_charge("grant", meter, grant_id, limit)
            yield make_expiry_key(expiry, key), charge
    for meter, cap in iterate_caps(control.tenants[envelope.tenant]["caps"]):
        account = get_account(grant, cap["by"], control)
        yield build_charge("tenant", meter, account, cap["max"], cap["per"], cap["tz"], cap.get("slot", 0))
    if rate_limit := tool.rate_limit:
        yield build_charge(
            "rate",
            "calls",
            format_rate_account(tool.name, by := rate_limit.get("by"), get_account(grant, by, control)),
            str(rate_limit["max_calls"]),
            round(rate_limit["window_seconds"] * 1000),
        )
