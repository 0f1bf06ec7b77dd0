"""Reads a deployment's status from the broker, without contacting the workers."""

import asyncio
import re
from collections.abc import Coroutine
from contextlib import aclosing
from typing import Any

from gateline.client.operator import Operator
from gateline.core import times
from gateline.core.control import Control, PolicyEntry
from gateline.core.errors import GatelineError, UnavailableError
from gateline.oncall.problems import list_problems
from gateline.stream.clock import MAX_SKEW, select_active_corrections
from gateline.stream.kafka.groups import GroupInspector
from gateline.stream.kafka.health import measure_stage_health
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.log import Log, Partition, read_to_end
from gateline.stream.position import Position, StageFailure, read_position
from gateline.stream.topology import INDEXER, VIEWS, StageSpec, load_topology
from gateline.stream.truncation import read_pending_reports

_MAX_CONCURRENT_READERS = 16
_UNTRUSTED_READ_TIMEOUT = 5.0
"""In seconds. An executor can block the readers of its topics with a transaction that it never ends."""


async def read_status(operator: Operator) -> dict[str, Any]:
    control = await operator.read_control()
    stage_instances = load_topology().get_stage_instances(control.deployment["toolsets"])
    if not isinstance(operator.log, KafkaLog):
        raise UnavailableError("only a deployment on Kafka has a status")
    topic_states = await _read_topic_states(operator.log, control)
    unavailable_topics = {*topic_states["missing"], *topic_states["offline"]}
    reader_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_READERS)

    positions: list[tuple[str, Position]] = []
    processed_offsets: dict[Partition, int] = {}
    untrusted_topics = {
        topic
        for spec in load_topology().get_stage_instances(_list_all_toolsets(control)).values()
        if not spec.trusted
        for topic in (spec.state_topic, *spec.writes)
    }
    unreadable_topics: set[str] = set()

    async def read_topic[T](topic: str, read_request: Coroutine[Any, Any, T]) -> T | None:
        if topic in unavailable_topics:
            read_request.close()
            return None
        if topic not in untrusted_topics:
            return await read_request
        try:
            return await asyncio.wait_for(read_request, _UNTRUSTED_READ_TIMEOUT)
        except TimeoutError, GatelineError:
            unreadable_topics.add(topic)
            return None

    async def read_partition_position(spec: StageSpec, partition: int) -> None:
        async with reader_semaphore:
            position = await read_topic(
                spec.state_topic, read_position(operator.log, Partition(spec.state_topic, partition))
            )
            if position and not (spec.trusted or _is_plausible(position)):
                unreadable_topics.add(spec.state_topic)
            elif position:
                positions.append((spec.instance_name, position))
                processed_offsets[Partition(spec.input, partition)] = position.offset
            for topic in untrusted_topics.intersection(spec.list_inputs(control)):
                offset = position.other_inputs.get(topic, (None,))[0] if position else None
                await read_topic(topic, _read_next_batch(operator.log, Partition(topic, partition), offset))

    def describe_stage(spec: StageSpec) -> dict[str, Any]:
        stage_positions = [position for name, position in positions if name == spec.instance_name]
        failures = (position.last_failure for position in stage_positions if position.last_failure)
        trusted_positions = stage_positions if spec.trusted else []  # An executor could write any text.
        failure = max(failures, key=lambda failure: failure.time, default=None)
        return {
            **health[spec.instance_name],
            "quarantined": sum(position.quarantined_count for position in stage_positions),
            "last_error": failure and {"time": times.to_text(failure.time), "type": failure.error_type},
            "dependency_error": next(filter(None, (p.dependency_error for p in trusted_positions)), None),
            "restart_cause": next(filter(None, (p.restart_cause for p in trusted_positions)), None),
            "missing_topics": sorted({topic for p in trusted_positions for topic in p.missing_topics}),
            "overdue_tools": _describe_overdue_tools(spec, stage_positions, control),
            **_describe_upstream(spec, stage_positions, control),
        }

    await asyncio.gather(
        *(
            read_partition_position(spec, partition)
            for spec in stage_instances.values()
            for partition in range(control.deployment["partitions"])
        )
    )
    measured = await measure_stage_health(
        operator.log, control.deployment["toolsets"], processed_offsets, unavailable_topics
    )
    health = {stage["name"]: stage for stage in measured}
    stages = [*map(describe_stage, stage_instances.values())]
    for stage, spec in zip(stages, stage_instances.values(), strict=True):
        stage["unreadable"] = sorted(unreadable_topics.intersection((spec.state_topic, *spec.writes)))
    tool_fields = ("name", "toolset", "side_effect", "capability", "tier")
    clock = _describe_clock(
        [entry for entry in positions if stage_instances[entry[0]].trusted], operator.log.get_time_ms()
    )
    status = {
        "topics": topic_states,
        "clock": clock,
        "stages": stages,
        "views": health[VIEWS]["members"],
        "indexer": health[INDEXER]["members"],
        "tools": [
            {key: getattr(tool, key) for key in tool_fields} for _, tool in sorted(control.tools.items())
        ],
        "withheld": control.withheld,
        "disabled": control.group_disabled_tools(),
        "policy": _get_bundle_version(control.deployment["policy"]),
        "tenants": [
            {
                "name": name,
                "partition": entry["partition"],
                "suspended": name in control.suspended,
                "policy": _get_bundle_version(control.get_policy(name)),
            }
            for name, entry in sorted(control.tenants.items())
        ],
    }

    status["is_recovery_required"] = bool(await read_pending_reports(operator.log, control.generation))
    problems = list_problems(status)
    return {"ok": not problems, "problems": problems, **status}


async def _read_topic_states(log: KafkaLog, control: Control) -> dict[str, list[str]]:
    topology = load_topology()
    specs = topology.get_shared_topics(control.deployment["toolsets"], control.deployment["partitions"])
    for tenant in control.tenants.keys() - control.deleted_tenants.keys():
        specs += topology.get_tenant_topics(tenant)
    async with aclosing(GroupInspector(log.settings)) as inspector:
        states = await inspector.fetch_topic_states()
    return {
        state: sorted(spec.name for spec in specs if states.get(spec.name, "missing") == state)
        for state in ("missing", "offline", "under_replicated")
    }


def _list_all_toolsets(control: Control) -> list[str]:
    return [*control.deployment["toolsets"], *control.deployment.get("removed_toolsets", ())]


def _is_plausible(position: Position) -> bool:
    """True if the values that are shown or sent to the broker are in range. An executor can write any."""
    failure = position.last_failure or StageFailure(0, "Exception")
    numbers = (position.offset, position.quarantined_count, failure.time)
    return all(0 <= number < 2**47 for number in numbers) and bool(
        re.fullmatch(r"\w{1,100}", failure.error_type)
    )


def _describe_upstream(spec: StageSpec, positions: list[Position], control: Control) -> dict[str, Any]:
    """A report about a definition that `apply` has since replaced or withheld no longer counts."""
    reports = [
        report.upstream for position in positions if (report := position.worker_report) and report.upstream
    ]
    changed_tools = [
        name
        for name, tool in sorted(control.tools.items())
        if tool.toolset == spec.toolset
        and tool.imported
        and any(report.changed_digests.get(name) == tool.imported["digest"] for report in reports)
    ]
    return {
        "is_upstream_unavailable": any(report.is_unavailable for report in reports),
        "changed_tools": changed_tools,
    }


def _describe_overdue_tools(
    spec: StageSpec, positions: list[Position], control: Control
) -> list[dict[str, Any]]:
    """List the tools whose calls still run after their timeout, each in the process that has the most.

    An executor's report is not trusted, so only the names of its own published tools are taken from it.
    """
    tools: dict[str, dict[str, Any]] = {}
    for report in filter(None, (position.worker_report for position in positions)):
        is_hanging = sum(report.overdue_counts.values()) * 4 >= report.worker_count
        for name, count in report.overdue_counts.items():
            is_own_tool = name in control.tools and control.tools[name].toolset == spec.toolset
            if is_own_tool and tools.get(name, {}).get("calls", 0) < count <= report.worker_count < 2**31:
                tools[name] = {
                    "name": name,
                    "calls": count,
                    "workers": report.worker_count,
                    "is_hanging": is_hanging,
                }
    return [tool for _, tool in sorted(tools.items())]


def _describe_clock(positions: list[tuple[str, Position]], now: int) -> dict[str, Any]:
    """Report the stages whose time is ahead of `now`, and the latest correction of the broker's clock."""
    skews = [(stage_instance, position.time - now) for stage_instance, position in positions]
    ahead = {stage_instance: skew // 1000 for stage_instance, skew in sorted(skews) if skew > MAX_SKEW}
    corrections = select_active_corrections(
        (correction for _, position in positions for correction in position.corrections), now
    )
    if not corrections:
        return {"ahead": ahead, "correction": None}
    latest = max(corrections, key=lambda correction: correction["time"])
    return {
        "ahead": ahead,
        "correction": {
            "time": times.to_text(latest["time"]),
            "seconds": round((latest["peak"] - latest["time"]) / 1000),
            "peak": times.to_text(latest["peak"]),
        },
    }


def _get_bundle_version(policy: PolicyEntry | None) -> str | None:
    return policy["bundle"] if policy else None


async def _read_next_batch(log: Log, source: Partition, offset: int | None) -> None:
    """It blocks if an open transaction precedes the next record."""
    async with aclosing(read_to_end(log, source, offset)) as batches:
        await anext(batches, None)
