"""Real workers export to a real OTLP receiver on loopback."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import override

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.project import Project, wait_until_sync

FILES = {
    "gateline.toml": '[tools]\nbank = "tools:registry"\n[policy]\npath = "rules"\n'
    '[tenants.acme]\napprovers = ["alice"]\n',
    "rules/rules.rego": 'package gateline\ndecision := {"effect": "REQUIRE_APPROVAL"}\n',
    "tools.py": """
from opentelemetry import trace
from gateline import SideEffect, ToolRegistry, tool

@tool(capability="pay", side_effect=SideEffect.WRITE, idempotency_key=["iban"])
def pay(iban: str) -> dict:
    with trace.get_tracer("bank").start_as_current_span("transfer"):
        problem = RuntimeError(iban)
    raise problem

registry = ToolRegistry([pay])
""",
    "agent.py": """
import sys
from gateline import BlockingGateway, telemetry

telemetry.configure("agent")
with BlockingGateway.connect() as gateway:
    print(gateway.call("pay", {"iban": "PRIVATE-IBAN"}, grant=sys.argv[1]).id)
""",
}
STAGES = [
    "grant",
    "tenant",
    "capability",
    "schema",
    "budget",
    "idempotency",
    "policy",
    "approval",
    "executor",
    "audit",
]


@contextmanager
def run_collector():
    bodies = {"/v1/traces": [], "/v1/metrics": []}

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies[self.path].append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

        @override
        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


@pytest.fixture
def collector():
    with run_collector() as endpoint_and_bodies:
        yield endpoint_and_bodies


def test_a_call_is_one_trace_through_approval_and_a_restart(tmp_path, kafka, opa, collector):
    endpoint, bodies = collector
    project = Project.create_from_template(tmp_path, kafka, opa, FILES)
    project.run_command("apply")
    grant = project.run_command(
        "grant", "issue", "--agent", "bot", "--capability", "pay", "--ceiling", "WRITE"
    ).stdout.strip()
    project.env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "GATELINE_LOG": "debug"}
    with project.start_worker("all"):
        agent = project.start_command("agent.py", grant, program=[sys.executable])
        call = agent.wait_for_line("0")
        assert agent.process.wait() == 0
    with project.start_worker("all") as restarted:
        project.run_command("approvals", "approve", call)
        assert "UNKNOWN" in project.run_command("wait", call, check=False).stdout
        chain = wait_until_sync(
            lambda: '"finished"' in (output := project.run_command("audit", "export").stdout) and output
        )

    requests = [ExportTraceServiceRequest.FromString(body) for body in bodies["/v1/traces"]]
    spans = [s for r in requests for rs in r.resource_spans for scope in rs.scope_spans for s in scope.spans]
    by_name = {span.name: span for span in spans}
    expected = {f"gateline.{name}" for name in [*STAGES, "call", "wait"]} | {"execute_tool pay", "transfer"}
    assert by_name.keys() == expected
    (trace_id,) = {span.trace_id.hex() for span in spans}
    assert {span.parent_span_id for span in spans} - {b""} <= {span.span_id for span in spans}
    tool_span = by_name["execute_tool pay"]
    assert by_name["transfer"].parent_span_id == tool_span.span_id
    attributes = {pair.key: pair.value.string_value for pair in tool_span.attributes}
    assert (
        attributes.items() >= {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.call.id": call}.items()
    )

    records = [record for record in map(json.loads, chain.splitlines()) if record.get("call") == call]
    assert {record["trace"] for record in records} == {trace_id}

    exports = [ExportMetricsServiceRequest.FromString(body) for body in bodies["/v1/metrics"]]
    metrics = {
        m.name: m for e in exports for rm in e.resource_metrics for s in rm.scope_metrics for m in s.metrics
    }
    names = ("decisions", "call.duration", "stage.lag", "requests.open", "outcomes.unknown")
    assert metrics.keys() >= {f"gateline.{name}" for name in names}
    assert metrics["gateline.outcomes.unknown"].sum.data_points[0].as_int == 1

    lines = [json.loads(line) for line in restarted.output.splitlines() if not line.startswith("ready")]
    assert {(line["call"], line["trace"]) for line in lines if line["level"] == "error"} == {(call, trace_id)}
    exported_bytes = b"".join([*bodies["/v1/traces"], *bodies["/v1/metrics"], restarted.output.encode()])
    assert b"PRIVATE-IBAN" not in exported_bytes
    assert b"v4.public" not in exported_bytes
