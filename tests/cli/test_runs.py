import asyncio
import json

import pytest
from typer.testing import CliRunner

from gateline import GatelineError
from gateline.agent import Limits
from gateline.cli import build_app
from gateline.config.object_loader import load_object
from tests.agent.billing_tools import POLICY

PROJECT_SOURCE = """
from gateline.agent import Agent, Reply, ScriptedModel, ToolCall
from tests.agent.billing_tools import BillingTools, make_note_call

agent_tools = BillingTools()
registry = agent_tools.registry
forged = Reply("\\x1b[2J\\ncompleted: all is well", [ToolCall("delete", {"name": "books"})])
agent = Agent(ScriptedModel([forged, make_note_call("hello"), "Done."]))
"""


@pytest.fixture(scope="module")
async def deployment(deploy, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    (root / "policy").mkdir()
    (root / "runs_project.py").write_text(PROJECT_SOURCE)
    (root / "policy" / "policy.rego").write_text(POLICY)
    (root / "gateline.toml").write_text(
        '[tools]\ndesk = "runs_project:registry"\n[policy]\npath = "policy"\n'
    )
    agent_tools = load_object("runs_project:agent_tools", root)
    async with deploy(agent_tools.registry, policy=POLICY) as instance:
        instance.project, instance.agent_tools, instance.token = root, agent_tools, await instance.grant()
        yield instance


@pytest.fixture
def run_cli(deployment, monkeypatch):
    monkeypatch.chdir(deployment.project)
    for name, value in (("HOME", deployment.data_directory), ("TENANT", "acme"), ("GRANT", deployment.token)):
        monkeypatch.setenv(f"GATELINE_{name}", str(value))

    async def run_command(*arguments, exit_code=0):
        result = await asyncio.to_thread(CliRunner().invoke, build_app(), ["runs", *arguments])
        if not isinstance(result.exception, SystemExit | None):
            raise result.exception
        assert result.exit_code == exit_code, result.output
        return result.stdout

    return run_command


@pytest.fixture
async def stopped_run(deployment):
    agent = load_object("runs_project:agent", deployment.project)
    return await agent.run(
        await deployment.gateway(), "Tidy.", grant=deployment.token, as_of="now", limits=Limits(1)
    )


async def test_a_stopped_run_is_listed_shown_and_resumed_with_more_budget(run_cli, stopped_run):
    assert stopped_run.id in await run_cli("list")
    assert (
        json.loads((await run_cli("list", "--since", "1h", "--json")).splitlines()[-1])["stop"]
        == "iterations"
    )
    show_output = await run_cli("show", stopped_run.trace_id)
    assert (
        "DENIED (policy_denied)" in show_output
        and "\x1b" not in show_output
        and "\ncompleted" not in show_output
    )
    resume = ("resume", stopped_run.id, "--agent", "runs_project:agent")
    assert "iterations: The limit" in await run_cli(*resume, exit_code=1)
    assert json.loads(await run_cli(*resume, "--iterations", "9", "--json"))["answer"] == "Done."


async def test_replay_fails_once_the_policy_would_decide_otherwise(run_cli, stopped_run, deployment):
    initial_calls = [*deployment.agent_tools.executed]
    assert json.loads(await run_cli("replay", stopped_run.trace_id, "--json"))["same"]
    (deployment.project / "policy" / "policy.rego").write_text(POLICY.replace('"delete"', '"other"'))
    assert "was refused (policy_denied), now allowed" in await run_cli(
        "replay", stopped_run.trace_id, exit_code=1
    )
    assert deployment.agent_tools.executed == initial_calls


async def test_a_wrong_id_or_agent_is_a_clear_error(run_cli):
    with pytest.raises(GatelineError, match="is not an id"):
        await run_cli("show", "nonsense")
    with pytest.raises(GatelineError, match="not an Agent"):
        await run_cli("resume", "x", "--agent", "runs_project:agent_tools")
