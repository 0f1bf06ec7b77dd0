"""`policy test` gives a case the result that the project's pipeline would."""

import json

import pytest

from gateline import ConfigError
from tests.engines.test_cases import run_policy_test

TOOLS = """
from decimal import Decimal
from pydantic import BaseModel
from gateline import SideEffect, ToolRegistry, tool

class Options(BaseModel):
    force: bool = True

@tool(capability="files:read", side_effect=SideEffect.READ)
def read_secret() -> str:
    "Read."

@tool(capability="funds:pay", side_effect=SideEffect.WRITE, idempotency_key=["order"], tier="High")
def pay(order: str, amount: Decimal, options: Options) -> str:
    "Pay."

registry = ToolRegistry([read_secret, pay])
"""
RULES = """package gateline
default decision := {"effect": "DENY"}
decision := {"effect": "ALLOW"} if {
    input.action.tier == "High"
    input.action.arguments.options.force
    input.action.arguments.amount < 5
}
"""


@pytest.fixture
def run_cases(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools.py").write_text(TOOLS)
    for name in ("policy", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "rules.rego").write_text(RULES)

    def get_problems(config, cases):
        (tmp_path / "gateline.toml").write_text(config)
        (tmp_path / "policy/cases.toml").write_text(f"[cases]\n{cases}")
        results = map(json.loads, run_policy_test("--json").stdout.splitlines())
        return {result["case"]: " ".join(result["problems"]) for result in results if result["problems"]}

    return get_problems


def test_read_that_check_reads_does_not_name_cannot_be_expected_to_be_denied(run_cases):
    config = """
    policy.check_reads = ["listed"]
    tenants.acme.policy.check_reads = true
    tenants.globex.policy.path = "other"
    """
    cases = """
    listed = { tool = "listed", side_effect = "READ", expect = "DENY" }
    unlisted = { tool = "unlisted", side_effect = "READ", expect = "DENY" }
    acme = { tenant = "acme", tool = "unlisted", side_effect = "READ", expect = "DENY" }
    globex = { tenant = "globex", expect = "DENY" }
    """
    problems = run_cases(config, cases)
    assert list(problems) == ["unlisted", "globex"]
    assert "unlisted is a READ that check_reads does not name" in problems["unlisted"]
    assert "globex does not use the policy" in problems["globex"]


def test_missing_required_context_is_an_error(run_cases):
    cases = """
    present = { context.desk = "eu", expect = "DENY" }
    missing = { expect = "ERROR", reason = "lacks desk" }
    """
    assert run_cases('policy.require_context = ["desk"]', cases) == {}


def test_case_takes_its_tools_attributes_and_effective_arguments(run_cases):
    cases = """
    read = { tool = "read_secret", expect = "DENY" }
    defaults = { tool = "pay", arguments = { amount = "4.50", options = {} }, expect = "ALLOW" }
    wrong_tier = { tool = "pay", tier = "Low", expect = "DENY" }
    simulated = { tool = "pay", context.mode = "simulation", expect = "DENY", reason = "mode_forbidden" }
    unlisted = { tool = "pay", arguments.dry_run = true, expect = "DENY", reason = "arguments_invalid" }
    wrong_type = { tool = "pay", arguments.amount = [], expect = "DENY", reason = "arguments_invalid" }
    """
    problems = run_cases('tools.desk = "tools:registry"\ntools.broken = "absent:registry"\n[policy]', cases)
    assert list(problems) == ["read", "wrong_tier"]
    assert "check_reads" in problems["read"]
    assert problems["wrong_tier"] == "the case has tier = 'Low', but pay has 'High'"


def test_case_whose_tool_may_be_in_a_broken_toolset_is_not_evaluated(run_cases):
    with pytest.raises(ConfigError, match="toolset broken"):
        run_cases('tools.broken = "absent:registry"\n[policy]', 'a = { tool = "pay", expect = "DENY" }')


def test_cases_check_roles_and_confirmation_with_the_tenants_data(run_cases, tmp_path):
    (tmp_path / "policy/rules.rego").write_text(
        'package gateline\ndecision := {"effect": "REQUIRE_APPROVAL", "confirmation": true,'
        ' "role": input.tenant.team}'
    )
    config = """
    policy.path = "policy"
    tenants.acme = { approvers = ["alice"], roles.finance = ["alice"], policy_data.team = "finance" }
    """
    common = 'tenant = "acme", on_behalf_of = "dana", expect = "REQUIRE_APPROVAL"'
    cases = f"""
    correct = {{ {common}, role = "finance", confirmation = true }}
    wrong = {{ {common}, role = "legal", confirmation = false }}
    unheld = {{ {common}, policy_data.team = "legal" }}
    no_person = {{ tenant = "acme", expect = "ERROR" }}
    """
    assert run_cases(config, cases) == {
        "wrong": "expected role 'legal', got finance expected no confirmation",
        "unheld": "the decision needs the role legal, which no approver of this tenant holds",
    }
