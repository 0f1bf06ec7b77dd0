"""The values behind the alerts for a pending recovery and an overdue erasure."""

from gateline.auditor import erase
from gateline.core.recovery import RestoreReport
from gateline.stream.truncation import publish_report
from gateline.testing import Sandbox
from tests.backup.conftest import SETTINGS, Bank
from tests.backup.test_recovery import pay_invoice
from tests.wire.bank import RULES


def list_tasks(sandbox, stage):
    runners = sandbox.replicas[0].pipeline.runners
    return [task for runner in runners if runner.spec.name == stage for task in runner.tasks]


async def test_an_idle_grant_gate_learns_that_recovery_is_required():
    async with Sandbox(Bank().registry, RULES, settings=SETTINGS) as sandbox:
        assert not any(task.is_recovery_required for task in list_tasks(sandbox, "grant"))
        report = RestoreReport(generation=0, time=sandbox.log.get_time_ms(), since=None)
        await publish_report(sandbox.log, "test", report)
        await sandbox.advance(61)
        assert any(task.is_recovery_required for task in list_tasks(sandbox, "grant"))


async def test_an_erasure_that_waits_past_the_deadline_is_overdue_until_it_can_continue():
    async def count_overdue_jobs(seconds):
        for _ in range(4):
            await sandbox.advance(seconds / 4)
        return sum(task.processor.overdue_job_count for task in list_tasks(sandbox, "erasure"))

    settings = SETTINGS | {"limits": {"erasure_deadline": "10m"}}
    async with Sandbox(Bank().registry, RULES, settings=settings) as sandbox:
        parked = await pay_invoice(sandbox, "large", amount=1500, timeout=0)
        await sandbox.advance(1)
        await erase(sandbox.operator, "acme", calls=[parked.id])
        assert await count_overdue_jobs(300) == 0
        assert await count_overdue_jobs(400) == 1
        await sandbox.reject(await sandbox.wait(parked, timeout=0))
        assert await count_overdue_jobs(120) == 0
