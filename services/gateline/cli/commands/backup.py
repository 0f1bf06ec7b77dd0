"""`gateline backup`."""

from pathlib import Path
from typing import Annotated

import typer

from gateline.cli.operator_commands import run_as_operator
from gateline.cli.options import CredentialFile, JsonOption
from gateline.cli.output import print_json, print_text

app = typer.Typer()


@app.command("backup")
def back_up_deployment(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="The longest pause of intake, before it fails.")
    ] = 20,
    credential: CredentialFile = None,
    as_json: JsonOption = False,
) -> None:
    """Copy the running deployment and its credentials to a directory."""
    import signal

    from gateline.core import times
    from gateline.runtime.backup.create import create_backup

    # As for Ctrl-C, so that intake resumes immediately and the partial backup is deleted.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    summary = run_as_operator(
        credential, lambda operator: create_backup(operator, directory, timeout=timeout)
    )
    time = times.to_text(summary.time)
    if as_json:
        print_json(
            {
                "directory": str(directory),
                "time": time,
                "digest": summary.digest,
                "bytes": summary.size,
                "paused_ms": summary.pause_ms,
            }
        )
    else:
        print_text(
            f"backed up to {directory} as of {time}: {summary.size / 1e6:,.1f} MB;"
            f" intake was paused for {summary.pause_ms / 1000:.1f} s"
        )
        print_text(f"digest: {summary.digest}")
