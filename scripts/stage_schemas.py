"""The types of the stages' messages, events and state, in the forms that `build_schema` takes."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, defstruct

from gateline.core.call_envelope import KeyReuse, Message
from gateline.core.call_events import CallEvent
from gateline.core.messages import FunctionCall, FunctionResult, ToolFinished
from gateline.core.operator_events import OperatorEvent
from gateline.core.stage_field_types import KeyedDigest, NonNegativeInt, Sha256
from gateline.stages.approval.inbox import InboxRequest
from gateline.stages.budget import MeterEntry, Reservation
from gateline.stages.common.backlog import TenantMessage
from gateline.stages.common.refusal_aggregation import RefusalWindow
from gateline.stages.erasure.job import ErasureJob
from gateline.stages.erasure.selector_index import IndexBlock, IndexCursor
from gateline.stages.executor.stage import StartedCall
from gateline.stages.grant import ReferencedGrant
from gateline.stages.idempotency.entries import FailedAction, KeyEntry, Rejection, StoredOutput
from gateline.stages.idempotency.locks import LockEntry
from gateline.stages.idempotency.sessions import SessionEntry
from gateline.stages.idempotency.slow_reads import FinishedRead, Reader
from gateline.stages.issuer.sign_in_sessions import SignInSession
from gateline.stages.oauth.access_tokens import StoredPermit
from gateline.stages.oauth.store import Connection, PendingConsent, PendingRevocation
from gateline.stages.resource import PendingCall
from gateline.stages.settlement.reconciliation import Reconciliation
from gateline.stages.settlement.stage import CallPhase, OpenCall
from gateline.stream.position import Position
from gateline.stream.quarantine import QuarantinedMessage

_EXPIRING = "until/[0-9]{15}"
_EVENT_KEYWORDS = {
    "allOf": [{"required": ["time", "tenant"]}],
    "patternProperties": {"^(v|seq|prev|hash)$": {"description": "See chain-record.json."}},
}


def iter_tagged_subclasses(base: Any) -> Iterator[Any]:
    """Yield each subclass of `base` that has a tag of its own, by module and order of definition."""
    for subclass in sorted(base.__subclasses__(), key=lambda subclass: subclass.__module__):
        if subclass.__struct_config__.tag != subclass.__name__:
            yield subclass
        yield from iter_tagged_subclasses(subclass)


def _describe(value_type: Any, description: str) -> Any:
    return Annotated[value_type, Meta(description=description)]


MESSAGE_TYPES = tuple(iter_tagged_subclasses(Message))
# msgspec cannot describe the default of a `Raw` field.
MESSAGE_SCHEMA_SOURCE = tuple(
    defstruct(cls.__name__, [("output", Any, UNSET)], bases=(cls,), tag=cls.__struct_config__.tag)
    if cls in (ToolFinished, FunctionResult)
    else cls
    for cls in MESSAGE_TYPES
)
EVENT_TYPES = (*iter_tagged_subclasses(CallEvent), *iter_tagged_subclasses(OperatorEvent))
EVENT_SCHEMA_SOURCE = tuple(
    Annotated[event_type, Meta(extra_json_schema=_EVENT_KEYWORDS)] for event_type in EVENT_TYPES
)

STATE_RECORD_TYPES: dict[str, Any] = {
    "^position$": Position,
    "^recent/": _describe(dict[str, Any], "Any stage: one batch's short-lived entries, by their own keys."),
    "^quarantined/": _describe(QuarantinedMessage, "Any stage: a message to deliver again."),
    f"^{_EXPIRING}/input-offset(/|$)": _describe(NonNegativeInt, "Any stage: where to trim an input."),
    f"^{_EXPIRING}/expiry/": _describe(Literal[True], "Any stage: when to delete the key that follows."),
    f"^{_EXPIRING}/dead-letters/": _describe(NonNegativeInt, "Any stage: an input's recent dead letters."),
    "^job/": ErasureJob,
    "^check/": _describe(NonNegativeInt, "erasure: when to advance a job that is not complete."),
    "^search/": _describe(Literal[True], "erasure: new records match a job's selectors."),
    "^selector/": _describe(str, "erasure: the latest job that has this selector."),
    "^indexed/": IndexCursor,
    "^block/": IndexBlock,
    "^retention/": _describe(
        NonNegativeInt,
        "erasure: the first offset of the chain or of the runs that has not expired."
        " `retention/TENANT/name/TIME/ID` is 1: a person's name in payload ID expires one retention period"
        " after TIME.",
    ),
    "^grant/": ReferencedGrant,
    "^next-offset/": _describe(NonNegativeInt, "budget: the high-water mark of a `proposals` partition."),
    "^failed-refs$": _describe(list[str], "A stateless gate: the latest calls on which it failed."),
    f"^({_EXPIRING}/grant|tenant|rate)/": _describe(MeterEntry, "budget: a meter."),
    "^refusals/": _describe(RefusalWindow, "budget: this second's identical refusals at the grant gate."),
    "^held/": _describe(Reservation, "budget: a reservation's meters, amounts, periods and time zones."),
    f"^{_EXPIRING}/recovered/": _describe(Literal[True], "budget: a call whose charges a recovery added."),
    "^key/": KeyEntry,
    "^lock/": LockEntry,
    "^pending/": PendingCall,
    "^attempt/": _describe(KeyReuse, "idempotency: the generation of a key that a call ran or retried."),
    "^rejected/": Rejection,
    "^session/": _describe(SessionEntry, "idempotency: a session's labels."),
    "^quarantined-labels/": _describe(NonNegativeInt, "idempotency: a tenant's quarantined label updates."),
    "^failed/": FailedAction,
    f"^{_EXPIRING}/output/": StoredOutput,
    "^resend/": _describe(KeyedDigest, "idempotency: the key of a deduplicated, unacknowledged call."),
    "^read/": _describe(KeyedDigest, "idempotency: the key of a deduplicated READ that was parked."),
    "^reader/": _describe(Reader, "idempotency: an owner that makes deduplicated READs."),
    "^finished-read/": _describe(FinishedRead, "idempotency: a slow READ that a resend may still join."),
    "^changed-tools/": _describe(dict[str, Sha256], "budget: a toolset's tools that differ upstream."),
    "^alias/": _describe(
        tuple[KeyedDigest, KeyedDigest], "idempotency: the key and fingerprint that a resend joined."
    ),
    "^queue/": _describe(
        list[TenantMessage | FunctionCall], "budget, policy and executor: a tenant's waiting messages."
    ),
    "^cursor/": _describe(NonNegativeInt, "How many messages of a `queue/` entry are dequeued."),
    "^started/": _describe(StartedCall, "executor: a running call."),
    f"^({'|'.join(CallPhase)})/": _describe(OpenCall, "settlement: a call that was sent to an executor."),
    "^reconciling/": _describe(Reconciliation, "settlement: an unknown outcome whose reconciler is asked."),
    "^reconcile-at/": _describe(Literal[True], "settlement: when a `reconciling/` entry is due."),
    "^request/": _describe(InboxRequest, "approval: an open request."),
    "^(call|open|due)/": _describe(str, "approval: an index entry, which holds a `request/` key."),
    "^recheck/": _describe(str, "approval: the next index entry of a tenant to check again."),
    f"^{_EXPIRING}/closed/": _describe(Literal[True], "approval: a closed request."),
    "^counts$": _describe(dict[str, int], "approval: the number of open requests, by kind."),
    "^sign-in/": _describe(SignInSession, "issuer: a session of a signed-in person."),
    "^ended/": _describe(Literal[True], "issuer: when to delete an entry on `revocations`."),
    "^connection/": Connection,
    "^consent/": PendingConsent,
    "^permit/": StoredPermit,
    "^revoking/": PendingRevocation,
    "^authorization-server/": _describe(
        tuple[str, str | None], "oauth: a toolset's settings digest and issuer."
    ),
    "^rebuild/": _describe(NonNegativeInt, "audit: the last `seq` on the topic of an incomplete chain."),
    "^head/": _describe(tuple[NonNegativeInt, Sha256], "audit: `seq` and `hash` of a tenant's last record."),
}
"""The type of each value on `state.<stage>`, by key pattern."""
