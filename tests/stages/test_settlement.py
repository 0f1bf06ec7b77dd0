"""The record stays true when an executor is disconnected, and no input blocks another."""

import asyncio
from contextlib import closing, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from gateline import SideEffect, ToolRegistry, VerdictError, tool
from gateline.core.call_envelope import Outcome
from gateline.core.codes import Code
from gateline.core.errors import UnavailableError
from gateline.core.messages import ToolFinished, ToolStarted
from gateline.stages import budget
from gateline.stages.settlement import stage as settlement
from gateline.stream import record_batch
from gateline.stream.crash_marker import CrashMarker
from gateline.stream.delivery import MessageDeliverer
from gateline.stream.log import Partition
from gateline.stream.memory import MemoryLog, MemoryWriter
from gateline.stream.position import read_position
from gateline.stream.processor import Processor
from gateline.stream.stage_input import CatchUp, StageInput
from gateline.stream.state import StateStore
from gateline.testing import Sandbox
from tests.deployment import wait_until
from tests.record_batches import pack_records

POLICY = 'package gateline\n\ndecision := {"effect": "ALLOW"}\n'


@pytest.fixture
def paid_orders():
    return []


@pytest.fixture
async def sandbox(paid_orders):
    @tool(capability="send_payment", side_effect=SideEffect.WRITE, idempotency_key=["order"])
    async def send_payment(order: str) -> str:
        """Pay."""
        paid_orders.append(order)
        return order

    async with Sandbox(ToolRegistry([send_payment]), POLICY, settings={"policy": {"timeout": 60}}) as sandbox:
        yield sandbox


@contextmanager
def disconnect_executor(substring, *, is_committed):
    """Block the executor's first write that contains `substring`, and fail it when the context exits."""
    write_records, is_disconnected, is_reconnected = (
        MemoryWriter.write_records,
        asyncio.Event(),
        asyncio.Event(),
    )

    async def write_or_disconnect(writer, records):
        values = [r[1] for key in records if key.topic == "outcomes.desk" for r in records[key]]
        if is_disconnected.is_set() or not any(substring in value for value in values):
            return await write_records(writer, records)
        if is_committed:
            await write_records(writer, records)
        is_disconnected.set()
        await is_reconnected.wait()
        raise UnavailableError("the connection was lost")

    with patch.object(MemoryWriter, "write_records", write_or_disconnect):
        try:
            yield
        finally:
            is_reconnected.set()


async def resolve_silent_write_as_not_done(sandbox):
    """Return the id of a WRITE that became UNKNOWN because its executor was silent."""
    call_id = (await sandbox.call("send_payment", {"order": "1"}, timeout=0)).id
    await wait_until(lambda: sandbox.read_journal(call_id))
    sandbox.log.advance_clock(120_000)
    approver = await sandbox.approver()
    (request,) = await wait_until(approver.outcomes)
    await approver.resolve(request, done=False)
    return call_id


async def test_a_write_is_not_launched_after_its_start_became_unknown(sandbox, paid_orders):
    with disconnect_executor(b'"started"', is_committed=True):
        await resolve_silent_write_as_not_done(sandbox)
    assert (await sandbox.call("send_payment", {"order": "1"})).ok
    await sandbox.wait_until_idle()
    assert paid_orders == ["1"]


@pytest.mark.parametrize(("delay_ms", "expected_code"), [(1000, None), (25_000, "deadline_passed")])
async def test_a_write_runs_only_if_its_executor_reconnects_soon(
    sandbox, paid_orders, delay_ms, expected_code
):
    with disconnect_executor(b'"started"', is_committed=True):
        pending = await sandbox.call("send_payment", {"order": "1"}, timeout=0)
        await wait_until(lambda: sandbox.read_journal(pending.id))
        sandbox.log.advance_clock(delay_ms)
    assert (await sandbox.wait(pending, timeout=30)).code == expected_code
    assert (await sandbox.call("send_payment", {"order": "1"})).ok
    assert paid_orders == ["1"]


async def test_a_result_that_contradicts_a_resolution_as_not_done_is_journaled(sandbox, paid_orders):
    with disconnect_executor(b'"finished"', is_committed=False):
        call_id = await resolve_silent_write_as_not_done(sandbox)
    await sandbox.wait_until_idle()
    events = [(event["type"], event.get("outcome")) for event in await sandbox.read_journal(call_id)]
    assert (paid_orders, events[-2:]) == (["1"], [("resolved", "not_done"), ("postscript", "done")])


async def test_a_quarantined_message_that_kills_the_process_is_skipped_by_its_successor(sandbox, tmp_path):
    marker_paths, marker_contents = [], {}

    def record_markers_and_raise(message, context):
        """Copy the markers as the death of the process would leave them."""
        if context.processor_context.is_redelivery:
            marker_contents.update({path: path.read_bytes() for path in marker_paths})
        raise KeyError(message.ref)

    async def count_quarantined():
        return (await read_position(sandbox.log, Partition("state.budget"))).quarantined_count

    await sandbox.stop_replicas()
    with patch.object(budget, "handle_event", record_markers_and_raise):
        await sandbox.start_replica(cache=tmp_path)
        marker_paths += tmp_path.rglob("budget.*.batch")
        assert (await sandbox.call("send_payment", {"order": "1"})).ok
        await wait_until(count_quarantined)
        await sandbox.stop_replicas()
        await sandbox.start_replica(cache=tmp_path)
        await sandbox.crash_replicas()
    assert marker_contents
    for path, content in marker_contents.items():
        path.write_bytes(content)
    await sandbox.start_replica(cache=tmp_path)
    assert (await sandbox.call("send_payment", {"order": "1"})).ok
    assert await count_quarantined() == 1
    await sandbox.stop_replicas()
    await sandbox.start_replica(cache=tmp_path)
    assert await count_quarantined() == 0


@pytest.mark.parametrize("limit", ["time", "bytes"])
async def test_a_flooded_input_leaves_a_whole_batch_to_a_later_one(limit):
    log, inputs = MemoryLog(), {}
    for topic, message_count in {"to.settlement": 0, "outcomes.flooded": 1000, "outcomes.other": 100}.items():
        inputs[topic] = stage_input = StageInput(
            log,
            Partition(topic),
            (0, 0),
            sender_sequences=None,
            create_catch_up=lambda: CatchUp(-1, 0),
            on_fetch=lambda: None,
        )
        header = record_batch.BatchHeader(record_batch.BATCH_VERSION, 0)
        stage_input._buffer_records(
            [
                SimpleNamespace(offset=0, timestamp=0, key=key, value=value)
                for key, value, _ in record_batch.pack_messages(b"{}\n" * message_count, header)
            ]
        )

    class ExpensiveProcessor(Processor):
        def decode_message(self, content, context):
            return content

        async def process_batch(self, messages, context):
            nonlocal elapsed_ms
            for _ in messages:
                if context.input_topic == "outcomes.flooded":
                    elapsed_ms += 100 * (limit == "time")
                    context.is_full = limit == "bytes"

    elapsed_ms = 0
    with closing(StateStore(log, Partition("state.settlement"), None)) as state:
        context = SimpleNamespace(state=state, is_full=False)
        deliverer = MessageDeliverer(
            ExpensiveProcessor(), inputs, CrashMarker(None), lambda _: context, lambda: elapsed_ms
        )
        message_counts = (await deliverer.process_inputs()).message_counts
    assert message_counts[inputs["outcomes.other"]] == 100
    assert 0 < message_counts[inputs["outcomes.flooded"]] < 1000


def append_reports(sandbox, reports):
    sandbox.log.append_records(Partition("outcomes.desk"), pack_records(reports))


async def test_a_quarantined_report_retains_only_a_few_reports_about_its_own_call(sandbox):
    async def count_quarantined():
        return (await read_position(sandbox.log, Partition("state.settlement"))).quarantined_count

    with patch.object(settlement, "_convert_result", side_effect=KeyError):
        pending = await sandbox.call("send_payment", {"order": "1"}, timeout=0)
        await wait_until(count_quarantined)
        append_reports(sandbox, [ToolStarted(f"9-{number}", 0) for number in range(300)])
        await sandbox.wait_until_idle()
        assert await count_quarantined() == 1
        (ref,) = [event["ref"] for event in await sandbox.read_journal(pending.id)]
        append_reports(sandbox, [ToolStarted(ref, 0)] * 300)
        await sandbox.wait_until_idle()
        assert await count_quarantined() == 16
    await sandbox.advance("61s")
    assert (await sandbox.wait(pending, timeout=30)).ok
    await sandbox.advance("61s")
    assert await count_quarantined() == 0


async def test_a_silent_write_that_reports_as_running_cannot_be_resolved_as_not_done(sandbox):
    with disconnect_executor(b'"finished"', is_committed=False):
        call_id = (await sandbox.call("send_payment", {"order": "1"}, timeout=0)).id
        (start,) = await wait_until(lambda: sandbox.read_journal(call_id))
        sandbox.log.advance_clock(120_000)
        approver = await sandbox.approver()
        (request,) = await wait_until(approver.outcomes)
        append_reports(
            sandbox, [ToolFinished(start["ref"], Outcome.UNKNOWN, Code.OUTCOME_UNKNOWN, is_running=True)]
        )

        async def is_marked_running():
            return b'"running":true' in (await sandbox.read_records("to.idempotency"))[-1].value

        await wait_until(is_marked_running)
        with pytest.raises(VerdictError, match="still running"):
            await approver.resolve(request, done=False)
