"""`gateline up`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateline.cli.event_loop import run_coroutine
from gateline.cli.options import AcceptDataLoss, ConfigFile, Insecure, JsonOption
from gateline.cli.output import print_json, print_text, print_warnings, print_withheld_tools
from gateline.core.errors import UnavailableError

if TYPE_CHECKING:
    from gateline.embedded.deployment import EmbeddedDeployment

app = typer.Typer()


@app.command("up")
def run_project(
    config_file: ConfigFile = None,
    console: Annotated[bool, typer.Option(help="Serve the console, if the http extra is installed.")] = True,
    insecure: Insecure = False,
    rebuild_views: Annotated[
        bool, typer.Option("--rebuild-views", help="Drop the views, and rebuild them from the journal.")
    ] = False,
    accept_data_loss: AcceptDataLoss = False,
    as_json: JsonOption = False,
) -> None:
    """Run the project until Ctrl-C: a broker, OPA and every stage."""
    run_coroutine(_run_deployment(config_file, console, insecure, rebuild_views, accept_data_loss, as_json))


async def _run_deployment(
    config_file: Path | None,
    console: bool,
    insecure: bool,
    rebuild_views: bool,
    accept_data_loss: bool,
    as_json: bool,
) -> None:
    import logging

    from gateline.config import find_config
    from gateline.config.oauth import list_missing_secrets
    from gateline.embedded.deployment import EmbeddedDeployment
    from gateline.runtime.process import create_stop_event, run_unless_stopped

    async def start_services(deployment: EmbeddedDeployment) -> None:
        await deployment.start_services(accept_data_loss=accept_data_loss)
        print_warnings(await _check_upstream_credentials(deployment))
        print_warnings(list_missing_secrets(deployment.config))
        _print_ready(deployment, as_json)
        deployment.start_views(rebuild=rebuild_views)
        if rebuild_views:
            print_text("rebuilding the views from the start of the journal", error=True)
        if console:
            await _start_console(deployment, as_json)
        await deployment.save_offsets_forever()

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%X")
    stop_event = create_stop_event()
    async with EmbeddedDeployment(find_config(config_file), insecure=insecure) as deployment:
        print_text(f"starting {deployment.config.root}", error=True)
        await run_unless_stopped(stop_event, start_services(deployment))
        print_text("stopping, once running calls have finished", error=True)


async def _check_upstream_credentials(deployment: EmbeddedDeployment) -> list[str]:
    """Return a warning for each REST service whose secret is unreadable. `apply` checks an MCP server's."""
    from gateline.core.errors import UnavailableError
    from gateline.tools.imported.credentials import Credentials

    warnings = []
    for name, settings in deployment.config.tools.items():
        if settings.protocol == "openapi":
            try:
                await Credentials(settings.upstream, deployment.config.root).resolve_headers(None)
            except UnavailableError as error:
                warnings.append(f"toolset {name} refuses calls: {error}")
    return warnings


def _print_ready(deployment: EmbeddedDeployment, as_json: bool) -> None:
    tenants, address = list(deployment.config.tenants), deployment.kafka.bootstrap
    report = deployment.apply_report
    print_warnings(report.warnings)
    if report.partial_failure:
        print_text(f"error: {report.partial_failure}\nRun `gateline apply` once it is available.", error=True)
    if as_json:
        print_json({"ready": True, "kafka": address, "tenants": tenants, "withheld": report.withheld})
        return
    print_withheld_tools(report.withheld)
    print_text(
        f"ready: Kafka at {address}; tenants: {', '.join(tenants) or 'none yet'};"
        f" logs in {deployment.log_directory}"
    )


async def _start_console(deployment: EmbeddedDeployment, as_json: bool) -> None:
    from gateline.client.credentials import Credential, get_credential_path
    from gateline.config.oauth import compare_console_url

    try:
        address = await deployment.start_console()
    except UnavailableError as error:
        return print_text(f"continuing without the console: {error}", error=True)
    if address is None:
        return print_text("for the console, run pip install '.[http]' in Gateline's clone", error=True)
    print_warnings(compare_console_url(deployment.config, address))
    if as_json:
        return print_json({"console": address})
    from gateline.integrations.console.links import create_sign_in_link

    print_text(f"console: {address} (for a sign-in link: gateline console --as NAME)")
    # A sign-in link is a bearer secret, so print it only to a terminal and never to a log.
    for tenant, settings in deployment.config.tenants.items() if sys.stdout.isatty() else ():
        for name in settings.approvers:
            if (
                file := get_credential_path(deployment.config.data_directory, "approver", tenant, name)
            ).exists():
                print_text(f"  {name} ({tenant}): {create_sign_in_link(Credential.load(file), address)}")
    return None
