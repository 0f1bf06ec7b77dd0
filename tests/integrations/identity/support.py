"""A provider whose keys, tokens and availability a test controls, and a deployment that trusts it."""

import time
from collections import Counter
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer
from joserfc import jwt
from joserfc.jwk import ECKey

from gateline import CALLER, SideEffect, ToolRegistry, tool
from gateline.auditor import Auditor
from gateline.client.sign_in import SignInIssuer
from gateline.core.people import SIGN_IN_NAME
from gateline.testing import Sandbox

AUDIENCE = "api://gateline"
POLICY = """package gateline

default decision := {"effect": "ALLOW"}

decision := {"effect": "DENY", "reasons": ["the session has read private text"]} if {
    "private" in input.session.labels
} else := {"effect": "REQUIRE_APPROVAL", "role": "finance", "approvers": 2} if {
    input.action.arguments.payee == "two"
} else := {"effect": "REQUIRE_APPROVAL", "role": "finance"} if {
    input.action.arguments.payee == "one"
} else := {"effect": "REQUIRE_APPROVAL", "confirmation": true, "approvers": 0} if {
    input.action.arguments.payee == "confirm"
}
"""
ACCESS = [
    {"group": "support", "tenant": "acme", "profile": "support"},
    {"group": "{tenant}-readers", "profile": "reader"},
    {"group": "finance", "tenant": "acme", "approver": True, "roles": ["finance"]},
    {"group": "leads", "tenant": "acme", "approver": True},
    {"group": "audit", "tenant": "acme", "auditor": True},
]
PROFILES = {
    "support": {"capabilities": ["pay", "read"], "ceiling": "WRITE", "budget": {"usd": 100}, "ttl": "1d"},
    "reader": {"capabilities": ["read"]},
}


class FakeProvider:
    def __init__(self):
        self.keys, self.is_available, self.request_counts = [generate_key()], True, Counter()

    async def handle_request(self, request):
        self.request_counts[request.path] += 1
        if not self.is_available:
            return web.Response(status=503)
        if request.path == "/jwks_uri":
            return web.json_response({"keys": [key.as_dict(private=False) for key in self.keys]})
        endpoints = ("jwks_uri", "authorization_endpoint", "token_endpoint")
        return web.json_response({"issuer": self.url} | {name: f"{self.url}/{name}" for name in endpoints})

    def sign_token(self, sub="ann", groups=("support",), *, key=None, **claims):
        """A claim whose value is None is omitted."""
        key = key or self.keys[-1]
        defaults = {"iss": self.url, "aud": AUDIENCE, "exp": int(time.time()) + 600, "scope": "gateline"}
        claims = defaults | {"sub": sub, "groups": groups and list(groups), "azp": "editor"} | claims
        claims = {name: value for name, value in claims.items() if value is not None}
        return jwt.encode({"alg": "ES256", "kid": key.kid}, claims, key)

    def build_headers(self, *arguments, **claims):
        return {"Authorization": f"Bearer {self.sign_token(*arguments, **claims)}"}


def generate_key():
    return ECKey.generate_key("P-256", auto_kid=True)


@asynccontextmanager
async def serve_fake_provider():
    provider, app = FakeProvider(), web.Application()
    app.router.add_route("*", "/{path:.*}", provider.handle_request)
    async with TestServer(app) as server:
        provider.url = f"http://127.0.0.1:{server.port}"
        yield provider


def build_settings(issuer_url, **keys):
    identity = {"issuer_url": issuer_url, "audience": AUDIENCE, "scopes": ["gateline"], "access": ACCESS}
    identity |= {"console_client_id": "console"} | keys
    return {"identity": {name: value for name, value in identity.items() if value}, "profiles": PROFILES}


def create_tools():
    @tool(capability="pay", side_effect=SideEffect.WRITE, idempotency_key=CALLER, cost={"usd": "amount"})
    def send_payment(payee: str, amount: float) -> str:
        """Pay someone."""
        return f"paid {payee}"

    @tool(capability="read", side_effect=SideEffect.READ, labels=["private"])
    def read_salary() -> int:
        """Return a private figure."""
        return 7

    return ToolRegistry([send_payment, read_salary])


def create_sandbox(issuer_url="https://login.example", now=None, **keys):
    return Sandbox(create_tools(), POLICY, settings=build_settings(issuer_url, **keys), now=now)


async def open_sign_in_issuer(sandbox, tenant=None):
    return await sandbox.get_client(SignInIssuer, "issuer", tenant, SIGN_IN_NAME)


async def verify_chain(sandbox):
    await sandbox.chain()
    report = await (await sandbox.get_client(Auditor, "auditor")).verify()
    assert report.ok, report
