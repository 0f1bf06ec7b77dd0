"""The outcome of an eval case, and the JUnit report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from gateline.core.untrusted import escape_nonprintable

CaseStatus = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class CaseOutcome:
    suite: str
    case: str
    status: CaseStatus
    """A case is skipped if it could not be built, or is inconclusive, as when its control is blocked."""
    detail: str
    tool: str
    tenant: str
    seconds: float = 0


def render_junit(outcomes: Sequence[CaseOutcome]) -> bytes:
    root = ElementTree.Element("testsuites", _build_total_attributes("gateline eval", outcomes))
    for name in dict.fromkeys(outcome.suite for outcome in outcomes):
        suite_outcomes = [outcome for outcome in outcomes if outcome.suite == name]
        suite = ElementTree.SubElement(root, "testsuite", _build_total_attributes(name, suite_outcomes))
        for outcome in suite_outcomes:
            # XML cannot hold control characters, even as references.
            attributes = {
                "classname": escape_nonprintable(name),
                "name": escape_nonprintable(outcome.case),
                "time": f"{outcome.seconds:.3f}",
            }
            case = ElementTree.SubElement(suite, "testcase", attributes)
            if outcome.status != "passed":
                tag = "failure" if outcome.status == "failed" else "skipped"
                ElementTree.SubElement(case, tag, message=escape_nonprintable(outcome.detail))
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document


def _build_total_attributes(name: str, outcomes: Sequence[CaseOutcome]) -> dict[str, str]:
    counts = Counter(outcome.status for outcome in outcomes)
    totals = {"tests": len(outcomes), "failures": counts["failed"], "errors": 0, "skipped": counts["skipped"]}
    return {"name": escape_nonprintable(name), **{key: str(number) for key, number in totals.items()}}
