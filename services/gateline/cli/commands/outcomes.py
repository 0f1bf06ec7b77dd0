"""`gateline outcomes`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateline.cli import verdict_prompt
from gateline.cli.options import CredentialFile, JsonOption, TenantOption
from gateline.cli.output import print_result, print_text
from gateline.cli.verdict_prompt import ApproverName, KeyFile, Note, RequestId, SkipConfirmation
from gateline.core import times
from gateline.core.errors import ConfigError

if TYPE_CHECKING:
    from gateline.client.approver import Approver
    from gateline.client.requests import ApprovalRequest

app = typer.Typer(name="outcomes", help="Resolve WRITEs whose outcome is unknown.", no_args_is_help=True)


@app.command("list")
def list_outcomes(
    tenant: TenantOption = None,
    approver_name: ApproverName = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """List the calls whose outcome is unknown, oldest first."""

    async def read_outcomes(approver: Approver) -> tuple[list[ApprovalRequest], list[dict[str, Any]]]:
        return await approver.outcomes(), await approver.list_reconciling_calls()

    requests, reconciling_calls = verdict_prompt.run_read_only(
        tenant, approver_name, credential, read_outcomes
    )
    verdict_prompt.print_requests(
        requests, ["id", "agent", "tool", "opened", "arguments", "reasons"], as_json=as_json
    )
    requested_ids = {request.call for request in requests}
    for call in reconciling_calls:
        if call["id"] not in requested_ids:
            print_text(
                f"note: call {call['id']} of {call['agent']} to {call['tool']} has been unknown since"
                f" {times.to_text(call['since'])}. Its reconciler is still asked,"
                " so it cannot be resolved yet",
                error=True,
            )


app.command("show", help="Show all the evidence for one call.")(verdict_prompt.show_request)


@app.command("resolve")
def resolve_outcome(
    request_id: RequestId,
    done: Annotated[bool, typer.Option("--done", help="The call took effect. A retry is replayed.")] = False,
    not_done: Annotated[
        bool, typer.Option("--not-done", help="The call had no effect. A retry runs the tool.")
    ] = False,
    tenant: TenantOption = None,
    approver_name: ApproverName = None,
    note: Note = None,
    skip_confirmation: SkipConfirmation = False,
    key_file: KeyFile = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Sign a call's actual outcome, after checking the system that the tool writes to."""
    if done == not_done:
        raise ConfigError("pass either --done or --not-done")
    decision, decision_label = ("done", "done") if done else ("not_done", "not done")

    async def run_resolve(approver: Approver) -> None:
        request = verdict_prompt.require_kind(await approver.show(request_id), "outcome")
        if verdict_prompt.is_stdin_terminal() and not skip_confirmation:
            verdict_prompt.confirm_request(request, f"Record this call as {decision_label}?")
        await approver.resolve(request, done=done, note=note)
        fields = {"id": request.id, "decision": decision, "digest": request.digest}
        print_result(f"resolved {request.id} as {decision_label}", fields, as_json=as_json)

    verdict_prompt.run_with_signing_key(tenant, approver_name, credential, key_file, run_resolve)
