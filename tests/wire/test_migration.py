"""A deployment of each stored format, killed with a call at every point, finishes each call exactly once."""

import asyncio
import json
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from gateline import Auditor
from gateline.client.operator import migration
from gateline.core.call_envelope import ToolCall
from gateline.core.errors import ConfigError, UnavailableError
from gateline.core.messages import ApprovalMessage, GateMessage
from gateline.stream.log import Partition
from gateline.stream.memory import MemoryWriter
from tests.deployment import wait_until
from tests.wire import snapshot
from tests.wire.restored_sandbox import RestoredSandbox

WAITING_CALLS = [
    *(f"at-{stage}" for stage in (*snapshot.GATES, "executor")),
    *("queued-1", "queued-2", "approved", "verdict-verified", "verdict-unread"),
]


def read_json_lines(format_version, name):
    text = (Path(__file__).with_name(f"format{format_version}") / name).read_text()
    return [json.loads(line) for line in text.splitlines()]


def restore_sandbox(format_version, sandbox_type=RestoredSandbox):
    metadata, *records = read_json_lines(format_version, "killed.jsonl")
    toolsets = snapshot.create_toolsets(ledger := [])
    sandbox = sandbox_type(metadata, records, toolsets, snapshot.RULES, settings=snapshot.SETTINGS)
    sandbox.ledger = ledger
    snapshot.remove_toolset(sandbox)
    return sandbox


class UnmigratedSandbox(RestoredSandbox):
    """Neither applies nor starts its stages on entry."""

    async def __aenter__(self):
        self.log = self.create_memory_log()
        self.operator = await self._exit_stack.enter_async_context(self.create_operator())
        return self


async def wait_for_open_calls(sandbox):
    await wait_until(lambda: has_finished_event(sandbox, "removed-running"))
    for name in (*WAITING_CALLS, "removed-queued", "removed-unread"):
        await sandbox.wait_for_result(name)
    await sandbox.wait_until_idle()


async def list_event_types(sandbox, name):
    return [event["type"] for event in await sandbox.read_journal(sandbox.metadata["calls"][name])]


async def has_finished_event(sandbox, name):
    return "finished" in await list_event_types(sandbox, name)


@pytest.fixture(scope="module", params=[1, 2, 3, 4, 5], ids="format {}".format)
async def sandbox(request):
    async with restore_sandbox(request.param) as sandbox:
        await wait_for_open_calls(sandbox)
        yield sandbox


async def test_each_waiting_call_runs_once_and_no_started_write_runs_again(sandbox):
    for name in WAITING_CALLS:
        assert (await sandbox.wait_for_result(name)).output.unwrap_untrusted() == name
        assert (await list_event_types(sandbox, name))[-2:] == ["started", "finished"]
    assert Counter(sandbox.ledger) == Counter([*WAITING_CALLS, "read-running", "retry-running-1"])


@pytest.mark.parametrize("name", ["running", "unknown-running", "removed-running"])
async def test_an_interrupted_write_is_unknown_and_can_be_resolved(sandbox, name):
    result = await sandbox.wait_for_result(name)
    assert result.status == "UNKNOWN"
    await (await sandbox.approver()).resolve(result.approval_id, done=False)
    late_events = ["late"] if name == "unknown-running" else []  # It says that the tool no longer runs.
    assert await list_event_types(sandbox, name) == ["started", "finished", *late_events, "resolved"]


@pytest.mark.parametrize(
    ("name", "expected_code"),
    [("read-running", None), ("retry-running-1", None), ("retry-running-2", "tool_failed")],
)
async def test_an_interrupted_read_keeps_its_attempt_count(sandbox, name, expected_code):
    assert (await sandbox.wait_for_result(name)).code == expected_code
    events = await sandbox.read_journal(sandbox.metadata["calls"][name])
    expected_events = [("started", 1), ("started", 2), ("finished", None)]
    assert [(event["type"], event.get("attempt")) for event in events] == expected_events


@pytest.mark.parametrize("name", ["removed-queued", "removed-unread"])
async def test_a_waiting_call_of_a_removed_toolset_is_refused(sandbox, name):
    assert (await sandbox.wait_for_result(name)).code == "tool_changed"
    assert await list_event_types(sandbox, name) == ["refused"]


async def test_a_withdrawal_and_a_resolution_in_flight_take_effect(sandbox):
    assert (await sandbox.wait_for_result("withdrawn")).code == "withdrawn"
    assert await list_event_types(sandbox, "unknown-resolved") == ["started", "finished", "resolved"]
    assert [request.arguments["name"] for request in await (await sandbox.approver()).pending()] == ["parked"]


async def test_no_open_call_remains_and_the_chain_verifies(sandbox):
    for topic in [topic for topic in sandbox.log.topics if topic.startswith(("state.exec", "state.settl"))]:
        entries = {record.key: record.value for record in await sandbox.read_records(topic)}
        assert [key for key, value in entries.items() if value] == [b"position"], topic
    assert not await sandbox.read_records("dead-letters")
    await sandbox.chain()
    report = await (await sandbox.get_client(Auditor, "auditor")).verify()
    assert report.ok, report


async def test_a_second_apply_migrates_nothing(sandbox):
    assert await sandbox.apply_config() == []


async def test_workers_wait_for_the_migration_and_an_aborted_one_is_repeated_once(monkeypatch):
    async with restore_sandbox(1, UnmigratedSandbox) as sandbox:
        end_offsets = {topic: len(log.records) for topic, (log,) in sandbox.log.topics.items()}
        start_task = asyncio.create_task(sandbox.start_replica("policy", "executor"))
        await asyncio.sleep(0.1)
        assert {topic: len(log.records) for topic, (log,) in sandbox.log.topics.items()} == end_offsets
        aborted_writers = []

        async def abort_first_migration(writer, phase):
            if phase == "commit" and not aborted_writers and sandbox.log.topics["to.settlement"][0].records:
                aborted_writers.append(writer)
                raise UnavailableError("injected failure")

        monkeypatch.setattr(MemoryWriter, "on_write_phase", abort_first_migration)
        assert "stored format: migrated to 5, with 11 open calls" in await sandbox.apply_config()
        await start_task
        await sandbox.start_replica("gates")
        await wait_for_open_calls(sandbox)
        assert aborted_writers
        assert Counter(sandbox.ledger) == Counter([*WAITING_CALLS, "read-running", "retry-running-1"])


@pytest.mark.parametrize("commit_count", [1, 4, 7, 9, 12])
async def test_an_interrupted_migration_resumes_after_its_last_transaction(monkeypatch, commit_count):
    monkeypatch.setattr(migration, "MAX_TRANSACTION_BYTES", 1)
    write_records, batches = MemoryWriter.write_records, []

    async def write_until_interrupted(writer, records):
        if any(key == b"migration" and value for batch in records.values() for key, value, _ in batch):
            if len(batches) == commit_count:
                raise InterruptedError
            batches.append(records)
        return await write_records(writer, records)

    async with restore_sandbox(1, UnmigratedSandbox) as sandbox:
        with monkeypatch.context() as patch:
            patch.setattr(MemoryWriter, "write_records", write_until_interrupted)
            with pytest.raises(InterruptedError):
                await sandbox.apply_config()
        assert (await sandbox.operator.read_control()).stored_format == 0
        assert "with 11 open calls" in " ".join(await sandbox.apply_config())
        dispatches = [
            line
            for record in await sandbox.read_records("to.settlement")
            for line in record.value.splitlines()[1:]
        ]
        assert len(dispatches) == len(set(dispatches))
        await sandbox.start_replica()
        await wait_for_open_calls(sandbox)
        assert Counter(sandbox.ledger) == Counter([*WAITING_CALLS, "read-running", "retry-running-1"])
        payments = [name for name in sandbox.ledger if name in ("queued-1", "queued-2", "at-executor")]
        assert payments == ["queued-1", "queued-2", "at-executor"]


async def test_an_operator_changes_nothing_but_apply_before_the_migration():
    async with restore_sandbox(1, UnmigratedSandbox) as sandbox:
        for action in sandbox.operator.suspend_tenant("acme"), sandbox.operator.issue_grant("acme", "bot"):
            with pytest.raises(ConfigError, match="use the version that its workers run"):
                await action
        assert len(sandbox.log.topics["control"][0].records) == sandbox.metadata["ends"]["control"]


async def test_a_running_worker_and_an_operator_stop_at_a_later_format():
    async with restore_sandbox(4) as sandbox:
        await wait_for_open_calls(sandbox)
        grant, (replica,) = await sandbox.grant(), sandbox.replicas
        sandbox.log.append_records(Partition("control"), [(b"versions/format", b"99", ())])
        with pytest.raises(ConfigError, match="stored format 99"):
            await sandbox.operator.revoke_grant(grant, tenant="acme")
        await sandbox.call("anything", grant=grant, timeout=0)
        await wait_until(lambda: any(task.done() for task in replica.pipeline.runners.values()))
        sandbox.replicas = []
        with pytest.raises(ConfigError, match="stored format 99"):
            await replica.stop_stages()


async def test_apply_changes_nothing_while_a_worker_of_an_earlier_version_runs(monkeypatch):
    class IdleListener:
        async def assign_partitions(self, partitions, membership): ...
        async def revoke_partitions(self): ...

    monkeypatch.setattr(migration, "GROUP_EXIT_TIMEOUT", 0)
    async with restore_sandbox(1, UnmigratedSandbox) as sandbox:
        member_task = asyncio.create_task(
            sandbox.log.join_group(
                "executor.removed", "execute.removed", IdleListener(), instance_id=None, revoke_timeout=1
            )
        )
        await asyncio.sleep(0)
        with pytest.raises(ConfigError, match=r"earlier version are running \(executor.removed\)"):
            await sandbox.apply_config()
        assert {topic: len(log.records) for topic, (log,) in sandbox.log.topics.items()} == (
            sandbox.metadata["ends"]
        )
        member_task.cancel()


async def test_a_partly_processed_record_batch_is_migrated_from_its_first_unprocessed_call():
    async with restore_sandbox(1, UnmigratedSandbox) as sandbox:
        # Prepend a call that the executor has processed to the unread record, and count it in `skip`.
        (record,) = await sandbox.read_records("execute.payments")
        header, call = record.value.splitlines(keepends=True)
        record.value = header + call.replace(b'"ref":"0-', b'"ref":"0-99') + call
        position = json.loads((await sandbox.read_records("state.executor.payments"))[-1].value)
        position_record = b"position", json.dumps(position | {"skip": 1}).encode(), ()
        sandbox.log.append_records(Partition("state.executor.payments"), [position_record])
        await sandbox.apply_config()
        await sandbox.start_replica()
        await wait_for_open_calls(sandbox)
        payments = [name for name in sandbox.ledger if name in ("queued-1", "queued-2", "at-executor")]
        assert payments == ["queued-1", "queued-2", "at-executor"]


async def test_apply_and_workers_refuse_a_later_format():
    async with restore_sandbox(3, UnmigratedSandbox) as sandbox:
        sandbox.log.append_records(Partition("control"), [(b"versions/format", b"99", ())])
        with pytest.raises(ConfigError, match="stored format 99"):
            await sandbox.apply_config()
        with pytest.raises(ConfigError, match="stored format 99"):
            await sandbox.start_replica("budget")
        sandbox.replicas = []


@pytest.mark.parametrize("format_version", [1, 2])
def test_every_kind_of_stored_message_decodes(format_version):
    """`messages.jsonl` covers every field of every kind of message that the version's wire tests wrote."""
    for sample in read_json_lines(format_version, "messages.jsonl"):
        topic, message = sample["topic"], sample["message"]
        message_type = {"to.approval": ApprovalMessage, "execute.desk": ToolCall}.get(topic, GateMessage)
        decoded = msgspec.json.decode(json.dumps(message), type=message_type)
        assert decoded.__struct_config__.tag == message["kind"]
