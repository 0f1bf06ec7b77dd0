"""Checks locks and resources against the tools' ledger. It imports nothing from Gateline."""

from itertools import pairwise

from tests.faults.history import ACCOUNT_TOOLS, FORGED_TEXT, group_by


def _list_executions(history):
    return [execution for execution in history.executions if execution["tool"] in ACCOUNT_TOOLS]


def _has_known_outcome(event):
    return event["type"] in ("finished", "late", "resolved") and event["outcome"] != "unknown"


def check_locks(history):
    executions_by_lock = group_by(
        _list_executions(history), lambda execution: (execution["tenant"], execution["arguments"]["account"])
    )
    for lock, executions in executions_by_lock.items():
        for earlier, later in pairwise(executions):
            end_times = [
                event["at"]
                for event in history.find_events(earlier["call"], "finished", "late", "resolved")
                if _has_known_outcome(event) and event["at"] >= earlier["begin"]
            ]
            if not end_times or end_times[0] > later["begin"]:
                yield f"{later['call']} began while {earlier['call']} held {lock}"
            elif end_times[0] > later["resource"].get("loaded_at", end_times[0]):
                yield f"{later['call']} ran on a resource loaded while {earlier['call']} held {lock}"


def check_lock_leaks(history):
    """In the end, only a call whose outcome is unknown holds a lock, and nothing waits."""
    for (_, key), lock in history.read_table("state.idempotency").items():
        if key.startswith("lock/"):
            holder, *waiters = lock["queue"]
            if (
                waiters
                or not lock.get("is_unknown")
                or any(map(_has_known_outcome, history.events_by_ref[holder]))
            ):
                yield f"{key} is still {lock}"
    for _, key in history.read_table("state.resource"):
        if key.startswith("pending/"):
            yield f"the resource stage still has {key}"


def check_approved_resources(history):
    for execution in _list_executions(history):
        version = execution["resource"].get("version")
        if execution["arguments"]["amount"] >= 80 and not any(
            verdict["decision"] == "approve" and verdict["resource"].get("version") == version
            for verdict in history.verdicts_by_call[execution["call"]]
        ):
            yield f"{execution['call']} ran on version {version} of its resource, which nobody approved"


def check_resource_origins(history):
    for execution in _list_executions(history):
        if execution["resource"]["id"] == FORGED_TEXT:
            yield f"{execution['call']} ran on a resource from another toolset"
