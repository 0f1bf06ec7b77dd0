"""Verifies, anchors, queries, replays and erases a tenant's audit log, without trusting the operator."""

from gateline.auditor.anchors import Anchor, read_anchors
from gateline.auditor.auditor import Auditor
from gateline.auditor.erasure import erase, list_erasures
from gateline.auditor.replay import CallDifference, ReplayReport, replay_export
from gateline.auditor.report import AuditFinding, Report
from gateline.auditor.selection import Selection
from gateline.auditor.shadow import ShadowRun
from gateline.auditor.verifier import verify_export

__all__ = [
    "Anchor",
    "AuditFinding",
    "Auditor",
    "CallDifference",
    "ReplayReport",
    "Report",
    "Selection",
    "ShadowRun",
    "erase",
    "list_erasures",
    "read_anchors",
    "replay_export",
    "verify_export",
]
