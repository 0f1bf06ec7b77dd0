"""Shared by `approvals` and `outcomes`: print a request's evidence, confirm, and sign the verdict."""

import json
import sys
import termios
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateline.cli.event_loop import run_with_client
from gateline.cli.options import CredentialFile, JsonOption, TenantOption
from gateline.cli.output import print_json, print_rows, to_json_text
from gateline.config.files import read_text
from gateline.core.errors import GatelineError
from gateline.core.untrusted import escape_nonprintable

if TYPE_CHECKING:
    from gateline.client.approver import Approver
    from gateline.client.requests import ApprovalRequest


RequestId = Annotated[str, typer.Argument(metavar="ID")]
ApproverName = Annotated[str | None, typer.Option("--as", metavar="NAME", help="The approver's name.")]
Note = Annotated[str | None, typer.Option(help="A note to record with the decision.")]
SkipConfirmation = Annotated[bool, typer.Option("--yes", "-y", help="Skip the confirmation prompt.")]
KeyFile = Annotated[
    Path | None,
    typer.Option(envvar="GATELINE_KEY_FILE", help="The approver's secret key file, from `keys generate`."),
]

_MAX_PREVIEW_LENGTH = 80


def run_read_only[T](
    tenant: str | None,
    approver_name: str | None,
    credential: Path | None,
    operation: Callable[[Approver], Awaitable[T]],
) -> T:
    from gateline.client.approver import Approver

    return run_with_client(
        Approver.connect_read_only(tenant, approver_name, credential=credential), operation
    )


def run_with_signing_key[T](
    tenant: str | None,
    approver_name: str | None,
    credential: Path | None,
    key_file: Path | None,
    operation: Callable[[Approver], Awaitable[T]],
) -> T:
    from gateline.client.approver import Approver

    key = read_text(key_file).strip() if key_file else None
    return run_with_client(Approver.connect(tenant, approver_name, credential=credential, key=key), operation)


def is_stdin_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def confirm_request(request: ApprovalRequest, question: str) -> None:
    """Print the evidence and prompt with `question`. Raise `GatelineError` unless the user confirms."""
    if not ask_on_terminal("\n".join(format_evidence(request)), question):
        raise GatelineError("nothing was signed")


def ask_on_terminal(evidence: str, question: str) -> bool:
    print(evidence, file=sys.stderr)
    if sys.stdin.isatty():
        termios.tcflush(sys.stdin, termios.TCIFLUSH)  # Discard a "y" typed before the evidence was shown.
    return typer.confirm(question, err=True)


def require_kind(request: ApprovalRequest, kind: str) -> ApprovalRequest:
    if request.kind != kind:
        if request.kind == "outcome":
            raise GatelineError(
                f"request {request.id} is an unknown outcome: use `gateline outcomes resolve`"
            )
        raise GatelineError(
            f"request {request.id} is a parked call: use `gateline approvals approve` or `reject`"
        )
    return request


def show_request(
    request_id: RequestId,
    tenant: TenantOption = None,
    approver_name: ApproverName = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Show all the evidence for one request."""
    request = run_read_only(tenant, approver_name, credential, lambda approver: approver.show(request_id))
    if as_json:
        print_json(request.to_json())
    else:
        print("\n".join(format_evidence(request)), flush=True)


def print_requests(requests: list[ApprovalRequest], columns: list[str], *, as_json: bool) -> None:
    rows = [request.to_json() if as_json else _summarize_request(request) for request in requests]
    print_rows(rows, columns, as_json=as_json)


def format_evidence(request: ApprovalRequest) -> Iterator[str]:
    """Yield every field that the signature covers, untruncated.

    Each value is single-line JSON, so that untrusted text cannot imitate a field label.
    """
    yield f"request: {request.id}"
    yield f"tenant: {request.tenant}"
    yield f"agent: {escape_nonprintable(_format_requester(request))}"
    yield f"tool: {escape_nonprintable(request.tool)}"
    if action := request.action:
        yield escape_nonprintable(f"effect: {action['side_effect']}, tier {action['tier']}")
    yield from _format_section("arguments", request.get_converted_arguments())
    if original_arguments := request.get_original_arguments():
        yield from _format_section("as sent, before conversion", original_arguments)
    if request.defaults:
        yield from _format_section("left out, so the schema's defaults apply", request.defaults)
    if request.resource is not None:
        yield from _format_section("resource", request.resource)
    yield from _format_section("context", request.context)
    if request.session is not None:
        yield f"session: {to_json_text(request.session)}"
    if request.session_labels:
        yield f"session labels: {escape_nonprintable(', '.join(request.session_labels))}"
    if request.idempotency_key is not None:
        yield f"idempotency key: {to_json_text(request.idempotency_key)}"
    if request.rationale is not None:
        rationale_json = to_json_text(request.rationale.unwrap_untrusted())
        yield f"rationale (UNTRUSTED, the model's own words): {rationale_json}"
    yield from (f"reason: {to_json_text(reason)}" for reason in request.reasons)
    if request.policy:
        yield f"policy: {escape_nonprintable(request.policy)}"
    for scope, meters in request.usage.items():
        for meter, usage in meters.items():
            limit = "no limit" if usage["max"] is None else usage["max"]
            yield escape_nonprintable(
                f"{scope} {meter}: costs {usage['cost']}, with {usage['used']} used of {limit}"
            )
    if request.confirmed:
        yield f"confirmed by: {request.on_behalf_of}"
    if request.role:
        yield f"role: {escape_nonprintable(request.role)}"
    yield f"signed: {escape_nonprintable(_format_signatures(request))}"
    yield f"opened: {request.opened:%Y-%m-%d %H:%M:%S} UTC"
    if request.expires:
        yield f"expires: {request.expires:%Y-%m-%d %H:%M:%S} UTC"
    yield f"digest: {request.digest}"


def _format_section(title: str, values: dict[str, Any]) -> Iterator[str]:
    yield f"{title}:{'' if values else ' none'}"
    yield from (f"  {to_json_text(name)}: {to_json_text(value)}" for name, value in values.items())


def _summarize_request(request: ApprovalRequest) -> dict[str, Any]:
    arguments = json.dumps(request.get_converted_arguments(), ensure_ascii=False)
    if (truncated_length := len(arguments) - _MAX_PREVIEW_LENGTH) > 0:
        arguments = f"{arguments[:_MAX_PREVIEW_LENGTH]} [CUT: {truncated_length} more characters, see `show`]"
    return {
        "id": request.id,
        "agent": _format_requester(request),
        "tool": request.tool,
        "arguments": arguments,
        "signed": _format_signatures(request),
        "opened": f"{request.opened:%Y-%m-%d %H:%M} UTC",
        "expires": request.expires and f"{request.expires:%Y-%m-%d %H:%M} UTC",
        "reasons": request.reasons,
    }


def _format_requester(request: ApprovalRequest) -> str:
    return f"{request.agent} for {request.on_behalf_of}" if request.on_behalf_of else request.agent


def _format_signatures(request: ApprovalRequest) -> str:
    signer_names = f" ({', '.join(request.signed)})" if request.signed else ""
    return (
        f"{len(request.signed)} of {request.needed}{f' {request.role}' if request.role else ''}{signer_names}"
    )
