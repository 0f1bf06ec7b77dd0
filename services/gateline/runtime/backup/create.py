"""Copies a running deployment to a directory.

Nearly everything is copied while calls flow. Intake is paused only to drain the stages and to copy what they
wrote meanwhile, so the pause does not grow with the log.
"""

import shutil
import tempfile
from contextlib import aclosing, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from gateline.agent.memory.backup import export_memory
from gateline.client.credentials import get_credential_path
from gateline.client.operator.session import OperatorSession
from gateline.config.files import make_private_parents, read_text, write_private
from gateline.core.control import STORED_FORMAT, Control
from gateline.core.errors import ConfigError
from gateline.runtime.backup import topics
from gateline.runtime.backup.archive import BackupDirectory, translate_file_errors
from gateline.runtime.backup.drain import DrainMonitor, EndOffsets, map_concurrently, pause_intake
from gateline.stream.admin import TopicSpec
from gateline.stream.log import Log, Partition, read_range
from gateline.stream.topology import load_topology
from gateline.stream.truncation import read_pending_reports

DEFAULT_DRAIN_TIMEOUT = 20.0
RUNNING_CALL_TIMEOUT = 3.0
"""Seconds. A call that runs for longer is backed up as running, so that it does not delay all others."""


@dataclass(frozen=True)
class BackupSummary:
    time: int
    digest: str
    size: int
    """In bytes."""
    pause_ms: int


async def create_backup(
    operator: OperatorSession, path: Path, *, timeout: float = DEFAULT_DRAIN_TIMEOUT
) -> BackupSummary:
    """Write a backup to `path`, which must be new or empty. After an error it is empty again."""
    control = await operator.read_control()
    if control.stored_format != STORED_FORMAT:
        raise ConfigError(
            f"the deployment has stored format {control.stored_format}, and this version of Gateline has"
            f" {STORED_FORMAT}: back it up with the version that it runs"
        )
    if await read_pending_reports(operator.log, control.generation):
        raise ConfigError("the deployment has been restored and not recovered: run `gateline recover` first")
    with translate_file_errors():
        is_new = not path.exists()
        if not is_new and any(entry.name != "lost+found" for entry in path.iterdir()):
            raise ConfigError(f"{path} is not empty: give each backup a new directory")
        make_private_parents(path / "topics")
        try:
            return await _write_backup(operator, BackupDirectory(path), timeout)
        except BaseException:
            for name in "SHA256SUMS", "manifest.json":
                (path / name).unlink(missing_ok=True)
            for directory in (path,) if is_new else (path / "topics", path / "credentials"):
                shutil.rmtree(directory, ignore_errors=True)
            raise


async def _write_backup(operator: OperatorSession, backup: BackupDirectory, timeout: float) -> BackupSummary:
    log, copier = operator.log, _PartitionCopier(operator.log, backup)
    while True:
        control = await operator.read_control()
        backed_up = await _list_backed_up_topics(log, control)
        topic_names = {topic.name: topic.partitions for topic in topics.list_topics(control)}
        partitions = topics.list_partitions(backed_up)
        stage_partitions = [key for key in partitions if not topics.is_client_written(key.topic)]
        with closing(DrainMonitor(log, control, ["settlement"])) as monitor:
            await copier.copy_to_end(stage_partitions)
            await monitor.find_open_calls()
            await copier.copy_to_end(stage_partitions)  # What was written during the first, long pass.
            start_time = log.get_monotonic_ms()
            async with pause_intake(log):
                await monitor.wait_until_drained(
                    timeout,
                    open_call_timeout=RUNNING_CALL_TIMEOUT,
                    partitions=stage_partitions,
                    read_partitions=copier.copy_partitions,
                )
                time = log.get_time_ms()
        pause_ms, control = log.get_monotonic_ms() - start_time, await operator.read_control()
        # Otherwise an operator has added or deleted a tenant, a toolset or a partition.
        if topic_names == {topic.name: topic.partitions for topic in topics.list_topics(control)}:
            break
    memory_partitions = [key for key in partitions if key.topic.startswith(topics.MEMORY_TOPIC_PREFIX)]
    await copier.copy_to_end(sorted({*partitions} - {*stage_partitions, *memory_partitions}))
    await map_concurrently(copier.copy_memory, memory_partitions)
    copier.delete_other_partitions(partitions)
    for partition in topics.list_partitions(
        topic for topic in backed_up if "compact" in topic.config["cleanup.policy"]
    ):
        backup.compact_partition(partition)
    _copy_credentials(operator, backup.path)
    digest = backup.write_manifest(time, control.stored_format, partitions)
    size = sum(file.stat().st_size for file in backup.path.rglob("*") if file.is_file())
    return BackupSummary(time, digest, size, pause_ms)


async def _list_backed_up_topics(log: Log, control: Control) -> list[TopicSpec]:
    backed_up = [topic for topic in topics.list_topics(control) if load_topology().is_backed_up(topic.name)]
    async with aclosing(await log.open_writer()) as writer:
        missing_names = await writer.find_missing_topics({topic.name for topic in backed_up})
    deleted_names = {
        topic.name
        for tenant in control.deleted_tenants
        for topic in load_topology().get_tenant_topics(tenant)
    }
    if lost_names := sorted(missing_names - deleted_names):
        raise ConfigError(f"topic {lost_names[0]} is missing: run `gateline apply`")
    return [topic for topic in backed_up if topic.name not in missing_names]


def _copy_credentials(operator: OperatorSession, path: Path) -> None:
    """Kafka does not export passwords, so a restore derives each login from its credential file."""
    if home := operator.home:
        for file in (home / "credentials").glob("*/**/*.json"):
            with suppress(FileNotFoundError):
                write_private(path / file.relative_to(home), read_text(file))
    operator.credential.save(get_credential_path(path, "operator"))


class _PartitionCopier:
    def __init__(self, log: Log, backup: BackupDirectory) -> None:
        self._log, self._backup = log, backup
        self._next_offsets: dict[Partition, int] = {}

    async def copy_to_end(self, partitions: list[Partition]) -> None:
        end_offsets = await self._log.fetch_end_offsets(partitions) if partitions else []
        await self.copy_partitions(dict(zip(partitions, end_offsets, strict=True)))

    async def copy_partitions(self, end_offsets: EndOffsets) -> None:
        async def copy_partition(partition: Partition) -> None:
            start_offset, end_offset = self._next_offsets.get(partition, 0), end_offsets[partition]
            async with aclosing(read_range(self._log, partition, start_offset, end_offset)) as batches:
                async for batch in batches:
                    self._backup.append_records(
                        partition, [(item.key, item.value, item.headers, item.timestamp) for item in batch]
                    )
            self._next_offsets[partition] = end_offset

        await map_concurrently(copy_partition, end_offsets)

    async def copy_memory(self, partition: Partition) -> None:
        if await self._log.fetch_end_offsets([partition]) == [0]:
            return
        tenant = partition.topic.removeprefix(topics.MEMORY_TOPIC_PREFIX)
        with tempfile.TemporaryDirectory(dir=self._backup.path) as directory:
            async for batch in export_memory(self._log, tenant, Path(directory) / "facts.db"):
                self._backup.append_records(partition, [(*record, 0) for record in batch])

    def delete_other_partitions(self, partitions: list[Partition]) -> None:
        for partition in self._next_offsets.keys() - partitions:
            self._backup.get_partition_path(partition).unlink(missing_ok=True)
