"""Checks the labels that the policy read against the results that callers could have read."""

from collections import defaultdict

from tests.faults.history import DEFAULT_AMOUNT

TOOL_LABELS = {"send_payment": "payment", "create_draft": "draft", "get_quote": "quote"}


def format_decision_label(amount):
    """It differs between most calls, so that a label that one call loses is not added by another."""
    return f"amount-{amount}"


def check_labels(history):
    readable_labels, possible_labels = defaultdict(list), defaultdict(set)
    for proposal in history.proposals.values():
        if "tool" in proposal.body and (session := _find_session(history, proposal)):
            possible_labels[session] |= _compute_labels(proposal)
            readable_labels[session] += _iterate_readable_labels(history, proposal)
    for ref, events in history.events_by_ref.items():
        decisions = [history.read_payload(event, "decision") for event in events if "decision" in event]
        proposal = history.proposals.get(ref)
        if not decisions or not (session := _find_session(history, proposal)):
            continue
        labels, *later_labels = [set(decision["facts"].get("session_labels", ())) for decision in decisions]
        expected = {label for time, label in readable_labels[session] if time < proposal.time}
        if missing_labels := expected - labels:
            yield f"{ref} was decided without the labels {sorted(missing_labels)}"
        if foreign_labels := labels - possible_labels[session]:
            yield f"{ref} was decided with another session's labels {sorted(foreign_labels)}"
        if any(labels != other_labels for other_labels in later_labels):
            yield f"{ref} was decided again with other labels"


def _find_session(history, proposal):
    token = proposal.body.get("grant")
    if (grant := history.workload_log.grants.get(token)) is None or proposal.tenant != grant.tenant:
        return None
    return (grant.tenant, grant.on_behalf_of, grant.session) if grant.session else token


def _compute_labels(proposal):
    """The labels that the proposal's output has. `get_quote` skips the policy."""
    tool, amount = proposal.body["tool"], proposal.body["arguments"].get("amount", DEFAULT_AMOUNT)
    decision_labels = () if tool == "get_quote" else [format_decision_label(amount)]
    return {*decision_labels, *([TOOL_LABELS[tool]] if tool in TOOL_LABELS else ())}


def _iterate_readable_labels(history, proposal):
    """Yield each label of the proposal's results, with the time from which its text could be read."""
    labels = _compute_labels(proposal)
    for result in history.results_by_ref[proposal.ref]:
        joined_results = history.results_by_ref[result["follows"]["ref"]] if "follows" in result else []
        for readable in (result, *joined_results):
            time = max(result["at"], readable["at"])
            if "output" in readable or readable.get("code") == "tool_refused":
                yield from ((time, label) for label in labels)
            elif readable["status"] == "APPROVAL_REQUIRED" and "approval_id" in readable:
                yield from ((time, label) for label in labels - {*TOOL_LABELS.values()})
