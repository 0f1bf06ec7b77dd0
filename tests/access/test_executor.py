"""A toolset's credential affects only the calls that were sent to that toolset, on a real broker.

The tests act as the executor of `desk`, which is not running. The executor of `desk2` is unmodified.
"""

import asyncio
import json
from contextlib import aclosing

import msgspec
import pytest

from gateline import SideEffect, ToolRegistry, tool
from gateline.auditor import Auditor
from gateline.core.limits import MAX_OUTPUT_BYTES
from gateline.core.messages import OutputProbe
from gateline.core.refusals import get_refusing_gate
from gateline.oncall import status
from gateline.pipeline import select_stage_instances
from gateline.stream import record_batch
from gateline.stream.dead_letters import MAX_DEAD_LETTERS_PER_MINUTE
from gateline.stream.kafka.groups import GroupInspector
from gateline.stream.kafka.health import measure_stage_health
from gateline.stream.log import Partition
from gateline.stream.position import read_position
from gateline.stream.topology import load_topology
from gateline.tools import RegistryToolset
from gateline.views.tenant import TenantView
from tests.deployment import KafkaDeployment, wait_until

OUTCOMES, STATE = Partition("outcomes.desk"), Partition("state.executor.desk")
HEADER = {"v": record_batch.BATCH_VERSION, "control": 0}
executed_names, release_events = [], {}


@tool(capability="own", side_effect=SideEffect.WRITE, idempotency_key=["name"])
async def write_own(name: str) -> str:
    """Never runs."""
    raise AssertionError


@tool(capability="other", side_effect=SideEffect.WRITE, idempotency_key=["name"], timeout=60)
async def write_other(name: str) -> str:
    """Returns `name` once its event, if any, is set."""
    executed_names.append(name)
    if name in release_events:
        await release_events[name].wait()
    return name


class TwoToolsetDeployment(KafkaDeployment):
    def get_replica_toolsets(self):
        return {
            "desk": RegistryToolset(ToolRegistry([write_own])),
            "desk2": RegistryToolset(ToolRegistry([write_other])),
        }

    async def propose_call(self, tool_name, name):
        """Return the call's id and ref once it is on its toolset's topic."""
        gateway = await self.gateway()
        call_id = (await gateway.call(tool_name, {"name": name}, grant=self.token, timeout=0)).id

        async def find_ref():
            records = await self.read_records("to.settlement")
            dispatches = (m for record in records for m in record_batch.iter_valid_messages(record.value))
            return next((m["envelope"]["ref"] for m in dispatches if m["envelope"]["id"] == call_id), None)

        return call_id, await wait_until(find_ref)

    async def wait_for_result(self, call_id):
        return await (await self.gateway()).wait(call_id, timeout=60)

    async def write_as_executor(self, partition, records):
        async with aclosing(await self.executor_log.open_writer()) as writer:
            return (await writer.write_records({partition: records}))[partition].end_offset

    async def send_outcomes(self, *values):
        """Write one record per value, and wait until the settlement stage has committed past them."""
        end_offset = await self.write_as_executor(OUTCOMES, [(None, value, ()) for value in values])

        async def is_processed():
            position = await read_position(self.operator.log, Partition("state.settlement"))
            return position.other_inputs.get(OUTCOMES.topic, (0, 0))[0] >= end_offset

        await wait_until(is_processed)

    async def list_event_types(self, call_id):
        return [event["type"] for event in await self.read_journal(call_id)]

    async def assert_other_toolset_is_served(self):
        name = f"probe-{len(executed_names)}"
        result = await (await self.gateway()).call(
            "write_other", {"name": name}, grant=self.token, timeout=60
        )
        assert result.output.unwrap_untrusted() == name
        position = await read_position(self.operator.log, Partition("state.settlement"))
        assert (position.last_failure, position.quarantined_count) == (None, 0)


@pytest.fixture(scope="module")
async def deployment(kafka, opa, tmp_path_factory):
    settings = {"tools": {"desk": "a:b", "desk2": {"source": "a:b", "workers": 1}}, "tenants": {"acme": {}}}
    root = tmp_path_factory.mktemp("project")
    async with TwoToolsetDeployment(root, kafka, opa, None, settings=settings) as deployment:
        await deployment.start_replica(
            *select_stage_instances(deployment.config, ["gates", "executor.desk2"])
        )
        deployment.token = await deployment.grant()
        credential = deployment.load_credential("stage", name="executor.desk")
        async with aclosing(deployment.create_log(credential)) as deployment.executor_log:
            yield deployment


def pack_lines(*messages, **header):
    lines = [m if isinstance(m, bytes) else json.dumps(m).encode() for m in (HEADER | header, *messages)]
    return b"\n".join([*lines, b""])


def build_start(ref, **fields):
    return {"kind": "started", "ref": ref, "time": 0} | fields


def build_finish(ref, **fields):
    return {"kind": "finished", "ref": ref, "outcome": "done"} | fields


def embed_output(ref, output):
    return json.dumps(build_finish(ref)).encode()[:-1] + b',"output":' + output + b"}"


async def test_reports_about_another_toolsets_calls_change_nothing(deployment):
    release_events["running"] = asyncio.Event()
    calls = {"finished": await deployment.propose_call("write_other", "finished")}
    await deployment.wait_for_result(calls["finished"][0])
    calls |= {name: await deployment.propose_call("write_other", name) for name in ("running", "queued")}
    await wait_until(lambda: deployment.list_event_types(calls["running"][0]))
    journal = await deployment.read_journal()
    reports = [
        report | {"toolset": "desk2"}
        for _, ref in calls.values()
        for report in (
            {"kind": "declined", "ref": ref, "code": "grant_revoked"},
            build_start(ref),
            build_start(ref, attempt=2),
            build_finish(ref, output="forged"),
            build_finish(ref, outcome="not_done", code="tool_refused"),
            build_finish(ref, outcome="unknown", code="outcome_unknown", is_running=True),
        )
    ]
    trim = {"kind": "trim", "partition": 0, "before_offset": 1, "toolset": "desk2", "topic": "execute.desk2"}
    # A trusted `sender` with this `sequence` would make the stage drop that sender's later records.
    senders = ("executor.desk2.0", "policy.0")
    await deployment.send_outcomes(*(pack_lines(*reports, trim, sender=s, sequence=2**62) for s in senders))
    assert await deployment.read_journal() == journal
    assert executed_names == ["finished", "running"]

    release_events["running"].set()
    for name, (call_id, _) in calls.items():
        assert (await deployment.wait_for_result(call_id)).output.unwrap_untrusted() == name
        assert await deployment.list_event_types(call_id) == ["started", "finished"]
    assert (await deployment.read_records("execute.desk2"))[0].offset == 0
    await deployment.assert_other_toolset_is_served()


async def test_probes_return_only_to_their_sender_and_a_flood_of_them_is_coalesced(deployment):
    async def read_probes(topic):
        records = await deployment.read_records(topic)
        messages = (m for record in records for m in record_batch.iter_valid_messages(record.value))
        return [message for message in messages if message["kind"] == probe["kind"]]

    probe = msgspec.to_builtins(OutputProbe(tenant="acme", toolset="desk2", partition=0, position=0))
    probes = [probe | {"position": position} for position in (*range(5000), 10**30)]
    await deployment.send_outcomes(pack_lines(*probes))
    await deployment.assert_other_toolset_is_served()
    assert await read_probes("execute.desk2") == []
    returned_probes = await read_probes("execute.desk")
    assert returned_probes[-1]["position"] == 4999
    assert len(returned_probes) < 500


async def test_a_dispatch_from_an_executor_opens_no_call(deployment):
    call_id, _ = await deployment.propose_call("write_other", "copied")
    await deployment.wait_for_result(call_id)
    *_, dispatch = record_batch.iter_valid_messages(
        (await deployment.read_records("to.settlement"))[-1].value
    )
    ref, journal = dispatch["envelope"]["ref"], await deployment.read_journal()
    await deployment.send_outcomes(
        pack_lines(dispatch | {"toolset": "desk"}, build_start(ref), build_finish(ref))
    )
    assert await deployment.read_journal() == journal


async def test_illegal_reports_about_its_own_call_are_discarded(deployment):
    call_id, ref = await deployment.propose_call("write_own", "illegal")
    await deployment.send_outcomes(pack_lines(build_finish(ref), build_start(ref, time=10**30)))
    reports = [
        embed_output(ref, b'1,"status":"DENIED"},{"id":"x"'),
        embed_output(ref, b'"\xff\xfe"'),
        embed_output(ref, b'"\\ud800"'),
        embed_output(ref, b"1e999"),
        # Parsable alone, but not inside a result.
        *(embed_output(ref, b"[" * depth + b"]" * depth) for depth in (1000, 1023, 1024, 100_000)),
        b'{"kind":"finished","ref":"%b","outcome":"done","detail":"\xff"}' % ref.encode(),
        build_finish(ref, omitted={"size": 10**30, "digest": "0" * 64}),
        build_finish(ref, omitted={"size": -1, "digest": "0" * 64}),
        build_finish(ref, omitted={"size": 1, "digest": "z" * 64}),
        build_finish(ref, outcome="parked"),
        build_finish(ref, code="policy_denied"),
        build_finish(ref, outcome="not_done", code="tool_refused", output=1),
        build_start(ref),
        build_start(ref, attempt=2),
        {"kind": "declined", "ref": ref, "code": "grant_revoked"},
        {"kind": "trim", "partition": 10**30, "before_offset": 1},
        {"kind": "trim", "partition": 0, "before_offset": 10**30},
        build_start("\0" * 1000),
    ]
    await deployment.send_outcomes(
        *map(pack_lines, reports),
        pack_lines(build_finish(ref), v=record_batch.BATCH_VERSION + 1),
        pack_lines(embed_output(ref, b'"%b"' % (b"x" * (25_165_824 - 1000)))),
        b"[" * 100_000,
        b"",
        None,
    )
    assert await deployment.list_event_types(call_id) == ["started"]
    await deployment.assert_other_toolset_is_served()

    fields = {"id": "other", "tenant": "globex", "status": "DENIED", "cost": {"calls": "0"}, "replayed": True}
    await deployment.send_outcomes(pack_lines(build_finish(ref, output=fields, **fields), control=2**62))
    result = await deployment.wait_for_result(call_id)
    assert (result.status, result.replayed, result.output.unwrap_untrusted()) == ("OK", False, fields)


async def test_the_largest_output_with_the_most_escapes_is_delivered(deployment):
    call_id, ref = await deployment.propose_call("write_own", "largest")
    output = '"' * (MAX_OUTPUT_BYTES // 2 - 1)
    finish = build_finish(ref, output=output, detail="\0" * 100_000, error="\0" * 100_000)
    await deployment.send_outcomes(pack_lines(build_start(ref)), pack_lines(finish))
    assert (await deployment.wait_for_result(call_id)).output.unwrap_untrusted() == output
    await deployment.assert_other_toolset_is_served()


async def test_a_flood_adds_a_bounded_number_of_records_to_permanent_topics(deployment):
    async def count_records():
        topics = ("journal", "payloads.acme", "dead-letters", "state.settlement")
        return [len(await deployment.read_records(topic)) for topic in topics]

    counts_before = await count_records()
    await deployment.send_outcomes(
        pack_lines(*(build_start(f"0-{10**6 + index}") for index in range(5000))),
        pack_lines(*[b"x"] * 5000),
        pack_lines(b"\n" * 20_000_000),
        *[b""] * 20_000,
    )
    journal, payloads, dead_letters, state = (
        after - before for before, after in zip(counts_before, await count_records(), strict=True)
    )
    assert journal == payloads == 0
    assert dead_letters <= 2 * (MAX_DEAD_LETTERS_PER_MINUTE + 1)  # The flood may span two minutes.
    assert state < 1000
    await deployment.assert_other_toolset_is_served()


@pytest.mark.parametrize(
    "fields",
    [
        {"time": 10**30, "corrections": [{"time": 10**30, "peak": 10**31, "cutoff": 0, "epoch": 0}]},
        {"last_failure": {"time": 10**30, "error_type": "x"}},
        {"last_failure": {"time": 0, "error_type": "\x1b[2J"}},
        {"offset": -(10**30), "other_inputs": {"execute.desk2": [10**30, 0]}},
        {"v": "garbage"},
    ],
    ids=["clock", "failure-time", "failure-type", "offsets", "type"],
)
async def test_a_forged_position_does_not_break_status(deployment, fields):
    position = json.dumps({"v": 1, "offset": 0, "skip": 0, "time": 0} | fields).encode()
    await deployment.write_as_executor(STATE, [(b"\xff", b"\xff", ()), (b"position", position, ())])
    report = await status.read_status(deployment.operator)
    assert report["clock"] == {"ahead": {}, "correction": None}
    assert not any(stage["last_error"] or stage["quarantined"] for stage in report["stages"])


async def test_forged_group_offsets_do_not_break_the_lag_monitor(deployment):
    class OffsetForger:
        async def assign_partitions(self, partitions, membership):
            await membership.commit_offset(0, 2**63 - 1)

        async def revoke_partitions(self):
            pass

    membership_task = asyncio.create_task(
        deployment.executor_log.join_group(
            "executor.desk", "execute.desk", OffsetForger(), instance_id=None, revoke_timeout=1
        )
    )
    try:
        async with aclosing(GroupInspector(deployment.kafka)) as inspector:

            async def is_committed():
                return any(await inspector.fetch_offsets("executor.desk", [Partition("execute.desk")]))

            await wait_until(is_committed)
        log = deployment.create_log(deployment.load_credential("stage", name="views"))
        async with aclosing(log):
            stages = {stage["name"] for stage in await measure_stage_health(log, ["desk", "desk2"])}
            assert {"executor.desk", "executor.desk2", "settlement"} <= stages
    finally:
        membership_task.cancel()
        await asyncio.wait([membership_task])


async def test_an_open_transaction_blocks_neither_other_toolsets_nor_status_nor_apply(
    deployment, monkeypatch
):
    monkeypatch.setattr(status, "_UNTRUSTED_READ_TIMEOUT", 0.5)
    transactional_id = load_topology().get_stage_instances(["desk"])["executor.desk"].get_transactional_id(0)
    await deployment.send_outcomes(pack_lines(build_start("0-999999")))
    async with aclosing(await deployment.executor_log.open_writer(transactional_id)) as writer:
        await writer._send_records({partition: [(b"key", b"value", ())] for partition in (OUTCOMES, STATE)})
        report = await status.read_status(deployment.operator)
        await deployment.assert_other_toolset_is_served()
        assert await deployment.apply_config() == []
    await (await deployment.executor_log.open_writer(transactional_id)).aclose()  # Aborts the transaction.
    unreadable_topics = {topic for stage in report["stages"] for topic in stage["unreadable"]}
    assert unreadable_topics >= {OUTCOMES.topic, STATE.topic}


async def test_the_chain_verifies_and_the_views_count_it_after_all_the_forgeries(deployment, caplog):
    await deployment.assert_other_toolset_is_served()
    chain = await deployment.chain()
    auditor = await deployment.get_client(Auditor, "auditor")
    assert (await auditor.verify(operator=deployment.operator)).findings == []
    (view := TenantView("acme")).apply_events(await deployment.read_journal(), 0, 0, 0)
    ran_count = sum(record["type"] == "finished" and not get_refusing_gate(record) for record in chain)
    assert view.rows["minute"][0].get_totals()["ran"] == ran_count
    assert "malformed" not in caplog.text
