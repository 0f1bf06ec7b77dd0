"""Tests of the topic settings and broker behaviour that the promises depend on."""

import asyncio
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from typing import override

import orjson
import pytest
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy
from confluent_kafka import Producer

from gateline import SideEffect, ToolRegistry, tool
from gateline.stream.kafka.admin import KafkaAdmin, _build_client_options
from gateline.stream.kafka.clients import build_connection_options
from gateline.stream.log import Partition
from gateline.stream.topology import load_topology
from tests.deployment import wait_until

executions = []


@tool(capability="send_payment", side_effect=SideEffect.WRITE, idempotency_key=["order"])
async def send_payment(order: int) -> None:
    """Pay."""
    executions.append(order)


@tool(capability="get_balance", side_effect=SideEffect.READ)
async def get_balance() -> None:
    """Record a READ."""
    executions.append("get_balance")


@pytest.fixture(scope="module")
async def deployment(deploy):
    async with deploy(ToolRegistry([send_payment, get_balance])) as deployment:
        yield deployment


@asynccontextmanager
async def reject_writes(deployment, topic_name):
    """Set the topic's size limit below the size of any record batch."""
    topics = load_topology().get_shared_topics(["desk"], 1)
    topic = next(topic for topic in topics if topic.name == topic_name)
    async with aclosing(KafkaAdmin(deployment.kafka, 1)) as admin:
        await admin.ensure_topics([replace(topic, config={**topic.config, "max.message.bytes": "100"})])
        try:
            yield
        finally:
            await admin.ensure_topics([topic])


@pytest.mark.parametrize(
    ("order", "topic", "writer"), [(1, "to.settlement", "policy"), (2, "outcomes.desk", "executor.desk")]
)
async def test_no_tool_runs_while_its_write_ahead_record_cannot_be_written(
    deployment, caplog, order, topic, writer
):
    executions.clear()
    gateway, grant = await deployment.gateway(), await deployment.grant()
    async with reject_writes(deployment, topic):
        calls = asyncio.gather(
            gateway.call("send_payment", {"order": order}, grant=grant),
            gateway.call("get_balance", grant=grant),
        )
        await wait_until(lambda: caplog.text.count(f"{writer}[0] starts again") >= 3)
        assert executions == []
    assert [result.status for result in await calls] == ["OK", "OK"]
    assert sorted(executions, key=str) == [order, "get_balance"]


async def test_no_result_is_published_while_the_journal_cannot_be_written(deployment, caplog):
    gateway, grant = await deployment.gateway(), await deployment.grant()
    async with reject_writes(deployment, "journal"):
        call = asyncio.create_task(gateway.call("send_payment", {"order": 3}, grant=grant))
        await wait_until(lambda: caplog.text.count("settlement[0] starts again") >= 3)
        assert not call.done()
    assert (await call).ok
    events = await deployment.read_journal(call.result().id)
    assert ([event["type"] for event in events], executions.count(3)) == (["started", "finished"], 1)


async def test_only_derived_topics_expire_by_time_or_size(deployment):
    admin, prefix = AIOKafkaAdminClient(**build_connection_options(deployment.kafka)), deployment.kafka.prefix
    await admin.start()
    try:
        names = [name for name in await admin.list_topics() if name.startswith(prefix)]
        responses = await admin.describe_configs(
            [ConfigResource(ConfigResourceType.TOPIC, name) for name in names]
        )
    finally:
        await admin.close()
    configs = {
        name.removeprefix(prefix): {entry[0]: entry[1] for entry in entries}
        for response in responses
        for _, _, _, name, entries in response.resources
    }
    expiring = {
        name
        for name, config in configs.items()
        if "delete" in config["cleanup.policy"]
        and (config["retention.ms"], config["retention.bytes"]) != ("-1", "-1")
    }
    assert configs.keys() >= {"proposals", "journal", "state.budget", "execute.desk", "audit.acme", "control"}
    assert {name.partition(".")[0] for name in expiring} <= {
        "results",
        "receipts",
        "grant-responses",
        "access-tokens",
        "oncall-responses",
        "views",
        "health",
    }


class InvalidUtf8String(str):
    @override
    def encode(self, *_):
        return b"\xff\xfe"


async def test_a_compressed_record_or_a_header_name_that_is_not_text_stalls_nothing(deployment, monkeypatch):
    gateway, grant = await deployment.gateway(), await deployment.grant()
    for codec in ("lz4", "zstd"):
        producer = Producer(
            _build_client_options(gateway.credential.connection_settings) | {"compression.type": codec}
        )
        producer.produce(f"{deployment.kafka.prefix}proposals", b"x" * 5000)
        assert await asyncio.to_thread(producer.flush, 30) == 0
    async with aclosing(await gateway.log.open_writer()) as writer:
        with monkeypatch.context() as patched:
            patched.setattr(
                "gateline.stream.kafka.writer.DefaultRecordBatchBuilder", _DefaultRecordBatchBuilderPy
            )
            await writer.write_records(
                {Partition("proposals"): [(None, b"x", [(InvalidUtf8String("xx"), b"")])]}
            )
    assert await gateway.tools(grant, timeout=30)
    dead_letters = await deployment.read_records("dead-letters")
    assert [orjson.loads(dead_letter.value)["size"] for dead_letter in dead_letters] == [5000, 5000]
