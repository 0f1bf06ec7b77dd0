"""Derives from the topology which of a deployment's topics a backup holds."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from gateline.core.control import Control
from gateline.core.erasure import CleanupSchedule
from gateline.stream.admin import TopicSpec
from gateline.stream.log import Partition
from gateline.stream.topology import StageSpec, load_topology

MEMORY_TOPIC_PREFIX = "memory."


def list_stage_instances(control: Control) -> list[StageSpec]:
    return list(load_topology().get_stage_instances(_list_toolsets(control)).values())


def list_topics(control: Control) -> list[TopicSpec]:
    """Return every topic of the deployment. A deleted tenant keeps its chain."""
    topology, schedule = load_topology(), CleanupSchedule.from_deployment(control.deployment)
    topics = topology.get_shared_topics(_list_toolsets(control), control.deployment["partitions"], schedule)
    for tenant in control.tenants | control.deleted_tenants:
        topics += [
            topic
            for topic in topology.get_tenant_topics(tenant, schedule)
            if tenant in control.tenants or topic.name == f"audit.{tenant}"
        ]
    return topics


def list_partitions(topics: Iterable[TopicSpec]) -> list[Partition]:
    return [Partition(topic.name, number) for topic in topics for number in range(topic.partitions)]


def is_client_written(topic: str) -> bool:
    """Such a topic keeps changing while intake is paused."""
    return any(
        fnmatchcase(topic, pattern.format(tenant="*"))
        for role in load_topology().roles.values()
        for pattern in role.writes
    )


def _list_toolsets(control: Control) -> list[str]:
    return [*control.deployment["toolsets"], *control.deployment.get("removed_toolsets", ())]
