import asyncio
import itertools

import pytest

from gateline import CALLER, ConfigError, NotFoundError, SideEffect, ToolFailed, ToolRegistry, tool
from gateline.auditor import auditor as auditor_module
from gateline.auditor import erase, list_erasures
from gateline.auditor import erasure as erasure_module
from gateline.stages.erasure import selector_index
from gateline.stream import index
from gateline.stream.log import Partition
from gateline.stream.memory import MemoryTransaction, MemoryWriter
from gateline.stream.topology import load_topology
from gateline.testing import Sandbox
from gateline.tools import RegistryToolset
from gateline.tools.errors import ToolDefinitionError
from tests.auditor.bank import build_payment, connect_auditor, export_lines, verify_lines
from tests.deployment import wait_until

SECRET = "Ada Lovelace"
COMPACTED_KINDS = ("state", "payloads", "approvals", "results", "runs", "memory")
ALLOW_ALL = 'package gateline\ndecision := {"effect": "ALLOW"}\n'
SUBJECT_CONTEXT = {"subject": "customer-7"}


async def find_topics_with_secret(sandbox):
    """The compacted topics that would still hold the secret after compaction."""
    await sandbox.wait_until_idle()
    compacted_topics = [topic for topic in sandbox.log.topics if topic.split(".")[0] in COMPACTED_KINDS]
    latest = {
        topic: {r.key: r.value or b"" for r in await sandbox.read_records(topic)}
        for topic in compacted_topics
    }
    return {topic for topic, values in latest.items() if SECRET.encode() in b"".join(values.values())}


@pytest.mark.parametrize("by", ["subject", "original", "retry"])
async def test_a_call_is_erased_with_its_retries_and_never_runs_twice(sandbox, bank, tmp_path, by):
    arguments = build_payment("A", 500, SECRET)
    original = await sandbox.call("pay", arguments, context=SUBJECT_CONTEXT, rationale=SECRET)
    await sandbox.call("pay", arguments)
    await sandbox.approve(original, "alice")
    await (await sandbox.approver("bob")).approve(original.id, f"I rang {SECRET}")
    await sandbox.wait_until_idle()
    retry = await sandbox.call("pay", arguments)
    other = await sandbox.call("pay", build_payment("B", memo="Grace"), context={"subject": "customer-77"})
    assert await find_topics_with_secret(sandbox) == {"payloads.acme", "results.acme", "state.idempotency"}

    target = {"subject": SUBJECT_CONTEXT, "original": {"calls": original.id}, "retry": {"calls": [retry.id]}}[
        by
    ]
    erasure = await erase(sandbox.operator, "acme", **target)

    assert len(erasure["calls"]) == 3 and other.id not in erasure["calls"] and erasure["in_chain"]
    assert await find_topics_with_secret(sandbox) == set()
    auditor = await connect_auditor(sandbox)
    for export_format in "csv", "jsonl":
        lines = await export_lines(auditor, format=export_format, payloads=True)
        assert b"Lovelace" not in b"".join(lines) and b"Grace" in b"".join(lines)
    assert b"customer-7" not in b"".join(await export_lines(auditor))
    for report in await auditor.verify(operator=sandbox.operator), verify_lines(lines, tmp_path):
        assert report.ok and report.erased_payloads == erasure["removed"]["payloads.acme"]
    history = await auditor.show(original.id)
    assert {text for event in history["events"] for text in event["content"].values()} == {"erased"}
    for result in original, retry:
        fetched = await sandbox.wait(result)
        assert (fetched.status, fetched.output) == ("OK", None)
    assert (await sandbox.wait(other)).output.unwrap_untrusted()["memo"] == "Grace"
    repeated = await sandbox.call("pay", arguments)
    assert (repeated.status, repeated.replayed, bank.run_counts["A"]) == ("OK", True, 1)
    assert repeated.output is None or repeated.output.unwrap_untrusted() is None


async def test_the_retry_of_a_rejected_call_is_erased_with_it(sandbox):
    parked = await sandbox.call("pay", build_payment("A", 500, SECRET))
    await sandbox.reject(parked)
    await sandbox.wait_until_idle()
    assert (await sandbox.call("pay", build_payment("A", 500, SECRET))).replayed
    await erase(sandbox.operator, "acme", calls=parked.id)
    assert await find_topics_with_secret(sandbox) == set()


async def get_status(sandbox):
    return (await list_erasures(sandbox.operator, "acme"))[-1]


async def wait_for_call_count(sandbox, call_count):
    """Wait until the erasure has `call_count` calls, and waits only for the brokers."""

    async def is_erased():
        await sandbox.advance(1)
        status = await get_status(sandbox)
        return status["due"] and status["call_count"] == call_count

    await wait_until(is_erased)


async def test_calls_that_are_parked_running_or_unknown_are_erased_when_they_end(sandbox, bank):
    ended = await sandbox.call("look_up", {"query": SECRET}, context=SUBJECT_CONTEXT)
    parked = await sandbox.call("pay", build_payment("A", 500, SECRET), context=SUBJECT_CONTEXT)
    unknown = await sandbox.call("pay", build_payment("B", memo="fail"), context=SUBJECT_CONTEXT)
    running = asyncio.create_task(
        sandbox.call("pay", build_payment("C", memo="hang"), context=SUBJECT_CONTEXT)
    )

    async def has_four_started_or_parked():
        return sum(event["type"] in ("started", "parked") for event in await sandbox.read_journal()) == 4

    await wait_until(has_four_started_or_parked)
    erasure = await erase(sandbox.operator, "acme", **SUBJECT_CONTEXT)
    bank.unblock_event.set()
    assert erasure["calls"] == [ended.id] and erasure["due"] is None
    assert set(erasure["open_calls"]) == {parked.id, unknown.id, (await running).id}
    assert (await (await sandbox.approver()).show(parked.id)).arguments["memo"] == SECRET
    later = await sandbox.call("look_up", {"query": "later"}, context=SUBJECT_CONTEXT)
    await sandbox.reject(parked, note=SECRET)
    await (await sandbox.approver()).resolve(unknown.id, done=True, note=SECRET)
    await wait_for_call_count(sandbox, 4)
    assert await find_topics_with_secret(sandbox) == set()
    auditor = await connect_auditor(sandbox)
    assert (await auditor.verify()).ok and not (await auditor.show(later.id))["erased"]


async def test_a_call_that_was_queued_without_a_record_is_erased_when_it_ends(sandbox):
    await sandbox.call("look_up", context=SUBJECT_CONTEXT)
    await sandbox.stop_replicas()
    await sandbox.start_replica("gates")
    await sandbox.call("look_up", {"query": SECRET}, context=SUBJECT_CONTEXT, timeout=0.1)
    assert len((await erase(sandbox.operator, "acme", **SUBJECT_CONTEXT))["calls"]) == 1

    async def is_waiting_for_executor():
        return "executor.desk has not processed" in (await get_status(sandbox))["pending"]

    await wait_until(is_waiting_for_executor)
    await sandbox.start_replica("executor")
    await wait_for_call_count(sandbox, 2)
    assert await find_topics_with_secret(sandbox) == set()


@pytest.mark.parametrize("write_count", range(1, 6))
async def test_an_erasure_is_completed_after_a_crash_at_any_of_its_commits(sandbox, monkeypatch, write_count):
    await sandbox.call("pay", build_payment("A", memo=SECRET), context=SUBJECT_CONTEXT)
    await sandbox.wait_until_idle()
    write_records, commits, has_crashed = MemoryWriter.write_records, itertools.count(1), asyncio.Event()

    async def hang_before_commit(writer, records):
        if Partition("state.erasure") in records and next(commits) == write_count:
            writer.open_transaction = MemoryTransaction()
            for partition, outgoing in records.items():
                writer.log.append_records(partition, outgoing, writer.open_transaction)
            has_crashed.set()
            await asyncio.Future()
        return await write_records(writer, records)

    monkeypatch.setattr(MemoryWriter, "write_records", hang_before_commit)
    command = asyncio.create_task(erase(sandbox.operator, "acme", **SUBJECT_CONTEXT))
    await has_crashed.wait()
    command.cancel()
    await sandbox.crash_replicas()
    await sandbox.start_replica()
    await wait_for_call_count(sandbox, 1)
    assert await find_topics_with_secret(sandbox) == set()
    assert [record["type"] for record in await sandbox.chain()].count("erased") == 1
    assert (await (await connect_auditor(sandbox)).verify()).ok


async def test_an_erasure_is_pending_while_its_stage_is_stopped(sandbox, monkeypatch):
    monkeypatch.setattr(erasure_module, "RECORD_TIMEOUT", 0.05)
    await sandbox.call("look_up", context=SUBJECT_CONTEXT)
    await sandbox.stop_replicas()
    erasure = await erase(sandbox.operator, "acme", **SUBJECT_CONTEXT)
    assert not erasure["is_recorded"] and "has not started" in (await get_status(sandbox))["pending"]


async def test_an_erasure_is_not_reported_complete_while_a_topic_has_not_been_compacted(sandbox):
    await sandbox.call("look_up", context=SUBJECT_CONTEXT)
    await erase(sandbox.operator, "acme", **SUBJECT_CONTEXT)
    await wait_for_call_count(sandbox, 1)
    for _ in range(12):
        await sandbox.advance("4h")
    status = await get_status(sandbox)
    assert status["completed"] is None and "have not compacted" in status["pending"]
    assert not await sandbox.read_records("proposals")


@pytest.mark.parametrize("target", [{"on_behalf_of": "DORA"}, {"session": "chat-1"}])
async def test_calls_are_erased_by_person_and_by_session(sandbox, target):
    grant = await sandbox.grant(on_behalf_of="dora", session="chat-1")
    erased = await sandbox.call("look_up", {"query": SECRET}, grant=grant)
    await sandbox.call("look_up", grant=await sandbox.grant(on_behalf_of="doris", session="chat-10"))
    erasure = await erase(sandbox.operator, "acme", **target)
    assert erasure["calls"] == [erased.id]
    export = b"".join(await export_lines(await connect_auditor(sandbox), payloads=True))
    assert (b"dora" in export) == ("session" in target) and b"doris" in export
    assert await find_topics_with_secret(sandbox) == set()
    assert (await (await connect_auditor(sandbox)).verify()).ok


def build_order_registry(**options):
    @tool(capability="read", side_effect=SideEffect.READ, resource_loader=load_order, **options)
    def get_order(customer_id: int) -> str:
        """Return an order."""
        return SECRET if customer_id == 7 else "other"

    return ToolRegistry([get_order])


def load_order(customer_id):
    return {"owner": {"id": customer_id}}


@pytest.mark.parametrize("subject", ["customer_id", "resource.owner.id"])
@pytest.mark.parametrize("is_declared_later", [False, True])
async def test_calls_are_erased_by_their_tools_subject(subject, is_declared_later):
    registry = build_order_registry(subject=None if is_declared_later else subject)
    async with Sandbox(registry, ALLOW_ALL) as sandbox:
        erased = await sandbox.call("get_order", {"customer_id": 7})
        await sandbox.call("get_order", {"customer_id": 77})
        await sandbox.advance("2m")
        sandbox.toolsets = dict.fromkeys(
            sandbox.toolsets, RegistryToolset(build_order_registry(subject=subject))
        )
        await sandbox.apply_config()
        assert (await erase(sandbox.operator, "acme", subject="7"))["calls"] == [erased.id]
        assert await find_topics_with_secret(sandbox) == set()


@pytest.mark.parametrize(
    "options", [{"subject": "customer"}, {"subject": "resource."}, {"retention": "soon"}]
)
def test_an_invalid_subject_or_retention_is_a_definition_error(options):
    with pytest.raises(ToolDefinitionError, match=next(iter(options))):
        build_order_registry(**options)


async def test_a_repetition_that_quotes_an_erased_error_is_erased_when_it_ends():
    @tool(capability="pay", side_effect=SideEffect.WRITE, idempotency_key=CALLER)
    def pay_order() -> str:
        """Pay, and fail."""
        raise ToolFailed(SECRET)

    async with Sandbox(ToolRegistry([pay_order]), ALLOW_ALL) as sandbox:
        failed = await sandbox.call("pay_order", idempotency_key="a", deduplicate=True)
        await (await sandbox.gateway()).acknowledge(failed)
        repeated = await sandbox.call("pay_order", idempotency_key="b", deduplicate=True)
        assert "approvals.acme" in await find_topics_with_secret(sandbox)
        assert (await erase(sandbox.operator, "acme", calls=failed.id))["open_calls"] == [repeated.id]
        await sandbox.reject(repeated)
        await wait_for_call_count(sandbox, 2)
        assert await find_topics_with_secret(sandbox) == set()


async def test_an_erasure_reads_only_the_blocks_that_have_its_subject(sandbox, monkeypatch):
    monkeypatch.setattr(selector_index, "BLOCK_SIZE", 10)
    monkeypatch.setattr(index, "ZONE_SIZE", 10)
    results = [await sandbox.call("look_up", context={"subject": f"customer-{n}"}) for n in range(60)]
    await sandbox.advance("2m")
    await sandbox.advance("2m")
    read_range, read_offsets = selector_index.read_range, []

    def record_range(log, partition, start, end):
        if partition.topic == "payloads.acme":
            read_offsets.extend(range(start, end))
        return read_range(log, partition, start, end)

    monkeypatch.setattr(selector_index, "read_range", record_range)
    assert (await erase(sandbox.operator, "acme", **SUBJECT_CONTEXT))["calls"] == [results[7].id]
    assert len(set(read_offsets)) < 20


@pytest.mark.parametrize("scope", ["tenant", "tool"])
async def test_content_is_erased_when_its_retention_has_passed(scope):
    registry = build_order_registry(retention="30d" if scope == "tool" else "365d")
    tenants = {"acme": {"retention": "30d"} if scope == "tenant" else {}}
    async with Sandbox(registry, ALLOW_ALL, settings={"tenants": tenants}) as sandbox:
        await sandbox.call("get_order", {"customer_id": 7})
        await sandbox.advance("29d")
        recent = await sandbox.call("get_order", {"customer_id": 8})
        await sandbox.advance("2m")
        assert "payloads.acme" in await find_topics_with_secret(sandbox)
        await sandbox.advance("1d")
        assert await find_topics_with_secret(sandbox) == set()
        auditor = await connect_auditor(sandbox)
        assert (await auditor.verify()).ok and not (await auditor.show(recent.id))["erased"]
        assert [record["by"] for record in await sandbox.chain() if record["type"] == "erased"] == [
            "retention"
        ]


async def test_a_persons_name_expires_once_the_retention_has_passed_since_their_grant_ended():
    settings = {"tenants": {"acme": {"retention": "30d"}}}
    async with Sandbox(build_order_registry(), ALLOW_ALL, settings=settings) as sandbox:
        for name, ttl in ("Lovelace", "10d"), ("Hopper", "20d"):
            grant = await sandbox.grant(on_behalf_of=name, ttl=ttl)
            await sandbox.call("get_order", {"customer_id": 8}, grant=grant)
        for duration, expected in ("39d", {"Lovelace", "Hopper"}), ("2d", {"Hopper"}), ("10d", set()):
            await sandbox.advance(duration)
            auditor = await connect_auditor(sandbox)
            export = b"".join(await export_lines(auditor, payloads=True)).decode()
            assert {name for name in ("Lovelace", "Hopper") if name in export} == expected
            assert (await auditor.verify()).ok


async def test_one_tenants_missing_topic_does_not_stop_anothers_retention():
    tenants = {"acme": {"retention": "1d"}, "globex": {"retention": "1d"}}
    async with Sandbox(build_order_registry(), ALLOW_ALL, settings={"tenants": tenants}) as sandbox:
        await sandbox.call("get_order", {"customer_id": 7})
        del sandbox.log.topics["memory.globex"]
        await sandbox.advance("25h")
        assert await find_topics_with_secret(sandbox) == set()


async def test_no_stage_keeps_the_request_of_a_call_whose_executor_never_reports(sandbox, bank):
    await sandbox.stop_replicas()
    await sandbox.start_replica("gates")
    executor = await sandbox.start_replica("executor")
    call = await sandbox.call("pay", build_payment(SECRET, memo="hang"), context=SUBJECT_CONTEXT, timeout=0.1)
    await wait_until(lambda: bank.run_counts[SECRET])
    await executor.crash_stages()
    sandbox.replicas.remove(executor)
    await sandbox.advance("5m")
    approver = await sandbox.approver()
    await wait_until(approver.outcomes)
    await approver.resolve(call.id, done=True)
    await erase(sandbox.operator, "acme", **SUBJECT_CONTEXT)
    await sandbox.advance("2m")
    assert await find_topics_with_secret(sandbox) == set()


@pytest.mark.parametrize("erased_first", [False, True])
async def test_late_result_after_manual_resolution_is_erased_too(erased_first):
    released = asyncio.Event()

    @tool(capability="pay", side_effect=SideEffect.WRITE, idempotency_key=["order"], timeout=0.05)
    def pay_order(order: str) -> str:
        """Pay, too slowly."""
        asyncio.run_coroutine_threadsafe(released.wait(), loop).result()
        return SECRET

    async def has_ended():
        return "postscript" in [event["type"] for event in await sandbox.read_journal()]

    loop = asyncio.get_running_loop()
    async with Sandbox(ToolRegistry([pay_order]), ALLOW_ALL) as sandbox:
        unknown = await sandbox.call("pay_order", {"order": "A"}, context=SUBJECT_CONTEXT)
        await (await sandbox.approver()).resolve(unknown.id, done=True)
        if erased_first:
            await erase(sandbox.operator, "acme", **SUBJECT_CONTEXT)
        released.set()
        await wait_until(has_ended)
        if not erased_first:
            assert await find_topics_with_secret(sandbox) == {"payloads.acme"}
            await erase(sandbox.operator, "acme", **SUBJECT_CONTEXT)
        assert await find_topics_with_secret(sandbox) == set()
        assert (await (await connect_auditor(sandbox)).verify()).ok


async def test_run_and_memory_records_are_erased_by_their_headers(sandbox):
    call = await sandbox.call("look_up", context=SUBJECT_CONTEXT)
    subject, call_header = ("gateline-subject", b"customer-7"), ("gateline-call", call.id.encode())
    sandbox.log.append_records(
        Partition("runs.acme"), [(b"a", b"1", [("gateline-call", b"x"), call_header]), (b"b", b"2", [])]
    )
    sandbox.log.append_records(
        Partition("memory.acme"),
        [(b"c", b"3", [subject]), (b"reused", b"4", [subject]), (b"reused", b"5", [])],
    )
    await erase(sandbox.operator, "acme", **SUBJECT_CONTEXT)
    records = await sandbox.read_records("runs.acme") + await sandbox.read_records("memory.acme")
    assert [record.key for record in records if record.value is None] == [b"a", b"c"]


async def test_a_fact_that_is_written_after_an_erasure_is_kept(sandbox):
    memory, headers = Partition("memory.acme"), [("gateline-subject", b"customer-7")]
    sandbox.log.append_records(memory, [(b"earlier", b"1", headers)])
    await erase(sandbox.operator, "acme", **SUBJECT_CONTEXT)
    sandbox.log.append_records(memory, [(b"later", b"2", headers)])
    await wait_for_call_count(sandbox, 0)
    await sandbox.advance("2m")
    records = await sandbox.read_records("memory.acme")
    assert [record.key for record in records if record.value is None] == [b"earlier"]


async def test_a_mistyped_or_foreign_target_is_an_error(sandbox):
    call = await sandbox.call("look_up", context=SUBJECT_CONTEXT)
    for tenant, target in (
        ("globex", {"calls": call.id}),
        ("globex", SUBJECT_CONTEXT),
        ("acme", {"subject": "customer"}),
    ):
        with pytest.raises(NotFoundError):
            await erase(sandbox.operator, tenant, **target)
    with pytest.raises(ConfigError):
        await erase(sandbox.operator, "acme", subject="")


async def test_each_value_of_a_selector_is_erased(sandbox):
    ada, grace, _ = [
        await sandbox.call("look_up", context={"subject": name}) for name in ("ada", "grace", "alan")
    ]
    erasure = await erase(sandbox.operator, "acme", subject=["ada", "grace"])
    assert erasure["calls"] == sorted([ada.id, grace.id])
    with pytest.raises(ConfigError, match="`subject` must be a non-empty string, not 7"):
        await erase(sandbox.operator, "acme", subject=["alan", 7])


@pytest.mark.parametrize("wait", [False, True])
async def test_an_erasure_without_matches_names_each_selector(sandbox, wait):
    with pytest.raises(NotFoundError, match="for subject 'ada' or session 'chat-1', so nothing was erased"):
        await erase(sandbox.operator, "acme", subject="ada", session="chat-1", wait=wait)


async def test_listing_the_erasures_of_an_unknown_tenant_is_an_error(sandbox):
    assert await list_erasures(sandbox.operator, "acme") == []
    with pytest.raises(NotFoundError, match="no tenant 'acmee'"):
        await list_erasures(sandbox.operator, "acmee")


async def test_a_waiting_erasure_reports_its_open_calls_and_then_its_due_time(sandbox):
    parked = await sandbox.call("pay", build_payment("A", 500, SECRET), context=SUBJECT_CONTEXT)
    statuses = asyncio.Queue()
    task = asyncio.create_task(
        erase(sandbox.operator, "acme", **SUBJECT_CONTEXT, wait=True, progress=statuses.put_nowait)
    )
    try:
        async with asyncio.timeout(60):
            assert not (await statuses.get())["is_recorded"]
            assert (await statuses.get())["open_calls"] == [parked.id]
            await sandbox.reject(parked)
            while not (status := await statuses.get())["due"]:
                pass
        assert status["open_calls"] == []
    finally:
        task.cancel()


async def test_every_topic_that_gets_content_is_marked_in_the_topology(sandbox):
    await sandbox.reject(await sandbox.call("pay", build_payment("A", 500, SECRET)), note=SECRET)
    await sandbox.call("pay", build_payment("B", memo=SECRET))
    await sandbox.wait_until_idle()
    marked = {name.split(".")[0] for name, topic in load_topology().topics.items() if topic.get("content")}
    for topic in sandbox.log.topics:
        assert topic.split(".")[0] in marked or all(
            SECRET.encode() not in (r.value or b"") for r in await sandbox.read_records(topic)
        )


async def test_payload_restored_after_its_erasure_fails_verification(sandbox, monkeypatch):
    monkeypatch.setattr(auditor_module, "_ERASURE_RETRY_DELAYS", (0,))
    call = await sandbox.call("look_up")
    erased_record = (await sandbox.read_records("payloads.acme"))[-1]
    await erase(sandbox.operator, "acme", calls=call.id)
    sandbox.log.append_records(Partition("payloads.acme"), [(erased_record.key, erased_record.value, ())])
    assert [finding.fault for finding in (await (await connect_auditor(sandbox)).verify()).findings] == [
        "not erased"
    ]
