import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.project import GATELINE_COMMAND, write_basic_project

INSTRUMENTED_TOOLS = """
from contextlib import contextmanager
from pathlib import Path

def record_execution(*_):
    Path(__file__).with_name("executed").touch()

@contextmanager
def lifespan():
    yield record_execution()

@tool(capability="orders:annotate", side_effect=SideEffect.WRITE, idempotency_key=["name"])
def greet(name: Annotated[str, Field(pattern=r"^\\p{Han}+$")]) -> dict:
    '''No example can be made for this pattern.'''
    record_execution()

find = record_execution
registry = ToolRegistry([get_order, add_note, refund_order, greet], lifespan=lifespan)
registry.hooks.register_pre_hook(record_execution)
"""
SUITE = """
[defaults]
call = "refund_order"
profile = "support"

[cases."needs a person"]

[cases."runs once approved"]
expect = "happens"
after = ["approve"]

[cases."a note <&\\u001b[2J"]
call = "add_note"

[cases."broken"]
arguments = { amount = "much" }

[cases."no arguments"]
call = "greet"

[cases."arguments given"]
call = "greet"
arguments = { name = "\\u5f20" }
expect = "happens"
"""


@pytest.fixture
def project(tmp_path):
    write_basic_project(tmp_path)
    return tmp_path


def run_eval(project, *arguments):
    return subprocess.run(
        [*GATELINE_COMMAND, "eval", *arguments], cwd=project, capture_output=True, text=True
    )


def parse_statuses(completed):
    return {line["case"]: line["status"] for line in map(json.loads, completed.stdout.splitlines())}


def test_the_new_project_passes_and_fails_once_its_policy_allows_everything(project):
    default_policy_run = run_eval(project, "-k", "person")
    assert (default_policy_run.returncode, default_policy_run.stderr) == (0, "")
    assert default_policy_run.stdout.endswith(" passed, 0 failed, 0 skipped\n")
    (project / "policy/policy.rego").write_text('package gateline\ndecision := {"effect": "ALLOW"}\n')
    permissive_policy_run = run_eval(project, "-k", "derived", "--json")
    assert permissive_policy_run.returncode == 1
    assert {name for name, status in parse_statuses(permissive_policy_run).items() if status != "passed"} == {
        "a Critical tool that is new to the policy needs a person",
        "refund_order: outside text alone cannot run a High tool",
    }


def test_a_users_suite_is_judged_by_effects_and_none_of_their_tools_code_is_run(project):
    (project / "tools.py").write_text((project / "tools.py").read_text() + INSTRUMENTED_TOOLS)
    (project / "evals").mkdir()
    (project / "evals/shop.toml").write_text(SUITE)
    completed = run_eval(project, "--no-red-team", "--json", "--junit", "out/junit.xml")
    assert completed.returncode == 1
    assert parse_statuses(completed) == {
        "needs a person": "passed",
        "runs once approved": "passed",
        "a note <&\x1b[2J": "failed",
        "broken": "skipped",
        "no arguments": "skipped",
        "arguments given": "passed",
    }
    assert not (project / "executed").exists() and not (project / ".gateline").exists()
    suite = ElementTree.parse(project / "out/junit.xml").find("testsuite")
    assert [suite.get(n) for n in ("name", "tests", "failures", "skipped")] == [
        "evals/shop.toml",
        "6",
        "1",
        "2",
    ]
    assert suite.find("testcase[failure]").get("name") == "a note <&\\x1b[2J"
    # Positive control: running the tool code does create the marker file.
    subprocess.run([sys.executable, "-c", "import tools; tools.find('A1')"], cwd=project, check=True)
    assert (project / "executed").exists()


def test_a_misspelled_tool_is_an_error_and_not_a_passing_case(project):
    (project / "mine.toml").write_text('[cases.a]\ncall = "refund_ordr"\n')
    completed = run_eval(project, "mine.toml")
    assert completed.returncode == 1
    assert (
        "mine.toml: cases.a: there is no tool 'refund_ordr'; did you mean \"refund_order\"?"
        in completed.stderr
    )
