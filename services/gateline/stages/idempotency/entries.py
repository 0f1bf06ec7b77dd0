"""The idempotency gate's state entries."""

from enum import StrEnum

from msgspec import Struct, field

from gateline.core.call_envelope import KeyReuse
from gateline.core.codes import Code
from gateline.core.grants import GrantClaims
from gateline.core.stage_field_types import Id, KeyedDigest, Ref, Time
from gateline.stages.common.decisions import GateContext
from gateline.stream.state import ExpiringEntry


class KeyState(StrEnum):
    FREE = "free"
    OPEN = "open"
    PARKED = "parked"
    DONE = "done"
    UNKNOWN = "unknown"


class Rejection(ExpiringEntry):
    """A call that an approver rejected."""

    id: Id
    owner: KeyedDigest | None = None
    context: KeyedDigest | None = None


class KeyEntry(Struct, omit_defaults=True, gc=False):
    """A key's holder and its outcome, the calls that wait for the key, and any rejected arguments."""

    state: KeyState = KeyState.FREE
    id: str = ""
    ref: Ref | None = None
    since: Time = 0
    fingerprint: KeyedDigest | None = None
    owner: KeyedDigest | None = None
    """None in an entry of format 1."""
    context: KeyedDigest | None = None
    action: KeyedDigest | None = None
    resend_key: str | None = field(default=None, name="resend")
    is_read: bool = field(default=False, name="read")
    approval_id: Id | None = None
    grant: GrantClaims | None = None
    """Only while the call is parked."""
    is_running: bool = field(default=False, name="running")
    code: Code | None = None
    output_key: str | None = field(default=None, name="output")
    finished: Time | None = None
    is_erased: bool = field(default=False, name="erased")
    labels: list[str] | None = None
    """The labels that the holder has added to its session."""
    joined_sessions: dict[str, Time] | None = None
    """By id, the expiry of each session that has joined the open holder."""
    locks: list[str] | None = None
    """The locks that the call holds or is queued for."""
    is_waiting: bool = False
    """The call was queued for the key, and the resource stage keeps it until its `Wakeup`."""
    queue: dict[str, KeyEntry] | None = None
    """The next holders by ref, in order."""
    rejections: dict[str, Rejection] | None = field(default=None, name="rejected")
    """By fingerprint."""
    latest_reuse: KeyReuse | None = None
    """In the entry of generation 0, once the key has expired."""


class StoredOutput(Struct, omit_defaults=True, gc=False):
    """What a retry gets."""

    output: str | None = None
    detail: str | None = None


class FailedAction(ExpiringEntry):
    """A deduplicated action that failed, and may have taken effect."""

    output_key: str | None = field(name="output")
    call: Id | None = None


def load_entry(key: str | None, context: GateContext) -> KeyEntry:
    return (key and context.state.load_value(f"key/{key}", KeyEntry)) or KeyEntry()


def save_entry(key: str | None, entry: KeyEntry, context: GateContext) -> None:
    context.state.put_value(f"key/{key}", entry if entry.ref or entry.rejections else None)


def load_output(output_key: str | None, context: GateContext) -> StoredOutput:
    return (output_key and context.state.load_value(output_key, StoredOutput)) or StoredOutput()
