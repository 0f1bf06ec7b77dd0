"""The broker's clock is a day ahead for a while, and is then corrected."""

import asyncio
import re
from contextlib import asynccontextmanager

import pytest

from gateline import Auditor, Code, SideEffect, ToolRateLimit, ToolRegistry, tool
from gateline.agent import Memory
from gateline.oncall.status import read_status
from gateline.stream.kafka.writer import KafkaWriter
from gateline.stream.memory import MemoryLog
from gateline.testing import Sandbox
from tests.deployment import ALLOW_ALL, wait_until
from tests.project import Project

DAY = 86_400_000
SETTINGS = {
    "tenants": {"acme": {"caps": {"usd": {"max": 1000, "per": "1h"}}}},
    "profiles": {"spender": {"capabilities": ["test"], "budget": {"usd": 10}}},
}


@tool(capability="test", side_effect=SideEffect.READ, cost={"usd": "amount"})
async def spend_usd(amount: int) -> None: ...


@tool(capability="test", side_effect=SideEffect.READ, rate_limit=ToolRateLimit(1, 60))
async def poll_status() -> None: ...


REGISTRY = ToolRegistry([spend_usd, poll_status])


class SkewedLog(MemoryLog):
    broker_skew = host_skew = 0

    def get_time_ms(self):
        return super().get_time_ms() + self.host_skew

    def append_records(self, partition, records, transaction=None):
        host_skew, self.host_skew = self.host_skew, self.broker_skew
        try:
            return super().append_records(partition, records, transaction)
        finally:
            self.host_skew = host_skew


class SkewedSandbox(Sandbox):
    def create_memory_log(self):
        return SkewedLog()

    @asynccontextmanager
    async def simulate_clock_jump(self, *, with_host):
        """`with_host` is the embedded broker, whose clients and stages share its clock."""
        await self.advance(1)
        self.log.broker_skew, self.log.host_skew = DAY, DAY * with_host
        yield
        await self.wait_until_idle()
        self.log.broker_skew = self.log.host_skew = 0
        self.log.advance_clock(10)


@pytest.fixture
async def sandbox():
    async with SkewedSandbox(REGISTRY, settings=SETTINGS) as sandbox:
        yield sandbox
        await sandbox.chain()
        auditor = await sandbox.get_client(Auditor, "auditor")
        assert (await auditor.verify(operator=sandbox.operator)).findings == []


@pytest.mark.parametrize("restart", [False, True])
async def test_service_resumes_and_a_grant_that_expired_during_the_jump_stays_expired(sandbox, restart):
    short_grant, long_grant = await sandbox.grant(ttl="1h"), await sandbox.grant(ttl="2d")
    async with sandbox.simulate_clock_jump(with_host=False):
        refused = await sandbox.call("spend_usd", {"amount": 1}, grant=long_grant)
        assert refused.code == Code.DEADLINE_PASSED
    new_grant = await sandbox.grant(ttl="1h")

    assert (await sandbox.call("spend_usd", {"amount": 1}, grant=new_grant)).ok
    if restart:
        await sandbox.crash_replicas()
        await sandbox.start_replica()
    assert (await sandbox.call("spend_usd", {"amount": 1}, grant=short_grant)).code == Code.GRANT_EXPIRED
    assert (await sandbox.call("spend_usd", {"amount": 1}, grant=long_grant)).ok
    assert (await sandbox.call("spend_usd", {"amount": 1}, grant=new_grant)).ok
    await sandbox.advance("1h")
    assert (await sandbox.call("spend_usd", {"amount": 1}, grant=new_grant)).code == Code.GRANT_EXPIRED


async def test_a_grant_issued_on_the_wrong_clock_keeps_its_ttl(sandbox):
    async with sandbox.simulate_clock_jump(with_host=True):
        grant = await sandbox.grant(ttl="1h")
        assert (await sandbox.call("spend_usd", {"amount": 1}, grant=grant)).ok
    assert (await sandbox.call("spend_usd", {"amount": 1}, grant=grant)).ok
    await sandbox.advance("61m")
    assert (await sandbox.call("spend_usd", {"amount": 1}, grant=grant)).code == Code.GRANT_EXPIRED


@pytest.mark.parametrize("is_used", [False, True])
async def test_a_grant_issued_on_the_wrong_clock_stays_expired_when_its_issue_time_is_reached(
    sandbox, is_used
):
    async with sandbox.simulate_clock_jump(with_host=True):
        grant = await sandbox.grant(ttl="1h")
        issue_time = sandbox.log.get_time_ms()
        assert (await sandbox.call("spend_usd", {"amount": 1}, grant=grant if is_used else None)).ok
    await sandbox.advance(60)  # An idle stage reads the broker's time while it is ahead of its host.
    await sandbox.advance((issue_time - sandbox.log.get_time_ms()) / 1000)
    new_grant = await sandbox.grant(ttl="1h")
    for _ in range(2):
        assert (await sandbox.call("spend_usd", {"amount": 1}, grant=grant)).code == Code.GRANT_EXPIRED
        assert (await sandbox.call("spend_usd", {"amount": 1}, grant=new_grant)).ok
        await sandbox.advance("30m")
        await sandbox.crash_replicas()
        await sandbox.start_replica()


async def test_an_issuers_grants_are_ordered_against_a_correction_with_no_write_to_control(sandbox):
    issuer = await sandbox.issuer("spender")
    async with sandbox.simulate_clock_jump(with_host=True):
        grant, issue_time = await issuer.issue_grant("bot"), sandbox.log.get_time_ms()
        assert (await sandbox.call("spend_usd", {"amount": 1}, grant=grant)).ok
    await sandbox.advance(60)
    await sandbox.advance((issue_time - sandbox.log.get_time_ms()) / 1000)
    new_grant = await issuer.issue_grant("bot")
    assert (await sandbox.call("spend_usd", {"amount": 1}, grant=grant)).code == Code.GRANT_EXPIRED
    assert (await sandbox.call("spend_usd", {"amount": 1}, grant=new_grant)).ok


async def test_a_stage_that_was_stopped_during_the_correction_resumes(sandbox):
    async with sandbox.simulate_clock_jump(with_host=True):
        assert (await sandbox.call("spend_usd", {"amount": 1})).ok
        await sandbox.wait_until_idle()
        await sandbox.stop_replicas()
    await sandbox.start_replica()
    assert (await sandbox.call("spend_usd", {"amount": 1})).ok


async def test_a_proposal_stamped_during_the_jump_does_not_move_a_corrected_stage_forward(sandbox):
    grant = await sandbox.grant(ttl="1h")
    await sandbox.stop_replicas()
    sandbox.log.broker_skew = DAY
    pending = await sandbox.call("spend_usd", {"amount": 1}, grant=grant, timeout=0.05)
    sandbox.log.broker_skew = 0
    await sandbox.start_replica()
    assert (await sandbox.wait(pending)).ok


@pytest.mark.parametrize("amount_during_jump", [50, 5000])
async def test_a_cap_is_not_refilled(sandbox, amount_during_jump):
    assert (await sandbox.call("spend_usd", {"amount": 900})).ok
    async with sandbox.simulate_clock_jump(with_host=True):
        during_jump = await sandbox.call("spend_usd", {"amount": amount_during_jump})
    remaining = 100 - amount_during_jump * during_jump.ok

    assert (await sandbox.call("spend_usd", {"amount": remaining + 1})).code == Code.BUDGET_EXCEEDED
    assert (await sandbox.call("spend_usd", {"amount": remaining})).ok
    await sandbox.advance("61m")
    assert (await sandbox.call("spend_usd", {"amount": 1000})).ok


async def test_a_call_made_during_the_jump_counts_on_a_rate_limit_for_one_window(sandbox):
    async with sandbox.simulate_clock_jump(with_host=True):
        assert (await sandbox.call("poll_status")).ok
    assert (await sandbox.call("poll_status")).code == Code.RATE_LIMITED
    await sandbox.advance(61)
    assert (await sandbox.call("poll_status")).ok


async def test_a_grant_whose_meter_was_deleted_during_the_jump_gets_no_new_budget(sandbox):
    grant = await sandbox.grant(ttl="1h", budget={"usd": 10})
    assert (await sandbox.call("spend_usd", {"amount": 10}, grant=grant)).ok
    # The grant gate never reads the wrong time, so only the budget gate can refuse.
    await sandbox.wait_until_idle()
    await sandbox.stop_replicas()
    async with sandbox.simulate_clock_jump(with_host=True):
        await sandbox.start_replica("budget")
        await sandbox.advance("2m")
        await sandbox.stop_replicas()
    await sandbox.start_replica()
    assert (await sandbox.call("spend_usd", {"amount": 10}, grant=grant)).code == Code.GRANT_EXPIRED


async def test_a_fact_stored_during_the_jump_does_not_hide_later_facts(sandbox):
    async with Memory.of(await sandbox.gateway()) as memory:
        async with sandbox.simulate_clock_jump(with_host=False):
            await memory.remember("during", key="first")
        await memory.remember("after", key="second")
        await sandbox.advance(1)
        assert await memory.get("first", as_of=sandbox.now) and await memory.get("second", as_of=sandbox.now)


async def test_status_fails_during_a_jump_and_reports_it_afterwards(deploy, monkeypatch):
    write = KafkaWriter.write_records

    async def write_a_day_ahead(writer, records):
        appended = await write(writer, records)
        return {key: value._replace(timestamp=value.timestamp + DAY) for key, value in appended.items()}

    async with deploy(REGISTRY, policy=ALLOW_ALL) as deployment:
        gateway, grant = await deployment.gateway(), await deployment.grant()
        project = Project(deployment.root)

        async def get_clock_status():
            return (await read_status(deployment.operator))["clock"]

        async def wait_for_status(is_ahead):
            async def has_expected_status():
                return bool((await get_clock_status())["ahead"]) == is_ahead

            await wait_until(has_expected_status)
            return await asyncio.to_thread(project.run_command, "status", check=False)

        assert await get_clock_status() == {"ahead": {}, "correction": None}
        with monkeypatch.context() as patch:
            patch.setattr(KafkaWriter, "write_records", write_a_day_ahead)
            await gateway.call("spend_usd", {"amount": 1}, grant=grant)
            during = await wait_for_status(is_ahead=True)
        after = await wait_for_status(is_ahead=False)  # With no call in between.
        assert (await gateway.call("spend_usd", {"amount": 1}, grant=await deployment.grant(ttl="1h"))).ok

    assert during.returncode == 1 and re.search(r"is 86\d{3} s ahead", during.stderr)
    assert after.returncode == 0 and re.search(r"clock jumped back by 86\d{3} s", after.stdout)
