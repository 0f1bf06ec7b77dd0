"""Runs the benchmark example of the operations guide and the rotation example of the security page."""

import json

import pytest

from tests.docs.test_guides import install_gateline_command, read_code_blocks, run_command
from tests.project import Project


@pytest.fixture(scope="module")
def project(tmp_path_factory, kafka, opa):
    (benchmark_tables,) = read_code_blocks("docs/guides/operations.md", "toml")
    files = {"gateline.toml": f"[policy]\n[tenants.acme]\n{benchmark_tables}"}
    project = install_gateline_command(
        Project.create_from_template(tmp_path_factory.mktemp("operations"), kafka, opa, files)
    )
    project.write_file("policy/policy.rego", 'package gateline\ndecision := {"effect": "ALLOW"}\n')
    project.run_command("apply")
    return project


def test_the_benchmark_example_completes_calls(project):
    (command,) = [block for block in read_code_blocks("docs/guides/operations.md", "sh") if "bench" in block]
    with project.start_worker("all"):
        output = run_command(project, "sh", "-c", f"{command.strip()} --in-flight 1 --seconds 0.2 --json")
    assert json.loads(output)["failed"] == 0


def test_the_on_call_examples_run(project):
    issue_script, disable_script = read_code_blocks("docs/guides/operations.md", "sh")[:2]
    run_command(project, "sh", "-ec", issue_script)
    assert (project.root / "dana.json").exists()
    run_command(project, "sh", "-ec", disable_script.replace("refund_order", "gateline_noop"))
    try:
        assert json.loads(project.run_command("tools", "list", "--json").stdout)["disabled_for"] == ["acme"]
    finally:
        project.run_command("tools", "enable", "gateline_noop", "--tenant", "acme")


def test_the_rotation_example_leaves_only_the_new_credential(project):
    (script,) = read_code_blocks("docs/security.md", "sh")
    list_command, rotate_command, retire_command = script.splitlines()
    old_id = project.load_credential("harness").id
    assert old_id in run_command(project, "sh", "-c", list_command)

    run_command(project, "sh", "-c", rotate_command)
    run_command(project, "sh", "-c", retire_command.replace(" ID", f" {old_id}"))

    listing = run_command(project, "sh", "-c", list_command)
    assert old_id not in listing
    assert project.load_credential("harness").id in listing
