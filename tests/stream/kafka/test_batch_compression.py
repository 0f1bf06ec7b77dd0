"""Stages compress the topics that only they write, in a form that other Kafka clients can read."""

import asyncio
import random
import secrets
from contextlib import aclosing
from dataclasses import replace
from fnmatch import fnmatchcase

import confluent_kafka
import pytest
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.record.default_records import DefaultRecordBatch

from gateline.stream.kafka.admin import KafkaAdmin, _build_client_options
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.log import Partition, read_to_end
from gateline.stream.topology import load_topology

TOPOLOGY = load_topology()
TOPICS = {
    topic.name: topic
    for topic in (*TOPOLOGY.get_shared_topics(["desk"], 1), *TOPOLOGY.get_tenant_topics("acme"))
}
SMALL_VALUES = [b'{"call": %d, "status": "OK"}' % number for number in range(500)]


def list_permitted_topics(permissions, operation):
    patterns = [p.name for p in permissions if (p.resource, p.operation) == ("topic", operation)]
    return {name for name in TOPICS if any(fnmatchcase(name, pattern) for pattern in patterns)}


def test_the_broker_decompresses_whatever_a_client_or_an_executor_writes():
    permissions = TOPOLOGY.get_stage_principals(["desk"])["executor.desk"].union(
        *(TOPOLOGY.get_role_permissions(role, "acme") for role in TOPOLOGY.roles)
    )
    names = list_permitted_topics(permissions, "write")
    assert names >= {"proposals", "verdicts", "runs.acme", "memory.acme", "state.executor.desk"}
    assert {TOPICS[name].config["compression.type"] for name in names} == {"uncompressed"}


@pytest.mark.parametrize("role", TOPOLOGY.roles)
def test_clients_need_no_zstd_library(role):
    names = list_permitted_topics(TOPOLOGY.get_role_permissions(role, "acme"), "read")
    assert names and "zstd" not in map(TOPOLOGY.get_codec, names)


def read_with_librdkafka(kafka, topic, record_count):
    consumer = confluent_kafka.Consumer(
        _build_client_options(kafka) | {"group.id": kafka.prefix, "check.crcs": True}
    )
    try:
        consumer.assign([confluent_kafka.TopicPartition(kafka.prefix + topic, 0, 0)])
        return [message.value() for message in consumer.consume(record_count, 30)]
    finally:
        consumer.close()


async def fetch_stored_codec(log, topic):
    client = await log._get_lookup_client()
    request = FetchRequest(0, 1, 2**20, 0, [(log.settings.prefix + topic, [(0, 0, 2**20)])])
    ((_, ((*_, data),)),) = (await client.send(client.get_random_node(), request)).topics
    return DefaultRecordBatch(data).compression_type


@pytest.mark.parametrize(
    ("topic", "values", "expected_codec"),
    [
        pytest.param("to.policy", SMALL_VALUES, DefaultRecordBatch.CODEC_ZSTD, id="internal"),
        pytest.param("audit.acme", SMALL_VALUES, DefaultRecordBatch.CODEC_GZIP, id="read by clients"),
        pytest.param("to.policy", SMALL_VALUES[:5], DefaultRecordBatch.CODEC_NONE, id="small batch"),
        pytest.param("audit.acme", [bytes(10**5)], DefaultRecordBatch.CODEC_NONE, id="too large for gzip"),
        pytest.param("to.policy", [random.randbytes(10**4)], DefaultRecordBatch.CODEC_NONE, id="random"),
        pytest.param("to.policy", [bytes(10**6)] * 10, DefaultRecordBatch.CODEC_ZSTD, id="decoded in parts"),
    ],
)
async def test_both_client_libraries_read_what_is_stored(kafka, topic, values, expected_codec):
    kafka, partition = replace(kafka, prefix=f"{secrets.token_hex(4)}."), Partition(topic)
    async with aclosing(KafkaAdmin(kafka, 1)) as admin:
        await admin.ensure_topics([TOPICS[topic]])
    async with aclosing(KafkaLog(kafka)) as log, aclosing(await log.open_writer("stage")) as writer:
        await writer.write_records({partition: [(None, value, ()) for value in values]})
        polls = [[record.value for record in records] async for records in read_to_end(log, partition)]
        assert await fetch_stored_codec(log, topic) == expected_codec
    assert [value for poll in polls for value in poll] == values
    assert max(sum(map(len, poll)) for poll in polls) < 6 * 2**20
    assert await asyncio.to_thread(read_with_librdkafka, kafka, topic, len(values)) == values
