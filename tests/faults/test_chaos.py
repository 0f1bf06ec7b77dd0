import pytest

from tests.faults.chaos.fault_injector import FAULT_KINDS
from tests.faults.chaos.run import run_chaos


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_the_promises_hold_under_one_fault_of_each_kind(tmp_path):
    report = await run_chaos(tmp_path, writes=150, faults=len(FAULT_KINDS), pause=1.5)
    assert report.violations == []
    assert (set(report.fault_counts), report.unplanned_exit_count) == (set(FAULT_KINDS), 0)
