"""A bug in a stage loses no message and stops no other call, whether it raises or kills the process."""

import asyncio
import json
import shutil
from contextlib import contextmanager
from unittest.mock import Mock, patch

import pytest
from typer.testing import CliRunner

from gateline import SideEffect, ToolRegistry, tool
from gateline.cli.commands import status
from gateline.client.credentials import get_credential_path
from gateline.core.call_envelope import Outcome
from gateline.core.messages import Settlement
from gateline.stages.idempotency import keys
from gateline.stream.crash_marker import CrashMarker
from gateline.stream.delivery import Delivery, MessageDeliverer
from gateline.stream.log import Partition
from gateline.stream.position import read_position
from gateline.stream.processor import Processor
from gateline.stream.topology import load_topology
from gateline.testing import Sandbox
from tests.deployment import wait_until
from tests.faults.payment_tools import WorkloadLimits
from tests.faults.worker_deployment import WorkerDeployment

POLICY = """package gateline

decision := {"effect": "REQUIRE_APPROVAL"} if input.action.arguments.order == "parked"

else := {"effect": "ALLOW"}
"""
OPTIONS = {"policy": POLICY, "settings": {"policy": {"timeout": 60}}}


class PaymentService:
    def __init__(self):
        self.orders, self.can_return = [], asyncio.Event()
        self.can_return.set()

        @tool(capability="send_payment", side_effect=SideEffect.WRITE, idempotency_key=["order"], timeout=60)
        async def send_payment(order: str) -> str:
            """Pay."""
            self.orders.append(order)
            await self.can_return.wait()
            if order == "unknown":
                raise ConnectionError
            return order

        self.registry = ToolRegistry([send_payment])


@pytest.fixture
def payments():
    return PaymentService()


@pytest.fixture
async def sandbox(payments):
    async with Sandbox(payments.registry, **OPTIONS) as sandbox:
        yield sandbox


@contextmanager
def fail_settlements(is_affected):
    """Make the idempotency gate raise, after it has changed its state, on each affected settlement."""
    apply_event = keys.apply_event

    def apply_and_raise(event, context):
        apply_event(event, context)
        if isinstance(event, Settlement) and is_affected(event):
            raise KeyError(event.ref)

    with patch.object(keys, "apply_event", apply_and_raise):
        yield


def has_affected_output(settlement):
    return settlement.output == '"affected"'


async def count_quarantined(deployment):
    position = await read_position(deployment.operator.log, Partition("state.idempotency"))
    return position.quarantined_count


@pytest.mark.parametrize("recovery", ["timer", "restart"])
async def test_a_failed_settlement_leaves_no_key_open_once_the_fault_is_gone(sandbox, payments, recovery):
    with fail_settlements(has_affected_output):
        assert (await sandbox.call("send_payment", {"order": "affected"})).ok
        await sandbox.advance("2m")
        assert await count_quarantined(sandbox) == 1
        early_retry = await sandbox.call("send_payment", {"order": "affected"})
        assert early_retry.ok, "a retry joins the call whose key is still open"
    if recovery == "restart":
        await sandbox.crash_replicas()
        await sandbox.start_replica()
    else:
        await sandbox.advance("2m")
    retry = await sandbox.call("send_payment", {"order": "affected"})
    assert (retry.status, payments.orders, await count_quarantined(sandbox)) == ("OK", ["affected"], 0)
    assert [event["type"] for event in await sandbox.read_journal(retry.id)] == ["replayed"]
    assert not await sandbox.read_records("dead-letters")


async def test_the_other_settlements_of_a_failed_batch_are_applied(sandbox, payments):
    orders = [*map(str, range(5)), "affected", *map(str, range(5, 10))]
    with fail_settlements(has_affected_output):
        results = await asyncio.gather(*(sandbox.call("send_payment", {"order": order}) for order in orders))
        assert all(result.ok for result in results)
        await sandbox.wait_until_idle()
        event_types = {}
        for order in orders:
            retry = await sandbox.call("send_payment", {"order": order})
            (event_types[order],) = [event["type"] for event in await sandbox.read_journal(retry.id)]
        assert event_types == dict.fromkeys(orders, "replayed") | {"affected": "joined"}
        other_gateway, other_grant = await sandbox.gateway("globex"), await sandbox.grant(tenant="globex")
        assert (await other_gateway.call("send_payment", {"order": "other"}, grant=other_grant)).ok
    assert sorted(payments.orders) == sorted([*orders, "other"])


async def test_a_redelivered_parked_settlement_does_not_free_the_key_of_a_running_call(sandbox, payments):
    first_grant, second_grant = await sandbox.grant(), await sandbox.grant()
    payments.can_return.clear()
    with fail_settlements(lambda settlement: settlement.outcome is Outcome.PARKED):
        parked = await sandbox.call("send_payment", {"order": "parked"}, grant=first_grant)
        await sandbox.approve(parked)
        await wait_until(lambda: payments.orders)
    sandbox.log.advance_clock(61_000)

    async def is_redelivered():
        return not await count_quarantined(sandbox)

    await wait_until(is_redelivered)
    await sandbox.operator.revoke_grant(first_grant, tenant="acme")
    retry = asyncio.create_task(sandbox.call("send_payment", {"order": "parked"}, grant=second_grant))
    event_count = len(await sandbox.read_journal())

    async def is_retry_decided():
        return len(await sandbox.read_journal()) > event_count

    await wait_until(is_retry_decided)
    payments.can_return.set()
    assert ((await retry).status, payments.orders) == ("OK", ["parked"])


async def test_a_resolution_waits_for_the_quarantined_settlement_of_its_call(sandbox):
    with fail_settlements(lambda settlement: settlement.outcome is Outcome.UNKNOWN):
        unknown = await sandbox.call("send_payment", {"order": "unknown"})
        approver = await sandbox.approver()
        resolution = asyncio.create_task(approver.resolve(unknown.approval_id, done=True))

        async def is_resolution_processed():
            return resolution.done() or await count_quarantined(sandbox) == 2

        await wait_until(is_resolution_processed)
    await sandbox.stop_replicas()
    await sandbox.start_replica()
    await resolution
    assert (await sandbox.wait(unknown)).ok


async def test_status_fails_while_a_message_is_quarantined(deploy, payments):
    async with deploy(payments.registry, replicas=0, **OPTIONS) as deployment:
        other_stages = [name for name in load_topology().stages if name != "idempotency"]
        replica, _ = await asyncio.gather(
            deployment.start_replica("idempotency"), deployment.start_replica(*other_stages)
        )
        arguments = [
            "--json",
            "--credential",
            str(get_credential_path(deployment.data_directory, "operator")),
        ]

        async def run_status():
            result = await asyncio.to_thread(CliRunner().invoke, status.app, arguments)
            (stage,) = [s for s in json.loads(result.stdout)["stages"] if s["name"] == "idempotency"]
            return result, stage

        gateway, grant = await deployment.gateway(), await deployment.grant()
        with fail_settlements(has_affected_output):
            assert (await gateway.call("send_payment", {"order": "affected"}, grant=grant)).ok
            await wait_until(lambda: count_quarantined(deployment))
            result, stage = await run_status()
        assert (result.exit_code, stage["quarantined"], stage["last_error"]["type"]) == (1, 1, "KeyError")
        assert "error: idempotency fails on 1 message" in result.stderr
        await replica.stop_stages()
        await deployment.start_replica("idempotency")
        result, stage = await run_status()
        assert (result.exit_code, stage["quarantined"]) == (0, 0), result.stderr


async def test_a_stage_that_awaits_is_not_blamed_for_the_death_of_another_in_its_process(tmp_path):
    def list_fatal_stages():
        markers = {name: CrashMarker(tmp_path / name) for name in ("policy", "schema")}
        return [name for name, marker in markers.items() if marker.is_fatal("topic", 7, 0)]

    policy, schema = CrashMarker(tmp_path / "policy"), CrashMarker(tmp_path / "schema")
    with policy.mark_messages("topic", 7, 0):
        with schema.mark_messages("topic", 7, 0):
            assert list_fatal_stages() == ["schema"]
            await asyncio.sleep(0)
            assert list_fatal_stages() == ["policy", "schema"]
        assert list_fatal_stages() == ["policy"]
    assert list_fatal_stages() == []


def test_a_queued_call_that_kills_two_processes_gets_its_next_action_and_no_input_is_blamed(tmp_path):
    path, started_actions = tmp_path / "budget", []

    def simulate_death():
        started_actions.append("process")
        shutil.copy(path, tmp_path / "at-death")

    for _ in range(3):
        marker = CrashMarker(path)
        assert not marker.is_suspect("topic", 7)
        deliverer = MessageDeliverer(Processor(), {"topic": Mock()}, marker, Mock(), Mock())
        deliverer._delivery = Delivery(Mock())
        with marker.mark_messages("topic", 7, 0):
            deliverer.process_queued_call("0-1", lambda: None, Mock(side_effect=AssertionError))
            deliverer.process_queued_call("0-2", simulate_death, lambda: started_actions.append("refuse"))
        shutil.copy(tmp_path / "at-death", path)
    assert started_actions == ["process", "process", "refuse"]


@pytest.mark.timeout(400)
async def test_a_call_that_kills_its_stage_twice_is_refused_and_the_rest_of_its_batch_runs(
    tmp_path, kafka, opa
):
    limits = WorkloadLimits(spending_cap=10**9, max_quotes=1, window=8, tool_timeout=30, failure_rate=0)
    orders = ["0", "1", "fatal", "2", "3"]
    async with WorkerDeployment(tmp_path, kafka, opa, limits, partitions=1) as deployment:
        await deployment.start_workers(
            "tests.faults.faulty_worker",
            front="grant tenant capability schema",
            back="budget idempotency policy executor settlement resource",
        )
        gateway, grant = await deployment.gateway(), await deployment.grant()
        options = {"grant": grant, "context": {"region": "eu"}, "timeout": 90}
        results = await asyncio.gather(
            *(gateway.call("send_payment", {"order": order, "amount": 1}, **options) for order in orders)
        )
        assert [result.code for result in results] == [None, None, "internal_error", None, None]
        # This call follows every copy of the fatal call that the restarted gates have sent.
        assert (await gateway.call("send_payment", {"order": "4", "amount": 1}, **options)).ok
        assert (tmp_path / "deaths").read_text() == "xx"
        effects = [
            entry["arguments"]["order"] for entry in deployment.read_ledger() if entry["event"] == "effect"
        ]
        assert sorted(effects) == list("01234")
