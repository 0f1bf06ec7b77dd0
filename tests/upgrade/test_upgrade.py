"""The released commit runs a project under `gateline up`. The current code then opens the same directory."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import psutil
import pytest
from anyio.from_thread import start_blocking_portal

from gateline import Approver, Gateway, Operator, programs
from gateline.agent import Memory
from tests.deployment import wait_until
from tests.project import Project, is_alive, wait_until_sync
from tests.upgrade import workload
from tests.upgrade.records import has_record
from tests.upgrade.release import require_release

pytestmark = pytest.mark.timeout(600)

OPEN_CALLS = {
    # name: (tool, the stage whose process is suspended first, the topic that the call reaches)
    "blocked-unknown": ("send_instant_transfer", None, "approvals.acme"),
    "blocked-running": ("send_transfer", None, "state.executor.transfers"),
    "queued": ("send_transfer", None, "state.executor.transfers"),
    "unread": ("send_transfer", "executor.transfers", "execute.transfers"),
    "in-gates": ("send_transfer", "policy", "to.budget"),
    "proposed": ("send_transfer", "grant", "proposals"),
}


@pytest.fixture(scope="module")
def released_project(tmp_path_factory):
    """A project whose released processes were killed. stored.json has the workload's output."""
    python = require_release()
    project = Project(
        shutil.copytree(Path(__file__).with_name("project"), tmp_path_factory.mktemp("up") / "p")
    )
    # The release would otherwise fetch an OPA and a Java of its own.
    search_path = [programs.ensure_opa().parent, programs.ensure_java().parent, project.env["PATH"]]
    project.env["PATH"] = os.pathsep.join(map(str, search_path))
    with (
        project.start_command(
            "up", "--no-console", program=[python, "-P", "-m", "gateline"]
        ).wait_until_ready() as deployment,
        (project.root / "stored.json").open("w") as output,
    ):
        command = [python, "-P", workload.__file__]
        subprocess.run(command, cwd=project.root, env=project.env, stdout=output, check=True)
        try:
            with start_blocking_portal() as portal:
                project.open_call_ids = portal.call(leave_open_calls, project, deployment)
        finally:
            kill_deployment(deployment)
    return project


def kill_deployment(deployment):
    """Send SIGKILL to `gateline up`, its workers, its broker and its OPA."""
    processes = [psutil.Process(deployment.process.pid), *deployment.list_descendants()]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_until_sync(lambda: not any(map(is_alive, processes)))


async def leave_open_calls(project, deployment):
    """Leave calls in the executor's state and in the stages' inputs, and return their ids by name."""
    grant, call_ids = json.loads((project.root / "stored.json").read_text())["grant"], {}
    async with (
        Operator.connect(credential=project.load_credential("operator")) as operator,
        Gateway.connect(credential=project.load_credential("harness")) as gateway,
    ):
        for name, (tool, suspended_stage, topic) in OPEN_CALLS.items():
            if suspended_stage:
                deployment.find_child(suspended_stage).suspend()
            call_ids[name] = (await gateway.call(tool, {"name": name}, grant=grant, timeout=0)).id
            await wait_until(partial(has_record, operator.log, topic, call_ids[name]))
    return call_ids


@pytest.fixture(scope="module")
def stored(released_project):
    """What each of the workload's steps returned, by the step's name."""
    return json.loads((released_project.root / "stored.json").read_text())


@pytest.fixture(scope="module")
def project(released_project):
    with released_project.start_deployment():
        yield released_project


@pytest.fixture(scope="module")
async def gateway(project):
    async with Gateway.connect(credential=project.load_credential("harness")) as gateway:
        yield gateway


@pytest.fixture(scope="module")
async def approver(project):
    async with Approver.connect(credential=project.load_credential("approver", name="alice")) as approver:
        yield approver


@pytest.fixture
def call_tool(gateway, stored):
    return lambda tool, arguments, **options: gateway.call(
        tool, arguments, **{"grant": stored["grant"], **options}
    )


@pytest.fixture
def count_runs(project):
    return lambda name: (project.root / "ledger.txt").read_text().split().count(name)


@pytest.mark.parametrize("name", OPEN_CALLS)
async def test_a_call_that_was_open_at_the_kill_runs_exactly_once(project, gateway, count_runs, name):
    result = await gateway.wait(project.open_call_ids[name], timeout=60)
    assert (result.status, count_runs(name)) == ("UNKNOWN" if name.startswith("blocked") else "OK", 1)


@pytest.mark.parametrize("name", workload.FINISHED_CALLS)
async def test_a_finished_write_replays_and_does_not_run_again(call_tool, count_runs, name):
    result = await call_tool(**workload.FINISHED_CALLS[name])
    assert (result.status, result.replayed, count_runs(name)) == ("OK", True, 1), result.for_model()
    assert result.output is None  # The release stored no owner with a key, so a replay has no output.


async def test_the_key_of_a_finished_write_refuses_other_arguments(call_tool, count_runs):
    result = await call_tool("send_payment", {"invoice": "one-argument", "amount": 41})
    assert (result.code, count_runs("one-argument")) == ("idempotency_conflict", 1)


async def test_a_finished_calls_result_is_found_by_id(gateway, stored):
    result = await gateway.wait(stored["finish_calls"]["caller-key"], timeout=60)
    assert result.output.unwrap_untrusted() == "done caller-key"


async def test_spending_still_counts_against_the_grants_budget(call_tool, stored):
    grant = stored["consume_budget"]
    assert (
        await call_tool("send_payment", {"invoice": "over", "amount": 40}, grant=grant)
    ).code == "budget_exceeded"
    assert (await call_tool("send_payment", {"invoice": "rest", "amount": 39.5}, grant=grant)).ok


@pytest.mark.parametrize("meter", ["seats", "rooms"])
async def test_spending_still_counts_against_a_cap(call_tool, meter):
    arguments = {"booking": meter, "seats": 0, "rooms": 0}
    assert (await call_tool("create_booking", arguments | {meter: 4})).code == "budget_exceeded"
    assert (await call_tool("create_booking", arguments | {meter: 3})).ok


async def test_spending_still_counts_against_a_cap_by_person(project, call_tool, stored):
    grant = stored["consume_person_cap"]
    refused = await call_tool("book_beds", {"booking": "beds", "beds": 4}, grant=grant)
    assert refused.code == "budget_exceeded"
    assert (await call_tool("book_beds", {"booking": "beds", "beds": 3}, grant=grant)).ok
    history = json.loads(
        project.run_command("audit", "show", refused.id, "--tenant", "acme", "--json").stdout
    )
    assert (history["on_behalf_of"], history["events"][0]["pseudonym"][:7]) == ("Dana", "person~")


async def test_calls_still_count_against_a_rate_limit(call_tool):
    assert [(await call_tool("get_report", {})).code for _ in range(2)] == [None, "rate_limited"]


async def test_a_revoked_grant_stays_revoked(call_tool, stored):
    assert (await call_tool("get_report", {}, grant=stored["revoke_grant"])).code == "grant_revoked"


async def test_an_agents_revocation_still_covers_only_its_earlier_grants(call_tool, stored):
    results = [await call_tool("no_such_tool", {}, grant=grant) for grant in stored["revoke_agent"]]
    assert [result.code for result in results] == ["grant_revoked", "unknown_tool"]


async def test_a_parked_call_is_approved_and_runs_once(gateway, approver, call_tool, count_runs, stored):
    arguments = {"invoice": "parked", "amount": 200}
    assert (await call_tool("send_payment", arguments)).status == "APPROVAL_REQUIRED"
    (request,) = [request for request in await approver.pending() if request.arguments["invoice"] == "parked"]
    assert (request.id, count_runs("parked")) == (stored["park_call"], 0)
    await approver.approve(request)
    result = await gateway.wait(stored["park_call"], timeout=60)
    assert result.ok, result.for_model()
    assert ((await call_tool("send_payment", arguments)).replayed, count_runs("parked")) == (True, 1)


async def test_a_parked_call_with_decimal_text_and_default_factories_runs(gateway, approver, stored):
    await approver.approve(stored["park_refund"]["approval_id"])
    result = await gateway.wait(stored["park_refund"]["id"], timeout=60)
    assert result.ok, result.for_model()
    assert result.output.unwrap_untrusted() == "done refund: 199.00"


async def test_a_rejected_call_stays_rejected(call_tool, count_runs):
    result = await call_tool("send_payment", {"invoice": "rejected", "amount": 300})
    assert (result.code, count_runs("rejected")) == ("approval_rejected", 0)


async def test_an_unknown_outcome_holds_its_key_until_it_is_resolved(approver, call_tool, count_runs, stored):
    arguments = {"invoice": "unknown", "amount": 20}
    assert ((await call_tool("send_payment", arguments)).status, count_runs("unknown")) == ("UNKNOWN", 1)
    await approver.resolve(stored["create_unknown_outcome"], done=False)
    assert ((await call_tool("send_payment", arguments)).status, count_runs("unknown")) == ("OK", 2)


@pytest.mark.parametrize("cached", [True, False], ids=["released cache", "no cache"])
async def test_memory_keeps_its_facts_and_their_history(project, gateway, stored, cached):
    now = datetime.now(UTC)
    async with Memory.of(gateway, cache=project.root / "memory-cache" if cached else None) as memory:
        facts = [
            await memory.get("profit", as_of=stored["store_facts"]),
            await memory.get("profit", as_of=now),
            await memory.get("city", subject="ada", as_of=now),
            *await memory.search("email", as_of=now),
        ]
        assert await memory.get("office", as_of=now) is None
    expected = ["Profit was 10", "Profit was -3", "Ada lives in Leeds", "Ada prefers email"]
    assert [fact.text.unwrap_untrusted() for fact in facts] == expected


async def test_the_model_recalls_what_it_remembered(call_tool):
    assert "Ada prefers email" in (await call_tool("recall", {"query": "email"})).for_model()


async def test_a_parked_run_resumes_and_repeats_no_call(gateway, approver, count_runs, stored):
    await approver.approve(stored["park_run"]["approval_id"])
    agent = workload.create_agent()
    run = await agent.resume(gateway, stored["park_run"]["id"], grant=stored["grant"], wait=60)
    assert (run.stop, run.answer.unwrap_untrusted()) == ("completed", "Both are paid.")
    assert (count_runs("run-finished"), count_runs("run-parked")) == (1, 1)


async def test_the_chain_verifies_against_the_released_anchor(project, call_tool):
    """Runs last, so that the chain includes the other tests' operations on the release's state."""
    assert (await call_tool("send_shipment", {"order": "after-upgrade", "line": 1})).ok
    project.run_command("audit", "verify", "--tenant", "acme", "--anchor", "anchor.json", "--journal")
