import pytest

from gateline import ConfigError, ToolRegistry
from gateline.agent import Agent, ScriptedModel, Stop, ToolCall, replay_run
from gateline.testing import Sandbox
from tests.agent.billing_tools import POLICY, READ_CALL, make_note_call, make_pay_call


@pytest.fixture
async def recorded_run(sandbox, billing_tools):
    """A run with a read, a tool's refusal, a denial, an approval and a rejection."""
    delete = ToolCall("delete", {"name": "books"})
    script = [
        READ_CALL,
        [make_pay_call(account="closed"), make_pay_call(amount=50)],
        delete,
        make_pay_call("A2", 500),
        make_pay_call("A3", 900),
        make_note_call("x"),
        "Ok.",
    ]
    agent, approver = Agent(ScriptedModel(script)), await sandbox.approver()
    run = await sandbox.run(agent)
    for decide in (approver.approve, approver.reject):
        await decide(run.waiting_for)
        run = await sandbox.resume(agent, run)
    assert run.stop is Stop.COMPLETED
    billing_tools.executed.clear()
    billing_tools.read_pages.clear()
    yield run
    assert billing_tools.executed == billing_tools.read_pages == []


async def test_under_the_same_tools_and_policy_nothing_differs(recorded_run, billing_tools):
    report = await replay_run(
        recorded_run, Sandbox(billing_tools.registry, POLICY), agent=Agent(ScriptedModel([]))
    )
    assert (report.differences, report.checked, report.unchecked) == ([], 7, [])


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("amount > 100", "amount > 10", (2, "allowed", "parked")),
        ("amount > 100", "amount > 600", (4, "parked, then allowed", "allowed")),
        ('== "delete"', '== "other"', (3, "refused (policy_denied)", "allowed")),
    ],
)
async def test_a_changed_policy_is_reported_at_its_first_call(
    recorded_run, billing_tools, old, new, expected
):
    (difference,) = (
        await replay_run(recorded_run, Sandbox(billing_tools.registry, POLICY.replace(old, new)))
    ).differences
    assert (difference.step, difference.then, difference.now) == expected


async def test_changed_instructions_and_a_missing_tool_are_reported_in_order(recorded_run, billing_tools):
    reduced_registry = ToolRegistry([item for item in billing_tools.tools if item.name != "pay"])
    report = await replay_run(
        recorded_run, Sandbox(reduced_registry, POLICY), agent=Agent(None, instructions="Be bold.")
    )
    differences = [(item.step, item.what, item.now) for item in report.differences]
    assert differences == [
        (1, "instructions", "changed"),
        (1, "tools", "changed"),
        (2, "call", "refused (unknown_tool)"),
    ]


async def test_a_stricter_verifier_is_reported(recorded_run, billing_tools):
    strict_agent = Agent(None, verifier=lambda run: run.answer.unwrap_untrusted() != "Ok.")
    first = (
        await replay_run(recorded_run, Sandbox(billing_tools.registry, POLICY), agent=strict_agent)
    ).first
    assert (first.step, first.then, first.now) == (7, "accepted", "rejected")


async def test_a_sandbox_that_runs_the_real_tools_is_refused(sandbox, recorded_run):
    with pytest.raises(ConfigError, match="not been entered"):
        await replay_run(recorded_run, sandbox)
