"""Writes a backup to an empty log. The deployment then refuses calls until it is recovered."""

import importlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import msgspec

from gateline.agent.memory.backup import import_memory
from gateline.client.credentials import Credential, get_credential_path
from gateline.client.operator import access
from gateline.client.operator.change import ControlChange
from gateline.client.operator.session import OperatorSession
from gateline.config.files import make_private_parents
from gateline.config.kafka_login import get_login_path
from gateline.core import signing
from gateline.core.control import CONTROL_TOPIC, Control
from gateline.core.errors import ConfigError
from gateline.core.recovery import APPEND_TIME_HEADER, RestoreReport, get_original_time
from gateline.core.settings import KafkaSettings, OpaSettings
from gateline.runtime.backup import topics
from gateline.runtime.backup.archive import BackupDirectory, Manifest, StoredRecord
from gateline.runtime.backup.drain import map_concurrently
from gateline.stream.admin import ClusterAdmin, TopicSpec
from gateline.stream.log import Log, OutgoingRecord, Partition
from gateline.stream.position import POSITION_KEY, Position
from gateline.stream.task import INPUT_CHECKPOINT
from gateline.stream.topology import StageSpec
from gateline.stream.truncation import publish_report, read_pending_reports

_REPORTER = "restore"
_TOPICS_WITH_TIMES = ("journal", "runs")
"""The views count each event in the window of its append time, and a run's retention starts from it."""
_CONTROL_PARTITION = Partition(CONTROL_TOPIC)


@dataclass(frozen=True)
class RestoreSummary:
    backup_time: int
    tenants: list[str]
    warnings: list[str]


class Restorer(OperatorSession):
    backup: BackupDirectory
    manifest: Manifest

    @classmethod
    def from_backup(
        cls,
        backup: BackupDirectory,
        manifest: Manifest,
        home: Path,
        kafka: KafkaSettings,
        opa: OpaSettings | None = None,
        *,
        log: Log | None = None,
        admin: ClusterAdmin | None = None,
    ) -> Self:
        """Return the backup's operator on the cluster `kafka`. `manifest` is from `backup.verify_files`."""
        stored = Credential.load(get_credential_path(backup.path, "operator"))
        login_file = get_login_path(get_credential_path(home, "operator"))
        restorer = cls(
            replace(stored, kafka=kafka, opa=opa, file=None, login_file=login_file), home, log, admin
        )
        restorer.backup, restorer.manifest = backup, manifest
        return restorer

    async def restore_backup(self, replication: int) -> RestoreSummary:
        """Raises `ConfigError`, having changed nothing, if the deployment's topics have records."""
        self._replication, control = replication, Control()
        for records in self.backup.read_batches(_CONTROL_PARTITION):
            for key, value, *_ in records:
                control.apply_record(key or b"", value, 0)
        topic_specs = topics.list_topics(control)
        await self._prepare_topics(topic_specs)
        change = ControlChange(control, self.log.get_time_ms())
        generation = control.compute_next_generation(change.now)
        deployment = control.deployment | {"generation": generation, "replication": replication}
        change.put_entry("settings", "deployment", deployment)
        for name in control.redeliveries:  # Each holds an offset on `dead-letters`, which starts empty.
            change.put_entry("redeliveries", name, None)
        report = RestoreReport(generation=generation, time=change.now, since=self.manifest.time)
        await publish_report(self.log, _REPORTER, report | {"is_partial": True})

        stages = {spec.state_topic: spec for spec in topics.list_stage_instances(control)}
        partitions = [key for key in self.manifest.partitions if key.topic not in stages]
        # A worker starts once it can read its control topic, so those are written after all the state.
        control_partitions = [key for key in partitions if key.topic.partition(".")[0] == CONTROL_TOPIC]
        await self._write_partitions(
            key
            for key in partitions
            if key not in control_partitions and not key.topic.startswith(topics.MEMORY_TOPIC_PREFIX)
        )
        await map_concurrently(self._write_memory, control.tenants)
        await map_concurrently(
            lambda partition: self._write_state(stages[partition.topic], partition),
            [key for key in self.manifest.partitions if key.topic in stages],
        )
        await self._write_partitions(control_partitions)
        await self._write_change(change)
        warnings = await self._restore_credentials(change)
        await publish_report(self.log, _REPORTER, report)
        return RestoreSummary(self.manifest.time, sorted(control.tenants), warnings)

    async def _prepare_topics(self, topic_specs: list[TopicSpec]) -> None:
        names = sorted({topic.name for topic in topic_specs}.intersection(await self._admin.list_topics()))
        reports = await read_pending_reports(self.log, 0)
        if _REPORTER in reports and "is_partial" in reports[_REPORTER]:
            await self._admin.delete_topics(names)  # They hold only what an interrupted restore wrote.
        else:
            for name in names:
                numbers = range(await self.log.fetch_partition_count(name))
                if any(await self.log.fetch_end_offsets([Partition(name, number) for number in numbers])):
                    raise ConfigError(
                        f"nothing was restored, because topic {self.credential.kafka.prefix}{name} has"
                        " records. Restore to another cluster or another kafka.prefix; with the embedded"
                        " broker, move .gateline/ away first"
                    )
        await self._admin.ensure_topics(topic_specs)

    async def _write_partitions(self, partitions: Iterable[Partition]) -> None:
        async def write_partition(partition: Partition) -> None:
            has_times = partition.topic.partition(".")[0] in _TOPICS_WITH_TIMES
            convert_record = _add_append_time if has_times else _remove_append_time
            batches = ([*map(convert_record, batch)] for batch in self.backup.read_batches(partition))
            await self._write_batches(partition, batches)

        await map_concurrently(write_partition, partitions)

    async def _write_batches(self, partition: Partition, batches: Iterable[list[OutgoingRecord]]) -> None:
        async with aclosing(await self.log.open_writer()) as writer:
            for records in filter(None, batches):
                await writer.write_records({partition: records})

    async def _write_memory(self, tenant: str) -> None:
        async def iterate_batches() -> AsyncIterator[Sequence[OutgoingRecord]]:
            for batch in self.backup.read_batches(Partition(topics.MEMORY_TOPIC_PREFIX + tenant)):
                yield [*map(_remove_append_time, batch)]

        await import_memory(self.log, tenant, iterate_batches())

    async def _write_state(self, spec: StageSpec, changelog: Partition) -> None:
        """The stage had processed all its input, of which only the journal is restored."""
        (input_offset,) = await self.log.fetch_end_offsets([Partition(spec.input, changelog.number)])
        module = importlib.import_module(spec.module or f"gateline.stages.{spec.name}")
        restore_entry: Callable[[str, bytes], bytes | None] | None = getattr(module, "restore_entry", None)

        def convert_records(records: Sequence[StoredRecord]) -> Iterator[OutgoingRecord]:
            for key, value, *_ in records:
                name = (key or b"").decode(errors="replace")
                if name == POSITION_KEY:
                    value = _reset_position(value or b"", input_offset)
                elif name.startswith("until/") and name.split("/")[2:3] == [INPUT_CHECKPOINT]:
                    value = None
                elif restore_entry and value:
                    value = restore_entry(name, value)
                if value is not None:
                    yield key, value, ()

        await self._write_batches(
            changelog, ([*convert_records(batch)] for batch in self.backup.read_batches(changelog))
        )

    async def _restore_credentials(self, change: ControlChange) -> list[str]:
        """Create the logins, and save the credential files with this cluster's address. Returns warnings."""
        assert self.home is not None
        credentials = {
            credential.id: credential
            for directory in (self.home, self.backup.path)
            for credential in map(Credential.load, sorted((directory / "credentials").glob("*/**/*.json")))
        }
        kafka, warnings = self.credential.kafka, []
        if kafka.has_external_logins:
            warnings.append(
                "Gateline creates no login or ACL on this cluster. Run `gateline apply --print-acls` again:"
                " it now includes the tenants and credentials that commands had added"
            )
        for credential_id, entry in change.control.credentials.items():
            credential = credentials.get(credential_id)
            password = signing.derive_broker_password(credential.secret) if credential else None
            change.principals.append(access.build_principal(change, credential_id, password))
            if not credential and kafka.uses_sasl and not kafka.has_external_logins:
                warnings.append(
                    f"the backup has no file for credential {credential_id} ({entry['role']} of"
                    f" {entry['tenant'] or entry['name']}), so its login is not created: see the backup guide"
                )
        await self._provision_resources(change)
        for file in sorted((self.backup.path / "credentials").glob("**/*.json")):
            target = self.home / file.relative_to(self.backup.path)
            credential = Credential.load(file)
            if credential.id == self.credential.id:
                credential = self.credential
            if target.exists() and _is_other_credential(Credential.load(target), credential):
                directory = self.home / f"replaced-{change.now}"
                make_private_parents(moved_path := directory / target.relative_to(self.home))
                target.replace(moved_path)
                warnings.append(f"{target} was not the backup's credential, and is now {moved_path}")
            credential.save(target)
        change.needs_credential_refresh = True
        self._update_credential_files(change)
        return warnings


def _is_other_credential(first: Credential, second: Credential) -> bool:
    return (first.id, first.secret, first.key) != (second.id, second.secret, second.key)


def _reset_position(value: bytes, input_offset: int) -> bytes | None:
    try:
        position = msgspec.json.decode(value, type=Position)
    except ValueError, RecursionError:
        return None  # An executor can write anything to its own state topic.
    position.offset, position.skip, position.other_inputs = input_offset, 0, {}
    position.missing_topics = []  # Their reports were on `intake`, which starts empty.
    return msgspec.json.encode(position)


def _remove_append_time(record: StoredRecord) -> OutgoingRecord:
    return record[:3]


def _add_append_time(record: StoredRecord) -> OutgoingRecord:
    key, value, headers, timestamp = record
    other_headers = [header for header in headers if header[0] != APPEND_TIME_HEADER]
    return key, value, [*other_headers, (APPEND_TIME_HEADER, b"%d" % get_original_time(headers, timestamp))]
