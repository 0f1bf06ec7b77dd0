"""One tenant's calls, outputs or slow policy must not queue up in front of another tenant's."""

import asyncio

import pytest

from gateline import Call, SideEffect, ToolRegistry, tool
from gateline.core.messages import AdmissionProbe, OutputProbe
from gateline.engines import PolicyEngines
from gateline.pipeline import select_stage_instances
from gateline.stages import budget
from gateline.stages.common import admission
from gateline.stages.common.context import StageContext
from gateline.stages.executor import output_limits
from gateline.stream import record_batch
from gateline.stream.flow_window import PROBE_TIMEOUT_MS, FlowWindow
from gateline.testing import Sandbox
from tests.deployment import wait_until

POLICY = 'package gateline\ndecision := {"effect": "%s", "reasons": []}\n'
LARGE = output_limits.SHARED_WINDOW_BYTES
WINDOW_CALLS = 4


@tool(capability="test", side_effect=SideEffect.WRITE, idempotency_key=["number"])
async def write(number: int, memo: str = "") -> None:
    """Do nothing."""


@tool(capability="test", side_effect=SideEffect.READ)
async def read(size: int, call: Call) -> str:
    """Return `size` characters."""
    call.state.append(size)
    return "x" * size


class SharedPartition(Sandbox):
    """acme and globex on one partition."""

    def __init__(self):
        self.returned_sizes, self.grants = [], {}

        def lifespan():
            yield self.returned_sizes

        registry = ToolRegistry([write, read], lifespan=lifespan)
        super().__init__(registry, POLICY % "ALLOW", settings={"embedded": {"partitions": 1}})

    async def start_calls(self, tenant, name, arguments_list):
        gateway = await self.gateway(tenant)
        grant = self.grants[tenant] = self.grants.get(tenant) or await self.grant(tenant=tenant)
        return [
            asyncio.create_task(gateway.call(name, arguments, grant=grant)) for arguments in arguments_list
        ]

    async def start_writes(self, tenant, numbers, memo=""):
        return await self.start_calls(
            tenant, "write", [{"number": number, "memo": memo} for number in numbers]
        )

    async def restart_without(self, stage):
        await self.stop_replicas()
        await self.start_replica(*set(select_stage_instances(self.config, ["all"])) - {stage})

    async def read_messages(self, topic, kind="call"):
        return [
            message
            for record in await self.read_records(topic)
            for message in record_batch.iter_valid_messages(record.value)
            if message["kind"] == kind
        ]

    async def wait_for_messages(self, topic, count, kind="call"):
        async def has_messages():
            return len(await self.read_messages(topic, kind)) >= count

        await wait_until(has_messages)
        return await self.read_messages(topic, kind)


@pytest.fixture
async def sandbox(monkeypatch):
    monkeypatch.setattr(admission, "SHARED_WINDOW_BYTES", WINDOW_CALLS * 4096)
    monkeypatch.setattr("gateline.stream.flow_window.PROBE_TIMEOUT_MS", 20 * PROBE_TIMEOUT_MS)
    async with SharedPartition() as sandbox:
        yield sandbox


async def gather_codes(calls):
    return [result.code for result in await asyncio.gather(*calls)]


async def start_flood(sandbox, memo=""):
    """Send globex's call, 20 of acme's and another of globex's, while the policy gate is stopped."""
    await sandbox.restart_without("policy")
    calls = []
    for tenant, numbers in [("globex", [0]), ("acme", range(20)), ("globex", [1])]:
        calls += await sandbox.start_writes(tenant, numbers, memo if tenant == "acme" else "")
        await sandbox.wait_for_messages("to.budget", len(calls))
    return calls


@pytest.mark.parametrize(
    ("memo", "admitted_count"), [("", WINDOW_CALLS), ("x" * 20_000, 1)], ids=["calls", "bytes"]
)
@pytest.mark.parametrize("crash", [False, True])
async def test_a_call_overtakes_another_tenants_flood_which_keeps_its_order(
    sandbox, memo, admitted_count, crash
):
    calls = await start_flood(sandbox, memo)
    admitted = await sandbox.wait_for_messages("to.idempotency", admitted_count + 2)
    assert [call["tenant"] for call in admitted] == ["globex", *["acme"] * admitted_count, "globex"]
    if crash:
        await sandbox.crash_replicas()
    await sandbox.start_replica(*() if crash else ["policy"])
    assert await gather_codes(calls) == [None] * 22
    proposed, dispatched = [
        [call["ref"] for call in await sandbox.read_messages(topic) if call["tenant"] == "acme"]
        for topic in ("to.budget", "execute.desk")
    ]
    assert dispatched == list(dict.fromkeys(proposed))


@pytest.mark.parametrize(("memo", "is_paused"), [("", False), ("x" * 2**16, True)], ids=["small", "large"])
async def test_only_large_queued_calls_are_separated_by_pauses(sandbox, monkeypatch, memo, is_paused):
    pause_times = []
    monkeypatch.setattr(FlowWindow, "pause_sending", lambda _, now: pause_times.append(now))
    calls = await start_flood(sandbox, memo)
    await sandbox.start_replica("policy")
    assert await gather_codes(calls) == [None] * 22
    assert bool(pause_times) == is_paused


async def test_a_tenant_that_is_alone_has_a_large_window(sandbox):
    await sandbox.restart_without("policy")
    earlier_calls = await sandbox.start_writes("globex", [0])
    await sandbox.wait_for_messages("to.idempotency", 1)
    sandbox.log.advance_clock(61_000)
    calls = await sandbox.start_writes("acme", range(20))
    await sandbox.wait_for_messages("to.idempotency", 21)
    await sandbox.start_replica("policy")
    assert await gather_codes(earlier_calls + calls) == [None] * 21


@pytest.mark.parametrize(
    ("probe_type", "name", "arguments_list"),
    [
        (AdmissionProbe, "write", [{"number": number} for number in range(3 * WINDOW_CALLS)]),
        (OutputProbe, "read", [{"size": LARGE}] * 3),
    ],
    ids=["admission", "output"],
)
async def test_a_lost_probe_does_not_stall_a_tenant(sandbox, monkeypatch, probe_type, name, arguments_list):
    send_message, lost_probes = StageContext.send_message, []

    def drop_probes(context, stage, partition, message, **options):
        if isinstance(message, probe_type):
            return lost_probes.append(message)
        return send_message(context, stage, partition, message, **options)

    monkeypatch.setattr(StageContext, "send_message", drop_probes)
    monkeypatch.setattr("gateline.stream.flow_window.PROBE_TIMEOUT_MS", 50)
    monkeypatch.setattr(admission, "_PROBE_POLL_MS", 10)
    monkeypatch.setattr("gateline.stages.executor.stage._QUEUE_POLL_MS", 10)
    await gather_codes(await sandbox.start_writes("globex", [0]))
    assert set(await gather_codes(await sandbox.start_calls("acme", name, arguments_list))) == {None}
    assert len(lost_probes) >= 2


async def test_a_queued_call_on_which_the_gate_fails_is_the_only_one_refused(sandbox, monkeypatch):
    get_charges = budget._get_charges

    def fail_on_two_calls(envelope, context):
        if envelope.parse_request()["arguments"]["number"] in (10, 11):
            raise KeyError("planted")
        return get_charges(envelope, context)

    monkeypatch.setattr(budget, "_get_charges", fail_on_two_calls)
    calls = await start_flood(sandbox)
    await sandbox.start_replica("policy")
    assert await gather_codes(calls) == [None] * 11 + ["internal_error"] * 2 + [None] * 9


@pytest.fixture
def policy_released(monkeypatch):
    """The evaluation of acme's calls waits for this event."""
    decide, released = PolicyEngines.decide, asyncio.Event()

    async def decide_slowly(engines, bundle, inputs, timeout):
        if inputs[0]["actor"]["tenant"] == "acme":
            await released.wait()
        return await decide(engines, bundle, inputs, timeout)

    monkeypatch.setattr(PolicyEngines, "decide", decide_slowly)
    return released


@pytest.mark.parametrize("crash", [False, True])
async def test_a_slow_policy_delays_only_its_tenant_whose_calls_keep_their_order(
    sandbox, policy_released, crash
):
    calls = await sandbox.start_writes("acme", [0])
    await sandbox.wait_for_messages("to.policy", 1)
    calls += await sandbox.start_calls("acme", "read", [{"size": 1}])
    calls += await sandbox.start_writes("acme", [1])
    proposed = await sandbox.wait_for_messages("to.policy", 3)
    assert await gather_codes(await sandbox.start_writes("globex", [0])) == [None]
    assert [call["tenant"] for call in await sandbox.read_messages("execute.desk")] == ["globex"]
    if crash:
        await sandbox.crash_replicas()
        await sandbox.start_replica()
    policy_released.set()
    assert await gather_codes(calls) == [None] * 3
    dispatched = (await sandbox.read_messages("execute.desk"))[1:]
    assert [call["ref"] for call in dispatched] == [call["ref"] for call in proposed]


async def test_a_late_decision_is_discarded_if_the_policy_has_changed(sandbox, policy_released):
    calls = await sandbox.start_writes("acme", [0])
    await sandbox.wait_for_messages("to.policy", 1)
    await gather_codes(await sandbox.start_writes("globex", [0]))
    (sandbox.data_directory / "policy" / "policy.rego").write_text(POLICY % "DENY")
    await sandbox.apply_config()
    assert await gather_codes(await sandbox.start_writes("globex", [1])) == ["policy_denied"]
    policy_released.set()
    assert await gather_codes(calls) == ["policy_denied"]


async def test_large_outputs_are_bounded_and_small_results_overtake_them(sandbox, monkeypatch):
    monkeypatch.setattr(output_limits, "MAX_HELD_BYTES", 2 * LARGE)
    monkeypatch.setattr(admission, "SHARED_WINDOW_BYTES", 2**20)
    await sandbox.restart_without("settlement")
    calls = await sandbox.start_calls("acme", "read", [{"size": LARGE}])
    await sandbox.wait_for_messages("outcomes.desk", 1, "finished")
    calls += await sandbox.start_calls("acme", "read", [{"size": LARGE}] * 5)
    await wait_until(lambda: len(sandbox.returned_sizes) >= 3)
    calls += await sandbox.start_calls("globex", "read", [{"size": 1}])
    calls += await sandbox.start_writes("acme", [0])
    reports = await sandbox.wait_for_messages("outcomes.desk", 3, "finished")
    assert sorted(len(report["output"] or "") for report in reports) == [0, 1, LARGE]
    assert sandbox.returned_sizes.count(LARGE) == 3
    await sandbox.start_replica("settlement")
    assert await gather_codes(calls) == [None] * 8


@pytest.mark.parametrize(("is_alone", "resume_time", "output_count"), [(False, 600, 1), (True, 300, 12)])
def test_large_outputs_leave_idle_time_unless_their_tenant_is_alone(is_alone, resume_time, output_count):
    window = output_limits.OutputWindow()
    position = window.record_send(LARGE, 0)
    assert not window.has_capacity(300)
    window.acknowledge_probe(OutputProbe("acme", position, 0, is_tenant_alone=is_alone), 300)
    assert next(now for now in range(300, 1000) if window.has_capacity(now)) == resume_time
    for _ in range(output_count):
        assert window.has_capacity(resume_time)
        window.record_send(LARGE, resume_time)
    assert not window.has_capacity(resume_time)


async def test_an_output_probe_tells_the_executor_whether_its_tenant_is_alone(sandbox):
    for probe_count, tenant in enumerate(["acme", "globex"], 1):
        await gather_codes(await sandbox.start_calls(tenant, "read", [{"size": LARGE}]))
        probes = await sandbox.wait_for_messages("execute.desk", probe_count, "output_probe")
    assert [probe.get("is_tenant_alone", False) for probe in probes] == [True, False]


def test_concurrency_doubles_until_a_tools_first_output_shows_its_size():
    now = 0
    limits = output_limits.OutputLimits(lambda: now)

    def get_concurrency():
        return next((count for count in range(100) if not limits.has_capacity("acme", "read", count)), None)

    limits.record_launch("acme", "read")
    assert get_concurrency() == 4
    now += 2 * output_limits.RAMP_INTERVAL_MS
    assert get_concurrency() == 16
    limits.record_output("acme", "read", 100)
    assert get_concurrency() is None
