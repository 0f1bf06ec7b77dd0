"""One trace per run. Spans follow OpenTelemetry's GenAI conventions, and never contain content."""

import re
from contextlib import AbstractContextManager
from typing import Any
from uuid import UUID

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, NonRecordingSpan, Span, SpanContext, SpanKind, TraceFlags

from gateline.agent.model import Model
from gateline.telemetry import spans


def to_trace_id(run_id: str) -> str:
    return _reverse_low_half(UUID(run_id).hex)


def to_run_id(reference: str) -> str:
    """Convert `reference` to a run id if it is a trace id. Otherwise only strip and lowercase it."""
    reference = reference.strip().lower()
    return str(UUID(_reverse_low_half(reference))) if re.fullmatch("[0-9a-f]{32}", reference) else reference


def _reverse_low_half(digits: str) -> str:
    """Reverse the last 16 digits: samplers treat them as random, but in a UUID they start with fixed bits."""
    return digits[:16] + digits[:15:-1]


def start_run_span(run_id: str, model: str) -> AbstractContextManager[Span]:
    """Start this process's span of the run. All processes share a parent span derived from `run_id`."""
    trace_id = int(to_trace_id(run_id), 16)
    sampler = getattr(trace.get_tracer_provider(), "sampler", None)
    is_sampled = sampler and sampler.should_sample(Context(), trace_id, "invoke_agent").decision.is_sampled()
    flags = TraceFlags(TraceFlags.SAMPLED if is_sampled else TraceFlags.DEFAULT)
    parent = NonRecordingSpan(SpanContext(trace_id, trace_id % 2**64, is_remote=True, trace_flags=flags))
    caller_context = trace.get_current_span().get_span_context()
    return spans.start_current_span(
        "invoke_agent",
        context=trace.set_span_in_context(parent),
        attributes=_build_operation_attributes("invoke_agent", model) | {"gen_ai.conversation.id": run_id},
        links=[Link(caller_context)] if caller_context.is_valid else [],
    )


def start_chat_span(model: Model, max_tokens: int) -> AbstractContextManager[Span]:
    attributes = _build_operation_attributes("chat", model.name) | {"gen_ai.request.max_tokens": max_tokens}
    if provider := getattr(model, "provider", None):
        attributes["gen_ai.provider.name"] = provider
    return spans.start_current_span(f"chat {model.name}", kind=SpanKind.CLIENT, attributes=attributes)


def _build_operation_attributes(name: str, model: str) -> dict[str, Any]:
    return {"gen_ai.operation.name": name, "gen_ai.request.model": model}
