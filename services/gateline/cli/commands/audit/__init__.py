"""`gateline audit`."""

import os
import sys
from contextlib import AsyncExitStack, aclosing
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateline.cli.commands.audit import formatting
from gateline.cli.commands.audit.feed_output import write_feed
from gateline.cli.event_loop import run_coroutine, run_with_client
from gateline.cli.operator_commands import resolve_tenant, run_as_operator
from gateline.cli.options import CredentialFile, JsonOption, TenantOption, parse_json_object
from gateline.cli.output import print_json, print_text
from gateline.core.errors import ConfigError, CredentialError

if TYPE_CHECKING:
    from gateline.auditor import Auditor, ReplayReport, Report, ShadowRun
    from gateline.client.operator import Operator

app = typer.Typer(
    name="audit", help="Verify, inspect and erase a tenant's audit records.", no_args_is_help=True
)

ExportFile = Annotated[Path | None, typer.Option("--file", help="Read an export file instead of the broker.")]


class ExportFormat(StrEnum):
    JSONL = "jsonl"
    CSV = "csv"


class FailOn(StrEnum):
    ANY = "any"
    LOOSER = "looser"
    STRICTER = "stricter"


def _connect_auditor(tenant: str | None, credential: Path | None) -> Auditor:
    from gateline.auditor import Auditor

    return Auditor.connect(tenant, credential=credential)


@app.command("verify")
def verify_audit_chain(
    tenant: TenantOption = None,
    file: ExportFile = None,
    anchors: Annotated[
        list[Path] | None,
        typer.Option("--anchor", help="An anchor file, or a directory of them. Repeatable."),
    ] = None,
    head_keys: Annotated[
        list[str] | None, typer.Option("--head-key", help="Trust only this public key for heads. Repeatable.")
    ] = None,
    journal: Annotated[
        bool | None,
        typer.Option(help="Compare with the journal. Default: if an operator's credential is available."),
    ] = None,
    hashes_only: Annotated[
        bool, typer.Option("--hashes-only", help="Skip the conduct and payload checks.")
    ] = False,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Verify the audit chain's integrity, and that every recorded action was authorized."""
    from gateline.auditor import verify_export
    from gateline.client.credentials import find_credential
    from gateline.client.operator import Operator

    async def verify_topics(**options: Any) -> Report:
        async with AsyncExitStack() as stack:
            auditor, operator = await stack.enter_async_context(_connect_auditor(tenant, credential)), None
            if journal or (journal is None and credential is None and not hashes_only):
                try:
                    operator = await stack.enter_async_context(Operator.connect())
                except CredentialError:
                    if journal:
                        raise
            return await auditor.verify(anchors or (), operator=operator, **options)

    if file and journal:
        raise ConfigError("--journal cannot be combined with --file: it is compared with the audit topic")
    if file and credential:
        auditor_credential = find_credential("auditor", tenant, source=credential)
        tenant, head_keys = auditor_credential.tenant, head_keys or auditor_credential.head_keys
    with formatting.show_progress_bar("verifying") as progress:
        options: dict[str, Any] = {
            "head_keys": head_keys or (),
            "hashes_only": hashes_only,
            "progress": progress,
        }
        if file:
            report = verify_export(file, anchors or (), tenant=tenant, **options)
        else:
            report = run_coroutine(verify_topics(**options))
    if as_json:
        print_json(report.to_json())
    else:
        formatting.print_verification_report(report)
    raise typer.Exit(0 if report.ok else 1)


@app.command("export")
def export_records(
    tenant: TenantOption = None,
    since: Annotated[str | None, typer.Option(help="A time, a date (UTC), or 24h for a day ago.")] = None,
    until: Annotated[
        str | None, typer.Option(help="Like --since. A time is exclusive; a date includes that day.")
    ] = None,
    agent: Annotated[str | None, typer.Option(help="Only this agent's records.")] = None,
    tool: Annotated[str | None, typer.Option(help="Only this tool's records.")] = None,
    outcome: Annotated[str | None, typer.Option(help="A status such as DENIED, or a code.")] = None,
    text: Annotated[str | None, typer.Option(help="Only calls with this text, ignoring case.")] = None,
    person: Annotated[str | None, typer.Option(help="Only calls on behalf of this person.")] = None,
    approver: Annotated[str | None, typer.Option(help="Only this approver's decisions.")] = None,
    gate: Annotated[str | None, typer.Option(help="Only this gate's refusals.")] = None,
    tz: Annotated[
        str | None, typer.Option(help="The IANA zone of --since and --until. Default: UTC.")
    ] = None,
    export_format: Annotated[
        ExportFormat, typer.Option("--format", help="Only jsonl can be verified.")
    ] = ExportFormat.JSONL,
    payloads: Annotated[
        bool,
        typer.Option("--payloads", help="Add arguments, outputs and other content, and the signed head."),
    ] = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep running, and write each record as a self-contained event.")
    ] = False,
    cursor: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where --follow saves its position, and resumes from.")
    ] = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Write the chain, or the records that match, to standard output."""
    from gateline.auditor import Selection
    from gateline.auditor.call_index.location import find_server_index
    from gateline.client.credentials import find_home

    async def run_export() -> None:
        async with _connect_auditor(tenant, credential) as auditor:
            if not (credential or os.environ.get("GATELINE_CREDENTIAL")):  # It may be another deployment's.
                auditor.index_path = find_server_index(find_home(), auditor.tenant)
            selection = Selection(
                since,
                until,
                agent,
                tool,
                outcome,
                text=text,
                person=person,
                approver=approver,
                gate=gate,
                tz=tz,
            ).resolve_times(auditor.log.get_time_ms())
            if cursor:
                await write_feed(auditor.follow(cursor, selection, payloads=payloads))
                return
            formatting.print_time_range(selection)
            with formatting.show_progress_bar("exporting", enabled=not sys.stdout.isatty()) as progress:
                lines = auditor.export(
                    selection, format=export_format.value, payloads=payloads, progress=progress
                )
                async with aclosing(lines):
                    async for line in lines:
                        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()

    if follow and cursor is None:
        raise ConfigError("--follow requires --cursor FILE, in which it saves its position")
    if cursor is not None and not follow:
        raise ConfigError("--cursor requires --follow")
    if follow and export_format is ExportFormat.CSV:
        raise ConfigError("--follow cannot be combined with --format csv")
    if as_json and export_format is ExportFormat.CSV:
        raise ConfigError("--json cannot be combined with --format csv")
    run_coroutine(run_export())


@app.command("anchor")
def export_anchor(
    tenant: TenantOption = None,
    to: Annotated[str | None, typer.Option(help="A directory, or an https:// URL to POST to.")] = None,
    every: Annotated[
        str | None, typer.Option(help="Keep running, and anchor each new head at this interval: 10m, 1h.")
    ] = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Export the signed chain head, to store where the operator cannot modify it."""

    async def run_anchor() -> None:
        async with (
            _connect_auditor(tenant, credential) as auditor,
            aclosing(auditor.anchor_every(every or 1, to)) as anchors,
        ):
            async for anchor in anchors:
                if as_json or to is None:
                    print_json(anchor.to_json())
                else:
                    print_text(f"anchored {anchor.tenant} at record {anchor.seq}: {anchor.hash}")
                if every is None:
                    return

    run_coroutine(run_anchor())


@app.command("show")
def show_call(
    call_id: Annotated[str, typer.Argument(metavar="ID", help="The call's id.")],
    tenant: TenantOption = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Show one call's audit history, gate by gate."""
    call_history = run_with_client(
        _connect_auditor(tenant, credential), lambda auditor: auditor.show(call_id.strip().lower())
    )
    (print_json if as_json else formatting.print_call_history)(call_history)


@app.command("replay")
def replay_decisions(
    tenant: TenantOption = None,
    policy: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="A candidate policy: Rego or Cedar rules, or module:object."),
    ] = None,
    engine: Annotated[
        str | None,
        typer.Option(help="The recorded module:object that may be imported; or opa or cedar, for --policy."),
    ] = None,
    since: Annotated[
        str | None, typer.Option(help="Only decisions from this time, date (UTC), or 24h for a day ago.")
    ] = None,
    policy_data: Annotated[
        str | None, typer.Option(metavar="JSON", help="Candidate values for keys of input.tenant.")
    ] = None,
    follow: Annotated[
        bool,
        typer.Option("--follow", help="Shadow mode: evaluate --policy on live calls, until Ctrl-C."),
    ] = False,
    fail_on: Annotated[FailOn, typer.Option(help="Which differences fail the command.")] = FailOn.ANY,
    file: ExportFile = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Re-evaluate the policy for every recorded call, and report the differences. No tool runs."""
    from gateline.auditor import replay_export

    data_overrides = parse_json_object(policy_data, "--policy-data")

    async def run_replay() -> ReplayReport:
        if follow:
            if policy is None or file or data_overrides:
                raise ConfigError("--follow requires --policy, and cannot have --file or --policy-data")
            async with _connect_auditor(tenant, credential) as auditor:
                shadow_run = auditor.shadow_policy(policy, since=since, engine=engine)
                return await _print_differences_until_stopped(shadow_run, auditor.tenant, as_json)
        with formatting.show_progress_bar("replaying") as progress:
            if file:
                return await replay_export(
                    file,
                    policy,
                    engine=engine,
                    tenant=tenant,
                    since=since,
                    policy_data=data_overrides,
                    progress=progress,
                )
            async with _connect_auditor(tenant, credential) as auditor:
                return await auditor.replay(
                    policy, engine=engine, since=since, policy_data=data_overrides, progress=progress
                )

    report = run_coroutine(run_replay())
    passed = report.complete and not any(
        fail_on in (FailOn.ANY, difference.direction) for difference in report.differences
    )
    if as_json:
        print_json(report.to_json() | {"ok": passed})
    else:
        formatting.print_replay_report(report)
    raise typer.Exit(0 if passed else 1)


async def _print_differences_until_stopped(shadow_run: ShadowRun, tenant: str, as_json: bool) -> ReplayReport:
    from gateline.runtime.process import create_stop_event, run_unless_stopped

    async def print_differences() -> None:
        async for difference in shadow_run:
            if as_json:
                print_json(difference.to_json())
            else:
                formatting.print_call_difference(difference)

    async with shadow_run:
        stop_event = create_stop_event()
        version = shadow_run.candidate.version[:12]
        print_text(f"shadowing {tenant} with candidate {version}; Ctrl-C prints the summary", error=True)
        await run_unless_stopped(stop_event, print_differences())
    return shadow_run.build_report()


@app.command("changes")
def list_changes(
    tenant: TenantOption = None,
    since: Annotated[str | None, typer.Option(help="A time, a date (UTC), or 24h for a day ago.")] = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """List what operators did, oldest first: who, when, and the old and new values."""

    async def print_changes(auditor: Auditor) -> None:
        async with aclosing(auditor.read_changes(since)) as records:
            async for record in records:
                (print_json if as_json else formatting.print_operator_record)(record)

    run_with_client(_connect_auditor(tenant, credential), print_changes)


@app.command("erase")
def erase_calls(
    calls: Annotated[list[str] | None, typer.Argument(metavar="ID", help="Ids of calls or of runs.")] = None,
    subject: Annotated[
        list[str] | None,
        typer.Option(help="Erase every call with this context.subject, or this tool's subject. Repeatable."),
    ] = None,
    on_behalf_of: Annotated[
        list[str] | None,
        typer.Option("--on-behalf-of", "--person", help="Erase every call made for this person. Repeatable."),
    ] = None,
    session: Annotated[
        list[str] | None, typer.Option(help="Erase every call of the sessions with this name. Repeatable.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Return when the bytes have left the disks.")] = False,
    tenant: TenantOption = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Permanently erase the content of calls. Requires an operator's credential."""
    from gateline import auditor

    async def run_erase(operator: Operator) -> dict[str, Any]:
        call_ids = [call.strip().lower() for call in calls or ()]
        return await auditor.erase(
            operator,
            await resolve_tenant(operator, tenant),
            calls=call_ids,
            subject=subject,
            on_behalf_of=on_behalf_of,
            session=session,
            wait=wait,
            progress=formatting.print_erasure_progress if wait else None,
        )

    erasure = run_as_operator(credential, run_erase)
    (print_json if as_json else formatting.print_erasure)(erasure)
    if not erasure["is_recorded"]:
        raise typer.Exit(1)


@app.command("erasures")
def list_erasures(
    tenant: Annotated[str | None, typer.Option(help="List only this tenant's.")] = None,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """List each erasure: what it waits for, or when it was completed. Requires an operator's credential."""
    from gateline import auditor

    erasures = run_as_operator(credential, lambda operator: auditor.list_erasures(operator, tenant))
    if as_json:
        for erasure in erasures:
            print_json(erasure)
    else:
        formatting.print_erasures(erasures)
