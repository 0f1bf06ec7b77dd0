import asyncio
import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, aclosing

import pytest

from gateline import BlockingGateway, ConfigError, UnavailableError
from gateline.cli.listener_options import parse_health_address
from gateline.embedded.broker import EmbeddedBroker
from gateline.embedded.opa import OpaServer
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.log import Partition
from gateline.telemetry import health
from tests.health_port import HealthPort
from tests.project import COMMAND_TIMEOUT, Project, wait_until_sync

TOOLS = """
import time
from pathlib import Path
from gateline import CALLER, ToolRegistry, tool

@tool(capability="test", side_effect="WRITE", idempotency_key=CALLER, timeout=60)
def wait_for_file(name: str) -> str:
    Path("started").touch()
    while not Path(name).exists():
        time.sleep(0.05)
    return "private-output"

registry = ToolRegistry([wait_for_file])
"""
FILES = {
    "tools.py": TOOLS,
    "gateline.toml": 'tools.shop = "tools:registry"\npolicy.path = "policy"\ntenants.acme = {}\n',
}
ISSUE_GRANT = ["grant", "issue", "--agent", "private-agent", "--capability", "test", "--ceiling", "WRITE"]


def start_process(exit_stack, project, *arguments):
    port = HealthPort()
    command = project.start_command(*arguments, *port.options)
    exit_stack.callback(command.process.wait)
    exit_stack.callback(command.process.kill)
    return command, port


async def test_probes_share_one_check_and_a_timeout_does_not_cancel_it(monkeypatch):
    monkeypatch.setattr(health, "CHECK_TIMEOUT", 0.01)
    readiness, response_event, check_count = health.Readiness(), asyncio.Event(), 0

    async def wait_for_response():
        nonlocal check_count
        check_count += 1
        await response_event.wait()
        raise UnavailableError("the broker has no leader")

    readiness.set_check(wait_for_response)
    for _ in range(3):
        assert "did not answer" in await readiness.find_failure()
    monkeypatch.setattr(health, "CHECK_TIMEOUT", 60)
    response_event.set()
    assert (await readiness.find_failure(), check_count) == ("the broker has no leader", 1)


async def test_an_unexpected_error_is_reported_without_its_message():
    async def raise_key_error():
        raise KeyError("private-argument")

    (readiness := health.Readiness()).set_check(raise_key_error)
    assert await readiness.find_failure() == "the readiness check raised KeyError"


def test_a_health_host_without_a_port_is_refused():
    with pytest.raises(ConfigError, match="--health-host needs --health-port"):
        parse_health_address("127.0.0.1", None)


async def test_a_standby_is_ready_and_a_worker_that_cannot_reach_kafka_is_only_live(tmp_path, kafka, opa):
    project = Project.create_from_template(tmp_path, kafka, opa, FILES)
    project.run_command("apply")
    with ExitStack() as exit_stack, socket.socket() as closed_socket:
        ports = [start_process(exit_stack, project, "worker", "tenant")[1] for _ in range(2)]
        for port in ports:
            port.wait_for_status("/readyz", 200)
        wait_until_sync(
            lambda: (
                sorted(
                    (p.read_metric("gateline_stage_partitions"), p.read_metric("gateline_ready"))
                    for p in ports
                )
                == [(0, 1), (1, 1)]
            )
        )

        def count_dead_letters():
            return sum(port.read_metric("gateline_dead_letters_total") for port in ports)

        assert count_dead_letters() == 0
        async with aclosing(KafkaLog(project.kafka)) as log, aclosing(await log.open_writer()) as writer:
            await writer.write_records({Partition("to.tenant"): [(None, b"not a record batch", ())]})
        wait_until_sync(lambda: count_dead_letters() == 1)

        closed_socket.bind(("127.0.0.1", 0))
        address, settings = f"127.0.0.1:{closed_socket.getsockname()[1]}", tmp_path / "gateline.toml"
        settings.write_text(settings.read_text().replace(kafka.bootstrap, address))
        _, port = start_process(exit_stack, project, "worker", "tenant")
        port.wait_for_status("/readyz", 503, address)
        assert (port.get_response("/livez").status_code, port.read_metric("gateline_ready")) == (200, 0)


@pytest.mark.long
@pytest.mark.timeout(900)
async def test_every_process_reports_outages_and_stays_live(tmp_path):
    broker, opa_server = EmbeddedBroker(tmp_path / "kafka"), OpaServer(tmp_path / "opa")
    try:
        kafka, opa = await broker.start_server(), await opa_server.start_server()
        project = Project.create_from_template(tmp_path / "project", kafka, opa, FILES)
        project.run_command("apply")
        project.write_file("grant", grant := project.run_command(*ISSUE_GRANT).stdout.strip())
        with ExitStack() as exit_stack:
            ports, commands = {}, {}

            def start_processes(arguments_by_name):
                for name, arguments in arguments_by_name.items():
                    commands[name], ports[name] = start_process(exit_stack, project, *arguments.split())
                for port in ports.values():
                    port.wait_for_status("/readyz", 200)

            start_processes({name: f"worker {name}" for name in ("gates", "executor", "views", "indexer")})
            start_processes(
                {
                    "standby": "worker budget",
                    "views standby": "worker views",
                    "serve": "serve --port 0",
                    "mcp": "mcp --http --port 0 --grant-file grant",
                }
            )

            os.kill(broker.pid, signal.SIGSTOP)
            try:
                for port in ports.values():
                    port.wait_for_status("/readyz", 503)
                    assert port.get_response("/livez").status_code == 200
            finally:
                os.kill(broker.pid, signal.SIGCONT)
            start_processes({})

            await broker.stop_server()
            for name, arguments in (("late serve", "serve"), ("late mcp", "mcp --http --grant-file grant")):
                commands[name], ports[name] = start_process(
                    exit_stack, project, *arguments.split(), "--port=0"
                )
            for name, port in ports.items():
                port.wait_for_status("/readyz", 503)
                assert port.get_response("/livez").status_code == 200, name
            await broker.start_server()
            for name in ("views", "views standby"):  # Faust exits after some errors.
                if commands[name].process.poll() is not None:
                    del ports[name]
                    start_processes({name: "worker views"})
            start_processes({})

            await opa_server.stop_server()
            ports["gates"].wait_for_status("/readyz", 503, "OPA")
            await opa_server.start_server()
            ports["gates"].wait_for_status("/readyz", 200)

            project.write_file("grant", project.run_command(*ISSUE_GRANT, "--ttl", "1s").stdout)
            ports["mcp"].wait_for_status("/readyz", 503, "the grant expired")

            check_draining_executor(project, grant, commands["executor"], ports.pop("executor"))
            wait_until_sync(
                lambda: ports["gates"].read_metric(
                    "gateline_call_duration_seconds_count", gateline_status="OK"
                )
            )
            for port in ports.values():
                assert "private" not in (text := port.get_response("/metrics").text)
                assert "acme" not in text

            for key in map(json.loads, project.run_command("keys", "list", "--json").stdout.splitlines()):
                if key["tenant"]:
                    project.run_command("keys", "retire", key["id"])
            ports["serve"].wait_for_status("/readyz", 503, "no valid credential")
    finally:
        await opa_server.stop_server()
        await broker.stop_server()


def check_draining_executor(project, grant, executor, port):
    with (
        BlockingGateway.connect(credential=project.load_credential("harness")) as gateway,
        ThreadPoolExecutor() as threads,
    ):
        arguments = {"name": "private-argument"}
        call = threads.submit(
            gateway.call,
            "wait_for_file",
            arguments,
            grant=grant,
            idempotency_key="1",
            timeout=COMMAND_TIMEOUT,
        )
        try:
            wait_until_sync(
                lambda: (
                    (project.root / "started").exists() or (call.done() and pytest.fail(str(call.result())))
                )
            )
            executor.process.terminate()
            port.wait_for_status("/readyz", 503, "stopping")
            assert port.get_response("/livez").status_code == 200
        finally:
            project.write_file("private-argument", "")
        assert call.result().ok
    assert executor.process.wait(COMMAND_TIMEOUT) == 0
