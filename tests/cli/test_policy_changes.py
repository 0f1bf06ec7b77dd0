"""A stricter policy is shadowed, applied and rolled back on a running deployment."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateline import BlockingGateway
from tests.project import Project

RULES = """package gateline

decision := {"effect": "REQUIRE_APPROVAL"} if input.action.tool == "refund_order"

else := {"effect": "DENY", "reasons": ["too long"]} if count(input.action.arguments.text) > data.max_length

else := {"effect": "ALLOW"}
"""


@pytest.mark.long
def test_stricter_policy_is_shadowed_applied_and_rolled_back_with_no_call_lost(tmp_path, kafka, opa):
    files = {"policy/policy.rego": RULES, "policy/data.json": '{"max_length": 100}'}
    project = Project.create_from_template(tmp_path, kafka, opa, files)
    project.env["GATELINE_ACTOR"] = "alice"
    run_command, stop_event = project.run_command, threading.Event()
    with (
        project.start_deployment(),
        BlockingGateway.connect(credential=project.load_credential("harness")) as gateway,
        ThreadPoolExecutor() as executor,
    ):
        grant = run_command("grant", "issue", "--agent", "bot", "--profile", "support").stdout.strip()

        def add_note(text):
            return gateway.call("add_note", {"order_id": "A1", "text": text}, grant=grant)

        def send_traffic():
            statuses = []
            while not stop_event.wait(0.3):
                statuses.append(add_note(str(len(statuses))).status)
            return statuses

        traffic = executor.submit(send_traffic)
        try:
            project.write_file("policy/data.json", '{"max_length": 5}')
            with project.start_command("audit", "replay", "--policy", "policy", "--follow") as shadow:
                shadow.wait_for_line("shadowing acme")
                live_call = add_note("a long note")
                assert f"{live_call.id} add_note: ALLOW -> DENY (too long)" in shadow.wait_for_line("20")
            assert (shadow.process.returncode, live_call.ok) == (1, True)
            assert "1 call decided differently" in shadow.output

            *planned, _ = run_command("apply", "--dry-run").stdout.splitlines()
            assert [line.split(": ")[1] for line in planned] == ["hash", "files.data.json"]
            assert run_command("apply").stdout.splitlines()[:-1] == planned
            assert add_note("another long note").code == "policy_denied"
            parked = gateway.call("refund_order", {"order_id": "A1", "amount": 5}, grant=grant)

            _, first = map(json.loads, run_command("policy", "history", "--json").stdout.splitlines())
            run_command("policy", "rollback", first["hash"][:6])
            assert "alice (operator) rolled it back" in run_command("apply").stderr
            assert add_note("another long note").ok
        finally:
            stop_event.set()
        assert set(traffic.result()) == {"OK"}
        run_command("approvals", "approve", parked.approval_id, "--as", "bob", "--yes")
        assert gateway.wait(parked.id, timeout=60).ok
        assert "rolled back" in run_command("policy", "history").stdout
        assert "policy_changed (rollback) by alice (operator)" in run_command("audit", "changes").stdout
