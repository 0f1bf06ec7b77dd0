"""Filters chain records by their fields, their calls and their text."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from enum import StrEnum
from typing import Any, Self
from zoneinfo import ZoneInfo

from gateline.core import times
from gateline.core.approver_requests import is_approval_request, is_outcome_request
from gateline.core.call_envelope import Outcome
from gateline.core.codes import Code, Status
from gateline.core.console_links import UNVERIFIED
from gateline.core.durations import parse_duration
from gateline.core.errors import ConfigError
from gateline.core.pseudonyms import is_pseudonym
from gateline.core.refusals import get_refusing_gate
from gateline.core.search_text import parse_query

TimeBound = datetime | date | str
"""A time, a date, "today", or a duration such as "24h" for that long ago."""

_MAX_DATETIME_MS = times.from_text("9999-12-31T23:59:59.999Z")
TERMINAL_RECORD_TYPES = ("refused", "replayed", "finished", "late", "resolved")
_OPEN_STATUSES = (Status.PENDING, Status.APPROVAL_REQUIRED)
_OUTCOMES = {outcome.lower() for outcome in (*Status, *Outcome, *Code)}
_STATUS_OF_CODE = {code.value: code.status for code in Code}


class CallState(StrEnum):
    """Every call is in exactly one of these."""

    PARKED = "parked"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    UNKNOWN = "unknown"
    REFUSED = "refused"
    REPLAYED = "replayed"


def get_record_status(record: dict[str, Any]) -> Status | None:
    """The call's status after `record`, or None if `record` does not determine it."""
    record_type = record.get("type")
    if record_type not in TERMINAL_RECORD_TYPES:
        return Status.APPROVAL_REQUIRED if record_type == "parked" else None
    if record.get("status") in _OPEN_STATUSES:  # A replay of a call that has not ended.
        return Status(record["status"])
    if code := record.get("code"):
        return _STATUS_OF_CODE.get(str(code), Status.ERROR)
    return Status.ERROR if record.get("outcome") == Outcome.NOT_DONE else Status.OK


def is_approver_record(record: dict[str, Any]) -> bool:
    """Whether `record` opens a request for approvers, or holds an approver's verdict."""
    return (
        record.get("type") in ("verdict", "resolved")
        or is_approval_request(record)
        or is_outcome_request(record)
    )


def is_change_record(record: dict[str, Any]) -> bool:
    return "ref" not in record and record.get("type") != "grant_issued"


@dataclass(frozen=True)
class Selection:
    """A record must meet every condition that is set."""

    since: TimeBound | None = None
    until: TimeBound | None = None
    """A time is exclusive. A date includes its whole day."""
    agent: str | None = None
    tool: str | None = None
    outcome: str | None = None
    """A status (`DENIED`), a code (`policy_denied`) or a recorded outcome (`not_done`)."""
    type: str | None = None
    call: str | None = None
    put_to_approvers: bool = False
    """Only records that put a call or an unknown outcome to approvers, or hold an approver's decision."""
    person: str | None = None
    """The name or pseudonym of the person on whose behalf the agent acts."""
    approver: str | None = None
    gate: str | None = None
    code: str | None = None
    text: str | None = None
    """A substring of any value in the call's records or content, ignoring case."""
    state: str | None = None
    """The call's current `CallState`."""
    passed: str | None = None
    """A gate that the call has passed."""
    meter: str | None = None
    """A meter on which the call's cost is charged."""
    tz: str | None = None
    """The IANA time zone of dates and of times without an offset. The default is UTC."""
    changes: bool = False
    """Only operators' actions, except issuing a grant."""
    seq: int | None = None

    @property
    def needs_index(self) -> bool:
        """Whether a condition depends on more than the record itself."""
        return bool(parse_query(self.text) or self.state or self.passed or self.meter)

    def resolve_times(self, now: int) -> Self:
        """A copy whose `since` and `until` are UTC times or None. Durations count back from `now`."""
        since, until = _parse_time_range(self, now)
        return replace(
            self,
            since=None if since is None else times.to_datetime(since),
            until=None if until is None else times.to_datetime(until),
        )


class RecordMatcher:
    """A predicate on records: a `Selection` with its relative times resolved against `now`."""

    def __init__(self, selection: Selection | None, now: int) -> None:
        self.selection = criteria = selection or Selection()
        self.text = parse_query(criteria.text)
        self.before: int | None = None
        """The index id below which calls are counted."""
        self.excludes_unconfirmed = False
        """Whether figures omit the parked calls that have not been put to approvers."""
        self.seqs: set[int] | None = None
        """If set, it replaces the other conditions: the `seq` of each record that the index matched."""
        self.since, self.until = _parse_time_range(criteria, now)
        self._outcome = criteria.outcome and criteria.outcome.lower()
        self._fields = {
            name: None if value == UNVERIFIED else value
            for name in ("agent", "tool", "type", "call", "code", "seq")
            if (value := getattr(criteria, name))
        }
        self.needs_names = bool(criteria.person) and not is_pseudonym(criteria.person)
        """Whether records match only once their pseudonyms are resolved."""
        people = {"on_behalf_of": criteria.person, "approver": criteria.approver}
        self._people = {field: name.lower() for field, name in people.items() if name}
        self._put_to_approvers = criteria.put_to_approvers
        self.matches_all = not any(value for name, value in vars(criteria).items() if name != "tz")
        if criteria.state and criteria.state not in CallState:
            raise ConfigError(f"`state` is {criteria.state!r}; it must be one of {', '.join(CallState)}")
        if self._outcome and self._outcome not in _OUTCOMES:
            raise ConfigError(
                f"{criteria.outcome!r} is not an outcome: use OK, DENIED, APPROVAL_REQUIRED, ERROR, UNKNOWN, "
                "or a code such as policy_denied"
            )

    def __call__(self, record: dict[str, Any]) -> bool:
        if self.seqs is not None:
            return record["seq"] in self.seqs
        if any(str(record.get(field) or "").lower() != name for field, name in self._people.items()):
            return False
        if self.selection.gate and get_refusing_gate(record) != self.selection.gate:
            return False
        if any(record.get(name) != expected for name, expected in self._fields.items()):
            return False
        if self.selection.changes and not is_change_record(record):
            return False
        if self._put_to_approvers and not is_approver_record(record):
            return False
        if self.since is not None and record["time"] < self.since:
            return False
        if self.until is not None and record["time"] >= self.until:
            return False
        if not self._outcome:
            return True
        outcomes = get_record_status(record), record.get("code"), record.get("outcome"), record.get("type")
        return self._outcome in [str(outcome).lower() for outcome in outcomes]


def _parse_time_range(selection: Selection, now: int) -> tuple[int | None, int | None]:
    try:
        zone = ZoneInfo(selection.tz) if selection.tz else UTC
    except LookupError, ValueError, OSError:
        raise ConfigError(f"`tz` is {selection.tz!r}; use an IANA name such as Europe/London") from None
    since, until = _parse_time(selection.since, now, zone, 0), _parse_time(selection.until, now, zone, 1)
    if since is not None and until is not None:
        # A date ends with its last millisecond, so the next day's midnight is already after it.
        end_time = until - (until != _parse_time(selection.until, now, zone, 0))
        if since > end_time:
            raise ConfigError(
                f"`since` ({times.to_text(since)}) is after `until` ({times.to_text(end_time)})"
            )
    return since, until


def _parse_time(value: TimeBound | None, now: int, zone: tzinfo, added_day_count: int) -> int | None:
    """A date is converted to the midnight in `zone` that is `added_day_count` days after its start."""
    if not value:
        return None
    if value == "today":
        value = times.to_datetime(now).astimezone(zone).date()
    elif isinstance(value, str):
        value = _parse_iso_text(value.strip()) or value
    if isinstance(value, datetime):
        timestamp = times.from_text(value.replace(tzinfo=value.tzinfo or zone).isoformat())
    elif value == date.max and added_day_count:
        timestamp = _MAX_DATETIME_MS
    elif isinstance(value, date):
        midnight = datetime.combine(value + timedelta(added_day_count), time(), zone)
        timestamp = times.from_text(midnight.isoformat())
    else:
        try:
            timestamp = now - round(parse_duration(value) * 1000)
        except ConfigError:
            raise ConfigError(
                f"{value!r} is not a time: write 2027-01-31, 2027-01-31T09:00Z, today, or 24h for a day ago"
            ) from None
    return min(max(timestamp, 0), _MAX_DATETIME_MS)


def _parse_iso_text(text: str) -> date | None:
    for parse in (date.fromisoformat, datetime.fromisoformat):
        with suppress(ValueError):
            return parse(text)
    return None
