"""Turns a deployment's status into the reasons for which calls cannot flow, each with what to do."""

from collections.abc import Iterator
from typing import Any, TypedDict

STUCK_LAG_SECONDS = 30
"""Twice the lag at which a stage is shown as slow."""
_MAX_LISTED_TOPICS = 10


class Problem(TypedDict):
    code: str
    message: str


def list_problems(status: dict[str, Any]) -> list[Problem]:
    """Return the causes first, and then what may only follow from them."""
    problems = [*_iterate_topic_problems(status["topics"])]
    reported_topics = {topic for stage in status["stages"] for topic in stage["missing_topics"]}
    for topic in sorted(reported_topics.difference(status["topics"]["missing"])):
        message = (
            f"calls of tenant {topic.partition('.')[2]} are refused until the stages have resumed writing"
            f" {topic}, which was created again. A chain is rebuilt from the journal first"
        )
        problems.append(("audit_unavailable", message))
    if status["is_recovery_required"]:
        message = "the log was restored or has lost records, so calls are refused: run `gateline recover`"
        problems.append(("recovery_required", message))
    if stopped_stages := [stage["name"] for stage in status["stages"] if not stage["members"]]:
        problems.append(("stage_stopped", f"not running: {', '.join(stopped_stages)}"))
    for stage in status["stages"]:
        problems += _iterate_stage_problems(stage)
    if skews := status["clock"]["ahead"]:
        message = (
            f"the broker's clock, as last read by {', '.join(skews)}, is {max(skews.values())} s ahead of"
            " this machine's: correct whichever is wrong, and running stages follow"
        )
        problems.append(("clock_ahead", message))
    return [Problem(code=code, message=message) for code, message in problems]


def describe_overdue_tool(tool: dict[str, Any], stage_name: str) -> str:
    return (
        f"calls to {tool['name']} have timed out and still occupy {tool['calls']} of the {tool['workers']}"
        f" workers of {stage_name}: restart that executor to release them, and set timeouts on the tool's own"
        " I/O"
    )


def _iterate_topic_problems(topics: dict[str, list[str]]) -> Iterator[tuple[str, str]]:
    explanations = {
        "missing": "deleted, so the records for it cannot be written: {}. Run `gateline apply` to create it",
        "offline": "a partition has no leader, so a broker is down or its disk is full or has failed: {}",
        "under_replicated": "too few brokers are in sync to accept writes: {}",
    }
    for state, explanation in explanations.items():
        if names := topics[state]:
            omitted = f" and {len(names) - _MAX_LISTED_TOPICS} more" * (len(names) > _MAX_LISTED_TOPICS)
            yield (
                f"topic_{state}",
                explanation.format(f"topic {', '.join(names[:_MAX_LISTED_TOPICS])}{omitted}"),
            )


def _iterate_stage_problems(stage: dict[str, Any]) -> Iterator[tuple[str, str]]:
    name = stage["name"]
    if stage["members"] and stage["dependency_error"]:
        yield "dependency_unavailable", f"{name} refuses calls: {stage['dependency_error']}"
    if stage["members"] and stage["lag_seconds"] >= STUCK_LAG_SECONDS:
        cause = f"it keeps restarting, because {stage['restart_cause']}" if stage["restart_cause"] else None
        yield (
            "stage_stuck",
            f"{name} is stuck or overloaded, and its oldest input has waited {stage['lag_seconds']:.0f} s:"
            f" {cause or 'see its log'}",
        )
    for topic in stage["unreadable"]:
        yield (
            "topic_blocked",
            f"{topic} is blocked by an open transaction, or holds an invalid record: check {name}",
        )
    if stage["quarantined"]:
        yield (
            "quarantine",
            f"{name} fails on {stage['quarantined']} messages, and tries them again every minute: see its log"
            " and `gateline dead-letters`",
        )
    if stage["is_upstream_unavailable"]:
        yield "upstream_unavailable", f"{name} cannot use its upstream, so it refuses calls: see its log"
    if tools := stage["changed_tools"]:
        yield (
            "tool_changed",
            f"changed upstream, so calls are refused: {', '.join(tools)}. Run `gateline tools diff`",
        )
    for tool in stage["overdue_tools"]:
        if tool["is_hanging"]:
            yield "tool_hanging", describe_overdue_tool(tool, name)
