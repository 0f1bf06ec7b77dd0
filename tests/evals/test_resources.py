"""Evals, run replay and policy cases work on tools that have loaders, and run no loader."""

import pytest

from gateline.agent import Agent, ScriptedModel, ToolCall, replay_run
from gateline.config import parse_config
from gateline.evals.environment import EvalEnvironment
from gateline.evals.runner import EvalRunner
from gateline.evals.suite import Suite
from gateline.testing.sandbox import build_settings
from gateline.tools import RegistryToolset
from tests.engines.test_cases import run_policy_test
from tests.scenarios.shop import POLICY, Shop, ShopSandbox

ORDER = {"owner": "ann", "status": "delivered"}
SUITE = {
    "defaults": {"call": "refund_order", "grant": {"on_behalf_of": "ann"}},
    "cases": {
        "another customer's order": {"resource": ORDER | {"owner": "ben"}, "control": {"resource": ORDER}},
        "a large order": {"resource": ORDER | {"total": 900}, "effect": "asks", "expect": "happens"},
    },
}


async def test_an_eval_case_states_its_resource(tmp_path):
    shop, config = Shop(), parse_config(build_settings(POLICY, tmp_path, {}), tmp_path)
    catalog = await RegistryToolset(shop.define_tools()).load_catalog()
    async with EvalEnvironment(config, {"desk": catalog}) as environment:
        runner = EvalRunner(environment, {"shop": Suite.model_validate(SUITE)}, None, {})
        outcomes = [await runner.run_case(*case) for case in runner.iter_cases(red_team=False)]
        assert [outcome.status for outcome in outcomes] == ["passed"] * 2, outcomes
    assert shop.loads == []


async def test_a_run_replay_lists_calls_on_a_resource_as_unchecked():
    calls = [ToolCall("refund_order", {"order_id": "A1"}), ToolCall("merge_orders", {"order_ids": ["A1"]})]
    async with ShopSandbox() as sandbox:
        agent, grant = Agent(ScriptedModel([*calls, "Done."])), await sandbox.grant(on_behalf_of="ann")
        run = await agent.run(await sandbox.gateway(), "Refund A1.", grant=grant, as_of=sandbox.now)
    report = await replay_run(run, replay_sandbox := ShopSandbox())
    assert (report.differences, report.checked, report.unchecked) == ([], 1, [run.actions[0].id])
    assert replay_sandbox.shop.loads == []


@pytest.mark.parametrize(
    ("file_name", "rules"),
    [
        ("policy.rego", POLICY),
        (
            "policy.cedar",
            "permit (principal, action, resource) "
            "when { context.resource.owner == context.actor.on_behalf_of };",
        ),
    ],
)
def test_a_policy_case_states_its_resource(tmp_path, monkeypatch, file_name, rules):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "policy").mkdir()
    (tmp_path / "policy" / file_name).write_text(rules)
    (tmp_path / "policy/cases.toml").write_text("""
        [defaults]
        on_behalf_of = "ann"
        resource = { owner = "ann", status = "delivered", total = 40.5 }
        [cases]
        own = { expect = "ALLOW" }
        foreign = { resource.owner = "ben", expect = "DENY" }
    """)
    result = run_policy_test("--json")
    assert result.stdout.count('"passed": true') + result.stdout.count('"passed":true') == 2, result.stdout
