"""A deployment with an OpenAPI and an MCP toolset that call their upstreams as each person."""

import json
import secrets
from dataclasses import replace

import aiohttp
from yarl import URL

from gateline.client.sign_in import SignInIssuer
from gateline.config import parse_config
from gateline.core.people import SIGN_IN_NAME
from gateline.testing.sandbox import Sandbox, build_settings
from gateline.tools.imported.lock_file import LockedToolset, write_lock
from gateline.tools.imported.toolset import ImportedToolset
from tests.oauth.servers import CLIENT_ID, CLIENT_SECRET, IMPORT_TOKEN
from tests.tools.openapi.support import build_description, build_operation, build_parameter

CONSOLE_URL = "https://gateline.example"
ENVIRONMENT = {"SHOP_SECRET": CLIENT_SECRET, "IMPORT_TOKEN": IMPORT_TOKEN}
POLICY = """package gateline

default decision := {"effect": "ALLOW"}

decision := {"effect": "REQUIRE_APPROVAL"} if input.action.arguments.order_id == "large"
"""
FUNCTIONS = """
from gateline import Done

async def load_order(order_id, call):
    try:
        return (await call.call_tool("get_order", {"order_id": order_id}))["body"]
    except Exception:
        return {}

async def find_refund(order_id, call):
    order = (await call.call_tool("get_order", {"order_id": order_id}))["body"]
    return Done(order) if order["is_refunded"] else None
"""


def build_shop_table(root, authorization_server):
    """Also writes the files that the table names."""
    order_id = build_parameter("order_id", "path", required=True)
    paths = {"/orders/{order_id}": {"get": build_operation(order_id, name="get_order")}} | {
        f"/orders/{{order_id}}/{name}": {"post": build_operation(order_id, name=name)}
        for name in ("refund", "exchange")
    }
    (root / "shop.json").write_text(json.dumps(build_description(paths)))
    (root / "oauth_functions.py").write_text(FUNCTIONS)
    write = {"idempotency_key": ["order_id"], "cost": {"usd": 10}, "capability": "shop"}
    url = authorization_server.url
    return {
        "spec": str(root / "shop.json"),
        "base_url": f"{url}/api",
        "oauth": {"client_id": CLIENT_ID, "client_secret_env": "SHOP_SECRET"}
        | {f"{name}_url": f"{url}/{name}" for name in ("authorization", "token", "revocation")},
        "tools": {
            "get_order": {"capability": "shop"},
            "refund": write | {"reconciler": "oauth_functions:find_refund"},
            "exchange": write | {"resource_loader": "oauth_functions:load_order"},
        },
    }


def build_notes_table(mcp_upstream):
    return {
        "url": mcp_upstream.url,
        "token_env": "IMPORT_TOKEN",
        "oauth": {"client_id": CLIENT_ID, "client_secret_env": "SHOP_SECRET"},
        "tools": {"whoami": {"side_effect": "READ", "capability": "shop"}},
    }


def build_tables(tools, budget=None, **identity):
    profile = {"capabilities": ["shop"], "ceiling": "WRITE", "budget": budget or {"usd": 100}, "ttl": "30d"}
    defaults = {
        "issuer_url": "https://login.example",
        "console_client_id": "console",
        "console_url": CONSOLE_URL,
        "access": [{"group": "{tenant}-support", "profile": "support"}],
    }
    return {"tools": tools, "profiles": {"support": profile}, "identity": defaults | identity}


async def import_toolsets(root, tables):
    """Pin every definition, and return the toolsets and the configuration."""
    config, lock = parse_config(build_settings(POLICY, root, tables), root), {}
    for name, settings in config.tools.items():
        listing = await ImportedToolset(settings, root).fetch_listing()
        lock[name] = LockedToolset({definition.name: definition for definition in listing.definitions})
    write_lock(root, lock)
    return {name: ImportedToolset(settings, root) for name, settings in config.tools.items()}, config


async def create_sandbox(root, tables):
    toolsets, config = await import_toolsets(root, tables)
    return Sandbox(toolsets, config=config)


async def apply_oauth_settings(sandbox, toolset, **settings):
    table = sandbox.config.tools[toolset]
    upstream = table.upstream | {"oauth": table.upstream["oauth"] | settings}
    sandbox.config = replace(sandbox.config, tools={toolset: replace(table, **{table.protocol: upstream})})
    return await sandbox.apply_config()


async def give_consent(authorization_url, account):
    """Return the `code`, `state` and `iss` with which the authorization server redirects."""
    async with (
        aiohttp.ClientSession() as session,
        session.post(authorization_url, data={"account": account}, allow_redirects=False) as response,
    ):
        query = URL(response.headers["location"]).query
    return query["code"], query["state"], query["iss"]


class SignedInPerson:
    """It uses the tenant's sign-in credential, as the servers do."""

    @classmethod
    async def sign_in(cls, deployment, name, tenant=None):
        person = cls()
        person.name, person.gateway = name, await deployment.gateway(tenant)
        person.issuer = await deployment.get_client(SignInIssuer, "issuer", tenant, SIGN_IN_NAME)
        person.grant, _ = await person.issuer.issue_sign_in_grant(name, "editor", "support", "editor")
        return person

    async def start_consent(self, toolset="shop"):
        return await give_consent(await self.issuer.start_consent(self.name, toolset), f"{self.name}@shop")

    async def connect_upstream(self, toolset="shop"):
        await self.issuer.finish_consent(self.name, toolset, *await self.start_consent(toolset))
        return self

    async def call_tool(self, tool="get_order", order_id=None):
        arguments = {} if tool == "whoami" else {"order_id": order_id or secrets.token_hex(4)}
        return await self.gateway.call(tool, arguments, grant=self.grant)

    async def fetch_account(self, tool="get_order"):
        """Return the account that the upstream saw, or else the result's code."""
        result = await self.call_tool(tool)
        output = result.output.unwrap_untrusted() if result.ok else {}
        return output.get("body", output.get("structuredContent", {})).get("account", result.code)
