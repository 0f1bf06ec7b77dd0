"""Kafka in KRaft mode on loopback ports, with SASL authentication and ACLs enabled."""

import asyncio
import base64
import hashlib
import json
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from gateline import programs
from gateline.config.files import write_private
from gateline.core.errors import CredentialError, UnavailableError
from gateline.core.settings import KafkaSettings
from gateline.embedded.data_directory import LOOPBACK, DataDirectory, is_listening
from gateline.embedded.supervisor import ChildProcess
from gateline.stream.kafka.brokers import discover_brokers

ADMIN_USERNAME = "administrator"
_MAX_MESSAGE_BYTES = 16 * 2**20
_LOGIN_TIMEOUT = 30

_JVM_OPTIONS = (
    "-Xms256m",
    "-Xmx1g",
    "-XX:+UseSerialGC",
    # Disable the C2 compiler: on a small machine it costs the stages more CPU than it saves.
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "-XX:+ExitOnOutOfMemoryError",
    "-Djava.awt.headless=true",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd'T'HH:mm:ss.SSSXXX",
)

_COMMON_PROPERTIES: dict[str, object] = {
    "process.roles": "broker,controller",
    "log.dirs": "data",
    # The controllers store the SCRAM credentials, so they authenticate to each other with PLAIN.
    "listener.security.protocol.map": "CLIENT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
    "inter.broker.listener.name": "CLIENT",
    "controller.listener.names": "CONTROLLER",
    "sasl.enabled.mechanisms": "SCRAM-SHA-256",
    "sasl.mechanism.inter.broker.protocol": "SCRAM-SHA-256",
    "listener.name.controller.sasl.enabled.mechanisms": "PLAIN",
    "sasl.mechanism.controller.protocol": "PLAIN",
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "super.users": f"User:{ADMIN_USERNAME}",
    "auto.create.topics.enable": "false",
    "unclean.leader.election.enable": "false",
    "log.retention.ms": -1,
    "message.max.bytes": _MAX_MESSAGE_BYTES,
    "replica.fetch.max.bytes": _MAX_MESSAGE_BYTES,
    "socket.send.buffer.bytes": -1,
    "socket.receive.buffer.bytes": -1,
    # A crashed stage's open transaction hides later records until this scan aborts it.
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 1_000,
    "group.initial.rebalance.delay.ms": 0,
    "group.min.session.timeout.ms": 1_000,
    # Erased payloads stay on disk until the log cleaner has run and the old segment is deleted.
    "log.cleaner.backoff.ms": 2_000,
    "log.retention.check.interval.ms": 5_000,
    "log.cleaner.dedupe.buffer.size": 32 * 2**20,
    "log.segment.delete.delay.ms": 1_000,
    "log.initial.task.delay.ms": 1_000,
    # A killed node cannot register again until its old session has expired.
    "broker.heartbeat.interval.ms": 500,
    "broker.session.timeout.ms": 4_000,
    "metadata.max.idle.interval.ms": 0,
    # Kafka can lose every SCRAM credential when it replays, without a snapshot, a metadata log that contains
    # a removal. With this threshold, creating the first topics triggers a snapshot.
    "metadata.log.max.record.bytes.between.snapshots": 4096,
    "metric.reporters": "",
    # Verification costs an internal request per write. It detects a write that arrives after its transaction
    # has ended, but a stage either awaits every write first or is fenced.
    "transaction.partition.verification.enable": "false",
    "num.network.threads": 2,
    "num.io.threads": 4,
    "background.threads": 4,
}


class KafkaNode:
    """A combined broker and controller process. It is restarted after a crash, until `kill` or `stop`."""

    def __init__(self, data_directory: DataDirectory, node_id: int, java_command: list[str]) -> None:
        self._data_directory = data_directory
        self._node_id = node_id
        self._java_command = java_command
        self._first_login_failure_time: float | None = None
        self._port = data_directory.ports[2 * node_id]
        self.address = f"{LOOPBACK}:{self._port}"
        self.directory = data_directory.path / f"node-{node_id}"
        command = [*java_command, "kafka.Kafka", "server.properties"]
        self._child = ChildProcess(
            "Kafka", command, self.directory / "kafka.log", cwd=self.directory, grace_period=30
        )

    @property
    def pid(self) -> int | None:
        return self._child.pid

    async def start_node(self) -> None:
        """Start the node, and wait until it has joined the cluster and accepts the administrator's login."""
        self.directory.mkdir(mode=0o700, exist_ok=True)
        properties = "".join(f"{key}={value}\n" for key, value in self._build_properties().items())
        write_private(self.directory / "server.properties", properties)
        if not (self.directory / "data/meta.properties").exists():
            await asyncio.to_thread(self._format_storage)
        self._first_login_failure_time = None
        self._child.start_process()
        await self._child.wait_until(self._is_serving, timeout=600)

    async def stop_node(self) -> None:
        await self._child.stop_process()

    async def kill_node(self) -> None:
        await self._child.kill_process()

    def _build_properties(self) -> dict[str, object]:
        controllers = [f"{LOOPBACK}:{port}" for port in self._data_directory.ports[1::2]]
        replicas = min(len(controllers), 3)
        min_insync_replicas = replicas // 2 + 1
        secret = self._data_directory.secret
        login = f'required username="{ADMIN_USERNAME}" password="{secret}"'
        properties = _COMMON_PROPERTIES | {
            "node.id": self._node_id,
            "controller.quorum.voters": ",".join(
                f"{voter_id}@{address}" for voter_id, address in enumerate(controllers)
            ),
            "listeners": f"CLIENT://{self.address},CONTROLLER://{controllers[self._node_id]}",
            "listener.name.client.scram-sha-256.sasl.jaas.config": (
                f"org.apache.kafka.common.security.scram.ScramLoginModule {login};"
            ),
            "listener.name.controller.plain.sasl.jaas.config": (
                f"org.apache.kafka.common.security.plain.PlainLoginModule {login} "
                f'user_{ADMIN_USERNAME}="{secret}";'
            ),
            "default.replication.factor": replicas,
            "min.insync.replicas": min_insync_replicas,
            "offsets.topic.num.partitions": replicas,
            "offsets.topic.replication.factor": replicas,
            "transaction.state.log.num.partitions": replicas,
            "transaction.state.log.replication.factor": replicas,
            "transaction.state.log.min.isr": min_insync_replicas,
        }
        if replicas == 1:
            # With a single replica, a record survives a power failure only if it was flushed to disk.
            properties["log.flush.interval.messages"] = 1
        return properties

    def _format_storage(self) -> None:
        secret = self._data_directory.secret
        cluster_id = base64.urlsafe_b64encode(hashlib.sha256(secret.encode()).digest()[:16]).decode()
        arguments = [
            *("kafka.tools.StorageTool", "format", "--config=server.properties"),
            f"--cluster-id={cluster_id.rstrip('=')}",
            f"--add-scram=SCRAM-SHA-256=[name={ADMIN_USERNAME},password={secret}]",
        ]
        # The arguments contain the password and other users can read a command line, so use a file.
        file = self.directory / "format.arguments"
        write_private(file, "\n".join(map(json.dumps, arguments)))
        completed_process = subprocess.run(
            [*self._java_command, f"@{file.name}"],
            cwd=self.directory,
            capture_output=True,
            text=True,
            errors="replace",
        )
        file.unlink()
        if completed_process.returncode:
            output = (completed_process.stdout + completed_process.stderr).replace(secret, "***")
            raise UnavailableError(f"Kafka could not format the storage in {self.directory}:\n{output}")

    async def _is_serving(self) -> bool:
        if not await is_listening(self._port):
            return False
        try:
            return self._node_id in await discover_brokers(
                _build_admin_settings(self._data_directory, [self])
            )
        except UnavailableError:
            return False
        except CredentialError:
            # A node may accept connections before it has replicated the SCRAM credentials.
            self._first_login_failure_time = self._first_login_failure_time or time.monotonic()
            if time.monotonic() - self._first_login_failure_time > _LOGIN_TIMEOUT:
                raise
            return False


class EmbeddedCluster:
    """`node_count` local nodes. With three, the replication factor is 3 and min.insync.replicas is 2."""

    def __init__(self, directory: Path, node_count: int = 3) -> None:
        self.nodes: list[KafkaNode] = []
        self._data_directory = DataDirectory(directory)
        self._node_count = node_count

    async def start_server(self) -> KafkaSettings:
        """Start every node that is not running, and return the administrator's connection settings."""
        await self._data_directory.acquire_with_ports(2 * self._node_count)
        try:
            if not self.nodes:
                java_command = await asyncio.to_thread(self._build_java_command)
                self.nodes = [
                    KafkaNode(self._data_directory, node_id, java_command)
                    for node_id in range(self._node_count)
                ]
            async with asyncio.TaskGroup() as task_group:
                for node in self.nodes:
                    task_group.create_task(node.start_node())
        except BaseException as error:
            await self.stop_server()
            if isinstance(error, ExceptionGroup):
                raise error.exceptions[0] from None
            raise
        return _build_admin_settings(self._data_directory, self.nodes)

    async def stop_server(self) -> None:
        # A graceful shutdown needs a quorum, so the last of several nodes would block until the timeout.
        await asyncio.gather(
            *(node.stop_node() if self._node_count == 1 else node.kill_node() for node in self.nodes)
        )
        self.nodes = []
        self._data_directory.release_lock()

    def _build_java_command(self) -> list[str]:
        java, classpath = programs.ensure_java(), programs.ensure_kafka_classpath()
        return [str(java), *_JVM_OPTIONS, *self._list_aot_options(), "-cp", classpath]

    def _list_aot_options(self) -> list[str]:
        with suppress(UnavailableError):  # A read-only cache directory only makes the start slower.
            return [f"-XX:AOTCache={programs.ensure_aot_cache(_create_aot_cache)}"]
        return []


class EmbeddedBroker(EmbeddedCluster):
    """A single-node cluster, which flushes every record to disk."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, node_count=1)

    @property
    def pid(self) -> int | None:
        return self.nodes[0].pid if self.nodes else None


class _TrainingBroker(EmbeddedBroker):
    """An empty broker whose JVM writes the classes that it has loaded to `cache_file` when it exits."""

    def __init__(self, directory: Path, cache_file: Path) -> None:
        super().__init__(directory)
        self._cache_file = cache_file

    def _list_aot_options(self) -> list[str]:
        return [f"-XX:AOTCacheOutput={self._cache_file}"]


def _create_aot_cache(cache_file: Path) -> None:
    async def run_broker(directory: Path) -> None:
        broker = _TrainingBroker(directory, directory / cache_file.name)
        await broker.start_server()
        (directory / cache_file.name).unlink(missing_ok=True)  # That of the JVM that formatted the storage.
        await broker.stop_server()
        (directory / cache_file.name).rename(cache_file)

    with tempfile.TemporaryDirectory(dir=cache_file.parent) as directory:
        asyncio.run(run_broker(Path(directory)))


def _build_admin_settings(data_directory: DataDirectory, nodes: list[KafkaNode]) -> KafkaSettings:
    bootstrap = ",".join(node.address for node in nodes)
    return KafkaSettings(bootstrap, "SASL_PLAINTEXT", username=ADMIN_USERNAME, password=data_directory.secret)
