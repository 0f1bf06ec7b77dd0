"""Exports what the views know about the whole deployment, which includes stages that are not running."""

from collections.abc import Callable, Iterable, Sequence

from gateline.core.stage_health import StageHealth
from gateline.telemetry.gauges import register_gauge
from gateline.views.tenant import TenantView


def register_view_metrics(
    get_stages: Callable[[], Sequence[StageHealth]], get_views: Callable[[], Iterable[TenantView]]
) -> None:
    register_gauge(
        "gateline.stage.members",
        "{replica}",
        "Replicas in the stage's consumer group.",
        "gateline.stage",
        lambda: {stage["name"]: stage["members"] for stage in get_stages()},
    )
    register_gauge(
        "gateline.stage.input_age",
        "s",
        "The age of the stage's oldest unprocessed record.",
        "gateline.stage",
        lambda: {stage["name"]: stage["lag_seconds"] for stage in get_stages()},
    )
    register_gauge(
        "gateline.calls.waiting",
        "{call}",
        "Parked calls and unresolved outcomes, of the tenants that this replica serves.",
        "gateline.state",
        lambda: {
            state: sum(len(view.rows[state]) for view in get_views()) for state in ("parked", "unresolved")
        },
    )
