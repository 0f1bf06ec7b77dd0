import random

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

from gateline.agent import Agent, Limits, Reply, ScriptedModel, tracing
from gateline.core import ids
from gateline.telemetry import spans
from tests.agent.billing_tools import make_note_call


@pytest.fixture
def record_spans(monkeypatch):
    """The global provider can be set only once in a process, so it is patched instead."""

    def start_recording(**options):
        provider, exporter = TracerProvider(shutdown_on_exit=False, **options), InMemorySpanExporter()
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
        monkeypatch.setattr(spans, "tracer", provider.get_tracer("gateline"))
        return exporter

    return start_recording


async def test_a_resumed_run_is_one_trace_with_no_content(sandbox, record_spans):
    exporter = record_spans()
    agent = Agent(
        ScriptedModel([Reply("secret", [make_note_call("secret")], 7, 3), "secret"]), instructions="secret"
    )
    run = await sandbox.resume(agent, await sandbox.run(agent, "secret", limits=Limits(1)), limits=Limits())
    finished_spans = exporter.get_finished_spans()
    gen_ai_spans = [span for span in finished_spans if "gen_ai.operation.name" in span.attributes]
    assert {f"{span.context.trace_id:032x}" for span in gen_ai_spans} == {run.trace_id}
    names = ["chat scripted", "execute_tool desk.note", "invoke_agent", "chat scripted", "invoke_agent"]
    assert [span.name for span in gen_ai_spans] == names
    assert gen_ai_spans[0].attributes["gen_ai.usage.input_tokens"] == 7
    assert not any("secret" in span.to_json() for span in finished_spans)


async def test_with_no_sdk_the_audit_record_still_names_the_runs_trace(sandbox):
    run = await sandbox.run(Agent(ScriptedModel([make_note_call("a"), "Done."])))
    assert {event["trace"] for event in await sandbox.read_journal(run.actions[0].id)} == {run.trace_id}


def test_a_ratio_sampler_samples_its_ratio_of_runs(record_spans):
    exporter, rng = record_spans(sampler=ParentBasedTraceIdRatio(0.1)), random.Random(1)
    for _ in range(1000):
        with tracing.start_run_span(
            f"{ids.generate_id(10**12)[:19]}8000-{rng.getrandbits(48):012x}", "model"
        ):
            pass
    assert 60 < len(exporter.get_finished_spans()) < 140
