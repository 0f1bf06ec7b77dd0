import pytest

from gateline.testing import Sandbox
from tests.agent.billing_tools import POLICY, BillingTools


@pytest.fixture
def billing_tools():
    return BillingTools()


@pytest.fixture
async def sandbox(billing_tools):
    async with Sandbox(billing_tools.registry, POLICY) as sandbox:
        sandbox.token = await sandbox.grant()

        async def run_agent(agent, task="Pay the invoices.", **options):
            options = {"grant": sandbox.token, "as_of": "now"} | options
            return await agent.run(await sandbox.gateway(), task, **options)

        async def resume_agent(agent, earlier_run, **options):
            await sandbox.wait_until_idle()
            options = {"grant": sandbox.token, "wait": 0} | options
            return await agent.resume(await sandbox.gateway(), earlier_run.id, **options)

        sandbox.run, sandbox.resume = run_agent, resume_agent
        yield sandbox
