import asyncio
import json
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from gateline import BlockingGateway, ConfigError, Status
from gateline.config import load_config
from gateline.runtime import worker
from gateline.runtime.apply import apply_config
from gateline.runtime.catalogs import read_catalogs
from gateline.stream.kafka.release import COMMIT_LOSS_RELEASES
from tests.project import COMMAND_TIMEOUT, Project, wait_until_sync

TOOLS = """
import os, threading, time
from pathlib import Path
from gateline import CALLER, ToolRegistry, tool

@tool(capability="test", side_effect="WRITE", idempotency_key=CALLER, timeout=20)
def wait_for_file() -> bool:
    Path("started").touch()
    while not Path("finish").exists():
        time.sleep(0.05)
    return "KAFKA_PASSWORD" in os.environ

@tool(capability="test", side_effect="READ", timeout=0.2)
def block_forever() -> None:
    forever = threading.Thread(target=threading.Event().wait, daemon=False)
    forever.start()
    forever.join()

registry = ToolRegistry([wait_for_file, block_forever])
"""
SETTINGS = """
tools.shop = { source = "tools:registry", workers = 2 }
policy.path = "policy"
limits.max_tool_timeout = 20
tenants.acme = {}
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory, kafka, opa):
    files = {"tools.py": TOOLS, "gateline.toml": SETTINGS}
    project = Project.create_from_template(tmp_path_factory.mktemp("project"), kafka, opa, files)
    assert "create topic" in project.run_command("apply", "--dry-run").stdout
    assert not project.home.exists()
    changes = json.loads(project.run_command("apply", "--json").stdout)["changes"]
    assert any(line.startswith("tool wait_for_file: add") for line in changes)
    return project


def read_status(project):
    completed = project.run_command("status", "--json", check=False)
    status = json.loads(completed.stdout)
    assert completed.returncode == (not status["ok"])
    return status | {"stages": {stage["name"]: stage for stage in status["stages"]}}


@pytest.mark.timeout(600)
@pytest.mark.long
def test_workers_on_two_machines_serve_stop_cleanly_and_show_in_status(project, tmp_path):
    remote = Project(tmp_path)
    shutil.copy(project.root / "gateline.toml", tmp_path)
    shutil.copytree(project.home / "credentials/stages", tmp_path / "logins")
    (tmp_path / "logins/executor.shop.json").unlink()
    issue = "grant issue --agent bot --capability test --ceiling WRITE"
    grant = project.run_command(*issue.split()).stdout.strip()

    with (
        remote.start_worker("gates", "--credentials", "logins") as gates,
        BlockingGateway.connect(credential=project.load_credential("harness")) as gateway,
        ThreadPoolExecutor() as threads,
    ):
        pending_call = threads.submit(
            gateway.call, "wait_for_file", grant=grant, idempotency_key="k", timeout=COMMAND_TIMEOUT
        )
        wait_until_sync(lambda: read_status(project)["stages"]["executor.shop"]["lag"])
        assert "not running: executor.shop\n" in project.run_command("status", check=False).stderr

        with project.start_worker("executor") as first_executor:
            wait_until_sync((project.root / "started").exists)
            status = read_status(project)
            assert status["ok"]
            assert (status["stages"]["grant"]["members"], status["stages"]["grant"]["lag"]) == (1, 0)
            assert [tool["name"] for tool in status["tools"]] == ["block_forever", "wait_for_file"]
            assert [(t["name"], t["policy"]) for t in status["tenants"]] == [("acme", status["policy"])]
            first_executor.process.send_signal(signal.SIGTERM)
            (project.root / "finish").touch()
            assert first_executor.process.wait(COMMAND_TIMEOUT) == 0
        assert pending_call.result().output.unwrap_untrusted() is False, (
            "the tool saw the administrator's password"
        )

        # A tool is considered stuck only after `max_tool_timeout` has elapsed.
        settings = (project.root / "gateline.toml").read_text()
        project.write_file("gateline.toml", settings.replace("max_tool_timeout = 20", "max_tool_timeout = 1"))
        project.run_command("apply")
        with project.start_worker("executor") as second_executor:
            assert second_executor.wait_for_line("ready") == first_executor.wait_for_line("ready")
            assert gateway.call("block_forever", grant=grant).status == Status.ERROR
            assert second_executor.process.wait(COMMAND_TIMEOUT) == 1
            assert "tools that never return" in second_executor.output
        assert gates.stop_process() == 0


def test_a_worker_waits_for_its_broker_and_can_be_stopped_meanwhile(project, tmp_path):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        remote = Project(tmp_path)
        remote.add_table("kafka", bootstrap=f"127.0.0.1:{unused_socket.getsockname()[1]}")
        with remote.start_command(
            "worker", "grant", "--credentials", project.home / "credentials/stages"
        ) as waiting_worker:
            wait_until_sync(lambda: "waiting: cannot reach Kafka" in waiting_worker.output)
            assert waiting_worker.stop_process(signal.SIGTERM) == 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["budgte"], "did you mean 'budget'?"),
        (["grant", "--credentials", "nowhere"], "stage grant has no credential at nowhere/grant.json"),
        (["views", "grant"], "a process of their own"),
        (["grant", "--rebuild"], "only views can be rebuilt"),
    ],
)
def test_a_worker_exits_with_an_error_for_invalid_arguments(project, arguments, expected_message):
    completed = project.run_command("worker", *arguments, check=False)
    assert (completed.returncode, expected_message in completed.stderr) == (1, True), completed.stderr


async def test_a_broker_with_no_authorizer_is_refused_unless_insecure(project, monkeypatch):
    monkeypatch.setattr(worker, "has_authorizer", lambda _: asyncio.sleep(0, False))
    strict = worker.Worker(load_config(project.root), ["grant"])
    with pytest.raises(ConfigError, match="--insecure"):
        await strict.wait_for_cluster()
    await replace(strict, insecure=True).wait_for_cluster()


async def test_a_kafka_release_that_loses_commits_is_refused_unless_the_check_is_disabled(
    kafka, opa, tmp_path, monkeypatch
):
    monkeypatch.setitem(COMMIT_LOSS_RELEASES, 29, "4.2")  # The metadata version of the tests' own broker.
    project = Project.create_from_template(tmp_path, kafka)
    with pytest.raises(ConfigError, match=r"runs Kafka 4\.2, which can lose a commit"):
        await apply_config(load_config(tmp_path), {}, project.kafka, opa)
    assert not (project.home / "credentials").exists()

    project.write_file("gateline.toml", (tmp_path / "gateline.toml").read_text() + "check_release = false\n")
    config = load_config(tmp_path)
    report = await apply_config(config, await read_catalogs(config), project.kafka, opa, dry_run=True)
    assert report.changes


def test_apply_without_the_admin_password_names_the_configuration_key(project):
    assert "kafka.password_env" in Project(project.root).run_command("apply", check=False).stderr
