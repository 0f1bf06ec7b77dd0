"""Restores what audit exports know of a log's lost tail, records the gap, and lets calls flow again.

Calls are refused until a new generation starts. Every step can be repeated.
"""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from pathlib import Path

from gateline.auditor.erasure import list_erasures
from gateline.client.operator import Operator, access
from gateline.client.operator.change import ControlChange
from gateline.core import tokens
from gateline.core.call_envelope import Message
from gateline.core.errors import ConfigError, UnavailableError
from gateline.core.messages import ActionRejection, RecoveredKey, RecoveredSpending
from gateline.core.operator_events import ExportedHead, RecoveredEvent, UnknownCall
from gateline.core.recovery import RestoreReport
from gateline.runtime.backup.drain import POLL_INTERVAL, DrainMonitor, pause_intake
from gateline.runtime.backup.lost_actions import LostActions
from gateline.runtime.backup.lost_calls import CallConverter, find_outcome
from gateline.runtime.backup.lost_records import ExportHead, LostRecords
from gateline.stream.truncation import publish_report, read_pending_reports

DEFAULT_TIMEOUT = 600.0
_MESSAGES_PER_TRANSACTION = 5000
_UNKNOWN_CALLS_PER_EVENT = 1000
_CALL_HOLDERS = ("budget", "policy", "resource", "settlement")
_COUNTED_MESSAGES = {RecoveredKey: "keys", RecoveredSpending: "charges", ActionRejection: "rejections"}


@dataclass
class TenantRecovery:
    tenant: str
    since: int | None
    """The start of the interval that neither the log nor an export covers, if it is known."""
    until: int
    export_head: ExportHead | None
    actions: LostActions
    counts: Counter[str]
    """By kind, what the exports restore."""
    unknown_calls: list[UnknownCall] = field(default_factory=list)


@dataclass(frozen=True)
class RecoverySummary:
    tenants: list[TenantRecovery]
    is_recovered: bool
    warnings: list[str]


class Recoverer(Operator):
    async def recover_deployment(
        self,
        exports: Sequence[Path] = (),
        *,
        accept_data_loss: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> RecoverySummary:
        """Without `accept_data_loss`, only return what would be restored and what is lost.

        It also recovers a deployment that nobody has reported as restored. The stages must be running.
        """
        reports = await read_pending_reports(self.log, (await self.read_control()).generation)
        if any("is_partial" in report for report in reports.values()):
            raise ConfigError("`gateline restore` was interrupted: stop the workers, and run it again")
        with closing(LostRecords(self.log)) as records:
            for file in exports:
                await records.load_export(file)
            records.check_links()
            recoveries = await self._plan_recoveries(records, list(reports.values()))
            if not accept_data_loss:
                for recovery in recoveries:
                    for _ in await self._iterate_call_messages(records, recovery):
                        pass
                return RecoverySummary(recoveries, False, [])
            control, now = await self.read_control(), self.log.get_time_ms()
            if not reports:
                reports["recover"] = RestoreReport(generation=control.generation, time=now, since=None)
                await publish_report(self.log, "recover", reports["recover"])
            used_generations = [records.max_generation]
            for report in reports.values():
                used_generations += [report["generation"], report["time"] // 1000]
            generation = max(control.compute_next_generation(now), max(used_generations) + 1)
            warnings = await self._restore_state(records, recoveries, generation, timeout)
        await self._commit_exclusive_change(partial(_record_recovery, recoveries, generation))
        for recovery in recoveries:
            if recovery.actions.is_deleted:
                try:
                    await self.delete_tenant(recovery.tenant)
                except (ConfigError, UnavailableError) as error:
                    warnings.append(
                        f"tenant {recovery.tenant} had been deleted, and is only suspended: {error}."
                        f" Then run `gateline tenant delete {recovery.tenant}`"
                    )
        warnings += await self._commit_exclusive_change(partial(_retire_stage_credentials, recoveries))
        return RecoverySummary(recoveries, True, warnings + self.login_warnings)

    async def _plan_recoveries(
        self, records: LostRecords, reports: list[RestoreReport]
    ) -> list[TenantRecovery]:
        since = min((report["since"] for report in reports if report["since"]), default=None)
        until = min((report["time"] for report in reports), default=self.log.get_time_ms())
        recoveries = []
        for tenant in sorted((await self.read_control()).tenants):
            head, actions = records.get_head(tenant), LostActions(tenant)
            actions.add_events(records.iterate_operator_events(tenant))
            # The original may have kept running after the restore began.
            interval = (head.time, max(head.time, until)) if head else (since, until)
            recoveries.append(TenantRecovery(tenant, *interval, head, actions, actions.count_effects()))
        return recoveries

    async def _restore_state(
        self, records: LostRecords, recoveries: list[TenantRecovery], generation: int, timeout: float
    ) -> list[str]:
        """Each step waits for the one before, since a key is restored only once its request is closed."""
        with closing(DrainMonitor(self.log, await self.read_control(), _CALL_HOLDERS)) as monitor:
            async with pause_intake(self.log):
                await monitor.wait_until_drained(timeout)
                for recovery in recoveries:
                    calls = (call for call in records.iterate_calls(recovery.tenant) if call.is_in_chain)
                    outcomes = filter(None, map(find_outcome, calls))
                    await self._send_messages(recovery.tenant, (("approval", item) for item in outcomes))
                await monitor.wait_until_drained(timeout)
                warnings = await self._repeat_actions([recovery.actions for recovery in recoveries])
                for recovery in recoveries:
                    messages = await self._iterate_call_messages(records, recovery)
                    await self._send_messages(recovery.tenant, messages)
                await monitor.wait_until_drained(timeout)
                all_actions = [recovery.actions for recovery in recoveries]
                await self._repeat_erasures(all_actions, generation, timeout)
        return warnings

    async def _iterate_call_messages(
        self, records: LostRecords, recovery: TenantRecovery
    ) -> Iterator[tuple[str, Message]]:
        """Iterating also fills in `recovery.counts` and `recovery.unknown_calls`."""
        if recovery.export_head is None:
            return iter(())
        tenant, secret = recovery.tenant, await self._digest_secrets.fetch_secret(recovery.tenant)
        partition = (await self.read_control()).tenants[tenant]["partition"]
        converter = CallConverter(records, tenant, partition, secret, self.log.get_time_ms())
        recovery.unknown_calls = converter.unknown_calls

        def iterate_messages() -> Iterator[tuple[str, Message]]:
            for call in records.iterate_calls(tenant):
                for stage, message in converter.iterate_messages(call):
                    if kind := _COUNTED_MESSAGES.get(type(message)):
                        recovery.counts[kind] += 1
                    yield stage, message

        return iterate_messages()

    async def _send_messages(self, tenant: str, messages: Iterable[tuple[str, Message]]) -> None:
        def populate_change(batch: Iterable[tuple[str, Message]], change: ControlChange) -> None:
            for stage, message in batch:
                change.send_to_stage(stage, tenant, message)

        for batch in batched(messages, _MESSAGES_PER_TRANSACTION, strict=False):
            await self.commit_change(partial(populate_change, batch))
            await asyncio.sleep(0)

    async def _repeat_actions(self, all_actions: list[LostActions]) -> list[str]:
        def populate_change(change: ControlChange) -> None:
            for actions in all_actions:
                actions.populate_change(change, self._get_epoch())

        warnings = []
        key_id = tokens.compute_key_id(tokens.derive_public_key(self.credential.key or ""))
        if any(key_id in actions.retired_keys for actions in all_actions):
            if not self.credential_file:
                raise ConfigError(
                    "the operator's grant key had been retired, and a new one must be saved: pass the"
                    " operator's credential as a file"
                )
            await self.rotate_grant_key()
            warnings.append(
                f"the operator's grant key had been retired: {self.credential_file} has a new one"
            )
        await self._commit_exclusive_change(populate_change)
        return warnings

    async def _repeat_erasures(self, all_actions: list[LostActions], generation: int, timeout: float) -> None:
        """Return once no interface returns their content."""

        def populate_change(change: ControlChange) -> None:
            for actions in all_actions:
                for request in actions.build_erasure_requests(change, generation):
                    change.send_to_stage("erasure", actions.tenant, request)

        await self.commit_change(populate_change)
        pending_ids = {erasure_id for actions in all_actions for erasure_id in actions.erasures}
        deadline = asyncio.get_running_loop().time() + timeout
        while pending_ids:
            if asyncio.get_running_loop().time() >= deadline:
                raise UnavailableError(
                    f"erasure {min(pending_ids)} was not repeated in {timeout:g} s: check `gateline status`,"
                    " or raise --timeout"
                )
            await asyncio.sleep(POLL_INTERVAL)
            pending_ids -= {
                status["erasure"] for status in await list_erasures(self) if status["is_recorded"]
            }


def _retire_stage_credentials(recoveries: list[TenantRecovery], change: ControlChange) -> list[str]:
    """This is the last step, because it stops the workers that use them. Returns warnings."""
    retired_ids = {item for recovery in recoveries for item in recovery.actions.retired_stage_credentials}
    warnings = []
    for credential_id in sorted(retired_ids & change.control.credentials.keys()):
        access.retire_credential(change, credential_id)
        name = change.control.credentials[credential_id]["name"]
        warnings.append(
            f"credential {credential_id} of stage {name} is retired again. If the stage's workers use it, run"
            " `gateline apply`, and restart them with the new credential"
        )
    return warnings


def _record_recovery(recoveries: list[TenantRecovery], generation: int, change: ControlChange) -> None:
    if not change.put_entry("settings", "deployment", change.control.deployment | {"generation": generation}):
        return
    for recovery in recoveries:
        head, calls = recovery.export_head, recovery.unknown_calls
        for batch in list(batched(calls, _UNKNOWN_CALLS_PER_EVENT, strict=False)) or [()]:
            event = RecoveredEvent(
                generation=generation,
                since=recovery.since,
                until=recovery.until,
                export=head and ExportedHead(seq=head.seq, hash=head.hash),
                restored=dict(recovery.counts),
                unknown=list(batch),
            )
            change.journal_event([recovery.tenant], event)
