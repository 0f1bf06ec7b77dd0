import json
import re
import tomllib
from pathlib import Path

import msgspec
import pytest
import yaml

from gateline import programs
from gateline.pipeline import STOP_MARGIN_SECONDS
from gateline.runtime.kubernetes.release import Release, SecretKey
from gateline.stream.topology import load_topology
from scripts.generate_chart import GENERATED_FILE, render_topology
from tests.image import read_pip_arguments
from tests.kubernetes.chart import CHART, ROOT, render_chart, run_helm

TOOLSETS = ["desk", "a_b", "a-b"]
MCP = {"enabled": True, "url": "https://mcp.example"}


@pytest.fixture(scope="module")
def manifests():
    return render_chart(
        executors={"a_b": {}, "a-b": {"replicas": 0}},
        maxToolTimeoutSeconds=300,
        defaults={"env": {"GATELINE_LOG": "debug"}},
        stages={"views": {"env": {"URLS": "jsons://hooks.example/a: b"}}},
        mcp=MCP | {"grantSecret": "bot", "tenant": "a___b"},
    )


def get_pod(manifests, name, kind="StatefulSet"):
    return manifests[kind, f"gateline-{name}"]["spec"]["template"]["spec"]


def read_release(manifests):
    return msgspec.json.decode(
        manifests["ConfigMap", "gateline-release"]["data"]["release.json"], type=Release
    )


def test_the_generated_file_is_current():
    assert GENERATED_FILE.read_text() == render_topology(), "run `python -m scripts.generate_chart`"


def test_the_chart_has_the_versions_of_gateline_and_opa():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version
    assert yaml.safe_load((CHART / "values.yaml").read_text())["opa"]["image"].endswith(programs.OPA_VERSION)


def test_the_image_installs_every_extra_that_a_command_asks_for():
    sources = "".join(path.read_text() for path in (ROOT / "services/gateline").rglob("*.py"))
    assert (installed := set(re.findall(r"\w+", read_pip_arguments()[-1].partition("[")[2])))
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    harness_extras = {"anthropic", "openai", "langchain"}
    assert extras.keys() >= installed >= set(re.findall(r"'\.\[(\w+)\]'", sources)) - harness_extras


def test_each_stage_has_its_own_secret_and_no_other(manifests):
    release = read_release(manifests)
    assert release.stages.keys() == load_topology().get_stage_principals(TOOLSETS).keys()
    assert sorted(name for kind, name in manifests if kind == "Secret") == sorted(release.secret_names)
    for stage, name in release.stages.items():
        pod = manifests["StatefulSet", name]["spec"]["template"]["spec"]
        (container,) = pod["containers"]
        assert container["command"][:3] == ["gateline", "worker", stage]
        assert [volume["secret"]["secretName"] for volume in pod["volumes"] if "secret" in volume] == [name]
        assert "secretKeyRef" not in str(container)
        assert not pod["automountServiceAccountToken"]
        assert ("initContainers" in pod) == (stage == "policy")
        assert ("PodDisruptionBudget", name) in manifests


def test_every_container_is_read_only_and_has_requests(manifests):
    pods = [m["spec"]["template"]["spec"] for m in manifests.values() if "template" in m.get("spec", {})]
    assert len(pods) == len(read_release(manifests).stages) + len(["serve", "mcp", "operator", "apply"])
    for pod in pods:
        assert pod["securityContext"]["runAsNonRoot"]
        for container in pod["containers"] + pod.get("initContainers", []):
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert container["resources"]["requests"].keys() == {"cpu", "memory"}


def test_an_executor_is_not_killed_while_a_tool_may_still_run(manifests):
    pod = get_pod(manifests, "executor-desk")
    probe = pod["containers"][0]["livenessProbe"]
    assert pod["terminationGracePeriodSeconds"] > 300 + 2 * STOP_MARGIN_SECONDS
    assert probe["periodSeconds"] * probe["failureThreshold"] > 300


def test_overrides_apply_to_their_workload_only(manifests):
    def get_variables(name):
        return {
            variable["name"]: variable.get("value")
            for variable in get_pod(manifests, name)["containers"][0]["env"]
        }

    assert get_variables("views") == get_variables("grant") | {"URLS": "jsons://hooks.example/a: b"}
    assert "URLS" not in get_variables("grant")
    assert get_variables("grant")["GATELINE_LOG"] == "debug"
    assert manifests["StatefulSet", "gateline-executor-a-b"]["spec"]["replicas"] == 0


def test_an_mcp_server_with_a_grant_mounts_only_its_tenants_harness(manifests):
    (volume,) = [v for v in get_pod(manifests, "mcp", "Deployment")["volumes"] if v["name"] == "credentials"]
    secret = volume["projected"]["sources"][0]["secret"]
    ((item,), release) = secret["items"], read_release(manifests)
    assert release.find_path(SecretKey(secret["name"], item["key"])) == Path(
        "credentials/tenants/a___b/harness.json"
    )


def test_a_stopped_release_keeps_only_the_operator():
    manifests = render_chart(stopped=True, mcp=MCP, operator={"runApply": False})
    assert [
        name for (kind, name), m in manifests.items() if kind == "Job" or m.get("spec", {}).get("replicas")
    ] == ["gateline-operator"]


def test_without_the_operator_the_chart_has_no_secret_and_no_api_access():
    kinds = {kind for kind, _ in render_chart(operator={"enabled": False})}
    assert not kinds & {"Secret", "Role", "RoleBinding", "Job"}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": ""}, "image is required"),
        ({"stages": {"budgets": {}}}, "stages.budgets is not a stage"),
        ({"stages": {"budget": {"replica": 3}}}, "replica"),
        ({"executors": {"Shop": {}}}, "Shop"),
        ({"executors": {"s" * 40: {}}}, "limit is 52"),
        ({"serve": {"url": "http://gateline.example"}}, "/serve/url"),
        ({"serve": {"replicas": 2}}, "needs serve.sessionVolume"),
        ({"mcp": {"enabled": True}}, "mcp.url is required"),
        ({"mcp": MCP | {"grantSecret": "bot"}}, "mcp.tenant is required"),
    ],
)
def test_invalid_values_are_refused_by_name(values, message):
    completed = run_helm("template", "gateline", CHART, values=values, check=False)
    assert (completed.returncode, message in completed.stderr) == (1, True), completed.stderr


def test_an_invalid_value_is_reported_without_the_valid_keys_beside_it():
    values = {"defaults": {"env": {"PORT": 1}}, "executors": {"desk": {"replica": 3}}}
    stderr = run_helm("template", "gateline", CHART, values=values, check=False).stderr
    assert "/defaults/env/PORT" in stderr
    assert re.search(r"'replica'.*must be one of .*'replicas'", stderr, re.DOTALL)
    assert "/defaults/tolerations" not in stderr


def test_the_schema_allows_exactly_the_keys_that_it_describes():
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert schema["$defs"]["workloadKey"]["enum"] == [*schema["$defs"]["workload"]["properties"]]
    for name in "serve", "mcp", "operator":
        workload = schema["properties"][name]
        assert workload["propertyNames"]["anyOf"][0]["enum"] == [*workload["properties"]]
