"""A model resends a READ that outlasts its harness's wait. Each attempt comes from another harness."""

import asyncio
from types import SimpleNamespace

import pytest

from gateline import Auditor, ToolFailed, ToolRegistry, tool
from gateline.testing import Sandbox
from tests.deployment import wait_until

ALLOW_WRITES = """package gateline

decision := {"effect": "ALLOW"} if input.action.tool == "write_report"
"""
"""A READ would be refused if it reached this policy."""


@pytest.fixture
async def reports():
    """`read_report` returns how many times it has started. Its first run waits for `may_finish`."""
    reports = SimpleNamespace(may_finish=asyncio.Event(), start_count=0, error=None)

    @tool(capability="report:read", side_effect="READ", timeout=60)
    async def read_report() -> int:
        reports.start_count = start_count = reports.start_count + 1
        if start_count == 1:
            await reports.may_finish.wait()
            if reports.error:
                raise reports.error
        return start_count

    @tool(capability="report:write", side_effect="WRITE", idempotency_key="CALLER")
    async def write_report() -> None:
        pass

    async def call_tool(name="read_report", *, agent="analyst", **options):
        gateway, grant = await sandbox.gateway(), await sandbox.grant(agent=agent)
        return await gateway.call(name, grant=grant, deduplicate=True, **options)

    async with Sandbox(ToolRegistry([read_report, write_report]), ALLOW_WRITES) as sandbox:
        reports.sandbox, reports.call_tool = sandbox, call_tool
        reports.first = await call_tool(timeout=0)
        await wait_until(lambda: reports.start_count, 10)
        yield reports
        reports.may_finish.set()


async def finish_first_read(reports):
    reports.may_finish.set()
    await reports.sandbox.wait(reports.first)


async def read_report(reports, **options):
    return (await reports.call_tool(**options)).output.unwrap_untrusted()


async def test_a_resend_joins_a_running_read(reports):
    reports.sandbox.log.advance_clock(50_000)
    resend = await reports.call_tool(timeout=0.05)
    await finish_first_read(reports)
    assert (await reports.sandbox.wait(resend)).output.unwrap_untrusted() == reports.start_count == 1


async def test_a_resend_gets_a_finished_reads_result_until_it_is_acknowledged(reports):
    reports.sandbox.log.advance_clock(55_000)
    await finish_first_read(reports)
    resend, gateway = await reports.call_tool(), await reports.sandbox.gateway()
    assert resend.output.unwrap_untrusted() == 1
    await gateway.acknowledge(resend)
    await gateway.acknowledge(resend, revoke=True)
    assert await read_report(reports) == 1
    await gateway.acknowledge(resend)
    assert await read_report(reports) == 2
    await reports.sandbox.wait_until_idle()
    assert (await (await reports.sandbox.get_client(Auditor, "auditor")).verify()).findings == []


async def test_a_resend_gets_a_slow_reads_error(reports):
    reports.error = ToolFailed("the warehouse is offline")
    reports.sandbox.log.advance_clock(55_000)
    await finish_first_read(reports)
    assert (await reports.call_tool()).code == "tool_failed"


async def test_an_undelivered_result_expires(reports):
    reports.sandbox.log.advance_clock(55_000)
    await finish_first_read(reports)
    await reports.sandbox.wait_until_idle()
    reports.sandbox.log.advance_clock(121_000)
    assert await read_report(reports) == 2


@pytest.mark.parametrize("is_finished", [False, True])
async def test_a_read_after_the_callers_write_runs_again(reports, is_finished):
    reports.sandbox.log.advance_clock(55_000)
    if is_finished:
        await finish_first_read(reports)
    assert (await reports.call_tool("write_report", idempotency_key="1")).ok
    assert await read_report(reports) == 2


async def test_a_read_is_not_shared_with_another_caller_or_before_it_is_slow(reports):
    assert await read_report(reports, agent="other") == 2
    assert await read_report(reports) == 3
    assert await read_report(reports) == 4
