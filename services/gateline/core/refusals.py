"""Which events are refusals, and which gate each is attributed to. Every report and metric uses these."""

from collections.abc import Mapping
from typing import Any

from gateline.core.codes import Code, Status

_BUDGET_CODES = (Code.BUDGET_EXCEEDED, Code.RATE_LIMITED)
_DENIAL_CODES = tuple(code for code in Code if code.status is Status.DENIED)


def attribute_refusal(stage: str, code: object) -> str:
    """The budget gate only flags a call over a limit, since a retry is free. A later `stage` refuses it."""
    return "budget" if code in _BUDGET_CODES else stage


def get_refusing_gate(event: Mapping[str, Any]) -> str | None:
    """Return None unless `event` is a refusal. The executor's, such as a hook's veto, is `finished`."""
    if event["type"] == "refused":
        return attribute_refusal(str(event["gate"]), event.get("code"))
    return "executor" if event["type"] == "finished" and event.get("code") in _DENIAL_CODES else None
