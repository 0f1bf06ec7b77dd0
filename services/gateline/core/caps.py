"""A tenant's caps as they are published. A meter has one cap or a list of them."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NotRequired, TypedDict, get_args

from gateline.core.field_types import DecimalText, NonNegativeInt

type AccountField = Literal["agent", "on_behalf_of", "session"]
"""What a cap or a rate limit can be split by."""
ACCOUNT_FIELDS: tuple[AccountField, ...] = get_args(AccountField.__value__)
type CalendarPeriod = Literal["day", "week", "month"]


class CapEntry(TypedDict):
    max: DecimalText
    per: NonNegativeInt | CalendarPeriod
    """Milliseconds, or a calendar period in `tz`. A week starts on Monday."""
    tz: str
    by: AccountField | None
    slot: NotRequired[NonNegativeInt]
    """Identifies the cap's usage among the caps on its meter, whatever their order. 0 if absent."""


type Caps = dict[str, CapEntry | list[CapEntry]]


def to_cap_list[C](caps: C | list[C]) -> list[C]:
    return caps if isinstance(caps, list) else [caps]


def iterate_caps[C](caps: Mapping[str, C | list[C]]) -> Iterator[tuple[str, C]]:
    """Yield each cap with the name of its meter."""
    return ((meter, cap) for meter, entry in caps.items() for cap in to_cap_list(entry))


def format_counter_name(meter: str, cap: Mapping[str, Any]) -> str:
    """The name under which the usage of `cap`, a `CapEntry` or a `Charge`, is stored."""
    return f"{meter}#{cap['slot']}" if "slot" in cap else meter


def format_rate_account(tool: str, by: AccountField | None, account: str) -> str:
    """No tool's name contains `#`."""
    return f"{tool}#{by}/{account}" if by else tool


def get_meter_name(counter_name: str) -> str:
    return counter_name.partition("#")[0]
