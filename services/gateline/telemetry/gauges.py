"""Gauges that are read when metrics are collected, so that a series ends when its subject does."""

from collections.abc import Callable, Mapping

from opentelemetry import metrics

_meter = metrics.get_meter("gateline")


def register_gauge(
    name: str, unit: str, description: str, attribute: str, read_values: Callable[[], Mapping[str, float]]
) -> None:
    """`read_values` returns a number for each value of `attribute`. An exporter's thread may call it."""

    def observe_values(_: metrics.CallbackOptions) -> list[metrics.Observation]:
        return [metrics.Observation(value, {attribute: key}) for key, value in read_values().items()]

    _meter.create_observable_gauge(name, [observe_values], unit, description)
