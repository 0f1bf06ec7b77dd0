"""The open requests of one partition, stored in state and published on `approvals.<tenant>`."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Any

import orjson
from msgspec import Struct, field

from gateline.core import ids
from gateline.core.call_envelope import CallEnvelope
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.grants import list_delegators
from gateline.core.stage_field_types import Id, Time
from gateline.stream.processor import ProcessorContext
from gateline.stream.state import make_expiry_key

_CLOSED_RETENTION_MS = 90 * 86_400_000
_MAX_REQUESTS_PER_BATCH = 1000


class RequestKind(StrEnum):
    APPROVAL = "approval"
    OUTCOME = "outcome"


class InboxRequest(Struct, omit_defaults=True):
    id: Id
    kind: RequestKind
    envelope: CallEnvelope = field(name="ticket")
    opened: Time
    expires: Time | None
    needed: int
    evidence: dict[str, Any]
    """What approvers see besides the request: reasons, usage and defaults."""
    role: str | None = None
    is_unconfirmed: bool = field(default=False, name="unconfirmed")
    """The person for whom the call was made has yet to confirm it. Until then, approvers do not see it."""


class OpenRequestStore:
    def __init__(self, context: ProcessorContext) -> None:
        self._context, self._state = context, context.state
        self._events: list[dict[str, Any]] = []

    def find_request(self, tenant: str, request_id: str) -> InboxRequest | None:
        return self._load_request(f"request/{tenant}/{request_id}")

    def find_by_call_ref(self, ref: str) -> InboxRequest | None:
        return self._load_request(self._state.get(f"call/{ref}"))

    def is_closed(self, tenant: str, request_id: str) -> bool:
        return bool(self._state.get(_format_closed_key(tenant, request_id)))

    def iterate_expired(self) -> Iterator[InboxRequest]:
        expired_keys = [
            key
            for key in self._state.list_keys("due/", _MAX_REQUESTS_PER_BATCH)
            if _parse_key_time(key) <= self._context.now
        ]
        return (request for key in expired_keys if (request := self._load_request(self._state.get(key))))

    def schedule_recheck(self, tenant: str) -> None:
        """Start or restart a scan of the tenant's parked calls. The stored cursor survives a crash."""
        if self._find_oldest_open(tenant, RequestKind.APPROVAL):
            self._state.put_value(f"recheck/{tenant}", f"open/{tenant}/{RequestKind.APPROVAL}/")

    def has_rechecks(self) -> bool:
        return bool(self._state.list_keys("recheck/", 1))

    def iterate_rechecks(self) -> Iterator[InboxRequest]:
        """Yield the next requests of one tenant's scan, up to the batch's count and size limits."""
        for cursor_key in self._state.list_keys("recheck/", 1):
            prefix = f"open/{cursor_key.removeprefix('recheck/')}/{RequestKind.APPROVAL}/"
            keys = self._state.list_keys(
                prefix, _MAX_REQUESTS_PER_BATCH + 1, start=self._state.get(cursor_key)
            )
            self._state.delete_value(cursor_key)
            for index, key in enumerate(keys):
                if index == _MAX_REQUESTS_PER_BATCH or self._context.is_full:
                    self._state.put_value(cursor_key, key)
                    return
                if request := self._load_request(self._state.get(key)):
                    self._context.output_bytes += len(request.envelope.request or "")
                    yield request

    def get_next_expiry(self) -> int | None:
        return next(map(_parse_key_time, self._state.list_keys("due/", 1)), None)

    def open_request(
        self,
        kind: RequestKind,
        envelope: CallEnvelope,
        evidence: dict[str, Any],
        expires: int | None,
        required_count: int,
        *,
        role: str | None = None,
        is_unconfirmed: bool = False,
    ) -> InboxRequest:
        """Store and return a new request. It has the call's id, unless the harness has reused that id."""
        # A verdict that was meant for a closed request must not apply to a new request with its id.
        is_id_reused = (
            kind is RequestKind.APPROVAL
            and not envelope.signatures
            and self.is_closed(envelope.tenant, envelope.id)
        )
        request_id = (
            ids.generate_id(self._context.now)
            if is_id_reused or self.find_request(envelope.tenant, envelope.id)
            else envelope.id
        )
        request = InboxRequest(
            request_id,
            kind,
            envelope,
            self._context.now,
            expires,
            required_count,
            evidence,
            role,
            is_unconfirmed,
        )
        for key in _format_index_keys(request):
            self._state.put_value(key, _format_request_key(request))
        self._update_open_count(kind, 1)
        self.save_request(request)
        return request

    def shorten_request(self, request: InboxRequest, expires: int) -> None:
        self._state.delete_value(_format_index_keys(request)[-1])
        request.expires = expires
        self._state.put_value(_format_index_keys(request)[-1], _format_request_key(request))

    def save_request(self, request: InboxRequest) -> None:
        envelope = request.envelope
        self._state.put_value(_format_request_key(request), request)
        self._context.output_bytes += 2 * len(envelope.request or "")
        self._queue_event(
            request,
            "open",
            opened=request.opened,
            expires=request.expires,
            agent=envelope.claims["agent"],
            on_behalf_of=envelope.claims["on_behalf_of"],
            digest=envelope.digest,
            request=envelope.request,
            needed=request.needed,
            signed=[signature["approver"] for signature in envelope.signatures or ()],
            **({"delegators": delegators} if (delegators := list_delegators(envelope.claims)) else {}),
            **({"role": request.role} if request.role else {}),
            **({"confirmed": True} if envelope.confirmed_digest == envelope.digest else {}),
            **request.evidence,
        )

    def close_request(self, request: InboxRequest, close_reason: str, approver: str | None = None) -> None:
        for key in (_format_request_key(request), *_format_index_keys(request)):
            self._state.delete_value(key)
        self._state.put_value(_format_closed_key(request.envelope.tenant, request.id), True)
        self._queue_event(request, "closed", how=close_reason, by=approver)
        self._update_open_count(request.kind, -1)
        if self._context.observer:
            self._context.observer.record_wait(request.envelope, request.opened, close_reason)

    def publish_events(self) -> None:
        """Publish queued events. Each names the oldest open requests, so readers can skip older ones."""
        if self._context.observer:
            self._context.observer.set_open_request_counts(
                dict.fromkeys(map(str, RequestKind), 0) | (self._state.get("counts") or {})
            )
        oldest_by_tenant = {
            tenant: {kind: self._find_oldest_open(tenant, kind) for kind in map(str, RequestKind)}
            for tenant in {event["tenant"] for event in self._events}
        }
        for event in self._events:
            value = orjson.dumps(event | {"oldest": oldest_by_tenant[event["tenant"]]})
            self._context.publish_tenant_record(f"approvals.{event['tenant']}", event["id"].encode(), value)

    def _update_open_count(self, kind: str, delta: int) -> None:
        counts = self._state.get("counts") or {}
        self._state.put_value("counts", counts | {str(kind): counts.get(kind, 0) + delta})

    def _find_oldest_open(self, tenant: str, kind: str) -> dict[str, Any] | None:
        for key in self._state.list_keys(f"open/{tenant}/{kind}/", 1):
            return {"id": self._state.get(key).rpartition("/")[2], "opened": _parse_key_time(key)}
        return None

    def _queue_event(self, request: InboxRequest, state: str, /, **fields: Any) -> None:
        if request.is_unconfirmed:
            return
        envelope = request.envelope
        identity = {"id": request.id, "kind": request.kind, "tenant": envelope.tenant, "call": envelope.id}
        self._events.append({"v": FORMAT_VERSION, "state": state, **identity, **fields})

    def _load_request(self, key: str | None) -> InboxRequest | None:
        return self._state.load_value(key, InboxRequest) if key else None


def _format_request_key(request: InboxRequest) -> str:
    return f"request/{request.envelope.tenant}/{request.id}"


def _format_index_keys(request: InboxRequest) -> list[str]:
    ref = request.envelope.ref
    keys = [f"call/{ref}", f"open/{request.envelope.tenant}/{request.kind}/{request.opened:015d}/{ref}"]
    return keys if request.expires is None else [*keys, f"due/{request.expires:015d}/{ref}"]


def _format_closed_key(tenant: str, request_id: str) -> str:
    return make_expiry_key(
        ids.get_timestamp(request_id) + _CLOSED_RETENTION_MS, f"closed/{tenant}/{request_id}"
    )


def _parse_key_time(key: str) -> int:
    return int(key.split("/")[-2])
