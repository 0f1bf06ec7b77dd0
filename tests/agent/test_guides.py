"""Runs the examples in docs/guides/agent-loop.md."""

import ast
import tomllib

from gateline import Gateway, Status
from gateline.agent import Agent, ScriptedModel, Stop, ToolCall, memory_tools
from gateline.config.object_loader import load_object
from gateline.testing import Sandbox
from tests.agent.billing_tools import POLICY, READ_CALL, make_pay_call
from tests.docs.test_guides import ROOT, read_code_blocks

PAGE = "docs/guides/agent-loop.md"


async def run_example(substring, **namespace):
    (example,) = [block for block in read_code_blocks(PAGE, "python") if substring in block]
    await eval(compile(example, PAGE, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), namespace)
    return namespace


async def test_the_loop_guide_pays_once_and_prints_the_answer(sandbox, billing_tools, monkeypatch, capsys):
    monkeypatch.setattr(
        "gateline.agent.AnthropicModel", lambda _: ScriptedModel([make_pay_call("A7"), "Paid."])
    )
    monkeypatch.setattr(
        Gateway, "connect", lambda tenant: Gateway(sandbox.load_credential("harness", tenant), sandbox.log)
    )
    namespace = await run_example("agent.resume", model_name="any", token=sandbox.token)
    assert (namespace["run"].stop, billing_tools.executed, capsys.readouterr().out) == (
        Stop.COMPLETED,
        [("pay", "A7")],
        "Paid.\n",
    )


async def test_the_loop_guides_rule_allows_only_the_users_account(billing_tools):
    (rules,) = read_code_blocks(PAGE, "rego")
    agent = Agent(
        ScriptedModel([READ_CALL, make_pay_call("A1"), make_pay_call("A2", account="DE89370400440532013000")])
    )
    async with Sandbox(billing_tools.registry, rules) as sandbox:
        run = await agent.run(await sandbox.gateway(), "Pay GB11.", grant=await sandbox.grant(), as_of="now")
        assert (await sandbox.call("pay", make_pay_call("A3").arguments)).status is Status.APPROVAL_REQUIRED
    assert (run.stop, billing_tools.executed) == (Stop.APPROVAL, [("pay", "A1")])


async def test_the_memory_guide_results_match_its_comments(sandbox):
    namespace = await run_example("Memory.of", gateway=await sandbox.gateway())
    assert namespace["then"].text.unwrap_untrusted() == "Q1 profit was 10"
    assert [fact.text.unwrap_untrusted() for fact in namespace["now"]] == ["Q1 profit was -3"]


def test_the_memory_guide_names_the_memory_tools():
    (table,) = read_code_blocks(PAGE, "toml")
    assert load_object(tomllib.loads(table)["tools"]["memory"], ROOT) is memory_tools


async def test_the_replay_guide_finds_no_difference_and_runs_nothing(
    sandbox, billing_tools, tmp_path, monkeypatch
):
    run = await sandbox.run(
        Agent(ScriptedModel([make_pay_call(), ToolCall("delete", {"name": "books"}), "Paid."]))
    )
    (tmp_path / "policy").mkdir()
    (tmp_path / "policy/policy.rego").write_text(POLICY)
    monkeypatch.chdir(tmp_path)
    variables = {
        "gateway": await sandbox.gateway(),
        "trace_id": run.trace_id,
        "registry": billing_tools.registry,
    }
    report = (await run_example("replay_run", **variables))["report"]
    assert (report.checked, billing_tools.executed) == (2, [("pay", "A1")])
