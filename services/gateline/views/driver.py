"""Adapts Faust to read only committed records, and to resume from an offset that is stored in its tables.

Every override of Faust's internals is in this module.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, override

import faust
from faust.auth import OAuthCredentials
from faust.transport.drivers import aiokafka as driver
from faust.types import TP

from gateline.core.settings import KafkaSettings
from gateline.stream.kafka.clients import build_connection_options
from gateline.stream.topology import VIEWS

_IDLE_POLL_TIMEOUT = 3.0
_SMALL_FETCH_BYTES, _SMALL_FETCH_LINGER = 100_000, 0.4

PositionLoader = Callable[[set[int]], Awaitable[Mapping[int, int]]]
"""Takes the assigned input partitions after table recovery, and returns the start offset of each."""


class _ReadCommittedConsumerThread(driver.AIOKafkaConsumerThread):
    @override
    def _create_worker_consumer(self, transport: Any) -> Any:
        # Faust ties read_committed to its own transactions, which do not survive a crash.
        self.consumer.in_transaction = True
        try:
            return super()._create_worker_consumer(transport)
        finally:
            self.consumer.in_transaction = False


class _ChangelogTable(faust.Table):  # type: ignore[type-arg]
    """A table that can be written from a timer, and that collects the futures of its changelog writes."""

    pending_sends: list[Any]

    @override
    def partition_for_key(self, key: Any) -> int:
        return int((key[0] if self.window else key).partition("/")[0])

    @override
    def send_changelog(self, *arguments: Any, **options: Any) -> Any:
        self.pending_sends.append(future := super().send_changelog(*arguments, **options))
        return future


def add_table(
    app: faust.App, name: str, changelog_topic: str, window_seconds: float | None, pending_sends: list[Any]
) -> Any:
    """Add a table whose keys start with `PARTITION/`. Each write appends a future to `pending_sends`."""
    changelog = app.topic(
        changelog_topic, key_serializer="json", value_serializer="raw", acks=False, allow_empty=True
    )
    table = _ChangelogTable(app, name=name, value_type=bytes, beacon=app.tables.beacon)
    if window_seconds is not None:
        table.tumbling(window_seconds)
    table.changelog_topic, table.pending_sends = changelog, pending_sends
    return app.tables.add(table)


def make_app(
    settings: KafkaSettings,
    cache_directory: Path,
    partition_count: int,
    source_topic: str,
    load_positions: PositionLoader,
) -> faust.App:
    class Consumer(driver.Consumer):
        has_small_fetches = False

        @override
        def _new_consumer_thread(self) -> _ReadCommittedConsumerThread:
            return _ReadCommittedConsumerThread(self, loop=self.loop, beacon=self.beacon)

        @override
        async def seek_to_committed(self) -> Mapping[TP, int]:
            if not self.flow_active:
                return {}  # Faust also calls this during a rebalance, before the tables are restored.
            positions = await load_positions(
                {tp.partition for tp in self.assignment() if tp.topic == source_topic}
            )
            offsets = {TP(source_topic, partition): offset for partition, offset in positions.items()}
            await self.seek_wait(offsets)
            return offsets

        @override
        async def _getmany(self, active_partitions: set[TP] | None, timeout: float) -> Any:
            # Faust clears its queues when a rebalance ends, which would drop records fetched during it.
            fetchable_partitions = {
                tp for tp in active_partitions or () if tp.topic != source_topic or not self.app.rebalancing
            }
            if not fetchable_partitions:
                await asyncio.sleep(0.1)
                return {}
            if self.has_small_fetches and not self.app.rebalancing:
                await asyncio.sleep(_SMALL_FETCH_LINGER)  # One fetch per call would add latency at low load.
            fetched = await super()._getmany(
                fetchable_partitions, timeout if self.app.rebalancing else _IDLE_POLL_TIMEOUT
            )
            self.has_small_fetches = (
                0
                < sum(len(r.value or b"") for records in fetched.values() for r in records)
                < _SMALL_FETCH_BYTES
            )
            return fetched

        @override
        def on_buffer_full(self, tp: TP) -> None:
            """Do nothing: a full queue already blocks the fetcher. Faust would also pause for a second."""

        @override
        def verify_event_path(self, now: float, tp: TP) -> None:
            """Do nothing: Faust reports an idle topic that ends in a transaction marker as stalled."""

    options = build_connection_options(settings)
    app = faust.App(
        settings.prefix + VIEWS,
        broker=[f"kafka://{server}" for server in options["bootstrap_servers"]],
        broker_client_id=options["client_id"],
        broker_credentials=_build_credentials(options),
        datadir=cache_directory,
        store="memory://",
        web_enabled=False,
        topic_allow_declare=False,
        topic_disable_leader=True,
        table_standby_replicas=0,
        # Static membership lets a restarted process regain its partitions immediately. It would never be
        # assigned new partitions, so the id includes the partition count.
        consumer_group_instance_id=f"{_load_instance_id(cache_directory)}.{partition_count}",
        broker_session_timeout=20,
        broker_heartbeat_interval=5,
        broker_commit_interval=60,
        stream_wait_empty=False,
        # Each record is a batch of up to 512 KiB.
        stream_buffer_maxsize=128,
        producer_max_request_size=24 * 2**20,
    )
    app.transport.Consumer = Consumer  # type: ignore[misc]
    return app


def _load_instance_id(cache_directory: Path) -> str:
    cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (file := cache_directory / "views-instance").exists() or not file.stat().st_size:
        file.write_text(secrets.token_hex(8))
    return file.read_text()


def _build_credentials(options: Mapping[str, Any]) -> Any:
    ssl_context = options.get("ssl_context")
    if token_provider := options.get("sasl_oauth_token_provider"):
        return OAuthCredentials(oauth_cb=token_provider, ssl_context=ssl_context)
    if "sasl_mechanism" in options:
        return faust.SASLCredentials(
            username=options["sasl_plain_username"],
            password=options["sasl_plain_password"],
            ssl_context=ssl_context,
            mechanism=options["sasl_mechanism"],
        )
    return ssl_context and faust.SSLCredentials(ssl_context)
