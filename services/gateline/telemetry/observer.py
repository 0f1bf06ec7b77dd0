"""Buffers the spans, metrics and log lines of one batch, and emits them only if the batch commits."""

import logging
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from opentelemetry import metrics, trace

from gateline.core.call_envelope import ToolCall
from gateline.telemetry import spans

logger = logging.getLogger("gateline.calls")

_meter = metrics.get_meter("gateline")
_decision_counter = _meter.create_counter("gateline.decisions", "{call}", "What each stage did with calls.")
_unknown_outcome_counter = _meter.create_counter(
    "gateline.outcomes.unknown", "{call}", "WRITEs whose outcome nobody knows."
)
_dead_letter_counter = _meter.create_counter(
    "gateline.dead_letters", "{message}", "Input that a stage could not decode."
)
_duration_histogram = _meter.create_histogram(
    "gateline.call.duration",
    "s",
    "From a proposal's arrival to its result.",
    explicit_bucket_boundaries_advisory=[0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600, 86_400],
)
_lag_gauge = _meter.create_gauge("gateline.stage.lag", "s", "How long a stage's latest batch had waited.")
_open_request_gauge = _meter.create_gauge(
    "gateline.requests.open", "{request}", "Parked calls and unknown outcomes."
)


def initialize_counters(stages: Iterable[str]) -> None:
    """Start the counters of rare events at 0. Prometheus sees no increase in a series' first sample."""
    _unknown_outcome_counter.add(0)
    for stage in stages:
        _dead_letter_counter.add(0, {"gateline.stage": stage})


class BatchObserver:
    has_metric_reader = False
    """True if metrics are served without tracing. An OTLP exporter of either signal enables tracing."""

    def __init__(self, stage: str, partition: int, now: int) -> None:
        self._stage, self._now, self._start_time_ns = stage, now, time.time_ns()
        self._stage_attributes: dict[str, Any] = {"gateline.stage": stage, "gateline.partition": partition}
        self._spans: list[trace.Span] = []
        self._events: list[tuple[ToolCall, str, str, str | None]] = []
        self._durations: list[tuple[int, str]] = []
        self._open_request_counts: dict[str, int] = {}
        self._dead_letter_count = 0
        self._is_tracing = spans.is_tracing()

    @classmethod
    def create_if_enabled(cls, stage: str, partition: int, now: int) -> BatchObserver | None:
        """Return None if metrics, tracing and debug logging are all off, to avoid any per-call cost."""
        is_enabled = cls.has_metric_reader or spans.is_tracing() or logger.isEnabledFor(logging.DEBUG)
        return cls(stage, partition, now) if is_enabled else None

    def record_event(self, envelope: ToolCall, event: str, code: str | None = None, stage: str = "") -> None:
        """`stage` names another stage, if this one records the event on its behalf."""
        self._events.append((envelope, stage := stage or self._stage, event, code))
        if not self._is_tracing:
            return
        attributes = spans.build_attributes(envelope) | {"gateline.event": event, "gateline.stage": stage}
        span = self.start_span(
            envelope.trace, attributes | ({"gateline.code": str(code)} if code else {}), f"gateline.{stage}"
        )
        # A call without a trace starts one here, and every later stage joins it.
        envelope.trace = envelope.trace or spans.format_traceparent(span)

    def record_wait(self, envelope: ToolCall, wait_start_time: int, event: str) -> None:
        start_time = self._start_time_ns - (self._now - wait_start_time) * 1_000_000
        self.start_span(
            envelope.trace,
            spans.build_attributes(envelope) | {"gateline.event": event},
            "gateline.wait",
            start_time,
        )

    def record_result(self, envelope: ToolCall, status: str) -> None:
        self._durations.append((self._now - envelope.received, str(status)))

    def record_dead_letter(self) -> None:
        self._dead_letter_count += 1

    def set_open_request_counts(self, counts: dict[str, int]) -> None:
        self._open_request_counts = counts

    def start_span(
        self, parent: str | None, attributes: dict[str, Any], name: str = "", start_time: int = 0
    ) -> trace.Span:
        if not self._is_tracing:
            return trace.INVALID_SPAN
        name, context = name or f"gateline.{self._stage}", spans.extract_context(parent)
        span = spans.tracer.start_span(
            name,
            context,
            attributes=self._stage_attributes | attributes,
            start_time=start_time or self._start_time_ns,
        )
        self._spans.append(span)
        return span

    def emit_after_commit(self, lag: int) -> None:
        for span in self._spans:
            span.end()
        for (stage, event, code), count in Counter(entry[1:] for entry in self._events).items():
            _decision_counter.add(
                count,
                {"gateline.stage": stage, "gateline.event": event, "gateline.code": str(code or "")},
            )
            if (event, code) == ("finished", "outcome_unknown"):
                _unknown_outcome_counter.add(count)
        for milliseconds, status in self._durations:
            _duration_histogram.record(max(milliseconds, 0) / 1000, {"gateline.status": status})
        if self._dead_letter_count:
            _dead_letter_counter.add(self._dead_letter_count, {"gateline.stage": self._stage})
        for kind, count in self._open_request_counts.items():
            _open_request_gauge.set(count, self._stage_attributes | {"gateline.kind": kind})
        _lag_gauge.set(max(lag, 0) / 1000, self._stage_attributes)
        if logger.isEnabledFor(logging.DEBUG):
            for envelope, stage, event, code in self._events:
                logger.debug("%s: %s %s", stage, event, code or "", extra=build_log_fields(envelope))


def build_log_fields(envelope: ToolCall) -> dict[str, str | None]:
    return {"call": envelope.id, "tenant": envelope.tenant, "trace": envelope.trace and envelope.trace[3:35]}
