"""The wheel, installed with no extras into an environment of its own."""

import json
import subprocess
import zipfile

import pytest

from gateline.demo.audit_reader import list_gates
from tests.installs import build_wheel, install_into_venv
from tests.project import Project


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="module")
def bin_directory(wheel, tmp_path_factory):
    return install_into_venv(wheel, tmp_path_factory.mktemp("venv"))


def test_the_wheel_has_its_types_licence_and_contracts(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    assert names >= {"gateline/py.typed", "gateline/schemas/proposal.json", "gateline/topology/pipeline.toml"}
    assert any(name.endswith("licenses/LICENSE") for name in names)


def test_the_base_install_has_no_extra_and_says_which_one_a_command_needs(bin_directory, tmp_path):
    installed = {path.name for path in bin_directory.parent.glob("lib/*/site-packages/*")}
    assert "gateline" in installed
    assert not installed & {"fastapi", "mcp", "cedarpy", "anthropic", "openai", "langchain_core", "pytest"}
    serve_process = subprocess.run(
        [bin_directory / "gateline", "serve"], cwd=tmp_path, capture_output=True, text=True
    )
    assert (
        serve_process.returncode,
        "http" in serve_process.stderr,
        "Traceback" in serve_process.stderr,
    ) == (1, True, False)


def test_the_demo_is_refused_at_every_gate_and_leaves_no_files(bin_directory, tmp_path):
    env = Project(tmp_path).env | {"TMPDIR": str(tmp_path)}
    output = subprocess.check_output([bin_directory / "gateline", "demo", "--json"], cwd=tmp_path, env=env)
    lines = [json.loads(line) for line in output.splitlines()]
    calls = [line for line in lines if "call" in line]
    assert {call["stop"] for call in calls if call["event"] == "refused"} == set(list_gates()) - {"executor"}
    assert [call["event"] for call in calls[-3:]] == ["parked", "finished", "replayed"]
    assert calls[-3]["id"] == calls[-2]["id"]
    assert sum("is caught" in line.get("fact", "") for line in lines) == 3
    assert not list(tmp_path.iterdir())
