"""Exports the rows of the Calls page as CSV, with one row for each call."""

import codecs
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Query, Request, Response
from fastapi.responses import StreamingResponse

from gateline.auditor.call_index.queries import CallSummary
from gateline.auditor.csv_export import format_cell, format_row
from gateline.integrations.http.audit import RecordSearchQuery
from gateline.integrations.http.callers import AuditorCaller
from gateline.integrations.http.indexes import get_indexed_auditor

_TEXT_COLUMNS = ("call", "agent", "on_behalf_of", "tool", "state", "gate", "code", "spend", "verdicts")
_BATCH_SIZE = 1000


async def export_calls(
    request: Request, caller: AuditorCaller, query: Annotated[RecordSearchQuery, Query()]
) -> Response:
    auditor = await get_indexed_auditor(request, caller)
    selection = query.to_selection().resolve_times(auditor.log.get_time_ms())
    # Read one page first: after the response starts, an invalid filter can no longer set the status code.
    first_page = await auditor.list_calls(selection, limit=_BATCH_SIZE, before=query.before or None)

    async def stream_rows() -> AsyncIterator[bytes]:
        yield codecs.BOM_UTF8 + format_row(["time", *_TEXT_COLUMNS, "preview", "erased", "count"])
        page = first_page
        while True:
            yield b"".join(map(_format_call, page["calls"]))
            if page["next"] is None:
                return
            page = await auditor.list_calls(selection, limit=_BATCH_SIZE, before=page["next"])

    return StreamingResponse(stream_rows(), media_type="text/csv")


def _format_call(call: CallSummary) -> bytes:
    values = [*map(call.get, _TEXT_COLUMNS), dict(call["preview"]), call["erased"] and "erased"]
    return format_row([call["time"], *(format_cell(value or None) for value in values), call["count"]])
