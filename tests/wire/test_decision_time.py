"""Decisions of format 1 that were recorded without `decided_at`."""

from tests.auditor.bank import connect_auditor
from tests.wire.test_format1 import sandbox  # noqa: F401

RULES = """package gateline
default decision := {"effect": "DENY", "reasons": ["no time"]}
decision := {"effect": "DENY", "reasons": [substring(input.decided_at, 0, 10)]} if input.decided_at
"""


async def test_decision_without_a_time_replays_at_the_time_of_its_record(sandbox, tmp_path):  # noqa: F811
    auditor = await connect_auditor(sandbox)
    report = await auditor.replay()
    assert report.ok
    assert report.decisions > 1
    (tmp_path / "rules.rego").write_text(RULES)
    differences = (await auditor.replay(tmp_path)).differences
    assert {reason for difference in differences for reason in difference.reasons} == {"2030-01-01"}
