"""`gateline call`, `wait`, `confirm` and `withdraw`: the harness's operations as shell commands."""

import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateline.cli.event_loop import run_with_client
from gateline.cli.options import (
    ContextOption,
    CredentialFile,
    GrantFile,
    GrantToken,
    JsonOption,
    TenantOption,
    create_grant_reader,
    parse_json_object,
)
from gateline.cli.output import print_json, print_text, to_json_text
from gateline.cli.verdict_prompt import ask_on_terminal, is_stdin_terminal
from gateline.config.files import read_text
from gateline.core.errors import ConfigError, NotFoundError

if TYPE_CHECKING:
    from gateline.client.gateway import Gateway
    from gateline.client.result import Result

app = typer.Typer()

CallId = Annotated[str, typer.Argument(metavar="ID", help="The id that `call` printed.")]
Timeout = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help="Stop waiting after this, such as 30s. The call may still run."),
]


@app.command("call")
def call_tool(
    tool: str,
    arguments: Annotated[
        str, typer.Argument(metavar="JSON", help="An object, @FILE, or - for standard input.")
    ] = "{}",
    tenant: TenantOption = None,
    grant: GrantToken = None,
    grant_file: GrantFile = None,
    key: Annotated[str | None, typer.Option(help="The idempotency key, if the tool requires one.")] = None,
    retry_of: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="An earlier attempt, if the context has changed.")
    ] = None,
    context: ContextOption = None,
    mode: Annotated[str | None, typer.Option(help="paper (the default) or simulation.")] = None,
    as_of: Annotated[str | None, typer.Option(metavar="TIME", help="RFC 3339, for the policy.")] = None,
    rationale: Annotated[
        str | None, typer.Option(help="The reason for the call. Approvers see it marked as untrusted.")
    ] = None,
    timeout: Timeout = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="If approval is required, wait for the decision.")
    ] = False,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Propose a tool call, and print its result. Fails unless the result is OK."""
    from gateline.client.gateway import DEFAULT_TIMEOUT
    from gateline.core.codes import Code, Status

    token, timeout_seconds = create_grant_reader(grant, grant_file)(), _parse_timeout(timeout)
    parsed_arguments = parse_json_object(_read_json_argument(arguments), "the arguments")
    context_values = parse_json_object(context and _read_json_argument(context), "--context")

    async def run_call(gateway: Gateway) -> Result:
        start_time = time.monotonic()
        result = await gateway.call(
            tool,
            parsed_arguments,
            grant=token,
            context=context_values,
            mode=mode,
            as_of=as_of,
            idempotency_key=key,
            retry_of=retry_of,
            rationale=rationale,
            timeout=DEFAULT_TIMEOUT if timeout_seconds is None else timeout_seconds,
        )
        remaining_seconds = (
            None if timeout_seconds is None else timeout_seconds - (time.monotonic() - start_time)
        )
        if (
            wait
            and not result.confirmation
            and result.status in (Status.APPROVAL_REQUIRED, Status.PENDING)
            and (remaining_seconds is None or remaining_seconds > 0)
        ):
            print_text(f"{result.status}: waiting for {result.approval_id or result.id}", error=True)
            return await gateway.wait(result.id, timeout=remaining_seconds, until_confirmation=True)
        return result

    result = _run_and_print(tenant, credential, run_call, as_json=as_json)
    # With a detail, the tool's key is made of arguments, and the detail names the one that is missing.
    if result.code is Code.IDEMPOTENCY_KEY_REQUIRED and result.detail is None and not as_json:
        print_text("to send one: add --key KEY, and use the same KEY only to retry this call")
    if not result.ok:
        raise typer.Exit(1)


@app.command("wait")
def wait_for_call(
    call_id: CallId,
    tenant: TenantOption = None,
    timeout: Timeout = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Wait for a call's final result. Fails unless it is OK."""
    timeout_seconds = _parse_timeout(timeout)
    if not _run_and_print(
        tenant, credential, lambda gateway: gateway.wait(call_id, timeout=timeout_seconds), as_json=as_json
    ).ok:
        raise typer.Exit(1)


@app.command("confirm")
def confirm_call(
    call_id: CallId,
    tenant: TenantOption = None,
    grant: GrantToken = None,
    grant_file: GrantFile = None,
    digest: Annotated[
        str | None, typer.Option(help="The digest that the person was shown. Required without a terminal.")
    ] = None,
    decline: Annotated[bool, typer.Option("--decline", help="Decline the call.")] = False,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Answer for the person for whom a parked call was made. Without --digest, show it and prompt first."""
    from gateline.core.codes import Code, Status

    token = create_grant_reader(grant, grant_file)()
    if digest is None and not (decline or is_stdin_terminal()):
        raise ConfigError("standard input is not a terminal: pass the --digest that the person was shown")

    async def run_confirm(gateway: Gateway) -> Result:
        if digest is not None:
            return await gateway.confirm_call(call_id, grant=token, accept=not decline, digest=digest)
        parked = await gateway.wait(call_id, timeout=0)
        if parked.confirmation is None:
            raise NotFoundError(f"call {call_id} is not waiting for a confirmation: it is {parked.status}")
        accept = not decline and ask_on_terminal(parked.confirmation.format_prompt(), "Make this call?")
        return await gateway.confirm_call(parked, grant=token, accept=accept)

    result = _run_and_print(tenant, credential, run_confirm, as_json=as_json)
    if not (
        result.code is Code.CONFIRMATION_DECLINED
        if decline
        else result.status in (Status.OK, Status.APPROVAL_REQUIRED)
    ):
        raise typer.Exit(1)


@app.command("withdraw")
def withdraw_call(
    call_id: CallId,
    tenant: TenantOption = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Withdraw a call that is waiting for approval."""
    _run_and_print(tenant, credential, lambda gateway: gateway.withdraw(call_id), as_json=as_json)


def _run_and_print(
    tenant: str | None,
    credential: Path | None,
    operation: Callable[[Gateway], Awaitable[Result]],
    *,
    as_json: bool,
) -> Result:
    from gateline.client.gateway import Gateway

    result = run_with_client(Gateway.connect(tenant, credential=credential), operation)
    if as_json:
        print_json(result.to_json())
        return result
    print_text(f"{result.status}{f' ({result.code})' if result.code else ''}: {result.message}")
    print_text(f"id: {result.id}")
    if result.replayed:
        print_text("replayed: this is an earlier call's result, and nothing ran")
    if result.approval_id:
        print_text(f"request: {result.approval_id}")
    for label, value in (("detail", result.detail), ("output", result.output)):
        if value is not None:
            print(f"{label}: {to_json_text(value.unwrap_untrusted())}")
    if request := result.confirmation:
        print(request.format_prompt())
        print_text(f"to confirm: gateline confirm {result.id} --digest {request.digest}")
    return result


def _read_json_argument(argument: str) -> str:
    if argument != "-":
        text = read_text(Path(argument[1:])) if argument.startswith("@") else argument
    else:
        try:
            text = sys.stdin.buffer.read().decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError("standard input is not UTF-8 text") from None
    if not text.strip():
        # An earlier command in the pipeline probably failed. Defaulting to {} would hide that failure.
        raise ConfigError("the JSON is empty: write {} for an empty object")
    return text


def _parse_timeout(text: str | None) -> float | None:
    from gateline.core.durations import parse_duration

    if text is None:
        return None
    return float(text) if text.replace(".", "", 1).isdecimal() else parse_duration(text)
