"""Moves an in-process deployment to a restored log, and recovers it."""

import shutil
from copy import copy

from gateline.auditor import Auditor
from gateline.runtime.backup.archive import BackupDirectory
from gateline.runtime.backup.create import create_backup
from gateline.runtime.backup.recover import Recoverer
from gateline.runtime.backup.restore import Restorer
from gateline.stream.memory import InMemoryPartition, MemoryLog

HOUR_MS = 3_600_000


async def back_up_sandbox(sandbox, path, **options):
    """A stateless gate delays its position by a second, which this skips."""
    await sandbox.advance(1)
    return await create_backup(sandbox.operator, path, **options)


async def write_export(deployment, path, tenant="acme", selection=None, **options):
    await deployment.chain(tenant)
    auditor = await deployment.get_client(Auditor, "auditor", tenant)
    path.write_bytes(b"".join([line async for line in auditor.export(selection, **options)]))
    return path


async def restore_to_log(log, path, home, kafka):
    backup = BackupDirectory(path)
    async with Restorer.from_backup(
        backup, backup.verify_files(), home, kafka, log=log, admin=log
    ) as restorer:
        return await restorer.restore_backup(1)


async def reopen_clients(deployment):
    deployment._clients.clear()
    deployment._default_grant = None
    deployment.operator = await deployment._exit_stack.enter_async_context(deployment.create_operator())


async def restore_sandbox(sandbox, path, delay_ms=HOUR_MS):
    """Lose the log and the credential files, and start again from the backup in `path`."""
    await sandbox.crash_replicas()
    shutil.rmtree(sandbox.data_directory / "credentials")
    sandbox.log = MemoryLog(sandbox.log.get_time_ms() + delay_ms)
    summary = await restore_to_log(
        sandbox.log, path, sandbox.data_directory, sandbox.operator.credential.kafka
    )
    await reopen_clients(sandbox)
    await sandbox.start_replica()
    return summary


def take_snapshot(log):
    return {
        topic: [InMemoryPartition(copy(part.records), part.start_offset) for part in partitions]
        for topic, partitions in log.topics.items()
    }


async def recover_sandbox(sandbox, *exports, accept_data_loss=True, **options):
    await sandbox.advance(1)
    kafka, log = sandbox.operator.credential.kafka, sandbox.log
    async with Recoverer.load_or_create(sandbox.data_directory, kafka, log=log, admin=log) as recoverer:
        summary = await recoverer.recover_deployment(exports, accept_data_loss=accept_data_loss, **options)
    sandbox._default_grant = None
    return summary


async def verify_chain(deployment, tenant="acme"):
    await deployment.chain(tenant)
    report = await (await deployment.get_client(Auditor, "auditor", tenant)).verify()
    assert report.ok, report


async def recover_from_snapshot(sandbox, make_lost_calls):
    """Put back a snapshot from before `make_lost_calls`, and recover from an export from after it."""
    await sandbox.advance(1)
    snapshot = take_snapshot(sandbox.log)
    await make_lost_calls()
    export = await write_export(sandbox, sandbox.data_directory / "export")
    await sandbox.stop_replicas()
    sandbox.log.topics = snapshot
    await reopen_clients(sandbox)
    await sandbox.start_replica()
    await recover_sandbox(sandbox, export)
