import json
import subprocess
import sys
from importlib.metadata import entry_points

from tests.project import Project


def test_a_new_project_passes_its_own_tests_and_policy_cases(tmp_path):
    output = Project(tmp_path).run_command("init", "my shop").stdout
    assert "cd 'my shop'" in output
    assert "gateline up" in output
    project = Project(tmp_path / "my shop")
    assert ".gateline/" in (project.root / ".gitignore").read_text()
    assert "9 passed, 0 failed" in project.run_command("policy", "test").stdout
    assert len((project.root / "policy/policy.rego").read_text().splitlines()) < 40
    # Disable other pytest plugins, which take much longer to load than these tests take to run.
    disabled_plugins = [
        f"-pno:{plugin.name}" for plugin in entry_points(group="pytest11") if plugin.name != "gateline"
    ]
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", *disabled_plugins],
        cwd=project.root,
        env=project.env,
        capture_output=True,
        text=True,
    )
    assert "4 passed" in tests.stdout, tests.stdout


def test_a_quoted_refund_limit_still_sends_large_refunds_to_finance(tmp_path):
    project = Project(tmp_path)
    project.run_command("init")
    config_file = tmp_path / "gateline.toml"
    config_text = config_file.read_text()
    assert "refund_limit = 200" in config_text
    config_file.write_text(config_text.replace("refund_limit = 200", 'refund_limit = "200"'))
    assert "0 failed" in project.run_command("policy", "test").stdout


def test_init_writes_nothing_if_one_file_exists(tmp_path):
    (tmp_path / "tools.py").write_text("mine")
    completed = Project(tmp_path).run_command("init", check=False)
    assert completed.returncode == 1
    assert "already has tools.py" in completed.stderr
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("tools.py", "mine")]


def test_an_existing_gitignore_is_preserved(tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    assert "gateline.toml" in json.loads(Project(tmp_path).run_command("init", "--json").stdout)["files"]
    assert (tmp_path / ".gitignore").read_text() == "mine"


def test_init_fails_if_the_directory_is_a_file(tmp_path):
    (tmp_path / "notes").write_text("mine")
    assert (
        Project(tmp_path).run_command("init", "notes", check=False).stderr.startswith("error: cannot write")
    )
