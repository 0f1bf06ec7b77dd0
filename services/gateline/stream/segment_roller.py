"""Appends a transaction marker to a stage's outputs, because Kafka rolls a segment only on a write.

Neither compaction nor the deletion of records touches the active segment, so erased content would stay on an
idle partition for good. A marker has no content, and no consumer receives it.
"""

import logging
from contextlib import aclosing

from gateline.core.control import Control
from gateline.core.errors import GatelineError
from gateline.stream.log import Log, Partition
from gateline.stream.topology import StageSpec, load_topology

logger = logging.getLogger("gateline.stream")


def list_rolled_partitions(spec: StageSpec, number: int, control: Control) -> set[Partition]:
    """The partitions that the task of `spec` for partition `number` rolls. Its commits roll its state."""
    topology, deployment = load_topology(), control.deployment
    removed_toolsets = deployment.get("removed_toolsets", [])
    topics = [topology.stages[name].input for name in (spec.next, *spec.sends_to) if name]
    topics += [*spec.rolls, *(spec.writes if spec.toolset else ())]
    if spec.manages_toolsets:
        for instance in topology.get_stage_instances(removed_toolsets).values():
            topics += [*instance.writes, instance.state_topic] if instance.toolset else []
    partitions: set[Partition] = set()
    for topic in topics:
        if "{tenant}" in topic:
            tenants = (name for name, entry in control.tenants.items() if entry["partition"] == number)
            partitions.update(Partition(topic.format(tenant=name)) for name in tenants)
        elif "{toolset}" in topic:
            toolsets = (*deployment["toolsets"], *removed_toolsets)
            partitions.update(Partition(topic.format(toolset=name), number) for name in toolsets)
        else:
            partitions.add(Partition(topic, number))
    return partitions


async def roll_segments(log: Log, spec: StageSpec, number: int, control: Control) -> bool:
    """Return False if the write failed. It has its own writer, since a stateless gate's has no id."""
    partitions = list_rolled_partitions(spec, number, control)
    try:
        async with aclosing(await log.open_writer(spec.get_roller_id(number))) as writer:
            missing_topics = await writer.find_missing_topics({partition.topic for partition in partitions})
            await writer.write_markers(sorted(p for p in partitions if p.topic not in missing_topics))
    except GatelineError as error:
        logger.warning("%s could not roll its output's segments: %s", spec.instance_name, error)
        return False
    return True
