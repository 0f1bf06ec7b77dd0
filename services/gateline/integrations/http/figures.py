"""Routes for exact figures, and for the calls behind each figure."""

from dataclasses import replace
from typing import Annotated, Literal, TypedDict

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field

from gateline.auditor import Auditor, Selection
from gateline.auditor.call_index import figures, queries
from gateline.auditor.call_index.index import IndexStatus
from gateline.auditor.selection import RecordMatcher
from gateline.core import times
from gateline.core.errors import ConfigError
from gateline.integrations.http import json_io
from gateline.integrations.http.audit import RecordSearchQuery, TimeRange
from gateline.integrations.http.callers import ApproverOrAuditorCaller, Caller, ForbiddenError
from gateline.integrations.http.indexes import UPDATE_TIMEOUT, get_indexed_auditor

router = APIRouter(prefix="/v1", tags=["figures"])


class FigureQuery(TimeRange):
    agent: str = ""
    tool: str = ""
    person: str = ""


class RankingQuery(FigureQuery):
    sort: str = Field("calls", description="`calls`, `refusals` or `spend:METER`. The highest comes first.")
    offset: int = Field(0, ge=0)
    limit: int = Field(25, ge=1, le=200)


class _Interval(TypedDict):
    since: str
    until: str
    index: IndexStatus


class OverviewResponse(_Interval, figures.Overview):
    pass


class RankingResponse(_Interval, figures.Ranking):
    pass


class CallPage(BaseModel):
    calls: list[queries.CallSummary]
    next: int | None = Field(description="The `before` value for the next page, or null on the last page.")
    index: IndexStatus


@router.get("/audit/calls", name="list_calls", response_model=CallPage)
async def list_calls(
    request: Request, caller: ApproverOrAuditorCaller, query: Annotated[RecordSearchQuery, Query()]
) -> Response:
    """List calls, newest first. An approver gets only the calls that were put to approvers."""
    auditor = await get_indexed_auditor(request, caller)
    selection = replace(query.to_selection(), put_to_approvers=caller.credential.role != "auditor")
    return json_io.build_response(
        await auditor.list_calls(
            selection, limit=query.limit, before=query.before or None, index_timeout=UPDATE_TIMEOUT
        )
    )


@router.get("/figures", name="figures", response_model=OverviewResponse)
async def get_overview(
    request: Request, caller: ApproverOrAuditorCaller, query: Annotated[FigureQuery, Query()]
) -> Response:
    """Count an interval's calls by state, gate, refusal code and time. The default is the last hour."""
    auditor = await get_indexed_auditor(request, caller)
    matcher, base, interval = await _resolve_query(auditor, caller, query)
    overview = await auditor.call_index.run_query(lambda db: figures.compute_overview(db, matcher, base))
    return json_io.build_response({**interval, **overview})


@router.get("/figures/{dimension}", name="ranking", response_model=RankingResponse)
async def get_ranking(
    request: Request,
    caller: ApproverOrAuditorCaller,
    dimension: Literal["agents", "tools"],
    query: Annotated[RankingQuery, Query()],
) -> Response:
    """Rank the agents or the tools by their calls, refusals or spend in an interval."""
    auditor = await get_indexed_auditor(request, caller)
    matcher, base, interval = await _resolve_query(auditor, caller, query)
    column: figures.Dimension = "agent" if dimension == "agents" else "tool"
    page = slice(query.offset, query.offset + query.limit)
    ranking = await auditor.call_index.run_query(
        lambda db: figures.compute_ranking(db, matcher, base, column, query.sort, page)
    )
    return json_io.build_response({**interval, **ranking})


async def _resolve_query(
    auditor: Auditor, caller: Caller, query: FigureQuery
) -> tuple[RecordMatcher, figures.CallFilter, _Interval]:
    """Fix the interval, so that a figure's filter selects the same calls when it is used later."""
    names = query.model_dump(include={"agent", "tool", "person"}, exclude_defaults=True)
    is_approver = caller.credential.role != "auditor"
    if query.person and is_approver:
        raise ForbiddenError("`person` needs the auditor role: figures count calls that approvers cannot see")
    if query.until and not query.since:
        raise ConfigError("`until` needs `since`")
    now = auditor.log.get_time_ms()
    selection = Selection(query.since or "1h", query.until or times.to_datetime(now), tz=query.tz, **names)
    matcher = RecordMatcher(selection, now)
    matcher.excludes_unconfirmed = is_approver
    since, until = times.to_text(matcher.since or 0), times.to_text(matcher.until or 0)
    status = await auditor.call_index.update_index(UPDATE_TIMEOUT)
    # Calls reach the chain after their time, so the filter also names the last call that is counted.
    matcher.before = await auditor.call_index.run_query(queries.get_end_id)
    base = names | {"since": since, "until": until, "before": str(matcher.before)}
    return matcher, base, _Interval(since=since, until=until, index=status)
