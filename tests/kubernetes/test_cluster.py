"""Installs the chart on a real API server, and runs its pods as processes against real Kafka."""

import base64
import json
import re
import secrets
import shutil
import tomllib
from contextlib import ExitStack, aclosing
from dataclasses import replace

import httpx
import pytest
import yaml

from gateline import BlockingGateway, Code
from gateline.client.credentials import Credential
from gateline.stream.admin import Principal
from gateline.stream.kafka.admin import KafkaAdmin
from gateline.stream.topology import load_topology
from tests.image import install_image
from tests.kubernetes.api_server import run_api_server
from tests.kubernetes.chart import CHART, EXAMPLE_VALUES, ROOT, run_helm
from tests.kubernetes.pods import FakeKubelet
from tests.kubernetes.test_alerts import list_rule_metrics
from tests.project import COMMAND_TIMEOUT, Project, wait_until_sync

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]

MCP_SERVER = '''
from mcp.server.mcpserver import MCPServer

server = MCPServer("notes")

@server.tool()
def read_note() -> str:
    """Return the note."""
    return "buy low"

server.run()
'''
MCP_TOOLSET = """
[tools.my_notes.mcp]
command = ["python", "notes_server.py"]

[[tools.my_notes.rules]]
match = ["*"]
side_effect = "READ"
capability = "trade:read"
"""


@pytest.fixture
def api_server(tmp_path_factory):
    with run_api_server(tmp_path_factory.mktemp("api-server")) as server:
        yield server


@pytest.fixture(scope="module")
def bin_directory(tmp_path_factory):
    return install_image(tmp_path_factory.mktemp("image"))


def install_chart(api_server, values):
    """Return the workloads by component."""
    completed = run_helm(
        "upgrade", "--install", "gateline", CHART, values=values, kubeconfig=api_server.kubeconfig
    )
    assert "PodSecurity" not in completed.stderr
    return {
        workload["metadata"]["labels"]["app.kubernetes.io/component"]: workload
        for resource in ("statefulsets", "deployments", "jobs")
        for workload in api_server.get_object(resource)["items"]
    }


def build_config(kafka, extra_text=""):
    return (
        yaml.safe_load(EXAMPLE_VALUES.read_text())["config"].replace(
            'bootstrap = "kafka.example:9093"\nusername = "admin"',
            f'bootstrap = "{kafka.bootstrap}"\nusername = "{kafka.username}"\n'
            "partitions = 2\nreplication = 1\n"
            f'security_protocol = "{kafka.security_protocol}"\nprefix = "t{secrets.token_hex(4)}."',
        )
        + extra_text
    )


def read_secrets(api_server):
    return {
        secret["metadata"]["name"]: {
            key: base64.b64decode(value).decode() for key, value in secret.get("data", {}).items()
        }
        for secret in api_server.get_object("secrets")["items"]
        if secret["metadata"]["name"].startswith("gateline-")
    }


def run_job(kubelet, workloads):
    job = kubelet.create_pod(workloads["apply"]).start_container()
    return job.command.process.wait(COMMAND_TIMEOUT), job.command.output


def test_every_pod_is_admitted_at_the_restricted_level_and_only_the_operator_reads_secrets(api_server):
    values = {
        "externalLogins": True,
        "stages": {"budget": {"cacheClaim": {"resources": {"requests": {"storage": "1Gi"}}}}},
        "serve": {
            "replicas": 2,
            "sessionVolume": {"persistentVolumeClaim": {"claimName": "s"}},
            "tlsSecret": "t",
        },
        "mcp": {"enabled": True, "url": "https://mcp.example"},
    }
    workloads = install_chart(api_server, values)
    api_server.create_secret("unrelated", password="x")

    def create_pod(workload):
        template, claims = workload["spec"]["template"], workload["spec"].get("volumeClaimTemplates", ())
        volumes = [
            {"name": c["metadata"]["name"], "persistentVolumeClaim": {"claimName": "c"}} for c in claims
        ]
        pod = {
            "metadata": template["metadata"] | {"generateName": "pod-"},
            "spec": template["spec"] | {"volumes": template["spec"]["volumes"] + volumes},
        }
        return api_server.send_request(
            "POST", "pods", pod, params={"dryRun": "All", "fieldValidation": "Strict"}
        )

    for workload in workloads.values():
        assert (response := create_pod(workload)).status_code == 201, response.text
    workloads["grant"]["spec"]["template"]["spec"]["securityContext"].pop("seccompProfile")
    assert "restricted" in create_pod(workloads["grant"]).json()["message"]

    def get_status(service_account, method, resource):
        headers = {"Authorization": f"Bearer {api_server.create_token(service_account)}"}
        return api_server.send_request(method, resource, headers=headers).status_code

    assert get_status("gateline-operator", "GET", "secrets/gateline-grant") == 200
    assert get_status("gateline-executor-desk", "GET", "secrets/gateline-grant") == 403
    for request in ("GET secrets", "POST secrets", "GET secrets/unrelated", "DELETE secrets/gateline-grant"):
        assert get_status("gateline-operator", *request.split()) == 403


def test_the_rendered_pods_make_a_working_deployment(api_server, bin_directory, kafka, tmp_path):
    config = build_config(kafka, MCP_TOOLSET).replace('desk = "', 'desk.source = "')
    shutil.copytree(ROOT / "examples/compose/project", (image := Project(tmp_path / "image")).root)
    image.write_file("gateline.toml", config)
    image.write_file("notes_server.py", MCP_SERVER)
    image.env = {"PATH": str(bin_directory)}
    import_command = image.start_command("tools", "import", program=["gateline"])
    assert import_command.process.wait(COMMAND_TIMEOUT) == 0, import_command.output
    image.write_file("gateline.toml", "replaced by the chart's config")
    api_server.create_secret("kafka-admin", password=kafka.password)
    values = {"config": config, "listenAddress": "$(POD_IP)"}

    with ExitStack() as exit_stack:
        kubelet = FakeKubelet(api_server, tmp_path, image.root, bin_directory, exit_stack)
        exit_status, output = run_job(kubelet, install_chart(api_server, values))
        assert (exit_status, "add executors.my_notes" in output) == (1, True), output

        values["executors"] = {"my_notes": {}}
        values["mcp"] = {
            "enabled": True,
            "url": "https://mcp.example",
            "grantSecret": "bot",
            "tenant": "acme",
        }
        workloads = install_chart(api_server, values)
        exit_status, output = run_job(kubelet, workloads)
        assert exit_status == 0, output
        stored_secrets = read_secrets(api_server)
        assert [name for name, data in stored_secrets.items() if kafka.password in str(data)] == [
            "gateline-operator"
        ]
        assert list(stored_secrets["gateline-operator"]) == ["operator.json"]

        pods = {
            component: kubelet.create_pod(workload).start_container()
            for component, workload in workloads.items()
            if component not in ("apply", "operator", "mcp")
        }
        assert len(pods) == len(load_topology().get_stage_principals(["desk", "my_notes"])) + 1
        ports = {component: pod.wait_until_ready() for component, pod in pods.items()}
        assert "ready: budget as gateline-budget-0" in pods["budget"].command.output

        operator = kubelet.create_pod(workloads["operator"])

        def run_as_operator(command):
            return operator.run_command("gateline", "kubernetes", *command.split())[1]

        run_as_operator("status")
        grant = run_as_operator("grant issue --agent bot --profile trader").splitlines()[0]
        harness = Credential.from_json(stored_secrets["gateline-role-harness"]["acme.harness.json"])
        with BlockingGateway.connect(credential=harness) as gateway:
            order = {"order_id": "A1", "symbol": "ABC", "notional": 20_000}
            assert gateway.call("place_order", order, grant=grant).code == Code.POLICY_DENIED
            assert gateway.call("place_order", order | {"notional": 50}, grant=grant).ok

        api_server.create_secret("bot", grant=grant, token=(token := secrets.token_hex(16)))
        pods["mcp"] = kubelet.create_pod(workloads["mcp"]).start_container()
        pods["mcp"].wait_until_ready()
        assert "buy low" in call_mcp_tool(pods["mcp"].address, token, "read_note")

        run_as_operator("tenant create beta")
        pods["serve"].mount_volumes()
        auditor = json.loads(read_secrets(api_server)["gateline-role-auditor"]["beta.auditor.json"])
        wait_until_sync(
            lambda: (
                httpx.get(
                    f"http://{pods['serve'].address}:8080/v1/stages",
                    headers={"Authorization": f"Bearer {auditor['secret']}"},
                    trust_env=False,
                    timeout=60,
                ).is_success
            )
        )

        def find_missing_metrics():
            exported = {sample.name for port in ports.values() for sample in port.read_samples()}
            return list_rule_metrics() - exported

        try:
            wait_until_sync(lambda: not find_missing_metrics(), 60)
        finally:
            assert not find_missing_metrics()

        run_as_operator("keys rotate stage --name budget")
        run_as_operator(f"keys retire {json.loads(stored_secrets['gateline-budget']['budget.json'])['id']}")
        ports["budget"].wait_for_status("/readyz", 503)
        pods["budget"].command.process.kill()
        pods["budget"] = kubelet.create_pod(workloads["budget"]).start_container()
        pods["budget"].wait_until_ready()

        for pod in pods.values():
            pod.command.process.terminate()
        for pod in pods.values():
            assert pod.command.process.wait(COMMAND_TIMEOUT) == 0, pod.command.output
            assert not pod.list_files_written_to_image()

        stored_secrets = read_secrets(api_server)
        install_chart(api_server, values | {"stopped": True})
        run_helm("uninstall", "gateline", kubeconfig=api_server.kubeconfig)
        exit_status, output = run_job(kubelet, install_chart(api_server, values))
        assert (exit_status, "nothing to change" in output) == (0, True), output
        # Each emulated pod has its own port for OPA, which `apply` writes to two credentials.
        before, after = (
            re.sub(r"http://[\d.:]+", "", str(s)) for s in (stored_secrets, read_secrets(api_server))
        )
        assert after == before


def call_mcp_tool(address, token, name):
    headers = {"Authorization": f"Bearer {token}", "Host": "mcp.example", "Accept": "application/json"}
    with httpx.Client(
        base_url=f"http://{address}:8080", headers=headers, trust_env=False, timeout=60
    ) as client:

        def send_request(method, parameters):
            request = {"jsonrpc": "2.0", "id": method, "method": method, "params": parameters}
            return client.post("/mcp", json=request).raise_for_status()

        client_info = {"name": "test", "version": "1"}
        response = send_request(
            "initialize", {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client_info}
        )
        client.headers["Mcp-Session-Id"] = response.headers["Mcp-Session-Id"]
        client.post("/mcp", json={"jsonrpc": "2.0", "method": "notifications/initialized"})
        return send_request("tools/call", {"name": name, "arguments": {}}).text


def test_a_job_that_loses_its_pod_after_the_commit_loses_no_credential(
    api_server, bin_directory, kafka, tmp_path
):
    api_server.create_secret("kafka-admin", password=kafka.password)
    workloads = install_chart(api_server, {"config": build_config(kafka), "listenAddress": "$(POD_IP)"})
    with ExitStack() as exit_stack:
        kubelet = FakeKubelet(
            api_server, tmp_path, ROOT / "examples/compose/project", bin_directory, exit_stack
        )
        script = (
            "import os; from gateline.cli import main; from gateline.client.operator import Operator;"
            " Operator._update_credential_files = lambda *_: os._exit(9); main()"
        )
        job = kubelet.create_pod(workloads["apply"])
        assert job.run_command("python", "-c", script, "kubernetes", "apply", check=False)[0] == 9
        assert not read_secrets(api_server)["gateline-grant"]

        exit_status, output = run_job(kubelet, workloads)
        assert (exit_status, "recovered from an interrupted change" in output) == (0, True), output
        kubelet.create_pod(workloads["grant"]).start_container().wait_until_ready()
        assert list(read_secrets(api_server)["gateline-operator"]) == ["operator.json"]


async def test_with_external_logins_each_pod_uses_the_login_in_its_own_secret(
    api_server, bin_directory, kafka, tmp_path
):
    config = build_config(kafka).replace("[kafka]", '[kafka]\nlogins = "external"')
    prefix, password = tomllib.loads(config)["kafka"]["prefix"], secrets.token_hex(16)
    principal = Principal("stage.grant", load_topology().get_stage_principals([])["grant"], password)
    async with aclosing(KafkaAdmin(replace(kafka, prefix=prefix), 1)) as admin:
        await admin.ensure_principals([principal])
    api_server.create_secret("gateline-grant-login", **{f"{prefix}stage.grant": password})
    api_server.create_secret("gateline-operator-login", **{f"{prefix}operator": kafka.password})
    values = {
        "config": config.replace('password_env = "KAFKA_PASSWORD"', ""),
        "listenAddress": "$(POD_IP)",
        "externalLogins": True,
        "defaults": {"env": {"GATELINE_KAFKA_PASSWORD_FILE": "/kafka-login/{principal}"}},
        "operator": {"env": {"KAFKA_PASSWORD": ""}},
    }
    workloads = install_chart(api_server, values)
    with ExitStack() as exit_stack:
        kubelet = FakeKubelet(
            api_server, tmp_path, ROOT / "examples/compose/project", bin_directory, exit_stack
        )
        exit_status, output = run_job(kubelet, workloads)
        assert exit_status == 0, output
        kubelet.create_pod(workloads["grant"]).start_container().wait_until_ready()


def test_the_operators_pod_backs_up_restores_and_recovers(api_server, bin_directory, kafka, tmp_path):
    api_server.create_secret("kafka-admin", password=kafka.password)
    volume = {
        "volumes": [{"name": "backups", "persistentVolumeClaim": {"claimName": "backups"}}],
        "volumeMounts": [{"name": "backups", "mountPath": "/backups"}],
    }
    values = {"config": build_config(kafka), "listenAddress": "$(POD_IP)", "operator": volume}
    with ExitStack() as exit_stack:
        kubelet = FakeKubelet(
            api_server, tmp_path, ROOT / "examples/compose/project", bin_directory, exit_stack
        )

        def start_stages(workloads):
            pods = [
                kubelet.create_pod(workload).start_container()
                for component, workload in workloads.items()
                if component not in ("apply", "operator", "serve", "views", "indexer")
            ]
            for pod in pods:
                pod.wait_until_ready()
            return pods

        def run_as_operator(command):
            return operator.run_command("gateline", "kubernetes", *command.split())[1]

        def place_order():
            secret = read_secrets(api_server)["gateline-role-harness"]
            with BlockingGateway.connect(
                credential=Credential.from_json(secret["acme.harness.json"])
            ) as gateway:
                order = {"order_id": "A1", "symbol": "ABC", "notional": 50}
                return gateway.call("place_order", order, grant=grant, timeout=60)

        workloads = install_chart(api_server, values)
        exit_status, output = run_job(kubelet, workloads)
        assert exit_status == 0, output
        pods, operator = start_stages(workloads), kubelet.create_pod(workloads["operator"])
        grant = run_as_operator("grant issue --agent bot --profile trader").splitlines()[0]
        assert place_order().ok
        run_as_operator("backup /backups/first --timeout 60")
        assert not operator.list_files_written_to_image()
        for pod in pods:
            pod.command.process.kill()

        # Another topic prefix stands for an empty cluster.
        values |= {"config": build_config(kafka), "operator": volume | {"runApply": False}}
        workloads = install_chart(api_server, values | {"stopped": True})
        backups, operator = operator.map_path("/backups"), kubelet.create_pod(workloads["operator"])
        shutil.copytree(backups, operator.map_path("/backups"), dirs_exist_ok=True)
        run_as_operator("restore /backups/first")
        start_stages(install_chart(api_server, values))
        assert place_order().code == Code.RECOVERY_REQUIRED
        run_as_operator("recover --accept-data-loss")
        grant = run_as_operator("grant issue --agent bot --profile trader").splitlines()[0]
        assert place_order().replayed
        assert not operator.list_files_written_to_image()
