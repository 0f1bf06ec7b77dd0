"""A real broker that auto-creates topics, as Apache's defaults do, and expires idle producers quickly."""

import asyncio
from contextlib import aclosing, closing
from unittest.mock import patch

import pytest
from aiokafka import AIOKafkaProducer

from gateline import Operator
from gateline.agent import Agent, Memory, RunInterrupted, ScriptedModel, Stop, load_run
from gateline.auditor import erase
from gateline.core import ids
from gateline.core.errors import WriterExpiredError
from gateline.embedded import broker
from gateline.stream.kafka.brokers import connect_to_broker, discover_brokers
from gateline.stream.kafka.clients import build_connection_options, refresh_metadata
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.log import Partition
from tests.deployment import KafkaDeployment, wait_until
from tests.project import Project
from tests.scenarios.trading_tools import TradingTools

EXPIRATION_MS = 2000
EXPIRATION_PROPERTIES = {
    "transactional.id.expiration.ms": EXPIRATION_MS,
    "transaction.remove.expired.transaction.cleanup.interval.ms": 100,
    "producer.id.expiration.ms": EXPIRATION_MS,
    "producer.id.expiration.check.interval.ms": 100,
}


@pytest.fixture(scope="module")
async def server(tmp_path_factory):
    server = broker.EmbeddedBroker(tmp_path_factory.mktemp("kafka"))
    with patch.dict(broker._COMMON_PROPERTIES, {"auto.create.topics.enable": "true"}):
        server.settings = await server.start_server()
    yield server
    await server.stop_server()


@pytest.fixture(scope="module")
def kafka(server):
    return server.settings


async def restart_with_short_expiration(server):
    """Not before `apply`: it holds its writer while it creates logins, which can exceed `EXPIRATION_MS`."""
    (node,) = server.nodes
    await node.stop_node()
    with patch.dict(broker._COMMON_PROPERTIES, EXPIRATION_PROPERTIES | {"auto.create.topics.enable": "true"}):
        await node.start_node()


async def find_topics(kafka, names):
    """Those of `names` that exist once the broker has served every earlier auto-creation request."""
    options = build_connection_options(kafka) | {"client_id": "another-application"}
    async with AIOKafkaProducer(**options) as producer:
        await producer.send_and_wait(ids.generate_id(0), b"another client in this process still auto-creates")
    with closing(await connect_to_broker(kafka, *(await discover_brokers(kafka)).values())) as connection:
        return list(await connection.describe_topics(names))


async def test_lookups_create_no_topic(kafka):
    async with aclosing(KafkaLog(kafka)) as log, aclosing(await log.open_writer()) as writer:
        assert await log.fetch_partition_count("counted") == 0
        assert await writer.find_missing_topics({"checked"}) == {"checked"}
        async with aclosing(await log.open_reader(Partition("read"), 0)) as reader:
            assert not await reader.poll_records(0.1)
    assert await find_topics(kafka, ["counted", "checked", "read"]) == []


async def test_the_faust_consumer_creates_no_topic(kafka, tmp_path):
    from gateline.views.driver import make_app

    app = make_app(kafka, tmp_path, 1, "journal", None)
    consumer = app.consumer._new_consumer_thread()._create_worker_consumer(app.transport)
    async with consumer:
        await refresh_metadata(consumer._client, ["subscribed"])
    assert await find_topics(kafka, ["subscribed"]) == []


async def test_a_dry_run_creates_no_topic(kafka, opa, tmp_path):
    project = Project.create_from_template(tmp_path, kafka, opa)
    assert "create topic" in (await asyncio.to_thread(project.run_command, "apply", "--dry-run")).stdout
    assert await find_topics(kafka, [project.kafka.prefix + name for name in ("control", "proposals")]) == []


async def wait_until_writers_expire(log):
    """Return once a writer that was opened after all the others has expired."""

    async def has_expired():
        async with aclosing(await log.open_writer("probe")) as writer:
            await asyncio.sleep(EXPIRATION_MS / 1000 + 0.5)
            try:
                await writer.write_records({Partition("receipts"): [(b"probe", b"{}", ())]})
            except WriterExpiredError:
                return True

    await wait_until(has_expired)


@pytest.mark.long
async def test_every_writer_works_after_its_transactional_id_has_expired(server, kafka, opa, tmp_path):
    tools = TradingTools()
    async with KafkaDeployment(tmp_path, kafka, opa, tools.registry) as deployment:
        await restart_with_short_expiration(server)
        await deployment.start_replica()
        gateway, operator = await deployment.gateway(), deployment.operator
        grant = await deployment.grant()
        model_is_unblocked, run_ids = asyncio.Event(), []

        class BlockedModel(ScriptedModel):
            async def complete(self, request):
                await model_is_unblocked.wait()
                return await super().complete(request)

        async def start_run():
            agent, run_count = Agent(BlockedModel(["Done."])), len(run_ids)
            options = {"grant": grant, "as_of": "now", "on_start": lambda run: run_ids.append(run.id)}
            task = asyncio.create_task(agent.run(gateway, "Wait.", **options))
            await wait_until(lambda: len(run_ids) > run_count)
            return task

        async with Memory.of(gateway) as memory, Operator(operator.credential, None) as eraser:
            idle_run, superseded_run = await start_run(), await start_run()
            await Agent(ScriptedModel(["Resumed."])).resume(gateway, run_ids[1], grant=grant)
            first_call = await gateway.call("pay", {"order": "a", "amount": 1}, grant=grant)
            await memory.remember("before")
            await eraser.issue_grant("acme", "bot", ["desk:write"])
            await deployment.chain()
            await wait_until_writers_expire(operator.log)

            model_is_unblocked.set()
            assert (await idle_run).stop == Stop.COMPLETED
            with pytest.raises(RunInterrupted):
                await superseded_run
            assert (await load_run(gateway, run_ids[1])).answer.unwrap_untrusted() == "Resumed."
            await memory.remember("after")
            assert (await erase(eraser, "acme", calls=first_call.id))["calls"] == [first_call.id]
            new_grant = await deployment.grant()
            assert (await gateway.call("pay", {"order": "b", "amount": 1}, grant=new_grant, timeout=60)).ok
            assert len(tools.effects["b"]) == 1
            assert [event["type"] for event in await deployment.read_journal()].count("grant_issued") == 3
