"""Scenarios for the gates, on real Kafka and OPA, with two replicas of every stage."""

import asyncio
import os
import signal
from collections import Counter
from dataclasses import replace

import orjson
import pytest

from gateline import ToolAnnotations, verify_chain
from gateline.core import ids, signing
from gateline.embedded.opa import OpaServer
from gateline.stream.log import Partition
from tests.deployment import KafkaDeployment, wait_until
from tests.scenarios.trading_tools import RULES, TradingTools, generate_unique_id

TENANTS = {"acme": {"approvers": ["alice"]}, "capped": {"caps": {"usd": {"max": "1000", "per": "24h"}}}}


@pytest.fixture(scope="module")
def trading_tools():
    trading_tools = TradingTools()
    schema = {"type": "object", "properties": {"n": {"type": "no such type"}}}
    trading_tools.registry.register(
        "broken", "", schema, {}, dict, annotations=ToolAnnotations(read_only=True)
    )
    return trading_tools


@pytest.fixture(scope="module")
async def deployment(deploy, trading_tools):
    settings = {
        "tenants": TENANTS,
        "tools": {"desk": {"source": "a:b", "workers": 32}},
        "policy": {"timeout": 20},
    }
    async with deploy(
        trading_tools.registry, policy=RULES, settings=settings, partitions=2, replicas=2
    ) as deployed:
        yield deployed


@pytest.fixture(scope="module")
async def gateway(deployment):
    return await deployment.gateway()


@pytest.fixture(scope="module")
async def grant(deployment):
    return await deployment.grant()


def count_codes(results):
    return Counter(result.code or "ok" for result in results)


def build_signed_record(deployment, value, key=None):
    credential = deployment.load_credential("harness")
    signature = signing.compute_signature(signing.derive_signing_key(credential.secret), value or b"")
    return (
        key,
        value,
        [(signing.CREDENTIAL_HEADER, credential.id.encode()), (signing.SIGNATURE_HEADER, signature)],
    )


async def publish_proposals(deployment, records, partition=0):
    writer = await deployment.operator.log.open_writer()
    await writer.write_records({Partition("proposals", partition): records})
    await writer.aclose()


async def test_fifty_parallel_calls_on_a_budget_of_ten_run_ten(deployment, gateway, trading_tools):
    grant, orders = await deployment.grant(budget={"usd": 10}), [generate_unique_id() for _ in range(50)]
    results = await asyncio.gather(
        *(gateway.call("pay", {"order": order, "amount": 1}, grant=grant) for order in orders)
    )
    assert count_codes(results) == {"ok": 10, "budget_exceeded": 40}
    assert sum(len(trading_tools.effects[order]) for order in orders) == 10


async def test_a_tenant_cap_holds_across_three_grants(deployment, trading_tools):
    gateway, orders = await deployment.gateway("capped"), [generate_unique_id() for _ in range(30)]
    grants = [await deployment.grant(tenant="capped") for _ in range(3)]
    calls = [
        gateway.call("pay", {"order": order, "amount": 100}, grant=grants[n % 3])
        for n, order in enumerate(orders)
    ]
    assert count_codes(await asyncio.gather(*calls)) == {"ok": 10, "budget_exceeded": 20}
    assert sum(len(trading_tools.effects[order]) for order in orders) == 10


async def test_budgets_are_exact_and_a_negative_cost_refills_nothing(deployment, gateway):
    grant = await deployment.grant(budget={"usd": "0.3"})
    amounts = [0.1, 0.1, 0.1, -5, 0.1]
    results = [
        await gateway.call("pay", {"order": generate_unique_id(), "amount": a}, grant=grant) for a in amounts
    ]
    assert [result.code for result in results] == [None, None, None, "arguments_invalid", "budget_exceeded"]


async def test_ten_identical_writes_run_once_and_all_get_the_output(gateway, grant, trading_tools):
    order = generate_unique_id()
    calls = [gateway.call("pay", {"order": order, "amount": 1}, grant=grant) for _ in range(10)]
    results = await asyncio.gather(*calls)
    assert [result.output.unwrap_untrusted() for result in results] == [{"order": order, "run": 1}] * 10
    assert sorted(result.replayed for result in results) == [False] + [True] * 9
    assert len(trading_tools.effects[order]) == 1


async def test_retries_in_flight_do_not_exhaust_the_budget_for_a_new_call(deployment, gateway):
    grant, repeated = await deployment.grant(budget={"usd": 2}), generate_unique_id()
    orders = [repeated] * 10 + [generate_unique_id()]
    results = await asyncio.gather(
        *(gateway.call("pay", {"order": order, "amount": 1}, grant=grant) for order in orders)
    )
    assert count_codes(results) == {"ok": 11}


async def test_a_retry_after_the_budget_is_spent_replays_for_free(deployment, gateway):
    grant, arguments = await deployment.grant(budget={"usd": 5}), {"order": generate_unique_id(), "amount": 5}
    assert (await gateway.call("pay", arguments, grant=grant)).ok
    assert (
        await gateway.call("pay", {"order": generate_unique_id(), "amount": 1}, grant=grant)
    ).code == "budget_exceeded"
    retry = await gateway.call("pay", arguments, grant=grant)
    assert (retry.status, retry.replayed) == ("OK", True)


async def test_different_arguments_conflict_but_equivalent_json_replays(gateway, grant, trading_tools):
    order = generate_unique_id()
    assert (await gateway.call("pay", {"order": order, "amount": 5}, grant=grant)).ok
    assert (
        await gateway.call("pay", {"order": order, "amount": 6}, grant=grant)
    ).code == "idempotency_conflict"
    assert (await gateway.call("pay", {"amount": 5.0, "order": order}, grant=grant)).replayed
    assert len(trading_tools.effects[order]) == 1


async def test_queue_time_does_not_count_toward_the_timeout(gateway, grant):
    results = await asyncio.gather(
        *(gateway.call("sleep_briefly", {"order": generate_unique_id()}, grant=grant) for _ in range(256))
    )
    assert count_codes(results) == {"ok": 256}


@pytest.mark.parametrize(("megabytes", "is_output_stored"), [(5, True), (20, False), (0, None)])
async def test_an_oversized_or_non_json_output_counts_as_done(
    gateway, grant, trading_tools, megabytes, is_output_stored
):
    arguments = {"order": generate_unique_id(), "megabytes": megabytes}
    first, retry = [await gateway.call("produce_output", arguments, grant=grant) for _ in range(2)]
    assert (first.status, retry.status, retry.replayed) == ("OK", "OK", True)
    assert trading_tools.effects[arguments["order"]] == [megabytes]
    assert retry.output == first.output
    if is_output_stored is not None:
        assert (first.output is not None) == is_output_stored


async def test_a_valid_proposal_after_malformed_records_is_processed(deployment, gateway, grant):
    call_id = ids.generate_id(gateway.log.get_time_ms())
    valid_proposal = orjson.dumps(
        {"v": 1, "id": call_id, "grant": grant, "tool": "get_quote", "arguments": {}}
    )
    await publish_proposals(
        deployment,
        [
            (None, b"\xff\x00garbage", []),
            build_signed_record(deployment, None),
            build_signed_record(deployment, valid_proposal),
        ],
        1,
    )
    assert (await gateway.wait(call_id, timeout=60)).ok
    dead_letters = [orjson.loads(record.value) for record in await deployment.read_records("dead-letters")]
    assert [(dead_letter["size"], dead_letter["cause"]) for dead_letter in dead_letters] == [
        (9, "no known credential"),
        (0, "no value"),
    ]


async def test_a_policy_error_on_one_input_does_not_affect_its_batch(gateway, grant):
    calls = [
        gateway.call("pay", {"order": generate_unique_id(), "amount": 1, "units": n}, grant=grant)
        for n in range(20)
    ]
    first, *rest = await asyncio.gather(*calls)
    assert (first.status, first.code) == ("DENIED", "policy_error")
    assert count_codes(rest) == {"ok": 19}


async def test_a_rule_sees_the_default_of_an_omitted_argument(gateway, grant, trading_tools):
    denied = await gateway.call("ship_order", {"order": generate_unique_id()}, grant=grant)
    assert (denied.code, denied.detail.unwrap_untrusted()) == ("policy_denied", "only EU orders")
    assert (await gateway.call("ship_order", {"order": generate_unique_id(), "region": "eu"}, grant=grant)).ok


async def test_only_the_tool_with_a_broken_schema_is_withheld(deployment, gateway, grant):
    assert any(
        "broken: WITHHELD" in line and "no such type" in line for line in await deployment.apply_config()
    )
    tool_names = [
        descriptor.name
        for descriptor in await gateway.tools(await deployment.grant(["tool:broken", "desk:read"]))
    ]
    assert tool_names == ["get_quote"]
    assert (await gateway.call("broken", grant=grant)).code == "unknown_tool"


async def test_two_audit_replicas_make_one_chain_for_a_new_tenant(deployment):
    await deployment.operator.create_tenant("newco")
    gateway, grant = await deployment.gateway("newco"), await deployment.grant(tenant="newco")
    await asyncio.gather(
        *(gateway.call("pay", {"order": generate_unique_id(), "amount": 1}, grant=grant) for _ in range(40))
    )
    chain = await deployment.chain("newco")
    assert verify_chain(chain, "newco").ok
    assert Counter(record["type"] for record in chain)["finished"] == 40


async def test_a_bad_grant_is_recorded_and_nothing_of_it_is_copied(deployment, gateway, grant):
    forged, secret = grant.replace(grant[40:60], "A" * 20), generate_unique_id("secret")
    result = await gateway.call("pay", {"order": secret, "amount": 1}, grant=forged)
    assert (result.status, result.code) == ("DENIED", "grant_invalid")
    assert [(event["type"], event["gate"]) for event in await deployment.read_journal(result.id)] == [
        ("refused", "grant")
    ]
    await deployment.chain()
    for topic in (
        "to.tenant",
        "state.grant",
        "journal",
        "dead-letters",
        "results.acme",
        "audit.acme",
        "payloads.acme",
    ):
        stored = b"".join(record.value or b"" for record in await deployment.read_records(topic))
        assert secret.encode() not in stored
        assert b"v4.public" not in stored


async def test_a_record_published_twice_runs_once_and_keeps_its_key(deployment, gateway, trading_tools):
    grant, order, call_id = (
        await deployment.grant(budget={"usd": 3}),
        generate_unique_id(),
        ids.generate_id(gateway.log.get_time_ms()),
    )
    proposal = {
        "v": 1,
        "id": call_id,
        "grant": grant,
        "tool": "send_blocking_payment",
        "arguments": {"order": order, "amount": 1},
    }
    record = build_signed_record(deployment, orjson.dumps(proposal), call_id.encode())
    await publish_proposals(deployment, [record])
    await wait_until(lambda: trading_tools.effects[order])
    await publish_proposals(deployment, [record])
    for _ in range(2):
        conflicting = await gateway.call("send_blocking_payment", {"order": order, "amount": 2}, grant=grant)
        assert conflicting.code == "idempotency_conflict"
    trading_tools.release_order(order)
    assert (await gateway.wait(call_id, timeout=60)).output.unwrap_untrusted() == {"order": order}
    assert trading_tools.effects[order] == [1]
    assert (await gateway.call("pay", {"order": generate_unique_id(), "amount": 2}, grant=grant)).ok
    assert (
        await gateway.call("pay", {"order": generate_unique_id(), "amount": 0.01}, grant=grant)
    ).code == "budget_exceeded"


async def test_modes_have_separate_keys(gateway, grant, trading_tools):
    order = generate_unique_id()
    for mode in ("simulation", "paper"):
        assert not (await gateway.call("pay", {"order": order, "amount": 1}, grant=grant, mode=mode)).replayed
    assert trading_tools.effects[order] == [(1, "simulation"), (1, "paper")]


async def test_a_tool_refusal_has_a_reason_and_releases_the_key(gateway, grant):
    order = generate_unique_id()
    refused = await gateway.call("pay", {"order": order, "amount": 1, "note": "refuse"}, grant=grant)
    assert (refused.code, refused.detail.unwrap_untrusted()) == ("tool_refused", "the market is closed")
    assert (await gateway.call("pay", {"order": order, "amount": 2}, grant=grant)).ok


async def test_a_stalled_or_stopped_opa_or_a_missing_policy_denies(kafka, tmp_path):
    trading_tools, server = TradingTools(), OpaServer(tmp_path / "opa")
    opa = await server.start_server()
    try:
        settings = {"policy": {"timeout": 0.5}}
        async with KafkaDeployment(
            tmp_path, kafka, opa, trading_tools.registry, RULES, settings=settings
        ) as deployment:
            await deployment.start_replica()
            gateway, grant = await deployment.gateway(), await deployment.grant()

            async def make_payment():
                return await gateway.call(
                    "pay", {"order": generate_unique_id(), "amount": 1}, grant=grant, timeout=30
                )

            assert (await make_payment()).ok
            os.kill(server.pid, signal.SIGSTOP)
            stalled = await make_payment()
            os.kill(server.pid, signal.SIGCONT)
            await server.stop_server()
            after_stop = await make_payment()
            await server.start_server()
            assert (await make_payment()).ok
            deployment.config = replace(deployment.config, policy=None)
            await deployment.apply_config()
            without_policy = await make_payment()
    finally:
        await server.stop_server()
    assert [(r.status, r.code) for r in (stalled, after_stop, without_policy)] == [
        ("DENIED", "policy_error"),
        ("DENIED", "policy_error"),
        ("DENIED", "policy_denied"),
    ]
    assert sum(map(len, trading_tools.effects.values())) == 2
