"""The types of the records on `views.TENANT`."""

from typing import Annotated, Literal, NotRequired, TypedDict

from msgspec import Meta

from gateline.core.field_types import DecimalText, FormatVersion, NonNegativeInt, Time

MAX_CALLS_PER_ALERT = 20

type AlertKind = Literal[
    "refusal_burst", "budget_nearly_spent", "approval_expiring", "outcome_contradicted", "tool_disabled"
]


class _Versioned(TypedDict):
    v: FormatVersion


class AlertDetails(TypedDict, total=False):
    agent: str | None
    scope: Literal["grant", "tenant"]
    meter: str
    account: str
    used: DecimalText
    max: DecimalText
    count: NonNegativeInt
    calls: Annotated[list[str], Meta(max_length=MAX_CALLS_PER_ALERT)]


class Alert(AlertDetails):
    id: str
    """Follows from the cause. Within a tenant, the same id is the same alert."""
    kind: AlertKind
    time: Time
    """When it fired."""
    cleared: Time | None
    """When it cleared, or null while it is firing."""
    message: str
    link: str
    """The console page that shows its cause, relative to the console's URL."""


class TenantAlert(Alert):
    tenant: str


class AlertRecord(_Versioned, TenantAlert):
    """A record on `views.TENANT` with the key `alert/ID`."""


class CallSummary(TypedDict):
    calls: NonNegativeInt
    """ran + refused + replayed"""
    ran: NonNegativeInt
    """Calls that the executor finished and did not refuse."""
    refused: NonNegativeInt
    replayed: NonNegativeInt
    parked: NonNegativeInt
    failed: NonNegativeInt
    unknown: NonNegativeInt
    spend: dict[str, DecimalText]


class WindowSummary(CallSummary):
    start: Time


class NamedSummary(CallSummary):
    name: str | None


class RefusalCount(TypedDict):
    gate: str
    code: str
    count: NonNegativeInt


class PeriodSummary(TypedDict):
    totals: CallSummary
    windows: list[WindowSummary]
    agents: list[NamedSummary]
    tools: list[NamedSummary]
    refusals: list[RefusalCount]


MAX_ACCOUNTS_PER_CAP = 10


class CapUsage(TypedDict):
    meter: str
    account: str | None
    used: DecimalText
    """What is spent in the cap's period, plus `reserved`."""
    reserved: DecimalText
    max: DecimalText
    per: int | str
    tz: str
    by: str | None


class ReconcilingCall(TypedDict):
    id: str
    agent: str
    tool: str
    since: Time


class ViewSnapshot(TypedDict):
    tenant: str
    time: Time
    """When the last event that is counted reached the journal."""
    hour: PeriodSummary
    day: PeriodSummary
    caps: list[CapUsage]
    parked: NonNegativeInt
    unresolved: NonNegativeInt
    """The number of calls whose outcome is still unknown."""
    reconciling: NotRequired[list[ReconcilingCall]]
    """The oldest 50 of those whose reconciler is still asked, so that no person has been asked yet."""
    lag: dict[str, NonNegativeInt]
    """By stage, the seconds for which its oldest input has waited. Empty while unknown."""
    alerts: list[TenantAlert]


class SnapshotRecord(_Versioned, ViewSnapshot):
    """The record on `views.TENANT` with the key `snapshot`."""
