"""What `apply` does when a topic of a tenant's audit trail has been deleted."""

from collections.abc import Iterable

from gateline.client.operator.change import ControlChange
from gateline.core.control import Control
from gateline.core.operator_events import TopicRecreatedEvent
from gateline.stream.log import Log
from gateline.stream.missing_topics import AUDIT_TRAIL_KINDS, select_audit_topics
from gateline.stream.topology import load_topology


def list_deleted_topics(control: Control, existing_topics: Iterable[str]) -> list[str]:
    topics = (f"{kind}.{tenant}" for kind in AUDIT_TRAIL_KINDS for tenant in control.tenants)
    return sorted(select_audit_topics(topics, control).difference(existing_topics))


def describe_deleted_topic(topic: str) -> str:
    if topic.startswith("audit."):
        return f"topic {topic} had been deleted. The audit stage rebuilds it from the journal"
    return f"topic {topic} had been deleted, and is created empty. Its records are lost"


async def fence_audit_stage(log: Log, topics: Iterable[str], control: Control) -> None:
    """Call this before `topics` are created, or a write that is being retried would precede the rebuild."""
    tenants = [topic.removeprefix("audit.") for topic in topics if topic.startswith("audit.")]
    for partition in {control.tenants[tenant]["partition"] for tenant in tenants}:
        writer = await log.open_writer(load_topology().stages["audit"].get_transactional_id(partition))
        await writer.aclose()


def record_recreated_topics(change: ControlChange, topics: Iterable[str]) -> None:
    for topic in topics:
        tenant = topic.partition(".")[2]
        change.put_entry("recreations", tenant, change.now)
        change.journal_event([tenant], TopicRecreatedEvent(topic=topic))
