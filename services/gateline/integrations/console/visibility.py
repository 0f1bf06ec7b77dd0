"""Filters call histories for approvers, since the console reads them with the auditor's credential."""

from typing import Any

from gateline.auditor import Auditor
from gateline.auditor.selection import is_approver_record
from gateline.core.errors import NotFoundError


async def get_call_history_for_approver(auditor: Auditor, call_id: str) -> dict[str, Any]:
    """Returns the history without tool output. Raises `NotFoundError` if no approver was involved."""
    not_found = NotFoundError("no call with this id was put to approvers. An auditor can see every call")
    try:
        history = await auditor.show(call_id)
    except NotFoundError:
        raise not_found from None
    # A harness can reuse a call id. Keep only the events of the first proposal.
    events = [event for event in history["events"] if event["ref"] == history["events"][0]["ref"]]
    if not any(map(is_approver_record, events)):
        raise not_found
    for event in events:
        event["content"].pop("outcome", None)
    return history | {"events": events, "retries": []}
