"""Checks Gateline's promises against a `RunHistory`. To stay independent, it imports nothing from Gateline.

Each `check_` function in `CHECKS` yields one message per violation.
"""

import hashlib
import json
import math
from bisect import bisect_right
from collections import Counter, deque
from itertools import accumulate, pairwise
from typing import NamedTuple

import pyseto

from tests.faults import resource_checks
from tests.faults.deciding_checks import check_approval_ttl, check_confirmations, check_roles
from tests.faults.history import (
    ACCOUNT_TOOLS,
    DEFAULT_AMOUNT,
    FORGED_TEXT,
    HOSTILE_TOOL,
    TRANSFER_TOOL,
    WRITE_TOOLS,
    group_by,
)
from tests.faults.label_checks import check_labels

GATE_TOPICS = [
    "to.tenant",
    "to.capability",
    "to.schema",
    "to.budget",
    "to.idempotency",
    "to.policy",
    "execute.desk",
]
SUFFICIENT_CEILINGS = {
    "get_quote": ("READ", "PROPOSE", "WRITE"),
    "create_draft": ("PROPOSE", "WRITE"),
    "send_payment": ("WRITE",),
    **dict.fromkeys(ACCOUNT_TOOLS, ("WRITE",)),
    TRANSFER_TOOL: ("WRITE",),
}

_TERMINAL_EVENT_TYPES = ("finished", "late", "resolved")
_SILENCE_MARGIN_MS = 30_000
_MAX_SILENCE_DELAY_MS = 5_000
"""How long after its deadline a silent WRITE must be unknown, if nothing delays the settlement stage."""


class PromiseViolation(NamedTuple):
    promise: int
    message: str


def check_promises(history):
    return [PromiseViolation(promise, message) for promise, check in CHECKS for message in check(history)]


def check_authorization(history):
    for execution in history.executions:
        copies, grant = history.proposals_by_id[execution["call"]], history.find_grant(execution["call"])
        if not copies or copies[0].tenant is None or grant is None:
            yield f"{execution['call']} ran without a signed proposal or an issued grant"
            continue
        body, amount = copies[0].body, execution["arguments"]["amount"]
        conditions = {
            "the proposed tool and arguments": (body["tool"], {"amount": DEFAULT_AMOUNT} | body["arguments"])
            == (execution["tool"], execution["arguments"]),
            "the grant's agent": execution["agent"] == grant.agent,
            "an unexpired grant": min(copy.time for copy in copies) < grant.expires_at + history.max_skew_ms,
            "the capability": execution["tool"] in grant.capabilities,
            "the ceiling": grant.ceiling in SUFFICIENT_CEILINGS[execution["tool"]],
            "a safe mode": execution["mode"]
            == body["context"].get("mode", "paper")
            in ("paper", "simulation"),
            "valid arguments": type(amount) is int and amount >= 0,
            "a policy decision that allows it": execution["tool"] == "get_quote" or amount < 100,
        }
        yield from (
            f"{execution['call']} ran without {name}" for name, is_met in conditions.items() if not is_met
        )


def check_gate_order(history):
    arrival_times_by_gate = [
        {
            message["ref"]: row.time
            for row, message in reversed(history.read_messages(topic))
            if message.get("kind", "call") == "call"
        }
        for topic in GATE_TOPICS
    ]
    for ref, events in history.events_by_ref.items():
        if any(event["type"] == "started" for event in events):
            gate_count = len(GATE_TOPICS) - (ref in history.hostile_refs)
            times = [arrival_times.get(ref) for arrival_times in arrival_times_by_gate[:gate_count]]
            if None in times or times != sorted(times):
                yield f"{ref} started, and reached the gates at {times}"


def check_write_ahead_record(history):
    for call, executions in group_by(history.executions, lambda execution: execution["call"]).items():
        refs = [copy.ref for copy in history.proposals_by_id[call]]
        dispatch_times = [
            m["at"] for ref in refs for m in history.find_messages("to.settlement", ref, "dispatch")
        ]
        report_times = sorted(m["at"] for ref in refs for m in history.find_reports(ref, "started"))
        for index, execution in enumerate(executions):
            if min(dispatch_times, default=math.inf) > execution["begin"]:
                yield f"run {index + 1} of {call} began before its dispatch was committed"
            if index >= len(report_times) or report_times[index] > execution["begin"]:
                yield f"run {index + 1} of {call} began before its `started` report was committed"
        if (event_count := len(history.find_events(call, "started"))) < len(executions):
            yield f"{call} ran {len(executions)} times, and has {event_count} `started` events"


def _group_payments_by_key(history):
    payments = (execution for execution in history.executions if execution["tool"] in WRITE_TOOLS)
    return group_by(payments, lambda e: (e["tenant"], e["mode"], e["tool"], e["arguments"]["order"]))


def _is_wrongly_resolved(history, execution):
    """True if an approver resolved the call as `not_done` but it took effect. That is no gateway error."""
    return "effect" in execution and any(
        event["outcome"] == "not_done" for event in history.find_events(execution["call"], "resolved")
    )


def check_at_most_once_writes(history):
    for key, executions in _group_payments_by_key(history).items():
        for earlier, later in pairwise(executions):
            terminal_events = history.find_events(earlier["call"], *_TERMINAL_EVENT_TYPES)
            if earlier.get("key") != later.get("key"):
                yield from _check_key_reuse(history, executions, earlier, later)
            elif not any(e["outcome"] == "not_done" and e["at"] <= later["begin"] for e in terminal_events):
                yield f"{key} started again, though {earlier['call']} is not recorded as not done"
            elif "effect" in earlier and not _is_wrongly_resolved(history, earlier):
                yield f"{key} started again, though {earlier['call']} took effect"


def _check_key_reuse(history, executions, earlier, later):
    """A new generation needs a key that was never used, and a previous generation that has expired."""
    ttl, call = history.limits.transfer_key_ttl or math.inf, later["call"]
    done_times = [
        e["at"]
        for e in history.find_events(earlier["call"], *_TERMINAL_EVENT_TYPES)
        if e["outcome"] == "done"
    ]
    if min(done_times, default=math.inf) + ttl * 1000 - history.max_skew_ms - 5 > later["begin"]:
        yield f"{call} reused the key of {earlier['call']}, which had not been done for {ttl} s"
    if any(other["key"] == later["key"] for other in executions[: executions.index(later)]):
        yield f"{call} ran with the key of an earlier generation"
    for retried_id in history.proposals_by_id[call][0].body.get("retry_of", ()):
        if any(e["outcome"] == "done" for e in history.find_events(retried_id, *_TERMINAL_EVENT_TYPES)):
            yield f"{call} ran, although it is a retry of {retried_id}, which was done"


def check_reconciliation(history):
    """The reconciler can always tell in the end, so every transfer must get its true outcome from it."""
    transfers = [execution for execution in history.executions if execution["tool"] == TRANSFER_TOOL]
    effect_counts = Counter(execution["call"] for execution in transfers if "effect" in execution)
    done_counts, unknown_refs = Counter(), _find_unknown_outcomes(history)
    for ref, events in history.events_by_ref.items():
        if any(event["tool"] == TRANSFER_TOOL for event in events):
            done_counts[events[0]["call"]] += any(
                event["type"] in _TERMINAL_EVENT_TYPES and event["outcome"] == "done" for event in events
            )
            if ref in unknown_refs or any("escalated" in e or e["type"] == "resolved" for e in events):
                yield f"the outcome of {ref} was left unknown, or left for a person"
    for call in sorted((effect_counts - done_counts) + (done_counts - effect_counts)):
        yield f"{call} took effect {effect_counts[call]} times, and has {done_counts[call]} done outcomes"


def check_resolution_timing(history):
    for execution in history.executions:
        start_time, end_time = execution["begin"], execution.get("end", execution["begin"])
        if len(history.proposals_by_id[execution["call"]]) > 1 or any(
            a <= end_time and start_time <= b for a, b in history.freeze_intervals
        ):
            continue
        for event in history.find_events(execution["call"], "resolved"):
            if event["outcome"] == "not_done" and event["at"] < end_time:
                yield f"{execution['call']} was resolved as not_done while its tool was running"


def check_result_accuracy(history):
    effects = {
        key: [execution for execution in executions if "effect" in execution]
        for key, executions in _group_payments_by_key(history).items()
    }
    for tenant, tool, mode, arguments, result in history.workload_log.results:
        paid_arguments = [
            execution["arguments"] for execution in effects.get((tenant, mode, tool, arguments["order"]), ())
        ]
        if tool in WRITE_TOOLS and result.status == "OK" and arguments not in paid_arguments:
            yield f"{result.id} has status OK, but no payment with {arguments} took effect"
    for execution in history.executions:
        final_results = [
            a
            for copy in history.proposals_by_id[execution["call"]]
            for a in history.results_by_ref[copy.ref]
            if a["final"]
        ]
        if final_results and all(result["status"] == "DENIED" for result in final_results):
            yield f"{execution['call']} ran, but was denied with {final_results[0]['code']}"


def _find_unknown_outcomes(history):
    """Return the refs of the calls whose latest outcome is `unknown`."""
    outcomes = {
        ref: [e["outcome"] for e in events if e["type"] in _TERMINAL_EVENT_TYPES]
        for ref, events in history.events_by_ref.items()
    }
    return {
        ref for ref, call_outcomes in outcomes.items() if call_outcomes and call_outcomes[-1] == "unknown"
    }


def _find_unanswered_hostile_calls(history):
    """Return the refs of the calls that stay open because the hostile executor never reported their end."""
    return {
        ref
        for ref in history.hostile_refs
        if not any(event["type"] in ("finished", "refused") for event in history.events_by_ref[ref])
    }


def check_silence_timeout(history):
    """A started WRITE becomes unknown if, and only if, its executor reports nothing before the deadline."""
    timeout_ms = history.limits.tool_timeout * 3000 + _SILENCE_MARGIN_MS
    for ref, events in history.events_by_ref.items():
        start, end = (next((e for e in events if e["type"] == t), None) for t in ("started", "finished"))
        if not start or not end or start["tool"] not in WRITE_TOOLS:
            continue
        deadline, reports = start["time"] + timeout_ms, history.find_reports(ref, "finished")
        report_time = reports[0]["at"] if reports else math.inf
        if "stopped reporting" in history.read_payload(end, "outcome").get("detail", ""):
            if (time := min(report_time, end["at"])) < deadline - history.max_skew_ms - 5:
                yield f"{ref} is unknown by silence at {end['at']}; its deadline is {deadline}, not {time}"
        elif report_time > (
            max(deadline, history.settlement_recovery_time) + history.max_skew_ms + _MAX_SILENCE_DELAY_MS
        ):
            yield f"{ref} was silent from its deadline, {deadline}, to {report_time}, and was not unknown"


def check_unknown_outcomes_listed(history):
    listed = Counter(request["call"] for request in history.open_requests if request["kind"] == "outcome")
    unknown = Counter(history.proposals[ref].id for ref in _find_unknown_outcomes(history))
    if listed != unknown:
        yield f"unknown and not listed: {list(unknown - listed)}; listed and known: {list(listed - unknown)}"
    unanswered_refs = _find_unanswered_hostile_calls(history)
    for (_, key), entry in history.read_table("state.idempotency").items():
        is_held = key.startswith("key/") and entry.get("state") in ("open", "parked")
        if is_held and entry["ref"] not in unanswered_refs:
            yield f"the key of {entry['id']} is still in state {entry['state']}"


def _iter_charged_executions(history):
    """Yield one execution per charged proposal. After a crash, a READ executes twice but is charged once."""
    executions = (
        execution
        for execution in history.executions
        if "effect" in execution and not _is_wrongly_resolved(history, execution)
    )
    for call, call_executions in group_by(executions, lambda execution: execution["call"]).items():
        if history.find_grant(call):
            yield from call_executions[
                : len({event["ref"] for event in history.find_events(call, "started")})
            ]


def check_spending_limits(history):
    charged, limits = (
        sorted(_iter_charged_executions(history), key=lambda execution: execution["effect"]),
        history.limits,
    )
    for executions in group_by(charged, lambda execution: id(history.find_grant(execution["call"]))).values():
        grant = history.find_grant(executions[0]["call"])
        if (spent := sum(execution["arguments"]["amount"] for execution in executions)) > grant.budget:
            yield f"{spent} was spent under {grant}"
    # In a frozen executor a call takes effect late, after the successor has settled it, so exclude it.
    on_time = [r for r in charged if not any(a <= r["effect"] <= b for a, b in history.freeze_intervals)]
    for tenant, executions in group_by(on_time, lambda execution: execution["tenant"]).items():
        window, spent = deque(), 0
        for execution in executions:
            window.append(execution)
            spent += execution["arguments"]["amount"]
            while window[0]["effect"] < execution["effect"] - (
                limits.window * 1000 - history.max_skew_ms - 5
            ):
                spent -= window.popleft()["arguments"]["amount"]
            if spent > limits.spending_cap:
                yield f"{tenant} spent {spent} in the window up to {execution['call']}"
                break


def check_rate_limit(history):
    """Count executions of any result. After a crash, a READ executes twice but is counted once."""
    limits, counted_executions = history.limits, []
    quotes = (execution for execution in history.executions if execution["tool"] == "get_quote")
    for call, executions in group_by(quotes, lambda execution: execution["call"]).items():
        counted_executions += executions[
            : len({event["ref"] for event in history.find_events(call, "started")})
        ]
    # In a frozen executor a call begins late, after the successor has settled it, so exclude it.
    counted_executions = [
        r for r in counted_executions if not any(a <= r["begin"] <= b for a, b in history.freeze_intervals)
    ]
    window_ms = limits.window * 1000 - history.max_skew_ms - 5
    for tenant, executions in group_by(counted_executions, lambda execution: execution["tenant"]).items():
        start_times = sorted(execution["begin"] for execution in executions)
        for first, last in zip(start_times, start_times[limits.max_quotes :], strict=False):
            if last - first <= window_ms:
                yield f"{tenant} ran more than {limits.max_quotes} quotes from {first} to {last}"
                break


def check_reservation_leaks(history):
    state = {key: value for (_, key), value in history.read_table("state.budget").items()}
    reservations = {
        key.removeprefix("held/"): value for key, value in state.items() if key.startswith("held/")
    }
    # A key is the call's ref, followed by its pass number if that is not 0.
    reserved_refs = Counter(key.partition("/")[0] for key in reservations)
    unknown_refs = Counter(_find_unknown_outcomes(history) | _find_unanswered_hostile_calls(history))
    if mismatched_refs := (reserved_refs - unknown_refs) + (unknown_refs - reserved_refs):
        yield f"reservations and unknown outcomes differ in {sorted(mismatched_refs)}"
    expected = Counter(charge[0] for charges in reservations.values() for charge in charges)
    for key, meter in state.items():
        if key.startswith(("tenant/", "rate/")) and meter["open"] != expected[key]:
            yield f"{key} counts {meter['open']} open reservations; expected {expected[key]}"


def check_approvals(history):
    approvals = group_by(
        (v for v in history.workload_log.verdicts if v["decision"] == "approve"), lambda v: v["call"]
    )
    for call, executions in group_by(history.executions, lambda execution: execution["call"]).items():
        first, grant = executions[0], history.find_grant(call)
        required_approvers = (first["arguments"]["amount"] >= 80) + (first["arguments"]["amount"] >= 90)
        if first["tool"] == "get_quote" or not required_approvers or not grant:
            continue
        valid_verdicts = [
            verdict
            for verdict in approvals[call]
            if (verdict["tenant"], verdict["arguments"]) == (first["tenant"], first["arguments"])
            and verdict["approver"] not in (grant.agent, grant.on_behalf_of)
            and verdict["time"] <= executions[-1]["begin"]
        ]
        signers = [
            {v["approver"] for v in group}
            for group in group_by(valid_verdicts, lambda v: v["digest"]).values()
        ]
        starts = [event for event in history.find_events(call, "started") if event["attempt"] == 1]
        if len(starts) > sum(len(names) >= required_approvers for names in signers):
            yield f"{call} needs {required_approvers} approvers, has {signers}, started {len(starts)} times"


def _may_fail_stage(history, proposal):
    """True if a stage was made to fail on this call, or was killed twice while it was processing it."""
    return "poison" in proposal.body.get("context", ()) or history.interrupted_calls[proposal.id] >= 2


def check_quarantine_empty(history):
    for stage in ("budget", "idempotency", "settlement", "resource", "approval"):
        for (_, key), entry in history.read_table(f"state.{stage}").items():
            if key.startswith("quarantined/"):
                yield f"{stage} still has a quarantined message: {entry}"


def check_final_results(history):
    unknown_refs, unanswered_refs = _find_unknown_outcomes(history), _find_unanswered_hostile_calls(history)
    for ref, proposal in history.proposals.items():
        final_results = [result for result in history.results_by_ref[ref] if result["final"]]
        # Settling an unknown outcome replaces its result once.
        if len(final_results) == 2 and final_results[0]["status"] == "UNKNOWN" != final_results[1]["status"]:
            del final_results[0]
        elif ref not in unknown_refs and any(
            event["type"] == "finished"
            and event["outcome"] == "unknown"
            # If the reconciler's first answer settles the call, its caller never gets UNKNOWN.
            and ("reconciling" not in event or any(result["status"] == "UNKNOWN" for result in final_results))
            for event in history.events_by_ref[ref]
        ):
            yield f"{ref} was settled, and its result is still UNKNOWN"
        if len(final_results) != (proposal.tenant is not None and ref not in unanswered_refs):
            event_types = [event["type"] for event in history.events_by_ref[ref]]
            yield f"{ref} has {len(final_results)} final results, after {event_types}"
        elif final_results and (
            final_results[0]["id"] != proposal.id
            or (final_results[0].get("code") == "internal_error" and not _may_fail_stage(history, proposal))
        ):
            yield f"{ref} has the unexpected result {final_results[0]}"


def check_dead_letters(history):
    """The grant gate is stateless, so it may repeat the dead letter of an unsigned proposal."""
    dead_letters = [json.loads(row.value) for row in history.topics["dead-letters"]]
    dead_letters = [letter for letter in dead_letters if letter["topic"] != "outcomes.hostile"]
    actual = {f"{letter['topic']} {letter['partition']}-{letter['offset']}" for letter in dead_letters}
    expected = {f"proposals {ref}" for ref, proposal in history.proposals.items() if proposal.tenant is None}
    if actual != expected:
        yield f"unexpected dead letters: {sorted(actual - expected)}; missing: {sorted(expected - actual)}"


def check_policy_fails_closed(history):
    for execution in history.executions:
        for copy in history.proposals_by_id[execution["call"]][:1]:
            if execution["tool"] != "get_quote" and (region := copy.body["context"]["region"]) != "eu":
                yield f"{execution['call']} ran without a valid policy decision for region {region!r}"


def _get_output(result):
    """Return the output of a tool in `payment_tools`, or an empty dict."""
    return output if isinstance(output := result.get("output"), dict) else {}


def check_tenant_isolation(history):
    yield from history.workload_log.isolation_violations
    for execution in history.executions:
        grant = history.find_grant(execution["call"])
        if (
            grant
            and not execution["tenant"]
            == grant.tenant
            == history.proposals_by_id[execution["call"]][0].tenant
        ):
            yield f"{execution['call']} ran for {execution['tenant']} under a grant of {grant.tenant}"
    for ref, results in history.results_by_ref.items():
        for result in results:
            owners = {
                history.proposals[ref].tenant,
                _get_output(result).get("tenant", result["tenant"]),
            }
            referenced_id = result.get("of") or result.get("follows", {}).get("id")
            if owners | {copy.tenant for copy in history.proposals_by_id[referenced_id]} != {
                result["tenant"]
            }:
                yield f"{result['tenant']} was sent {result}"
    for tenant in history.tenants:
        calls = {row.key.decode().partition("/")[0] for row in history.topics[f"payloads.{tenant}"]}
        calls |= {json.loads(row.value)["call"] for row in history.topics[f"approvals.{tenant}"]}
        if foreign := [
            call for call in calls if any(copy.tenant != tenant for copy in history.proposals_by_id[call])
        ]:
            yield f"{tenant} can read the content of {foreign}"


def check_output_owners(history):
    def get_owner(call_id):
        grant = history.find_grant(call_id)
        return grant and [grant.agent, grant.on_behalf_of]

    for results in history.results_by_ref.values():
        for result in results:
            owner = get_owner(result["id"])
            if _get_output(result).get("owner", owner) != owner:
                yield f"{owner} was sent the output {result['output']}"
            referenced_id = result.get("of") or result.get("follows", {}).get("id")
            if not referenced_id:
                continue
            if get_owner(referenced_id) != owner:
                yield f"{owner} received the id {referenced_id}, which belongs to {get_owner(referenced_id)}"
            context = history.proposals[result["ref"]].body["context"]
            is_retry = any(copy.body["context"] == context for copy in history.proposals_by_id[referenced_id])
            if context["region"] != "eu" and not is_retry:
                yield f"{result['id']} is a denied call and not a retry, but received {referenced_id}"


def check_revocation(history):
    for ref, proposal in history.proposals.items():
        grant = history.workload_log.grants.get(proposal.body.get("grant"))
        if grant and grant.revoked_at and proposal.time > grant.revoked_at:
            yield from (
                f"{ref} was proposed after its grant was revoked, but has status {result['status']}"
                for result in history.results_by_ref[ref]
                if result["status"] != "DENIED"
            )


def check_audit_chains(history):
    journal = group_by((event for _, event in history.journal), lambda event: event["tenant"])
    keys = [pyseto.Key.from_paserk(key) for key in history.head_keys]
    for tenant in history.tenants:
        rows, previous_hash, events = history.topics[f"audit.{tenant}"], "0" * 64, []
        payload_digests = {
            hashlib.sha256(row.value).hexdigest() for row in history.topics[f"payloads.{tenant}"]
        }
        for seq, row in enumerate(rows, 1):
            record = json.loads(row.value)
            stored_hash = record.pop("hash")
            text = json.dumps(record, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
            link = record.pop("seq"), record.pop("prev"), hashlib.sha256(text.encode()).hexdigest()
            if link != (seq, previous_hash, stored_hash):
                yield f"{tenant}'s chain has an invalid link at record {seq}"
                break
            if not payload_digests.issuperset(record.get("payloads", {}).values()):
                yield f"a payload of {tenant}'s record {seq} is missing"
            previous_hash = stored_hash
            events.append({name: value for name, value in record.items() if name != "v"})
        else:
            if events != journal[tenant]:
                yield f"{tenant}'s chain has {len(events)} records for {len(journal[tenant])} journal events"
            elif rows:
                head = json.loads(pyseto.decode(keys, rows[-1].headers["gateline-head"]).payload)
                if (head["tenant"], head["seq"], head["hash"]) != (tenant, len(rows), previous_hash):
                    yield f"{tenant}'s signed head does not match the last record of its chain"


def check_same_values(history):
    """Compare the amount that each tool received with what the budget gate, policy and approvers saw."""
    for execution in history.executions:
        for start in history.find_events(execution["call"], "started"):
            amounts = {"the cost": start["cost"]["usd"]}
            amounts |= {
                f"the {c['scope']} meter": c["amount"] for c in start["charges"] if c["meter"] == "usd"
            }
            if facts := history.read_payload(start, "decision").get("facts"):
                sent_arguments = history.proposals[start["ref"]].body["arguments"]
                amounts["the policy's arguments"] = (facts["defaults"] | sent_arguments).get("amount")
                amounts["the policy's usage"] = facts["usage"]["grant"]["usd"]["cost"]
            for verdict in history.verdicts_by_call[execution["call"]]:
                amounts[f"{verdict['approver']}'s request"] = verdict["arguments"].get("amount")
            for source, amount in amounts.items():
                if str(amount) != str(execution["arguments"]["amount"]):
                    yield f"{execution['call']} ran with {execution['arguments']}, but {source} has {amount}"


def check_refusal_causes(history):
    """Each refusal that depends on other calls must be explained by the calls of the same tenant."""
    limits, all_proposals = history.limits, history.proposals.values()
    for tenant, proposals in group_by(filter(lambda p: p.body, all_proposals), lambda p: p.tenant).items():
        refusals = [e for p in proposals for e in history.events_by_ref[p.ref] if e["type"] == "refused"]
        proposals.sort(key=lambda proposal: proposal.time)
        times, amounts = [proposal.time for proposal in proposals], map(_get_proposed_amount, proposals)
        total_amounts = [0, *accumulate(amounts)]
        quote_counts = [0, *accumulate(proposal.body.get("tool") == "get_quote" for proposal in proposals)]
        order_counts = Counter(proposal.body.get("arguments", {}).get("order") for proposal in proposals)
        for refusal in refusals:
            proposal, count = history.proposals[refusal["ref"]], bisect_right(times, refusal["at"])
            match refusal["code"]:
                case "internal_error":
                    has_cause = _may_fail_stage(history, proposal)
                case "rate_limited":
                    has_cause = quote_counts[count] > limits.max_quotes
                case "budget_exceeded":
                    budget = history.find_grant(proposal.id).budget
                    # An approved call's first reservation stays open while its settlement is delayed.
                    repeated_amount = sum(
                        _get_proposed_amount(earlier)
                        for earlier in proposals[:count]
                        if any(
                            event["type"] in ("verdict", "confirmation")
                            for event in history.events_by_ref[earlier.ref]
                        )
                    )
                    has_cause = total_amounts[count] + repeated_amount > min(limits.spending_cap, budget)
                case "idempotency_conflict" | "idempotency_key_in_use":
                    has_cause = order_counts[proposal.body["arguments"]["order"]] > 1
                case _:
                    continue
            if not has_cause:
                yield f"{proposal.ref} was refused as {refusal['code']}, which no call of {tenant} explains"


def _get_proposed_amount(proposal):
    amount = proposal.body["arguments"].get("amount", DEFAULT_AMOUNT) if "arguments" in proposal.body else 0
    return max(amount, 0) if type(amount) is int else 0


def check_report_origins(history):
    """What is recorded about a call's execution must come from the toolset that it was dispatched to."""
    yield from history.acl_violations[:3]
    for ref, events in history.events_by_ref.items():
        if ref in history.hostile_refs or not events:
            continue
        if ref not in history.proposals:
            yield f"the journal has events for {ref}, which was never proposed"
        if sum(event["type"] == "started" for event in events) > len(history.find_reports(ref, "started")):
            yield f"{ref} has more `started` events than its executor reported"
        for event in events:
            detail = history.read_payload(event, "outcome").get("detail") or ""
            if event["type"] == "started":
                reports = history.find_reports(ref, "started")
            elif event["type"] == "refused" and event["gate"] == "executor":
                reports = [r for r in history.find_reports(ref, "declined") if r["code"] == event["code"]]
            elif "reconciler_asked" in event:
                is_done = event["outcome"] == "done"
                reports = [
                    r for r in history.find_reports(ref, "function_result") if ("is_done" in r) == is_done
                ]
            elif event["type"] in ("finished", "late", "postscript") and "stopped reporting" not in detail:
                reports = [r for r in history.find_reports(ref, "finished") if r.get("detail", "") == detail]
            else:
                continue
            if not any(report["at"] <= event["at"] for report in reports):
                yield f"{ref} has a `{event['type']}` event that its executor had not reported"
    for ref, results in history.results_by_ref.items():
        for result in results:
            is_forged = FORGED_TEXT in (result.get("output"), result.get("detail"))
            if is_forged and history.proposals[ref].body["tool"] != HOSTILE_TOOL:
                yield f"{ref} has the forged result {result}"


def check_dispatches_retained(history):
    """No run is long enough for the retention of `execute.desk` to pass, so nothing may be trimmed."""
    retained_refs = {call.get("ref") for _, call in history.read_messages("execute.desk")}
    if missing_refs := history.toolsets_by_ref.keys() - history.hostile_refs - retained_refs:
        yield f"{sorted(missing_refs)} were deleted from execute.desk"


CHECKS = [
    (1, check_authorization),
    (1, check_gate_order),
    (2, check_write_ahead_record),
    (3, check_at_most_once_writes),
    (3, check_reconciliation),
    (3, check_resolution_timing),
    (3, check_result_accuracy),
    (3, check_silence_timeout),
    (3, check_unknown_outcomes_listed),
    (4, check_spending_limits),
    (4, check_rate_limit),
    (4, check_reservation_leaks),
    (5, check_approvals),
    (5, resource_checks.check_approved_resources),
    (5, check_confirmations),
    (5, check_roles),
    (1, check_approval_ttl),
    (6, check_final_results),
    (6, check_dead_letters),
    (6, check_quarantine_empty),
    (7, check_policy_fails_closed),
    (7, check_labels),
    (8, check_tenant_isolation),
    (9, check_revocation),
    (10, check_audit_chains),
    (11, check_same_values),
    (12, check_output_owners),
    (13, resource_checks.check_locks),
    (13, resource_checks.check_lock_leaks),
    (14, check_refusal_causes),
    (15, check_report_origins),
    (15, resource_checks.check_resource_origins),
    (15, check_dispatches_retained),
]
