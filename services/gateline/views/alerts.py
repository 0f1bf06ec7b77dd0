"""The kinds of alerts. `AlertTracker` fires, clears and announces the conditions that are built here.

To add a kind that one journal event causes, add its name to `AlertKind` and a function to `EVENT_RULES`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Literal

from gateline.core import console_links, meters, times
from gateline.core.caps import get_meter_name
from gateline.views.records import MAX_CALLS_PER_ALERT, AlertDetails, AlertKind

REFUSAL_BURST_THRESHOLD = 20
"""The number of refusals of one agent's calls within `REFUSAL_BURST_WINDOW_MS` that fires an alert."""
REFUSAL_BURST_WINDOW_MS = 60_000
BUDGET_ALERT_RATIO = Decimal("0.8")
MAX_WARNING_LEAD_MS = 15 * 60_000
CONTRADICTION_DURATION_MS = 86_400_000


@dataclass(frozen=True)
class AlertCondition:
    kind: AlertKind
    subject: str
    """What the alert is about. One alert of each kind and subject fires at a time."""
    message: str
    """It is sent to notification services, so it must hold none of a call's content."""
    link: str
    details: AlertDetails = field(default_factory=AlertDetails)
    clear_time: int | None = None
    """When the alert clears unless it is fired again. With None, only `clear_alert` clears it."""


def _build_contradiction_condition(event: dict[str, Any], time: int) -> AlertCondition | None:
    if not event.get("contradicts"):
        return None
    call_id = str(event["call"])
    resolution, report = ("not done", "done") if event["outcome"] == "done" else ("done", "not done")
    return AlertCondition(
        "outcome_contradicted",
        str(event["ref"]),
        f"A call to {event['tool']} was resolved as {resolution}, and later reported as {report}.",
        console_links.format_calls_link(q=call_id),
        {"count": 1, "calls": [call_id]},
        time + CONTRADICTION_DURATION_MS,
    )


EVENT_RULES: dict[str, Callable[[dict[str, Any], int], AlertCondition | None]] = {
    "postscript": _build_contradiction_condition
}
"""By event type, a function of a call's event and its time."""


def build_refusal_burst_condition(agent: str, start_time: int, time: int) -> AlertCondition:
    subject = f"Agent {agent} was" if agent else "Callers without a valid grant were"
    return AlertCondition(
        "refusal_burst",
        agent,
        f"{subject} refused {REFUSAL_BURST_THRESHOLD} times or more within a minute.",
        console_links.format_calls_link(
            agent=agent or console_links.UNVERIFIED,
            state="refused",
            # A count of repeated refusals is journaled up to a second after the first.
            since=times.to_text(start_time - 2000),
        ),
        {"agent": agent or None},
        time + REFUSAL_BURST_WINDOW_MS,
    )


def build_disabled_tool_condition(tool: str, scope: str) -> AlertCondition:
    tenants = "this tenant" if scope == "tenant" else "all tenants"
    return AlertCondition(
        "tool_disabled",
        f"{scope}/{tool}",
        f"Tool {tool} is disabled for {tenants}, so its calls are refused.",
        console_links.format_calls_link(tool=tool, state="refused"),
    )


def format_budget_subject(scope: str, counter: str, account: str) -> str:
    return f"{scope}/{counter}/{account}"


def is_nearly_spent(used: Decimal, limit: str) -> bool:
    return used > 0 and used >= meters.EXACT.multiply(BUDGET_ALERT_RATIO, meters.parse_amount(limit))


def build_budget_condition(
    scope: Literal["grant", "tenant"],
    counter: str,
    account: str,
    used: Decimal,
    limit: str,
    agent: str | None = None,
    grant_expiry_time: int | None = None,
) -> AlertCondition:
    owner = f"A grant of agent {agent}" if scope == "grant" else account or "The tenant"
    meter, used_text = get_meter_name(counter), meters.format_amount(used)
    return AlertCondition(
        "budget_nearly_spent",
        format_budget_subject(scope, counter, account),
        f"{owner} has used {used_text} of {limit} {meter}.",
        console_links.format_calls_link(q=account) if scope == "grant" else console_links.PIPELINE,
        {"scope": scope, "meter": meter, "account": account, "used": used_text, "max": limit, "agent": agent},
        grant_expiry_time,
    )


def compute_warning_time(opened: int, expires: int) -> int:
    """Return the time from which a parked call counts as about to expire."""
    return expires - min((expires - opened) // 5, MAX_WARNING_LEAD_MS)


def build_approval_expiry_condition(minute: int, calls: list[str]) -> AlertCondition:
    """Return one condition for all the `calls` that expire in `minute`."""
    subject = "A parked call is" if len(calls) == 1 else f"{len(calls)} parked calls are"
    return AlertCondition(
        "approval_expiring",
        str(minute),
        f"{subject} about to expire without a decision.",
        console_links.format_request_link(calls[0]) if len(calls) == 1 else console_links.INBOX,
        {"count": len(calls), "calls": calls[:MAX_CALLS_PER_ALERT]},
    )
