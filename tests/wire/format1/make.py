"""Writes the stored records of format version 1: `python -m tests.wire.format1.make`.

Format 1 is released, so the committed files must not be regenerated or edited. Their keys are test keys.
"""

import asyncio
import json
from datetime import UTC, datetime
from pathlib import Path

from gateline import SideEffect, ToolRegistry, tool
from gateline.stream.topology import load_topology
from gateline.testing import Sandbox
from tests.deployment import wait_until

FIXTURE_DIRECTORY = Path(__file__).parent
RULES = """package gateline
default decision := {"effect": "REQUIRE_APPROVAL"}
decision := {"effect": "ALLOW"} if input.action.arguments.amount <= 100
"""
SETTINGS = {"tenants": {"acme": {"approvers": ["alice"], "caps": {"usd": {"max": "5000", "per": "24h"}}}}}


def create_registry(ledger):
    @tool(capability="pay", side_effect=SideEffect.WRITE, idempotency_key=["invoice"], cost={"usd": "amount"})
    async def pay(invoice: str, amount: int) -> str:
        ledger.append(invoice)
        if invoice == "lost":
            raise ConnectionError
        return f"paid {invoice}"

    return ToolRegistry([pay])


async def run_workload(sandbox):
    """Leave one call each finished, unknown, parked and in flight. 90 of the budget of 300 is in use."""
    grant, revoked = await sandbox.grant(budget={"usd": 300}), await sandbox.grant(agent="rogue")
    await sandbox.operator.revoke_agent("rogue", tenant="acme")
    calls = {
        invoice: (await sandbox.call("pay", {"invoice": invoice, "amount": amount}, grant=grant)).id
        for invoice, amount in (("done", 60), ("lost", 20), ("parked", 200))
    }
    await sandbox.wait_until_idle()
    await sandbox.stop_replicas()
    await sandbox.start_replica("grant", "tenant", "capability", "schema", "budget", "idempotency")
    calls["moving"] = (
        await sandbox.call("pay", {"invoice": "moving", "amount": 10}, grant=grant, timeout=0)
    ).id

    async def has_reached_policy_gate():
        return any(
            calls["moving"].encode() in record.value for record in await sandbox.read_records("to.policy")
        )

    await wait_until(has_reached_policy_gate)
    await sandbox.stop_replicas()
    return {"grant": grant, "revoked": revoked, "calls": calls}


async def iter_retained_records(sandbox):
    """Yield the records that remain after compaction of state topics and deletion of processed input."""
    committed_offsets = {}
    for stage_instance in load_topology().get_stage_instances(sandbox.config.tools).values():
        if load_topology().is_trimmed(stage_instance.input):
            positions = [
                record
                for record in await sandbox.read_records(stage_instance.state_topic)
                if record.key == b"position"
            ]
            committed_offsets[stage_instance.input] = json.loads(positions[-1].value)["offset"]
    for topic in sorted(sandbox.log.topics):
        records = [
            record
            for record in await sandbox.read_records(topic)
            if record.offset >= committed_offsets.get(topic, 0)
        ]
        if topic.startswith("state."):
            latest = {record.key: record for record in records}
            records = [record for record in records if record.value and latest[record.key] is record]
        for record in records:
            yield {
                "topic": topic,
                "offset": record.offset,
                "timestamp": record.timestamp,
                "key": record.key and record.key.decode(),
                "value": record.value and record.value.decode(),
                "headers": {name: value.decode() for name, value in record.headers},
            }


async def main():
    async with Sandbox(
        create_registry([]), RULES, settings=SETTINGS, now=datetime(2030, 1, 1, tzinfo=UTC)
    ) as sandbox:
        metadata = await run_workload(sandbox)
        metadata["time"] = sandbox.log.get_time_ms()
        metadata["ends"] = {
            topic: len(partition_log.records)
            for topic, (partition_log,) in sorted(sandbox.log.topics.items())
        }
        metadata["credentials"] = {
            path.relative_to(sandbox.data_directory).as_posix(): json.dumps(json.loads(path.read_text()))
            for path in sorted(sandbox.data_directory.glob("credentials/**/*.json"))
        }
        lines = [json.dumps(record) + "\n" async for record in iter_retained_records(sandbox)]
    (FIXTURE_DIRECTORY / "records.jsonl").write_text("".join(lines))
    (FIXTURE_DIRECTORY / "deployment.json").write_text(json.dumps(metadata, indent=1) + "\n")


if __name__ == "__main__":
    asyncio.run(main())
