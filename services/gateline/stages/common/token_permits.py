"""Tells the oauth stage for which call an executor may get a person's access token."""

from gateline.core.call_envelope import CallEnvelope, ToolCall
from gateline.core.grants import get_pseudonym
from gateline.core.limits import MAX_LAUNCH_DELAY_MS
from gateline.core.oauth_protocol import TokenPermit
from gateline.stages.common.context import StageContext
from gateline.stages.common.decisions import GateDecision, Pass


def send_token_permit(call: ToolCall, toolset: str, context: StageContext) -> None:
    """Call this in the transaction that sends `call` to the executor of `toolset`."""
    deployment, grant = context.control.deployment, call.claims
    if toolset in deployment.get("oauth", ()) and "signed_in" in grant:
        until = call.deadline + MAX_LAUNCH_DELAY_MS + round(deployment["max_tool_timeout"] * 1000)
        permit = TokenPermit(
            call.ref, call.tenant, toolset, get_pseudonym(grant, context.control) or "", until
        )
        context.send_message("oauth", call.partition, permit)


def route_signed_in_call(
    envelope: CallEnvelope, decision: GateDecision, context: StageContext
) -> GateDecision:
    """For the last gate. A call that needs a person's token is parked only if they have given consent."""
    if type(decision) is Pass and (toolsets := context.control.deployment.get("oauth")):
        toolset = context.control.tools[envelope.tool].toolset
        if decision.stage is None:
            send_token_permit(envelope, toolset, context)
        elif decision.stage == "approval" and toolset in toolsets:
            return Pass("oauth")
    return decision
