"""Writes `schemas/*.json` from the Python types. Run it as `python -m scripts.generate_schemas`."""

import json
from pathlib import Path
from typing import Annotated, Any, get_args

from msgspec import Meta

from gateline.agent.memory.event import MemoryEvent
from gateline.agent.run_events import RunEvent
from gateline.auditor.anchors import Anchor
from gateline.client.credentials import StoredCredential
from gateline.core.call_envelope import CallEnvelope, ToolListEnvelope, WithdrawalEnvelope
from gateline.core.control import CONTROL_RECORD_TYPES, REVOCATION_RECORD_TYPES, TOOLSET_CONTROL_RECORD_TYPES
from gateline.core.directory import CredentialLocation, MemoryImport
from gateline.core.erasure import ErasureStatus
from gateline.core.grants import GrantTokenClaims
from gateline.core.head_claims import HeadClaims
from gateline.core.issuer_protocol import IssuerRequest, IssuerResponse
from gateline.core.oauth_protocol import TokenResponse
from gateline.core.oncall_protocol import OnCallRequest, OnCallResponse
from gateline.core.proposals import REQUIRED_FIELDS_BY_KIND, Proposal
from gateline.core.recovery import INTAKE_RECORD_TYPES
from gateline.core.reservations import ReservationsRecord
from gateline.core.results import ResultRecord
from gateline.core.secret_entries import SecretEntry
from gateline.core.settings import Config
from gateline.core.stage_health import HealthRecord
from gateline.core.verdicts import Note, ReceiptRecord, VerdictRecord, VerdictTokenClaims
from gateline.evals.suite import Suite
from gateline.stream.dead_letters import DeadLetterSummary
from gateline.stream.index import IndexRecord
from gateline.stream.position import Position
from gateline.stream.record_batch import BatchHeader
from gateline.views.records import AlertRecord, SnapshotRecord
from scripts.config_schema import derive_file_type
from scripts.json_schema import build_schema, require_fields_by_kind
from scripts.stage_schemas import EVENT_SCHEMA_SOURCE, MESSAGE_SCHEMA_SOURCE, STATE_RECORD_TYPES

SCHEMA_DIRECTORY = Path(__file__).resolve().parents[1] / "schemas"
LINE_LENGTH = 110

SCHEMA_TYPES: dict[str, Any] = {
    "access-token.json": TokenResponse,
    "alert.json": AlertRecord,
    "anchor.json": Anchor,
    "bundle.json": BatchHeader,
    "config.json": Annotated[derive_file_type(Config), Meta(title="gateline.toml, version 1")],
    "control.json": CONTROL_RECORD_TYPES,
    "credential.json": StoredCredential,
    "dead-letter.json": DeadLetterSummary,
    "directory.json": (CredentialLocation, MemoryImport),
    "erasure.json": ErasureStatus,
    "eval-suite.json": Suite,
    "event.json": EVENT_SCHEMA_SOURCE,
    "grant.json": GrantTokenClaims,
    "grant-request.json": get_args(IssuerRequest.__value__),
    "grant-response.json": IssuerResponse,
    "head.json": HeadClaims,
    "health.json": HealthRecord,
    "index.json": IndexRecord,
    "intake.json": INTAKE_RECORD_TYPES,
    "memory-event.json": MemoryEvent,
    "message.json": MESSAGE_SCHEMA_SOURCE,
    "note.json": Note,
    "oncall-request.json": get_args(OnCallRequest.__value__),
    "oncall-response.json": OnCallResponse,
    "position.json": Position,
    "proposal.json": Annotated[Proposal, require_fields_by_kind(REQUIRED_FIELDS_BY_KIND)],
    "receipt.json": ReceiptRecord,
    "reservations.json": ReservationsRecord,
    "result.json": ResultRecord,
    "revocation.json": REVOCATION_RECORD_TYPES,
    "run-event.json": get_args(RunEvent),
    "secret.json": get_args(SecretEntry),
    "state.json": STATE_RECORD_TYPES,
    "ticket.json": (CallEnvelope, ToolListEnvelope, WithdrawalEnvelope),
    "toolset-control.json": TOOLSET_CONTROL_RECORD_TYPES,
    "verdict.json": VerdictRecord,
    "verdict-claims.json": VerdictTokenClaims,
    "view.json": SnapshotRecord,
}
"""The source of each generated file. `build_schema` lists what a source can be."""


def format_json(value: Any, indent: str = "", column: int = 0) -> str:
    """Format `value`, which starts at `column`. An object or array stays on one line if it fits."""
    text = json.dumps(value, ensure_ascii=False)
    if column + len(text) < LINE_LENGTH or not isinstance(value, dict | list):
        return text
    if isinstance(value, dict):
        brackets, members = "{}", [(f"{indent}  {json.dumps(key)}: ", item) for key, item in value.items()]
    else:
        brackets, members = "[]", [(f"{indent}  ", item) for item in value]
    lines = ",\n".join(prefix + format_json(item, f"{indent}  ", len(prefix)) for prefix, item in members)
    return f"{brackets[0]}\n{lines}\n{indent}{brackets[1]}"


def render_schema(file_name: str) -> str:
    return format_json(build_schema(SCHEMA_TYPES[file_name])) + "\n"


if __name__ == "__main__":
    for name in SCHEMA_TYPES:
        (SCHEMA_DIRECTORY / name).write_text(render_schema(name), "utf-8")
