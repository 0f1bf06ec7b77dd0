"""Routes for the auditor role: search, verification and export of the audit chain."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from gateline.auditor import Auditor, Selection
from gateline.auditor.call_index.index import IndexStatus
from gateline.auditor.selection import CallState
from gateline.core import times
from gateline.core.console_links import UNVERIFIED
from gateline.core.errors import GatelineError
from gateline.integrations.http import json_io
from gateline.integrations.http.callers import AuditorCaller, Caller
from gateline.integrations.http.indexes import UPDATE_TIMEOUT, get_indexed_auditor

logger = logging.getLogger("gateline.http")

router = APIRouter(prefix="/v1/audit", tags=["audit"])

_TIME_DESCRIPTION = "A time, a date, `today`, or a duration such as 24h for that long ago."
_EXPORT_MEDIA_TYPES = {"jsonl": "application/jsonl", "csv": "text/csv"}


class TimeRange(BaseModel):
    since: str = Field("", description=_TIME_DESCRIPTION)
    until: str = Field("", description=f"{_TIME_DESCRIPTION} A time is exclusive; a date includes its day.")
    tz: str = Field("", description="The IANA zone of dates and of times without an offset. Default: UTC.")


class RecordFilter(TimeRange):
    q: str = Field("", description="Text in any id, name or content of the call, ignoring case.")
    agent: str = Field("", description=f"A name, or `{UNVERIFIED}` for calls without a valid grant.")
    tool: str = Field("", description=f"A name, or `{UNVERIFIED}` if no gate confirmed the tool's name.")
    person: str = Field("", description="The person on whose behalf the agent acts.")
    approver: str = Field("", description="The approver who gave the verdict or resolved the outcome.")
    outcome: str = Field("", description="A status such as DENIED, or a code such as policy_denied.")
    type: str = Field("", description="An event's type, such as verdict.")
    gate: str = Field("", description="The gate that refused the call.")
    code: str = ""
    state: CallState | Literal[""] = Field("", description="The call's current state.")
    passed: str = Field("", description="A gate that the call has passed.")
    meter: str = Field("", description="A meter on which the call's cost is charged.")
    changes: bool = Field(False, description="Only operators' actions, except issuing a grant.")
    seq: int | None = Field(None, ge=1, le=2**53, description="A record's sequence number.")

    def to_selection(self) -> Selection:
        return Selection(text=self.q, **self.model_dump(include=RecordFilter.model_fields.keys() - {"q"}))


class ExportOptions(RecordFilter):
    format: Literal["jsonl", "csv"] = "jsonl"
    payloads: bool = Field(False, description="Add arguments, outputs and other content.")


class RecordSearchQuery(RecordFilter):
    limit: int = Field(50, ge=1, le=1000)
    before: int = Field(0, ge=0, description="The `next` value of the previous page.")


class Found(BaseModel):
    records: list[dict[str, Any]]
    next: int | None = Field(description="The `before` value for the next page, or null on the last page.")
    erased: list[str] = Field(description="The calls among those of `records` whose content is erased.")
    index: IndexStatus


class VerificationState(BaseModel):
    running: bool
    progress: float = Field(description="From 0 to 1.")
    finished: str | None
    report: dict[str, Any] | None
    error: str | None


class Chain(BaseModel):
    tenant: str
    signed: bool = Field(description="Whether the last record is validly signed. No other is checked.")
    problem: str | None
    head: dict[str, Any] | None = Field(description="The chain head, which can be stored as an anchor.")
    verification: VerificationState = Field(description="The latest verification started on this server.")


class _VerificationJob:
    """Verifies the chain in a background task, since a long chain takes minutes."""

    def __init__(self) -> None:
        self.state = VerificationState(running=False, progress=0, finished=None, report=None, error=None)
        self._task: asyncio.Task[None] | None = None

    def start_verification(self, auditor: Auditor) -> None:
        if not self.state.running:
            self.state = VerificationState(running=True, progress=0, finished=None, report=None, error=None)
            self._task = asyncio.create_task(self._verify_chain(auditor, self.state))

    async def aclose(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _verify_chain(self, auditor: Auditor, state: VerificationState) -> None:
        def update_progress(done: int, total: int) -> None:
            state.progress = min(done / max(total, 1), 1)

        try:
            state.report = (await auditor.verify(progress=update_progress)).to_json()
        except GatelineError as error:
            state.error = str(error)
        except Exception:
            logger.exception("audit chain verification failed")
            state.error = "the verification failed: see the server's log"
        state.running, state.finished = False, times.to_text(auditor.log.get_time_ms())


@router.get("/records", name="search", response_model=Found)
async def search_records(
    request: Request, caller: AuditorCaller, query: Annotated[RecordSearchQuery, Query()]
) -> Response:
    """Search the audit chain's records, newest first."""
    return await handle_record_search(request, caller, query)


async def handle_record_search(request: Request, caller: Caller, query: RecordSearchQuery) -> Response:
    """An approver gets only the records that were put to approvers."""
    selection = replace(query.to_selection(), put_to_approvers=caller.credential.role != "auditor")
    auditor, before = await get_indexed_auditor(request, caller), query.before or None
    page = await auditor.search_index(
        selection, limit=query.limit, before=before, index_timeout=UPDATE_TIMEOUT
    )
    if not page["index"]["is_current"] and not selection.needs_index:
        page |= await auditor.search(selection, limit=query.limit, before=before)
    return json_io.build_response(page)


@router.get("/calls/{call_id}", name="story", response_model=dict[str, Any])
async def get_call_history(call_id: str, caller: AuditorCaller) -> Response:
    """Get one call's records, their content, and its path through the gates."""
    return json_io.build_response(await (await caller.get_client(Auditor)).show(call_id))


@router.get("/chain", name="chain", response_model=Chain)
async def get_chain_status(caller: AuditorCaller) -> Response:
    """Get the chain's signed head and the latest verification."""
    status = await (await caller.get_client(Auditor)).status()
    return json_io.build_response(
        status | {"verification": caller.get_or_create(_VerificationJob).state.model_dump()}
    )


@router.post("/verify", name="verify", response_model=Chain, status_code=202)
async def start_verification(caller: AuditorCaller) -> Response:
    """Start verifying the whole chain, unless a verification is running. Poll `/v1/audit/chain`."""
    caller.get_or_create(_VerificationJob).start_verification(await caller.get_client(Auditor))
    response = await get_chain_status(caller)
    response.status_code = 202
    return response


@router.get(
    "/export",
    name="export",
    response_class=Response,
    responses={200: {"content": {media_type: {} for media_type in _EXPORT_MEDIA_TYPES.values()}}},
)
async def export_records(
    request: Request, caller: AuditorCaller, options: Annotated[ExportOptions, Query()]
) -> Response:
    """Export matching records, oldest first. `gateline audit verify --file` reads unfiltered JSON Lines."""
    selection = options.to_selection()
    auditor = await (
        get_indexed_auditor(request, caller) if selection.needs_index else caller.get_client(Auditor)
    )
    lines = auditor.export(selection, format=options.format, payloads=options.payloads)
    # Read one line first: after the response starts, an invalid filter can no longer set the status code.
    first_line = await anext(lines, b"")

    async def stream_lines() -> AsyncIterator[bytes]:
        async with aclosing(lines):
            yield first_line
            async for line in lines:
                yield line

    return StreamingResponse(stream_lines(), media_type=_EXPORT_MEDIA_TYPES[options.format])
