"""Banking tools for the CLI, wire format and access tests, and a shared deployment of them on real Kafka.

It is both imported and loaded as a plugin: PYTEST_DONT_REWRITE
"""

import asyncio
import base64
import json
import secrets
from collections import Counter
from dataclasses import dataclass

import pytest
from typer.testing import CliRunner

from gateline import CALLER, Call, SideEffect, ToolRefusal, ToolRegistry, tool
from gateline.cli import build_app
from gateline.core.errors import GatelineError

RULES = """package gateline

amount := object.get(input.action.arguments, "amount", 0)

default decision := {"effect": "DENY", "reasons": ["too large"]}

decision := {"effect": "ALLOW"} if amount <= 100

decision := {"effect": "REQUIRE_APPROVAL", "confirmation": true, "role": "finance"} if amount == 10001

decision := {"effect": "REQUIRE_APPROVAL", "reasons": ["large"]} if {
	amount > 100
	amount <= 1000
}

decision := {"effect": "REQUIRE_APPROVAL", "reasons": ["very large"], "approvers": 2} if {
	amount > 1000
	amount <= 10000
}
"""

execution_counts = Counter()
"""Tool executions: of `pay` by invoice, and of `wire` by idempotency key and in total under "wire"."""


@tool(
    capability="bank:pay", side_effect=SideEffect.WRITE, idempotency_key=["invoice"], cost={"usd": "amount"}
)
async def pay(invoice: str, amount: float, memo: str = "none") -> dict:
    """Pay an invoice."""
    if memo == "closed":
        raise ToolRefusal("the account is closed")
    execution_counts[invoice] += 1
    return {"paid": invoice, "memo": memo}


@tool(capability="bank:wire", side_effect=SideEffect.WRITE, idempotency_key=CALLER)
async def wire(call: Call) -> str:
    """Loses its connection on the first try of each key."""
    execution_counts.update(["wire", call.idempotency_key])
    if execution_counts[call.idempotency_key] == 1:
        raise ConnectionError("the line went dead")
    return "sent"


@tool(capability="bank:read", side_effect=SideEffect.READ)
async def whoami(call: Call) -> dict:
    """Say who is calling."""
    return {"tenant": call.tenant, "agent": call.agent, "mode": call.mode, "context": dict(call.context)}


TOOLS = [pay, wire, whoami]
registry = ToolRegistry(TOOLS)


def generate_unique_name(prefix="x"):
    return prefix + secrets.token_hex(4)


def decode_token_claims(token):
    return json.loads(base64.urlsafe_b64decode(token.split(".")[2] + "==")[:-64])


async def park_payment(deployment, amount=500, *, tenant=None, grant=None, memo=None, **options):
    arguments = {"invoice": generate_unique_name(), "amount": amount} | ({"memo": memo} if memo else {})
    grant = grant or await deployment.grant(tenant=tenant)
    parked = await (await deployment.gateway(tenant)).call("pay", arguments, grant=grant, **options)
    assert parked.status == "APPROVAL_REQUIRED"
    return parked


@pytest.fixture(scope="session")
async def bank(deploy):
    """A deployment that many tests share, so each test must leave the tenants acme and globex usable."""
    settings = {"profiles": {"payer": {"capabilities": ["bank:pay"], "ceiling": "WRITE"}}}
    async with deploy(registry, policy=RULES, settings=settings) as deployment:
        yield deployment


@dataclass
class CliResult:
    exit_code: int
    stdout: str
    stderr: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.stdout.splitlines()]

    @property
    def json(self):
        return json.loads(self.stdout)


@pytest.fixture
def gateline(bank, monkeypatch):
    """A function that runs a CLI command against `bank` in a thread, and checks its exit code."""
    monkeypatch.setenv("GATELINE_HOME", str(bank.data_directory))

    async def run_command(*arguments, stdin=None, fails=False):
        result = await asyncio.to_thread(
            CliRunner().invoke, build_app(), [str(argument) for argument in arguments], input=stdin
        )
        if not isinstance(result.exception, GatelineError | SystemExit | None):
            raise result.exception
        error = f"error: {result.exception}" if isinstance(result.exception, GatelineError) else ""
        cli_result = CliResult(result.exit_code, result.stdout, result.stderr + error)
        assert bool(cli_result.exit_code) == fails, cli_result
        return cli_result

    return run_command
