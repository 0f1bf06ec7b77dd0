"""Reports on `intake` that a stage cannot record a tenant's calls, so that further calls are refused."""

from collections.abc import Iterable

from gateline.core.control import Control
from gateline.core.recovery import INTAKE_TOPIC, MISSING_TOPIC_KEY_PREFIX
from gateline.stream.position import Position
from gateline.stream.processor import ProcessorContext

AUDIT_TRAIL_KINDS = ("audit", "payloads")


def select_audit_topics(topics: Iterable[str], control: Control) -> set[str]:
    """Return the `topics` that belong to the audit trail of a tenant that is not deleted."""
    return {
        topic
        for topic in topics
        for kind, _, tenant in [topic.partition(".")]
        if kind in AUDIT_TRAIL_KINDS and tenant in control.tenants and tenant not in control.deleted_tenants
    }


def report_missing_topics(topics: Iterable[str], position: Position, context: ProcessorContext) -> None:
    """Replace the task's earlier reports. Each task has its own keys, so none can clear another's."""
    current_topics = select_audit_topics(topics, context.control)
    for topic in sorted(current_topics.symmetric_difference(position.missing_topics)):
        kind, _, tenant = topic.partition(".")
        key = f"{MISSING_TOPIC_KEY_PREFIX}{tenant}/{kind}/{context.spec.instance_name}.{context.partition}"
        context.publish_shared_record(
            INTAKE_TOPIC, key.encode(), b"true" if topic in current_topics else None
        )
    position.missing_topics = sorted(current_topics)
