"""The approver's client: reads open requests and signs verdicts with the approver's key."""

import secrets
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from copy import copy
from dataclasses import replace
from typing import Any, Self

import msgspec
import orjson

from gateline.client.credentials import CredentialSource, find_credential
from gateline.client.request_dispatcher import RequestDispatcher
from gateline.client.requests import ApprovalRequest, ClosedRequest, parse_request_event
from gateline.client.session import TenantSession
from gateline.core import payloads, times, tokens, verdicts
from gateline.core.codes import Receipt
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.errors import CredentialError, GatelineError, NotFoundError, UnavailableError
from gateline.core.verdicts import (
    MAX_NOTE_LENGTH,
    Decision,
    Note,
    ReceiptRecord,
    VerdictRecord,
    VerdictTokenClaims,
)
from gateline.stream.index import MAX_TIME, OffsetIndex, get_id_interval
from gateline.stream.log import Partition, read_last_record, read_to_end

_RECEIPT_TIMEOUT = 60.0
_CLOSE_DESCRIPTIONS = {
    "approved": "it was approved",
    "rejected": "it was rejected",
    "expired": "it expired",
    "withdrawn": "it was withdrawn",
    "declined": "the person for whom the call was made declined it",
    "role_unavailable": "too few approvers hold its role",
    "revoked": "its grant was revoked",
    "tool_changed": "its tool was changed or removed",
    "tool_disabled": "its tool was disabled",
    "done": "its outcome was resolved as done",
    "not_done": "its outcome was resolved as not done",
}


class VerdictError(GatelineError):
    """The verdict was refused and had no effect. `receipt` is the reason.

    If the receipt is `closed`, `closed_request` says how the request closed, when that is known.
    `successor_id` is the call's open request if it was parked again, as it is when its resource changes.
    """

    def __init__(
        self, receipt: Receipt, closed_request: ClosedRequest | None = None, successor_id: str | None = None
    ) -> None:
        message = receipt.message
        if closed_request:
            description = _CLOSE_DESCRIPTIONS.get(closed_request.how, closed_request.how)
            approver_text = f" by {closed_request.by}" if closed_request.by else ""
            message = f"{message.removesuffix('.')}: {description}{approver_text}."
        if successor_id:
            message += f" The call then had to be decided again: review request {successor_id}."
        super().__init__(message)
        self.receipt, self.closed_request, self.successor_id = receipt, closed_request, successor_id


class RequestNotFound(VerdictError, NotFoundError):
    pass


class Approver(TenantSession):
    _person: tuple[str, list[str]] | None = None

    @classmethod
    def connect(
        cls,
        tenant: str | None = None,
        name: str | None = None,
        *,
        credential: CredentialSource = None,
        key: str | None = None,
    ) -> Self:
        """Create a client for `async with`. `key` is the approver's secret key, if not in `credential`."""
        loaded_credential = find_credential("approver", tenant, name, credential)
        return cls(replace(loaded_credential, key=key or loaded_credential.key))

    @classmethod
    def connect_read_only(
        cls, tenant: str | None = None, name: str | None = None, *, credential: CredentialSource = None
    ) -> Self:
        """Create a client that cannot sign verdicts.

        All approvers of a tenant can read the same requests, so any of their credentials is accepted.
        """
        return cls(
            replace(find_credential("approver", tenant, name, credential, allow_any_approver=True), key=None)
        )

    async def _initialize_session(self) -> None:
        await super()._initialize_session()
        self._topic = Partition(f"approvals.{self.tenant}")
        self._index = OffsetIndex(self.log, self._topic)
        if self.credential.key is not None:  # A read-only client needs no producer and no receipts.
            self._dispatcher = RequestDispatcher(
                self.log, Partition("verdicts", self.partition), Partition("receipts")
            )
            self._exit_stack.push_async_callback(self._dispatcher.aclose)
            await self._dispatcher.start_loops()

    def select_person(self, name: str, roles: Iterable[str] = ()) -> Self:
        """With a sign-in credential, return a client that signs for one person. Close only this one."""
        selected = copy(self)
        selected._person = name, sorted(roles)
        return selected

    async def pending(self) -> list[ApprovalRequest]:
        """Return the open requests for parked calls, oldest first."""
        return (await self._read_open_requests("approval"))[0]

    async def outcomes(self) -> list[ApprovalRequest]:
        """Return the open requests for calls whose outcome is unknown, oldest first."""
        return (await self._read_open_requests("outcome"))[0]

    async def list_reconciling_calls(self) -> list[dict[str, Any]]:
        """Return the oldest unknown outcomes that have no request yet, since a reconciler is still asked.

        They come from the views, so the list is out of date while those are stopped.
        """
        record = await read_last_record(self.log, Partition(f"views.{self.tenant}"))
        snapshot = orjson.loads(record.value) if record and record.value and record.key == b"snapshot" else {}
        return list(snapshot.get("reconciling", ()))

    async def show(self, request_id: str) -> ApprovalRequest:
        """Return one open request. Raises `VerdictError` if it is closed or does not exist in this tenant."""
        if (request := await self._find_request(request_id)) is None:
            raise RequestNotFound(Receipt.NOT_FOUND)
        if isinstance(request, ClosedRequest):
            raise await self._build_closed_error(request)
        return request

    async def watch(self) -> AsyncIterator[ApprovalRequest | ClosedRequest]:
        """Yield every open request, then each change. A request is yielded again when it is signed."""
        requests, offset = await self._read_open_requests("approval", "outcome")
        for request in requests:
            yield request
        async with aclosing(await self.log.open_reader(self._topic, offset)) as reader:
            while True:
                for record in await reader.poll_records(5):
                    if record.value:
                        yield parse_request_event(orjson.loads(record.value))

    async def approve(self, request: ApprovalRequest | str, note: str | None = None) -> None:
        await self._submit_verdict(request, "approve", note)

    async def reject(self, request: ApprovalRequest | str, note: str | None = None) -> None:
        """Reject a parked call. The caller receives `note` as `Result.detail`."""
        await self._submit_verdict(request, "reject", note)

    async def resolve(self, request: ApprovalRequest | str, *, done: bool, note: str | None = None) -> None:
        """Resolve an unknown outcome.

        `done=False` releases the idempotency key and refunds the cost, so a retry runs the tool again.
        """
        await self._submit_verdict(request, "done" if done else "not_done", note)

    async def _submit_verdict(
        self, request: ApprovalRequest | str, decision: Decision, note: str | None
    ) -> None:
        if self.credential.key is None:
            raise CredentialError("the credential has no signing key: pass the approver's secret key")
        if note and len(note) > MAX_NOTE_LENGTH:
            raise GatelineError(f"`note` has {len(note)} characters; the limit is {MAX_NOTE_LENGTH}")
        request = await self.show(request) if isinstance(request, str) else request
        salted_note = orjson.dumps(Note(salt=payloads.generate_salt(), note=note)) if note else None
        claims: VerdictTokenClaims = {
            "aud": verdicts.AUDIENCE,
            "jti": secrets.token_hex(8),
            "iat": times.to_text(self.log.get_time_ms()),
            "request": request.id,
            "digest": request.digest,
            "decision": decision,
            "note": payloads.compute_digest(salted_note) if salted_note else None,
        }
        if self._person:
            claims["person"], roles = self._person
            claims["roles"] = sorted(roles, key=lambda role: role != request.role)[
                : verdicts.MAX_ASSERTED_ROLES
            ]
        token = tokens.sign_claims(claims, self.credential.key)
        value = orjson.dumps(
            VerdictRecord(v=FORMAT_VERSION, token=token, note=salted_note.decode() if salted_note else None)
        )
        with self._dispatcher.register_waiter(verdicts.compute_receipt_key(value).encode()) as waiter:
            self._dispatcher.enqueue_request((None, value, ()), waiter)
            response = await waiter.wait_for_response(_RECEIPT_TIMEOUT)
        if response is None:
            raise UnavailableError(
                f"the verdict is published, but no receipt arrived within {_RECEIPT_TIMEOUT:g} s:"
                " check that all stages are running"
            )
        receipt = msgspec.convert(response, ReceiptRecord)["receipt"]
        if receipt is Receipt.CLOSED and isinstance(
            latest_state := await self._find_request(request.id), ClosedRequest
        ):
            raise await self._build_closed_error(latest_state)
        if receipt is not Receipt.ACCEPTED:
            raise (RequestNotFound if receipt is Receipt.NOT_FOUND else VerdictError)(receipt)

    async def _build_closed_error(self, closed: ClosedRequest) -> VerdictError:
        open_requests = await self.pending() if closed.how == "approved" else []
        successor_id = next((request.id for request in open_requests if request.call == closed.call), None)
        return VerdictError(Receipt.CLOSED, closed, successor_id)

    async def _find_request(self, request_id: str) -> ApprovalRequest | ClosedRequest | None:
        key, latest_value = request_id.encode(), None
        async for records in self._index.read_records([get_id_interval(request_id)]):
            latest_value = next(
                (record.value for record in reversed(records) if record.key == key), latest_value
            )
        return parse_request_event(orjson.loads(latest_value)) if latest_value else None

    async def _read_open_requests(self, *kinds: str) -> tuple[list[ApprovalRequest], int]:
        """Return the open requests of `kinds`, and the offset up to which the topic was read."""
        latest_record = await read_last_record(self.log, self._topic)
        if latest_record is None:
            return [], 0
        # Each event identifies the oldest open request of each kind. If the last record is a tombstone, that
        # information is missing and the whole topic is read.
        oldest_by_kind = orjson.loads(latest_record.value)["oldest"] if latest_record.value else {}
        oldest_requests = [oldest_by_kind[kind] for kind in kinds if oldest_by_kind.get(kind)]
        if oldest_by_kind and not oldest_requests:
            return [], latest_record.offset + 1
        start_offset = None
        if oldest_requests:
            earliest_open_time = min(entry["opened"] for entry in oldest_requests)
            start_offset = (await self._index.find_ranges([(earliest_open_time, MAX_TIME)]))[0].start
        latest_values, end_offset = await self._read_latest_events(start_offset)
        events: list[dict[str, Any]] = [orjson.loads(value) for value in latest_values.values() if value]
        requests = [
            ApprovalRequest.from_event(event)
            for event in events
            if event["state"] == "open" and event["kind"] in kinds
        ]
        return sorted(requests, key=lambda request: request.opened), end_offset

    async def _read_latest_events(self, offset: int | None) -> tuple[dict[bytes | None, bytes | None], int]:
        latest_values: dict[bytes | None, bytes | None] = {}
        end_offset = offset or 0
        async for records in read_to_end(self.log, self._topic, offset):
            latest_values.update((record.key, record.value) for record in records)
            end_offset = records[-1].offset + 1
        return latest_values, end_offset
