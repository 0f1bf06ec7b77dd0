"""The records that answer proposals."""

from typing import Any, Literal, TypedDict

from gateline.core.codes import Code, Status
from gateline.core.field_types import FormatVersion, Id, KeyedDigest, Ref, Time


class JoinedCall(TypedDict):
    id: Id
    ref: Ref
    since: Time
    approved: bool


class ConfirmationRecord(TypedDict):
    request: str
    """JSON text: see request in payload.json. The answer names its SHA-256."""
    substitutions: list[tuple[list[str | int], Any]]
    """Each path and value that makes the effective arguments."""
    reasons: list[str]
    on_behalf_of: str
    approvers: int
    """How many approvers must approve the call after it is confirmed."""
    expires: Time


class _ResultHeader(TypedDict):
    v: FormatVersion
    id: Id
    ref: Ref
    status: Status
    final: bool
    """False while the call is parked: another record follows."""


class ResultDetails(TypedDict, total=False):
    code: Code
    message: str
    """Fixed for each code."""
    detail: str | None
    """Untrusted text."""
    output: Any
    """Untrusted. Absent if the tool did not run, or if its output was not kept."""
    approval_id: Id
    confirmation: ConfirmationRecord
    """Present while the call waits for the person for whom it was made."""
    replayed: Literal[True]
    of: Id | None
    """The call that is replayed."""
    of_ref: Ref
    """The ref of the call in `of`, whose id a harness may have used twice."""
    status_only: Literal[True]
    """The caller may learn the status of the call in `of`, but not its output, detail or request."""
    finished: Time
    """When the replayed call ended, in milliseconds since the epoch."""
    stale: Literal[True]
    """A resend that came over an hour after the call ended."""
    erased: Literal[True]
    """It replaces the earlier results with this `ref`, whose `output` and `detail` were erased."""
    acknowledgment: KeyedDigest
    """For a deduplicated call: what to acknowledge once the result is delivered."""
    follows: JoinedCall
    """An open call with the same key. Its result is this call's."""


class ResultRecord(_ResultHeader, ResultDetails):
    """A record on `results.TENANT`. Its key is `ID/REF`, or `ID` for a copy."""
