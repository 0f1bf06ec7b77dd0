"""The result of a verification."""

from bisect import insort
from dataclasses import asdict, dataclass, field
from typing import Any

from gateline.core.chain import ChainHead
from gateline.core.errors import GatelineError

MAX_FINDINGS = 100

MALFORMED_RECORD_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
"""The exceptions that reading a record can raise. A valid hash does not imply a valid structure."""


class CorruptRecordError(GatelineError):
    """The chain is too corrupt for the requested operation. `Auditor.verify` gives the details."""


@dataclass(frozen=True)
class AuditFinding:
    seq: int
    check: str
    """`chain`, `signature`, `conduct`, `payloads` or `journal`."""
    fault: str
    explanation: str
    call: str | None = None


def create_conduct_finding(seq: int, call: object, fault: str, explanation: str) -> AuditFinding:
    """`call` is the record's `call` field, which has any type in a malformed record."""
    return AuditFinding(seq, "conduct", fault, explanation, str(call) if call else None)


def _get_sort_key(finding: AuditFinding) -> tuple[int, str]:
    """A record's payloads are checked in hash order, which differs between processes."""
    return finding.seq, finding.explanation if finding.check == "payloads" else ""


@dataclass
class Report:
    tenant: str | None = None
    head: ChainHead = field(default_factory=ChainHead)
    """The last record up to which all hashes are valid."""
    checked: list[str] = field(default_factory=list)
    findings: list[AuditFinding] = field(default_factory=list)
    """The first `MAX_FINDINGS` findings, in chain order."""
    faults: int = 0
    """The total number of findings."""
    not_ruled_out: list[str] = field(default_factory=list)
    erased_payloads: int = 0

    @property
    def ok(self) -> bool:
        return not self.faults

    def add_finding(self, finding: AuditFinding) -> None:
        self.faults += 1
        insort(self.findings, finding, key=_get_sort_key)
        del self.findings[MAX_FINDINGS:]

    def merge_findings(self, other: Report) -> None:
        for finding in other.findings:
            self.add_finding(finding)
        self.faults += other.faults - len(other.findings)

    def to_json(self) -> dict[str, Any]:
        return {"ok": self.ok, "records": self.head.seq, **asdict(self), "head": self.head._asdict()}
