"""Tracks each call's state along the chain, and checks every `started` record against earlier records."""

import sqlite3
from typing import Any

import msgspec

from gateline.auditor.conduct.labels import LabelChecker
from gateline.auditor.conduct.locks import LockChecker
from gateline.auditor.conduct.meter_usage import MeterCharge, MeterUsageChecker
from gateline.auditor.conduct.rules import ConductViolation, RuleHistory
from gateline.auditor.conduct.sharing import IdempotencyKeyChecker, OwnerChecker
from gateline.auditor.report import Report, create_conduct_finding
from gateline.auditor.temporary_storage import DiskBackedDict
from gateline.core import ids, tokens
from gateline.core.call_envelope import Outcome
from gateline.core.catalog import SideEffect
from gateline.core.codes import Code
from gateline.core.policy import Effect
from gateline.core.pseudonyms import is_pseudonym
from gateline.core.verdicts import VerdictClaims, is_requester, read_verdict

Event = dict[str, Any]

_OUTCOMES = {outcome.value: outcome for outcome in Outcome}
"""A lookup here is several times faster than `Outcome(value)`."""


class _CallState(msgspec.Struct, gc=False):
    digest: str | None
    agent: str
    on_behalf_of: str | None
    grant_id: str
    requested_at: int | None = None
    """When the request for approval or resolution was opened."""
    answered_at: int | None = None
    """When the latest verdict or confirmation was recorded."""
    confirmed_digest: str | None = None
    attempt: int = 0
    is_write: bool = False
    key: str | None = None
    start_seq: int = 0
    is_outcome_unknown: bool = False
    locks: list[str] | None = None
    start_time: int = 0
    is_reconciling: bool = False
    not_done_time: int | None = None
    """The start plus `max_delivery_delay`."""
    charges: list[MeterCharge] = msgspec.field(default_factory=list)


class ConductChecker:
    def __init__(self, database: sqlite3.Connection, report: Report) -> None:
        self._report, self._rules = report, RuleHistory(database)
        self._open_calls = DiskBackedDict[_CallState](database, "open_calls")
        self._used_approvals = DiskBackedDict[bool](database, "used_approvals")
        self._meter_usage = MeterUsageChecker(database, self._rules)
        self._keys, self._owners = IdempotencyKeyChecker(database), OwnerChecker(database, self._rules.people)
        self._labels = LabelChecker(database)
        self._locks = LockChecker(database)
        self._start_checks = (
            self._check_locks,
            self._check_request,
            self._check_decision,
            self._check_key,
            self._check_grant,
        )

    def check_record(self, record: Event) -> None:
        """Add the findings for `record` to the report. May raise one of `MALFORMED_RECORD_ERRORS`."""
        record_type = record["type"]
        if "ref" not in record and record_type != "started":
            self._rules.apply_record(record)
            if record_type == "grant_issued":
                self._labels.add_grant(record)
            elif record_type == "recovered":
                self._apply_recovery(record)
            return
        self._rules.advance_time(record["time"])
        if "approver_pseudonym" in record:  # For an approver whom 0.1.0 added without one.
            self._rules.people.is_same_person(record["approver"], record["approver_pseudonym"])
        call = self._open_calls[ref := f"{record['ref']}"]
        if "of_ref" in record or record.get("key") or record_type == "parked":
            self._owners.add_record(record)
            if "of_ref" in record and record.get("decision", {}).get("effect") == Effect.DENY:
                explanation = "a call that the policy denied got an earlier call's output"
                self._add_finding(record, ConductViolation("other owner", explanation))
        try:
            self._labels.check_record(record)
        except ConductViolation as violation:
            self._add_finding(record, violation)
        try:
            match record_type:
                case "started" if call and call.attempt:
                    self._check_second_attempt(record, call)
                case "started":
                    call = call or _create_call_state(record)
                    if "loaded" in record:  # A changed resource gives an approved call a new request.
                        call.digest = record["payloads"].get("request", call.digest)
                    call.attempt, call.is_write = 1, record["side_effect"] == SideEffect.WRITE
                    call.start_time = record["time"]
                    self._open_calls.set_value(ref, call)
                    for check in self._start_checks:
                        try:
                            check(record, call)
                        except ConductViolation as violation:
                            self._add_finding(record, violation)
                case "finished" | "late" | "resolved" if not (call and call.attempt):
                    raise ConductViolation("no start", "it records the outcome of a call that is not running")
                case "finished" | "late" | "resolved" | "refused" if call:
                    self._apply_outcome(record, ref, call)
                case "verdict" | "confirmation" if call:
                    self._apply_answer(record, call)
                    self._open_calls.set_value(ref, call)
                case "parked":
                    call = call or _create_call_state(record)
                    call.digest = record["payloads"].get("request", call.digest)
                    call.requested_at = call.requested_at or record["time"]
                    self._open_calls.set_value(ref, call)
        except ConductViolation as violation:
            self._add_finding(record, violation)

    def run_final_checks(self) -> None:
        """Add the findings that need the whole chain to the report. Call it once, after the last record."""
        for checker in self._owners, self._keys:
            for finding in checker.iterate_findings():
                self._report.add_finding(finding)

    def _apply_recovery(self, record: Event) -> None:
        """The calls that it lists started in the gap, and a person may now resolve them."""
        self._keys.recovery_seq = self._keys.recovery_seq or record["seq"]
        for unknown in record["unknown"]:
            call = _CallState(unknown["digest"], unknown["agent"], unknown["on_behalf_of"], unknown["grant"])
            call.attempt, call.is_write, call.is_outcome_unknown = 1, True, True
            call.requested_at = record["time"]
            self._open_calls.set_value(f"{unknown['ref']}", call)

    def _add_finding(self, record: Event, violation: ConductViolation) -> None:
        self._report.add_finding(
            create_conduct_finding(record["seq"], record.get("call"), violation.fault, violation.explanation)
        )

    def _check_request(self, start: Event, call: _CallState) -> None:
        if start["digest"] != call.digest:
            raise ConductViolation(
                "other request", "it started with a request other than the one that is stored"
            )

    def _check_decision(self, start: Event, call: _CallState) -> None:
        if not ids.is_id(start["call"]):
            raise ValueError("the call id is not a UUIDv7")
        decision, policies = start.get("decision"), self._rules.iterate_values("policy", start)
        if not decision:
            if (
                start["side_effect"] != SideEffect.READ
                or start["key"]
                or "loaded" in start
                or call.requested_at
            ):
                raise ConductViolation(
                    "no decision", f"a {start['side_effect']} started with no policy decision"
                )
            if all(
                checked_reads is True or start["tool"] in (checked_reads or ())
                for _, checked_reads in policies
            ):
                raise ConductViolation(
                    "no decision", "a READ that the policy checks started with no decision"
                )
            return
        for version, _ in policies:
            if version and version == decision["policy"]:
                break
        else:
            raise ConductViolation("no decision", "it was decided by a policy that was not in force")
        if decision["effect"] == Effect.REQUIRE_APPROVAL:
            needs_confirmation = bool(decision.get("confirmation"))
            if needs_confirmation and call.confirmed_digest != start["digest"]:
                raise ConductViolation("not confirmed", "it started without its person's confirmation")
            self._check_approval(start, call, max(decision["approvers"], int(not needs_confirmation)))
        elif decision["effect"] != Effect.ALLOW:
            raise ConductViolation("no decision", "it started although the policy did not allow it")

    def _apply_answer(self, record: Event, call: _CallState) -> None:
        call.answered_at = record["time"]
        if record["type"] == "verdict":
            if verdict := self._verify_verdict(record["signature"], record["verdict"], call):
                self._rules.check_sign_in(record, verdict)
        else:
            call.confirmed_digest = None
            if not call.on_behalf_of or not self._rules.is_grant_of(
                record["confirming_grant"], call.agent, call.on_behalf_of
            ):
                raise ConductViolation(
                    "not confirmed", "it was answered under another agent's or person's grant"
                )
            if record["accepted"] is True:
                call.confirmed_digest = f"{record['digest']}"

    def _check_approval(self, start: Event, call: _CallState, required_count: int) -> None:
        role, since = start["decision"].get("role"), call.answered_at or call.requested_at or 0
        approvers = {
            verdict["approver"].lower()
            for token in start["signatures"]
            if (verdict := self._verify_verdict(token, "approve", call))
            and (not role or self._rules.has_held_role(verdict, f"{role}", since))
        }
        if len(approvers) < required_count:
            raise ConductViolation(
                "not approved", f"it started with {len(approvers)} of {required_count} valid approvals"
            )
        if self._used_approvals[approval_key := str(call.digest)]:
            raise ConductViolation("not approved", "it started on an approval that had been used already")
        self._used_approvals.set_value(approval_key, True)

    def _verify_verdict(self, token: str, decision: str, call: _CallState) -> VerdictClaims | None:
        """Return its claims if `token` is a valid `decision` verdict on `call`, else None."""
        try:
            signer = tokens.read_signer_id(token)
            if (
                call.requested_at is None
                or (approver := self._rules.find_approver(signer, call.requested_at)) is None
            ):
                return None
            verdict = read_verdict(token, {signer: approver})
        except tokens.TokenError:
            return None
        matches_request = verdict["digest"] == call.digest and verdict["decision"] == decision
        delegators = self._rules.list_delegators(call.grant_id)
        is_self_approval = is_requester(verdict["approver"], call.agent, call.on_behalf_of, delegators)
        if is_pseudonym(person := call.on_behalf_of):
            self._rules.is_grant_of(call.grant_id, call.agent, person)  # A grant of 0.1.0 binds its name.
            is_self_approval |= not self._rules.people.is_other_person(verdict["approver"], f"{person}")
        return verdict if matches_request and not is_self_approval else None

    def _check_key(self, start: Event, call: _CallState) -> None:
        if key := start["key"]:
            call.key, call.start_seq = f"{key}", start["seq"]
            self._keys.acquire_key(call.key, start)
            if "key_reuse" in start:
                self._keys.reuse_key(start)
        elif call.is_write:
            raise ConductViolation("started again", "a WRITE started with no idempotency key")

    def _check_locks(self, start: Event, call: _CallState) -> None:
        if "locks" in start:
            call.locks, call.start_seq = list(map(str, start["locks"])), start["seq"]
            self._locks.acquire_locks(start)

    def _check_grant(self, start: Event, call: _CallState) -> None:
        call.charges = self._meter_usage.compute_charges(
            start, self._rules.verify_grant(start, was_parked=call.requested_at is not None)
        )
        self._meter_usage.reserve_charges(call.charges, start["reserved"], start["time"])

    def _check_second_attempt(self, start: Event, call: _CallState) -> None:
        """After a crash, a READ or PROPOSE may be retried once, reusing its first decision and charges."""
        call.attempt += 1
        if (
            call.is_write
            or start["side_effect"] == SideEffect.WRITE
            or not call.attempt == start["attempt"] == 2
        ):
            raise ConductViolation("started again", "the call had started already")
        self._check_request(start, call)
        self._rules.verify_grant(start, was_parked=call.requested_at is not None)

    def _apply_outcome(self, record: Event, ref: str, call: _CallState) -> None:
        record_type = record["type"]
        outcome = Outcome.NOT_DONE if record_type == "refused" else _OUTCOMES[record["outcome"]]
        if record_type == "resolved":
            if not (verdict := self._verify_verdict(record["signature"], outcome, call)):
                raise ConductViolation(
                    "not approved", "an unknown outcome was resolved with no valid signature"
                )
            self._rules.check_sign_in(record, verdict)
        if call.is_outcome_unknown != (record_type in ("late", "resolved")) or (
            call.is_write and (record_type == "refused" or outcome == Outcome.FAILED)
        ):
            raise ConductViolation(
                "wrong ending", f"the call cannot be {record_type} in this way at this point"
            )
        if outcome == Outcome.UNKNOWN:
            if not call.is_outcome_unknown:
                call.is_outcome_unknown, call.requested_at = True, record["time"]
                call.is_reconciling = "reconciling" in record
                if "max_delivery_delay" in record:
                    call.not_done_time = call.start_time + record["max_delivery_delay"]
            return
        if record_type == "late" and (
            "reconciler_asked" in record or record["code"] == Code.OUTCOME_NOT_DONE
        ):
            _check_reconciler_answer(record, call)
        self._open_calls.set_value(ref, None)
        if call.locks:
            self._locks.release_locks(call.locks, call.start_seq, record["time"])
        if call.key and outcome == Outcome.DONE:
            self._keys.finish_key(call.key, record)
        elif call.key:
            self._keys.release_key(call.key, call.start_seq)
        if outcome == Outcome.NOT_DONE:
            self._meter_usage.refund_charges(
                call.charges, record["time"], function_ran="function_ran" in record
            )
        else:
            self._meter_usage.settle_charges(call.charges, record["time"])


def _check_reconciler_answer(record: Event, call: _CallState) -> None:
    if not call.is_reconciling or "reconciler_asked" not in record:
        raise ConductViolation("wrong ending", "it was reconciled, although no reconciler was asked")
    if record["outcome"] == Outcome.NOT_DONE and (
        call.not_done_time is None or record["reconciler_asked"] < call.not_done_time
    ):
        raise ConductViolation("wrong ending", "it was reconciled as not done while its request could arrive")


def _create_call_state(record: Event) -> _CallState:
    return _CallState(
        record["payloads"].get("request"), record["agent"], record["on_behalf_of"], record["grant"]
    )
