"""Converts a call's lost records to the messages that restore its effects on the stages' state."""

from collections.abc import Iterator

from gateline.core import meters, payloads
from gateline.core.call_digests import compute_fingerprint, format_resend_key
from gateline.core.call_envelope import CallEnvelope, Charge, KeyReuse, Message, Outcome
from gateline.core.caps import format_counter_name
from gateline.core.catalog import SideEffect
from gateline.core.codes import Code
from gateline.core.grants import GrantClaims
from gateline.core.messages import (
    ActionRejection,
    LabelUpdate,
    RecoveredKey,
    RecoveredOutcome,
    RecoveredSpending,
    RejectedCaller,
)
from gateline.core.operator_events import UnknownCall
from gateline.core.sessions import compute_session_expiry
from gateline.runtime.backup.lost_records import Event, LostCall, LostRecords
from gateline.stream.state import make_expiry_key

_OUTCOME_RECORD_TYPES = ("finished", "late", "resolved")


def find_outcome(call: LostCall) -> RecoveredOutcome | None:
    """Return how the call ended, or None if it neither started nor was refused."""
    outcome, code = None, None
    for event in call.events:
        if event["type"] == "started":
            outcome, code = Outcome.UNKNOWN, Code.OUTCOME_UNKNOWN
        elif event["type"] == "refused":
            outcome, code = Outcome.NOT_DONE, Code(event["code"])
        elif event["type"] in _OUTCOME_RECORD_TYPES:
            outcome = Outcome(event["outcome"])
            default_code = Code.OUTCOME_NOT_DONE if outcome is Outcome.NOT_DONE else None
            code = Code(event["code"]) if event.get("code") else default_code
    first_event = call.events[0]
    return RecoveredOutcome(first_event["ref"], first_event["call"], outcome, code) if outcome else None


class CallConverter:
    def __init__(self, records: LostRecords, tenant: str, partition: int, secret: bytes, now: int) -> None:
        """`secret` is the tenant's digest secret."""
        self._records, self._tenant, self._partition = records, tenant, partition
        self._secret, self._now = secret, now
        self.unknown_calls: list[UnknownCall] = []
        """The converted WRITEs that a person must resolve."""

    def iterate_messages(self, call: LostCall) -> Iterator[tuple[str, Message]]:
        """Yield each message with the name of its stage. Delivering one twice changes nothing."""
        for event in call.events:
            if (rejection := event.get("rejection")) and rejection["until"] > self._now:
                caller = RejectedCaller(event["call"], rejection["owner"], rejection["context"])
                fields = rejection["until"], caller, rejection["key"], rejection["fingerprint"]
                yield "idempotency", ActionRejection(rejection["action"], *fields)
        # Only a named session outlives its grant.
        labels = sorted({label for event in call.events for label in event.get("labels", ())})
        if labels and (grant := self._records.find_grant(call.events[0]["grant"])) and "session" in grant:
            until = compute_session_expiry(grant["expires"], is_named=True)
            yield "idempotency", LabelUpdate(self._tenant, grant["session"], until, labels)
        start = next((event for event in call.events if event["type"] == "started"), None)
        if start and not call.has_kept_start and (ending := find_outcome(call)):
            if spending := self._convert_spending(start, call.events[-1], ending.outcome):
                yield "budget", spending
            if key := self._convert_key(start, call.events[-1], ending):
                yield "idempotency", key

    def _convert_spending(self, start: Event, end: Event, outcome: Outcome) -> RecoveredSpending | None:
        """A call whose outcome is unknown is charged."""
        amounts, last_expiry = [], 0
        for charge in start["charges"]:
            is_counted = charge["meter"] == "calls" and end.get("function_ran")
            if outcome is Outcome.NOT_DONE and not is_counted:
                continue
            key = meters.format_meter_key(
                charge["scope"], self._tenant, format_counter_name(charge["meter"], charge), charge["account"]
            )
            # From the start, so that an export which ends later gives the same `until`.
            expiry_time = meters.compute_expiry_time(start["time"], charge["per"], charge["tz"])
            if charge["scope"] == "grant":
                key = make_expiry_key(until := self._get_budget_expiry(charge), key)
            else:
                until = expiry_time or 0
            last_expiry = max(last_expiry, until)
            if until > self._now:
                amounts.append((key, charge["amount"], expiry_time))
        if not amounts:
            return None
        return RecoveredSpending(self._tenant, start["ref"], start["call"], last_expiry, amounts)

    def _get_budget_expiry(self, charge: Charge) -> int:
        """A parked call still spends its grant's budget, and a person's new grant that of its period."""
        if "/" in charge["account"]:
            return int(charge["account"].rpartition("-")[2])
        grant = self._records.find_grant(charge["account"])
        return grant["expires"] + grant.get("approval_ttl", 0) if grant else 0

    def _convert_key(self, start: Event, end: Event, ending: RecoveredOutcome) -> RecoveredKey | None:
        is_unknown = ending.outcome is Outcome.UNKNOWN and start["side_effect"] == SideEffect.WRITE
        is_done = ending.outcome is Outcome.DONE and start["side_effect"] != SideEffect.READ
        if not start["key"] or not (is_unknown or is_done):
            return None
        reuse = KeyReuse(**start["key_reuse"]) if "key_reuse" in start else None
        key = RecoveredKey(start["key"], start["call"], start["ref"], start["time"], key_reuse=reuse)
        if resend_digest := start.get("resend"):
            key.resend_key = format_resend_key(self._tenant, resend_digest)
        if request := self._records.find_request(start):
            first_key = reuse.first_key if reuse else key.key
            key.fingerprint = compute_fingerprint(self._secret, first_key, request["arguments"])
        if is_unknown:
            key.unknown_call = self._build_envelope(start)
        else:
            key.code, key.finished = ending.code, end["time"]
        return key

    def _build_envelope(self, start: Event) -> CallEnvelope:
        """Its request has no arguments: the chain has no record by which an erasure could find them."""
        content = {"tool": start["tool"], "arguments": {}, "context": {"mode": start["mode"]}}
        request = payloads.serialize_with_salt(
            content | {"untrusted_rationale": None, "idempotency_key": None}
        )
        person, digest = start["on_behalf_of"], payloads.compute_digest(request)
        grant = GrantClaims(
            id=start["grant"],
            signer="",
            tenant=self._tenant,
            agent=start["agent"],
            on_behalf_of=person,
            pseudonym=person or "",
            capabilities=[],
            ceiling=SideEffect.WRITE,
            budget={},
            expires=0,
            epoch=0,
        )
        self.unknown_calls.append(
            UnknownCall(
                call=start["call"],
                ref=start["ref"],
                digest=digest,
                agent=start["agent"],
                on_behalf_of=person,
                grant=start["grant"],
            )
        )
        return CallEnvelope(
            start["call"],
            start["ref"],
            self._tenant,
            self._partition,
            start["time"],
            grant=grant,
            tool=start["tool"],
            mode=start["mode"],
            request=request.decode(),
            side_effect=SideEffect.WRITE,
            key=start["key"],
            digest=digest,
            locks=start.get("locks"),
            holds_key=True,
            is_request_stored=True,
        )
