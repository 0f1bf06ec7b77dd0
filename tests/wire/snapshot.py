"""Writes a snapshot of a deployment that was killed with a call at every point of the pipeline.

Run it as `python tests/wire/snapshot.py FILE`, with the version that writes the format on `PYTHONPATH`:
64ac05f for format 1, f26b449 for 2, cec3c88 for 3 and e231c1c for 4. The snapshot of a named format must not
be regenerated. Its keys are test keys.
"""

import asyncio
import json
import sys
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from gateline import SideEffect, ToolRegistry, tool
from gateline.testing import Sandbox
from gateline.tools import RegistryToolset

RULES = """package gateline
default decision := {"effect": "ALLOW"}
decision := {"effect": "REQUIRE_APPROVAL"} if input.action.arguments.amount > 100
"""
SETTINGS = {
    "tenants": {"acme": {"approvers": ["alice"]}},
    "tools": {
        name: {"source": "tools:registry", "workers": worker_count}
        for name, worker_count in {"payments": 1, "transfers": 2, "reports": 2, "removed": 1}.items()
    },
}
GATES = ["grant", "tenant", "capability", "schema", "budget", "idempotency", "policy"]
BUDGET = 1000


def create_toolsets(ledger, *, is_blocking=False):
    """Each tool appends `name` to `ledger`. With `is_blocking`, it never returns if `name` has "running"."""

    async def record_run(name):
        ledger.append(name)
        if is_blocking and "running" in name:
            await asyncio.Event().wait()
        if is_blocking and name.startswith("unknown"):
            raise ConnectionError
        return name

    write_options = {"capability": "bank", "side_effect": SideEffect.WRITE, "idempotency_key": ["name"]}

    @tool(**write_options, cost={"usd": "amount"})
    async def send_payment(name: str, amount: int) -> str:
        return await record_run(name)

    @tool(**write_options, timeout=0.2 if is_blocking else 30)
    async def send_transfer(name: str) -> str:
        return await record_run(name)

    @tool(capability="bank", side_effect=SideEffect.READ)
    async def get_balance(name: str) -> str:
        return await record_run(name)

    @tool(capability="bank", side_effect=SideEffect.READ)
    async def get_report(name: str) -> str:
        return await record_run(name)

    @tool(**write_options, cost={"usd": "amount"})
    async def send_refund(name: str, amount: int) -> str:
        return await record_run(name)

    tools = {
        "payments": [send_payment],
        "transfers": [send_transfer, get_balance],
        "reports": [get_report],
        "removed": [send_refund],
    }
    return {name: RegistryToolset(ToolRegistry(functions)) for name, functions in tools.items()}


def remove_toolset(sandbox):
    tools = {name: settings for name, settings in sandbox.config.tools.items() if name != "removed"}
    sandbox.config = replace(sandbox.config, tools=tools)
    del sandbox.toolsets["removed"]


def get_attribute(owner, *names):
    """Return the first of `names` that `owner` has. The names differ between versions."""
    return next(getattr(owner, name) for name in names if hasattr(owner, name))


class Workload:
    def __init__(self, sandbox, grant):
        self.sandbox, self.grant, self.call_ids, self.replicas = sandbox, grant, {}, {}

    async def start_stage(self, name):
        self.replicas[name] = await get_attribute(self.sandbox, "start_replica", "start")(name)

    async def kill_stages(self, *names):
        for name in names:
            if replica := self.replicas.pop(name, None):
                await get_attribute(replica, "crash_stages", "crash")()

    async def propose_call(self, tool_name, name, amount=10):
        arguments = {"name": name}
        if tool_name in ("send_payment", "send_refund"):
            arguments["amount"] = amount
        self.call_ids[name] = (await self.sandbox.call(tool_name, arguments, grant=self.grant, timeout=0)).id
        await asyncio.sleep(0.5)

    async def send_verdict(self, send_request):
        """The request is cancelled if a killed stage leaves it without a receipt."""
        await asyncio.wait([task := asyncio.create_task(send_request)], timeout=0.5)
        task.cancel()

    async def run_steps(self):
        sandbox, executors = self.sandbox, [f"executor.{name}" for name in SETTINGS["tools"]]
        await get_attribute(sandbox, "stop_replicas", "stop")()
        settlement = ["settlement"] if "to.settlement" in sandbox.log.topics else []
        for name in [*GATES, *executors, *settlement, "verdict", "approval", "audit"]:
            await self.start_stage(name)
        alice, gateway = await sandbox.approver(), await sandbox.gateway()
        for name in ("finished", "unknown", "unknown-resolved"):
            await self.propose_call("send_payment", name)
        for name in ("parked", "approved", "verdict-unread", "verdict-verified", "withdrawn"):
            await self.propose_call("send_payment", name, 101)
        await self.propose_call("send_transfer", "unknown-running")
        await self.propose_call("get_balance", "read-running")
        # After a restart with one worker, one second attempt runs and the other is queued.
        for name in ("retry-running-1", "retry-running-2"):
            await self.propose_call("get_report", name)
        await self.kill_stages("executor.reports")
        tools = sandbox.config.tools | {"reports": replace(sandbox.config.tools["reports"], workers=1)}
        sandbox.config = replace(sandbox.config, tools=tools)
        await self.start_stage("executor.reports")
        await self.kill_stages("audit", *settlement)
        for name in ("running", "queued-1", "queued-2"):
            await self.propose_call("send_payment", name)
        for name in ("removed-running", "removed-queued"):
            await self.propose_call("send_refund", name)
        await self.kill_stages(*executors)
        await self.propose_call("send_payment", "at-executor")
        await self.propose_call("send_refund", "removed-unread")
        for gate in reversed(GATES):
            await self.kill_stages(gate)
            await self.propose_call("send_payment", f"at-{gate}")
            if gate == "budget":
                # It re-enters at the budget gate behind a call with a higher ref.
                await self.send_verdict(alice.approve(self.call_ids["approved"]))
                await self.send_verdict(alice.resolve(self.call_ids["unknown-resolved"], done=True))
                await self.kill_stages("approval")
                await self.send_verdict(alice.approve(self.call_ids["verdict-verified"]))
                await self.send_verdict(gateway.withdraw(self.call_ids["withdrawn"]))
                await self.kill_stages("verdict")
                await self.send_verdict(alice.approve(self.call_ids["verdict-unread"]))
        remove_toolset(sandbox)
        await get_attribute(sandbox, "apply_config", "apply")()


async def read_retained_records(sandbox):
    """Return the records by topic, as after compaction of state topics and deletion of processed input."""
    read_records = get_attribute(sandbox, "read_records", "records")
    topics = {topic: await read_records(topic) for topic in sorted(sandbox.log.topics)}
    for topic in [topic for topic in topics if topic.startswith("state.")]:
        latest = {record.key: record for record in topics[topic]}
        topics[topic] = [record for record in topics[topic] if record.value and latest[record.key] is record]
        input_topic = topic.replace("state.executor.", "execute.").replace("state.", "to.")
        if input_topic in topics and b"position" in latest:
            offset = json.loads(latest[b"position"].value)["offset"]
            topics[input_topic] = [record for record in topics[input_topic] if record.offset >= offset]
    return topics


async def write_snapshot(file):
    """The first line has the metadata, and each further line one record."""
    toolsets, now = create_toolsets([], is_blocking=True), datetime(2030, 1, 1, tzinfo=UTC)
    async with Sandbox(toolsets, RULES, settings=SETTINGS, now=now) as sandbox:
        workload = Workload(sandbox, await sandbox.grant(budget={"usd": BUDGET}))
        await workload.run_steps()
        home = get_attribute(sandbox, "data_directory", "home")
        metadata = {
            "grant": workload.grant,
            "calls": workload.call_ids,
            "time": get_attribute(sandbox.log, "get_time_ms", "time")(),
            "ends": {
                topic: len(get_attribute(partition_log, "records", "entries"))
                for topic, (partition_log,) in sorted(sandbox.log.topics.items())
            },
            "credentials": {
                path.relative_to(home).as_posix(): json.dumps(json.loads(path.read_text()))
                for path in sorted(home.glob("credentials/**/*.json"))
            },
        }
        records = [
            {
                "topic": topic,
                "offset": record.offset,
                "timestamp": record.timestamp,
                "key": record.key and record.key.decode(),
                "value": record.value and record.value.decode(),
                "headers": {name: value.decode() for name, value in record.headers},
            }
            for topic, topic_records in (await read_retained_records(sandbox)).items()
            for record in topic_records
        ]
    file.write_text("".join(json.dumps(line) + "\n" for line in (metadata, *records)))


if __name__ == "__main__":
    asyncio.run(write_snapshot(Path(sys.argv[1])))
