"""Payment tools with their policy, and an HTTP API server for any test deployment."""

from contextlib import asynccontextmanager
from typing import Any

from gateline import CALLER, SideEffect, ToolRegistry, tool
from gateline.integrations.console.routes import add_console
from gateline.integrations.http import server
from gateline.integrations.http.app import create_app
from gateline.integrations.http.callers import CallerRegistry

PAYMENT_POLICY = """package gateline

default decision := {"effect": "ALLOW"}

decision := {"effect": "DENY", "reasons": ["the desk is closed"]} if input.context.desk == "closed"

decision := {"effect": "REQUIRE_APPROVAL", "reasons": ["payments over 500 usd need an approver"]} if {
    input.action.arguments.amount > 500
}
"""


def create_payment_tools(payments):
    @tool(capability="pay", side_effect=SideEffect.WRITE, idempotency_key=CALLER, cost={"usd": "amount"})
    def send_payment(payee: str, amount: float, account: int = 0, currency: str = "USD") -> dict:
        """Pay someone."""
        if payee == "flaky":
            raise ConnectionError("the bank closed the connection")
        payments.append((payee, amount, account))
        return {"receipt": len(payments)}

    @tool(capability="read", side_effect=SideEffect.READ)
    def look_up(query: Any = None) -> Any:
        """Return `query` unchanged."""
        return query

    return ToolRegistry([send_payment, look_up])


@asynccontextmanager
async def serve_http_api(deployment, context=None, index_directory=None):
    """Serves the HTTP API and the console on a free loopback port, and yields the base URL."""
    app = create_app(
        CallerRegistry(deployment.data_directory / "credentials", deployment.create_log),
        context,
        index_directory,
    )
    with server.open_endpoint("127.0.0.1", 0) as endpoint:
        add_console(app, url := endpoint.url, deployment.data_directory / "sessions")
        async with endpoint.serve_app(app):
            yield url


def build_auth_headers(credential):
    return {"Authorization": f"Bearer {credential.secret}"}
