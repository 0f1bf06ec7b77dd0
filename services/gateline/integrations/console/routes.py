"""Assembles the console: its static files, and the JSON API that its pages read."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response

from gateline.auditor import Auditor
from gateline.client.session import TenantSession
from gateline.core.errors import NotFoundError
from gateline.integrations.console import call_export, formatting, inbox, sign_in
from gateline.integrations.console.identity import SignedInUser, User
from gateline.integrations.console.sessions import SessionManager
from gateline.integrations.console.used_tokens import UsedTokenStore
from gateline.integrations.console.visibility import get_call_history_for_approver
from gateline.integrations.http import approvals, audit, figures, json_io, monitoring
from gateline.integrations.http.callers import Caller, ForbiddenError
from gateline.integrations.http.inbox import ApprovalInbox
from gateline.integrations.http.person_names import insert_names
from gateline.integrations.http.view import get_latest_snapshot
from gateline.stream.log import Partition

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}


async def _require_same_origin(request: Request) -> None:
    request.app.state.sessions.check_origin(request)


async def _use_session_credential(request: Request, user: SignedInUser) -> None:
    """Lets a handler of `/v1` serve a session. The handler still checks the credential's role."""
    request.scope["caller"] = user.caller


async def _get_tenant_auditor(request: Request, user: SignedInUser) -> Caller:
    """Returns the tenant's auditor. It can read every call, so routes must filter results for approvers."""
    auditor: Caller = await request.app.state.callers.find_auditor(user.caller.tenant)
    return auditor


TenantAuditor = Annotated[Caller, Depends(_get_tenant_auditor)]

static_router = APIRouter()
api_router = APIRouter(prefix="/console/api", dependencies=[Depends(_use_session_credential)])
api_router.include_router(inbox.router)
api_router.post("/inbox/{request_id}")(approvals.submit_verdict)
api_router.get("/stages")(monitoring.get_pipeline_status)
api_router.get("/alerts")(monitoring.get_alerts)
api_router.get("/figures")(figures.get_overview)
api_router.get("/figures/{dimension}")(figures.get_ranking)
api_router.get("/calls")(figures.list_calls)
api_router.get("/export/calls")(call_export.export_calls)
api_router.get("/export/records")(audit.export_records)


def add_console(app: FastAPI, url: str, session_directory: Path | None = None) -> None:
    """Adds the console's routes to `app`. Requests for a host other than that of `url` are rejected."""
    app.state.used_tokens, app.state.sign_in_methods = UsedTokenStore(session_directory), []
    app.state.sessions = SessionManager(url, app.state.callers, app.state.used_tokens)
    app.state.files = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}
    for routes in (sign_in.router, api_router, static_router):
        app.include_router(routes, include_in_schema=False, dependencies=[Depends(_require_same_origin)])


@static_router.get("/")
@static_router.get("/console/{name}")
async def get_static_file(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    if name not in request.app.state.files:
        raise NotFoundError("the console has no static file with this name")
    return Response(request.app.state.files[name], media_type=_MEDIA_TYPES[name.rpartition(".")[2]])


@api_router.get("/status")
async def get_status(request: Request, user: SignedInUser) -> Response:
    """Pages poll this route, and reload their data when `version` changes. It is equal on all replicas."""
    caller = user.caller
    topics = {"health": caller, f"views.{caller.tenant}": caller}
    if user.is_approver:
        topics[f"approvals.{caller.tenant}"] = caller
    if auditor := await _find_optional_auditor(request, user):
        topics[f"audit.{caller.tenant}"] = auditor
    version = [
        await (await reader.get_client(TenantSession)).log.fetch_end_offsets([Partition(topic)])
        for topic, reader in topics.items()
    ]
    requests = (await ApprovalInbox.load_for_caller(caller)).list_requests() if user.is_approver else []
    time = (await caller.get_client(TenantSession)).log.get_time_ms()
    return json_io.build_response({"version": str(version), "time": time, "open_requests": len(requests)})


async def _find_optional_auditor(request: Request, user: User) -> Caller | None:
    try:
        return await _get_tenant_auditor(request, user)
    except ForbiddenError:
        return None


@api_router.get("/view")
async def get_caps(request: Request, user: SignedInUser) -> Response:
    snapshot = await get_latest_snapshot(user.caller)
    caps = snapshot and await insert_names(request, user.caller, snapshot["caps"])
    return json_io.build_response({"caps": caps})


@api_router.get("/audit")
async def search_records(
    request: Request, user: SignedInUser, query: Annotated[audit.RecordSearchQuery, Query()]
) -> Response:
    return await audit.handle_record_search(request, user.caller, query)


@api_router.get("/chain")
async def get_chain_status(auditor: TenantAuditor) -> Response:
    return await audit.get_chain_status(auditor)


@api_router.post("/chain")
async def start_verification(auditor: TenantAuditor) -> Response:
    return await audit.start_verification(auditor)


@api_router.get("/calls/{call_id}")
async def get_call_history(call_id: str, user: SignedInUser, auditor: TenantAuditor) -> Response:
    get_history = get_call_history_for_approver if user.is_approver else Auditor.show
    return json_io.build_response(
        formatting.format_call_history(await get_history(await auditor.get_client(Auditor), call_id))
    )
