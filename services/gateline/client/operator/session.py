"""Commits each operator change to the cluster as one transaction."""

import asyncio
import itertools
import random
import secrets
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import cached_property
from pathlib import Path

from gateline.client.credentials import Credential, get_credential_path
from gateline.client.operator import access, external_logins
from gateline.client.operator.actor import identify_actor
from gateline.client.operator.change import ControlChange
from gateline.client.operator.pending_change import PendingChange
from gateline.client.operator.seen_offsets import check_and_save_offsets, locate_offsets_file
from gateline.client.session import ClientSession
from gateline.core.control import CONTROL_TOPIC, REVOCATIONS_TOPIC, STORED_FORMAT, Control
from gateline.core.errors import (
    CredentialError,
    GatelineError,
    LogTruncatedError,
    UnavailableError,
    WriterExpiredError,
)
from gateline.core.format_checks import reject_newer_format, require_current_format
from gateline.core.recovery import INTAKE_TOPIC
from gateline.stream.admin import ClusterAdmin
from gateline.stream.clock import is_epoch_recent
from gateline.stream.log import Log, LogWriter, OutgoingRecord, Partition
from gateline.stream.record_batch import BATCH_VERSION, OPERATOR_SENDER_PREFIX, BatchHeader
from gateline.stream.tables import ControlTables

_MAX_ATTEMPTS = 6
_FINAL_CHECK_TIMEOUT = 1.0


class InterruptedChangeError(UnavailableError):
    """A write before an exclusive change's commit failed. The next attempt resumes the change."""


class OperatorSession(ClientSession):
    def __init__(
        self,
        credential: Credential,
        home: Path | None,
        log: Log | None = None,
        admin: ClusterAdmin | None = None,
    ) -> None:
        """Issued credentials are saved under `home`, unless it is None."""
        super().__init__(credential, log)
        self.home = home
        self.credential_file = home and get_credential_path(home, "operator")
        """The path of the operator's credential, or None if it is not stored in a file."""
        self.login_warnings: list[str] = []
        """With external logins, what the cluster's administrator must do for the changes made so far."""
        self._checks_truncation = log is None and credential.role == "operator"
        self._injected_admin = admin
        self._replication = 1
        self._tables = ControlTables(self.log, [CONTROL_TOPIC])
        self._writer: LogWriter | None = None
        self._exclusive_writer: LogWriter
        """The writer of the exclusive change that is in progress."""
        self._journal_header = BatchHeader(BATCH_VERSION, 0, OPERATOR_SENDER_PREFIX + secrets.token_hex(6))
        self._commit_lock = asyncio.Lock()
        self._existing_topics: set[str] = set()
        self._revocations_end_offset = 0
        self._epoch_times: tuple[int, int] | None = None
        """The wall-clock and monotonic times of the last `_advance_epoch` that wrote."""

    async def read_control(self) -> Control:
        """Read the control topic to its end and return the resulting state."""
        await self._refresh_control()
        if not self._tables.control.settings:
            raise UnavailableError("Gateline is not set up on this cluster: run `gateline apply`")
        return self._tables.control

    async def check_truncation(self) -> None:
        """Report it if the log is shorter than this operator has seen it, and record its length."""
        if self._checks_truncation and await self._has_topic(INTAKE_TOPIC):
            path = locate_offsets_file(self.credential, self.home)
            with suppress(LogTruncatedError):
                await self._tables.refresh_control()
            if self._tables.control.settings:
                await check_and_save_offsets(self.log, self._tables.control, path)

    async def _save_final_offsets(self) -> None:
        with suppress(GatelineError, TimeoutError):
            await asyncio.wait_for(self.check_truncation(), _FINAL_CHECK_TIMEOUT)

    async def commit_change[T](
        self, populate_change: Callable[[ControlChange], T], *, is_exclusive: bool = False
    ) -> T:
        """Unless `is_exclusive`, the change must not conflict with another operator's, as a grant cannot."""
        if is_exclusive:
            return await self._commit_exclusive_change(populate_change)
        async with self._commit_lock:
            require_current_format(await self.read_control())
            change = self._begin_change()
            result = populate_change(change)
            written_toolsets = set(change.control.toolset_topics)
            await self._write_change(change)
            if change.affects_executors:
                # A concurrent `apply` registers a toolset's topic, and then copies `control` to it. Either
                # that copy includes this change, or the registration is visible now.
                new_toolsets = (await self.read_control()).toolset_topics.keys() - written_toolsets
                await self._write_change(change.copy_for_toolsets(sorted(new_toolsets)))
            return result

    def _begin_change(self) -> ControlChange:
        """Return an empty change to the control state that was read last."""
        return ControlChange(self._tables.control, self.log.get_time_ms(), identify_actor(self.credential))

    async def _register_toolset_topics(self, toolsets: Iterable[str]) -> None:
        """Make every later change write to the control topics of `toolsets`, which must exist."""
        async with self._commit_lock:
            await self._refresh_control()
            change = self._begin_change()
            for toolset in toolsets:
                change.put_entry("toolset_topics", toolset, True)
            await self._write_change(change)

    def _get_epoch(self) -> int:
        """Return the epoch of the control state that was read last."""
        return self._tables.control.compute_epoch(self._tables.position + self._revocations_end_offset)

    async def _advance_epoch(self) -> None:
        """Append to the control topic, so that a grant's epoch exceeds that of any past correction."""
        now = self.log.get_time_ms(), self.log.get_monotonic_ms()
        if not is_epoch_recent(self._epoch_times, now):
            await self.commit_change(lambda change: change.publish_json(CONTROL_TOPIC, "epoch", None))
            self._epoch_times = now

    async def _write_change(self, change: ControlChange) -> None:
        if records := change.build_records(self._tables.position, self._journal_header):
            try:
                await self._write_records(records)
            except WriterExpiredError:
                await self._write_records(records)

    async def _write_records(self, records: Mapping[Partition, Sequence[OutgoingRecord]]) -> None:
        self._writer = self._writer or await self.log.open_writer(f"operator.{secrets.token_hex(8)}")
        try:
            await self._writer.write_records(records)
        except BaseException:
            await self._close_writer()
            raise

    async def _commit_exclusive_change[T](
        self,
        populate_change: Callable[[ControlChange], T],
        validate: Callable[[ControlChange], Awaitable[None]] | None = None,
    ) -> T:
        """Commit a change that depends on the current control state, unless `validate` raises.

        All operators share one transactional id here, so a concurrent operator fences this one, which then
        reads the state again and retries.
        """
        async with self._commit_lock:
            in_doubt: tuple[ControlChange, T] | None = None
            pending_changes: list[PendingChange] = []
            for attempt in itertools.count(1):
                start_time = asyncio.get_running_loop().time()
                # List these before opening the writer. That fences the processes that wrote them, so each is
                # then definitely committed or aborted.
                interrupted = list(PendingChange.load_all(self.home)) if self.home else []
                try:
                    async with aclosing(await self.log.open_writer("operator")) as writer:
                        await self._refresh_control()
                        recovery_lines = [
                            line for pending in interrupted for line in await self._complete_change(pending)
                        ]
                        # A failed write may have committed. Opening the new writer has resolved it.
                        if in_doubt and in_doubt[0].is_applied_in(self._tables.control):
                            change, result = in_doubt
                            break
                        if in_doubt:
                            await self._remove_new_principals(in_doubt[0])
                            in_doubt = None
                        change = self._begin_change()
                        result, self._exclusive_writer = populate_change(change), writer
                        if change.get_entry("versions", "format") != STORED_FORMAT:  # Only `apply` sets it.
                            require_current_format(change.control)
                        change.report_lines += recovery_lines
                        if validate:
                            await validate(change)
                        if self.home and (change.issued_credentials or change.retired_credential_ids):
                            pending_changes.append(PendingChange.write_ahead(change, self.home))
                        login_warnings = self._describe_login_steps(change)
                        await self._provision_resources(change)
                        in_doubt = change, result

                        if records := change.build_records(self._tables.position, self._journal_header):
                            await writer.write_records(records)
                        break
                except UnavailableError as error:
                    is_retriable = in_doubt is not None or isinstance(error, InterruptedChangeError)
                    if not is_retriable or attempt == _MAX_ATTEMPTS:
                        raise
                # Randomized exponential backoff, which grows to exceed a concurrent operator's attempt.
                await asyncio.sleep(
                    random.random() * 2**attempt * min(asyncio.get_running_loop().time() - start_time, 2)
                )
            self._update_credential_files(change)
            self.login_warnings += login_warnings
            if change.removed_principals:
                change.report_lines += await self._admin.remove_principals(change.removed_principals)
            for pending_change in pending_changes:
                pending_change.delete_file()
            return result

    def _describe_login_steps(self, change: ControlChange) -> list[str]:
        kafka = self.credential.kafka
        return (
            external_logins.describe_required_steps(change, kafka.prefix) if kafka.has_external_logins else []
        )

    async def _complete_change(self, pending: PendingChange) -> list[str]:
        """Finish a change whose process was interrupted, whether or not it had committed."""
        assert self.home is not None
        active_credentials, lines = self._tables.control.credentials, []
        for credential in pending.issued_credentials:
            if credential.id in active_credentials:
                credential.save(
                    get_credential_path(self.home, credential.role, credential.tenant, credential.name)
                )
                lines.append(f"credential {credential.id}: recovered from an interrupted change")
        obsolete = {
            key: login for key, login in pending.principal_names.items() if key not in active_credentials
        }
        self._update_credential_files(
            ControlChange(
                self._tables.control,
                self.log.get_time_ms(),
                retired_credential_ids=list(obsolete),
                needs_credential_refresh=True,
            )
        )
        if obsolete:
            lines += await self._admin.remove_principals(list(obsolete.values()))
        pending.delete_file()
        return lines

    async def _remove_new_principals(self, aborted_change: ControlChange) -> None:
        if names := [principal.name for principal in aborted_change.principals if principal.password]:
            await self._admin.remove_principals(names)

    async def _provision_resources(self, change: ControlChange, *, dry_run: bool = False) -> None:
        self._replication = change.get_entry("settings", "deployment")["replication"]
        if change.topics:
            change.report_lines += await self._admin.ensure_topics(change.topics, dry_run=dry_run)
        if change.principals:
            change.report_lines += await self._admin.ensure_principals(change.principals, dry_run=dry_run)

    def _update_credential_files(self, change: ControlChange) -> None:
        if self.home is None:
            return
        for issued in change.issued_credentials:
            issued.save(get_credential_path(self.home, issued.role, issued.tenant, issued.name))
        if not change.retired_credential_ids and not change.needs_credential_refresh:
            return
        for path in (self.home / "credentials").glob("*/**/*.json"):
            try:
                saved = Credential.load(path)
            except CredentialError:
                continue  # The error is reported when a client loads this file.
            if saved.id in change.retired_credential_ids:
                path.unlink()
            elif change.get_entry("credentials", saved.id):
                current = access.refresh_connection_settings(saved, self.credential, change)
                if current != saved:
                    current.save(path)

    @cached_property
    def _admin(self) -> ClusterAdmin:
        if self._injected_admin:
            return self._injected_admin
        # Imported lazily, because grants and revocations need no admin client.
        from gateline.stream.kafka.admin import KafkaAdmin

        admin = KafkaAdmin(self.credential.connection_settings, self._replication)
        self._exit_stack.push_async_callback(admin.aclose)
        return admin

    async def _refresh_control(self) -> None:
        if await self._has_topic(CONTROL_TOPIC):
            try:
                await self._tables.refresh_control()
            except LogTruncatedError:
                await self.check_truncation()
            reject_newer_format(self._tables.control)
            if await self._has_topic(REVOCATIONS_TOPIC):
                # Only its offset is read. Its entries would be copied to the toolsets' topics for good.
                (end_offset,) = await self.log.fetch_end_offsets([Partition(REVOCATIONS_TOPIC)])
                self._revocations_end_offset = max(self._revocations_end_offset, end_offset)

    async def _has_topic(self, topic: str) -> bool:
        if topic not in self._existing_topics and await self.log.fetch_partition_count(topic):
            self._existing_topics.add(topic)
        return topic in self._existing_topics

    async def _initialize_session(self) -> None:
        self._exit_stack.push_async_callback(self._tables.aclose)
        self._exit_stack.push_async_callback(self._close_writer)
        await self._refresh_control()
        await self.check_truncation()
        self._exit_stack.push_async_callback(self._save_final_offsets)

    async def _close_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            await writer.aclose()
