"""One call's history: its records, their content, and the result of each gate."""

import asyncio
from typing import Any

from gateline.auditor.exports import get_payload_keys
from gateline.auditor.payload_store import parse_payload
from gateline.auditor.report import MALFORMED_RECORD_ERRORS, CorruptRecordError
from gateline.auditor.selection import get_record_status
from gateline.auditor.topics import TenantTopics, parse_intact_record
from gateline.core import ids, times
from gateline.core.call_envelope import Outcome
from gateline.core.codes import Code, Status
from gateline.core.errors import NotFoundError
from gateline.core.policy import describe_requirements
from gateline.core.refusals import attribute_refusal
from gateline.stream.index import get_id_interval
from gateline.stream.topology import load_topology

Event = dict[str, Any]

_MAX_CHAIN_LAG_MS = 3000
"""How long after its id's timestamp a call may still be missing from the chain."""
_UNSETTLED_STATUSES = (Status.PENDING, Status.APPROVAL_REQUIRED, Status.UNKNOWN)
_PERMANENT_GATES = ("grant", "tenant", "capability", "schema", "budget", "idempotency")
"""Every version has these. Any other gate may have been added after the call, so its pass is not inferred."""
_UNRECORDED_STEP = ("not recorded", "only this gate's refusals are recorded")
_SKIP_NOTES = {"policy": "this READ is not checked", "approval": "no approval was needed"}


async def read_call_history(topics: TenantTopics, call_id: str, *, content: bool) -> dict[str, Any]:
    related_records = await _wait_for_related_records(topics, call_id)
    events = await topics.create_name_resolver().resolve_records(
        [record for record in related_records if record.get("call") == call_id]
    )
    payload_by_key = await _read_payloads(topics, call_id) if content else {}
    erasure_seq = max((record["seq"] for record in related_records if record["type"] == "erased"), default=0)
    try:
        if content:
            events = [e | {"content": _get_event_content(e, payload_by_key, erasure_seq)} for e in events]
        # A harness can reuse an id. The first proposal defines the call; later ones appear only in `events`.
        call_events = [event for event in events if event["ref"] == events[0]["ref"]]
        status, code = _get_status(call_events)
        last_event = call_events[-1]
        if last_event.get("of") and status in _UNSETTLED_STATUSES:
            status, code = await _read_original_status(topics, last_event) or (status, code)
        return {
            "call": call_id,
            **{
                name: call_events[0][name]
                for name in ("tenant", "agent", "on_behalf_of", "grant", "tool", "trace")
            },
            "time": times.to_text(call_events[0]["time"]),
            "status": status,
            "code": code,
            "path": _build_gate_path(call_events),
            "events": events,
            "retries": [
                record["call"] for record in related_records if record.get("of") == call_id != record["call"]
            ],
            "erased": erasure_seq or None,
        }
    except MALFORMED_RECORD_ERRORS:
        raise CorruptRecordError("a record of this call is malformed: run `gateline audit verify`") from None


def _get_status(events: list[Event]) -> tuple[Status, str | None]:
    """The status and code after the last of one call's `events`."""
    for event in reversed(events):
        if event["type"] == "started":
            break
        if status := get_record_status(event):
            is_not_done = event["type"] == "resolved" and event["outcome"] == Outcome.NOT_DONE
            return status, Code.OUTCOME_NOT_DONE if is_not_done else event.get("code")
    return Status.PENDING, None


async def _read_original_status(topics: TenantTopics, retry: Event) -> tuple[Status, str | None] | None:
    """The latest status and code of the call that `retry` joined or replayed, if it has a record yet."""
    events = [
        record
        for record in await _read_related_records(topics, retry["of"])
        if record.get("call") == retry["of"]
    ]
    if not events:
        return None
    ref = retry.get("of_ref", events[0]["ref"])
    return _get_status([event for event in events if event["ref"] == ref])


async def _wait_for_related_records(topics: TenantTopics, call_id: str) -> list[Event]:
    """Return every record that contains `call_id`, polling while the chain may still be lagging."""
    created_at, log = ids.get_timestamp(call_id), topics.log
    deadline = log.get_monotonic_ms() + _MAX_CHAIN_LAG_MS
    while True:
        related_records = await _read_related_records(topics, call_id)
        if any(record.get("call") == call_id for record in related_records):
            return related_records
        if log.get_time_ms() > created_at + _MAX_CHAIN_LAG_MS or log.get_monotonic_ms() > deadline:
            raise NotFoundError(
                f"the chain of tenant {topics.tenant!r} has no call {call_id}."
                " A repeated refusal at the grant gate is only counted, in an earlier call's record"
            )
        await asyncio.sleep(0.1)


async def _read_related_records(topics: TenantTopics, call_id: str) -> list[Event]:
    return [
        parse_intact_record(record.value)
        async for batch in topics.chain_index.read_records([get_id_interval(call_id)])
        for record in batch
        if call_id.encode() in (record.value or b"")
    ]


async def _read_payloads(topics: TenantTopics, call_id: str) -> dict[bytes, bytes | None]:
    return {
        record.key: record.value
        async for batch in topics.payload_index.read_records([get_id_interval(call_id)])
        for record in batch
        if record.key and record.key.startswith(call_id.encode())
    }


def _get_event_content(
    event: Event, payload_by_key: dict[bytes, bytes | None], erasure_seq: int
) -> dict[str, Any]:
    """Map each payload's name to its content, or to `erased`, `missing` or `edited`."""
    return {
        name: "erased"
        if erasure_seq > event["seq"]
        else parse_payload(key, payload_by_key.get(key))
        or ("missing" if payload_by_key.get(key) is None else "edited")
        for name, key in get_payload_keys(event).items()
    }


def list_gates() -> list[str]:
    """The stages that every call passes, in order."""
    gate_names = ["grant"]
    while next_stage := load_topology().stages[gate_names[-1]].next:
        gate_names.append(next_stage)
    return gate_names


def list_stops() -> list[str]:
    """The stages at which a call can end or wait, in order."""
    *gate_names, executor = list_gates()
    return [*gate_names, "approval", executor]


def _build_gate_path(events: list[Event]) -> list[dict[str, Any]]:
    """A call reaches a gate only by passing all earlier ones, so gates with no record are inferred."""
    stages, gate_names = load_topology().stages, list_stops()
    steps: dict[str, tuple[str, str]] = {}
    for event in events:
        steps |= _get_event_steps(event, steps)
    if "resource" in steps:
        gate_names.insert(gate_names.index("idempotency") + 1, "resource")
    last_gate_index = max(map(gate_names.index, steps))
    for gate in gate_names[:last_gate_index]:
        inferred_step = ("passed", stages[gate].decides) if gate in _PERMANENT_GATES else _UNRECORDED_STEP
        steps.setdefault(gate, ("skipped", _SKIP_NOTES[gate]) if gate in _SKIP_NOTES else inferred_step)
    path = [(gate, *steps.get(gate, ("not reached", ""))) for gate in gate_names]
    return [{"gate": gate, "result": result, "note": note} for gate, result, note in path]


def _get_event_steps(event: Event, previous_steps: dict[str, tuple[str, str]]) -> dict[str, tuple[str, str]]:
    steps = {}
    if isinstance(request := event.get("content", {}).get("request"), dict) and "resource" in request:
        steps["resource"] = "passed", "loaded"
    if decision := event.get("decision"):
        steps["policy"] = "passed", f"{decision['effect']} by policy {decision['policy'][:12]}"
    code = event.get("code")
    message = f"{code}: {Code(code).message}" if code in list(Code) else code or ""
    match event["type"]:
        case "refused":
            gate = attribute_refusal(event["gate"], code)
            if "count" in event:
                message += f" The record counts {event['count']} identical refusals."
            steps[gate] = "refused", "; ".join(filter(None, [message, steps.get(gate, ("", ""))[1]]))
        case "joined" | "replayed":
            steps["idempotency"] = event["type"], f"a retry of {event['of'] or 'a rejected call'}"
        case "parked":
            decision = event["decision"]
            needed = describe_requirements(
                decision["approvers"], decision.get("role"), decision.get("confirmation", False)
            )
            verb = " to approve" if decision["approvers"] else ""
            steps["approval"] = "waiting", f"needs {needed}{verb} by {times.to_text(event['expires'])}"
        case "confirmation":
            answer = "confirmed" if event["accepted"] else "declined"
            steps["approval"] = (
                "waiting",
                f"{previous_steps['approval'][1]}; {event['on_behalf_of']}: {answer}",
            )
        case "verdict":
            steps["approval"] = (
                "waiting",
                f"{previous_steps['approval'][1]}; {event['approver']}: {event['verdict']}",
            )
        case "started":
            cost = ", ".join(f"{amount} {meter}" for meter, amount in event["cost"].items())
            steps["budget"] = "passed", f"reserved {cost}"
            notes = [f"locked {lock.partition('/')[0]}" for lock in event.get("locks", ())]
            notes += [f"loaded at {times.to_text(event['loaded'])}"] if "loaded" in event else []
            if notes:
                steps["resource"] = "passed", ", ".join(dict.fromkeys(notes))
            steps["executor"] = "running", f"attempt {event['attempt']}"
            if reuse := event.get("key_reuse"):
                steps["idempotency"] = "passed", f"the key had expired; generation {reuse['generation']}"
        case "finished" if "reconciling" in event:
            steps["executor"] = event["outcome"], "the tool's reconciler is being asked"
        case "reconciliation" if previous_steps["executor"][0] == Outcome.UNKNOWN:
            suffix = "; a person was asked" if "escalated" in event else ""
            note = f"the reconciler's answer at attempt {event['attempt']}: {event['answer']}{suffix}"
            steps["executor"] = Outcome.UNKNOWN, note
        case "late" if "reconciler_asked" in event:
            steps["executor"] = event["outcome"], "the outcome was unknown; reported by the tool's reconciler"
        case "finished":
            steps["executor"] = event["outcome"], message or "the tool returned"
        case "postscript":
            result, note = previous_steps["executor"]
            source = "reconciler's answer" if "reconciler_asked" in event else "tool's own outcome"
            suffix = ", which contradicts that" if "contradicts" in event else ""
            steps["executor"] = result, f"{note}; afterwards the {source} was {event['outcome']}{suffix}"
        case "late":
            steps["executor"] = event["outcome"], message or "the tool returned after its time-out"
        case "resolved":
            steps["executor"] = event["outcome"], f"the outcome was unknown; resolved by {event['approver']}"
    has_left_approval = event["type"] in ("started", "refused") and "approval" in previous_steps
    if has_left_approval and "approval" not in steps:
        steps["approval"] = "passed", previous_steps["approval"][1]
    return steps
