"""Serves MCP, the HTTP API and the console with sign-in, for any test deployment."""

from contextlib import aclosing, asynccontextmanager
from functools import partial

from gateline.integrations.account.routes import add_identity
from gateline.integrations.console.routes import add_console
from gateline.integrations.http.app import create_app
from gateline.integrations.http.callers import CallerRegistry
from gateline.integrations.http.server import open_endpoint
from gateline.integrations.identity.service import SignInService
from gateline.integrations.mcp import McpServer
from gateline.integrations.mcp.sign_in import open_sign_in_app


def create_callers(deployment):
    return CallerRegistry(deployment.data_directory / "credentials", deployment.create_log)


@asynccontextmanager
async def serve_mcp(deployment):
    """Yields the MCP endpoint's URL."""
    with open_endpoint("127.0.0.1", 0) as endpoint:
        async with (
            aclosing(create_callers(deployment)) as callers,
            aclosing(SignInService(deployment.config.identity, callers)) as service,
            open_sign_in_app(service, partial(McpServer, grant=None), endpoint) as app,
            endpoint.serve_app(app, 1),
        ):
            yield f"{endpoint.url}/mcp"


@asynccontextmanager
async def serve_console(deployment):
    """Yields the base URL."""
    app = create_app(create_callers(deployment))
    with open_endpoint("127.0.0.1", 0) as endpoint:
        add_console(app, endpoint.url, deployment.data_directory / "sessions")
        async with (
            aclosing(add_identity(app, deployment.config.identity, endpoint.url)),
            endpoint.serve_app(app, 1),
        ):
            yield endpoint.url
