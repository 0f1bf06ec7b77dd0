"""`status` fails for each reason that calls cannot flow, and names it."""

import asyncio
from unittest.mock import patch

import pytest

from gateline import Code, SideEffect, ToolRegistry, tool
from gateline.core.chain import verify_chain
from gateline.core.errors import UnavailableError
from gateline.embedded.opa import OpaServer
from gateline.engines import monitor
from gateline.oncall import problems
from gateline.oncall.dead_letters import list_dead_letters
from gateline.oncall.status import read_status
from gateline.stages.audit import AuditStage
from gateline.stream import task
from gateline.stream.kafka.groups import classify_partitions
from tests.deployment import KafkaDeployment, wait_until


@tool(capability="pay", side_effect=SideEffect.WRITE, idempotency_key=["order"])
async def pay(order: str) -> str:
    return order


REGISTRY = ToolRegistry([pay])


async def wait_for_problems(deployment, *expected_codes):
    """Return the problems' messages, once their codes are `expected_codes`."""
    async with asyncio.timeout(90):
        while True:
            status = await read_status(deployment.operator)
            if tuple(problem["code"] for problem in status["problems"]) == expected_codes:
                assert status["ok"] == (not expected_codes)
                return "\n".join(problem["message"] for problem in status["problems"])
            await asyncio.sleep(0.5)


async def make_payment(deployment, order, tenant="acme"):
    gateway, grant = await deployment.gateway(tenant), await deployment.grant(tenant=tenant)
    return await gateway.call("pay", {"order": order}, grant=grant, timeout=60)


async def test_stopped_stages_a_missing_executor_and_deleted_topics_are_named(deploy):
    async with deploy(REGISTRY, replicas=0) as deployment:
        message = await wait_for_problems(deployment, "stage_stopped")
        assert all(name in message for name in ("grant", "settlement", "audit", "executor.desk"))
        deleted_topics = ["audit.acme", "execute.desk", "payloads.globex", "state.budget", "to.policy"]
        await deployment.operator._admin.delete_topics(deleted_topics)
        assert ", ".join(deleted_topics) in await wait_for_problems(
            deployment, "topic_missing", "stage_stopped"
        )
        lines = await deployment.apply_config()
        assert sum("warning: topic audit.acme had been deleted" in line for line in lines) == 1
        await deployment.start_replica("gates")
        assert await wait_for_problems(deployment, "stage_stopped") == "not running: executor.desk"


async def test_a_stage_that_keeps_restarting_is_stuck_and_gives_its_error(deploy, monkeypatch):
    process_batch = AuditStage.process_batch
    async with deploy(REGISTRY) as deployment:
        (runner,) = [
            runner for runner in deployment.replicas[0].pipeline.runners if runner.spec.name == "audit"
        ]

        async def fail_on_messages(stage, messages, context):
            if context.control is runner.tables.control and list(messages):
                raise UnavailableError("the head key is missing")
            await process_batch(stage, messages, context)

        with patch.object(AuditStage, "process_batch", fail_on_messages), monkeypatch.context() as context:
            context.setattr(problems, "STUCK_LAG_SECONDS", 7)
            await deployment.grant()
            message = await wait_for_problems(deployment, "stage_stuck")
        assert message.startswith("audit is stuck") and message.endswith("because the head key is missing")
        await wait_for_problems(deployment)


async def test_opa_is_reported_while_it_is_down_although_no_call_arrives(tmp_path, kafka, monkeypatch):
    monkeypatch.setattr(task, "_OFFSET_COMMIT_INTERVAL_MS", 500)
    monkeypatch.setattr(monitor, "_MIN_PROBE_INTERVAL", 0)
    server = OpaServer(tmp_path / "opa")
    try:
        async with KafkaDeployment(tmp_path, kafka, await server.start_server(), REGISTRY) as deployment:
            await deployment.start_replica()
            await server.stop_server()
            message = await wait_for_problems(deployment, "dependency_unavailable")
            assert message.startswith("policy refuses calls") and "cannot reach OPA" in message
            assert (await make_payment(deployment, "a")).code is Code.POLICY_ERROR
            await server.start_server()
            await wait_for_problems(deployment)
    finally:
        await server.stop_server()


@pytest.mark.long
async def test_a_tenant_without_its_audit_trail_is_refused_until_apply_and_others_are_served(deploy):
    async with deploy(REGISTRY) as deployment:
        assert (await make_payment(deployment, "before")).ok
        grant, original_chain = await deployment.grant(), await deployment.chain("acme")
        await deployment.operator._admin.delete_topics(["audit.acme", "payloads.acme"])
        await (await deployment.gateway("acme")).call("pay", {"order": "after"}, grant=grant, timeout=60)

        async def has_dropped_payloads():
            return "payloads.acme" in {
                entry["topic"] for entry in await list_dead_letters(deployment.operator)
            }

        await wait_until(has_dropped_payloads)
        gateway = await deployment.gateway("acme")
        refused = await gateway.call("pay", {"order": "refused"}, grant=grant, timeout=60)
        assert refused.code is Code.AUDIT_UNAVAILABLE
        assert (await make_payment(deployment, "other", "globex")).ok
        assert "audit.acme, payloads.acme" in await wait_for_problems(deployment, "topic_missing")
        await deployment.apply_config()
        await wait_for_problems(deployment)
        assert (await make_payment(deployment, "refused")).ok
        chain = await deployment.chain("acme")
        assert chain[: len(original_chain)] == original_chain and verify_chain(chain).ok


@pytest.mark.parametrize(
    ("leader", "in_sync_replicas", "expected"),
    [(0, [0, 1], "online"), (0, [0], "under_replicated"), (-1, [], "offline")],
)
def test_a_topic_is_as_available_as_its_worst_partition(leader, in_sync_replicas, expected):
    healthy = {"leader": 0, "replicas": [0, 1, 2], "isr": [0, 1, 2]}
    assert classify_partitions([healthy, healthy | {"leader": leader, "isr": in_sync_replicas}]) == expected
