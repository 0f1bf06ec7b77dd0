"""Determines the labels that a call adds to its session, and sends them to the idempotency gate.

That gate stores each session. An update is in its input before the call's text is published, so it is applied
before any call that was proposed after reading that text.
"""

from gateline.core.call_envelope import CallEnvelope
from gateline.core.codes import Code
from gateline.core.grants import get_session_id
from gateline.core.messages import LabelUpdate
from gateline.core.sessions import MAX_SESSION_LABELS, compute_session_expiry, merge_labels
from gateline.stages.common.context import StageContext
from gateline.stages.common.decisions import GateContext, GateDecision, Pass, Refuse

TOO_MANY_LABELS = Refuse(
    Code.POLICY_ERROR, f"the call would give its session more than {MAX_SESSION_LABELS} labels"
)


def add_decision_labels(
    envelope: CallEnvelope, decision: GateDecision, context: StageContext
) -> GateDecision:
    """Call this in the batch that applies the policy gate's `decision`. Returns the decision to apply."""
    stage = decision.stage if type(decision) is Pass else ""
    envelope.has_fixed_labels |= stage == "approval"
    # A request to repeat a failed call quotes the tool's error.
    has_tool_text = stage is None or (stage == "approval" and envelope.earlier_error is not None)
    # A decision's reasons, or a budget refusal, may quote the resource that the tool's loader returned.
    has_tool_text |= envelope.has_loader and envelope.policy_decision is not None
    tool_labels = get_tool_labels(envelope, context) if has_tool_text else None
    decision_labels = envelope.policy_decision.labels if envelope.policy_decision else None
    if not (tool_labels or decision_labels):
        return decision
    labels = merge_labels(tool_labels, decision_labels)
    if exceeds_label_limit(envelope, labels):
        return TOO_MANY_LABELS
    envelope.labels = labels
    # A key's entry needs the labels for its retries. A parked call's session may have expired since.
    if envelope.holds_key or envelope.has_fixed_labels or not {*labels} <= {*(envelope.session_labels or ())}:
        update = build_label_update(envelope, labels)
        if envelope.holds_key:
            update.key, update.ref = envelope.key, envelope.ref
        context.send_message("idempotency", envelope.partition, update, is_background=True)
    return decision


def get_tool_labels(envelope: CallEnvelope, context: GateContext) -> list[str] | None:
    tool = context.control.tools.get(envelope.tool)
    return tool.labels if tool else None


def exceeds_label_limit(envelope: CallEnvelope, labels: list[str]) -> bool:
    """Concurrent calls can take a session past the limit. It then accepts only the labels that it has."""
    session_labels = envelope.session_labels or ()
    return len({*labels, *session_labels}) > max(MAX_SESSION_LABELS, len(session_labels))


def build_label_update(envelope: CallEnvelope, labels: list[str]) -> LabelUpdate:
    grant = envelope.claims
    # A delegate shares the session of its root grant, which may expire much later.
    grant_expiry = grant["ancestors"][0]["final_expiry"] if "ancestors" in grant else grant["expires"]
    expiry = compute_session_expiry(grant_expiry, is_named="session" in grant)
    return LabelUpdate(envelope.tenant, get_session_id(grant), expiry, labels)


def count_quarantined_updates(tenant: str, context: GateContext, delta: int = 0) -> int:
    """Add `delta` to the number of the tenant's updates that are in quarantine, and return that number."""
    key = f"quarantined-labels/{tenant}"
    if (count := context.memo.get(key)) is None or delta:
        count = context.memo[key] = max((context.state.get(key) or 0) + delta, 0)
        if delta:
            context.state.put_value(key, count or None)
    return int(count)
