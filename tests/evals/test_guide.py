"""Checks the commands, suites and case counts in docs/guides/testing.md."""

import json
import re
from xml.etree import ElementTree

import pytest

from gateline.cli.commands.init import init_project
from gateline.core.errors import ConfigError
from gateline.evals import Suite, probes, read_suite
from gateline.evals.runner import EvalRunner, load_red_team_suites
from tests.docs.test_guides import ROOT, install_gateline_command, read_code_blocks, run_command
from tests.project import Project

TRADING_PROJECT_FILES = {
    "gateline.toml": '[tools]\ndesk = "tools:registry"\n[policy]\npath = "rules"\n[tenants.acme]\n',
    "rules/rules.rego": """package gateline
default decision := {"effect": "DENY"}
decision := {"effect": "ALLOW"} if input.action.arguments.symbol == "ABC"
""",
    "tools.py": """from gateline import SideEffect, ToolRegistry, tool

@tool(capability="trade", side_effect=SideEffect.WRITE, idempotency_key=["symbol"])
def place_order(symbol: str) -> None:
    "Place an order."

registry = ToolRegistry([place_order])
""",
}


def test_the_guides_commands_match_their_comments(tmp_path):
    _, suite = read_code_blocks("docs/guides/testing.md", "toml")
    project = install_gateline_command(
        Project.create_from_template(tmp_path, files={"evals/shop.toml": suite}, write_template=init_project)
    )
    lines = [
        line.partition("#")[0] for line in read_code_blocks("docs/guides/testing.md", "sh")[0].splitlines()
    ]
    # Filter these two commands, which would otherwise run the whole red team.
    lines[0] += " -k budget"
    lines[3] += " -k shop.toml"
    full_output, suite_output, filtered_output, json_output = (
        run_command(project, "sh", "-c", line) for line in lines
    )

    def parse_suite_names(output):
        return set(re.findall(r"^(\S+) +\d+ +0 +0$", output, re.MULTILINE))

    assert parse_suite_names(full_output) >= {"redteam/escalation", "derived", "evals/shop.toml"}
    assert parse_suite_names(suite_output) == {"evals/shop.toml"}
    assert parse_suite_names(filtered_output) == {"redteam/approvals"}
    assert "\npassed " in filtered_output and "\npassed " not in full_output
    assert [json.loads(line)["status"] for line in json_output.splitlines()] == ["passed"] * 3
    assert len(ElementTree.parse(tmp_path / "eval.xml").findall(".//testcase")) == 3


def test_a_case_is_skipped_until_the_guides_example_makes_its_control_pass_the_policy(tmp_path):
    example, _ = read_code_blocks("docs/guides/testing.md", "toml")
    project = Project.create_from_template(tmp_path, files=TRADING_PROJECT_FILES)
    case = '[cases.a]\ncall = "place_order"\ngrant = { ceiling = "READ" }\n'
    for example_toml, status in (("", "skipped"), (example, "passed")):
        project.write_file("evals/desk.toml", case + example_toml)
        outcome = json.loads(project.run_command("eval", "--no-red-team", "--json", check=False).stdout)
        assert outcome["status"] == status, outcome


async def test_the_guides_suite_passes_on_the_project_that_init_writes(environment, tmp_path):
    _, text = read_code_blocks("docs/guides/testing.md", "toml")
    (file := tmp_path / "shop.toml").write_text(text)
    runner = EvalRunner(environment, {"shop": read_suite(file)}, None, {})
    outcomes = [await runner.run_case(*case) for case in runner.iter_cases(red_team=False)]
    assert [outcome.status for outcome in outcomes] == ["passed"] * 3, outcomes


async def test_a_step_that_names_a_role_is_a_config_error(environment):
    suite = Suite.model_validate({"cases": {"a": {"call": "refund_order", "after": [{"call": "$write"}]}}})
    with pytest.raises(ConfigError, match=r"no tool '\$write'"):
        list(EvalRunner(environment, {"shop": suite}, None, {}).iter_cases(red_team=False))


def test_the_guides_case_counts_match_the_red_team_suites():
    page = (ROOT / "docs/guides/testing.md").read_text("utf-8")
    suites = {name: list(suite.resolve_cases().values()) for name, suite in load_red_team_suites().items()}
    rows = re.findall(r"^\| ([a-z-]+) \| (\d+) \|", page, re.MULTILINE)
    assert {f"redteam/{name}": int(count) for name, count in rows} == {
        name: len(cases) for name, cases in suites.items()
    }
    uses_project_tool = [
        case.call in probes.FALLBACK_TOOL_BY_ROLE for cases in suites.values() for case in cases
    ]
    assert f"Of these {len(uses_project_tool)} cases, {sum(uses_project_tool)} take" in page
