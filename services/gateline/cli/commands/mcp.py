"""`gateline mcp`."""

import asyncio
import os
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from gateline.cli import options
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
from gateline.cli.output import print_result, print_text
from gateline.cli.server_setup import create_caller_registry, load_identity_settings
from gateline.core.errors import ConfigError

app = typer.Typer()

_DEFAULT_HOST, _DEFAULT_PORT = "127.0.0.1", 8765
_SHUTDOWN_TIMEOUT = 5
"""Seconds to wait for open requests at shutdown.

The wait is bounded because a client's event stream never ends. An interrupted call can be resent.
"""


@app.command("mcp")
def serve_mcp(
    tenant: options.TenantOption = None,
    grant: options.GrantToken = None,
    grant_file: options.GrantFile = None,
    context: options.ContextOption = None,
    credential: options.CredentialFile = None,
    fence: Annotated[bool, typer.Option(help="Put the tools' text in <untrusted> blocks.")] = True,
    state: Annotated[
        Path | None, typer.Option(help="A directory for bearer tokens. Default: .gateline/mcp.")
    ] = None,
    http: Annotated[bool, typer.Option("--http", help="Serve Streamable HTTP, not stdio.")] = False,
    host: Host = _DEFAULT_HOST,
    port: Port = _DEFAULT_PORT,
    url: Url = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    token_file: Annotated[
        Path | None,
        typer.Option(help="The bearer token file. Default: GATELINE_MCP_TOKEN, else a generated file."),
    ] = None,
    allow_host: Annotated[list[str] | None, typer.Option(help="An additional Host header to accept.")] = None,
    allow_origin: Annotated[list[str] | None, typer.Option(help="An additional Origin to accept.")] = None,
    credentials: Annotated[
        Path | None,
        typer.Option(
            help="With [identity]: a directory of tenant credentials. Default: those in .gateline/."
        ),
    ] = None,
    health_port: HealthPort = None,
    health_host: HealthHost = None,
    as_json: options.JsonOption = False,
) -> None:
    """Serve the tools that a grant allows to an MCP client, or with [identity] everyone who signs in."""
    from gateline.client.gateway import Gateway
    from gateline.config.files import read_text
    from gateline.core.settings import IdentitySettings
    from gateline.integrations.mcp import McpServer
    from gateline.integrations.mcp.identity import ensure_token_file, pin_grant_holder
    from gateline.integrations.mcp.legacy_keys import LegacyKeyStore
    from gateline.integrations.mcp.readiness import check_readiness, wait_for_pipeline
    from gateline.runtime.gc_tuning import reduce_gc_frequency
    from gateline.telemetry.health import Readiness, serve_health

    http_options = (
        url,
        tls_cert,
        tls_key,
        token_file,
        allow_host,
        allow_origin,
        (host, port) != (_DEFAULT_HOST, _DEFAULT_PORT),
    )
    if any(http_options) and not http:
        raise ConfigError(
            "--host, --port, --url, --tls-cert, --tls-key, --token-file, --allow-host and --allow-origin"
            " need --http"
        )
    context_values = options.parse_json_object(context, "--context")
    health_address = parse_health_address(health_host, health_port)

    async def serve_signed_in_people(identity: IdentitySettings) -> None:
        from gateline.integrations.http.server import open_endpoint
        from gateline.integrations.identity.service import SignInService
        from gateline.integrations.mcp.http import MCP_PATH
        from gateline.integrations.mcp.sign_in import open_sign_in_app
        from gateline.runtime.process import create_stop_event

        stop_event, callers = create_stop_event(), create_caller_registry(credentials)
        create_server = partial(McpServer, grant=None, context=context_values, fenced=fence)
        with open_endpoint(host, port, url, tls_cert, tls_key) as listener:
            async with (
                serve_health(health_address, stop_event) as readiness,
                aclosing(callers),
                aclosing(SignInService(identity, callers)) as service,
                open_sign_in_app(
                    service, create_server, listener, hosts=allow_host or (), origins=allow_origin or ()
                ) as asgi,
                listener.serve_app(asgi, _SHUTDOWN_TIMEOUT),
            ):
                readiness.set_check(callers.check_readiness)
                watcher, address = asyncio.create_task(callers.watch_directory()), listener.url + MCP_PATH
                reduce_gc_frequency()
                text = f"ready: {address}; people sign in at {identity.issuer_url}"
                print_result(text, {"url": address, "issuer": identity.issuer_url}, as_json=as_json)
                await stop_event.wait()
                watcher.cancel()

    if http and not (grant or grant_file) and (identity := load_identity_settings()):
        if tenant or credential or token_file:
            raise ConfigError(
                "--tenant, --credential and --token-file need a grant. With [identity], a person's groups"
                " select the tenant, and --credentials names the directory of credentials"
            )
        return run_coroutine(serve_signed_in_people(identity))
    if credentials:
        raise ConfigError("--credentials needs --http and [identity], and no grant")
    read_grant = options.create_grant_reader(grant, grant_file)
    gateway, state_directory = (
        Gateway.connect(tenant, credential=credential),
        state or _find_state_directory(),
    )
    if http:
        read_grant = pin_grant_holder(read_grant)

    def load_token() -> tuple[str, str]:
        """Return the bearer token, and the environment variable or file that contains it."""
        if token_file is None and (token := os.environ.get("GATELINE_MCP_TOKEN")):
            return token.strip(), "GATELINE_MCP_TOKEN"
        file = token_file or ensure_token_file(state_directory, gateway.tenant, read_grant(), context_values)
        return read_text(file).strip(), str(file)

    async def serve_http(server: McpServer, tool_count: int, readiness: Readiness) -> None:
        from gateline.integrations.http.server import open_endpoint
        from gateline.integrations.mcp.http import MCP_PATH, open_http_app
        from gateline.runtime.process import create_stop_event

        stop_event = create_stop_event()
        with open_endpoint(host, port, url, tls_cert, tls_key) as listener:
            (token, token_source), address = load_token(), listener.url + MCP_PATH
            async with (
                open_http_app(
                    server, token, listener, hosts=allow_host or (), origins=allow_origin or ()
                ) as asgi,
                listener.serve_app(asgi, _SHUTDOWN_TIMEOUT),
            ):
                readiness.set_check(partial(check_readiness, gateway, read_grant))
                text = f"ready: {tool_count} tools at {address}; the bearer token is in {token_source}"
                print_result(
                    text, {"url": address, "token": token_source, "tools": tool_count}, as_json=as_json
                )
                await stop_event.wait()
                readiness.set_failure("the process is stopping")

    async def run_server() -> None:
        from gateline.integrations.mcp.stdio import serve_stdio
        from gateline.runtime.process import create_stop_event, run_unless_stopped

        legacy_keys = LegacyKeyStore(state_directory / "unanswered.sqlite")
        async with serve_health(health_address) as readiness, AsyncExitStack() as exit_stack:
            # An orchestrator would answer an exit with restarts that back off for minutes.
            if http and health_address:
                connect = partial(Gateway.connect, tenant, credential=credential)
                startup = wait_for_pipeline(connect, read_grant, readiness.set_failure)
                if not await run_unless_stopped(create_stop_event(), startup):
                    return
            await exit_stack.enter_async_context(gateway)
            server = McpServer(
                gateway, read_grant, context=context_values, legacy_keys=legacy_keys, fenced=fence
            )
            tool_count = len(await server.refresh_tools())
            reduce_gc_frequency()
            try:
                if http:
                    await serve_http(server, tool_count, readiness)
                else:
                    readiness.set_check(partial(check_readiness, gateway, read_grant))
                    print_text(f"ready: {tool_count} tools on stdio", error=True)
                    await serve_stdio(server)
            finally:
                await server.flush_acknowledgments()

    return run_coroutine(run_server())


def _find_state_directory() -> Path:
    """Return the project's MCP state directory, or else the user's.

    An MCP host may start the server outside any project, with only a credential.
    """
    import platformdirs

    from gateline.client.credentials import find_home

    data_directory = find_home()
    return (data_directory if data_directory.is_dir() else platformdirs.user_state_path("gateline")) / "mcp"
