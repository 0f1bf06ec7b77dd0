"""A worker's readiness check, and the gauges of its stages."""

from collections.abc import Callable, Collection, Mapping
from contextlib import aclosing

from gateline.core.control import CONTROL_TOPIC
from gateline.core.errors import UnavailableError
from gateline.core.settings import OpaSettings
from gateline.pipeline import Pipeline
from gateline.stream.log import Log, Partition
from gateline.stream.position import UpstreamReport
from gateline.stream.runner import StageRunner
from gateline.stream.task import StreamTask
from gateline.stream.topology import INDEXER
from gateline.telemetry.gauges import register_gauge
from gateline.telemetry.observer import initialize_counters


async def check_pipeline(pipeline: Pipeline, logs: Mapping[str, Log], opa: OpaSettings | None) -> None:
    """Raise a `GatelineError` unless every stage can serve the partitions that it has, which may be none."""
    # An idle stage retries its fetches and a standby makes none, so only a request detects an outage.
    control_topics = {runner.spec.instance_name: runner.spec.table_topics[0] for runner in pipeline.runners}
    for name, log in logs.items():
        await log.fetch_end_offsets([Partition(control_topics.get(name, CONTROL_TOPIC))])
    for runner in pipeline.runners:
        if not runner.is_ready:
            raise UnavailableError(
                f"{runner.spec.instance_name} is joining its consumer group or restoring a partition's state"
            )
    if pipeline.indexer and not pipeline.indexer.is_following:
        raise UnavailableError(f"the {INDEXER} is starting, or its last pass failed")
    if opa:
        await _check_opa(opa)


async def _check_opa(settings: OpaSettings) -> None:
    from gateline.engines.rego.remote import RemoteOpaServer

    async with aclosing(RemoteOpaServer(settings)) as server:
        # Unlike `/health`, a query also checks the token. The document is undefined, so it costs nothing.
        status, _ = await server.send_request("POST", "data/gateline_readiness", b"{}")
    if status != 200:
        raise UnavailableError(f"OPA answers a query with status {status}")


def register_stage_metrics(runners: Collection[StageRunner]) -> None:
    initialize_counters(runner.spec.name for runner in runners)
    _register_task_gauge(
        "stage.partitions", "Partitions assigned to this replica.", runners, lambda _: 1, sum
    )
    _register_task_gauge(
        "stage.quarantined",
        "Messages on which the stage's own code fails.",
        runners,
        lambda task: task.position.quarantined_count,
        sum,
    )
    _register_task_gauge(
        "stage.clock_ahead",
        "1 if the broker's clock is over a minute ahead of this host's.",
        runners,
        lambda task: int(task.is_clock_ahead),
    )
    _register_task_gauge(
        "stage.recovery_required",
        "1 if the stage has read that the log has lost records.",
        runners,
        lambda task: int(task.is_recovery_required),
    )
    _register_task_gauge(
        "stage.missing_topics",
        "Audit and payloads topics that are missing or being rebuilt.",
        runners,
        lambda task: len(task.position.missing_topics),
        sum,
    )
    _register_task_gauge(
        "stage.overdue_jobs",
        "Erasures that have missed their deadline.",
        runners,
        lambda task: task.processor.overdue_job_count,
        sum,
    )
    executors = [runner for runner in runners if runner.spec.toolset]
    _register_task_gauge(
        "executor.overdue_fraction",
        "The fraction of the executor's workers that timed-out calls still occupy.",
        executors,
        _compute_overdue_fraction,
    )
    _register_task_gauge(
        "executor.upstream_unavailable",
        "1 if the toolset's server is unavailable.",
        executors,
        lambda task: int(_get_upstream_report(task).is_unavailable),
    )
    _register_task_gauge(
        "executor.changed_tools",
        "Imported tools whose upstream definition differs from the pinned one.",
        executors,
        lambda task: len(_get_upstream_report(task).changed_digests),
    )


def _register_task_gauge(
    name: str,
    description: str,
    runners: Collection[StageRunner],
    measure: Callable[[StreamTask], float],
    combine: Callable[[list[float]], float] = max,
) -> None:
    def read_values() -> dict[str, float]:
        # `tasks` is copied first, because an exporter's thread may run this during a rebalance.
        return {
            runner.spec.instance_name: combine([0, *map(measure, list(runner.tasks))]) for runner in runners
        }

    register_gauge(f"gateline.{name}", "", description, "gateline.stage", read_values)


def _compute_overdue_fraction(task: StreamTask) -> float:
    report = task.position.worker_report
    return sum(report.overdue_counts.values()) / max(report.worker_count, 1) if report else 0


def _get_upstream_report(task: StreamTask) -> UpstreamReport:
    report = task.position.worker_report
    return (report and report.upstream) or UpstreamReport(is_unavailable=False, changed_digests={})
