from types import SimpleNamespace

import pytest

from gateline.testing import Sandbox
from tests.auditor.bank import RULES, Bank, connect_auditor, export_lines, make_sample_calls

CAPPED_SETTINGS = {
    "tenants": {
        "acme": {"approvers": ["alice", "bob"], "caps": {"usd": {"max": "1000", "per": "1h"}}},
        "globex": {"approvers": ["gina"]},
    }
}


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
async def sandbox(bank):
    async with Sandbox(bank.registry, RULES, settings=CAPPED_SETTINGS) as sandbox:
        yield sandbox


@pytest.fixture(scope="package")
async def recorded_calls():
    """The chain and exports of `make_sample_calls`, shared by read-only tests."""
    bank = Bank()
    async with Sandbox(bank.registry, RULES, settings=CAPPED_SETTINGS) as sandbox:
        calls = await make_sample_calls(sandbox)
        auditor = await connect_auditor(sandbox)
        yield SimpleNamespace(
            bank=bank,
            sandbox=sandbox,
            calls={name: result.id for name, result in calls.items()},
            auditor=auditor,
            plain=await export_lines(auditor),
            full=await export_lines(auditor, payloads=True),
            anchor=await auditor.anchor(),
        )
