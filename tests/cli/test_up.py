import asyncio
import json
import re
import signal
import sys

import httpx
import pytest

from gateline import Approver, BlockingGateway, Code, Gateway, Operator, Status, verify_chain
from gateline.core.arguments import ArgumentResolver
from gateline.runtime.replica_identity import ReplicaIdentityStore
from gateline.stream.kafka.log import KafkaLog
from gateline.stream.log import Partition, read_to_end
from gateline.stream.topology import INDEXER, load_topology
from tests.deployment import wait_until
from tests.project import COMMAND_TIMEOUT, Project, is_alive, wait_until_sync

RECORDING_TOOLS = """
import json, os
from pathlib import Path
from gateline import ToolRegistry, current_call

with open("imported-by", "a") as file:
    print(os.getpid(), "KAFKA_PASSWORD" in os.environ or "OPA_TOKEN" in os.environ, file=file)

def record(arguments):
    with open("ran.jsonl", "a") as file:
        file.write(json.dumps([current_call().id, arguments]) + "\\n")
    return {}

registry = ToolRegistry()
for name, schema in json.loads(Path("schemas.json").read_text()).items():
    registry.register(name, "", schema, {}, record, capability_manifest={"capability": "any"})
registry.register("broken", "", {"type": "nonsense"}, {}, record)
"""


def test_the_gate_processes_cover_every_stage_once():
    assert sorted(
        stage for stages in load_topology().group_by_process([]).values() for stage in stages
    ) == sorted([*load_topology().get_stage_instances([]), INDEXER])


@pytest.mark.timeout(900)
@pytest.mark.long
def test_up_restarts_killed_processes_leaves_no_orphan_and_keeps_its_data(tmp_path):
    project = Project.create_from_template(tmp_path)
    assert "gateline up" in project.run_command("apply", check=False).stderr

    def call_tool(tool, **arguments):
        with BlockingGateway.connect(credential=project.load_credential("harness")) as gateway:
            return gateway.call(tool, {"order_id": "A1", **arguments}, grant=grant, timeout=COMMAND_TIMEOUT)

    async def approve_refund():
        async with Approver.connect(credential=project.load_credential("approver", name="alice")) as alice:
            await alice.approve((await alice.pending())[0])

    with project.start_deployment(console=True) as up:
        assert "running already" in project.run_command("up", check=False).stderr
        assert {file.stat().st_mode & 0o777 for file in project.home.glob("credentials/**/*.json")} == {0o600}
        grant = project.run_command("grant", "issue", "--agent", "bot", "--profile", "support").stdout.strip()
        project.env["GATELINE_GRANT"] = grant
        with project.start_command("agent.py", program=[sys.executable]) as agent:
            agent.wait_for_line("refund_order waits")
            asyncio.run(approve_refund())
            assert agent.process.wait(COMMAND_TIMEOUT) == 0
            assert "refund_order: OK" in agent.output
        assert (
            httpx.get(up.wait_for_line("console: ").split()[1], trust_env=False, timeout=60).status_code < 500
        )

        rules = (project.root / "policy/policy.rego").read_text()
        project.write_file("policy/policy.rego", rules.replace('{"Low", "Medium"}', '{"Low"}'))
        assert "none made" in project.run_command("apply", "--dry-run").stdout
        assert call_tool("add_note", text="before apply").ok
        project.run_command("apply")
        assert call_tool("add_note", text="after apply").code == Code.POLICY_DENIED

        for argument in ("budget", "executor.shop", "--server", "kafka.Kafka"):
            killed_process = up.find_child(argument)
            killed_process.kill()
            wait_until_sync(
                lambda argument=argument, killed_process=killed_process: (
                    up.find_child(argument) not in (None, killed_process)
                )
            )
        wait_until_sync(lambda: project.run_command("status", check=False).returncode == 0)
        assert call_tool("refund_order", order_id="A2", amount=1).status == Status.APPROVAL_REQUIRED
        assert call_tool("get_order").ok

        descendants = up.list_descendants()
        up.stop_process(signal.SIGKILL)
        wait_until_sync(lambda: not any(map(is_alive, descendants)), 30)

    obsolete_identity = ReplicaIdentityStore(project.home / "cache").acquire_identity(["approval"])
    obsolete_identity.lock.release()
    cache_files = set(project.home.glob("cache/*/*/*.db"))
    with project.start_deployment() as up:
        assert (
            cache_files
            and all(file.exists() for file in cache_files)
            and not obsolete_identity.directory.exists()
        )
        assert call_tool("refund_order", amount=40).replayed
        descendants = up.list_descendants()
        assert up.stop_process() == 0
        wait_until_sync(lambda: not any(map(is_alive, descendants)), 5)
        assert "restarting" not in up.output


@pytest.mark.parametrize(
    ("code", "error_pattern"),
    [
        ("\nimport pandsa", r"toolset shop: .*No module named 'pandsa' \(.*tools.py, line 2\)"),
        ("import os; print('no licence', flush=True); os._exit(3)", r"toolset shop .*status 3\)\nno licence"),
    ],
)
def test_a_toolset_that_fails_to_load_is_reported_with_its_cause(tmp_path, kafka, code, error_pattern):
    completed = Project.create_from_template(tmp_path, kafka, files={"tools.py": code}).run_command(
        "up", check=False
    )
    assert completed.returncode == 1
    assert re.search(error_pattern, completed.stderr), completed.stderr
    assert "Traceback" not in completed.stderr


@pytest.mark.timeout(600)
@pytest.mark.long
async def test_of_999_real_calls_the_valid_ones_run_with_their_defaults(tmp_path, kafka, opa, shared_data):
    lines = (shared_data / "tool-calls/open.jsonl").read_text().splitlines()
    cases = {f"t{index}": json.loads(line) for index, line in enumerate(lines)}
    schemas = json.dumps({name: case["tool"]["input_schema"] for name, case in cases.items()})
    files = {"tools.py": RECORDING_TOOLS, "schemas.json": schemas}
    project = Project.create_from_template(tmp_path, kafka, opa, files)
    with project.start_deployment() as up:
        assert "tool broken is withheld: " in up.output
        async with Operator.connect(credential=project.load_credential("operator")) as operator:
            grant = await operator.issue_grant("acme", "bot", ["any"], ceiling="WRITE")
        async with Gateway.connect(credential=project.load_credential("harness")) as gateway:
            results = await asyncio.gather(
                *(
                    gateway.call(
                        name, case["arguments"], grant=grant, idempotency_key=name, timeout=COMMAND_TIMEOUT
                    )
                    for name, case in cases.items()
                )
            )
        log = KafkaLog(project.load_credential("auditor").connection_settings)

        async def read_complete_chain():
            chain = [
                json.loads(r.value)
                async for batch in read_to_end(log, Partition("audit.acme"))
                for r in batch
            ]
            return chain if sum(e["type"] in ("finished", "refused") for e in chain) == len(cases) else None

        assert verify_chain(await wait_until(read_complete_chain), "acme").ok
        await log.aclose()

    valid = {name: case["arguments"] for name, case in cases.items() if case["valid"]}
    assert (len(cases), len(valid)) == (999, 874)
    assert [(result.status, result.code) for result in results] == [
        (Status.OK, None) if name in valid else (Status.DENIED, Code.ARGUMENTS_INVALID) for name in cases
    ]
    executed_calls = (project.root / "ran.jsonl").read_text().splitlines()
    call_ids = {name: result.id for name, result in zip(cases, results, strict=True)}
    assert len(executed_calls) == len(valid)
    assert dict(map(json.loads, executed_calls)) == {
        call_ids[name]: ArgumentResolver(cases[name]["tool"]["input_schema"]).fill_defaults(arguments)
        for name, arguments in valid.items()
    }

    importers = dict(line.split() for line in (project.root / "imported-by").read_text().splitlines())
    assert str(up.process.pid) not in importers
    assert set(importers.values()) == {"False"}, "a tool's process was given a secret"
