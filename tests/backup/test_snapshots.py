"""A disk snapshot that is put back is detected by a process that has seen a later offset."""

import pytest

from gateline import Code
from gateline.client.operator.seen_offsets import check_and_save_offsets
from gateline.core.errors import LogTruncatedError
from gateline.stream.log import Partition
from gateline.stream.memory import MemoryReader
from gateline.stream.tables import ControlTables
from gateline.testing import Sandbox
from tests.backup.conftest import SETTINGS
from tests.backup.deployments import (
    recover_sandbox,
    reopen_clients,
    take_snapshot,
    verify_chain,
    write_export,
)
from tests.backup.test_recovery import pay_invoice
from tests.deployment import wait_until
from tests.wire.bank import RULES


async def restart_workers(sandbox, cache, snapshot=None, stages=()):
    await sandbox.stop_replicas()
    if snapshot:
        sandbox.log.topics = snapshot
        sandbox.log.advance_clock(5000)
        await reopen_clients(sandbox)
    await sandbox.start_replica(*stages, cache=cache)


async def test_a_worker_reports_a_snapshot_and_recovery_restores_the_lost_write(sandbox, bank, tmp_path):
    grant = await sandbox.grant()
    await restart_workers(sandbox, tmp_path)
    await pay_invoice(sandbox, "before", grant=grant)
    await sandbox.advance(1)
    snapshot, snapshot_time = take_snapshot(sandbox.log), sandbox.log.get_time_ms()
    await pay_invoice(sandbox, "after", grant=grant)
    lost_refs = {record.get("ref") for record in await sandbox.chain()}
    export = await write_export(sandbox, tmp_path / "export")
    await restart_workers(sandbox, tmp_path, snapshot)

    refused = await pay_invoice(sandbox, "after", grant=grant)
    assert refused.code is Code.RECOVERY_REQUIRED
    await restart_workers(sandbox, tmp_path)
    assert (await pay_invoice(sandbox, "after", grant=grant)).code is Code.RECOVERY_REQUIRED
    _, globex = (await recover_sandbox(sandbox, export)).tenants
    assert globex.since <= snapshot_time < globex.until

    assert (await pay_invoice(sandbox, "after", grant=grant)).code is Code.GRANT_REVOKED
    assert (await pay_invoice(sandbox, "after")).replayed
    await restart_workers(sandbox, tmp_path)
    assert (await pay_invoice(sandbox, "new")).ok
    assert bank.run_counts == {"before": 1, "after": 1, "new": 1}
    (refusal,) = [record for record in await sandbox.chain() if record.get("call") == refused.id]
    assert refusal["ref"] not in lost_refs
    await verify_chain(sandbox)


async def test_a_write_that_is_queued_in_a_snapshot_does_not_run_again(sandbox, bank, tmp_path):
    await restart_workers(sandbox, tmp_path, stages=["gates"])
    queued = await pay_invoice(sandbox, "queued", timeout=0)
    await sandbox.advance(1)
    snapshot = take_snapshot(sandbox.log)
    await sandbox.start_replica("executor")
    assert (await sandbox.wait(queued)).ok
    export = await write_export(sandbox, tmp_path / "export")
    await restart_workers(sandbox, tmp_path, snapshot, ["gates"])
    await sandbox.start_replica("executor")

    assert (await sandbox.wait(queued)).code is Code.RECOVERY_REQUIRED
    await recover_sandbox(sandbox, export)
    assert (await pay_invoice(sandbox, "queued")).replayed
    assert bank.run_counts == {"queued": 1}


async def test_an_executor_that_detects_a_snapshot_starts_no_call_until_recovery(sandbox, bank, tmp_path):
    await restart_workers(sandbox, None, stages=["gates"])
    queued = await pay_invoice(sandbox, "queued", timeout=0)
    await sandbox.advance(1)
    snapshot = take_snapshot(sandbox.log)
    await sandbox.start_replica("executor", cache=tmp_path)
    assert (await sandbox.wait(queued)).ok
    export = await write_export(sandbox, tmp_path / "export")
    await restart_workers(sandbox, tmp_path, snapshot, ["executor"])
    await sandbox.start_replica("gates")  # They have no offsets file, so they detect nothing.

    assert (await sandbox.wait(queued)).code is Code.RECOVERY_REQUIRED
    for index in range(5):  # The executor's topics become longer than it has seen them.
        assert (await pay_invoice(sandbox, f"{index}")).code is Code.RECOVERY_REQUIRED
    await restart_workers(sandbox, tmp_path)
    assert (await pay_invoice(sandbox, "queued")).code is Code.RECOVERY_REQUIRED
    await recover_sandbox(sandbox, export)
    assert (await pay_invoice(sandbox, "queued")).replayed
    assert (await pay_invoice(sandbox, "new")).ok
    assert bank.run_counts == {"queued": 1, "new": 1}


async def test_an_operator_reports_a_snapshot_that_includes_the_workers_files(sandbox, tmp_path):
    async def run_operator():
        await check_and_save_offsets(sandbox.log, await sandbox.operator.read_control(), tmp_path / "offsets")

    await run_operator()
    await sandbox.advance(1)
    snapshot = take_snapshot(sandbox.log)
    await pay_invoice(sandbox, "after")
    await run_operator()
    assert (await pay_invoice(sandbox, "later")).ok
    await restart_workers(sandbox, None, snapshot)
    await run_operator()
    assert (await pay_invoice(sandbox, "after")).code is Code.RECOVERY_REQUIRED


async def test_a_snapshot_from_before_a_recovery_is_reported(sandbox, tmp_path):
    await restart_workers(sandbox, tmp_path)
    await sandbox.advance(1)
    snapshot = take_snapshot(sandbox.log)
    await recover_sandbox(sandbox)
    assert (await pay_invoice(sandbox, "after", grant=(grant := await sandbox.grant()))).ok
    await restart_workers(sandbox, tmp_path, snapshot)
    assert (await pay_invoice(sandbox, "after")).code is Code.RECOVERY_REQUIRED
    await recover_sandbox(sandbox)
    assert (await pay_invoice(sandbox, "after", grant=grant)).code is Code.GRANT_REVOKED


async def test_a_workers_files_from_another_deployment_are_no_evidence(sandbox, bank, tmp_path):
    async with Sandbox(bank.registry, RULES, settings=SETTINGS) as other:
        await restart_workers(other, tmp_path)
        for index in range(3):
            await pay_invoice(other, f"{index}")
    await restart_workers(sandbox, tmp_path)
    assert (await pay_invoice(sandbox, "first")).ok


async def test_a_running_process_discards_the_control_entries_that_were_lost(sandbox):
    await sandbox.stop_replicas()
    snapshot, tables = take_snapshot(sandbox.log), ControlTables(sandbox.log, ["control"])
    await sandbox.operator.suspend_tenant("acme")
    assert (await tables.refresh_control()).suspended
    sandbox.log.topics = snapshot
    with pytest.raises(LogTruncatedError):
        await tables.refresh_control()
    assert (list(tables.control.tenants), tables.control.suspended) == (["acme", "globex"], {})


async def test_a_running_worker_reports_a_snapshot_before_it_reads_a_call(sandbox, bank, monkeypatch):
    grant = await sandbox.grant()
    await sandbox.advance(1)
    snapshot = take_snapshot(sandbox.log)
    await pay_invoice(sandbox, "after", grant=grant)
    await sandbox.advance(1)
    poll_records, rewound_ids = MemoryReader.poll_records, set()

    async def poll_like_kafka(reader, timeout):
        """An offset that is out of range makes Kafka's reader start again."""
        if reader._offset > len(reader._partition_log.records):
            reader._offset = 0
            rewound_ids.add(id(reader._partition_log))
        return await poll_records(reader, min(timeout, 0.05))

    monkeypatch.setattr(MemoryReader, "poll_records", poll_like_kafka)
    for topic, (partition,) in sandbox.log.topics.items():
        partition.records = snapshot[topic][0].records
        partition.notify_readers()
    await wait_until(lambda: id(sandbox.log.get_partition(Partition("proposals"))) in rewound_ids)
    sandbox._clients.clear()
    assert (await pay_invoice(sandbox, "after", grant=grant)).code is Code.RECOVERY_REQUIRED
    assert bank.run_counts == {"after": 1}
