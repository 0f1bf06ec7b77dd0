"""The record on the `reservations` topic."""

from typing import TypedDict

from gateline.core.field_types import DecimalText, FormatVersion

RESERVATIONS_TOPIC = "reservations"


class ReservationsRecord(TypedDict):
    """What open calls hold of the caps of one partition's tenants. The key is the partition's number."""

    v: FormatVersion
    reserved: dict[str, DecimalText]
    """By `TENANT/METER/ACCOUNT`. Caps with no reservation are left out."""
