"""A project with a no-op WRITE that runs under `gateline up`, and a closed-loop load generator."""

import itertools
import os
import secrets
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from gateline import Operator
from gateline.bench import OK, measure_load
from gateline.client.credentials import Credential, get_credential_path
from tests.project import Project

TOOLS = '''
from gateline import SideEffect, ToolRegistry, tool


@tool(capability="trade:execute", side_effect=SideEffect.WRITE, idempotency_key=["key"], cost={"units": 1})
async def write(key: str, symbol: str, notional: float, memo: str = "") -> dict:
    """Does nothing."""
    return {"ok": True}


registry = ToolRegistry([write])
'''

# The same three outcomes, on the same inputs, as the rule in Keelgate's benchmark.
RULES = """package gateline

default decision := {"effect": "DENY", "reasons": ["over the cap"]}

decision := {"effect": "ALLOW", "reasons": []} if {
	input.action.arguments.notional <= input.context.limits.one_click
} else := {"effect": "REQUIRE_APPROVAL", "reasons": ["large"]} if {
	input.action.arguments.notional <= input.context.limits.most
}
"""
CONTEXT = {"limits": {"one_click": 1000, "most": 9000}}
CONFIG = '[tools.bench]\nsource = "tools:registry"\nworkers = 2048\n'
CONFIG += '[policy]\npath = "rules"\n\n[tenants.acme]\napprovers = ["alice"]\n'
FILES = {"tools.py": TOOLS, "rules/rules.rego": RULES, "gateline.toml": CONFIG}

_keys = (f"{secrets.token_hex(4)}-{number}" for number in itertools.count())


def make_arguments(**overrides):
    """Return the tool's arguments, with a new idempotency key."""
    return {"key": next(_keys), "symbol": "ABC", "notional": 50, **overrides}


@contextmanager
def start_project(files=None, *, console=False, env=None):
    """Yields the `Project`, whose `.running` is the `gateline up` process, with default settings."""
    with tempfile.TemporaryDirectory(prefix="gateline-bench-") as directory:
        project = Project.create_from_template(Path(directory), files=FILES | (files or {}))
        project.env |= env or {}
        with project.start_deployment(console=console) as project.running:
            yield project


def create_operator(project):
    return Operator(Credential.load(get_credential_path(project.home, "operator")), project.home)


async def issue_grant(operator, tenant="acme", agent="bench"):
    return await operator.issue_grant(
        tenant, agent, ["trade:execute"], ceiling="WRITE", budget={"units": 10**12}, ttl="1d"
    )


async def run_closed_loop(call, in_flight, seconds):
    """`call(caller_index)` makes one call and returns True if it was OK. Only those count as throughput."""

    async def call_and_classify(caller_index):
        return OK if await call(caller_index) else "failed"

    return await measure_load(call_and_classify, in_flight, seconds)


def measure_resource_usage(project):
    """Return (CPU seconds, RSS in MiB) by name, for this process and each one under `gateline up`."""
    usage_by_process = {}
    for process in [
        psutil.Process(),
        psutil.Process(project.running.process.pid),
        *project.running.list_descendants(),
    ]:
        with suppress(psutil.NoSuchProcess):
            if process.name() != "sh":
                times = process.cpu_times()
                usage_by_process[_describe_process(process)] = (
                    times.user + times.system,
                    process.memory_info().rss / 2**20,
                )
    return usage_by_process


def _describe_process(process):
    command_line = process.cmdline()
    if process.pid == os.getpid():
        return "callers"
    if "worker" in command_line:
        return " ".join(
            itertools.takewhile(
                lambda argument: argument[0] != "-", command_line[command_line.index("worker") + 1 :]
            )
        )
    labels = {"kafka.Kafka": "Kafka", "--server": "OPA", "gateline.views": "views", "serve": "serve"}
    labels["gateline.stages.views"] = "views"  # In the released commit.
    return next((name for argument, name in labels.items() if argument in command_line), "up")
