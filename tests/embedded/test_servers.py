import asyncio
import os
import signal
import socket
from contextlib import suppress
from dataclasses import replace

import httpx
import psutil
import pytest
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from gateline.core.errors import CredentialError, UnavailableError
from gateline.embedded.broker import EmbeddedBroker, EmbeddedCluster
from gateline.embedded.opa import OpaServer
from gateline.embedded.supervisor import Supervisor
from gateline.stream.admin import Principal, TopicSpec
from gateline.stream.kafka.admin import KafkaAdmin
from gateline.stream.kafka.brokers import connect_to_all_brokers, connect_to_broker
from gateline.stream.kafka.clients import build_connection_options
from tests.deployment import wait_until


@pytest.fixture
async def supervisor(tmp_path):
    async with Supervisor(tmp_path) as instance:
        yield instance


async def publish_value(settings, value):
    async with AIOKafkaProducer(
        **build_connection_options(settings), enable_idempotence=True, max_request_size=2**24
    ) as producer:
        await producer.send_and_wait("orders", value)


async def read_values(settings, record_count, topic="orders", partition_count=1):
    options = {"auto_offset_reset": "earliest", "isolation_level": "read_committed"}
    async with (
        AIOKafkaConsumer(**build_connection_options(settings), **options) as consumer,
        asyncio.timeout(60),
    ):
        consumer.assign([TopicPartition(topic, number) for number in range(partition_count)])
        return [(await consumer.getone()).value for _ in range(record_count)]


async def has_leaderless_partition(settings, topic):
    with suppress(UnavailableError):
        async with connect_to_all_brokers(settings) as connections:
            return all(
                [
                    -1 in (await connection.describe_topics([topic]))[topic].leaders.values()
                    for connection in connections
                ]
            )


async def kill_and_wait_for_restart(server):
    killed_pid = server.pid
    os.kill(killed_pid, signal.SIGKILL)
    await wait_until(lambda: server.pid not in (None, killed_pid))


async def test_a_broker_keeps_its_secret_its_ports_and_its_data(supervisor, tmp_path):
    broker, large_value = EmbeddedBroker(tmp_path / "kafka"), os.urandom(15 * 2**20)
    settings = await supervisor.start_service(broker)
    await KafkaAdmin(settings, 1).ensure_topics([TopicSpec("orders", 1, {})])
    await publish_value(settings, large_value)
    # Replaying removed logins can make Kafka forget all others, the administrator's too.
    admin, removed_names = KafkaAdmin(settings, 1), [f"leaver-{number}" for number in range(40)]
    await admin.ensure_principals([Principal(name, frozenset(), "password") for name in removed_names])
    await admin.remove_principals(removed_names)
    await admin.aclose()

    process = psutil.Process(broker.pid)
    assert settings.password not in " ".join(process.cmdline())
    assert any(mapping.path.endswith("kafka.aot") for mapping in process.memory_maps())
    assert (tmp_path / "kafka").stat().st_mode & 0o777 == 0o700
    for name in ("service.json", "node-0/server.properties"):
        assert (tmp_path / "kafka" / name).stat().st_mode & 0o777 == 0o600
    listeners = [
        connection.laddr for connection in process.net_connections() if connection.status == "LISTEN"
    ]
    assert [ip for ip, _ in listeners] == ["127.0.0.1"] * 2
    for address in listeners:
        mechanism = "SCRAM-SHA-256" if settings.bootstrap.endswith(str(address.port)) else "PLAIN"
        with pytest.raises(CredentialError):
            await connect_to_broker(replace(settings, sasl_mechanism=mechanism, password="wrong"), address)
    with pytest.raises(UnavailableError, match="in use"):
        await EmbeddedBroker(tmp_path / "kafka").start_server()

    await kill_and_wait_for_restart(broker)
    assert await broker.start_server() == settings
    await publish_value(settings, b"after the crash")
    await broker.stop_server()
    assert await supervisor.start_service(EmbeddedBroker(tmp_path / "kafka")) == settings
    assert await read_values(settings, 2) == [large_value, b"after the crash"]


@pytest.mark.long
async def test_a_cluster_accepts_writes_while_the_leader_is_down_and_the_leader_rejoins(supervisor, tmp_path):
    cluster = EmbeddedCluster(tmp_path / "kafka")
    settings = await supervisor.start_service(cluster)
    await KafkaAdmin(settings, 3).ensure_topics([TopicSpec("orders", 1, {})])
    await publish_value(settings, b"before")
    async with connect_to_all_brokers(settings) as (connection, _, _):
        topic = (await connection.describe_topics(["orders"]))["orders"]
        assert await connection.describe_topic_configs({"orders": ["min.insync.replicas"]}) == {
            "orders": {"min.insync.replicas": "2"}
        }
    assert topic.replica_count == 3

    leader = cluster.nodes[topic.leaders[0]]
    await KafkaAdmin(settings, 1).ensure_topics([TopicSpec("single-copy", 3, {})])
    async with AIOKafkaProducer(**build_connection_options(settings), transactional_id="stage") as producer:
        await producer.begin_transaction()
        for number in range(3):
            await producer.send_and_wait("single-copy", b"committed", partition=number)
        await leader.kill_node()
        await wait_until(lambda: has_leaderless_partition(settings, "single-copy"))
        await producer.commit_transaction()
    assert await KafkaAdmin(settings, 3).ensure_topics([TopicSpec("orders", 1, {})]) == []
    await publish_value(settings, b"during")
    assert leader.pid is None
    await leader.start_node()
    assert await read_values(replace(settings, bootstrap=leader.address), 2) == [b"before", b"during"]
    # Kafka 4.3 and 4.4 lose a commit to a partition that has no leader at that moment (KAFKA-20734).
    assert await read_values(settings, 3, "single-copy", 3) == [b"committed"] * 3

    await cluster.stop_server()
    assert await read_values(await cluster.start_server(), 2) == [b"before", b"during"]


def get_status_code(opa, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.get(f"{opa.url}/v1/policies", headers=headers, trust_env=False).status_code


def test_opa_requires_its_token(opa):
    assert [get_status_code(opa, token) for token in (opa.token, "wrong", None)] == [200, 401, 401]


async def test_opa_restarts_after_a_crash_and_changes_port_if_its_port_is_in_use(supervisor, tmp_path):
    server = OpaServer(tmp_path / "opa")
    initial_settings = await supervisor.start_service(server)
    await kill_and_wait_for_restart(server)
    assert await server.start_server() == initial_settings
    await server.stop_server()
    with socket.create_server(("127.0.0.1", httpx.URL(initial_settings.url).port)):
        new_settings = await server.start_server()
    assert new_settings.url != initial_settings.url
    assert get_status_code(new_settings, initial_settings.token) == 200
