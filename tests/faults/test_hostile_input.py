"""No malformed record, blocked tool or overloading tenant stalls other calls."""

import asyncio
import itertools
import re
from collections import Counter

import orjson
import pytest

from gateline import Call, SideEffect, ToolRegistry, tool
from gateline.core import ids
from gateline.stream import record_batch
from gateline.stream.log import Partition
from gateline.stream.memory import MemoryWriter
from gateline.stream.topology import load_topology
from gateline.testing import Sandbox
from tests.deployment import wait_until

POLICY = """package gateline

decision := {"effect": "REQUIRE_APPROVAL"} if input.action.arguments.order == "parked"

else := {"effect": "ALLOW"}
"""
LONG_TIMEOUT_SETTINGS = {"policy": {"timeout": 60}}
INTERNAL_TOPICS = [
    *(spec.input for spec in load_topology().get_stage_instances(["desk"]).values() if not spec.outside),
    "outcomes.desk",
]
INVALID_BATCHES = [
    None,
    b"",
    b"\xff\xfe",
    b"null",
    b"[]",
    b'{"v":1}',
    b"[" * 5000,
    b'{"v":1,"control":0}\n',
    b'{"v":1,"control":0}\n{"kind":',
]
INVALID_MESSAGES = [
    None,
    7,
    "call",
    [],
    {},
    {"kind": 7},
    {"kind": "call"},
    {"kind": "settle"},
    {"tenant": "nobody"},
]
INVALID_VALUES = [None, 99, "nobody/else", {}]
DEEPLY_NESTED_JSON = orjson.Fragment("[" * 300 + "]" * 300)
"""orjson can parse this depth but cannot serialize it."""


@tool(capability="send_payment", side_effect=SideEffect.WRITE, idempotency_key=["order"])
async def send_payment(order: str, size: int = 1) -> str:
    """Pay."""
    return "x" * size


def encode_batch(*messages):
    return b"".join(orjson.dumps(line) + b"\n" for line in [{"v": 1, "control": 0}, *messages])


async def publish_values(log, topic, values):
    writer = await log.open_writer()
    await writer.write_records({Partition(topic): [(None, value, ()) for value in values]})
    await writer.aclose()


@pytest.fixture
async def sandbox():
    async with Sandbox(ToolRegistry([send_payment]), POLICY, settings=LONG_TIMEOUT_SETTINGS) as sandbox:
        yield sandbox


async def test_malformed_records_on_every_topic_of_a_real_broker_become_dead_letters(deploy, caplog):
    async with deploy(
        ToolRegistry([send_payment]), policy=POLICY, settings=LONG_TIMEOUT_SETTINGS
    ) as deployment:
        malformed_values, topics = (
            [*INVALID_BATCHES, *map(encode_batch, INVALID_MESSAGES)],
            ["proposals", "verdicts", *INTERNAL_TOPICS],
        )
        for topic in topics:
            await publish_values(deployment.operator.log, topic, malformed_values)
        gateway, grant = await deployment.gateway(), await deployment.grant()
        parked = await gateway.call("send_payment", {"order": "parked"}, grant=grant)
        await (await deployment.approver()).approve(parked.approval_id)
        assert (await gateway.wait(parked.id, timeout=60)).ok

        async def has_all_dead_letters():
            counts = Counter(
                orjson.loads(r.value)["topic"] for r in await deployment.read_records("dead-letters")
            )
            # An executor cannot write `dead-letters`, so it logs them.
            counts["execute.desk"] = caplog.text.count("executor.desk discards input")
            return all(counts[topic] >= len(INVALID_BATCHES) for topic in topics)

        await wait_until(has_all_dead_letters)


async def read_messages(sandbox, topic):
    records = await sandbox.read_records(topic)
    return [message for record in records for message in record_batch.iter_valid_messages(record.value)]


async def collect_valid_messages(sandbox):
    """Return one valid message of each kind, by topic."""
    assert (await sandbox.call("send_payment", {"order": "parked"})).status == "APPROVAL_REQUIRED"
    assert (await sandbox.call("send_payment", {"order": "first"})).ok
    messages_by_topic = {}
    for topic in INTERNAL_TOPICS:
        messages = await read_messages(sandbox, topic)
        messages_by_topic[topic] = list({m.get("kind", m.get("type")): m for m in messages}.values())
    return messages_by_topic


def generate_corrupted_batches(message):
    """Yield a batch per field and invalid value. Each has a unique `ref`, so state keys do not collide."""
    refs = (f"9-{number}" for number in itertools.count())
    names, values = (
        [*message, "trace", "signatures", "unfunded"],
        [*INVALID_VALUES, [], 0.0, 1e18, DEEPLY_NESTED_JSON],
    )
    for name, invalid_value in itertools.product(names, values):
        yield encode_batch(message | {"ref": next(refs), "id": ids.generate_id(0), name: invalid_value})


async def test_a_call_with_any_one_invalid_field_stops_no_stage(sandbox):
    for topic, messages in (await collect_valid_messages(sandbox)).items():
        for invalid_value in INVALID_VALUES:
            await publish_values(
                sandbox.log, topic, [encode_batch(m | {name: invalid_value}) for m in messages for name in m]
            )
        result = await sandbox.call("send_payment", {"order": topic}, timeout=90)
        assert result.ok, f"after corrupted records on {topic}: {result}"
    await asyncio.wait_for(sandbox.wait_until_idle(), 90)


@pytest.mark.parametrize("crash", [False, True])
async def test_a_corrupted_queued_call_stops_no_executor(crash, caplog):
    worker_busy, released = asyncio.Event(), asyncio.Event()

    @tool(capability="block_worker", side_effect=SideEffect.READ, timeout=60)
    async def block_worker() -> None:
        """Occupy the only worker until `released` is set."""
        worker_busy.set()
        await released.wait()

    settings = LONG_TIMEOUT_SETTINGS | {"tools": {"desk": {"source": "tools:registry", "workers": 1}}}
    async with Sandbox(ToolRegistry([send_payment, block_worker]), POLICY, settings=settings) as sandbox:
        topic = load_topology().get_stage_instances(["desk"])["executor.desk"].input
        (call,) = (await collect_valid_messages(sandbox))[topic]
        blocking_call = asyncio.create_task(sandbox.call("block_worker"))
        await worker_busy.wait()
        await publish_values(
            sandbox.log, topic, [encode_batch(call, call), *generate_corrupted_batches(call), b"junk"]
        )
        await wait_until(lambda: "not a bundle" in caplog.text)
        if crash:
            await sandbox.crash_replicas()
            await asyncio.wait_for(sandbox.start_replica(), 20)
        released.set()
        assert (await blocking_call).ok
        assert (await sandbox.call("send_payment", {"order": "next"}, timeout=20)).ok
        await sandbox.wait_until_idle()
        # The corrupted calls have no dispatch, so their reports must not reach the chain.
        calls = [record for record in await sandbox.chain() if "ref" in record]
        assert all(re.fullmatch("0-[0-9]+", record["ref"]) for record in calls)
        reports = [m for m in await read_messages(sandbox, "outcomes.desk") if m["ref"].startswith("9-")]
        started = [report["ref"] for report in reports if report["kind"] == "started"]
        ended = [(report["ref"], report["outcome"]) for report in reports if report["kind"] == "finished"]
        assert started, "expected some corrupted calls to remain valid and start"
        assert sorted(ended) == sorted((ref, "done") for ref in started)


async def test_a_message_that_cannot_be_stored_stops_no_stage(sandbox):
    parked = await sandbox.call("send_payment", {"order": "parked"})
    topic = load_topology().stages["idempotency"].input
    sent = await read_messages(sandbox, topic)
    (settlement,) = [message for message in sent if message["kind"] == "settle"]
    await publish_values(
        sandbox.log, topic, [encode_batch(settlement | {"outcome": "done", "output": DEEPLY_NESTED_JSON})]
    )
    await wait_until(lambda: sandbox.read_records("dead-letters"))
    await sandbox.approve(parked)
    assert (await sandbox.wait(parked, 20)).ok


async def test_a_corrupted_parked_call_stops_no_approvals_when_it_expires(sandbox):
    topic = load_topology().stages["approval"].input
    (call,) = [
        message for message in (await collect_valid_messages(sandbox))[topic] if message["kind"] == "call"
    ]
    await publish_values(sandbox.log, topic, generate_corrupted_batches(call))
    await sandbox.wait_until_idle()
    await asyncio.wait_for(sandbox.advance("30d"), 20)
    parked = await sandbox.call("send_payment", {"order": "parked"}, grant=await sandbox.grant(), timeout=20)
    assert parked.status == "APPROVAL_REQUIRED"


@pytest.mark.parametrize("key", [b"tools/new", b"bundles/new", b"tenants/new", b"\xff"])
async def test_an_unreadable_control_record_hides_no_revocation_behind_it(sandbox, key):
    grant = await sandbox.grant()
    await sandbox.stop_replicas()
    sandbox.log.append_records(Partition("control"), [(key, b'{"from": "a later release"', ())])
    await sandbox.operator.revoke_grant(grant, tenant="acme")
    await sandbox.start_replica()
    assert (
        await sandbox.call("send_payment", {"order": "1"}, grant=grant, timeout=90)
    ).code == "grant_revoked"


async def test_a_tenant_created_at_run_time_has_a_complete_chain(sandbox):
    await sandbox.call("send_payment", {"order": "1"})
    await sandbox.wait_until_idle()
    await sandbox.operator.create_tenant("initech")
    await sandbox.wait_until_idle()
    assert not await sandbox.read_records("dead-letters")
    assert "tenant_created" in [record["type"] for record in await sandbox.chain("initech")]


@pytest.mark.parametrize("orders", [["same"] * 40, [str(n) for n in range(40)]], ids=["retries", "outputs"])
async def test_small_proposals_cannot_make_a_transaction_too_big_to_commit(sandbox, monkeypatch, orders):
    write, sizes = MemoryWriter.write_records, []

    def write_and_record_size(self, records):
        sizes.append(sum(len(value or b"") for batch in records.values() for _, value, _ in batch))
        return write(self, records)

    assert (await sandbox.call("send_payment", {"order": "same", "size": 3 * 2**20})).ok
    monkeypatch.setattr(MemoryWriter, "write_records", write_and_record_size)
    results = await asyncio.gather(
        *(sandbox.call("send_payment", {"order": o, "size": 3 * 2**20}) for o in orders)
    )
    assert all(result.ok for result in results)
    assert max(sizes) < 100 * 2**20, "the transaction exceeds the broker's request size limit of 100 MiB"


async def test_one_tenant_cannot_occupy_every_worker():
    blocked_call_ids, released = [], asyncio.Event()

    @tool(capability="block_worker", side_effect=SideEffect.READ, timeout=60)
    async def block_worker(call: Call) -> None:
        """Occupy a worker until `released` is set, if the tenant is acme."""
        if call.tenant == "acme":
            blocked_call_ids.append(call.id)
            await released.wait()

    settings = {"tools": {"desk": {"source": "tools:registry", "workers": 8}}}
    async with Sandbox(ToolRegistry([block_worker]), settings=settings) as sandbox:
        grant, other_grant = await sandbox.grant(), await sandbox.grant(tenant="globex")
        acme_calls = asyncio.gather(*(sandbox.call("block_worker", grant=grant) for _ in range(100)))
        await wait_until(lambda: len(blocked_call_ids) >= 6)
        result = await (await sandbox.gateway("globex")).call("block_worker", grant=other_grant, timeout=90)
        blocked_count = len(blocked_call_ids)
        released.set()
        assert (result.status, blocked_count) == ("OK", 6)
        assert all(acme_result.ok for acme_result in await acme_calls)


async def test_a_read_that_ran_before_a_crash_is_charged_though_its_second_attempt_is_refused():
    started = asyncio.Event()

    @tool(capability="get_quote", side_effect=SideEffect.READ, cost={"usd": 10})
    async def get_quote() -> None:
        """Block on the first attempt."""
        if not started.is_set():
            started.set()
            await asyncio.Event().wait()

    async with Sandbox(ToolRegistry([get_quote])) as sandbox:
        grant = await sandbox.grant(budget={"usd": 10})
        first = asyncio.create_task(sandbox.call("get_quote", grant=grant, deadline=60))
        await started.wait()
        await sandbox.crash_replicas()
        sandbox.log.advance_clock(61_000)
        await sandbox.start_replica()
        assert (await first).code == "tool_failed"
        assert (await sandbox.call("get_quote", grant=grant)).code == "budget_exceeded"
