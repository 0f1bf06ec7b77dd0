"""A cache of an approver's open requests, updated incrementally from the approvals topic."""

import asyncio
from collections.abc import Iterable
from typing import Literal

import orjson

from gateline.auditor.selection import RecordMatcher, Selection
from gateline.client.approver import Approver, VerdictError
from gateline.client.requests import ApprovalRequest, parse_request_event
from gateline.core import times
from gateline.core.codes import Receipt
from gateline.integrations.http.callers import Caller
from gateline.stream.log import Partition, read_to_end

VerdictDecision = Literal["approve", "reject", "done", "not_done"]


class ApprovalInbox:
    def __init__(self, approver: Approver) -> None:
        self._approver, self._topic = approver, Partition(f"approvals.{approver.tenant}")
        self._open_requests: dict[str, ApprovalRequest] = {}
        self._search_texts: dict[str, str] = {}
        """By request id. An entry is built at the first search, and deleted when its request changes."""
        self._end_offset: int | None = None
        self._read_lock = asyncio.Lock()

    @classmethod
    async def load_for_caller(cls, caller: Caller) -> ApprovalInbox:
        """Returns the inbox of `caller`, updated to the topic's current end offset."""
        inbox = caller.get_or_create(cls, await caller.require_role("approver").get_client(Approver))
        await inbox._read_new_events()
        return inbox

    def list_requests(self, kind: str | None = None) -> list[ApprovalRequest]:
        """Returns the open requests of `kind`, or all of them, oldest first."""
        return [request for request in self._open_requests.values() if kind in (None, request.kind)]

    def search_requests(self, selection: Selection, kind: str | None = None) -> list[ApprovalRequest]:
        """Like `list_requests`. The times apply to `opened`, and `approver` to those who have signed."""
        matcher = RecordMatcher(selection, self._approver.log.get_time_ms())
        since, until = (None if t is None else times.to_datetime(t) for t in (matcher.since, matcher.until))
        person, approver = (selection.person or "").lower(), (selection.approver or "").lower()
        return [
            request
            for request in self.list_requests(kind)
            if (not since or request.opened >= since)
            and (not until or request.opened < until)
            and (not selection.agent or request.agent == selection.agent)
            and (not selection.tool or request.tool == selection.tool)
            and (not person or (request.on_behalf_of or "").lower() == person)
            and (not approver or approver in map(str.lower, request.signed))
            and (not matcher.text or matcher.text in self._get_search_text(request))
        ]

    def _get_search_text(self, request: ApprovalRequest) -> str:
        if request.id not in self._search_texts:
            self._search_texts[request.id] = request.build_search_text()
        return self._search_texts[request.id]

    async def get_request(self, request_id: str) -> ApprovalRequest:
        return self._open_requests.get(request_id) or await self._approver.show(request_id)

    async def submit_verdict(
        self,
        request_id: str,
        decision: VerdictDecision,
        digest: str,
        note: str | None,
        person: tuple[str, Iterable[str]] | None = None,
    ) -> None:
        """Signs a verdict, but only if the request still has the `digest` that the approver was shown.

        With a sign-in credential, `person` is the approver's name and roles.
        """
        approver = self._approver.select_person(*person) if person else self._approver
        request = await self.get_request(request_id)
        if request.digest != digest:
            raise VerdictError(Receipt.MISMATCH)
        if decision == "approve":
            await approver.approve(request, note)
        elif decision == "reject":
            await approver.reject(request, note)
        else:
            await approver.resolve(request, done=decision == "done", note=note)

    async def _read_new_events(self) -> None:
        log = self._approver.log
        async with self._read_lock:
            (end,) = await log.fetch_end_offsets([self._topic])
            if self._end_offset is None:
                requests = [*await self._approver.pending(), *await self._approver.outcomes()]
                self._open_requests = {
                    request.id: request for request in sorted(requests, key=lambda r: r.opened)
                }
            elif end > self._end_offset:
                async for records in read_to_end(log, self._topic, self._end_offset):
                    for record in records:
                        self._search_texts.pop((record.key or b"").decode(), None)
                        event = record.value and parse_request_event(orjson.loads(record.value))
                        if isinstance(event, ApprovalRequest):
                            self._open_requests[event.id] = event
                        else:
                            self._open_requests.pop((record.key or b"").decode(), None)
            self._end_offset = end
