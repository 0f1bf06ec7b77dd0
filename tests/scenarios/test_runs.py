"""The agent loop on real Kafka and OPA."""

import asyncio
import itertools
import os
import signal
import sys
from asyncio.subprocess import PIPE
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pytest

from gateline import Code, Gateway
from gateline.agent import (
    Agent,
    Memory,
    RunInterrupted,
    ScriptedModel,
    Stop,
    ToolCall,
    list_runs,
    load_run,
    memory_tools,
    replay_run,
)
from gateline.agent.tracing import to_trace_id
from gateline.auditor import erase
from gateline.core.settings import ToolsetSettings
from gateline.testing import Sandbox
from gateline.tools import RegistryToolset
from tests.agent.billing_tools import POLICY, READ_CALL, BillingTools, make_note_call, make_pay_call
from tests.deployment import KafkaDeployment, wait_until

DELETE = ToolCall("delete", {"name": "books"})
CRASH_POINT_COUNT = 32
"""The number of crash points that the run in `run_with_crash` passes."""


@pytest.fixture(scope="module")
async def deployment(kafka, opa, tmp_path_factory):
    agent_tools = BillingTools()
    deployment = KafkaDeployment(tmp_path_factory.mktemp("project"), kafka, opa, agent_tools.registry, POLICY)
    deployment.config = replace(
        deployment.config,
        tools=deployment.config.tools | {"memory": ToolsetSettings("gateline.agent:memory_tools")},
    )
    deployment.toolsets["memory"] = RegistryToolset(memory_tools)
    deployment.get_replica_toolsets = lambda: deployment.toolsets
    async with deployment:
        await deployment.start_replica()
        deployment.agent_tools, deployment.token = agent_tools, await deployment.grant()
        yield deployment


class InjectedCrash(BaseException):
    pass


class CrashingGateway:
    """A gateway that raises `InjectedCrash` at crash point `crash_index`. Each commit and call is one."""

    def __init__(self, gateway, crash_index):
        self._gateway, self._crash_index, self._crash_point_counter = gateway, crash_index, itertools.count()
        self.log, self.run_id = self, None

    def __getattr__(self, name):
        return getattr(self._gateway if hasattr(self._gateway, name) else self._gateway.log, name)

    def pass_crash_point(self):
        if next(self._crash_point_counter) == self._crash_index:
            raise InjectedCrash

    async def call(self, *arguments, **options):
        result = await self._gateway.call(*arguments, **options)
        self.pass_crash_point()
        return result

    async def open_writer(self, transactional_id):
        self.run_id = transactional_id.rpartition(".")[2]
        writer = await self._gateway.log.open_writer(transactional_id)
        write = writer.write_records

        async def write_then_crash(records):
            await write(records)
            self.pass_crash_point()

        writer.write_records = write_then_crash
        return writer


async def run_with_crash(deployment, tag, crash_index):
    """Run an agent that makes every kind of call, crash it once, and resume it.

    Returns whether it crashed, its observable outcome, and the run.
    """
    script = [
        [ToolCall("read", {"page": tag}), ToolCall("draft", {"text": tag})],
        [
            make_pay_call(f"{tag}small"),
            make_note_call(tag),
            make_pay_call(f"{tag}refused", account="closed"),
            ToolCall("delete", {"name": tag}),
        ],
        make_pay_call(f"{tag}large", 500),
        "Done.",
    ]
    agent, gateway = Agent(model := ScriptedModel(script)), await deployment.gateway()
    crashing_gateway, has_crashed = CrashingGateway(gateway, crash_index), False

    async def resume_on_crash(run_coroutine):
        nonlocal has_crashed
        with suppress(InjectedCrash):
            return await run_coroutine
        has_crashed = True
        return await agent.resume(
            gateway, crashing_gateway.run_id, grant=deployment.token, wait=0 if is_before_approval else 60
        )

    is_before_approval = True
    run = await resume_on_crash(agent.run(crashing_gateway, "Pay.", grant=deployment.token, as_of="now"))
    await (await deployment.approver()).approve(run.waiting_for)
    await gateway.wait(run.waiting_for)  # A resume that finds the call still open commits once more.
    is_before_approval = False
    run = await resume_on_crash(agent.resume(crashing_gateway, run.id, grant=deployment.token, wait=60))
    effects = [
        (tool, name.removeprefix(tag))
        for tool, name in deployment.agent_tools.executed
        if name.startswith(tag)
    ]
    model_messages = [message.text.replace(tag, "") for message in model.requests[-1].messages]
    return (
        has_crashed,
        (
            run.stop,
            effects,
            deployment.agent_tools.read_pages.count(tag),
            len(model.requests),
            model_messages,
        ),
        run,
    )


@pytest.mark.timeout(600)
@pytest.mark.long
async def test_a_run_that_crashes_at_any_point_ends_like_an_uninterrupted_one(deployment):
    trials = await asyncio.gather(
        *(run_with_crash(deployment, f"trial{n}-", n) for n in range(CRASH_POINT_COUNT + 1))
    )
    assert [has_crashed for has_crashed, _, _ in trials] == [True] * CRASH_POINT_COUNT + [False], (
        "update CRASH_POINT_COUNT"
    )
    _, baseline, _ = trials[-1]
    stop, effects, reads, model_calls, _ = baseline
    assert (stop, len(effects), reads, model_calls) == (Stop.COMPLETED, 5, 1, 4)
    for crash_index, (_, outcome, _) in enumerate(trials):
        assert outcome[-1] == baseline[-1], f"the model's input differs after crash point {crash_index}"
        assert outcome == baseline
    decision_counts = Counter(
        e["trace"] for e in await deployment.read_journal() if e["type"] in ("refused", "parked")
    )
    assert {decision_counts[run.trace_id] for _, _, run in trials} == {2}


SLOW_PAYMENT_SCRIPT = """
import asyncio
from gateline import Gateway
from gateline.agent import Agent, ScriptedModel, ToolCall

async def main():
    model = ScriptedModel([ToolCall("pay", {"invoice": "slow", "account": "GB11", "amount": 5})])
    async with Gateway.connect(tenant="acme") as gateway:
        await Agent(model, call_timeout=600).run(
            gateway, "Pay.", grant=input(), as_of="now", on_start=lambda run: print(run.id, flush=True)
        )

asyncio.run(main())
"""


async def test_a_run_whose_process_is_killed_during_its_write_gets_that_writes_result(deployment):
    deployment.agent_tools.payment_unblocked.clear()
    options = {
        "stdin": PIPE,
        "stdout": PIPE,
        "env": os.environ | {"GATELINE_HOME": str(deployment.data_directory)},
    }
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", SLOW_PAYMENT_SCRIPT, **options)
    try:
        process.stdin.write(f"{deployment.token}\n".encode())
        run_id = (await process.stdout.readline()).decode().strip()
        assert run_id, "the run did not start"
        await wait_until(lambda: ("pay", "slow") in deployment.agent_tools.executed)
    finally:
        process.kill()
    assert await process.wait() == -signal.SIGKILL

    async def has_joined():
        return any(
            e["type"] == "joined" and e["trace"] == to_trace_id(run_id)
            for e in await deployment.read_journal()
        )

    agent = Agent(model := ScriptedModel(["never asked for", "Done."]))
    second = asyncio.create_task(agent.resume(await deployment.gateway(), run_id, grant=deployment.token))
    await wait_until(has_joined)
    deployment.agent_tools.payment_unblocked.set()
    assert (await second).actions[0].result.output.unwrap_untrusted() == {"paid": "slow"}
    assert (deployment.agent_tools.executed.count(("pay", "slow")), len(model.requests)) == (1, 1)


async def test_a_resume_elsewhere_fences_the_first_driver(deployment):
    started, release = asyncio.Future(), asyncio.Event()

    async def build_context(run, action):
        started.set_result(run.id)
        await release.wait()
        return {}

    script, credential = [make_note_call("fenced"), "Done."], deployment.load_credential("harness")
    slow_agent = Agent(ScriptedModel(script), context=build_context)
    first = asyncio.create_task(
        slow_agent.run(await deployment.gateway(), "Note.", grant=deployment.token, as_of="now")
    )
    async with Gateway(credential) as second_gateway:
        run = await Agent(ScriptedModel(script)).resume(second_gateway, await started, grant=deployment.token)
    release.set()
    with pytest.raises(RunInterrupted):
        await first
    assert deployment.agent_tools.executed.count(("note", "fenced")) == 1
    assert await load_run(await deployment.gateway(), run.id) == run


async def test_replaying_a_run_with_a_denied_delete_calls_no_tool(deployment):
    gateway, model = (
        await deployment.gateway(),
        ScriptedModel([READ_CALL, DELETE, make_note_call("kept"), "Could not."]),
    )
    trace_id = (await Agent(model).run(gateway, "Tidy up.", grant=deployment.token, as_of="now")).trace_id
    run = await load_run(gateway, trace_id)
    assert run.actions[1].result.code is Code.POLICY_DENIED
    before = (
        [*deployment.agent_tools.executed],
        [*deployment.agent_tools.read_pages],
        len(model.requests),
        len(await deployment.read_journal()),
    )
    same_policy_replay = await replay_run(run, Sandbox(deployment.agent_tools.registry, POLICY))
    lenient_policy_replay = await replay_run(
        run, Sandbox(deployment.agent_tools.registry, POLICY.replace('"delete"', '"other"'))
    )
    assert [difference for difference in same_policy_replay.differences if difference.what == "call"] == []
    assert (lenient_policy_replay.differences[-1].step, lenient_policy_replay.differences[-1].now) == (
        2,
        "allowed",
    )
    assert before == (
        deployment.agent_tools.executed,
        deployment.agent_tools.read_pages,
        len(model.requests),
        len(await deployment.read_journal()),
    )


async def test_the_memory_toolset_reaches_its_topic_and_erasure_reaches_run_and_memory(deployment):
    gateway = await deployment.gateway()
    recall = ToolCall("recall", {"query": "tea"})
    model = ScriptedModel([ToolCall("remember", {"text": "Ann likes tea"}), recall, "Noted."])
    run = await Agent(model).run(
        gateway, "Note.", grant=deployment.token, as_of="now", context={"subject": "ann"}
    )
    assert "Ann likes tea" in model.requests[-1].messages[-1].text
    async with Memory.of(gateway) as memory:
        assert len(await memory.search("tea", as_of="2999-01-01T00:00:00Z")) == 1
        await erase(deployment.operator, "acme", subject="ann")
        assert await memory.search("tea", as_of="2999-01-01T00:00:00Z") == []
    second_recall = await gateway.call(
        recall.tool, recall.arguments, grant=deployment.token, context={"subject": "ann"}
    )
    assert second_recall.output.unwrap_untrusted() == []
    assert (await load_run(gateway, run.id)).erased
    assert (await list_runs(gateway, run.started))[-1].id == run.id
