"""Runs the guides' commands that need real processes, in a shell and as written.

Only machine-specific values are replaced: paths, ports, and public addresses (by loopback).
"""

import json
import re
import shutil
import ssl
from contextlib import ExitStack, aclosing, contextmanager

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from gateline.integrations.console.sessions import SESSION_HEADER
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.log import Partition, read_last_record
from tests.certificates import write_self_signed_certificate
from tests.cli.test_mcp import INITIALIZE_PARAMS
from tests.deployment import wait_until
from tests.docs.test_guides import install_gateline_command, read_code_blocks, run_command
from tests.project import COMMAND_TIMEOUT, Project, wait_until_sync
from tests.telemetry.test_export import run_collector


def read_example_lines(page, substring, language="sh"):
    """Return the lines, without prompts and comments, of the one block in `page` that has `substring`."""
    (block,) = [block for block in read_code_blocks(f"docs/{page}", language) if substring in block]
    return [line.removeprefix("$ ").partition(" # ")[0].strip() for line in block.splitlines()]


def replace_required(line, old, new):
    assert old in line
    return line.replace(old, str(new))


def run_shell_line(project, line):
    return run_command(project, "sh", "-c", line)


def start_shell_lines(project, *lines):
    """Run `lines` in a shell. The last one is run with `exec`, so that it receives SIGINT."""
    return project.start_command("\n".join([*lines[:-1], f"exec {lines[-1]}"]), program=["sh", "-ec"])


def call_tool(project, tool, **arguments):
    return json.loads(project.run_command("call", tool, json.dumps(arguments), "--json", check=False).stdout)


def export_grant(project):
    issued = project.run_command(
        "grant", "issue", "--agent", "bot", "--profile", "support", "--on-behalf-of", "dana"
    )
    project.env["GATELINE_GRANT"] = issued.stdout.strip()


def create_http_client(**options):
    return httpx.Client(timeout=COMMAND_TIMEOUT, trust_env=False, **options)


@pytest.fixture(scope="module")
def otlp_collector():
    with run_collector() as endpoint_and_bodies:
        yield endpoint_and_bodies


@pytest.fixture(scope="module")
def shop_project(tmp_path_factory, otlp_collector):
    """A `gateline up` with an embedded broker, started as in the deployment and monitoring guides."""
    parent_project = install_gateline_command(Project(tmp_path_factory.mktemp("guides")))
    init_command, up_command = read_example_lines("guides/deployment.md", "gateline init")
    export_command, repeated_up_command = read_example_lines("guides/monitoring.md", "OTEL_")
    assert repeated_up_command == up_command
    project = Project(parent_project.root / "shop")
    project.env = dict(parent_project.env)
    # Shorten the SDK's default export intervals of 5 and 60 seconds.
    parent_project.env |= {"OTEL_BSP_SCHEDULE_DELAY": "200", "OTEL_METRIC_EXPORT_INTERVAL": "2000"}
    with start_shell_lines(
        parent_project,
        init_command,
        replace_required(export_command, "http://localhost:4318", otlp_collector[0]),
        up_command,
    ) as project.ran:
        project.console = project.ran.wait_until_ready().wait_for_line("console: ").split()[1]
        export_grant(project)
        yield project
    assert project.ran.process.returncode == 0, project.ran.output


def test_up_serves_a_call_and_creates_the_directories_that_the_guide_lists(shop_project):
    assert call_tool(shop_project, "add_note", order_id="A1", text="first")["status"] == "OK"
    assert {"kafka", "credentials", "cache", "logs"} <= {
        directory.name for directory in shop_project.home.iterdir()
    }
    assert {file.stat().st_mode & 0o777 for file in shop_project.home.glob("credentials/**/*.json")} == {
        0o600
    }
    assert "sign-in=" not in shop_project.ran.output


def test_one_variable_makes_up_export_a_calls_trace_and_the_metrics(shop_project, otlp_collector):
    _, bodies = otlp_collector
    call_id = call_tool(shop_project, "add_note", order_id="A1", text="PRIVATE")["id"]

    def list_spans():
        requests = map(ExportTraceServiceRequest.FromString, bodies["/v1/traces"])
        scopes = [scope for r in requests for process in r.resource_spans for scope in process.scope_spans]
        return [span for scope in scopes for span in scope.spans if call_id in str(span.attributes)]

    expected_span_names = {"gateline.grant", "gateline.policy", "execute_tool add_note"}
    wait_until_sync(lambda: expected_span_names <= {span.name for span in list_spans()})
    assert len({span.trace_id for span in list_spans()}) == 1
    wait_until_sync(lambda: any(b"gateline.decisions" in body for body in bodies["/v1/metrics"]))
    assert b"PRIVATE" not in b"".join(bodies["/v1/traces"] + bodies["/v1/metrics"])


def test_each_link_of_the_console_guide_signs_its_holder_in_once(shop_project):
    shutil.copy(
        shop_project.home / "credentials/tenants/acme/approver-alice.json", shop_project.root / "alice.json"
    )
    expected_sessions = [
        (shop_project.console, "approver", 200),
        (shop_project.console, "auditor", 403),
        ("https://gateline.example", "approver", 200),
    ]
    for line, (base_url, role, inbox_status) in zip(
        read_example_lines("guides/console.md", "gateline console"), expected_sessions, strict=True
    ):
        address, _, token = run_shell_line(shop_project, line).strip().partition("/#sign-in=")
        assert address == base_url
        with create_http_client(base_url=f"{shop_project.console}/console/api/") as http:
            session = http.post("session", json={"token": token})
            http.headers[SESSION_HEADER] = session.json()["session"]
            assert http.get("session").json()["role"] == role
            assert [http.get(page).status_code for page in ("view", "audit", "inbox")] == [
                200,
                200,
                inbox_status,
            ]
            assert http.post("session", json={"token": token}).status_code == 401


def test_an_approver_watches_for_a_call_and_signs_the_verdict_with_a_personal_key(shop_project):
    generate_command, add_command, approve_command = read_example_lines(
        "guides/approvals.md", "keys generate", "console"
    )
    with start_shell_lines(
        shop_project, read_example_lines("guides/approvals.md", "approvals watch", "console")[-1]
    ) as watch_process:
        run_shell_line(
            shop_project,
            replace_required(
                add_command, "k4.public.…", run_shell_line(shop_project, generate_command).strip()
            ),
        )
        shop_project.write_file("finance.toml", 'roles = { finance = ["erin"] }')
        shop_project.run_command("tenant", "update", "acme", "--settings", "finance.toml")
        parked = call_tool(shop_project, "refund_order", order_id="A2", amount=250)
        shop_project.run_command("confirm", parked["id"], "--digest", parked["confirmation"]["digest"])
        wait_until_sync(lambda: parked["approval_id"] in watch_process.output)
    run_shell_line(shop_project, replace_required(approve_command, " ID ", f" {parked['approval_id']} "))
    assert json.loads(shop_project.run_command("wait", parked["id"], "--json").stdout)["output"] == {
        "refunded": 250
    }
    assert "k4.secret" not in (shop_project.root / "erin.json").read_text()


def test_the_auditors_schedule_anchors_the_head_and_keeps_running(shop_project):
    schedule_command, verify_command = read_example_lines("guides/auditing.md", "--every")
    with start_shell_lines(shop_project, schedule_command) as schedule:
        wait_until_sync(lambda: list(shop_project.root.glob("anchors/*.json")))
        assert run_shell_line(shop_project, verify_command).startswith("ok")
        assert schedule.process.poll() is None


@pytest.fixture(scope="module")
def start_server(shop_project):
    """Return a context manager that starts a server command and yields an HTTP client for its public URL."""
    pem = write_self_signed_certificate(shop_project.root / "chain.pem")
    shutil.copy(pem, shop_project.root / "key.pem")

    @contextmanager
    def run_server(line):
        loopback_line = re.sub(r" --(host|port) \S+", "", line) + " --host 127.0.0.1 --port 0"
        with start_shell_lines(shop_project, loopback_line) as server:
            server.wait_until_ready()
            base_url = f"https://localhost:{server.wait_for_port()}" if "--tls-cert" in line else None
            public = re.search(r"--url https://(\S+)", line)
            with create_http_client(
                base_url=base_url or f"http://127.0.0.1:{server.wait_for_port()}",
                headers={"Host": public[1]} if public else {},
                verify=ssl.create_default_context(cafile=pem),
            ) as http:
                yield http

    return run_server


@pytest.mark.parametrize(
    "line",
    [
        *read_example_lines("reference/http.md", "gateline serve\n"),
        *read_example_lines("reference/http.md", "--host"),
    ],
)
def test_the_http_guides_servers_serve_a_call_and_reject_other_console_hosts(
    shop_project, start_server, line
):
    proposal = {
        "grant": shop_project.env["GATELINE_GRANT"],
        "tool": "get_order",
        "arguments": {"order_id": "A1"},
    }
    bearer = {"Authorization": f"Bearer {shop_project.load_credential('harness').secret}"}
    with start_server(line) as http:
        assert http.post("/v1/calls", json=proposal, headers=bearer).json()["output"]["item"] == "kettle"
        assert http.get("/console/api/session").status_code == 401
        assert http.get("/console/api/session", headers={"Host": "other.example"}).status_code == 403


@pytest.mark.parametrize(
    "line",
    [
        *read_example_lines("guides/mcp.md", "--http --grant"),
        *read_example_lines("guides/mcp.md", "--http --host"),
    ],
)
def test_the_mcp_guides_servers_require_the_stored_token(shop_project, start_server, line):
    shop_project.write_file(".gateline/assistant.grant", shop_project.env["GATELINE_GRANT"])
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": INITIALIZE_PARAMS}
    with start_server(line) as http:
        http.headers["Accept"] = "application/json, text/event-stream"
        assert http.post("/mcp", json=hello).status_code == 401
        (token_file,) = shop_project.home.glob("mcp/token-*")
        http.headers["Authorization"] = f"Bearer {token_file.read_text().strip()}"
        assert http.post("/mcp", json=hello).json()["result"]["serverInfo"]["name"] == "gateline"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, kafka, opa):
    """A deployment on an external Kafka. Each worker has a directory with only the files that it needs."""
    project = install_gateline_command(
        Project.create_from_template(tmp_path_factory.mktemp("cluster"), kafka, opa)
    )
    settings = project.root / "gateline.toml"
    settings.write_text(replace_required(settings.read_text(), "\nshop = ", "\ndesk = "))
    project.applied = [
        run_shell_line(project, line)
        for line in read_example_lines("guides/deployment.md", "apply --dry-run")
    ]
    export_grant(project)
    stages = project.home / "credentials/stages"
    remaining_stages = {file.stem for file in stages.glob("*.json")} - {"views"}
    with ExitStack() as stack:
        workers = []
        for line in read_example_lines("guides/deployment.md", "gateline worker"):
            machine = install_gateline_command(Project(tmp_path_factory.mktemp("machine")))
            for stage in line.partition(" --")[0].split()[2:]:
                machine.write_file(f"secrets/{stage}.json", (stages / f"{stage}.json").read_text())
                remaining_stages.remove(stage)
            for name in ("gateline.toml", "tools.py") if "executor" in line else ():
                shutil.copy(project.root / name, machine.root)
            local_command = replace_required(line, "/run/secrets/gateline", machine.root / "secrets")
            workers.append(stack.enter_context(start_shell_lines(machine, local_command)))
        workers.append(stack.enter_context(project.start_command("worker", *sorted(remaining_stages))))
        for worker in workers:
            worker.wait_until_ready()
        yield project


def test_a_dry_run_leaves_the_changes_to_apply_and_workers_need_only_their_own_credentials(cluster):
    dry_run_output, apply_output = cluster.applied
    changes = re.search(r"^dry run: (\d+ changes), none made$", dry_run_output, re.MULTILINE)[1]
    assert f"\n{changes} made\n" in apply_output
    assert call_tool(cluster, "add_note", order_id="A1", text="spread")["output"] == {"notes": 1}


@pytest.mark.parametrize("line", read_example_lines("guides/monitoring.md", "--rebuild"))
@pytest.mark.long
async def test_the_views_guides_rebuild_drops_the_tables_and_counts_each_call_once(
    line, request, tmp_path, kafka, opa
):
    with_workers = "worker" in line
    project = (
        request.getfixturevalue("cluster")
        if with_workers
        else Project.create_from_template(tmp_path, kafka, opa)
    )
    install_gateline_command(project)

    async def wait_for_refusal_count(count):
        """Counts refusals, since no other test causes one in this deployment."""
        export_grant(project)
        assert call_tool(project, "nothing")["code"] == "unknown_tool"

        async def read_updated_snapshot():
            record = await read_last_record(log, Partition("views.acme"))
            return record and json.loads(record.value)["day"]["totals"]["refused"] >= count and record

        return json.loads((await wait_until(read_updated_snapshot)).value)["day"]["totals"]["refused"]

    async def read_tombstones():
        async with aclosing(await log.open_reader(Partition("state.views.hours"), 0)) as reader:
            return [record for record in await reader.poll_records(1) if record.value is None]

    async with aclosing(KafkaLog(project.kafka)) as log:
        with start_shell_lines(project, line.partition(" --rebuild")[0]) as process:
            process.wait_until_ready()
            assert await wait_for_refusal_count(1) == 1
            await wait_until(lambda: read_last_record(log, Partition("state.views.hours")))
        assert not await read_tombstones()
        with start_shell_lines(project, line) as process:
            process.wait_until_ready()
            await wait_until(read_tombstones)
            assert await wait_for_refusal_count(2) == 2
