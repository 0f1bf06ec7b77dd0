"""Checks that labels reached every session that could read a call's text, and that the policy read them."""

import sqlite3
from typing import Any

import msgspec

from gateline.auditor.conduct.rules import ConductViolation
from gateline.auditor.temporary_storage import DiskBackedDict
from gateline.core import ids
from gateline.core.sessions import compute_session_expiry, merge_labels
from gateline.stream.clock import MAX_SKEW

_BROKER_SKEW_MS = 2000
_TEXT_RECORD_TYPES = frozenset({"finished", "late", "refused", "parked", "replayed", "joined"})


class _Session(msgspec.Struct, gc=False):
    until: int = 0
    """Only a named session can be continued after it has expired."""
    label_times: dict[str, int] = msgspec.field(default_factory=dict)
    """By label, the time after which every new call must have it."""


class _LabelledCall(msgspec.Struct, gc=False):
    labels: list[str] = msgspec.field(default_factory=list)
    session_ids: list[str] = msgspec.field(default_factory=list)
    """The sessions that read its text: its own, and those of the calls that joined it."""


class LabelChecker:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._session_ids = DiskBackedDict[str](database, "session_ids")
        """By grant, if it names a session."""
        self._sessions = DiskBackedDict[_Session](database, "sessions")
        self._calls = DiskBackedDict[_LabelledCall](database, "labelled_calls")
        self._first_decisions = DiskBackedDict[list[str]](database, "first_decisions")
        """By ref, the session's labels as the policy read them for a parked call."""
        self._has_labels = False
        """Until it is True, most records need no lookup."""

    def add_grant(self, record: dict[str, Any]) -> None:
        if "parent" in record and "session" not in record:
            self._session_ids.set_value(
                f"{record['grant']}", self._get_session_id({"grant": record["parent"]})
            )
        elif session_id := record.get("session"):
            self._session_ids.set_value(f"{record['grant']}", f"{session_id}")
            session = self._sessions[f"{session_id}"]
            if session is None or record["time"] >= session.until - MAX_SKEW:
                session = _Session()
            session.until = max(session.until, compute_session_expiry(record["expires"], is_named=True))
            self._sessions.set_value(f"{session_id}", session)

    def check_record(self, record: dict[str, Any]) -> None:
        """Raises `ConductViolation`."""
        record_type = record["type"]
        self._has_labels = self._has_labels or "labels" in record
        if not (self._has_labels or record_type in ("joined", "parked")):
            return
        try:
            if record_type in ("started", "parked") and "decision" in record:
                self._check_decision(record)
            elif record_type == "replayed" and (original := self._calls[f"{record.get('of_ref')}"]):
                _require_labels(original.labels, record.get("labels", ()), "it got an earlier call's text")
        finally:
            self._apply_record(record)

    def _check_decision(self, record: dict[str, Any]) -> None:
        ref, decision = f"{record['ref']}", record["decision"]
        session_labels = decision.get("session_labels", [])
        if (required_labels := self._first_decisions[ref]) is None:
            # The labels were read after the reservation, which only a `started` record has.
            earliest_time = (
                record.get("reserved") or ids.get_timestamp(record["call"]) - ids.MAX_CLOCK_LEAD_MS
            )
            session = self._sessions[self._get_session_id(record)] or _Session()
            required_labels = [label for label, time in session.label_times.items() if time < earliest_time]
        if record["type"] == "parked":
            self._first_decisions.set_value(ref, session_labels)
        _require_labels(required_labels, session_labels, "the policy decided it")
        _require_labels(decision.get("labels", ()), record.get("labels", ()), "its decision was applied")

    def _apply_record(self, record: dict[str, Any]) -> None:
        record_type, labels = record["type"], record.get("labels")
        ref = f"{record.get('of_ref' if record_type == 'joined' else 'ref')}"
        call = self._calls[ref]
        if record_type == "replayed":
            call = _LabelledCall(labels, [self._get_session_id(record)]) if labels else None
        elif labels or (record_type == "joined" and "of_ref" in record):
            call = call or _LabelledCall()
            call.session_ids = sorted({*call.session_ids, self._get_session_id(record)})
            if record_type != "joined":
                call.labels = merge_labels(call.labels, labels)
            self._calls.set_value(ref, call)
        if call and record_type in _TEXT_RECORD_TYPES:
            # The policy gate dates a refusal before it commits the labels. Other records follow that commit.
            time = record["time"] + (MAX_SKEW if record_type in ("refused", "joined") else _BROKER_SKEW_MS)
            for session_id in call.session_ids:
                self._add_labels(session_id, call.labels, time)

    def _add_labels(self, session_id: str, labels: list[str], time: int) -> None:
        session = self._sessions[session_id] or _Session()
        for label in labels:
            session.label_times[label] = min(time, session.label_times.get(label, time))
        self._sessions.set_value(session_id, session)

    def _get_session_id(self, record: dict[str, Any]) -> str:
        return self._session_ids[grant_id := f"{record['grant']}"] or grant_id


def _require_labels(required_labels: Any, labels: Any, action: str) -> None:
    if missing_labels := sorted({*required_labels} - {*labels}):
        raise ConductViolation("labels missing", f"{action} without the labels {', '.join(missing_labels)}")
