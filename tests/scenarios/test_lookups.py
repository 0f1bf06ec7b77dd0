"""Lookups by id depend neither on the broker's timestamps nor on the length of the history."""

import asyncio
import random
from contextlib import suppress

import pytest
from aiokafka import AIOKafkaConsumer

from gateline import NotFoundError
from gateline.agent import Agent, ScriptedModel, list_runs, load_run
from gateline.auditor import Selection
from gateline.client.approver import VerdictError
from gateline.core import ids, times
from gateline.stream import index, indexer
from gateline.stream.index import OffsetIndex, get_id_interval
from gateline.stream.log import Partition
from gateline.stream.memory import MemoryReader
from gateline.testing import Sandbox
from tests.auditor.bank import RULES, Bank, build_payment, connect_auditor, export_lines, parse_records
from tests.deployment import wait_until

DAY_MS = 86_400_000


@pytest.fixture(autouse=True)
def small_zones(monkeypatch):
    monkeypatch.setattr(index, "ZONE_SIZE", 8)
    monkeypatch.setattr(index, "FANOUT", 4)
    monkeypatch.setattr(indexer, "POLL_INTERVAL", 0.05)


async def wait_until_indexed(deployment, topic_prefixes):
    log = deployment.operator.log

    async def is_indexed():
        snapshot = index.decode_snapshot(([None] + await deployment.read_records("index.acme"))[-1])
        partitions = [Partition(f"{topic_prefix}.acme") for topic_prefix in topic_prefixes]
        return all(
            end - snapshot.get(partition.topic, index.ZoneMap()).end < 3 * index.ZONE_SIZE
            for partition, end in zip(partitions, await log.fetch_end_offsets(partitions), strict=True)
        )

    await wait_until(is_indexed)


async def check_every_lookup(deployment, corrupt_timestamps):
    """Write one record of each kind, add unrelated traffic, and look each up with its role's credential."""
    gateway, approver = await deployment.gateway(), await deployment.approver()
    grant, start_time = await deployment.grant(), times.to_datetime(deployment.operator.log.get_time_ms())
    paid = await gateway.call("pay", build_payment("A"), grant=grant, context={"subject": "ada"})
    parked = await gateway.call("pay", build_payment("B", 500), grant=grant)
    run = await Agent(ScriptedModel(["done"])).run(gateway, "task", grant=grant, as_of="now")
    for round_index in range(3):
        await Agent(ScriptedModel(["done"])).run(gateway, "task", grant=grant, as_of="now")
        await asyncio.gather(
            *(gateway.call("pay", build_payment(f"{round_index}-{n}", 500), grant=grant) for n in range(12))
        )
    retry = await gateway.call("pay", build_payment("A"), grant=grant, retry_of=paid.id)
    auditor = await connect_auditor(deployment)
    await wait_until_indexed(deployment, indexer.TIME_EXTRACTORS)
    corrupt_timestamps()

    assert (await gateway.wait(paid.id, timeout=0)).output.unwrap_untrusted()["paid"] == "A"
    assert (await load_run(gateway, run.id)).answer.unwrap_untrusted() == "done"
    assert len(await list_runs(gateway, start_time)) == 4
    assert (await approver.show(parked.id)).arguments["invoice"] == "B"
    assert len(await approver.pending()) == 37
    call_history = await auditor.show(paid.id)
    assert (call_history["status"], call_history["retries"]) == ("OK", [retry.id])
    assert call_history["events"][0]["content"]["request"]["arguments"]["invoice"] == "A"
    lines = await export_lines(auditor, Selection(since=start_time, type="parked"), payloads=True)
    assert (len(parse_records(lines)), len(lines)) == (37, 3 * 37)
    await deployment.operator.revoke_grant(call_history["grant"], tenant="acme")
    assert (await auditor.erase(deployment.operator, subject="ada"))["calls"] == [paid.id, retry.id]
    return paid


async def test_lookups_succeed_after_a_restore_rewrote_every_timestamp():
    async with Sandbox(Bank().registry, RULES) as sandbox:

        def rewrite_timestamps():
            rng = random.Random(1)
            for partitions in sandbox.log.topics.values():
                for record in partitions[0].records:
                    record.timestamp += rng.choice([-DAY_MS, -DAY_MS, -DAY_MS, DAY_MS])

        await check_every_lookup(sandbox, rewrite_timestamps)


async def test_lookups_succeed_on_kafka_when_offsets_for_times_finds_nothing(deploy, monkeypatch):
    async def find_nothing(self, timestamps):
        return dict.fromkeys(timestamps)

    async with deploy(Bank().registry, policy=RULES) as deployment:
        paid = await check_every_lookup(
            deployment, lambda: monkeypatch.setattr(AIOKafkaConsumer, "offsets_for_times", find_nothing)
        )
        log, results = (await deployment.gateway()).log, Partition("results.acme")
        ranges = await OffsetIndex(log, results).find_ranges([get_id_interval(paid.id)])
        assert sum(map(len, ranges)) < (await log.fetch_end_offsets([results]))[0]


async def test_records_read_by_each_lookup_do_not_grow_with_the_number_of_calls(monkeypatch):
    record_counts, read = [0], MemoryReader.poll_records

    async def read_and_count(self, timeout):
        records = await read(self, timeout)
        record_counts[-1] += len(records)
        return records

    monkeypatch.setattr(index, "ZONE_SIZE", 50)
    monkeypatch.setattr(MemoryReader, "poll_records", read_and_count)
    monkeypatch.setattr("gateline.stream.memory._FETCH_RECORDS", 10)
    async with Sandbox(Bank().registry, RULES) as sandbox:
        first = await sandbox.call("pay", build_payment("first", 500))
        await sandbox.reject(first)
        for round_index in range(30):
            calls = [sandbox.call("pay", build_payment(f"{round_index}-{n}", 500)) for n in range(40)]
            await asyncio.gather(*map(sandbox.reject, await asyncio.gather(*calls)))
            await sandbox.advance("1s")
        await sandbox.advance("10s")
        last = await sandbox.call("pay", build_payment("last", 500))
        absent_id = ids.generate_id(ids.get_timestamp(last.id) - 20_000)
        await sandbox.wait_until_idle()
        await wait_until_indexed(sandbox, indexer.TIME_EXTRACTORS)
        await sandbox.stop_replicas()
        approver = await sandbox.approver()
        gateway, auditor = await sandbox.gateway(), await connect_auditor(sandbox)
        for call_id in (first.id, last.id, absent_id):
            for lookup in (gateway.wait(call_id, timeout=0), approver.show(call_id), auditor.show(call_id)):
                record_counts.append(0)
                with suppress(NotFoundError, VerdictError):
                    await lookup
        record_counts.append(0)
        assert [request.id for request in await approver.pending()] == [last.id]
        # The smallest of these topics has 2,400 records.
        assert max(record_counts[1:]) < 600, record_counts
