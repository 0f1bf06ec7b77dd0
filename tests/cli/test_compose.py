"""Tests the Compose file without a container engine, by running each service's command as a process."""

import json
import os
import secrets
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from gateline import BlockingGateway, Code, programs
from gateline.embedded.data_directory import DataDirectory
from gateline.stream.topology import load_topology
from tests.health_port import find_free_port
from tests.image import install_image
from tests.programs import find_or_install
from tests.project import COMMAND_TIMEOUT, Project, wait_until_sync

ROOT = Path(__file__).parents[2]
SECRETS = {"KAFKA_PASSWORD": secrets.token_hex(32), "OPA_TOKEN": secrets.token_hex(32)}
STAGES = load_topology().get_stage_principals(["desk"])


@pytest.fixture(scope="module")
def services():
    completed = subprocess.run(
        [find_or_install("docker-compose"), "config", "--format=json"],
        cwd=ROOT,
        env=os.environ | SECRETS,
        capture_output=True,
        text=True,
    )
    assert (completed.returncode, completed.stderr) == (0, "")
    return json.loads(completed.stdout)["services"]


def test_each_stage_has_a_container_with_its_own_credential_and_no_other_secret(services):
    workers = {
        service["command"][2]: service for service in services.values() if service["command"][1] == "worker"
    }
    assert sorted(workers) == sorted(STAGES)
    for stage, service in workers.items():
        assert not service.get("environment")
        mounts = [(v["source"], v.get("volume", {}).get("subpath")) for v in service["volumes"]]
        assert [mount for mount in mounts if mount[0] != "ledger"] == [("handout", stage)]
    assert not any(service.get("ports") for service in services.values())


class FakeContainerEngine:
    """Emulates a container engine: maps volumes to directories, and service addresses to loopback ports."""

    def __init__(self, directory, ports, bin_directory):
        self.directory, self.bin_directory, self.health_commands = directory, bin_directory, {}
        addresses = ("kafka:9092", "localhost:9093", "opa:8181")
        self.substitutions = {name: f"127.0.0.1:{port}" for name, port in zip(addresses, ports, strict=True)}
        self.substitutions["/opt/"] = f"{directory}/opt/"
        java = shlex.join(
            [str(programs.ensure_java()), "-XX:TieredStopAtLevel=1", "-cp", programs.ensure_kafka_classpath()]
        )
        (directory / "opt/kafka/bin").mkdir(parents=True)
        for script, main in (("storage", "kafka.tools.StorageTool"), ("server-start", "kafka.Kafka")):
            (file := directory / f"opt/kafka/bin/kafka-{script}.sh").write_text(
                f'#!/bin/sh\nexec {java} {main} "$@"\n'
            )
            file.chmod(0o700)

    def start_service(self, name, service):
        container, substitutions = Project(self.directory / name), dict(self.substitutions)
        container.root.mkdir()
        health_port = find_free_port()
        substitutions |= {"--health-port=9090": f"--health-port={health_port}", ":9090/": f":{health_port}/"}
        for mount in (candidate for candidate in service["volumes"] if candidate["type"] == "volume"):
            volume = self.directory / "volumes" / mount["source"] / mount.get("volume", {}).get("subpath", "")
            volume.mkdir(parents=True, exist_ok=True)
            if mount["target"].startswith("/project/"):
                (container.root / Path(mount["target"]).name).symlink_to(volume)
            else:
                substitutions[f"{mount['target']}"] = str(volume)

        def substitute_paths(text):
            for container_value, host_value in substitutions.items():
                text = text.replace(container_value, host_value)
            return text

        if service.get("build", {}).get("target") == "project":
            shutil.copytree(ROOT / "examples/compose/project", container.root, dirs_exist_ok=True)
            container.write_file(
                "gateline.toml", substitute_paths((container.root / "gateline.toml").read_text())
            )
        command = [substitute_paths(argument) for argument in service["command"]]
        if (script := Path(command[-1])).parent == self.directory / "opt":
            script.write_text(substitute_paths((ROOT / "examples/compose" / script.name).read_text()))
        container.env |= {
            key: substitute_paths(value) for key, value in service.get("environment", {}).items()
        }
        container.env["PATH"] = f"{self.bin_directory}{os.pathsep}{container.env['PATH']}"
        if "healthcheck" in service:
            _, program, *arguments = map(substitute_paths, service["healthcheck"]["test"])
            self.health_commands[name] = [self.bin_directory / program, *arguments]
        return container.start_command(*command, program=[programs.ensure_opa()] if name == "opa" else [])


@pytest.mark.timeout(600)
@pytest.mark.parametrize("packages", ["checkout", pytest.param("image", marks=pytest.mark.long)])
@pytest.mark.long
async def test_the_services_commands_make_a_working_deployment(services, tmp_path, packages):
    bin_directory = install_image(tmp_path) if packages == "image" else Path(sys.executable).parent
    await (data_directory := DataDirectory(tmp_path / "ports")).acquire_with_ports(3)
    engine = FakeContainerEngine(tmp_path, data_directory.ports, bin_directory)
    with ExitStack() as exit_stack:

        def start_service(name):
            command = engine.start_service(name, services[name])
            exit_stack.callback(command.process.wait)
            exit_stack.callback(command.process.kill)
            return command

        *_, apply = map(start_service, ["kafka", "opa", "apply"])
        assert apply.process.wait(2 * COMMAND_TIMEOUT) == 0, apply.output
        for worker in [
            start_service(name) for name, service in services.items() if service["command"][1] == "worker"
        ]:
            worker.wait_until_ready()
        for command in engine.health_commands.values():
            wait_until_sync(
                lambda command=command: not subprocess.run(command, capture_output=True).returncode
            )
        credential_files = (tmp_path / "volumes/handout").glob("*/*")
        assert {(file.parent.name, file.name) for file in credential_files} == {
            (s, f"{s}.json") for s in STAGES
        }

        operator = Project(tmp_path / "apply")
        grant = operator.run_command("grant", "issue", "--agent", "bot", "--profile", "trader").stdout.strip()
        with BlockingGateway.connect(credential=operator.load_credential("harness")) as gateway:
            order = {"order_id": "A1", "symbol": "ABC", "notional": 20_000}
            assert gateway.call("place_order", order, grant=grant).code == Code.POLICY_DENIED
            assert gateway.call("place_order", order | {"notional": 50}, grant=grant).ok
        assert (tmp_path / "volumes/ledger/ledger.db").exists()
        for headers in ({}, {"Authorization": "Bearer wrong"}):
            url = f"http://{engine.substitutions['opa:8181']}/v1/policies"
            assert httpx.get(url, headers=headers, trust_env=False, timeout=60).status_code == 401
