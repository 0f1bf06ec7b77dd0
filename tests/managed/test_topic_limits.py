"""Topic settings that a provider limits, and the sizes that follow from them."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

import pytest
from confluent_kafka import Producer

from gateline import SideEffect, ToolRegistry, tool
from gateline.config import parse_config
from gateline.core.errors import ConfigError
from gateline.core.topic_limits import fit_topic_config
from gateline.stream.kafka.admin import _build_client_options
from gateline.stream.kafka.brokers import connect_to_all_brokers
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.log import Partition, read_to_end
from gateline.stream.topology import load_topology
from tests.deployment import KafkaDeployment

MIB = 2**20
LIMITS = {
    "max": {"max.message.bytes": 8 * MIB},
    "min": {"segment.bytes": 50 * MIB, "segment.ms": 14_400_000, "max.compaction.lag.ms": 21_600_000},
    "fixed": ["compression.type", "min.cleanable.dirty.ratio", "unclean.leader.election.enable"],
}
POLICY = """package gateline

decision := {"effect": "REQUIRE_APPROVAL", "approvers": 1}
"""


@tool(capability="quote", side_effect=SideEffect.WRITE, idempotency_key=["count"])
async def repeat_quote(count: int, padding: str = "") -> str:
    """Each quote doubles in size whenever it is encoded."""
    return '"' * count


def parse_limits(tmp_path, topic_limits, **tables):
    return parse_config(
        {"kafka": {"bootstrap": "broker:1", "topic_limits": topic_limits}, **tables}, tmp_path
    )


def test_every_topic_fits_the_limits_at_the_default_erasure_deadline(tmp_path):
    limits, topology = parse_limits(tmp_path, LIMITS).kafka.topic_limits, load_topology()
    for topic in (*topology.get_shared_topics(["desk"], 1), *topology.get_tenant_topics("acme")):
        config = fit_topic_config(topic.config, limits)
        assert int(config["max.message.bytes"]) == min(int(topic.config["max.message.bytes"]), 8 * MIB)
        assert all(int(config.get(name, bound)) >= bound for name, bound in LIMITS["min"].items())
        assert config.keys() == topic.config.keys() - LIMITS["fixed"]


@pytest.mark.parametrize(
    ("limits", "deadline", "expected"),
    [
        (LIMITS, "12h", "with segment.ms of at least 14400000 it must be 86400 s or more"),
        ({"min": {"max.compaction.lag.ms": 604_800_000}}, "24h", "it must be 1814400 s or more"),
        ({"max": {"max.message.bytes": MIB}}, "24h", "it must be 8388608 or more"),
        (
            {"max": {"retention.ms": 1}},
            "24h",
            "max: Gateline cannot work with such a limit on 'retention.ms'",
        ),
        ({"fixed": ["segment.ms"]}, "24h", "fixed: Gateline cannot work with such a limit on 'segment.ms'"),
    ],
)
def test_limits_that_would_break_a_promise_are_refused(tmp_path, limits, deadline, expected):
    with pytest.raises(ConfigError, match=expected):
        parse_limits(tmp_path, limits, limits={"erasure_deadline": deadline})


@pytest.fixture(scope="module")
async def deployment(kafka, opa, tmp_path_factory):
    root, limited = tmp_path_factory.mktemp("project"), replace(kafka, topic_limits=LIMITS)
    deployment = KafkaDeployment(root, limited, opa, ToolRegistry([repeat_quote]), POLICY)
    deployment.config = replace(deployment.config, kafka=deployment.kafka)
    async with deployment:
        await deployment.start_replica()
        yield deployment


async def test_the_largest_call_and_output_fit_and_a_larger_output_is_omitted(deployment):
    async with connect_to_all_brokers(deployment.kafka) as (broker, *_):
        topic = deployment.kafka.prefix + "results.acme"
        configs = await broker.describe_topic_configs({topic: ["max.message.bytes", "compression.type"]})
    assert configs == {topic: {"max.message.bytes": str(8 * MIB)}}
    gateway, approver = await deployment.gateway(), await deployment.approver()
    grant, padding = await deployment.grant(), '"' * (MIB // 2 - 500)
    results = []
    for count in (MIB - 1, MIB):
        arguments = {"count": count, "padding": padding}
        parked = await gateway.call("repeat_quote", arguments, context={"padding": padding}, grant=grant)
        await approver.approve(parked.approval_id)
        results.append(await gateway.wait(parked.id))
    assert [result.status for result in results] == ["OK", "OK"]
    assert len(results[0].output.unwrap_untrusted()) == MIB - 1
    assert results[1].output is None and "over 2 MiB" in results[1].detail.unwrap_untrusted()


async def test_a_policy_of_the_largest_size_is_refused_if_its_json_exceeds_a_record(deployment):
    with pytest.raises(ConfigError, match=r"policy with policy\.rego is \d+ bytes as JSON"):
        await deployment.apply_changes(policy=(POLICY + "#").ljust(4 * MIB, '"'))
    await deployment.apply_changes(policy=POLICY)


async def test_a_clients_compressed_batch_is_never_decompressed(deployment):
    def produce_records():
        for codec in ("gzip", "none"):
            producer = Producer(_build_client_options(deployment.kafka) | {"compression.type": codec})
            producer.produce(deployment.kafka.prefix + "runs.globex", b"0" * 100_000, codec)
            assert producer.flush(60) == 0

    await asyncio.to_thread(produce_records)
    async with aclosing(KafkaLog(deployment.kafka)) as log:
        keys = [record.key async for batch in read_to_end(log, Partition("runs.globex")) for record in batch]
    assert keys == [b"none"]
