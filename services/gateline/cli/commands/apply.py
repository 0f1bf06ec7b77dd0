"""`gateline apply`."""

from typing import TYPE_CHECKING, Annotated

import typer

from gateline.cli.event_loop import run_coroutine
from gateline.cli.options import AcceptDataLoss, ConfigFile, JsonOption
from gateline.cli.output import (
    format_count,
    print_changes,
    print_json,
    print_text,
    print_warnings,
    print_withheld_tools,
)

if TYPE_CHECKING:
    from gateline.core.catalog import Catalog
    from gateline.core.settings import Config

app = typer.Typer()


@app.command("apply")
def apply_project(
    config_file: ConfigFile = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the changes without applying them.")
    ] = False,
    print_acls: Annotated[
        bool, typer.Option("--print-acls", help="Only print the ACLs that external logins need.")
    ] = False,
    accept_data_loss: AcceptDataLoss = False,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long to wait for Kafka and OPA to start.")
    ] = 0,
    as_json: JsonOption = False,
) -> None:
    """Apply gateline.toml, the tools and the policy to the cluster."""
    from gateline.config import load_config
    from gateline.runtime.apply import apply_config, resolve_services
    from gateline.runtime.catalogs import read_catalogs
    from gateline.runtime.process import remove_secrets_from_environment

    config = load_config(config_file)
    if print_acls:
        _print_acls(config, as_json)
        return
    kafka, opa = resolve_services(config)
    remove_secrets_from_environment(config)
    catalogs = run_coroutine(read_catalogs(config, allow_unavailable=True))
    report = run_coroutine(
        apply_config(
            config,
            catalogs,
            kafka,
            opa,
            dry_run=dry_run,
            accept_data_loss=accept_data_loss,
            retry_timeout=wait,
        )
    )
    changes, failure = report.changes, report.partial_failure
    if as_json:
        summary = {"applied": not dry_run, "changes": changes, "withheld": report.withheld}
        summary |= {"warnings": report.warnings} if report.warnings else {}
        print_json(summary | ({"unavailable": failure.causes, "error": str(failure)} if failure else {}))
    else:
        print_changes(changes)
        print_withheld_tools(report.withheld)
        print_warnings(report.warnings)
        change_count_text = format_count(len(changes), "change")
        print_text(
            "nothing to change"
            if not changes
            else f"dry run: {change_count_text}, none made"
            if dry_run
            else f"{change_count_text} made"
        )
        if not dry_run and (toolsets := _find_outdated_executors(catalogs, changes)):
            print_text(f"Start or restart the executors of {', '.join(toolsets)}, or restart `gateline up`.")
    if failure:
        print_text(f"error: {failure}", error=True)
        raise typer.Exit(1)


def _print_acls(config: Config, as_json: bool) -> None:
    from gateline.runtime.acls import build_acl_report

    report = run_coroutine(build_acl_report(config))
    print_warnings(report.warnings)
    if as_json:
        print_json(report.to_json())
    else:
        print_text(report.format_text())


def _find_outdated_executors(catalogs: dict[str, Catalog], changes: list[str]) -> list[str]:
    """Return the toolsets that are new or have a changed Python tool. An imported tool needs no restart."""
    change_by_subject = dict(line.partition(": ")[::2] for line in changes)
    toolsets = []
    for toolset, catalog in catalogs.items():
        tool_changes = [change_by_subject.get(f"tool {tool.name}", "") for tool in catalog.tools]
        is_new = all(change.startswith("add (") for change in tool_changes)
        if any(tool_changes) and (is_new or not catalog.tools[0].imported):
            toolsets.append(toolset)
    return toolsets
