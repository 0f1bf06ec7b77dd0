"""A frozen broker or a full disk gives its cause, once. No test fills a disk: the free space is mocked."""

import asyncio
import logging
import os
import signal
import socket
import sys
from contextlib import aclosing
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest
from aiokafka import AIOKafkaClient, errors

from gateline import Gateway
from gateline.config import disk_space
from gateline.core.errors import UnavailableError
from gateline.core.settings import KafkaSettings
from gateline.embedded.supervisor import ChildProcess
from gateline.stream.kafka import clients, outages
from gateline.stream.kafka.log import KafkaLog
from tests.deployment import wait_until
from tests.project import Project, write_basic_project


@pytest.fixture
def bound_socket():
    """It refuses connections. Once it listens, it accepts them and never answers, as a frozen broker does."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


@pytest.fixture
def full_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(disk_space, "shutil", SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=0)))
    monkeypatch.setattr(disk_space, "_broker_directories", {tmp_path})


def get_address(bound_socket):
    return f"127.0.0.1:{bound_socket.getsockname()[1]}"


async def connect_to_broker(bound_socket):
    async with aclosing(KafkaLog(KafkaSettings(get_address(bound_socket), "PLAINTEXT"))) as log:
        await log.fetch_partition_count("control")


def list_aiokafka_records(caplog, text=""):
    return [r for r in caplog.records if r.name.startswith("aiokafka") and text in r.getMessage()]


async def test_a_broker_that_never_answers_is_called_frozen(bound_socket, monkeypatch, caplog):
    monkeypatch.setattr(clients, "REQUEST_TIMEOUT", 0.2)
    bound_socket.listen()
    with pytest.raises(UnavailableError, match="does not answer, so it is frozen"):
        await connect_to_broker(bound_socket)
    assert not list_aiokafka_records(caplog, str(bound_socket.getsockname()[1]))


async def test_only_the_applications_own_aiokafka_client_logs_its_attempts(bound_socket, caplog):
    caplog.set_level(logging.WARNING, "aiokafka")
    port = str(bound_socket.getsockname()[1])
    with pytest.raises(UnavailableError, match="cannot reach Kafka"):
        await connect_to_broker(bound_socket)
    assert not list_aiokafka_records(caplog, port)
    with pytest.raises(errors.KafkaConnectionError):
        await AIOKafkaClient(bootstrap_servers=get_address(bound_socket)).bootstrap()
    assert list_aiokafka_records(caplog, port)


@pytest.mark.usefixtures("full_disk")
async def test_a_refused_connection_names_the_full_disk_of_the_embedded_broker(bound_socket, tmp_path):
    with pytest.raises(UnavailableError, match=f"the disk that holds {tmp_path} is full"):
        await connect_to_broker(bound_socket)


@pytest.mark.usefixtures("full_disk")
async def test_the_supervisor_names_a_full_disk_once_however_often_its_child_ends(tmp_path, caplog):
    child = ChildProcess("Kafka", [sys.executable, "-c", "raise SystemExit(1)"], tmp_path / "kafka.log")
    child.start_process()
    try:
        await wait_until(lambda: child.crash_count >= 3)
    finally:
        await child.kill_process()
    (message,) = [record.getMessage() for record in caplog.records if "Kafka ended" in record.getMessage()]
    assert "is full" in message


@pytest.mark.long
@pytest.mark.timeout(400)
async def test_a_frozen_broker_is_named_once_by_up_the_commands_and_a_client(tmp_path, caplog):
    caplog.set_level(logging.WARNING, "aiokafka")
    write_basic_project(tmp_path)
    project = Project(tmp_path)
    with project.start_deployment() as up:
        grant = project.run_command("grant", "issue", "--agent", "bot", "--capability", "any").stdout.strip()
        async with Gateway.connect(credential=project.load_credential("harness")) as gateway:
            os.kill(broker_pid := up.find_child("kafka.Kafka").pid, signal.SIGSTOP)
            try:
                *commands, client_error = await asyncio.gather(
                    asyncio.to_thread(project.run_command, "status", check=False),
                    asyncio.to_thread(project.run_command, "call", "any", "--grant", grant, check=False),
                    gateway.call("any", grant=grant),
                    return_exceptions=True,
                )
                await wait_until(lambda: "frozen or" in up.output)
            finally:
                os.kill(broker_pid, signal.SIGCONT)
        for command in commands:
            assert command.returncode == 1
            assert "frozen or" in command.stderr and len(command.stderr.splitlines()) == 1
        assert "frozen or" in str(client_error)
        assert not list_aiokafka_records(caplog)
        await wait_until(lambda: "Kafka answers again" in up.output)
        assert up.output.count("frozen or") == 1


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (errors.UnsupportedSaslMechanismError(), "sasl_mechanism"),
        (errors.KafkaConnectionError(), "security_protocol"),
    ],
)
async def test_a_failed_handshake_names_the_setting_to_check(bound_socket, error, expected):
    bound_socket.listen()
    message = await outages.describe_unreachable([f"127.0.0.1:{bound_socket.getsockname()[1]}"], error)
    assert expected in message
    assert "gateline up" not in message


@pytest.mark.parametrize(
    ("address", "is_local"), [("127.0.0.1:9092", True), ("[::1]:9092", True), ("kafka.example:9092", False)]
)
async def test_gateline_up_is_suggested_only_for_a_loopback_broker(monkeypatch, address, is_local):
    mock_asyncio = SimpleNamespace(
        wait_for=asyncio.wait_for, open_connection=AsyncMock(side_effect=ConnectionRefusedError)
    )
    monkeypatch.setattr(outages, "asyncio", mock_asyncio)
    message = await outages.describe_unreachable([address], errors.KafkaConnectionError())
    assert ("gateline up" in message) == is_local
