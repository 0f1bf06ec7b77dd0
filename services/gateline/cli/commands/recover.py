"""`gateline recover`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateline.cli.event_loop import run_with_client
from gateline.cli.options import CredentialFile, JsonOption
from gateline.cli.output import print_json, print_text, print_warnings
from gateline.core import times

if TYPE_CHECKING:
    from gateline.runtime.backup.recover import TenantRecovery

app = typer.Typer()


@app.command("recover")
def recover_deployment(
    exports: Annotated[
        list[Path] | None,
        typer.Option("--audit-export", metavar="FILE", help="An export from after the backup. Repeatable."),
    ] = None,
    accept_data_loss: Annotated[
        bool, typer.Option("--accept-data-loss", help="Confirm the loss of what no export covers.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long to wait for the stages in each step.")
    ] = 600,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Let a restored deployment take calls again. It ends every earlier grant."""
    from gateline.runtime.backup.recover import Recoverer

    summary = run_with_client(
        Recoverer.connect(credential=credential),
        lambda recoverer: recoverer.recover_deployment(
            exports or (), accept_data_loss=accept_data_loss, timeout=timeout
        ),
    )
    tenants = [_describe_tenant(recovery) for recovery in summary.tenants]
    if as_json:
        print_json({"recovered": summary.is_recovered, "tenants": tenants, "warnings": summary.warnings})
    else:
        for tenant in tenants:
            _print_tenant(tenant)
        print_warnings(summary.warnings)
    if not summary.is_recovered:
        print_text(
            "error: nothing was changed. A WRITE in an interval that no export covers can run again, and a"
            " revocation or an erasure there is undone. Pass --accept-data-loss to go on",
            error=True,
        )
        raise typer.Exit(1)
    if not as_json:
        print_text("recovered: every earlier grant has ended, so issue new ones")


def _describe_tenant(recovery: TenantRecovery) -> dict[str, Any]:
    return {
        "tenant": recovery.tenant,
        "since": recovery.since and times.to_text(recovery.since),
        "until": times.to_text(recovery.until),
        "restored": dict(recovery.counts),
        "unknown": [call["call"] for call in recovery.unknown_calls],
        "not_restored": dict(recovery.actions.omitted_counts),
    }


def _print_tenant(tenant: dict[str, Any]) -> None:
    print_text(f"{tenant['tenant']}: no export covers {tenant['since'] or 'the backup'} to {tenant['until']}")
    for label, counts in (
        ("from the exports", tenant["restored"]),
        ("not restored, so repeat by hand", tenant["not_restored"]),
    ):
        if counts:
            print_text(f"  {label}: {', '.join(f'{name} {count:,}' for name, count in counts.items())}")
    if tenant["unknown"]:
        print_text(f"  WRITEs with an unknown outcome, for `gateline outcomes`: {len(tenant['unknown']):,}")
