"""What a client without a valid grant or signature can add to the permanent topics."""

import asyncio
import csv
import json
import logging
from collections import Counter

import pytest

from gateline.auditor import Auditor
from gateline.stream.dead_letters import MAX_DEAD_LETTERS_PER_MINUTE
from gateline.stream.log import Partition
from gateline.testing import Sandbox
from gateline.views.tenant import TenantView
from tests.wire.bank import RULES, registry
from tests.wire.test_schemas import get_validator


@pytest.fixture
async def sandbox():
    async with Sandbox(registry, RULES) as sandbox:
        yield sandbox


@pytest.fixture
def freeze_clock(sandbox, monkeypatch):
    """From now on the broker's time is the start of a minute, and only `sandbox.advance` changes it."""
    log = sandbox.log
    log.advance_clock(60_000 - log.get_time_ms() % 60_000)
    start_time = log.get_time_ms() // 60_000 * 60_000 - log._skipped_ms
    monkeypatch.setattr(log, "get_time_ms", lambda: start_time + log._skipped_ms)
    monkeypatch.setattr("gateline.stream.clock.StageClock.get_time", lambda _: log.get_time_ms())


async def send_calls(sandbox, count, grant="invalid", tenant=None):
    gateway = await sandbox.gateway(tenant)
    return await asyncio.gather(*(gateway.call("whoami", grant=grant) for _ in range(count)))


async def read_refusals(sandbox, tenant=None):
    await sandbox.advance(2)
    async with asyncio.timeout(30):
        while any(json.loads(value or "null") for value in (await read_windows(sandbox)).values()):
            await asyncio.sleep(0.02)
    return [record for record in await sandbox.chain(tenant) if record["type"] == "refused"]


async def read_windows(sandbox):
    records = await sandbox.read_records("state.budget")
    return {record.key: record.value for record in records if record.key.startswith(b"refusals/")}


async def test_a_lone_refusal_is_recorded_before_its_second_ends(sandbox, freeze_clock):
    (result,) = await send_calls(sandbox, 1)
    history = await (await sandbox.get_client(Auditor, "auditor")).show(result.id)
    assert history["code"] == "grant_invalid"
    (record,) = await read_refusals(sandbox)
    assert not {"count", "last_ref"} & set(record)


async def test_identical_refusals_in_one_second_share_a_record_that_every_reader_counts(
    sandbox, freeze_clock, caplog
):
    caplog.set_level(logging.DEBUG, "gateline.calls")
    payload_count = len(await sandbox.read_records("payloads.acme"))
    results = await send_calls(sandbox, 300)
    assert Counter(result.code for result in results) == {"grant_invalid": 300}
    first, shared = await read_refusals(sandbox)
    refs = [json.loads(record.value)["ref"] for record in await sandbox.read_records("results.acme")]
    assert (first["ref"], shared["ref"], shared["last_ref"], shared["count"]) == (*refs[:2], refs[-1], 299)
    assert get_validator("event.json").is_valid(shared)
    assert len(await sandbox.read_records("payloads.acme")) <= payload_count + 1

    auditor = await sandbox.get_client(Auditor, "auditor")
    assert (await auditor.verify(operator=sandbox.operator)).ok
    assert "299 identical refusals" in (await auditor.show(shared["call"]))["path"][0]["note"]
    rows = csv.DictReader([line.decode() async for line in auditor.export(format="csv")])
    assert sum(int(row["count"]) for row in rows if row["type"] == "refused") == 300
    (view := TenantView("acme")).apply_events(await sandbox.read_journal(), 0, 0, 0)
    assert view.rows["minute"][0].get_totals()["refused"] == 300
    assert view.rows["minute"][0].refusals == {("grant", "grant_invalid"): 300}
    assert caplog.messages.count("grant: refused grant_invalid") == 300


async def test_refusals_with_another_tenant_code_grant_or_second_are_counted_apart(sandbox, freeze_clock):
    revoked_grants = [await sandbox.grant(agent=agent) for agent in ("first", "second")]
    for grant in revoked_grants:
        await sandbox.operator.revoke_grant(grant, tenant="acme")
    for count, grant in zip((3, 4, 5), ("invalid", *revoked_grants), strict=True):
        await send_calls(sandbox, count, grant)
    await send_calls(sandbox, 6, tenant="globex")
    await sandbox.advance(1)
    await send_calls(sandbox, 7)
    shared_counts = [(r["agent"], r["count"]) for r in await read_refusals(sandbox) if "count" in r]
    assert Counter(shared_counts) == Counter([(None, 2), ("first", 3), ("second", 4), (None, 6)])
    assert [record.get("count", 1) for record in await read_refusals(sandbox, "globex")] == [1, 5]


async def test_the_count_is_exact_after_a_crash_and_repeated_records(sandbox, freeze_clock):
    await send_calls(sandbox, 10)
    await sandbox.crash_replicas()
    repeats = [(record.key, record.value, ()) for record in await sandbox.read_records("to.budget")]
    sandbox.log.append_records(Partition("to.budget"), repeats)
    await sandbox.start_replica()
    await send_calls(sandbox, 10)
    await sandbox.crash_replicas()
    sandbox.log.advance_clock(5000)
    await sandbox.start_replica()
    assert [record.get("count", 1) for record in await read_refusals(sandbox)] == [1, 19]


async def test_unsigned_records_over_the_limit_are_counted_in_one_dead_letter(sandbox, freeze_clock):
    for _ in range(5):
        sandbox.log.append_records(Partition("proposals"), [(None, b"unsigned", ())] * 200)
        await sandbox.wait_until_idle()
    assert len(await sandbox.read_records("dead-letters")) == MAX_DEAD_LETTERS_PER_MINUTE
    await sandbox.advance(121)
    async with asyncio.timeout(30):
        while len(records := await sandbox.read_records("dead-letters")) == MAX_DEAD_LETTERS_PER_MINUTE:
            await asyncio.sleep(0.02)
    (summary,) = [json.loads(record.value) for record in records[MAX_DEAD_LETTERS_PER_MINUTE:]]
    assert (summary["topic"], summary["count"]) == ("proposals", 1000 - MAX_DEAD_LETTERS_PER_MINUTE)
    assert get_validator("dead-letter.json").is_valid(summary)
