"""Runs the examples in the documentation, so that a page cannot diverge from the product."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from gateline import Code, Status, ToolRegistry, cli
from gateline.cli.commands.init import init_project
from gateline.config import load_config
from gateline.core.settings import PolicySettings
from gateline.engines import PolicyEngines, read_bundle
from gateline.engines.cases import read_cases, run_cases
from gateline.testing import Sandbox
from tests.project import COMMAND_TIMEOUT, GATELINE_COMMAND, Project

ROOT = Path(__file__).resolve().parents[2]
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read_code_blocks(page, language):
    return [
        text
        for block_language, text in CODE_BLOCK.findall((ROOT / page).read_text("utf-8"))
        if block_language == language
    ]


def execute_examples(*programs):
    namespace = {"__name__": "example"}
    for program in programs:
        exec(program, namespace)
    return namespace


def install_gateline_command(project):
    """Put a `gateline` executable on the PATH of `project`."""
    project.write_file("bin/gateline", f'#!/bin/sh\nexec {shlex.join(GATELINE_COMMAND)} "$@"\n')
    (project.root / "bin/gateline").chmod(0o755)
    project.env["PATH"] = f"{project.root / 'bin'}{os.pathsep}{project.env['PATH']}"
    return project


@pytest.fixture(scope="module")
def shop_project(tmp_path_factory, kafka, opa):
    project = install_gateline_command(
        Project.create_from_template(tmp_path_factory.mktemp("shop"), kafka, opa, write_template=init_project)
    )
    project.run_command("apply")
    with project.start_worker("all"):
        yield project


@pytest.fixture(scope="module")
def grant(shop_project):
    options = "--agent", "bot", "--profile", "support", "--on-behalf-of", "dana"
    return shop_project.run_command("grant", "issue", *options).stdout.strip()


def run_command(project, *command, **environment):
    process = subprocess.run(
        command,
        cwd=project.root,
        env=project.env | environment,
        capture_output=True,
        text=True,
        timeout=COMMAND_TIMEOUT,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.timeout(400)
def test_tutorial_commands_print_the_output_in_their_comments(shop_project):
    _, export_grant, *steps = read_code_blocks("docs/tutorial.md", "sh")
    grant = run_command(shop_project, "sh", "-c", f"{export_grant}echo $GATELINE_GRANT").strip()
    call_id = digest = None
    for line in "".join(steps).splitlines():
        command = line.replace(" ID ", f" {call_id} ").replace(" DIGEST ", f" {digest} ")
        output = run_command(shop_project, "sh", "-c", f"{command}\necho exit=$?", GATELINE_GRANT=grant)
        expected = line.partition(" # ")[2].partition(":")[0]
        assert expected in output, line
        is_success = expected in ("", "ok", "OK", "replayed") or line.startswith("gateline confirm")
        assert output.endswith("exit=0\n") == is_success, line + output
        assert ("replayed" in output) == (expected == "replayed") or "gateline call" not in line, line
        if line == "gateline approvals list":
            assert "refund_order" in output
        if hint := re.search(r"gateline confirm (\S+) --digest (\w+)", output):
            call_id, digest = hint.groups()


def test_the_readmes_tool_runs_once_for_an_order(sandbox):
    declaration, _ = read_code_blocks("README.md", "python")
    running_sandbox = sandbox(
        execute_examples(declaration)["registry"], 'package gateline\ndecision := {"effect": "ALLOW"}\n'
    )
    arguments = {"order_id": "A1", "amount": 40}
    assert running_sandbox.call("refund_order", arguments).output.unwrap_untrusted() == {"refunded": 40}
    assert running_sandbox.call("refund_order", arguments).replayed


def test_readme_harness_prints_a_budget_refusal(shop_project, grant):
    _, harness = read_code_blocks("README.md", "python")
    output = run_command(shop_project, sys.executable, "-c", harness, GATELINE_GRANT=grant)
    assert output.startswith("DENIED (budget_exceeded)")


def test_python_reference_issues_and_revokes_a_grant(shop_project):
    example, _ = read_code_blocks("docs/reference/python.md", "python")
    run_command(shop_project, sys.executable, "-c", example)


def test_python_reference_prints_a_fenced_output(shop_project, grant):
    _, harness = read_code_blocks("docs/reference/python.md", "python")
    output = run_command(shop_project, sys.executable, "-c", harness, GATELINE_GRANT=grant)
    assert re.fullmatch(r"OK: .*\n<untrusted.*kettle.*</untrusted>\n", output, re.DOTALL)


def test_tutorial_harness_lists_tools_and_declines_a_call(shop_project, grant):
    (harness,) = read_code_blocks("docs/tutorial.md", "python")
    output = run_command(shop_project, sys.executable, "-c", harness, GATELINE_GRANT=grant)
    assert "refund_order Refund an order" in output
    assert "kettle" in output
    assert "DENIED (confirmation_declined)" in output


def test_testing_guide_sandbox_test_passes(shop_project):
    (test,) = read_code_blocks("docs/guides/testing.md", "python")
    shop_project.write_file("test_guide.py", test)
    # The plugins of our own test dependencies take far longer to load than the test does to run.
    command = sys.executable, "-m", "pytest", "-q", "-p", "gateline.pytest_plugin", "test_guide.py"
    assert "1 passed" in run_command(shop_project, *command, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


async def test_the_tool_guides_refund_obeys_the_policy_guides_pack():
    declaration, *_ = read_code_blocks("docs/guides/tools.md", "python")
    (rules,) = read_code_blocks("docs/guides/policy.md", "rego")
    async with Sandbox(execute_examples(declaration)["registry"], rules) as sandbox:

        async def call_refund(invoice, amount, team="support"):
            return await sandbox.call(
                "refund", {"invoice": invoice, "amount": amount}, context={"team": team}
            )

        assert (await call_refund("INV-1", 20.5)).output.unwrap_untrusted() == {"refunded": "20.5"}
        assert (await call_refund("1", 20)).code == Code.TOOL_REFUSED
        assert (await call_refund("INV-2", 20, "sales")).code == Code.POLICY_DENIED
        assert (await call_refund("INV-3", 101)).status == Status.APPROVAL_REQUIRED


def test_the_tool_guides_charge_has_the_effective_arguments_that_it_shows():
    namespace = execute_examples(*read_code_blocks("docs/guides/tools.md", "python")[:2])
    resolver = namespace["ToolRegistry"]([namespace["charge"]])._entries["charge"].spec.resolver
    effective = resolver.resolve_arguments({"invoice": "A", "amount": "4.50", "options": {}}).values
    assert effective == {"invoice": "A", "amount": 4.5, "options": {"force": True}}


async def test_the_tool_guides_transfer_is_reconciled():
    (example,) = [
        block for block in read_code_blocks("docs/guides/tools.md", "python") if "reconciler=" in block
    ]
    policy = 'package gateline\n\ndecision := {"effect": "ALLOW"}\n'
    async with Sandbox(ToolRegistry([execute_examples(example)["send_transfer"]]), policy) as sandbox:
        result = await sandbox.call("send_transfer", {"invoice": "INV-1"})
    assert result.output.unwrap_untrusted() == {"paid": "INV-1"}


async def test_the_tool_guides_hooks_veto_behind_the_gates():
    *_, registration, hooks = read_code_blocks("docs/guides/tools.md", "python")
    async with Sandbox(execute_examples(registration, hooks)["registry"]) as sandbox:
        assert (await sandbox.call("greet", {"name": "bob"})).output.unwrap_untrusted() == {
            "text": "Hello, bob"
        }
        assert (await sandbox.call("greet", {"name": "root"})).code == Code.HOOK_VETO


@pytest.mark.parametrize("language", ["rego", "cedar"])
async def test_the_policy_guides_pack_passes_its_cases(language, tmp_path):
    (rules,) = read_code_blocks("docs/guides/policy.md", language)
    (cases,) = [block for block in read_code_blocks("docs/guides/policy.md", "toml") if "[cases]" in block]
    (tmp_path / f"refunds.{language}").write_text(rules)
    (tmp_path / "cases.toml").write_text(cases)
    bundle = read_bundle(PolicySettings(language, tmp_path), tmp_path)
    engines = PolicyEngines(opa=None, root=tmp_path)
    try:
        results = await run_cases(engines, bundle, read_cases(tmp_path / "cases.toml"))
    finally:
        await engines.aclose()
    assert [result.problems for result in results] == [[]] * 4


async def test_the_policy_guides_custom_engine_parks_a_write(tmp_path, monkeypatch):
    (engine,) = read_code_blocks("docs/guides/policy.md", "python")
    (tmp_path / "guide_rules.py").write_text(engine)
    monkeypatch.chdir(tmp_path)
    registry = execute_examples(read_code_blocks("docs/guides/tools.md", "python")[0])["registry"]
    async with Sandbox(registry, settings={"policy": {"engine": "guide_rules:Engine"}}) as sandbox:
        result = await sandbox.call("refund", {"invoice": "INV-1", "amount": 5})
    assert result.status == Status.APPROVAL_REQUIRED


def test_the_guides_toml_examples_load_as_documented(tmp_path):
    pages = "docs/guides/tools.md", "docs/guides/policy.md", "docs/guides/monitoring.md"
    project = Project.create_from_template(
        tmp_path, files={"gateline.toml": "".join(read_code_blocks(p, "toml")[0] for p in pages)}
    )
    config = load_config(project.root / "gateline.toml")
    assert list(config.tools) == ["billing"]
    assert (config.policy.engine, config.policy.path) == ("opa", tmp_path / "policy")
    assert config.alerts_webhook == "https://hooks.example/gateline"


def test_the_command_page_has_one_row_for_each_command():
    commands = [
        f"{name} {subcommand}".strip()
        for name, command in typer.main.get_command(cli.build_app()).commands.items()
        for subcommand in getattr(command, "commands", [""])
    ]
    rows = re.findall(
        r"^\| `([a-z-]+(?: [a-z-]+)?)", (ROOT / "docs/reference/cli.md").read_text("utf-8"), re.MULTILINE
    )
    assert sorted(rows) == sorted(commands)
