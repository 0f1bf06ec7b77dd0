"""Which events put a call to approvers. Notifications and approvers' searches use the same rule."""

from typing import Any

from gateline.core.call_envelope import Outcome


def is_approval_request(event: dict[str, Any]) -> bool:
    """Whether approvers are asked to decide a parked call. One that needs confirmation waits for it first."""
    return "needs_approvers" in event or (event.get("type") == "parked" and "unconfirmed" not in event)


def is_outcome_request(event: dict[str, Any]) -> bool:
    """Whether a person is asked to resolve an unknown outcome. While a reconciler is asked, nobody is."""
    is_unknown = event.get("type") == "finished" and event.get("outcome") == Outcome.UNKNOWN
    return "escalated" in event or (is_unknown and "reconciling" not in event)
