"""`gateline approvals`."""

from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from gateline.cli import verdict_prompt
from gateline.cli.options import CredentialFile, JsonOption, TenantOption
from gateline.cli.output import print_json, print_result
from gateline.cli.verdict_prompt import ApproverName, KeyFile, Note, RequestId, SkipConfirmation
from gateline.core.search_text import parse_query

if TYPE_CHECKING:
    from gateline.client.approver import Approver

app = typer.Typer(name="approvals", help="Decide calls that require approval.", no_args_is_help=True)


@app.command("list")
def list_requests(
    tenant: TenantOption = None,
    text: Annotated[str | None, typer.Option(help="Only requests with this text, ignoring case.")] = None,
    approver_name: ApproverName = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """List the parked calls, oldest first."""
    query = parse_query(text)
    requests = verdict_prompt.run_read_only(
        tenant, approver_name, credential, lambda approver: approver.pending()
    )
    requests = [request for request in requests if not query or query in request.build_search_text()]
    verdict_prompt.print_requests(
        requests, ["id", "agent", "tool", "signed", "expires", "arguments"], as_json=as_json
    )


app.command("show")(verdict_prompt.show_request)


@app.command("approve")
def approve_request(
    request_id: RequestId,
    tenant: TenantOption = None,
    approver_name: ApproverName = None,
    note: Note = None,
    skip_confirmation: SkipConfirmation = False,
    key_file: KeyFile = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Approve one call with exactly these arguments. On a terminal, show them and prompt first."""

    async def run_approve(approver: Approver) -> None:
        request = verdict_prompt.require_kind(await approver.show(request_id), "approval")
        if verdict_prompt.is_stdin_terminal() and not skip_confirmation:
            verdict_prompt.confirm_request(request, "Approve this call?")
        await approver.approve(request, note)
        missing_approval_count = request.needed - len(request.signed) - 1
        text = f"approved {request.id}" + (
            f": it needs {missing_approval_count} more" if missing_approval_count > 0 else ""
        )
        print_result(
            text, {"id": request.id, "decision": "approve", "digest": request.digest}, as_json=as_json
        )

    verdict_prompt.run_with_signing_key(tenant, approver_name, credential, key_file, run_approve)


@app.command("reject")
def reject_request(
    request_id: RequestId,
    tenant: TenantOption = None,
    approver_name: ApproverName = None,
    note: Note = None,
    key_file: KeyFile = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Reject a call. One rejection closes the request, and the caller receives the note."""

    async def run_reject(approver: Approver) -> None:
        request = verdict_prompt.require_kind(await approver.show(request_id), "approval")
        await approver.reject(request, note)
        fields = {"id": request.id, "decision": "reject", "digest": request.digest}
        print_result(f"rejected {request.id}", fields, as_json=as_json)

    verdict_prompt.run_with_signing_key(tenant, approver_name, credential, key_file, run_reject)


@app.command("watch")
def watch_requests(
    tenant: TenantOption = None,
    approver_name: ApproverName = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Print all open requests, including unknown outcomes, then stream changes until Ctrl-C."""
    from gateline.client.requests import ClosedRequest

    async def run_watch(approver: Approver) -> None:
        async for event in approver.watch():
            if isinstance(event, ClosedRequest):
                text = f"closed {event.id}: {event.how}{f' by {event.by}' if event.by else ''}\n"
                print_result(text, {"state": "closed", **event.to_json()}, as_json=as_json)
            elif as_json:
                print_json({"state": "open", **event.to_json()})
            else:
                print(f"open {event.kind}", *verdict_prompt.format_evidence(event), "", sep="\n", flush=True)

    with suppress(KeyboardInterrupt):
        verdict_prompt.run_read_only(tenant, approver_name, credential, run_watch)
