"""The Faust app as a process, on real Kafka, with its own credential."""

import asyncio
import os
import sys
from contextlib import aclosing, asynccontextmanager

import orjson
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from gateline import SideEffect, ToolRegistry, tool
from gateline.client.credentials import get_credential_path
from gateline.core.contracts import find_violation
from gateline.core.errors import CredentialError
from gateline.stream.log import Partition, read_last_record
from tests.deployment import wait_until
from tests.record_batches import pack_records


@tool(capability="pay", side_effect=SideEffect.WRITE, idempotency_key=["order"], cost={"usd": "amount"})
def pay_order(order: str, amount: float) -> str:
    """Pay."""
    return order


@pytest.fixture(scope="module")
async def deployment(deploy):
    tenants = {
        "acme": {"approvers": ["alice"], "caps": {"usd": {"max": "1000", "per": "24h"}}},
        "globex": {"approvers": ["gina"]},
    }
    async with deploy(ToolRegistry([pay_order]), settings={"tenants": tenants}, partitions=2) as deployed:
        yield deployed


@asynccontextmanager
async def run_views_process(deployment, *options):
    """Run the views process, and send it SIGKILL on exit."""
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "gateline.views"),
        *(
            get_credential_path(deployment.data_directory, "stage", name="views"),
            deployment.data_directory / "cache",
            *options,
        ),
        cwd=deployment.root,
        env={name: value for name, value in os.environ.items() if name != "GATELINE_CONFIG"},
        stdout=asyncio.subprocess.PIPE,
    )
    try:
        assert await asyncio.wait_for(process.stdout.readline(), 90) == b"ready\n"
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def wait_for_snapshot(deployment, tenant, predicate=lambda _: True):
    log = (await deployment.approver(tenant=tenant)).log

    async def read_matching_snapshot():
        record = await read_last_record(log, Partition(f"views.{tenant}"))
        snapshot = record and record.key == b"snapshot" and orjson.loads(record.value)
        return snapshot and predicate(snapshot) and snapshot

    return await wait_until(read_matching_snapshot)


async def is_outbox_saved(deployment):
    """Whether the views have stored that a notification was delivered."""
    return any(
        b"/notification/" in r.key and not r.value for r in await deployment.read_records("state.views")
    )


async def write_aborted_and_malformed_events(deployment):
    event = {"type": "refused", "tenant": "acme", "call": "x", "ref": "x", "agent": "ghost", "tool": None}
    records = pack_records([event | {"gate": "grant", "code": "grant_invalid"}])
    partition = Partition("journal", (await deployment.gateway()).partition)
    async with aclosing(await deployment.operator.log.open_writer("aborts")) as writer:
        await writer._send_records({partition: list(records)})
        await writer._end_transaction(commit=False)
        malformed_events = [
            {},
            {"tenant": []},
            {"tenant": "a/b", "caps": {}},
            {"tenant": "acme", "call": 1, "ref": 1},
        ]
        await writer.write_records({partition: pack_records(malformed_events)})


@pytest.fixture
async def webhook_requests(deployment):
    """The requests that the configured webhook received. It responds to the first with 503."""
    webhook_requests = []

    async def handle_webhook(request):
        webhook_requests.append((request.headers["Idempotency-Key"], await request.json()))
        return web.Response(status=503 if len(webhook_requests) == 1 else 204)

    receiver = web.Application()
    receiver.router.add_post("/hook", handle_webhook)
    async with TestServer(receiver, host="127.0.0.1") as server:
        (deployment.root / "gateline.toml").write_text(f'[alerts]\nwebhook = "{server.make_url("/hook")}"\n')
        yield webhook_requests


@pytest.mark.long
async def test_each_committed_call_counts_once_across_kills_and_a_rebuild_and_an_alert_is_delivered(
    deployment, webhook_requests
):
    gateway, grant, call_count = await deployment.gateway(), await deployment.grant(), 0
    await write_aborted_and_malformed_events(deployment)

    async def send_calls():
        nonlocal call_count
        while not stop_event.is_set():
            assert (
                await gateway.call("pay_order", {"order": str(call_count), "amount": 0.1}, grant=grant)
            ).ok
            call_count += 1

    stop_event = asyncio.Event()
    caller_task = asyncio.create_task(send_calls())
    for _ in range(2):
        async with run_views_process(deployment) as process:
            await wait_for_snapshot(
                deployment,
                "acme",
                lambda s, previous_count=call_count: s["day"]["totals"]["ran"] > previous_count,
            )
            assert not [c for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"]
    stop_event.set()
    await caller_task
    await gateway.call("nothing", grant=grant)
    async with run_views_process(deployment):
        acme_snapshot = await wait_for_snapshot(
            deployment, "acme", lambda s: s["day"]["totals"]["refused"] and s["lag"]
        )
        globex_snapshot = await wait_for_snapshot(deployment, "globex")
    spent = f"{call_count / 10:g}"
    for period in (acme_snapshot["hour"], acme_snapshot["day"]):
        assert (period["totals"]["ran"], period["totals"]["spend"]) == (call_count, {"usd": spent})
        assert period["refusals"] == [{"gate": "capability", "code": "unknown_tool", "count": 1}]
    assert [(cap["used"], cap["max"]) for cap in acme_snapshot["caps"]] == [(spent, "1000")]
    assert {"grant", "executor.desk", "audit"} <= acme_snapshot["lag"].keys()
    assert find_violation("view", acme_snapshot) is None
    assert globex_snapshot["day"]["totals"]["calls"] == 0

    await gateway.call("nothing", grant=grant)
    small_grant = await deployment.grant(tenant="globex", budget={"usd": 10})
    await (await deployment.gateway("globex")).call(
        "pay_order", {"order": "big", "amount": 9}, grant=small_grant
    )
    async with run_views_process(deployment, "--rebuild"):
        await wait_until(lambda: len(webhook_requests) > 1)
        await wait_until(lambda: is_outbox_saved(deployment))
        rebuilt = await wait_for_snapshot(deployment, "acme", lambda s: s["day"]["totals"]["refused"] == 2)
    assert (rebuilt["day"]["totals"]["ran"], rebuilt["caps"]) == (call_count, acme_snapshot["caps"])
    assert webhook_requests[0] == webhook_requests[1]
    assert webhook_requests[0][1]["text"] == "globex: A grant of agent bot has used 9 of 10 usd."
    (published,) = [r for r in await deployment.read_records("views.globex") if r.key.startswith(b"alert/")]
    assert find_violation("alert", orjson.loads(published.value)) is None

    async with run_views_process(deployment, "--rebuild"):
        await (await deployment.gateway("globex")).call("nothing", grant=small_grant)
        rebuilt = await wait_for_snapshot(deployment, "globex", lambda s: s["day"]["totals"]["refused"])
        assert [alert["cleared"] for alert in rebuilt["alerts"]] == [None]
        await deployment.operator.revoke_grant(small_grant, tenant="globex")
        await wait_until(lambda: webhook_requests[-1][1]["cleared"])
    assert [key for key, _ in webhook_requests[2:]] == [f"{webhook_requests[0][0]}/cleared"]
    health = orjson.loads((await deployment.read_records("health"))[-1].value)
    assert find_violation("health", health) is None


async def test_a_cap_includes_what_a_call_reserves_while_its_executor_is_stopped(deploy):
    tenants = {"acme": {"approvers": ["alice"], "caps": {"usd": {"max": "1000", "per": "24h"}}}}

    def has_usage(used, reserved):
        return lambda s: [(cap["used"], cap["reserved"]) for cap in s["caps"]] == [(used, reserved)]

    async with deploy(ToolRegistry([pay_order]), settings={"tenants": tenants}, replicas=0) as deployment:
        await deployment.start_replica("gates")
        gateway, grant = await deployment.gateway(), await deployment.grant()
        async with run_views_process(deployment):
            await gateway.call("pay_order", {"order": "a", "amount": 70}, grant=grant, timeout=0)
            await wait_for_snapshot(deployment, "acme", has_usage("70", "70"))
            await deployment.start_replica("executor")
            await wait_for_snapshot(deployment, "acme", has_usage("70", "0"))


async def test_a_parked_call_is_announced_after_the_process_is_killed_during_an_outage(deploy):
    statuses, messages = [503], []

    async def handle_request(request):
        messages.append((statuses[-1], (await request.json())["message"]))
        return web.Response(status=statuses[-1])

    (receiver := web.Application()).router.add_post("/", handle_request)
    policy = 'package gateline\n\ndecision := {"effect": "REQUIRE_APPROVAL"}\n'
    async with (
        TestServer(receiver, host="127.0.0.1") as server,
        deploy(ToolRegistry([pay_order]), policy=policy) as deployment,
    ):
        (deployment.root / "gateline.toml").write_text(
            f'[tenants.acme]\nnotification_urls = ["json://127.0.0.1:{server.port}/"]\n'
        )
        gateway, grant = await deployment.gateway(), await deployment.grant()
        parked = await gateway.call("pay_order", {"order": "a", "amount": 1}, grant=grant)
        async with run_views_process(deployment):
            await wait_until(lambda: messages)
        statuses.append(200)
        async with run_views_process(deployment):
            await wait_until(lambda: messages[-1][0] == 200)
    assert messages[-1][1].endswith(f"/#inbox/{parked.id}")


async def test_the_views_read_no_content_and_a_tenant_only_its_own_view(deployment):
    views_log = deployment.create_log(deployment.load_credential("stage", name="views"))
    approver_log = deployment.create_log(deployment.load_credential("approver", name="alice"))
    async with aclosing(views_log), aclosing(approver_log):
        assert [
            await views_log.fetch_partition_count(topic) for topic in ("journal", "state.approval", "control")
        ] == [
            2,
            0,
            0,
        ]
        assert [
            await approver_log.fetch_partition_count(topic) for topic in ("views.acme", "views.globex")
        ] == [1, 0]
        with pytest.raises(CredentialError):
            async with aclosing(await views_log.open_reader(Partition("proposals"), 0)) as reader:
                await reader.poll_records(30)


async def test_a_deleted_tenants_rows_are_removed(deployment):
    async def count_rows():
        records = [
            record
            for topic in ("state.views", "state.views.minutes", "state.views.hours")
            for record in await deployment.read_records(topic)
        ]
        return sum(b"/initech" in key for key, value in {r.key: r.value for r in records}.items() if value)

    async def has_no_rows():
        return not await count_rows()

    await deployment.operator.create_tenant("initech")
    gateway, grant = await deployment.gateway("initech"), await deployment.grant(tenant="initech")
    assert (await gateway.call("pay_order", {"order": "1", "amount": 1}, grant=grant)).ok
    async with run_views_process(deployment) as process:
        await wait_until(count_rows)
        await deployment.operator.delete_tenant("initech")
        await wait_until(has_no_rows)
        assert process.returncode is None
