"""Spans around a call in the client, and around the tool in the executor."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from gateline.core.call_envelope import ToolCall

tracer = trace.get_tracer("gateline")

_PROPAGATOR = TraceContextTextMapPropagator()
_NO_SPAN = nullcontext(trace.INVALID_SPAN)
_NOOP_PROVIDERS = trace.ProxyTracerProvider, trace.NoOpTracerProvider


def is_tracing() -> bool:
    return type(trace.get_tracer_provider()) not in _NOOP_PROVIDERS


def format_traceparent(span: trace.Span | None = None) -> str | None:
    """The W3C `traceparent` of `span` (default: the current span), or None if the span is invalid."""
    span_context = (span or trace.get_current_span()).get_span_context()
    return (
        f"00-{span_context.trace_id:032x}-{span_context.span_id:016x}-{span_context.trace_flags:02x}"
        if span_context.is_valid
        else None
    )


def extract_context(parent: str | None) -> Context:
    return _PROPAGATOR.extract({"traceparent": parent} if parent else {}, Context())


def continue_trace(traceparent: object) -> AbstractContextManager[object]:
    """Makes a client's `traceparent` current, unless it is invalid or the current span is in its trace."""
    if not isinstance(traceparent, str):
        return _NO_SPAN
    parent = trace.get_current_span(extract_context(traceparent))
    if parent.get_span_context().trace_id in (0, trace.get_current_span().get_span_context().trace_id):
        return _NO_SPAN
    return trace.use_span(parent, record_exception=False, set_status_on_exception=False)


def build_attributes(envelope: ToolCall) -> dict[str, Any]:
    attributes = {"gen_ai.tool.call.id": envelope.id, "gateline.tenant": envelope.tenant}
    if envelope.grant:
        attributes["gen_ai.agent.id"] = envelope.grant["agent"]
    # A tool's name is untrusted model output until the capability gate has found it in the catalog.
    if envelope.side_effect:
        attributes["gen_ai.tool.name"] = envelope.tool
    return attributes


def start_call_span() -> AbstractContextManager[trace.Span]:
    return start_current_span("gateline.call", kind=trace.SpanKind.CLIENT) if is_tracing() else _NO_SPAN


def start_tool_span(envelope: ToolCall) -> AbstractContextManager[trace.Span]:
    """The span becomes the current span, so spans that the tool creates join the call's trace."""
    # With tracing enabled, every call has a trace before it reaches the executor.
    if not (envelope.trace and is_tracing()):
        return _NO_SPAN
    gen_ai_attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.type": "function"}
    name, attributes = f"execute_tool {envelope.tool}", gen_ai_attributes | build_attributes(envelope)
    return start_current_span(name, context=extract_context(envelope.trace), attributes=attributes)


@contextmanager
def start_current_span(name: str, **options: Any) -> Iterator[trace.Span]:
    """Records only an exception's type, because its message can contain a call's content."""
    with tracer.start_as_current_span(
        name, record_exception=False, set_status_on_exception=False, **options
    ) as span:
        try:
            yield span
        except BaseException as error:
            span.set_attribute("error.type", type(error).__name__)
            span.set_status(trace.StatusCode.ERROR)
            raise
