"""Reads consumer groups and topic sizes, for lag and status. Names here carry no deployment prefix."""

from collections.abc import Sequence
from typing import Any, Literal

from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient

from gateline.core.settings import KafkaSettings
from gateline.stream.kafka.clients import build_connection_options, translate_errors
from gateline.stream.log import Partition

_MEMBERS_FIELD = 5
"""The index of the member list in a group of a DescribeGroups response."""


class GroupInspector:
    """Connects on first use, and again after `aclose`. It needs only the permission to describe."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings, self._prefix = settings, settings.prefix
        self._admin: Any = None

    async def count_members(self, group: str) -> int:
        with translate_errors():
            (response,) = await (await self._get_admin_client()).describe_consumer_groups(
                [self._prefix + group]
            )
        return len(response.groups[0][_MEMBERS_FIELD])

    async def fetch_offsets(self, group: str, partitions: Sequence[Partition]) -> list[int]:
        """The offset that `group` has committed for each of `partitions`, or 0 if it has none."""
        keys = [TopicPartition(self._prefix + topic, number) for topic, number in partitions]
        with translate_errors():
            admin = await self._get_admin_client()
            offsets = await admin.list_consumer_group_offsets(self._prefix + group, None, keys)
        return [max(offsets[key].offset, 0) if key in offsets else 0 for key in keys]

    async def fetch_partition_counts(self) -> dict[str, int]:
        """By name, for every topic of this deployment that this login may describe."""
        with translate_errors():
            topics = await (await self._get_admin_client()).describe_topics()
        return {
            topic["topic"].removeprefix(self._prefix): len(topic["partitions"])
            for topic in topics
            if topic["topic"].startswith(self._prefix)
        }

    async def fetch_topic_states(self) -> dict[str, Literal["online", "offline", "under_replicated"]]:
        """By name, the state of each topic's worst partition."""
        with translate_errors():
            topics = await (await self._get_admin_client()).describe_topics()
        return {
            topic["topic"].removeprefix(self._prefix): classify_partitions(topic["partitions"])
            for topic in topics
            if topic["topic"].startswith(self._prefix)
        }

    async def aclose(self) -> None:
        admin, self._admin = self._admin, None
        if admin:
            await admin.close()

    async def _get_admin_client(self) -> Any:
        if self._admin is None:
            self._admin = AIOKafkaAdminClient(**build_connection_options(self._settings))
            await self._admin.start()
        return self._admin


def classify_partitions(partitions: list[dict[str, Any]]) -> Literal["online", "offline", "under_replicated"]:
    if any(partition["leader"] < 0 for partition in partitions):
        return "offline"
    # With three or more replicas, a write needs two.
    is_short = any(len(partition["replicas"]) >= 3 and len(partition["isr"]) < 2 for partition in partitions)
    return "under_replicated" if is_short else "online"
