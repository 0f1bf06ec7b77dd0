"""A stage's operations on a call: forward it, publish its result, journal it and settle it."""

import zlib
from collections.abc import Callable
from typing import Any, Unpack

import orjson

from gateline.core import payloads
from gateline.core.call_envelope import CallEnvelope, Message, Outcome
from gateline.core.call_events import CallEvent, FinishedEvent, RecordedDecision, RefusedEvent
from gateline.core.codes import Code, Receipt, Status
from gateline.core.contracts import FORMAT_VERSION
from gateline.core.control import Control
from gateline.core.grants import get_pseudonym
from gateline.core.limits import MAX_DETAIL_LENGTH
from gateline.core.messages import Dispatch, ExecutionResult, Settlement
from gateline.core.pseudonyms import is_pseudonym
from gateline.core.refusals import attribute_refusal
from gateline.core.results import ResultDetails, ResultRecord
from gateline.core.verdicts import ReceiptRecord, VerdictClaims
from gateline.stages.common.person_accounts import pseudonymize_charge
from gateline.stream.clock import select_active_corrections
from gateline.stream.processor import ProcessorContext
from gateline.stream.topology import load_topology


class StageContext:
    def __init__(
        self,
        processor_context: ProcessorContext,
        handle_settlement: Callable[[Settlement, StageContext], None] | None = None,
    ) -> None:
        """A stateful gate passes `handle_settlement`, because it cannot send a settlement to itself."""
        self._handle_settlement = handle_settlement
        self.processor_context, self.spec = processor_context, processor_context.spec
        self.now, self.state, self.control = (
            processor_context.now,
            processor_context.state,
            processor_context.control,
        )
        self.memo, self.observer = processor_context.memo, processor_context.observer
        self.get_latest_time = processor_context.get_latest_time
        self.was_clock_set_back = bool(select_active_corrections(processor_context.corrections, self.now))
        # Only the targets that the topology allows, so that a write which Kafka's ACLs would reject also
        # fails on the in-memory log.
        target_stages = (
            self.spec.next,
            *self.spec.sends_to,
            *(["audit"] if "journal" in self.spec.writes else []),
        )
        self._input_topics = {name: load_topology().stages[name].input for name in target_stages if name}

    def forward_call(self, envelope: CallEnvelope, stage: str | None = None) -> None:
        """Forward the call to `stage`, which defaults to the next stage."""
        if self.observer:
            self.observer.record_event(envelope, "passed")
        if (stage := stage or self.spec.next or "") == "executor":
            return self._dispatch_call(envelope)
        return self.processor_context.send_message(self._input_topics[stage], envelope.partition, envelope)

    def send_message(
        self, stage: str, partition: int, message: Message, *, is_background: bool = False
    ) -> None:
        self.processor_context.send_message(
            self._input_topics[stage], partition, message, is_background=is_background
        )

    def _dispatch_call(self, envelope: CallEnvelope) -> None:
        toolset = self.control.tools[envelope.tool].toolset
        # By ref and not by tenant, so that one tenant can use every replica of the executor.
        partition = zlib.crc32(envelope.ref.encode()) % self.control.deployment["partitions"]
        topic = self._input_topics["executor"].format(toolset=toolset)
        call = envelope.to_tool_call()
        if (grant := call.claims)["on_behalf_of"]:
            call.grant = grant | {"pseudonym": get_pseudonym(grant, self.control) or ""}
        self.processor_context.send_message(topic, partition, call)
        self.send_message("settlement", envelope.partition, Dispatch(envelope, toolset), is_background=True)

    def refuse_call(
        self,
        envelope: CallEnvelope,
        code: Code,
        detail: str | None = None,
        *,
        gate: str = "",
        rejected_until: int | None = None,
        cause: str | None = None,
    ) -> None:
        """`gate` names the refusing stage, if it is not this one. `cause` is a detail for auditors only."""
        detail, gate = detail and detail[:MAX_DETAIL_LENGTH], attribute_refusal(gate or self.spec.name, code)
        recorded = cause or detail
        new_payloads = {"detail": payloads.serialize_with_salt({"detail": recorded})} if recorded else {}
        self.journal_event(envelope, RefusedEvent, new_payloads, gate, gate=gate, code=code)
        self.send_settlements(
            envelope, Settlement(envelope.ref, Outcome.NOT_DONE, rejected_until=rejected_until)
        )
        self.publish_result(envelope, code.status, code=code, message=code.message, detail=detail)

    def publish_result(
        self, envelope: CallEnvelope, status: Status, *, final: bool = True, **fields: Unpack[ResultDetails]
    ) -> None:
        if self.observer and final:
            self.observer.record_result(envelope, status)
        result: ResultRecord = {
            "v": FORMAT_VERSION,
            "id": envelope.id,
            "ref": envelope.ref,
            "status": status,
            "final": final,
            **fields,
        }
        # The key has the ref, so that compaction keeps the result if another proposal has the same id.
        topic, value = f"results.{envelope.tenant}", orjson.dumps(result)
        self.processor_context.publish_tenant_record(topic, f"{envelope.id}/{envelope.ref}".encode(), value)
        if not envelope.omits_id_key:
            self.processor_context.publish_tenant_record(topic, envelope.id.encode(), value)

    def publish_execution_result(
        self, envelope: CallEnvelope, result: ExecutionResult, **fields: Unpack[ResultDetails]
    ) -> None:
        if result.output is not None:
            fields["output"] = orjson.Fragment(result.output)
        if result.detail is not None:
            fields["detail"] = result.detail
        if envelope.resend_digest and envelope.key and result.code in (None, Code.TOOL_FAILED):
            fields["acknowledgment"] = envelope.key
        if result.code:
            fields["code"], fields["message"] = result.code, result.code.message
        self.publish_result(envelope, result.code.status if result.code else Status.OK, **fields)

    def settle_call(self, envelope: CallEnvelope, result: ExecutionResult) -> None:
        """Send the settlements of a call whose outcome is known, and publish its result."""
        settlement = Settlement(
            envelope.ref, result.outcome, code=result.code, output=result.output, detail=result.detail
        )
        self.send_settlements(envelope, settlement)
        self.publish_execution_result(envelope, result)

    def send_settlements(self, envelope: CallEnvelope, settlement: Settlement) -> None:
        """Send `settlement` to the budget and idempotency gates, if the call holds a reservation or a key."""
        if envelope.reserved_at is not None and settlement.outcome is not Outcome.UNKNOWN:
            message = Settlement(
                envelope.ref, settlement.outcome, envelope.pass_number, envelope.function_ran
            )
            self._deliver_settlement("budget", envelope.partition, message)
        if envelope.holds_key:
            settlement.key = envelope.key or ""
            self._deliver_settlement("idempotency", envelope.partition, settlement)

    def _deliver_settlement(self, stage: str, partition: int, settlement: Settlement) -> None:
        if self._handle_settlement and stage == self.spec.name:
            self._handle_settlement(settlement, self)
        else:
            self.send_message(stage, partition, settlement, is_background=True)

    def journal_event(
        self,
        envelope: CallEnvelope,
        event_type: type[CallEvent],
        new_payloads: dict[str, bytes] | None = None,
        stage: str = "",
        /,
        **fields: Any,
    ) -> None:
        """Write an event to the journal, with the call's request and policy decision if they are not stored.

        `new_payloads` maps names to salted content, which is written to the tenant's payloads topic. `stage`
        names the stage on whose behalf the event is recorded.
        """
        if self.observer:
            self.observer.record_event(
                envelope, str(event_type.__struct_config__.tag), fields.get("code"), stage
            )
        new_payloads = new_payloads or {}
        if decision := envelope.policy_decision:
            new_payloads["decision"], envelope.policy_decision = decision.payload.encode(), None
            fields["decision"] = RecordedDecision(
                effect=decision.effect, policy=decision.policy, approvers=decision.approvers
            )
            if decision.role:
                fields["decision"]["role"] = decision.role
            if decision.confirmation:
                fields["decision"]["confirmation"] = True
            if decision.labels:
                fields["decision"]["labels"] = decision.labels
            if envelope.session_labels:
                fields["decision"]["session_labels"] = envelope.session_labels
        if envelope.labels:
            fields["labels"], envelope.labels = envelope.labels, None
        if envelope.request is not None and not envelope.is_request_stored:
            new_payloads["request"], envelope.is_request_stored = envelope.request.encode(), True
        digests = {}
        for name, payload in new_payloads.items():
            digests[name] = digest = (name == "request" and envelope.digest) or payloads.compute_digest(
                payload
            )
            self.processor_context.publish_tenant_record(
                f"payloads.{envelope.tenant}", payloads.format_payload_key(envelope.id, digest), payload
            )
        if "charges" in fields and envelope.claims["on_behalf_of"]:
            fields["charges"] = [
                pseudonymize_charge(charge, envelope, self.control) for charge in fields["charges"]
            ]
        trace = envelope.trace
        event = build_event(
            event_type,
            envelope,
            self.control,
            time=fields.pop("time", self.now),
            # If the trace is sampled, the audit stage adds a span.
            span=trace[36:52] if trace and int(trace[-1], 16) & 1 else None,
            payloads=digests,
            function_ran=envelope.function_ran,
            **fields,
        )
        self.processor_context.send_message(self._input_topics["audit"], envelope.partition, event)

    def journal_execution_result(
        self,
        envelope: CallEnvelope,
        event_type: type[FinishedEvent],
        result: ExecutionResult,
        stage: str = "",
        **fields: Any,
    ) -> None:
        output = None if result.output is None else orjson.Fragment(result.output)
        parts = {"output": output, "detail": result.detail, "error": result.error, "omitted": result.omitted}
        content = {name: part for name, part in parts.items() if part is not None}
        new_payloads = {"outcome": payloads.serialize_with_salt(content)} if content else {}
        self.journal_event(
            envelope, event_type, new_payloads, stage, outcome=result.outcome, code=result.code, **fields
        )

    def journal_verdict(
        self,
        envelope: CallEnvelope,
        event_type: type[CallEvent],
        signed_verdict: VerdictClaims,
        note: str | None,
        **fields: Any,
    ) -> None:
        new_payloads = {"note": note.encode()} if note else {}
        if "roles" in signed_verdict:
            fields["signed_in"] = True
        if is_pseudonym(pseudonym := self.control.get_pseudonym(envelope.tenant, signed_verdict["approver"])):
            fields["approver_pseudonym"] = pseudonym
        self.journal_event(
            envelope,
            event_type,
            new_payloads,
            approver=signed_verdict["approver"],
            signature=signed_verdict["token"],
            **fields,
        )

    def publish_receipt(self, key: str, receipt: Receipt) -> None:
        message = ReceiptRecord(v=FORMAT_VERSION, receipt=receipt, message=receipt.message)
        self.processor_context.publish_shared_record("receipts", key.encode(), orjson.dumps(message))


def build_event[E: CallEvent](
    event_type: type[E], envelope: CallEnvelope, control: Control, **fields: Any
) -> E:
    """Return an event with `fields`, and those that identify the call."""
    grant = envelope.grant
    return event_type(
        tenant=envelope.tenant,
        call=envelope.id,
        ref=envelope.ref,
        agent=grant["agent"] if grant else None,
        on_behalf_of=get_pseudonym(grant, control) if grant and grant["on_behalf_of"] else None,
        grant=grant["id"] if grant else None,
        # Until the capability gate sets `side_effect`, the tool name is unvalidated model output.
        tool=envelope.tool if envelope.side_effect else None,
        trace=envelope.trace and envelope.trace[3:35],
        **fields,
    )


def check_route(envelope: CallEnvelope, context: ProcessorContext) -> None:
    """Raise `ValueError` unless the call is on its tenant's partition, so that it can get a result."""
    tenant = context.control.tenants.get(envelope.tenant)
    if tenant is None or not tenant["partition"] == envelope.partition == context.partition:
        raise ValueError("the envelope's `tenant` does not exist, or `partition` is not that tenant's")
