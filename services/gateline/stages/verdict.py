"""Verifies that a current approver signed each verdict, and routes it to the tenant's partition."""

from collections.abc import Iterable

import orjson

from gateline.core import payloads
from gateline.core.codes import Receipt
from gateline.core.contracts import find_violation
from gateline.core.messages import SignedVerdict
from gateline.core.roles import is_person_blocked
from gateline.core.tokens import TokenError
from gateline.core.verdicts import VerdictClaims, compute_receipt_key, read_verdict
from gateline.stages.common.context import StageContext
from gateline.stages.common.resources import ProcessorFactory, StageResources
from gateline.stream.log import Record
from gateline.stream.processor import Processor, ProcessorContext

_MAX_RECORD_BYTES = 64 * 2**10


async def open_stage(resources: StageResources) -> ProcessorFactory:
    return lambda _: VerdictGate()


class VerdictGate(Processor[Record]):
    def decode_message(self, content: Record, context: ProcessorContext) -> Record:
        return content

    async def process_batch(self, messages: Iterable[Record], processor_context: ProcessorContext) -> None:
        context = StageContext(processor_context)
        for record in messages:
            receipt = compute_receipt_key(record.value or b"")
            if context.control.list_pending_reports():  # The request may have been closed since the backup.
                context.publish_receipt(receipt, Receipt.RECOVERY_REQUIRED)
                continue
            try:
                verdict, note = _parse_verdict_record(record.value or b"", processor_context)
            except TokenError, ValueError:
                processor_context.publish_dead_letter(
                    record.value, "not a verdict of a current approver", record
                )
                context.publish_receipt(receipt, Receipt.INVALID)
            else:
                partition = processor_context.control.tenants[verdict["tenant"]]["partition"]
                context.send_message("approval", partition, SignedVerdict(verdict, note, receipt))


def _parse_verdict_record(
    value: bytes, processor_context: ProcessorContext
) -> tuple[VerdictClaims, str | None]:
    if len(value) > _MAX_RECORD_BYTES or find_violation("verdict", message := orjson.loads(value)):
        raise ValueError(f"the record exceeds {_MAX_RECORD_BYTES} bytes or does not match the verdict schema")
    verdict, note = read_verdict(message["token"], processor_context.control.approvers), message.get("note")
    if "roles" in verdict and is_person_blocked(
        verdict["tenant"], verdict["approver"], processor_context.control
    ):
        raise ValueError("the signed-in approver is revoked")
    if note is not None and find_violation("note", orjson.loads(note)):
        raise ValueError("`note` does not match the note schema")
    if verdict["note"] != (note and payloads.compute_digest(note.encode())):
        raise ValueError("the digest of `note` differs from the one in the signed verdict")
    return verdict, note
