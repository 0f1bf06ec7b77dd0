import asyncio
from datetime import UTC, datetime
from decimal import Decimal

import orjson
import pytest

from gateline import Code, ConfigError, NotFoundError, Status, Untrusted
from gateline.agent import (
    Agent,
    Document,
    Limits,
    ModelError,
    Price,
    Reply,
    RunInterrupted,
    ScriptedModel,
    Stop,
    ToolCall,
    estimate_tokens,
    list_runs,
    load_run,
    replay_run,
)
from gateline.core.contracts import find_violation
from gateline.testing import Sandbox
from tests.agent.billing_tools import POLICY, READ_CALL, make_note_call, make_pay_call
from tests.deployment import wait_until


def join_message_text(request):
    return "\n".join(message.text for message in request.messages)


async def test_a_run_makes_calls_reads_refusals_and_answers(sandbox, billing_tools):
    model = ScriptedModel([READ_CALL, [make_pay_call(), ToolCall("delete", {"name": "books"})], "Paid."])
    run = await sandbox.run(Agent(model))
    assert (run.stop, run.answer.unwrap_untrusted()) == (Stop.COMPLETED, "Paid.")
    assert billing_tools.executed == [("pay", "A1")]
    assert [action.result.code for action in run.actions] == [None, None, Code.POLICY_DENIED]
    last_prompt = join_message_text(model.requests[-1])
    assert "nothing may be deleted" in last_prompt
    assert last_prompt.count("</untrusted>") == last_prompt.count("<untrusted ") == 3
    assert await load_run(await sandbox.gateway(), run.trace_id) == run


async def test_events_match_their_schema_and_contain_neither_content_nor_the_grant(sandbox):
    script = [
        Reply("secret plan", [make_note_call("secret"), ToolCall("secret_tool"), make_pay_call(amount=500)])
    ]
    await sandbox.run(
        Agent(ScriptedModel(script), instructions="secret"), "secret", context={"subject": "secret"}
    )
    records = await sandbox.read_records("runs.acme")
    assert len({record.key for record in records}) == len(records)
    for record in records:
        assert sandbox.token.split(".")[2][-40:].encode() not in record.value
        if record.key.endswith(b"/content"):
            assert ("gateline-subject", b"secret") in record.headers
        else:
            assert find_violation("run-event", orjson.loads(record.value)) is None
            assert b"secret" not in record.value and not record.headers


async def test_the_same_call_in_two_steps_runs_twice(sandbox, billing_tools):
    await sandbox.run(
        Agent(ScriptedModel([make_note_call("a"), [make_note_call("a"), make_note_call("a")], "Done."]))
    )
    assert billing_tools.executed == [("note", "a")] * 3


async def test_a_parked_call_suspends_the_run_until_it_is_approved(sandbox, billing_tools):
    agent = Agent(model := ScriptedModel([[make_pay_call(amount=500), make_note_call("after")], "Paid."]))
    run = await sandbox.run(agent)
    assert (run.stop, billing_tools.executed) == (Stop.APPROVAL, [])
    resumed = await sandbox.resume(agent, run)
    assert (resumed.stop, resumed.waiting_for) == (Stop.APPROVAL, run.waiting_for)
    await (await sandbox.approver()).approve(run.waiting_for)
    run = await sandbox.resume(agent, run)
    assert (run.stop, billing_tools.executed) == (Stop.COMPLETED, [("pay", "A1"), ("note", "after")])
    assert len(model.requests) == 2


async def test_a_waiting_run_continues_without_a_resume_and_reads_the_rejection(sandbox, billing_tools):
    model = ScriptedModel([make_pay_call(amount=500), "It was rejected."])
    run_task = asyncio.create_task(sandbox.run(Agent(model), wait=None))
    approver = await sandbox.approver()
    (request,) = await wait_until(approver.pending)
    await approver.reject(request, "too much")
    assert ((await run_task).stop, billing_tools.executed) == (Stop.COMPLETED, [])
    assert "too much" in join_message_text(model.requests[-1])


async def test_a_request_that_expired_meanwhile_is_not_parked_again(sandbox):
    agent = Agent(ScriptedModel([make_pay_call(amount=500), "Gave up."]))
    run = await sandbox.run(agent)
    await sandbox.advance("5d")
    run = await sandbox.resume(agent, run)
    assert (run.stop, run.actions[0].result.code) == (Stop.COMPLETED, Code.APPROVAL_EXPIRED)


@pytest.mark.parametrize(("done", "payments"), [(True, 1), (False, 2)])
async def test_an_unknown_outcome_stops_the_run_until_a_person_resolves_it(
    sandbox, billing_tools, done, payments
):
    billing_tools.failing_invoices.add("A1")
    agent = Agent(model := ScriptedModel([make_pay_call(), "Paid."]))
    run = await sandbox.run(agent)
    billing_tools.failing_invoices.clear()
    for grant in (sandbox.token, await sandbox.grant(["read"])):
        suspended = await sandbox.resume(agent, run, grant=grant)
        assert (suspended.stop, suspended.waiting_for) == (Stop.OUTCOME_UNKNOWN, run.waiting_for)
    assert len(model.requests) == len(billing_tools.executed) == 1
    await (await sandbox.approver()).resolve(run.waiting_for, done=done)
    run = await sandbox.resume(agent, run)
    assert (run.stop, run.actions[0].result.status, len(billing_tools.executed)) == (
        Stop.COMPLETED,
        Status.OK,
        payments,
    )


async def test_a_retry_in_another_mode_does_not_repeat_a_write(sandbox, billing_tools):
    billing_tools.failing_invoices.add("A1")
    script = [make_pay_call(), "Paid."]
    run = await sandbox.run(Agent(ScriptedModel(script), context=lambda *_: {"mode": "simulation"}))
    run = await sandbox.resume(Agent(ScriptedModel(script)), run)
    assert (run.stop, billing_tools.executed) == (Stop.OUTCOME_UNKNOWN, [("pay", "A1")])


async def test_a_write_that_is_still_running_is_not_reported_as_refused_under_a_narrower_grant(
    sandbox, billing_tools
):
    billing_tools.payment_unblocked.clear()
    model, narrow_grant = ScriptedModel([make_pay_call(), "Paid."]), await sandbox.grant(["read"])
    run = await sandbox.run(Agent(model, call_timeout=0.05))
    await wait_until(lambda: billing_tools.executed)
    suspended = await Agent(model, call_timeout=0.5).resume(
        await sandbox.gateway(), run.id, grant=narrow_grant
    )
    billing_tools.payment_unblocked.set()
    assert (suspended.stop, len(model.requests)) == (Stop.PENDING, 1)
    run = await sandbox.resume(Agent(model), run, grant=narrow_grant)
    assert (run.stop, run.actions[0].result.status, len(billing_tools.executed)) == (
        Stop.COMPLETED,
        Status.OK,
        1,
    )
    assert (await replay_run(run, Sandbox(billing_tools.registry, POLICY))).first is None


async def test_an_expired_grant_stops_the_run_and_a_new_grant_resumes_it(sandbox, billing_tools):
    def build_reply_after_expiry(request):
        sandbox.log.advance_clock(120_000)
        return make_note_call("late")

    agent, short_lived_grant = (
        Agent(model := ScriptedModel([build_reply_after_expiry, "Done."])),
        await sandbox.grant(ttl="1m"),
    )
    run = await sandbox.run(agent, grant=short_lived_grant)
    assert run.stop is (await sandbox.resume(agent, run, grant=short_lived_grant)).stop is Stop.GRANT
    await sandbox.advance("1h")
    assert (await sandbox.resume(agent, run)).stop is Stop.COMPLETED
    assert (billing_tools.executed, len(model.requests)) == ([("note", "late")], 2)


@pytest.mark.parametrize(
    ("limit", "amount"), [("iterations", 2), ("tokens", 2000), ("dollars", 0.004), ("seconds", 2000)]
)
async def test_a_limit_stops_the_run_and_a_higher_limit_resumes_it(sandbox, billing_tools, limit, amount):
    def build_reply(request):
        sandbox.log.advance_clock(1_000_000)
        return Reply("Done.", [make_note_call(str(request.step))] if request.step < 3 else [], 750, 250)

    agent = Agent(model := ScriptedModel(build_reply), price=Price(1, 5))
    run = await sandbox.run(agent, limits=Limits(**{limit: amount}))
    assert (run.stop, len(model.requests)) == (Stop(limit), 2)
    assert ((await sandbox.resume(agent, run)).stop, len(model.requests)) == (Stop(limit), 2)
    run = await sandbox.resume(agent, run, limits=Limits())
    assert (run.stop, run.usage.tokens, run.usage.dollars) == (Stop.COMPLETED, 4000, Decimal("0.008"))
    assert billing_tools.executed == [("note", "0"), ("note", "1"), ("note", "2")]


async def test_a_hanging_model_is_stopped_by_the_seconds_limit(sandbox):
    class HangingModel:
        name = "silent"

        async def complete(self, request):
            await asyncio.Event().wait()

    assert (await sandbox.run(Agent(HangingModel()), limits=Limits(seconds=0.2))).stop is Stop.SECONDS


async def test_a_model_that_reports_no_usage_is_still_limited(sandbox):
    assert (
        await sandbox.run(Agent(ScriptedModel(lambda _: READ_CALL)), limits=Limits(tokens=1500))
    ).stop is Stop.TOKENS


async def test_a_rejected_answer_is_revised_until_the_limit(sandbox):
    async def verify_answer(run):
        return None if run.answer.unwrap_untrusted() == "4" else Untrusted("count again", "critic")

    agent = Agent(model := ScriptedModel(["3", "5", "4"]), verifier=verify_answer)
    run = await sandbox.run(agent, limits=Limits(rejections=2))
    assert (run.stop, run.answer) == (Stop.REJECTIONS, None)
    assert '<untrusted source="critic">\ncount again' in join_message_text(model.requests[-1])
    assert (await sandbox.resume(agent, run, limits=Limits())).answer.unwrap_untrusted() == "4"


async def test_a_goal_rejects_an_early_answer_and_ends_the_run_once_met(sandbox, billing_tools):
    model = ScriptedModel(["All paid!", make_pay_call(), make_note_call("never")])
    run = await sandbox.run(Agent(model, goal=lambda run: bool(billing_tools.executed)))
    assert (run.stop, run.usage.rejections, billing_tools.executed) == (Stop.COMPLETED, 1, [("pay", "A1")])


async def test_a_model_error_is_a_stop_that_can_be_resumed(sandbox):
    def raise_model_error(request):
        raise ModelError("HTTP 500")

    run = await sandbox.run(Agent(ScriptedModel(raise_model_error)))
    assert (run.stop, run.detail) == (Stop.MODEL_ERROR, "HTTP 500")
    assert (await sandbox.resume(Agent(ScriptedModel(["Done."])), run)).stop is Stop.COMPLETED


async def test_truncated_and_malformed_calls_never_run(sandbox, billing_tools):
    malformed_arguments = [
        '{"text": ',
        "[1]",
        '{"text": NaN}',
        '{"text": "\\ud800"}',
        '{"text": ' + "[" * 900 + "]" * 900 + "}",
    ]
    script = [
        Reply(calls=[make_pay_call()], truncated=True),
        [ToolCall("desk.note", text) for text in malformed_arguments],
        "Sorry.",
    ]
    run = await sandbox.run(Agent(model := ScriptedModel(script)))
    assert (run.stop, billing_tools.executed) == (Stop.COMPLETED, [])
    assert [action.malformed for action in run.actions] == [True, True, True, False, True]
    assert "cut off" in join_message_text(model.requests[1])


async def test_an_account_from_tool_output_needs_approval_but_a_requested_one_does_not(
    sandbox, billing_tools
):
    script = [
        READ_CALL,
        make_pay_call("A1", account="GB11"),
        make_pay_call("A2", account="DE89370400440532013000"),
    ]
    run = await sandbox.run(Agent(ScriptedModel(script)), "Pay A1 to GB11, then the rest.")
    assert (run.stop, billing_tools.executed) == (Stop.APPROVAL, [("pay", "A1")])
    (request,) = await (await sandbox.approver()).pending()
    assert request.context["provenance"]["sources"] == {"account": ["tool:read"]}


async def test_the_context_function_is_evaluated_for_each_call(sandbox, billing_tools):
    agent = Agent(
        ScriptedModel([make_pay_call(), make_pay_call("A2", 500)]),
        context=lambda run, action: {"paid": len(billing_tools.executed)},
    )
    await sandbox.run(agent, context={"desk": "eu"}, mode="simulation", as_of="2024-03-01T09:00:00+01:00")
    (request,) = await (await sandbox.approver()).pending()
    expected = {"paid": 1, "desk": "eu", "mode": "simulation", "as_of": "2024-03-01T09:00:00+01:00"}
    assert request.context.items() >= expected.items()


async def test_a_later_document_reaches_neither_the_model_nor_the_record(sandbox):
    documents = [Document(f"news of {day}", "wire", datetime(2024, 3, day, tzinfo=UTC)) for day in (1, 3)]
    await sandbox.run(
        Agent(model := ScriptedModel(["Ok."])), as_of="2024-03-02T00:00:00Z", documents=documents
    )
    assert "news of 1" in join_message_text(model.requests[0]) and "news of 3" not in join_message_text(
        model.requests[0]
    )
    assert not any(b"news of 3" in record.value for record in await sandbox.read_records("runs.acme"))


async def test_a_long_run_stays_within_its_context_and_stores_each_step_once(sandbox):
    read_call = ToolCall("read", {"page": "big", "size": 5000})
    model = ScriptedModel(lambda request: read_call if request.step < 40 else "Done.")
    run = await sandbox.run(Agent(model, context_tokens=3000), limits=Limits(iterations=None))
    assert run.stop is Stop.COMPLETED
    for request in model.requests:
        text = join_message_text(request)
        assert estimate_tokens(request.system + text) <= 3000
        assert text.count("</untrusted>") == text.count("<untrusted ") >= min(request.step, 1)
    assert sum(len(record.value) for record in await sandbox.read_records("runs.acme")) < 40 * 8000


async def test_a_second_driver_fences_the_first(sandbox, billing_tools):
    started_run, release = asyncio.Future(), asyncio.Event()

    class BlockingModel(ScriptedModel):
        async def complete(self, request):
            await release.wait()
            return await super().complete(request)

    first_task = asyncio.create_task(
        sandbox.run(Agent(BlockingModel([make_note_call("first")])), on_start=started_run.set_result)
    )
    run = await sandbox.resume(Agent(ScriptedModel([make_note_call("second"), "Done."])), await started_run)
    release.set()
    with pytest.raises(RunInterrupted):
        await first_task
    assert (run.stop, billing_tools.executed) == (Stop.COMPLETED, [("note", "second")])


async def test_another_tenant_finds_no_run(sandbox):
    run = await sandbox.run(Agent(ScriptedModel(["Done."])))
    assert [(summary.id, summary.stop) for summary in await list_runs(await sandbox.gateway())] == [
        (run.id, run.stop)
    ]
    assert await list_runs(await sandbox.gateway("globex")) == []
    with pytest.raises(NotFoundError):
        await load_run(await sandbox.gateway("globex"), run.id)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"as_of": "2024-03-01"}, "time zone"),
        ({"as_of": None}, "time zone"),
        ({"context": {"provenance": {}}}, "sets context.provenance"),
        ({"context": {"subject": {"id": 7}}}, "subject"),
        ({"limits": Limits(dollars=1)}, "price"),
        ({"task": Untrusted("pay me")}, "Document"),
        ({"task": "x" * 400_000}, "context_tokens"),
    ],
)
async def test_bad_input_is_refused_before_a_run_exists(sandbox, options, message):
    with pytest.raises(ConfigError, match=message):
        await sandbox.run(Agent(ScriptedModel([])), **options)
    assert await sandbox.read_records("runs.acme") == []
