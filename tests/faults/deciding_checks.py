"""Checks of roles, confirmation and `approval_ttl`. Like `checker.py`, it imports nothing from Gateline."""


def _iterate_decided_starts(history):
    """Yield the proposal and the `started` event of each call of `DecidingWorkload` that started."""
    for proposal in history.proposals.values():
        if "decision" in proposal.body.get("context", ()):
            for start in history.find_events(proposal.id, "started"):
                yield proposal, start


def check_confirmations(history):
    for proposal, start in _iterate_decided_starts(history):
        if not proposal.body["context"]["decision"].get("confirmation"):
            continue
        valid_answer = {"call": proposal.id, "grant": proposal.body["grant"], "digest": start["digest"]}
        accept_times = [
            answer["time"]
            for answer in history.workload_log.deciding.answers
            if answer["accept"] and valid_answer.items() <= answer.items()
        ]
        if min(accept_times, default=start["at"] + 1) > start["at"]:
            yield f"{proposal.id} started without a confirmation of its digest under its own grant"
        elif any(verdict["time"] < min(accept_times) for verdict in history.verdicts_by_call[proposal.id]):
            yield f"approvers saw {proposal.id} before it was confirmed"


def check_roles(history):
    for proposal, start in _iterate_decided_starts(history):
        if "role" not in (decision := proposal.body["context"]["decision"]):
            continue
        approvals = [v for v in history.verdicts_by_call[proposal.id] if v["decision"] == "approve"]
        approvers = {verdict["approver"] for verdict in approvals if verdict["time"] <= start["at"]}
        accepted = {event["approver"] for event in history.find_events(proposal.id, "verdict")}
        versions = history.workload_log.deciding.role_versions
        # The deciding verdict was sent no earlier than the last approver's first one.
        since = max(
            (min(v["time"] for v in approvals if v["approver"] == name) for name in accepted), default=0
        )
        possible_holders = [
            set(version.holders)
            for version in versions
            if version.requested_at <= start["at"]
            and not any(
                version.committed_at <= later.requested_at < later.committed_at < since for later in versions
            )
        ]
        if all(len(approvers & holders) < decision.get("approvers", 1) for holders in possible_holders):
            yield f"{proposal.id} was approved by {approvers}; the role's holders: {possible_holders}"


def check_approval_ttl(history):
    """The answer that released a call was sent before its grant's `approval_ttl` ended."""
    for proposal, _ in _iterate_decided_starts(history):
        log = history.workload_log.deciding
        deadline = log.parked_deadlines[proposal.body["grant"]]
        for event in history.find_events(proposal.id, "verdict", "confirmation")[-1:]:
            if event["type"] == "verdict":
                answers = [
                    v for v in history.verdicts_by_call[proposal.id] if v["approver"] == event["approver"]
                ]
            else:
                answers = [answer for answer in log.answers if answer["call"] == proposal.id]
            if min(answer["time"] for answer in answers) > deadline + history.max_skew_ms:
                yield f"{proposal.id} started on an answer that was sent after its deadline, {deadline}"
