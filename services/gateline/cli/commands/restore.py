"""`gateline restore`."""

from pathlib import Path
from typing import Annotated

import typer

from gateline.cli.event_loop import run_coroutine
from gateline.cli.options import ConfigFile, JsonOption
from gateline.cli.output import print_json, print_text, print_warnings

app = typer.Typer()


@app.command("restore")
def restore_deployment(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="Written by `gateline backup`.")],
    digest: Annotated[
        str | None, typer.Option(help="The digest that `gateline backup` printed. Any other is refused.")
    ] = None,
    config_file: ConfigFile = None,
    as_json: JsonOption = False,
) -> None:
    """Restore a backup to the project's empty cluster. Calls are refused until `gateline recover`."""
    from gateline.config import load_config
    from gateline.core import times
    from gateline.embedded.restore import restore_project

    config = load_config(config_file, check_files=False)
    summary = run_coroutine(restore_project(config, directory, digest))
    time = times.to_text(summary.backup_time)
    if as_json:
        print_json({"time": time, "tenants": summary.tenants, "warnings": summary.warnings})
        return
    print_warnings(summary.warnings)
    print_text(f"restored the deployment as of {time}")
    print_text(
        "Calls are refused as recovery_required. Start the workers or `gateline up`, and then run"
        " `gateline recover --audit-export FILE` with each tenant's latest export."
    )
