"""What a backup holds, what it does to running calls, and which backups and targets a restore refuses."""

import asyncio
import hashlib
import os
import shutil
import stat
import tracemalloc
from compression import zstd
from datetime import UTC, datetime

import pytest

from gateline import Code, Status
from gateline.agent import Memory, memory_tools
from gateline.auditor import erase, list_erasures
from gateline.core.errors import ConfigError, UnavailableError
from gateline.core.recovery import APPEND_TIME_HEADER, PAUSE_LEASE_MS
from gateline.runtime.backup import drain
from gateline.runtime.backup.archive import BackupDirectory
from gateline.runtime.backup.create import create_backup
from gateline.runtime.backup.restore import Restorer
from gateline.stream.log import Partition
from gateline.stream.memory import MemoryLog
from gateline.stream.topology import load_topology
from gateline.testing import Sandbox
from tests.backup.deployments import (
    back_up_sandbox,
    recover_sandbox,
    reopen_clients,
    restore_sandbox,
    restore_to_log,
    verify_chain,
    write_export,
)
from tests.backup.test_recovery import contains_bytes, pay_invoice
from tests.deployment import ALLOW_ALL, wait_until

MARCH = datetime(2024, 3, 1, tzinfo=UTC)


def count_pause_records(sandbox):
    return sum(record.value is not None for record in sandbox.log.topics["intake"][0].records)


async def test_a_backup_under_load_is_consistent_and_refuses_no_call(sandbox, bank, tmp_path):
    results, is_stopped = [], False

    async def pay_repeatedly(prefix):
        while not is_stopped:
            results.append(await pay_invoice(sandbox, f"{prefix} {len(results)}", 0))

    await pay_invoice(sandbox, "first", 0)
    async with asyncio.TaskGroup() as group:
        for prefix in "abc":
            group.create_task(pay_repeatedly(prefix))
        await wait_until(lambda: len(results) > 10)
        await create_backup(sandbox.operator, tmp_path / "backup")
        is_stopped = True
    assert all(result.ok for result in results)

    await restore_sandbox(sandbox, tmp_path / "backup")
    await recover_sandbox(sandbox)
    await verify_chain(sandbox)
    types = [record["type"] for record in await sandbox.chain()]
    backed_up_count = types.count("started")
    assert 10 < backed_up_count == types.count("finished") < len(bank.run_counts)
    retries = [await pay_invoice(sandbox, invoice, 0) for invoice in list(bank.run_counts)]
    assert sum(retry.replayed for retry in retries) == backed_up_count


async def test_a_backup_is_private_and_omits_erased_content(sandbox, tmp_path):
    await pay_invoice(sandbox, "kept", memo="Ben's address")
    await pay_invoice(sandbox, "erased", memo="Ann's address", context={"subject": "ann"})
    await erase(sandbox.operator, "acme", subject="ann")
    await sandbox.advance("10s")
    await pay_invoice(sandbox, "later")
    previous_umask = os.umask(0)
    try:
        await back_up_sandbox(sandbox, tmp_path / "backup")
    finally:
        os.umask(previous_umask)

    paths = [tmp_path / "backup", *(tmp_path / "backup").rglob("*")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o600, 0o700}
    content = b"".join(zstd.decompress(path.read_bytes()) for path in paths if path.suffix == ".zst")
    assert b"Ben's address" in content
    assert b"Ann's address" not in content


async def test_indexes_and_unfinished_erasures_work_at_the_new_offsets(sandbox, tmp_path):
    for index in range(5):
        await pay_invoice(sandbox, f"{index}", memo=f"address {index}", context={"subject": f"{index}"})
    parked = await pay_invoice(sandbox, "parked", 500, "address of 0", context={"subject": "0"})
    await erase(sandbox.operator, "acme", subject="0")
    await sandbox.advance("2m")
    await back_up_sandbox(sandbox, tmp_path / "backup")
    await restore_sandbox(sandbox, tmp_path / "backup")
    await recover_sandbox(sandbox)

    await erase(sandbox.operator, "acme", subject="4")
    await sandbox.reject(parked)
    for _ in range(2):
        await sandbox.advance("2m")
    assert [status["open_calls"] for status in await list_erasures(sandbox.operator)] == [[], []]
    contents = b"address of 0", b"address 3", b"address 4"
    assert [contains_bytes(sandbox.log, content) for content in contents] == [False, True, False]
    await verify_chain(sandbox)


async def test_facts_keep_their_known_at_and_stay_erased(tmp_path):
    async with Sandbox(memory_tools, ALLOW_ALL, now=MARCH) as sandbox:
        async with Memory.of(await sandbox.gateway()) as memory:
            facts = [await memory.remember("profit was 10", key="profit")]
            for subject in "ann", "ben", "cat":
                await memory.remember(f"profit of {subject}", subject=subject)
            await sandbox.advance("1h")
            facts.append(await memory.remember("profit was 7", key="profit"))
        await erase(sandbox.operator, "acme", subject="ann")
        for name in "ben", "cat":
            await back_up_sandbox(sandbox, tmp_path / name)
            await erase(sandbox.operator, "acme", subject=name)
            export = await write_export(sandbox, tmp_path / "export")
            await restore_sandbox(sandbox, tmp_path / name)
            await recover_sandbox(sandbox, export)
            async with Memory.of(await sandbox.gateway()) as memory:
                facts.append(await memory.remember("profit is unknown", key="profit"))
                restored_facts = [await memory.get("profit", as_of=fact.known_at) for fact in facts]
                assert [fact.to_json() for fact in restored_facts] == [fact.to_json() for fact in facts]
                assert await memory.get("profit", as_of=MARCH.replace(month=1)) is None
        assert not contains_bytes(sandbox.log, b"profit of")


async def test_a_known_at_that_a_harness_writes_is_ignored(tmp_path):
    value = (
        b'{"v":1,"key":"k","text":"backdated","simulated":false,"known_at":"2024-01-01T00:00:00+00:00",'
        b'"subject":null,"valid_from":null,"valid_to":null,"author":null}'
    )
    async with Sandbox(memory_tools, ALLOW_ALL, now=MARCH) as sandbox:
        for key in b"before the restore", b"after the restore":
            await sandbox.advance(1)
            sandbox.log.append_records(Partition("memory.acme"), [(key, value, ())])
            if key.startswith(b"before"):
                await back_up_sandbox(sandbox, tmp_path / "backup")
                await restore_sandbox(sandbox, tmp_path / "backup")
            await sandbox.advance(1)
            async with Memory.of(await sandbox.gateway()) as memory:
                assert await memory.get("k", as_of=MARCH) is None
                assert await memory.get("k", as_of=sandbox.now)


async def test_the_journal_keeps_its_append_times_through_two_restores(sandbox, tmp_path):
    await pay_invoice(sandbox, "first")
    times = [record.timestamp for record in await sandbox.read_records("journal")]
    for name in "ab":
        await back_up_sandbox(sandbox, tmp_path / name)
        await restore_sandbox(sandbox, tmp_path / name)
        await recover_sandbox(sandbox)
    records = (await sandbox.read_records("journal"))[: len(times)]
    assert [int(dict(record.headers)[APPEND_TIME_HEADER]) for record in records] == times


async def test_every_stages_state_is_restored_without_code_for_that_stage(sandbox, tmp_path):
    await sandbox.stop_replicas()
    state_topics = [spec.state_topic for spec in load_topology().get_stage_instances(["desk"]).values()]
    for topic in state_topics:
        position = (await sandbox.read_records(topic))[-1]
        sandbox.log.append_records(
            Partition(topic), [(b"new-kind", b"1", ()), (b"position", position.value, ())]
        )
    await sandbox.start_replica()
    await back_up_sandbox(sandbox, tmp_path / "backup")
    await restore_sandbox(sandbox, tmp_path / "backup")
    for topic in state_topics:
        assert b"new-kind" in [record.key for record in await sandbox.read_records(topic)]


async def test_an_interrupted_backup_resumes_intake_and_leaves_nothing(sandbox, tmp_path):
    await sandbox.stop_replicas()
    await sandbox.start_replica("gates")
    queued = await pay_invoice(sandbox, "queued", timeout=0)
    await sandbox.wait_until_idle()
    with pytest.raises(UnavailableError, match="has not processed"):
        await back_up_sandbox(sandbox, tmp_path / "backup", timeout=0.2)
    assert not (tmp_path / "backup").exists()

    (tmp_path / "volume").mkdir()
    pause_count = count_pause_records(sandbox)
    task = asyncio.create_task(create_backup(sandbox.operator, tmp_path / "volume"))
    await wait_until(lambda: count_pause_records(sandbox) > pause_count)
    task.cancel()
    await asyncio.wait([task])
    assert list((tmp_path / "volume").iterdir()) == []
    assert sandbox.log.topics["intake"][0].records[-1].value is None
    await sandbox.start_replica("executor")
    assert (await sandbox.wait(queued)).ok
    assert (await pay_invoice(sandbox, "next")).ok


async def test_the_pause_of_a_killed_backup_expires(sandbox):
    await pay_invoice(sandbox, "first")
    await drain._write_pause(await sandbox.log.open_writer(), sandbox.log.get_time_ms() + PAUSE_LEASE_MS)
    held = await pay_invoice(sandbox, "held", timeout=0.2)
    assert held.status is Status.PENDING
    sandbox.log.advance_clock(PAUSE_LEASE_MS)
    assert (await sandbox.wait(held)).ok


async def test_a_truncated_or_edited_backup_is_refused(sandbox, tmp_path):
    await pay_invoice(sandbox, "first")
    summary = await back_up_sandbox(sandbox, original := tmp_path / "backup")
    assert BackupDirectory(original).verify_files(summary.digest).time == summary.time
    keys_name, checksums = "topics/state.idempotency.0.zst", (original / "SHA256SUMS").read_bytes()
    keys = (original / keys_name).read_bytes()
    other_checksums = b"".join(line for line in checksums.splitlines(True) if keys_name.encode() not in line)
    manifest = (original / "manifest.json").read_bytes()
    later_manifest = manifest.replace(b'"backup_format":1', b'"backup_format":2')
    digests = [hashlib.sha256(content).hexdigest().encode() for content in (manifest, later_manifest)]
    cases = [
        ({keys_name: keys[:-1]}, "does not match"),
        ({keys_name: keys[:20] + b"x" + keys[20:]}, "does not match"),
        ({keys_name: None}, "is missing"),
        ({keys_name: None, "SHA256SUMS": other_checksums}, "is missing"),
        ({"topics/added.0.zst": keys}, "does not match"),
        ({"credentials/operator.json": b"{}"}, "does not match"),
        ({"SHA256SUMS": checksums[: len(checksums) // 2]}, "is damaged"),
        ({"SHA256SUMS": None}, "not a complete backup"),
        ({"manifest.json": later_manifest, "SHA256SUMS": checksums.replace(*digests)}, "later version"),
    ]
    for index, (files, message) in enumerate(cases):
        edited = shutil.copytree(original, tmp_path / f"{index}")
        for name, content in files.items():
            (edited / name).write_bytes(content) if content else (edited / name).unlink()
        with pytest.raises(ConfigError, match=message):
            BackupDirectory(edited).verify_files()
    with pytest.raises(ConfigError, match=f"not {summary.digest}"):
        BackupDirectory(edited).verify_files(summary.digest)


def test_a_missing_directory_is_not_reported_as_an_incomplete_backup(tmp_path):
    with pytest.raises(ConfigError, match="monday is not a directory"):
        BackupDirectory(tmp_path / "monday").verify_files()


async def test_nothing_is_written_over_a_deployment_or_an_earlier_backup(sandbox, tmp_path):
    await back_up_sandbox(sandbox, tmp_path / "backup")
    with pytest.raises(ConfigError, match="is not empty"):
        await back_up_sandbox(sandbox, tmp_path / "backup")
    with pytest.raises(ConfigError, match="nothing was restored"):
        await restore_to_log(sandbox.log, tmp_path / "backup", tmp_path, sandbox.operator.credential.kafka)
    assert (await pay_invoice(sandbox, "next")).ok
    await restore_sandbox(sandbox, tmp_path / "backup")
    with pytest.raises(ConfigError, match="not recovered"):
        await back_up_sandbox(sandbox, tmp_path / "second")


async def test_an_interrupted_restore_cannot_be_recovered_and_can_be_repeated(sandbox, tmp_path, monkeypatch):
    await pay_invoice(sandbox, "first")
    await back_up_sandbox(sandbox, tmp_path / "backup")
    original_harness = sandbox.load_credential("harness")
    await sandbox.operator.issue_credential("harness", "acme")
    await sandbox.crash_replicas()
    sandbox.log = MemoryLog(sandbox.log.get_time_ms())
    arguments = sandbox.log, tmp_path / "backup", sandbox.data_directory, sandbox.operator.credential.kafka

    async def fail_restore(*_):
        raise UnavailableError("the broker stopped")

    with monkeypatch.context() as patch, pytest.raises(UnavailableError):
        patch.setattr(Restorer, "_restore_credentials", fail_restore)
        await restore_to_log(*arguments)
    with pytest.raises(ConfigError, match="was interrupted"):
        await recover_sandbox(sandbox)
    (warning,) = (await restore_to_log(*arguments)).warnings
    assert "harness.json was not the backup's" in warning
    assert sandbox.load_credential("harness").id == original_harness.id

    await reopen_clients(sandbox)
    await sandbox.start_replica()
    assert (await pay_invoice(sandbox, "first")).code is Code.RECOVERY_REQUIRED
    await recover_sandbox(sandbox)
    assert (await pay_invoice(sandbox, "first")).replayed
    await verify_chain(sandbox)


async def test_memory_use_does_not_grow_with_the_log(sandbox, tmp_path):
    record_count, value = 10_000, os.urandom(4096)
    records = [(b"%d" % index, value, ()) for index in range(record_count)]
    sandbox.log.append_records(Partition("payloads.globex"), records)
    await sandbox.advance(1)
    await sandbox.stop_replicas()
    restored_counts = []

    class DiscardingLog(MemoryLog):
        def append_records(self, partition, records, transaction=None):
            if partition.topic == "payloads.globex":
                restored_counts.append(len(records))
                records = []
            return super().append_records(partition, records, transaction)

    tracemalloc.start()
    try:
        await create_backup(sandbox.operator, tmp_path / "backup")
        await restore_to_log(
            DiscardingLog(), tmp_path / "backup", tmp_path, sandbox.operator.credential.kafka
        )
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(restored_counts) >= record_count
    assert peak_bytes < record_count * len(value) / 3
