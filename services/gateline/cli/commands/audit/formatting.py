"""Human-readable output of the `gateline audit` commands."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import TYPE_CHECKING, Any

from gateline.cli.output import format_count, print_changes, print_line, print_table, print_text
from gateline.core import times
from gateline.core.actor import format_actor
from gateline.core.differences import format_difference

if TYPE_CHECKING:
    from gateline.auditor import CallDifference, ReplayReport, Report, Selection

_MAX_VALUE_LENGTH = 2000
_RECORD_HEADER_FIELDS = ("v", "seq", "prev", "hash", "time", "tenant", "type", "actor")
_ANSWER_FIELDS = ("approver", "verdict", "accepted", "answer", "escalated", "outcome")
_REDUNDANT_FIELDS = ("tool", "facts")


@contextmanager
def show_progress_bar(label: str, *, enabled: bool = True) -> Iterator[Callable[[int, int], None] | None]:
    if not (enabled and sys.stderr.isatty()):
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total or None)


def print_time_range(selection: Selection) -> None:
    """Print resolved bounds to standard error, since standard output holds the export."""
    bounds = [
        f"{relation} {bound.replace(tzinfo=None).isoformat(' ', 'milliseconds')} {bound.tzname()}"
        for relation, bound in (("at or after", selection.since), ("before", selection.until))
        if isinstance(bound, datetime)
    ]
    if bounds:
        print_text(f"exporting records {' and '.join(bounds)}", error=True)


def print_verification_report(report: Report) -> None:
    checked = ", ".join(report.checked)
    if report.ok:
        print_line(f"ok: {report.head.seq} records of {report.tenant}; checked: {checked}")
        print_line(f"head: {report.head.hash}")
    else:
        print_line(f"FAILED: {format_count(report.faults, 'fault')}; checked: {checked}")
    for finding in report.findings:
        call_suffix = f" (call {finding.call})" if finding.call else ""
        print_line(f"record {finding.seq}: {finding.fault}: {finding.explanation}{call_suffix}")
    if omitted_count := report.faults - len(report.findings):
        print_line(f"and {omitted_count} more")
    if report.erased_payloads:
        print_line(f"erased, with the erasure on record: {format_count(report.erased_payloads, 'payload')}")
    for caveat in report.not_ruled_out:
        print_line(f"not ruled out: {caveat}")


def print_call_history(history: dict[str, Any]) -> None:
    code = f" ({history['code']})" if history["code"] else ""
    print_line(f"{history['call']}: {history['tool'] or 'no known tool'}: {history['status']}{code}")
    for name in ("agent", "on_behalf_of", "grant", "trace"):
        if history[name]:
            print_line(f"{name.replace('_', ' ')}: {history[name]}")
    print_text("")
    print_table(("gate", "result", "note"), ([*step.values()] for step in history["path"]))
    for event in history["events"]:
        print_text("")
        print_line(f"record {event['seq']}, {times.to_text(event['time'])}: {event['type']}")
        for name in filter(event.__contains__, _ANSWER_FIELDS):
            print_line(f"  {name}: {_to_truncated_json(event[name])}")
        if session_labels := event.get("decision", {}).get("session_labels"):
            print_line(f"  session labels: {_to_truncated_json(session_labels)}")
        if labels := event.get("labels"):
            print_line(f"  labels added: {_to_truncated_json(labels)}")
        for payload, content in event["content"].items():
            if isinstance(content, str):
                print_line(f"  {payload}: [{content}]")
                continue
            for name, value in content.items():
                if value not in (None, []) and (name not in _REDUNDANT_FIELDS or not history["tool"]):
                    print_line(f"  {name}: {_to_truncated_json(value)}")
    if history["retries"]:
        print_line(f"retried as: {', '.join(history['retries'])}")
    if history["erased"]:
        print_line(f"erased in record {history['erased']}")


def print_operator_record(record: dict[str, Any]) -> None:
    author = format_actor(record["actor"]) if "actor" in record else "an unrecorded author"
    record_type = "policy_changed (rollback)" if record.get("rollback") else record["type"]
    print_line(f"record {record['seq']}, {times.to_text(record['time'])}: {record_type} by {author}")
    fields = (
        f"{name}: {_to_truncated_json(value)}"
        for name, value in record.items()
        if name not in _RECORD_HEADER_FIELDS
    )
    for line in map(format_difference, record["changes"]) if "changes" in record else fields:
        print_changes([f"  {line}"])


def print_call_difference(difference: CallDifference) -> None:
    reasons = f" ({'; '.join(difference.reasons)})" if difference.reasons else ""
    print_line(
        f"{difference.time:%Y-%m-%d %H:%M:%S} {difference.call} {difference.tool}:"
        f" {difference.recorded} -> {difference.replayed}{reasons}"
        f" {_to_truncated_json(difference.arguments, 200)}"
    )


def print_replay_report(report: ReplayReport) -> None:
    policy_label = f"candidate {report.candidate[:12]}" if report.candidate else "the policies in force"
    changed_calls = format_count(sum(group.count for group in report.differences), "call")
    print_line(
        f"{format_count(report.decisions, 'decision')} made again under {policy_label}:"
        f" {changed_calls} decided differently"
    )
    for group in report.differences:
        print_text("")
        print_line(f"{group.tool}: {group.recorded} -> {group.replayed}: {format_count(group.count, 'call')}")
        for reason in group.reasons:
            print_line(f"  reason: {reason}")
        for example in group.examples:
            print_line(f"  {example['call']} {_to_truncated_json(example['arguments'], 200)}")
    for cause, call_count in report.skipped.items():
        print_line(f"{call_count} not replayed: {cause}")


def print_erasure(erasure: dict[str, Any]) -> None:
    if erasure["is_recorded"] and not (erasure["removed"] or erasure["calls"] or erasure["open_calls"]):
        print_line(
            f"selected {format_count(erasure['call_count'], 'call')}, whose content was already erased"
        )
    elif erasure["is_recorded"]:
        removed = ", ".join(f"{count} from {topic}" for topic, count in erasure["removed"].items())
        print_line(
            f"erased {format_count(len(erasure['calls']), 'call')}; records removed: {removed or 'none'}"
        )
        if not erasure["in_chain"]:
            print_line("the erasure is in the journal, and reaches the chain when the audit stage runs")
    else:
        print_line("the request is stored, but it has not been carried out yet")
    if erasure["open_calls"]:
        print_line(f"erased when they end: {', '.join(erasure['open_calls'])}")
    print_line(f"erasure {erasure['erasure']}: {_describe_erasure_status(erasure)}")
    if not erasure["completed"]:
        print_line("`gateline audit erasures` shows when the bytes have left the disks")


def print_erasure_progress(erasure: dict[str, Any]) -> None:
    print_text(f"erasure {erasure['erasure']}: {_describe_erasure_status(erasure)}", error=True)
    if erasure["open_calls"]:
        print_text(f"erased when they end: {', '.join(erasure['open_calls'])}", error=True)


def print_erasures(erasures: list[dict[str, Any]]) -> None:
    if not erasures:
        print_line("no erasure has been requested")
        return
    print_table(
        ("erasure", "tenant", "by", "requested", "calls", "status"),
        (
            (
                *(str(erasure[name]) for name in ("erasure", "tenant", "by", "requested", "call_count")),
                _describe_erasure_status(erasure),
            )
            for erasure in erasures
        ),
    )


def _describe_erasure_status(erasure: dict[str, Any]) -> str:
    from gateline.auditor.erasure import has_no_matches

    if has_no_matches(erasure):
        return "nothing matched"
    if erasure["completed"]:
        return f"completed at {erasure['completed']}"
    return f"pending{f', due by {erasure["due"]}' if erasure['due'] else ''}: {erasure['pending']}"


def _to_truncated_json(value: Any, max_length: int = _MAX_VALUE_LENGTH) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return (
        text
        if len(text) <= max_length
        else f"{text[:max_length]}... ({len(text)} characters; --json has all)"
    )
