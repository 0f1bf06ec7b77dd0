"""Replaces names with pseudonyms in the meters and charges that an earlier release stored."""

from collections.abc import Iterator
from decimal import Decimal

from gateline.core import meters
from gateline.core.call_envelope import CallEnvelope, Charge
from gateline.core.caps import format_counter_name, format_rate_account, iterate_caps
from gateline.core.control import Control
from gateline.core.meters import EXACT, Meter
from gateline.core.pseudonyms import is_pseudonym
from gateline.stream.processor import ProcessorContext

RESERVATION_PREFIX = "held/"


class AccountMigrator:
    """Create a new one whenever the budget gate's state is restored."""

    def __init__(self) -> None:
        self._checked_tenants: set[str] = set()

    def migrate_accounts(self, context: ProcessorContext) -> None:
        """Call it before each batch. It reads a tenant's meters once, when the tenant has a key."""
        control = context.control
        if control.pseudonym_keys.keys() == self._checked_tenants:
            return
        tenants = control.pseudonym_keys.keys() - self._checked_tenants
        self._checked_tenants = set(control.pseudonym_keys)
        new_keys = {
            key: f"{prefix}{control.get_pseudonym(tenant, name)}"
            for tenant in tenants
            if tenant in control.tenants and control.tenants[tenant]["partition"] == context.partition
            for prefix in _iterate_key_prefixes(tenant, control)
            for key in context.state.list_keys(prefix)
            if (name := key.removeprefix(prefix)) and not is_pseudonym(name)
        }
        for key, new_key in new_keys.items():
            _merge_meter(key, new_key, context)
        for key in context.state.list_keys(RESERVATION_PREFIX) if new_keys else ():
            reservation = context.state.get(key)
            if any(meter_key in new_keys for meter_key, *_ in reservation):
                context.state.put_value(
                    key, [(new_keys.get(meter_key, meter_key), *rest) for meter_key, *rest in reservation]
                )


def pseudonymize_charge(charge: Charge, envelope: CallEnvelope, control: Control) -> Charge:
    """Return `charge` for the journal. Its account is a name if it was reserved before an upgrade."""
    name = envelope.claims["on_behalf_of"]
    if not name or not (account := charge["account"]).endswith(name) or is_pseudonym(account):
        return charge
    counter_name = format_counter_name(charge["meter"], charge)
    prefix = meters.format_meter_key(
        charge["scope"], envelope.tenant, counter_name, account.removesuffix(name)
    )
    if prefix not in _iterate_key_prefixes(envelope.tenant, control):
        return charge
    return charge | {"account": f"{account.removesuffix(name)}{control.get_pseudonym(envelope.tenant, name)}"}


def _iterate_key_prefixes(tenant: str, control: Control) -> Iterator[str]:
    """Yield the state key, without the account, of each cap and rate limit that is split by person."""
    for meter, cap in iterate_caps(control.tenants[tenant]["caps"]):
        if cap["by"] == "on_behalf_of":
            yield meters.format_meter_key("tenant", tenant, format_counter_name(meter, cap), "")
    for tool in control.tools.values():
        if tool.rate_limit and tool.rate_limit.get("by") == "on_behalf_of":
            yield meters.format_meter_key(
                "rate", tenant, "calls", format_rate_account(tool.name, "on_behalf_of", "")
            )


def _merge_meter(key: str, new_key: str, context: ProcessorContext) -> None:
    """Names that differ only in case had separate meters, and now share one."""
    source = Meter.from_json(context.state.get(key))
    target = Meter.from_json(stored) if (stored := context.state.get(new_key)) else Meter()
    target.used = EXACT.add(target.used, source.used)
    target.reservation_count += source.reservation_count
    for expiry_time, amount in source.expiring.items():
        target.expiring[expiry_time] = EXACT.add(target.expiring.get(expiry_time, Decimal(0)), amount)
    target.expired = sorted([*target.expired, *source.expired])
    context.state.put_value(new_key, target.to_json())
    context.state.delete_value(key)
