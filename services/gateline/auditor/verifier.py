"""Verifies a tenant's chain in a single pass, with every check that the input's content permits."""

from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from gateline.auditor.anchors import Anchor, AnchorSource, read_anchors
from gateline.auditor.conduct import ConductChecker
from gateline.auditor.exports import Payload, ProgressCallback, SignedHead, read_export
from gateline.auditor.payload_store import PayloadChecker, PayloadCheckResult
from gateline.auditor.report import MALFORMED_RECORD_ERRORS, AuditFinding, Report, create_conduct_finding
from gateline.auditor.temporary_storage import open_temporary_database
from gateline.core import tokens
from gateline.core.chain import ChainHead, ChainVerifier, CorruptionKind
from gateline.core.errors import ConfigError

_HEAD_KEY_RECORD_TYPES = ("tenant_created", "head_key_added")
_BATCH_BYTES = 2**16
"""Each check runs on a whole batch in turn, which keeps its code and the batch in the CPU cache."""


class AuditVerifier:
    def __init__(
        self, tenant: str | None, anchors: list[Anchor], head_keys: Iterable[str], *, hashes_only: bool
    ) -> None:
        """If `head_keys` is empty, the keys recorded in the chain itself are used."""
        tenants = {anchor.tenant for anchor in anchors}
        self._anchors = [anchor for anchor in anchors if tenant in (None, anchor.tenant)]
        if anchors and not self._anchors:
            raise ConfigError(
                f"no anchor is for tenant {tenant!r}: they are for {', '.join(sorted(tenants))}"
            )
        if tenant is None and len(tenants) > 1:
            raise ConfigError("the anchors are for several tenants: select one with --tenant")
        self._chain = ChainVerifier(tenant or next(iter(tenants), None), hashes_only=hashes_only)
        for anchor in self._anchors:
            self._chain.expect_head(anchor.head)
        self._trusted_keys = {key: tokens.compute_key_id(key) for key in head_keys}
        self._recorded_keys: list[str] = []
        self._retired_keys: list[str] = []
        self._head_token: str | None = None
        self._report, self._hashes_only = Report(), hashes_only
        self._database = open_temporary_database()
        self._conduct_checker = ConductChecker(self._database, self._report)
        self.payload_checker = PayloadChecker(self._database)
        self._has_content = False
        self._pending_lines: list[bytes] = []
        self._pending_bytes = 0

    def close(self) -> None:
        self._database.close()

    def add_head(self, token: str | None) -> None:
        """Declare that the input has payloads. `token` must be the signed head of its last record."""
        self._check_pending_lines()
        self._head_token, self._has_content = token, True

    def add_exported_head(self, token: str) -> None:
        """The head must come first: the payloads of any earlier records would not have been checked."""
        self._check_pending_lines()
        if seq := self._chain.build_report().head.seq:
            self._report.add_finding(
                AuditFinding(seq, "signature", CorruptionKind.REORDERED, "the signed head must come first")
            )
        self.add_head(token)

    def add_payload(self, payload: Payload) -> None:
        if not self._has_content:
            self._check_pending_lines()
            self._has_content = True
        if not self._hashes_only:
            self.payload_checker.add_exported_payload(payload.key, payload.content)

    def add_record(self, line: bytes) -> None:
        self._pending_lines.append(line)
        self._pending_bytes += len(line) + 1
        if self._pending_bytes > _BATCH_BYTES:
            self._check_pending_lines()

    def check_payloads(self) -> PayloadCheckResult:
        """Check the payloads of the records so far. Pass the last result to `build_report`."""
        self._check_pending_lines()
        return self.payload_checker.check_payloads()

    def _check_pending_lines(self) -> None:
        records = list(filter(None, map(self._chain.add_line, self._pending_lines)))
        self._pending_lines, self._pending_bytes = [], 0
        for record in records:
            try:
                if (record_type := record["type"]) in _HEAD_KEY_RECORD_TYPES:
                    self._recorded_keys += map(str, record.get("head_keys") or [record.get("public")])
                elif record_type == "head_key_retired":
                    self._retired_keys.append(record["signer"])
                if not self._hashes_only:
                    self._conduct_checker.check_record(record)
                    if self._has_content:
                        self.payload_checker.add_record(record)
            except MALFORMED_RECORD_ERRORS:
                explanation = "its hash is valid, but a field is missing or invalid"
                self._report.add_finding(
                    create_conduct_finding(record["seq"], record.get("call"), "malformed", explanation)
                )

    def build_report(self, payload_result: PayloadCheckResult) -> Report:
        """Run the final checks and return the report. Call it once, after the last record."""
        self._conduct_checker.run_final_checks()
        report, chain = self._report, self._chain.build_report()
        report.tenant, report.head, report.checked = chain.tenant, chain.head, ["chain"]
        if chain.error:
            report.add_finding(
                AuditFinding(chain.error.seq, "chain", chain.error.kind, chain.error.explanation)
            )
            report.not_ruled_out.append(f"anything after record {chain.head.seq}, where the chain breaks")
        elif not chain.head.seq:
            report.add_finding(AuditFinding(1, "chain", CorruptionKind.CUT_OFF, "there is no record at all"))
        else:
            self._check_signatures(chain.head)
        if self._hashes_only:
            report.not_ruled_out.append(
                "misconduct, and changed or missing payloads: only hashes were checked"
            )
            return report
        report.checked.append("conduct")
        if not self._has_content:
            report.not_ruled_out.append("changed or missing payloads: export with --payloads to check them")
        elif chain.ok:  # Otherwise an `erased` record may follow the corrupt record.
            report.checked.append("payloads")
            report.erased_payloads = payload_result.report.erased_payloads
            report.merge_findings(payload_result.report)
        return report

    def _check_signatures(self, head: ChainHead) -> None:
        report, keys = self._report, list(self._trusted_keys) or self._recorded_keys
        last_anchored_seq = max((anchor.seq for anchor in self._anchors), default=0)
        if self._has_content:
            report.checked.append("signature")
            if finding := self._check_signed_head(head, keys):
                report.add_finding(finding)
        if self._anchors:
            report.checked.append("anchor")
        # A trusted signature also authenticates keys recorded earlier in the chain, including retired ones.
        trusted_anchor_seqs = [anchor.seq for anchor in self._anchors if anchor.key in keys]
        last_trusted_seq = (
            head.seq if self._has_content and not finding else max(trusted_anchor_seqs, default=0)
        )
        for anchor in self._anchors:
            if anchor.key not in keys and not (
                anchor.seq <= last_trusted_seq and anchor.key in self._recorded_keys
            ):
                report.add_finding(
                    AuditFinding(anchor.seq, "signature", "not signed", "an unknown key signed the anchor")
                )
        if not last_anchored_seq:
            report.not_ruled_out.append(
                "records cut off the end, or a history rewritten with fresh hashes: use an anchor"
            )
        elif last_anchored_seq < head.seq:
            report.not_ruled_out.append(
                f"cutting off or rewriting after record {last_anchored_seq}, the latest anchor"
            )
        if self._has_content and not self._trusted_keys and not last_anchored_seq:
            report.not_ruled_out.append("a forged signature: the key came from the chain itself (--head-key)")

    def _check_signed_head(self, head: ChainHead, keys: list[str]) -> AuditFinding | None:
        if self._head_token is None:
            return AuditFinding(head.seq, "signature", "not signed", "the last record has no signed head")
        try:
            signed_head = Anchor.from_token(self._head_token, keys)
        except tokens.TokenError as error:
            return AuditFinding(head.seq, "signature", "not signed", str(error))
        if not self._trusted_keys and tokens.compute_key_id(signed_head.key) in self._retired_keys:
            return AuditFinding(head.seq, "signature", "not signed", "the head is signed by a retired key")
        if signed_head.seq > head.seq:
            return AuditFinding(
                head.seq + 1,
                "chain",
                CorruptionKind.CUT_OFF,
                f"the signed head is at record {signed_head.seq}",
            )
        if signed_head.seq < head.seq:
            return AuditFinding(
                signed_head.seq + 1, "signature", "not signed", "it comes after the signed head"
            )
        if signed_head.hash != head.hash:
            return AuditFinding(
                head.seq, "chain", CorruptionKind.REWRITTEN, "the history is not the one that was signed"
            )
        return None


def verify_export(
    file: Path | str,
    anchors: AnchorSource | Iterable[AnchorSource] = (),
    *,
    tenant: str | None = None,
    head_keys: Iterable[str] = (),
    hashes_only: bool = False,
    progress: ProgressCallback | None = None,
) -> Report:
    """Verify an exported file. It needs no broker and no credential."""
    with closing(
        AuditVerifier(tenant, read_anchors(anchors), head_keys, hashes_only=hashes_only)
    ) as verifier:
        for entry in read_export(Path(file), progress):
            if isinstance(entry, bytes):
                verifier.add_record(entry)
            elif isinstance(entry, SignedHead):
                verifier.add_exported_head(entry.token)
            else:
                verifier.add_payload(entry)
        payload_result = verifier.check_payloads()
        report = verifier.build_report(payload_result)
        # Checked only for exports: on the topic, payloads arrive before the records that reference them.
        if report.ok and (unreferenced_count := payload_result.unreferenced_count):
            cause = f"the export holds content that no record names ({unreferenced_count} in all)"
            report.add_finding(AuditFinding(report.head.seq, "payloads", "payload added", cause))
        return report
