"""A tool's reconciler settles unknown outcomes, and only what stays unknown reaches a person."""

import asyncio
import logging
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import date

import pytest

from gateline import CALLER, Call, Done, NotDone, ToolRefusal, ToolRegistry, tool
from gateline.core.limits import MAX_OUTPUT_BYTES
from gateline.stream.log import Partition
from gateline.testing import Sandbox
from gateline.tools import RegistryToolset, ToolAnnotations, ToolDefinitionError, ToolFailed
from gateline.views.snapshot import build_records
from gateline.views.tenant import TenantView
from tests.auditor.bank import connect_auditor, export_lines, parse_records, relink_records, verify_lines
from tests.deployment import wait_until

POLICY = 'package gateline\n\ndecision := {"effect": "ALLOW"}\n'
ORDER = {"order": "A1"}


@dataclass
class Backend:
    """`answer` and `outcome` are returned, or raised if they are exceptions, once their event is set."""

    answer: object = None
    outcome: object = field(default_factory=ConnectionError)
    answer_ready: asyncio.Event | None = None
    outcome_ready: asyncio.Event | None = None
    run_keys: list = field(default_factory=list)
    query_keys: list = field(default_factory=list)

    async def query_refund(self, order: str, call: Call):
        self.query_keys.append(call.idempotency_key)
        answer = self.answer
        if self.answer_ready:
            await self.answer_ready.wait()
        return _return_or_raise(answer)

    def create_registry(self, **options):
        options = {
            "reconciler": self.query_refund,
            "max_delivery_delay": "2m",
            "idempotency_key": ["order"],
        } | options

        @tool(capability="refund", side_effect="WRITE", cost={"usd": 5}, **options)
        async def refund(order: str, call: Call) -> object:
            """Refund an order."""
            self.run_keys.append(call.idempotency_key)
            if self.outcome_ready:
                await self.outcome_ready.wait()
            return _return_or_raise(self.outcome)

        return ToolRegistry([refund])


def _return_or_raise(value):
    if isinstance(value, Exception):
        raise value
    return value


@asynccontextmanager
async def open_sandbox(registry, **options):
    """Every chain that these tests produce must verify."""
    async with Sandbox(registry, POLICY, **options) as sandbox:
        yield sandbox
        assert (await (await connect_auditor(sandbox)).verify()).findings == []


async def list_outcomes(sandbox):
    await sandbox.wait_until_idle()
    return await (await sandbox.approver()).outcomes()


async def list_events(sandbox, result):
    await sandbox.wait_until_idle()
    events = await sandbox.read_journal(result.id)
    return [" ".join(filter(None, [e["type"], e.get("outcome") or e.get("answer")])) for e in events]


async def test_the_caller_and_its_joined_retry_get_the_output_of_done_and_never_see_unknown():
    backend = Backend(Done({"on": date(2027, 1, 7)}), answer_ready=asyncio.Event())
    async with open_sandbox(backend.create_registry()) as sandbox:
        first = asyncio.create_task(sandbox.call("refund", ORDER))
        await wait_until(lambda: backend.query_keys)
        retry = await sandbox.call("refund", ORDER, timeout=0.05)
        backend.answer_ready.set()
        for result in (await first, await sandbox.wait(retry, 30), await sandbox.call("refund", ORDER)):
            assert result.output.unwrap_untrusted() == {"on": "2027-01-07"}
        assert await list_events(sandbox, await first) == ["started", "finished unknown", "late done"]
        assert backend.query_keys == backend.run_keys
        assert await sandbox.read_records("approvals.acme") == []


async def test_an_approver_can_list_a_call_until_its_reconciler_gives_up():
    async with open_sandbox(Backend(None).create_registry()) as sandbox:

        async def list_reconciling_ids():
            await sandbox.wait_until_idle()
            view = TenantView("acme")
            view.apply_events(await sandbox.read_journal(), 0, 1, 1)
            sandbox.log.append_records(Partition("views.acme"), build_records(view, {}))
            return [call["id"] for call in await (await sandbox.approver()).list_reconciling_calls()]

        result = await sandbox.call("refund", ORDER)
        assert (await list_reconciling_ids(), await list_outcomes(sandbox)) == ([result.id], [])
        await sandbox.advance("6m")
        assert await list_reconciling_ids() == []
        assert [request.call for request in await list_outcomes(sandbox)] == [result.id]


async def test_not_done_settles_only_after_the_delivery_delay_and_frees_the_key_and_the_budget():
    backend = Backend(NotDone("no such refund"))
    async with open_sandbox(backend.create_registry()) as sandbox:
        grant = await sandbox.grant(budget={"usd": 5})
        unknown = await sandbox.call("refund", ORDER, grant=grant)
        await sandbox.advance("100s")
        retry = await sandbox.call("refund", ORDER, grant=grant)
        assert (unknown.status, unknown.approval_id, retry.status) == ("UNKNOWN", None, "UNKNOWN")
        await sandbox.advance("20s")
        for result in (await sandbox.wait(unknown), await sandbox.wait(retry)):
            assert (result.code, result.detail.unwrap_untrusted()) == ("outcome_not_done", "no such refund")
        assert await sandbox.read_records("approvals.acme") == []
        backend.outcome = "refunded"
        assert (await sandbox.call("refund", ORDER, grant=grant)).ok
        assert (await list_events(sandbox, unknown))[2:] == ["reconciliation not_done", "late not_done"]


async def test_not_done_that_was_asked_for_before_the_delay_does_not_count_after_it():
    backend = Backend(NotDone(), answer_ready=asyncio.Event())
    async with open_sandbox(backend.create_registry(max_delivery_delay="5s")) as sandbox:
        pending = await sandbox.call("refund", ORDER, timeout=0)
        await wait_until(lambda: backend.query_keys)
        sandbox.log.advance_clock(6000)
        backend.answer = Done("arrived")
        backend.answer_ready.set()
        assert (await sandbox.wait(pending)).output.unwrap_untrusted() == "arrived"


async def test_not_done_does_not_count_while_the_function_runs():
    backend = Backend(NotDone(), outcome_ready=asyncio.Event())
    async with open_sandbox(backend.create_registry(timeout=0.05, max_delivery_delay="1s")) as sandbox:
        unknown = await sandbox.call("refund", ORDER)
        await sandbox.advance("30s")
        assert (await sandbox.wait(unknown)).status == "UNKNOWN"
        backend.outcome_ready.set()
        assert (await sandbox.wait(unknown)).code == "outcome_not_done"


async def test_the_late_result_of_the_function_settles_the_call_and_ends_the_attempts():
    backend = Backend(outcome="late", outcome_ready=asyncio.Event())
    async with open_sandbox(backend.create_registry(timeout=0.05)) as sandbox:
        unknown = await sandbox.call("refund", ORDER)
        backend.outcome_ready.set()
        assert (await sandbox.wait(unknown)).output.unwrap_untrusted() == "late"
        query_count = len(backend.query_keys)
        await sandbox.advance("1h")
        assert (len(backend.query_keys), await list_outcomes(sandbox)) == (query_count, [])


async def test_without_a_delivery_delay_not_done_is_advice_to_a_person_who_ends_the_attempts():
    backend = Backend(NotDone("no such refund"))
    async with open_sandbox(backend.create_registry(max_delivery_delay=None)) as sandbox:
        unknown = await sandbox.call("refund", ORDER)
        await sandbox.advance("1h")
        (request,) = await list_outcomes(sandbox)
        assert request.id == unknown.approval_id
        assert request.reconciliation == {"attempts": 1, "answer": "not_done", "detail": "no such refund"}
        assert request.reasons[1].endswith("may still arrive: no such refund")
        await (await sandbox.approver()).resolve(request, done=False)
        await sandbox.advance("1h")
        assert ((await sandbox.wait(unknown)).code, len(backend.query_keys)) == ("outcome_not_done", 2)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [(None, "unknown"), (False, "failed"), (ToolRefusal("no"), "failed"), (ToolFailed("no"), "failed")],
)
async def test_what_stays_unknown_reaches_a_person_and_can_still_be_reconciled(answer, expected):
    backend = Backend(answer)
    async with open_sandbox(backend.create_registry()) as sandbox:
        unknown = await sandbox.call("refund", ORDER)
        await sandbox.advance("4m")
        assert await list_outcomes(sandbox) == []
        await sandbox.advance("1m")
        (request,) = await list_outcomes(sandbox)
        assert request.reconciliation["answer"] == expected
        assert (await sandbox.call("refund", ORDER)).approval_id == request.id
        backend.answer = Done(1)
        await sandbox.advance("1m")
        assert ((await sandbox.wait(unknown)).ok, await list_outcomes(sandbox)) == (True, [])


async def test_a_lock_is_held_until_its_holder_is_reconciled():
    backend = Backend(Done(1), answer_ready=asyncio.Event())
    async with open_sandbox(
        backend.create_registry(lock={"order": "order"}, idempotency_key=CALLER)
    ) as sandbox:
        await sandbox.call("refund", ORDER, idempotency_key="first", timeout=0)
        await wait_until(lambda: backend.query_keys)
        waiter = await sandbox.call("refund", ORDER, idempotency_key="waiter", timeout=0.05)
        assert (waiter.status, len(backend.run_keys)) == ("PENDING", 1)
        backend.answer = NotDone()
        backend.answer_ready.set()
        assert (await sandbox.wait(waiter, 30)).status == "UNKNOWN"
        assert (await sandbox.call("refund", ORDER, idempotency_key="third")).code == "resource_locked"
        await sandbox.advance("2m")
        backend.outcome = "refunded"
        assert (await sandbox.call("refund", ORDER, idempotency_key="third")).ok


async def test_attempts_back_off_and_continue_after_a_crash_and_after_the_grant_is_revoked():
    backend = Backend()
    async with open_sandbox(backend.create_registry()) as sandbox:
        grant = await sandbox.grant()
        unknown = await sandbox.call("refund", ORDER, grant=grant)
        for _ in range(8):
            await sandbox.advance("8s")
        assert 6 <= len(backend.query_keys) <= 7
        await sandbox.crash_replicas()
        await sandbox.operator.revoke_grant(grant, tenant="acme")
        backend.answer = Done(1)
        await sandbox.start_replica()
        await sandbox.advance("2m")
        assert (await sandbox.wait(unknown)).ok


async def test_after_a_crash_not_done_also_waits_for_the_latest_possible_launch():
    backend = Backend(NotDone(), outcome_ready=asyncio.Event())
    async with open_sandbox(backend.create_registry(max_delivery_delay="1s")) as sandbox:
        pending = await sandbox.call("refund", ORDER, timeout=0)
        await wait_until(lambda: backend.run_keys)
        await sandbox.crash_replicas()
        await sandbox.start_replica()
        await sandbox.advance("5s")
        assert (await sandbox.wait(pending)).status == "UNKNOWN"
        await sandbox.advance("20s")
        assert (await sandbox.wait(pending)).code == "outcome_not_done"


async def test_a_reconciler_that_hangs_occupies_one_worker_and_reaches_a_person():
    released, thread_ids = threading.Event(), []

    def hang(order):
        thread_ids.append(threading.get_ident())
        released.wait()

    backend = Backend()
    async with open_sandbox(backend.create_registry(reconciler=hang, timeout=0.05)) as sandbox:
        assert (await sandbox.call("refund", ORDER)).status == "UNKNOWN"
        for _ in range(3):
            await sandbox.advance("2m")
        backend.outcome = "refunded"
        assert (await sandbox.call("refund", {"order": "B2"})).ok
        (request,) = await list_outcomes(sandbox)
        assert (len(thread_ids), request.reconciliation["answer"]) == (1, "timeout")
        released.set()


async def test_a_call_whose_tool_has_lost_its_reconciler_goes_to_a_person():
    backend = Backend()
    async with open_sandbox(backend.create_registry()) as sandbox:
        await sandbox.call("refund", ORDER)
        sandbox.toolsets["desk"] = RegistryToolset(
            backend.create_registry(reconciler=None, max_delivery_delay=None)
        )
        await sandbox.apply_config()
        await sandbox.advance("5s")
        (request,) = await list_outcomes(sandbox)
        assert "no longer has a reconciler" in request.reasons[1]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (Done("secret"), (None, "[redacted]")),
        (Done("breaks the hook"), ("tool_failed", None)),
        (Done("x" * MAX_OUTPUT_BYTES), (None, None)),
    ],
    ids=["filtered", "withheld", "too large"],
)
async def test_the_output_of_done_passes_the_post_hooks_and_the_size_limit(answer, expected):
    def redact(name, arguments, output):
        assert output != "breaks the hook"
        return "[redacted]" if output == "secret" else output

    registry = Backend(answer).create_registry()
    registry.hooks.register_post_hook(redact)
    async with open_sandbox(registry) as sandbox:
        result = await sandbox.call("refund", ORDER)
        assert (result.code, result.output and result.output.unwrap_untrusted()) == expected
        assert (await list_events(sandbox, result))[-1] == "late done"


async def test_a_late_result_that_contradicts_done_is_journaled_without_erased_content():
    backend = Backend(Done("private"), ToolRefusal("private"), outcome_ready=asyncio.Event())
    async with open_sandbox(backend.create_registry(timeout=0.05)) as sandbox:
        result = await sandbox.call("refund", ORDER)
        await (await connect_auditor(sandbox)).erase(sandbox.operator, calls=result.id)
        await sandbox.wait_until_idle()
        backend.outcome_ready.set()
        assert (await list_events(sandbox, result))[-1] == "postscript not_done"
        assert (await sandbox.read_journal(result.id))[-1]["contradicts"]
        payloads = {record.key: record.value for record in await sandbox.read_records("payloads.acme")}
        assert not any(b"private" in (value or b"") for value in payloads.values())


async def test_an_answer_that_contradicts_a_person_is_journaled_and_the_resolution_stands():
    backend = Backend(NotDone())
    async with open_sandbox(backend.create_registry(max_delivery_delay=None)) as sandbox:
        unknown = await sandbox.call("refund", ORDER)
        backend.answer, backend.answer_ready = Done(1), asyncio.Event()
        await wait_until(lambda: backend.query_keys[1:])
        await (await sandbox.approver()).resolve(unknown.approval_id, done=False)
        backend.answer_ready.set()
        assert (await list_events(sandbox, unknown))[-2:] == ["resolved not_done", "postscript done"]
        assert (await sandbox.read_journal(unknown.id))[-1]["contradicts"]
        assert (await sandbox.wait(unknown)).code == "outcome_not_done"


async def test_the_history_shows_the_reconciler_and_verification_finds_a_premature_not_done(tmp_path):
    async with open_sandbox(Backend(NotDone()).create_registry()) as sandbox:
        unknown = await sandbox.call("refund", ORDER)
        await sandbox.advance("2m")
        auditor = await connect_auditor(sandbox)
        assert "reconciler" in (await auditor.show(unknown.id))["path"][-1]["note"]
        lines = await export_lines(auditor)
    for record_type, forge in [
        ("finished", lambda record: record.pop("max_delivery_delay")),
        ("finished", lambda record: record.pop("reconciling")),
        ("late", lambda record: record.pop("reconciler_asked")),
        ("late", lambda record: record.update(reconciler_asked=record["reconciler_asked"] - 60_000)),
    ]:
        records = parse_records(lines)
        forge(next(record for record in records if record["type"] == record_type))
        findings = verify_lines(relink_records(records), tmp_path).findings
        assert [(finding.fault, finding.call) for finding in findings] == [("wrong ending", unknown.id)]


def find_by_reference(order):
    return Done(order)


async def test_a_manifest_names_its_reconciler_by_reference():
    registry, schema = ToolRegistry(), {"type": "object", "properties": {"order": {"type": "string"}}}
    manifest = {"idempotency_key": ["order"], "reconciler": f"{__name__}:find_by_reference"}
    registry.register(
        "refund", "", schema, {}, lambda _: 1 / 0, annotations=ToolAnnotations(), capability_manifest=manifest
    )
    async with open_sandbox(registry) as sandbox:
        assert (await sandbox.call("refund", ORDER)).output.unwrap_untrusted() == "A1"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reconciler": None}, "max_delivery_delay is set, but the tool has no reconciler"),
        ({"max_delivery_delay": "soon"}, "max_delivery_delay: 'soon' is not a duration"),
        ({"reconciler": lambda invoice: None}, "reconciler takes 'invoice'"),
    ],
)
def test_an_invalid_option_is_refused_by_name(options, message):
    with pytest.raises(ToolDefinitionError, match=message):
        Backend().create_registry(**options)


async def test_a_call_that_hangs_while_its_executor_stops_is_not_logged_as_having_raised(caplog):
    released = threading.Event()

    @tool(capability="refund", side_effect="WRITE", idempotency_key=["order"], timeout=0.05)
    def refund(order: str) -> None:
        """Hang."""
        released.wait()

    async with Sandbox(ToolRegistry([refund]), POLICY) as sandbox:
        await sandbox.call("refund", ORDER)
        await sandbox.crash_replicas()
        await wait_until(lambda: "executor stopped" in caplog.text or "raised" in caplog.text)
    released.set()
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]
