"""`gateline serve` and `gateline console`."""

from pathlib import Path
from typing import Annotated

import typer

from gateline.cli.event_loop import run_coroutine
from gateline.cli.listener_options import (
    HealthHost,
    HealthPort,
    Host,
    Port,
    TlsCert,
    TlsKey,
    Url,
    parse_health_address,
)
from gateline.cli.options import ContextOption, CredentialFile, JsonOption, TenantOption, parse_json_object
from gateline.cli.output import print_result
from gateline.cli.server_setup import create_caller_registry, load_identity_settings
from gateline.config.files import read_text
from gateline.core.console_links import CONSOLE_ADDRESS_FILE, DEFAULT_CONSOLE_PORT
from gateline.core.errors import ConfigError
from gateline.core.people import SIGN_IN_NAME

app = typer.Typer()


@app.command("serve")
def serve_http(
    host: Host = "127.0.0.1",
    port: Port = DEFAULT_CONSOLE_PORT,
    url: Url = None,
    credentials: Annotated[
        Path | None, typer.Option(help="A directory of tenant credentials. Default: those in .gateline/.")
    ] = None,
    index_directory: Annotated[
        Path | None, typer.Option(help="Where to keep the search indexes. Default: .gateline/search/.")
    ] = None,
    session_directory: Annotated[
        Path | None,
        typer.Option(help="Where to record used sign-in links and sign-outs. Default: .gateline/sessions/."),
    ] = None,
    context: ContextOption = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    health_port: HealthPort = None,
    health_host: HealthHost = None,
    links: Annotated[
        bool | None, typer.Option(help="Print approvers' sign-in links. Default: only to a terminal.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Serve the HTTP API and the console until Ctrl-C."""
    import logging
    import sys
    from contextlib import aclosing, nullcontext, suppress

    from gateline.client.credentials import find_home
    from gateline.runtime.gc_tuning import reduce_gc_frequency
    from gateline.runtime.process import create_stop_event
    from gateline.telemetry.health import serve_health

    try:
        from gateline.auditor.call_index.location import DIRECTORY_NAME
        from gateline.integrations.account.routes import add_identity
        from gateline.integrations.console.links import create_sign_in_link
        from gateline.integrations.console.routes import add_console
        from gateline.integrations.http import server
        from gateline.integrations.http.app import create_app
    except ModuleNotFoundError as error:
        raise ConfigError(f"{error.name} is missing: run pip install '.[http]' in Gateline's clone") from None

    async def run_server() -> None:
        stop_event, context_values = create_stop_event(), parse_json_object(context, "--context")
        callers, identity = create_caller_registry(credentials), load_identity_settings()
        with server.open_endpoint(host, port, url, tls_cert, tls_key, allow_path=True) as listener:
            api = create_app(callers, context_values, index_directory or find_home() / DIRECTORY_NAME)
            add_console(api, address := listener.url, session_directory or find_home() / "sessions")
            sign_in = aclosing(add_identity(api, identity, address)) if identity else nullcontext()
            health = serve_health(parse_health_address(health_host, health_port), stop_event)
            async with health as readiness, sign_in, listener.serve_app(api):
                readiness.set_check(callers.check_readiness)
                # A mounted directory may be read-only. `gateline console` then needs --url.
                with suppress(OSError):
                    (find_home() / CONSOLE_ADDRESS_FILE).write_text(address)
                approvers = [
                    entry.credential
                    for entry in callers.all_callers
                    if entry.credential.role == "approver" and entry.credential.name != SIGN_IN_NAME
                ]
                linked_approvers = approvers if links or (links is None and sys.stdout.isatty()) else []
                _print_ready(
                    address,
                    {
                        f"{entry.name} ({entry.tenant})": create_sign_in_link(entry, address)
                        for entry in linked_approvers
                    },
                    as_json,
                )
                reduce_gc_frequency()
                await stop_event.wait()

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    run_coroutine(run_server())


def _print_ready(address: str, links: dict[str, str], as_json: bool) -> None:
    lines = [f"  {approver}: {link}" for approver, link in sorted(links.items())]
    text = "\n".join([f"ready {address}", *lines, "For a new sign-in link: gateline console --as NAME"])
    print_result(text, {"ready": True, "url": address, "links": links}, as_json=as_json)


@app.command("console")
def print_console_link(
    approver_name: Annotated[str | None, typer.Option("--as", help="The approver.")] = None,
    auditor: Annotated[
        bool, typer.Option("--auditor", help="Sign in as the auditor, with no inbox.")
    ] = False,
    tenant: TenantOption = None,
    credential: CredentialFile = None,
    url: Annotated[str | None, typer.Option(help="Default: where the console was last served.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Print a single-use console sign-in link, valid for 15 minutes."""
    from gateline.client.credentials import find_credential, find_home
    from gateline.integrations.console.links import create_sign_in_link

    sign_in_credential = find_credential(
        "auditor" if auditor else "approver", tenant, approver_name, credential
    )
    sign_in_credential.check_address()
    if url is None and not (find_home() / CONSOLE_ADDRESS_FILE).exists():
        raise ConfigError("no console address is saved in this project: run `gateline up`, or pass --url")
    link = create_sign_in_link(
        sign_in_credential, url or read_text(find_home() / CONSOLE_ADDRESS_FILE).strip()
    )
    print_result(link, {"link": link}, as_json=as_json)
